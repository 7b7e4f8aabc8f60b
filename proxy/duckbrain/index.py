"""What a namespace's files hold, record by record. Blocking code; it changes nothing.

Both generations keep the latest line of each id, and a tombstone cancels a record that is no later than
itself. No route shows a tombstone, so only the files tell of a deletion. There are three questions:

- `read_index`, for recovery: where does each id stand, and would DuckBrain read its line? The index holds
  no text, so that a namespace of any size fits in memory.
- `deleted_under`, for a delivery in doubt: which of a key's records were deleted of late?
- `read_store`, for a census: what text has each key? It takes any row with a key, whoever wrote the file.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from proxy.duckbrain import damage
from proxy.duckbrain.files import (
    MANIFEST,
    Flaw,
    Row,
    StoreError,
    as_utf8,
    compacted,
    data_files,
    is_tombstone,
    objects,
    reading,
    time_of_row,
)
from proxy.duckbrain.replies import Record, as_id
from proxy.text import well_formed

_BLOCK = 2**15
_PROGRESS_EVERY = 500
# File times are coarse, and the clock that sets them can be stepped.
_SLACK = 3600.0


class Place(Enum):
    # A line that DuckBrain reads.
    LIVE = auto()
    # A line that it doesn't: its partition is not listed, or it is glued to another.
    HIDDEN = auto()
    COMPACTED = auto()
    DELETED = auto()
    ABSENT = auto()


class Sighting(NamedTuple):
    """A record without its text."""

    key: str
    time: float
    place: Place
    # Equal for an equal domain and content. None if the content is not text.
    likeness: int | None
    size: int
    # Relative to the namespace's folder. Empty for a record that was only served, or is only a tombstone.
    file: str = ""


def likeness(domain: object, content: object) -> int | None:
    return hash((domain, content)) if isinstance(content, str) and isinstance(domain, str) else None


def seen_of(record: Record) -> Sighting:
    """Of a record that DuckBrain has served."""
    domain, content = record.fields.get("domain"), record.fields.get("content")
    size = len(content) if isinstance(content, str) else 0
    return Sighting(record.key, record.time or 0.0, Place.LIVE, likeness(domain, content), size)


@dataclass
class Index:
    folder: Path
    exists: bool
    stamp: bytes = b""
    records: dict[str, Sighting] = field(default_factory=dict)
    # The file of each id's latest tombstone.
    tombstones: dict[str, str] = field(default_factory=dict)
    has_flaws: bool = False
    mode: int | None = None
    # Why each of these Parquet files could not be read.
    unread: dict[str, str] = field(default_factory=dict)

    def has_lines(self) -> bool:
        """Whether DuckBrain would serve something from these files, or fail on them."""
        return self.has_flaws or any(each.place is Place.LIVE for each in self.records.values())


def stamp_of(folder: Path, breathe: Callable[[], None] = lambda: None) -> bytes:
    """It changes whenever a file of the namespace does. Raises `StoreError`."""
    digest = hashlib.blake2b(digest_size=16)
    with reading(folder):
        for name in (MANIFEST, *data_files(folder)) if folder.is_dir() else ():
            breathe()
            with suppress(FileNotFoundError):
                status = os.stat(f"{folder}/{name}")  # noqa: PTH116
                digest.update(b"%s %d %d\n" % (os.fsencode(name), status.st_size, status.st_ctime_ns))
    return digest.digest()


def _mode(folder: Path) -> int:
    """Less those whom its owner has shut out of the store's folders around it, which may be lost with it."""
    own = folder.stat()
    mode = own.st_mode & 0o777
    for around in (each.stat() for each in folder.parents[:2]):
        if around.st_uid == own.st_uid and not around.st_mode & stat.S_IXOTH:
            mode &= 0o770 if around.st_mode & stat.S_IXGRP else 0o700
    return mode


def read_index(folder: Path, breathe: Callable[[], None] = lambda: None) -> Index:
    """Calls `breathe` often. Raises `StoreError`."""
    with reading(folder):
        index = Index(folder, folder.is_dir(), stamp_of(folder, breathe))
        index.mode = _mode(folder) if index.exists else None
        listed, records, removals = set(damage.partitions(folder).read), index.records, dict[str, Sighting]()
        for name in data_files(folder) if index.exists else ():
            for row, size, place in _rows(index, name, listed, breathe):
                memory_id, key = row.get("id"), row.get("key")
                if not (isinstance(memory_id, str) and isinstance(key, str)):
                    continue
                memory_id, at = well_formed(memory_id), time_of_row(row)
                if is_tombstone(row):
                    if memory_id not in removals or at > removals[memory_id].time:
                        removals[memory_id] = Sighting(well_formed(key), at, Place.DELETED, None, size)
                        index.tombstones[memory_id] = name
                elif (other := records.get(memory_id)) is None or _outranks(place, at, other):
                    like = likeness(row.get("domain"), row.get("embedding_text"))
                    records[memory_id] = Sighting(well_formed(key), at, place, like, size, name)
    for memory_id, removal in removals.items():
        record = records.get(memory_id, removal)
        if record.time <= removal.time:
            records[memory_id] = record._replace(place=Place.DELETED)
    return index


def _outranks(place: Place, at: float, other: Sighting) -> bool:
    return (-place.value, at) > (-other.place.value, other.time)


def _rows(
    index: Index, name: str, listed: Container[str], breathe: Callable[[], None]
) -> Iterator[tuple[Row, int, Place]]:
    if name.endswith(".parquet"):
        try:
            for row in compacted(index.folder / name):
                breathe()
                yield row, 0, Place.COMPACTED
        except StoreError as error:
            index.unread[name] = str(error)
        return
    place = Place.LIVE if name.rpartition("/")[0] in listed else Place.HIDDEN
    for block, has_flaws in blocks(index.folder, name):
        breathe()
        index.has_flaws |= has_flaws
        for raw, row, is_whole in block:
            yield row, len(raw), place if is_whole else Place.HIDDEN


def blocks(folder: Path, name: str) -> Iterator[tuple[list[tuple[bytes, Row, bool]], bool]]:
    """A file's objects, some at a time, each with whether it has its line to itself; and whether any line
    among them is damaged. Raises `StoreError`.
    """
    with reading(folder), open(f"{folder}/{name}", "rb") as file:  # noqa: PTH123
        while data := file.read(_BLOCK) + file.readline():
            flaws: list[Flaw] = []
            found = list(objects(data, flaws, is_row=lambda row: "id" in row and "action" in row))
            numbers = [number for number, _, _ in found]
            damaged = {flaw.line for flaw in flaws}
            damaged.update(one for one, other in pairwise(numbers) if one == other)
            yield [(raw, row, number not in damaged) for number, raw, row in found], bool(damaged)


def deleted_under(folder: Path, key: str, *, seconds: float) -> list[Record]:
    """The key's deleted records, at least those stored in the last `seconds`. Raises `OSError`."""
    names = _changed(folder, seconds + _SLACK)
    # By id, since a tombstone in another month's folder has neither the key nor the text.
    tombstones = (row for row in _recent_rows(folder, names, b"tombstone") if is_tombstone(row))
    deleted_at = {str(row.get("id")): time_of_row(row) for row in tombstones}
    return [
        Record(str(row["id"]), key, row | {"content": row.get("embedding_text")})
        for row in (_recent_rows(folder, names, b"") if deleted_at else ())
        if row.get("key") == key
        and not is_tombstone(row)
        and time_of_row(row) <= deleted_at.get(str(row.get("id")), -1)
    ]


def _changed(folder: Path, seconds: float) -> list[str]:
    """Counted back from the latest change, so that no other clock than the files' own is involved."""
    times = {}
    for name in data_files(folder):
        with suppress(FileNotFoundError):
            times[name] = os.stat(f"{folder}/{name}").st_mtime  # noqa: PTH116
    earliest = max(times.values(), default=0) - seconds
    return [name for name, at in times.items() if at >= earliest and name.endswith(".jsonl")]


def _recent_rows(folder: Path, names: list[str], having: bytes) -> Iterator[Row]:
    for name in names:
        for _, _, line in damage.lines(folder, name):
            if having in line and isinstance(row := damage.parse(line), dict):
                yield row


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
    with reading(folder):
        return _read(folder, progress) if folder.is_dir() else None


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
        for record, is_deletion in _records(rows, flaws):
            lines = tombstones if is_deletion else latest
            if not record.id and not is_deletion:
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
        yield Record(as_id(fields.get("id")) or "", key, kept), is_tombstone(fields)


def _given(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}


def _is_row(row: Row) -> bool:
    return "payload" in row or ("key" in row and "embedding_text" in row)
