"""Checks one namespace: gathers the evidence, judges each record, and stores the verdicts and the copies.

Whoever checks stores what it finds, so that everyone knows of a loss. A check whose evidence is older than
the stored verdicts begins again instead of overwriting them.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import Headers
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.records import REBUILT_BY, Audit, Check, Checks, Copy, Expected, Loss, Records
from outbox.retention import Bounds, copy_horizon, prune_some, remembered
from outbox.store import Outbox
from proxy.duckbrain.binding import IS_NOVEMBER, REBOUND_AT, REMEMBERED, SAME_STORE
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import Row, as_line, row_of
from proxy.duckbrain.index import Index, Place, blocks, read_index
from proxy.duckbrain.lines import line_of
from proxy.duckbrain.reads import Get, Reads, Unreadable
from proxy.duckbrain.replies import CLOCK_SLACK, Reply, secrets_in, time_of
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import well_formed
from proxy.health.diagnosis import AWAITS_COPY
from proxy.health.findings import FindingCode
from proxy.recovery import judge
from proxy.recovery.evidence import IDS_FOR_A_PROOF, Breathe, Evidence, Gatherer, Pace, Stores
from proxy.recovery.judge import Fate, Reason
from proxy.recovery.survey import Comparison, Scope, Survey

# Takes the records and deletions that didn't pass the proxy into the outbox.
#
# From the store a copy is the very line. Over HTTP August alters attributes, so such a copy is marked, and is
# replaced once the store can be read.


async def take_in(
    outbox: Outbox, namespace: str, copies: Iterator[Copy], pace: Pace, bounds: Bounds, *, now: float
) -> int:
    """Gives how many live records are new to the outbox. Raises `OutboxError` or `StoreError`."""

    def read(breathe: Breathe) -> list[Copy]:
        batch = []
        for copy in islice(copies, pace.batch):
            breathe()
            batch.append(copy)
        return batch

    def keep(batch: list[Copy], edits: Edits) -> int:
        added = Records(edits).take_in(namespace, batch, at=now)
        # A store may be larger than the outbox's bound. Ages are left to the janitor.
        while edits.bytes_in_use() > bounds.max_size and prune_some(edits, bounds, now=0, line_of=line_of):
            pass
        return added

    added = 0
    while batch := await pace.run(read):
        added += await pace.write(outbox, partial(keep, batch))
    return added


def copies_of(evidence: Evidence, wanted: Collection[str]) -> Iterator[Copy]:
    return _from_store(evidence.index, wanted) if evidence.index else _as_served(evidence, wanted)


def _from_store(index: Index, wanted: Collection[str]) -> Iterator[Copy]:
    files = {index.records[each].file for each in wanted} | {index.tombstones.get(each) for each in wanted}
    for name in sorted(each for each in files if each and each.endswith(".jsonl")):
        for block, _ in blocks(index.folder, name):
            for raw, row, _ in block:
                if not (isinstance(memory_id := row.get("id"), str) and memory_id in wanted):
                    continue
                seen = index.records[memory_id]
                copy = Copy(memory_id, seen.key, seen.time, None, is_deleted=seen.place is Place.DELETED)
                if row.get("action") == "tombstone":
                    if copy.is_deleted:
                        yield copy._replace(tombstone=raw, is_exact=False)
                elif name == seen.file and (time_of(row.get("timestamp")) or 0.0) == seen.time:
                    yield copy._replace(line=raw, is_backfill=_is_backfill(row))


def _as_served(evidence: Evidence, wanted: Collection[str]) -> Iterator[Copy]:
    for record in evidence.records:
        # August serves content that looks like a date as `{}`.
        if record.id in wanted and record.time and isinstance(record.fields.get("content"), str):
            row = row_of(record.fields)
            yield Copy(
                record.id,
                well_formed(record.key),
                record.time,
                as_line(row),
                is_exact=bool(evidence.is_november),
                is_backfill=_is_backfill(row),
            )


def _is_backfill(row: Row) -> bool:
    return as_object(row.get("attributes")).get("source") == REBUILT_BY


# Checks one namespace: gathers the evidence, judges each record, and stores the verdicts and the copies.

_TRIES = 3
_IDS_AT_ONCE = 1000
# A reply of more bytes than this is parsed on a thread.
_LONG = 2**18
# The longest that a write may take from its record's timestamp to its confirmation, and still be found by
# a check of recent records.
_SLOW_WRITE = 60.0


class Source(NamedTuple):
    """The ways to one namespace."""

    get: Get
    credential: Headers = ()
    # The store that the operator has given for it.
    store: Path | None = None


class _Before(NamedTuple):
    """What the outbox held when the check began."""

    at: float
    check: Check
    last_id: int
    newest: Expected | None
    is_known: bool
    confirmed_until: float
    bounds: Bounds
    is_november: bool | None
    rebound_at: float


class _Overtaken(Exception):
    pass


@dataclass
class Checker:
    outbox: Outbox
    source_of: Callable[[str], Source]
    pace: Pace = field(default_factory=Pace)
    progress: Callable[[str], None] = lambda _: None
    now: Callable[[], float] = time.time
    _stores: Stores | None = None

    def reads(self, namespace: str, *, is_emptied: bool = False) -> Reads:
        source = self.source_of(namespace)

        async def get(target: str, max_bytes: int) -> Reply:
            reply = await source.get(target, max_bytes)
            if len(reply.body) > _LONG:
                await asyncio.to_thread(getattr, reply, "json")
            return reply

        async def emptied(_: list[str]) -> bool:
            return is_emptied

        return Reads(
            get, namespace, hide=secrets_in(source.credential), emptied=emptied if is_emptied else None
        )

    async def stores(self, *, anew: bool = False, asks: bool = True) -> Stores:
        remembered = await self.outbox.read(partial(Queries.setting, name=REMEMBERED))
        if not asks:
            return Stores(remembered, self._known_ids, None)
        if anew or self._stores is None or str(self._stores.remembered) != str(remembered):
            self._stores = Stores(remembered, self._known_ids, self.reads)
        return self._stores

    async def _known_ids(self, namespace: str) -> set[str]:
        return await self.outbox.read(lambda queries: Records(queries).some_ids(namespace, IDS_FOR_A_PROOF))

    async def check(self, namespace: str, scope: Scope, *, restored: Collection[int] = ()) -> Survey:
        """Never raises for trouble with one namespace. `restored` are the rows that were just put back."""
        survey = await self._check_until_stored(namespace, scope, restored)
        if survey.may_show_more:
            earlier, survey = survey, await self._check_until_stored(namespace, scope, ())
            survey.copied, survey.back = survey.copied + earlier.copied, survey.back + earlier.back
        return survey

    async def _check_until_stored(self, namespace: str, scope: Scope, restored: Collection[int]) -> Survey:
        for _ in range(_TRIES):
            survey = Survey(namespace)
            try:
                with or_no_verdict():
                    await self._check(survey, scope, restored)
            except _Overtaken:
                continue
            except NoVerdict as error:
                survey.unverified = error
                with suppress(OutboxError):
                    await self.outbox.write(partial(_keep_trouble, survey))
            return survey
        return Survey(
            namespace, unverified=NoVerdict("other checks of it kept overtaking this one; try again")
        )

    async def _check(self, survey: Survey, scope: Scope, restored: Collection[int]) -> None:
        namespace, source, stores = survey.namespace, self.source_of(survey.namespace), await self.stores()
        self.progress(f"reading {namespace}")
        before = await self.pace.run(partial(self._before, namespace))
        survey.has_entries, survey.last_id = before.confirmed_until > 0, before.last_id
        reads = self.reads(namespace, is_emptied=before.is_known and not before.newest)
        evidence = await Gatherer(
            namespace, reads, self.pace, before.newest and before.newest.memory_id, before.rebound_at
        ).gather(
            stores.roots(source.store),
            is_given=source.store is not None,
            since=scope.since and scope.since - _SLOW_WRITE - CLOCK_SLACK,
        )
        index = evidence.index
        survey.unverified, survey.exists, survey.folder = (
            evidence.unread,
            evidence.exists,
            index.folder if index else None,
        )
        is_november = before.is_november if evidence.is_november is None else evidence.is_november
        # Only November keeps an audit log there.
        survey.has_columns = not (is_november or (index and (index.folder / "_audit").is_dir()))

        self.progress(f"comparing {namespace}")
        comparison = await self._compare(survey, evidence, scope, before, reads)
        if scope.is_trial:
            return
        revision = await self._keep_verdicts(survey, scope, before, restored)
        # A wrong --store must not fill the outbox with another server's records.
        is_ours = not index or evidence.proves_store or await stores.is_proven(index.folder.parent)
        if scope.copy and is_ours and comparison.wanted:
            self.progress(f"copying {namespace}")
            copies = copies_of(evidence, comparison.wanted)
            survey.copied = await take_in(
                self.outbox, namespace, copies, self.pace, before.bounds, now=self.now()
            )
            survey.counts[Fate.IN_STORE if evidence.unread else Fate.SERVED] += survey.copied
            survey.uncovered = await self.pace.run(partial(self._uncovered, survey, evidence))
        survey.may_show_more = comparison.has_news_of_late_key(has_copied=bool(survey.copied))
        await self.outbox.write(
            partial(self._keep_check, survey, evidence, scope, before, comparison, revision)
        )

    def _uncovered(self, survey: Survey, evidence: Evidence, breathe: Breathe) -> int:
        """After a copy. Another may have run beside it, and at --max-size it pushes other records out."""
        with read_only(self.outbox.path) as queries:
            records, live, known = Records(queries), list(evidence.live()), 0
            for start in range(0, len(live), _IDS_AT_ONCE):
                breathe()
                known += records.count_known(survey.namespace, live[start : start + _IDS_AT_ONCE])
            return len(live) - known

    async def copy_ahead(self, folder: Path) -> None:
        """Copies a namespace from a proven store, with no request and no verdict. Raises `NoVerdict`."""
        survey = Survey(folder.name)

        def sort_out(breathe: Breathe) -> tuple[Iterator[Copy], Bounds]:
            evidence = Evidence(read_index(folder, breathe))
            with read_only(self.outbox.path) as queries:
                records, bounds = Records(queries), remembered(queries)
                comparison = Comparison(records, survey, evidence, Scope(), breathe)
                comparison.sort_out(0, horizon=copy_horizon(records, bounds, now=self.now()))
            return copies_of(evidence, comparison.wanted), bounds

        with or_no_verdict():
            copies, bounds = await self.pace.run(sort_out)
            if survey.records:  # a namespace that is not in this store is left to its check
                counts = {"records": survey.records, "uncovered": survey.uncopied}
                await self.pace.write(self.outbox, lambda edits: Checks(edits).update(folder.name, **counts))
            await take_in(self.outbox, folder.name, copies, self.pace, bounds, now=self.now())

    def _before(self, namespace: str, _: Breathe) -> _Before:
        with read_only(self.outbox.path) as queries, queries.snapshot():
            records, checks = Records(queries), Checks(queries)
            return _Before(
                self.now(),
                checks.of(namespace),
                records.last_id(),
                records.newest(namespace),
                bool(records.page(namespace, None, 1)),
                checks.last_confirmed_at(namespace),
                remembered(queries),
                queries.setting(IS_NOVEMBER),
                queries.setting(REBOUND_AT) or 0.0,
            )

    async def _compare(
        self, survey: Survey, evidence: Evidence, scope: Scope, before: _Before, reads: Reads
    ) -> Comparison:
        def compare(keys: Collection[str] | None, breathe: Breathe) -> Comparison | None:
            survey.counts.clear()
            survey.uncovered = 0
            with read_only(self.outbox.path) as queries:
                records = Records(queries)
                comparison = Comparison(records, survey, evidence, scope, breathe)
                horizon = copy_horizon(records, before.bounds, now=before.at)
                if comparison.sort_out(before.last_id, horizon=horizon) and keys is None:
                    return None
                comparison.judge_rest(keys or (), began=before.at, now=self.now())
                return comparison

        comparison = await self.pace.run(partial(compare, None))
        comparison = comparison or await self.pace.run(partial(compare, set(await reads.keys())))
        assert comparison
        return comparison

    async def _keep_verdicts(
        self, survey: Survey, scope: Scope, before: _Before, restored: Collection[int]
    ) -> int:
        """Gives the namespace's revision."""
        changes = list(self._changes(survey, scope, restored))
        # Records without a copy can only be counted, and a direct deletion lowers that count too.
        is_hit = survey.having(Fate.LOST) or not (survey.exists or survey.having(Fate.DELETED))

        def claim(edits: Edits) -> int:
            checks = Checks(edits)
            if (kept := checks.of(survey.namespace)).revision != before.check.revision:
                raise _Overtaken
            vanished = max((kept.uncovered or 0) - survey.uncopied, 0) if is_hit and not scope.since else 0
            revision = kept.revision + bool(changes or vanished)
            checks.update(survey.namespace, revision=revision, uncopied_lost=kept.uncopied_lost + vanished)
            if not scope.since:  # before the copy, which a loss may cut short
                checks.update(survey.namespace, records=survey.records, uncovered=survey.uncopied)
            # With the first verdict, so that no crash leaves a missing namespace to be restored unasked.
            if changes and not (survey.exists or before.check.loss):
                checks.update(survey.namespace, loss=Loss.GONE)
            return revision

        revision = await self.outbox.write(claim, synced=False)
        for change, ids in changes:
            ids.sort()  # so that each transaction touches few pages
            for start in range(0, len(ids), self.pace.batch):
                await self.pace.write(
                    self.outbox, partial(_apply, change, ids[start : start + self.pace.batch])
                )
        return revision

    def _changes(
        self, survey: Survey, scope: Scope, restored: Collection[int]
    ) -> Iterator[tuple[Callable[[Records, list[int]], None], list[int]]]:
        """What the outbox has yet to learn, each with the rows that it is true of."""
        at, by_reason = self.now(), defaultdict[Reason, list[int]](list)
        for finding in survey.findings:
            record, reason = finding.record, finding.reason
            if reason is judge.STOOD_IN and not record.restored_as:
                yield partial(Records.note_stand_in, memory_id=str(finding.stand_in)), [record.id]
            elif reason is judge.TOMBSTONED and record.deleted_at is None:
                by_reason[reason].append(record.id)
            elif reason.fate is not Fate.WRITTEN_OFF and (record.verdict, record.reason) != (
                reason.fate.verdict,
                reason.fate.verdict and reason.code,
            ):
                by_reason[reason if reason.fate.verdict else judge.SERVED].append(record.id)
        reinstated = []
        for record in survey.back:
            if record.deleted_at or record.restored_as:
                reinstated.append(record.id)
            elif record.verdict:
                by_reason[judge.PUT_BACK if record.id in restored else judge.SERVED].append(record.id)
        if reinstated:
            yield Records.reinstate, reinstated
        for reason, ids in by_reason.items():
            if reason is judge.TOMBSTONED:
                yield partial(Records.note_deleted, by="tombstone", at=at), ids
            elif reason is judge.PUT_BACK:
                yield partial(Records.note_restored, at=at), ids
            else:
                code, fate, cause = reason
                keep = partial(Records.keep_verdict, verdict=fate.verdict, reason=code, cause=cause)
                yield partial(keep, is_named=reason is judge.NAMED), ids

    def _keep_check(
        self,
        survey: Survey,
        evidence: Evidence,
        scope: Scope,
        before: _Before,
        comparison: Comparison,
        revision: int,
        edits: Edits,
    ) -> None:
        namespace, checks, index = survey.namespace, Checks(edits), evidence.index
        _keep_trouble(survey, edits)
        if comparison.is_removal_void:
            Audit(edits).withdraw_namespace_removal(namespace)
        if not Records(edits).has_missing(namespace):
            checks.update(namespace, loss=None)
        elif not (survey.exists or checks.of(namespace).loss):
            checks.update(namespace, loss=Loss.GONE)
        survey.uncopied_lost = checks.of(namespace).uncopied_lost
        if comparison.is_same_store:
            edits.keep_setting(SAME_STORE, True)
        if index and evidence.proves_store:
            checks.update(namespace, mode=index.mode)
        if scope.copy and not scope.namespaces:
            edits.drop_setting(AWAITS_COPY)
        if evidence.is_november is not None and before.is_november != evidence.is_november:
            edits.keep_setting(IS_NOVEMBER, evidence.is_november)
        # One that was found has been proven too. One that was given may be a backup.
        is_store = evidence.proves_store or not self.source_of(namespace).store
        is_store &= not any(each.reason is judge.ON_DISK for each in survey.findings)
        if index and is_store and edits.setting(REMEMBERED) != str(index.folder.parent):
            edits.keep_setting(REMEMBERED, str(index.folder.parent))
        if not (evidence.unread or scope.since > before.check.checked_until):
            checks.update(namespace, checked_until=before.confirmed_until)
        if not scope.since and checks.of(namespace).revision == revision:
            # What was evicted during the copy is in neither count yet.
            evicted = max(checks.of(namespace).evicted_bytes - before.check.evicted_bytes, 0)
            is_settled = not evidence.unread and (
                not comparison.wanted or (scope.copy and not survey.uncovered)
            )
            checks.update(
                namespace,
                surveyed_at=before.at,
                stamp=index.stamp if index and is_settled else None,
                uncovered=survey.uncopied,
                evicted_bytes=comparison.evicted_bytes + evicted,
            )


def _apply(change: Callable[[Records, list[int]], None], ids: list[int], edits: Edits) -> None:
    change(Records(edits), ids)


def _keep_trouble(survey: Survey, edits: Edits) -> None:
    """That a namespace can't be checked does not show that it has become readable."""
    checks, error = Checks(edits), survey.unverified
    if error is None:
        if checks.of(survey.namespace).code == FindingCode.NAMESPACE_UNREADABLE:
            checks.update(survey.namespace, code=None, cause=None)
        return
    # Every read gets 500 once a manifest is corrupt.
    is_unreadable = isinstance(error.__cause__, Unreadable) or error.status == 500
    # Without a known record, it may just as well be a namespace whose records were all deleted.
    if is_unreadable and (survey.folder or Records(edits).newest(survey.namespace)):
        code = FindingCode.NAMESPACE_UNREADABLE.value
        checks.update(survey.namespace, code=code, cause=well_formed(str(error)))
