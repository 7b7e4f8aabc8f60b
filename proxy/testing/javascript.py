"""JSON, numbers and times as a Node process sees them, where that differs from Python."""

import json
import math
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NoReturn

import orjson

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,300})")


def parse(text: str) -> Any:
    """`JSON.parse`: every number is a double, and a lone surrogate is let through."""
    return json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_no_constant)


def _number(literal: str) -> int | float | None:
    value = float(literal)
    if math.isinf(value):
        return None
    if value.is_integer() and abs(value) < 1e21:
        # JavaScript prints the shortest digits that identify the double and pads them with zeros.
        return int(Decimal(repr(value)))
    return value


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def stringify(value: Any) -> bytes:
    """`JSON.stringify`: compact UTF-8, with a lone surrogate written as its escape."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def truthy(value: Any) -> bool:
    return isinstance(value, list | dict) or bool(value)


def spread(value: Any) -> dict[str, Any]:
    """`{...value}`: a list or a string gives its items under their positions, and a scalar nothing."""
    if isinstance(value, list | str):
        return {str(position): item for position, item in enumerate(value)}
    return dict(value) if isinstance(value, dict) else {}


def type_name(value: Any) -> str:
    names = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def parse_int(text: str) -> int | None:
    """`parseInt`: the digits that the text starts with, or None for NaN."""
    match = _LEADING_INTEGER.match(text)
    return int(match[1]) if match else None


def iso_time(milliseconds: int) -> str:
    moment = _EPOCH + timedelta(milliseconds=milliseconds)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(text: Any) -> float | None:
    """Seconds since the epoch. Stores hold both `Z` and `+00:00`, so times don't sort as text."""
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
