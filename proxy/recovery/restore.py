"""The two ways to restore. `plan.py` has chosen one for each record.

- `put_back` writes records and deletions into the store, as they were.
- A `Rewriter` writes records again over HTTP. Each is an entry of its own, delivered like any other.

A caller or an operator may have had a say since the plan, so both ask the outbox again before they write.
"""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from outbox.edits import Edits
from outbox.entry import Headers, State
from outbox.files import OutboxError
from outbox.reader import read_only
from outbox.records import WHOLE, Body, Check, Expected, Records
from proxy.duckbrain.files import Row, StoreError, as_line, partition_of, row_of, stored_time
from proxy.duckbrain.lines import best_line, line_of, record_row, tombstone_row
from proxy.duckbrain.write import Refusal
from proxy.engine import actions
from proxy.engine.engine import Engine
from proxy.engine.interface import Obsolete, standing
from proxy.recovery import judge, registration
from proxy.recovery.evidence import Breathe
from proxy.recovery.judge import Fate
from proxy.recovery.store import Addition, add, can_hand_over, make_empty_namespace, model_for, nearest
from proxy.recovery.survey import Loss, Survey
from proxy.tasks import monotonic
from proxy.text import Counted

_BATCH = 500
# Enough rewrites to share reads, and few enough to finish within --wait under DuckBrain's usual rate limit.
_AT_ONCE = 8


def is_writable(folder: Path) -> bool:
    """Whether `put_back` can work on this namespace's folder. It and its parents need not exist yet."""
    try:
        there = nearest(folder)
        model = model_for(folder, "") if there == folder else there
        may_write = there.is_dir() and os.access(there, os.R_OK | os.W_OK | os.X_OK)
        return may_write and all(can_hand_over(each.stat()) for each in (there, model))
    except OSError:
        return False


def discard_rewrites(records: Sequence[Expected], edits: Edits) -> None:
    """A retry of a parked rewrite could double a record that goes into the store."""
    for entry in filter(None, map(edits.records.failed_rewrite, records)):
        actions.discard_entry(edits, entry, "its record is restored into the store instead", at=time.time())


def put_back(
    outbox: Path, survey: Survey, losses: Sequence[Loss], tell: Callable[[str], None], breathe: Breathe
) -> dict[str, str]:
    """Gives the ids that it withheld, each with why. Blocking code. Raises `StoreError` or `OutboxError`."""

    def progress(step: str) -> None:
        breathe()
        tell(step)

    def put(due: list[Loss], *, is_bare: bool) -> dict[str, str]:
        assert survey.folder
        additions = _additions(records, due, progress, is_bare=is_bare)
        return add(
            survey.folder, additions, has_columns=survey.has_columns, mode=check.mode, progress=progress
        )

    with read_only(outbox) as queries:
        records, check = queries.records, queries.checks.of(survey.namespace)
        # First, since nothing would show that it is owed once the records are back.
        if survey.folder and check.loss:
            survey.registrations = dict(_put_back_namespaces(records, survey.folder, check))
        # Another run may have begun to write an earlier value over HTTP, which would land on top.
        rewritten = records.rewritten_since(survey.namespace, survey.last_id)
        below = {
            each.record.memory_id: "an earlier value of its key is being written again; try again"
            for each in (losses if rewritten else ())
            if each.fate is Fate.LOST and rewritten.get(each.record.key, math.inf) < each.record.written_at
        }
        withheld = put([each for each in losses if each.record.memory_id not in below], is_bare=False)
        # A deletion matters more than the attributes of its tombstone.
        again = [each for each in losses if each.record.memory_id in withheld and each.record.deleted_at]
        for each in again:
            del withheld[each.record.memory_id]
        return withheld | (put(again, is_bare=True) if again else {}) | below


def _put_back_namespaces(records: Records, folder: Path, check: Check) -> Iterator[tuple[str, str | None]]:
    """Registers this one. After a loss of the whole store it also makes the empty ones, as no record will."""
    kept = records.setting(registration.REGISTRATION)
    empty = records.empty_namespaces() - {folder.name} if check.loss in WHOLE else set()
    for each in (folder, *(folder.parent / name for name in sorted(empty))):
        try:
            if is_made := each != folder and not os.path.lexists(each):
                make_empty_namespace(each, check.mode)
            if (kept and registration.put_back(each, kept, check.mode)) or is_made:
                yield each.name, None
        except StoreError as error:
            yield each.name, str(error)


def _additions(
    records: Records, losses: Sequence[Loss], progress: Callable[[str], None], *, is_bare: bool
) -> Iterator[Addition]:
    for start in range(0, len(losses), _BATCH):
        progress(Counted(start, len(losses), "records restored"))
        batch = losses[start : start + _BATCH]
        ids = [each.record.id for each in batch]
        bodies, withdrawn = records.bodies(ids), records.no_longer_standing(ids)
        for loss in batch:
            record = loss.record
            if record.id not in bodies or (record.id in withdrawn) == (loss.fate is Fate.LOST):
                continue
            body = bodies[record.id]
            if loss.fate is not Fate.LOST:
                yield from _deletion(records, loss, body, is_bare=is_bare)
            elif row := record_row(records, record, body):
                line, at = best_line(record, body) or as_line(row), record.stored_at
                if loss.stand_in:
                    line, at = _first_line(records, record, row), record.written_at
                yield Addition(record.memory_id, partition_of(row.get("domain"), at), line + b"\n")


def _first_line(records: Records, rewrite: Expected, row: Row) -> bytes:
    first = records.with_memory_id(rewrite.namespace, rewrite.first_id)
    line = first and line_of(records, first, records.bodies([first.id])[first.id])
    return line or as_line(row | {"id": rewrite.first_id, "timestamp": stored_time(rewrite.written_at)})


def _deletion(records: Records, loss: Loss, body: Body, *, is_bare: bool) -> Iterator[Addition]:
    """The tombstone goes beside its record, which comes too if the store lacks it."""
    record, seen = loss.record, loss.seen
    row = record_row(records, record, body)
    if seen:
        lines, partition = [], seen.file.rpartition("/")[0]
        known = {"id": record.memory_id, "key": record.key, "domain": partition.partition("/")[0]}
        row = row or row_of(known | {"content": "deleted"}, seen.time)
    elif row:
        lines, partition = [] if is_bare else [row], partition_of(row.get("domain"), record.stored_at)
    else:
        return
    tombstone = tombstone_row(records, record, body, row=row, after=seen.time if seen else record.stored_at)
    lines.append(tombstone | {"attributes": {}} if is_bare else tombstone)
    yield Addition(record.memory_id, partition, b"".join(as_line(each) + b"\n" for each in lines))


@dataclass
class Rewriter:
    """Restores over HTTP. A key's values go one after the other, and several keys at a time."""

    engine: Callable[[], Awaitable[Engine]]
    attempts: int
    wait: float
    credential: Headers = field(repr=False)
    # Waits for leave to write one more record, and gives why not if there is none.
    admit: Callable[[], Awaitable[str | None]] | None = None
    # Whether a rewrite that was parked is tried again. Only a person should ask for that.
    retries_parked: bool = True
    # Why no more rewrites are begun: the next would meet the same.
    _trouble: str | None = None

    async def rewrite(self, losses: Sequence[Loss], progress: Callable[[str], None]) -> list[Loss]:
        """`losses` are of one namespace, the oldest first. Gives them as they stand afterwards."""
        by_key: dict[str, list[Loss]] = {}
        for loss in losses:
            by_key.setdefault(loss.record.key, []).append(loss)
        done, keys = list[Loss](), iter(by_key.values())

        async def work() -> None:
            for versions in keys:
                is_in_order = True
                for loss in versions:
                    progress(Counted(len(done), len(losses), "records written again"))
                    done.append(await self._attempt(loss, is_in_order=is_in_order))
                    # One that can never go has no remedy left, and holds up no other.
                    is_in_order = done[-1].remedy is None

        self._trouble = None
        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        return done

    async def _attempt(self, loss: Loss, *, is_in_order: bool) -> Loss:
        if not is_in_order:
            return loss._replace(obstacle="not tried: an earlier value of its key has to go first")
        if why := self._trouble or (self.admit and await self.admit()):
            return loss._replace(obstacle=f"not tried: {why}")
        try:
            return await self._rewrite(loss)
        except (Obsolete, Refusal) as reason:
            return loss._replace(remedy=None, obstacle=f"not written again: {reason}")
        except actions.Declined as reason:
            return loss._replace(obstacle=f"not written again: {reason}")
        except OutboxError as error:
            self._trouble = str(error)
            return loss._replace(obstacle=f"not written again: {error}")

    async def _rewrite(self, loss: Loss) -> Loss:
        engine = await self.engine()
        record = partial(
            actions.record_rewrite,
            lost=loss.record,
            credential=self.credential,
            sealer=engine.outbox.sealer,
            attempts=self.attempts,
            retries_parked=self.retries_parked,
        )
        entry = await engine.outbox.write(record)
        entry = await engine.resume(entry, attempts=self.attempts, deadline=monotonic() + self.wait)
        if entry.state is State.CONFIRMED:
            reason = judge.STOOD_IN._replace(cause=f"written again as entry {entry.id}")
            return Loss(loss.record, reason, stand_in=entry.memory_id)
        if entry.state is State.REJECTED:
            raise Obsolete(entry.cause)
        if entry.is_open:
            self._trouble = standing(entry)
        return loss._replace(obstacle=f"not restored: {standing(entry)}")
