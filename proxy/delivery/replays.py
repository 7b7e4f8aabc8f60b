"""A caller that replays its spool: v1, v2, v3 fail in an outage, and come again in that order on each cycle.

Each repeat but the last then looks like a return to an old value. Once a caller has shown that it is
replaying, its repeats therefore join their entries where those stand. It may stop halfway, and the key must
end at the last value asked for. So a *rewrite* of that value is put at the back of the queue, due once the
caller has gone quiet, and is withdrawn by the key's next write. All of this runs inside a transaction.
"""

from outbox.audit import Audit
from outbox.causes import Cause, Code
from outbox.edits import Edits
from outbox.entry import Entry, Operation, Request
from outbox.queries import Queries
from outbox.replaying import Replaying
from outbox.states import Move, State
from proxy.delivery.holds import Held
from proxy.duckbrain.reads import Look
from proxy.duckbrain.write import header

ORIGIN = "replay"
# Longer than the five minutes between two replays of h3's scheduler.
QUIET = 360.0
# How long a caller counts as replaying: after a repeat that failed, and after one that succeeded.
_AFTER_FAILURE = 24 * 3600.0
_AFTER_SUCCESS = 2.5 * QUIET
_BETWEEN_REQUESTS = 1.0
# `Date` is rounded down to this.
_DATE_STEP = 1.0
WAITING = Cause(Code.WAITING, "waiting for its turn")
_DEFERRED = Cause(
    Code.DEFERRED, "its caller is replaying old values; it is written if that stops at this one"
)


def rewrite_behind(edits: Edits, entry: Entry) -> Entry | None:
    """The rewrite that waits at the back of this entry's queue, if there is one."""
    last = Replaying(edits).latest(entry)
    is_waiting = last and last.origin == ORIGIN and last.state is State.PENDING and last.first_sent_at is None
    return last if is_waiting else None


def is_replay(
    edits: Edits, repeated: Entry, request: Request, rewrite: Entry | None, *, at: float, is_alone: bool
) -> bool:
    """Whether this request is part of a replay, and later values have followed the entry that it repeats.

    The sign is that the request before it repeated an older value still. Two callers that retry side by side
    look much the same. So both requests must come from one program, and this one must be alone: no other
    request for the key is waiting.
    """
    known = Replaying(edits)
    last = known.latest(repeated, before=rewrite.position) if rewrite else known.latest(repeated)
    if last is None or last.id == repeated.id or repeated.state is State.PARKED:
        return False

    def is_callers(entry: Entry) -> bool:
        agents = {header(each.headers, "user-agent") for each in (request, edits.request(entry.id))}
        return entry.credential_id == repeated.credential_id and len(agents) == 1

    if not is_callers(repeated) or Audit(edits).removal(repeated):
        return False
    if not known.is_marked(repeated, at=at):
        if not (is_alone and last.is_open and _first_id(last) < _first_id(repeated) and is_callers(last)):
            return False
        if repeated.state is State.PENDING:
            # That request took its value to the back of the queue. The others follow, into their first order.
            for each in known.pending_between(repeated, last):
                edits.requeue(each, at=at)
        elif _is_spare(edits, last):
            # Both values have gone out already, as when DuckBrain was back between two cycles.
            spare = f"its caller was replaying old values, and entry {last.repeat_of} has written this one"
            edits.move(last, Move.DISCARD, at=at, cause=Cause(Code.OBSOLETE, spare))
        else:
            return False
    known.mark(repeated, until=at + _AFTER_FAILURE)
    return known.latest(repeated) != edits.entry(repeated.id)


def _is_spare(edits: Edits, entry: Entry) -> bool:
    """Whether it has not been sent, and would only write again what a confirmed entry has."""
    earlier = edits.entry(entry.repeat_of or 0)
    return entry.first_sent_at is None and earlier is not None and earlier.state is State.CONFIRMED


def _first_id(entry: Entry) -> int:
    return entry.repeat_of or entry.id


def defer(edits: Edits, draft: Entry, request: Request, rewrite: Entry | None, *, is_down: bool) -> None:
    """Put the rewrite for `draft.repeat_of` in the place of `rewrite`.

    In an outage a caller replays all that it has. So if it stops there, it has no more, and nothing waits.
    """
    if rewrite and rewrite.repeat_of == draft.repeat_of:
        return  # a value that is posted again on every cycle must not put its rewrite off for ever
    if rewrite:
        _withdraw(edits, rewrite, at=draft.created_at)
    due_at = None if is_down else draft.created_at + QUIET
    edits.record(
        draft._replace(origin=ORIGIN, call_id=None, due_at=due_at, cause=None if is_down else _DEFERRED),
        request,
    )


def withdraw_passed(edits: Edits, repeated: Entry, rewrite: Entry | None, *, at: float) -> None:
    """Its value is asked for again, so a rewrite of it that other writes have come behind is needless."""
    for passed in Replaying(edits).unsent_repeats(repeated, origin=ORIGIN):
        if not (rewrite and passed.id == rewrite.id):
            _withdraw(edits, passed, at=at)


def note_success(edits: Edits, repeated: Entry, *, at: float) -> None:
    """The caller has been told, so it goes on with its replay, now or in its next cycle."""
    known = Replaying(edits)
    if known.is_marked(repeated, at=at):
        known.mark(repeated, until=at + _AFTER_SUCCESS)
        if (rewrite := rewrite_behind(edits, repeated)) and rewrite.due_at is None:
            edits.revise(rewrite, rewrite._replace(due_at=at + QUIET, cause=_DEFERRED))


def make_way(edits: Edits, rewrite: Entry, draft: Entry) -> None:
    """Another write has come for the key. Unless that makes the rewrite needless, it goes out first."""
    if draft.operation is Operation.CREATE:
        is_accepted = edits.is_accepted(draft.credential_id)
        is_needless = not draft.if_absent and (is_accepted or draft.credential_id == rewrite.credential_id)
    else:
        repeated = edits.entry(rewrite.repeat_of or 0)
        is_needless = repeated is not None and repeated.memory_id == draft.target_id
    if is_needless:
        _withdraw(edits, rewrite, at=draft.created_at)
    elif rewrite.due_at:
        due = edits.revise(rewrite, rewrite._replace(due_at=None))
        edits.explain(due, WAITING, at=draft.created_at)


def steps_back(edits: Edits, entry: Entry, *, at: float) -> bool:
    """An entry whose rewrite is due already takes that one's place, so that its value is written once.

    Raises `Held` while the replay's next request may still be on its way.
    """
    rewrite = rewrite_behind(edits, entry)
    if not (rewrite and rewrite.repeat_of == entry.id and rewrite.due_at is None):
        return False
    if 0 <= (age := at - rewrite.created_at) < _BETWEEN_REQUESTS:
        raise Held(WAITING, _BETWEEN_REQUESTS - age)
    _withdraw(edits, rewrite, at=at)
    edits.requeue(entry, at=at)
    return True


def obsolete(queries: Queries, rewrite: Entry, repeated: Entry, look: Look) -> str | None:
    """Why a rewrite that is due must not be made. Not every later write or removal has an entry."""
    if repeated.state is not State.CONFIRMED:
        return None
    if not look.with_id(repeated.memory_id):
        return f"the record of entry {repeated.id}, which it would write again, is no longer served"
    newest = max(look.records, key=lambda record: record.time or 0)
    is_later = (newest.time or 0) > rewrite.created_at + look.skew + _DATE_STEP
    if is_later and not queries.owned(repeated.namespace, [newest.id]):
        return f"its key has a newer record ({newest.id})"
    return None


def _withdraw(edits: Edits, rewrite: Entry, *, at: float) -> None:
    """No caller was told of it, and its body is that of the entry which it repeats."""
    edits.delete([edits.move(rewrite, Move.DISCARD, at=at, cause=_DEFERRED).id])
