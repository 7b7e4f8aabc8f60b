"""Finds what keeps DuckBrain from reading a namespace's files. Blocking code; it changes nothing.

`files.py` saves every record that it can. This reads as strictly as DuckBrain does: only the partitions in
the manifest, in its order, and one whole object to a line.
"""

import codecs
import os
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import orjson

from proxy.duckbrain.files import MANIFEST, Row, is_tombstone, loads, objects
from proxy.duckbrain.inference import File, Guess, Misfit
from proxy.duckbrain.write import DOMAINS

HAS_SURROGATE = "has a lone surrogate (half a character) in a string"
LACKS_NEWLINE = "lacks its newline, so the next write will be glued to it"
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


class Partitions(NamedTuple):
    # What a usable manifest lists, as it spells them.
    listed: list[str]
    # The other partitions that have files.
    unlisted: list[str]
    damage: list[Damage]

    @property
    def read(self) -> list[str]:
        """The folders of `listed`, in the order in which DuckBrain reads them."""
        return [os.path.normpath(each.lstrip("/")) for each in self.listed]


def examine(folder: Path, *, has_columns: bool, progress: Callable[[str], None] = lambda _: None) -> Examined:
    """With `has_columns`, as for August, records are held against the guessed types. Raises `OSError`."""
    examined, guess, found = Examined(folder), Guess(), partitions(folder)
    for damage in found.damage:
        examined.note(damage)
    has_manifest = not any(damage.file == MANIFEST for damage in found.damage)
    names = [
        name for each in (found.read if has_manifest else found.unlisted) for name in chunks(folder, each)
    ]
    added, removed, files = set[str](), set[str](), list[File]()
    for name in names:
        examined.files += 1
        progress(f"reading the store: {examined.files:,} of {len(names):,} files")
        shapes, numbers = array("I"), array("I")
        for number, _, line in lines(folder, name):
            row = parse(line)
            if not isinstance(row, dict):
                examined.note(Damage(row[0], name, number, row[1]))
                continue
            if not line.endswith(b"\n"):
                examined.note(Damage(Harm.NO_NEWLINE, name, number, LACKS_NEWLINE))
            (removed if is_tombstone(row) else added).add(str(row.get("id")))
            if has_columns:
                shapes.append(guess.shape(row))
                numbers.append(number)
        files.append(File(name, shapes, numbers))
    for misfit in guess.misfits(files):
        other = f" ({misfit.other})" if misfit.other else ""
        examined.note(Damage(misfit.cause, *misfit.place, misfit.what + other))
    examined.live_records, examined.tombstones = len(added - removed), len(removed)
    return examined


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def chunks(folder: Path, partition: str) -> list[str]:
    """The files of a partition that DuckBrain reads, in its order, relative to `folder`."""
    return [f"{partition}/{name}" for name in _names(folder / partition) if name.endswith(".jsonl")]


def partitions(folder: Path) -> Partitions:
    on_disk, damage = [], []
    for partition in (f"{domain}/{month}" for domain in DOMAINS for month in _names(folder / domain)):
        names = _names(folder / partition)
        if any(name.endswith(".jsonl") for name in names):
            on_disk.append(partition)
        for name in (name for name in names if name.endswith(".parquet")):
            damage.append(Damage(Harm.PARQUET, f"{partition}/{name}", None, "is Parquet, which no read sees"))

    def unusable(cause: Harm, what: str, line: int | None = None) -> Partitions:
        return Partitions([], on_disk, [*damage, Damage(cause, MANIFEST, line, what)])

    try:
        manifest = loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        if not on_disk:
            return Partitions([], [], damage)
        return unusable(Harm.NO_MANIFEST, "is missing, so no partition is read")
    except ValueError as error:
        return unusable(Harm.BAD_MANIFEST, "is not valid JSON", getattr(error, "lineno", None))
    listed = manifest.get("partitions") if isinstance(manifest, dict) else None
    if not isinstance(listed, list) or not all(
        isinstance(each, str) and each.isprintable() for each in listed
    ):
        return unusable(Harm.BAD_MANIFEST, "has no list of partitions")
    read = set(Partitions(listed, [], []).read)
    unlisted = [each for each in on_disk if each not in read]
    damage += (
        Damage(Harm.UNLISTED, each, None, f"is not in {MANIFEST}, so it is not read") for each in unlisted
    )
    return Partitions(listed, unlisted, damage)


def lines(folder: Path, name: str) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank, after its number and the byte at which it starts."""
    path = f"{folder}/{name}"
    if not os.path.isfile(path):  # noqa: PTH113 - opening a pipe would block
        return
    with open(path, "rb") as file:  # noqa: PTH123 - a Path costs more than reading a one-line file
        end = 0
        for number, line in enumerate(file, start=1):
            end += len(line)
            if number == 1:
                line = line.removeprefix(codecs.BOM_UTF8)
            if line and not line.isspace():
                yield number, end - len(line), line


def parse(line: bytes) -> Row | tuple[Harm, str]:
    """The row, or why DuckBrain cannot read the line."""
    try:
        row = orjson.loads(line)
    except orjson.JSONDecodeError:
        try:
            row = loads(line)  # DuckDB too takes a NaN
        except ValueError:
            return _break_in(line)
        if _has_surrogate(row):
            return Harm.SURROGATE, HAS_SURROGATE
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
    """A whole record in a broken line is a write that got its 201, so a repair must keep it."""

    def is_record(row: Row) -> bool:
        return {"id", "key", "action"} <= row.keys()

    whole = next((raw for _, raw, row in objects(line, [], is_row=is_record) if is_record(row)), None)
    if whole is None:
        return (Harm.ZEROS, "has a run of zero bytes") if b"\0" in line else (Harm.TORN, "is torn")
    if start := line.find(whole):
        debris = "zero bytes" if b"\0" in line[:start] else "a torn line"
        return Harm.GLUED, f"starts with {debris}: a whole record is glued on after byte {start}"
    return Harm.FUSED, f"lacks the newline after its first record, which ends at byte {len(whole)}"
