"""What a reply from DuckBrain means. No I/O."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from proxy.duckbrain.pieces import loads_in_pieces
from proxy.duckbrain.write import BODY_LIMIT, Write, header, well_formed

_LONGEST_RETRY_AFTER = 600.0
# Shorter text is hidden only as a whole word, or it would match inside DuckBrain's own words.
_SHORTEST_UNMISTAKABLE = 8
WROTE_NOTHING = ("SERIALIZER_QUEUE_FULL", "SERIALIZER_LOCKED", "SERVER_SHUTTING_DOWN")
# MCP gives these inside a 200.
_OF_A_CREDENTIAL = ("FORBIDDEN", "NAMESPACE_SCOPE", "ROLE", "TABLE_GRANT", "TOKEN_EXPIRED")
PERMANENT = ("Invalid input:", "Memory validation failed:")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: tuple[tuple[str, str], ...]
    body: bytes
    # When its head arrived, on the proxy's clock.
    at: float = 0.0

    @cached_property
    def json(self) -> Any:
        """The parsed body, or None."""
        try:
            return loads_in_pieces(self.body)
        except orjson.JSONDecodeError:
            pass
        try:  # orjson refuses a whole listing over one lone surrogate
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None

    def member(self, name: str) -> Any:
        return self.json.get(name) if isinstance(self.json, dict) else None

    def text(self, name: str) -> str:
        value = self.member(name)
        return well_formed(value) if isinstance(value, str) else ""

    def number(self, header_name: str) -> float | None:
        try:
            value = float(header(self.headers, header_name))
        except ValueError:
            return None
        return value if math.isfinite(value) and value >= 0 else None

    def _time(self, header_name: str) -> float | None:
        try:
            moment = parsedate_to_datetime(header(self.headers, header_name))
        except (ValueError, OverflowError):
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    @property
    def date(self) -> float:
        """When DuckBrain answered, on its own clock."""
        return self._time("date") or self.at

    @property
    def retry_after(self) -> float | None:
        seconds = self.number("retry-after")
        if seconds is None and (moment := self._time("retry-after")):
            seconds = max(moment - self.date, 0)
        return None if seconds is None else min(seconds, _LONGEST_RETRY_AFTER)

    @property
    def is_limit_half_used(self) -> bool:
        """Whether less than half of DuckBrain's rate limit is left. Checks leave that half to the callers."""
        limit, left = self.number("x-ratelimit-limit"), self.number("x-ratelimit-remaining")
        return limit is not None and left is not None and left < limit / 2

    @property
    def is_from_duckbrain(self) -> bool:
        """Whether DuckBrain itself has finished with the request, rather than a gateway given up on it."""
        return self.status not in (502, 504) and isinstance(self.json, dict)

    @property
    def refuses_host(self) -> bool:
        return self.status == 403 and (
            self.text("code") == "HOST_NOT_ALLOWED"
            or re.search(r"invalid host|host (is )?not allowed", self.text("error"), re.IGNORECASE)
            is not None
        )

    @property
    def refuses_credential(self) -> bool:
        return (self.status in (401, 403) and not self.refuses_host) or self.text("code") in _OF_A_CREDENTIAL

    @property
    def is_loop(self) -> bool:
        return self.status == 508 and self.text("code") == "PROXY_LOOP"

    @property
    def lacks_namespace(self) -> bool:
        """August says so with a 500, November with the same 404 and code as for a missing record."""
        said = re.match(r"Namespace '.*' does not exist", self.text("error"))
        return self.status in (404, 500) and said is not None

    def summary(self, *, hide: Iterable[str] = ()) -> str:
        """A line for a cause or a log. `hide` is text that must not get there if the error echoes it."""
        if self.is_loop:
            return "508, the upstream is this proxy itself; point --upstream at DuckBrain"
        if self.refuses_host:
            return "403, it does not accept the Host header; set --upstream-host localhost"
        said = ": ".join(filter(None, (self.text("code"), self.text("error"))))
        for text in filter(None, hide):
            if len(text) >= _SHORTEST_UNMISTAKABLE:
                said = said.replace(text, "[hidden]")
            else:
                said = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "[hidden]", said)
        first_line = said.partition("\n")[0]
        return f"{self.status} {first_line[:200]}".strip()


class Meaning(Enum):
    """What the reply to a POST says about the write."""

    ACCEPTED = auto()  # it has an id; that is a claim, not a proof
    UNWRITTEN = auto()  # nothing was stored, and a later try may work
    REFUSED = auto()  # nothing was stored, and the same request never will be
    UNKNOWN = auto()


class Ruling(NamedTuple):
    """The reply to a write, in terms that hold for REST and MCP alike."""

    meaning: Meaning
    # What the caller is given, if the write is refused or once it is confirmed.
    answer: Reply
    # The reply in REST's shape, for causes and back-off.
    said: Reply
    memory_id: str | None = None
    # Where it went, if the reply says.
    namespace: str = ""


def as_id(value: object) -> str | None:
    if type(value) is str and value.isascii():  # the usual case, met for each row of a listing
        return value or None
    return well_formed(str(value)) if type(value) in (str, int) and value != "" else None


def ruling_on_post(reply: Reply, write: Write) -> Ruling:
    meaning = meaning_of_post(reply, body_size=len(write.plain))
    if meaning is not Meaning.ACCEPTED:
        return Ruling(meaning, reply, reply)
    return Ruling(meaning, reply, reply, as_id(reply.member("id")), reply.text("namespace"))


def meaning_of_post(reply: Reply, *, body_size: int) -> Meaning:
    status, code = reply.status, reply.text("code")
    if 200 <= status < 300:
        return Meaning.ACCEPTED if as_id(reply.member("id")) else Meaning.UNKNOWN
    if status == 429 or (status == 503 and code in WROTE_NOTHING) or reply.refuses_host or reply.is_loop:
        return Meaning.UNWRITTEN
    if 400 <= status < 500:
        return Meaning.REFUSED
    if status == 500 and not code and reply.text("error").startswith(PERMANENT):
        return Meaning.REFUSED
    # The generic 500 is also what a fault after the append gives, so only the size can tell the two apart.
    if status == 500 and reply.text("error") == "Internal server error" and body_size > BODY_LIMIT:
        return Meaning.REFUSED
    return Meaning.UNKNOWN
