"""A record in its three shapes: as DuckBrain serves it, as a line of its files, and as a POST. No I/O."""

import json
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import orjson

from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.records import time_of
from proxy.duckbrain.write import DOMAINS

VALIDITY = ("valid_from", "valid_until")
# What November calls a writer that it does not know.
_NOBODY = "anonymous@duckbrain.local"


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def row_of(served: dict[str, Any], at: float | None = None) -> Row:
    """The line of a record that is served like this. `at` is its time, if `served` has not the stored one."""
    row = {
        "id": served["id"],
        "key": served["key"],
        "domain": served.get("domain"),
        "timestamp": served.get("timestamp") if at is None else timestamp(at),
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
    return row | {"timestamp": timestamp(at), "action": "tombstone", "attributes": attributes}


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
    return timestamp(day * 86400)[:7]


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
