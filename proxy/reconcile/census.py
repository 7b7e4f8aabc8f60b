"""Gives each tick of a ledger its status, and the whole its verdict. No I/O.

What always holds:

- A tick is narrated only if DuckBrain or its store has the record. What the ledger claims is never enough.
- A tick is a gap only if its record cannot be anywhere that we failed to look. Otherwise there is no verdict.
- A narration that was deleted, or is still in the outbox, leaves no gap. So no backfill undoes a deletion.
- The verdict is VERIFIED only if every tick could be judged, and none is a gap or still waits in the outbox.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, partial
from itertools import chain, filterfalse
from typing import NamedTuple

from outbox.entry import UNFINISHED, Entry, State
from outbox.records import BACKFILL, REBUILT_BY
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.replies import Record
from proxy.duckbrain.rpc import as_object
from proxy.reconcile.evidence import TickEvidence
from proxy.reconcile.families import Coverage, KeyDoubt, doubt_about, find_elsewhere, learn
from proxy.reconcile.keys import Family, Filing, Fit, KeyPolicy, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP, Claim, Ledger
from proxy.reconcile.project import Project
from proxy.reconcile.timeline import ByTime, match_by_time
from proxy.text import counted


class TickStatus(StrEnum):
    """A tick has the first that fits."""

    ORPHAN = "orphan"  # a record, but no event
    NEVER_RAN = "never_ran"  # no event
    DUPLICATED = "duplicated"  # several records under one key
    PRESENT = "present"
    STORE_ONLY = "store_only"  # a record on disk that DuckBrain does not serve
    QUEUED = "queued"  # an unfinished entry in the outbox
    DELETED = "deleted"
    MISFILED = "misfiled"  # a narration under a key that does not count
    IN_FLIGHT = "in_flight"  # the last tick, which may still be running
    MISSING = "missing"


GAPS = (TickStatus.MISFILED, TickStatus.MISSING)
# A mark for several ticks, in a terminal or on the page, shows the first of these that any of them has.
WORST_FIRST = (
    *(TickStatus.MISSING, TickStatus.MISFILED, TickStatus.STORE_ONLY, TickStatus.DUPLICATED),
    *(TickStatus.QUEUED, TickStatus.DELETED, TickStatus.ORPHAN, TickStatus.IN_FLIGHT),
    *(TickStatus.NEVER_RAN, TickStatus.PRESENT),
)
# How the text of a rebuilt narration begins.
MARK = "[backfill]"


class RunVerdict(StrEnum):
    """From best to worst."""

    VERIFIED = "VERIFIED"
    UNVERIFIED = "UNVERIFIED"
    FAILED = "FAILED"


def verdict_on(counts: Counter[TickStatus], unsure: str | None) -> tuple[RunVerdict, str]:
    """With its reason. `unsure` says why the counts may not tell all."""
    ticks = counted(counts.total(), "tick")
    if gaps := sum(counts[status] for status in GAPS):
        return RunVerdict.FAILED, f"{counted(gaps, 'gap')} in {ticks}"
    if queued := counts[TickStatus.QUEUED]:
        return RunVerdict.UNVERIFIED, f"{counted(queued, 'tick')} still in the outbox"
    return (RunVerdict.UNVERIFIED, unsure) if unsure else (RunVerdict.VERIFIED, f"no gap in {ticks}")


class Tick(NamedTuple):
    number: int
    status: TickStatus
    # The key that earned the status. For a tick without one, the key that a backfill would get.
    key: str


@dataclass
class Census:
    project: Project
    evidence: TickEvidence
    policy: KeyPolicy
    # Every live key that belongs to some tick.
    filings: dict[str, Filing]
    # The ticks with a live record that counts.
    narrated: set[int]
    # By tick, its live keys that do not count.
    wrong_keys: dict[int, list[str]]
    # By tick, the accepted key of a record that was deleted, and that of an unfinished entry.
    deleted: dict[int, str]
    queued: dict[int, str]
    # By tick, the entry with its real narration, which DuckBrain refused or lost, or has yet to get.
    kept: dict[int, Entry]
    # Only for a project that matches records to ticks by time.
    by_time: ByTime | None
    families: list[Coverage]
    ticks: list[Tick] = field(default_factory=list)
    doubt: KeyDoubt | None = None
    # By gap, the family that may hold its narration.
    elsewhere: dict[int, Family] = field(default_factory=dict)

    def keys_of(self, tick: int) -> list[str]:
        """All that count for it."""
        named = self.evidence.ledger.named_keys.get(tick, ())
        return [*self.policy.keys(tick), *filterfalse(self.policy.is_foreign, named)]

    def having(self, *statuses: TickStatus) -> list[Tick]:
        return sorted(tick for status in statuses for tick in self._by_status[status])

    @property
    def blind_spot(self) -> str | None:
        """Why the ledger may have ticks that the census could not judge."""
        ledger = self.evidence.ledger
        if ledger.unreadable:
            return f"{counted(len(ledger.unreadable), 'ledger line')} could not be read, and may hide a tick"
        if ledger.later_runs and not (ledger.run_ids or self.project.ticks):
            runs = counted(len({row.run_id for row in ledger.later_runs}), "later run")
            reason = f"the numbers stop at tick {ledger.last_number}, which leaves {runs} not judged"
            return f"{reason}; to judge them by their run ids, give a --key-template with {{run}}"
        if not any(ledger.ticks.values()):
            return "no row of the ledger is an event of the task board, so no tick could be checked"
        return None

    @cached_property
    def _by_status(self) -> dict[TickStatus, list[Tick]]:
        by_status: dict[TickStatus, list[Tick]] = {status: [] for status in TickStatus}
        for tick in self.ticks:
            by_status[tick.status].append(tick)
        return by_status

    def misfiled_keys(self, tick: int) -> list[str]:
        return [key for key in self.wrong_keys.get(tick, ()) if self.filings[key].fit is Fit.MISFILED]


class KeysInDoubt(NoVerdict):
    """The project seems to narrate under keys that do not count."""

    def __init__(self, doubt: KeyDoubt, families: list[Coverage]) -> None:
        super().__init__(doubt.message)
        self.doubt, self.families = doubt, families


def take_census(project: Project, evidence: TickEvidence) -> Census:
    """Raises `NoVerdict` if a hole in the evidence, or in the key policy, could hide a narration."""
    census, right_keys = _sort_by_tick(project, evidence)
    ledger, found = evidence.ledger, census.narrated.union(census.deleted)
    if gaps := set(filter(project.covers, ledger.ran - found)):
        is_real = partial(_has_real_narration, right_keys, evidence)
        census.elsewhere = find_elsewhere(
            project, evidence, census.policy, census.filings, gaps=gaps, narrated=found, is_real=is_real
        )
    census.doubt = doubt_about(
        project, ledger, census.families, narrated=found, elsewhere=census.elsewhere.keys()
    )
    if census.doubt and census.doubt.blocks:
        raise KeysInDoubt(census.doubt, census.families)

    numbers: Iterable[int] = chain(*ledger.stretches)
    if census.by_time and (untimed := census.by_time.untimed - census.narrated):
        numbers = (number for number in numbers if number not in untimed)
    if project.ticks or project.from_tick > 1:
        numbers = filter(project.covers, numbers)
    census.ticks = list(_judge(census, right_keys, numbers))
    if not census.ticks:
        first, last = ledger.bounds
        raise NoVerdict(
            f"the ledger has ticks {first}-{last}, and --ticks or --from-tick leaves none of them"
        )
    if census.having(*GAPS):
        require_full_sight(evidence)
    return census


def require_full_sight(evidence: TickEvidence) -> None:
    """Raises `NoVerdict` unless a record that the evidence lacks is known never to have been written."""
    if evidence.stored and evidence.stored.parquet:
        why = next(iter(evidence.stored.parquet.values()))
        raise NoVerdict(f"a tick that seems to have no record may have a compacted one: {why}")
    if evidence.served.keys_failure:
        raise NoVerdict(
            f"a tick that seems to have no record may have had it deleted: {evidence.served.keys_failure}"
        )


def _sort_by_tick(project: Project, evidence: TickEvidence) -> tuple[Census, dict[int, list[str]]]:
    """Ties each record, deletion and entry to its tick. The census has no statuses yet.

    Beside it come each tick's live keys that count. They take much memory, so the census does not keep them.
    """
    ledger, served, finished = evidence.ledger, evidence.served, evidence.finished
    policy = project.key_policy(ledger.run_ids)
    named, locate = _named_filings(ledger, policy), policy.locate

    def file(keys: Iterable[str]) -> dict[str, Filing]:
        return {key: filing for key in keys if (filing := named.get(key) or locate(key))}

    def accepted(keys: Iterable[str]) -> dict[int, str]:
        return {filing.tick: key for key, filing in file(keys).items() if filing.fit is Fit.ACCEPTED}

    filings, counts = file(evidence.keys), Fit.ACCEPTED
    right_keys, wrong_keys = dict[int, list[str]](), dict[int, list[str]]()
    for key, (number, _, fit) in filings.items():
        (right_keys if fit is counts else wrong_keys).setdefault(number, []).append(key)
    for keys in wrong_keys.values():
        keys.sort()
    gone = {*served.deleted, *(evidence.stored.deleted.values() if evidence.stored else ())}
    deleted = accepted(sorted(gone | (finished.removed_keys - served.live.keys())))
    queued = accepted(entry.key for entry in evidence.unfinished)

    # A tick keeps its latest real text, or else its latest backfill. A deleted record was not lost.
    unserved = [
        entry
        for entry in (*evidence.unfinished, *finished.standing)
        if entry.key not in served.live and not (entry.state is State.CONFIRMED and entry.key in gone)
    ]
    filed = file({entry.key for entry in unserved})
    kept = {
        filing.tick: entry
        for entry in sorted(unserved, key=lambda each: (each.origin != BACKFILL, each.id))
        if (filing := filed.get(entry.key)) and filing.fit is not Fit.WRONG
    }
    if by_time := match_by_time(project, evidence, policy) if project.key_prefix else None:
        kept |= by_time.kept
        deleted |= by_time.deleted
        queued |= {tick: entry.key for tick, entry in by_time.kept.items() if entry.state in UNFINISHED}
    families = learn(ledger, policy, evidence.keys, filings)
    narrated = {*right_keys, *(by_time.served | by_time.stored if by_time else ())}
    census = Census(
        project, evidence, policy, filings, narrated, wrong_keys, deleted, queued, kept, by_time, families
    )
    return census, right_keys


def _judge(census: Census, right_keys: dict[int, list[str]], numbers: Iterable[int]) -> Iterator[Tick]:
    project, evidence, by_time = census.project, census.evidence, census.by_time
    ledger, served, stored = evidence.ledger, evidence.served.live, evidence.on_disk
    ran, present = ledger.ran, TickStatus.PRESENT
    in_flight = ledger.tick_in_flight(evidence.began.time, project.timezone)
    highest = highest_narrated(census.filings.values(), up_to=ledger.last_number + LONGEST_JUMP)
    for number in numbers:
        keys, has_run = right_keys.get(number), number in ran
        if keys and has_run and len(keys) == 1 and not stored and len(served[keys[0]]) == 1:
            yield Tick(number, present, keys[0])  # nearly every tick, so it is kept short
        elif keys:
            yield _narrated(number, keys, evidence) if has_run else Tick(number, TickStatus.ORPHAN, min(keys))
        elif by_time and (key := by_time.served.get(number)):
            yield Tick(number, TickStatus.PRESENT, key)
        elif by_time and (key := by_time.stored.get(number)):
            yield Tick(number, TickStatus.STORE_ONLY, key)
        elif (misfiled := census.misfiled_keys(number)) and not has_run:
            yield Tick(number, TickStatus.ORPHAN, misfiled[0])
        elif has_run and number in census.queued:
            yield Tick(number, TickStatus.QUEUED, census.queued[number])
        else:
            if not has_run:
                status = TickStatus.NEVER_RAN
            elif number in census.deleted:
                status = TickStatus.DELETED
            elif misfiled:
                status = TickStatus.MISFILED
            else:
                status = TickStatus.IN_FLIGHT if number == in_flight else TickStatus.MISSING
            named = ledger.named_keys.get(number)
            key = named[0] if named else census.policy.key_to_write(number, highest)
            yield Tick(number, status, key or project.key_prefix or "")


def _narrated(number: int, keys: list[str], evidence: TickEvidence) -> Tick:
    found, stored = None, evidence.stored
    for key in keys:
        served = len(evidence.served.live.get(key, ()))
        # Parquet keeps the record that a PUT replaced, so a second one there is no duplicate.
        on_disk = sum(each.id not in stored.compacted for each in stored.live.get(key, ())) if stored else 0
        if served > 1 or on_disk > 1:
            return Tick(number, TickStatus.DUPLICATED, key)
        if served and (found is None or key < found):
            found = key
    return Tick(number, TickStatus.PRESENT, found) if found else Tick(number, TickStatus.STORE_ONLY, keys[0])


def _has_real_narration(right_keys: dict[int, list[str]], evidence: TickEvidence, tick: int) -> bool:
    """For a narrated tick. One whose record was deleted, or counts by its time, is taken to have."""
    keys = right_keys.get(tick, ())
    records = (each for key in keys for each in evidence.served.live.get(key) or evidence.on_disk[key])
    return not (keys and all(map(is_backfill, records)))


def is_backfill(record: Record) -> bool:
    """August may serve an attribute within quotes, and a namespace may take none."""
    source = as_object(record.fields.get("attributes")).get("source")
    return source in (REBUILT_BY, f'"{REBUILT_BY}"') or str(record.fields.get("content")).startswith(MARK)


def _named_filings(ledger: Ledger, policy: KeyPolicy) -> dict[str, Filing]:
    """A key that a tick's own event names counts for it, whatever the policy accepts."""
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
