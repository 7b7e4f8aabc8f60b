"""The strings that DuckDB's JSON reader takes for a date, a timestamp or a time of day."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

_WORDS = ("epoch", "infinity", "-infinity")
_TIME = re.compile(r"([01]?\d|2[0-3]):([0-5]?\d)(?::([0-5]?\d))?", re.ASCII)
_OPENS_LIKE_A_DATE = re.compile(r"\d{1,4}-\d\d?-\d", re.ASCII)

_DATES = ("%Y-%m-%d", "%y-%m-%d", "%d-%m-%Y", "%d-%m-%y", "%m-%d-%Y", "%m-%d-%y")
_TIMESTAMPS = (
    *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M:%S.%f"),
    *("%d-%m-%Y %H:%M:%S", "%m-%d-%Y %I:%M:%S %p"),
)


@dataclass(frozen=True)
class Moment:
    kind: Literal["date", "timestamp", "time"]
    format: str = ""


def moment_of(text: str) -> Moment | None:
    text = text.strip()
    if text.lower() in _WORDS:
        return Moment("date", _DATES[0])
    if _TIME.fullmatch(text):
        return Moment("time")
    if not _OPENS_LIKE_A_DATE.match(text):
        return None
    # Python wants a year at its full width, and DuckDB doesn't.
    text = f"0{text}" if text[1] == "-" else text
    candidates = [Moment("date", each) for each in _DATES] + [
        Moment("timestamp", each) for each in _TIMESTAMPS
    ]
    return next((candidate for candidate in candidates if _parses(text, candidate.format)), None)


def read_moment(text: str, column: Moment) -> str | dict[str, str]:
    if column.kind == "time":
        return ":".join(part.zfill(2) for part in f"{text.strip()}:0".split(":")[:3])
    # It becomes a JavaScript Date, which DuckBrain then copies property by property.
    return {}


def _parses(text: str, pattern: str) -> bool:
    try:
        datetime.strptime(text, pattern)
    except ValueError:
        return False
    return True
