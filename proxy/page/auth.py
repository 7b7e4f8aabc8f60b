"""Who may see the page: whoever has the admin token or, if there is none, whoever is on this machine.

Being on this machine is not signing in. So it shows names only if DuckBrain would show them too.
"""

import base64
import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from proxy.duckbrain.address import is_loopback
from proxy.page.links import Signer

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
    def __init__(self, token: str | None, is_keyless: Callable[[], Awaitable[bool]]) -> None:
        """`is_keyless` tells whether DuckBrain is known to serve anyone."""
        self._is_keyless = is_keyless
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

    async def shows_names(self, request: web.BaseRequest) -> bool:
        """Whether this request may get more than counts and codes, on the proxy's own port."""
        return self.sees_token_in(request) or await self._is_keyless()


def counts_and_codes(status: dict[str, Any]) -> dict[str, Any]:
    """Of `status --json`. It names what stays, so that a new member is withheld until it is added here."""

    def codes(findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"code": each["code"], "severity": each["severity"]} for each in findings]

    return {
        # `init` asks a proxy for its upstream.
        **{name: status[name] for name in ("ok", "running", "paused", "upstream", "counts")},
        "problems": codes(status["problems"]),
        "warnings": [each["code"] for each in status["findings"] if each["severity"] == "warning"],
        "findings": codes(status["findings"]),
        "restricted": True,
    }


def has_console_cookie(request: web.BaseRequest) -> bool:
    """A browser sends it only below the page's root, which is never passed on. Another client might not."""
    return any(COOKIE in value for value in request.headers.getall("Cookie", ()))


# Who is signed in to the console. It is all in memory, so a restart signs everyone out.

LIFE = 12 * 3600
_MOST = 100


@dataclass
class Session:
    ends_at: float
    # Each form has it. No other origin can read it, whereas a browser sends the cookie for any on this host.
    form_token: str = field(default_factory=secrets.token_urlsafe)


class Sessions:
    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self._spent: set[str] = set()
        self._open: dict[str, Session] = {}

    def is_good(self, ticket: str) -> bool:
        return self._signer.expiry(ticket) > time.monotonic() and ticket not in self._spent

    def spend(self, ticket: str) -> None:
        self._spent = {each for each in self._spent if self._signer.expiry(each) > time.monotonic()} | {
            ticket
        }

    def begin(self) -> str:
        """Gives the value of its cookie."""
        if len(self._open) >= _MOST:
            self.end(next(iter(self._open)))
        cookie = secrets.token_urlsafe()
        self._open[cookie] = Session(time.monotonic() + LIFE)
        return cookie

    def find(self, cookie: str) -> Session | None:
        session = self._open.get(cookie)
        return session if session and session.ends_at > time.monotonic() else None

    def end(self, cookie: str) -> None:
        self._open.pop(cookie, None)
