"""Who may see the page: whoever has the admin token or, if there is none, whoever is on this machine."""

import base64
import hashlib
import hmac
from contextlib import suppress

from aiohttp import web

from proxy.server.headers import is_loopback

# A browser offers what it was given only below the path that asked, and to no other realm.
CHALLENGE = 'Basic realm="duckbrain-proxy page", charset="UTF-8"'
# Begins the name of the console's cookie.
COOKIE = "duckbrain_proxy_console_"
_FORWARDED = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def _digest(secret: bytes) -> bytes:
    """Of one length, so that a comparison does not give away the token's."""
    return hashlib.sha256(secret).digest()


def _offered(authorization: str) -> bytes:
    scheme, _, rest = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return rest.strip().encode(errors="surrogateescape")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(rest).partition(b":")[2]
    return b""


class Gate:
    def __init__(self, token: str | None) -> None:
        self._expected = _digest(token.encode()) if token else None

    @property
    def has_token(self) -> bool:
        return self._expected is not None

    def is_token(self, offered: bytes) -> bool:
        return self._expected is not None and hmac.compare_digest(_digest(offered), self._expected)

    def sees_token_in(self, request: web.BaseRequest) -> bool:
        values = request.headers.getall("Authorization", ())
        return self.has_token and any(self.is_token(_offered(value)) for value in values)

    def admits(self, request: web.BaseRequest) -> bool:
        if self.has_token:
            return self.sees_token_in(request)
        # Behind a reverse proxy on this machine, every peer looks like loopback.
        return is_loopback(request.remote or "") and not any(name in request.headers for name in _FORWARDED)


def has_console_cookie(request: web.BaseRequest) -> bool:
    """A browser sends it only below the page's root, which is never passed on. Another client might not."""
    return any(COOKIE in value for value in request.headers.getall("Cookie", ()))
