"""Ways for a request to go wrong, and which requests they strike."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from proxy.testing.brain import Brain
from proxy.testing.messages import MCP, MEMORIES, Request, Response


@dataclass(kw_only=True, eq=False)
class Seen:
    """A request as it arrived."""

    method: str
    target: str
    """Path and query, still percent-encoded."""
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes
    status: int | None = None
    """None until it is answered, and for good if the connection ends first."""

    @property
    def is_post(self) -> bool:
        """Whether it is a POST that DuckBrain routes to its memories."""
        return self.method == "POST" and MEMORIES.fullmatch(self.path) is not None

    @property
    def is_remember(self) -> bool:
        """Whether it is an MCP request that names `remember` in plain UTF-8."""
        return self._names(b'"remember"')

    @property
    def is_forget(self) -> bool:
        """Likewise for `forget`."""
        return self._names(b'"forget"')

    def _names(self, tool: bytes) -> bool:
        return self.method == "POST" and MCP.fullmatch(self.path) is not None and tool in self.body

    @property
    def is_read(self) -> bool:
        """Whether it is a GET of memories or keys."""
        return self.method == "GET" and self.path.lower().startswith(("/api/memories", "/api/keys"))


Target: TypeAlias = (
    Literal["post", "put", "delete", "remember", "forget", "read", "any"] | Callable[[Seen], bool]
)

# None resets the connection.
Outcome: TypeAlias = Response | Awaitable[Response] | None
Effect: TypeAlias = Callable[["Fault", Brain, Request], Outcome]

TARGETS: dict[str, Callable[[Seen], bool]] = {
    "post": lambda seen: seen.is_post,
    "put": lambda seen: seen.method == "PUT",
    "delete": lambda seen: seen.method == "DELETE",
    "remember": lambda seen: seen.is_remember,
    "forget": lambda seen: seen.is_forget,
    "read": lambda seen: seen.is_read,
    "any": lambda _: True,
}


class Fault:
    """Made by one of the class methods, and armed with `StandIn.inject`."""

    def __init__(self, effect: Effect) -> None:
        self.reached = asyncio.Event()
        """Set once a request has met the fault."""
        self._effect = effect
        self._released = False
        self._deferred: list[Callable[[], object]] = []

    @classmethod
    def lost_reply(cls) -> "Fault":
        """Store, then reset the connection."""

        def effect(_: Fault, brain: Brain, request: Request) -> None:
            brain.handle(request)

        return cls(effect)

    @classmethod
    def reset(cls) -> "Fault":
        """Reset the connection before storing."""
        return cls(lambda _fault, _brain, _request: None)

    @classmethod
    def false_201(cls) -> "Fault":
        """Answer 201 with a fresh id, and store nothing."""
        return cls(lambda _, brain, request: brain.handle(request, stores=False))

    @classmethod
    def half_put(cls, then: "Fault | None" = None) -> "Fault":
        """Write a PUT's tombstone and not its new record. Then reset the connection, or do as `then` does."""

        def effect(_: Fault, brain: Brain, request: Request) -> Outcome:
            brain.handle(request, finishes=False)
            return then.strike(brain, request) if then else None

        return cls(effect)

    @classmethod
    def reply(
        cls,
        status: int,
        json: Any = None,
        body: bytes | str | None = None,
        headers: Mapping[str, str] | None = None,
        store: bool = False,
    ) -> "Fault":
        """Give a canned answer, with `store` after handling the request as usual."""
        raw = body.encode() if isinstance(body, str) else body or b""

        def effect(_: Fault, brain: Brain, request: Request) -> Response:
            if store:
                brain.handle(request)
            response = Response(status, raw) if json is None else Response.of(status, json)
            response.headers |= {"Date": brain.date(), **(headers or {})}
            return response

        return cls(effect)

    @classmethod
    def hold(cls, store_first: bool = False) -> "Fault":
        """Keep the request waiting until `release`. It lands then, even if its client has gone.

        With `store_first` it is handled at once and only the answer waits, stale by then if a read.
        """

        def effect(fault: Fault, brain: Brain, request: Request) -> Awaitable[Response]:
            early = brain.handle(request) if store_first else None
            answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
            fault._defer(lambda: answer.set_result(early or brain.handle(request)))
            return asyncio.shield(answer)

        return cls(effect)

    @classmethod
    def late_landing(cls) -> "Fault":
        """Reset the connection now, and store at `release`."""
        return cls(lambda fault, brain, request: fault._defer(lambda: brain.handle(request)))

    @classmethod
    def ignore_filters(cls) -> "Fault":
        """List the whole namespace whatever the prefix; answer an id or key with some other record."""
        return cls(lambda _, brain, request: brain.handle(request, filters=False))

    def release(self) -> None:
        """Let what was held land, in order of arrival, before this returns. Nothing is held afterwards."""
        self._released = True
        while self._deferred:
            self._deferred.pop(0)()

    def strike(self, brain: Brain, request: Request) -> Outcome:
        self.reached.set()
        return self._effect(self, brain, request)

    def _defer(self, landing: Callable[[], object]) -> None:
        self._deferred.append(landing)
        if self._released:
            self.release()
