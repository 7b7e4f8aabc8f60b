"""What goes into the stand-in and what comes out, as Node and Express see it, free of any HTTP library."""

import codecs
import json
import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn
from urllib.parse import parse_qs

import orjson

# JSON, numbers and times as a Node process sees them, where that differs from Python.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,300})")


def parse(text: str) -> Any:
    """`JSON.parse`: every number is a double, and a lone surrogate is let through."""
    return json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_no_constant)


def _number(literal: str) -> int | float | None:
    value = float(literal)
    if math.isinf(value):
        return None
    if value.is_integer() and abs(value) < 1e21:
        # JavaScript prints the shortest digits that identify the double and pads them with zeros.
        return int(Decimal(repr(value)))
    return value


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def stringify(value: Any) -> bytes:
    """`JSON.stringify`: compact UTF-8, with a lone surrogate written as its escape."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def truthy(value: Any) -> bool:
    return isinstance(value, list | dict) or bool(value)


def spread(value: Any) -> dict[str, Any]:
    """`{...value}`: a list or a string gives its items under their positions, and a scalar nothing."""
    if isinstance(value, list | str):
        return {str(position): item for position, item in enumerate(value)}
    return dict(value) if isinstance(value, dict) else {}


def type_name(value: Any) -> str:
    names = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def parse_int(text: str) -> int | None:
    """`parseInt`: the digits that the text starts with, or None for NaN."""
    match = _LEADING_INTEGER.match(text)
    return int(match[1]) if match else None


def iso_time(milliseconds: int) -> str:
    moment = _EPOCH + timedelta(milliseconds=milliseconds)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(text: Any) -> float | None:
    """Seconds since the epoch. Stores hold both `Z` and `+00:00`, so times don't sort as text."""
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


# Requests and responses.

# Express ignores case, and forgives one trailing slash at the mount point and another at the route.
MEMORIES = re.compile(r"/api/memories/{0,2}", re.IGNORECASE)
MCP = re.compile(r"/mcp/?", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    """Path and query, still percent-encoded."""
    headers: Mapping[str, str] = field(default_factory=lambda: {"Host": "localhost"})
    body: bytes = b""
    peer: str = "127.0.0.1"

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @cached_property
    def params(self) -> dict[str, list[str]]:
        return parse_qs(self.target.partition("?")[2], keep_blank_values=True)

    def param(self, name: str) -> str:
        """A query parameter, or "". Express makes an array of one given twice, which no route takes."""
        values = self.params.get(name, [""])
        if len(values) > 1:
            raise invalid_input("string", "array")
        return values[0]

    def header(self, name: str) -> str | None:
        wanted = name.lower()
        return next((value for given, value in self.headers.items() if given.lower() == wanted), None)


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    follows: str | None = None
    """For an event stream, the namespace whose events come after `body`."""

    @classmethod
    def of(cls, status: int, value: Any) -> "Response":
        return cls(status, stringify(value), {"Content-Type": "application/json; charset=utf-8"})

    def json(self) -> Any:
        return json.loads(self.body)


class ErrorReply(Exception):
    """Ends a request with an error in DuckBrain's shape. Many of them carry no code."""

    def __init__(self, status: int, error: str, code: str | None = None, **members: Any) -> None:
        super().__init__(error)
        self.response = Response.of(status, {"error": error, **({"code": code} if code else {}), **members})


def internal_error() -> ErrorReply:
    """The answer to anything uncaught, which includes several mistakes of the caller's."""
    return ErrorReply(500, "Internal server error", "INTERNAL_ERROR")


def invalid_input(expected: str, received: str) -> ErrorReply:
    """A wrong type is found below the HTTP layer, and so comes back as a 500."""
    return ErrorReply(500, f"Invalid input: Invalid input: expected {expected}, received {received}")


def not_found(what: str) -> ErrorReply:
    return ErrorReply(404, f"Memory '{what}' not found", "NOT_FOUND")


# Request bodies, as Express's JSON parser with its default options takes them.

MAX_BODY = 102_400

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_CHARSETS = {"utf-8", "utf-16", "utf-16le", "utf-16be", "utf-32", "utf-32le", "utf-32be"}


def decode(request: Request) -> Any:
    """The object or array that was sent; None if the parser would leave the request alone."""
    media_type, *parameters = (request.header("Content-Type") or "").lower().split(";")
    announced = request.header("Content-Length") or request.header("Transfer-Encoding")
    if media_type.strip() != "application/json" or not (announced or request.body):
        return None

    text = _text(_inflated(request), _charset(parameters))
    if not text:
        return {}
    try:
        value = parse(text)
    except ValueError:
        value = None
    if not isinstance(value, dict | list):
        raise ErrorReply(400, "Invalid JSON in request body", "INVALID_JSON")
    return value


def _charset(parameters: list[str]) -> str:
    pairs = (parameter.strip().partition("=") for parameter in parameters)
    charset = next((value.strip('"') for name, _, value in pairs if name == "charset"), "utf-8")
    if charset not in _CHARSETS:
        raise internal_error()
    return charset


def _inflated(request: Request) -> bytes:
    encoding = (request.header("Content-Encoding") or "identity").lower()
    raw = request.body
    if encoding in _WINDOW_BITS:
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            raw = inflater.decompress(raw, MAX_BODY + 1)
        except zlib.error:
            raise internal_error() from None
        if not inflater.eof:
            raise internal_error()
    elif encoding != "identity":
        raise internal_error()
    if len(raw) > MAX_BODY:
        raise internal_error()
    return raw


def _text(raw: bytes, charset: str) -> str:
    if charset == "utf-16" and not raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # JSON opens with an ASCII character, so its zero byte gives the byte order away.
        charset = "utf-16be" if raw.startswith(b"\0") else "utf-16le"
    return raw.decode(charset, errors="replace").removeprefix("\ufeff")


# Who may ask: API keys and the rate limit.


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What an API key may do. August has no grants: there, any known key may do anything."""

    name: str = "agent"
    namespaces: Collection[str] | None = None
    """None means all of them."""
    read: bool = True
    write: bool = True
    role: str = "writer"
    """An analyst may not write, whatever the table's grant says."""

    def check(self, namespace: str, *, writing: bool, by_tool: bool = False) -> None:
        """An MCP tool's refusal has a code for each reason. Those of REST share one, or have none."""
        if self.namespaces is not None and namespace not in self.namespaces:
            code = "NAMESPACE_SCOPE" if by_tool else None
            raise ErrorReply(403, f"Forbidden: no access to namespace '{namespace}'", code)
        if writing and self.role == "analyst":
            raise ErrorReply(403, "Forbidden: this role may not write", "ROLE" if by_tool else "FORBIDDEN")
        if not (self.write if writing else self.read):
            verb = "write" if writing else "read"
            code = "TABLE_GRANT" if by_tool and writing else "FORBIDDEN"
            raise ErrorReply(403, f"Forbidden: may not {verb} table 'memories'", code)


ApiKeys = Iterable[str] | Mapping[str, Grant] | None


class RateLimit:
    """A token bucket per client, full at first sight."""

    def __init__(self, per_minute: int, burst: int | None) -> None:
        self._per_minute = per_minute
        self._capacity = per_minute if burst is None else burst
        self._buckets: dict[str, tuple[float, float]] = {}

    def take(self, client: str, now: float) -> dict[str, str]:
        """Spend a token and give the headers that report it, or refuse with 429."""
        per_second = self._per_minute / 60
        tokens, then = self._buckets.get(client, (self._capacity, now))
        tokens = min(self._capacity, tokens + max(0.0, now - then) * per_second)
        allowed = tokens >= 1
        if allowed:
            tokens -= 1
        self._buckets[client] = (tokens, now)

        headers = {"X-RateLimit-Limit": str(self._per_minute), "X-RateLimit-Remaining": str(int(tokens))}
        if allowed:
            return headers
        wait = math.ceil((1 - tokens) / per_second)
        refusal = ErrorReply(429, "Rate limit exceeded", retryAfter=wait)
        refusal.response.headers |= {**headers, "Retry-After": str(wait)}
        raise refusal
