"""One JSONL file, parsed."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import orjson

from proxy.testing.shapes import Shape, merge, shape_of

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
