"""Finds out whether a project narrates under keys that its settings do not count. No I/O.

Every tick of such a project looks like a gap, and `--apply` would double all its narrations. A key template
is no protection: it says where to write, and not that a narration is nowhere else. So a census sorts the
other keys of the namespace into families (`Shapes`, `learn`), and asks two questions:

- `doubt_about`: does a family that is not counted fit the ledger as a whole? Then there is no verdict.
- `find_elsewhere`: may such a family hold the narration of this one gap? Then the gap gets no backfill. A
  project that moves to new keys needs this from its first tick there, because the watch would fill that gap
  long before the family is large enough to raise a doubt.

Numbers alone prove nothing, since notes, issues and other projects' ticks have the same ones. But those run
alongside the narrations, while a family that holds narrations stands in for them. Projects can share a
namespace: the *host* is the one that it is named after, and the others are *guests*.
"""

import re
import shlex
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from itertools import chain, filterfalse, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from proxy.duckbrain.failures import NoVerdict
from proxy.reconcile.evidence import TickEvidence
from proxy.reconcile.keys import (
    STAMP,
    Family,
    Filing,
    Fit,
    KeyPolicy,
    accepted_families,
    parse_template,
    project_named,
    stamp_of,
)
from proxy.reconcile.ledger import Ledger, run_names
from proxy.reconcile.project import BOARD, Project
from proxy.reconcile.timeline import place
from proxy.text import counted

# In a family's head or tail, what changes from key to key and is no tick. No template can spell it.
ANY = "*"

_LONGEST_KEY = 500
_MOST_NUMBERS = 6
# A date with any time, a UUID, or a hash.
_VARYING = re.compile(
    r"(?<!\d)(?:\d{4}-\d\d-\d\d(?:[-T_ ]\d\d(?:[-:]\d\d){1,2}(?:\.\d+)?Z?)?|20\d{6}T\d{4,6}Z?)(?!\d)"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,40}\b",
    re.ASCII,
)
_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,18}(?![0-9])")
_STAMP = re.compile(STAMP)

# Fewer ticks than this can agree with a family by chance.
FEWEST = 3

_MOST_LEARNT = 20
# The latest ticks, whose prose is searched for keys.
_TICKS_READ = 1000
_PATH = re.compile(rb"/(?<![\w./~:-]/)[\w./-]*[\w/]")
_SAYS_TICK = re.compile(r"(?<![a-z])ticks?(?![a-z])", re.IGNORECASE)
_FILE = re.compile(r"/(tmp|home|var|api)/.*|.*\.[a-z]+")


def _masked(text: str) -> str:
    return _VARYING.sub(ANY, text)


def _numbers_in(key: str) -> Iterator[tuple[Family, int]]:
    """Each way to read a key as one of a numbered family."""
    key = _masked(key) if len(key) <= _LONGEST_KEY else ""
    for match in islice(_NUMBER.finditer(key), _MOST_NUMBERS):
        digits = match[0]
        width = len(digits) if digits[0] == "0" else 0
        if int(digits):
            yield Family(key[: match.start()], width, key[match.end() :]), int(digits)


def is_spellable(family: Family) -> bool:
    """Whether `--key-template` takes it."""
    with suppress(ValueError):
        return ANY not in str(family) and parse_template(str(family)).family("") == family
    return False


def stem(key: str) -> str:
    """Its start, up to the first part that changes from key to key."""
    return _VARYING.split(key[:_LONGEST_KEY], maxsplit=1)[0]


class Shapes:
    """The families that keys fall into, wherever a number or a run id stands in them.

    It is made once for a namespace's keys, and then asked about any ledger.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self._numbered: dict[Family, set[int]] = {}
        self._stamped: dict[str, list[str]] = {}
        for key in keys:
            for family, number in _numbers_in(key):
                self._numbered.setdefault(family, set()).add(number)
            for stamp in _STAMP.findall(key, 0, _LONGEST_KEY):
                self._stamped.setdefault(stamp, []).append(key)
        self._join_padded()
        self._join_worded()
        # The digit of a name, as in h3, is the same in every key.
        self._numbered = {
            family: numbers
            for family, numbers in self._numbered.items()
            if len(numbers) > 1 or not family.head[-1:].isalpha() or family.head.lower().endswith("tick")
        }

    def _join_padded(self) -> None:
        """A number that fills its width shows no padding."""
        for family in [each for each in self._numbered if each.width]:
            plain = self._numbered.get(family._replace(width=0), set())
            if plain and min(plain) >= 10 ** (family.width - 1):
                self._numbered[family] |= self._numbered.pop(family._replace(width=0))

    def _join_worded(self) -> None:
        """Keys such as /log/31-fix-the-gate, which go on in words of their own, make one family."""
        by_head: dict[str, list[set[int]]] = {}
        for family, numbers in self._numbered.items():
            if family.tail:
                by_head.setdefault(family.head, []).append(numbers)
        for head, each in by_head.items():
            if len(joined := set[int]().union(*each)) > 2 * max(map(len, each)):
                self._numbered[Family(head, 0, ANY)] = joined

    def families(self, run_ids: Mapping[str, int]) -> dict[Family, set[int]]:
        """Each with the numbers that it has, or with the ticks of those of `run_ids` that it has."""
        found = dict(self._numbered)
        placed = set[str]()
        # The longest first, or a run's suffix would pass for the tail of a family.
        for run_id in sorted(run_ids, key=len, reverse=True):
            for key in self._stamped.get(stamp_of(run_id), ()):
                if key not in placed and (family := _run_family(key, run_id)):
                    found.setdefault(family, set()).add(run_ids[run_id])
                    placed.add(key)
        return found


def _run_family(key: str, run_id: str) -> Family | None:
    head, found, tail = key.partition(run_id)
    return Family(_masked(head), 0, _masked(tail), is_run=True) if found else None


class Coverage(NamedTuple):
    """How much of a ledger one family accounts for."""

    family: Family
    is_accepted: bool
    # Of its keys in the namespace.
    numbers: Collection[int]
    # The ledger's ticks that it has a record of, and the number of all.
    ticks: Set[int]
    of: int
    # The ticks whose own rows name their key in it. That is a hint, and never proof of a record.
    named: Set[int] = frozenset()
    # Whether the key policy knows it, as one that counts, one of misfiles, or one below a tick.
    is_filed: bool = False


class KeyDoubt(NamedTuple):
    """Why the keys that count seem not to be those of the project's narrations."""

    message: str
    # What would make the family count, if a template can spell it.
    flags: tuple[str, ...] = ()
    # Whether it rules out a verdict, or is only a warning.
    blocks: bool = True


def is_most(part: Sized, whole: Sized) -> bool:
    return 2 * len(part) > len(whole)


def says_tick(family: Family) -> bool:
    return _SAYS_TICK.search(family.head) is not None


def slug(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-")


def names_of(ledger: Ledger, events: Path | None, namespace: str | None = None) -> list[str]:
    """What the project calls itself: in its header, by its folder, and in its run ids.

    A guest puts its host's name before its own, as the folder shim is h3-shim in the namespace h3.
    """
    is_in_a_repo = events and events.parent.match(str(BOARD))
    names = [ledger.header.title if ledger.header else None]
    names += [events.absolute().parents[2].resolve().name] if events and is_in_a_repo else []
    names += [re.split(STAMP, row.run_id)[0] for row in ledger.run_rows[-1:]]
    own = [each for each in dict.fromkeys(map(slug, filter(None, names))) if each]
    host = slug(namespace or (ledger.header and ledger.header.namespace) or "")
    return own + [f"{host}-{each}" for each in own if host and not each.startswith(host)]


def mentions(ledger: Ledger) -> Iterator[tuple[int, str]]:
    """The keys that the rows of each tick name, in prose or in a field for that."""
    yield from ((claim.tick, claim.value) for claim in ledger.claims[-_TICKS_READ:] if not claim.is_id)
    for tick in islice(reversed(ledger.ticks), _TICKS_READ):
        for path in map(bytes.decode, _PATH.findall(b" ".join(ledger.ticks[tick]))):
            if ("tick" in path or project_named(path)) and not _FILE.fullmatch(path):
                yield tick, path


def named_families(ledger: Ledger, keys: Iterable[tuple[int, str]]) -> dict[Family, set[int]]:
    """Each with the ticks that name their own key in it."""
    named: dict[Family, set[int]] = {}
    for tick, key in keys:
        run_id = ledger.first_run_ids.get(tick)
        found = [family for family, number in _numbers_in(key) if number == tick][-1:]
        for family in filter(None, (*found, _run_family(key, run_id) if run_id else None)):
            named.setdefault(family, set()).add(tick)
    return named


def cover(
    ledger: Ledger, held: Mapping[Family, set[int]], named: Mapping[Family, Set[int]]
) -> list[Coverage]:
    """The families that bear on a ledger, the widest first. None is marked as accepted."""
    ticks, found = ledger.ran, []
    for family, numbers in ({each: set[int]() for each in named} | dict(held)).items():
        covered = numbers & ticks
        # Another series, such as that of a project's notes, mostly lies beyond a young ledger's ticks.
        is_chance = len(covered) < FEWEST and not (
            (len(covered) > 1 or is_most(covered, ticks))
            and is_most([each for each in numbers if each <= ledger.bounds[1]], numbers)
        )
        if family in named or not is_chance:
            found.append(
                Coverage(family, False, numbers, covered, len(ticks), named.get(family, frozenset()))
            )
    return sorted(found, key=lambda each: (-len(each.ticks | each.named), str(each.family)))


def learn(
    ledger: Ledger, policy: KeyPolicy, keys: Iterable[str], filings: Mapping[str, Filing]
) -> list[Coverage]:
    """The families of the keys that the policy has filed, and those that others or the ledger show."""
    ledger, accepted = ledger.with_runs, Fit.ACCEPTED
    filed: dict[tuple[Family, bool], list[int]] = {}
    for (family, fit), alike in groupby(filings.values(), key=itemgetter(1, 2)):
        filed.setdefault((family, fit is accepted), []).extend(map(itemgetter(0), alike))
    named = named_families(
        ledger,
        (
            (tick, key)
            for tick, key in mentions(ledger)
            if key not in ledger.named_keys.get(tick, ()) and not policy.is_foreign(key)
        ),
    )
    ticks = ledger.ran
    known = [
        Coverage(
            family, counts, each, ticks.intersection(each), len(ticks), named.get(family, frozenset()), True
        )
        for (family, counts), each in filed.items()
    ]
    known.sort(key=lambda each: (not each.is_accepted, -len(each.numbers), str(each.family)))
    has_wrong = not all(counts for _, counts in filed)
    wrong = [key for key, each in filings.items() if each.fit is not accepted] if has_wrong else []
    shapes = Shapes(chain(filterfalse(filings.__contains__, keys), wrong))
    learnt = [
        each._replace(is_accepted=not each.numbers and each.family in policy.accepted)
        for each in cover(ledger, shapes.families(ledger.run_ids), named)
        if (each.family, True) not in filed and (each.family, False) not in filed
    ]
    return known + learnt[:_MOST_LEARNT]


def doubt_about(
    project: Project, ledger: Ledger, families: Sequence[Coverage], *, narrated: Set[int], elsewhere: Set[int]
) -> KeyDoubt | None:
    """Why the gaps may be none.

    `narrated` has the ticks that the policy has found, and `elsewhere` the gaps that other keys may hold.
    """
    others = [each for each in families if not (each.is_accepted or project.ignores(_lead(each.family)))]
    names = {*names_of(ledger, project.events, project.namespace)}
    # A host's ledger may speak of its guest's ticks.
    names |= {project.name, *(() if project.namespace in names else _names_in_keys(families))}
    has_no_ticks = not (ledger.numbered or project.counts_runs)
    # A misfiled narration is copied, and what stands below a tick's key is none.
    unfiled = [each for each in others if each.family.width or not each.is_filed]
    views = [ledger] if ledger is ledger.with_runs else [ledger, ledger.with_runs]
    for view in views if others else ():
        ticks = (
            view.ran if project.from_tick == 1 else {each for each in view.ran if each >= project.from_tick}
        )
        found = narrated & ticks
        plain = _fits_the_ledger(project, names, others, ticks, found)
        if suspect := plain or filling_in(unfiled, ticks, found, {project.namespace, *names}):
            is_sure = bool(plain) or not found or _is_no_chance(suspect, found)
            # Stated keys settle which records count, and leave open only whether a gap is one.
            matters = not project.states_its_keys or not elsewhere.isdisjoint(suspect.ticks)
            blocks = has_no_ticks or (is_sure and matters)
            return _doubt(project, suspect, names, ticks, found)._replace(blocks=blocks)
    if has_no_ticks:
        return KeyDoubt(
            "the ledger has run ids and no tick numbers; give a --key-template with {run}, as in /runs/{run}"
        )
    return None


def _is_no_chance(filling: Coverage, narrated: Set[int]) -> bool:
    """A change of keys leaves one stretch of ticks. Scattered ones may be anything, unless the keys say."""
    stretch = range(min(filling.ticks), max(filling.ticks))
    is_a_change = 10 * sum(tick in stretch for tick in narrated) <= len(filling.ticks)
    return len(filling.ticks) >= FEWEST and (is_a_change or says_tick(filling.family))


def _names_in_keys(families: Sequence[Coverage]) -> list[str]:
    """The project in whose family the ticks most often name their own key."""
    best = max(families, key=lambda each: (len(each.named), each.is_accepted), default=None)
    name = project_named(best.family.head) if best and len(best.named) >= FEWEST else None
    return [name] if name else []


def _fits_the_ledger(
    project: Project, names: Set[str], others: Sequence[Coverage], ticks: Set[int], narrated: Set[int]
) -> Coverage | None:
    """A family that accounts for most ticks, or that has the project's own name."""
    shown = {each.family: (each.ticks | each.named) & ticks for each in others}
    widest = sorted(others, key=lambda each: (not has_name(each.family, names), -len(shown[each.family])))
    for each in widest:
        # A family with the project's own name outweighs the namespace's keys, which may be its host's.
        is_own = has_name(each.family, names - {project.namespace})
        if is_most(shown[each.family], ticks) and (is_own or not is_most(narrated, ticks)):
            return each
    real = [each for each in widest if len(shown[each.family]) >= FEWEST]
    # However little a guest has narrated, its gaps are not its host's.
    for each in real:
        is_own = project_named(each.family.head) in names - {project.namespace}
        if is_own and says_tick(each.family) and not each.is_filed:
            return each
    together = set[int]().union(*(shown[each.family] for each in real))
    return real[0] if is_most(together, ticks) and not is_most(narrated, ticks) else None


def filling_in(
    families: Iterable[Coverage], ticks: Set[int], narrated: Set[int], names: Set[str]
) -> Coverage | None:
    """A family that has records just where the counted ones are missing.

    A sibling's runs alongside them, or has another project's name.
    """
    for each in families:
        covered = each.ticks & ticks
        fewest = 2 if says_tick(each.family) else FEWEST
        is_apart = len(covered) >= fewest and 10 * len(covered & narrated) <= len(covered)
        if is_apart and project_named(each.family.head) in (None, *names):
            return each
    return None


def has_name(family: Family, names: Collection[str]) -> bool:
    return any(part in names for part in family.head.split("/"))


def _doubt(
    project: Project, suspect: Coverage, names: Set[str], ticks: Set[int], narrated: Set[int]
) -> KeyDoubt:
    family, held = suspect.family, suspect.ticks & ticks
    named, total = len(suspect.named & ticks), counted(len(ticks), "tick")
    if len(held) >= named:
        said = f"{len(held):,} of {total} have a record under {family}"
    else:
        said = f"the ledger names a key like {family} in {named:,} of {total}"
    said += f", but these keys do not count as narrations, and those that do cover {len(narrated):,}"
    # Keys with a guest's name replace the default ones, which are its host's.
    is_own = has_name(family, names - {project.namespace}) and not project.states_its_keys
    flags = _flags_for(family, "--accept" if narrated and not is_own else "--key-template")
    return KeyDoubt(f"{said}; {advice(project, family, flags)}", flags)


def find_elsewhere(
    project: Project,
    evidence: TickEvidence,
    policy: KeyPolicy,
    filings: Mapping[str, Filing],
    *,
    gaps: Set[int],
    narrated: Set[int],
    is_real: Callable[[int], bool],
) -> dict[int, Family]:
    """By gap, the family that may hold its narration.

    `is_real` is false for a tick of `narrated` that has only a backfill, which shows nothing of where the
    project itself narrates. It reads the tick's records, so it is asked only about the ticks that matter.
    """
    ledger = evidence.ledger.with_runs
    # A narration that was deleted, or is still in the outbox, must not be rebuilt either.
    entries = (*evidence.unfinished, *evidence.finished.standing)
    keys, below = [], dict[Family, set[int]]()
    unfiled = filterfalse(filings.__contains__, evidence.keys)
    wrong = (key for key, filing in filings.items() if filing.fit is Fit.WRONG)
    for key in {*unfiled, *wrong, *evidence.served.deleted, *(entry.key for entry in entries)}:
        filing = filings.get(key) or policy.locate(key)
        if filing and filing.fit is not Fit.WRONG:
            continue
        if project.ignores(key) or policy.is_foreign(key) or project.is_timed(key, policy):
            continue
        if filing and filing.family.tail:
            below.setdefault(filing.family._replace(tail=_masked(filing.family.tail)), set()).add(filing.tick)
        else:
            keys.append(key)

    found = dict(_by_name(ledger, sorted(keys), gaps))
    held = _by_time(project, evidence, policy, keys) | Shapes(keys).families(ledger.run_ids)
    # The ticks that matter are the first, the last, and the ticks that another family has too.
    in_order = sorted(narrated)
    ends = (tick for each in (in_order, reversed(in_order)) for tick in islice(filter(is_real, each), 1))
    narrated = {*ends, *filter(is_real, narrated & set[int]().union(*held.values(), *below.values()))}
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
    if ticks := {name: tick for tick in gaps for row in ledger.events(tick) for name in run_names(row)}:
        for key in keys:
            for name in ticks.keys() & key.split("/"):
                yield ticks[name], Family(key.partition(name)[0], 0, ANY)


def _by_time(
    project: Project, evidence: TickEvidence, policy: KeyPolicy, keys: Collection[str]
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


def _flags_for(family: Family, flag: str) -> tuple[str, ...]:
    return (
        (flag, str(family)) if is_spellable(family) else ("--match", "time", "--key-prefix", _start(family))
    )


def advice(project: Project, family: Family, flags: tuple[str, ...] = (), *, otherwise: str = "") -> str:
    """How an operator settles whether a family holds the project's narrations.

    `otherwise` is the way out if no prefix tells its keys from those that count.
    """
    counting = shlex.join(flags or _flags_for(family, "--accept"))
    prefix = _lead(family).partition(ANY)[0]
    own = [*map(_lead, project.key_policy().accepted), project.key_prefix or ""]
    if not any(each.startswith(prefix) for each in own):
        otherwise = f"give {shlex.join(['--ignore-prefix', prefix])}"
    if_not = f", and if not, {otherwise}" if otherwise else ""
    return f"if such keys hold this project's narrations, give {counting}{if_not}"


def _lead(family: Family) -> str:
    """How its keys begin. The zero tells /tick/007 from /tick/7."""
    return f"{family.head}0" if family.width else family.head


def _start(family: Family) -> str:
    return family.head.partition(ANY)[0]
