"""Finds the repositories below some folders, and works out each project's settings. It only reads.

`discover` tries the namespaces that a repository may have. In each, `infer` looks for the families of keys
that cover most of the ledger's ticks, or else for a prefix whose records fit the ticks by time.

What always holds: a project gets settings only on evidence. One whose keys are unclear, or fit another
project as well, is left to the operator, since wrong settings would have `--apply` double its narrations.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.index import read_store
from proxy.duckbrain.reads import Inventory, ReadFailed, Reads
from proxy.duckbrain.write import Refusal, checked_namespace
from proxy.reconcile.evidence import Progress, read_namespace
from proxy.reconcile.families import (
    FEWEST,
    Coverage,
    Shapes,
    cover,
    filling_in,
    has_name,
    is_most,
    is_spellable,
    mentions,
    named_families,
    names_of,
    slug,
    stem,
)
from proxy.reconcile.keys import Family, KeysShared, Template, accepted_families, parse_prefix, project_named
from proxy.reconcile.ledger import Ledger, LedgerError, read_ledger
from proxy.reconcile.project import Project, as_fleet, ledger_of
from proxy.reconcile.timeline import place
from proxy.recovery.evidence import Stores
from proxy.text import counted, printable, well_formed

# A family with a record of one of the last few ticks is still in use.
_LATELY = 5
_MOST_PREFIXES = 5
_SKIPPED = ("node_modules", "__pycache__")


class Unsettled(Exception):
    """The evidence does not show how the project narrates. The message says what it does show."""


class Setup(NamedTuple):
    """A project's settings, and in words the evidence for them."""

    project: Project
    evidence: str
    # How good its claim to these keys is: 2 if the keys or the ledger tie them to it, 1 if only the namespace
    # has its name, and 0 if nothing but the numbers or the times fit.
    strength: int
    # The number of ticks that have a record.
    covered: int


class Holdings:
    """What is kept of a namespace's listing."""

    def __init__(self, namespace: str, inventory: Inventory) -> None:
        self.namespace = namespace
        # Both by the project that the keys name, so that none pays for the keys of all its siblings.
        keys: dict[str | None, list[str]] = {}
        for key in chain(inventory.live, inventory.deleted):
            keys.setdefault(project_named(key), []).append(key)
        self.shapes = {owner: Shapes(each) for owner, each in keys.items()}
        # When the records were written, by the stem of their keys.
        self.times: dict[str | None, dict[str, list[float]]] = {}
        for key, records in inventory.live.items():
            times = self.times.setdefault(project_named(key), {}).setdefault(stem(key), [])
            times += filter(None, (record.time for record in records))


class Repository:
    """What a ledger says of its own project: its names, and the keys that its rows mention."""

    def __init__(self, folder: Path, name: str, ledger: Ledger) -> None:
        self.folder, self.name, self.ledger = folder, name, ledger
        said = list(mentions(ledger.with_runs))
        self.named = named_families(ledger.with_runs, said)
        self.stems = {stem(key) for _, key in said}
        # A ledger speaks of other projects' keys too, but most of its own.
        owners = Counter(filter(None, (project_named(key) for _, key in said))).most_common(1)
        self.names = list(
            dict.fromkeys([*names_of(ledger, ledger_of(folder)), *(each for each, _ in owners)])
        )

    @cached_property
    def namespaces(self) -> list[str]:
        """Those that it may have, the likeliest first. A header can be absent, or wrong."""
        stated = self.ledger.header and self.ledger.header.namespace
        found = [*((stated, slug(stated)) if stated else ()), *self.names, self.folder.name]
        return [each for each in dict.fromkeys(found) if each]


def infer(repo: Repository, holdings: Holdings) -> Setup:
    """Raises `Unsettled`."""
    with suppress(Unsettled):
        return _infer(repo, holdings, {None, holdings.namespace, *repo.names})
    return _infer(repo, holdings, holdings.shapes)


def _infer(repo: Repository, holdings: Holdings, owners: Iterable[str | None]) -> Setup:
    """From the keys that name one of `owners`."""
    ledger, held = repo.ledger.with_runs, dict[Family, set[int]]()
    for shapes in filter(None, map(holdings.shapes.get, owners)):
        held |= shapes.families(ledger.run_ids)
    families = cover(ledger, held, repo.named)
    own = [each for each in families if each.ticks and _may_own(repo, holdings, each)]
    # Keys with a guest's name in them are its own, and the namespace's bare keys are then its host's.
    is_named = _has_named_keys(repo, holdings) or any(has_name(each.family, repo.names) for each in own)
    if is_named and holdings.namespace not in repo.names:
        own = [each for each in own if _is_shown(repo, each)]
    chosen = _choose(repo, holdings.namespace, [each for each in own if is_spellable(each.family)])
    covered = set[int]().union(*(each.ticks for each in chosen))
    ticks = (ledger if any(each.family.is_run for each in chosen) else repo.ledger).ran
    if is_most(covered & ticks, ticks):
        # A config that leaves narrations out would give no verdict.
        others = (each for each in families if not _is_below(each, chosen))
        if other := filling_in(others, ticks, covered, {holdings.namespace, *repo.names}):
            raise Unsettled(
                f"most ticks have a record under {chosen[0].family}, and it is unclear "
                f"whether {other.family} holds the narrations of others"
            )
        return _by_key(repo, holdings.namespace, chosen, covered & ticks, ticks)
    if setup := max(_by_time(repo, holdings), key=lambda each: (each.strength, each.covered), default=None):
        return setup
    if not (widest := [each for each in chosen or families if each.ticks]):
        raise Unsettled("no record fits its ticks, by key or by time")
    family, count = widest[0].family, len(widest[0].ticks)
    if not chosen and is_most(widest[0].ticks, ticks):
        why = (
            "a key_template cannot express those keys"
            if widest[0] in own
            else "nothing shows that it is this project's"
        )
        raise Unsettled(f"{family} covers {count:,} of {counted(len(ticks), 'tick')}, but {why}")
    raise Unsettled(
        f"the keys that fit best, {family}, cover only {count:,} of {counted(len(ticks), 'tick')}"
    )


def _is_shown(repo: Repository, each: Coverage) -> bool:
    """Whether more than its numbers ties a family to the project. A ledger may name a sibling's key once."""
    return each.family.is_run or has_name(each.family, repo.names) or len(each.named) >= FEWEST


def _has_named_keys(repo: Repository, holdings: Holdings) -> bool:
    return any(name in holdings.times for name in repo.names)


def _may_own(repo: Repository, holdings: Holdings, each: Coverage) -> bool:
    """The numbers of one project's ticks are often another's too, and those of notes or issues."""
    family, namespace = each.family, holdings.namespace
    is_of_ticks = "tick" in f"{family.head}{family.tail}".lower() or len(each.named) > 0 or family.is_run
    last = max(repo.ledger.last_number, repo.ledger.header.ticks_total if repo.ledger.header else 0)
    if not is_of_ticks and (len(each.ticks) < FEWEST or max(each.numbers) > last + 1):
        return False
    is_at_home = namespace in repo.namespaces and project_named(family.head) in (None, namespace)
    return is_at_home or _is_shown(repo, each)


def _choose(repo: Repository, namespace: str, families: Sequence[Coverage]) -> list[Coverage]:
    """The likeliest family, and those that have the ticks which it lacks."""
    usual = accepted_families(namespace, None, ())

    def likelihood(each: Coverage) -> tuple[int, ...]:
        is_of_ticks = bool(each.named) or each.family.is_run or "tick" in each.family.head
        is_likely = each.family in usual or _is_shown(repo, each)
        is_real = len(each.ticks) >= FEWEST and (each.family in usual or not _is_below(each, families))
        return is_real, is_of_ticks, is_likely, len(each.ticks), -len(each.family.tail)

    chosen, covered = list[Coverage](), set[int]()
    for each in sorted(families, key=likelihood, reverse=True):
        new = each.ticks - covered
        # One that runs beside the others would hide their gaps.
        takes_over = len(new) >= FEWEST and is_most(new, each.ticks) and not _is_below(each, chosen)
        if not chosen or takes_over or (new and (each.family in usual or len(each.named) >= FEWEST)):
            chosen.append(each)
            covered |= new
    return chosen


def _is_below(each: Coverage, others: Sequence[Coverage]) -> bool:
    """As /tick/N/summary is below /tick/N."""
    bare = each.family._replace(tail="")
    is_deeper = each.family.tail.startswith("/")
    return is_deeper and any(one.family == bare and len(one.ticks) >= FEWEST for one in others)


def _project(repo: Repository, namespace: str) -> Project:
    first = repo.ledger.numbered[0][0] if repo.ledger.numbered else 1
    alias = None if repo.name == namespace else repo.name
    return Project(namespace, ledger_of(repo.folder), from_tick=first if first < 10**9 else 1, alias=alias)


def _by_key(
    repo: Repository, namespace: str, chosen: list[Coverage], covered: set[int], ticks: set[int]
) -> Setup:
    current, *earlier = sorted(chosen, key=lambda each: max(each.ticks), reverse=True)
    lately = sorted(ticks)[-_LATELY:][0]

    def accepted(each: Coverage) -> Template:
        template, last = _template(each.family), max(each.ticks)
        if each.family.is_run != current.family.is_run:
            # Each is alone in spelling its kind of tick, so it must reach the gaps among them too.
            numbered = range(1, max(repo.ledger.last_number, last) + 1)
            return template._replace(ticks=numbered) if current.family.is_run else template
        is_in_use = last >= lately and last > min(current.ticks)
        return template._replace(ticks=range(min(each.ticks), template.ticks.stop if is_in_use else last + 1))

    project = _project(repo, namespace)._replace(
        key_template=_template(current.family), accept=tuple(map(accepted, earlier))
    )
    shares = ", ".join(f"{len(each.ticks):,} under {each.family}" for each in (current, *earlier))
    evidence = f"{len(covered):,} of {counted(len(ticks), 'tick')}"
    evidence += f": {shares}" if earlier else f" under {current.family}"
    if runs := len(repo.ledger.with_runs.ran - ticks):
        evidence += f"; {counted(runs, 'run')} with no number and no record"
    is_shown = any(_is_shown(repo, each) for each in chosen)
    return Setup(project, evidence, 2 if is_shown else int(namespace in repo.names), len(covered))


def _template(family: Family) -> Template:
    return Template(family.head, family.width, family.tail, is_run=family.is_run)


def _by_time(repo: Repository, holdings: Holdings) -> Iterator[Setup]:
    ledger, namespace = repo.ledger.with_runs, holdings.namespace
    ticks = ledger.ran
    is_at_home = namespace in repo.namespaces and (
        namespace in repo.names or not _has_named_keys(repo, holdings)
    )
    stems = {
        prefix: times
        for owner in (*repo.names, None, namespace)
        for prefix, times in holdings.times.get(owner, {}).items()
        if owner in repo.names or is_at_home or prefix in repo.stems
    }
    # A key that is rewritten far more often than ticks run has a record near any time at all.
    fitting = [
        each for each, times in stems.items() if is_most(times, ticks) and len(times) <= 3 * _ever(ledger)
    ]
    for prefix in sorted(fitting, key=lambda each: each not in repo.stems)[:_MOST_PREFIXES]:
        times = sorted(at for each, more in stems.items() if each.startswith(prefix) for at in more)
        with suppress(NoVerdict, ValueError):
            found = place(ledger, times)
            covered = ticks.intersection(map(found.timeline.tick_at, times))
            if is_most(covered, ticks) and prefix != "/":
                project = _project(repo, namespace)._replace(
                    key_prefix=parse_prefix(prefix), timezone=found.inferred_zone
                )
                evidence = f"{len(covered):,} of {counted(len(ticks), 'tick')} by time, under {prefix}"
                is_shown = project_named(prefix) in repo.names or prefix in repo.stems
                yield Setup(project, evidence, 2 if is_shown else 0, len(covered))


def _ever(ledger: Ledger) -> int:
    """How many ticks the project has run, those before its ledger begins included."""
    return max(len(ledger.ticks), ledger.last_number)


@dataclass
class FoundProject:
    """A repository, and what could be worked out about it."""

    folder: Path
    name: str
    # None if it could not be settled.
    setup: Setup | None = None
    # The likeliest, for one that was not settled, and what stood in the way.
    namespace: str | None = None
    reasons: list[str] = field(default_factory=list)


def find_repositories(folders: Iterable[Path], *, progress: Progress = lambda _: None) -> list[Path]:
    """Those with a ledger, each once however it is reached. Hidden folders are not searched."""
    found, seen = [], set[str]()
    for top in folders:
        for folder, below, _ in os.walk(os.path.abspath(top), followlinks=True):  # noqa: PTH100
            is_new = (real := os.path.realpath(folder)) not in seen
            seen.add(real)
            below[:] = sorted(each for each in below if is_new and each[0] != "." and each not in _SKIPPED)
            if is_new and os.path.isfile(ledger_of(Path(folder))):  # noqa: PTH113 - it never raises
                found.append(Path(folder))
            progress(f"searching: {len(found):,} ledgers in {len(seen):,} folders")
    return found


async def discover(
    folders: Sequence[Path],
    reads: Callable[[str], Reads],
    *,
    store: Path | None = None,
    progress: Progress = lambda _: None,
) -> list[FoundProject]:
    """`folders` are repositories, and `reads` takes a namespace. Raises `NoVerdict` if DuckBrain is down."""
    found = [FoundProject(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    namespaces, open_ones = _Namespaces(reads, store), []
    for number, each in enumerate(found, start=1):
        progress(f"{number:,} of {len(found):,}, {each.name}")
        try:
            if well_formed(str(each.folder)) != str(each.folder):
                raise LedgerError("its path is not UTF-8, so a config file cannot hold it")
            ledger = await asyncio.to_thread(read_ledger, ledger_of(each.folder))
        except LedgerError as error:
            each.reasons.append(str(error))
            continue
        repo = Repository(each.folder, each.name, ledger)
        likely = list(filter(_is_namespace, repo.namespaces))
        each.setup, each.reasons = await namespaces.settle(repo, likely)
        if not each.setup:
            each.namespace = next(filter(namespaces.exists, likely), likely[0] if likely else None)
            open_ones.append((each, repo))
    # A project may be a guest in a namespace that only its host's ledger has led to.
    for each, repo in open_ones:
        progress(f"looking for {each.name} in the other namespaces")
        each.setup, _ = await namespaces.settle(repo, namespaces.having(repo.names) or ["default"])
    _settle_disputes(found)
    return found


def _names(folders: Sequence[Path]) -> Iterator[str]:
    """Each folder's own, with its parent's where two are alike, and with a number if they still are."""
    counts, taken = Counter(each.name for each in folders), set[str]()
    for folder in folders:
        plain = folder.name if counts[folder.name] == 1 else f"{folder.parent.name}-{folder.name}"
        name = plain = printable(plain)[:150].strip() or "project"
        number = 1
        while name in taken:
            name = f"{plain}-{(number := number + 1)}"
        taken.add(name)
        yield name


def _is_namespace(name: str) -> bool:
    with suppress(Refusal):
        return name.isprintable() and checked_namespace(name) == name.strip()
    return False


class _Namespaces:
    """Lists each once."""

    def __init__(self, reads: Callable[[str], Reads], store: Path | None) -> None:
        self._reads = reads
        self._store = store
        self._stores = Stores.beside(None, reads)
        # None for one that does not exist, and the cause for one that cannot be read.
        self._listed: dict[str, Holdings | str | None] = {}

    def exists(self, namespace: str) -> bool:
        return isinstance(self._listed.get(namespace), Holdings)

    def having(self, names: Sequence[str]) -> list[str]:
        """Those listed so far that have keys with one of these projects' names."""
        listed = (each for each in self._listed.values() if isinstance(each, Holdings))
        return [each.namespace for each in listed if any(name in each.times for name in names)]

    async def settle(self, repo: Repository, likely: Sequence[str]) -> tuple[Setup | None, list[str]]:
        """The project in the first namespace that fits, or else why none does."""
        reasons, absent, weak = [], [], None
        for namespace in likely:
            holdings = await self._holdings(namespace)
            if holdings is None:
                absent.append(repr(namespace))
            elif isinstance(holdings, str):
                reasons.append(f"{namespace!r} cannot be read: {holdings}")
            else:
                try:
                    setup = infer(repo, holdings)
                except Unsettled as why:
                    reasons.append(f"in {namespace!r}, {why}")
                    continue
                if setup.strength:
                    return setup, []
                # A wrong header can name a namespace whose host has the same numbers.
                weak = weak or setup
        if absent:
            reasons.append(f"DuckBrain has no namespace {' or '.join(absent)}")
        return weak, reasons

    async def _holdings(self, namespace: str) -> Holdings | str | None:
        if namespace not in self._listed:
            try:
                with or_no_verdict():
                    inventory = await self._inventory(namespace)
                self._listed[namespace] = Holdings(namespace, inventory) if inventory.exists else None
            except NoVerdict as error:
                cause = error.__cause__
                if not isinstance(cause, ReadFailed) or cause.status in (401, 502, 503, 504):
                    raise  # every other namespace would fail alike
                self._listed[namespace] = str(error)
        return self._listed[namespace]

    async def _inventory(self, namespace: str) -> Inventory:
        """With the records that only the store has, since a census counts those too."""
        found = [] if self._store else await self._stores.found(namespace)
        served, stored, _ = await read_namespace(namespace, self._reads(namespace), found, lambda _: None)
        if root := self._store and await self._stores.first(self._store):
            stored = await asyncio.to_thread(read_store, root / namespace)
        return replace(served, live=stored.live | served.live) if stored else served


def _settle_disputes(found: Sequence[FoundProject]) -> None:
    """Of two projects that fit the same keys, the better claim stands. With equal ones, neither does."""
    while setups := {each.name: (each, each.setup) for each in found if each.setup}:
        try:
            as_fleet([setup.project for _, setup in setups.values()])
            return
        except KeysShared as dispute:
            rivals = [setups[name] for name in dispute.projects]
        for (each, setup), (other, its) in (rivals, rivals[::-1]):
            if setup.strength <= its.strength:
                each.setup, each.namespace = None, setup.project.namespace
                each.reasons = [f"{setup.evidence}, but those keys fit {other.name!r} at least as well"]
