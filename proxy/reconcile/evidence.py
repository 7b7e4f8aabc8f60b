"""Reads what a census goes by: the ledger, the outbox, DuckBrain's store and its listing.

What always holds:

- They are read in that order. A narration moves from the ledger through the outbox to DuckBrain, so it is
  found somewhere, wherever it is on its way.
- The evidence is complete, or there is none: whatever cannot be read raises `NoVerdict`.
- A namespace is listed once, however many projects share it.
- Nothing is written, and no outbox is made.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from outbox.audit import Finished, Narrations
from outbox.entry import Entry
from outbox.reader import NoOutbox, read_only
from proxy.duckbrain.address import Address, is_same_server
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import StoreError, root_of
from proxy.duckbrain.index import Place, Stored, read_index, read_store
from proxy.duckbrain.reads import Columns, Emptied, Inventory, Reads, take_inventory
from proxy.duckbrain.replies import Record
from proxy.reconcile.ledger import Ledger, LedgerError, read_ledger
from proxy.reconcile.project import Project

T = TypeVar("T")
Progress = Callable[[str], None]


class Moment(NamedTuple):
    """It can be held against times of day, although the wall clock may be set in between."""

    time: float
    monotonic: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), time.monotonic())

    @property
    def offset(self) -> float:
        """It changes only when the wall clock is set, or the host is suspended or started anew."""
        return self.time - self.monotonic

    def elapsed(self) -> float:
        return time.monotonic() - self.monotonic

    def earliest(self) -> float:
        """Whatever has been dated since this moment has this time of day or a later one."""
        return min(self.time, time.time() - self.elapsed())


@dataclass
class TickEvidence:
    ledger: Ledger
    served: Inventory
    # Gives the namespace's attribute columns. That takes long, and only a backfill needs them.
    columns: Callable[[], Columns]
    # Just after the ledger was read, and before the outbox and DuckBrain were.
    began: Moment
    stored: Stored | None = None
    # The namespace's open and parked entries, and the finished ones that may explain a missing record.
    unfinished: list[Entry] = field(default_factory=list)
    finished: Finished = field(default_factory=Finished)
    warnings: list[str] = field(default_factory=list)
    # The live keys, less those of the other projects in the namespace. None for all.
    own_keys: Collection[str] | None = None
    outbox: "LocalOutbox | None" = None

    def shows_loss(self, namespace: str, unserved: Iterable[str]) -> bool:
        """Whether the outbox knows of a loss, or has a record of a missing namespace or under these keys."""
        before = self.began.earliest()

        def ask(narrations: Narrations) -> bool:
            records = narrations.records
            newest = None if self.served.exists else records.newest(namespace)
            held = (each for key in unserved for each in records.standing_under(namespace, key))
            # The listing need not have a record that came after it began.
            return records.has_missing(namespace) or any(
                each and each.known_at < before for each in chain([newest], held)
            )

        return self.outbox is not None and self.outbox.ask(ask, False)

    @property
    def on_disk(self) -> dict[str, list[Record]]:
        """The store's live records by key, or none without a store."""
        return self.stored.live if self.stored else {}

    @property
    def keys(self) -> Collection[str]:
        if self.own_keys is not None:
            return self.own_keys
        return self.served.live | self.stored.live if self.stored else self.served.live


@dataclass(frozen=True)
class LocalOutbox:
    """An outbox that is only read. It holds nothing if it is absent, or belongs to another `upstream`."""

    path: Path
    upstream: Address | None = None

    def ask(self, question: Callable[[Narrations], T], otherwise: T) -> T:
        """Creates nothing."""
        try:
            with read_only(self.path) as queries, queries.snapshot():
                bound = queries.setting("upstream")
                if self.upstream and bound and not is_same_server(bound, str(self.upstream)):
                    return otherwise
                return question(queries.narrations)
        except NoOutbox:
            return otherwise

    def unfinished(self, namespace: str) -> list[Entry]:
        return self.ask(lambda narrations: narrations.unfinished(namespace), [])

    def emptied(self, namespace: str) -> Emptied:
        """For `Reads`."""
        return lambda keys: asyncio.to_thread(self.ask, lambda each: each.saw_emptied(namespace, keys), False)


class NamespaceReader:
    """The evidence about one namespace, read once for all the projects that share it."""

    def __init__(self, projects: Sequence[Project]) -> None:
        self._projects = projects
        self._ledgers: dict[str, Ledger | LedgerError] = {}
        # By the folder that a project was given.
        self._stores: dict[Path, Stored | None] = {}
        # That of the first project, with the store that was found.
        self._first: TickEvidence | None = None
        # For each store, the live keys by owner. Those of nobody are under None.
        self._keys: dict[Path | None, dict[str | None, list[str]]] = {}

    async def evidence(
        self, project: Project, reads: Reads, outbox: LocalOutbox, found: Sequence[Path], progress: Progress
    ) -> TickEvidence:
        """Raises `NoVerdict`. `progress` may be called on another thread.

        `found` are the folders that may be the store, for the projects that are given none.
        """
        namespace, ledger = project.namespace, await self._ledger(project, progress)
        with or_no_verdict():
            began = Moment.now()
            unfinished = [] if self._first else await asyncio.to_thread(outbox.unfinished, namespace)
            if project.store and project.store not in self._stores:
                read = partial(read_store, root_of(project.store) / namespace, progress=progress)
                self._stores[project.store] = await asyncio.to_thread(read)
            if not self._first:
                served, stored, unused = await read_namespace(namespace, reads, found, progress)
                finished = await asyncio.to_thread(self._finished, outbox, served, began)
                columns = cache(partial(Columns, served))
                self._first = TickEvidence(
                    ledger, served, columns, began, stored, unfinished, finished, unused, outbox=outbox
                )
            evidence = replace(self._first, ledger=ledger)
            if project.store:
                evidence.stored, evidence.warnings = self._stores[project.store], []
                if not evidence.stored:
                    lack = f"the store has no folder {root_of(project.store) / namespace}"
                    if evidence.served.exists:
                        raise NoVerdict(f"{lack}, though DuckBrain serves that namespace; check --store")
                    evidence.warnings.append(f"{lack}, so it was not used")
        evidence.own_keys = self._own_keys(project, evidence)
        return evidence

    async def _ledger(self, project: Project, progress: Progress) -> Ledger:
        """All are read at the first call, since each must be older than the listing."""
        for each in () if self._ledgers else self._projects:
            progress("reading the ledger")
            try:
                self._ledgers[each.name] = await asyncio.to_thread(ledger_for, each)
            except LedgerError as error:
                self._ledgers[each.name] = error
        if isinstance(ledger := self._ledgers[project.name], LedgerError):
            raise ledger
        return ledger

    def _finished(self, outbox: LocalOutbox, served: Inventory, began: Moment) -> Finished:
        """Under a key that has a record, an entry matters only to a project that goes by time."""
        prefixes = tuple(each.key_prefix for each in self._projects if each.key_prefix)
        question = partial(
            Narrations.finished,
            namespace=self._projects[0].namespace,
            is_wanted=lambda key: key not in served.live or key.startswith(prefixes),
            before=began.earliest(),
        )
        return outbox.ask(question, Finished())

    def _own_keys(self, project: Project, evidence: TickEvidence) -> list[str] | None:
        """Sorted out once, or each project would pay for the keys of all."""
        if project.owners is None:
            return None
        if (by_owner := self._keys.get(project.store)) is None:
            by_owner = self._keys[project.store] = {}
            for key in evidence.keys:
                owners = project.owners.of(key)
                for owner in (None,) if owners is None else owners:
                    by_owner.setdefault(owner, []).append(key)
        return by_owner.get(project.name, []) + by_owner.get(None, [])


def ledger_for(project: Project) -> Ledger:
    """Raises `LedgerError`."""
    if project.events is None:
        raise LedgerError("no ledger was given; give --events FILE or --repo DIR")
    ledger = read_ledger(project.events)
    return ledger.with_runs if project.counts_runs else ledger


async def read_namespace(
    namespace: str, reads: Reads, roots: Sequence[Path], progress: Progress
) -> tuple[Inventory, Stored | None, list[str]]:
    """Gives the listing, the first of `roots` that agrees with it, and why each before that one does not.

    A tick whose record is only in the store is no gap, so a stale copy of the store would hide gaps. A folder
    that was merely found is therefore used only if DuckBrain serves just what it would from those files.
    """
    # The files come first, or a record that is written between the two reads would pass for unserved.
    candidates, unused = [], []
    for root in roots:
        try:
            candidates.append(await asyncio.to_thread(read_store, root / namespace, progress=progress))
        except StoreError as error:
            unused.append(f"{error}, so it was not used")
    served = await take_inventory(reads, progress=progress)
    for stored in filter(None, candidates):
        if not (why := await asyncio.to_thread(_disagreement, stored, served)):
            return served, stored, unused
        unused.append(f"{why}, so it was not used; if it is DuckBrain's store, give --store")
    return served, None, unused


def _disagreement(stored: Stored, served: Inventory) -> str | None:
    on_disk, listed = _ids(stored.live.values()), _ids(served.live.values())
    if on_disk - stored.compacted == listed:
        return None
    # Read again, since a record may have been written or deleted during the listing.
    try:
        now = read_index(stored.folder).records
    except StoreError as error:
        return str(error)
    if any(each not in now for each in listed):
        return f"{stored.folder} lacks records that DuckBrain serves"
    if any(each in now and now[each].place is Place.LIVE for each in on_disk - listed):
        return f"{stored.folder} has records that DuckBrain does not serve"
    return None


def _ids(by_key: Iterable[list[Record]]) -> set[str]:
    return {record.id for records in by_key for record in records}
