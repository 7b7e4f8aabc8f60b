"""The routes that write records: POST, PUT and DELETE, and what MCP's tools share with them."""

import re
from typing import Any

from proxy.testing.messages import (
    ErrorReply,
    Response,
    internal_error,
    invalid_input,
    not_found,
    parse_time,
    spread,
    truthy,
    type_name,
)
from proxy.testing.reads import VALIDITY, Scan, as_item
from proxy.testing.shapes import UUID
from proxy.testing.store import DOMAINS, Record, partition_of
from proxy.testing.world import Call

_PLACEHOLDERS = ("", "null", "undefined", "n/a")
_UTC_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d(:\d\d(\.\d+)?)?Z")
_VALIDITY_ALIASES = {"valid_from": "validFrom", "valid_until": "validUntil"}
_KEY_RULE = "Key must be a filesystem-style path starting with / (e.g., /projects/mcp)"
_UNKNOWN = {"key": "/unknown", "domain": "raw_note", "author": "system", "content": "", "attributes": {}}


def create(call: Call) -> Response:
    fields = call.fields()
    if not all(truthy(fields.get(name)) for name in ("key", "domain", "content")):
        raise _invalid("Missing required fields: key, domain, content")
    if fields["domain"] not in DOMAINS:
        raise _invalid(f"Invalid domain '{fields['domain']}'. Must be one of: {', '.join(DOMAINS)}")
    namespace = call.namespace(writing=True, in_body=fields.get("namespace"))
    if not call.world.november:
        store(call, namespace, record := august_record(call, fields))
        # The reply echoes the request and reads the clock a second time.
        return Response.of(201, as_item(record) | {"timestamp": call.world.timestamp()})
    validity = validity_in(fields)
    record = _november_record(call, fields) | validity
    reply = as_item(record) | {"namespace": namespace} | validity
    if not call.world.store.exists(namespace):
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
        raise ErrorReply(500, f"Memory validation failed: {_KEY_RULE}")
    return call.world.new_record(key, fields["domain"], content, _own(attributes), call.author)


def _november_record(call: Call, fields: dict[str, Any]) -> Record:
    key, content, attributes = fields["key"], fields["content"], fields.get("attributes")
    _check_content(content)
    if not isinstance(key, str):
        raise internal_error()
    if not key.startswith("/"):
        raise _invalid(_KEY_RULE)
    attributes = _own(attributes) if isinstance(attributes, dict) else {}
    return call.world.new_record(key, fields["domain"], content, attributes, call.author)


def _check_content(content: Any) -> None:
    if not isinstance(content, str) or is_blank(content):
        raise _invalid("content must be text, and neither blank nor a placeholder")


def is_blank(content: str) -> bool:
    return content.strip().lower() in _PLACEHOLDERS


def _own(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name != "__proto__"}


def validity_in(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: fields.get(name, fields.get(alias)) for name, alias in _VALIDITY_ALIASES.items()}
    validity = {name: value for name, value in given.items() if value is not None}
    for value in validity.values():
        if parse_time(value) is None or not _UTC_TIME.fullmatch(value):
            raise ErrorReply(500, "Invalid input: Invalid ISO datetime")
    return validity


def store(call: Call, namespace: str, record: Record) -> None:
    world = call.world
    if not world.auto_create and not world.store.exists(namespace):
        raise ErrorReply(404, f"Namespace '{namespace}' does not exist", "NAMESPACE_NOT_FOUND")
    if not call.stores:
        return
    try:
        world.store.append(namespace, partition_of(record), record)
    except (OSError, ValueError) as error:
        raise ErrorReply(500, str(error)) from None


def update(call: Call) -> Response:
    """Two appends, of which the second can fail alone. Only November checks the content before the first."""
    fields = call.fields()
    content, added = fields.get("content"), fields.get("attributes")
    if not truthy(content) and not truthy(added):
        raise _invalid("No update data provided")
    namespace = call.namespace(writing=True)
    if call.world.november and truthy(content):
        _check_content(content)
    if call.world.november and not isinstance(added, dict):
        added = None
    scan = Scan.of(call.world, namespace)
    if not (found := scan.by_id(call.argument)):
        raise not_found(call.argument)
    # As a read gives it, so that August writes its distortions back to the disk.
    old = scan.served(found)
    forget(call, namespace, call.argument, "Updated via API")
    if not call.finishes:
        raise internal_error()
    changed = old | {
        "content": content if truthy(content) else old["content"],
        "attributes": spread(old["attributes"]) | spread(added) if truthy(added) else old["attributes"],
    }
    record = (_november_record if call.world.november else august_record)(call, changed)
    store(call, namespace, record)
    return Response.of(200, as_item(record) | {"action": "update"})


def delete(call: Call) -> Response:
    in_body = call.body.get("namespace") if isinstance(call.body, dict) else None
    try:
        forget(call, call.namespace(writing=True, in_body=in_body), call.argument, "Deleted via API")
    except ErrorReply as refusal:
        if "not found" in str(refusal):
            raise not_found(call.argument) from None
        raise
    return Response(204)


def forget(call: Call, namespace: str, record_id: str, reason: str = "", domain: str = "") -> None:
    """Append a tombstone to this month's folder of the record's domain."""
    world = call.world
    if not is_uuid(record_id):
        raise ErrorReply(500, "Invalid input: Invalid UUID")
    if not world.store.exists(namespace):
        raise ErrorReply(500, f"Namespace '{namespace}' not found")
    scan = Scan.of(world, namespace, domain)
    if not scan.chunks:
        raise ErrorReply(500, "No partitions found in namespace")
    if not (record := scan.by_id(record_id, historical=True)):
        raise ErrorReply(500, f"Memory '{record_id}' not found")

    now = world.timestamp_for(record["key"])
    partition = partition_of(record | {"timestamp": now})
    # What the tombstone copies is looked for once more, in that folder alone.
    folder = Scan.of_partitions(world, namespace, [partition])
    item = folder.served(record) if folder.by_id(record_id, historical=True) else _UNKNOWN
    tombstone = record | {name: item[name] for name in ("key", "domain", "author")}
    tombstone |= {"timestamp": now, "action": "tombstone", "embedding_text": item["content"]}
    tombstone["attributes"] = spread(item["attributes"]) | ({"tombstone_reason": reason} if reason else {})
    if item is _UNKNOWN:
        tombstone = {name: value for name, value in tombstone.items() if name not in ("content", *VALIDITY)}
    if call.stores:
        # August doesn't add the folder to the manifest; the next POST does.
        world.store.append(namespace, partition, tombstone, listed=world.november)


def is_uuid(value: Any) -> bool:
    return isinstance(value, str) and UUID.fullmatch(value) is not None


def _invalid(message: str) -> ErrorReply:
    return ErrorReply(400, message, "VALIDATION_ERROR")
