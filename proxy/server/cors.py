"""What a page in a browser may do.

DuckBrain lets any page read its answers, so a page must be able to read those given in its place. Only
`/mcp` is closed to other sites, as MCP's specification requires.
"""

from collections.abc import Container, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from proxy.server.headers import is_loopback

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
