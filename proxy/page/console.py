"""The console: the page on a port of its own, for whoever has signed in, and with the actions.

Whatever DuckBrain serves through the proxy shares the origin of the proxy's port, and could read and send
any form there. So no form that acts is ever served on that port.
"""

import asyncio
import hmac
import secrets
import time
from urllib.parse import parse_qsl

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import MultiDict

from outbox.errors import OutboxError
from proxy.page import auth, links, rendering
from proxy.page.actions import MOST, RESTORE, ROWS, WRITE_OFF, Mender, Recoverer, Target, can_be_mended
from proxy.page.auth import COOKIE, Notice, Session, Sessions
from proxy.page.links import ROOT, Signer
from proxy.page.routes import Page, Visit, is_entry
from proxy.page.views import BadInput, NotFound, Search, View, cursor, number
from proxy.server.connections import follow_answer
from proxy.server.passthrough import drop_added_headers

log = structlog.get_logger()

Form = MultiDict[str]

_FORGED = {
    "title": "That request did not come from this console",
    "text": "Nothing was done. If you have signed in anew since its page was loaded, load that again.",
}
_CUT_SHORT = {"title": "That form did not arrive whole", "text": "Nothing was done."}
_SPENT = f"That link has been used, is over {links.LIFE // 60} minutes old, or is from before a restart."


class Console:
    def __init__(self, page: Page, mender: Mender, recoverer: Recoverer) -> None:
        self.signer = Signer("", secrets.token_urlsafe())
        self._page = page
        self._gate = page.gate
        self._mender = mender
        self._recoverer = recoverer
        self._sessions = Sessions(self.signer)
        # A browser keeps cookies by host and not by port, and one machine may run several proxies.
        self._cookie = COOKIE + secrets.token_hex(4)

    def make_app(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", r"/{rest:[\s\S]*}", self._handle)
        app.on_response_prepare.extend([drop_added_headers, follow_answer])
        return app

    async def _handle(self, request: web.Request) -> web.Response:
        response = await self._answer(request)
        response.headers.update(rendering.HEADERS)
        return response

    async def _answer(self, request: web.Request) -> web.Response:
        path, is_post = request.rel_url.raw_path, request.method == "POST"
        if request.method not in ("GET", "HEAD", "POST"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD, POST"})
        if not path.startswith(ROOT):
            # Not for a caller that was given the wrong port: it must not take a page for a success.
            if path in ("/", ROOT[:-1]) and not is_post:
                return rendering.redirect(ROOT)
            text = "This is the console's port. Requests for DuckBrain go to the proxy's."
            return rendering.html(404, "notice", {"title": "There is no such page", "text": text})
        name = path.removeprefix(ROOT)
        if (file := rendering.static(name)) is not None:
            return file
        try:
            form = Form(parse_qsl((await request.read()).decode(errors="replace")) if is_post else ())
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            return rendering.html(400, "notice", _CUT_SHORT)
        session = self._sessions.find(request.cookies.get(self._cookie, ""))
        if name == "sign-in":
            return self._sign_in(request, form, is_signed_in=session is not None)
        if session is None:
            return self._asking(ROOT if is_post else request.rel_url.raw_path_qs)

        visit = Visit(request, name, sees_content=True, session=session)
        if not is_post:
            if name in (RESTORE, WRITE_OFF):
                return await self._recover(visit, None)
            own = (
                self._entry if is_entry(name) else {"preview": self._preview, "recovery": self._job}.get(name)
            )
            return await self._page.show(visit, own)
        if not _is_ours(request, form, session):
            return rendering.html(403, "notice", _FORGED)
        if name == "sign-out":
            self._sessions.end(request.cookies.get(self._cookie, ""))
            response = rendering.redirect(ROOT)
            response.del_cookie(self._cookie, path=ROOT)
            return response
        if name in ("check", RESTORE, WRITE_OFF):
            return await self._recover(visit, form)
        return await self._act(visit, session, form)

    def _sign_in(self, request: web.Request, form: Form, *, is_signed_in: bool) -> web.Response:
        target, ticket = _own_path(form.get("back")), request.query.get("ticket")
        if request.method == "POST":
            if not self._gate.is_token(form.get("token", "").strip().encode()):
                return self._asking(target, "That is not the admin token.")
        elif not (request.method == "GET" and self._sessions.spend(ticket or "")):
            return rendering.redirect(ROOT) if is_signed_in else self._asking(ROOT, ticket and _SPENT)
        log.info("console.signed_in", by="token" if form else "link")
        response = rendering.redirect(target)
        if not is_signed_in:  # the forms of its other tabs stay good
            # Lax, or the first page would lack it when the link is followed from another site.
            cookie = self._sessions.begin()
            response.set_cookie(
                self._cookie, cookie, path=ROOT, max_age=auth.LIFE, httponly=True, samesite="Lax"
            )
        return response

    def _asking(self, back: str, mistake: str | None = None) -> web.Response:
        view = {"back": back, "mistake": mistake, "has_token": self._gate.has_token}
        return rendering.html(401, "sign-in", view)

    async def _entry(self, visit: Visit) -> tuple[str, View]:
        template, view = await self._page.entry(visit)
        if can_be_mended(view["entry"]):
            view["plans"] = await asyncio.to_thread(self._mender.plans_for, view["entry"].id)
        return template, view

    async def _preview(self, visit: Visit) -> tuple[str, View]:
        query = visit.request.query
        search, picked = (
            Search.of(query),
            [number(each, "an entry's id") for each in query.getall("pick", [])],
        )
        wanted, after = search.as_filter(now=time.time()), cursor(query, "after") or 0
        plan = await asyncio.to_thread(
            self._mender.plan, query.get("action", ""), picked, wanted, after=after
        )
        return "preview", {"plan": plan, "search": search, "picked": picked, "most": MOST, "refreshes": False}

    async def _recover(self, visit: Visit, form: Form | None) -> web.Response:
        """Leads to the page of a job. Only a form can carry one out."""
        try:
            if form is None:
                job = await self._recoverer.preview(visit.name, Target.of(visit.request.query))
            elif visit.name == "check":
                job = await self._recoverer.preview(RESTORE, Target())
            else:
                job = await self._recoverer.carry_out(form.get("job", ""), has_word=bool(form.get("word")))
        except (BadInput, NotFound) as error:
            return await self._page.trouble(visit, error)
        return rendering.redirect(f"{ROOT}recovery?job={job.token}")

    async def _job(self, visit: Visit) -> tuple[str, View]:
        job = self._recoverer.job(visit.request.query.get("job", ""))
        return "recovery", {"job": job, "rows": ROWS, "refreshes": job.is_running}

    async def _act(self, visit: Visit, session: Session, form: Form) -> web.Response:
        try:
            outcome = await self._outcome(visit.name, form)
        except (BadInput, NotFound, OutboxError) as error:
            return await self._page.trouble(visit, error)
        log.info("console.acted", action=visit.name, outcome=outcome.text)
        session.outcome = outcome._replace(more=form.get("more") and _own_path(form["more"]))
        return rendering.redirect(_own_path(form.get("back")))

    async def _outcome(self, verb: str, form: Form) -> Notice:
        if verb in ("pause", "resume"):
            return await asyncio.to_thread(self._mender.set_paused, verb == "pause")
        if verb in ("backfill", "census"):
            return await (self._page.ticks.backfill if verb == "backfill" else self._page.ticks.census)(form)
        reason, key = form.get("reason", ""), form.get("key", "").strip()
        return await asyncio.to_thread(
            self._mender.carry_out, verb, form.getall("entry", []), reason=reason, key=key
        )


def _is_ours(request: web.Request, form: Form, session: Session) -> bool:
    offered = form.get("form_token", "").encode()
    is_from_here = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    return is_from_here and hmac.compare_digest(offered, session.form_token.encode())


def _own_path(target: str | None) -> str:
    is_ours = target and target.startswith(ROOT) and target.isascii() and target.isprintable()
    return target if target and is_ours else ROOT
