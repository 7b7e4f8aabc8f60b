"""The types that DuckDB guesses for JSON values, and what a value becomes once read as one.

This follows DuckDB as far as callers have been seen to notice. It is not a port.
"""

import re
import uuid
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache, reduce
from typing import Any, Literal, TypeAlias

from proxy.testing.messages import stringify

# The strings that DuckDB's JSON reader takes for a date, a timestamp or a time of day.

_SPACE = " \t\n\v\f\r"
_WORDS = ("epoch", "infinity", "-infinity")
_TIME = re.compile(r"\s*(\d{1,9}):([0-5]\d\Z|[0-5]?\d(?=:))(?::([0-5]?\d)(?:\.(\d*))?\s*)?", re.ASCII)

_DATES = ("%Y-%m-%d", "%y-%m-%d", "%d-%m-%Y", "%d-%m-%y", "%m-%d-%Y", "%m-%d-%y")
_TIMESTAMPS = (
    *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M:%S.%f"),
    *("%d-%m-%Y %H:%M:%S", "%m-%d-%Y %I:%M:%S %p"),
)
# Python's own `strptime` wants a year at its full width, and takes digits and spaces of any script.
_FIELDS = {
    "%Y": r"(?P<year>\d{1,4})",
    "%y": r"(?P<year>\d\d?)",
    "%m": r"(?P<month>\d\d?)",
    "%d": r"(?P<day>\d\d?)",
    "%H": r"([01]?\d|2[0-3])",
    "%I": r"(0?[1-9]|1[0-2])",
    "%M": r"[0-5]?\d",
    "%S": r"[0-5]?\d",
    "%f": r"\d{1,6}",
    "%p": r"[AaPp][Mm]",
    " ": r"\s+",
    ".": r"\.",
}


@dataclass(frozen=True)
class Temporal:
    kind: Literal["date", "timestamp", "time"]
    format: str = ""


_PATTERNS = {
    moment: re.compile(re.sub(r"%.|[ .]", lambda field: _FIELDS[field[0]], moment.format), re.ASCII)
    for moment in [Temporal("date", each) for each in _DATES]
    + [Temporal("timestamp", each) for each in _TIMESTAMPS]
}


def moment_of(text: str) -> Temporal | None:
    if _time_of_day(text):
        return Temporal("time")
    text = text.strip(_SPACE)
    if text.lower() in _WORDS:
        return Temporal("date", _DATES[0])
    if not text[:1].isdigit():
        return None
    return next((moment for moment, pattern in _PATTERNS.items() if _is_day(pattern.fullmatch(text))), None)


def read_moment(text: str, column: Temporal) -> str | dict[str, str]:
    # Any other becomes a JavaScript Date, which DuckBrain then copies property by property.
    return _time_of_day(text) if column.kind == "time" else {}


def _time_of_day(text: str) -> str:
    """As DuckDB prints it, or "" if it is none."""
    if not (match := _TIME.fullmatch(text)):
        return ""
    hour, minute, second = (int(part or 0) for part in match.groups()[:3])
    micros = int((match[4] or "")[:6].ljust(6, "0"))
    if timedelta(hours=hour, minutes=minute, seconds=second, microseconds=micros) > timedelta(days=1):
        return ""
    return f"{hour:02}:{minute:02}:{second:02}" + (f".{micros:06}".rstrip("0") if micros else "")


def _is_day(match: re.Match[str] | None) -> bool:
    if match is None:
        return False
    try:
        # The calendar repeats every 400 years, and Python's has no year 0.
        date(2000 + int(match["year"]) % 400, int(match["month"]), int(match["day"]))
    except ValueError:
        return False
    return True


_MAX_DEPTH = 32
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LOOSE_UUID = re.compile(r"(\{)?(-*[0-9a-f]){32}-*(?(1)\})", re.IGNORECASE)


@dataclass(frozen=True)
class ListOf:
    item: "Shape"


@dataclass(frozen=True)
class Struct:
    fields: tuple[tuple[str, "Shape"], ...] = ()


# "overflow" is an integer that DuckDB takes for a signed 64-bit one and then fails to read as such.
# "loose" is text that makes no column of UUIDs, yet can be read into one.
Scalar: TypeAlias = Literal["null", "bool", "int", "overflow", "float", "text", "uuid", "loose", "json"]
Shape: TypeAlias = Scalar | Temporal | ListOf | Struct

# Each can hold the ones before it.
_NUMBERS: tuple[Shape, ...] = ("int", "overflow", "float")


def shape_of(value: Any, depth: int = 0) -> Shape:
    match value:
        case None:
            return "null"
        case bool():
            return "bool"
        case int() if -(2**63) <= value < 2**64:
            return "int" if value < 2**63 else "overflow"
        case int() | float():
            return "float"
        case str():
            if _LOOSE_UUID.fullmatch(value):
                return "uuid" if UUID.fullmatch(value) else "loose"
            return moment_of(value) or "text"
        case list() if depth < _MAX_DEPTH:
            return ListOf(merge_all([shape_of(item, depth + 1) for item in value]))
        case dict() if depth < _MAX_DEPTH:
            return Struct(tuple((name, shape_of(item, depth + 1)) for name, item in value.items()))
    return "json"


@lru_cache(maxsize=4096)
def merge(one: Shape, other: Shape) -> Shape:
    """The type of a column that holds both."""
    if one == other or other == "null":
        return one
    if one == "null":
        return other
    if isinstance(one, ListOf) and isinstance(other, ListOf):
        return ListOf(merge(one.item, other.item))
    if isinstance(one, Struct) and isinstance(other, Struct):
        fields = dict(one.fields)
        for name, shape in other.fields:
            fields[name] = merge(fields.get(name, "null"), shape)
        return Struct(tuple(fields.items()))
    if one in _NUMBERS and other in _NUMBERS:
        return max(one, other, key=_NUMBERS.index)
    return "text" if _is_string(one) and _is_string(other) else "json"


def _is_string(shape: Shape) -> bool:
    return isinstance(shape, Temporal) or shape in ("text", "uuid", "loose")


def merge_all(shapes: list[Shape]) -> Shape:
    nothing: Shape = "null"
    return reduce(merge, shapes, nothing)


def clashing_name(shape: Shape) -> str | None:
    """A field whose name equals a sibling's but for case. DuckDB can't make a struct of those."""
    if isinstance(shape, ListOf):
        return clashing_name(shape.item)
    if isinstance(shape, Struct):
        taken = set()
        for name, inner in shape.fields:
            folded = name.encode().lower()
            if folded in taken:
                return name
            taken.add(folded)
            if clash := clashing_name(inner):
                return clash
    return None


def moments_in(shape: Shape) -> set[Temporal]:
    if isinstance(shape, ListOf):
        return moments_in(shape.item)
    if isinstance(shape, Struct):
        return {moment for _, inner in shape.fields for moment in moments_in(inner)}
    return {shape} if isinstance(shape, Temporal) else set()


def fits(shape: Shape, column: Shape) -> bool:
    """Whether values of one shape can be read into a column of another."""
    if shape == "null" or column in ("null", "json", "text", "loose", Struct()):
        return True
    if isinstance(column, ListOf):
        return isinstance(shape, ListOf) and fits(shape.item, column.item)
    if isinstance(column, Struct):
        known = dict(column.fields)
        return isinstance(shape, Struct) and all(
            name in known and fits(inner, known[name]) for name, inner in shape.fields
        )
    if column in _NUMBERS:
        return shape in _NUMBERS and (shape != "overflow" or column == "float")
    return shape == column or (shape, column) == ("loose", "uuid")


def read_as(value: Any, column: Shape) -> Any:
    """What an HTTP caller gets for a value that fits the column."""
    if value is None:
        return None
    match column:
        case ListOf(item):
            return [read_as(each, item) for each in value]
        case Struct(fields) if fields:
            return {name: read_as(value.get(name), shape) for name, shape in fields}
        case Temporal():
            return read_moment(value, column)
        case "uuid":
            return str(uuid.UUID(value))
        case "int":
            return round(value) if abs(value) < 2**53 else str(round(value))
        case "bool" | "float":
            return value
        case "text" | "loose" if isinstance(value, str):
            return value
    return stringify(value).decode()
