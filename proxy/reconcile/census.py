"""The status of every tick, given the evidence. No I/O."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain, filterfalse
from typing import NamedTuple

from outbox.entry import UNFINISHED, Entry, State
from outbox.records import BACKFILL, REBUILT_BY
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.replies import Record
from proxy.duckbrain.rpc import as_object
from proxy.reconcile import events
from proxy.reconcile.events import Claim
from proxy.reconcile.evidence import Evidence
from proxy.reconcile.families import (
    ANY,
    FEWEST,
    Coverage,
    Doubt,
    Shapes,
    doubt_about,
    is_most,
    learn,
    masked,
    names_of,
    says_tick,
    stem,
)
from proxy.reconcile.keys import (
    Family,
    Filing,
    Fit,
    KeyPolicy,
    accepted_families,
    highest_narrated,
    project_named,
)
from proxy.reconcile.ledger import LONGEST_JUMP, Ledger
from proxy.reconcile.project import Project
from proxy.reconcile.timeline import ByTime, match_by_time, place

# The ticks that have no record under the keys that count, and may have their narration under others. No I/O.
#
# A key template says where to write. It is no evidence that a narration is nowhere else: a project that moves
# to other keys leaves one gap after another, each with a record in the new family. The first of them must be
# held back already, since the watch would fill it long before the family is large enough to be learnt.
#
# Numbers alone prove nothing, since siblings, notes and issues have the same ones. But those run alongside
# the narrations, and a family that holds narrations stands in for them.


def find_elsewhere(
    project: Project,
    evidence: Evidence,
    policy: KeyPolicy,
    filings: Mapping[str, Filing],
    *,
    gaps: Set[int],
    narrated: Set[int],
) -> dict[int, Family]:
    """By gap, the family that may hold its narration. `narrated` leaves out ticks that were backfilled."""
    ledger = evidence.ledger.with_runs
    # A narration that was deleted, or is still in the outbox, must not be rebuilt either.
    entries = (*evidence.unfinished, *evidence.finished.standing)
    keys, below = [], dict[Family, set[int]]()
    for key in {*evidence.keys, *evidence.served.deleted, *(entry.key for entry in entries)}:
        filing = filings.get(key) or policy.locate(key)
        if filing and filing.fit is not Fit.WRONG:
            continue
        if project.ignores(key) or policy.is_foreign(key) or project.is_timed(key, policy):
            continue
        if filing and filing.family.tail:
            below.setdefault(filing.family._replace(tail=masked(filing.family.tail)), set()).add(filing.tick)
        else:
            keys.append(key)

    found = dict(_by_name(ledger, sorted(keys), gaps))
    held = _by_time(project, evidence, policy, keys) | Shapes(keys).families(ledger.run_ids)
    # What stands below a tick's key, such as /tick/4/summary, is a narration only if that is a habit.
    held |= {family: ticks for family, ticks in below.items() if len(ticks - narrated) >= FEWEST}
    is_own, last = _own_families(project, ledger, policy), max(narrated, default=0)
    held = {family: numbers for family, numbers in held.items() if not gaps.isdisjoint(numbers)}
    # The widest comes last, and so is the one that is named.
    for family, numbers in sorted(held.items(), key=lambda each: (len(each[1]), each[0])):
        # Another project's name may be this one's new name, if its keys begin where the narrations end.
        is_hosts = project.owners and project_named(family.head) == project.namespace
        if is_own(family) or (0 < last < min(numbers) and not is_hosts):
            found |= dict.fromkeys(gaps & _standing_in(family, numbers, ledger, narrated), family)
    return found


def _own_families(project: Project, ledger: Ledger, policy: KeyPolicy) -> Callable[[Family], bool]:
    """Tells those with no other project's name. To a guest, the namespace's default keys are its host's."""
    names = {None, project.name, project.namespace, *names_of(ledger, project.events, project.namespace)}
    hosts: Container[Family] = ()
    if policy.is_away:
        names.discard(project.namespace)
        hosts = accepted_families(project.namespace, None, ())
    names |= {project_named(family.head) for family in policy.accepted}
    return lambda family: family.is_run or (project_named(family.head) in names and family not in hosts)


def _standing_in(family: Family, numbers: Set[int], ledger: Ledger, narrated: Set[int]) -> Set[int]:
    """The ticks for which a family may hold the narrations."""
    covered = numbers & ledger.ran
    alone = covered - narrated
    # One or two keys can have the number of a gap by chance, but then the rest of their series is elsewhere.
    is_no_chance = len(alone) >= FEWEST or says_tick(family) or family.is_run or numbers == alone
    if is_most(alone, covered) and is_no_chance:
        return alone
    # A project may write under its old keys and its new ones for a while. A sibling's numbers go on.
    last = max(narrated, default=0)
    is_successor = says_tick(family) or min(numbers) > min(narrated, default=0)
    if is_successor and all(each <= ledger.last_number + 1 for each in numbers - covered):
        return {tick for tick in alone if tick > last}
    return set()


def _by_name(ledger: Ledger, keys: Collection[str], gaps: Set[int]) -> Iterator[tuple[int, Family]]:
    """Keys that hold what a tick's rows call their run, where that has the shape of no run id."""
    if ticks := {
        name: tick for tick in gaps for row in ledger.events(tick) for name in events.run_names(row)
    }:
        for key in keys:
            for name in ticks.keys() & key.split("/"):
                yield ticks[name], Family(key.partition(name)[0], 0, ANY)


def _by_time(
    project: Project, evidence: Evidence, policy: KeyPolicy, keys: Collection[str]
) -> dict[Family, set[int]]:
    """Keys with a date or an id that the ledger lacks, and the ticks in which they were written.

    Only those that say "tick" or begin like the project's runs: any work leaves records of its time.
    """
    of_runs = tuple(family.head for family in policy.accepted if family.is_run)
    written = [
        (at, family)
        for key in keys
        if key.startswith(of_runs) or "tick" in key.lower()
        if (family := Family(stem(key), 0, ANY)).head != key
        for record in evidence.served.live.get(key, ())
        if (at := record.time)
    ]
    held: dict[Family, set[int]] = {}
    with suppress(NoVerdict):  # the ledger's times cannot be read
        if written:
            timeline = place(evidence.ledger, sorted(at for at, _ in written), project.timezone).timeline
            for at, family in written:
                if tick := timeline.tick_at(at):
                    held.setdefault(family, set()).add(tick)
    return held


# The status of every tick, given the evidence. No I/O.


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
