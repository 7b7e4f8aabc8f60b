"""Learns the layout of a namespace: from the store if that is known, else from a read and the outbox's copy.

Either way the writes that are in flight or queued come on top. Where the evidence leaves a value open, it
counts as null, which fits any column. So poor evidence errs on the side of letting a write pass.
Blocking code.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from outbox.edits import Edits
from outbox.entry import Code, Entry, Operation
from outbox.queries import Queries
from proxy.duckbrain import damage, rpc
from proxy.duckbrain.address import IS_NOVEMBER, REMEMBERED
from proxy.duckbrain.files import Row, is_namespace, partition_of, row_of, tombstone_of
from proxy.duckbrain.inference import SAMPLED_FILES, Breakage, Layout, Line, Misfit, is_moment
from proxy.duckbrain.lines import record_row, tombstone_row
from proxy.duckbrain.parsed import ParsedWrite, as_post, as_stored
from proxy.duckbrain.replies import Record, time_of
from proxy.duckbrain.write import DEFAULT_NAMESPACE, DOMAINS, MAX_NESTING, Refusal, Write

# The outbox's setting that counts retries. A retried entry has an old id, so no layout would notice it.
RETRIES = "retries"
# In units of `Layout.weight`. A namespace that would take more is not learnt.
HEAVIEST = 300_000
MOST_ROWS = 200_000
# A retry reads the store while it holds the outbox's write lock, which every caller waits for.
_MOST_ROWS_UNDER_LOCK = 20_000
_NEWEST_FILES = 100
_SOME_ID = "00000000-0000-4000-8000-000000000000"


class TooMuch(Exception):
    """The namespace is too large to be learnt."""


class Start(NamedTuple):
    """What the outbox says before a namespace is read."""

    is_november: bool | None
    store: str | None
    retries: object
    last_id: int
    unfinished: list[int]
    # Whether a check has found all of the namespace's records in the copy.
    is_covered: bool

    @classmethod
    def of(cls, queries: Queries, namespace: str) -> Self:
        return cls(
            queries.setting(IS_NOVEMBER),
            queries.setting(REMEMBERED),
            queries.setting(RETRIES),
            queries.last_id(),
            queries.open_ids(namespace, MOST_ROWS),
            queries.checks.of(namespace).uncovered == 0,
        )


class Draft:
    """A layout that is being learnt, with what keeps a line from being counted twice."""

    def __init__(self, most_rows: int = MOST_ROWS) -> None:
        self.layout = Layout()
        self._most_rows = most_rows
        self.is_abandoned = False
        self.ids: set[int] = set()
        self._texts: set[int] = set()
        self._lines = 0

    def note(self, row: Row) -> None:
        """Raises `TooMuch`."""
        self._lines += 1
        is_heavy = self._lines % 100 == 0 and self.layout.weight > HEAVIEST
        if is_heavy or self._lines > self._most_rows or self.is_abandoned:
            raise TooMuch
        self.ids.add(hash(str(row.get("id"))))
        self._texts.add(_text_of(row))

    def add(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self.note(line.row)
            self.layout.append(line)

    def add_entries(self, queries: Queries, ids: Sequence[int], namespace: str, active: str | None) -> None:
        """One that has been sent may be in the evidence already."""
        for entry, lines in entries_lines(queries, ids, namespace, active):
            for line in lines:
                if entry.first_sent_at is None or _text_of(line.row) not in self._texts:
                    self.layout.append(line)

    def read_store(self, folder: Path) -> bool:
        """Gives whether it has read every file. Raises `OSError` or `TooMuch`.

        August makes a file for each record after a month's first 1,000, and a write is waiting. Such files
        only show whether the namespace is unreadable already, so the newest must do.
        """
        position, is_whole = count(), True
        for partition in dict.fromkeys(damage.partitions(folder).read):
            self.layout.list_partition(partition)
            paths = list(damage.chunks(folder, partition))
            for number, path in enumerate(paths):
                self.layout.open(partition, name := path.rpartition("/")[2])
                if next(position) >= SAMPLED_FILES and number < len(paths) - _NEWEST_FILES:
                    is_whole = False
                    continue
                for _, _, line in damage.lines(folder, path):
                    if isinstance(row := damage.parse(line), dict):
                        self.note(row)
                        self.layout.put(partition, name, row, len(line))
        return is_whole


def _text_of(row: Row) -> int:
    if row.get("action") == "tombstone":
        return hash(str(row.get("id")))
    return hash((str(row.get("key")), str(row.get("embedding_text"))))


def folder_in(store: str | None, namespace: str) -> Path | None:
    """Raises `OSError`."""
    return Path(store, namespace) if store and is_namespace(namespace) and Path(store).is_dir() else None


def is_of_november(folder: Path) -> bool:
    return (folder / "_audit").is_dir()


def from_store(queries: Queries, namespace: str) -> Layout | None:
    """For a retry. None without a store that is known to be August's, or for a large namespace."""
    start, draft = Start.of(queries, namespace), Draft(_MOST_ROWS_UNDER_LOCK)
    with suppress(OSError, TooMuch):
        folder = folder_in(start.store, namespace)
        if folder and start.is_november == 0 and not is_of_november(folder):
            draft.read_store(folder)
            draft.add_entries(queries, start.unfinished, namespace, None)
            return draft.layout
    return None


# The lines of a write


def lines_of(parsed: ParsedWrite, *, at: float) -> list[Line]:
    """What August appends for it. A change must have been completed."""
    write = parsed.write
    if write.domain not in DOMAINS:  # DuckBrain refuses it
        return []
    partition, sent = partition_of(write.domain, at), _sent(parsed)
    served = {"id": _SOME_ID, "key": write.key, "domain": write.domain, "content": write.content}
    if write.original is None:
        return [Line(partition, row_of(served | {"attributes": rpc.as_object(sent.get("attributes"))}, at))]
    old = write.original
    if partition_of(write.domain, time_of(old.get("timestamp")) or at) != partition:
        # August looks for the old record in the current month only.
        old = {"id": write.target_id, "key": "/unknown", "content": ""}
    is_put = write.operation == Operation.REPLACE
    reason = "Updated via API" if is_put else sent.get("reason") if _is_call(parsed) else "Deleted via API"
    lines = [Line(partition, tombstone_of(row_of(served | old, at), at=at, reason=reason))]
    if is_put:
        lines.append(Line(partition, row_of(served | _as_stored(as_post(write, "")[2]), at)))
    return lines


def _is_call(parsed: ParsedWrite) -> bool:
    return rpc.is_mcp(parsed.request.target)


def _sent(parsed: ParsedWrite) -> dict[str, Any]:
    sent = _as_stored(parsed.write.text or "{}")
    return rpc.as_object(rpc.as_object(sent.get("params")).get("arguments")) if _is_call(parsed) else sent


def _as_stored(text: str | bytes) -> dict[str, Any]:
    return rpc.as_object(json.loads(text, parse_int=as_stored, parse_float=as_stored))


def may_matter(write: Write, lines: Sequence[Line]) -> bool:
    """Whether it is worth learning a namespace for. Every record is served with all attributes' names."""
    if write.operation == Operation.REMOVE:
        return bool((write.original or {}).get("attributes"))
    return any(line.row["attributes"] or is_moment(line.row["embedding_text"]) for line in lines[-1:])


def destination(write: Write, active: str | None) -> str | None:
    """August ignores a namespace in the body."""
    return write.namespace or (active if write.follows_active else DEFAULT_NAMESPACE)


def entries_lines(
    queries: Queries, ids: Sequence[int], namespace: str, active: str | None
) -> Iterator[tuple[Entry, list[Line]]]:
    """A parked entry waits for a retry, which is judged then."""
    for entry in queries.going_ahead(ids):
        with suppress(Refusal):  # an earlier release may have let a request pass that this one can't read
            parsed = ParsedWrite.stored(queries, entry)
            if (entry.namespace or destination(parsed.write, entry.active_namespace or active)) == namespace:
                yield entry, lines_of(parsed, at=entry.created_at)


# Without the store


class Timed(NamedTuple):
    at: float
    line: Line


def copied_lines(queries: Queries, ids: Sequence[int], live: set[str] | None) -> list[Timed]:
    """For these rows of the outbox's copy. `live` has all ids that DuckBrain serves, if they are known."""
    records, lines = queries.records, []
    bodies = records.bodies(ids)
    for record in records.with_ids(ids):
        may_be_lost = live is not None and record.memory_id not in live and not record.deleted_at
        if may_be_lost or (row := record_row(records, record, body := bodies[record.id])) is None:
            continue
        row = row if record.is_exact else _unaltered(row)
        lines.append(Timed(record.stored_at, Line(partition_of(row.get("domain"), record.stored_at), row)))
        if record.deleted_at:
            with suppress(Refusal):
                tombstone = tombstone_row(records, record, body, row=row, after=record.stored_at)
                at = time_of(tombstone.get("timestamp")) or record.deleted_at
                lines.append(Timed(at, Line(partition_of(row.get("domain"), at), tombstone)))
    return lines


def not_copied(queries: Queries, namespace: str, served: Sequence[Record], copied: set[int]) -> list[Record]:
    records = queries.records
    copies = ((each, records.with_memory_id(namespace, each.id)) for each in served)
    return [each for each, copy in copies if not (copy and copy.id in copied)]


def served_lines(served: Sequence[Record]) -> list[Timed]:
    rows = ((record.time, _unaltered(row_of(record.fields))) for record in served)
    return [Timed(at, Line(partition_of(row["domain"], at), row)) for at, row in rows if at and at > 0]


def names_of(served: Record) -> Row:
    """A row with the names that this record is served with, which are all those of the sample."""
    row = row_of(served.fields) | {"embedding_text": None}
    return row | {"attributes": _leaves(row["attributes"], lambda _: None)}


def _unaltered(row: Row) -> Row:
    """August serves a date as `{}`. One that it serves as a date is in a column of text."""

    def leaf(value: object) -> object:
        return None if value == {} else f"{value}." if is_moment(value) else value

    return row | {name: _leaves(row.get(name), leaf) for name in ("embedding_text", "attributes")}


def _leaves(value: Any, change: Callable[[object], object], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        return None
    if isinstance(value, dict) and value:
        return {name: _leaves(each, change, depth + 1) for name, each in value.items()}
    return [_leaves(each, change, depth + 1) for each in value] if isinstance(value, list) else change(value)


# The verdict in words

CLASH = "DuckBrain could not read the namespace"
_MERGE = "stop DuckBrain and run `duckbrain-proxy recover --apply`, which merges the namespace's files"
_MENDS = {
    Misfit.CASE_CLASH: "Spell the name in one way",
    Misfit.HUGE_INTEGER: "Send the number as a string",
    Misfit.DATE_FORMATS: "Use the namespace's format, or give times with a fraction, as in 09:15:02.000Z",
    Misfit.LATE_NAME: f"Leave that member out, or {_MERGE}",
    Misfit.LATE_TYPE: f"Send the earlier type, or {_MERGE}",
}


def why_harmful(
    before: Layout, harm: Breakage, lines: Sequence[Line], namespace: str, *, may_name: bool = True
) -> str | None:
    """None for a removal that nobody could make harmless. Its caller's wish then weighs more."""
    found = harm.found
    is_late = not found.is_sampled and found.cause is not Misfit.HUGE_INTEGER
    subject, mend = "it" if harm.is_own else "an earlier record", _MENDS[found.cause]
    if is_late and not harm.is_own:
        subject, mend = "an earlier record would leave the sample, and it", _MERGE[0].upper() + _MERGE[1:]
    if lines[0].row["action"] == "tombstone" and before.after(lines[:1])[1]:
        row = lines[0].row
        attributes = {name: value for name, value in row["attributes"].items() if name != "tombstone_reason"}
        ways = [_MERGE] if is_late and before.can_be_merged else []
        if not before.after([lines[0]._replace(row=row | {"attributes": attributes})])[1]:
            ways.insert(0, "remove the record with MCP's `forget`, giving no reason")
        if not ways:
            return None
        subject, mend = "its tombstone" if harm.is_own else subject, f"Instead, {', or '.join(ways)}"
    clash = f": {subject} {found.what}" if may_name else ""
    return f"{CLASH} {namespace!r} after this write{clash}. {mend}."


def harm_of_retry(
    edits: Edits, entry: Entry, learnt: dict[str, Layout | None] | None, *, at: float
) -> str | None:
    """Why a rejected or parked entry must not be sent. A retry asks nobody, so only the store can tell."""
    if entry.is_open or entry.is_change or edits.setting(IS_NOVEMBER):
        return None
    try:
        learnt, parsed = {} if learnt is None else learnt, ParsedWrite.stored(edits, entry)
    except Refusal:  # its delivery will say so
        return None
    lines = lines_of(parsed, at=at)[-1:]
    namespace = entry.namespace or destination(parsed.write, entry.active_namespace)
    was_refused = entry.cause_code is Code.GUARD and CLASH in (entry.cause or "")
    if not (namespace and (was_refused or may_matter(parsed.write, lines))):
        return None
    if namespace not in learnt:
        learnt[namespace] = from_store(edits, namespace)
    if layout := learnt[namespace]:
        later, harm = layout.after(lines)
        if harm:
            return f"the guard refuses it: {why_harmful(layout, harm, lines, namespace)}"
        learnt[namespace] = later
    elif was_refused:
        return "it clashed with its namespace, and only the store could show that this is over; send it anew"
    edits.keep_setting(RETRIES, (edits.setting(RETRIES) or 0) + 1)
    return None
