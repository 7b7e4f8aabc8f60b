"""The status of every tick, given the evidence. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from proxy.reconcile.events import Claim
from proxy.reconcile.evidence import Evidence, NoVerdict
from proxy.reconcile.keys import Family, Filing, Fit, KeyPolicy, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP, Ledger
from proxy.reconcile.project import Project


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


def take_census(project: Project, evidence: Evidence) -> Census:
    """Raises `NoVerdict` if a tick looks like a gap and the evidence has a hole that could hide it."""
    judge = _Judge(project, evidence)
    numbers: Iterable[int] = (number for run in evidence.ledger.runs for number in run)
    if project.ticks or project.from_tick > 1:
        numbers = filter(project.covers, numbers)
    ticks = list(map(judge.tick, numbers))
    if not ticks:
        first, last = evidence.ledger.runs[0][0], evidence.ledger.runs[-1][-1]
        raise NoVerdict(
            f"the ledger has ticks {first}-{last}, and --ticks or --from-tick leaves none of them"
        )
    census = Census(project, evidence, ticks, judge.filings, judge.wrong_keys, set(judge.live), judge.deleted)
    if census.having(*GAPS):
        require_full_sight(evidence)
    return census


def require_full_sight(evidence: Evidence) -> None:
    """Raises `NoVerdict` unless a record that the evidence lacks is known never to have been written."""
    if evidence.stored and evidence.stored.parquet:
        path = evidence.stored.folder / evidence.stored.parquet[0]
        raise NoVerdict(f"a gap could be hidden in the Parquet file {path}, which DuckBrain does not serve")
    if evidence.served.keys_failure:
        raise NoVerdict(f"a gap cannot be told from a deleted record: {evidence.served.keys_failure}")


class _Judge:
    def __init__(self, project: Project, evidence: Evidence) -> None:
        self._ledger, self._policy = evidence.ledger, project.key_policy()
        self._in_flight = self._ledger.tick_in_flight
        self._served = evidence.served.live
        self._stored = evidence.stored.live if evidence.stored else {}
        self._named = _named_filings(self._ledger, self._policy)

        self.filings = dict(self._file(self._served | self._stored if self._stored else self._served))
        self.live: dict[int, list[str]] = {}
        self.wrong_keys: dict[int, list[str]] = {}
        accepted = Fit.ACCEPTED
        for key, (number, _, fit) in self.filings.items():
            (self.live if fit is accepted else self.wrong_keys).setdefault(number, []).append(key)
        for keys in self.wrong_keys.values():
            keys.sort()
        self._queued = self._accepted(entry.key for entry in evidence.unfinished)
        tombstoned = evidence.stored.deleted.values() if evidence.stored else ()
        self.deleted = self._accepted(sorted({*evidence.served.deleted, *tombstoned}))
        self._highest = highest_narrated(
            self.filings.values(), up_to=self._ledger.runs[-1][-1] + LONGEST_JUMP
        )

    def _file(self, keys: Iterable[str]) -> Iterator[tuple[str, Filing]]:
        named, locate = self._named, self._policy.locate
        return ((key, filing) for key in keys if (filing := named.get(key) or locate(key)))

    def _accepted(self, keys: Iterable[str]) -> dict[int, str]:
        return {filing.tick: key for key, filing in self._file(keys) if filing.fit is Fit.ACCEPTED}

    def tick(self, number: int) -> Tick:
        keys, has_run = self.live.get(number), bool(self._ledger.ticks.get(number))
        if keys:
            return self._narrated(number, keys) if has_run else Tick(number, Status.ORPHAN, min(keys))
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
        return Tick(number, status, named[0] if named else self._policy.key_to_write(number, self._highest))

    def _narrated(self, number: int, keys: list[str]) -> Tick:
        found = None
        for key in keys:
            served = len(self._served.get(key, ()))
            if served > 1 or len(self._stored.get(key, ())) > 1:
                return Tick(number, Status.DUPLICATED, key)
            if served and (found is None or key < found):
                found = key
        return Tick(number, Status.PRESENT, found) if found else Tick(number, Status.STORE_ONLY, keys[0])


def _named_filings(ledger: Ledger, policy: KeyPolicy) -> dict[str, Filing]:
    filings = {}
    for number, keys in ledger.named_keys.items():
        for key in keys:
            filing = policy.locate(key)
            if filing is None or filing.tick != number:
                head, _, tail = f"{key}/".rpartition(f"/{number}/")
                filing = Filing(number, Family(f"{head}/", 0, f"/{tail}"[:-1]), Fit.ACCEPTED)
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
    ids = [record.id for each in live for records in each.values() for record in records] + [*tombstones]
    unmet = {claim.value.lower() for claim in claims if claim.is_id}
    for length in set(map(len, unmet)):
        unmet.difference_update(record_id[:length].lower() for record_id in ids)

    def is_false(claim: Claim) -> bool:
        if claim.is_id:  # without the store, the id of a deleted record is nowhere to be seen
            return claim.value.lower() in unmet and (stored is not None or claim.tick not in census.deleted)
        return claim.value not in gone and not any(claim.value in each for each in live)

    return list(filter(is_false, claims))
