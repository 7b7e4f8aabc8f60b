"""DuckBrain without sockets: a request in, a response out."""

import re
import time
import uuid
import zlib
from collections.abc import Callable
from datetime import datetime
from email.utils import formatdate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from proxy.testing import admin, mcp, messages, reads, writes
from proxy.testing.messages import MCP, MEMORIES, Refusal, Request, Response, internal_error, iso_time
from proxy.testing.store import GIT_AUTHOR, Call, Record, State, Store, partition_of

GENERATIONS = ("august", "november")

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


class Brain:
    """One DuckBrain server, whose namespaces are the folders in `root`.

    `rate_limit` is per minute. Only November can turn `auto_create` off, but both obey it here.
    With `clock` and `new_id` given, the same requests always get the same responses.
    """

    def __init__(
        self,
        root: Path,
        *,
        generation: str = "august",
        api_keys: messages.ApiKeys = None,
        rate_limit: int | None = None,
        burst: int | None = None,
        auto_create: bool = True,
        clock: Callable[[], float] = time.time,
        new_id: Callable[[], str] = lambda: str(uuid.uuid4()),
    ) -> None:
        if generation not in GENERATIONS:
            raise ValueError(f"generation must be one of {GENERATIONS}, not {generation!r}")
        self.root = root
        self.generation = generation
        november = generation == "november"
        self._rate_limit = None if rate_limit is None else messages.RateLimit(rate_limit, burst)
        self._state = State(
            store=Store(root, fills_chunks=november),
            november=november,
            clock=clock,
            new_id=new_id,
            started_at=clock(),
            auto_create=auto_create,
            api_keys=messages.grants(api_keys),
        )

    @property
    def api_keys(self) -> dict[str, messages.Grant] | None:
        """The keys that are accepted; None turns authentication off."""
        return self._state.api_keys

    @api_keys.setter
    def api_keys(self, api_keys: messages.ApiKeys) -> None:
        self._state.api_keys = messages.grants(api_keys)

    @property
    def clock_skew(self) -> float:
        """Seconds by which timestamps and the Date header are ahead. The rate limit doesn't notice."""
        return self._state.clock_skew

    @clock_skew.setter
    def clock_skew(self, seconds: float) -> None:
        self._state.clock_skew = seconds

    @property
    def default_namespace(self) -> str:
        """The active one, for a request that names none. August's REST routes take `default` instead."""
        return self._state.default_namespace

    @default_namespace.setter
    def default_namespace(self, namespace: str) -> None:
        self._state.default_namespace = namespace

    @property
    def healthy(self) -> bool:
        """False makes `/health` a 503, and changes nothing else."""
        return self._state.healthy

    @healthy.setter
    def healthy(self, healthy: bool) -> None:
        self._state.healthy = healthy

    @property
    def node_api(self) -> bool:
        """True alters what is served as DuckDB's newer Node binding does, in place of DuckBrain's own.

        Content loses a leading U+FEFF. On August, attributes are `[]` while no record has any, so
        that a PUT without attributes fails after its tombstone.
        """
        return self._state.node_api

    @node_api.setter
    def node_api(self, node_api: bool) -> None:
        self._state.node_api = node_api

    @property
    def reported_root(self) -> str:
        """`root` as `/api/namespaces` names it. By default it is relative, as DuckBrain's own is."""
        return self._state.reported_root

    @reported_root.setter
    def reported_root(self, path: str) -> None:
        self._state.reported_root = path

    def restart(self) -> None:
        """Count the uptime in `/health` anew, as after a restart that no caller has noticed."""
        self._state.started_at = self._state.clock()

    def stream_mcp_replies(self) -> None:
        """Answer MCP with event streams, which the protocol allows and neither generation does."""
        self._state.streams_mcp = True

    def records(self, namespace: str, key: str | None = None) -> list[Record]:
        """Live records on disk, in write order, whether or not HTTP can read them.

        One that is glued to a torn line is not found until `mend`.
        """
        return [
            dict(record) for record in self._state.store.records(namespace) if key in (None, record["key"])
        ]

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
        record = self._state.new_record(key, domain, content, attributes or {}, GIT_AUTHOR)
        if isinstance(timestamp, datetime):
            timestamp = timestamp.timestamp()
        if timestamp is not None:
            record["timestamp"] = timestamp if isinstance(timestamp, str) else iso_time(int(timestamp * 1000))
        self._state.store.append(namespace, partition_of(record), record)
        return record

    def tear(self, namespace: str, domain: str = "event") -> Path:
        """End the active chunk with half a line, as a full disk would, and return that file."""
        now = self._state.timestamp()
        return self._state.store.tear(namespace, f"{domain}/{now[:7]}", now)

    def mend(self, namespace: str) -> None:
        """Remove what `tear` left, keeping any record that was glued to it."""
        self._state.store.mend(namespace)

    def date(self) -> str:
        return formatdate(self._state.now(), usegmt=True)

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
            messages.check_host(request)
            headers |= self._throttle(request)
            grant = self._authenticate(request)
            headers["Access-Control-Allow-Origin"] = "*"
            response = self._route(request, grant, stores=stores, filters=filters, finishes=finishes)
        except Refusal as refusal:
            response = refusal.response
        except RecursionError:
            response = internal_error().response
        response.headers |= headers
        return _conditional(request, response)

    def _throttle(self, request: Request) -> dict[str, str]:
        state = self._state
        if self._rate_limit is None or (state.november and request.path == "/health"):
            return {}
        key = request.header("X-API-Key")
        client = f"key {key}" if state.november and key in (state.api_keys or {}) else request.peer
        return self._rate_limit.take(client, state.clock())

    def _authenticate(self, request: Request) -> messages.Grant | None:
        if self._state.api_keys is None or request.path == "/health":
            return None
        grant = messages.authenticate(request, self._state.api_keys)
        return grant if self._state.november else None

    def _route(
        self, request: Request, grant: messages.Grant | None, *, stores: bool, filters: bool, finishes: bool
    ) -> Response:
        if request.method == "OPTIONS":
            return Response(200)
        decoded = messages.decode(request)
        asked = "GET" if request.method == "HEAD" else request.method
        for method, pattern, route in _ROUTES:
            if method == asked and (match := pattern.fullmatch(request.path)):
                call = Call(
                    state=self._state,
                    request=request,
                    body=decoded,
                    argument=_unescape(match[1]) if match.groups() else "",
                    grant=grant,
                    stores=stores,
                    filters=filters,
                    finishes=finishes,
                )
                return route(call)
        raise Refusal(404, f"Route {request.method} {request.path} not found", "ROUTE_NOT_FOUND")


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
