"""The rounds of the watch: take a census, keep it, tell what is new, and fill what is overdue."""

import asyncio
import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial

import structlog

from outbox.edits import Edits
from outbox.entry import Entry, Operation, Update
from outbox.errors import OutboxError
from outbox.states import Move
from outbox.store import Outbox
from outbox.watched import Lasting, Watched
from proxy.delivery.courier import Courier
from proxy.delivery.errands import Result, ThroughOutbox
from proxy.delivery.failures import NoVerdict
from proxy.delivery.handover import Handover
from proxy.delivery.policy import Policy
from proxy.delivery.readback import emptied_in, secrets_in
from proxy.duckbrain.reads import ReadFailed, Reads
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import Write, well_formed
from proxy.reconcile.moments import Moment
from proxy.reconcile.project import Filling
from proxy.watch import child
from proxy.watch.filler import WAIT_FOR_BACKFILL, Filler, HasLoss
from proxy.watch.finder import Finder
from proxy.watch.findings import Findings, Order, Planned
from proxy.watch.inspection import Inspection
from proxy.watch.keycheck import KeyCheck, WrongKey
from proxy.watch.metrics import ProjectMetrics, WatchMetrics
from proxy.watch.settings import Watch
from proxy.watch.tally import Tally

log = structlog.get_logger()

_CENSUSES_AT_ONCE = 2
_RETRY = 60
_LONGEST_READ = 900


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
        has_loss: HasLoss,
        finder: Finder,
    ) -> None:
        self._finder = finder
        self.check_key = KeyCheck(watch, metrics)
        self.watch = watch
        self._watched, self.lasting = kept
        self._outbox = outbox
        self._metrics = metrics
        self._slots = slots
        self._filling = Filling(max_body=policy.max_body)
        self._link = courier.link
        self._get_aside = partial(
            courier.link.get_aside, outbox.sealer.identify(watch.credential), watch.credential
        )
        handover = Handover.within_driver(outbox, courier, policy)
        writer = ThroughOutbox(handover, policy, policy.max_attempts, WAIT_FOR_BACKFILL, watch.credential)
        namespace, hide = watch.project.namespace, secrets_in(watch.credential)
        reads = Reads(self._get, namespace, hide=hide, emptied=emptied_in(outbox, namespace))
        self._filler = Filler(watch, outbox, writer, reads, metrics, turns, has_loss)
        self._in_round, self._inspecting = asyncio.Lock(), asyncio.Lock()
        self._told: str | None = None
        self._saving: set[asyncio.Task[None]] = set()
        self._doubt: str | None = None
        self.tally: Tally | None = None
        # While a census is taken, the entries that are confirmed. Its listing may be older than they are.
        self._meanwhile: list[Entry] | None = None
        metrics.show(self._watched)

    async def run(self) -> None:
        while True:
            # Sooner after a blind round, so that it is soon known whether that lasts, and when it ends.
            blind_rounds = (await self.round()).blind_rounds
            await asyncio.sleep(min(self.watch.interval, _RETRY * blind_rounds or self.watch.interval))

    async def _get(self, target: str, max_bytes: int) -> Reply:
        """Callers go first under the rate limit, and must not keep the watch from looking unnoticed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_READ):
                return await self._get_aside(target, max_bytes)
        raise ReadFailed(f"a read got no turn and no answer within {_LONGEST_READ // 60} minutes")

    async def round(self) -> Watched:
        """Never raises: whatever goes wrong is this round's lack of a verdict."""
        async with self._in_round:
            try:
                await self._round()
            except NoVerdict as error:
                await self._note_no_verdict(well_formed(str(error)))
            except Exception as error:
                log.exception("watch.failed", **self.watch.about)
                await self._note_no_verdict(f"the round failed ({type(error).__name__}); see the proxy's log")
            # A pause is the operator's own way to keep the proxy from looking.
            count = self._watched.blind_rounds + (not self._link.paused) if self._watched.unseen else 0
            if count != self._watched.blind_rounds:
                await self._keep(self._watched._replace(blind_rounds=count), Edits.keep_watched)
            return self._watched

    async def inspect(self, tick: int) -> Inspection:
        """From a census of its own, which changes nothing that the watch keeps."""
        # One at a time, so that a reader's requests never queue up in front of the rounds.
        async with self._inspecting, self._slots:
            order = Order(self._watched, [], Moment.now(), self._filling)
            return await child.inspect(child.Inquiry(await self._job(order), tick), self._get)

    async def backfill(self, tick: int, digest: str) -> Result:
        """Write the backfill that an inspection gave, if it still would. Raises `NoVerdict` if not."""
        async with self._in_round:
            began, found = Moment.now(), await self.inspect(tick)
            if why := found.no_verdict or found.not_filled:
                raise NoVerdict(why)
            if found.backfill is None:
                raise NoVerdict("it is no gap")
            if found.digest != digest:
                raise NoVerdict("its backfill has changed since it was shown")
            planned = Planned(tick, found.backfill.key, found.backfill.body, found.backfill.rivals)
            return await self._filler.write(planned, began)

    async def _job(self, order: Order) -> child.Job:
        watch, found = self.watch, await self._finder.roots_for(self.watch)
        return child.Job(watch.project, self._outbox.path, order, secrets_in(watch.credential), found)

    def note_confirmed(self, entry: Entry) -> None:
        """Closes the gap that the entry narrates, if there is one."""
        if self._meanwhile is not None:
            self._meanwhile.append(entry)
        if self.tally and self.tally.close(entry):
            self._keep_tally(self.tally, self._watched)

    async def _round(self) -> None:
        began = Moment.now()
        tried, stopped_by = await self._filler.fill(await self._census(), began=began)
        if stopped_by != self._watched.not_filled:
            await self._keep(self._watched._replace(not_filled=stopped_by), Edits.keep_watched)
        if tried:  # or a gap that has been filled would be shown until the next round
            await self._census()

    async def _census(self) -> child.Taken:
        filler = self._filler
        async with self._slots:
            order = Order(
                self._watched, self.lasting, Moment.now(), self._filling, filler.plans, tuple(filler.failed)
            )
            self._meanwhile = meanwhile = list[Entry]()
            try:
                taken = await child.take(await self._job(order), self._get)
            finally:
                self._meanwhile = None
        findings, tally = taken.findings, taken.findings.tally
        assert tally is not None
        self.tally = tally
        for entry in meanwhile:
            tally.close(entry)
        self.check_key.learn(findings)
        self._tell(findings)
        await self._keep_tally(tally, findings.watched)
        return taken

    def _keep_tally(self, tally: Tally, earlier: Watched) -> "asyncio.Task[None]":
        self.lasting = tally.lasting()
        change = partial(Edits.keep_census, strip=tally.strip(), lasting=self.lasting)
        return self._keep(tally.watched(earlier), change)

    def _tell(self, findings: Findings) -> None:
        about = self.watch.about
        if self._told:
            log.info("watch.recovered", **about)
            self._told = None
        if findings.doubt and not self._doubt:
            log.warning("watch.keys_in_doubt", **about, cause=findings.doubt)
        self._doubt = findings.doubt
        for gap in findings.newly_overdue:
            log.warning("watch.gap", **about, tick=gap.tick, status=gap.status, key=gap.key[:200])
        if more := findings.newly_overdue_count - len(findings.newly_overdue):
            log.warning("watch.more_gaps", **about, count=more)
        self._metrics.found.inc(findings.newly_overdue_count)

    async def _note_no_verdict(self, cause: str) -> None:
        """The gaps of the last census stand, and so does the start of their grace."""
        if cause != self._told:
            log.warning("watch.no_verdict", **self.watch.about, cause=cause)
            self._told = cause
        watched = self._watched._replace(round_at=time.time(), no_verdict=cause)
        await self._keep(watched, Edits.keep_watched)

    def _keep(self, watched: Watched, change: Callable[[Edits, Watched], None]) -> "asyncio.Task[None]":
        """Shows it at once, and saves it in a task, since a subscriber cannot wait."""
        self._watched = watched
        self._metrics.show(watched)
        saving = asyncio.create_task(self._save(watched, change))
        self._saving.add(saving)
        saving.add_done_callback(self._saving.discard)
        return saving

    async def _save(self, watched: Watched, change: Callable[[Edits, Watched], None]) -> None:
        try:
            await self._outbox.write(lambda edits: change(edits, watched))
        except OutboxError as error:
            log.error("watch.unsaved", **self.watch.about, cause=str(error))


class Watchers:
    def __init__(self, by_namespace: dict[str, Watcher], maker: "_Maker | None" = None) -> None:
        self._maker = maker
        self._tasks: dict[Watcher, asyncio.Task[None]] = {}
        self._is_started = False
        self._index(list(by_namespace.values()))

    def _index(self, watchers: list[Watcher]) -> None:
        self.by_name = {each.watch.project.name: each for each in watchers}
        self._sharing: dict[str, list[Watcher]] = {}
        for each in watchers:
            self._sharing.setdefault(each.watch.project.namespace, []).append(each)
        # The first project of each.
        self.by_namespace = {namespace: sharing[0] for namespace, sharing in self._sharing.items()}

    def start(self) -> None:
        self._is_started = True
        for watcher in self.by_name.values():
            if watcher not in self._tasks:
                self._tasks[watcher] = asyncio.create_task(watcher.run())

    async def stop(self) -> None:
        """A backfill that is under way stays in the outbox, like any other write."""
        self._is_started = False
        await self._end(list(self._tasks))

    async def _end(self, watchers: list[Watcher]) -> None:
        tasks = [self._tasks.pop(each) for each in watchers if each in self._tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def replace(self, watches: Sequence[Watch]) -> None:
        """Watch these instead. An unchanged project runs on. Raises `OutboxError`, and then all do."""
        assert self._maker is not None
        wanted = {watch.project.name: watch for watch in watches}
        same = {name: each for name, each in self.by_name.items() if each.watch == wanted.get(name)}
        # First, or a round that ends or a gap that closes would save a project that has just been forgotten.
        ended = [each for name, each in self.by_name.items() if name not in same]
        await self._end(ended)
        for each in ended:
            each.tally = None
        try:
            made = await self._maker.make([each for name, each in wanted.items() if name not in same], same)
            for name in self.by_name.keys() - wanted.keys():
                self._maker.metrics.forget(name)
            self._index([same.get(name) or made[name] for name in wanted])
        finally:
            if self._is_started:
                self.start()

    def note(self, update: Update) -> None:
        """A subscriber of the outbox."""
        entry = update.entry
        if entry and update.action in (Move.CONFIRM, Move.ADOPT) and entry.operation is not Operation.REMOVE:
            for watcher in self._sharing.get(entry.namespace, ()):
                watcher.note_confirmed(entry)

    async def check_key(self, write: Write) -> WrongKey | None:
        for watcher in self._sharing.get(write.namespace, ()):
            if wrong := await watcher.check_key(write.key):
                return wrong
        return None


class _Maker:
    """Has what all watchers share."""

    def __init__(self, outbox: Outbox, courier: Courier, policy: Policy, has_loss: HasLoss) -> None:
        self._has_loss = has_loss
        self._finder = Finder(outbox, courier.link)
        self.metrics = WatchMetrics(courier.metrics)
        self._delivery = outbox, courier, policy
        self._slots, self._turns = asyncio.Semaphore(_CENSUSES_AT_ONCE), asyncio.Lock()

    async def make(self, watches: Sequence[Watch], running: Container[str] = ()) -> dict[str, Watcher]:
        outbox, courier, policy = self._delivery
        earlier = await outbox.write(partial(_take_up, watches=watches, running=running))
        watchers = {}
        for watch, kept in zip(watches, earlier, strict=True):
            name = watch.project.name
            own = ProjectMetrics(self.metrics, name)
            watchers[name] = Watcher(
                watch,
                kept,
                outbox,
                courier,
                policy,
                own,
                self._slots,
                self._turns,
                self._has_loss,
                self._finder,
            )
        return watchers


def _take_up(
    edits: Edits, watches: Sequence[Watch], running: Container[str]
) -> list[tuple[Watched, list[Lasting]]]:
    """What an earlier run kept of each project. Any other is forgotten, since nothing would update it."""
    homes = {watch.project.name: watch.project.namespace for watch in watches}
    earlier = {}
    for each in edits.watched():
        if each.namespace == homes.get(each.name):
            earlier[each.name] = each
        elif each.name not in running:
            edits.forget_watched(each.name)
    kept = []
    for watch in watches:
        project = watch.project
        fresh = Watched(project.namespace, watch.interval, watch.grace, watch.backfill)
        watched = earlier.get(project.name, fresh)._replace(
            interval=watch.interval,
            grace=watch.grace,
            backfill=watch.backfill,
            alias=project.alias,
        )
        edits.keep_watched(watched)
        kept.append((watched, edits.lasting(project.name)))
    return kept


async def make_watchers(
    watches: Sequence[Watch], outbox: Outbox, courier: Courier, policy: Policy, has_loss: HasLoss
) -> Watchers:
    """Raises `OutboxError`."""
    maker = _Maker(outbox, courier, policy, has_loss)
    watchers = Watchers(await maker.make(watches), maker)
    outbox.subscribe(watchers.note)
    return watchers
