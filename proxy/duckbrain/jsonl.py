"""Finds the objects in a file of JSON lines, however it was saved or damaged. No I/O.

Nearly every line is one object, and costs one call to orjson. Any other line is walked bracket by bracket,
which also finds objects that are fused, pretty-printed, in an array, or glued to a torn line.
"""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

LARGEST_OBJECT = 16 * 2**20
DEEPEST = 1000
# Each try may walk to the end of the line, so a line of nothing but false starts is given up.
_TRIES_A_LINE = 16

# With the BOM that joining two files leaves in the middle, and the end-of-file mark of DOS.
_FILLER = re.compile(rb"(?:[ \t,\x1a\x1e]|\xef\xbb\xbf)*+")
# The groups are atomic because before Python 3.11.5 a possessive repeat keeps part of a round that failed.
_EMPTY_LINES = re.compile(rb"(?>%(filler)s(?>\[[\s,]*+\]%(filler)s)*+\n)*+" % {b"filler": _FILLER.pattern})
_TOKEN = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"|[{}\[\]"]')
_VALUE_MAY_FOLLOW = re.compile(rb"[:,\[]\s*+\Z")
_OPENING = re.compile(rb'\{(?=\s*+")')

_TORN = "is torn or is not a JSON object"
_TOO_LARGE = f"holds an object of over {LARGEST_OBJECT // 2**20} MiB"
_TOO_DEEP = f"is nested over {DEEPEST} levels deep"

Row = dict[str, Any]


class Flaw(NamedTuple):
    """A line that could not be used. `cause` completes "line 7 …"."""

    line: int
    cause: str


class StoreError(Exception):
    """The store cannot be read in full, or changed. The message names the cause."""


class TooManyFlaws(Exception):
    pass


class _Broken(Exception):
    pass


def as_utf8(data: bytes) -> bytes:
    """A text file's bytes as UTF-8 without a BOM. Bytes in no Unicode encoding stay as they are."""
    encoding = json.detect_encoding(data)
    # UTF-8 stays undecoded, so that a bad byte costs only its line. So do the zeros that a crash leaves.
    if encoding.startswith("utf-8") or data.startswith(bytes(4)):
        return data.removeprefix(codecs.BOM_UTF8)
    return data.decode(encoding, "replace").encode()


def loads(text: bytes | str) -> Any:
    """Raises `ValueError`. Unlike orjson it takes a lone surrogate or a NaN, which other writers produce."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.loads(text.decode() if isinstance(text, bytes) else text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def objects(
    data: bytes, flaws: list[Flaw], *, is_row: Callable[[Row], bool], most_flaws: float = math.inf
) -> Iterator[tuple[int, bytes, Row]]:
    """Each object with its line and its bytes. Lines that hold anything else are added to `flaws`.

    After a tear, a whole object may be a member of the torn one or the next row. `is_row` decides.
    Raises `TooManyFlaws` past `most_flaws`, since a damaged line costs far more than a whole one.
    """
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    walker = _Walker(data, flaws, is_row)
    at, line, size = 0, 1, len(data)
    while at < size:
        end = data.find(b"\n", at)
        end = size if end < 0 else end
        if end - at <= LARGEST_OBJECT:
            raw = data[at:end]
            try:
                row = orjson.loads(raw)
            except orjson.JSONDecodeError:
                row = None
            if type(row) is dict:
                yield line, raw, row
                at, line = end + 1, line + 1
                continue
        yield from walker.walk(at, line)
        if len(flaws) > most_flaws:
            raise TooManyFlaws
        empty = _EMPTY_LINES.match(data, walker.at)
        at = max(empty.end() if empty else 0, walker.at + 1)
        line = walker.line + data.count(b"\n", walker.at, at)
    if walker.array_line:
        flaws.append(Flaw(walker.array_line, "opens an array that is never closed"))


class _Walker:
    def __init__(self, data: bytes, flaws: list[Flaw], is_row: Callable[[Row], bool]) -> None:
        self.at = self.line = 0
        # Where the array began that the rows stand in, while it is open.
        self.array_line = 0
        self._data = data
        self._flaws = flaws
        self._is_row = is_row

    def walk(self, at: int, line: int) -> Iterator[tuple[int, bytes, Row]]:
        """From the start of a line to its end, or to the end of the line on which its last object closes."""
        data, tries = self._data, 0
        self.at, self.line = at, line
        end = self._end_of_line()
        while self._skip_filler() < end:
            start, byte = self.at, data[self.at : self.at + 1]
            if not tries and byte == (b"]" if self.array_line else b"["):
                self.array_line = 0 if self.array_line else self.line
                self.at += 1
                continue
            try:
                raw, row = self._object()
            except _Broken as broken:
                cause = str(broken)
                if not tries:
                    self._flaws.append(Flaw(self.line, cause))
                tries += 1
                is_hopeless = cause in (_TOO_LARGE, _TOO_DEEP) or tries > _TRIES_A_LINE
                opening = None if is_hopeless else _OPENING.search(data, start + 1, end)
                self.at = opening.start() if opening else end
                continue
            if not (tries and self._may_be_value(start)) or self._is_row(row):
                yield self.line, raw, row
            self.at += len(raw)
            if self.at > end:
                self.line += raw.count(b"\n")
                end, tries = self._end_of_line(), 0

    def _end_of_line(self) -> int:
        end = self._data.find(b"\n", self.at)
        return len(self._data) if end < 0 else end

    def _skip_filler(self) -> int:
        if filler := _FILLER.match(self._data, self.at):
            self.at = filler.end()
        return self.at

    def _may_be_value(self, start: int) -> bool:
        return _VALUE_MAY_FOLLOW.search(self._data, max(start - 8, 0), start) is not None

    def _object(self) -> tuple[bytes, Row]:
        raw = self._data[self.at : self._closing()]
        try:
            return raw, loads(raw)
        except UnicodeDecodeError:
            raise _Broken("is not UTF-8 or UTF-16 text") from None
        except ValueError:
            raise _Broken("is not valid JSON") from None

    def _closing(self) -> int:
        """Where the object ends that starts here."""
        data, start = self._data, self.at
        if not data.startswith(b"{", start):
            raise _Broken(_TORN)
        depth, previous, limit = 0, start, start + LARGEST_OBJECT
        for token in _TOKEN.finditer(data, start, limit):
            text = token[0]
            if text in (b"{", b"["):
                # A bracket where no value can stand starts the next row, so a tear ends the walk early.
                if depth and not _VALUE_MAY_FOLLOW.search(data, previous, token.start()):
                    raise _Broken(_TORN)
                depth += 1
                if depth > DEEPEST:
                    raise _Broken(_TOO_DEEP)
            elif text in (b"}", b"]"):
                depth -= 1
                if not depth:
                    return token.end()
            elif text == b'"':
                if data.find(b"\n", token.start(), limit) >= 0:
                    raise _Broken(_TORN)
                break
            previous = token.start() if text == b"[" else token.end()
        raise _Broken(_TOO_LARGE if limit < len(data) else _TORN)
