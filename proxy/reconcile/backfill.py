"""Carries out a plan: one write at a time, oldest first, and no further once DuckBrain is in trouble."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from outbox.errors import OutboxError
from proxy.delivery.errands import Errand, Result, Writer
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.delivery.rewrites import UNSETTLED
from proxy.duckbrain.reads import Reads, Unreadable
from proxy.health.words import counted
from proxy.reconcile.census import Census
from proxy.reconcile.evidence import Progress
from proxy.reconcile.plan import Plan
from proxy.reconcile.project import Filling

_FIRST_CHECK = 2.0


class Written(NamedTuple):
    tick: int
    key: str
    # The confirmed record. Without it and without `error`, another writer got there first.
    memory_id: str | None = None
    error: str | None = None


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
    namespace: str, plan: Plan, writer: Writer, reads: Reads, *, force: bool, progress: Progress
) -> list[Written]:
    """What became of each write of the plan."""
    steps = [(tick, entry.key, partial(writer.resume, entry)) for tick, entry in plan.resumed.items()]
    for each in plan.backfills:
        tick_keys = () if force else (each.key, *sorted(each.rivals))
        errand = Errand(namespace, each.body, "backfill", each.tick, each.rivals, tick_keys)
        steps.append((each.tick, each.key, partial(writer.write, errand)))
    written: list[Written] = []
    trouble = None
    for tick, key, step in sorted(steps, key=lambda step: step[0]):
        if trouble:
            written.append(Written(tick, key, error=f"not tried: {trouble}"))
            continue
        progress(f"backfilling tick {tick}: {len(written):,} of {len(steps):,} done")
        try:
            result = await _while_readable(step(), reads)
        except (OutboxError, Unreadable) as error:
            result = Result(error=(trouble := str(error)))
        else:
            if result.error:
                trouble = UNSETTLED if UNSETTLED in result.error else await _trouble(reads)
        written.append(Written(tick, key, result.memory_id, result.error))
    return written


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
