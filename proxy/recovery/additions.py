"""The lines that put lost records and deletions back into the store. Blocking code."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from outbox.checks import Checks
from outbox.reader import read_only
from outbox.records import Body, Expected, Records
from proxy.delivery.lines import best_line, line_of, record_row, tombstone_row
from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.lines import as_line, partition_of, row_of, timestamp
from proxy.health.words import Counted
from proxy.recovery import restore
from proxy.recovery.judge import Fate
from proxy.recovery.pacing import Breathe
from proxy.recovery.restore import Addition
from proxy.recovery.survey import Finding, Survey

_BATCH = 500


def put_back(
    outbox: Path, survey: Survey, findings: Sequence[Finding], tell: Callable[[str], None], breathe: Breathe
) -> dict[str, str]:
    """Gives why each record was withheld that was. Raises `StoreError` or `OutboxError`."""
    assert survey.folder

    def progress(step: str) -> None:
        breathe()
        tell(step)

    with read_only(outbox) as queries:
        mode = Checks(queries).of(survey.namespace).mode
        add = partial(
            restore.add, survey.folder, has_columns=survey.has_columns, mode=mode, progress=progress
        )
        # Another run may have begun to write an earlier value over HTTP, which would land on top.
        rewritten = Records(queries).rewritten_since(survey.namespace, survey.last_id)
        below = {
            each.record.memory_id: "an earlier value of its key is being written again; try again"
            for each in (findings if rewritten else ())
            if each.fate is Fate.LOST and rewritten.get(each.record.key, math.inf) < each.record.written_at
        }
        findings = [each for each in findings if each.record.memory_id not in below]
        additions = _additions(Records(queries), findings, progress, is_bare=False)
        withheld = add(additions)
        # A deletion matters more than the attributes of its tombstone.
        if again := [
            each for each in findings if each.record.memory_id in withheld and each.record.deleted_at
        ]:
            additions = _additions(Records(queries), again, progress, is_bare=True)
            still = add(additions)
            for each in again:
                del withheld[each.record.memory_id]
            withheld |= still
    return withheld | below


def _additions(
    records: Records, findings: Sequence[Finding], progress: Callable[[str], None], *, is_bare: bool
) -> Iterator[Addition]:
    for start in range(0, len(findings), _BATCH):
        progress(Counted(start, len(findings), "records restored"))
        batch = findings[start : start + _BATCH]
        ids = [each.record.id for each in batch]
        # Read again, since a caller or an operator may have had a say since the plan.
        bodies, withdrawn = records.bodies(ids), records.no_longer_standing(ids)
        for finding in batch:
            record = finding.record
            if record.id not in bodies or (record.id in withdrawn) == (finding.fate is Fate.LOST):
                continue
            body = bodies[record.id]
            if finding.fate is not Fate.LOST:
                yield from _deletion(records, finding, body, is_bare=is_bare)
            elif row := record_row(records, record, body):
                line, at = best_line(record, body) or as_line(row), record.stored_at
                if finding.stand_in:
                    line, at = _first_line(records, record, row), record.written_at
                yield Addition(record.memory_id, partition_of(row.get("domain"), at), line + b"\n")


def _first_line(records: Records, rewrite: Expected, row: Row) -> bytes:
    first = records.with_memory_id(rewrite.namespace, rewrite.first_id)
    line = first and line_of(records, first, records.bodies([first.id])[first.id])
    return line or as_line(row | {"id": rewrite.first_id, "timestamp": timestamp(rewrite.written_at)})


def _deletion(records: Records, finding: Finding, body: Body, *, is_bare: bool) -> Iterator[Addition]:
    """The tombstone goes beside its record, which comes too if the store lacks it."""
    record, seen = finding.record, finding.seen
    row = record_row(records, record, body)
    if seen:
        lines, partition = [], seen.file.rpartition("/")[0]
        known = {"id": record.memory_id, "key": record.key, "domain": partition.partition("/")[0]}
        row = row or row_of(known | {"content": "deleted"}, seen.time)
    elif row:
        lines, partition = [] if is_bare else [row], partition_of(row.get("domain"), record.stored_at)
    else:
        return
    tombstone = tombstone_row(records, record, body, row=row, after=seen.time if seen else record.stored_at)
    lines.append(tombstone | {"attributes": {}} if is_bare else tombstone)
    yield Addition(record.memory_id, partition, b"".join(as_line(each) + b"\n" for each in lines))
