"""Copies the records and deletions that didn't pass the proxy into the outbox, so that they too are safe.

A copy from the store is the very line. August alters the attributes that it serves, so a copy made over HTTP
is marked as inexact, and is replaced once the store can be read. One batch of text is in memory at a time.
"""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from outbox.edits import Edits
from outbox.reader import read_only
from outbox.records import REBUILT_BY, Copy
from outbox.retention import Bounds, copy_horizon, prune_some, remembered
from outbox.store import Outbox
from proxy.duckbrain.files import Row, as_line, is_tombstone, row_of, time_of_row
from proxy.duckbrain.index import Index, Place, blocks, read_index
from proxy.duckbrain.lines import line_of
from proxy.duckbrain.rpc import as_object
from proxy.recovery.evidence import Breathe, Evidence, Pace
from proxy.recovery.survey import Comparison, Scope, Survey
from proxy.text import well_formed

_IDS_AT_ONCE = 1000


async def take_in(outbox: Outbox, comparison: Comparison, pace: Pace, bounds: Bounds, *, now: float) -> int:
    """Gives how many live records are new to the outbox. Raises `OutboxError` or `StoreError`."""
    evidence, wanted = comparison.evidence, comparison.wanted
    copies = _from_store(evidence.index, wanted) if evidence.index else _as_served(evidence, wanted)

    def read(breathe: Breathe) -> list[Copy]:
        batch = []
        for copy in islice(copies, pace.batch):
            breathe()
            batch.append(copy)
        return batch

    def keep(batch: list[Copy], edits: Edits) -> int:
        added = edits.records.take_in(comparison.survey.namespace, batch, at=now)
        # A store may be larger than the outbox's bound. Pruning by age is left to the sweeper.
        while edits.bytes_in_use() > bounds.max_size and prune_some(edits, bounds, now=0, line_of=line_of):
            pass
        return added

    added = 0
    while batch := await pace.run(read):
        added += await pace.write(outbox, partial(keep, batch))
    return added


async def copy_ahead(outbox: Outbox, folder: Path, pace: Pace, *, now: float) -> None:
    """Copies a namespace from a proven store, with no request and no verdict. Raises as `take_in` does."""
    survey = Survey(folder.name)

    def compare(breathe: Breathe) -> tuple[Comparison, Bounds]:
        evidence = Evidence(read_index(folder, breathe))
        with read_only(outbox.path) as queries:
            records, bounds = queries.records, remembered(queries)
            comparison = Comparison(records, survey, evidence, Scope(), breathe)
            comparison.sort_out(horizon=copy_horizon(records, bounds, now=now))
        return comparison, bounds

    comparison, bounds = await pace.run(compare)
    if survey.records:  # a namespace that is not in this store is left to its check
        counts = {"records": survey.records, "uncovered": survey.uncopied}
        await pace.write(outbox, lambda edits: edits.checks.update(folder.name, **counts))
    await take_in(outbox, comparison, pace, bounds, now=now)


def count_uncovered(outbox: Path, comparison: Comparison, breathe: Breathe) -> int:
    """After a copy. Another may have run beside it, and at --max-size it pushes other records out."""
    with read_only(outbox) as queries:
        records, live, known = queries.records, list(comparison.live), 0
        for start in range(0, len(live), _IDS_AT_ONCE):
            breathe()
            known += records.count_known(comparison.survey.namespace, live[start : start + _IDS_AT_ONCE])
        return len(live) - known


def _from_store(index: Index, wanted: Collection[str]) -> Iterator[Copy]:
    # A listing may have come after the index, and shown a later record. The next check copies that one.
    files = {index.records[each].file for each in wanted if each in index.records}
    files |= {file for each, file in index.tombstones.items() if each in wanted}
    for name in sorted(each for each in files if each.endswith(".jsonl")):
        for block, _ in blocks(index.folder, name):
            for raw, row, _ in block:
                memory_id = row.get("id")
                if not (isinstance(memory_id, str) and memory_id in wanted and memory_id in index.records):
                    continue
                seen = index.records[memory_id]
                copy = Copy(memory_id, seen.key, seen.time, None, is_deleted=seen.place is Place.DELETED)
                if is_tombstone(row):
                    if copy.is_deleted:
                        yield copy._replace(tombstone=raw, is_exact=False)
                elif name == seen.file and time_of_row(row) == seen.time:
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
