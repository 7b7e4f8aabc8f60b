"""The console's side of the operator's actions: what to offer, and what a form asks for. Blocking code."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import structlog
from multidict import MultiMapping

from outbox.database import Database
from outbox.edits import Edits
from outbox.entry import Entry, Headers, State
from outbox.errors import OutboxError
from outbox.queries import Filter, Queries
from outbox.reader import read_only
from outbox.records import GONE, Checks, Expected, Records, Verdict
from outbox.store import Outbox
from outbox.summary import Troubles
from proxy import inputs
from proxy.engine import actions
from proxy.engine.actions import NEEDS_FORCE, NEEDS_KEY, Declined
from proxy.engine.interface import Policy
from proxy.page.auth import Notice
from proxy.page.views import BadInput, NotFound, Search, cursor, number
from proxy.recovery import judge, report
from proxy.recovery.judge import Fate
from proxy.recovery.periodic import Rounds
from proxy.recovery.run import NEEDS_NAMING, Outcome
from proxy.recovery.survey import Finding, Remedy, Scope
from proxy.text import count_of

VERBS = ("retry", "force", "discard", "ack")
# That one preview shows, and so that one action takes.
MOST = 500
_ANY_KEY = (("X-API-Key", "only for a preview"),)
_WITHOUT_FLAGS = {
    NEEDS_KEY: "its credential was erased when it was rejected, so it needs another key",
    NEEDS_FORCE: "a later write to its key has replaced it",
}


class Offer(NamedTuple):
    entry: Entry
    needs_key: bool
    # Whether its caller's credential is one that DuckBrain has never accepted.
    is_strangers: bool

    @property
    def as_shown(self) -> str:
        """For the form. An open entry changes by itself, so it need only stay open."""
        return f"{self.entry.id}:{'' if self.entry.is_open else self.entry.version}"


class Plan(NamedTuple):
    verb: str
    offers: list[Offer]
    # By the reason why.
    left: dict[str, list[int]]
    # The left ones that only `force` would send.
    replaced: list[int]
    # The last id that it covers, if more entries match.
    last: int | None = None


class Mender:
    def __init__(self, outbox: Path, policy: Policy, secret: bytes | None) -> None:
        self._outbox = outbox
        self._policy = policy
        self._secret = secret

    def plan(self, verb: str, picked: Sequence[int], wanted: Filter, *, after: int) -> Plan:
        """For the `picked` entries, or else for the first matches of `wanted` past the id `after`."""
        with self._editing() as database:
            if picked:
                return self._plan(database, verb, picked[:MOST], None)
            narrowed = self._action(database, verb).narrow(wanted)
            ids = database.edits.oldest_ids(narrowed, MOST + 1, after=after)
            plan = self._plan(database, verb, ids[:MOST], wanted)
            return plan._replace(last=ids[MOST - 1] if ids[MOST:] else None)

    def plans_for(self, entry_id: int) -> dict[str, Plan]:
        with self._editing() as database:
            return {verb: self._plan(database, verb, [entry_id], None) for verb in VERBS}

    def carry_out(self, verb: str, shown: Sequence[str], *, reason: str, key: str) -> Notice:
        """`shown` has the `as_shown` of the offers that were taken up. Raises `BadInput`."""
        versions = dict(_versions(shown))
        if verb == "force" and None in versions.values():
            raise BadInput("An open entry is not sent anyway, since a POST of its own may be in flight.")
        if not versions:
            raise BadInput("No entry was ticked, so nothing was done.")
        try:
            credential = inputs.credential(key, "The field") if key else ()
        except ValueError as error:
            raise BadInput(f"{error}. Nothing was done.") from None
        if not reason.strip() and verb == "discard":
            raise BadInput("Say why, for whoever reads the history. Nothing was done.")
        with self._editing() as database:
            action = self._action(database, verb, reason, credential)
            done = actions.apply(database, _only_as_shown(action, versions), ids=list(versions))
        text = f"{action.past.capitalize()} {count_of(len(done.changed))}."
        left = tuple((entry_id, _WITHOUT_FLAGS.get(why, why)) for entry_id, why in done.left)
        return Notice(text, not left, left)

    def set_paused(self, paused: bool) -> Notice:
        with self._editing() as database:
            return Notice(actions.set_paused(database, paused).sentence)

    def _editing(self) -> AbstractContextManager[Database]:
        """As a command does, so the driver learns of a change in the one way that it knows."""
        return actions.editing(self._outbox, secret=self._secret)

    def _action(
        self, database: Database, verb: str, reason: str = "a preview", credential: Headers = ()
    ) -> actions.Action:
        if verb not in VERBS:
            raise BadInput(f"“{verb[:60]}” is no action. The actions are {', '.join(VERBS)}.")
        if verb in ("discard", "ack"):
            return actions.acknowledge() if verb == "ack" else actions.discard(reason.strip())
        force, policy = verb == "force", self._policy
        return actions.retry(
            database, force=force, credential=credential, max_body=policy.max_body, guard=policy.guard
        )

    def _plan(self, database: Database, verb: str, ids: Sequence[int], wanted: Filter | None) -> Plan:
        edits = database.edits
        # Read first: should one change from here on, the form names a version that is over.
        entries = {each.id: each for each in edits.among(sorted(ids), Filter())}
        left = dict(actions.preview(database, self._action(database, verb), ids=ids, wanted=wanted).left)
        if keyless := {entry_id for entry_id, why in left.items() if why == NEEDS_KEY}:
            with_key = self._action(database, verb, credential=_ANY_KEY)
            left = {entry_id: why for entry_id, why in left.items() if entry_id not in keyless}
            left |= actions.preview(database, with_key, ids=list(keyless), wanted=wanted).left
        if verb == "force":
            left |= {each.id: "it is still open" for each in entries.values() if each.is_open}

        if verb == "ack":  # that would write its record off, which has a preview and a warning of its own
            why = "its record is amiss; restore it or write it off, from its page or its finding"
            left |= {
                each.id: why
                for each in entries.values()
                if each.state is State.CONFIRMED and each.id not in left
            }

        accepted = {each: edits.room_for(each)[2] for each in {e.credential_id for e in entries.values()}}
        offers = [
            Offer(each, each.id in keyless, each.origin == "caller" and not accepted[each.credential_id])
            for each in entries.values()
            if each.id not in left
        ]
        by_reason: dict[str, list[int]] = {}
        for entry_id, why in sorted(left.items()):
            by_reason.setdefault(_WITHOUT_FLAGS.get(why, why), []).append(entry_id)
        return Plan(verb, offers, by_reason, by_reason.get(_WITHOUT_FLAGS[NEEDS_FORCE], []))


def can_be_mended(entry: Entry) -> bool:
    return entry.state not in (State.CONFIRMED, State.DISCARDED)


def _versions(shown: Sequence[str]) -> Iterator[tuple[int, int | None]]:
    for each in shown[:MOST]:
        entry_id, _, version = each.partition(":")
        yield number(entry_id, "an entry's id"), number(version, "a version") if version else None


def _only_as_shown(action: actions.Action, versions: Mapping[int, int | None]) -> actions.Action:
    """This also makes a form that is sent twice harmless."""

    def decide(edits: Edits, entry: Entry, **how: object) -> Entry:
        if not (entry.is_open if versions[entry.id] is None else entry.version == versions[entry.id]):
            raise Declined(f"it has changed since it was shown, and is {entry.state}")
        return action.decide(edits, entry, **how)

    return action._replace(decide=decide)


# The console's checks, restores and write-offs. Each is a *job*: first a preview, and then its result.
#
# A job runs in the background and has a page of its own, since a check can take minutes. The job, and not the
# form, holds the records that its preview chose. So any number of them fit, no other is touched, and a form
# that is sent twice finds the job begun. A preview stores what any check would, and never the operator's
# word.

log = structlog.get_logger()

RESTORE, WRITE_OFF = "restore", "write-off"
# A group lists so many records. The operator vouches for no unclear record that is not listed.
ROWS = 100
_JOBS = 8
# Seconds for which a request waits, before its page says that the job goes on.
PATIENCE = 3.0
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


class Row(NamedTuple):
    record: Expected
    condition: str
    cause: str


@dataclass
class Group:
    count: int = 0
    rows: list[Row] = field(default_factory=list)


@dataclass
class Shown:
    """A preview or a result. The template has the words for each group's name."""

    groups: dict[str, Group] = field(default_factory=dict)
    # Of `report.summary`, if there was a check.
    summary: Mapping[str, object] | None = None
    at: float = field(default_factory=time.time)

    def add(self, name: str, record: Expected, condition: str, cause: object) -> None:
        group = self.groups.setdefault(name, Group())
        group.count += 1
        if group.count <= ROWS:
            group.rows.append(Row(record, condition, str(cause or "")))


@dataclass
class Job:
    verb: str
    target: Target
    token: str = field(default_factory=secrets.token_urlsafe)
    task: "asyncio.Task[None] | None" = None
    is_begun: bool = False
    preview: Shown | None = None
    result: Shown | None = None
    failure: str | None = None
    namespaces: list[str] = field(default_factory=list)
    # What the preview chose, by row: the remedy to restore it by, or the verdict to write off.
    chosen: dict[int, str] = field(default_factory=dict)
    # What needs the operator's word: records as they stood in the preview, and namespaces that are gone.
    named: list[Expected] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    # Whether there are more unclear records than were named.
    has_more: bool = False

    @property
    def is_running(self) -> bool:
        return bool(self.task and not self.task.done())

    @property
    def needs_word(self) -> bool:
        return bool(self.named or self.gone) or self.verb == WRITE_OFF


class Recoverer:
    def __init__(self, outbox: Outbox, rounds: Rounds, secret: bytes | None) -> None:
        self._outbox = outbox
        self._rounds = rounds
        self._secret = secret
        self._jobs: dict[str, Job] = {}

    async def stop(self) -> None:
        """Each step of a restore can be repeated, so the next one completes it."""
        tasks = [each.task for each in self._jobs.values() if each.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def job(self, token: str) -> Job:
        if token not in self._jobs:
            why = f"Only the last {_JOBS} are kept, and none outlasts a restart. Start from the overview."
            raise NotFound("preview", why)
        return self._jobs[token]

    async def preview(self, verb: str, target: Target) -> Job:
        """Raises `BadInput`."""
        alike = (each for each in self._jobs.values() if (each.verb, each.target) == (verb, target))
        job = next((each for each in alike if each.is_running), None)
        if job is None:
            if len(self._jobs) >= _JOBS:
                if not (idle := [each for each in self._jobs.values() if not each.is_running]):
                    raise BadInput(f"{_JOBS} checks and restores are under way. Wait for one to end.")
                del self._jobs[idle[0].token]
            job = Job(verb, target)
            self._jobs[job.token] = job
            _start(job, self._plan if verb == RESTORE else _on_a_thread(self._plan_write_off))
        return await _waited(job)

    async def carry_out(self, token: str, *, has_word: bool) -> Job:
        """Raises `BadInput` or `NotFound`."""
        job = self.job(token)
        if not job.is_begun:
            if not (job.preview and job.chosen):
                raise BadInput("That preview has nothing to carry out.")
            if job.needs_word and not has_word:
                raise BadInput("The box under the warning was not ticked, so nothing was done.")
            job.is_begun = True
            _start(job, self._restore if job.verb == RESTORE else _on_a_thread(self._write_off))
        return await _waited(job)

    # Restoring

    async def _plan(self, job: Job) -> None:
        target = job.target
        job.namespaces, named = await self._outbox.read(partial(_aim, target))
        job.has_more, named = len(named) > ROWS, named[:ROWS]
        is_whole = target == Target()
        if not (is_whole or job.namespaces):
            job.preview = Shown()
            return
        # A dry run stores neither kind of naming. Among several namespaces, one that is gone is left.
        own = tuple(job.namespaces) if target.namespace or target.record else ()
        scope = Scope(own, frozenset(each.id for each in named))
        outcome = await self._rounds.recover(scope, apply=False, namespaces=job.namespaces)
        preview, names = await asyncio.to_thread(_planned, job, outcome, scope.named)
        job.namespaces = sorted(names)
        job.named, job.gone = await self._outbox.read(
            partial(_doubts, list(scope.named & job.chosen.keys()), job.namespaces)
        )
        if is_whole:
            await self._note_check(outcome)
        job.preview = preview

    async def _note_check(self, outcome: Outcome) -> None:
        if not any(each.unverified for each in outcome.surveys):
            await self._outbox.write(partial(Edits.keep_setting, name="checked_at", value=time.time()))
        # Only a round can end what an earlier round ran into.
        if await self._outbox.read(lambda queries: any(each.code for each in Checks(queries).noteworthy())):
            self._rounds.begin_round()

    async def _restore(self, job: Job) -> None:
        # Naming undoes a write-off and outweighs a doubt, so it holds only for a record that is as shown.
        now = await self._outbox.read(lambda it: Records(it).with_ids([each.id for each in job.named]))
        named = {each.id for each in set(now) & set(job.named)}
        changed = {each.id for each in job.named} - named
        only = {row: remedy for row, remedy in job.chosen.items() if row not in changed}
        # The word holds for the namespaces that were shown as gone, and for none that has gone since.
        surveys = []
        for word, names in (((), sorted({*job.namespaces} - {*job.gone})), (tuple(job.gone), job.gone)):
            if names:
                scope = Scope(word, frozenset(named), only=only)
                surveys += (await self._rounds.recover(scope, apply=True, namespaces=names)).surveys
        job.result = await asyncio.to_thread(self._restored, job, Outcome(surveys))

    def _restored(self, job: Job, outcome: Outcome) -> Shown:
        shown, rest = Shown(summary=report.summary(outcome)), set(job.chosen)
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

    def _plan_write_off(self, job: Job) -> None:
        shown, (verdict, _, row) = Shown(), job.target
        with read_only(self._outbox.path) as queries:
            records, (names, _) = Records(queries), _aim(job.target, queries)
            of_finding = (each for name in names for each in records.having(str(verdict), name))
            for record in records.with_ids([row]) if row else of_finding:
                if record.is_amiss:
                    job.chosen[record.id] = str(record.verdict)
                    name = _KEEPS.get(str(record.verdict), "write_off")
                    shown.add(name, record, str(record.condition), record.cause)
        job.preview = shown

    def _write_off(self, job: Job) -> None:
        shown, records = Shown(), self._records(job.chosen)
        with actions.editing(self._outbox.path, secret=self._secret) as database:
            as_shown = [each for each in records if each.verdict == job.chosen[each.id]]
            done = {each.id for each in actions.write_off(database, as_shown)}
        for record in records:
            if record.id not in done:
                shown.add("changed", record, record.condition or "", record.cause)
            elif record.verdict in _KEEPS:
                shown.add("kept", record, "", "")
            else:
                shown.add("written_off", record, Verdict.WRITTEN_OFF, "")
        job.result = shown

    def _records(self, rows: Iterable[int]) -> list[Expected]:
        with read_only(self._outbox.path) as queries:
            return Records(queries).with_ids(list(rows))


def _on_a_thread(work: Callable[[Job], None]) -> Callable[[Job], Awaitable[None]]:
    return lambda job: asyncio.to_thread(work, job)


def _start(job: Job, work: Callable[[Job], Awaitable[None]]) -> None:
    async def run() -> None:
        try:
            await work(job)
        except NotFound as error:
            job.failure = error.why
        except OutboxError as error:
            job.failure = str(error)
        except Exception as defect:
            log.exception("console.failed", action=job.verb)
            job.failure = f"it failed ({type(defect).__name__}); see the proxy's log"
        if job.is_begun:
            counts = {name: each.count for name, each in job.result.groups.items()} if job.result else None
            log.info("console.acted", action=job.verb, outcome=counts or job.failure)

    job.task = asyncio.create_task(run())


async def _waited(job: Job) -> Job:
    assert job.task
    await asyncio.wait([job.task], timeout=PATIENCE)
    return job


def _aim(target: Target, queries: Queries) -> tuple[list[str], list[Expected]]:
    """The target's namespaces, and its records that only the operator's word would restore."""
    records = Records(queries)
    if target.record is not None:
        if not (found := records.with_ids([target.record])):
            raise NotFound("record", "the outbox no longer holds that record")
        return [found[0].namespace], found if found[0].verdict in (
            Verdict.UNCLEAR,
            Verdict.WRITTEN_OFF,
        ) else []
    names = sorted(
        each.subject
        for each in Troubles(queries).groups(refused_since=time.time())
        if each.code == f"records_{target.verdict}" and target.namespace in (None, each.subject)
    )
    unclear = (records.having(Verdict.UNCLEAR, name, ROWS + 1) for name in names)
    return names, list(
        islice(chain.from_iterable(unclear), ROWS + 1)
    ) if target.verdict == Verdict.UNCLEAR else []


def _planned(job: Job, outcome: Outcome, named: frozenset[int]) -> tuple[Shown, set[str]]:
    """Chooses the job's records. Gives their namespaces too."""
    shown, names, (verdict, _, row) = Shown(summary=report.summary(outcome)), set(), job.target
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
            job.chosen[record.id] = finding.remedy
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
    checks = Checks(queries)
    return Records(queries).with_ids(rows), [each for each in namespaces if checks.of(each).loss in GONE]


def _findings(outcome: Outcome) -> Iterable[Finding]:
    return chain.from_iterable(report.findings(outcome, fate) for fate in report.SECTIONS)


def _add(shown: Shown, name: str, finding: Finding) -> None:
    shown.add(name, finding.record, finding.fate.value, report.describe(finding)["cause"])
