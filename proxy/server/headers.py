"""Which headers cross the proxy, and which `Host` it answers to."""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from outbox.entry import Headers
from proxy.duckbrain.body import JSON_TYPE as JSON_TYPE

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
