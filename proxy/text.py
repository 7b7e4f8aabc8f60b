"""Values as a person reads them, and text that is safe to store and to print."""

import re
import time
from datetime import UTC, datetime
from typing import Self

# Controls, Unicode's two line breaks, its Bidi_Control characters, and the halves that no encoding can write.
# Joiners and spaces are parts of ordinary text: of emoji, of Persian, of French.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u061c\u200e\u200f\u2066-\u2069\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_of(entries: int) -> str:
    return "1 entry" if entries == 1 else f"{entries} entries"


class Counted(str):
    """A step of a long run whose length is known. It is text like any step, and can be drawn as a bar."""

    done: int
    total: int

    def __new__(cls, done: int, total: int, what: str) -> Self:
        step = super().__new__(cls, f"{done:,} of {total:,} {what}")
        step.done, step.total = done, total
        return step


def well_formed(text: str) -> str:
    """`text` with any lone surrogate replaced, so that it can be stored and printed."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str, *, keep: str = "") -> str:
    """`text` with each control or direction-changing character that is not in `keep` as its escape."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def timestamp(at: float | None) -> str | None:
    if at is None:
        return None
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def age(at: float) -> str:
    return duration(max(time.time() - at, 0))


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"
