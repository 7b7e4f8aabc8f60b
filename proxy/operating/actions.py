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

from outbox import troubles
from outbox.checks import Checks
from outbox.database import Change, Database
from outbox.edits import Edits
from outbox.entry import Entry, Headers
from outbox.errors import OutboxError, sqlite_explained
from outbox.listing import Filter
from outbox.reader import read_only
from outbox.records import Expected, Records, accept
from outbox.states import OPEN, UNFINISHED, State
from proxy.delivery import mending
from proxy.delivery.mending import Declined
from proxy.duckbrain.write import BODY_LIMIT
from proxy.operating.results import Done, Paused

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
    how = mending.Retry(
        force, credential, database.sealer if credential else None, max_body, guard, layouts={}
    )

    def narrow(wanted: Filter) -> Filter:
        rejected = [State.REJECTED] if credential or wanted.finding else []
        return wanted._replace(states=wanted.states or (*UNFINISHED, *rejected))

    def decide(edits: Edits, entry: Entry, *, at: float, is_named: bool) -> Entry:
        return mending.retry(edits, entry, how._replace(is_named=is_named), at=at)

    return Action("retried", narrow, decide)


def discard(reason: str) -> Action:
    """Give up open or parked entries. Raises `ValueError` without a reason."""
    if not reason.strip():
        raise ValueError("say why, for whoever reads the history")
    return Action(
        "discarded",
        lambda wanted: wanted._replace(states=wanted.states or UNFINISHED),
        lambda edits, entry, *, at, is_named: mending.discard(edits, entry, reason, at=at),
    )


def acknowledge() -> Action:
    """Accept that writes were refused or lost, so that no finding names them."""

    def narrow(wanted: Filter) -> Filter:
        states = (State.REJECTED, *([State.CONFIRMED, State.PARKED] if wanted.finding else []))
        return wanted._replace(states=wanted.states or states, finding=wanted.finding or ())

    def decide(edits: Edits, entry: Entry, *, at: float, is_named: bool) -> Entry:
        if entry.state is State.PARKED:
            raise Declined("it is parked; retry or discard it")
        if not troubles.acknowledge(edits, entry, at=at):
            raise Declined(f"it is {entry.state}, and no finding names it")
        return entry

    return Action("acknowledged", narrow, decide)


def apply(
    database: Database, action: Action, *, ids: Sequence[int] | None = None, wanted: Filter | None = None
) -> Done:
    """Act on the entries with these `ids`, or on those that match `wanted`.

    With both, `ids` are some of the matches of `wanted`, and no other is touched.
    """
    return _carry_out(database, action, ids, wanted, lambda changes: database.commit(changes))


def preview(
    database: Database, action: Action, *, ids: Sequence[int] | None = None, wanted: Filter | None = None
) -> Done:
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
) -> Done:
    if ids is None and wanted is None:
        raise ValueError("say which entries: their ids, or a filter")
    wanted = None if wanted is None else action.narrow(wanted)
    chosen = _in_order(database.edits, ids, wanted)
    done = Done([], [])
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
    # Read again inside the transaction, since the driver may have moved it on.
    entry = edits.entry(entry_id)
    if entry is None:
        raise Declined("there is no such entry")
    if wanted is not None and entry.state not in wanted.states:
        raise Declined(f"it has become {entry.state} meanwhile")
    return action.decide(edits, entry, at=time.time(), is_named=wanted is None)


def write_off(database: Database, records: Sequence[Expected]) -> list[Expected]:
    """Accept that these records are gone, or are back. Gives those with which something was amiss."""

    def change(ids: list[int], edits: Edits) -> list[Expected]:
        return [each for each in Records(edits).with_ids(ids) if accept(edits, each, at=time.time())]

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
        count = Checks(edits).of(namespace).uncopied_lost
        Checks(edits).update(namespace, uncopied_lost=0)
        return count

    return database.commit_one(change)


def set_paused(database: Database, paused: bool) -> Paused:
    changed = database.commit_one(lambda edits: mending.set_paused(edits, paused))
    return Paused(paused, changed, database.edits.count(OPEN))
