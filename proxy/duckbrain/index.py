"""Where each record of a namespace stands in DuckBrain's files. Blocking code; it changes nothing.

The index holds no text, so that a namespace of any size fits in memory. Both generations keep the latest
line of each id, and read only whole lines in the partitions that the manifest lists. A tombstone cancels a
record that is no later than itself. No route shows a tombstone, so only the files tell of a deletion.
"""

import hashlib
import os
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from proxy.duckbrain import damage
from proxy.duckbrain.files import (
    Flaw,
    Row,
    StoreError,
    compacted,
    data_files,
    is_tombstone,
    objects,
    reading,
    time_of_row,
)
from proxy.duckbrain.replies import Record
from proxy.text import well_formed

_BLOCK = 2**15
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


class Seen(NamedTuple):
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


def seen_of(record: Record) -> Seen:
    """Of a record that DuckBrain has served."""
    domain, content = record.fields.get("domain"), record.fields.get("content")
    size = len(content) if isinstance(content, str) else 0
    return Seen(record.key, record.time or 0.0, Place.LIVE, likeness(domain, content), size)


@dataclass
class Index:
    folder: Path
    exists: bool
    stamp: bytes = b""
    records: dict[str, Seen] = field(default_factory=dict)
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
        for name in (damage.MANIFEST, *data_files(folder)) if folder.is_dir() else ():
            breathe()
            with suppress(FileNotFoundError):
                status = os.stat(f"{folder}/{name}")  # noqa: PTH116
                digest.update(b"%s %d %d\n" % (os.fsencode(name), status.st_size, status.st_ctime_ns))
    return digest.digest()


def read_index(folder: Path, breathe: Callable[[], None] = lambda: None) -> Index:
    """Calls `breathe` often. Raises `StoreError`."""
    with reading(folder):
        index = Index(folder, folder.is_dir(), stamp_of(folder, breathe))
        index.mode = folder.stat().st_mode & 0o777 if index.exists else None
        listed, records, removals = set(damage.partitions(folder).read), index.records, dict[str, Seen]()
        for name in data_files(folder) if index.exists else ():
            for row, size, place in _rows(index, name, listed, breathe):
                memory_id, key = row.get("id"), row.get("key")
                if not (isinstance(memory_id, str) and isinstance(key, str)):
                    continue
                memory_id, at = well_formed(memory_id), time_of_row(row)
                if is_tombstone(row):
                    if memory_id not in removals or at > removals[memory_id].time:
                        removals[memory_id] = Seen(well_formed(key), at, Place.DELETED, None, size)
                        index.tombstones[memory_id] = name
                elif (other := records.get(memory_id)) is None or _outranks(place, at, other):
                    like = likeness(row.get("domain"), row.get("embedding_text"))
                    records[memory_id] = Seen(well_formed(key), at, place, like, size, name)
    for memory_id, removal in removals.items():
        record = records.get(memory_id, removal)
        if record.time <= removal.time:
            records[memory_id] = record._replace(place=Place.DELETED)
    return index


def _outranks(place: Place, at: float, other: Seen) -> bool:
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
