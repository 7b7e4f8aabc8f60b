"""A record as DuckBrain serves it, and how it relates to the write that may have made it. No I/O."""

import json
import re
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from proxy.duckbrain.replies import as_id
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import Write

# The shapes that DuckDB's JSON reader takes for a date or timestamp, a time of day, and a UUID.
_DATE = re.compile(
    r"\s*(epoch|-?infinity|\d+-\d+-\d+(\s+\d+:\d+:\d+(\.\d+|\s+[AP]M)?|T\d+:\d+:\d+Z)?)\s*",
    re.ASCII | re.IGNORECASE,
)
_TIME = re.compile(r"\s*(\d{1,9}):(\d\d?)(?::(\d\d?)(?:\.(\d*))?)?\s*", re.ASCII)
_UUID = re.compile(r"\{?(-*[0-9a-f]){32}-*\}?", re.IGNORECASE)


def time_of(timestamp: Any) -> float | None:
    """Stores mix `Z` with offsets, so their text does not compare."""
    try:
        moment = datetime.fromisoformat(timestamp)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (TypeError, ValueError, OverflowError):
        return None


class Record(NamedTuple):
    id: str
    key: str
    fields: dict[str, Any]

    @property
    def time(self) -> float | None:
        """When it was stored, on DuckBrain's clock."""
        return time_of(self.fields.get("timestamp"))

    def has_content(self, sent: str) -> bool:
        """Whether it holds `sent`, as far as a read can tell."""
        return self.fields.get("content") in _readings(sent)

    def holds(self, write: Write) -> bool:
        """November may serve a `remember` with its `content`, in place of its `embedding_text`."""
        if self.has_content(write.content):
            return True
        other = _members(write).get("content")
        return isinstance(other, str) and self.has_content(other)

    def could_be(self, write: Write, *, keeps_validity: bool = False) -> bool:
        """Attributes are not compared: what August serves for them depends on the other records."""
        return (
            self.key == write.key
            and self.fields.get("domain") == write.domain
            and (self.holds(write) or self._has_quoted(write.content))
            and (not keeps_validity or _validity(self.fields) == _validity(_members(write)))
        )

    def _has_quoted(self, sent: str) -> bool:
        """Once a tombstone holds a date as `{}`, August serves all of the namespace's content as JSON text.

        A caller can also send such text, so this counts only for a record of the time of the write.
        """
        served = self.fields.get("content")
        try:
            return isinstance(served, str) and served[:1] == served[-1:] == '"' and json.loads(served) == sent
        except ValueError:
            return False

    def as_created(self, write: Write) -> bytes:
        """The body of the 201 that `write` would have got, which echoes the request's fields."""
        try:
            attributes = orjson.loads(write.text).get("attributes") or {}
        except orjson.JSONDecodeError:  # 1e400, say
            attributes = self.fields.get("attributes", {})
        created = {**self.fields, "content": write.content, "attributes": attributes}
        return json.dumps(created, separators=(",", ":")).encode()


def _members(write: Write) -> dict[str, Any]:
    """A POST's body, or the arguments of a `remember`. A PUT has none that count: it drops the validity."""
    if write.operation != "create" or not write.text:
        return {}
    sent = as_object(json.loads(write.text, parse_int=float))
    return as_object(as_object(sent.get("params")).get("arguments")) if write.identity else sent


def _validity(members: dict[str, Any]) -> list[float | None]:
    names = (("valid_from", "validFrom"), ("valid_until", "validUntil"))
    return [time_of(members.get(name) or members.get(alias)) for name, alias in names]


def _readings(sent: str) -> Iterator[object]:
    """What DuckBrain may serve for `sent`.

    August guesses the column's type, so a namespace of only dates, times or UUIDs changes them.
    """
    yield sent
    # DuckDB's newer Node binding takes it for a byte order mark.
    yield sent.removeprefix("\ufeff")
    if _DATE.fullmatch(sent):
        yield {}
    elif time := _TIME.fullmatch(sent):
        *parts, fraction = time.groups("")
        whole = ":".join(f"{int(part or 0):02}" for part in parts)
        yield f"{whole}.{fraction[:6]}".rstrip("0").removesuffix(".")
    elif _UUID.fullmatch(sent):
        yield str(uuid.UUID(sent))


def parse_record(item: object) -> Record | None:
    """The live record in `item`, if it is one."""
    if not isinstance(item, dict) or item.get("isTombstone") or item.get("action") == "tombstone":
        return None
    record_id, key = as_id(item.get("id")), item.get("key")
    return Record(record_id, key, item) if record_id and isinstance(key, str) else None
