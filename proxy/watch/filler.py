"""Fills one project's overdue gaps, with more caution than an operator who has just read the plan."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import structlog

from outbox.narrations import Narrations
from outbox.store import Outbox
from proxy.delivery.errands import Errand, Result, Writer
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.delivery.rewrites import UNSETTLED
from proxy.duckbrain.reads import Reads
from proxy.duckbrain.write import well_formed
from proxy.reconcile.backfill import Written, look_after
from proxy.reconcile.moments import Moment
from proxy.reconcile.rivals import served_under, turn_at_tick
from proxy.watch.child import Taken, stamp_of
from proxy.watch.findings import Planned
from proxy.watch.metrics import ProjectMetrics
from proxy.watch.settings import Watch

log = structlog.get_logger()

WAIT_FOR_BACKFILL = 60.0
# Checks a namespace, and gives whether it has lost records.
HasLoss = Callable[[str], Awaitable[bool]]


class Filler:
    def __init__(
        self,
        watch: Watch,
        outbox: Outbox,
        writer: Writer,
        reads: Reads,
        metrics: ProjectMetrics,
        turns: asyncio.Lock,
        has_loss: HasLoss,
    ) -> None:
        """All projects share `turns`, since a process may have only one turn at a tick."""
        self._watch = watch
        self._outbox = outbox
        self._writer = writer
        self._reads = reads
        self._turns = turns
        self._has_loss = has_loss
        self._metrics = metrics
        self._planned_before: set[Planned] = set()
        # The ticks whose backfill failed, the latest last. They wait, so that one cannot hold up the rest.
        self.failed: dict[int, None] = {}

    @property
    def plans(self) -> int:
        """A round plans the next one's backfills too, or that would have none that were planned twice."""
        return 2 * self._watch.max_writes if self._watch.backfill else 0

    async def fill(self, taken: Taken, *, began: Moment) -> tuple[int, str | None]:
        """Gives the number of backfills tried, and why it stopped short if it did."""
        findings, project = taken.findings, self._watch.project
        if self._watch.backfill and not self._watch.max_writes:
            return 0, "max_writes is 0"
        # A ledger can stand still half rewritten, but it is not caught at the same half twice.
        agreed, self._planned_before = self._planned_before, set(findings.planned)
        due = [each for each, is_overdue in findings.planned.items() if is_overdue and each in agreed]
        if due and not findings.namespace_exists:
            return 0, "the watch does not create a namespace; check its spelling, or use --create-namespace"
        tried = 0
        for planned in due[: self._watch.max_writes]:
            if not project.events or await asyncio.to_thread(stamp_of, project.events) != taken.stamp:
                return tried, "the ledger changed during the round, so backfills wait for the next"
            tried += 1
            if error := (await self.write(planned, began)).error:
                return tried, f"the backfill of tick {planned.tick} failed: {error}"
        return tried, findings.left if self._watch.backfill else None

    async def write(self, planned: Planned, began: Moment) -> Result:
        """`began` is when the census began that it was planned from."""
        project, (tick, key, body, rivals) = self._watch.project, planned
        errand = Errand(project.namespace, body, "backfill", tick, rivals, (key, *sorted(rivals)))
        try:
            with or_no_verdict():
                result = await self._unless_narrated(errand, key, began)
        except NoVerdict as error:
            result = Result(error=well_formed(str(error)))
        if result.memory_id:
            done, _ = await look_after(Written(tick, key, result.memory_id), (key, *rivals), self._reads)
            result = result._replace(error=done.error and well_formed(done.error))

        self.failed.pop(tick, None)
        about = {**self._watch.about, "tick": tick, "key": key[:200]}
        if result.error:
            self.failed[tick] = None
            self._metrics.backfills["failed"].inc()
            log.error("watch.backfill_failed", **about, cause=result.error)
        elif result.memory_id:
            self._metrics.backfills["confirmed"].inc()
            log.info("watch.backfilled", **about, memory_id=result.memory_id)
        return result

    async def _unless_narrated(self, errand: Errand, key: str, began: Moment) -> Result:
        """The write's own condition covers its key, but the tick may have been narrated under another."""
        if await self._has_loss(errand.namespace):
            return Result(error=UNSETTLED)
        async with AsyncExitStack() as stack:
            if errand.rivals:
                await stack.enter_async_context(self._turns)
                await stack.enter_async_context(
                    turn_at_tick(errand, self._outbox.path, wait=WAIT_FOR_BACKFILL)
                )
                if await served_under(errand.rivals, self._reads):
                    return Result()
            # Asked last, since it also sees what has left the outbox in the meantime.
            keys, since = (key, *errand.rivals), began.earliest()
            is_narrated = await self._outbox.read(
                lambda queries: Narrations(queries).has_narrated(errand.namespace, keys, since=since)
            )
            return Result() if is_narrated else await self._writer.write(errand)
