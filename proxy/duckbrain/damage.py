"""Finds what keeps DuckBrain from reading a namespace's files. Blocking code; it changes nothing.

`store.py` saves every record that it can. This reads as strictly as DuckBrain does: only the partitions in
the manifest, in its order, and one whole object to a line.
"""

import codecs
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import orjson

from proxy.duckbrain.inference import SAMPLED_FILES, Found, Guess, Misfit, Place
from proxy.duckbrain.jsonl import Row, loads, objects
from proxy.duckbrain.write import DOMAINS

MANIFEST = "manifest.json"
# Of each cause. One bad caller can leave the same fault in every line.
_MOST_KEPT = 10


class Harm(StrEnum):
    # August then serves nothing, and November skips the line.
    TORN = "torn"
    ZEROS = "zero_bytes"
    GLUED = "glued"
    FUSED = "fused"
    SURROGATE = "lone_surrogate"
    # Harmless until the next write to that file.
    NO_NEWLINE = "no_newline"
    # These hide records on both generations.
    NO_MANIFEST = "manifest_lost"
    BAD_MANIFEST = "manifest_corrupt"
    UNLISTED = "partition_unlisted"
    PARQUET = "parquet"


class Damage(NamedTuple):
    cause: Harm | Misfit
    # Relative to the namespace's folder.
    file: str
    line: int | None
    # Completes "line 7 …", or the file's name. It never quotes a record.
    what: str


@dataclass
class Examined:
    folder: Path
    files: int = 0
    # Those in the manifest's partitions that no tombstone cancels.
    live_records: int = 0
    tombstones: int = 0
    damage: list[Damage] = field(default_factory=list)
    # How often each cause was found, which may be more than `damage` holds.
    totals: dict[Harm | Misfit, int] = field(default_factory=dict)

    def note(self, damage: Damage) -> None:
        self.totals[damage.cause] = self.totals.get(damage.cause, 0) + 1
        if self.totals[damage.cause] <= _MOST_KEPT:
            self.damage.append(damage)


def examine(folder: Path, *, has_columns: bool, progress: Callable[[str], None] = lambda _: None) -> Examined:
    """With `has_columns`, as for August, records are held against the guessed types. Raises `OSError`."""
    examined, guess = Examined(folder), Guess()
    files = [
        f"{partition}/{name}"
        for partition in _partitions(examined)
        for name in _names(folder / partition)
        if name.endswith(".jsonl")
    ]
    added, removed = set[str](), set[str]()

    def note(found: Iterator[Found] | list[Found]) -> None:
        for cause, place, what in found:
            examined.note(Damage(cause, *place, what))

    def rows(names: list[str]) -> Iterator[tuple[Row, Place]]:
        for name in names:
            examined.files += 1
            progress(f"reading the store: {examined.files:,} of {len(files):,} files")
            for row, place in _rows(examined, name):
                (removed if row.get("action") == "tombstone" else added).add(str(row.get("id")))
                if has_columns:
                    yield row, place

    for row, place in rows(files[:SAMPLED_FILES]):
        guess.learn(row, place)
    note(guess.settle())
    for row, place in rows(files[SAMPLED_FILES:]):
        note(guess.misfits(row, place))
    examined.live_records, examined.tombstones = len(added - removed), len(removed)
    return examined


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def _partitions(examined: Examined) -> list[str]:
    """Those that the manifest lists or, if it is unusable, those that it should."""
    folder, on_disk = examined.folder, []
    for partition in (f"{domain}/{month}" for domain in DOMAINS for month in _names(folder / domain)):
        names = _names(folder / partition)
        if any(name.endswith(".jsonl") for name in names):
            on_disk.append(partition)
        for name in (name for name in names if name.endswith(".parquet")):
            examined.note(Damage(Harm.PARQUET, f"{partition}/{name}", None, "is Parquet, which no read sees"))
    try:
        manifest = loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        if on_disk:
            examined.note(Damage(Harm.NO_MANIFEST, MANIFEST, None, "is missing, so no partition is read"))
        return on_disk
    except ValueError as error:
        examined.note(
            Damage(Harm.BAD_MANIFEST, MANIFEST, getattr(error, "lineno", None), "is not valid JSON")
        )
        return on_disk
    listed = manifest.get("partitions") if isinstance(manifest, dict) else None
    if not isinstance(listed, list) or not all(
        isinstance(each, str) and each.isprintable() for each in listed
    ):
        examined.note(Damage(Harm.BAD_MANIFEST, MANIFEST, None, "has no list of partitions"))
        return on_disk
    partitions = [os.path.normpath(each.lstrip("/")) for each in listed]
    for partition in (each for each in on_disk if each not in partitions):
        examined.note(Damage(Harm.UNLISTED, partition, None, f"is not in {MANIFEST}, so it is not read"))
    return partitions


def _rows(examined: Examined, name: str) -> Iterator[tuple[Row, Place]]:
    path = examined.folder / name
    if not path.is_file():  # opening a pipe would block
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            row = _parse(line.removeprefix(codecs.BOM_UTF8) if number == 1 else line)
            if not isinstance(row, dict):
                examined.note(Damage(row[0], name, number, row[1]))
                continue
            if not line.endswith(b"\n"):
                what = "lacks its newline, so the next write will be glued to it"
                examined.note(Damage(Harm.NO_NEWLINE, name, number, what))
            yield row, Place(name, number)


def _parse(line: bytes) -> Row | tuple[Harm, str]:
    try:
        row = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            row = loads(line)  # DuckDB too takes a NaN
        except ValueError:
            return _break_in(line)
        if _has_surrogate(row):
            return Harm.SURROGATE, "has a lone surrogate (half a character) in a string"
    return row if isinstance(row, dict) else (Harm.TORN, "is not a JSON object")


def _has_surrogate(value: object) -> bool:
    stack = [value]
    while stack:
        each = stack.pop()
        if isinstance(each, dict):
            stack += (*each, *each.values())
        elif isinstance(each, list):
            stack += each
        elif isinstance(each, str) and any("\ud800" <= char <= "\udfff" for char in each):
            return True
    return False


def _break_in(line: bytes) -> tuple[Harm, str]:
    """A whole record in a broken line is a write that got its 201, so the mending must keep it."""

    def is_record(row: Row) -> bool:
        return {"id", "key", "action"} <= row.keys()

    whole = next((raw for _, raw, row in objects(line, [], is_row=is_record) if is_record(row)), None)
    if whole is None:
        return (Harm.ZEROS, "has a run of zero bytes") if b"\0" in line else (Harm.TORN, "is torn")
    if start := line.find(whole):
        debris = "zero bytes" if b"\0" in line[:start] else "a torn line"
        return Harm.GLUED, f"starts with {debris}: a whole record is glued on after byte {start}"
    return Harm.FUSED, f"lacks the newline after its first record, which ends at byte {len(whole)}"
