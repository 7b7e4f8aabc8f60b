"""Says whether August can read a namespace, by following how it guesses the columns. No I/O.

DuckDB picks a type for each field and each attribute from a *sample*: the first 20,480 rows of each of the
first 32 files. One value that it cannot read as that type fails every query. This follows its rules as far
as they have been observed.

Only a row's *shape* matters: its names, and the kind of each value. Most rows share a few shapes, so each
shape gets a number, and a file is judged as a list of those numbers.

- A `Guess` finds the rows of some files that do not fit.
- `examples_first` and `left_out` order and choose lines so that they do fit, for a restore or a repair.
- A `Layout` says in which file DuckBrain would put a write, and whether it could read the namespace then.
"""

import copy
import re
from array import array
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from proxy.duckbrain.files import Row, as_line, is_tombstone

SAMPLED_FILES = 32
SAMPLED_ROWS = 20_480
# DuckDB tries the formats of dates on this many rows of a file at a time.
BATCH_ROWS = 2048
_DEEPEST = 100
# An object with rarer names than this, or with this many of one type, is read as a map, which takes any name.
_MANY_NAMES = 200
_RAREST_NAMES = 0.1

_DAY, _CLOCK = r"\d{4}-\d\d?-\d\d?", r"\d\d?:\d\d:\d\d"
# A column of only such strings gets a type of its own: the first word. The rest is its format.
# DuckDB tries them in this order, and never goes back to one that failed.
_TYPED = {
    "time": _CLOCK,
    "date year first": _DAY,
    "date year last": r"\d\d?-\d\d?-\d{4}",
    "timestamp with T and Z": f"{_DAY}T{_CLOCK}Z",
    "timestamp with a space": f"{_DAY} {_CLOCK}",
    "UUID": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_FORMS = {
    "time": "a time as hh:mm:ss",
    "date year first": "a date as YYYY-MM-DD",
    "date year last": "a date as DD-MM-YYYY",
    "timestamp with T and Z": "a timestamp as YYYY-MM-DDThh:mm:ssZ",
    "timestamp with a space": "a timestamp as YYYY-MM-DD hh:mm:ss",
    "UUID": "a UUID",
}
_RANK = {kind: rank for rank, kind in enumerate(_TYPED)}
# Text in the sample. After it, DuckDB casts these into a column of numbers, or of booleans.
_CASTABLE = {"numeral": r"\s*[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?\s*", "truth": "(?i:true|false)"}
_STRING_KINDS = ("text", *_TYPED, *_CASTABLE)
_string = re.compile(
    r"(?=[\s\d+a-fA-FtT-])(?:" + "|".join(f"({each})" for each in (_TYPED | _CASTABLE).values()) + ")",
    re.ASCII,
).fullmatch
_LONGEST_TYPED = 36
_NUMBERS = {"integer", "huge integer", "fraction"}
_LATE = f"the first {SAMPLED_ROWS:,} lines of the first {SAMPLED_FILES} files"

CURRENT = "current.jsonl"
_FILE_LINES, _FILE_BYTES = 1000, 2**20
# A sample of more distinct values than this takes over a tenth of a second to judge, and gets no verdict.
_LARGEST_SAMPLE = 100_000

# None, a kind, ("object", names, their shapes) or ("array", the shapes of its items, how many of each).
_Shape = str | tuple[str, tuple[Any, ...], tuple[Any, ...]] | None


class Misfit(StrEnum):
    CASE_CLASH = "case_clash"
    HUGE_INTEGER = "huge_integer"
    DATE_FORMATS = "date_formats"
    LATE_NAME = "late_name"
    LATE_TYPE = "late_type"


class Position(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class Mismatch(NamedTuple):
    cause: Misfit
    place: Position
    # Completes "line 7 …". It names members, and never quotes a value.
    what: str
    # Where the other side of a clash is.
    other: Position | None = None
    is_sampled: bool = True


class File(NamedTuple):
    name: str
    # For each row: its number from `Guess.shape`, and its line.
    shapes: Sequence[int]
    lines: Sequence[int]


class Guess:
    """Give it each row for its shape's number, then ask about any files made of those rows."""

    def __init__(self) -> None:
        self._numbers: dict[_Shape, int] = {}
        self._shapes: list[_Shape] = []
        # How many values each shape has, which is what it costs to keep and to judge.
        self.sizes: list[int] = []

    def shape(self, row: Row) -> int:
        shape = _shape(row, 0)
        number = self._numbers.setdefault(shape, len(self._shapes))
        if number == len(self._shapes):
            self._shapes.append(shape)
            self.sizes.append(_size(shape))
        return number

    def misfits(self, files: Sequence[File]) -> Iterator[Mismatch]:
        """`files` are all of a namespace's, empty ones too, in the order in which DuckBrain reads them."""
        sample = self.sample(files)
        yield from sample.clashes
        yield from self._after_the_sample(sample, files)

    def sample(self, files: Sequence[File]) -> "Sample":
        record = _Column("the record", Position("", 0))
        # All columns share one format for dates, and one for timestamps: the last that any column took.
        formats: dict[str, tuple[str, _Column]] = {}
        for file in files[:SAMPLED_FILES]:
            for start in range(0, min(len(file.shapes), SAMPLED_ROWS), BATCH_ROWS):
                shapes, lines = (each[start : start + BATCH_ROWS] for each in (file.shapes, file.lines))
                first_lines = dict(zip(reversed(shapes), reversed(lines), strict=True))
                for number, count in Counter(shapes).items():
                    record.learn(self._shapes[number], Position(file.name, first_lines[number]), count)
                for column in record.with_descendants():
                    column.try_formats(formats)
        record.settle()
        clashes = [found for column in record.with_descendants() for found in column.clashes(formats)]
        return Sample(record, self._shapes, clashes)

    def _after_the_sample(self, sample: "Sample", files: Sequence[File]) -> Iterator[Mismatch]:
        verdicts: dict[int, list[tuple[Misfit, str]]] = {}
        for position, file in enumerate(files):
            start = SAMPLED_ROWS if position < SAMPLED_FILES else 0
            distinct = set(file.shapes[start:])
            for number in distinct:
                if number not in verdicts:
                    verdicts[number] = sample.misfits(number)
            if any(verdicts[number] for number in distinct):
                for number, line in zip(file.shapes[start:], file.lines[start:], strict=True):
                    for cause, what in verdicts[number]:
                        yield Mismatch(cause, Position(file.name, line), what, is_sampled=False)


class Sample:
    """The columns that DuckDB has settled on, and what is wrong within the rows that it took them from."""

    def __init__(self, record: "_Column", shapes: Sequence[_Shape], clashes: list[Mismatch]) -> None:
        self.clashes = clashes
        # A map turns into columns once its names are frequent, so a row of a known shape can do harm.
        self.has_maps = any("object" in each.kinds and each.items for each in record.with_descendants())
        self._record = record
        self._shapes = shapes

    def misfits(self, shape: int) -> list[tuple[Misfit, str]]:
        """For a row outside the sample."""
        if not self._record.values:
            return [(Misfit.LATE_NAME, f"is a record, and the first {SAMPLED_FILES} files have none")]
        return [*self._record.misfits(self._shapes[shape])]


def is_moment(value: object) -> bool:
    """Whether DuckDB may take it for a date or a time."""
    kind = _shape(value, 0) if isinstance(value, str) else None
    return kind in _TYPED and kind != "UUID"


def _size(shape: _Shape) -> int:
    return 1 + sum(map(_size, shape[2 if shape[0] == "object" else 1])) if isinstance(shape, tuple) else 1


def _shape(value: Any, depth: int) -> _Shape:
    kind = type(value)
    if kind is str:
        match = _string(value) if len(value) <= _LONGEST_TYPED else None
        return _STRING_KINDS[match.lastindex or 0] if match else "text"
    if kind is int and -(2**63) <= value < 2**64:
        return "integer" if value < 2**63 else "huge integer"
    if value is None or depth > _DEEPEST:
        return None
    if kind is dict:
        return "object", tuple(value), tuple([_shape(member, depth + 1) for member in value.values()])
    if kind is list:
        items = Counter([_shape(item, depth + 1) for item in value])
        # Only objects are counted by DuckDB, and each length of a list of words would be a shape of its own.
        return "array", tuple(items), tuple([n if type(item) is tuple else 1 for item, n in items.items()])
    return "boolean" if kind is bool else "fraction"


@dataclass
class _Column:
    label: str
    place: Position
    # How many rows have it, and in how many of those it is null.
    values: int = 0
    nulls: int = 0
    # Where each kind of value was first seen.
    kinds: dict[str, Position] = field(default_factory=dict)
    members: dict[str, "_Column"] = field(default_factory=dict)
    # What an array holds or, once settled, a map.
    items: "_Column | None" = None
    # The typed strings in the current batch.
    batch: set[str] = field(default_factory=set)

    def learn(self, shape: _Shape, place: Position, count: int) -> None:
        self.values += count
        if shape is None:
            self.nulls += count
            return
        self.kinds.setdefault(_kind(shape), place)
        if isinstance(shape, str):
            if shape in _TYPED:
                self.batch.add(shape)
        elif shape[0] == "object":
            for name, member in zip(shape[1], shape[2], strict=True):
                if name not in self.members:
                    self.members[name] = _Column(_label(name), place)
                self.members[name].learn(member, place, count)
        else:
            self.items = self.items or _Column(self.label, place)
            for item, times in zip(shape[1], shape[2], strict=True):
                self.items.learn(item, place, count * times)

    def try_formats(self, formats: dict[str, tuple[str, "_Column"]]) -> None:
        """DuckDB moves on to a format that fits this batch, and does not look at earlier batches again."""
        if not self.batch:
            return
        kind, others, self.batch = self.batch.pop(), self.batch, set()
        if not self.kinds.keys() <= _TYPED.keys():
            return
        shared, _ = formats.get(_type(kind), (kind, self))
        if others or any(_RANK[each] > _RANK[kind] for each in (*self.kinds, shared)):
            self.kinds["text"] = self.place
        elif _type(kind) not in formats or shared != kind:
            formats[_type(kind)] = kind, self

    def settle(self) -> None:
        """Then a column without kinds takes any value, and an object without members any name."""
        if "text" in self.kinds or self._is_mixed():
            self.kinds, self.members, self.items = {}, {}, None
        elif self.members:
            names, uses = len(self.members), sum(each.values for each in self.members.values())
            is_sparse = uses <= _RAREST_NAMES * names * (self.values - self.nulls)
            if is_sparse or names >= _MANY_NAMES:
                merged = _Column(self.label, self.place)
                for member in self.members.values():
                    merged.absorb(member)
                if is_sparse or not merged._is_mixed():
                    self.members, self.items = {}, merged
        for child in self._children():
            child.settle()

    def _is_mixed(self) -> bool:
        sorts = {"number" if kind in _NUMBERS else "text" if kind in _TYPED else kind for kind in self.kinds}
        return len(sorts) > 1

    def absorb(self, other: "_Column") -> None:
        """All the values of a map share one type."""
        self.values += other.values
        self.nulls += other.nulls
        self.kinds = other.kinds | self.kinds
        if len({_type(kind) for kind in self.kinds if kind in _TYPED}) > 1:
            self.kinds["text"] = self.place
        for name, member in other.members.items():
            self.members.setdefault(name, _Column(member.label, member.place)).absorb(member)
        if other.items:
            self.items = self.items or _Column(self.label, other.items.place)
            self.items.absorb(other.items)

    def _children(self) -> list["_Column"]:
        return [*self.members.values(), *([self.items] if self.items else [])]

    def with_descendants(self) -> Iterator["_Column"]:
        yield self
        for child in self._children():
            yield from child.with_descendants()

    def clashes(self, formats: dict[str, tuple[str, "_Column"]]) -> Iterator[Mismatch]:
        """What is wrong within the sample."""
        spellings: dict[bytes, _Column] = {}
        for name, member in self.members.items():
            first = spellings.setdefault(name.encode().lower(), member)  # DuckDB folds ASCII letters only
            if first is not member:
                said = f"has {member.label}, which differs only in case from {first.label}"
                yield Mismatch(Misfit.CASE_CLASH, member.place, said, first.place)
        if "huge integer" in self.kinds and "fraction" not in self.kinds:
            yield Mismatch(Misfit.HUGE_INTEGER, self.kinds["huge integer"], self._huge())
        if typed := sorted(self.kinds.keys() & _TYPED.keys(), key=_RANK.__getitem__):
            taken, taker = formats.get(_type(typed[-1]), (typed[-1], self))
            if typed[0] != taken:
                if _type(typed[0]) != _type(taken) and taken in self.kinds:  # no other column has a part
                    taker = self
                said = f"has {_FORMS[taken]} in {taker.label}, while {self.label} has {_FORMS[typed[0]]}"
                place, other = taker.kinds.get(taken, taker.place), self.kinds[typed[0]]
                yield Mismatch(Misfit.DATE_FORMATS, place, said + " elsewhere" * (place != other), other)

    def misfits(self, shape: _Shape) -> Iterator[tuple[Misfit, str]]:
        """For a value outside the sample."""
        if shape is None or not self.kinds:
            return
        kind = _kind(shape)
        if kind == "huge integer" and self.kinds.keys() == {"integer"}:
            yield Misfit.HUGE_INTEGER, self._huge()
        elif not self._takes(shape if isinstance(shape, str) else kind):
            had = next(iter(self.kinds))
            yield Misfit.LATE_TYPE, f"has another type in {self.label} ({kind}) than {_LATE} have ({had})"
        elif isinstance(shape, str):
            return
        elif self.items:
            for item in shape[2] if kind == "object" else shape[1]:
                yield from self.items.misfits(item)
        elif self.members:
            for name, member in zip(shape[1], shape[2], strict=True):
                if name in self.members:
                    yield from self.members[name].misfits(member)
                else:
                    yield Misfit.LATE_NAME, f"has {_label(name)}, which is not in {_LATE}"

    def _takes(self, kind: str) -> bool:
        """DuckDB casts what it can."""
        castable = _NUMBERS | {"boolean"}
        if self.kinds.keys() <= castable:
            return kind in castable or kind == ("truth" if "boolean" in self.kinds else "numeral")
        if "time" in self.kinds:
            return kind.startswith(("time", "date year first"))
        return kind in self.kinds

    def _huge(self) -> str:
        return f"has an integer from 2^63 up to 2^64 in {self.label}"


def _label(name: str) -> str:
    return f"the member {name[:40]!r}"


def _kind(shape: str | tuple[str, Any, Any]) -> str:
    return shape[0] if isinstance(shape, tuple) else "text" if shape in _CASTABLE else shape


def _type(kind: str) -> str:
    return kind.partition(" ")[0]


def examples(lines: Sequence[int], shapes: Sequence[int], owners: Sequence[int]) -> set[int]:
    """The owner of the first line of each shape. A record and its tombstone have one owner."""
    return {owners[line] for line in {shapes[line]: line for line in reversed(lines)}.values()}


def examples_first(lines: Sequence[int], shapes: Sequence[int], owners: Sequence[int]) -> Sequence[int]:
    """The order for one file. August samples only the start of a long file, so each shape must be there."""
    if len(lines) <= BATCH_ROWS:
        return lines
    first = examples(lines, shapes, owners)
    return [line for line in lines if owners[line] in first] + [
        line for line in lines if owners[line] not in first
    ]


def left_out(
    groups: list[int], trial: Callable[[set[int]], list[tuple[Mismatch, int | None]]]
) -> dict[int, Mismatch]:
    """Which groups of lines must stay out for the rest to be readable, and why. Earlier ones have priority.

    `trial` gives what is wrong when just those groups are in, each fault with the group that is to blame if
    that is certain. A clash has two sides, so it is found by halving.
    """
    taken: set[int] = set()
    while True:
        out: dict[int, Mismatch] = {}
        batches, before = [groups], len(taken)
        while batches:
            batch = batches.pop()
            faults = trial(taken.union(batch))
            blamed = {group: found for found, group in faults if group is not None and group not in taken}
            if not faults:
                taken.update(batch)
            elif blamed:
                out |= blamed
                if rest := [group for group in batch if group not in blamed]:
                    batches.append(rest)
            elif len(batch) > 1:
                batches += batch[len(batch) // 2 :], batch[: len(batch) // 2]
            else:
                out |= dict.fromkeys(batch, faults[0][0])
        # A line can make room for an earlier one: text in a column lets it take a huge integer.
        if not out or len(taken) == before:
            return out
        groups = [group for group in groups if group in out]


class Line(NamedTuple):
    partition: str
    row: Row


class Breakage(NamedTuple):
    found: Mismatch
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
    """A namespace's files. Of those after the sample it keeps only the distinct shapes, to save memory.

    A file can leave the sample, since `current.jsonl` sorts after the numbered files. None ever comes back.
    """

    def __init__(self) -> None:
        self._guess = Guess()
        self._met: set[int] = set()
        self._partitions: dict[str, _Partition] = {}
        self._sampled: list[_File] = []
        # Where each shape first occurs after the sample, and those that `_sample` has yet to pass.
        self._late: dict[int, Position] = {}
        self._unjudged: list[int] = []
        self._sample: Sample | None = None
        self._fault: Mismatch | None = None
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
                self._late.setdefault(shape, Position(out.name, number_in_file))

    def put(self, partition: str, name: str, row: Row, size: int) -> Position:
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
        place = Position(path, file.lines if file else known.lines if name == CURRENT else 1)
        if file and file.lines <= SAMPLED_ROWS:
            batch = len(file.shapes) - len(file.shapes) % BATCH_ROWS
            if self._sample and (self._sample.has_maps or shape not in file.shapes[batch:]):
                self._sample = None
            file.shapes.append(shape)
        elif shape not in self._late:
            self._late[shape] = place
            self._unjudged.append(shape)
        return place

    def append(self, line: Line) -> Position:
        """Put a line where DuckBrain would."""
        partition, size = line.partition, len(as_line(line.row))
        known = self._partitions.get(partition, _Partition(0))
        if is_tombstone(line.row):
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

    def after(self, lines: Iterable[Line]) -> tuple["Layout", Breakage | None]:
        """A copy that has these lines too, and the harm that they do. What is unreadable takes none."""
        was_readable = not self.fault()
        later = copy.copy(self)
        later._partitions, later._late = dict(self._partitions), dict(self._late)
        later._sampled = [replace(each, shapes=each.shapes[:]) for each in self._sampled]
        later._unjudged = self._unjudged[:]
        places = [later.append(line) for line in lines]
        found = later.fault() if was_readable else None
        return later, Breakage(found, found.place in places) if found else None

    def fault(self) -> Mismatch | None:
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
                self._fault = Mismatch(cause, self._late[shape], what, is_sampled=False)
        return self._fault


def _lacks_a_name(sample: Sample, shape: int) -> bool:
    return any(cause is Misfit.LATE_NAME for cause, _ in sample.misfits(shape))
