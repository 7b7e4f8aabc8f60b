"""The rounds of the watch: take a census, keep it, tell what is new, and fill what is overdue."""

import asyncio
import stat
import time
from collections.abc import Awaitable, Callable, Container, Hashable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog
from prometheus_client import Counter, Gauge

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Move, Operation, Update
from outbox.errors import OutboxError
from outbox.records import Narrations
from outbox.store import Outbox
from outbox.watched import Lasting, Watched
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.reads import ReadFailed, Reads, emptied_in
from proxy.duckbrain.replies import Reply, secrets_in
from proxy.duckbrain.write import Refusal, Write, well_formed
from proxy.engine.engine import Engine
from proxy.engine.rewrites import UNSETTLED
from proxy.metrics import Metrics
from proxy.reconcile import child
from proxy.reconcile.backfill import Written, look_after, served_under, turn_at_tick
from proxy.reconcile.child import Findings, Inspection, LedgerKeys, Order, Planned, Taken, Tally, stamp_of
from proxy.reconcile.evidence import Moment
from proxy.reconcile.keys import Family, Fit
from proxy.reconcile.ledger import LedgerError, parse_ledger
from proxy.reconcile.project import Filling, Watch
from proxy.reconcile.writers import Errand, LocalWriter, Result, Writer
from proxy.recovery.check import Checker, Source
from proxy.tasks import cancel, monotonic

# What the watch counts. The only label of a user's choosing is the name of a configured project.


class WatchMetrics:
    def __init__(self, metrics: Metrics) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"duckbrain_proxy_{name}", text, ("project", *labels), registry=metrics.registry)

        def gauge(name: str, text: str) -> Gauge:
            return metrics.gauge(name, text, "project")

        self.gaps = gauge("watch_gaps", "Gaps in the last census, overdue or not.")
        self.overdue = gauge("watch_overdue_gaps", "Gaps that have outlasted their grace.")
        self.has_verdict = gauge("watch_has_verdict", "1 if the latest round had a verdict.")
        self.census_at = gauge("watch_census_timestamp_seconds", "When the last census was taken, or 0.")
        self.found = counter("watch_gaps_found", "Gaps, each counted once, as it became overdue.")
        self.backfills = counter("watch_backfills", "The watch's backfills, by outcome.", "outcome")
        self.wrong_keys = counter("wrong_keys", "Writes under a misfiled key, by what was done.", "action")

    def forget(self, project: str) -> None:
        for metric in vars(self).values():
            for labels in {tuple(each.labels.values()) for each in metric.collect()[0].samples}:
                if labels[0] == project:
                    metric.remove(*labels)


class ProjectMetrics:
    """Each series starts at 0, so that an alert sees its first increase."""

    def __init__(self, metrics: WatchMetrics, namespace: str) -> None:
        self._metrics = metrics
        self.found = metrics.found.labels(namespace)
        self.backfills = {each: metrics.backfills.labels(namespace, each) for each in ("confirmed", "failed")}
        self.wrong_keys = {each: metrics.wrong_keys.labels(namespace, each) for each in ("warn", "refuse")}

    def show(self, watched: Watched) -> None:
        metrics, project = self._metrics, watched.name
        metrics.gaps.labels(project).set(watched.gaps)
        metrics.overdue.labels(project).set(watched.overdue)
        metrics.has_verdict.labels(project).set(bool(watched.census_at and not watched.no_verdict))
        metrics.census_at.labels(project).set(watched.census_at or 0)


# Fills one project's overdue gaps, with more caution than an operator who has just read the plan.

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


# Finds DuckBrain's store once for all the watched projects.

_HOUR = 3600


class Finder:
    """It looks anew when DuckBrain has come or gone, when a check has found another store, and hourly."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._began = monotonic()
        self._checker = Checker(engine.outbox, self._source)
        self._credentials: dict[str, Headers] = {}
        self._looked_in: Hashable = None

    async def roots_for(self, watch: Watch) -> list[Path]:
        if watch.project.store:
            return []
        self._credentials |= {"": watch.credential, watch.project.namespace: watch.credential}
        period = self._engine.upstream.changed.times_fired, (monotonic() - self._began) // _HOUR
        is_new, self._looked_in = period != self._looked_in, period
        with suppress(OutboxError):  # the census meets that too, and reports it
            return await (await self._checker.stores(anew=is_new)).found(watch.project.namespace)
        return []

    def _source(self, namespace: str) -> Source:
        credential = self._credentials.get(namespace, self._credentials[""])
        return Source(self._engine.background_get(credential), credential)


# Judges the key of a write as a census would judge it afterwards.

_TAIL = 128 * 1024
_PATIENCE = 1.0


class WrongKey(NamedTuple):
    # Printable ASCII of a bounded length, and so fit for a header.
    advice: str
    is_refused: bool

    def refusal(self) -> Refusal:
        return Refusal(400, "WRONG_KEY", self.advice)


class KeyCheck:
    def __init__(self, watch: Watch, metrics: ProjectMetrics) -> None:
        self._project = watch.project
        self._about = watch.about
        self._action = watch.wrong_key
        self._policy = watch.project.key_policy()
        self._metrics = metrics
        self._from_census = LedgerKeys()
        self._highest: dict[Family, int] = {}
        self._reading: asyncio.Task[LedgerKeys] | None = None

    def learn(self, findings: Findings) -> None:
        self._from_census, self._highest = findings.ledger_keys, findings.highest

    async def __call__(self, key: str) -> WrongKey | None:
        """None for a key that is to be left alone. Only one that looks misfiled ever waits."""
        filing = None if self._action == "allow" else self._policy.locate(key)
        if not filing or filing.fit is not Fit.MISFILED or not self._project.covers(filing.tick):
            return None
        known = (self._from_census, await self._from_tail())
        highest_tick = max((each.highest_tick for each in known if each.highest_tick), default=filing.tick)
        if filing.tick > highest_tick or any(key in each.named for each in known):
            return None

        right = self._policy.key_to_write(filing.tick, self._highest)
        self._metrics.wrong_keys[self._action].inc()
        log.warning(
            "key.misfiled",
            **self._about,
            key=key[:200],
            right_key=right[:200],
            action=self._action,
        )
        advice = f"this key does not count for tick {filing.tick}; write it under {ascii(right[:300])[1:-1]}"
        return WrongKey(advice, is_refused=self._action == "refuse")

    async def _from_tail(self) -> LedgerKeys:
        """An event can name its own key, and is usually appended just before the write."""
        if self._project.events is None:
            return LedgerKeys()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                if self._reading:  # one that is under way may have begun before the event was appended
                    await asyncio.wait([self._reading])
                if self._reading is None or self._reading.done():  # one thread at most, should the disk hang
                    self._reading = asyncio.create_task(asyncio.to_thread(_read_tail, self._project.events))
                return await asyncio.shield(self._reading)
        return LedgerKeys()


def _read_tail(path: Path) -> LedgerKeys:
    with suppress(OSError, LedgerError):
        file = path.stat()
        if stat.S_ISREG(file.st_mode):
            with path.open("rb") as ledger:
                ledger.seek(max(file.st_size - _TAIL, 0))
                return LedgerKeys.of(parse_ledger(ledger.read(_TAIL)))
    return LedgerKeys()


# The rounds of the watch: take a census, keep it, tell what is new, and fill what is overdue.

_CENSUSES_AT_ONCE = 2
_RETRY = 60
_LONGEST_READ = 900


class Watcher:
    """One project's watch."""

    def __init__(
        self,
        watch: Watch,
        kept: tuple[Watched, list[Lasting]],
        engine: Engine,
        metrics: ProjectMetrics,
        slots: asyncio.Semaphore,
        turns: asyncio.Lock,
        has_loss: HasLoss,
        finder: Finder,
    ) -> None:
        outbox, policy = engine.outbox, engine.policy
        self._finder = finder
        self.check_key = KeyCheck(watch, metrics)
        self.watch = watch
        self._watched, self.lasting = kept
        self._outbox = outbox
        self._metrics = metrics
        self._slots = slots
        self._filling = Filling(max_body=policy.max_body)
        self._upstream = engine.upstream
        self._background_get = engine.background_get(watch.credential)
        writer = LocalWriter(engine.opened, policy.max_attempts, WAIT_FOR_BACKFILL, watch.credential)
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
                return await self._background_get(target, max_bytes)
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
            count = self._watched.blind_rounds + (not self._upstream.paused) if self._watched.unseen else 0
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
    def __init__(self, by_namespace: dict[str, Watcher], maker: "_Maker") -> None:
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
                self._tasks[watcher] = self._maker.engine.supervisor.start(watcher.run())

    async def stop(self) -> None:
        """A backfill that is under way stays in the outbox, like any other write."""
        self._is_started = False
        await self._end(list(self._tasks))

    async def _end(self, watchers: list[Watcher]) -> None:
        await cancel(*(self._tasks.pop(each, None) for each in watchers))

    async def replace(self, watches: Sequence[Watch]) -> None:
        """Watch these instead. An unchanged project runs on. Raises `OutboxError`, and then all do."""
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

    def __init__(self, engine: Engine, has_loss: HasLoss) -> None:
        self._has_loss = has_loss
        self._finder = Finder(engine)
        self.metrics = WatchMetrics(engine.metrics)
        self.engine = engine
        self._slots, self._turns = asyncio.Semaphore(_CENSUSES_AT_ONCE), asyncio.Lock()

    async def make(self, watches: Sequence[Watch], running: Container[str] = ()) -> dict[str, Watcher]:
        outbox = self.engine.outbox
        earlier = await outbox.write(partial(_take_up, watches=watches, running=running))
        watchers = {}
        for watch, kept in zip(watches, earlier, strict=True):
            name = watch.project.name
            own = ProjectMetrics(self.metrics, name)
            watchers[name] = Watcher(
                watch,
                kept,
                self.engine,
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


async def make_watchers(watches: Sequence[Watch], engine: Engine, has_loss: HasLoss) -> Watchers:
    """Raises `OutboxError`."""
    maker = _Maker(engine, has_loss)
    watchers = Watchers(await maker.make(watches), maker)
    engine.outbox.subscribe(watchers.note)
    return watchers
