"""DuckBrain lets any page read its answers, so a page must be able to read those given in its place."""

from collections.abc import Mapping

from aiohttp import web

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


def missing_from(response: web.StreamResponse, request: web.BaseRequest) -> Mapping[str, str]:
    """For an answer that the proxy has made, or put together from DuckBrain's."""
    is_own_route = f"{request.path}/".startswith("/_proxy/")
    is_decided = response.status in _CLOSED or "Access-Control-Allow-Origin" in response.headers
    return {} if is_own_route or is_decided else _AS_DUCKBRAIN
