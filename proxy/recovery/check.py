"""Checks one namespace, and stores what it finds, so that whoever finds a loss, everyone knows of it.

A check takes four steps:

1. It notes what the outbox holds. Only those records are judged.
2. `evidence.py` gathers what DuckBrain serves, and what its store holds.
3. `survey.py` compares the two, and has `judge.py` judge each record that is not plainly there.
4. It stores the verdicts, and `copy.py` copies what the outbox lacks.

Checks can run side by side, in several processes. Each namespace has a *revision*, which rises whenever its
verdicts change. A check that finds it risen has older evidence than those verdicts, so it begins again.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import Headers
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.records import AWAITS_COPY, UNREADABLE, Check, Expected, Records, StoreLoss
from outbox.retention import Bounds, copy_horizon, remembered
from outbox.store import Outbox
from proxy.duckbrain.address import IS_NOVEMBER, REBOUND_AT, REMEMBERED, SAME_STORE
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.reads import Get, Reads, Unreadable
from proxy.duckbrain.replies import CLOCK_SLACK, Reply, secrets_in
from proxy.recovery import judge
from proxy.recovery.copy import count_uncovered, take_in
from proxy.recovery.evidence import IDS_FOR_A_PROOF, Breathe, Evidence, Gatherer, Pace, Stores
from proxy.recovery.judge import Fate, Reason
from proxy.recovery.survey import Comparison, Scope, Survey
from proxy.text import well_formed

_TRIES = 3
# A reply of more bytes than this is parsed on a thread.
_LONG = 2**18
# The longest that a write may take from its record's timestamp to its confirmation, and still be found by
# a check of recent records.
_SLOW_WRITE = 60.0

# Tells the outbox one thing about some rows of its records.
_Change = Callable[[Records, list[int]], None]


class NamespaceAccess(NamedTuple):
    """The ways to one namespace."""

    get: Get
    credential: Headers = ()
    # The store that the operator has given for it.
    store: Path | None = None


class _Before(NamedTuple):
    """What the outbox held when the check began."""

    at: float
    check: Check
    newest: Expected | None
    # It knows records of the namespace, and none of them should still be there.
    is_emptied: bool
    confirmed_until: float
    bounds: Bounds
    is_november: bool | None
    rebound_at: float


class _Overtaken(Exception):
    pass


@dataclass
class Checker:
    outbox: Outbox
    access_to: Callable[[str], NamespaceAccess]
    pace: Pace = field(default_factory=Pace)
    progress: Callable[[str], None] = lambda _: None
    now: Callable[[], float] = time.time
    _stores: Stores | None = None

    def reads(self, namespace: str, *, is_emptied: bool = False) -> Reads:
        access = self.access_to(namespace)

        async def get(target: str, max_bytes: int) -> Reply:
            reply = await access.get(target, max_bytes)
            if len(reply.body) > _LONG:
                await asyncio.to_thread(getattr, reply, "json")
            return reply

        async def emptied(_: list[str]) -> bool:
            return True

        hide = secrets_in(access.credential)
        return Reads(get, namespace, hide=hide, emptied=emptied if is_emptied else None)

    async def stores(self, *, anew: bool = False, asks: bool = True) -> Stores:
        """`anew` forgets what was learnt of the folders. Without `asks`, DuckBrain gets no request."""
        remembered = await self.outbox.read(partial(Queries.setting, name=REMEMBERED))
        if not asks:
            return Stores(remembered, self._known_ids, None)
        if anew or self._stores is None or str(self._stores.remembered) != str(remembered):
            self._stores = Stores(remembered, self._known_ids, self.reads)
        return self._stores

    async def _known_ids(self, namespace: str) -> set[str]:
        return await self.outbox.read(lambda queries: queries.records.some_ids(namespace, IDS_FOR_A_PROOF))

    async def check(self, namespace: str, scope: Scope, *, restored: Collection[int] = ()) -> Survey:
        """Never raises for trouble with one namespace. `restored` are the rows that were just put back."""
        earlier, overtaken = None, 0
        while overtaken < _TRIES:
            survey = Survey(namespace)
            try:
                with or_no_verdict():
                    has_news = await self._check(survey, scope, () if earlier else restored)
            except _Overtaken:
                overtaken += 1
                continue
            except NoVerdict as error:
                survey.unverified, has_news = error, False
                with suppress(OutboxError):
                    await self.outbox.write(partial(_keep_readability, survey))
            if earlier or not has_news:
                break
            # A late write is judged by what the outbox knows of its key, and this check has added to that.
            earlier, overtaken = survey, 0
        else:
            survey = Survey(namespace)
            survey.unverified = NoVerdict("other checks of it kept overtaking this one; try again")
        if earlier:
            survey.copied, survey.back = survey.copied + earlier.copied, survey.back + earlier.back
        return survey

    async def _check(self, survey: Survey, scope: Scope, restored: Collection[int]) -> bool:
        """Fills the survey in. Gives whether it has stored news of a key that a write may land late on."""
        namespace, given, stores = (
            survey.namespace,
            self.access_to(survey.namespace).store,
            await self.stores(),
        )
        self.progress(f"reading {namespace}")
        before = await self.pace.run(partial(self._begin, survey))
        reads = self.reads(namespace, is_emptied=before.is_emptied)
        evidence = await Gatherer(
            namespace, reads, self.pace, before.newest and before.newest.memory_id, before.rebound_at
        ).gather(
            stores.roots(given),
            is_given=given is not None,
            since=scope.since and scope.since - _SLOW_WRITE - CLOCK_SLACK,
        )
        survey.unverified, survey.exists = evidence.unread, evidence.exists
        survey.folder = folder = evidence.index.folder if evidence.index else None
        is_november = before.is_november if evidence.is_november is None else evidence.is_november
        # Only November keeps an audit log there.
        survey.has_columns = not (is_november or (folder and (folder / "_audit").is_dir()))

        self.progress(f"comparing {namespace}")
        comparison = await self._compare(survey, evidence, scope, before, reads)
        if scope.is_trial:
            return False
        revision = await self._keep_verdicts(survey, scope, before, restored)
        # A wrong --store must not fill the outbox with another server's records.
        is_ours = not folder or evidence.proves_store or await stores.is_proven(folder.parent)
        if scope.copy and is_ours and comparison.wanted:
            self.progress(f"copying {namespace}")
            survey.copied = await take_in(self.outbox, comparison, self.pace, before.bounds, now=self.now())
            survey.sound[Fate.IN_STORE if evidence.unread else Fate.SERVED] += survey.copied
            survey.uncovered = await self.pace.run(partial(count_uncovered, self.outbox.path, comparison))

        def finish(edits: Edits) -> None:
            _keep_readability(survey, edits)
            _keep_upstream_facts(comparison, before, edits, is_given=given is not None)
            _keep_check(comparison, before, revision, edits)

        await self.outbox.write(finish)
        return comparison.has_news_of_late_key()

    def _begin(self, survey: Survey, _: Breathe) -> _Before:
        namespace = survey.namespace
        with read_only(self.outbox.path) as queries, queries.snapshot():
            at, records, checks = self.now(), queries.records, queries.checks
            newest, confirmed_until = records.newest(namespace), checks.last_confirmed_at(namespace)
            survey.has_entries, survey.last_id = confirmed_until > 0, records.last_id()
            return _Before(
                at,
                checks.of(namespace),
                newest,
                not newest and bool(records.page(namespace, None, 1)),
                confirmed_until,
                remembered(queries),
                queries.setting(IS_NOVEMBER),
                queries.setting(REBOUND_AT) or 0.0,
            )

    async def _compare(
        self, survey: Survey, evidence: Evidence, scope: Scope, before: _Before, reads: Reads
    ) -> Comparison:
        """DuckBrain's list of keys is fetched only if a record needs it, and the outbox is read after it."""

        def compare(keys: Collection[str] | None, breathe: Breathe) -> Comparison | None:
            with read_only(self.outbox.path) as queries:
                records = queries.records
                comparison = Comparison(records, survey, evidence, scope, breathe)
                comparison.sort_out(horizon=copy_horizon(records, before.bounds, now=before.at))
                if keys is None and comparison.needs_keys():
                    return None
                comparison.judge_rest(keys or (), began=before.at, now=self.now())
                return comparison

        keys = None
        while not (comparison := await self.pace.run(partial(compare, keys))):
            keys = set(await reads.keys())
        return comparison

    async def _keep_verdicts(
        self, survey: Survey, scope: Scope, before: _Before, restored: Collection[int]
    ) -> int:
        """Gives the namespace's revision. Raises `_Overtaken`."""
        changes = list(_changes(survey, restored, at=self.now()))
        # Records without a copy can only be counted, and a direct deletion lowers that count too.
        is_hit = survey.having(Fate.LOST) or not (survey.exists or survey.having(Fate.DELETED))

        def claim(edits: Edits) -> int:
            checks = edits.checks
            if (kept := checks.of(survey.namespace)).revision != before.check.revision:
                raise _Overtaken
            vanished = max((kept.uncovered or 0) - survey.uncopied, 0) if is_hit and not scope.since else 0
            revision = kept.revision + bool(changes or vanished)
            checks.update(survey.namespace, revision=revision, uncopied_lost=kept.uncopied_lost + vanished)
            if not scope.since:  # before the copy, which a loss may cut short
                checks.update(survey.namespace, records=survey.records, uncovered=survey.uncopied)
            # With the first verdict, so that no crash leaves a missing namespace to be restored unasked.
            if changes and not (survey.exists or before.check.loss):
                checks.update(survey.namespace, loss=StoreLoss.GONE)
            return revision

        revision = await self.outbox.write(claim, synced=False)
        for change, ids in changes:
            ids.sort()  # so that each transaction touches few pages
            for start in range(0, len(ids), self.pace.batch):
                await self.pace.write(
                    self.outbox, partial(_apply, change, ids[start : start + self.pace.batch])
                )
        return revision


def _apply(change: _Change, ids: list[int], edits: Edits) -> None:
    change(edits.records, ids)


def _changes(survey: Survey, restored: Collection[int], *, at: float) -> Iterator[tuple[_Change, list[int]]]:
    """What the outbox has yet to learn, each with the rows that it is true of."""
    by_reason, reinstated = defaultdict[Reason, list[int]](list), []
    for loss in survey.losses:
        record, reason, verdict = loss.record, loss.reason, loss.fate.verdict
        is_known = (record.verdict, record.reason) == (verdict, verdict and reason.code)
        if reason is judge.STOOD_IN and loss.stand_in and not record.restored_as:
            yield partial(Records.note_stand_in, memory_id=loss.stand_in), [record.id]
        elif reason is judge.TOMBSTONED and record.deleted_at is None:
            by_reason[reason].append(record.id)
        elif not is_known and reason.fate is not Fate.WRITTEN_OFF:
            by_reason[reason if verdict else judge.SERVED].append(record.id)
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


def _keep_upstream_facts(comparison: Comparison, before: _Before, edits: Edits, *, is_given: bool) -> None:
    """What the check has learnt of DuckBrain itself: its generation, and which folder is its store."""
    evidence, index = comparison.evidence, comparison.evidence.index
    if comparison.is_same_store:
        edits.keep_setting(SAME_STORE, True)
    if evidence.is_november not in (None, before.is_november):
        edits.keep_setting(IS_NOVEMBER, evidence.is_november)
    # A folder that was found has been proven too. One that was given may be a backup.
    is_store = evidence.proves_store or not is_given
    is_store &= not any(each.reason is judge.ON_DISK for each in comparison.survey.losses)
    if index and is_store and edits.setting(REMEMBERED) != str(index.folder.parent):
        edits.keep_setting(REMEMBERED, str(index.folder.parent))


def _keep_check(comparison: Comparison, before: _Before, revision: int, edits: Edits) -> None:
    """The namespace's row of `checks`, from which the next round learns what it may skip."""
    survey, evidence, scope = comparison.survey, comparison.evidence, comparison.scope
    namespace, checks, index = survey.namespace, edits.checks, evidence.index
    kept, update = checks.of(namespace), partial(checks.update, namespace)
    survey.uncopied_lost = kept.uncopied_lost
    if comparison.is_removal_void:
        edits.audit.withdraw_namespace_removal(namespace)
    if not edits.records.has_missing(namespace):
        update(loss=None)
    elif not (survey.exists or kept.loss):
        update(loss=StoreLoss.GONE)
    if index and evidence.proves_store:
        update(mode=index.mode)
    if scope.copy and not scope.namespaces:
        edits.drop_setting(AWAITS_COPY)
    if not (evidence.unread or scope.since > before.check.checked_until):
        update(checked_until=before.confirmed_until)
    if not scope.since and kept.revision == revision:
        # What was evicted during the copy is in neither count yet.
        evicted = max(kept.evicted_bytes - before.check.evicted_bytes, 0)
        is_copied = not comparison.wanted or (scope.copy and not survey.uncovered)
        update(
            surveyed_at=before.at,
            stamp=index.stamp if index and is_copied and not evidence.unread else None,
            uncovered=survey.uncopied,
            evicted_bytes=comparison.evicted_bytes + evicted,
        )


def _keep_readability(survey: Survey, edits: Edits) -> None:
    """That a namespace can't be checked does not show that it has become readable."""
    checks, error = edits.checks, survey.unverified
    if error is None:
        if checks.of(survey.namespace).code == UNREADABLE:
            checks.update(survey.namespace, code=None, cause=None)
        return
    # Every read gets 500 once a manifest is corrupt.
    is_unreadable = isinstance(error.__cause__, Unreadable) or error.status == 500
    # Without a known record, it may just as well be a namespace whose records were all deleted.
    if is_unreadable and (survey.folder or edits.records.newest(survey.namespace)):
        checks.update(survey.namespace, code=UNREADABLE, cause=well_formed(str(error)))
