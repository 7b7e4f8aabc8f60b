"""The rounds of checks: which namespace gets which, what is kept of the result, and what is written back."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import structlog

from outbox.audit import Audit
from outbox.edits import Edits
from outbox.entry import Headers, Operation
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.states import State
from outbox.store import Outbox
from outbox.troubles import Amiss, Check, Troubles
from proxy.checking.examine import AMISS, Examined, Job, examine, no_longer_amiss, on_a_thread
from proxy.checking.settings import Checking
from proxy.checking.throttle import Throttle
from proxy.delivery.courier import Courier
from proxy.delivery.errands import ThroughOutbox
from proxy.delivery.handover import Handover
from proxy.delivery.holds import Held, monotonic
from proxy.delivery.policy import Policy
from proxy.delivery.readback import secrets_in
from proxy.delivery.verify.judgement import Fate, Finding, Remedy
from proxy.delivery.verify.remedy import Remedies
from proxy.duckbrain.client import NoReply
from proxy.duckbrain.reads import Get, ReadFailed, Reads, Unreadable
from proxy.duckbrain.write import well_formed
from proxy.health.findings import FindingCode
from proxy.reconcile.evidence import NoVerdict, or_no_verdict
from proxy.watch.settings import Watch

log = structlog.get_logger()

_DAY = 86400.0
# After a start or a new key, the next round is at most this far off. So is a look at what may be mended.
_SOON = 30.0
_LOOKS = 2
_RETRY = 5.0
# A look at the key, the POST, the read-back, and one to spare.
_REQUESTS_FOR_A_REWRITE = 4
_WAIT_FOR_A_REWRITE = 60.0
# Rows to a transaction, so that live writes never wait long for the lock.
_BATCH = 500


@dataclass
class _Round:
    writes_left: int
    # The credentials that got 401, with the cause. They would get it in every namespace.
    refused: dict[Headers, str] = field(default_factory=dict)


class Checker:
    def __init__(self, outbox: Outbox, courier: Courier, policy: Policy) -> None:
        self._outbox = outbox
        self._courier = courier
        self._policy = policy
        self._settings = Checking(interval=0)
        self._of_projects: dict[str, Checking] = {}
        self._throttle = Throttle()
        self._started_at = time.time()
        self._round_took = 0.0
        self._looks_taken = 0
        self._task: asyncio.Task[None] | None = None

    async def configure(self, settings: Checking, watches: Sequence[Watch] = ()) -> None:
        """Start, or start over with new settings."""
        await self.stop()
        self._settings = settings
        self._of_projects = {
            each.project.namespace: replace(
                settings,
                credential=each.credential,
                # One that was guessed may be another DuckBrain's.
                store=None if each.project.store_is_a_guess else each.project.store,
                max_writes=each.max_writes,
            )
            for each in reversed(watches)
        }
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """A rewrite that is under way stays in the outbox, like any other write."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        interval = self._settings.interval
        if not interval:
            with suppress(OutboxError):  # nothing would notice the end of what earlier checks ran into
                await self._outbox.write(partial(_forget_checks, but=()))
            return
        due = monotonic() + min(interval, _SOON)
        while True:
            await asyncio.sleep(min(due - monotonic(), _SOON))
            try:
                if monotonic() < due:
                    await self._look_for_mends()
                else:
                    due = monotonic() + interval
                    await self.round()
            except OutboxError:
                pass  # the diagnosis reports a failing outbox
            except Exception:  # a defect must not end the checks
                log.exception("verify.failed")

    async def round(self) -> None:
        """Raises `OutboxError`."""
        began, this_round = monotonic(), _Round(self._settings.max_writes)
        checks, troubled = await asyncio.to_thread(self._standing)
        await self._outbox.write(partial(_forget_checks, but=[each.namespace for each in checks]))
        # So many surveys a round get through all namespaces in a day, and spread their cost over it.
        share = math.ceil(len(checks) * max(self._settings.interval, self._round_took) / _DAY)
        looked_at = began
        for place, check in enumerate(checks):
            if monotonic() - looked_at > _SOON:  # a round can take hours
                await self._look_for_mends()
                looked_at = monotonic()
            age = abs(time.time() - check.surveyed_at)
            is_due = age > _DAY / 2 if place < share else bool(check.surveyed_at) and age > _DAY
            await self._check(check, this_round, in_full=is_due or check.namespace in troubled)
        self._round_took = monotonic() - began
        await self._outbox.write(partial(Edits.keep_setting, name="checked_at", value=time.time()))

    def _standing(self) -> tuple[list[Check], set[str]]:
        """Each namespace, the longest without a survey first, and those with something amiss."""
        with read_only(self._outbox.path) as queries:
            troubles = Troubles(queries)
            kept = {each.namespace: each for each in troubles.checks()}
            checks = [kept.get(name) or Check(name) for name in troubles.written_namespaces()]
            troubled = {each.namespace for each in checks if each.code} | _first_amiss(troubles).keys()
        return sorted(checks, key=lambda each: each.surveyed_at), troubled

    async def _look_for_mends(self) -> None:
        """One read shows that a namespace is well again, so that its problem need not last a whole round."""
        missing, misses = await self._outbox.read(_missing_records), 0
        turn = self._looks_taken % (len(missing) or 1)
        for check, memory_id in missing[turn:] + missing[:turn]:
            own = self._settings_of(check.namespace)
            with suppress(NoVerdict), or_no_verdict():
                if await Reads(self._get(own.credential), check.namespace).by_id(memory_id):
                    await self._check(check, _Round(writes_left=0), in_full=True)
                    continue
            self._looks_taken, misses = self._looks_taken + 1, misses + 1
            if misses == _LOOKS:
                return

    def _settings_of(self, namespace: str) -> Checking:
        return self._of_projects.get(namespace, self._settings)

    def _get(self, credential: Headers) -> Get:
        aside = partial(self._courier.link.get_aside, self._outbox.sealer.identify(credential), credential)
        return partial(self._throttle.get, aside)

    async def _check(self, check: Check, this_round: _Round, *, in_full: bool) -> None:
        own = self._settings_of(check.namespace)
        since = 0.0 if in_full else check.checked_until or self._started_at
        job = Job(self._outbox.path, check.namespace, own.store, secrets_in(own.credential), since)
        if cause := this_round.refused.get(own.credential):
            return await self._keep_failure(check, FindingCode.CANNOT_CHECK, cause)
        try:
            with or_no_verdict():
                until, amiss = await self._examine(job, own.credential)
        except NoVerdict as error:
            status = error.__cause__.status if isinstance(error.__cause__, ReadFailed) else None
            if status == 401:
                this_round.refused[own.credential] = str(error)
            # Every read gets 500 once a manifest is corrupt.
            is_unreadable = isinstance(error.__cause__, Unreadable) or status == 500
            code = FindingCode.NAMESPACE_UNREADABLE if is_unreadable else FindingCode.CANNOT_CHECK
            return await self._keep_failure(check, code, str(error))
        except Exception as error:
            log.exception("verify.failed", namespace=check.namespace)
            cause = f"the check failed ({type(error).__name__}); see the proxy's log"
            return await self._keep_failure(check, FindingCode.CANNOT_CHECK, cause)

        if amiss is not None:
            await self._keep_amiss(check.namespace, amiss)
        await self._keep(Check(check.namespace, until, check.surveyed_at if amiss is None else time.time()))
        if amiss and own.restore:
            await self._restore(amiss, own, this_round)
        return None

    async def _examine(self, job: Job, credential: Headers) -> Examined:
        """An outage or a pause is waited out, and the check begun anew: the files may have changed in it."""
        while True:
            try:
                self._courier.link.check_up()
                return await on_a_thread(partial(examine, job), self._get(credential))
            except (Held, NoReply) as error:
                if isinstance(error, NoReply) and error.sent:  # this very read may be what brings it down
                    raise
                await asyncio.sleep(min(self._settings.interval, _RETRY))

    async def _keep_failure(self, check: Check, code: FindingCode, cause: str) -> None:
        # That it can't be checked does not show that it has become readable.
        if code is FindingCode.NAMESPACE_UNREADABLE or check.code != FindingCode.NAMESPACE_UNREADABLE:
            await self._keep(check._replace(code=code.value, cause=well_formed(cause)))

    async def _keep(self, check: Check) -> None:
        await self._outbox.write(lambda edits: Troubles(edits).keep_check(check))

    async def _keep_amiss(self, namespace: str, findings: list[Finding]) -> None:
        found = [Amiss(each.entry.id, AMISS[each.fate], each.cause, each.remedy) for each in findings]
        ended = await self._outbox.read(partial(no_longer_amiss, namespace=namespace, findings=findings))
        for start in range(0, max(len(found), len(ended)), _BATCH):
            batch = slice(start, start + _BATCH)
            await self._outbox.write(partial(_revise, found=found[batch], ended=ended[batch]))

    async def _restore(self, findings: list[Finding], own: Checking, this_round: _Round) -> None:
        policy = self._policy
        handover = Handover.within_driver(self._outbox, self._courier, policy)
        writer = ThroughOutbox(handover, policy, policy.max_attempts, _WAIT_FOR_A_REWRITE, own.credential)
        remedies = Remedies(self._outbox, writer, policy.max_attempts, own.credential)
        most = min(own.max_writes, this_round.writes_left)
        allowed = await self._outbox.read(partial(_to_rewrite, findings=findings, most=most))
        this_round.writes_left -= len(allowed)
        for finding in (*allowed, *(each for each in findings if each.remedy is Remedy.WRITE_OFF)):
            if finding.remedy is Remedy.REWRITE:
                await self._throttle.take(_REQUESTS_FOR_A_REWRITE)
            [done] = await remedies.apply([finding])
            about = {"entry": done.entry.id, "namespace": done.entry.namespace, "cause": done.cause}
            if done.fate is Fate.LOST:
                log.error("verify.not_restored", **about)
            else:
                log.warning("verify.mended", **about, fate=done.fate.value)


def _to_rewrite(queries: Queries, *, findings: list[Finding], most: int) -> list[Finding]:
    """A parked rewrite waits for the operator: each further try would end a problem and begin it anew."""

    def is_due(finding: Finding) -> bool:
        earlier = Audit(queries).rewrite(finding.entry)
        return not (earlier and earlier.state is State.PARKED)

    return list(islice((each for each in findings if each.remedy is Remedy.REWRITE and is_due(each)), most))


def _revise(edits: Edits, *, found: list[Amiss], ended: list[int]) -> None:
    Troubles(edits).forget(ended)
    Troubles(edits).keep_amiss(found, at=time.time())


def _forget_checks(edits: Edits, *, but: Sequence[str]) -> None:
    troubles = Troubles(edits)
    troubles.forget_checks({each.namespace for each in troubles.checks()}.difference(but))


def _first_amiss(troubles: Troubles) -> dict[str, int]:
    """One entry of each namespace that has any whose record is amiss."""
    with troubles.snapshot():
        groups = (each for each in troubles.groups(refused_since=math.inf) if each.code in AMISS.values())
        return {each.subject: troubles.members(each, 1, refused_since=0)[0] for each in groups}


def _missing_records(queries: Queries) -> list[tuple[Check, str]]:
    """For each namespace with a problem, the id of a record that is served once that is mended."""
    troubles = Troubles(queries)
    amiss, missing = _first_amiss(troubles), []
    for check in troubles.checks(failed=not amiss):
        if check.code == FindingCode.NAMESPACE_UNREADABLE:
            entry = troubles.newest_standing(check.namespace)
        else:
            entry = None if check.code else troubles.entry(amiss.get(check.namespace, 0))
        if entry and entry.operation is not Operation.REMOVE:
            missing.append((check, str(entry.memory_id)))
    return missing
