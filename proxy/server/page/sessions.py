"""Who is signed in to the console. It is all in memory, so a restart signs everyone out."""

import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.server.page.links import Signer

LIFE = 12 * 3600
_MOST = 100


class Outcome(NamedTuple):
    """What an action came to, for the next page to say."""

    text: str
    is_whole: bool = True
    # Entry ids, each with the reason why it was left.
    left: tuple[tuple[int, str], ...] = ()
    # The preview of the matches that come after those acted on.
    more: str | None = None


@dataclass
class Session:
    ends_at: float
    # Each form has it. No other origin can read it, whereas a browser sends the cookie for any on this host.
    form_token: str = field(default_factory=secrets.token_urlsafe)
    outcome: Outcome | None = None


class Sessions:
    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self._spent: dict[str, int] = {}
        self._open: dict[str, Session] = {}

    def spend(self, ticket: str) -> bool:
        """Whether the ticket of a link is good. It is so only once."""
        now, expiry = time.monotonic(), self._signer.expiry(ticket)
        if expiry <= now or ticket in self._spent:
            return False
        self._spent = {each: until for each, until in self._spent.items() if until > now} | {ticket: expiry}
        return True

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
