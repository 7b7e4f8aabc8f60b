"""DuckBrain's files: where they are, how to get the rows out of them, and what a row looks like.

A *root*, which DuckBrain calls `namespaces`, has a folder for each namespace. That has a manifest and
*partitions*, such as `event/2026-08`. Each of those holds files of JSON lines, with one *row* to a line: a
record, or the tombstone that deletes one. The files can hold more than DuckBrain serves.

The reading here is lenient: it saves every object that it can, however a file was saved or damaged.
`damage.py` reads as strictly as DuckBrain does. Reading is blocking code, and nothing here changes a file.
"""

import codecs
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from proxy.duckbrain.replies import time_of
from proxy.duckbrain.write import DOMAINS, Refusal, checked_namespace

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

# Of a Parquet file, at a time. A record can have 100 KB.
_BATCH_ROWS = 256
_NOT_MEMORIES = ("_audit", "tables")

MANIFEST = "manifest.json"
USUAL_STORE = "~/duckbrain"
PROCESSES = Path("/proc")
_COMMAND = re.compile(rb"duckbrain(\.[jt]s)?\0(http|stdio)\0")
_VARIABLE = b"DUCKBRAIN_NAMESPACES_PATH="

VALIDITY = ("valid_from", "valid_until")
# What November calls a writer that it does not know.
_NOBODY = "anonymous@duckbrain.local"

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


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot read the store at {error.filename or folder}: {error.strerror}") from None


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

    Nearly every line is one object, and costs one call to orjson. Any other line is walked bracket by
    bracket, which also finds objects that are fused, pretty-printed, in an array, or glued to a torn line.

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


def compacted(path: Path) -> Iterator[Row]:
    """The rows of a Parquet file into which November has compacted a partition. Raises `StoreError`.

    No read of DuckBrain's serves these records. Compaction drops tombstones and keeps the records that they
    cancelled, so a row shows that a record was written, and not that it is still wanted.
    """
    import pyarrow.parquet  # slow to load, and few stores have such a file

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                # Through JSON, so that an id or a time is text whatever type its column has.
                text = orjson.dumps(batch.to_pylist(), option=orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z)
                yield from map(_from_columns, orjson.loads(text))
    except (OSError, ValueError, TypeError, pyarrow.ArrowException) as error:
        raise StoreError(f"cannot read the Parquet file {path}: {error}") from None


def _from_columns(row: Row) -> Row:
    line = {name: value for name, value in row.items() if value is not None}
    if isinstance(line.get("attributes"), str):
        with suppress(ValueError):
            line["attributes"] = loads(line["attributes"])
    return line


def root_of(store: Path) -> Path:
    """`store` is the folder that holds `namespaces/`, or that folder itself under any name."""
    store = Path(os.path.abspath(store))  # noqa: PTH100
    if os.path.isdir(store / "namespaces"):  # noqa: PTH112 - it never raises
        return store / "namespaces"
    return store if store.name == "namespaces" or namespaces_in(store) else store / "namespaces"


def is_namespace(name: str) -> bool:
    """Whether a name can stand for a folder of the root, and for nothing else."""
    with suppress(Refusal, UnicodeError):
        return not checked_namespace(name).startswith(".") and bool(name)
    return False


def namespaces_in(root: Path) -> list[str]:
    """Empty if the folder is missing or can't be read."""
    with suppress(OSError):
        return [
            name
            for name in sorted(os.listdir(root))  # noqa: PTH208
            if is_namespace(name) and any(os.path.exists(root / name / part) for part in (MANIFEST, *DOMAINS))  # noqa: PTH110
        ]
    return []


def running() -> Iterator[tuple[Path, Path]]:
    """The working directory and the likely root of each DuckBrain process that this user may look at."""
    for process in PROCESSES.glob("[0-9]*"):
        with suppress(OSError):
            if _COMMAND.search((process / "cmdline").read_bytes()):
                folder, variables = (
                    (process / "cwd").readlink(),
                    (process / "environ").read_bytes().split(b"\0"),
                )
                given = (each.removeprefix(_VARIABLE) for each in variables if each.startswith(_VARIABLE))
                yield folder, folder / os.fsdecode(next(given, b"namespaces"))


def candidates(reported: Iterable[str] = ()) -> list[Path]:
    """The roots worth a look. `reported` are DuckBrain's paths of namespaces, from its working directory."""
    processes, usual = list(running()), Path(os.path.expanduser(USUAL_STORE))  # noqa: PTH111
    roots = [*(root for _, root in processes), usual / "namespaces"]
    for path in reported:
        roots += ((folder / path).parent for folder in (*(folder for folder, _ in processes), usual))
    return [Path(each) for each in dict.fromkeys(map(os.path.normpath, roots)) if os.path.isdir(each)]  # noqa: PTH112


def data_files(folder: Path) -> Iterator[str]:
    """The JSONL and Parquet files that hold a namespace's records, relative to `folder`. Raises `OSError`."""
    return _walk(str(folder), "", {os.path.realpath(folder)})


def _walk(root: str, below: str, visited: set[str]) -> Iterator[str]:
    """Plain strings, since a `Path` for each of tens of thousands of files costs more than reading them."""
    with os.scandir(f"{root}/{below}") as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        name = below + entry.name
        if entry.name.startswith(".") or name in _NOT_MEMORIES:
            continue
        if entry.is_dir():
            if (real := os.path.realpath(entry.path)) not in visited:
                visited.add(real)
                yield from _walk(root, f"{name}/", visited)
        elif name.endswith((".jsonl", ".parquet")) and not name.endswith(".tmp.jsonl") and entry.is_file():
            yield name


def stored_time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def time_of_row(row: Row) -> float:
    """0 if it has none that can be read."""
    return time_of(row.get("timestamp")) or 0.0


def is_tombstone(row: Row) -> bool:
    return row.get("action") == "tombstone"


def row_of(served: dict[str, Any], at: float | None = None) -> Row:
    """The line of a record that is served like this. `at` is its time, if `served` has not the stored one."""
    row = {
        "id": served["id"],
        "key": served["key"],
        "domain": served.get("domain"),
        "timestamp": served.get("timestamp") if at is None else stored_time(at),
        "author": served.get("author") or _NOBODY,
        "action": "add",
        "embedding_text": served.get("content"),
        "attributes": served.get("attributes") or {},
    }
    for name in VALIDITY:
        if served.get(name):
            row[name] = served[name]
    return row


def tombstone_of(row: Row, *, at: float, reason: object = None) -> Row:
    """It keeps the record's key and domain, since a filtered read would otherwise not see it."""
    attributes = row.get("attributes") or {}
    if reason and isinstance(attributes, dict):
        attributes = attributes | {"tombstone_reason": reason}
    return row | {"timestamp": stored_time(at), "action": "tombstone", "attributes": attributes}


def as_line(row: Row) -> bytes:
    try:
        return orjson.dumps(row)
    except TypeError:  # an integer of over 64 bits, or deep nesting
        return json.dumps(row, separators=(",", ":")).encode()


def partition_of(domain: object, at: float) -> str:
    """The folder for a record of this time."""
    return f"{domain if domain in DOMAINS else 'raw_note'}/{_month_of(at // 86400)}"


@lru_cache(maxsize=64)
def _month_of(day: float) -> str:
    return stored_time(day * 86400)[:7]


def has_expired(fields: dict[str, Any], *, at: float) -> bool:
    """Whether November will never again give it as its key's value."""
    return "valid_until" in fields and (time_of(fields["valid_until"]) or at + 1) <= at


def as_post(row: Row) -> bytes | None:
    """The body of the POST that stores the same again. None for a record without text, which REST refuses."""
    content = row.get("content") or row.get("embedding_text")
    if not (content and isinstance(content, str)):
        return None
    fields = {"key": row["key"], "domain": row.get("domain"), "content": content}
    return as_line(fields | {name: row[name] for name in ("attributes", *VALIDITY) if row.get(name)})
