"""Carries out a plan: one write at a time, oldest first, and no further once DuckBrain is in trouble."""

import asyncio
from collections.abc import Awaitable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from outbox.errors import OutboxError
from outbox.narrations import Narrations
from proxy.delivery.errands import Errand, Result, Writer
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.delivery.rewrites import UNSETTLED
from proxy.duckbrain.reads import Reads, Unreadable
from proxy.duckbrain.records import Record
from proxy.health.words import counted
from proxy.reconcile.census import Census, is_backfill
from proxy.reconcile.evidence import LocalOutbox, Progress
from proxy.reconcile.plan import Plan
from proxy.reconcile.project import Filling
from proxy.reconcile.rivals import served_under

_FIRST_CHECK = 2.0


class Written(NamedTuple):
    tick: int
    key: str
    # The confirmed record. Without it and without `error`, another writer got there first.
    memory_id: str | None = None
    error: str | None = None
    # Whether the tick had a second record afterwards.
    is_doubled: bool = False


def refusal(census: Census, plan: Plan, filling: Filling) -> str | None:
    """Why the plan must not be carried out as it is, if it must not."""
    writes = len(plan.backfills)
    if writes and not census.evidence.served.exists and not filling.create_namespace:
        return (
            f"the namespace {census.project.namespace!r} does not exist; "
            "check its spelling, or add --create-namespace"
        )
    if filling.max_writes is not None and writes > filling.max_writes:
        return f"the plan has {counted(writes, 'write')}, more than --max-writes {filling.max_writes}"
    return None


async def fill(
    census: Census,
    plan: Plan,
    writer: Writer,
    reads: Reads,
    *,
    outbox: LocalOutbox | None,
    force: bool,
    progress: Progress,
) -> list[Written]:
    """What became of each write of the plan.

    The writer looks at the tick just before each POST. DuckBrain has no conditional write, so a run that
    shares no outbox with this one can still get in between, and would go on doing so tick after tick.
    """
    namespace = census.project.namespace
    steps = [(tick, entry.key, partial(writer.resume, entry)) for tick, entry in plan.resumed.items()]
    for each in plan.backfills:
        tick_keys = () if force else (each.key, *sorted(each.rivals))
        errand = Errand(namespace, each.body, "backfill", each.tick, each.rivals, tick_keys)
        steps.append((each.tick, each.key, partial(writer.write, errand)))

    async def is_shared(keys: list[str]) -> bool:
        """Whether the tick was written through this run's outbox, whose writers take turns."""
        since = census.evidence.began.earliest()
        question = partial(Narrations.has_narrated, namespace=namespace, keys=keys, since=since)
        return outbox is not None and await asyncio.to_thread(outbox.ask, question, False)

    written: list[Written] = []
    trouble = None
    for tick, key, step in sorted(steps, key=lambda step: step[0]):
        if trouble:
            written.append(Written(tick, key, error=f"not tried: {trouble}"))
            continue
        progress(f"backfilling tick {tick}: {len(written):,} of {len(steps):,} done")
        done = Written(tick, key)
        try:
            done = Written(tick, key, *await _while_readable(step(), reads))
            if done.error:
                trouble = UNSETTLED if UNSETTLED in done.error else await _trouble(reads)
            else:
                keys = [key, *census.keys_of(tick)]
                done, records = await look_after(done, keys, reads)
                trouble = done.error
                if not done.memory_id and any(map(is_backfill, records)) and not await is_shared(keys):
                    trouble = trouble or f"another run has just backfilled tick {tick}; let it finish"
        except (OutboxError, Unreadable) as error:
            done = done._replace(error=(trouble := str(error)))
        written.append(done)
    return written


async def look_after(done: Written, keys: Collection[str], reads: Reads) -> tuple[Written, list[Record]]:
    """With an error unless the write is known to stand alone, and with the records under the tick's keys."""
    try:
        with or_no_verdict():
            records = await served_under(keys, reads)
    except NoVerdict as error:
        return done._replace(error=f"tick {done.tick} could not be checked for a second record: {error}"), []
    other = next((each for each in records if each.id != done.memory_id), None)
    if done.memory_id and other:
        cause = (
            f"another writer narrated tick {done.tick} at the same time, "
            f"so the backfill {done.memory_id} stands beside {other.id} under {other.key}"
        )
        return done._replace(error=cause, is_doubled=True), records
    return done, records


async def _trouble(reads: Reads) -> str | None:
    """Whether a write has failed for a reason that the next one would meet too."""
    try:
        with or_no_verdict():
            await reads.check_readable()
    except NoVerdict as error:
        return str(error)
    return None


async def _while_readable(write: Awaitable[Result], reads: Reads) -> Result:
    """Raises `Unreadable`, since no wait confirms a write to such a namespace. Its entry stays."""
    writing = asyncio.ensure_future(write)
    watching = asyncio.create_task(_until_unreadable(reads))
    try:
        await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
        if not writing.done():
            raise watching.result()
        return writing.result()
    finally:
        writing.cancel()
        watching.cancel()
        await asyncio.wait([writing, watching])


async def _until_unreadable(reads: Reads) -> Unreadable:
    pause = _FIRST_CHECK
    while True:
        await asyncio.sleep(pause)
        pause *= 2
        with suppress(NoVerdict), or_no_verdict():
            with suppress(Unreadable):  # the first record of a namespace, landing mid-check, looks the same
                await reads.check_readable()
                continue
            try:
                await reads.check_readable()
            except Unreadable as error:
                return error
