"""The routes that touch no record: health, namespaces and events."""

import re

from proxy.testing.messages import Refusal, Response, stringify
from proxy.testing.store import Call

_NAMESPACE_NAME = re.compile(r"[a-z0-9_-]+")


def health(call: Call) -> Response:
    status, word = (200, "healthy") if call.state.healthy else (503, "degraded")
    uptime = max(call.state.clock() - call.state.started_at, 0)
    return Response.of(status, {"status": word, "uptime": uptime, "timestamp": call.state.timestamp()})


def list_namespaces(call: Call) -> Response:
    state = call.state
    namespaces = [
        {"name": name, "path": f"{state.reported_root}/{name}", "isDefault": name == state.default_namespace}
        for name in dict.fromkeys(["default", *state.registered])
    ]
    return Response.of(200, {"namespaces": namespaces, "currentNamespace": state.default_namespace})


def create_namespace(call: Call) -> Response:
    state, name = call.state, _name(call)
    if not _NAMESPACE_NAME.fullmatch(name):
        raise Refusal(400, "Namespace name may hold only a-z, 0-9, - and _", "VALIDATION_ERROR")
    if call.grant:
        call.grant.check(name, writing=True)
    if state.store.exists(name):
        raise Refusal(409, f"Namespace '{name}' already exists", "CONFLICT")
    state.store.create(name, state.timestamp())
    state.registered.append(name)
    if is_default := bool(call.fields().get("setDefault")):
        state.default_namespace = name
    return Response.of(201, {"name": name, "path": f"{state.reported_root}/{name}", "isDefault": is_default})


def switch_namespace(call: Call) -> Response:
    state, name = call.state, _name(call)
    if name not in state.registered and not (state.november and state.store.exists(name)):
        raise Refusal(404, f"Namespace '{name}' not found", "NOT_FOUND")
    previous, state.default_namespace = state.default_namespace, name
    return Response.of(200, {"success": True, "previous": previous, "current": name})


def _name(call: Call) -> str:
    name = call.fields().get("name")
    if not name or not isinstance(name, str):
        raise Refusal(400, "Name is required", "VALIDATION_ERROR")
    return name


def subscribe(call: Call) -> Response:
    """Writes emit nothing: after the greeting a stream carries only broadcasts."""
    greeting = {"type": "connected", "timestamp": call.state.timestamp(), "namespace": call.argument}
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    return Response(200, _frame(greeting), headers, follows=call.argument)


def broadcast(call: Call) -> Response:
    fields = call.fields()
    if not fields.get("type"):
        raise Refusal(400, "Event type is required", "VALIDATION_ERROR")
    event = {"type": fields["type"], "data": fields.get("data") or {}, "timestamp": call.state.timestamp()}
    subscribers = call.state.subscribers.get(call.argument, [])
    for send in subscribers:
        send(_frame(event))
    reply = {"success": True, "namespace": call.argument, "connectionsNotified": len(subscribers)}
    return Response.of(200, reply | {"event": event})


def _frame(event: object) -> bytes:
    return b"data: " + stringify(event) + b"\n\n"
