"""Routes a request: the proxy's own routes, the checks that all others must pass, then intercept or relay."""

import re
from importlib.metadata import version

from aiohttp import web

from outbox.errors import OutboxError
from outbox.retention import Full, is_nearly_full
from proxy.duckbrain.binding import outbox_identity
from proxy.duckbrain.changes import is_change
from proxy.duckbrain.client import Client
from proxy.duckbrain.rpc import is_mcp
from proxy.duckbrain.write import is_write
from proxy.engine.engine import Engine
from proxy.health.monitor import Monitor
from proxy.metrics import CONTENT_TYPE
from proxy.page.auth import has_console_cookie
from proxy.page.routes import Page
from proxy.reconcile.watch import Watchers
from proxy.recovery.periodic import Rounds
from proxy.server import answers, logsink
from proxy.server.answers import host_name, is_loopback
from proxy.server.connections import follow_answer
from proxy.server.mcp import Handshake, Mcp, refusal_of_origin
from proxy.server.passthrough import Observer, PassThrough, allow_pages, drop_added_headers
from proxy.server.settings import Settings
from proxy.server.writes import Intercept, Unread

SERVICE = "duckbrain-proxy"
# The value of the one label that holds a name.
_PROJECT = re.compile(rb'(?<=[{,]project=")(?:[^"\\]|\\.)*')


class _Routes:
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
        self._outbox = outbox = engine.outbox
        self._engine = engine
        self._via = streams.via
        self._allowed_hosts = {host_name(host) for host in settings.allowed_hosts}
        self._intercept = Intercept(engine, watchers, rounds)
        self._pass_through = PassThrough(streams, Observer(engine))
        self._page = page
        self._mcp = Mcp(self._intercept, self._pass_through, settings.policy, Handshake(outbox))
        self._about = {"service": SERVICE, "version": version(SERVICE)}

    async def health(self, _: web.Request) -> web.Response:
        alive = self._engine.supervisor.is_alive
        return answers.json_answer(
            200 if alive else 503, {**self._about, "status": "ok" if alive else "stopped"}
        )

    async def ready(self, request: web.Request) -> web.Response:
        """DuckBrain's health has no part in it: an outage is when callers need the proxy most."""
        if not self._engine.supervisor.is_alive:
            return await self.health(request)
        try:
            await self._outbox.check_intact()
            await self._outbox.check_writable()
            if await self._outbox.read(is_nearly_full):
                raise Full("the outbox is full of open and parked entries")
        except OutboxError as error:
            return answers.outbox_unavailable(str(error))
        return answers.json_answer(200, {**self._about, "status": "ready"})

    async def _metrics(self, request: web.Request) -> web.Response:
        try:
            await self._monitor.measure()
        except OutboxError as error:
            return answers.outbox_unavailable(str(error))
        body = self._engine.metrics.exposition()
        if _PROJECT.search(body) and not await self._page.gate.shows_names(request):
            body = _PROJECT.sub(self._alias, body)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    def _alias(self, name: re.Match[bytes]) -> bytes:
        """A project is named after its namespace. A keyed hash keeps its series apart, and tells nothing."""
        return self._outbox.sealer.identify((("project", name[0].decode()),))[:4].hex().encode()

    async def _identity(self) -> web.Response:
        try:
            return answers.json_answer(200, {"id": await self._outbox.read(outbox_identity)})
        except OutboxError as error:
            return answers.outbox_unavailable(str(error))

    async def any_other(self, request: web.Request) -> web.StreamResponse:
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
        if path == "/_proxy/metrics" and request.method in ("GET", "HEAD"):
            return await self._metrics(request)
        if path == "/_proxy/outbox" and request.method in ("GET", "HEAD"):
            return await self._identity()
        if path == "/_proxy/waiting" and request.method == "GET":
            is_waiting = self._engine.is_waiting(request.headers.get("Outbox-Call-Id", ""))
            return web.json_response({"waiting": is_waiting})
        if path == "/_proxy/heard" and request.method == "POST":
            self._engine.heard(request.headers.get("Outbox-Call-Id", ""))
            return web.Response(status=204)
        if path == "/_proxy" or path.startswith("/_proxy/"):
            page = await self._page(request, path)
            return answers.error(404, "NOT_FOUND", "the proxy has no such route") if page is None else page
        if self._page.gate.sees_token_in(request) or has_console_cookie(request):
            message = "this request carries the proxy's admin token or cookie, which never go on to DuckBrain"
            return answers.error(400, "ADMIN_TOKEN_MISDIRECTED", message)
        if is_mcp("POST", path):  # whatever its method
            if origin := answers.foreign_origin(request, self._allowed_hosts):
                return refusal_of_origin(origin)
            return await self._mcp(request, target)
        if not (is_write(request.method, path) or is_change(request.method, path)):
            return await self._pass_through(request, target)
        try:
            return await self._intercept(request, target)
        except Unread as unread:
            response = await self._pass_through(request, target, unread.body, added=unread.added)
            await unread.answered(response.status)
            return response


def make_app(
    settings: Settings,
    engine: Engine,
    streams: Client,
    watchers: Watchers,
    rounds: Rounds,
    monitor: Monitor,
    page: Page,
) -> web.Application:
    engine.metrics.registry.register(logsink.DROPPED)
    routes = _Routes(settings, engine, streams, watchers, rounds, monitor, page)
    app = web.Application()
    app.router.add_get("/_proxy/health", routes.health)
    app.router.add_get("/_proxy/ready", routes.ready)
    app.router.add_route("*", r"/{rest:[\s\S]*}", routes.any_other)
    app.on_response_prepare.extend([drop_added_headers, allow_pages, follow_answer])
    return app
