"""One pass over a namespace's files: the part of a read that DuckDB does."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from proxy.testing.chunks import Chunk, Record
from proxy.testing.columns import Columns
from proxy.testing.javascript import parse_time
from proxy.testing.messages import Refusal
from proxy.testing.shapes import read_as
from proxy.testing.state import State

VALIDITY = ("valid_from", "valid_until")


@dataclass(frozen=True)
class Scan:
    chunks: list[Chunk]
    columns: Columns | None
    """August's guess. November names its columns, and skips the lines that it can't parse."""
    now: float
    node_api: bool = False
    is_broken: bool = False
    """November puts the namespace's name into its SQL unescaped, so a quote fails every query."""

    @classmethod
    def of(cls, state: State, namespace: str, domain: str = "") -> "Scan":
        if not state.store.exists(namespace):
            message = f"Namespace '{namespace}' does not exist"
            raise Refusal(404, message, "NOT_FOUND") if state.november else Refusal(500, message)
        try:
            partitions = state.store.partitions(namespace)
        except ValueError as corrupt:
            if not domain:
                raise Refusal(500, str(corrupt)) from None
            partitions = []
        if domain:
            partitions = [partition for partition in partitions if partition.startswith(f"{domain}/")]
        return cls.of_partitions(state, namespace, partitions)

    @classmethod
    def of_partitions(cls, state: State, namespace: str, partitions: list[str]) -> "Scan":
        chunks = state.store.chunks(namespace, partitions)
        columns = None if state.november else Columns.guess(chunks)
        return cls(chunks, columns, state.now(), state.node_api, state.november and "'" in namespace)

    def has_id(self, record_id: str) -> Callable[[Record], bool]:
        """August reads the column as UUIDs, which have no letter case."""
        wanted = record_id.lower() if self.columns else record_id
        return lambda record: record["id"] == wanted

    def by_id(self, record_id: str, *, historical: bool = False) -> Record | None:
        return next(iter(self.live(self.has_id(record_id), historical=historical)), None)

    def live(self, wanted: Callable[[Record], bool], *, historical: bool = False) -> list[Record]:
        """The matching records, in the server's order. A failed query is an empty result."""
        if self.is_broken or (self.columns and self.columns.blind):
            return []
        latest: dict[str, Record] = {}
        # The filter comes first, so a tombstone under another key doesn't hide its record from it.
        for chunk in self.chunks:
            for line in filter(wanted, chunk.records):
                known = latest.get(line["id"])
                if known is None or _written(line) >= _written(known):
                    latest[line["id"]] = line
        # Ids are random, which makes August's order arbitrary, yet stable.
        records = [line for _, line in sorted(latest.items()) if line.get("action") != "tombstone"]
        if self.columns:
            return records
        records.sort(key=_written, reverse=True)
        return records if historical else list(filter(self._is_valid, records))

    def keys(self, prefix: str) -> list[str]:
        """Distinct keys, those of deleted records included. Here a failed query is reported.

        August sorts them by name, and November lists the newest first.
        """
        if self.is_broken:
            raise Refusal(500, "Parser Error: syntax error")
        if self.columns and self.columns.error:
            raise Refusal(500, self.columns.error)
        lines = (line for chunk in self.chunks for line in chunk.records)
        written = [line for line in lines if line.get("action") != "tombstone"]
        written.sort(key=lambda line: (0 if self.columns else -_written(line), line["key"]))
        return list(filter(like(prefix), dict.fromkeys(line["key"] for line in written)))

    def served(self, record: Record) -> dict[str, Any]:
        item = as_item(record)
        if self.columns is None:
            item |= {name: record[name] for name in VALIDITY if name in record}
        else:
            item["content"] = read_as(item["content"], self.columns.content)
            item["attributes"] = self.columns.read_attributes(item["attributes"]) or {}
            if self.node_api and not item["attributes"]:
                item["attributes"] = []
        if self.node_api and isinstance(item["content"], str):
            item["content"] = item["content"].removeprefix("\ufeff")
        return item

    def _is_valid(self, record: Record) -> bool:
        start, end = (parse_time(record[name]) if name in record else None for name in VALIDITY)
        return (start is None or start <= self.now) and (end is None or self.now < end)


def as_item(record: Record) -> dict[str, Any]:
    """A line from the disk in the shape of the HTTP API."""
    return {
        "id": record["id"],
        "key": record["key"],
        "domain": record.get("domain"),
        "content": record.get("embedding_text"),
        "attributes": record.get("attributes") or {},
        "timestamp": record.get("timestamp"),
        "author": record.get("author"),
        "isTombstone": False,
        "action": record.get("action"),
    }


def like(prefix: str) -> Callable[[str], bool]:
    """SQL's `LIKE 'prefix%'`. DuckBrain escapes neither `%` nor `_`."""
    if "%" not in prefix and "_" not in prefix:
        return lambda key: key.startswith(prefix)
    first, *others = (re.compile(re.escape(part).replace("_", "."), re.DOTALL) for part in prefix.split("%"))

    def matches(key: str) -> bool:
        found = first.match(key)
        for part in others:
            found = found and part.search(key, found.end())
        return found is not None

    return matches


def _written(record: Record) -> float:
    return parse_time(record.get("timestamp")) or 0.0
