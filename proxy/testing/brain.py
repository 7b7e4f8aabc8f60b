"""DuckBrain without sockets: a request in, a response out."""

import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from proxy.testing import admin, mcp, messages, reads, writes
from proxy.testing.messages import MCP, MEMORIES, ErrorReply, Request, Response, internal_error, iso_time
from proxy.testing.store import Record, partition_of
from proxy.testing.world import GIT_AUTHOR, Call, World

_MAX_HEAD = 16 * 1024
_BAD_ESCAPE = re.compile(r"%(?![0-9a-f]{2})", re.IGNORECASE)

Route = Callable[[Call], Response]

# Matched against the path as it was sent: `/api/%6demories` is no route.
_ROUTES: list[tuple[str, re.Pattern[str], Route]] = [
    (method, re.compile(pattern, re.IGNORECASE), route)
    for method, pattern, route in (
        ("POST", MEMORIES.pattern, writes.create),
        ("GET", MEMORIES.pattern, reads.listing),
        ("GET", r"/api/memories/key/(.+)", reads.by_key),
        ("GET", r"/api/memories/([^/]+)/?", reads.by_id),
        ("PUT", r"/api/memories/([^/]+)/?", writes.update),
        ("DELETE", r"/api/memories/([^/]+)/?", writes.delete),
        ("GET", r"/api/keys/flat/?", reads.flat_keys),
        ("GET", r"/api/namespaces/?", admin.list_namespaces),
        ("POST", r"/api/namespaces/?", admin.create_namespace),
        ("POST", r"/api/namespaces/switch/?", admin.switch_namespace),
        ("GET", r"/api/events/([^/]+)/?", admin.subscribe),
        ("POST", r"/api/events/([^/]+)/broadcast/?", admin.broadcast),
        ("POST", MCP.pattern, mcp.post),
        ("GET", MCP.pattern, mcp.get),
        ("GET", r"/health/?", admin.health),
    )
]


class Brain(World):
    """Answers requests, and lets a test look at the files and damage them."""

    def restart(self) -> None:
        """Count the uptime in `/health` anew, as after a restart that no caller has noticed."""
        self.started_at = self.clock()

    def records(self, namespace: str, key: str | None = None) -> list[Record]:
        """Live records on disk, in write order, whether or not HTTP can read them.

        One that is glued to a torn line is not found until `mend`.
        """
        return [dict(record) for record in self.store.records(namespace) if key in (None, record["key"])]

    def seed(
        self,
        namespace: str,
        key: str,
        content: str,
        domain: str = "event",
        attributes: dict[str, Any] | None = None,
        timestamp: str | float | datetime | None = None,
    ) -> Record:
        """Put a record straight on disk, in the month of its timestamp, and return its line."""
        record = self.new_record(key, domain, content, attributes or {}, GIT_AUTHOR)
        if isinstance(timestamp, datetime):
            timestamp = timestamp.timestamp()
        if timestamp is not None:
            record["timestamp"] = timestamp if isinstance(timestamp, str) else iso_time(int(timestamp * 1000))
        self.store.append(namespace, partition_of(record), record)
        return record

    def tear(self, namespace: str, domain: str = "event") -> Path:
        """End the active chunk with half a line, as a full disk would, and return that file."""
        now = self.timestamp()
        return self.store.tear(namespace, f"{domain}/{now[:7]}", now)

    def mend(self, namespace: str) -> None:
        """Remove what `tear` left, keeping any record that was glued to it."""
        self.store.mend(namespace)

    def date(self) -> str:
        return formatdate(self.now(), usegmt=True)

    def handle(
        self, request: Request, *, stores: bool = True, filters: bool = True, finishes: bool = True
    ) -> Response:
        """Answer a request.

        The flags make a faulty server: one that drops writes, ignores filters, or ends a PUT with a
        500 between its tombstone and its new record.
        """
        headers = {"Date": self.date()}
        if len(request.target) + sum(len(n) + len(v) for n, v in request.headers.items()) > _MAX_HEAD:
            return Response(431, headers=headers)
        try:
            # DuckBrain cuts at the first colon and minds case, so `[::1]` and `LOCALHOST` are refused too.
            if (request.header("Host") or "").partition(":")[0] not in ("localhost", "127.0.0.1"):
                raise ErrorReply(403, "Forbidden: Invalid host")
            headers |= self._throttle(request)
            grant = self._authenticate(request)
            headers["Access-Control-Allow-Origin"] = "*"
            response = _route(Call(self, request, grant, stores, filters, finishes))
        except ErrorReply as refusal:
            response = refusal.response
        except RecursionError:
            response = internal_error().response
        response.headers |= headers
        return _conditional(request, response)

    def _throttle(self, request: Request) -> dict[str, str]:
        if self.limiter is None or (self.november and request.path == "/health"):
            return {}
        key = request.header("X-API-Key")
        client = f"key {key}" if self.november and key in (self.api_keys or {}) else request.peer
        return self.limiter.take(client, self.clock())

    def _authenticate(self, request: Request) -> messages.Grant | None:
        if self.api_keys is None or request.path == "/health":
            return None
        if not (key := request.header("X-API-Key")):
            raise ErrorReply(401, "Unauthorized: API key required")
        if key not in self.api_keys:
            raise ErrorReply(401, "Unauthorized: Invalid API key")
        return self.api_keys[key] if self.november else None


def _route(call: Call) -> Response:
    request = call.request
    if request.method == "OPTIONS":
        return Response(200)
    body = messages.decode(request)
    asked = "GET" if request.method == "HEAD" else request.method
    for method, pattern, route in _ROUTES:
        if method == asked and (match := pattern.fullmatch(request.path)):
            return route(replace(call, body=body, argument=_unescape(match[1]) if match.groups() else ""))
    raise ErrorReply(404, f"Route {request.method} {request.path} not found", "ROUTE_NOT_FOUND")


def _unescape(segment: str) -> str:
    if _BAD_ESCAPE.search(segment):
        raise internal_error()
    try:
        return unquote(segment, errors="strict")
    except UnicodeDecodeError:
        raise internal_error() from None


def _conditional(request: Request, response: Response) -> Response:
    """Express tags every body, so a read that carries a caller's `If-None-Match` may get none."""
    if not response.body or response.follows is not None:
        return response
    tag = response.headers["ETag"] = f'W/"{len(response.body):x}-{zlib.crc32(response.body):x}"'
    is_read = request.method in ("GET", "HEAD") and response.status == 200
    if is_read and request.header("If-None-Match") in (tag, "*"):
        del response.headers["Content-Type"]
        return Response(304, headers=response.headers)
    return response
