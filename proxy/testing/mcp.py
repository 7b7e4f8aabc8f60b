"""`POST /mcp`: stateless JSON-RPC, with the tools for memories, the active namespace and profiles."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from proxy.testing import admin, writes
from proxy.testing.messages import ErrorReply, Response, stringify, type_name
from proxy.testing.reads import Scan
from proxy.testing.store import DOMAINS, partition_of
from proxy.testing.world import Call

_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05", "2024-10-07")
_LONGEST_BATCH = 100

Object = dict[str, Any]


def post(call: Call) -> Response:
    request = call.request
    if not all(
        each in (request.header("Accept") or "") for each in ("application/json", "text/event-stream")
    ):
        return _refuse(406, "Not Acceptable: Client must accept both application/json and text/event-stream")
    if (request.header("Content-Type") or "").partition(";")[0].strip().lower() != "application/json":
        return _refuse(415, "Unsupported Media Type: Content-Type must be application/json")
    messages = call.body if isinstance(call.body, list) else [call.body]
    if len(messages) > _LONGEST_BATCH:
        return _refuse(400, f"Invalid Request: Batch must not exceed {_LONGEST_BATCH} messages", -32600)
    if not all(map(_is_message, messages)):
        return _refuse(400, "Parse error: Invalid JSON-RPC message", -32700)
    version = request.header("MCP-Protocol-Version") or _VERSIONS[0]
    if version not in _VERSIONS and not any(each["method"] == "initialize" for each in messages):
        return _refuse(400, f"Bad Request: Unsupported protocol version: {version}")
    # A notification runs no tool.
    responses = [
        {**_run(call, each), "jsonrpc": "2.0", "id": each["id"]} for each in messages if "id" in each
    ]
    if not responses:
        return Response(202)
    if call.world.streams_mcp:
        events = b"".join(b"event: message\ndata: %b\n\n" % stringify(each) for each in responses)
        return Response(200, events, {"Content-Type": "text/event-stream"})
    return _json(200, responses[0] if len(responses) == 1 else responses)


def get(_: Call) -> Response:
    return _refuse(405, "Method Not Allowed: this endpoint does not offer a GET SSE stream")


def _json(status: int, value: object) -> Response:
    return Response(status, stringify(value), {"Content-Type": "application/json"})


def _refuse(status: int, message: str, code: int = -32000) -> Response:
    return _json(status, {"jsonrpc": "2.0", "error": {"code": code, "message": message}, "id": None})


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and message.keys() <= {"jsonrpc", "id", "method", "params"}
        and message.get("jsonrpc") == "2.0"
        and isinstance(message.get("method"), str)
        and isinstance(message.get("params", {}), dict)
        and type(message.get("id", 0)) in (str, int)
    )


def _run(call: Call, message: Object) -> Object:
    params = message.get("params", {})
    match message["method"]:
        case "initialize":
            asked = params.get("protocolVersion")
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "duckbrain", "version": "1.0.0"}}
            return {"result": {"protocolVersion": asked if asked in _VERSIONS else _VERSIONS[0], **about}}
        case "ping":
            return {"result": {}}
        case "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in _visible(call)]
            return {"result": {"tools": tools}}
        case "tools/call":
            return {"result": _call_tool(call, str(params.get("name")), params.get("arguments"))}
    return {"error": {"code": -32601, "message": "Method not found"}}


def _call_tool(call: Call, name: str, arguments: Any) -> Object:
    if name not in _tools(call):
        return _text(f"MCP error -32602: Tool {name} not found", is_error=True)
    arguments = arguments if isinstance(arguments, dict) else {}
    tool, required = _tools(call)[name]
    optional = ("namespace", "reason", "domain") if name == "forget" else ("namespace",)
    if fault := _fault_in(arguments, required, optional):
        said = f"MCP error -32602: Input validation error: Invalid arguments for tool {name}: {fault}"
        return _text(said, is_error=True)
    try:
        output = tool(replace(call, body=arguments))
    except ErrorReply as refusal:
        output = {"success": False, **refusal.response.json()}
        if not call.world.november:
            output.pop("code", None)
    failed = call.world.november and output.get("success") is False
    return _text(json.dumps(output, indent=2, ensure_ascii=False), is_error=failed)


def _fault_in(arguments: Object, required: dict[str, type], optional: tuple[str, ...]) -> str | None:
    for name, expected in (required | {name: str for name in optional if name in arguments}).items():
        if not isinstance(arguments.get(name), expected):
            return f"Invalid input: received {type_name(arguments.get(name))} at {name}"
    if "domain" in required and arguments["domain"] not in DOMAINS:
        return "Invalid option at domain"
    if "id" in required and not writes.is_uuid(arguments["id"]):
        return "Invalid UUID at id"
    return None


def _text(text: str, *, is_error: bool) -> Object:
    return {"content": [{"type": "text", "text": text}], **({"isError": True} if is_error else {})}


def _namespace(call: Call, *, writing: bool) -> str:
    """Unlike REST, both generations fall back on the active one."""
    namespace: str = call.body.get("namespace") or call.world.default_namespace
    if call.grant:
        call.grant.check(namespace, writing=writing, by_tool=True)
    return namespace


def _remember(call: Call) -> Object:
    world, namespace = call.world, _namespace(call, writing=True)
    fields = call.body | {"content": call.body["embedding_text"]}
    if world.november and writes.is_blank(fields["content"]):
        raise ErrorReply(400, "content must be neither blank nor a placeholder", "BLANK_CONTENT")
    record = writes.august_record(call, fields)  # the tool's own checks are the same in both
    if world.november:
        record |= writes.validity_in(fields)
    writes.store(call, namespace, record)
    output = {"success": True, "id": record["id"], "key": record["key"]}
    output |= {"partition": f"{partition_of(record)}/", "author": record["author"]}
    return output | ({"timestamp": record["timestamp"], "namespace": namespace} if world.november else {})


def _forget(call: Call) -> Object:
    given, namespace = call.body, _namespace(call, writing=True)
    writes.forget(call, namespace, given["id"], given.get("reason", ""), given.get("domain", ""))
    return {"success": True, "id": given["id"], "tombstoned": True}


def _recall(call: Call) -> Object:
    names = [_namespace(call, writing=False)]
    if call.world.november and call.body.get("allNamespaces") is True:
        if call.body.get("namespace"):
            return {"memories": [], "count": 0, "error": "allNamespaces cannot be combined with a namespace"}
        names = sorted(each.name for each in call.world.store.root.iterdir())
    scans = [Scan.of(call.world, name) for name in names]
    memories = [
        each for scan in scans for each in scan.live(lambda record: record["key"] == call.body["key"])
    ]
    return {"memories": memories, "count": len(memories)}


def _switch_namespace(call: Call) -> Object:
    output: Object = admin.switch_namespace(call).json()
    return output


def _selection(call: Call) -> list[str] | None:
    """The request's own, or else the server's."""
    named = (each.strip() for each in (call.request.header("X-DuckBrain-Profiles") or "").split(","))
    return list(filter(None, named)) or call.world.selected_profiles


def _visible(call: Call) -> list[str]:
    hidden = {tool for name in _selection(call) or () for tool in call.world.profiles.get(name, ())}
    return [name for name in _tools(call) if name not in hidden]


def _create_profile(call: Call) -> Object:
    hidden = [each["tool"] for each in call.body["directives"] if each["visibility"] == "hidden"]
    call.world.profiles[call.body["name"]] = hidden
    return {"success": True}


def _list_profiles(call: Call) -> Object:
    output = {"success": True, "profiles": [{"name": name} for name in call.world.profiles]}
    selection = _selection(call)
    active = {} if selection is None else {"activeSelection": selection}
    return output | {"builtInTools": list(_tools(call))} | active


def _select_profiles(call: Call) -> Object:
    call.world.selected_profiles = call.body["profiles"]
    return {"success": True, "selected": call.body["profiles"], "scope": "connection"}


# Each tool's function, and the types of its required arguments.
_Tools = dict[str, tuple[Callable[[Call], Object], dict[str, type]]]


def _tools(call: Call) -> _Tools:
    return _TOOLS | _NOVEMBER_TOOLS if call.world.november else _TOOLS


_NOVEMBER_TOOLS: _Tools = {
    "create_profile": (_create_profile, {"name": str, "owner": str, "directives": list}),
    "list_profiles": (_list_profiles, {}),
    "select_profiles": (_select_profiles, {"profiles": list}),
}
_TOOLS: _Tools = {
    "forget": (_forget, {"id": str}),
    "recall": (_recall, {"key": str}),
    "remember": (_remember, {"key": str, "domain": str, "attributes": dict, "embedding_text": str}),
    "switch_namespace": (_switch_namespace, {"name": str}),
}
