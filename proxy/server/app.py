"""Routes a request: to the proxy's own routes under `/_proxy`, to `writes.py`, or to `passthrough.py`.

A path is matched as Express would match it, so that no spelling of a write passes through unprotected.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from outbox.files import OutboxError
from outbox.retention import Full, is_nearly_full
from proxy import answers
from proxy.duckbrain.address import host_name, is_loopback, outbox_identity
from proxy.duckbrain.client import Client
from proxy.duckbrain.parsed import is_change
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.rpc import is_mcp
from proxy.duckbrain.write import is_write
from proxy.engine.engine import Engine
from proxy.health.monitor import Monitor
from proxy.mcp.calls import protocol_error
from proxy.metrics import CONTENT_TYPE
from proxy.page.auth import has_console_cookie
from proxy.page.routes import Page
from proxy.reconcile.watch import Watchers
from proxy.recovery.periodic import Rounds
from proxy.server import logsink
from proxy.server.connections import as_response, follow_answer
from proxy.server.passthrough import Answer, PassThrough, Relayed, drop_added_headers
from proxy.server.writes import Writes
from proxy.settings import Settings

SERVICE = "duckbrain-proxy"
# The value of the one label that holds a name.
_PROJECT = re.compile(rb'(?<=[{,]project=")(?:[^"\\]|\\.)*')
# November's lists, which include August's.
_AS_DUCKBRAIN = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE, OPTIONS",
    "Access-Control-Allow-Headers": "Content-Type, Authorization, X-API-Key, Last-Event-ID, Accept",
}
# DuckBrain checks the host and the credential before it adds them.
_CLOSED = (401, 403)


class Routes:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        streams: Client,
        watchers: Watchers,
        rounds: Rounds,
        monitor: Monitor,
        page: Page,
    ) -> None:
        self._monitor = monitor
        self._outbox = engine.outbox
        self._engine = engine
        self._page = page
        self._via = streams.via
        self._allowed_hosts = {host_name(host) for host in settings.allowed_hosts}
        self._pass_through = PassThrough(engine, streams)
        self._writes = Writes(engine, self._pass_through, watchers, rounds)
        self._about = {"service": SERVICE, "version": version(SERVICE)}

    def make_app(self) -> web.Application:
        self._engine.metrics.registry.register(logsink.DROPPED)
        app = web.Application()
        app.router.add_get("/_proxy/health", _handler(self._health))
        app.router.add_get("/_proxy/ready", _handler(self._ready))
        app.router.add_route("*", r"/{rest:[\s\S]*}", _handler(self._route))
        app.on_response_prepare.extend([drop_added_headers, _allow_pages, follow_answer])
        return app

    async def _route(self, request: web.Request) -> Answer:
        if any(self._via in value for value in request.headers.getall("Via", ())):
            return answers.proxy_loop()
        # DuckBrain sees the proxy's `Host`, so its defence against DNS rebinding falls to the proxy.
        name = host_name(request.headers.get("Host", ""))
        if not (is_loopback(name) or name in self._allowed_hosts):
            message = f"the Host {name[:100]!r} is not allowed; start the proxy with --allowed-host for it"
            return answers.error(403, "HOST_NOT_ALLOWED", message)

        # Express routes an absolute target, or one with a fragment, by its path. So must the proxy.
        raw = request.raw_path if request.raw_path.startswith("/") else request.rel_url.raw_path_qs
        target = raw.partition("#")[0]
        path = target.partition("?")[0]
        if path == "/_proxy" or path.startswith("/_proxy/"):
            return await self._own_route(request, path)
        if self._page.gate.sees_token_in(request) or has_console_cookie(request):
            message = "this request carries the proxy's admin token or cookie, which never go on to DuckBrain"
            return answers.error(400, "ADMIN_TOKEN_MISDIRECTED", message)
        if is_mcp(path):  # whatever its method
            return self._refuse_origin(request) or await self._writes.mcp(request, target)
        if is_write(request.method, path) or is_change(request.method, path):
            return await self._writes.rest(request, target)
        return await self._pass_through(request, target)

    def _refuse_origin(self, request: web.Request) -> Reply | None:
        """MCP's specification closes `/mcp` to the pages of other sites. Only browsers send an `Origin`."""
        for origin in request.headers.getall("Origin", ()):
            name = ""  # a file or a sandboxed frame says "null"
            with suppress(ValueError):
                name = urlsplit(origin).hostname or ""
            if not (is_loopback(name) or name in self._allowed_hosts):
                advice = "start the proxy with --allowed-host for its host"
                message = f"the Origin {origin[:100] or 'null'!r} is not allowed; {advice}"
                return protocol_error(answers.error(403, "ORIGIN_NOT_ALLOWED", message))
        return None

    async def _own_route(self, request: web.Request, path: str) -> Answer:
        call_id = request.headers.get("Outbox-Call-Id", "")
        try:
            match request.method, path:
                case "GET" | "HEAD", "/_proxy/metrics":
                    return await self._metrics(request)
                case "GET" | "HEAD", "/_proxy/outbox":
                    return answers.json_answer(200, {"id": await self._outbox.read(outbox_identity)})
                case "GET", "/_proxy/waiting":
                    return answers.json_answer(200, {"waiting": self._engine.is_waiting(call_id)})
                case "POST", "/_proxy/heard":
                    self._engine.heard(call_id)
                    return Reply(204, (), b"")
        except OutboxError as error:
            return answers.outbox_unavailable(str(error))
        page = await self._page(request, path)
        return answers.error(404, "NOT_FOUND", "the proxy has no such route") if page is None else page

    async def _health(self, _: web.Request) -> Reply:
        alive = self._engine.supervisor.is_alive
        return answers.json_answer(
            200 if alive else 503, {**self._about, "status": "ok" if alive else "stopped"}
        )

    async def _ready(self, request: web.Request) -> Reply:
        """DuckBrain's health has no part in it: an outage is when callers need the proxy most."""
        if not self._engine.supervisor.is_alive:
            return await self._health(request)
        try:
            await self._outbox.check_intact()
            await self._outbox.check_writable()
            if await self._outbox.read(is_nearly_full):
                raise Full("the outbox is full of open and parked entries")
        except OutboxError as error:
            return answers.outbox_unavailable(str(error))
        return answers.json_answer(200, {**self._about, "status": "ready"})

    async def _metrics(self, request: web.Request) -> Reply:
        await self._monitor.measure()
        body = self._engine.metrics.exposition()
        if _PROJECT.search(body) and not await self._page.gate.shows_names(request):
            body = _PROJECT.sub(self._alias, body)
        return Reply(200, (("Content-Type", CONTENT_TYPE),), body)

    def _alias(self, name: re.Match[bytes]) -> bytes:
        """A project is named after its namespace. A keyed hash keeps its series apart, and tells nothing."""
        return self._outbox.sealer.identify((("project", name[0].decode()),))[:4].hex().encode()


def _handler(route: Callable[[web.Request], Awaitable[Answer]]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        return as_response(await route(request))

    return handle


async def _allow_pages(request: web.Request, response: web.StreamResponse) -> None:
    """DuckBrain lets any page in a browser read its answers, so it may read those made in their place."""
    is_own_route = f"{request.path}/".startswith("/_proxy/")
    is_decided = response.status in _CLOSED or "Access-Control-Allow-Origin" in response.headers
    if not (isinstance(response, Relayed) or is_own_route or is_decided):
        response.headers.update(_AS_DUCKBRAIN)
