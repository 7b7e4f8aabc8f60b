"""Finds the repositories below some folders, and the project that each is. It only reads."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.inventory import Inventory
from proxy.duckbrain.reads import ReadFailed, Reads
from proxy.duckbrain.store import read_store
from proxy.duckbrain.write import checked_namespace, well_formed
from proxy.health.words import printable
from proxy.reconcile.evidence import Progress
from proxy.reconcile.files import read_contents
from proxy.reconcile.inference import Holdings, Repository, Setup, Unsettled, infer
from proxy.reconcile.ledger import LedgerError, read_ledger
from proxy.reconcile.owners import KeysShared
from proxy.reconcile.project import as_fleet, ledger_of
from proxy.recovery.stores import Stores

_SKIPPED = ("node_modules", "__pycache__")


@dataclass
class Found:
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
) -> list[Found]:
    """`folders` are repositories, and `reads` takes a namespace. Raises `NoVerdict` if DuckBrain is down."""
    found = [Found(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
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
                if setup.strength[0]:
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
        contents = await read_contents(namespace, self._reads(namespace), found)
        served, stored = contents.served, contents.found
        if root := self._store and await self._stores.first(self._store):
            stored = await asyncio.to_thread(read_store, root / namespace)
        return replace(served, live=stored.live | served.live) if stored else served


def _settle_disputes(found: Sequence[Found]) -> None:
    """Of two projects that fit the same keys, the better claim stands. With equal ones, neither does."""
    while setups := {each.name: (each, each.setup) for each in found if each.setup}:
        try:
            as_fleet([setup.project for _, setup in setups.values()])
            return
        except KeysShared as dispute:
            rivals = [setups[name] for name in dispute.projects]
        for (each, setup), (other, its) in (rivals, rivals[::-1]):
            if setup.strength[:2] <= its.strength[:2]:
                each.setup, each.namespace = None, setup.project.namespace
                each.reasons = [f"{setup.evidence}, but those keys fit {other.name!r} at least as well"]
