"""Takes the records and deletions that didn't pass the proxy into the outbox.

From the store a copy is the very line. Over HTTP August alters attributes, so such a copy is marked, and is
replaced once the store can be read.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice

from outbox.bounds import Bounds
from outbox.edits import Edits
from outbox.narrations import REBUILT_BY
from outbox.pruning import prune_some
from outbox.records import Copy, Records
from outbox.store import Outbox
from proxy.delivery.lines import line_of
from proxy.duckbrain.index import Index, Place, blocks
from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.lines import as_line, row_of
from proxy.duckbrain.records import time_of
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import well_formed
from proxy.recovery.evidence import Evidence
from proxy.recovery.pacing import Breathe, Pace


async def take_in(
    outbox: Outbox, namespace: str, copies: Iterator[Copy], pace: Pace, bounds: Bounds, *, now: float
) -> int:
    """Gives how many live records are new to the outbox. Raises `OutboxError` or `StoreError`."""

    def read(breathe: Breathe) -> list[Copy]:
        batch = []
        for copy in islice(copies, pace.batch):
            breathe()
            batch.append(copy)
        return batch

    def keep(batch: list[Copy], edits: Edits) -> int:
        added = Records(edits).take_in(namespace, batch, at=now)
        # A store may be larger than the outbox's bound. Ages are left to the janitor.
        while edits.bytes_in_use() > bounds.max_size and prune_some(edits, bounds, now=0, line_of=line_of):
            pass
        return added

    added = 0
    while batch := await pace.run(read):
        added += await pace.write(outbox, partial(keep, batch))
    return added


def copies_of(evidence: Evidence, wanted: Collection[str]) -> Iterator[Copy]:
    return _from_store(evidence.index, wanted) if evidence.index else _as_served(evidence, wanted)


def _from_store(index: Index, wanted: Collection[str]) -> Iterator[Copy]:
    files = {index.records[each].file for each in wanted} | {index.tombstones.get(each) for each in wanted}
    for name in sorted(each for each in files if each and each.endswith(".jsonl")):
        for block, _ in blocks(index.folder, name):
            for raw, row, _ in block:
                if not (isinstance(memory_id := row.get("id"), str) and memory_id in wanted):
                    continue
                seen = index.records[memory_id]
                copy = Copy(memory_id, seen.key, seen.time, None, is_deleted=seen.place is Place.DELETED)
                if row.get("action") == "tombstone":
                    if copy.is_deleted:
                        yield copy._replace(tombstone=raw, is_exact=False)
                elif name == seen.file and (time_of(row.get("timestamp")) or 0.0) == seen.time:
                    yield copy._replace(line=raw, is_backfill=_is_backfill(row))


def _as_served(evidence: Evidence, wanted: Collection[str]) -> Iterator[Copy]:
    for record in evidence.records:
        # August serves content that looks like a date as `{}`.
        if record.id in wanted and record.time and isinstance(record.fields.get("content"), str):
            row = row_of(record.fields)
            yield Copy(
                record.id,
                well_formed(record.key),
                record.time,
                as_line(row),
                is_exact=bool(evidence.is_november),
                is_backfill=_is_backfill(row),
            )


def _is_backfill(row: Row) -> bool:
    return as_object(row.get("attributes")).get("source") == REBUILT_BY
