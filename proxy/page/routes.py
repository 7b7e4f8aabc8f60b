"""Answers the GETs of the page, and of the status as JSON. Nothing here changes anything.

On the proxy's own port this is all there is. The console adds its sign-in and its forms (`console.py`).
"""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web
from multidict import MultiMapping
from yarl import URL

from outbox.files import OutboxError
from outbox.queries import Queries
from proxy import answers
from proxy.duckbrain.address import host_name, is_host, is_loopback
from proxy.engine.engine import Engine
from proxy.health.monitor import Monitor
from proxy.page import rendering, views
from proxy.page.actions import Notice
from proxy.page.auth import CHALLENGE, Gate, Session, counts_and_codes
from proxy.page.jobs import BadInput, NotFound, PageError
from proxy.page.links import ROOT
from proxy.page.ticks import Ticks
from proxy.page.views import Search, View, cursor, number
from proxy.reconcile.watch import Watchers

_NO_OUTBOX = 503, "The outbox cannot be used"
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
    "Run `duckbrain-proxy page` where the proxy runs, such as in its container, for a link that signs you "
    "in. To see this page from elsewhere, set `DUCKBRAIN_PROXY_ADMIN_TOKEN`.",
)


class Visit(NamedTuple):
    request: web.BaseRequest
    sees_content: bool
    # Only the console has these: who has signed in, and what their last action has come to.
    session: Session | None = None
    outcome: Notice | None = None

    @property
    def name(self) -> str:
        """Its path, less the root and an entry's id."""
        name = self.request.rel_url.raw_path.removeprefix(ROOT).rstrip("/")
        return "entries/" if name.startswith("entries/") else name

    @property
    def query(self) -> MultiMapping[str]:
        return self.request.query

    @property
    def here(self) -> str:
        """Its address, less the mark of the action that led to it."""
        is_page = self.request.method != "POST"
        return re.sub(r"[?&]done=\w*$", "", self.request.rel_url.raw_path_qs) if is_page else ROOT

    @property
    def is_refresh(self) -> bool:
        """Whether the reader has this page already. Without JavaScript, they ask for it `again` by a link."""
        return "Page-Refresh" in self.request.headers or "again" in self.query


# A template's name, and what gives its view. That raises `PageError` or `OutboxError`.
Route = tuple[str, Callable[[Visit], Awaitable[View]]]


class Urls(NamedTuple):
    """Where the two ports listen. Neither is known before it is bound."""

    proxy: str | None = None
    console: str | None = None


class Page:
    def __init__(
        self,
        engine: Engine,
        monitor: Monitor,
        watchers: Watchers,
        admin_token: str | None,
        keys: rendering.ConfigKeys,
    ) -> None:
        self.html = partial(rendering.html, keys)
        self._outbox = outbox = engine.outbox
        self._upstream = engine.upstream
        self._monitor = monitor
        self.urls = Urls()
        self.gate = Gate(admin_token, engine.upstream.is_keyless)
        self.ticks = ticks = Ticks(outbox, watchers)
        self.routes: dict[str, Route] = {
            "": ("overview", self._overview),
            "activity": ("activity", lambda _: outbox.read(lambda it: {"charts": views.charts(it)})),
            "entries": ("entries", self._entries),
            "entries/": ("entry", self.entry),
            "projects": ("fleet", lambda _: outbox.read(views.fleet)),
            "project": ("project", lambda visit: ticks.project(visit.query)),
            "tick": ("tick", self._tick),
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
        visit = Visit(request, sees_content=self.gate.has_token)
        if (file := rendering.static(visit.name)) is not None:
            return file
        if visit.name not in (*self.routes, "status") and "text/html" not in request.headers.get(
            "Accept", ""
        ):
            return None
        if not self.gate.admits(request):
            return self._refusal(as_json=visit.name == "status")
        if not await self.gate.shows_names(request):
            return await self._counts(visit)
        return await self.show(visit, self.routes.get(visit.name))

    def _refusal(self, *, as_json: bool) -> web.Response:
        status, code, title, text = _NEEDS_TOKEN if self.gate.has_token else _NOT_LOCAL
        view = {"title": title, "text": text}
        response = _json(answers.error(status, code, text)) if as_json else self.html(status, "notice", view)
        if self.gate.has_token:
            response.headers["WWW-Authenticate"] = CHALLENGE
        return response

    async def _counts(self, visit: Visit) -> web.Response:
        """Stands in for every view."""
        try:
            report = counts_and_codes(await self._status())
        except OutboxError:
            why = "the outbox cannot be used; `duckbrain-proxy status` says why"
            return _json(answers.outbox_unavailable(why))
        if visit.name == "status":
            return web.json_response(report)
        view = await self._frame(visit) | {"report": report, "refreshes": not visit.name}
        return self.html(403 if visit.name else 200, "counts", view)

    async def show(self, visit: Visit, route: Route | None) -> web.Response:
        """For whoever has been admitted."""
        try:
            if visit.name == "status":
                return web.json_response(await self._status())
            if route is None:
                raise NotFound("page", "Check its address, or start from the overview.")
            template, view = route[0], await route[1](visit)
        except (PageError, OutboxError) as error:
            if visit.name == "status":
                return _json(answers.outbox_unavailable(str(error)))
            return await self.notice(visit, error)
        status = view.get("status", 200)
        return self.html(status, template, await self._frame(visit) | {"refreshes": status == 200} | view)

    async def notice(
        self, visit: Visit, error: PageError | OutboxError, form_at: str | None = None
    ) -> web.Response:
        """`form_at` is the page of the form that has met the error, if one has."""
        status, title = (error.status, error.title) if isinstance(error, PageError) else _NO_OUTBOX
        view = {
            "title": title,
            "text": str(error),
            "back": form_at,
            "refreshes": status == 503 and not form_at,
        }
        return self.html(status, "notice", await self._frame(visit) | view)

    async def _frame(self, visit: Visit) -> View:
        """What `base.html` shows around every view."""

        def read(queries: Queries) -> View:
            outcome = visit.outcome and visit.outcome.as_of_now(queries)
            return {
                "paused": queries.is_paused(),
                "upstream": queries.setting("upstream"),
                "outcome": outcome,
            }

        console = None if visit.session else _as_reached(self.urls.console, visit.request)
        frame = {
            "is_admitted": True,
            "paused": False,
            "upstream": None,
            "outcome": visit.outcome,
            # What each form has. `page` tells a form that is sent twice from one that is filled in anew.
            "session": visit.session
            and {"form_token": visit.session.form_token, "page": secrets.token_hex(8), "here": visit.here},
            "sees_content": visit.sees_content,
            "here": visit.here,
            "console": console and console + visit.here,
            "outage": self._monitor.live().outage,
            "answered_at": self._upstream.answered_at,
        }
        with suppress(OutboxError):  # the view says so
            frame |= await self._outbox.read(read)
        return frame

    async def _status(self) -> View:
        by = self._monitor.diagnosis()
        return await self._outbox.read(partial(views.status, outbox=self._outbox.path, by=by))

    async def _overview(self, visit: Visit) -> View:
        # On the proxy's own port, the address that has worked for the reader.
        own = None if visit.session else f"http://{visit.request.host}"
        return await self._outbox.read(partial(views.overview, by=self._monitor.diagnosis())) | {
            "proxy_url": own or _as_reached(self.urls.proxy, visit.request) or self.urls.proxy,
            "reloads": not visit.session and visit.query.get("reload") != "off",
            "notes": self.ticks.notes(),
        }

    async def _entries(self, visit: Visit) -> View:
        search, wanted, mistake, before, after = Search.of(visit.query), None, None, None, None
        try:
            before, after = cursor(visit.query, "before"), cursor(visit.query, "after")
            wanted = search.as_filter(now=time.time())
        except BadInput as error:  # the form stays, with what was typed
            mistake = str(error)

        def find(queries: Queries) -> View:
            with queries.snapshot():
                return views.entries(queries, wanted, before=before, after=after)

        await self._outbox.check_in_place()
        view = await self._outbox.scan(find)
        return view | {"search": search, "mistake": mistake, "status": 400 if mistake else 200}

    async def entry(self, visit: Visit) -> View:
        typed = unquote(visit.request.rel_url.raw_path).removeprefix(f"{ROOT}entries/").rstrip("/")
        try:
            entry_id = number(typed, "an entry's id")
        except BadInput as error:
            raise NotFound("entry", f"{error} Entries can be found by key and by memory id, too.") from None
        view = await self._outbox.read(
            partial(views.entry, entry_id=entry_id, with_content=visit.sees_content)
        )
        if view["request"]:
            view |= await asyncio.to_thread(views.body, view["request"], view["original"])
        return view | {"missed": await self.ticks.missed_by(view["entry"])}

    async def _tick(self, visit: Visit) -> View:
        return await self.ticks.tick(
            visit.query, is_refresh=visit.is_refresh, with_content=visit.sees_content
        )


def _json(error: answers.OwnError) -> web.Response:
    return web.Response(status=error.status, headers=error.headers, body=error.body)


def _as_reached(url: str | None, request: web.BaseRequest) -> str | None:
    """One of our URLs as this reader must spell it. None if it is on loopback and the reader is not."""
    if url is None:
        return None
    bound, theirs = URL(url), host_name(request.host)
    if bound.host in ("0.0.0.0", "::"):
        return str(bound.with_host(theirs)) if is_host(request.host) else None
    return None if is_loopback(bound.host or "") and not is_loopback(theirs) else url
