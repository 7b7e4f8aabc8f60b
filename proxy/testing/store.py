"""DuckBrain's files: `<root>/<namespace>/<domain>/<YYYY-MM>/<chunk>.jsonl`, and a manifest.

The files are the only truth. Parsed chunks are cached, but checked against the disk on every use,
so a test may tear, cut or remove one by hand.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from proxy.testing.messages import (
    stringify,
)
from proxy.testing.shapes import Shape, merge, shape_of

DOMAINS = ("person", "event", "concept", "message", "config", "raw_note")
FRAGMENT = b'{"id":"66db'

_MAX_LINES = 1000
_MAX_BYTES = 1024 * 1024
_RECORD_START = b'{"id":"'

Record: TypeAlias = dict[str, Any]
Version: TypeAlias = tuple[int, int, int]


def version_of(stat: os.stat_result) -> Version:
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns)


@dataclass
class Chunk:
    """A file's records, with the running totals that spare a read from going over them again."""

    path: str
    version: Version = (0, 0, 0)
    lines: int = 0
    torn: bool = False
    """The last line has no newline, so the next append is glued to it."""
    malformed: bool = False
    """DuckDB can't parse some line."""
    records: list[Record] = field(default_factory=list)
    unreadable: list[Record] = field(default_factory=list)
    """Records that a laxer parser than DuckDB's finds: those with a lone surrogate."""
    content: Shape = "null"
    attributes: Shape = "null"
    attribute_names: Counter[str] = field(default_factory=Counter)

    @property
    def size(self) -> int:
        return self.version[1]

    def extend(self, data: bytes, version: Version) -> None:
        self.version = version
        self.torn = bool(data) and not data.endswith(b"\n")
        for line in data.split(b"\n"):
            if line.strip():
                self.lines += 1
                self._add(line)

    def _add(self, line: bytes) -> None:
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError:
            self.malformed = True
            if _is_record(value := _parse_laxly(line)):
                self.unreadable.append(value)
            return
        if not _is_record(value):
            return
        self.records.append(value)
        self.content = merge(self.content, shape_of(value.get("embedding_text")))
        if isinstance(attributes := value.get("attributes"), dict):
            self.attributes = merge(self.attributes, shape_of(attributes))
            self.attribute_names.update(attributes.keys())


def _parse_laxly(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("id"), str) and isinstance(value.get("key"), str)


class Store:
    def __init__(self, root: Path, *, fills_chunks: bool) -> None:
        """`fills_chunks` is November's rollover. August starts a new file for each write after the first."""
        self.root = root.resolve()
        self._fills_chunks = fills_chunks
        self._chunks: dict[str, Chunk] = {}
        self._last_numbers: dict[Path, int] = {}
        self._write_order: dict[str, int] = {}

    def folder(self, namespace: str) -> Path:
        folder = Path(os.path.normpath(f"{self.root}/{namespace}"))
        if not folder.is_relative_to(self.root):
            # DuckBrain would write there. A stand-in must not, whatever it is sent.
            raise PermissionError(f"namespace '{namespace}' is outside the stand-in's folder")
        return folder

    def exists(self, namespace: str) -> bool:
        try:
            return self.folder(namespace).is_dir()
        except OSError:
            return False

    def create(self, namespace: str, now: str) -> None:
        self.folder(namespace).mkdir(parents=True)
        self._write_manifest(namespace, [], now)

    def append(self, namespace: str, partition: str, record: Record, *, listed: bool = True) -> None:
        """Add a line without looking at how the file ends, as DuckBrain does."""
        line = stringify(record) + b"\n"
        self._append(namespace, partition, line, room=len(line))
        if listed:
            self._list(namespace, partition, record["timestamp"])
        self._write_order.setdefault(record["id"], len(self._write_order))

    def partitions(self, namespace: str) -> list[str]:
        """What the manifest lists. Raises ValueError if it is corrupt."""
        try:
            manifest = json.loads((self.folder(namespace) / "manifest.json").read_bytes())
        except FileNotFoundError:
            return []
        if not isinstance(manifest, dict) or not isinstance(manifest.get("partitions"), list):
            raise ValueError("manifest.json has no partitions")
        return [str(partition) for partition in manifest["partitions"]]

    def chunks(self, namespace: str, partitions: list[str]) -> list[Chunk]:
        """The files of these partitions, in the order in which DuckBrain hands them to DuckDB."""
        found = []
        for partition in partitions:
            try:
                with os.scandir(self.folder(namespace) / partition) as entries:
                    files = sorted(entry.path for entry in entries if entry.name.endswith(".jsonl"))
            except FileNotFoundError:
                continue
            found += [chunk for file in files if (chunk := self._chunk(file))]
        return found

    def records(self, namespace: str) -> list[Record]:
        """Every live record on a line of its own, listed in the manifest or not, in write order."""
        lines = [line for chunk in self._all_chunks(namespace) for line in chunk.records + chunk.unreadable]
        dead = {line["id"] for line in lines if line.get("action") == "tombstone"}
        # Timestamps tie, and move with the clock; they only order what another process wrote.
        return sorted(
            (line for line in lines if line["id"] not in dead),
            key=lambda line: (self._write_order.get(line["id"], -1), str(line.get("timestamp"))),
        )

    def tear(self, namespace: str, partition: str, now: str) -> Path:
        path = self._append(namespace, partition, FRAGMENT, room=0)
        self._list(namespace, partition, now)
        return path

    def mend(self, namespace: str) -> None:
        for chunk in self._all_chunks(namespace):
            if chunk.malformed:
                path = Path(chunk.path)
                path.write_bytes(b"\n".join(map(_without_fragments, path.read_bytes().split(b"\n"))))
                del self._chunks[chunk.path]

    def _all_chunks(self, namespace: str) -> list[Chunk]:
        folder = self.folder(namespace)
        months = sorted(month for domain in DOMAINS for month in folder.glob(f"{domain}/*") if month.is_dir())
        return self.chunks(namespace, [str(month.relative_to(folder)) for month in months])

    def _chunk(self, path: str) -> Chunk | None:
        try:
            version = version_of(os.stat(path))  # noqa: PTH116 - a read does this for thousands of files
        except FileNotFoundError:
            return None
        chunk = self._chunks.get(path)
        if chunk is None or chunk.version != version:
            chunk = self._chunks[path] = Chunk(path)
            chunk.extend(Path(path).read_bytes(), version)
        return chunk

    def _append(self, namespace: str, partition: str, data: bytes, *, room: int) -> Path:
        folder = self.folder(namespace) / partition
        folder.mkdir(parents=True, exist_ok=True)
        path = self._active(folder, room)
        chunk = self._chunk(str(path))
        with path.open("ab") as file:
            file.write(data)
        if chunk and not chunk.torn:
            chunk.extend(data, version_of(path.stat()))
        return path

    def _active(self, folder: Path, room: int) -> Path:
        def takes_more(path: Path) -> bool:
            chunk = self._chunk(str(path))
            return chunk is None or (chunk.lines < _MAX_LINES and chunk.size + room <= _MAX_BYTES)

        if takes_more(current := folder / "current.jsonl"):
            return current
        last = self._last_number(folder)
        if last and self._fills_chunks and takes_more(_numbered(folder, last)):
            return _numbered(folder, last)
        # August sorts the names as text, so it never gets past the first with five digits.
        number = self._last_numbers[folder] = last + 1 if self._fills_chunks else min(last + 1, 10_000)
        return _numbered(folder, number)

    def _last_number(self, folder: Path) -> int:
        last = self._last_numbers.get(folder, 0)
        if _numbered(folder, last).exists() and not _numbered(folder, last + 1).exists():
            return last
        return max((int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal()), default=0)

    def _list(self, namespace: str, partition: str, now: str) -> None:
        try:
            partitions = self.partitions(namespace)
        except ValueError:
            # A corrupt manifest is started afresh, and the partitions it listed drop out of reads.
            partitions = []
        if partition not in (listed.rstrip("/") for listed in partitions):
            self._write_manifest(namespace, [*partitions, f"{partition}/"], now)

    def _write_manifest(self, namespace: str, partitions: list[str], now: str) -> None:
        manifest = json.dumps({"partitions": partitions, "lastUpdated": now}, indent=2)
        (self.folder(namespace) / "manifest.json").write_text(manifest + "\n")


def _numbered(folder: Path, number: int) -> Path:
    return folder / f"{number:04}.jsonl"


def _without_fragments(line: bytes) -> bytes:
    # One id in 65,536 starts like the fragment, so what follows has to be looked at as well.
    while line == FRAGMENT or line.startswith(FRAGMENT + _RECORD_START):
        line = line.removeprefix(FRAGMENT)
    return line


def partition_of(record: Record) -> str:
    return f"{record['domain']}/{record['timestamp'][:7]}"
