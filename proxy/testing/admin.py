"""The routes that touch no record: health, namespaces and events."""

import re

from proxy.testing.messages import ErrorReply, Response, stringify
from proxy.testing.world import Call

_NAMESPACE_NAME = re.compile(r"[a-z0-9_-]+")


def health(call: Call) -> Response:
    status, word = (200, "healthy") if call.world.healthy else (503, "degraded")
    uptime = max(call.world.clock() - call.world.started_at, 0)
    return Response.of(status, {"status": word, "uptime": uptime, "timestamp": call.world.timestamp()})


def list_namespaces(call: Call) -> Response:
    world = call.world
    namespaces = [
        {"name": name, "path": f"{world.reported_root}/{name}", "isDefault": name == world.default_namespace}
        for name in dict.fromkeys(["default", *world.registered])
    ]
    return Response.of(200, {"namespaces": namespaces, "currentNamespace": world.default_namespace})


def create_namespace(call: Call) -> Response:
    world, name = call.world, _name(call)
    if not _NAMESPACE_NAME.fullmatch(name):
        raise ErrorReply(400, "Namespace name may hold only a-z, 0-9, - and _", "VALIDATION_ERROR")
    if call.grant:
        call.grant.check(name, writing=True)
    if world.store.exists(name):
        raise ErrorReply(409, f"Namespace '{name}' already exists", "CONFLICT")
    world.store.create(name, world.timestamp())
    world.registered.append(name)
    if is_default := bool(call.fields().get("setDefault")):
        world.default_namespace = name
    return Response.of(201, {"name": name, "path": f"{world.reported_root}/{name}", "isDefault": is_default})


def switch_namespace(call: Call) -> Response:
    world, name = call.world, _name(call)
    if name not in world.registered and not (world.november and world.store.exists(name)):
        raise ErrorReply(404, f"Namespace '{name}' not found", "NOT_FOUND")
    previous, world.default_namespace = world.default_namespace, name
    return Response.of(200, {"success": True, "previous": previous, "current": name})


def _name(call: Call) -> str:
    name = call.fields().get("name")
    if not name or not isinstance(name, str):
        raise ErrorReply(400, "Name is required", "VALIDATION_ERROR")
    return name


def subscribe(call: Call) -> Response:
    """Writes emit nothing: after the greeting a stream carries only broadcasts."""
    greeting = {"type": "connected", "timestamp": call.world.timestamp(), "namespace": call.argument}
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    return Response(200, _frame(greeting), headers, follows=call.argument)


def broadcast(call: Call) -> Response:
    fields = call.fields()
    if not fields.get("type"):
        raise ErrorReply(400, "Event type is required", "VALIDATION_ERROR")
    event = {"type": fields["type"], "data": fields.get("data") or {}, "timestamp": call.world.timestamp()}
    subscribers = call.world.streams.get(call.argument, [])
    for send in subscribers:
        send(_frame(event))
    reply = {"success": True, "namespace": call.argument, "connectionsNotified": len(subscribers)}
    return Response.of(200, reply | {"event": event})


def _frame(event: object) -> bytes:
    return b"data: " + stringify(event) + b"\n\n"
