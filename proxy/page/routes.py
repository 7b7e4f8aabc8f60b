"""Answers the requests for the page, and for the status as JSON. Nothing here changes anything."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web
from yarl import URL

from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.store import Outbox
from proxy.duckbrain.address import is_host
from proxy.engine.upstream import Upstream
from proxy.health.monitor import Monitor
from proxy.page import rendering, views
from proxy.page.auth import CHALLENGE, Gate, Session, counts_and_codes
from proxy.page.links import ROOT
from proxy.page.views import BadInput, NotFound, Search, Ticks, View, cursor, number
from proxy.reconcile.watch import Watchers
from proxy.server import answers
from proxy.server.answers import host_name, is_loopback

_STATUS = "status"
_NEEDS_TOKEN = (
    401,
    "ADMIN_TOKEN_NEEDED",
    "This page needs the admin token",
    "Give the admin token as the password, under any user name, or as a Bearer token.",
)
_NOT_LOCAL = (
    403,
    "LOOPBACK_ONLY",
    "This page is for loopback only",
    "Without an admin token, only this machine may see the page. Set `DUCKBRAIN_PROXY_ADMIN_TOKEN`.",
)


class Visit(NamedTuple):
    request: web.BaseRequest
    # Its path, less the root.
    name: str
    sees_content: bool = False
    # Only the console has one.
    session: Session | None = None


# Gives a template's name and its view. Raises `BadInput`, `NotFound` or `OutboxError`.
Viewing = Callable[[Visit], Awaitable[tuple[str, View]]]


class Urls(NamedTuple):
    """Where the two ports listen. Neither is known before it is bound."""

    proxy: str | None = None
    console: str | None = None


class Page:
    def __init__(
        self,
        outbox: Outbox,
        gate: Gate,
        monitor: Monitor,
        watchers: Watchers,
        upstream: Upstream,
    ) -> None:
        self.urls = Urls()
        self.gate = gate
        self.ticks = Ticks(outbox, watchers)
        self._upstream = upstream
        self._monitor = monitor
        self._outbox = outbox
        self._routes: dict[str, Viewing] = {
            "": self._overview,
            "activity": partial(self._plain, "activity", views.activity),
            "entries": self._entries,
            "projects": partial(self._plain, "fleet", views.fleet),
            "project": self._project,
            "tick": self._tick,
        }

    async def __call__(self, request: web.BaseRequest, path: str) -> web.Response | None:
        """For the proxy's own port. None if `path` is none of the page's."""
        response = await self._answer(request, path) if request.method in ("GET", "HEAD") else None
        if response is not None:
            response.headers.update(rendering.HEADERS)
        return response

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response | None:
        if f"{path}/" == ROOT:
            # Asked for the token here, a browser would go on to offer it on every route of DuckBrain's.
            return web.Response(status=308, headers={"Location": ROOT})
        visit = Visit(request, path.removeprefix(ROOT), self.gate.has_token)
        if (file := rendering.static(visit.name)) is not None:
            return file
        is_for_a_person = "text/html" in request.headers.get("Accept", "")
        if not (self._route(visit.name) or visit.name == _STATUS or is_for_a_person):
            return None
        if not self.gate.admits(request):
            return self._refusal(as_json=visit.name == _STATUS)
        if not await self.gate.shows_names(request):
            return await self._counts(visit)
        return await self.show(visit)

    async def _counts(self, visit: Visit) -> web.Response:
        """Stands in for every view."""
        try:
            report = counts_and_codes(await self._diagnosed(views.status))
        except OutboxError:
            return answers.outbox_unavailable("the outbox cannot be used; `duckbrain-proxy status` says why")
        if visit.name == _STATUS:
            return web.json_response(report)
        view = await self._frame(visit) | {"report": report, "refreshes": not visit.name}
        return rendering.html(403 if visit.name else 200, "counts", view)

    async def show(self, visit: Visit, viewing: Viewing | None = None) -> web.Response:
        """For whoever has been admitted."""
        if visit.name == _STATUS:
            return await self._status()
        try:
            if (viewing := viewing or self._route(visit.name)) is None:
                raise NotFound("page", "Check its address, or start from the overview.")
            template, view = await viewing(visit)
        except (BadInput, NotFound, OutboxError) as error:
            return await self.trouble(visit, error)
        status = view.get("status", 200)
        return rendering.html(
            status, template, await self._frame(visit) | {"refreshes": status == 200} | view
        )

    async def trouble(self, visit: Visit, error: BadInput | NotFound | OutboxError) -> web.Response:
        if isinstance(error, NotFound):
            status, title, text = 404, f"There is no such {error.what}", error.why
        elif isinstance(error, BadInput):
            status, title, text = 400, "That cannot be done", str(error)
        else:
            status, title, text = 503, "The outbox cannot be used", str(error)
        view = {"title": title, "text": text, "refreshes": status == 503 and visit.request.method != "POST"}
        return rendering.html(status, "notice", await self._frame(visit) | view)

    async def _frame(self, visit: Visit) -> View:
        """What `base.html` shows around every view."""
        request, session, outcome = visit.request, visit.session, None
        if session and "Page-Refresh" not in request.headers:  # or another tab could swallow it
            outcome, session.outcome = session.outcome, None
        here = request.rel_url.raw_path_qs if request.method != "POST" else ROOT
        console = None if session else _as_reached(self.urls.console, request)
        paused, upstream = False, None
        with suppress(OutboxError):  # the view says so
            paused, upstream = await self._outbox.read(lambda it: (it.is_paused(), it.setting("upstream")))
        return {
            "is_admitted": True,
            "paused": paused,
            "upstream": upstream,
            "session": session,
            "outcome": outcome,
            "sees_content": visit.sees_content,
            "here": here,
            "console": console and console + here,
            "outage": self._monitor.live().outage,
            "answered_at": self._upstream.answered_at,
        }

    def _route(self, name: str) -> Viewing | None:
        return self.entry if is_entry(name) else self._routes.get(name.rstrip("/"))

    async def _status(self) -> web.Response:
        try:
            return web.json_response(await self._diagnosed(views.status))
        except OutboxError as error:
            return answers.outbox_unavailable(str(error))

    async def _diagnosed(self, view: Callable[..., View]) -> View:
        by = self._monitor.diagnosis()
        return await self._outbox.read(partial(view, outbox=self._outbox.path, by=by))

    async def _plain(self, template: str, view: Callable[[Queries], View], _: Visit) -> tuple[str, View]:
        return template, await self._outbox.read(view)

    async def _overview(self, visit: Visit) -> tuple[str, View]:
        # On the proxy's own port, the address that has worked for the reader.
        own = None if visit.session else f"http://{visit.request.host}"
        url = own or _as_reached(self.urls.proxy, visit.request) or self.urls.proxy
        reloads = not visit.session and visit.request.query.get("reload") != "off"
        return "overview", await self._diagnosed(views.overview) | {"proxy_url": url, "reloads": reloads}

    async def _entries(self, visit: Visit) -> tuple[str, View]:
        query = visit.request.query
        search, wanted, mistake, before, after = Search.of(query), None, None, None, None
        try:
            before, after = cursor(query, "before"), cursor(query, "after")
            wanted = search.as_filter(now=time.time())
        except BadInput as error:  # the form stays, with what was typed
            mistake = str(error)

        def find() -> View:
            with read_only(self._outbox.path) as queries, queries.snapshot():
                return views.entries(queries, wanted=wanted, before=before, after=after)

        # On a connection of its own, so that no write waits for a long search.
        await self._outbox.check_in_place()
        view = await asyncio.to_thread(find)
        return "entries", view | {"search": search, "mistake": mistake, "status": 400 if mistake else 200}

    async def entry(self, visit: Visit) -> tuple[str, View]:
        try:
            entry_id = number(unquote(visit.name).removeprefix("entries/").rstrip("/"), "an entry's id")
        except BadInput as error:
            raise NotFound("entry", f"{error} Entries can be found by key and by memory id, too.") from None
        view = await self._outbox.read(
            partial(views.entry, entry_id=entry_id, with_content=visit.sees_content)
        )
        if view is None:
            raise NotFound(
                "entry", f"Entry {entry_id} was never recorded, or is finished and has been pruned."
            )
        if view["request"]:
            view |= await asyncio.to_thread(views.body, view["request"], view["original"])
        return "entry", view

    async def _project(self, visit: Visit) -> tuple[str, View]:
        return "project", await self.ticks.project(visit.request.query)

    async def _tick(self, visit: Visit) -> tuple[str, View]:
        return "tick", await self.ticks.tick(visit.request.query, with_content=visit.sees_content)

    def _refusal(self, *, as_json: bool) -> web.Response:
        status, code, title, text = _NEEDS_TOKEN if self.gate.has_token else _NOT_LOCAL
        view = {"title": title, "text": text}
        response = answers.error(status, code, text) if as_json else rendering.html(status, "notice", view)
        if self.gate.has_token:
            response.headers["WWW-Authenticate"] = CHALLENGE
        return response


def is_entry(name: str) -> bool:
    return name.rstrip("/").startswith("entries/")


def _as_reached(url: str | None, request: web.BaseRequest) -> str | None:
    """One of our URLs as this reader must spell it. None if it is on loopback and the reader is not."""
    if url is None:
        return None
    bound, theirs = URL(url), host_name(request.host)
    if bound.host in ("0.0.0.0", "::"):
        return str(bound.with_host(theirs)) if is_host(request.host) else None
    return None if is_loopback(bound.host or "") and not is_loopback(theirs) else url
