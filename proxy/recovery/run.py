"""Recovery from end to end: check each namespace, plan, and carry the plan out.

The commands, the checks in `serve` and the console all come here. Every namespace is checked before any is
restored, since only all of them together show whether the store as a whole was emptied or rolled back. Each
step can be repeated, so a crash or a second run at any point leaves the same result.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outbox.database import Database
from outbox.edits import Edits
from outbox.entry import Cause, Code, Headers, Move, State
from outbox.errors import OutboxError
from outbox.locks import beside
from outbox.queries import Filter, Queries
from outbox.reader import read_only
from outbox.records import GONE, Body, Checks, Expected, Loss, Records
from outbox.store import Outbox
from proxy.duckbrain import damage
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import Row, StoreError, as_line, partition_of, row_of, stored_time
from proxy.duckbrain.lines import best_line, line_of, record_row, tombstone_row
from proxy.duckbrain.write import Refusal
from proxy.engine import actions, rewrites
from proxy.engine.engine import Engine
from proxy.engine.interface import standing
from proxy.health.diagnosis import WHOLE_LOSS
from proxy.recovery import judge, restore
from proxy.recovery.check import Checker
from proxy.recovery.evidence import Breathe
from proxy.recovery.judge import Fate
from proxy.recovery.repair import Repairs, plan_repairs, repair
from proxy.recovery.restore import Addition
from proxy.recovery.survey import Finding, Remedy, Scope, Survey
from proxy.tasks import monotonic
from proxy.text import Counted, timestamp

# What to do about each verdict, and what to call a loss of the whole store. It has no I/O.
#
# A record goes back into the store where that is writable, since it then keeps its id and its place among its
# key's values. Over HTTP it would become its key's newest, so that way is taken only where it buries nothing.

NEEDS_NAMING = "its namespace no longer exists, which somebody may have meant"
NEEDS_STORE = "over HTTP it would bury a later value of its key, so it needs DuckBrain's store, writable"
NEEDS_EITHER = "DuckBrain can't be reached, and its store can't be written"
NOT_AS_SHOWN = "it can no longer be restored in the way that the preview showed"
NEEDS_REMOVAL = "the proxy deletes nothing, so send a DELETE for the key's newest record"
NEEDS_DELETE = "its deletion needs DuckBrain's store, writable, or else a DELETE"


def plan(survey: Survey, scope: Scope, *, loss: str | None, is_writable: bool) -> list[Finding]:
    """The survey's findings, each with its remedy or with what stands in the way of one."""
    is_meant = loss not in GONE or bool(scope.namespaces or scope.named or scope.force)
    newest_unclear: dict[str, float] = {}
    for each in survey.having(Fate.UNCLEAR):
        newest_unclear[each.record.key] = max(each.record.written_at, newest_unclear.get(each.record.key, 0))

    lost: dict[str, list[tuple[float, float]]] = {}
    rewritten = {each.record.key for each in survey.having(Fate.LOST) if each.record.first_at}
    for record in (each.record for each in survey.having(Fate.LOST) if each.record.key in rewritten):
        lost.setdefault(record.key, []).append((record.written_at, record.stored_at))

    def for_lost(finding: Finding) -> Finding:
        record, at = finding.record, finding.record.written_at
        values = survey.values.get(record.key, ())
        if not is_meant:
            return finding._replace(obstacle=NEEDS_NAMING)
        # An earlier value that was written again over HTTP would stay on top of it.
        is_below_rewrite = any(place < at and record.stored_at < time for place, time in values)
        buries = newest_unclear.get(record.key, 0) >= at or any(place >= at for place, _ in values)
        is_begun = record.id in survey.being_rewritten
        if is_writable and not is_begun and (buries or not is_below_rewrite):
            # A record that was written again has a late time. Its first one goes back if that would bury.
            others = (*values, *lost.get(record.key, ()))
            is_too_new = any(place > at and time < record.stored_at for place, time in others)
            first_id = record.first_id if is_too_new else None
            return Finding(record, finding.reason, finding.seen, first_id, Remedy.RESTORE)
        if survey.unverified:
            return finding._replace(obstacle=NEEDS_EITHER)
        if buries and not is_begun:
            return finding._replace(obstacle=NEEDS_STORE)
        return finding._replace(remedy=Remedy.REWRITE)

    def for_any(finding: Finding) -> Finding:
        if scope.named and finding.record.id not in scope.named:
            return finding
        if finding.fate is Fate.LOST:
            return for_lost(finding)
        if finding.reason is judge.COPY_LANDED:
            return finding._replace(obstacle=NEEDS_REMOVAL)
        if finding.reason is judge.OVERTAKEN and not survey.unverified:
            return finding._replace(remedy=Remedy.REWRITE)
        if finding.reason is judge.RETURNED:
            return (
                finding._replace(remedy=Remedy.RESTORE)
                if is_writable
                else finding._replace(obstacle=NEEDS_DELETE)
            )
        return finding

    planned = list(map(for_any, survey.findings))
    # A deleted record goes back with its tombstone, so that no backup revives it and its key stays listed.
    # But only along with a loss: if it alone is missing, somebody may have scrubbed it from the files.
    if not scope.named and any(each.remedy is Remedy.RESTORE for each in planned):
        planned = [each._replace(remedy=Remedy.RESTORE) if _is_erased(each) else each for each in planned]
    return planned if scope.only is None else [_if_shown(each, scope.only) for each in planned]


def _if_shown(finding: Finding, shown: Mapping[int, str]) -> Finding:
    if finding.remedy in (None, shown.get(finding.record.id)):
        return finding
    return finding._replace(remedy=None, obstacle=NOT_AS_SHOWN)


def _is_erased(finding: Finding) -> bool:
    return finding.seen is None and finding.reason in (judge.REMOVED, judge.TOMBSTONED)


class Span(NamedTuple):
    """All that is missing, in all namespaces."""

    records: int
    first: float
    last: float
    # Whether any of those namespaces still exists.
    hits_existing: bool
    # Whether DuckBrain still has a record from before the first, from between the two, and from any time.
    has_earlier: bool
    has_between: bool
    has_any: bool


def name_loss(span: Span) -> tuple[Loss, str] | None:
    """What has happened to the store as a whole, and in words, if that is what the missing records show."""
    if not span.has_any:
        return Loss.EMPTIED, "DuckBrain's store is empty"
    if span.has_between or span.records == 1 or not span.hits_existing:
        return None
    if span.has_earlier:
        times = f"from {timestamp(span.first)} to {timestamp(span.last)}"
        return Loss.ROLLED_BACK, f"DuckBrain's store looks rolled back: it lacks every record {times}"
    return (
        Loss.EMPTIED,
        f"DuckBrain's store looks emptied: it lacks every record up to {timestamp(span.last)}",
    )


def oldest_first(findings: Sequence[Finding], remedy: Remedy) -> list[Finding]:
    return sorted(
        (each for each in findings if each.remedy is remedy), key=lambda each: each.record.written_at
    )


# The lines that put lost records and deletions back into the store. Blocking code.

_BATCH = 500


def put_back(
    outbox: Path, survey: Survey, findings: Sequence[Finding], tell: Callable[[str], None], breathe: Breathe
) -> dict[str, str]:
    """Gives why each record was withheld that was. Raises `StoreError` or `OutboxError`."""
    assert survey.folder

    def progress(step: str) -> None:
        breathe()
        tell(step)

    with read_only(outbox) as queries:
        mode = Checks(queries).of(survey.namespace).mode
        add = partial(
            restore.add, survey.folder, has_columns=survey.has_columns, mode=mode, progress=progress
        )
        # Another run may have begun to write an earlier value over HTTP, which would land on top.
        rewritten = Records(queries).rewritten_since(survey.namespace, survey.last_id)
        below = {
            each.record.memory_id: "an earlier value of its key is being written again; try again"
            for each in (findings if rewritten else ())
            if each.fate is Fate.LOST and rewritten.get(each.record.key, math.inf) < each.record.written_at
        }
        findings = [each for each in findings if each.record.memory_id not in below]
        additions = _additions(Records(queries), findings, progress, is_bare=False)
        withheld = add(additions)
        # A deletion matters more than the attributes of its tombstone.
        if again := [
            each for each in findings if each.record.memory_id in withheld and each.record.deleted_at
        ]:
            additions = _additions(Records(queries), again, progress, is_bare=True)
            still = add(additions)
            for each in again:
                del withheld[each.record.memory_id]
            withheld |= still
    return withheld | below


def _additions(
    records: Records, findings: Sequence[Finding], progress: Callable[[str], None], *, is_bare: bool
) -> Iterator[Addition]:
    for start in range(0, len(findings), _BATCH):
        progress(Counted(start, len(findings), "records restored"))
        batch = findings[start : start + _BATCH]
        ids = [each.record.id for each in batch]
        # Read again, since a caller or an operator may have had a say since the plan.
        bodies, withdrawn = records.bodies(ids), records.no_longer_standing(ids)
        for finding in batch:
            record = finding.record
            if record.id not in bodies or (record.id in withdrawn) == (finding.fate is Fate.LOST):
                continue
            body = bodies[record.id]
            if finding.fate is not Fate.LOST:
                yield from _deletion(records, finding, body, is_bare=is_bare)
            elif row := record_row(records, record, body):
                line, at = best_line(record, body) or as_line(row), record.stored_at
                if finding.stand_in:
                    line, at = _first_line(records, record, row), record.written_at
                yield Addition(record.memory_id, partition_of(row.get("domain"), at), line + b"\n")


def _first_line(records: Records, rewrite: Expected, row: Row) -> bytes:
    first = records.with_memory_id(rewrite.namespace, rewrite.first_id)
    line = first and line_of(records, first, records.bodies([first.id])[first.id])
    return line or as_line(row | {"id": rewrite.first_id, "timestamp": stored_time(rewrite.written_at)})


def _deletion(records: Records, finding: Finding, body: Body, *, is_bare: bool) -> Iterator[Addition]:
    """The tombstone goes beside its record, which comes too if the store lacks it."""
    record, seen = finding.record, finding.seen
    row = record_row(records, record, body)
    if seen:
        lines, partition = [], seen.file.rpartition("/")[0]
        known = {"id": record.memory_id, "key": record.key, "domain": partition.partition("/")[0]}
        row = row or row_of(known | {"content": "deleted"}, seen.time)
    elif row:
        lines, partition = [] if is_bare else [row], partition_of(row.get("domain"), record.stored_at)
    else:
        return
    tombstone = tombstone_row(records, record, body, row=row, after=seen.time if seen else record.stored_at)
    lines.append(tombstone | {"attributes": {}} if is_bare else tombstone)
    yield Addition(record.memory_id, partition, b"".join(as_line(each) + b"\n" for each in lines))


# What a repair of the files needs: DuckBrain must be stopped, and the proxy must hold still.

IS_RUNNING = "DuckBrain is running, and existing files are changed only while it is stopped"
# The setting that tells a pause which a repair began from an operator's, even after a crash.
_OWN_PAUSE = "paused_for_repair"


@dataclass
class Repairer:
    outbox: Outbox
    # Whether nothing listens at DuckBrain's address.
    is_silent: Callable[[], Awaitable[bool]]
    progress: Callable[[str], None] = lambda _: None

    async def look_up(self, survey: Survey, *, apply: bool) -> bool:
        """Adds the namespace's repairs to the survey, and with `apply` makes them. Gives whether it did."""
        if apply:
            await self.outbox.write(_end_pause)
        folder = survey.folder
        if folder is None or not await asyncio.to_thread(folder.is_dir):
            return False
        try:
            with or_no_verdict():
                planning = partial(
                    plan_repairs, folder, has_columns=survey.has_columns, progress=self.progress
                )
                survey.repairs = await asyncio.to_thread(planning)
                if not survey.repairs.repairs:
                    return False
                if not await self.is_silent() or await asyncio.to_thread(_is_in_use, folder.parent):
                    survey.not_repaired = IS_RUNNING
                elif apply:
                    await self._repair(survey, folder)
        except NoVerdict as error:
            survey.not_repaired = str(error)
        return survey.kept_in is not None

    async def _repair(self, survey: Survey, folder: Path) -> None:
        moment = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        keep_in = beside(self.outbox.path, ".repairs") / moment / survey.namespace

        def before_change(repairs: Repairs) -> None:
            with closing(Database(self.outbox.path)) as database:
                database.commit_one(partial(_note_set_aside, survey.namespace, repairs, keep_in))

        async with self._paused():
            survey.repairs = await asyncio.to_thread(
                repair,
                folder,
                has_columns=survey.has_columns,
                keep_in=keep_in,
                before_change=before_change,
                progress=self.progress,
            )
        survey.kept_in = keep_in
        # Whether DuckBrain reads it now is for the next check to say.
        await self.outbox.write(lambda edits: Checks(edits).update(survey.namespace, stamp=None))

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Should DuckBrain be started meanwhile, half-moved files must not prove a write absent."""

        def begin(edits: Edits) -> None:
            if actions.note_paused(edits, True):
                edits.keep_setting(_OWN_PAUSE, True)

        await self.outbox.write(begin)
        try:
            yield
        finally:
            await self.outbox.write(_end_pause)


def _end_pause(edits: Edits) -> None:
    if edits.setting(_OWN_PAUSE):
        edits.keep_setting(_OWN_PAUSE, False)
        actions.note_paused(edits, False)


def _is_in_use(root: Path) -> bool:
    """`duckbrain stdio` writes the files too, and listens on no port."""
    return any(used.resolve() == root.resolve() for _, used in damage.running())


def _note_set_aside(namespace: str, repairs: Repairs, kept_in: Path, edits: Edits) -> None:
    """Restoring such a record, or sending its entry again, would make the namespace unreadable again."""
    records, at = Records(edits), time.time()
    cause = f"a repair has set it aside in {kept_in}, since DuckBrain could not read the namespace with it"
    for aside in (each for each in repairs.set_aside if each.memory_id and not each.is_deleted):
        record = records.with_memory_id(namespace, aside.memory_id)
        if record and record.is_standing:
            records.write_off(record, cause)
        for entry in list(edits.matching(Filter((State.POSTED, State.UNKNOWN), namespace, aside.key))):
            if entry.key == aside.key and entry.memory_id in (None, aside.memory_id) and not entry.removes:
                edits.move(entry, Move.PARK, at=at, cause=Cause(Code.GUARD, cause))


# Writes lost records again over HTTP, each as an entry of its own that is delivered like any other.

# Enough to share reads, and few enough to finish within --wait under DuckBrain's usual rate limit.
_AT_ONCE = 8


@dataclass
class Rewriter:
    engine: Callable[[], Awaitable[Engine]]
    attempts: int
    wait: float
    credential: Headers = field(repr=False)
    # Waits for leave to write one more record, and gives why not if there is none.
    admit: Callable[[], Awaitable[str | None]] | None = None
    # Whether a rewrite that was parked is tried again. Only a person should ask for that.
    retries_parked: bool = True
    # Why no more rewrites are begun: the next would meet the same.
    _trouble: str | None = None

    async def rewrite(self, findings: Sequence[Finding], progress: Callable[[str], None]) -> list[Finding]:
        """`findings` are of one namespace, the oldest first. Gives them as they stand afterwards."""
        by_key: dict[str, list[Finding]] = {}
        for finding in findings:
            by_key.setdefault(finding.record.key, []).append(finding)
        done, keys = list[Finding](), iter(by_key.values())

        async def work() -> None:
            for versions in keys:
                is_in_order = True
                for finding in versions:
                    progress(Counted(len(done), len(findings), "records written again"))
                    waits = finding._replace(
                        obstacle="not tried: an earlier value of its key has to go first"
                    )
                    done.append(await self._attempt(finding) if is_in_order else waits)
                    # One that can never go has no remedy left, and holds up no other.
                    is_in_order = done[-1].remedy is None

        self._trouble = None
        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        return done

    async def _attempt(self, finding: Finding) -> Finding:
        if why := self._trouble or (self.admit and await self.admit()):
            return finding._replace(obstacle=f"not tried: {why}")
        try:
            return await self._rewrite(finding)
        except (rewrites.Obsolete, Refusal) as reason:
            return finding._replace(remedy=None, obstacle=f"not written again: {reason}")
        except actions.Declined as reason:
            return finding._replace(obstacle=f"not written again: {reason}")
        except OutboxError as error:
            self._trouble = str(error)
            return finding._replace(obstacle=f"not written again: {error}")

    async def _rewrite(self, finding: Finding) -> Finding:
        engine = await self.engine()
        record = partial(
            actions.record_rewrite,
            lost=finding.record,
            credential=self.credential,
            sealer=engine.outbox.sealer,
            attempts=self.attempts,
            retries_parked=self.retries_parked,
        )
        entry = await engine.outbox.write(record)
        entry = await engine.resume(entry, attempts=self.attempts, deadline=monotonic() + self.wait)
        if entry.state is State.CONFIRMED:
            reason = judge.STOOD_IN._replace(cause=f"written again as entry {entry.id}")
            return Finding(finding.record, reason, stand_in=entry.memory_id)
        if entry.state is State.REJECTED:
            raise rewrites.Obsolete(entry.cause)
        if entry.is_open:
            self._trouble = standing(entry)
        return finding._replace(obstacle=f"not restored: {standing(entry)}")


# Recovery from end to end: check each namespace, plan, and carry the plan out.


# `asyncio.run` takes the repr of its result, which would spell out every record.
@dataclass(repr=False)
class Outcome:
    surveys: list[Survey]
    # What has happened to the store as a whole, if the missing records show that.
    whole_loss: str | None = None


@dataclass
class Recovery:
    checker: Checker
    # Takes a namespace.
    rewriter_of: Callable[[str], Rewriter]
    # Without one, damaged files are neither looked for nor repaired.
    repairer: Repairer | None = None

    async def namespaces(self, *, others_too: bool = True) -> list[str]:
        """Those that the outbox knows, and the others that are in the store or that DuckBrain names."""
        names = await self.checker.outbox.read(_known_namespaces)
        if others_too:
            names.update(await self._in_duckbrain())
        return sorted(names)

    async def _in_duckbrain(self, *, asks: bool = True) -> Sequence[str]:
        stores = await self.checker.stores(asks=asks)
        try:
            root = await stores.first(self.checker.source_of("").store)
        except StoreError:  # each namespace's check says so
            return ()
        if root:
            return await asyncio.to_thread(damage.namespaces_in, root)
        registered = await stores.registered()
        return [each for each in registered.listed if damage.is_namespace(each)] if registered else ()

    async def run(self, scope: Scope, *, apply: bool, namespaces: Sequence[str] = ()) -> Outcome:
        """Raises `OutboxError`. `namespaces` narrows the run without being the operator's word on them."""
        names = namespaces or scope.namespaces or await self.namespaces()
        scope = scope._replace(is_trial=not apply and bool(scope.named or scope.force))
        surveys = [await self._check(name, scope) for name in names]
        outcome = Outcome([], await self.name_loss([each.namespace for each in surveys if each.records]))
        while surveys:
            survey = surveys.pop(0)
            if self.repairer and await self.repairer.look_up(survey, apply=apply):
                survey = _with_repairs(await self.checker.check(survey.namespace, scope), survey)
            await self._plan(survey, scope)
            outcome.surveys.append(await self._apply(survey, scope) if apply else survey)
        # The copy of one namespace may have pushed out another's.
        checks = {
            each.namespace: each for each in await self.checker.outbox.read(lambda it: Checks(it).all())
        }
        for survey in outcome.surveys if scope.copy else ():
            if (check := checks.get(survey.namespace)) and not survey.unverified:
                survey.uncovered = min(max(survey.uncovered, check.uncovered or 0), survey.records)
        return outcome

    async def _check(self, namespace: str, scope: Scope) -> Survey:
        survey = await self.checker.check(namespace, scope)
        if scope.is_trial:  # it stores nothing, so a plain check has to make its losses known
            plain = scope._replace(named=frozenset(), force=False, is_trial=False)
            survey.unverified = (await self.checker.check(namespace, plain)).unverified or survey.unverified
        return survey

    async def name_loss(self, just_served: Sequence[str]) -> str | None:
        """Notes whether what is missing is a loss of the whole store, and gives that in words."""
        outbox = self.checker.outbox
        if not await outbox.read(lambda queries: Records(queries).losses()):
            return None
        return await outbox.write(partial(_name_loss, await self._in_duckbrain(asks=False), just_served))

    async def _plan(self, survey: Survey, scope: Scope) -> None:
        check = await self.checker.outbox.read(lambda queries: Checks(queries).of(survey.namespace))
        is_writable = bool(survey.findings) and await asyncio.to_thread(_is_writable, survey.folder)
        survey.findings = plan(survey, scope, loss=check.loss, is_writable=is_writable)

    async def _apply(self, survey: Survey, scope: Scope) -> Survey:
        if due := oldest_first(survey.findings, Remedy.RESTORE):
            survey = await self._put_back(survey, scope, due)
        if due := oldest_first(survey.findings, Remedy.REWRITE):
            done = await self.rewriter_of(survey.namespace).rewrite(due, self.checker.progress)
            survey.findings = [each for each in survey.findings if each.remedy is not Remedy.REWRITE] + done
            survey.counts.subtract(each.fate for each in due)
            survey.counts.update(each.fate for each in done)
            survey.records += sum(each.fate is Fate.RESTORED for each in done)
        return survey

    async def _put_back(self, planned: Survey, scope: Scope, due: list[Finding]) -> Survey:
        """Only a new check can say that it has worked."""
        checker = self.checker
        try:
            with or_no_verdict():
                withheld = await checker.pace.run(
                    partial(put_back, checker.outbox.path, planned, due, checker.progress)
                )
        except NoVerdict as error:
            withheld = {each.record.memory_id: str(error) for each in due}
        restored = {each.record.id for each in due if each.fate is not Fate.DELETED}
        planned.findings.clear()
        due.clear()
        survey = _with_repairs(await checker.check(planned.namespace, scope, restored=restored), planned)
        await self._plan(survey, scope)
        for place, finding in enumerate(survey.findings):
            if finding.record.id in restored and finding.fate is Fate.DELETED:
                survey.findings[place] = finding._replace(reason=judge.DELETED_AGAIN)
            elif (
                finding.record.id in restored
                and finding.fate in judge.AMISS
                and finding.remedy is not Remedy.REWRITE
            ):
                why = withheld.get(finding.record.memory_id, "it was put into the store, to no effect")
                survey.findings[place] = finding._replace(remedy=None, obstacle=f"not restored: {why}")
        back = [
            Finding(each, judge.PUT_BACK, None, each.memory_id) for each in survey.back if each.id in restored
        ]
        survey.findings += back
        survey.counts.update(
            {Fate.RESTORED: len(back), Fate.IN_STORE if survey.unverified else Fate.SERVED: -len(back)}
        )
        return survey


def _is_writable(folder: Path | None) -> bool:
    return folder is not None and restore.is_writable(folder)


def _with_repairs(survey: Survey, earlier: Survey) -> Survey:
    survey.repairs, survey.kept_in, survey.not_repaired = (
        earlier.repairs,
        earlier.kept_in,
        earlier.not_repaired,
    )
    survey.copied += earlier.copied
    return survey


def _known_namespaces(queries: Queries) -> set[str]:
    uncopied = (
        each.namespace for each in Checks(queries).noteworthy() if each.uncovered or each.uncopied_lost
    )
    return {*Records(queries).namespaces(), *uncopied}


def _name_loss(in_store: Sequence[str], just_served: Sequence[str], edits: Edits) -> str | None:
    records, checks = Records(edits), Checks(edits)
    losses = [each for each in records.losses() if checks.of(each[0]).loss != Loss.ALONE]
    names = [name for name, *_ in losses]
    if not any(records.having("lost", name, 1) for name in names):
        return None
    # Once a restore has begun, what is left no longer shows what happened.
    if all(checks.of(name).loss in (Loss.EMPTIED, Loss.ROLLED_BACK) for name in names):
        return str(edits.setting(WHOLE_LOSS))
    first, last = min(each[2] for each in losses), max(each[3] for each in losses)
    has_others = bool(set(in_store).difference(records.namespaces())) or any(
        each.uncovered for each in checks.all() if each.namespace not in names
    )
    named = name_loss(
        Span(
            sum(each[1] for each in losses),
            first,
            last,
            hits_existing=any(checks.of(name).loss != Loss.GONE for name in names),
            has_earlier=has_others or records.has_sound(until=first),
            has_between=records.has_sound(first, last),
            # In a namespace with a loss, a record that is being removed has no verdict, but may be gone too.
            has_any=has_others
            or records.has_sound(outside=names)
            or any(checks.of(name).records for name in names),
        )
    )
    if named is None:
        gone = {each.namespace for each in checks.noteworthy() if each.loss in GONE}
        rest = {name for name in records.namespaces() if name not in gone and records.newest(name)}
        for name in gone if rest and rest <= {*in_store, *just_served} else ():
            checks.update(name, loss=Loss.ALONE)
        return None
    edits.keep_setting(WHOLE_LOSS, named[1])
    for name in names:
        checks.update(name, loss=named[0])
    return named[1]
