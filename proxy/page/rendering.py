"""Turns a view into an answer. Whatever a caller, a ledger or DuckBrain wrote stays text."""

import time
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from aiohttp import web
from markupsafe import Markup

from proxy import text as words
from proxy.page import views
from proxy.page.links import ROOT
from proxy.page.views import query_string

_HERE = Path(__file__).parent
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_FOR_A_STRANGER = {"is_admitted": False, "refreshes": False, "outcome": None}


def static(name: str) -> web.Response | None:
    if name not in _STATIC:
        return None
    return web.Response(body=_file(name), content_type=_STATIC[name], charset="utf-8")


def html(status: int, template: str, view: views.View) -> web.Response:
    text = _templates().get_template(f"{template}.html").render(_FOR_A_STRANGER | view, now=time.time())
    return web.Response(status=status, text=text, content_type="text/html")


def redirect(target: str) -> web.Response:
    return web.Response(status=303, headers={"Location": target})


@cache
def _file(name: str) -> bytes:
    return (_HERE / "static" / name).read_bytes()


def _shown(text: str, most: int = 300, keep: str = "") -> str:
    """Autoescape deals with markup. This deals with length, and with characters that control or reorder."""
    if "\n" in keep:
        text = text.replace("\r\n", "\n")
    return words.printable(text[:most], keep=keep) + "\N{HORIZONTAL ELLIPSIS}" * (len(text) > most)


def _prose(text: str) -> Markup:
    """The proxy's own words, in which backquotes mark a command."""
    parts = enumerate(_shown(text, 4000).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _lapse(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.2g}ms" if seconds < 0.01 else f"{seconds * 1000:.0f}ms"
    return f"{seconds:.2g}s" if seconds < 10 else words.duration(seconds)


def _utc(at: float, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return time.strftime(form, time.gmtime(at))


def _url(path: str, **query: Any) -> str:
    return f"{ROOT}{path}{query_string(query)}"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "root": ROOT,
        "url": _url,
        "legend": views.LEGEND,
        "meanings": views.MEANINGS | views.CONDITIONS,
    }
    environment.filters |= {
        "age": words.age,
        "count_of": words.count_of,
        "counted": words.counted,
        "duration": words.duration,
        "lapse": _lapse,
        "number": "{:,.0f}".format,
        "prose": _prose,
        "quoted": partial(quote, safe=""),
        "sentence": _sentence,
        "shown": _shown,
        "spaced": lambda name: name.replace("_", " "),
        "utc": _utc,
    }
    return environment
