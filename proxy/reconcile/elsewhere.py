"""The ticks that have no record under the keys that count, and may have their narration under others. No I/O.

A key template says where to write. It is no evidence that a narration is nowhere else: a project that moves
to other keys leaves one gap after another, each with a record in the new family. The first of them must be
held back already, since the watch would fill it long before the family is large enough to be learnt.

Numbers alone prove nothing, since siblings, notes and issues have the same ones. But those run alongside the
narrations, and a family that holds narrations stands in for them.
"""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Set
from contextlib import suppress

from proxy.delivery.failures import NoVerdict
from proxy.reconcile import events
from proxy.reconcile.evidence import Evidence
from proxy.reconcile.families import FEWEST, is_most, names_of, says_tick
from proxy.reconcile.keys import Family, Filing, Fit, KeyPolicy, accepted_families, project_named
from proxy.reconcile.ledger import Ledger
from proxy.reconcile.project import Project
from proxy.reconcile.shapes import ANY, Shapes, masked, stem
from proxy.reconcile.timeline import place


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
