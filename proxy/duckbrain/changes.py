"""The writes that change a record: PUT and DELETE of `/api/memories/ID`, and MCP's `forget`. No I/O.

Each names only an id. Its key, and all else that it leaves as it was, come from the record as DuckBrain
serves it beforehand: the *original*.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from outbox.entry import Request
from proxy.duckbrain import remember, rpc
from proxy.duckbrain.replies import Meaning, Record, Reply, Ruling, ruling_on_post
from proxy.duckbrain.write import (
    FALSY,
    Refusal,
    Write,
    check_attributes,
    checked_namespace,
    decode,
    fields_in,
    header,
    inflate,
    invalid,
    load_json,
    namespaces_of,
    required_text,
    write_target,
)

FORGET = "forget"
OPERATIONS = {"PUT": "replace", "DELETE": "remove"}
REST_JSON = (("Content-Type", "application/json; charset=utf-8"),)

# Express ignores letter case and a trailing slash.
_ROUTE = re.compile(r"/api/memories/+([^/]+)/*", re.IGNORECASE | re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE | re.ASCII)
_NOTHING_TO_FORGET = re.compile(r"(Memory|Namespace) '.*' not found|No partitions found")


def is_change(method: str, raw_path: str) -> bool:
    return method in OPERATIONS and bool(_target_id(raw_path))


def _change(
    operation: str, target_id: str, namespaces: tuple[str, str | None], plain: bytes, text: str
) -> Write:
    identity = json.dumps([operation, target_id]).encode() + plain
    return Write("", "", "", *namespaces, plain, text, identity, operation=operation, target_id=target_id)


def _target_id(target: str) -> str:
    route = _ROUTE.fullmatch(target.partition("?")[0])
    return _as_id(route and unquote(route[1]))


def _as_id(given: object) -> str:
    """DuckBrain changes nothing for an id that is no UUID."""
    return given if isinstance(given, str) and _UUID.fullmatch(given) else ""


def parse_put(
    target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool = True
) -> Write:
    """Raises `Refusal`. DuckBrain would notice these faults only after removing the record, or never."""
    plain = inflate(body, header(headers, "content-encoding"), limit=max_body)
    text = decode(plain, header(headers, "content-type"))
    fields = fields_in(text, "content or attributes")
    if fields.get("content") in FALSY and fields.get("attributes") in FALSY:
        invalid("a PUT needs content or attributes")
    content = "" if fields.get("content") in FALSY else required_text(fields, "content", "")
    check_attributes(fields.get("attributes"), guard=guard)
    write = _change("replace", _target_id(target), namespaces_of(target, fields), plain, text)
    return write._replace(content=content)


def parse_delete(
    target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool = True
) -> Write:
    """Raises `Refusal`. A body can only name the namespace, and DuckBrain judges one that is broken."""
    plain, fields = inflate(body, header(headers, "content-encoding"), limit=max_body), {}
    with suppress(Refusal):
        fields = rpc.as_object(load_json(decode(plain, header(headers, "content-type"))))
    return _change("remove", _target_id(target), namespaces_of(target, fields), plain, "")


def parse_forget(
    target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool = True
) -> Write:
    """Raises `Refusal`."""
    message, plain = remember.only_call(FORGET, headers, body, limit=max_body)
    target_id, namespace, reason = (message.arguments.get(name, "") for name in ("id", "namespace", "reason"))
    check_attributes({"reason": reason}, guard=False)  # it is stored in the tombstone
    named = checked_namespace(namespace) if namespace and isinstance(namespace, str) else ""
    target_id = _as_id(target_id) if message.has_id else ""
    write = _change("remove", target_id, (named, None if named else ""), plain, message.text)
    return write._replace(identity=remember.identity_of(message, header(headers, "accept")))


def completed(write: Write, original: Record, *, guard: bool) -> Write:
    """The write with what its original adds. Raises `Refusal` if the two together would do harm."""
    old = original.fields
    content = write.content or old.get("content")
    write = write._replace(key=original.key, domain=str(old.get("domain")), original=old)
    if write.operation == "remove":
        return write
    if not (content and isinstance(content, str)):
        invalid("DuckBrain does not serve this record's content as text, and would lose it; send content too")
    if guard:
        check_attributes(_attributes(write), guard=True)
    return write._replace(content=content)


def _attributes(write: Write) -> dict[str, Any]:
    """Merged one level deep, as DuckBrain does it."""
    old = json.loads(json.dumps((write.original or {}).get("attributes")), parse_int=remember.as_stored)
    new = json.loads(write.text, parse_int=remember.as_stored, parse_float=remember.as_stored)
    return rpc.as_object(old) | rpc.as_object(new.get("attributes"))


def as_post(write: Write, namespace: str) -> Request:
    """The POST that writes the record which a completed PUT stands for."""
    fields = {"key": write.key, "domain": write.domain, "content": write.content}
    body = rpc.as_body(fields | {"attributes": _attributes(write)})
    return Request(write_target(namespace), REST_JSON, body)


def ruling_on_put(reply: Reply, write: Write) -> Ruling:
    """A code that says "nothing was written" may be about the second step alone."""
    ruling = ruling_on_post(reply, write)
    is_doubtful = ruling.meaning is Meaning.UNWRITTEN and reply.status == 503
    return ruling._replace(meaning=Meaning.UNKNOWN) if is_doubtful else ruling


def may_follow_the_tombstone(refusal: Reply) -> bool:
    """The others come before the first step. November checks a role's grants again at each append."""
    return refusal.status >= 500 or (refusal.status == 403 and bool(refusal.text("code")))


def ruling_on_delete(reply: Reply, write: Write) -> Ruling:
    return (
        Ruling(Meaning.ACCEPTED, reply, reply) if 200 <= reply.status < 300 else ruling_on_post(reply, write)
    )


def ruling_on_forget(reply: Reply, write: Write) -> Ruling:
    ruling = remember.ruling_on_remember(reply, write)
    is_refusal = ruling.meaning is Meaning.UNKNOWN and _NOTHING_TO_FORGET.match(ruling.said.text("error"))
    return ruling._replace(meaning=Meaning.REFUSED) if is_refusal else ruling


# The answers for a change whose own reply never arrived.


def as_updated(record: Record, write: Write, _namespace: str) -> Reply:
    echoed = {"content": write.content, "attributes": _attributes(write), "action": "update"}
    return Reply(200, REST_JSON, rpc.as_body(record.fields | echoed))


def as_deleted(_record: Record, _write: Write, _namespace: str) -> Reply:
    return Reply(204, (), b"")


def as_forgotten(record: Record, _write: Write, _namespace: str) -> Reply:
    output = {"success": True, "id": record.id, "tombstoned": True}
    return Reply(200, REST_JSON, rpc.as_body(rpc.tool_result(output)))
