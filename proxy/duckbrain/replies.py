"""What DuckBrain answers, and what that means. No I/O.

What always holds:

- A write counts as unwritten or refused only if the reply shows that nothing was stored. All else is unknown.
- An id in a reply is a claim, and no proof. The proof is a `Record` that a read has served.
- An error is quoted only through `Reply.summary`, which blanks the credentials and content that it is given.
"""

import json
import math
import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from outbox.entry import Headers
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import BODY_LIMIT, DOMAINS, Write, header
from proxy.text import well_formed

_PIECE = 2**18
_HEAD = re.compile(rb'\{\s*"items"\s*:\s*\[')
# No string can hold a bare quote, so this stands between two objects. If they are nested within a record,
# the piece that ends there does not parse.
_SEAM = re.compile(rb'(?<=\}),\s*(?=\{\s*"id")')

# `Date` has whole seconds, and is stamped a moment before it arrives.
CLOCK_SLACK = 2.0
_LONGEST_RETRY_AFTER = 600.0
# Shorter text is hidden only as a whole word.
_SHORTEST_UNMISTAKABLE = 8
WROTE_NOTHING = ("SERIALIZER_QUEUE_FULL", "SERIALIZER_LOCKED", "SERVER_SHUTTING_DOWN")
# MCP gives these inside a 200.
_OF_A_CREDENTIAL = ("FORBIDDEN", "NAMESPACE_SCOPE", "ROLE", "TABLE_GRANT", "TOKEN_EXPIRED")
PERMANENT = ("Invalid input:", "Memory validation failed:")
# What DuckBrain says whatever it was sent. To blank a content such as "event" in these would garble the
# message, and would show by the gap what the content is.
_STOCK_PHRASES = re.compile(
    "|".join(
        (
            *WROTE_NOTHING,
            *_OF_A_CREDENTIAL,
            *PERMANENT,
            "VALIDATION_ERROR|INTERNAL_ERROR|INVALID_JSON|BLANK_CONTENT|(NAMESPACE_|ROUTE_)?NOT_FOUND",
            rf"(Must be|expected) one of(:? ?[,|]? ?\"?({'|'.join(DOMAINS)})\"?)+",
            "expected (string|record), received (string|number|boolean|array|object|null|undefined)",
            r"Key must be a filesystem-style path starting with /( \(e\.g\., /projects/mcp\))?",
            "Invalid (domain|option|UUID|ISO datetime|arguments for tool remember|JSON in request body)",
            "Missing required fields: key, domain, content|No update data provided|Input validation error",
            "Internal server error|Rate limit exceeded|Failed to (create|update|delete) memory",
            "Unauthorized: (API key required|Basic auth required|Invalid API key|Invalid credentials)",
            "Forbidden: (no access to namespace|this role may not write|may not write table 'memories')",
            "(Memory|Namespace)(?= ')|(?<=' )(not found|does not exist)|No partitions found in namespace",
            r"MCP error -32\d{3}",
        )
    )
)


class NoReply(Exception):
    """No complete reply came. Unless `sent` is false, DuckBrain may have acted on the request."""

    def __init__(self, cause: str, *, sent: bool, code: str = "no_reply") -> None:
        super().__init__(cause)
        # One of the outbox's cause codes.
        self.code = code
        self.sent = sent


class TooLarge(Exception):
    """The reply is over the bound that was set for it."""


def loads_in_pieces(body: bytes) -> Any:
    """What `orjson.loads` gives or raises, without scratch space of twice a long listing's size."""
    if len(body) <= _PIECE or not (head := _HEAD.match(body)):
        return orjson.loads(body)
    items, at = [], head.end()
    while seam := _SEAM.search(body, at + _PIECE):
        try:
            items += orjson.loads(b"[%s]" % body[at : seam.start()])
        except orjson.JSONDecodeError:
            break
        at = seam.end()
    listing = orjson.loads(head[0] + body[at:])
    if items and isinstance(listing["items"], list):
        listing["items"][:0] = items
    return listing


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
        first_line = _without(said, hide).partition("\n")[0]
        return f"{self.status} {first_line[:200]}".strip()


def secrets_in(credential: Headers) -> list[str]:
    """The parts of a credential that an error message might echo."""
    return [word for _, value in credential for word in value.split()[-1:]]


def _without(said: str, secrets: Iterable[str]) -> str:
    """A secret is blanked wherever it stands, unless that is wholly within one of DuckBrain's own phrases."""
    patterns = [
        re.escape(each) if len(each) >= _SHORTEST_UNMISTAKABLE else rf"(?<!\w){re.escape(each)}(?!\w)"
        for each in sorted(secrets, key=len, reverse=True)
        if each and each in said
    ]
    stock = [phrase.span() for phrase in _STOCK_PHRASES.finditer(said)]

    def blanked(found: re.Match[str]) -> str:
        is_stock = any(start <= found.start() and found.end() <= end for start, end in stock)
        return found[0] if is_stock else "[hidden]"

    return re.sub("|".join(patterns), blanked, said) if patterns else said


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


# A record as DuckBrain serves it, and how it relates to the write that may have made it.

# The shapes that DuckDB's JSON reader takes for a date or timestamp, a time of day, and a UUID.
_DATE = re.compile(
    r"\s*(epoch|-?infinity|\d+-\d+-\d+(\s+\d+:\d+:\d+(\.\d+|\s+[AP]M)?|T\d+:\d+:\d+Z)?)\s*",
    re.ASCII | re.IGNORECASE,
)
_TIME = re.compile(r"\s*(\d{1,9}):(\d\d?)(?::(\d\d?)(?:\.(\d*))?)?\s*", re.ASCII)
_UUID = re.compile(r"\{?(-*[0-9a-f]){32}-*\}?", re.IGNORECASE)


def time_of(timestamp: Any) -> float | None:
    """Stores mix `Z` with offsets, so their text does not compare."""
    try:
        moment = datetime.fromisoformat(timestamp)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (TypeError, ValueError, OverflowError):
        return None


class Record(NamedTuple):
    id: str
    key: str
    fields: dict[str, Any]

    @property
    def time(self) -> float | None:
        """When it was stored, on DuckBrain's clock."""
        return time_of(self.fields.get("timestamp"))

    def has_content(self, sent: str) -> bool:
        """Whether it holds `sent`, as far as a read can tell."""
        return self.fields.get("content") in _readings(sent)

    def holds(self, write: Write) -> bool:
        """November may serve a `remember` with its `content`, in place of its `embedding_text`."""
        if self.has_content(write.content):
            return True
        other = _members(write).get("content")
        return isinstance(other, str) and self.has_content(other)

    def could_be(self, write: Write, *, keeps_validity: bool = False) -> bool:
        """Attributes are not compared: what August serves for them depends on the other records."""
        return (
            self.key == write.key
            and self.fields.get("domain") == write.domain
            and (self.holds(write) or self._has_quoted(write.content))
            and (not keeps_validity or _validity(self.fields) == _validity(_members(write)))
        )

    def _has_quoted(self, sent: str) -> bool:
        """Once a tombstone holds a date as `{}`, August serves all of the namespace's content as JSON text.

        A caller can also send such text, so this counts only for a record of the time of the write.
        """
        served = self.fields.get("content")
        try:
            return isinstance(served, str) and served[:1] == served[-1:] == '"' and json.loads(served) == sent
        except ValueError:
            return False

    def as_created(self, write: Write) -> bytes:
        """The body of the 201 that `write` would have got, which echoes the request's fields."""
        try:
            attributes = orjson.loads(write.text).get("attributes") or {}
        except orjson.JSONDecodeError:  # 1e400, say
            attributes = self.fields.get("attributes", {})
        created = {**self.fields, "content": write.content, "attributes": attributes}
        return json.dumps(created, separators=(",", ":")).encode()


def _members(write: Write) -> dict[str, Any]:
    """A POST's body, or the arguments of a `remember`. A PUT has none that count: it drops the validity."""
    if write.operation != "create" or not write.text:
        return {}
    sent = as_object(json.loads(write.text, parse_int=float))
    return as_object(as_object(sent.get("params")).get("arguments")) if write.identity else sent


def _validity(members: dict[str, Any]) -> list[float | None]:
    names = (("valid_from", "validFrom"), ("valid_until", "validUntil"))
    return [time_of(members.get(name) or members.get(alias)) for name, alias in names]


def _readings(sent: str) -> Iterator[object]:
    """What DuckBrain may serve for `sent`.

    August guesses the column's type, so a namespace of only dates, times or UUIDs changes them.
    """
    yield sent
    # DuckDB's newer Node binding takes it for a byte order mark.
    yield sent.removeprefix("\ufeff")
    if _DATE.fullmatch(sent):
        yield {}
    elif time := _TIME.fullmatch(sent):
        *parts, fraction = time.groups("")
        whole = ":".join(f"{int(part or 0):02}" for part in parts)
        yield f"{whole}.{fraction[:6]}".rstrip("0").removesuffix(".")
    elif _UUID.fullmatch(sent):
        yield str(uuid.UUID(sent))


def parse_record(item: object) -> Record | None:
    """The live record in `item`, if it is one."""
    if not isinstance(item, dict) or is_tombstone(item):
        return None
    record_id, key = as_id(item.get("id")), item.get("key")
    return Record(record_id, key, item) if record_id and isinstance(key, str) else None


# The shapes of a listing: DuckBrain's own, and those of the simpler servers that stand in for it.

_MEMBERS = ("items", "memories", "results", "records", "data")
_LINKS = ("next", "nextOffset", "next_offset", "nextCursor", "next_cursor", "nextPageToken", "truncated")
# Where a server that says nothing of its limit is likely to have cut a listing off.
USUAL_LIMITS = frozenset({50, 100, 200, 250, 500, 1000, 5000, 10_000})


class ParsedListing(NamedTuple):
    items: list[Any]
    # None if the reply does not say.
    has_more: bool | None


def parse_listing(body: object, *, offset: int) -> ParsedListing | None:
    """None if `body` is no listing, or has rows that could be records and cannot be read as such."""
    envelope: dict[str, Any] = body if isinstance(body, dict) else {"items": body}
    items = next((envelope[name] for name in _MEMBERS if isinstance(envelope.get(name), list)), None)
    if items is None or envelope.get("error"):
        return None
    has_more = envelope.get("hasMore", envelope.get("has_more"))
    is_duckbrains = isinstance(has_more, bool) and "items" in envelope
    if not is_duckbrains and not all(parse_record(item) or is_tombstone(item) for item in items):
        return None
    if isinstance(has_more, bool):
        return ParsedListing(items, has_more)
    # These can only show that there is more: some servers give the page's own length as the total.
    totals = (envelope.get(name) for name in ("total", "count"))
    is_short = any(type(total) is int and total > offset + len(items) for total in totals)
    is_full = bool(items) and envelope.get("limit") == len(items)
    return ParsedListing(items, is_short or is_full or any(envelope.get(name) for name in _LINKS) or None)


def is_tombstone(item: object) -> bool:
    return isinstance(item, dict) and bool(item.get("isTombstone") or item.get("action") == "tombstone")
