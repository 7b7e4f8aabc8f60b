"""What goes into the stand-in and what comes out, free of any HTTP library."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs

from proxy.testing.javascript import stringify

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


class Refusal(Exception):
    """Ends a request with an error in DuckBrain's shape. Many of them carry no code."""

    def __init__(self, status: int, error: str, code: str | None = None, **members: Any) -> None:
        super().__init__(error)
        self.response = Response.of(status, {"error": error, **({"code": code} if code else {}), **members})


def internal_error() -> Refusal:
    """The answer to anything uncaught, which includes several mistakes of the caller's."""
    return Refusal(500, "Internal server error", "INTERNAL_ERROR")


def invalid_input(expected: str, received: str) -> Refusal:
    """A wrong type is found below the HTTP layer, and so comes back as a 500."""
    return Refusal(500, f"Invalid input: Invalid input: expected {expected}, received {received}")


def not_found(what: str) -> Refusal:
    return Refusal(404, f"Memory '{what}' not found", "NOT_FOUND")
