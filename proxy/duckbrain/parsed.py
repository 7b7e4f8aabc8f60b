"""A write in each of its five spellings: what it asks for, and what DuckBrain's reply to it means.

A *create* is a POST (`write.py`) or MCP's `remember`. A *change* is a PUT, a DELETE or MCP's `forget`. The
engine sees them all as a `ParsedWrite`, and knows no more of REST or MCP than its `Dialect` tells.
"""

import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from outbox.entry import Entry, Operation, Request, harmless
from outbox.rows import Rows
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
from proxy.duckbrain.rpc import is_mcp
from proxy.duckbrain.write import (
    DOMAINS,
    FALSY,
    JSON_TYPE,
    Refusal,
    Write,
    check_attributes,
    checked_fields,
    checked_namespace,
    decode,
    fields_in,
    header,
    inflate,
    invalid,
    load_json,
    namespaces_of,
    parse_write,
    query_namespaces,
    required_text,
    with_namespace,
    write_target,
)
from proxy.text import well_formed

# MCP's `remember` tool as a write: what a call asks for, and what its reply means.

REMEMBER = "remember"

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
    message, plain = only_call(REMEMBER, headers, body, limit=max_body)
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


# The writes that change a record: PUT and DELETE of `/api/memories/ID`, and MCP's `forget`.
#
# Each names only an id. Its key, and all else that it leaves as it was, come from the record as DuckBrain
# serves it beforehand: the *original*.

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
    message, plain = only_call(FORGET, headers, body, limit=max_body)
    target_id, namespace, reason = (message.arguments.get(name, "") for name in ("id", "namespace", "reason"))
    check_attributes({"reason": reason}, guard=False)  # it is stored in the tombstone
    named = checked_namespace(namespace) if namespace and isinstance(namespace, str) else ""
    target_id = _as_id(target_id) if message.has_id else ""
    write = _change("remove", target_id, (named, None if named else ""), plain, message.text)
    return write._replace(identity=identity_of(message, header(headers, "accept")))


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
    old = json.loads(json.dumps((write.original or {}).get("attributes")), parse_int=as_stored)
    new = json.loads(write.text, parse_int=as_stored, parse_float=as_stored)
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
    ruling = ruling_on_remember(reply, write)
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


# One face for them all.

# A body that is refused for its size is still read this far, for its key.
_MOST_INFLATED = 2**20


class Parse(Protocol):
    def __call__(
        self, target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool
    ) -> Write: ...


class Dialect(NamedTuple):
    # Reads and guards a request. Raises `Refusal`.
    parse: Parse
    rule_on: Callable[[Reply, Write], Ruling]
    # The answer for a record, in this namespace, whose own reply never arrived.
    adopted: Callable[[Record, Write, str], Reply]
    # For a caller whose write names no namespace.
    advice: str
    method: str = "POST"
    # Whether this refusal can come after a part of the write has been made.
    may_refuse_late: Callable[[Reply], bool] = lambda _: False


def _as_created(record: Record, write: Write, _namespace: str) -> Reply:
    return Reply(201, REST_JSON, record.as_created(write))


REST = Dialect(
    parse_write,
    ruling_on_post,
    _as_created,
    "no namespace in the query, so DuckBrain chooses one; add ?namespace=NAME",
)
MCP = Dialect(
    parse_remember,
    ruling_on_remember,
    as_remembered,
    "no namespace among the arguments, so DuckBrain takes the active one; name one",
)


PUT = REST._replace(
    parse=parse_put,
    rule_on=ruling_on_put,
    adopted=as_updated,
    method="PUT",
    may_refuse_late=may_follow_the_tombstone,
)
DELETE = REST._replace(parse=parse_delete, rule_on=ruling_on_delete, adopted=as_deleted, method="DELETE")
MCP_FORGET = MCP._replace(parse=parse_forget, rule_on=ruling_on_forget, adopted=as_forgotten)


def dialect_of(target: str, operation: str = "create") -> Dialect:
    if is_mcp(target):
        return MCP_FORGET if operation == "remove" else MCP
    return {"replace": PUT, "remove": DELETE}.get(operation, REST)


class ParsedWrite(NamedTuple):
    """A write as it goes upstream, and as DuckBrain will understand it."""

    request: Request
    write: Write

    @classmethod
    def of(cls, request: Request, operation: Operation = Operation.CREATE) -> "ParsedWrite":
        """For a recorded request. It passed the guard once, and a change of settings must not strand it."""
        return cls.guarded(request, max_body=2**31, guard=False, operation=operation)

    @classmethod
    def guarded(
        cls, request: Request, *, max_body: int, guard: bool, operation: Operation = Operation.CREATE
    ) -> "ParsedWrite":
        """Raises `Refusal`."""
        dialect = dialect_of(request.target, operation)
        try:
            return cls(request, dialect.parse(*request, max_body=max_body, guard=guard))
        except Refusal as refusal:
            if operation is Operation.CREATE:
                name_refused(refusal, request)
            raise

    @classmethod
    def stored(cls, queries: Rows, entry: Entry) -> "ParsedWrite":
        parsed = cls.of(queries.request(entry.id), entry.operation)
        if entry.target_id and (original := queries.original(entry.id)):
            return parsed.completed(Record(entry.target_id, entry.key, json.loads(original)), guard=False)
        return parsed

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.request.target, self.write.operation)

    def completed(self, original: Record, *, guard: bool) -> "ParsedWrite":
        """For a change, once its record has been read. Raises `Refusal`."""
        return self._replace(write=completed(self.write, original, guard=guard))

    def as_create(self, namespace: str) -> "ParsedWrite":
        """What finishes a replace that has stopped halfway. Its caller's own headers go along."""
        return self._with_body(as_post(self.write, namespace))

    def in_namespace(self, namespace: str) -> "ParsedWrite":
        """For a write that names none. Only MCP has to have it in the body."""
        target, headers, body = self.request
        if self.write.follows_active:
            call = rpc.as_body(in_namespace(self.write.text, namespace))
            return self._with_body(Request(target, REST_JSON, call))
        return ParsedWrite.of(Request(with_namespace(target, namespace), headers, body))

    def _with_body(self, post: Request) -> "ParsedWrite":
        others = (pair for pair in self.request.headers if not pair[0].lower().startswith("content-"))
        return ParsedWrite.of(post._replace(headers=(*post.headers, *others)))


def name_refused(refusal: Refusal, request: Request) -> None:
    """Give a refused create the key and the namespace that its body shows, so that its entry can be found."""
    target, headers, body = request
    with suppress(Refusal):
        messages = rpc.open_envelope(headers, body, limit=max(len(body), _MOST_INFLATED)).messages
        if is_mcp(target):
            fields = next((each.arguments for each in messages if each.calls(REMEMBER)), {})
        else:
            fields = messages[0].fields if len(messages) == 1 else {}
            if in_query := next(iter(query_namespaces(harmless(target))), ""):
                fields["namespace"] = in_query
        refusal.key, refusal.namespace = (
            well_formed(each) if isinstance(each, str) else ""
            for each in map(fields.get, ("key", "namespace"))
        )


# A memory's content, out of the JSON that carries it.

_LINE = 100


class Readable(NamedTuple):
    """A memory as a person reads it."""

    content: str
    domain: str | None
    # Each value as text.
    attributes: dict[str, str]


def as_texts(members: object) -> dict[str, str]:
    return {name: _as_text(value) for name, value in rpc.as_object(members).items()}


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= _LINE else json.dumps(value, ensure_ascii=False, indent=2)


def readable(fields: object) -> Readable | None:
    """Of a body, a call of `remember` or a record, whether or not DuckBrain would take it."""
    fields = rpc.as_object(fields)
    fields = rpc.as_object(rpc.as_object(fields.get("params")).get("arguments")) or fields
    content, domain = fields.get("content", fields.get("embedding_text")), fields.get("domain")
    if not isinstance(content, str):
        return None
    return Readable(content, domain if isinstance(domain, str) else None, as_texts(fields.get("attributes")))


def readable_json(text: str | bytes) -> Readable | None:
    with suppress(ValueError, RecursionError):
        return readable(json.loads(text))
    return None
