"""Makes the lines of DuckBrain's files for a record that the outbox holds.

A record that has its entry is not stored a second time. Its line is made from the request, from DuckBrain's
answer, which names the author, and from the timestamp that the read-back served.
"""

import json
from contextlib import suppress
from typing import Any

from outbox.entry import Entry, Operation
from outbox.records import Body, Expected, Records
from proxy.duckbrain import rpc
from proxy.duckbrain.address import IS_NOVEMBER
from proxy.duckbrain.files import VALIDITY, Row, as_line, loads, row_of, time_of_row, tombstone_of
from proxy.duckbrain.parsed import ParsedWrite, as_post, as_stored
from proxy.duckbrain.write import Refusal

_REASONS = {Operation.REMOVE: "Deleted via API", Operation.REPLACE: "Updated via API"}


def record_row(records: Records, record: Expected, body: Body) -> Row | None:
    """None if its text has been pruned, or was never known."""
    if line := best_line(record, body):
        return rpc.as_object(loads(line))
    if record.entry_id is None:
        return None
    answer = _parsed(body.answer)
    answer["id"], answer["key"] = record.memory_id, record.key
    # REST's answer repeats the write as JavaScript has read it.
    if "content" in answer and "domain" in answer and "attributes" in answer:
        return row_of(answer, record.stored_at)
    with suppress(Refusal):  # an earlier release may have let a request pass that this one can't read
        return _from_request(records, record, answer)
    return None


def best_line(record: Expected, body: Body) -> bytes | None:
    """Its kept line, unless that was copied over HTTP and an entry has adopted the record since."""
    return body.line if record.is_exact or record.entry_id is None else None


def line_of(records: Records, record: Expected, body: Body) -> bytes | None:
    if line := best_line(record, body):
        return line
    row = record_row(records, record, body)
    return as_line(row) if row else None


def tombstone_row(records: Records, record: Expected, body: Body, *, row: Row, after: float) -> Row:
    """As DuckBrain wrote it, as far as that is known. `row` is the record, and `after` its time."""
    kept = rpc.as_object(loads(body.tombstone)) if body.tombstone else {}
    if kept.get("key") == record.key and time_of_row(kept) > after:
        return kept
    reason = rpc.as_object(kept.get("attributes")).get("tombstone_reason")
    if remover := records.remover(record):
        write = ParsedWrite.stored(records, remover).write
        row = row | {"attributes": (write.original or {}).get("attributes") or {}}
        is_forget = _is_call(records, remover)
        reason = _arguments(write.text).get("reason") if is_forget else _REASONS[remover.operation]
    return tombstone_of(row, at=max(record.deleted_at or 0, after + 0.002), reason=reason)


def _from_request(records: Records, record: Expected, answer: dict[str, Any]) -> Row | None:
    if (entry := records.entry(record.entry_id or 0)) is None:
        return None
    write = ParsedWrite.stored(records, entry).write
    is_call = _is_call(records, entry)
    if write.original:
        sent = _as_stored(as_post(write, entry.namespace)[2].decode())
    else:
        sent = _arguments(write.text) if is_call else _as_stored(write.text)
    if is_call:
        answer = rpc.tool_output(answer)
    served = {
        "id": record.memory_id,
        "key": record.key,
        "domain": write.domain,
        "content": write.content,
        "author": answer.get("author"),
        "attributes": rpc.as_object(sent.get("attributes")),
    }
    row = row_of(served, record.stored_at)
    if records.setting(IS_NOVEMBER):  # August drops these
        row |= {name: sent[name] for name in ("content", *VALIDITY) if sent.get(name)}
    return row


def _is_call(records: Records, entry: Entry) -> bool:
    return rpc.is_mcp(records.request(entry.id).target)


def _arguments(call: str) -> dict[str, Any]:
    return rpc.as_object(rpc.as_object(_as_stored(call).get("params")).get("arguments"))


def _as_stored(text: str) -> dict[str, Any]:
    return rpc.as_object(json.loads(text, parse_int=as_stored, parse_float=as_stored))


def _parsed(text: bytes | None) -> dict[str, Any]:
    try:
        return rpc.as_object(loads(text)) if text else {}
    except ValueError:
        return {}
