"""Gathers the evidence about one namespace: what DuckBrain serves, and what its store holds.

DuckBrain is read first and its files afterwards, so the files must hold every record that was served. A
folder that doesn't is a copy or another server's, and would lack the tombstones too.

With the store, one bounded listing is enough. If that is not the whole namespace, the files say what
DuckBrain serves, once reads of the newest records have shown that it reads these very files.

A folder that an operator gives is the store. One that `Stores` merely finds counts only once it is *proven*:
it holds a record that this DuckBrain serves, or that the outbox knows. The outbox remembers such a folder,
because nothing could prove it once its files are gone.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from outbox.edits import Edits
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.store import Outbox
from proxy.duckbrain import files
from proxy.duckbrain.address import REMEMBERED
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import StoreError, data_files, has_expired, partition_of
from proxy.duckbrain.index import Index, Place, Sighting, blocks, read_index, seen_of
from proxy.duckbrain.reads import ListingPage, Namespaces, ReadFailed, Reads
from proxy.duckbrain.replies import Record
from proxy.tasks import monotonic

T = TypeVar("T")
Breathe = Callable[[], None]

# Seconds of work between two rests. Python runs one thread at a time, so a live write may wait that long.
_SPELL = 0.001
# So many of a folder's namespaces are listed in search of a record that proves it.
_LISTINGS = 5
IDS_FOR_A_PROOF = 1000


class _Cancelled(Exception):
    pass


class Pace:
    """Runs the work on files and on the outbox. `rest` is its pause for each second of that work."""

    def __init__(self, *, rest: float = 0.0, batch: int = 5000) -> None:
        self._rest = rest
        # Rows to a transaction, so that live writes never wait long for the lock.
        self.batch = batch

    async def run(self, work: Callable[[Breathe], T]) -> T:
        """On a thread. `work` calls its argument often, which rests, and ends it if this is cancelled."""
        cancelled, since = threading.Event(), [0.0]

        def breathe() -> None:
            if self._rest and (worked := time.thread_time() - since[0]) >= _SPELL:
                cancelled.wait(worked * self._rest)
                since[0] = time.thread_time()
            if cancelled.is_set():
                raise _Cancelled

        def begin() -> T:
            since[0] = time.thread_time()
            return work(breathe)

        thread = asyncio.ensure_future(asyncio.to_thread(begin))
        try:
            return await asyncio.shield(thread)
        finally:
            cancelled.set()
            # Its connection must be closed before the outbox is.
            with suppress(Exception):
                await thread

    async def write(self, outbox: Outbox, change: Callable[[Edits], T]) -> T:
        """One of many transactions. The caller syncs them with a later one."""
        began = monotonic()
        result = await outbox.write(change, synced=False)
        await asyncio.sleep(min((monotonic() - began) * self._rest, 1))
        return result


@dataclass
class Evidence:
    index: Index | None = None
    # The live records that DuckBrain has listed. None if its files stand for them.
    listed: dict[str, Sighting] | None = None
    # Why DuckBrain itself could not be read. Only with a store is there any evidence then.
    unread: NoVerdict | None = None
    exists: bool = True
    is_november: bool | None = None
    # DuckBrain has served a record that the store holds.
    proves_store: bool = False
    expired: set[str] = field(default_factory=set)
    # The rest is only without a store: the records as they were served, and each partition's earliest time.
    records: list[Record] = field(default_factory=list)
    partitions: dict[str, float] = field(default_factory=dict)

    def live(self) -> dict[str, Sighting]:
        if self.listed is not None or self.index is None:
            return self.listed or {}
        return {name: seen for name, seen in self.index.records.items() if seen.place is Place.LIVE}

    def note(self, page: ListingPage, breathe: Breathe) -> None:
        self.exists, self.listed = not page.reply.lacks_namespace, self.listed or {}
        self.is_november = page.is_november if self.exists else page.reply.status == 404
        for record in page.records:
            breathe()
            seen = self.listed[record.id] = seen_of(record)
            if has_expired(record.fields, at=page.reply.date):
                self.expired.add(record.id)
            if self.index is None:
                partition = partition_of(record.fields.get("domain"), seen.time)
                self.partitions[partition] = min(seen.time, self.partitions.get(partition, seen.time))
        if self.index is None:
            self.records += page.records


@dataclass
class Gatherer:
    namespace: str
    reads: Reads
    pace: Pace
    # The record that the outbox got last, which a stale copy of the store is the likeliest to lack.
    newest_id: str | None
    # When DuckBrain's address last changed. Files without a later record may be the folder that it left.
    rebound_at: float = 0.0

    async def gather(self, roots: AsyncGenerator[Path, None], *, is_given: bool, since: float) -> Evidence:
        """Raises `NoVerdict`. With `since`, on the proxy's clock, older records may be left out."""
        with or_no_verdict():
            async with aclosing(roots):
                async for root in roots:
                    try:
                        return await self._with_store(root / self.namespace)
                    except StoreError:
                        if is_given:
                            raise
            evidence = Evidence()
            await self._list(evidence, since)
            if evidence.exists and not evidence.listed and await self.reads.check_readable():
                raise ReadFailed("the namespace changed while it was being listed; try again")
            return evidence

    async def _with_store(self, folder: Path) -> Evidence:
        """Raises `StoreError` if the folder can't be read, or is not the one that DuckBrain reads."""
        read = partial(self.pace.run, partial(read_index, folder))
        try:
            with or_no_verdict():
                sample = await self.reads.sample()
        except NoVerdict as error:
            index = await read()
            return Evidence(index, unread=error, exists=index.exists)
        index = await read()
        evidence = Evidence(index, proves_store=bool(sample.records))
        evidence.note(sample, lambda: None)
        if evidence.exists and not index.exists:
            raise StoreError(f"the store has no folder {folder}, though DuckBrain has; check --store")
        served = [each.id for each in sample.records]
        try:
            with or_no_verdict():
                if sample.has_more is not False and sample.rows:
                    served += await self._trust_files_or_list(evidence)
                elif evidence.exists and not sample.rows and index.has_lines():
                    await self.reads.check_readable()
        except NoVerdict as error:
            evidence.listed, evidence.unread = None, error
        if any(each not in index.records for each in served):
            raise StoreError(f"{folder} lacks records that DuckBrain serves; check --store")
        return evidence

    async def _trust_files_or_list(self, evidence: Evidence) -> list[str]:
        """For a namespace that is larger than the sample. Gives more served ids that the store must hold."""
        evidence.listed = None
        live = await asyncio.to_thread(evidence.live)
        newest = await asyncio.to_thread(max, live, key=lambda name: live[name].time, default=None)
        if self.rebound_at and not (newest and live[newest].time > self.rebound_at):
            await self._list(evidence, 0)
            return list(evidence.listed or ())
        for memory_id in {newest, self.newest_id} - {None}:
            is_served = await self.reads.by_id(str(memory_id)) is not None
            if is_served != (memory_id in live):
                await self._list(evidence, 0)
                return [str(memory_id)] * is_served
        return []

    async def _list(self, evidence: Evidence, since: float) -> None:
        async with aclosing(self.reads.pages("")) as pages:
            async for page in pages:
                await self.pace.run(partial(evidence.note, page))
                skew = page.reply.date - page.reply.at
                if since and page.has_more and page.reaches_back_to(since + skew):
                    return


class Stores:
    """Finds the store. It asks DuckBrain for its namespaces at most once, and tests each folder once."""

    def __init__(
        self,
        remembered: str | None,
        known_ids: Callable[[str], Awaitable[set[str]]],
        reads: Callable[[str], Reads] | None,
    ) -> None:
        """Both functions take a namespace. Without `reads`, DuckBrain is not asked."""
        self.remembered = Path(remembered) if remembered else None
        self._known_ids = known_ids
        self._reads = reads
        self._proven: dict[Path, bool] = {}
        self._candidates: list[Path] | None = None
        self._listed: set[Path] = set()
        self._registered: list[Namespaces | None] = []
        # The namespace to list first, since a key may be meant for that one alone.
        self._likeliest: str | None = None
        self._finding = asyncio.Lock()

    @classmethod
    def beside(cls, outbox: Path | None, reads: Callable[[str], Reads] | None) -> Self:
        """For a command that only reads the outbox, and can do without one."""

        def ask(question: Callable[[Queries], T], otherwise: T) -> T:
            if outbox:
                with suppress(OutboxError), read_only(outbox) as queries:
                    return question(queries)
            return otherwise

        async def known_ids(namespace: str) -> set[str]:
            return await asyncio.to_thread(
                ask, lambda queries: queries.records.some_ids(namespace, IDS_FOR_A_PROOF), set()
            )

        return cls(ask(partial(Queries.setting, name=REMEMBERED), None), known_ids, reads)

    async def found(self, namespace: str) -> list[Path]:
        """The folders that may be the store, for work on `namespace`. Any of them may be a stale copy."""
        async with self._finding:
            self._likeliest = namespace
            return [root async for root in self.roots()]

    async def roots(self, given: Path | None = None) -> AsyncGenerator[Path, None]:
        """The folders that may be the store, the likeliest first. Raises `StoreError` for a bad `given`."""
        if given:
            yield await asyncio.to_thread(self._given, given)
            return
        if self.remembered:
            yield self.remembered
        if self._candidates is None:
            registered = await self.registered()
            self._candidates = await asyncio.to_thread(
                files.candidates, registered.paths if registered else ()
            )
        for root in self._candidates:
            if root != self.remembered and await self.is_proven(root):
                yield root

    def look_again(self) -> None:
        """A folder that proved nothing may hold a known record by now. Looking again costs no request."""
        self._candidates = None
        self._proven = {root: True for root, is_proven in self._proven.items() if is_proven}

    async def first(self, given: Path | None = None) -> Path | None:
        async with aclosing(self.roots(given)) as roots:
            return await anext(roots, None)

    def _given(self, store: Path) -> Path:
        if self.remembered and store.absolute() in (self.remembered, self.remembered.parent):
            return self.remembered
        root = files.root_of(store)
        if not (os.path.isdir(root.parent) and (os.path.isdir(store) or store.name == root.name)):  # noqa: PTH112
            raise StoreError(f"there is no folder {store} that this user may enter; check --store")
        return root

    async def registered(self) -> Namespaces | None:
        if not self._registered and self._reads:
            self._registered = [None]
            with suppress(NoVerdict), or_no_verdict():
                self._registered = [await self._reads("").namespaces()]
        return next(iter(self._registered), None)

    async def is_proven(self, root: Path) -> bool:
        if root not in self._proven:
            self._proven[root] = root == self.remembered or await self._holds_a_record(root)
        return self._proven[root]

    async def _holds_a_record(self, root: Path) -> bool:
        names = await asyncio.to_thread(files.namespaces_in, root)
        for name in names:
            if await asyncio.to_thread(holds, root / name, await self._known_ids(name)):
                return True
        may_list = self._reads and root not in self._listed
        self._listed.add(root)
        names.sort(key=lambda name: name != self._likeliest)
        for name in names[:_LISTINGS] if may_list else ():
            with suppress(NoVerdict), or_no_verdict():
                assert self._reads
                served, _ = await self._reads(name).batch_read("", most_rows=1)
                if await asyncio.to_thread(holds, root / name, {each.id for each in served}):
                    return True
        return False


def holds(folder: Path, ids: set[str]) -> bool:
    """Whether a namespace's files have any of these records. Blocking code."""
    with suppress(StoreError, OSError):
        for name in (name for name in data_files(folder) if name.endswith(".jsonl")) if ids else ():
            for block, _ in blocks(folder, name):
                if any(str(row.get("id")) in ids for _, row, _ in block):
                    return True
    return False
