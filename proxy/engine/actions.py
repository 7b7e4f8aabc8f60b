"""Retry, discard or acknowledge entries, by their ids or by a filter, and pause or resume delivery.

Blocking code. It works beside a running proxy, in another process or in a thread of the same one, and
that proxy notices the change within a moment.

    with editing(path) as database:
        done = apply(database, discard("sent by mistake"), ids=[7])
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from outbox.edits import Edits
from outbox.entry import (
    FINISHED,
    OPEN,
    UNFINISHED,
    Cause,
    Code,
    Entry,
    Headers,
    Move,
    Operation,
    Request,
    State,
)
from outbox.files import OutboxError, sqlite_explained
from outbox.reader import read_only
from outbox.records import Expected
from outbox.retention import check_room
from outbox.rows import Filter
from outbox.sealing import Sealer
from outbox.store import Change, Database
from proxy.duckbrain.address import IS_NOVEMBER
from proxy.duckbrain.files import as_post
from proxy.duckbrain.inference import Layout
from proxy.duckbrain.lines import record_row
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.write import BODY_LIMIT, JSON_TYPE, Refusal, write_target
from proxy.engine import rewrites
from proxy.engine.active import WHICHEVER, follows_active
from proxy.engine.interface import PAUSED, Obsolete, WriteOptions
from proxy.engine.layouts import harm_of_retry
from proxy.engine.protocol import OVERTAKEN
from proxy.engine.repeats import draft_of
from proxy.text import count_of

# Refusals that the guard would not repeat, and that no new key or repaired DuckBrain makes wrong.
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


def retry_entry(edits: Edits, entry: Entry, how: Retry, *, at: float) -> Entry:
    """Put an entry back on its way, with fresh attempts. Without `force` it is never resent blind."""
    if entry.state in (State.CONFIRMED, State.DISCARDED):
        raise Declined(f"it is {entry.state}")
    if entry.is_change and (entry.state is State.REJECTED or how.force):
        raise Declined("a PUT or DELETE is sent only while its caller waits; send the request again")
    if entry.state is State.REJECTED and entry.credential_id and not how.credential:
        raise Declined(NEEDS_KEY)
    if not how.is_named and (ruled := entry.cause_code) in _RULED_OUT:
        raise Declined(f"it was refused as {ruled.name}; give its id to send it all the same")
    draft = _draft(edits, entry, how, at=at) if entry.state is State.REJECTED or how.credential else None
    if draft and entry.state is State.REJECTED:  # the guard may have stopped short of reading these
        named = entry._replace(key=draft.key, namespace=draft.namespace, body_namespace=draft.body_namespace)
        # One from a backup may have been retried there too, so it must be looked for.
        since = entry.updated_at if edits.is_in_doubt(entry) else None
        entry = edits.revise(entry, named._replace(first_sent_at=since))
    # One that may be upstream is only looked for. Should it prove absent, the worker asks this again.
    if not (entry.may_be_upstream or entry.is_change or how.force) and edits.is_overtaken(entry):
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
            parsed = ParsedWrite.guarded(request, max_body=how.max_body, guard=guard)
        else:
            parsed = ParsedWrite.of(request, entry.operation)
    except Refusal as refusal:
        raise Declined(f"the guard still refuses it: {refusal}") from None
    return draft_of(
        parsed, WriteOptions(credential=how.credential, if_absent=entry.if_absent), how.sealer, at=at
    )


def discard_entry(edits: Edits, entry: Entry, reason: str, *, at: float) -> Entry:
    """Give an entry up. Its body is kept, and nothing is removed upstream."""
    if entry.state in FINISHED:
        raise Declined(f"it is {entry.state}")
    if entry.may_be_upstream:
        reason += (
            " (it had been sent, so its record may be in DuckBrain)"
            if not entry.is_change
            else " (it had been sent, so it may have taken effect)"
        )
    return edits.move(entry, Move.DISCARD, at=at, cause=Cause(Code.DISCARDED, reason))


def note_paused(edits: Edits, paused: bool) -> bool:
    """Gives whether that was a change."""
    if not paused:
        edits.forget_cause(PAUSED)
    return edits.set_paused(paused)


# Many entries at a time


class Applied(NamedTuple):
    changed: list[Entry]
    # Entry ids, each with the reason why it was left.
    left: list[tuple[int, str]]


class Paused(NamedTuple):
    paused: bool
    # False if it was so already.
    changed: bool
    # How many entries are yet to be delivered.
    open: int

    @property
    def sentence(self) -> str:
        if self.paused:
            return f"{'Paused' if self.changed else 'Already paused'}, with {count_of(self.open)} open."
        return f"{'Resumed' if self.changed else 'It was not paused'}, with {count_of(self.open)} to deliver."


# Entries to a transaction, so that live writes never wait long for the lock.
_BATCH = 50


class Action(NamedTuple):
    """What `apply` does to each entry. Made by `retry`, `discard` and `acknowledge`."""

    # As in "3 entries were retried".
    past: str
    # Completes a filter with the states that the action is meant for.
    narrow: Callable[[Filter], Filter]
    # Takes the edits, the entry, `at` and `is_named`. Gives the entry as it is left, or raises `Declined`.
    decide: Callable[..., Entry]


@contextmanager
def editing(path: Path, *, secret: bytes | None = None) -> Iterator[Database]:
    """The outbox, open for writing. Raises `NoOutbox` if there is none, and `OutboxError` if it fails."""
    with read_only(path, as_written=True):
        pass
    with sqlite_explained(path), closing(Database(path, secret=secret)) as database:
        yield database


def retry(
    database: Database,
    *,
    force: bool = False,
    credential: Headers = (),
    max_body: int = BODY_LIMIT,
    guard: bool = True,
) -> Action:
    """Put entries back on their way. `database` seals the credential that is to replace their own."""
    how = Retry(force, credential, database.sealer if credential else None, max_body, guard, layouts={})

    def narrow(wanted: Filter) -> Filter:
        rejected = [State.REJECTED] if credential or wanted.finding else []
        return wanted._replace(states=wanted.states or (*UNFINISHED, *rejected))

    def decide(edits: Edits, entry: Entry, *, at: float, is_named: bool) -> Entry:
        return retry_entry(edits, entry, how._replace(is_named=is_named), at=at)

    return Action("retried", narrow, decide)


def discard(reason: str) -> Action:
    """Give up open or parked entries. Raises `ValueError` without a reason."""
    if not reason.strip():
        raise ValueError("say why, for whoever reads the history")
    return Action(
        "discarded",
        lambda wanted: wanted._replace(states=wanted.states or UNFINISHED),
        lambda edits, entry, *, at, is_named: discard_entry(edits, entry, reason, at=at),
    )


def acknowledge() -> Action:
    """Accept that writes were refused or lost, so that no finding names them."""

    def narrow(wanted: Filter) -> Filter:
        states = (State.REJECTED, *([State.CONFIRMED, State.PARKED] if wanted.finding else []))
        return wanted._replace(states=wanted.states or states, finding=wanted.finding or ())

    def decide(edits: Edits, entry: Entry, *, at: float, is_named: bool) -> Entry:
        if entry.state is State.PARKED:
            raise Declined("it is parked; retry or discard it")
        if not edits.acknowledge(entry, at=at):
            raise Declined(f"it is {entry.state}, and no finding names it")
        return entry

    return Action("acknowledged", narrow, decide)


def apply(
    database: Database, action: Action, *, ids: Sequence[int] | None = None, wanted: Filter | None = None
) -> Applied:
    """Act on the entries with these `ids`, or on those that match `wanted`.

    With both, `ids` are some of the matches of `wanted`, and no other is touched.
    """
    return _carry_out(database, action, ids, wanted, lambda changes: database.commit(changes))


def preview(
    database: Database, action: Action, *, ids: Sequence[int] | None = None, wanted: Filter | None = None
) -> Applied:
    """What `apply` would give. It does the same, and undoes it."""

    def rehearse(changes: Sequence[Change], edits: Edits) -> NoReturn:
        results: list[object] = []
        for change in changes:
            try:
                results.append(change(edits))
            except Declined as declined:
                results.append(declined)
        raise _Rehearsed(results)

    def undone(changes: Sequence[Change]) -> list[object]:
        try:
            database.commit_one(partial(rehearse, changes))
        except _Rehearsed as rehearsed:
            return list(rehearsed.args[0])

    return _carry_out(database, action, ids, wanted, undone)


class _Rehearsed(Exception):
    """Has a rehearsal's results. A change that raises is rolled back."""


def _carry_out(
    database: Database,
    action: Action,
    ids: Sequence[int] | None,
    wanted: Filter | None,
    commit: Callable[[Sequence[Change]], list[object]],
) -> Applied:
    if ids is None and wanted is None:
        raise ValueError("say which entries: their ids, or a filter")
    wanted = None if wanted is None else action.narrow(wanted)
    chosen = _in_order(database.edits, ids, wanted)
    done = Applied([], [])
    for start in range(0, len(chosen), _BATCH):
        batch = chosen[start : start + _BATCH]
        if start:
            database.give_way()
        try:
            results = commit([partial(_change, action, wanted, each) for each in batch])
        except OutboxError as error:
            if not start:
                raise
            done.left.extend((entry_id, str(error)) for entry_id in chosen[start:])
            break
        for entry_id, result in zip(batch, results, strict=True):
            if isinstance(result, Entry):
                done.changed.append(result)
            elif isinstance(result, Declined):
                done.left.append((entry_id, str(result)))
            elif isinstance(result, Exception):
                raise result
    return done


def _in_order(edits: Edits, ids: Sequence[int] | None, wanted: Filter | None) -> list[int]:
    """In the order of the writes, not of the ids: force queues each entry anew, and A, B, A must end at A."""
    found = edits.matching(wanted or Filter()) if ids is None else map(edits.entry, ids)
    places = {each.id: each.position for each in found if each}
    return sorted(set(ids or places), key=lambda entry_id: (places.get(entry_id, 0), entry_id))


def _change(action: Action, wanted: Filter | None, entry_id: int, edits: Edits) -> Entry:
    # Read again inside the transaction, since a worker may have moved it on.
    entry = edits.entry(entry_id)
    if entry is None:
        raise Declined("there is no such entry")
    if wanted is not None and entry.state not in wanted.states:
        raise Declined(f"it has become {entry.state} meanwhile")
    return action.decide(edits, entry, at=time.time(), is_named=wanted is None)


def write_off(database: Database, records: Sequence[Expected]) -> list[Expected]:
    """Accept that these records are gone, or are back. Gives those with which something was amiss."""

    def change(ids: list[int], edits: Edits) -> list[Expected]:
        return [each for each in edits.records.with_ids(ids) if edits.accept(each, at=time.time())]

    done: list[Expected] = []
    for start in range(0, len(records), 10 * _BATCH):
        if start:
            database.give_way()
        done += database.commit_one(
            partial(change, [each.id for each in records[start : start + 10 * _BATCH]])
        )
    return done


def write_off_uncopied(database: Database, namespace: str) -> int:
    """Accept the loss of records that the outbox had no copy of. Gives their number."""

    def change(edits: Edits) -> int:
        count = edits.checks.of(namespace).uncopied_lost
        edits.checks.update(namespace, uncopied_lost=0)
        return count

    return database.commit_one(change)


def set_paused(database: Database, paused: bool) -> Paused:
    changed = database.commit_one(lambda edits: note_paused(edits, paused))
    return Paused(paused, changed, database.edits.count(OPEN))


def record_rewrite(
    edits: Edits, lost: Expected, credential: Headers, sealer: Sealer, *, attempts: int, retries_parked: bool
) -> Entry:
    """The entry that writes a lost record again. Runs that overlap, or follow a crash, get the same one.

    Raises `Obsolete`, `Declined`, `Refusal` or `OutboxError`.
    """
    if edits.is_paused():
        raise OutboxError(PAUSED)
    records, at = edits.records, time.time()
    lost = records.with_memory_id(lost.namespace, lost.memory_id) or lost
    earlier = edits.entry(lost.rewrite_id or 0)
    if earlier and earlier.state is State.PARKED:
        if not retries_parked:
            raise Declined(f"entry {earlier.id}, which writes it again, is parked")
        return retry_entry(edits, earlier, Retry(credential=credential, sealer=sealer), at=at)
    if earlier and earlier.state not in (State.REJECTED, State.DISCARDED):
        return earlier
    rewrites.check(edits, lost if lost.is_amiss else None)
    row = record_row(records, lost, records.bodies([lost.id])[lost.id])
    if not (body := row and as_post(row)):
        raise Obsolete("it has no text, so only DuckBrain's store can take it")
    request = Request(write_target(lost.namespace), (JSON_TYPE,), body)
    options = WriteOptions(
        credential=credential, if_absent=True, origin=rewrites.ORIGIN, max_attempts=attempts
    )
    draft = draft_of(ParsedWrite.of(request), options, sealer, at=at)
    check_room(edits, request.size, draft.credential_id)
    entry = edits.record(draft._replace(restores=lost.entry_id), request)
    records.link_rewrite(lost, entry)
    return entry
