"""The routes that write records: POST, PUT and DELETE."""

import re
from typing import Any

from proxy.testing.chunks import Record
from proxy.testing.javascript import parse_time, truthy, type_name
from proxy.testing.messages import Refusal, Response, internal_error, invalid_input, not_found
from proxy.testing.scan import Scan, as_item
from proxy.testing.state import Call, partition_of
from proxy.testing.store import DOMAINS

_PLACEHOLDERS = ("", "null", "undefined", "n/a")
_UTC_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d(:\d\d(\.\d+)?)?Z")
_VALIDITY_ALIASES = {"valid_from": "validFrom", "valid_until": "validUntil"}
_KEY_RULE = "Key must be a filesystem-style path starting with / (e.g., /projects/mcp)"


def create(call: Call) -> Response:
    fields = call.fields()
    if not all(truthy(fields.get(name)) for name in ("key", "domain", "content")):
        raise _invalid("Missing required fields: key, domain, content")
    if fields["domain"] not in DOMAINS:
        raise _invalid(f"Invalid domain '{fields['domain']}'. Must be one of: {', '.join(DOMAINS)}")
    namespace = call.namespace(writing=True, in_body=fields.get("namespace"))
    return (
        _create_november(call, namespace, fields)
        if call.state.november
        else _create_august(call, namespace, fields)
    )


def _create_august(call: Call, namespace: str, fields: dict[str, Any]) -> Response:
    record = august_record(call, fields)
    store(call, namespace, record)
    # The reply echoes the request and reads the clock a second time.
    return Response.of(201, as_item(record) | {"timestamp": call.state.timestamp()})


def _create_november(call: Call, namespace: str, fields: dict[str, Any]) -> Response:
    validity = validity_in(fields)
    record = _november_record(call, fields) | validity
    reply = as_item(record) | {"namespace": namespace} | validity
    if not call.state.store.exists(namespace):
        reply["namespace_autocreated"] = True
    store(call, namespace, record)
    response = Response.of(201, reply)
    response.headers |= {"X-Durability": "buffered", "X-Durability-Configured": "buffered"}
    return response


def august_record(call: Call, fields: dict[str, Any]) -> Record:
    key, content = fields["key"], fields["content"]
    attributes = fields["attributes"] if truthy(fields.get("attributes")) else {}
    for value, expected, name in (
        (key, str, "string"),
        (attributes, dict, "record"),
        (content, str, "string"),
    ):
        if not isinstance(value, expected):
            raise invalid_input(name, type_name(value))
    if not key.startswith("/"):
        raise Refusal(500, f"Memory validation failed: {_KEY_RULE}")
    return call.state.new_record(key, fields["domain"], content, _own(attributes), call.author)


def _november_record(call: Call, fields: dict[str, Any]) -> Record:
    key, content, attributes = fields["key"], fields["content"], fields.get("attributes")
    if not isinstance(content, str) or is_blank(content):
        raise _invalid("content must be text, and neither blank nor a placeholder")
    if not isinstance(key, str):
        raise internal_error()
    if not key.startswith("/"):
        raise _invalid(_KEY_RULE)
    attributes = _own(attributes) if isinstance(attributes, dict) else {}
    return call.state.new_record(key, fields["domain"], content, attributes, call.author)


def is_blank(content: str) -> bool:
    return content.strip().lower() in _PLACEHOLDERS


def _own(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != "__proto__"}


def validity_in(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: fields.get(name, fields.get(alias)) for name, alias in _VALIDITY_ALIASES.items()}
    validity = {name: value for name, value in given.items() if value is not None}
    for value in validity.values():
        if parse_time(value) is None or not _UTC_TIME.fullmatch(value):
            raise Refusal(500, "Invalid input: Invalid ISO datetime")
    return validity


def store(call: Call, namespace: str, record: Record) -> None:
    state = call.state
    if not state.auto_create and not state.store.exists(namespace):
        raise Refusal(404, f"Namespace '{namespace}' does not exist", "NAMESPACE_NOT_FOUND")
    if not call.stores:
        return
    try:
        state.store.append(namespace, partition_of(record), record)
    except (OSError, ValueError) as error:
        raise Refusal(500, str(error)) from None


def update(call: Call) -> Response:
    fields = call.fields()
    if not truthy(fields.get("content")) and not truthy(fields.get("attributes")):
        raise _invalid("No update data provided")
    namespace = call.namespace(writing=True)
    old = _find(call, namespace)
    added = fields["attributes"] if isinstance(fields.get("attributes"), dict) else {}
    changed = old | {
        "content": fields.get("content") or old["content"],
        "attributes": old["attributes"] | added,
    }
    record = (_november_record if call.state.november else august_record)(call, changed)
    _bury(call, namespace, old, "Updated via API")
    store(call, namespace, record)
    return Response.of(200, as_item(record) | {"action": "update"})


def delete(call: Call) -> Response:
    namespace = call.namespace(writing=True)
    if not call.state.store.exists(namespace):
        raise not_found(call.argument)
    _bury(call, namespace, _find(call, namespace), "Deleted via API")
    return Response(204)


def _find(call: Call, namespace: str) -> dict[str, Any]:
    """The record as a read gives it, so that August writes its distortions back to the disk."""
    scan = Scan.of(call.state, namespace)
    records = scan.live(lambda record: record["id"] == call.argument)
    if not records:
        raise not_found(call.argument)
    return scan.served(records[0])


def _bury(call: Call, namespace: str, item: dict[str, Any], reason: str) -> None:
    state = call.state
    attributes = item["attributes"] | {"tombstone_reason": reason}
    tombstone = state.new_record(item["key"], item["domain"], item["content"], attributes, item["author"])
    tombstone |= {"id": item["id"], "action": "tombstone"}
    partition = partition_of(tombstone)
    if not state.november and partition != partition_of(item):
        # August looks for the original in this month's folder only.
        tombstone |= {"key": "/unknown", "domain": "raw_note", "author": "system", "embedding_text": ""}
        tombstone["attributes"] = {"tombstone_reason": reason}
    if call.stores:
        # Nor does it add that folder to the manifest; the next POST does.
        state.store.append(namespace, partition, tombstone, listed=state.november)


def _invalid(message: str) -> Refusal:
    return Refusal(400, message, "VALIDATION_ERROR")
