"""Keeps the running proxy's diagnosis up to date, and tells it: in the log, in messages and by heartbeat.

What always holds:

- The monitor is never silent. If the diagnosis fails or stalls, that is a problem and is told like any other.
  Nor does such a diagnosis end any problem, since it shows nothing.
- A heartbeat goes out only after a diagnosis that found no problem.
- What only this process knows, such as an outage, is copied to the outbox for `status` to read.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from outbox.entry import State, Update, code_of
from outbox.files import OutboxError, unusable
from outbox.queries import Queries
from outbox.records import BACKFILL
from proxy.engine.engine import Engine
from proxy.engine.interface import Shortage
from proxy.health.diagnosis import DAY, Diagnosis, about_repairs, diagnose, unusable_outbox
from proxy.health.findings import NOTICES, Commands, Finding, FindingCode, Live, Notify, Outage
from proxy.health.notify import Mirror, Notifier, Undelivered, request, targets_of
from proxy.logs import log
from proxy.tasks import cancel, monotonic
from proxy.text import counted

# Other processes' changes and the passing of time are announced by nobody.
_POLL = 2.0
# A diagnosis shares the outbox's thread with live writes, so it gets about a twentieth of the time at most.
_REST = 20
_LEAST_REST = 0.1
# An idle proxy writes nothing, and so would not know that it cannot. It tries this often.
_WRITE_CHECK = 30.0
# A diagnosis that takes so many seconds means that the disk has stalled.
_STALL = 20
# Longer than the usual pause between checks, so that one failed read wakes nobody.
_LONG_BLIND = 1200.0
_BEAT = 60.0
_HEARTBEAT = "the --heartbeat URL"


def _rate_limited(shortage: Shortage) -> Finding:
    flag = f"--rate-limit={shortage.needed}"
    return Finding(
        f"DuckBrain's limit of {shortage.limit} requests a minute is too low; {flag} would do",
        f"callers got 429 for {counted(shortage.callers, 'request')}, most recently in the last ten minutes",
        f"Restart DuckBrain with {flag}. The proxy still delivers the writes that it has recorded.",
        FindingCode.RATE_LIMITED,
    )


def _cannot_notify(name: str, cause: str) -> Finding:
    advice = "Check the URL, and the service behind it. The proxy keeps trying."
    return Finding(f"the proxy cannot send to {name}", cause, advice, FindingCode.CANNOT_NOTIFY, name)


class Monitor:
    def __init__(self, engine: Engine) -> None:
        outbox, upstream = engine.outbox, engine.upstream
        self._supervisor = engine.supervisor
        self._outbox = outbox
        self._upstream = upstream
        self._settings = Notify()
        self._stirred = asyncio.Event()
        self._notifier = Notifier(outbox, engine.supervisor, self._stirred.set)
        self._mirror = Mirror(outbox, "live")
        self._commands = Commands(outbox.path)
        # What only this process knows of, by code.
        self._reported: dict[str, Finding] = {}
        self._down_since: float | None = None
        self._unrecorded, self._unrecorded_at = 0, 0.0
        self._beat_failure: str | None = None
        self._write_check_at = monotonic() + _WRITE_CHECK
        # As of the last diagnosis, by id.
        self._problems: dict[str, Finding] = {}
        self._blind_since: float | None = None
        # Each with the date of its last repair, and the time of the last check when they were read.
        self._repairs: dict[Finding, float] = {}
        self._repairs_read: tuple[object] | None = None
        self._has_incident = False
        self._tasks: list[asyncio.Task[None]] = []
        self._beating: asyncio.Task[None] | None = None
        self._gauges = {
            "problem": upstream.metrics.gauge("problems", "The diagnosis's problems, by code.", "code"),
            "warning": upstream.metrics.gauge("warnings", "The diagnosis's warnings, by code.", "code"),
        }

    async def start(self, settings: Notify) -> None:
        """Raises `OutboxError`, and as `configure`."""
        await self._notifier.resume()
        self._commands = await self._outbox.read(partial(Commands.of, outbox=self._outbox.path))
        self.configure(settings)
        self._mirror.keep(self.live().to_json())  # what an earlier run knew is over
        self._outbox.subscribe(self._notice)
        work = (self._run(), self._follow_upstream(), self._upstream.probe_when_idle())
        self._tasks = [self._supervisor.start(each) for each in work]

    def configure(self, settings: Notify) -> None:
        """Take new settings. Raises `ValueError`, and changes nothing, if a URL cannot be sent to."""
        self._notifier.send_to(targets_of(settings.urls))
        if settings.heartbeat != self._settings.heartbeat and self._beating:
            self._beating.cancel()
            self._beating = self._beat_failure = None
        self._settings, self._repairs_read = settings, None
        self._stirred.set()

    async def stop(self) -> None:
        await cancel(*self._tasks, self._beating)
        await self._notifier.stop()

    def report(self, finding: Finding) -> None:
        """Add a finding that only this process knows of. It stands until `withdraw`, or the process ends."""
        self._reported[finding.code] = finding
        self._stirred.set()

    def withdraw(self, code: str) -> None:
        if self._reported.pop(code, None):
            self._stirred.set()

    def live(self) -> Live:
        down, clock, now = self._upstream.silence, self._outbox.clock(), time.time()
        self._down_since = (self._down_since or clock.steady(now)) if down else None
        outage = Outage(self._down_since, down, str(code_of(down))) if down and self._down_since else None
        findings = list(self._reported.values())
        findings += (_cannot_notify(name, cause) for name, cause in self._notifier.failures.items())
        if self._beat_failure:
            findings.append(_cannot_notify(_HEARTBEAT, self._beat_failure))
        if shortage := self._upstream.limiter.shortage:
            findings.append(_rate_limited(shortage))
        findings += (each for each, at in self._repairs.items() if at > clock.earliest(DAY, now))
        stays_blind = self._blind_since is not None and monotonic() - self._blind_since >= _LONG_BLIND
        return Live(outage, findings, stays_blind)

    def diagnosis(self) -> Callable[[Queries], Diagnosis]:
        """A query for `Outbox.read`."""
        live, damage = self.live(), self._outbox.damage

        def query(queries: Queries) -> Diagnosis:
            with queries.snapshot():
                return diagnose(queries, self._outbox.path, running=True, live=live, damage=damage)

        return query

    async def measure(self) -> None:
        """Bring the gauges up to date. Raises `OutboxError`."""
        is_up = self.live().outage is None
        await self._outbox.read(partial(self._upstream.metrics.measure, upstream_up=is_up, now=time.time()))
        found = Counter(
            (each.severity, each.code) for each in (await self._outbox.read(self.diagnosis())).findings
        )
        for severity, gauge in self._gauges.items():
            for code in FindingCode:
                gauge.labels(code).set(found[severity, code])

    def _notice(self, update: Update) -> None:
        entry = update.entry
        if entry and entry.origin == BACKFILL and entry.state is State.CONFIRMED:
            self._repairs_read = None
        if self._problems or not entry or entry.state in (State.REJECTED, State.PARKED):
            self._stirred.set()

    async def _follow_upstream(self) -> None:
        """Tells of an outage and its end at once, and marks each of its minutes for the console's chart."""
        upstream = self._upstream
        while True:
            changes = upstream.changed.times_fired
            self._mirror.keep(self.live().to_json())
            self._stirred.set()
            if upstream.silence:
                with suppress(OutboxError):  # the diagnosis tells of that
                    await self._outbox.write(
                        lambda edits: edits.activity.note_outage(time.time()), lazily=True
                    )
            if changes == upstream.changed.times_fired:
                await upstream.changed.wait(60.01 - time.time() % 60 if upstream.silence else None)

    async def _run(self) -> None:
        if FindingCode.UPSTREAM_DOWN in self._notifier.incidents:  # or a restart would pass for its end
            await self._upstream.ask_if_there()
        while True:
            self._stirred.clear()
            began = monotonic()
            await self._look()
            # Only after a diagnosis, so that the first beat too means that there is no problem.
            if self._settings.heartbeat and not self._beating:
                self._beating = self._supervisor.start(self._beat(self._settings.heartbeat))
            await asyncio.sleep(min(max((monotonic() - began) * _REST, _LEAST_REST), _POLL))
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL):
                    await self._stirred.wait()

    async def _look(self) -> None:
        self._count_unrecorded()
        findings, is_whole = await self._findings()
        self._mirror.keep(self.live().to_json())
        problems = {each.id: each for each in findings if each.is_problem}
        for each in problems.keys() - self._problems:
            log.error("problem.began", code=problems[each].code, summary=problems[each].what[:200])
        if not is_whole:
            problems = self._problems | problems
        for each in self._problems.keys() - problems:
            log.info("problem.ended", code=self._problems[each].code, summary=self._problems[each].what[:200])
        self._problems = problems
        self._notifier.consider(findings, after=self._settings.after, is_whole=is_whole)
        if is_whole:
            codes = {each.code for each in findings} - NOTICES
            self._blind_since = (
                (self._blind_since or monotonic()) if FindingCode.CANNOT_CHECK in codes else None
            )
            self._has_incident = not codes.isdisjoint(self._notifier.incidents)

    def _count_unrecorded(self) -> None:
        """Such a write leaves no entry, and its cause may be over before a diagnosis can see that."""
        [writes] = self._upstream.metrics.writes.collect()
        count = next(int(each.value) for each in writes.samples if each.labels["outcome"] == "unrecorded")
        if count > self._unrecorded:
            self._unrecorded, self._unrecorded_at = count, monotonic()
            self._reported[FindingCode.WRITES_UNRECORDED] = Finding(
                f"{counted(count, 'write')} could not be recorded since the proxy started",
                "the proxy's log has a write.unrecorded line for each, with its key and the cause",
                "Their callers got an error. Have them send those writes again.",
                FindingCode.WRITES_UNRECORDED,
            )
        elif monotonic() - self._unrecorded_at > DAY:
            self._reported.pop(FindingCode.WRITES_UNRECORDED, None)

    async def _findings(self) -> tuple[list[Finding], bool]:
        """With whether they are all there are. Never raises, since that would be silence."""
        defect = FindingCode.DIAGNOSIS_FAILED
        failures = (FindingCode.OUTBOX_UNUSABLE, defect)
        try:
            diagnosis = await self._diagnose()
        except OutboxError as error:
            failure = unusable_outbox(error, self._commands)
        except Exception as error:
            if defect not in self._problems:
                log.exception("diagnosis.failed")
            cause = f"a defect in the proxy ({type(error).__name__})"
            advice = "Restart the proxy, and report the diagnosis.failed line of its log as a bug."
            failure = Finding("the proxy cannot check its own health", cause, advice, defect)
        else:
            for code in failures:
                self._reported.pop(code, None)
            return [each for each in diagnosis.findings if each.code not in failures], True
        self._reported[failure.code] = failure
        return list(self.live().findings), False

    async def _diagnose(self) -> Diagnosis:
        if self._outbox.damage:
            raise self._outbox.damage.with_traceback(None)
        reading = asyncio.create_task(self._read_diagnosis())
        try:
            for _ in range(_STALL):  # by the second, so that a machine that was suspended is no stalled disk
                if (await asyncio.wait([reading], timeout=1))[0]:
                    return reading.result()
        finally:
            if not reading.cancel():
                reading.exception()  # which nobody has asked for, if this was cancelled meanwhile
        raise unusable(self._outbox.path, f"its disk has stalled for {_STALL} s")

    async def _read_diagnosis(self) -> Diagnosis:
        if monotonic() >= self._write_check_at:
            await self._outbox.check_writable()
            self._write_check_at = monotonic() + _WRITE_CHECK
        await self._read_repairs()
        return await self._outbox.read(self.diagnosis())

    async def _read_repairs(self) -> None:
        """It is costly, so only after a backfill, or a round of checks, which is what restores."""
        mark = (await self._outbox.read(partial(Queries.setting, name="checked_at")),)
        if mark != self._repairs_read:
            self._repairs_read = mark
            try:
                since = self._outbox.clock().earliest(DAY, time.time())
                self._repairs = await asyncio.to_thread(about_repairs, self._outbox.path, since=since)
            except BaseException:
                self._repairs_read = None
                raise

    async def _beat(self, url: str) -> None:
        while True:
            due = monotonic() + _BEAT
            # After a restart, an outage or a failing check that has been told of is only a warning at first.
            if not (self._problems or self._has_incident):
                try:
                    await request("GET", url)
                    self._beat_failure = None
                except Undelivered as error:
                    if self._beat_failure != str(error):
                        log.warning("notify.failed", target=_HEARTBEAT, cause=str(error))
                    self._beat_failure = str(error)
            await asyncio.sleep(due - monotonic())
