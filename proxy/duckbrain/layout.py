"""Where August puts the lines of a namespace, and whether it could still read them after some more. No I/O.

`inference.py` says what DuckDB makes of some files. This says which files there will be. Of the files after
the sample it keeps only the distinct shapes, so they take next to no memory.

A file can leave the sample, since `current.jsonl` sorts after the numbered files. None ever comes back.
"""

import copy
from array import array
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from proxy.duckbrain.inference import (
    BATCH_ROWS,
    SAMPLED_FILES,
    SAMPLED_ROWS,
    File,
    Found,
    Guess,
    Misfit,
    Place,
    Sample,
)
from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.lines import as_line

CURRENT = "current.jsonl"
_FILE_LINES, _FILE_BYTES = 1000, 2**20
# A sample of more distinct values than this takes over a tenth of a second to judge, and gets no verdict.
_LARGEST_SAMPLE = 100_000


class Line(NamedTuple):
    partition: str
    row: Row


class Harm(NamedTuple):
    found: Found
    # Whether the fault lies in a new line. Otherwise an earlier one no longer fits.
    is_own: bool


@dataclass
class _File:
    name: str
    partition: str
    # The place of its partition in the manifest.
    rank: int
    shapes: "array[int]"
    lines: int = 0
    size: int = 0

    @property
    def is_full(self) -> bool:
        return self.lines >= _FILE_LINES or self.size >= _FILE_BYTES


class _Partition(NamedTuple):
    rank: int
    last_number: int = 0
    # Of `current.jsonl`, wherever that is.
    lines: int = 0
    size: int = 0
    # A file of it after the sample.
    late: str | None = None


class Layout:
    def __init__(self) -> None:
        self._guess = Guess()
        self._met: set[int] = set()
        self._partitions: dict[str, _Partition] = {}
        self._sampled: list[_File] = []
        # Where each shape first occurs after the sample, and those that `_sample` has yet to pass.
        self._late: dict[int, Place] = {}
        self._unjudged: list[int] = []
        self._sample: Sample | None = None
        self._fault: Found | None = None
        self._vouched: int | None = None
        self._weighed, self._values = 0, 0

    @property
    def weight(self) -> int:
        """About how many times 100 bytes it takes."""
        sizes = self._guess.sizes
        self._weighed, self._values = len(sizes), self._values + sum(sizes[self._weighed :])
        return (
            50 + self._values + len(self._partitions) + sum(len(each.shapes) for each in self._sampled) // 25
        )

    @property
    def can_be_merged(self) -> bool:
        """Whether one file for each partition would bring all of it into the sample."""
        return len(self._partitions) <= SAMPLED_FILES

    def knows(self, lines: Iterable[Line]) -> bool:
        """Whether it has, or has been tried with, lines of their shapes."""
        return all(self._guess.shape(line.row) in self._met for line in lines)

    def vouch_for(self, row: Row) -> None:
        """A read has shown that the sample has these names, be it in a line that is not known."""
        self.fault()
        if self._sample and _lacks_a_name(self._sample, shape := self._guess.shape(row)):
            self._vouched, self._sample = shape, None

    def list_partition(self, partition: str) -> _Partition:
        """Its place in the manifest is that of its files, even of those that are yet to come."""
        return self._partitions.setdefault(partition, _Partition(len(self._partitions)))

    def open(self, partition: str, name: str) -> None:
        """A file that exists, and has no line so far."""
        known = self.list_partition(partition)
        if (number := name.removesuffix(".jsonl")).isascii() and number.isdigit():
            self._partitions[partition] = known._replace(last_number=max(known.last_number, int(number)))
        file = _File(f"{partition}/{name}", partition, known.rank, array("I"))
        insort(self._sampled, file, key=lambda each: (each.rank, each.name))
        out = self._sampled.pop() if len(self._sampled) > SAMPLED_FILES else None
        if out is not file:
            self._sample = None
        if out:
            self._partitions[out.partition] = self._partitions[out.partition]._replace(late=out.name)
            for number_in_file, shape in enumerate(out.shapes, start=1):
                self._late.setdefault(shape, Place(out.name, number_in_file))

    def put(self, partition: str, name: str, row: Row, size: int) -> Place:
        """A line of `size` bytes at the end of a file that has been opened."""
        shape, path, known = self._guess.shape(row), f"{partition}/{name}", self._partitions[partition]
        self._met.add(shape)
        if name == CURRENT:
            known = self._partitions[partition] = known._replace(
                lines=known.lines + 1, size=known.size + size
            )
        file = next((each for each in reversed(self._sampled) if each.name == path), None)
        if file:
            file.lines, file.size = file.lines + 1, file.size + size
        place = Place(path, file.lines if file else known.lines if name == CURRENT else 1)
        if file and file.lines <= SAMPLED_ROWS:
            batch = len(file.shapes) - len(file.shapes) % BATCH_ROWS
            if self._sample and (self._sample.has_maps or shape not in file.shapes[batch:]):
                self._sample = None
            file.shapes.append(shape)
        elif shape not in self._late:
            self._late[shape] = place
            self._unjudged.append(shape)
        return place

    def append(self, line: Line) -> Place:
        """Put a line where DuckBrain would."""
        partition, size = line.partition, len(as_line(line.row))
        known = self._partitions.get(partition, _Partition(0))
        if line.row.get("action") == "tombstone":
            roomy = (each.name for each in self._sampled if each.partition == partition and not each.is_full)
            name = (next(roomy, known.late) or "").rpartition("/")[2]
            if not name:
                self.open(partition, name := f"chunk_{len(self._sampled):02}.jsonl")
        elif known.lines >= _FILE_LINES or (known.lines and known.size + size > _FILE_BYTES):
            self.open(partition, name := f"{known.last_number + 1:04}.jsonl")
        else:
            name = CURRENT
            if not known.lines and not any(each.name == f"{partition}/{name}" for each in self._sampled):
                self.open(partition, name)
        return self.put(partition, name, line.row, size + 1)

    def after(self, lines: Iterable[Line]) -> tuple["Layout", Harm | None]:
        """A copy that has these lines too, and the harm that they do. What is unreadable takes none."""
        was_readable = not self.fault()
        later = copy.copy(self)
        later._partitions, later._late = dict(self._partitions), dict(self._late)
        later._sampled = [replace(each, shapes=each.shapes[:]) for each in self._sampled]
        later._unjudged = self._unjudged[:]
        places = [later.append(line) for line in lines]
        found = later.fault() if was_readable else None
        return later, Harm(found, found.place in places) if found else None

    def fault(self) -> Found | None:
        """A reason why August can't read it."""
        if self._sample is None:
            files = [File(each.name, each.shapes, range(1, len(each.shapes) + 1)) for each in self._sampled]
            if (
                sum(self._guess.sizes[shape] for each in files for shape in set(each.shapes))
                > _LARGEST_SAMPLE
            ):
                return None
            self._sample = self._guess.sample(files)
            if self._vouched is not None and files and _lacks_a_name(self._sample, self._vouched):
                files[0] = File(files[0].name, [self._vouched, *files[0].shapes], [0, *files[0].lines])
                self._sample = self._guess.sample(files)
            self._fault, self._unjudged = next(iter(self._sample.clashes), None), [*reversed(self._late)]
        while self._unjudged and not self._fault:
            shape = self._unjudged.pop()
            for cause, what in self._sample.misfits(shape)[:1]:
                self._fault = Found(cause, self._late[shape], what, is_sampled=False)
        return self._fault


def _lacks_a_name(sample: Sample, shape: int) -> bool:
    return any(cause is Misfit.LATE_NAME for cause, _ in sample.misfits(shape))
