"""Check, restore and write off from the console, through the code behind `recover`.

Each is first a preview and then its result, on a page of its own, since a check can take minutes. The proxy,
and not the form, holds the records that a preview chose. So any number of them fit, and no other is touched.
A preview stores what any check would, and never the operator's word.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, Self

import structlog
from multidict import MultiMapping

from outbox.edits import Edits
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.records import GONE, Expected, Verdict
from outbox.store import Outbox
from proxy.engine import actions
from proxy.page.jobs import BadInput, Job, Jobs, NotFound
from proxy.page.views import Search, cursor
from proxy.recovery import judge, report
from proxy.recovery.judge import Fate
from proxy.recovery.periodic import Rounds
from proxy.recovery.plan import NEEDS_NAMING
from proxy.recovery.run import RecoveryResult
from proxy.recovery.survey import Loss, Remedy, Scope

log = structlog.get_logger()

RESTORE, WRITE_OFF = "restore", "write-off"
# A group lists so many records. The operator vouches for no unclear record that is not listed.
ROWS = 100
_JOBS = 8
_AMISS = (Verdict.LOST, Verdict.UNCLEAR, Verdict.RETURNED, Verdict.STALE)
_FATES = {
    Verdict.STALE: (Fate.STALE,),
    Verdict.LOST: (Fate.LOST, Fate.UNCLEAR, Fate.DELETED),
    Verdict.RETURNED: (Fate.CAME_BACK,),
}
# The preview's group, for the verdicts whose acceptance keeps a record.
_KEEPS = {Verdict.RETURNED.value: "keep", Verdict.STALE.value: "keep_late"}


class Target(NamedTuple):
    """One record, or those of a finding, as in the URL. With nothing given, all of DuckBrain."""

    verdict: str | None = None
    namespace: str | None = None
    record: int | None = None

    @classmethod
    def of(cls, query: MultiMapping[str]) -> Self:
        if (record := cursor(query, "record")) is not None:
            return cls(record=record)
        if query.get("verdict") not in _AMISS:
            raise BadInput("Say which records: start from a finding on the overview, or from an entry.")
        return cls(query["verdict"], Search.of(query).namespace or None)


class RecordRow(NamedTuple):
    record: Expected
    condition: str
    cause: str


@dataclass
class RowGroup:
    count: int = 0
    rows: list[RecordRow] = field(default_factory=list)


@dataclass
class Shown:
    """A preview or a result. The template has the words for each group's name."""

    groups: dict[str, RowGroup] = field(default_factory=dict)
    # Of `report.summary`, if there was a check.
    summary: Mapping[str, object] | None = None
    at: float = field(default_factory=time.time)

    def add(self, name: str, record: Expected, condition: str, cause: object) -> None:
        group = self.groups.setdefault(name, RowGroup())
        group.count += 1
        if group.count <= ROWS:
            group.rows.append(RecordRow(record, condition, str(cause or "")))


@dataclass
class RecoveryJob:
    """A restore or a write-off, from its preview to its result."""

    verb: str
    target: Target
    token: str = field(default_factory=secrets.token_urlsafe)
    is_begun: bool = False
    preview: Shown | None = None
    result: Shown | None = None
    namespaces: list[str] = field(default_factory=list)
    # What the preview chose, by row: the remedy to restore it by, or the verdict to write off.
    chosen: dict[int, str] = field(default_factory=dict)
    # What needs the operator's word: records as they stood in the preview, and namespaces that are gone.
    named: list[Expected] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    # Whether there are more unclear records than were named.
    has_more: bool = False

    @property
    def needs_word(self) -> bool:
        return bool(self.named or self.gone) or self.verb == WRITE_OFF


class Recoverer:
    def __init__(self, outbox: Outbox, rounds: Rounds, secret: bytes | None) -> None:
        self._outbox = outbox
        self._rounds = rounds
        self._secret = secret
        self._jobs = Jobs[RecoveryJob](_JOBS)

    async def stop(self) -> None:
        """Each step of a restore can be repeated, so the next one completes it."""
        await self._jobs.stop()

    def job(self, token: str) -> Job[RecoveryJob]:
        """Raises `NotFound`."""
        if token not in self._jobs:
            why = f"Only the last {_JOBS} are kept, and none outlasts a restart. Start from the overview."
            raise NotFound("preview", why)
        return self._jobs[token]

    def preview(self, verb: str, target: Target) -> Job[RecoveryJob]:
        """Raises `BadInput`."""
        for job in self._jobs.values():
            if job.is_running and (job.value.verb, job.value.target) == (verb, target):
                return job
        new = RecoveryJob(verb, target)
        work = (
            partial(self._plan, new)
            if verb == RESTORE
            else partial(asyncio.to_thread, self._plan_write_off, new)
        )
        return self._jobs.start(new.token, new, lambda _: work())

    def carry_out(self, token: str, *, has_word: bool) -> Job[RecoveryJob]:
        """Raises `BadInput` or `NotFound`."""
        recovery = self.job(token).value
        if recovery.is_begun:
            return self.job(token)
        if not (recovery.preview and recovery.chosen):
            raise BadInput("That preview has nothing to carry out.")
        if recovery.needs_word and not has_word:
            raise BadInput("The box under the warning was not ticked, so nothing was done.")
        recovery.is_begun = True
        return self._jobs.start(token, recovery, lambda _: self._carry_out(recovery))

    async def _carry_out(self, recovery: RecoveryJob) -> None:
        try:
            await (
                self._restore(recovery)
                if recovery.verb == RESTORE
                else asyncio.to_thread(self._write_off, recovery)
            )
        finally:
            counts = recovery.result and {name: each.count for name, each in recovery.result.groups.items()}
            log.info("console.acted", action=recovery.verb, outcome=counts or "it stopped part of the way")

    # Restoring

    async def _plan(self, recovery: RecoveryJob) -> None:
        target = recovery.target
        recovery.namespaces, named = await self._outbox.read(partial(_aim, target))
        recovery.has_more, named = len(named) > ROWS, named[:ROWS]
        is_whole = target == Target()
        if not (is_whole or recovery.namespaces):
            recovery.preview = Shown()
            return
        # A dry run stores neither kind of naming. Among several namespaces, one that is gone is left.
        own = tuple(recovery.namespaces) if target.namespace or target.record else ()
        scope = Scope(own, frozenset(each.id for each in named))
        outcome = await self._rounds.recover(scope, apply=False, namespaces=recovery.namespaces)
        preview, names = await asyncio.to_thread(_planned, recovery, outcome, scope.named)
        recovery.namespaces = sorted(names)
        recovery.named, recovery.gone = await self._outbox.read(
            partial(_doubts, list(scope.named & recovery.chosen.keys()), recovery.namespaces)
        )
        if is_whole:
            await self._note_check(outcome)
        recovery.preview = preview

    async def _note_check(self, outcome: RecoveryResult) -> None:
        if not any(each.unverified for each in outcome.surveys):
            await self._outbox.write(partial(Edits.keep_setting, name="checked_at", value=time.time()))
        # Only a round can end what an earlier round ran into.
        if await self._outbox.read(lambda queries: any(each.code for each in queries.checks.noteworthy())):
            self._rounds.begin_round()

    async def _restore(self, recovery: RecoveryJob) -> None:
        # Naming undoes a write-off and outweighs a doubt, so it holds only for a record that is as shown.
        now = await self._outbox.read(lambda it: it.records.with_ids([each.id for each in recovery.named]))
        named = {each.id for each in set(now) & set(recovery.named)}
        changed = {each.id for each in recovery.named} - named
        only = {row: remedy for row, remedy in recovery.chosen.items() if row not in changed}
        # The word holds for the namespaces that were shown as gone, and for none that has gone since.
        surveys = []
        for word, names in (
            ((), sorted({*recovery.namespaces} - {*recovery.gone})),
            (tuple(recovery.gone), recovery.gone),
        ):
            if names:
                scope = Scope(word, frozenset(named), only=only)
                surveys += (await self._rounds.recover(scope, apply=True, namespaces=names)).surveys
        recovery.result = await asyncio.to_thread(self._restored, recovery, RecoveryResult(surveys))

    def _restored(self, recovery: RecoveryJob, outcome: RecoveryResult) -> Shown:
        shown, rest = Shown(summary=report.summary(outcome)), set(recovery.chosen)
        for finding in _findings(outcome):
            if finding.record.id in rest:
                rest.remove(finding.record.id)
                is_done = finding.fate is Fate.RESTORED or finding.reason is judge.DELETED_AGAIN
                _add(shown, finding.fate.value if is_done else "failed", finding)
        unread = {each.namespace for each in outcome.surveys if each.unverified}
        for record in self._records(rest):
            is_open = record.is_amiss or record.namespace in unread
            shown.add("failed" if is_open else "needless", record, record.condition or "", record.cause)
        return shown

    # Writing off. Blocking code.

    def _plan_write_off(self, recovery: RecoveryJob) -> None:
        shown, (verdict, _, row) = Shown(), recovery.target
        with read_only(self._outbox.path) as queries:
            records, (names, _) = queries.records, _aim(recovery.target, queries)
            of_finding = (each for name in names for each in records.having(str(verdict), name))
            for record in records.with_ids([row]) if row else of_finding:
                if record.is_amiss:
                    recovery.chosen[record.id] = str(record.verdict)
                    name = _KEEPS.get(str(record.verdict), "write_off")
                    shown.add(name, record, str(record.condition), record.cause)
        recovery.preview = shown

    def _write_off(self, recovery: RecoveryJob) -> None:
        shown, records = Shown(), self._records(recovery.chosen)
        with actions.editing(self._outbox.path, secret=self._secret) as database:
            as_shown = [each for each in records if each.verdict == recovery.chosen[each.id]]
            done = {each.id for each in actions.write_off(database, as_shown)}
        for record in records:
            if record.id not in done:
                shown.add("changed", record, record.condition or "", record.cause)
            elif record.verdict in _KEEPS:
                shown.add("kept", record, "", "")
            else:
                shown.add("written_off", record, Verdict.WRITTEN_OFF, "")
        recovery.result = shown

    def _records(self, rows: Iterable[int]) -> list[Expected]:
        with read_only(self._outbox.path) as queries:
            return queries.records.with_ids(list(rows))


def _aim(target: Target, queries: Queries) -> tuple[list[str], list[Expected]]:
    """The target's namespaces, and its records that only the operator's word would restore."""
    records = queries.records
    if target.record is not None:
        if not (found := records.with_ids([target.record])):
            raise NotFound("record", "The outbox no longer holds that record.")
        needs_word = found[0].verdict in (Verdict.UNCLEAR, Verdict.WRITTEN_OFF)
        return [found[0].namespace], found if needs_word else []
    names = sorted(
        each.subject
        for each in queries.troubles.groups(refused_since=time.time())
        if each.code == f"records_{target.verdict}" and target.namespace in (None, each.subject)
    )
    if target.verdict != Verdict.UNCLEAR:
        return names, []
    unclear = (each for name in names for each in records.having(Verdict.UNCLEAR, name, ROWS + 1))
    return names, list(islice(unclear, ROWS + 1))


def _planned(recovery: RecoveryJob, outcome: RecoveryResult, named: frozenset[int]) -> tuple[Shown, set[str]]:
    """Chooses the recovery's records. Gives their namespaces too."""
    shown, names, (verdict, _, row) = Shown(summary=report.summary(outcome)), set(), recovery.target
    for finding in _findings(outcome):
        record = finding.record
        if row or named:
            is_meant = record.id == row or record.id in named
        else:
            is_amiss = finding.fate in judge.AMISS
            is_meant = bool(finding.remedy or is_amiss) and (
                not verdict or finding.fate in _FATES[Verdict(verdict)]
            )
        if is_meant and finding.remedy:
            recovery.chosen[record.id] = finding.remedy
            names.add(record.namespace)
            is_deletion = finding.remedy is Remedy.RESTORE and finding.fate is not Fate.LOST
            name = "delete" if is_deletion else finding.remedy.value
            # The judgement of a named record only repeats what the operator has yet to say.
            if record.id in named:
                shown.add(name, record, str(record.condition or finding.fate), record.cause)
            else:
                _add(shown, name, finding)
        elif is_meant:
            is_in_doubt = finding.fate is Fate.UNCLEAR or finding.obstacle == NEEDS_NAMING
            _add(shown, "ask" if is_in_doubt and record.id not in named else "left", finding)
    return shown, names


def _doubts(rows: list[int], namespaces: list[str], queries: Queries) -> tuple[list[Expected], list[str]]:
    checks = queries.checks
    return queries.records.with_ids(rows), [each for each in namespaces if checks.of(each).loss in GONE]


def _findings(outcome: RecoveryResult) -> Iterable[Loss]:
    return chain.from_iterable(report.losses(outcome, fate) for fate in report.SECTIONS)


def _add(shown: Shown, name: str, finding: Loss) -> None:
    shown.add(name, finding.record, finding.fate.value, report.describe(finding)["cause"])
