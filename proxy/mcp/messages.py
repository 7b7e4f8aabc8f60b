"""MCP's messages as the proxy reads and writes them: versions, headers, and errors of its own. No I/O.

A client shows its agent a tool's result, and often nothing else. So a write that is not confirmed is answered
with a tool error whose first sentence says where the memory stands.
"""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from outbox.entry import OPEN, Operation
from proxy.answers import OUTCOME_UNKNOWN
from proxy.duckbrain import rpc
from proxy.duckbrain.parsed import FORGET, REMEMBER, fault_in
from proxy.duckbrain.write import Refusal, header, invalid

Json = dict[str, Any]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
NO_SUCH_METHOD = -32601
SERVER_ERROR = -32000
UNSUPPORTED = -32022
# What a gateway says for a DuckBrain that is down, as does the proxy.
DOWN = (502, 503, 504)
# The requests that a session begins with.
OPENING = ("initialize", "server/discover", "tools/list")

# The versions of the spec whose sessions begin with `initialize`, oldest first.
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
# August and November both take these. Any other counts only once this DuckBrain has agreed to it.
ALWAYS_SPOKEN = ("2024-10-07", *HANDSHAKE_VERSIONS)
# From this one on, each request names its version, and each result its type.
_FIRST_STATELESS = "2026-07-28"
_VERSION_IN_META = "io.modelcontextprotocol/protocolVersion"
_CACHEABLE = ("server/discover", "tools/list")
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_OF_A_CALL = {"jsonrpc", "id", "method", "params"}
_WRITES = {REMEMBER: Operation.CREATE, FORGET: Operation.REMOVE}

# November's profiles narrow the list of tools, and grant nothing. This header names them for one request.
PROFILES_HEADER = "X-DuckBrain-Profiles"
# An empty header would leave the daemon's own selection in force. A name that no profile has hides nothing.
NO_PROFILE = "(no profile)"


def operation_of(message: rpc.Message) -> Operation | None:
    return next((operation for tool, operation in _WRITES.items() if message.calls(tool)), None)


def is_write(message: rpc.Message) -> bool:
    return operation_of(message) is not None


def is_handshake(message: rpc.Message) -> bool:
    return message.method in (*OPENING, "ping") if message.has_id else message.is_notification


def is_success(response: Json) -> bool:
    return "result" in response and not rpc.as_object(response["result"]).get("isError")


def as_version(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value, re.ASCII) else ""


def version_of(call: rpc.Message, headers: Iterable[tuple[str, str]] = ()) -> str:
    """Empty if the request does not say."""
    in_meta = rpc.as_object(call.params.get("_meta")).get(_VERSION_IN_META)
    return as_version(in_meta) or as_version(header(headers, "mcp-protocol-version"))


def headers_for(call: rpc.Message, version: str) -> tuple[tuple[str, str], ...]:
    """What HTTP has to say of a call that came without it."""
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    if version and call.method != "initialize":
        headers["MCP-Protocol-Version"] = version
    headers["Mcp-Method"] = _as_header(call.method)
    if isinstance(name := call.params.get(_NAMED_BY.get(call.method, "")), str):
        headers["Mcp-Name"] = _as_header(name)
    return tuple(headers.items())


def _as_header(text: str) -> str:
    """The spec's spelling for text that a header cannot hold."""
    if re.fullmatch(r"[!-~]+", text) and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def check_request(batch: Iterable[rpc.Message], headers: Iterable[tuple[str, str]]) -> None:
    """Raises `Refusal` where DuckBrain's MCP library refuses a request before it runs any tool."""
    accepted = ", ".join(value for name, value in headers if name.lower() == "accept")
    if not all(each in accepted for each in rpc.ANSWER_TYPES):
        raise Refusal(406, "NOT_ACCEPTABLE", f"Accept must name both {' and '.join(rpc.ANSWER_TYPES)}")
    for call in (each for each in batch if each.method == "tools/call" and each.has_id):
        if call.fields.get("jsonrpc") != "2.0" or not isinstance(call.id, str | int):
            invalid('a call needs "jsonrpc": "2.0", and an id that is a string or an integer')
        if not call.fields.keys() <= _OF_A_CALL:
            invalid("a call may have only the members jsonrpc, id, method and params")


def beside(call: rpc.Message, method: str, **params: object) -> rpc.Message:
    """Another request for the same client, which from MCP 2026-07-28 on describes itself in `_meta`."""
    about = rpc.as_object(call.params.get("_meta"))
    meta = {name: value for name, value in about.items() if name.startswith("io.modelcontextprotocol/")}
    given = params | ({"_meta": meta} if meta else {})
    fields = {"jsonrpc": "2.0", "id": 0, "method": method, "params": given}
    return rpc.Message(fields, rpc.as_body(fields).decode())


def with_output(response: Json, output: Json) -> Json:
    """A tool's response, with other JSON in its text."""
    return response | {"result": response["result"] | rpc.tool_result(output)["result"]}


def answering(call: rpc.Message, response: Json, version: str) -> Json:
    """The response with this call's id, and with what its version requires: it may stem from another's."""
    result = response.get("result")
    if isinstance(result, dict) and version >= _FIRST_STATELESS:
        uncached = {"ttlMs": 0, "cacheScope": "private"} if call.method in _CACHEABLE else {}
        response = response | {"result": {"resultType": "complete"} | result | uncached}
    return response | {"jsonrpc": "2.0", "id": call.id}


def error(code: int, message: str, data: object = None) -> Json:
    """It has no id yet."""
    said = {"code": code, "message": message} | ({} if data is None else {"data": data})
    return {"jsonrpc": "2.0", "error": said, "id": None}


def failure(call: rpc.Message, fields: Mapping[str, Any], version: str) -> Json:
    """For one of the proxy's errors, whose JSON is `fields`."""
    if call.method != "tools/call":
        return answering(call, error(SERVER_ERROR, fields["error"], fields), version)
    said = f"{_verdict(call, fields)} Cause: {fields['error']}"
    output = {"success": False, **fields, "error": said}
    return answering(call, rpc.tool_result(output, is_error=True), version)


def _verdict(call: rpc.Message, fields: Mapping[str, Any]) -> str:
    state = rpc.as_object(fields.get("outbox")).get("state")
    is_doubtful = fields.get("code") == OUTCOME_UNKNOWN or state == "discarded"
    if call.calls(REMEMBER):
        if state in OPEN and (fault := fault_in(call)):
            return (
                f"The memory is not stored, and DuckBrain will refuse it, since {fault}. Send it corrected."
            )
        if state in OPEN:
            return "The memory is queued and need not be sent again. Reads will show it once it is delivered."
        if is_doubtful:
            return "The memory may or may not be stored."
        if state == "parked":  # its record may be there, but nothing will go on to find out
            return "The memory is not stored, as far as the proxy can tell, and waits for an operator."
        return "The memory is not stored."
    if call.calls(FORGET):
        if is_doubtful or state in (*OPEN, "parked"):
            return "The memory may or may not be forgotten; call again to learn which."
        return "The memory is not forgotten."
    return "The call got no result from DuckBrain, which says nothing about what is stored there."


def warned(response: Json, warning: str) -> Json:
    """In a text of its own, so that the tool's output stays as DuckBrain gave it."""
    result = rpc.as_object(response.get("result"))
    if not isinstance(content := result.get("content"), list):
        return response
    added = {"type": "text", "text": f"Warning: {warning}"}
    return response | {"result": result | {"content": [*content, added]}}


def from_earlier(call: rpc.Message, result: Json | None) -> Json | None:
    """The response to a request of the handshake, without DuckBrain. `result` is its last, if any."""
    if result is None:
        # A client that is refused `server/discover` turns to `initialize`.
        lacking = {"ping": {"result": {}}, "server/discover": error(NO_SUCH_METHOD, "Method not found")}
        return lacking.get(call.method)
    # DuckBrain speaks every version up to the one that it agreed to.
    asked = call.params.get("protocolVersion")
    is_spoken = asked in HANDSHAKE_VERSIONS and str(asked) <= as_version(result.get("protocolVersion"))
    return {"result": result | {"protocolVersion": asked} if is_spoken else result}


class Unsupported(Refusal):
    def __init__(self, version: str, spoken: Sequence[str]) -> None:
        said = f"DuckBrain has not agreed to version {version[:40]!r} of MCP; use {spoken[-1]}"
        super().__init__(400, "UNSUPPORTED_PROTOCOL_VERSION", said)
        # From this a client picks another version.
        self.data = {"supported": list(spoken), "requested": version}


def named_in(headers: Iterable[tuple[str, str]]) -> str | None:
    """DuckBrain goes by this header alone, and joins its values if it is repeated."""
    values = [value for name, value in headers if name.lower() == "mcp-protocol-version"]
    return ", ".join(values) if values else None


def refusal_of(call: rpc.Message, version: str | None, spoken: Sequence[str] = ALWAYS_SPOKEN) -> Json | None:
    """None if the version is spoken, or if the call is there to agree on one."""
    if version is None or version in spoken or call.method in ("initialize", "server/discover"):
        return None
    refusal = Unsupported(version, spoken)
    return error(UNSUPPORTED, str(refusal), refusal.data) | {"id": call.id}
