"""Finds DuckBrain's store.

A folder that an operator gives is the store. One that is merely found counts only if it holds a record that
this DuckBrain serves, or that the outbox knows. The outbox remembers such a folder, because nothing could
prove it once its files are gone.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.records import Records
from proxy.delivery.binding import REMEMBERED
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain import locate
from proxy.duckbrain.index import blocks
from proxy.duckbrain.reads import Namespaces, Reads
from proxy.duckbrain.store import StoreError, data_files

T = TypeVar("T")

# So many of a folder's namespaces are listed in search of a record that proves it.
_LISTINGS = 5
IDS_FOR_A_PROOF = 1000


class Stores:
    """It asks DuckBrain at most once where its namespaces are, and tests each folder at most once."""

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
                ask, lambda queries: Records(queries).some_ids(namespace, IDS_FOR_A_PROOF), set()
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
                locate.candidates, registered.paths if registered else ()
            )
        for root in self._candidates:
            if root != self.remembered and await self.is_proven(root):
                yield root

    def look_again(self) -> None:
        """A folder that proved nothing may hold a known record by now. Looking again costs no request."""
        self._candidates, self._proven = (
            None,
            {root: True for root, is_proven in self._proven.items() if is_proven},
        )

    async def first(self, given: Path | None = None) -> Path | None:
        async with aclosing(self.roots(given)) as roots:
            return await anext(roots, None)

    def _given(self, store: Path) -> Path:
        if self.remembered and store.absolute() in (self.remembered, self.remembered.parent):
            return self.remembered
        root = locate.root_of(store)
        if not (root.parent.is_dir() and (store.is_dir() or store.name == root.name)):
            raise StoreError(f"there is no folder {store}; check --store")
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
        names = await asyncio.to_thread(locate.namespaces_in, root)
        for name in names:
            if await asyncio.to_thread(holds, root / name, await self._known_ids(name)):
                return True
        may_list = self._reads and root not in self._listed
        self._listed.add(root)
        names.sort(key=lambda name: name != self._likeliest)
        for name in names[:_LISTINGS] if may_list else ():
            with suppress(NoVerdict), or_no_verdict():
                assert self._reads
                served, _ = await self._reads(name).glance("", most_rows=1)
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
