"""An operator's decisions: try an entry again, give it up, or pause them all.

Each runs inside one transaction and talks to nobody. The driver notices the change, now or at its start.
"""

from typing import NamedTuple

from outbox.causes import Cause, Code
from outbox.doubt import Doubts
from outbox.edits import Edits
from outbox.entry import Entry, Headers, Operation
from outbox.sealing import Sealer
from outbox.states import FINISHED, Move, State
from proxy.delivery.active import WHICHEVER, follows_active
from proxy.delivery.guard import harm_of_retry
from proxy.delivery.holds import PAUSED
from proxy.delivery.lines import IS_NOVEMBER
from proxy.delivery.submission import OVERTAKEN, Parcel, Submission
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.layout import Layout
from proxy.duckbrain.write import BODY_LIMIT

# Refusals that the guard would not repeat, and that no new key or mended DuckBrain makes wrong.
_RULED_OUT = (Code.WRONG_KEY, Code.IDEMPOTENCY_KEY_REUSED)
# The refusals that another way of retrying gets past.
NEEDS_KEY = "its credential was erased when it was rejected; give --api-key-file"
NEEDS_FORCE = f"{OVERTAKEN}; add --force if it should"


class Declined(Exception):
    """The entry is left as it is. The message says why."""


class Retry(NamedTuple):
    # Send without a proof of absence, and although a later write to the key has landed.
    force: bool = False
    # A credential in place of the entry's own, and what seals it.
    credential: Headers = ()
    sealer: Sealer | None = None
    # A rejected write meets the guard again.
    max_body: int = BODY_LIMIT
    guard: bool = True
    # The operator named the entry, and did not merely match it with a filter.
    is_named: bool = True
    # What the guard has learnt for the earlier entries of this command.
    layouts: dict[str, Layout | None] | None = None


def retry(edits: Edits, entry: Entry, how: Retry, *, at: float) -> Entry:
    """Put an entry back on its way, with fresh attempts. Without `force` it is never resent blind."""
    if entry.state in (State.CONFIRMED, State.DISCARDED):
        raise Declined(f"it is {entry.state}")
    if entry.removes and (entry.state is State.REJECTED or how.force):
        raise Declined("a PUT or DELETE is sent only while its caller waits; send the request again")
    if entry.state is State.REJECTED and entry.credential_id and not how.credential:
        raise Declined(NEEDS_KEY)
    if not how.is_named and (ruled := entry.cause_code) in _RULED_OUT:
        raise Declined(f"it was refused as {ruled.name}; give its id to send it all the same")
    draft = _draft(edits, entry, how, at=at) if entry.state is State.REJECTED or how.credential else None
    if draft and entry.state is State.REJECTED:  # the guard may have stopped short of reading these
        named = entry._replace(key=draft.key, namespace=draft.namespace, body_namespace=draft.body_namespace)
        # One from a backup may have been retried there too, so it must be looked for.
        since = entry.updated_at if Doubts(edits).holds(entry) else None
        entry = edits.revise(entry, named._replace(first_sent_at=since))
    # One that may be upstream is only looked for. Should it prove absent, the courier asks this again.
    if not (entry.may_be_upstream or entry.removes or how.force) and edits.is_overtaken(entry):
        raise Declined(NEEDS_FORCE)
    if how.guard and (harm := harm_of_retry(edits, entry, how.layouts, at=at)):
        raise Declined(harm)
    has_no_place = not (entry.is_open or entry.active_namespace) and follows_active(edits, entry)
    if has_no_place and (how.force or not entry.may_be_upstream):
        if not how.is_named:
            raise Declined("it would go to whichever namespace is active now; give its id if it should")
        entry = edits.revise(entry, entry._replace(active_namespace=WHICHEVER))

    cause = Cause(Code.OTHER, "with another credential") if how.credential else None
    if how.force:
        # To the back, where it is the key's latest write and waits for those in flight.
        moved = edits.requeue(edits.move(entry, Move.FORCE, at=at, cause=cause), at=at)
    elif entry.is_open:
        moved = entry
        edits.note(entry, Move.RETRY, at=at, cause=cause)
    else:
        moved = edits.move(entry, Move.RETRY, at=at, cause=cause)

    fresh = moved._replace(due_at=None, attempts=int(moved.may_be_upstream))
    if entry.due_at or moved is not entry:  # any other cause still holds
        fresh = fresh._replace(cause=None)
    if draft:  # as if the request had come with this credential, so that repeats which do come with it join
        fresh = fresh._replace(
            fingerprint=draft.fingerprint, credential_id=draft.credential_id, sealed=draft.sealed
        )
    if not how.force and entry.operation is Operation.CREATE and (draft or not entry.is_open):
        fresh = _link_repeats(edits, fresh)
    # Saving would make a delivery drop the reply that it is waiting for, so not without need.
    return moved if fresh == moved else edits.revise(moved, fresh._replace(updated_at=at))


def _link_repeats(edits: Edits, entry: Entry) -> Entry:
    """A caller's repeats could not join a refused entry, so one write may have several. Keep it one record.

    Each is then written only if the record of the one before it is no longer the key's newest.
    """
    before, after = edits.twins(entry)
    if after and after.state is State.PENDING:
        edits.revise(after, after._replace(repeat_of=entry.id))
    return entry._replace(repeat_of=before.id) if before and entry.state is State.PENDING else entry


def _draft(edits: Edits, entry: Entry, how: Retry, *, at: float) -> Entry:
    request = edits.request(entry.id)
    try:
        if entry.state is State.REJECTED:
            guard = how.guard and not edits.setting(IS_NOVEMBER)
            parcel = Parcel.guarded(request, max_body=how.max_body, guard=guard)
        else:
            parcel = Parcel.of(request, entry.operation)
    except Refusal as refusal:
        raise Declined(f"the guard still refuses it: {refusal}") from None
    submission = Submission(parcel=parcel, credential=how.credential, if_absent=entry.if_absent)
    return submission.draft(how.sealer, at=at)


def discard(edits: Edits, entry: Entry, reason: str, *, at: float) -> Entry:
    """Give an entry up. Its body is kept, and nothing is removed upstream."""
    if entry.state in FINISHED:
        raise Declined(f"it is {entry.state}")
    if entry.may_be_upstream:
        reason += (
            " (it had been sent, so its record may be in DuckBrain)"
            if not entry.removes
            else " (it had been sent, so it may have taken effect)"
        )
    return edits.move(entry, Move.DISCARD, at=at, cause=Cause(Code.DISCARDED, reason))


def set_paused(edits: Edits, paused: bool) -> bool:
    """Gives whether that was a change."""
    if not paused:
        edits.forget_cause(PAUSED)
    return edits.set_paused(paused)
