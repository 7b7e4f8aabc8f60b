"""The strings that DuckDB's JSON reader takes for a date, a timestamp or a time of day."""

import re
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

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
class Moment:
    kind: Literal["date", "timestamp", "time"]
    format: str = ""


_PATTERNS = {
    moment: re.compile(re.sub(r"%.|[ .]", lambda field: _FIELDS[field[0]], moment.format), re.ASCII)
    for moment in [Moment("date", each) for each in _DATES]
    + [Moment("timestamp", each) for each in _TIMESTAMPS]
}


def moment_of(text: str) -> Moment | None:
    if _time_of_day(text):
        return Moment("time")
    text = text.strip(_SPACE)
    if text.lower() in _WORDS:
        return Moment("date", _DATES[0])
    if not text[:1].isdigit():
        return None
    return next((moment for moment, pattern in _PATTERNS.items() if _is_day(pattern.fullmatch(text))), None)


def read_moment(text: str, column: Moment) -> str | dict[str, str]:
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
