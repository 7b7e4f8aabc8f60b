"""What one row of a ledger says. No I/O."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from proxy.duckbrain.files import Row, loads
from proxy.reconcile.keys import is_run_id

_TYPED = ("event_type", "tick_number", "event", "action")
_ONLY_IN_A_ROW = ("event_type", "tick_number", "detail", "timestamp", "ts", "kind", "board", "board_id")
_TICK_FIELDS = ("tick_number", "tick")
_RUN_FIELDS = (*_TICK_FIELDS, "tick_id", "tick_name", "scheduler_tick")
_KEY_FIELDS = ("key", "chain_key", "narration_key")
_CLAIMED_KEYS = ("key", "tick_key", "key_written", "canonical_key")
_CLAIMED_IDS = ("id", "write_id", "tick_write_id", "post_id")
# November refuses these as content.
_PLACEHOLDERS = ("", "null", "undefined", "n/a")
_MOST_WRAPPINGS = 4
_SHORTEST_NAME = 7

_DIGITS = re.compile(r"\s*(\d{1,100})\s*", re.ASCII)
_BASE64 = re.compile(r"(?:ey|ew|In)[A-Za-z0-9+/_\s-]{6,}={0,2}\s*")
# The value of a member with `tick` in its name, or else the end of `key` or the middle of `duckbrain`, also
# inside a JSON string. Starting with one literal byte makes the search quick.
_TICK_OR_RECORD = re.compile(rb'k(?:(?<=tick)\w*+\\*+": *+[\\"]*+([\w.-]++)|ey["\\]|brain)')
_ESCAPED_LETTER = re.compile(rb"u00[67]")
# A claim may go on in prose, and may give only the start of an id.
_CLAIMED_KEY = re.compile(r"\s*(/[^\s,;()]+)")
_CLAIMED_ID = re.compile(r"\s*([0-9a-f]{8}(?:-[0-9a-f]{4}){0,3}(?:-[0-9a-f]{12})?)\b", re.IGNORECASE)


class Claim(NamedTuple):
    """A ledger's word that a write landed. It gives a key or an id."""

    tick: int
    line: int
    field: str
    value: str
    is_id: bool


def is_row(row: Row) -> bool:
    return any(name in row for name in _ONLY_IN_A_ROW)


def detail_of(row: Row) -> Any:
    """The detail without its layers of JSON and base64: an object, text, or whatever else it holds."""
    detail = row.get("detail")
    for _ in range(_MOST_WRAPPINGS):
        if not isinstance(detail, str) or (inner := _unwrapped(detail)) is None:
            break
        detail = inner
    return detail


def _unwrapped(text: str) -> Any:
    with suppress(ValueError):
        if text.lstrip().startswith(("{", '"')):
            return loads(text)
        if _BASE64.fullmatch(text):
            return loads(base64.urlsafe_b64decode(f"{text}==").decode())
    return None


def as_tick(value: object) -> int | None:
    """Tick 0 marks bootstrap rows, and a run id is no tick."""
    if isinstance(value, str):
        value = (digits := _DIGITS.fullmatch(value)) and int(digits[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and value > 0 else None


def tick_of(row: Row) -> int | None:
    tick = as_tick(row.get("tick_number")) or as_tick(row.get("tick"))
    if tick is None and isinstance(detail := detail_of(row), dict):
        return as_tick(detail.get("tick")) or as_tick(detail.get("tick_number"))
    return tick


def numbers_of(levels: tuple[Row, ...]) -> set[int]:
    return {tick for level in levels for name in _TICK_FIELDS if (tick := as_tick(level.get(name)))}


def run_of(levels: tuple[Row, ...]) -> str | None:
    values = [each[name] for name in _RUN_FIELDS for each in levels[::-1] if type(each.get(name)) is str]
    return next(filter(is_run_id, values), None)


def run_names(row: Row) -> list[str]:
    """What it gives in a run id's place, in a shape that is neither that of one nor of a word or a number."""
    values = (each.get(name) for each in levels_of(row) for name in _RUN_FIELDS)
    texts = (each for each in values if isinstance(each, str) and len(each) >= _SHORTEST_NAME)
    return [each for each in texts if not (each.isalpha() or is_run_id(each))]


def is_bootstrap(row: Row) -> bool:
    """Whether it is about the board itself, and so belongs to no tick."""
    is_tick_zero = any(row.get(name) in (0, "0") for name in _TICK_FIELDS)
    return is_tick_zero or str(row.get("event_type")).startswith("board_")


def stated_time(row: Row) -> object:
    return row.get("timestamp") or row.get("ts")


def time_of(row: Row) -> datetime | None:
    return as_time(stated_time(row))


def as_time(value: object) -> datetime | None:
    """Without a zone if it is given without: ledgers then mean UTC or local time, from row to row."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            moment = datetime.fromisoformat(value.strip().upper().replace("/", "-").replace(" UTC", "Z"))
            return moment if 1970 < moment.year < 9999 else None
        # Since the epoch, in seconds or thousandths.
        if isinstance(value, int | float) and 1e9 < value < 1e13:
            return datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
    return None


def seconds(moment: datetime) -> float:
    """Since the epoch, with UTC for a missing zone."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def is_board_event(row: Row) -> bool:
    """Every row of h3's shape is one. The older shape, with only `tick`, has to show that it is."""
    if "tick" not in row or any(name in row for name in _TYPED) or row.get("task_id"):
        return True
    kinds = (row.get(name) for name in ("kind", "type", "category"))
    return any(isinstance(kind, str) and "board" in kind.lower() for kind in kinds) or any(
        row.get(name) is not None for name in ("board", "board_id", "card")
    )


def may_name_a_record(row: Row, raw: bytes) -> bool:
    """False only if the row has no named key, no claim and one tick, which spares parsing most details."""
    found = _TICK_OR_RECORD.findall(raw)
    if not found or not found[0] or found.count(found[0]) < len(found) or _ESCAPED_LETTER.search(raw):
        return True
    detail = row.get("detail")
    # Base64 hides the names, also from inside a JSON string.
    return type(detail) is str and detail.lstrip().startswith(("ey", "ew", "In", '"'))


def levels_of(row: Row) -> tuple[Row, ...]:
    """The places where an event's fields may stand, the nearer first."""
    detail = detail_of(row)
    return (detail, row) if isinstance(detail, dict) else (row,)


def named_keys(levels: tuple[Row, ...], tick: int | str) -> list[str]:
    """The keys that the event gives as its tick's own."""
    values = (level.get(name) for level in levels for name in _KEY_FIELDS)
    return [key for key in values if isinstance(key, str) and key[:1] == "/" and str(tick) in key.split("/")]


def claims(levels: tuple[Row, ...], tick: int, line: int) -> Iterator[Claim]:
    """Only dedicated fields count: prose often names a key to say that it is absent."""
    for level in levels:
        fields = [("duckbrain_tick_key", False), ("duckbrain_post_id", True)]
        found = [(name, level[name], is_id) for name, is_id in fields if name in level]
        if isinstance(inner := level.get("duckbrain"), dict):
            found += [
                (f"duckbrain.{name}", value, name in _CLAIMED_IDS)
                for name, value in inner.items()
                if name in _CLAIMED_KEYS or name in _CLAIMED_IDS
            ]
        for name, value, is_id in found:
            if isinstance(value, str) and (said := (_CLAIMED_ID if is_id else _CLAIMED_KEY).match(value)):
                yield Claim(tick, line, name, said[1], is_id)


def is_narration(content: object) -> bool:
    return isinstance(content, str) and content.strip().lower() not in _PLACEHOLDERS
