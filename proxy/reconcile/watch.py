"""The watch: `serve` takes each project's census in rounds, fills overdue gaps, and checks writes' keys.

A round takes the census in a child process (`child.py`), keeps its tally (`tally.py`), logs what is new, and
writes the backfills that are due. Between rounds, an entry that outdates the tally brings an early census.

What always holds:

- A round that cannot look has no verdict and writes nothing. The last census stands, and so does each grace.
- Nobody reads the watch's plan, so it writes only what two censuses in a row have planned, and only while the
  ledger is unchanged. A backfill from the page is written only if a new census plans what the operator read.
- An early census writes nothing and puts off no round. They take a tenth of the time at most.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import structlog
from prometheus_client import Counter, Gauge

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Move, State, Update
from outbox.files import OutboxError
from outbox.watched import Lasting, Watched
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.reads import ReadFailed, Reads, emptied_in
from proxy.duckbrain.replies import Reply, secrets_in
from proxy.duckbrain.write import Write
from proxy.engine.engine import Engine
from proxy.metrics import Metrics
from proxy.reconcile import child
from proxy.reconcile.backfill import Sender, TickGuard, Written
from proxy.reconcile.child import CensusInputs, Inspection, RoundCensus
from proxy.reconcile.evidence import LocalOutbox, Moment
from proxy.reconcile.misfiled import KeyCheck, vet
from proxy.reconcile.plan import Narration
from proxy.reconcile.project import Filling, Watch
from proxy.reconcile.tally import Effect, Tally
from proxy.recovery.check import Checker, NamespaceAccess
from proxy.tasks import Detached, backoff, cancel, monotonic
from proxy.text import well_formed

log = structlog.get_logger()

WAIT_FOR_BACKFILL = 60.0
_CENSUSES_AT_ONCE = 2
_RETRY = 60
# A project's first early census after a round waits so many seconds, and each further one five times as long.
_DEBOUNCE = 2.0
# After an early census, no project gets one for so many seconds, or for nine times as long as it took.
_LEAST_REST = 10.0
_FINISHING = (Move.CONFIRM, Move.ADOPT, Move.REJECT, Move.DISCARD)
_LONGEST_READ = 900
_GAPS_LOGGED = 100
_HOUR = 3600


class WatchMetrics:
    """The only label of a user's choosing is the name of a configured project."""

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

    def show(self, watched: Watched) -> None:
        project = watched.name
        self.gaps.labels(project).set(watched.gaps)
        self.overdue.labels(project).set(watched.overdue)
        self.has_verdict.labels(project).set(bool(watched.census_at and not watched.no_verdict))
        self.census_at.labels(project).set(watched.census_at or 0)
        # Each series starts at 0, so that an alert sees its first increase.
        self.found.labels(project)
        for outcome, action in (("confirmed", "warn"), ("failed", "refuse")):
            self.backfills.labels(project, outcome)
            self.wrong_keys.labels(project, action)

    def forget(self, project: str) -> None:
        for metric in vars(self).values():
            for labels in {tuple(each.labels.values()) for each in metric.collect()[0].samples}:
                if labels[0] == project:
                    metric.remove(*labels)


class Watcher:
    """One project's watch."""

    def __init__(self, watch: Watch, watched: Watched, lasting: list[Lasting], fleet: "Watchers") -> None:
        self.watch = watch
        # What the outbox keeps of the project, and so what an earlier run of the proxy has left.
        self.watched, self.lasting = watched, lasting
        # None until this process has taken a census.
        self.tally: Tally | None = None
        self.keys = KeyCheck(watch)
        self._fleet, engine, namespace = fleet, fleet.engine, watch.project.namespace
        self._background_get = engine.background_get(watch.credential)
        self._guard = TickGuard(
            namespace,
            Sender(engine.opened, engine.policy.max_attempts, WAIT_FOR_BACKFILL, watch.credential),
            Reads(
                self._get,
                namespace,
                hide=secrets_in(watch.credential),
                emptied=emptied_in(engine.outbox, namespace),
            ),
            LocalOutbox(engine.outbox.path),
            fleet.has_loss,
            fleet.turns,
        )
        self._in_round, self._inspecting = asyncio.Lock(), asyncio.Lock()
        self._planned_before: set[Narration] = set()
        # The ticks whose backfill failed, the latest last. They wait, so that one cannot hold up the rest.
        self._failed: dict[int, None] = {}
        # While a census is taken, the entries that finish. Its listing may be older than they are.
        self._meanwhile: list[Entry] | None = None
        self._logged_cause: str | None = None
        self._outdated = asyncio.Event()
        self._detached = Detached()
        fleet.metrics.show(watched)

    async def run(self) -> None:
        while True:
            # Sooner after a blind round, so that it is soon known whether that lasts, and when it ends.
            blind_rounds = (await self.round()).blind_rounds
            pause = min(self.watch.interval, _RETRY * blind_rounds or self.watch.interval)
            if not blind_rounds:
                due = monotonic() + pause
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await self._keep_up()
                pause = min(due - monotonic(), _RETRY)
            await asyncio.sleep(pause)

    async def _keep_up(self) -> None:
        """Takes early censuses until one is blind."""
        for number in count(1):
            await self._outdated.wait()
            await asyncio.sleep(backoff(number, first=_DEBOUNCE, longest=self.watch.interval, factor=5))
            async with self._fleet.early_turn():
                if self._outdated.is_set() and (await self.round(is_early=True)).blind_rounds:
                    return

    async def round(self, *, is_early: bool = False) -> Watched:
        """Never raises: whatever goes wrong is this round's lack of a verdict."""
        async with self._in_round:
            try:
                began = Moment.now()
                census = await self._census()
                if is_early:
                    self._planned_before &= set(census.planned)
                else:
                    tried, not_filled = await self._fill(census, began)
                    self.watched = self.watched._replace(not_filled=not_filled)
                    if tried:  # a backfill may have met a narration that did not pass the proxy
                        await self._census()
            except NoVerdict as error:
                self._note_no_verdict(well_formed(str(error)))
            except Exception as error:
                log.exception("watch.failed", **self.watch.about)
                self._note_no_verdict(f"the round failed ({type(error).__name__}); see the proxy's log")
            # A pause is the operator's own way to keep the proxy from looking.
            blind_rounds = self.watched.blind_rounds + (not self._fleet.engine.upstream.paused)
            self.watched = self.watched._replace(blind_rounds=blind_rounds if self.watched.unseen else 0)
            await self._save(partial(Edits.keep_watched, watched=self.watched))
            return self.watched

    def note_finished(self, entry: Entry) -> None:
        if self._meanwhile is not None:
            self._meanwhile.append(entry)
        if self.tally:
            effect = self.tally.note_finished(entry)
            if effect is Effect.ABSORBED:
                self._keep(self.tally)
            self._wake_for(entry, effect)

    def _wake_for(self, entry: Entry, effect: Effect) -> None:
        async def wake_if_misfiled() -> None:
            if await self.keys.misfiled(entry.key):
                self._outdated.set()

        if effect is Effect.OUTDATES:
            self._outdated.set()
        elif effect is Effect.MAY_BE_MISFILED and not self._outdated.is_set():
            self._detached.add(wake_if_misfiled())

    # The census

    async def _census(self) -> RoundCensus:
        watch = self.watch
        # A round plans the next one's backfills too, or that would have none that were planned twice.
        plans = 2 * watch.max_writes if watch.backfill else 0
        async with self._fleet.slots:
            earlier = self.watched, self.lasting, Moment.now()
            self._meanwhile = meanwhile = list[Entry]()
            self._outdated.clear()
            try:
                work = partial(child.take, await self._inputs(), *earlier, plans, [*self._failed])
                census = await child.run(work, self._get)
            finally:
                self._meanwhile = None
        for entry in meanwhile:
            effect = census.tally.note_finished(entry)
            # The former tally judges better: to this one, a record that it has counted looks like a second.
            if not self.tally:
                self._wake_for(entry, effect)
        self._log_news(census.tally)
        self.keys.learn(census)
        self.tally, now = census.tally, time.time()
        self.watched = self.watched._replace(round_at=now, census_at=now, no_verdict=None)
        await self._keep(census.tally)
        return census

    async def _inputs(self) -> CensusInputs:
        watch, engine = self.watch, self._fleet.engine
        filling, stores = Filling(max_body=engine.policy.max_body), await self._fleet.stores_for(watch)
        return CensusInputs(watch.project, engine.outbox.path, filling, secrets_in(watch.credential), stores)

    async def _get(self, target: str, max_bytes: int) -> Reply:
        """Callers go first under the rate limit, and must not keep the watch from looking unnoticed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_READ):
                return await self._background_get(target, max_bytes)
        raise ReadFailed(f"a read got no turn and no answer within {_LONGEST_READ // 60} minutes")

    def _log_news(self, tally: Tally) -> None:
        about = self.watch.about
        if self._logged_cause:
            log.info("watch.recovered", **about)
            self._logged_cause = None
        if tally.doubt and not (self.tally and self.tally.doubt):
            log.warning("watch.keys_in_doubt", **about, cause=tally.doubt)
        known = {
            tick for each in self.lasting if each.is_overdue for tick in range(each.first, each.last + 1)
        }
        new = [gap for gap in tally.gaps.values() if gap.is_overdue and gap.tick not in known]
        for gap in new[:_GAPS_LOGGED]:
            log.warning("watch.gap", **about, tick=gap.tick, status=gap.status, key=gap.key[:200])
        if more := len(new[_GAPS_LOGGED:]):
            log.warning("watch.more_gaps", **about, count=more)
        self._fleet.metrics.found.labels(self.watched.name).inc(len(new))

    def _note_no_verdict(self, cause: str) -> None:
        if cause != self._logged_cause:
            log.warning("watch.no_verdict", **self.watch.about, cause=cause)
            self._logged_cause = cause
        self.watched = self.watched._replace(round_at=time.time(), no_verdict=cause)

    def _keep(self, tally: Tally) -> "asyncio.Future[None]":
        watched, lasting = self.watched, self.lasting = tally.summed_up(self.watched), tally.lasting()
        return self._save(
            partial(Edits.keep_census, watched=watched, strip=tally.strip.whole(), lasting=lasting)
        )

    def _save(self, change: Callable[[Edits], None]) -> "asyncio.Future[None]":
        """In a task, since a subscriber of the outbox cannot wait."""

        async def save() -> None:
            try:
                await self._fleet.engine.outbox.write(change)
            except OutboxError as error:
                log.error("watch.unsaved", **self.watch.about, cause=str(error))

        self._fleet.metrics.show(self.watched)
        return self._detached.add(save())

    # Backfills

    async def _fill(self, census: RoundCensus, began: Moment) -> tuple[int, str | None]:
        """Gives the number of backfills tried, and why an overdue gap is left if one is."""
        watch, ledger, gaps = self.watch, self.watch.project.events, census.tally.gaps
        if watch.backfill and not watch.max_writes:
            return 0, "max_writes is 0"
        # A ledger can stand still half rewritten, but it is not caught at the same half twice.
        agreed, self._planned_before = self._planned_before, set(census.planned)
        due = [
            each
            for each in census.planned
            if each in agreed and each.tick in gaps and gaps[each.tick].is_overdue
        ]
        if due and not census.namespace_exists:
            return 0, "the watch does not create a namespace; check its spelling, or use --create-namespace"
        for tried, narration in enumerate(due[: watch.max_writes]):
            if not ledger or await asyncio.to_thread(child.stamp_of, ledger) != census.stamp:
                return tried, "the ledger changed during the round, so backfills wait for the next"
            if stop := _why_stop(await self._write(narration, began)):
                return tried + 1, stop
        return len(due), census.left

    async def _write(self, narration: Narration, began: Moment) -> Written:
        written, tick = await self._guard.backfill(narration, began), narration.tick
        about, counter = (
            {**self.watch.about, "tick": tick, "key": narration.key[:200]},
            self._fleet.metrics.backfills,
        )
        self._failed.pop(tick, None)
        if written.error and not written.is_overtaken:
            self._failed[tick] = None
            counter.labels(self.watched.name, "failed").inc()
            log.error("watch.backfill_failed", **about, cause=written.error)
        elif written.memory_id:
            counter.labels(self.watched.name, "confirmed").inc()
            log.info("watch.backfilled", **about, memory_id=written.memory_id)
        return written

    # For the page. Each raises `NoVerdict`.

    async def read_events(self, tick: int) -> Inspection:
        async with self._fleet.reading:
            return await child.run(partial(child.read_events, self.watch.project, tick), self._get)

    async def inspect(self, ticks: Sequence[int]) -> list[Inspection]:
        """From a census of its own, which changes nothing that the watch keeps."""
        # One at a time, so that a reader's requests never queue up in front of the rounds.
        async with self._inspecting, self._fleet.slots:
            return await child.run(partial(child.inspect, await self._inputs(), ticks), self._get)

    async def backfill(self, digests: Mapping[int, str]) -> list[Written]:
        """Write the backfills that an inspection gave for these ticks, as far as a new one gives the same."""
        async with self._in_round:
            began, done, stop = Moment.now(), [], None
            for found in await self.inspect(sorted(digests)):
                why = stop or found.no_verdict or found.not_filled
                if why or not found.backfill or found.digest != digests[found.number]:
                    changed = (
                        "its backfill has changed since it was shown" if found.backfill else "it is no gap"
                    )
                    done.append(Written(found.number, found.key or "", error=why or changed))
                    continue
                done.append(written := await self._write(found.backfill.narration, began))
                stop = _why_stop(written) and f"it was not tried, since {_why_stop(written)}"
            return done


def _why_stop(written: Written) -> str | None:
    """Why no further backfill follows this one. A caller's own narration that came first is no reason."""
    has_failed = written.error and not written.is_overtaken
    return f"the backfill of tick {written.tick} failed: {written.error}" if has_failed else written.stop


class Watchers:
    """The watchers of all projects, and what they share."""

    def __init__(self, engine: Engine, has_loss: Callable[[str], Awaitable[bool]]) -> None:
        """`has_loss` checks a namespace, and gives whether it has lost records."""
        self.engine, self.has_loss = engine, has_loss
        self.metrics = WatchMetrics(engine.metrics)
        # These bound the child processes: those that take a census, and those that read only a ledger.
        self.slots, self.reading = asyncio.Semaphore(_CENSUSES_AT_ONCE), asyncio.Lock()
        self.turns = asyncio.Lock()
        self._early, self._rested_at = asyncio.Lock(), monotonic()
        self.by_name: dict[str, Watcher] = {}
        self._by_namespace: dict[str, list[Watcher]] = {}
        self._tasks: dict[Watcher, asyncio.Task[None]] = {}
        self._is_started = False
        self._checker = Checker(engine.outbox, self._source)
        self._credentials: dict[str, Headers] = {}
        self._made_at = monotonic()
        self._stores_found_in: Hashable = None
        engine.outbox.subscribe(self._note)

    def start(self) -> None:
        self._is_started = True
        for watcher in self.by_name.values():
            if watcher not in self._tasks:
                self._tasks[watcher] = self.engine.supervisor.start(watcher.run())

    async def stop(self) -> None:
        """A backfill that is under way stays in the outbox, like any other write."""
        self._is_started = False
        await cancel(*(self._tasks.pop(each) for each in list(self._tasks)))

    async def replace(self, watches: Sequence[Watch]) -> None:
        """Watch these instead. An unchanged project runs on. Raises `OutboxError`, and then all do."""
        wanted = {watch.project.name: watch for watch in watches}
        watchers = {name: each for name, each in self.by_name.items() if each.watch == wanted.get(name)}
        # First, or a round that ends or a gap that closes would save a project that has just been forgotten.
        ended = [each for name, each in self.by_name.items() if name not in watchers]
        await cancel(*(self._tasks.pop(each, None) for each in ended))
        for each in ended:
            each.tally = None
        try:
            new = [watch for name, watch in wanted.items() if name not in watchers]
            kept = await self.engine.outbox.write(partial(_take_up, watches=new, running={*watchers}))
            for watch, (watched, lasting) in zip(new, kept, strict=True):
                watchers[watched.name] = Watcher(watch, watched, lasting, self)
            for name in self.by_name.keys() - wanted.keys():
                self.metrics.forget(name)
            self.by_name, self._by_namespace = {name: watchers[name] for name in wanted}, {}
            for each in self.by_name.values():
                self._by_namespace.setdefault(each.watched.namespace, []).append(each)
        finally:
            if self._is_started:
                self.start()

    @asynccontextmanager
    async def early_turn(self) -> AsyncIterator[None]:
        """A census is slow while callers use up the rate limit, so the rest after it is then long too."""
        async with self._early:
            await asyncio.sleep(self._rested_at - monotonic())
            while self.engine.upstream.paused:
                await self.engine.upstream.changed.wait(_LEAST_REST)
            began = monotonic()
            try:
                yield
            finally:
                self._rested_at = monotonic() + max(_LEAST_REST, 9 * (monotonic() - began))

    def of_namespace(self, namespace: str) -> Sequence[Watcher]:
        return self._by_namespace.get(namespace, ())

    async def vet(self, write: Write) -> str | None:
        """See `misfiled.vet`."""

        def count_it(watch: Watch) -> None:
            self.metrics.wrong_keys.labels(watch.project.name, watch.wrong_key).inc()

        return await vet([each.keys for each in self.of_namespace(write.namespace)], write, count_it)

    def _note(self, update: Update) -> None:
        entry = update.entry
        # A write that the proxy itself refuses is recorded as rejected, and makes no move.
        if entry and (
            update.action in _FINISHING or (update.action, entry.state) == ("record", State.REJECTED)
        ):
            for watcher in self.of_namespace(entry.namespace):
                watcher.note_finished(entry)

    async def stores_for(self, watch: Watch) -> list[Path]:
        """The folders that may be DuckBrain's store. One search serves all the projects.

        It searches anew when DuckBrain has come or gone, when a check has found another store, and hourly.
        """
        if watch.project.store:
            return []
        self._credentials |= {"": watch.credential, watch.project.namespace: watch.credential}
        period = self.engine.upstream.changed.times_fired, (monotonic() - self._made_at) // _HOUR
        is_new, self._stores_found_in = period != self._stores_found_in, period
        with suppress(OutboxError):  # the census meets that too, and reports it
            return await (await self._checker.stores(anew=is_new)).found(watch.project.namespace)
        return []

    def _source(self, namespace: str) -> NamespaceAccess:
        credential = self._credentials.get(namespace, self._credentials[""])
        return NamespaceAccess(self.engine.background_get(credential), credential)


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
            interval=watch.interval, grace=watch.grace, backfill=watch.backfill, alias=project.alias
        )
        edits.keep_watched(watched)
        kept.append((watched, edits.lasting(project.name)))
    return kept


async def make_watchers(
    watches: Sequence[Watch], engine: Engine, has_loss: Callable[[str], Awaitable[bool]]
) -> Watchers:
    """Raises `OutboxError`."""
    watchers = Watchers(engine, has_loss)
    await watchers.replace(watches)
    return watchers
