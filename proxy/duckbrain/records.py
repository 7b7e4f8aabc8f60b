"""A record as DuckBrain serves it, and how it relates to the write that may have made it. No I/O."""

import json
import re
import uuid
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from proxy.duckbrain.replies import as_id
from proxy.duckbrain.write import Write

# Wider than what DuckDB takes for a date: too narrow a match would mean a duplicate.
_DATE_LIKE = re.compile(r"-?(inf|infinity|epoch)|-?\d[\d\s:./+TZ-]*([AP]M|UTC|\(BC\))?", re.IGNORECASE)
_TIME_LIKE = re.compile(r"(\d+):(\d+)(?::(\d+(?:\.\d*)?)?)?")


class Record(NamedTuple):
    id: str
    key: str
    fields: dict[str, Any]

    @property
    def time(self) -> float | None:
        """When it was stored, on DuckBrain's clock. Stores mix `Z` with offsets, so text does not compare."""
        try:
            moment = datetime.fromisoformat(self.fields["timestamp"])
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (KeyError, TypeError, ValueError, OverflowError):
            return None

    def has_content(self, sent: str) -> bool:
        """August guesses the column's type, so a namespace of only dates, times or UUIDs changes them."""
        served = self.fields.get("content")
        if served == sent or len(sent) > 64:
            return served == sent
        if served == {}:
            return _DATE_LIKE.fullmatch(sent.strip()) is not None
        if (time := _time_of_day(sent)) and isinstance(served, str):
            return time == _time_of_day(served)
        try:
            return served == str(uuid.UUID(sent))
        except ValueError:
            return False

    def could_be(self, write: Write) -> bool:
        """Attributes are not compared: what August serves for them depends on the other records."""
        return (
            self.key == write.key
            and self.fields.get("domain") == write.domain
            and self.has_content(write.content)
        )

    def as_created(self, write: Write) -> bytes:
        """The body of the 201 that `write` would have got, which echoes the request's fields."""
        try:
            attributes = orjson.loads(write.text).get("attributes") or {}
        except orjson.JSONDecodeError:  # 1e400, say
            attributes = self.fields.get("attributes", {})
        created = {**self.fields, "content": write.content, "attributes": attributes}
        return json.dumps(created, separators=(",", ":")).encode()


def _time_of_day(text: str) -> list[float] | None:
    match = _TIME_LIKE.fullmatch(text.strip())
    return [float(part or 0) for part in match.groups()] if match else None


def parse_record(item: object) -> Record | None:
    """The live record in `item`, if it is one."""
    if not isinstance(item, dict) or item.get("isTombstone") or item.get("action") == "tombstone":
        return None
    record_id, key = as_id(item.get("id")), item.get("key")
    return Record(record_id, key, item) if record_id and isinstance(key, str) else None
