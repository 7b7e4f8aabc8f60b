"""Reads a namespace from DuckBrain's own files, which can hold more than it serves. Blocking code."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from proxy.duckbrain.jsonl import Flaw, Row, as_utf8, objects
from proxy.duckbrain.jsonl import StoreError as StoreError
from proxy.duckbrain.parquet import compacted
from proxy.duckbrain.records import Record
from proxy.duckbrain.replies import as_id

_NOT_MEMORIES = ("_audit", "tables")
_PROGRESS_EVERY = 500


@dataclass
class Stored:
    """What the files hold. Paths are relative to `folder`."""

    folder: Path
    # By key. A line without an id has "" for one, and `fields` has only `content` and `timestamp`.
    live: dict[str, list[Record]] = field(default_factory=dict)
    # The key of each id that is tombstoned.
    deleted: dict[str, str] = field(default_factory=dict)
    torn: list[tuple[str, Flaw]] = field(default_factory=list)
    # The ids that are in a Parquet file. DuckBrain does not serve those, and may have deleted some.
    compacted: set[str] = field(default_factory=set)
    # The Parquet files that could not be read, each with why.
    parquet: dict[str, str] = field(default_factory=dict)


def read_store(folder: Path, *, progress: Callable[[str], None] = lambda _: None) -> Stored | None:
    """`folder` is a namespace's. None if it is not there. Raises `StoreError`."""
    try:
        return _read(folder, progress) if folder.is_dir() else None
    except OSError as error:
        raise StoreError(f"cannot read the store at {error.filename or folder}: {error.strerror}") from None


def _read(folder: Path, progress: Callable[[str], None]) -> Stored:
    stored = Stored(folder)
    # Consolidation can leave a line in two files, so one id is one record.
    latest: dict[str, Record] = {}
    tombstones: dict[str, Record] = {}
    without_id: list[Record] = []
    for count, name in enumerate(data_files(folder)):
        if not count % _PROGRESS_EVERY:
            progress(f"reading the store: {count:,} files")
        flaws: list[Flaw] = []
        rows = _compacted(stored, name) if name.endswith(".parquet") else _lines(f"{folder}/{name}", flaws)
        for record, is_tombstone in _records(rows, flaws):
            lines = tombstones if is_tombstone else latest
            if not record.id and not is_tombstone:
                without_id.append(record)
            elif (name_of := record.id or record.key) not in lines or _is_later(record, lines[name_of]):
                lines[name_of] = record
        stored.torn += ((name, flaw) for flaw in flaws)

    stored.deleted = {name: tombstone.key for name, tombstone in tombstones.items()}
    for record in (*latest.values(), *without_id):
        name = record.id or record.key
        if name in tombstones and not _is_later(record, tombstones[name]):
            stored.deleted[name] = record.key  # a tombstone's own key can be `/unknown`
        else:
            stored.live.setdefault(record.key, []).append(record)
            stored.deleted.pop(name, None)
    return stored


def _is_later(record: Record, other: Record) -> bool:
    time, other_time = record.time, other.time
    return time is not None and other_time is not None and time > other_time


def data_files(folder: Path) -> Iterator[str]:
    """The JSONL and Parquet files that hold a namespace's records, relative to `folder`. Raises `OSError`."""
    return _walk(str(folder), "", {os.path.realpath(folder)})


def _walk(root: str, below: str, visited: set[str]) -> Iterator[str]:
    """Plain strings, since a `Path` for each of tens of thousands of files costs more than reading them."""
    with os.scandir(f"{root}/{below}") as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        name = below + entry.name
        if entry.name.startswith(".") or name in _NOT_MEMORIES:
            continue
        if entry.is_dir():
            if (real := os.path.realpath(entry.path)) not in visited:
                visited.add(real)
                yield from _walk(root, f"{name}/", visited)
        elif name.endswith((".jsonl", ".parquet")) and not name.endswith(".tmp.jsonl") and entry.is_file():
            yield name


def _compacted(stored: Stored, name: str) -> Iterator[tuple[int, Row]]:
    try:
        for number, row in enumerate(compacted(stored.folder / name), start=1):
            stored.compacted.add(as_id(row.get("id")) or "")
            yield number, row
    except StoreError as error:
        stored.parquet[name] = str(error)


def _lines(path: str, flaws: list[Flaw]) -> Iterator[tuple[int, Row]]:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        data = as_utf8(file.readall())
    return ((line, row) for line, _, row in objects(data, flaws, is_row=_is_row))


def _records(rows: Iterator[tuple[int, Row]], flaws: list[Flaw]) -> Iterator[tuple[Record, bool]]:
    """Each record, and whether it is a tombstone."""
    for line, row in rows:
        payload = row.get("payload")
        fields = payload | _given(row) if isinstance(payload, dict) else row
        key = fields.get("key")
        if not isinstance(key, str):
            flaws.append(Flaw(line, "has no key"))
            continue
        content = fields.get("embedding_text") or fields.get("content")
        kept = {"content": content, "timestamp": fields.get("timestamp")}
        yield Record(as_id(fields.get("id")) or "", key, kept), fields.get("action") == "tombstone"


def _given(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}


def _is_row(row: Row) -> bool:
    return "payload" in row or ("key" in row and "embedding_text" in row)
