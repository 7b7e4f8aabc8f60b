"""What an operator types, as a command and the page both read it. Each reader raises `ValueError`."""

import math
import re
from collections.abc import Mapping
from urllib.parse import unquote

from outbox.entry import Headers
from proxy.health.findings import FindingCode

LONGEST_API_KEY = 8192
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def quantity(text: str, units: Mapping[str, float], forms: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([a-z]*)", text.strip().lower(), re.ASCII)
    if not match or match[2] not in units or not math.isfinite(float(match[1])):
        raise ValueError(f"{text!r} is not {forms}")
    return float(match[1]) * units[match[2]]


def duration(text: str) -> float:
    seconds = quantity(text, _SECONDS, "a duration; give seconds, or a number with s, m, h or d")
    if not 0 < seconds < 1e10:
        raise ValueError(f"{text!r} is out of range; a duration is more than zero and less than 300 years")
    return seconds


def finding(text: str) -> tuple[str, ...]:
    """A finding's id, as a `Filter` takes it."""
    code, has_subject, subject = text.partition(":")
    if code not in list(FindingCode):
        raise ValueError(f"{code!r} is no finding's code; `status --json` gives each finding's id")
    return (code, unquote(subject)) if has_subject else (code,)


def credential(key: str, where: str) -> Headers:
    """No message repeats the key."""
    key = key.strip()
    if not (0 < len(key) <= LONGEST_API_KEY and key.isascii() and key.isprintable()):
        raise ValueError(f"{where} must hold the API key alone: one line of ASCII")
    return (("X-API-Key", key),)
