"""The checks in `serve`: when each namespace gets one, and what is restored without being asked.

A *round* looks at every namespace, and spends one read on one in which nothing has changed. Every namespace
is checked in full after a start, when DuckBrain has been away or has restarted, once any loss is found, and
otherwise daily.

Live writes go first. The rounds' reads give way to callers in the engine's limiter, a `Throttle` holds them
to a quarter of DuckBrain even when no caller is about, and their threads work only a tenth of the time.
"""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from outbox.clock import LEAST_STEP
from outbox.edits import Edits
from outbox.entry import Headers, Move, Update
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.records import (
    AWAITS_COPY,
    COPIES,
    UNCHECKED,
    UNREADABLE,
    Check,
    Expected,
    Verdict,
)
from proxy.duckbrain.address import REMEMBERED
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.index import stamp_of
from proxy.duckbrain.reads import SAMPLE_ROWS, Get
from proxy.duckbrain.replies import NoReply, Reply
from proxy.duckbrain.write import DEFAULT_NAMESPACE
from proxy.engine.engine import Engine
from proxy.recovery import judge
from proxy.recovery.check import Checker, NamespaceAccess
from proxy.recovery.copy import copy_ahead
from proxy.recovery.evidence import Breathe, Pace
from proxy.recovery.judge import Fate
from proxy.recovery.restore import Rewriter
from proxy.recovery.run import Recovery, RecoveryResult
from proxy.recovery.settings import Checking
from proxy.recovery.survey import Scope, Survey
from proxy.tasks import RetryLater, cancel, monotonic
from proxy.text import well_formed

log = structlog.get_logger()

_DAY = 86400.0
# After a reload or a new key, the next round is at most this far off. So is a look at what may have changed.
_SOON = 30.0
_LOOKS = 2
_RETRY = 5.0
# A look at the key, the POST, the read-back, and one to spare.
_REQUESTS_FOR_A_REWRITE = 4
_WAIT_FOR_A_REWRITE = 60.0
# Backfills that follow each other within so many seconds are one run's, and share one check for loss.
_ONE_RUN = 10.0
_HEALTH_BYTES = 2**20
# Just under a quarter, so that no minute has more than that.
_SHARE = 0.24
# While the callers have used up half the limit, there is next to nothing to spare.
_SHARE_WHEN_SCARCE = 0.02
_LONGEST_REST = 60.0


class Throttle:
    """Spaces requests out, so that they take only their share of DuckBrain's rate limit and of its time.

    The limiter can't do that. It spends every token that the proxy's callers leave, which would starve those
    who go to DuckBrain directly, and it holds nothing back from a DuckBrain without a limit.
    """

    def __init__(self) -> None:
        # Seconds between two requests, from the rate limit that DuckBrain last announced.
        self._gap = 0.0
        self._free_at = 0.0

    async def take(self, requests: int = 1) -> None:
        await asyncio.sleep(self._free_at - monotonic())
        self._free_at = monotonic() + requests * self._gap

    async def get(self, get: Get, target: str, max_bytes: int) -> Reply:
        await self.take()
        began = monotonic()
        try:
            reply = await get(target, max_bytes)
            if limit := reply.number("x-ratelimit-limit"):
                self._gap = 60 / (limit * (_SHARE_WHEN_SCARCE if reply.is_limit_half_used else _SHARE))
            return reply
        finally:
            # DuckBrain is one process, and each read is a scan. So the share holds for its time as well.
            rest = min((monotonic() - began) * (1 / _SHARE - 1), _LONGEST_REST)
            self._free_at = monotonic() + max(self._gap, rest)


class Rounds:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._outbox = outbox = engine.outbox
        self._settings = Checking(interval=0)
        self._of_projects: dict[str, Checking] = {}
        self._throttle = Throttle()
        self._checker = Checker(outbox, self._throttled_access, Pace(rest=9, batch=100))
        self._recovery = Recovery(self._checker, self._unasked_rewriter)
        # The namespaces that have been checked in full since there last was a reason to check them all.
        self._checked: set[str] = set()
        self._amiss: set[str] = set()
        self._writes_left = 0
        self._refused: dict[Headers, NoVerdict] = {}
        self._round_took = 0.0
        self._looks_taken = 0
        self._lead = -math.inf
        # When DuckBrain started, by the monotonic clock, and how often it had come or gone by the last look.
        self._up_since: float | None = None
        self._changes_seen = engine.upstream.changed.times_fired
        self._backfills: dict[str, tuple[asyncio.Task[Survey], float]] = {}
        self._wake = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def configure(self, settings: Checking, of_projects: Mapping[str, Checking] | None = None) -> None:
        """Start, or start over with new settings. `of_projects` has the settings of particular namespaces."""
        await self.stop()
        self._settings, self._of_projects = settings, dict(of_projects or {})
        await self._outbox.write(partial(Edits.keep_setting, name=COPIES, value=settings.copy))
        self._tasks = [self._engine.supervisor.start(loop) for loop in (self._run(), self._learn_store())]

    async def stop(self) -> None:
        """A rewrite that is under way stays in the outbox, like any other write."""
        tasks = [*self._tasks, *(task for task, _ in self._backfills.values())]
        self._backfills.clear()
        await cancel(*tasks)

    # For the rest of the proxy

    async def begin_first_round(self) -> None:
        """At a start, since a record is safe only once it is copied. Raises `OutboxError`."""
        if self._settings.interval and not await self._outbox.read(
            partial(Queries.setting, name="checked_at")
        ):
            with suppress(OutboxError):  # the diagnosis reports a failing disk, and it must not end `serve`
                await self._outbox.write(partial(Edits.keep_setting, name=AWAITS_COPY, value=True))
        self.begin_round()

    def begin_round(self) -> None:
        """Check every namespace in full, now."""
        self._checked.clear()
        self._wake.set()

    async def recover(self, scope: Scope, *, apply: bool, namespaces: Sequence[str] = ()) -> RecoveryResult:
        """As the command does, for an operator who waits. It repairs no file. Raises `OutboxError`."""
        checker = Checker(self._outbox, self._access, Pace(rest=1, batch=500))
        scope = scope._replace(copy=apply and self._settings.copy)
        return await Recovery(checker, self._rewriter).run(scope, apply=apply, namespaces=namespaces)

    async def has_loss(self, namespace: str) -> bool:
        """Asked before a backfill, which must wait until the namespace's losses are settled."""
        self._backfills = {
            name: (task, at)
            for name, (task, at) in self._backfills.items()
            if not task.done() or monotonic() - at < _ONE_RUN
        }
        if namespace in self._backfills:
            task, _ = self._backfills[namespace]
        elif await self._outbox.read(lambda queries: queries.records.newest(namespace)):
            task = asyncio.create_task(
                Checker(self._outbox, self._access, Pace(rest=1)).check(namespace, Scope())
            )
        else:
            return False
        self._backfills[namespace] = task, monotonic()
        await asyncio.shield(task)
        self._backfills[namespace] = task, monotonic()
        return await self._outbox.read(lambda queries: queries.records.has_missing(namespace))

    # The ways to DuckBrain

    def _settings_of(self, namespace: str) -> Checking:
        return self._of_projects.get(namespace, self._settings)

    def _access(self, namespace: str) -> NamespaceAccess:
        own = self._settings_of(namespace)
        return NamespaceAccess(self._engine.background_get(own.credential), own.credential, own.store)

    def _throttled_access(self, namespace: str) -> NamespaceAccess:
        access = self._access(namespace)

        async def patiently(target: str, max_bytes: int) -> Reply:
            """An outage or a pause is waited out, since DuckBrain's files may be half moved in it."""
            while True:
                try:
                    self._engine.upstream.check_up()
                    return await self._throttle.get(access.get, target, max_bytes)
                except (RetryLater, NoReply) as error:
                    if isinstance(error, NoReply) and error.sent:  # this very read may be what brings it down
                        raise
                    await asyncio.sleep(min(self._settings.interval or _RETRY, _RETRY))

        return access._replace(get=patiently)

    def _rewriter(self, namespace: str) -> Rewriter:
        attempts, credential = self._engine.policy.max_attempts, self._settings_of(namespace).credential
        return Rewriter(self._engine.opened, attempts, _WAIT_FOR_A_REWRITE, credential)

    def _unasked_rewriter(self, namespace: str) -> Rewriter:
        left, turns = self._settings_of(namespace).max_writes, asyncio.Lock()

        async def admit() -> str | None:
            nonlocal left
            if min(left, self._writes_left) <= 0:
                return "this round has made its --max-writes"
            left, self._writes_left = left - 1, self._writes_left - 1
            async with turns:
                await self._throttle.take(_REQUESTS_FOR_A_REWRITE)
            return None

        # A parked rewrite waits for the operator: each further try would end a problem and begin it anew.
        return replace(self._rewriter(namespace), admit=admit, retries_parked=False)

    # The loop

    async def _learn_store(self) -> None:
        """Finds the store as soon as one record proves it, since nothing could once its files are gone."""
        confirmed = asyncio.Event()

        def note(update: Update) -> None:
            if update.action == Move.CONFIRM:
                confirmed.set()

        unsubscribe = self._outbox.subscribe(note)
        try:
            await confirmed.wait()
        finally:
            unsubscribe()
        with suppress(NoVerdict, OSError), or_no_verdict():  # the checks meet that too, and report it
            stores = await self._checker.stores(asks=False)
            root = None if stores.remembered else await stores.first(self._settings.store)
            if root and await stores.is_proven(root):
                await self._outbox.write(partial(Edits.keep_setting, name=REMEMBERED, value=str(root)))

    async def _run(self) -> None:
        interval = self._settings.interval
        if not interval:
            with suppress(OutboxError):  # nothing would notice the end of what earlier checks ran into
                await self._outbox.write(_forget_failures)
            return
        due = monotonic() + min(interval, _SOON)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(due - monotonic(), _SOON)):
                    await self._wake.wait()
            try:
                await self._look_around()
                if monotonic() >= due or self._wake.is_set():
                    self._wake.clear()
                    due = monotonic() + interval
                    await self._learn_active()
                    await self.round()
            except OutboxError:
                await asyncio.sleep(_RETRY)  # the diagnosis reports a failing outbox
            except Exception:  # a defect must not end the checks
                log.exception("verify.failed")
                await asyncio.sleep(_RETRY)

    async def _learn_active(self) -> None:
        """A write without a namespace that comes in an outage can be placed only if this was known before."""
        credential = self._settings.credential
        with suppress(NoVerdict), or_no_verdict():
            await self._engine.learn_active_namespace(credential)

    async def round(self) -> None:
        """Raises `OutboxError`."""
        began, self._refused = monotonic(), {}
        (await self._checker.stores(anew=not self._checked)).look_again()
        names = await self._recovery.namespaces(others_too=self._settings.copy)
        # A DuckBrain that refuses the key lists nothing, and only a check would tell of that.
        if self._settings.copy and not names:
            names = [DEFAULT_NAMESPACE]
        checks, troubled = await self._outbox.write(partial(_standing, names))
        # So many full checks a round get through all namespaces in a day, and spread their cost over it.
        share = math.ceil(len(checks) * max(self._settings.interval, self._round_took) / _DAY)
        looked_at, amiss, is_copied = began, list[Survey](), not self._settings.copy
        lacking = list[Survey]()
        for place, check in enumerate(checks):
            if monotonic() - looked_at > _SOON:  # a round can take hours
                await self._look_around()
                looked_at = monotonic()
            clock, now = self._outbox.clock(), time.time()
            if clock.lead <= self._lead - LEAST_STEP:  # set back, so new records look as if they were checked
                self._checked.clear()
            self._lead = clock.lead
            is_due = not clock.earliest(_DAY / 2 if place < share else _DAY, now) <= check.surveyed_at <= now
            in_full = is_due or check.namespace in troubled or check.namespace not in self._checked
            survey = await self._check(check, in_full=in_full)
            if check.checked_until > now:  # as above, until the clock has passed that time again
                self._checked.discard(check.namespace)
            if survey and (survey.unjudged or not survey.exists):
                lacking.append(survey)
            if survey and survey.having(*judge.AMISS):
                amiss.append(survey)
                self._amiss.add(check.namespace)
                if check.namespace not in troubled:  # the others may have lost records too
                    self._checked.intersection_update(each.namespace for each in checks[: place + 1])
            if not is_copied and survey and survey.folder and survey.records and not survey.unverified:
                is_copied = True
                await self._copy_ahead(survey, checks[place + 1 :])
        await self._recovery.name_loss(lacking)
        lacking.clear()
        await self._restore(amiss)
        if self._settings.copy:
            await self._recovery.copy_namespaces()
        await self._recovery.prune_repairs()
        self._round_took = monotonic() - began
        await self._outbox.write(partial(Edits.keep_setting, name="checked_at", value=time.time()))

    async def _copy_ahead(self, proof: Survey, checks: list[Check]) -> None:
        """DuckBrain has just served from that store, so a first copy need not wait for the rate limit."""
        assert proof.folder
        given = self._settings_of(proof.namespace).store
        for check in checks:
            folder = proof.folder.parent / check.namespace
            if check.uncovered is None and self._settings_of(check.namespace).store == given:
                with suppress(NoVerdict), or_no_verdict():  # its check will say so
                    await copy_ahead(self._outbox, folder, self._checker.pace, now=time.time())

    async def _look_around(self) -> None:
        # A command or the watch may have found a loss, and other namespaces may have their share of it.
        known, self._amiss = self._amiss, set(await self._outbox.read(_amiss))
        if await self._has_been_away() or self._amiss - known:
            self.begin_round()
        await self._look_for_returns()

    async def _has_been_away(self) -> bool:
        """A restart may be too quick for anything but DuckBrain's uptime to show it."""
        upstream, was_up_since = self._engine.upstream, self._up_since
        if upstream.silence or upstream.paused:
            return False
        seen, self._changes_seen = self._changes_seen, upstream.changed.times_fired
        with suppress(NoVerdict), or_no_verdict():
            get = self._engine.background_get(())
            uptime = (await self._throttle.get(get, "/health", _HEALTH_BYTES)).member("uptime")
            if isinstance(uptime, int | float):
                self._up_since = monotonic() - uptime
        has_restarted = was_up_since is not None and (self._up_since or 0) > was_up_since + 2
        return has_restarted or seen != self._changes_seen

    async def _look_for_returns(self) -> None:
        """One read shows that a namespace is well again, so that its problem need not last a whole round."""
        missing, misses = await self._outbox.read(_missing_records), 0
        turn = self._looks_taken % (len(missing) or 1)
        for record in missing[turn:] + missing[:turn]:
            with suppress(NoVerdict), or_no_verdict():
                if await self._checker.reads(record.namespace).by_id(record.memory_id):
                    await self._check(Check(record.namespace), in_full=True)
                    continue
            self._looks_taken, misses = self._looks_taken + 1, misses + 1
            if misses == _LOOKS:
                return

    async def _check(self, check: Check, *, in_full: bool) -> Survey | None:
        """None if nothing has changed, or the check could not begin."""
        namespace, checker = check.namespace, self._checker
        credential, scope = self._settings_of(namespace).credential, Scope(copy=self._settings.copy)
        survey, error = None, self._refused.get(credential)
        try:
            since = None if error else 0.0 if in_full else await self._changed_since(check)
            if since:
                survey = await checker.check(namespace, scope._replace(since=since))
            if since == 0 or (survey and survey.having(*judge.AMISS)):
                survey = await checker.check(namespace, scope)
                self._checked.add(namespace)
            if survey:
                error = None if survey.folder and survey.is_closed_to_key else survey.unverified
        except NoVerdict as trouble:
            error = trouble
        except OutboxError:
            raise
        except Exception as defect:
            log.exception("verify.failed", namespace=namespace)
            error = NoVerdict(f"the check failed ({type(defect).__name__}); see the proxy's log")
        # It would get 401 in every namespace. With a store, those are still worth a check.
        if error and error.status == 401 and not (survey and survey.folder):
            self._refused[credential] = error
        await self._outbox.write(partial(_keep_failure, namespace, error))
        return survey

    async def _changed_since(self, check: Check) -> float | None:
        """From when on the namespace's records need a check: 0 for all, and None for none."""
        checker, namespace = self._checker, check.namespace

        def ask(_: Breathe) -> tuple[Expected | None, float]:
            with read_only(self._outbox.path) as queries:
                return queries.records.newest(namespace), queries.checks.last_confirmed_at(namespace)

        newest, confirmed_until = await checker.pace.run(ask)
        with or_no_verdict():
            root = await (await checker.stores()).first(self._settings_of(namespace).store)
            if root and check.stamp:
                if check.stamp != await checker.pace.run(partial(stamp_of, root / namespace)):
                    return 0
            # Listing a small namespace is one read too, and shows the writes that didn't pass the proxy.
            elif root or (check.records or 0) < SAMPLE_ROWS:
                return 0
            if newest and not await checker.reads(namespace).by_id(newest.memory_id):
                return 0
        # One write after a restore from a backup is enough for the newest record to be there. So read
        # back all since the last check, and with them the record that was the newest then.
        return check.checked_until if confirmed_until > check.checked_until else None

    async def _restore(self, amiss: list[Survey]) -> None:
        self._writes_left = self._settings.max_writes
        # Without its store, a DuckBrain that was started in the wrong folder looks just like an emptied one.
        names = [
            each.namespace
            for each in amiss
            if self._settings_of(each.namespace).restore and (each.folder or each.exists)
        ]
        amiss.clear()
        if not names:
            return
        for survey in (await self._recovery.run(Scope(), apply=True, namespaces=names)).surveys:
            namespace = survey.namespace
            restored = sum(each.record.is_amiss for each in survey.having(Fate.RESTORED))
            if restored := restored + sum(each.reason is judge.DELETED_AGAIN for each in survey.losses):
                log.warning("verify.mended", namespace=namespace, records=restored)
            if left := [each.obstacle for each in survey.having(Fate.LOST) if each.obstacle]:
                log.error("verify.not_restored", namespace=namespace, records=len(left), cause=left[0])
            for name, obstacle in survey.registrations.items():
                if obstacle:
                    log.error("verify.not_restored", namespace=name, records=0, cause=obstacle)


def _standing(names: list[str], edits: Edits) -> tuple[list[Check], set[str]]:
    """Each namespace, the longest without a full check first, and those with something amiss."""
    checks = edits.checks
    checks.keep_only(names)
    edits.drop_setting(AWAITS_COPY)
    kept = sorted(checks.all(), key=lambda each: each.surveyed_at)
    return kept, {each.namespace for each in kept if each.code} | _amiss(edits).keys()


def _amiss(queries: Queries) -> dict[str, str]:
    """A verdict of each namespace that has any."""
    groups = queries.troubles.groups(refused_since=math.inf)
    return {
        each.subject: each.code.removeprefix("records_")
        for each in groups
        if each.code.startswith("records_")
    }


def _missing_records(queries: Queries) -> list[Expected]:
    """For each namespace with a problem, a record that is served once the problem is over."""
    records = queries.records
    unreadable = [each.namespace for each in queries.checks.noteworthy() if each.code == UNREADABLE]
    missing = [records.newest(name) for name in unreadable]
    for name, verdict in _amiss(queries).items():
        if verdict in (Verdict.LOST, Verdict.UNCLEAR) and name not in unreadable:
            missing += records.having(verdict, name, 1)
    return [each for each in missing if each]


def _keep_failure(namespace: str, error: NoVerdict | None, edits: Edits) -> None:
    """That it can't be checked does not show that it has become readable."""
    checks = edits.checks
    if checks.of(namespace).code != UNREADABLE:
        code = UNCHECKED if error else None
        checks.update(namespace, code=code, cause=well_formed(str(error)) if error else None)


def _forget_failures(edits: Edits) -> None:
    checks = edits.checks
    edits.drop_setting(AWAITS_COPY)
    checks.keep_only(each.namespace for each in checks.all() if each.evicted_bytes)
    for each in checks.all():
        checks.update(each.namespace, code=None, cause=None)
