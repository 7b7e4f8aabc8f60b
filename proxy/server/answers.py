"""The proxy's own answers. Errors have DuckBrain's shape, so that callers need no second parser."""

import ipaddress
import json
import math
import re
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from outbox.entry import Code, Entry, Headers, State, code_of
from proxy.duckbrain.results import OUTCOME_UNKNOWN
from proxy.engine.interface import THROTTLED, Outcome, Refused

# Which headers cross the proxy, and which `Host` it answers to.

_HOP_BY_HOP = frozenset(
    "connection keep-alive proxy-authenticate proxy-authorization proxy-connection "  # noqa: SIM905
    "te trailer transfer-encoding upgrade".split()
)
# These describe a body, so they do not hold for a part of it or for one that replaces it.
OF_THE_BODY = ("content-encoding", "content-length", "content-type")
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*+)"')
_CREDENTIALS = {name.lower(): name for name in ("Authorization", "X-API-Key")}
# A write's headers are stored in the clear, so only those go along that cannot hold a secret.
_RECORDED = {
    name.lower(): name
    for name in (
        "Accept",
        "Content-Encoding",
        "Content-Type",
        "Mcp-Method",
        "Mcp-Name",
        "MCP-Protocol-Version",
        "Traceparent",
        "User-Agent",
        "Via",
        "X-Request-Id",
    )
}


def end_to_end(headers: Iterable[tuple[str, str]], *, without: Iterable[str] = ()) -> Headers:
    """Less the hop-by-hop headers, those that `Connection` names, and the lower-case names in `without`."""
    pairs = tuple(headers)
    dropped = {*_HOP_BY_HOP, *without}
    for name, value in pairs:
        if name.lower() == "connection":
            dropped.update(map(str.strip, value.lower().split(",")))
    return tuple([pair for pair in pairs if pair[0].lower() not in dropped])


def one_spelling(headers: Headers) -> Headers:
    """Each name as it was first spelled. Given `Via` and `via`, aiohttp's client sends only the last."""
    spellings = {"via": "Via"}  # as the client spells the one that it adds
    return tuple((spellings.setdefault(name.lower(), name), value) for name, value in headers)


def _only(headers: Iterable[tuple[str, str]], names: Mapping[str, str]) -> Headers:
    """In one order and spelling, so that equal credentials have equal HMACs."""
    found = [(names[lower], value) for name, value in headers if (lower := name.lower()) in names]
    return tuple(sorted(found, key=lambda pair: pair[0].lower()))


def credential_in(headers: Iterable[tuple[str, str]]) -> Headers:
    return _only(headers, _CREDENTIALS)


def recorded_of(headers: Iterable[tuple[str, str]]) -> Headers:
    return _only(headers, _RECORDED)


def idempotency_key(value: str | None) -> str | None:
    """The draft standard spells the key as a quoted string, and most callers send it bare."""
    quoted = _QUOTED.fullmatch(value or "")
    return re.sub(r"\\(.)", r"\1", quoted[1]) if quoted else value


def host_name(host: str) -> str:
    """A `Host` value without its port, brackets or letter case."""
    name, colon, port = host.lower().rpartition(":")
    has_port = colon and (port.isdigit() or not port) and (":" not in name or name.endswith("]"))
    bare = name if has_port else host.lower()
    return bare.removeprefix("[").removesuffix("]")


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return name in ("localhost", "127.0.0.1") or ipaddress.ip_address(name).is_loopback
    return False


# The proxy's own answers. Errors have DuckBrain's shape, so that callers need no second parser.


def json_answer(status: int, body: Mapping[str, object]) -> web.Response:
    return web.Response(status=status, text=json.dumps(body), content_type="application/json")


def body_of(response: web.Response) -> bytes:
    return response.body if isinstance(response.body, bytes) else b""


class OwnError(web.Response):
    """Made by the proxy, not by DuckBrain."""

    def __init__(self, status: int, fields: Mapping[str, object]) -> None:
        super().__init__(status=status, text=json.dumps(fields), content_type="application/json")
        self.fields = fields


def error(
    status: int, code: str, message: str, *, entry: Entry | None = None, retry_after: float | None = None
) -> OwnError:
    about = {
        "id": entry and entry.id,
        "state": entry and entry.state,
        "cause": entry.cause if entry else message,
    }
    response = OwnError(status, {"error": message, "code": code, "outbox": about})
    response.headers.extend(_entry_headers(entry) if entry else ())
    if retry_after is not None:
        response.headers["Retry-After"] = str(max(math.ceil(retry_after), 1))
    return response


def outbox_unavailable(message: str) -> web.Response:
    return error(503, "OUTBOX_UNAVAILABLE", message, retry_after=5)


def proxy_loop(entry: Entry | None = None) -> web.Response:
    return error(
        508,
        "PROXY_LOOP",
        "the proxy's upstream is the proxy itself; point --upstream at DuckBrain",
        entry=entry,
    )


def not_carried_out(message: str, cause: str | None, entry: Entry | None = None) -> web.Response:
    """For a replace or a remove. It fails as a request that passes through would."""
    status = 429 if code_of(cause) is Code.THROTTLED else 502
    code = OUTCOME_UNKNOWN if entry and entry.first_sent_at is not None else "UPSTREAM_UNAVAILABLE"
    return error(status, code, message, entry=entry, retry_after=5)


def refused(refusal: Refused) -> OwnError:
    return error(refusal.status, refusal.code, str(refusal), entry=refusal.entry)


def about_write(outcome: Outcome) -> web.Response:
    """Never a 2xx unless the entry is confirmed, and so never 202: callers take any 2xx for stored."""
    response = _about_entry(outcome)
    if outcome.warning:
        response.headers["Outbox-Warning"] = outcome.warning
    return response


def _about_entry(outcome: Outcome) -> web.Response:
    entry, answer = outcome.entry, outcome.answer
    if answer:
        headers = end_to_end(
            answer.headers, without=("content-length", "outbox-id", "outbox-state", "outbox-cause-code")
        )
        return web.Response(
            status=answer.status, headers=(*headers, *_entry_headers(entry)), body=answer.body
        )
    if entry.state is State.REJECTED and entry.if_absent:
        return error(412, "PRECONDITION_FAILED", f"not written: {entry.cause}", entry=entry)
    if entry.cause_code is Code.NOT_CARRIED_OUT:
        return not_carried_out(str(entry.cause), THROTTLED if outcome.throttled else None, entry)
    if entry.cause_code is Code.OBSOLETE:
        return error(404, "NOT_FOUND", f"not written: {entry.cause}", entry=entry)
    if outcome.looped:
        return proxy_loop(entry)
    onward = "it will wait" if entry.cause_code is Code.PAUSED else "the proxy goes on delivering it"
    if entry.removes:
        onward = "it may or may not take effect; send it again to learn which"
    fate = onward if entry.is_open else f"it is {entry.state}"
    return error(
        429 if outcome.throttled else 503,
        "WRITE_UNCONFIRMED",
        f"the write is recorded as entry {entry.id} but not confirmed, and {fate}: {entry.cause}",
        entry=entry,
        retry_after=outcome.retry_after,
    )


def _entry_headers(entry: Entry) -> Headers:
    code = (("Outbox-Cause-Code", entry.cause_code.value),) if entry.cause_code else ()
    return (("Outbox-Id", str(entry.id)), ("Outbox-State", entry.state.value), *code)


# What a page in a browser may do.
#
# DuckBrain lets any page read its answers, so a page must be able to read those given in its place. Only
# `/mcp` is closed to other sites, as MCP's specification requires.

# November's lists, which include August's.
_AS_DUCKBRAIN = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE, OPTIONS",
    "Access-Control-Allow-Headers": "Content-Type, Authorization, X-API-Key, Last-Event-ID, Accept",
}
# DuckBrain checks the host and the credential before it adds them.
_CLOSED = (401, 403)


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def foreign_origin(request: web.BaseRequest, allowed_hosts: Container[str]) -> str | None:
    """The request's `Origin`, unless its host is loopback or allowed. Only browsers send one."""
    for origin in request.headers.getall("Origin", ()):
        name = ""  # a file or a sandboxed frame says "null"
        with suppress(ValueError):
            name = urlsplit(origin).hostname or ""
        if not (is_loopback(name) or name in allowed_hosts):
            return origin or "null"
    return None


def missing_from(response: web.StreamResponse, request: web.BaseRequest) -> Mapping[str, str]:
    """For an answer that the proxy has made, or put together from DuckBrain's."""
    is_own_route = f"{request.path}/".startswith("/_proxy/")
    is_decided = response.status in _CLOSED or "Access-Control-Allow-Origin" in response.headers
    return {} if is_own_route or is_decided else _AS_DUCKBRAIN
