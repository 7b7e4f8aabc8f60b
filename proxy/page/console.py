"""The console: the page on a port of its own, for whoever has signed in, and with the actions.

Whatever DuckBrain serves through the proxy shares the origin of the proxy's port, and could read and send
any form there. So no form that acts is ever served on that port.

What always holds:

- No GET changes a record or an entry, or spends a sign-in link.
- A form acts once, however often it is sent. Each sending leads to a page with the same job's result.
"""

import asyncio
import hashlib
import hmac
import secrets
import time
from functools import partial
from urllib.parse import parse_qsl, quote, unquote

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from multidict import MultiDict

from outbox.entry import State
from outbox.files import OutboxError
from proxy.engine.engine import Engine
from proxy.page import auth, links, rendering
from proxy.page.actions import MOST, EntryActions, Notice
from proxy.page.auth import COOKIE, Session, Sessions
from proxy.page.jobs import Job, Jobs, PageError
from proxy.page.links import ROOT, Signer
from proxy.page.recovery import RESTORE, ROWS, WRITE_OFF, Recoverer, Target
from proxy.page.routes import Page, Route, Visit
from proxy.page.views import Search, View, cursor, number
from proxy.recovery.periodic import Rounds

log = structlog.get_logger()

Form = MultiDict[str]

_ACTIONS = 64
# Has the page that asked its reader to sign in. A link from `duckbrain-proxy page` cannot know it.
_BACK_COOKIE = f"{COOKIE}back"
_FORGED = {
    "title": "That request did not come from this console",
    "text": "Nothing was done. If you have signed in anew since its page was loaded, load that again.",
}
_CUT_SHORT = {"title": "That form did not arrive whole", "text": "Nothing was done."}
_SPENT = f"That link has been used, is over {links.LIFE // 60} minutes old, or is from before a restart."
_GOES_ON = Notice("Still at work. This goes on if you leave the page", "busy")


class Console:
    def __init__(self, page: Page, engine: Engine, rounds: Rounds, secret: bytes | None) -> None:
        self.signer = Signer("", secrets.token_urlsafe())
        self._page = page
        self._entries = EntryActions(engine.outbox.path, engine.policy, secret)
        self._recoverer = Recoverer(engine.outbox, rounds, secret)
        self._sessions = Sessions(self.signer)
        self._actions = Jobs[Notice](_ACTIONS)
        # A browser keeps cookies by host and not by port, and one machine may run several proxies.
        self._cookie = COOKIE + secrets.token_hex(4)
        self._routes: dict[str, Route] = page.routes | {
            "entries/": ("entry", self._entry),
            "preview": ("preview", self._preview),
            "backfills": (
                "backfills",
                lambda visit: page.ticks.preview(visit.query, is_refresh=visit.is_refresh),
            ),
            "recovery": ("recovery", self._recovery),
        }

    def make_app(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", r"/{rest:[\s\S]*}", self._handle)
        app.on_cleanup.append(self._stop)
        return app

    async def _stop(self, _: web.Application) -> None:
        await asyncio.gather(self._actions.stop(), self._recoverer.stop(), self._page.ticks.looks.stop())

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
            return self._page.html(404, "notice", {"title": "There is no such page", "text": text})
        cookie = request.cookies.get(self._cookie, "")
        session = self._sessions.find(cookie)
        visit = Visit(request, sees_content=True, session=session, outcome=self._outcome(request))
        if (file := rendering.static(visit.name)) is not None:
            return file
        try:
            form = Form(parse_qsl((await request.read()).decode(errors="replace")) if is_post else ())
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            return self._page.html(400, "notice", _CUT_SHORT)
        if visit.name == "sign-in":
            return self._sign_in(visit, form)
        came_from = _own_path(form.get("here")) if is_post else visit.here
        if session is None:
            response = self._asking(came_from)
            response.set_cookie(
                _BACK_COOKIE, quote(came_from[:1000]), path=ROOT, httponly=True, samesite="Lax"
            )
            return response
        if is_post and not _is_ours(request, form, session):
            return self._page.html(403, "notice", _FORGED | {"back": came_from})
        if is_post and visit.name == "sign-out":
            self._sessions.end(cookie)
            response = rendering.redirect(ROOT)
            response.del_cookie(self._cookie, path=ROOT)
            return response
        try:
            if visit.name in (RESTORE, WRITE_OFF) or (is_post and visit.name == "check"):
                return await self._recover(visit, form)
            if is_post:
                return await self._act(visit.name, form)
        except (PageError, OutboxError) as error:
            return await self._page.notice(visit, error, came_from if is_post else None)
        return await self._page.show(visit, self._routes.get(visit.name))

    # Signing in

    def _sign_in(self, visit: Visit, form: Form) -> web.Response:
        """A link only shows a button, since a chat program fetches every link to make its preview."""
        request = visit.request
        target = _own_path(form.get("back") or unquote(request.cookies.get(_BACK_COOKIE, "")))
        ticket = form.get("ticket") or visit.query.get("ticket", "")
        if visit.session:  # the forms of its other tabs stay good
            return rendering.redirect(target)
        if ticket and not self._sessions.is_good(ticket):
            return self._asking(target, mistake=_SPENT)
        if request.method != "POST":
            return self._asking(target, ticket=ticket)
        if ticket:
            self._sessions.spend(ticket)
        elif not self._page.gate.is_token(form.get("token", "").strip().encode()):
            return self._asking(target, mistake="That is not the admin token.")
        log.info("console.signed_in", by="link" if ticket else "token")
        response = rendering.redirect(target)
        # Lax, or a page would lack it when a link to it is followed from another site.
        cookie = self._sessions.begin()
        response.set_cookie(self._cookie, cookie, path=ROOT, max_age=auth.LIFE, httponly=True, samesite="Lax")
        response.del_cookie(_BACK_COOKIE, path=ROOT)
        return response

    def _asking(self, back: str, *, mistake: str = "", ticket: str = "") -> web.Response:
        view = {"back": back, "mistake": mistake, "ticket": ticket, "has_token": self._page.gate.has_token}
        return self._page.html(200 if ticket else 401, "sign-in", view)

    # The views that only the console has

    async def _entry(self, visit: Visit) -> View:
        view = await self._page.entry(visit)
        if view["entry"].state not in (State.CONFIRMED, State.DISCARDED):
            view["plans"] = await asyncio.to_thread(self._entries.plans_for, view["entry"].id)
        return view

    async def _preview(self, visit: Visit) -> View:
        query, search = visit.query, Search.of(visit.query)
        picked = [number(each, "an entry's id") for each in query.getall("pick", [])]
        wanted, after = search.as_filter(now=time.time()), cursor(query, "after") or 0
        plan = await asyncio.to_thread(
            self._entries.plan, query.get("action", ""), picked, wanted, after=after
        )
        return {"plan": plan, "search": search, "picked": picked, "most": MOST, "refreshes": False}

    async def _recovery(self, visit: Visit) -> View:
        job = self._recoverer.job(visit.query.get("job", ""))
        return {"job": job, "rows": ROWS, "refreshes": job.is_running}

    # Acting

    async def _recover(self, visit: Visit, form: Form) -> web.Response:
        """Leads to the page of a preview, or of its result. Only a form can carry one out."""
        if visit.name == "check":
            job = self._recoverer.preview(RESTORE, Target())
        elif form:
            job = self._recoverer.carry_out(form.get("job", ""), has_word=bool(form.get("word")))
        else:
            job = self._recoverer.preview(visit.name, Target.of(visit.query))
        return rendering.redirect(f"{ROOT}recovery?job={(await job.awaited()).value.token}")

    async def _act(self, verb: str, form: Form) -> web.Response:
        mark = hashlib.sha256(repr([verb, *form.items()]).encode()).hexdigest()[:32]
        job = self._actions.get(mark)
        if job is None or job.error:
            job = self._actions.start(mark, _GOES_ON, partial(self._carry_out, verb, form))
        if error := (await job.awaited()).error:
            raise error
        back = _own_path(form.get("back"))
        return rendering.redirect(f"{back}{'&' if '?' in back else '?'}done={mark}")

    async def _carry_out(self, verb: str, form: Form, job: Job[Notice]) -> None:
        entries, ticks = self._entries, self._page.ticks
        if verb in ("pause", "resume"):
            notice = await asyncio.to_thread(entries.set_paused, verb == "pause")
        elif verb in ("backfill", "census"):
            notice = await (ticks.backfill(form) if verb == "backfill" else ticks.census(form))
        else:
            shown, reason, key = form.getall("entry", []), form.get("reason", ""), form.get("key", "").strip()
            notice = await asyncio.to_thread(entries.carry_out, verb, shown, reason=reason, key=key)
        log.info("console.acted", action=verb, outcome=f"{notice.text}.")
        job.value = notice._replace(more=form.get("more") and _own_path(form["more"]))

    def _outcome(self, request: web.Request) -> Notice | None:
        """Of the action that led to this page."""
        if not (job := self._actions.get(request.query.get("done"))):
            return None
        return Notice(str(job.error).removesuffix("."), "warn") if job.error else job.value


def _is_ours(request: web.Request, form: Form, session: Session) -> bool:
    offered = form.get("form_token", "").encode()
    is_from_here = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    return is_from_here and hmac.compare_digest(offered, session.form_token.encode())


def _own_path(target: str | None) -> str:
    is_ours = target and target.startswith(ROOT) and target.isascii() and target.isprintable()
    return target if target and is_ours else ROOT
