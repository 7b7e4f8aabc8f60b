"""Decides whether a request is a new write or the repeat of one, and records it, in one transaction.

Callers retry without an idempotency key, yet writing the same value twice is legitimate. What tells the
two apart is a *credit*: the trace of an identical request that was never answered with success.
"""

from typing import NamedTuple

from outbox.bounds import check_room
from outbox.doubt import Doubts
from outbox.edits import Edits
from outbox.entry import Entry, Receipt, Request
from outbox.records import Expected, Records
from outbox.states import Move, State
from proxy.delivery import replays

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
    # Its caller passes the answer on, and says under this name when it has.
    call_id: str | None = None


class Doubt(NamedTuple):
    """The request repeats this confirmed entry, if its record is still the key's newest."""

    entry: Entry


class Checked(NamedTuple):
    """What a fresh read said of a `Doubt`. `is_newest` is None if that is left open."""

    entry: Entry
    is_newest: bool | None
    # Whether its record is served at all. None if no read could be made.
    is_served: bool | None = None


def admit(
    edits: Edits,
    draft: Entry,
    request: Request,
    *,
    may_send: bool,
    checked: Checked | None = None,
    is_alone: bool = False,
    is_down: bool = False,
) -> Admitted | Doubt:
    """With `may_send`, the caller can POST at once, so a free key's entry is recorded as sent.

    `is_alone` and `is_down` are for `replays`. Raises `KeyReused`, and `Full` if a new entry is needed and
    there is no room.
    """
    at, earlier = draft.created_at, _earlier(edits, draft)
    if earlier and draft.idempotency and (lost := _lost_record(edits, earlier)):
        return _write_again(edits, draft, request, lost, may_send=may_send)
    if earlier and draft.idempotency:
        is_parked = earlier.state is State.PARKED
        return _join(edits, (is_parked and _rejoin(edits, earlier, at=at)) or earlier, at=at)
    if sent_before := draft.call_id and edits.with_call_id(draft.call_id):
        if sent_before.state is State.CONFIRMED and checked is None:
            return Doubt(sent_before)
        # Whatever has been written to its key since, but a record that is gone is no success.
        if sent_before.state is not State.PARKED and not (checked and checked.is_served is False):
            return _join(edits, sent_before, at=at)
    if earlier is None:
        return enter(edits, draft, request, may_send=may_send, is_up=not is_down)

    if earlier.state is not State.CONFIRMED and Doubts(edits).holds(earlier):
        # An entry from a backup may park, or adopt a record that is no longer the newest.
        return enter(edits, draft._replace(repeat_of=earlier.id), request, is_up=not is_down)

    is_confirmed, rewrite = earlier.state is State.CONFIRMED, replays.rewrite_behind(edits, earlier)
    is_replay = not draft.if_absent and replays.is_replay(
        edits, earlier, request, rewrite, at=at, is_alone=is_alone
    )
    earlier = edits.entry(earlier.id) or earlier  # that may have moved it
    if is_confirmed and checked is None and (is_replay or rewrite or not edits.has_open(*_queue(earlier))):
        return Doubt(earlier)
    if checked and checked.entry != earlier:
        checked = None
    replays.withdraw_passed(edits, earlier, rewrite, at=at)
    if is_replay and not (checked and checked.is_served is False):
        draft = draft._replace(repeat_of=earlier.id)
        replays.defer(edits, draft, request, rewrite, is_down=is_down and not is_confirmed)
        return _join(edits, earlier, at=at)
    if rewrite:
        replays.make_way(edits, rewrite, draft)

    if not is_confirmed:
        if joined := _rejoin(edits, earlier, at=at):
            return _join(edits, joined, at=at)
        asks_again = earlier.may_be_upstream
    elif edits.has_open(*_queue(earlier)):
        asks_again = True  # A, B, A must end at A, but the B that is on its way may never land
    elif checked and checked.is_newest:
        return _join(edits, earlier, at=at)
    else:  # without an answer, neither dropping the write nor sending it is safe
        asks_again = not checked or checked.is_newest is None
    # One that asks again does so in its turn: it adopts the earlier one's record if that is still the newest.
    draft = draft._replace(repeat_of=earlier.id if asks_again else None)
    return enter(edits, draft, request, may_send=may_send, is_up=not is_down)


def _lost_record(edits: Edits, earlier: Entry) -> Expected | None:
    """The record of a confirmed entry, if DuckBrain is known not to serve it although nobody deleted it."""
    record = Records(edits).of_entry(earlier) if earlier.state is State.CONFIRMED else None
    return record if record and not record.deleted_at and (record.verdict or record.restored_as) else None


def _write_again(edits: Edits, draft: Entry, request: Request, lost: Expected, *, may_send: bool) -> Admitted:
    """The old answer would be a false success. The new entry stands in for the record, so none is doubled."""
    rewrite = edits.entry(lost.rewrite_id or 0)
    if rewrite and rewrite.state not in (State.REJECTED, State.DISCARDED):
        return enter(edits, draft._replace(repeat_of=rewrite.id), request)
    entered = enter(edits, draft._replace(restores=lost.entry_id), request, may_send=may_send)
    Records(edits).link_rewrite(lost, entered.entry)
    return entered


def join_change(edits: Edits, draft: Entry, *, even_confirmed: bool) -> Admitted | None:
    """The entry that a replace or a remove repeats, if there is one. A record can be changed only once.

    Raises `KeyReused`.
    """
    at, earlier = draft.created_at, _earlier(edits, draft)
    if earlier is None or not (even_confirmed or draft.idempotency or earlier.state is not State.CONFIRMED):
        return None
    if earlier.state is State.PARKED:
        earlier = edits.move(earlier, Move.RETRY, at=at, cause=earlier.cause)
    may_move = earlier.state is State.PENDING and (earlier.halfway or earlier.first_sent_at is None)
    if may_move and not edits.is_latest(earlier):
        earlier = edits.requeue(earlier, at=at)
    return _join(edits, earlier, at=at)


def enter(
    edits: Edits,
    draft: Entry,
    request: Request,
    *,
    may_send: bool = False,
    original: bytes = b"",
    is_up: bool = False,
) -> Admitted:
    """Record a new entry. Raises `Full`."""
    at, paused = draft.created_at, edits.is_paused()
    check_room(edits, request.size + len(original), draft.credential_id)
    is_head = not edits.has_open(*_queue(draft))
    if not is_head and (rewrite := replays.rewrite_behind(edits, draft)):
        replays.make_way(edits, rewrite, draft)
        is_head = not edits.has_open(*_queue(draft))
    if may_send and is_head and not (paused or draft.if_absent or draft.repeat_of):
        draft = draft.after(Move.SEND, at=at)
    entry = edits.record(draft, request, original)
    if entry.state is State.PENDING and is_up and not (paused or edits.is_accepted(entry.credential_id)):
        # A stranger can fill the queue, so the diagnosis must tell this wait from one for DuckBrain's return.
        edits.note(entry, "wait", at=at, cause=replays.WAITING)
    return Admitted(entry, edits.add_credit(entry, at=at), entry.repeat_of is not None, None, paused, is_head)


def _queue(entry: Entry) -> tuple[str, str]:
    return entry.namespace, entry.key


def _earlier(edits: Edits, draft: Entry) -> Entry | None:
    if not draft.idempotency:
        return edits.with_credit(draft.fingerprint, since=draft.created_at - CREDIT_LIFE)
    earlier = edits.with_idempotency(draft.idempotency, draft.credential_id)
    if earlier and earlier.fingerprint != draft.fingerprint:
        raise KeyReused(earlier.id)
    return earlier


def _join(edits: Edits, earlier: Entry, *, at: float) -> Admitted:
    edits.note(earlier, "repeat", at=at)
    return Admitted(
        earlier, edits.add_credit(earlier, at=at), True, edits.receipt(earlier.id), edits.is_paused()
    )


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
