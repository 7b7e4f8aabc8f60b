"""Reads a namespace both in DuckBrain's store and over HTTP.

A tick whose record is only in the store is no gap, so a stale copy of the store would hide gaps. A folder
that was merely found is therefore used only if DuckBrain serves just what it would serve from those files.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from proxy.duckbrain.index import Place, read_index
from proxy.duckbrain.inventory import Inventory, take_inventory
from proxy.duckbrain.reads import Reads
from proxy.duckbrain.records import Record
from proxy.duckbrain.store import Stored, StoreError, read_store


@dataclass
class Contents:
    served: Inventory
    # Of the first found folder that agrees with the listing.
    found: Stored | None = None
    # Why each folder before it was not used.
    unused: list[str] = field(default_factory=list)


async def read_contents(
    namespace: str, reads: Reads, roots: Sequence[Path], progress: Callable[[str], None] = lambda _: None
) -> Contents:
    """`roots` are the folders that were found. Raises as `take_inventory` does."""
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
            return Contents(served, stored, unused)
        unused.append(f"{why}, so it was not used; if it is DuckBrain's store, give --store")
    return Contents(served, None, unused)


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
        return f"{stored.folder} has records that DuckBrain would serve if it read that folder"
    return None


def _ids(by_key: Iterable[list[Record]]) -> set[str]:
    return {record.id for records in by_key for record in records}
