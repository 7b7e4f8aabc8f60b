"""Decides whether a request is a new write or the repeat of one, and records it, in one transaction.

Callers retry without an idempotency key, yet writing the same value twice is legitimate. What tells the
two apart is a *credit*: the trace of an identical request that was never answered with success.
"""

from typing import NamedTuple

from outbox.bounds import check_room
from outbox.edits import Edits
from outbox.entry import Entry, Receipt, Request
from outbox.states import Move, State

CREDIT_LIFE = 24 * 3600.0


class KeyReused(Exception):
    """The idempotency key belongs to another write."""

    def __init__(self, entry_id: int) -> None:
        super().__init__(f"this Idempotency-Key was used for another write (entry {entry_id})")


class Admitted(NamedTuple):
    entry: Entry
    # This request's own credit, dropped if it is answered with success.
    credit: int
    is_repeat: bool
    receipt: Receipt | None = None
    paused: bool = False
    # It is a new entry, and no other holds it up.
    is_head: bool = False


class Doubt(NamedTuple):
    """The request repeats this confirmed entry, if its record is still the key's newest."""

    entry: Entry


class Checked(NamedTuple):
    """What a fresh read said of a `Doubt`. `is_newest` is None if no read could be made."""

    entry: Entry
    is_newest: bool | None


def admit(
    edits: Edits, draft: Entry, request: Request, *, may_send: bool, checked: Checked | None = None
) -> Admitted | Doubt:
    """With `may_send`, the caller can POST at once, so a free key's entry is recorded as sent.

    Raises `KeyReused`, and `Full` if a new entry is needed and there is no room.
    """
    at, paused = draft.created_at, edits.is_paused()
    if draft.idempotency:
        earlier = edits.with_idempotency(draft.idempotency, draft.credential_id)
        if earlier and earlier.fingerprint != draft.fingerprint:
            raise KeyReused(earlier.id)
        if earlier and earlier.state is State.PARKED:
            earlier = _rejoin(edits, earlier, at=at) or earlier
    else:
        earlier = edits.with_credit(draft.fingerprint, since=at - CREDIT_LIFE)
        if earlier and earlier.state is not State.CONFIRMED:
            repeated, earlier = earlier, _rejoin(edits, earlier, at=at)
            if not earlier and repeated.may_be_upstream:
                draft = draft._replace(repeat_of=repeated.id)
        elif earlier and edits.has_open(earlier.namespace, earlier.key):
            # A later value is on its way, and A, B, A must end at A. But B may never land, so it asks in
            # its turn.
            draft, earlier = draft._replace(repeat_of=earlier.id), None
        elif earlier and checked is None:
            return Doubt(earlier)
        elif earlier and checked != Checked(earlier, True):
            # Without an answer, neither dropping the write nor sending it is safe: it asks again in its turn.
            draft = draft._replace(repeat_of=None if checked == Checked(earlier, False) else earlier.id)
            earlier = None

    if earlier:
        edits.note(earlier, "repeat", at=at)
        return Admitted(earlier, edits.add_credit(earlier, at=at), True, edits.receipt(earlier.id), paused)
    check_room(edits, request.size, draft.credential_id)
    looks_first = draft.if_absent or draft.repeat_of
    is_head = not edits.has_open(draft.namespace, draft.key)
    if may_send and is_head and not (paused or looks_first):
        draft = draft.after(Move.SEND, at=at)
    entry = edits.record(draft, request)
    return Admitted(entry, edits.add_credit(entry, at=at), entry.repeat_of is not None, None, paused, is_head)


def _rejoin(edits: Edits, earlier: Entry, *, at: float) -> Entry | None:
    """The unfinished entry, made ready to stand for its repeat, or None if it cannot."""
    if earlier.state is State.PARKED:
        # Its record may be upstream. A key that can write but not read parks every write so, and taking
        # each retry for a new write would add a copy each time.
        may_be_upstream = earlier.may_be_upstream or earlier.repeat_of is not None
        if may_be_upstream and edits.is_latest(earlier):
            return edits.move(earlier, Move.RETRY, at=at, cause=earlier.cause)
        return None
    if edits.is_latest(earlier):
        return earlier
    return edits.requeue(earlier, at=at) if earlier.state is State.PENDING else None
