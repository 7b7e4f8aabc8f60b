"""MCP's `remember` tool as a write: what a call asks for, and what its reply means. No I/O."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from proxy.duckbrain import rpc
from proxy.duckbrain.replies import (
    PERMANENT,
    WROTE_NOTHING,
    Meaning,
    Record,
    Reply,
    Ruling,
    as_id,
    ruling_on_post,
)
from proxy.duckbrain.write import (
    DOMAINS,
    JSON_TYPE,
    Write,
    checked_fields,
    checked_namespace,
    header,
    invalid,
)
from proxy.text import well_formed

TOOL = "remember"

_STORED = ("content", "author")
# JSON-RPC's codes for a message that was never run: unparsable, invalid, no such method, bad parameters.
_NEVER_RUN = (-32700, -32600, -32601, -32602)
# The MCP library's own refusals, which come before the tool runs.
_NEVER_RUN_TEXTS = ("MCP error -32602:", "Input validation error:", "Server does not support task")
# November's tool failures that REST gives as a 4xx.
_PERMANENT_CODES = ("BLANK_CONTENT", "NAMESPACE_NOT_FOUND", "NOT_FOUND", "VALIDATION_ERROR")


def parse_remember(
    target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool = True
) -> Write:
    """Raises `Refusal`. The target has no say: this route ignores its query."""
    message, plain = only_call(TOOL, headers, body, limit=max_body)
    arguments = message.arguments
    namespace = arguments.get("namespace", "")
    if not message.has_id:
        invalid("the call has no id, so DuckBrain would answer 202 and store nothing")
    key, domain, content = checked_fields(arguments, "embedding_text", may_be_empty=True, guard=guard)
    if not isinstance(namespace, str):
        invalid("namespace must be a string")
    checked_namespace(namespace)
    # November stores these two as well.
    if any(isinstance(each, str) and each != well_formed(each) for each in map(arguments.get, _STORED)):
        invalid("there is a lone surrogate (half a character) in content or author")
    return Write(
        key,
        domain,
        content,
        namespace,
        None if namespace else "",
        plain,
        message.text,
        identity=identity_of(message, header(headers, "accept")),
        follows_active=not namespace,
    )


def fault_in(call: rpc.Message) -> str | None:
    """What the tool's schema refuses, of that which the guard leaves for DuckBrain to judge."""
    if call.arguments.get("domain") not in DOMAINS:
        return f"`domain` is none of {', '.join(DOMAINS)}"
    return None if isinstance(call.arguments.get("attributes"), dict) else "`attributes` must be an object"


def only_call(
    tool: str, headers: Iterable[tuple[str, str]], body: bytes, *, limit: int
) -> tuple[rpc.Message, bytes]:
    """The message, and the body once inflated. Raises `Refusal`."""
    envelope = rpc.open_envelope(headers, body, limit=limit)
    if envelope.is_batch or not any(message.calls(tool) for message in envelope.messages):
        invalid(f"the body is not a single tools/call of {tool}")
    return envelope.messages[0], envelope.plain


def identity_of(message: rpc.Message, accept: str) -> bytes:
    """A retry has a new id and a new progress token in `_meta`, and may order its members otherwise.

    A call that is bound for a 406 must not share an entry with its corrected retry.
    """
    params = {name: value for name, value in message.params.items() if name != "_meta"}
    is_acceptable = all(each in accept for each in rpc.ANSWER_TYPES)
    same = ["mcp", is_acceptable, message.fields | {"id": None, "params": params}]
    try:
        return json.dumps(same, sort_keys=True).encode()
    except RecursionError:
        invalid("the body is nested too deep")


def in_namespace(text: str, namespace: str) -> dict[str, Any]:
    """The call of a tool in `text`, with this namespace among its arguments."""
    call: dict[str, Any] = json.loads(text, parse_int=as_stored, parse_float=as_stored)
    call["params"].setdefault("arguments", {})["namespace"] = namespace
    return call


def as_stored(literal: str) -> int | float | None:
    """JavaScript's numbers are doubles, and it stores an infinite one as null."""
    number = float(literal)
    if number.is_integer() and abs(number) < 2**53:
        return int(number)
    return number if math.isfinite(number) else None


def ruling_on_remember(reply: Reply, write: Write) -> Ruling:
    """A tool's failure comes as 200, and is ruled on like the REST error that stands for it."""
    if not 200 <= reply.status < 300:
        error = rpc.as_object(reply.member("error"))
        return ruling_on_post(reply, write)._replace(said=_saying(reply, error) if error else reply)
    response = next(iter(rpc.responses_in(reply.headers, reply.body)), None)
    if response is None:
        return Ruling(Meaning.UNKNOWN, reply, replace(reply, body=b""))
    if "result" not in response:
        error = rpc.as_object(response["error"])
        said = _saying(reply, error)
        never_run = error.get("code") in _NEVER_RUN or said.text("error").startswith(_NEVER_RUN_TEXTS)
        return Ruling(Meaning.REFUSED if never_run else Meaning.UNKNOWN, _answering(reply, response), said)

    result = rpc.as_object(response["result"])
    said = _output(reply, rpc.tool_text(response))
    memory_id = as_id(said.member("id"))
    if said.member("success") is True and memory_id and not result.get("isError"):
        return Ruling(Meaning.ACCEPTED, _answering(reply, response), said, memory_id, said.text("namespace"))
    # August leaves `isError` out, and a client takes a result without it for a success.
    failure = _answering(reply, response | {"result": result | {"isError": True}})
    return Ruling(_meaning_of_failure(said), failure, said)


def _meaning_of_failure(said: Reply) -> Meaning:
    """Any failure but these can follow the append: the manifest and the git commit come after it."""
    code, error = said.text("code"), said.text("error")
    if code in WROTE_NOTHING:
        return Meaning.UNWRITTEN
    if (
        code in _PERMANENT_CODES
        or said.refuses_credential
        or (not code and error.startswith((*PERMANENT, *_NEVER_RUN_TEXTS)))
    ):
        return Meaning.REFUSED
    return Meaning.UNKNOWN


def _output(reply: Reply, text: str | None) -> Reply:
    """The reply with the tool's own JSON as its body. Text that is no JSON is an error message."""
    said = replace(reply, body=well_formed(text or "").encode())
    if not isinstance(said.json, dict):
        return _saying(reply, {"message": text})
    if wait := said.member("retryAfter"):
        return replace(said, headers=(*said.headers, ("Retry-After", str(wait))))
    return said


def _saying(reply: Reply, error: dict[str, Any]) -> Reply:
    return replace(reply, body=rpc.as_body({"error": error.get("message")}))


def _answering(reply: Reply, response: dict[str, Any]) -> Reply:
    """The one response as JSON, which every MCP client accepts, whatever it came in."""
    others = (pair for pair in reply.headers if pair[0].lower() not in ("content-type", "etag"))
    return Reply(200, (JSON_TYPE, *others), rpc.as_body(response))


def as_remembered(record: Record, write: Write, namespace: str) -> Reply:
    """What either generation says of a write, less the partition, which no read shows."""
    output: dict[str, Any] = {"success": True, "id": record.id, "key": write.key, "namespace": namespace}
    output |= {name: value for name, value in record.fields.items() if name in ("timestamp", "author")}
    return Reply(200, (JSON_TYPE,), rpc.as_body(rpc.tool_result(output)))
