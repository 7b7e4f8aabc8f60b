"""The status of every tick, given the evidence. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain, filterfalse
from typing import NamedTuple

from outbox.entry import Entry
from outbox.narrations import BACKFILL, REBUILT_BY
from outbox.states import UNFINISHED, State
from proxy.delivery.failures import NoVerdict
from proxy.duckbrain.records import Record
from proxy.duckbrain.rpc import as_object
from proxy.reconcile.elsewhere import find_elsewhere
from proxy.reconcile.events import Claim
from proxy.reconcile.evidence import Evidence
from proxy.reconcile.families import Coverage, Doubt, doubt_about, learn
from proxy.reconcile.keys import Family, Filing, Fit, KeyPolicy, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP, Ledger
from proxy.reconcile.project import Project
from proxy.reconcile.timeline import ByTime, match_by_time


class Status(StrEnum):
    """A tick has the first that fits."""

    ORPHAN = "orphan"
    NEVER_RAN = "never_ran"
    DUPLICATED = "duplicated"
    PRESENT = "present"
    STORE_ONLY = "store_only"
    QUEUED = "queued"
    DELETED = "deleted"
    MISFILED = "misfiled"
    IN_FLIGHT = "in_flight"
    MISSING = "missing"


GAPS = (Status.MISFILED, Status.MISSING)
# A mark for several ticks, in a terminal or on the page, shows the first of these that any of them has.
WORST_FIRST = (
    *(Status.MISSING, Status.MISFILED, Status.STORE_ONLY, Status.DUPLICATED, Status.QUEUED),
    *(Status.DELETED, Status.ORPHAN, Status.IN_FLIGHT, Status.NEVER_RAN, Status.PRESENT),
)
_PRESENT = Status.PRESENT
# How the text of a rebuilt narration begins.
MARK = "[backfill]"


class Tick(NamedTuple):
    number: int
    status: Status
    # The key that earned the status. For a tick without one, the key that a backfill would get.
    key: str


@dataclass
class Census:
    project: Project
    evidence: Evidence
    ticks: list[Tick]
    # Every live key that belongs to some tick.
    filings: dict[str, Filing]
    # By tick, the live keys that are not accepted.
    wrong_keys: dict[int, list[str]]
    # The ticks with a live record under an accepted key.
    narrated: set[int]
    # By tick, an accepted key whose record was deleted.
    deleted: dict[int, str]
    # By tick, the entry with its real narration, which DuckBrain refused or lost, or has yet to get.
    kept: dict[int, Entry] = field(default_factory=dict)
    families: list[Coverage] = field(default_factory=list)
    # Why the key policy looks wrong.
    doubt: Doubt | None = None
    by_time: ByTime | None = None
    # By tick without a narration that counts, the family that may hold it.
    elsewhere: dict[int, Family] = field(default_factory=dict)

    @cached_property
    def policy(self) -> KeyPolicy:
        return self.project.key_policy(self.evidence.ledger.run_ids)

    def keys_of(self, tick: int) -> list[str]:
        """All that count for it."""
        named = self.evidence.ledger.named_keys.get(tick, ())
        return [*self.policy.keys(tick), *filterfalse(self.policy.is_foreign, named)]

    def having(self, *statuses: Status) -> list[Tick]:
        return sorted(tick for status in statuses for tick in self._by_status[status])

    @cached_property
    def _by_status(self) -> dict[Status, list[Tick]]:
        by_status: dict[Status, list[Tick]] = {status: [] for status in Status}
        for tick in self.ticks:
            by_status[tick.status].append(tick)
        return by_status

    def misfiled_keys(self, tick: int) -> list[str]:
        return [key for key in self.wrong_keys.get(tick, ()) if self.filings[key].fit is Fit.MISFILED]


class KeysInDoubt(NoVerdict):
    """The project seems to narrate under keys that do not count."""

    def __init__(self, doubt: Doubt, families: list[Coverage]) -> None:
        super().__init__(doubt.message)
        self.doubt, self.families = doubt, families


def take_census(project: Project, evidence: Evidence) -> Census:
    """Raises `NoVerdict` if a hole in the evidence, or in the key policy, could hide a narration."""
    judge, ledger = _Judge(project, evidence), evidence.ledger
    narrated = {*judge.live, *(judge.by_time.served | judge.by_time.stored if judge.by_time else ())}
    families = learn(ledger, judge.policy, evidence.keys, judge.filings)
    counted, elsewhere = narrated.union(judge.deleted), {}
    if gaps := set(filter(project.covers, ledger.ran - counted)):
        real = counted - judge.backfilled()
        elsewhere = find_elsewhere(project, evidence, judge.policy, judge.filings, gaps=gaps, narrated=real)
    doubt = doubt_about(project, ledger, families, counted=counted, elsewhere=elsewhere.keys())
    if doubt and doubt.blocks:
        raise KeysInDoubt(doubt, families)

    numbers: Iterable[int] = chain(*ledger.runs)
    if judge.by_time and (untimed := judge.by_time.untimed - narrated):
        numbers = (number for number in numbers if number not in untimed)
    if project.ticks or project.from_tick > 1:
        numbers = filter(project.covers, numbers)
    ticks = list(map(judge.tick, numbers))
    if not ticks:
        first, last = ledger.runs[0][0], ledger.runs[-1][-1]
        raise NoVerdict(
            f"the ledger has ticks {first}-{last}, and --ticks or --from-tick leaves none of them"
        )
    census = Census(
        project,
        evidence,
        ticks,
        judge.filings,
        judge.wrong_keys,
        narrated,
        judge.deleted,
        judge.kept,
        families,
        doubt,
        judge.by_time,
        elsewhere,
    )
    if census.having(*GAPS):
        require_full_sight(evidence)
    return census


def require_full_sight(evidence: Evidence) -> None:
    """Raises `NoVerdict` unless a record that the evidence lacks is known never to have been written."""
    if evidence.stored and evidence.stored.parquet:
        why = next(iter(evidence.stored.parquet.values()))
        raise NoVerdict(f"a gap cannot be told from a compacted record: {why}")
    if evidence.served.keys_failure:
        raise NoVerdict(f"a gap cannot be told from a deleted record: {evidence.served.keys_failure}")


class _Judge:
    def __init__(self, project: Project, evidence: Evidence) -> None:
        self._ledger, self.policy = evidence.ledger, project.key_policy(evidence.ledger.run_ids)
        self._prefix = project.key_prefix or ""
        self._ran = self._ledger.ran
        self._in_flight = self._ledger.tick_in_flight(evidence.began.time, project.timezone)
        self._served = evidence.served.live
        self._stored = evidence.on_disk
        self._compacted = evidence.stored.compacted if evidence.stored else set()
        self._named = _named_filings(self._ledger, self.policy)

        self.filings = dict(self._file(evidence.keys))
        self.live: dict[int, list[str]] = {}
        self.wrong_keys: dict[int, list[str]] = {}
        accepted = Fit.ACCEPTED
        for key, (number, _, fit) in self.filings.items():
            (self.live if fit is accepted else self.wrong_keys).setdefault(number, []).append(key)
        for keys in self.wrong_keys.values():
            keys.sort()
        self._queued = self._accepted(entry.key for entry in evidence.unfinished)
        self._highest = highest_narrated(self.filings.values(), up_to=self._ledger.last_number + LONGEST_JUMP)
        tombstoned = evidence.stored.deleted.values() if evidence.stored else ()
        gone = {*evidence.served.deleted, *tombstoned}
        self.deleted = self._accepted(sorted(gone | (evidence.finished.removed_keys - self._served.keys())))
        self.kept = self._kept(evidence, gone)
        self.by_time = match_by_time(project, evidence, self.policy) if project.key_prefix else None
        if self.by_time:
            self.kept |= self.by_time.kept
            self.deleted |= self.by_time.deleted
            self._queued |= {
                tick: entry.key for tick, entry in self.by_time.kept.items() if entry.state in UNFINISHED
            }

    def _kept(self, evidence: Evidence, gone: set[str]) -> dict[int, Entry]:
        """A tick's latest real text, or else its latest backfill. A deleted record was not lost."""
        entries = [
            entry
            for entry in (*evidence.unfinished, *evidence.finished.standing)
            if entry.key not in self._served and not (entry.state is State.CONFIRMED and entry.key in gone)
        ]
        filings = dict(self._file({entry.key for entry in entries}))
        return {
            filing.tick: entry
            for entry in sorted(entries, key=lambda each: (each.origin != BACKFILL, each.id))
            if (filing := filings.get(entry.key)) and filing.fit is not Fit.WRONG
        }

    def backfilled(self) -> set[int]:
        """The ticks that have no record but a backfill, which shows nothing of where the project narrates."""
        return {
            tick
            for tick, keys in self.live.items()
            if all(is_backfill(each) for key in keys for each in self._served.get(key) or self._stored[key])
        }

    def _file(self, keys: Iterable[str]) -> Iterator[tuple[str, Filing]]:
        named, locate = self._named, self.policy.locate
        return ((key, filing) for key in keys if (filing := named.get(key) or locate(key)))

    def _accepted(self, keys: Iterable[str]) -> dict[int, str]:
        return {filing.tick: key for key, filing in self._file(keys) if filing.fit is Fit.ACCEPTED}

    def tick(self, number: int) -> Tick:
        keys, has_run = self.live.get(number), number in self._ran
        if keys:
            if has_run and len(keys) == 1 and not self._stored and len(self._served[keys[0]]) == 1:
                return Tick(number, _PRESENT, keys[0])  # nearly every tick, so it is kept short
            return self._narrated(number, keys) if has_run else Tick(number, Status.ORPHAN, min(keys))
        if self.by_time and (key := self.by_time.served.get(number)):
            return Tick(number, Status.PRESENT, key)
        if self.by_time and (key := self.by_time.stored.get(number)):
            return Tick(number, Status.STORE_ONLY, key)
        misfiled = [key for key in self.wrong_keys.get(number, ()) if self.filings[key].fit is Fit.MISFILED]
        if not has_run and misfiled:
            return Tick(number, Status.ORPHAN, misfiled[0])
        if has_run and number in self._queued:
            return Tick(number, Status.QUEUED, self._queued[number])
        if not has_run:
            status = Status.NEVER_RAN
        elif number in self.deleted:
            status = Status.DELETED
        elif misfiled:
            status = Status.MISFILED
        else:
            status = Status.IN_FLIGHT if number == self._in_flight else Status.MISSING
        named = self._ledger.named_keys.get(number)
        key = named[0] if named else self.policy.key_to_write(number, self._highest)
        return Tick(number, status, key or self._prefix)

    def _narrated(self, number: int, keys: list[str]) -> Tick:
        found = None
        for key in keys:
            served = len(self._served.get(key, ()))
            # Parquet keeps the record that a PUT replaced, so a second one there is no duplicate.
            if served > 1 or sum(each.id not in self._compacted for each in self._stored.get(key, ())) > 1:
                return Tick(number, Status.DUPLICATED, key)
            if served and (found is None or key < found):
                found = key
        return Tick(number, Status.PRESENT, found) if found else Tick(number, Status.STORE_ONLY, keys[0])


def is_backfill(record: Record) -> bool:
    """August may serve an attribute within quotes, and a namespace may take none."""
    source = as_object(record.fields.get("attributes")).get("source")
    return source in (REBUILT_BY, f'"{REBUILT_BY}"') or str(record.fields.get("content")).startswith(MARK)


def _named_filings(ledger: Ledger, policy: KeyPolicy) -> dict[str, Filing]:
    filings = {}
    for number, keys in ledger.named_keys.items():
        for key in filterfalse(policy.is_foreign, keys):
            filing = policy.locate(key)
            if filing is None or filing.tick != number:
                place = next(each for each in key.split("/") if each == str(number) or each in ledger.run_ids)
                head, _, tail = f"{key}/".rpartition(f"/{place}/")
                family = Family(f"{head}/", 0, f"/{tail}"[:-1], is_run=place in ledger.run_ids)
                filing = Filing(number, family, Fit.ACCEPTED)
            filings[key] = filing._replace(fit=Fit.ACCEPTED)
    return filings


def false_claims(census: Census) -> list[Claim]:
    """The ledger's claims of writes that have left no trace: no record, no tombstone and no entry."""
    evidence, stored = census.evidence, census.evidence.stored
    claims = [claim for claim in evidence.ledger.claims if census.project.covers(claim.tick)]
    if not claims or (stored and stored.parquet):
        return []
    live = [evidence.served.live, *([stored.live] if stored else [])]
    tombstones = stored.deleted if stored else {}
    gone = {*evidence.served.deleted, *tombstones.values(), *(entry.key for entry in evidence.unfinished)}
    unmet = {claim.value.lower() for claim in claims if claim.is_id}
    # The project's own keys nearly always have them all, and a shared namespace has many others.
    own = (each.get(key, []) for each in live for key in evidence.own_keys or ())
    for groups in (own, *(each.values() for each in live)):
        if unmet:
            ids = [record.id for records in groups for record in records] + [*tombstones]
            for length in set(map(len, unmet)):
                unmet.difference_update(record_id[:length].lower() for record_id in ids)

    def is_false(claim: Claim) -> bool:
        if claim.is_id:  # without the store, the id of a deleted record is nowhere to be seen
            return claim.value.lower() in unmet and (stored is not None or claim.tick not in census.deleted)
        return claim.value not in gone and not any(claim.value in each for each in live)

    return list(filter(is_false, claims))
