"""The one comparison: what DuckBrain should hold of one namespace, against the evidence.

A `Comparison` collects the facts about each record, has `judge.py` judge it, and fills in a `Survey`. Records
that are as they should be are only counted, so a sound namespace of any size takes little memory.

The order makes it safe beside a running proxy. Only records that the outbox had before the listing began are
judged, and the removals are read after it, so they cover all that it shows.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from outbox.entry import Move
from outbox.records import Expected, Records
from outbox.retention import ROW_BYTES
from proxy.duckbrain import late
from proxy.duckbrain.address import REBOUND_AT, SAME_STORE
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.files import partition_of
from proxy.duckbrain.index import Place, Sighting
from proxy.duckbrain.lines import record_row
from proxy.duckbrain.replies import CLOCK_SLACK
from proxy.recovery import judge
from proxy.recovery.evidence import Breathe, Evidence
from proxy.recovery.judge import Facts, Fate, Reason
from proxy.recovery.repair import RepairPlan

_PAGE = 200
_PARTITION = re.compile(r"[^/]+/\d{4}-\d\d(?=/[^/]+$)")
_DAY = 86400


class Scope(NamedTuple):
    # The namespaces that the operator has named. Without any, all are meant.
    namespaces: tuple[str, ...] = ()
    # The rows of the records that the operator has named. With any, no other is restored.
    named: frozenset[int] = frozenset()
    # Only records that were confirmed or copied since then.
    since: float = 0.0
    # Take a record for gone although it may be where the check can't look.
    force: bool = False
    copy: bool = False
    # Store no verdict. What an operator names or forces in a dry run is not yet their word.
    is_trial: bool = False
    # What a preview has shown: rows, each with its remedy. Nothing else is done. This is nobody's word.
    only: Mapping[int, str] | None = None


class Remedy(StrEnum):
    # Into the store, as it was.
    RESTORE = "restore"
    # Over HTTP, with a new id and time.
    REWRITE = "rewrite"


class Loss(NamedTuple):
    """A record that is not simply served: why not, and what is to be done about it."""

    record: Expected
    reason: Reason
    # As the store has it.
    seen: Sighting | None = None
    stand_in: str | None = None
    remedy: Remedy | None = None
    # Why there is no remedy, or why it failed.
    obstacle: str | None = None

    @property
    def fate(self) -> Fate:
        return self.reason.fate


class Value(NamedTuple):
    """One of a key's records. Its two times differ if it was written again over HTTP."""

    written_at: float
    stored_at: float


@dataclass
class Survey:
    """What one check found of one namespace."""

    namespace: str
    # How many records are served, and how many are in the store and could not be read back.
    sound: Counter[Fate] = field(default_factory=Counter)
    losses: list[Loss] = field(default_factory=list)
    # Records that had a verdict or a stand-in, or were deleted with their namespace, and are there after all.
    back: list[Expected] = field(default_factory=list)
    # The rows of the records that are missing, and have no verdict since a caller is removing them.
    unjudged: list[int] = field(default_factory=list)
    # Second copies: the id of each, and the record that it repeats.
    extras: dict[str, Expected] = field(default_factory=dict)
    # DuckBrain's live records, those of them that the outbox has no copy of, and how many it has just taken.
    records: int = 0
    uncovered: int = 0
    copied: int = 0
    # Those of the uncovered ones that an unfinished entry may have written.
    in_flight: int = 0
    # About how many it has lost of which the outbox had no copy.
    uncopied_lost: int = 0
    # Why the namespace was not read, or was read only in the store.
    unverified: NoVerdict | None = None
    exists: bool = True
    # Whether any caller has written to it through the proxy.
    has_entries: bool = True
    folder: Path | None = None
    has_columns: bool = True
    # The live records of each key that has a missing one.
    values: dict[str, list[Value]] = field(default_factory=dict)
    # The lost records that an unfinished entry is writing again, and those whose entry has given that up.
    being_rewritten: set[int] = field(default_factory=set)
    not_rewritten: set[int] = field(default_factory=set)
    # The outbox's last row of records when the check began.
    last_id: int = 0
    # The namespaces that its restore has made known to DuckBrain again, or else why it could not.
    registrations: dict[str, str | None] = field(default_factory=dict)
    repairs: RepairPlan = field(default_factory=lambda: RepairPlan([], []))

    @property
    def counts(self) -> Counter[Fate]:
        return self.sound + Counter(each.reason.fate for each in self.losses)

    @property
    def uncopied(self) -> int:
        """The live records that nothing in the outbox could bring back."""
        return max(self.uncovered - self.in_flight, 0)

    @property
    def is_closed_to_key(self) -> bool:
        """A key may be meant for some namespaces only. It need not read those that no caller writes to."""
        return bool(self.unverified and self.unverified.is_denied and not self.has_entries)

    def having(self, *fates: Fate) -> list[Loss]:
        return [each for each in self.losses if each.reason.fate in fates]


class Comparison:
    """Blocking code. Call `sort_out`, and then `judge_rest`."""

    def __init__(
        self, records: Records, survey: Survey, evidence: Evidence, scope: Scope, breathe: Breathe
    ) -> None:
        self.survey, self.evidence, self.scope, self.live = survey, evidence, scope, evidence.live()
        # The ids to copy into the outbox.
        self.wanted: set[str] = set()
        # The room that it would take to hold the live records which were given up for --max-size.
        self.evicted_bytes = 0
        # A removal of the namespace has no clear answer, and an older record is still there.
        self.is_removal_void = False
        # DuckBrain serves a record from before its address changed.
        self.is_same_store = False
        self._records = records
        self._breathe = breathe
        self._on_disk = evidence.index.records if evidence.index else {}
        # Read before the rows, so that a record whose entry is being confirmed is in one or the other.
        self._keys_in_doubt = records.keys_in_doubt(survey.namespace)
        self._doubts = records.open_removals(survey.namespace)
        self._rebound_at = 0 if records.setting(SAME_STORE) else records.setting(REBOUND_AT) or 0
        self._unsettled: list[Expected] = []
        self._rewrites: dict[str, Expected] = {}
        # The same, by the id that their write had at first.
        self._rewrites_of: dict[str, list[Expected]] = {}
        # By key and likeness, the first served record that an entry wrote, if its key has several.
        self._written: dict[tuple[str, int | None], Expected] = {}
        self._has_entry: set[str] = set()
        self._given_up = records.given_up(survey.namespace)
        self._overtaken = set(self._below_late_writes())

    def has_news_of_late_key(self) -> bool:
        """Whether a direct write or deletion has just been learnt, of a key that a write may land late on."""
        keys = [each.record.key for each in self.survey.having(Fate.DELETED) if not each.record.deleted_at]
        keys += (self.live[each].key for each in self.wanted if self.survey.copied and each in self.live)
        return not self._given_up.keys().isdisjoint(keys)

    def _below_late_writes(self) -> Iterator[int]:
        given_up, expired = self._given_up, self.evidence.expired
        for key, ids in self._live_under(given_up).items():
            self._breathe()
            live = {each: self.live[each] for each in ids if each not in expired}
            if record := late.stale_record(self._records, given_up[key], live):
                yield record.id

    def sort_out(self, *, horizon: float) -> None:
        """Counts what is plainly served. Records that are older than `horizon` are not worth a copy."""
        survey, live, since = self.survey, self.live, self.scope.since
        sound = Fate.IN_STORE if self.evidence.unread else Fate.SERVED
        unknown, versions = {*live, *self._on_disk}, Counter(each.key for each in live.values())
        survey.sound.clear()
        for record in self._all():
            memory_id, seen = record.memory_id, live.get(record.memory_id)
            unknown.discard(memory_id)
            if record.first_id:
                self._rewrites[memory_id] = record
                self._rewrites_of.setdefault(record.first_id, []).append(record)
            if seen and record.known_at < self._rebound_at:
                self._rebound_at, self.is_same_store = 0, not self.evidence.unread
            if seen and not record.is_exact and self._on_disk:
                self.wanted.add(memory_id)
            if seen and record.entry_id and versions[record.key] > 1:
                self._written.setdefault((record.key, seen.likeness), record)
                self._has_entry.add(memory_id)
            if record.id > survey.last_id or record.known_at < since:
                continue
            is_plain = record.is_standing and not record.verdict and record.id not in self._overtaken
            if seen and is_plain and self._on_disk.get(memory_id, seen).place is not Place.DELETED:
                survey.sound[sound] += 1
            else:
                self._unsettled.append(record)
        self._note_unknown(unknown, horizon)

    def needs_keys(self) -> bool:
        """Without the store, only DuckBrain's list of keys can show that a missing record is lost."""
        is_missing = (each.is_standing and each.memory_id not in self.live for each in self._unsettled)
        return self.evidence.index is None and self.evidence.exists and any(is_missing)

    def _all(self) -> Iterator[Expected]:
        page = self._records.page(self.survey.namespace, None, _PAGE)
        while page:
            self._breathe()
            yield from page
            page = self._records.page(self.survey.namespace, page[-1], _PAGE)

    def _note_unknown(self, ids: Iterable[str], horizon: float) -> None:
        survey, evicted_until = self.survey, self._records.setting("evicted_until") or -1e308
        survey.records, survey.uncovered, survey.in_flight = len(self.live), 0, 0
        for memory_id in ids:
            self._breathe()
            seen = self._on_disk.get(memory_id) or self.live[memory_id]
            survey.uncovered += memory_id in self.live
            survey.in_flight += memory_id in self.live and seen.key in self._keys_in_doubt
            if seen.time > horizon and seen.place in (Place.LIVE, Place.DELETED):
                self.wanted.add(memory_id)
            elif seen.time <= evicted_until and seen.place is Place.LIVE:
                self.evicted_bytes += seen.size + ROW_BYTES

    def judge_rest(self, listed_keys: Collection[str], *, began: float, now: float) -> None:
        survey, live, doubts = self.survey, self.live, self._doubts
        if doubts.namespace_at:
            self.is_removal_void = any(
                each.time < doubts.namespace_at - CLOCK_SLACK for each in live.values()
            )
        missing = [each for each in self._unsettled if each.memory_id not in live and each.is_standing]
        missing += (each for each in self._unsettled if each.id in self.scope.named)
        keys = {each.key for each in missing}.union(
            *(each.keys_of_tick for each in missing if each.tick_keys)
        )
        by_key = self._live_under(keys)
        known_keys = {each.key for each in self._on_disk.values() if each.key in keys} or listed_keys
        # An original beside its rewrite shows that a backup has been put back.
        restored_keys = {each.key for each in self._rewrites.values() if each.first_id in live}
        real = {each.key: each for each in reversed(missing) if not each.tick_keys} if keys else {}
        in_doubt_until = (
            -math.inf if doubts.namespace_at is None or self.is_removal_void else doubts.namespace_at
        )
        has_store, is_read = self.evidence.index is not None, not self.evidence.unread
        for record in self._unsettled:
            self._breathe()
            memory_id, seen = record.memory_id, self._on_disk.get(record.memory_id)
            is_live = memory_id in live
            is_open = not is_live and record.deleted_at is None
            twins = self._twins(record) if is_open else ()
            stand_in = self._stand_in(record, twins, by_key, real) if is_open else None
            resent = self._earlier_send((record, *twins), by_key) if is_open and not stand_in else None
            # A stand-in is stored for good, so it must be a record that the outbox answers for.
            if resent and self._records.with_memory_id(survey.namespace, resent):
                stand_in = resent
            has_later = any(live[each].time > record.stored_at for each in by_key.get(record.key, ()))
            is_under_way = memory_id in doubts.under_way and (record.deleted_at or began) >= began
            facts = Facts(
                is_served=is_live if is_read else None,
                place=(seen.place if seen else Place.ABSENT) if has_store else None,
                key_is_known=record.key in known_keys,
                key_has_later=has_later and record.key not in restored_keys,
                stand_in=stand_in or resent,
                twin_is_deleted=self._is_deleted(record.restored_as)
                if is_live and record.restored_as
                else any(map(self._is_unwanted, twins)),
                is_being_removed=is_under_way or (is_live and began <= (record.deleted_at or 0) <= now),
                has_unanswered_removal=memory_id in doubts.unanswered or record.known_at <= in_doubt_until,
                may_be_elsewhere=self._elsewhere(record) if is_open else None,
                is_named=record.id in self.scope.named,
                is_overtaken=record.id in self._overtaken,
            )
            reason = judge.judge(record, facts)
            if reason.fate in (Fate.SERVED, Fate.IN_STORE):
                survey.sound[reason.fate] += 1
                survey.back.append(record)
            elif reason is not judge.CHANGING:
                survey.losses.append(Loss(record, reason, seen, record.restored_as or stand_in))
                if reason is judge.TOMBSTONED and record.deleted_at is None:
                    self.wanted.add(memory_id)
            elif not (is_live or seen):
                survey.unjudged.append(record.id)
        self._note_values(by_key)
        survey.extras = dict(self._extras())

    def _live_under(self, keys: Collection[str]) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for memory_id, seen in self.live.items() if keys else ():
            if seen.key in keys:
                by_key.setdefault(seen.key, []).append(memory_id)
        return by_key

    def _twins(self, record: Expected) -> Sequence[Expected]:
        """The other records for its write, if that was ever written again. A backup can bring any back."""
        first_id = record.first_id or record.memory_id
        if first_id not in self._rewrites_of:
            return ()
        first = self._records.with_memory_id(record.namespace, first_id)
        return [each for each in (first, *self._rewrites_of[first_id]) if each and each.id != record.id]

    def _is_unwanted(self, twin: Expected) -> bool:
        seen = self._on_disk.get(twin.memory_id)
        return bool(twin.deleted_at or (seen and seen.place is Place.DELETED))

    def _stand_in(
        self,
        record: Expected,
        twins: Sequence[Expected],
        by_key: dict[str, list[str]],
        real: dict[str, Expected],
    ) -> str | None:
        if record.first_id in self.live:
            return record.first_id
        wanted = [each for each in twins if not self._is_unwanted(each)]
        # Of several that are missing, only the first is restored.
        if twin := next((each for each in wanted if each.memory_id in self.live), None) or next(
            (each for each in wanted if each.is_standing and each.id < record.id), None
        ):
            return twin.memory_id
        for key in sorted(record.keys_of_tick) if record.tick_keys else ():
            if key in by_key:
                return by_key[key][0]
            if key in real and real[key].stored_at < record.stored_at:
                return real[key].memory_id
        return None

    def _earlier_send(self, records: Sequence[Expected], by_key: dict[str, list[str]]) -> str | None:
        """A rewrite that DuckBrain loses before its read-back is sent again. A backup may hold the first."""
        for record in (each for each in records if each.first_id and each.key in self._given_up):
            own = [each for each in self._given_up[record.key] if each.id == record.entry_id]
            for memory_id in by_key.get(record.key, ()):
                seen = self.live[memory_id]
                if late.sender(self._records, own, memory_id, seen) and seen.time >= self._first_send(record):
                    return memory_id
        return None

    def _is_deleted(self, memory_id: str) -> bool:
        record = self._records.with_memory_id(self.survey.namespace, memory_id)
        if record and record.restored_as and record.first_id != record.restored_as:
            return self._is_deleted(record.restored_as)
        seen = self._on_disk.get(memory_id)
        return bool(record and record.deleted_at) or (seen is not None and seen.place is Place.DELETED)

    def _elsewhere(self, record: Expected) -> Reason | None:
        evidence, index = self.evidence, self.evidence.index
        if index and index.unread and (cause := self._unread_parquet(record, index.unread)):
            return judge.MAYBE_IN_PARQUET._replace(cause=f"it may have been compacted, and {cause}")
        if self.scope.force:
            return None
        if record.known_at < self._rebound_at:
            return judge.MAYBE_ELSEWHERE
        if index or not evidence.exists:
            return None
        earliest = evidence.partitions.get(partition_of(self._domain(record), record.stored_at))
        if evidence.is_november:  # a compaction takes all that a partition holds at the time
            return None if earliest is not None and earliest <= record.stored_at else judge.MAYBE_COMPACTED
        return None if earliest is not None else judge.MAYBE_UNLISTED

    def _unread_parquet(self, record: Expected, unread: dict[str, str]) -> str | None:
        """DuckBrain's months are those of its own time zone."""
        domain = self._domain(record)
        near = {partition_of(domain, record.stored_at + shift) for shift in (-_DAY, _DAY)}
        causes = (why for name, why in unread.items() if not (at := _PARTITION.match(name)) or at[0] in near)
        return next(causes, None)

    def _domain(self, record: Expected) -> object:
        body = self._records.bodies([record.id]).get(record.id)
        return ((body and record_row(self._records, record, body)) or {}).get("domain")

    def _note_values(self, by_key: dict[str, list[str]]) -> None:
        survey = self.survey
        for key, ids in by_key.items():
            times = (
                (self._rewrites.get(each), self.live[each].time)
                for each in ids
                if each not in self.evidence.expired
            )
            survey.values[key] = [Value(rewrite.written_at if rewrite else at, at) for rewrite, at in times]
        linked = [each.record for each in survey.losses if each.record.rewrite_id]
        survey.not_rewritten = {each.id for each in linked if self._records.failed_rewrite(each)}
        survey.being_rewritten = self._records.no_longer_standing([each.id for each in linked])
        survey.being_rewritten -= survey.not_rewritten
        # Such a rewrite is about to land on top of all that the store holds of its key.
        for each in (each.record for each in survey.losses if each.record.id in survey.being_rewritten):
            if each.is_standing:
                survey.values.setdefault(each.key, []).append(Value(each.written_at, math.inf))

    def _extras(self) -> Iterator[tuple[str, Expected]]:
        records, live, namespace = self._records, self.live, self.survey.namespace
        for memory_id, rewrite in self._rewrites.items():
            if memory_id in live and rewrite.first_id in live:
                yield memory_id, records.with_memory_id(namespace, rewrite.first_id) or rewrite
        pruned_until = (records.setting("pruned_until") or 0) + CLOCK_SLACK
        for memory_id, seen in live.items() if self._written else ():
            self._breathe()
            first = self._written.get((seen.key, seen.likeness))
            if (
                first
                and seen.likeness is not None
                and memory_id not in self._has_entry
                and seen.time > pruned_until
                and seen.time >= self._first_send(first)
                and not records.owned(namespace, [memory_id])
                and seen.key not in self._keys_in_doubt
            ):
                yield memory_id, first

    def _first_send(self, record: Expected) -> float:
        """The time, on DuckBrain's clock, before which no POST of its entry can have stored a record."""
        sends = [each.at for each in self._records.history(record.entry_id or 0) if each.action == Move.SEND]
        # Its own record was stored before it was confirmed, so this needs no agreement between the clocks.
        return record.stored_at - (record.known_at - sends[0] if sends[1:] else 0)
