"""Finds the records that do not fit the columns which August guesses for a namespace. No I/O.

DuckDB picks a type for each field and each attribute from a sample: the first 20,480 rows of each of the
first 32 files. One value that it cannot read as that type fails every query. This follows its rules as far
as they have been observed.

Only a row's shape matters: its names, and the kind of each value. Most rows share a few shapes, so each
shape gets a number, and a file is judged as a list of those numbers.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from proxy.duckbrain.jsonl import Row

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

# None, a kind, ("object", names, their shapes) or ("array", the shapes of its items, how many of each).
_Shape = str | tuple[str, tuple[Any, ...], tuple[Any, ...]] | None


class Misfit(StrEnum):
    CASE_CLASH = "case_clash"
    HUGE_INTEGER = "huge_integer"
    DATE_FORMATS = "date_formats"
    LATE_NAME = "late_name"
    LATE_TYPE = "late_type"


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class Found(NamedTuple):
    cause: Misfit
    place: Place
    # Completes "line 7 …". It names members, and never quotes a value.
    what: str
    # Where the other side of a clash is.
    other: Place | None = None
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

    def misfits(self, files: Sequence[File]) -> Iterator[Found]:
        """`files` are all of a namespace's, empty ones too, in the order in which DuckBrain reads them."""
        sample = self.sample(files)
        yield from sample.clashes
        yield from self._after_the_sample(sample, files)

    def sample(self, files: Sequence[File]) -> "Sample":
        record = _Column("the record", Place("", 0))
        # All columns share one format for dates, and one for timestamps: the last that any column took.
        formats: dict[str, tuple[str, _Column]] = {}
        for file in files[:SAMPLED_FILES]:
            for start in range(0, min(len(file.shapes), SAMPLED_ROWS), BATCH_ROWS):
                shapes, lines = (each[start : start + BATCH_ROWS] for each in (file.shapes, file.lines))
                first_lines = dict(zip(reversed(shapes), reversed(lines), strict=True))
                for number, count in Counter(shapes).items():
                    record.learn(self._shapes[number], Place(file.name, first_lines[number]), count)
                for column in record.with_descendants():
                    column.try_formats(formats)
        record.settle()
        clashes = [found for column in record.with_descendants() for found in column.clashes(formats)]
        return Sample(record, self._shapes, clashes)

    def _after_the_sample(self, sample: "Sample", files: Sequence[File]) -> Iterator[Found]:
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
                        yield Found(cause, Place(file.name, line), what, is_sampled=False)


class Sample:
    """The columns that DuckDB has settled on, and what is wrong within the rows that it took them from."""

    def __init__(self, record: "_Column", shapes: Sequence[_Shape], clashes: list[Found]) -> None:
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
    place: Place
    # How many rows have it, and in how many of those it is null.
    values: int = 0
    nulls: int = 0
    # Where each kind of value was first seen.
    kinds: dict[str, Place] = field(default_factory=dict)
    members: dict[str, "_Column"] = field(default_factory=dict)
    # What an array holds or, once settled, a map.
    items: "_Column | None" = None
    # The typed strings in the current batch.
    batch: set[str] = field(default_factory=set)

    def learn(self, shape: _Shape, place: Place, count: int) -> None:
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

    def clashes(self, formats: dict[str, tuple[str, "_Column"]]) -> Iterator[Found]:
        """What is wrong within the sample."""
        spellings: dict[bytes, _Column] = {}
        for name, member in self.members.items():
            first = spellings.setdefault(name.encode().lower(), member)  # DuckDB folds ASCII letters only
            if first is not member:
                said = f"has {member.label}, which differs only in case from {first.label}"
                yield Found(Misfit.CASE_CLASH, member.place, said, first.place)
        if "huge integer" in self.kinds and "fraction" not in self.kinds:
            yield Found(Misfit.HUGE_INTEGER, self.kinds["huge integer"], self._huge())
        if typed := sorted(self.kinds.keys() & _TYPED.keys(), key=_RANK.__getitem__):
            taken, taker = formats.get(_type(typed[-1]), (typed[-1], self))
            if typed[0] != taken:
                if _type(typed[0]) != _type(taken) and taken in self.kinds:  # no other column has a part
                    taker = self
                said = f"has {_FORMS[taken]} in {taker.label}, while {self.label} has {_FORMS[typed[0]]}"
                place, other = taker.kinds.get(taken, taker.place), self.kinds[typed[0]]
                yield Found(Misfit.DATE_FORMATS, place, said + " elsewhere" * (place != other), other)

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
