"""Turns a view into an answer. Whatever a caller, a ledger or DuckBrain wrote stays text."""

import json
import re
import time
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import jinja2
from aiohttp import web
from markupsafe import Markup

from proxy import text as words
from proxy.page.links import ROOT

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
_FOR_A_STRANGER = {"is_admitted": False, "refreshes": False, "outcome": None, "back": None}
_FOR_A_TERMINAL = re.compile(
    r"`(?P<command>[A-Za-z\[][^`]*)(?:`|(?<=\N{HORIZONTAL ELLIPSIS})$)"
    r"|(?:add|use) (?P<of_apply>--force|--create-namespace)\b"
    r"|(?P<verb>(?:give|set) (?:a )?)?(?<![\w/-])--(?P<flag>[a-z-]+)(?![\w=-])"
    r"(?: (?:(?P<value>'[^']*'|/[^\s,;]*|(?:time|localhost)\b)|(?P<number>[0-9]+\b)))?"
)
# Each status of a tick: its sign, which is enough without the colour, and its meaning.
LEGEND = {
    "present": ("", "narrated under a key that counts"),
    "missing": ("!", "a gap: nothing under a key that counts"),
    "misfiled": ("?", "a gap: narrated under a key that does not count"),
    "queued": ("Q", "in the outbox"),
    "in_flight": ("\N{RIGHTWARDS ARROW}", "the last tick, perhaps still running"),
    "duplicated": ("D", "several records under one key"),
    "store_only": ("S", "on disk, but not served"),
    "deleted": ("\N{MULTIPLICATION SIGN}", "its record was deleted"),
    "orphan": ("O", "a record, but no board events"),
    "never_ran": ("\N{EN DASH}", "no board events"),
}
_MEANINGS = {
    "pending": "recorded, and not in DuckBrain yet",
    "unknown": "sent, with no clear reply so far",
    "posted": "accepted, and being read back",
    "confirmed": "read back from DuckBrain",
    "rejected": "refused by DuckBrain or the proxy",
    "parked": "stuck until an operator decides",
    "discarded": "given up by an operator",
    # What can befall the record of a confirmed entry.
    "lost": "confirmed, but DuckBrain has lost its record since",
    "unclear": "confirmed, but DuckBrain no longer serves its record",
    "came_back": "its record was deleted, and is served again",
    "stale": "confirmed, but an earlier write to its key has landed since",
    "written_off": "its record is gone, and that was accepted",
    "restored": "its record was missing, and is back",
}


class ConfigKey(NamedTuple):
    """A key of the config file, which the page shows in place of the flag of that name."""

    name: str
    is_list: bool
    # Whether advice to set it is about one project.
    is_of_project: bool


ConfigKeys = tuple[ConfigKey, ...]


def static(name: str) -> web.Response | None:
    if name not in _STATIC:
        return None
    return web.Response(body=_file(name), content_type=_STATIC[name], charset="utf-8")


def html(keys: ConfigKeys, status: int, template: str, view: dict[str, Any]) -> web.Response:
    text = _templates(keys).get_template(f"{template}.html").render(_FOR_A_STRANGER | view, now=time.time())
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


def _prose(keys: ConfigKeys, text: str, most: int = 4000) -> Markup:
    """The proxy's own words. They were written for a terminal, where backquotes mark a command."""
    pieces, at, text = list[str](), 0, _shown(text, most)
    for found in _FOR_A_TERMINAL.finditer(text):
        pieces += [text[at : found.start()], _for_a_page(keys, found)]
        at = found.end()
    return Markup().join([*pieces, text[at:]])


def _for_a_page(keys: ConfigKeys, found: re.Match[str]) -> str:
    """A reader of the page can give no flag. They can edit the config file, or run a command."""
    if found["of_apply"]:
        return Markup("run <code>duckbrain-proxy reconcile --apply {}</code>").format(found["of_apply"])
    if found["command"]:
        return Markup("<code>{}</code>").format(found["command"])
    name = found["flag"].replace("-", "_")
    if not (key := next((each for each in keys if each.name == name), None)):
        return found[0]  # such as one of DuckBrain's
    value = (found["value"] or found["number"] or "").strip("'")
    if value and not found["number"]:
        value = json.dumps([value] if key.is_list else value, ensure_ascii=False)
    verb = "give its [[project]] " if found["verb"] and key.is_of_project else found["verb"] or ""
    return Markup("{}<code>{}</code>").format(verb, f"{name} = {value}" if value else name)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _lapse(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.2g}ms" if seconds < 0.01 else f"{seconds * 1000:.0f}ms"
    return f"{seconds:.2g}s" if seconds < 10 else words.duration(seconds)


def _utc(at: float, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return time.strftime(form, time.gmtime(at))


def _url(path: str, **query: Any) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{ROOT}{path}{'?' * bool(given)}{urlencode(given, doseq=True, safe='/:,')}"


@cache
def _templates(keys: ConfigKeys) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"root": ROOT, "url": _url, "legend": LEGEND, "meanings": _MEANINGS}
    environment.filters |= {
        "age": words.age,
        "count_of": words.count_of,
        "counted": words.counted,
        "duration": words.duration,
        "lapse": _lapse,
        "number": "{:,.0f}".format,
        "prose": partial(_prose, keys),
        "quoted": partial(quote, safe=""),
        "sentence": _sentence,
        "shown": _shown,
        "spaced": lambda name: name.replace("_", " "),
        "utc": _utc,
    }
    return environment
