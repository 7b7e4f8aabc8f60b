"""Answers the requests for the page, and for the status as JSON."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

import jinja2
from aiohttp import web
from markupsafe import Markup

from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.store import Outbox
from proxy.health import words
from proxy.notify.monitor import Monitor
from proxy.server import answers
from proxy.server.page import views
from proxy.server.page.gate import CHALLENGE, Gate

ROOT = "/_proxy/"

_HERE = Path(__file__).parent
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATUS = "status"
_ENTRY = re.compile(r"entries/([0-9]{1,18})")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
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


def _shown(text: str, most: int = 300, keep: str = "") -> str:
    """Autoescape deals with markup. This deals with length, and with characters that hide or reorder text."""
    return words.printable(text[:most], keep=keep) + "\N{HORIZONTAL ELLIPSIS}" * (len(text) > most)


def _prose(text: str) -> Markup:
    """The proxy's own words, in which backquotes mark a command."""
    parts = enumerate(_shown(text, 4000).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"root": ROOT, "legend": views.LEGEND}
    environment.filters |= {
        "age": words.age,
        "body_text": words.body_text,
        "duration": words.duration,
        "number": "{:,}".format,
        "prose": _prose,
        "quoted": partial(quote, safe=""),
        "shown": _shown,
        "utc": lambda at: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at)),
    }
    return environment


class Page:
    def __init__(self, outbox: Outbox, gate: Gate, monitor: Monitor | None = None) -> None:
        self._monitor = monitor
        self._outbox = outbox
        self._gate = gate
        self._templates = _templates()
        self._static = {name: (_HERE / "static" / name).read_bytes() for name in _STATIC}

    async def __call__(self, request: web.BaseRequest, path: str) -> web.Response | None:
        """None if `path` is none of the page's."""
        response = await self._answer(request, path) if request.method in ("GET", "HEAD") else None
        if response is not None:
            response.headers.update(_HEADERS)
        return response

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response | None:
        if f"{path}/" == ROOT:
            # Asked for the token here, a browser would go on to offer it on every route of DuckBrain's.
            return web.Response(status=308, headers={"Location": ROOT})
        name = path.removeprefix(ROOT)
        if name in _STATIC:
            return web.Response(body=self._static[name], content_type=_STATIC[name], charset="utf-8")
        if (route := self._route(request, name)) is None:
            return None
        if not self._gate.admits(request):
            return self._refusal(as_json=name == _STATUS)

        template, query = route
        try:
            view = await self._outbox.read(query)
        except OutboxError as error:
            if name == _STATUS:
                return answers.outbox_unavailable(str(error))
            return self._notice(503, "The outbox cannot be read", str(error))
        if name == _STATUS:
            return web.json_response(view)
        if view is None:
            why = "Finished entries are pruned in time." if template == "entry" else "It is not watched."
            return self._notice(404, f"There is no such {template}", why)
        return self._render(200, template, view)

    def _route(
        self, request: web.BaseRequest, name: str
    ) -> tuple[str, Callable[[Queries], views.View | None]] | None:
        if name in ("", _STATUS):
            view = views.status if name else views.overview
            by = self._monitor.diagnosis() if self._monitor else None
            return name or "overview", partial(view, outbox=self._outbox.path, by=by)
        if name == "project":
            return "project", partial(views.project, namespace=request.query.get("namespace", ""))
        if match := _ENTRY.fullmatch(name):
            return "entry", partial(views.entry, entry_id=int(match[1]), with_content=self._gate.has_token)
        return None

    def _refusal(self, *, as_json: bool) -> web.Response:
        status, code, title, text = _NEEDS_TOKEN if self._gate.has_token else _NOT_LOCAL
        response = answers.error(status, code, text) if as_json else self._notice(status, title, text)
        if self._gate.has_token:
            response.headers["WWW-Authenticate"] = CHALLENGE
        return response

    def _notice(self, status: int, title: str, text: str) -> web.Response:
        return self._render(status, "notice", {"title": title, "text": text})

    def _render(self, status: int, template: str, view: views.View) -> web.Response:
        html = self._templates.get_template(f"{template}.html").render(
            view, now=time.time(), refreshes=status in (200, 503)
        )
        return web.Response(status=status, text=html, content_type="text/html")
