"""The rounds of the watch: take a census, keep it, tell what is new, and fill what is overdue."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

import structlog

from outbox.edits import Edits
from outbox.errors import OutboxError
from outbox.store import Outbox
from outbox.watched import Lasting, Watched
from proxy.delivery.courier import Courier
from proxy.delivery.errands import ThroughOutbox
from proxy.delivery.handover import Handover
from proxy.delivery.policy import Policy
from proxy.delivery.readback import secrets_in
from proxy.duckbrain.reads import Reads
from proxy.duckbrain.write import Write, well_formed
from proxy.reconcile.evidence import NoVerdict
from proxy.reconcile.project import Filling
from proxy.watch import child
from proxy.watch.filler import WAIT_FOR_BACKFILL, Filler
from proxy.watch.findings import Findings, Order
from proxy.watch.keycheck import KeyCheck, WrongKey
from proxy.watch.metrics import ProjectMetrics, WatchMetrics
from proxy.watch.settings import Watch

log = structlog.get_logger()

_CENSUSES_AT_ONCE = 2


class Watcher:
    """One project's watch."""

    def __init__(
        self,
        watch: Watch,
        kept: tuple[Watched, list[Lasting]],
        outbox: Outbox,
        courier: Courier,
        policy: Policy,
        metrics: ProjectMetrics,
        slots: asyncio.Semaphore,
        turns: asyncio.Lock,
    ) -> None:
        self.check_key = KeyCheck(watch, metrics)
        self._watch = watch
        self._watched, self._lasting = kept
        self._outbox = outbox
        self._metrics = metrics
        self._slots = slots
        self._filling = Filling(max_body=policy.max_body)
        self._get = partial(
            courier.link.get_aside, outbox.sealer.identify(watch.credential), watch.credential
        )
        handover = Handover.within_driver(outbox, courier, policy)
        writer = ThroughOutbox(handover, policy, policy.max_attempts, WAIT_FOR_BACKFILL, watch.credential)
        reads = Reads(self._get, watch.project.namespace, hide=secrets_in(watch.credential))
        self._filler = Filler(watch, outbox, writer, reads, metrics, turns)
        self._in_round = asyncio.Lock()
        self._told: str | None = None
        metrics.show(self._watched)

    async def run(self) -> None:
        while True:
            await self.round()
            await asyncio.sleep(self._watch.interval)

    async def round(self) -> Watched:
        """Never raises: whatever goes wrong is this round's lack of a verdict."""
        async with self._in_round:
            try:
                await self._round()
            except NoVerdict as error:
                await self._note_no_verdict(well_formed(str(error)))
            except Exception as error:
                log.exception("watch.failed", namespace=self._watched.namespace)
                await self._note_no_verdict(f"the round failed ({type(error).__name__}); see the proxy's log")
            return self._watched

    async def _round(self) -> None:
        started_at = time.time()
        tried, stopped_by = await self._filler.fill(await self._census(), started_at=started_at)
        if stopped_by != self._watched.not_filled:
            await self._keep(self._watched._replace(not_filled=stopped_by), Edits.keep_watched)
        if tried:  # or a gap that has been filled would be shown until the next round
            await self._census()

    async def _census(self) -> child.Taken:
        filler = self._filler
        async with self._slots:
            order = Order(
                self._watched, self._lasting, time.time(), self._filling, filler.plans, tuple(filler.failed)
            )
            job = child.Job(self._watch.project, self._outbox.path, order, secrets_in(self._watch.credential))
            taken = await child.take(job, self._get)
        findings = taken.findings
        self._lasting = findings.lasting
        self.check_key.learn(findings)
        self._tell(findings)
        await self._keep(
            findings.watched, partial(Edits.keep_census, strip=findings.strip, lasting=findings.lasting)
        )
        return taken

    def _tell(self, findings: Findings) -> None:
        namespace = self._watched.namespace
        if self._told:
            log.info("watch.recovered", namespace=namespace)
            self._told = None
        for gap in findings.newly_overdue:
            log.warning("watch.gap", namespace=namespace, tick=gap.tick, status=gap.status, key=gap.key[:200])
        if more := findings.newly_overdue_count - len(findings.newly_overdue):
            log.warning("watch.more_gaps", namespace=namespace, count=more)
        self._metrics.found.inc(findings.newly_overdue_count)

    async def _note_no_verdict(self, cause: str) -> None:
        """The gaps of the last census stand, and so does the start of their grace."""
        if cause != self._told:
            log.warning("watch.no_verdict", namespace=self._watched.namespace, cause=cause)
            self._told = cause
        await self._keep(self._watched._replace(round_at=time.time(), no_verdict=cause), Edits.keep_watched)

    async def _keep(self, watched: Watched, change: Callable[[Edits, Watched], None]) -> None:
        self._watched = watched
        self._metrics.show(watched)
        try:
            await self._outbox.write(lambda edits: change(edits, watched))
        except OutboxError as error:
            log.error("watch.unsaved", namespace=watched.namespace, cause=str(error))


class Watchers:
    def __init__(self, by_namespace: dict[str, Watcher]) -> None:
        self.by_namespace = by_namespace
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(watcher.run()) for watcher in self.by_namespace.values()]

    async def stop(self) -> None:
        """A backfill that is under way stays in the outbox, like any other write."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def check_key(self, write: Write) -> WrongKey | None:
        watcher = self.by_namespace.get(write.namespace)
        return await watcher.check_key(write.key) if watcher else None


def _take_up(edits: Edits, watches: Sequence[Watch]) -> list[tuple[Watched, list[Lasting]]]:
    """What an earlier run kept of each project. Any other is forgotten, since nothing would update it."""
    earlier = {each.namespace: each for each in edits.watched()}
    kept = []
    for watch in watches:
        fresh = Watched(watch.project.namespace, watch.interval, watch.grace, watch.backfill)
        watched = earlier.pop(fresh.namespace, fresh)._replace(
            interval=watch.interval, grace=watch.grace, backfill=watch.backfill
        )
        edits.keep_watched(watched)
        kept.append((watched, edits.lasting(watched.namespace)))
    for namespace in earlier:
        edits.forget_watched(namespace)
    return kept


async def make_watchers(
    watches: Sequence[Watch], outbox: Outbox, courier: Courier, policy: Policy
) -> Watchers:
    """Raises `OutboxError`."""
    metrics, slots, watchers = WatchMetrics(courier.metrics), asyncio.Semaphore(_CENSUSES_AT_ONCE), {}
    turns = asyncio.Lock()
    for watch, kept in zip(watches, await outbox.write(partial(_take_up, watches=watches)), strict=True):
        namespace = watch.project.namespace
        own = ProjectMetrics(metrics, namespace)
        watchers[namespace] = Watcher(watch, kept, outbox, courier, policy, own, slots, turns)
    return Watchers(watchers)
