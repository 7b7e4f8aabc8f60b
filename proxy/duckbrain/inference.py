"""Finds the records that do not fit the columns which August guesses for a namespace. No I/O.

DuckDB picks a type for each field and each attribute from the first 32 files, and one value that it
cannot read as that type fails every query. This follows its rules as far as they have been observed.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from proxy.duckbrain.jsonl import Row

SAMPLED_FILES = 32
_DEEPEST = 100
# An object with more names than this, or with rarer ones, is read as a map, which takes any name.
_MOST_NAMES = 200
_RAREST_NAMES = 0.1

_DAY, _CLOCK = r"\d{4}-\d\d?-\d\d?", r"\d\d?:\d\d:\d\d"
# A column of only such strings gets a type of its own: the first word. The rest is its format.
_TYPED_STRINGS = {
    kind: re.compile(pattern, re.ASCII)
    for kind, pattern in {
        "date year first": _DAY,
        "date year last": r"\d\d?-\d\d?-\d{4}",
        "timestamp with T and Z": f"{_DAY}T{_CLOCK}Z",
        "timestamp with a space": f"{_DAY} {_CLOCK}",
        "time": _CLOCK,
        "UUID": r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    }.items()
}
_NUMBERS = {"integer", "huge integer", "fraction"}
_TRUTH = re.compile("true|false", re.IGNORECASE)
_NUMERAL = re.compile(r"\s*[+-]?\d+(\.\d*)?([eE][+-]?\d+)?\s*", re.ASCII)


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


# The text completes "line 7 …". It names members, and never quotes a value.
Found = tuple[Misfit, Place, str]


@dataclass
class _Column:
    label: str
    place: Place
    values: int = 0
    # Where each kind of value was first seen.
    kinds: dict[str, Place] = field(default_factory=dict)
    members: dict[str, "_Column"] = field(default_factory=dict)
    items: "_Column | None" = None

    def learn(self, value: object, place: Place, depth: int = 0) -> None:
        self.values += 1
        if value is None or depth > _DEEPEST:
            return
        self.kinds.setdefault(_kind(value), place)
        if isinstance(value, dict):
            for name, member in value.items():
                if name not in self.members:
                    self.members[name] = _Column(_label(name), place)
                self.members[name].learn(member, place, depth + 1)
        elif isinstance(value, list):
            self.items = self.items or _Column(self.label, place)
            for item in value:
                self.items.learn(item, place, depth + 1)

    def settle(self) -> None:
        """Then a column without kinds takes any value, and an object without members any name."""
        kinds, names = self.kinds.keys(), len(self.members)
        is_map = "object" in kinds and not (
            0 < names <= _MOST_NAMES
            and sum(each.values for each in self.members.values()) > _RAREST_NAMES * names * self.values
        )
        if "text" in kinds or (len(kinds) > 1 and not kinds <= _NUMBERS):
            self.kinds, self.members, self.items = {}, {}, None
        elif is_map:
            self.members = {}
        for child in self._children():
            child.settle()

    def _children(self) -> list["_Column"]:
        return [*self.members.values(), *([self.items] if self.items else [])]

    def with_descendants(self) -> Iterator["_Column"]:
        yield self
        for child in self._children():
            yield from child.with_descendants()

    def misfits(self, value: object, place: Place) -> Iterator[Found]:
        """For a value outside the sample."""
        if value is None or not self.kinds:
            return
        kind, late = _kind(value), f"the first {SAMPLED_FILES} files"
        if kind == "huge integer" and self.kinds.keys() == {"integer"}:
            yield _huge(self, place)
        elif not self._takes(value, kind):
            said = f"has another type in {self.label} ({kind}) than {late} have ({next(iter(self.kinds))})"
            yield Misfit.LATE_TYPE, place, said
        elif isinstance(value, dict) and self.members:
            for name, member in value.items():
                if name in self.members:
                    yield from self.members[name].misfits(member, place)
                else:
                    yield Misfit.LATE_NAME, place, f"has {_label(name)}, which is in none of {late}"
        elif isinstance(value, list) and self.items:
            for item in value:
                yield from self.items.misfits(item, place)

    def _takes(self, value: object, kind: str) -> bool:
        """DuckDB casts what it can."""
        castable = _NUMBERS | {"boolean"}
        if self.kinds.keys() <= castable:
            as_text = _TRUTH if "boolean" in self.kinds else _NUMERAL
            return kind in castable or (isinstance(value, str) and as_text.fullmatch(value) is not None)
        if "time" in self.kinds:
            return kind.startswith(("time", "date year first"))
        return kind in self.kinds


class Guess:
    """Give it each record of the sample, then `settle`, then ask about each later record."""

    def __init__(self) -> None:
        self._record = _Column("the record", Place("", 0))

    def learn(self, row: Row, place: Place) -> None:
        self._record.learn(row, place)

    def settle(self) -> list[Found]:
        """What is wrong within the sample."""
        self._record.settle()
        columns = list(self._record.with_descendants())
        found = [clash for column in columns for clash in _case_clashes(column)]
        found += (
            _huge(column, column.kinds["huge integer"])
            for column in columns
            if "huge integer" in column.kinds and "fraction" not in column.kinds
        )
        return [*found, *_format_clashes(columns)]

    def misfits(self, row: Row, place: Place) -> Iterator[Found]:
        return self._record.misfits(row, place)


def _label(name: str) -> str:
    return f"the member {name[:40]!r}"


def _kind(value: object) -> str:
    if isinstance(value, str):
        typed = (kind for kind, pattern in _TYPED_STRINGS.items() if pattern.fullmatch(value))
        return next(typed, "text") if len(value) <= 36 else "text"
    if type(value) is int and -(2**63) <= value < 2**64:
        return "integer" if value < 2**63 else "huge integer"
    return {dict: "object", list: "array", bool: "boolean"}.get(type(value), "fraction")


def _huge(column: _Column, place: Place) -> Found:
    return Misfit.HUGE_INTEGER, place, f"has an integer from 2^63 up to 2^64 in {column.label}"


def _case_clashes(column: _Column) -> Iterator[Found]:
    spellings: dict[bytes, _Column] = {}
    for name, member in column.members.items():
        first = spellings.setdefault(name.encode().lower(), member)  # DuckDB folds ASCII letters only
        if first is not member:
            said = f"has {member.label}, which differs only in case from {first.label} ({first.place})"
            yield Misfit.CASE_CLASH, member.place, said


def _format_clashes(columns: list[_Column]) -> Iterator[Found]:
    """All columns share one format for dates, and one for timestamps."""
    firsts: dict[str, tuple[str, _Column]] = {}
    for column in columns:
        for kind, place in column.kinds.items():
            sort = kind.partition(" ")[0]
            if sort in ("date", "timestamp"):
                first_kind, first = firsts.setdefault(sort, (kind, column))
                if first_kind != kind:
                    other = f"{first.label} ({first.kinds[first_kind]})"
                    yield (
                        Misfit.DATE_FORMATS,
                        place,
                        f"has another {sort} format in {column.label} than in {other}",
                    )
