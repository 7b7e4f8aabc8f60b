"""The stand-in on a real socket, with a log of requests and faults to inject."""

import asyncio
import socket
import ssl
import struct
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from aiohttp import web

from proxy.testing.brain import Brain
from proxy.testing.messages import MCP, MEMORIES, Request, Response

_KEEP_ALIVE = 5


# Ways for a request to go wrong, and which requests they strike.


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


# The server.


class Port:
    """A listening socket that can go away and come back at the same address."""

    def __init__(self, unix_socket: Path | None, ssl_context: ssl.SSLContext | None) -> None:
        self._unix_socket = unix_socket
        self._ssl_context = ssl_context
        self._port = 0
        self._reservation: socket.socket | None = None
        self._server: asyncio.Server | None = None

    @property
    def url(self) -> str:
        if self._unix_socket:
            return f"unix:{self._unix_socket}"
        return f"{'https' if self._ssl_context else 'http'}://127.0.0.1:{self._port}"

    async def open(self, protocol: web.Server) -> None:
        loop = asyncio.get_running_loop()
        if self._unix_socket:
            self._server = await loop.create_unix_server(protocol, self._unix_socket, ssl=self._ssl_context)
            return
        bound, self._reservation = self._reservation or self._bind(), None
        self._server = await loop.create_server(protocol, sock=bound, ssl=self._ssl_context, backlog=1024)

    async def close(self) -> None:
        """Refuse connections from now on. Those already made are the caller's to end."""
        server, self._server = self._server, None
        if server is None:
            return
        # asyncio sets up an accepted connection over several turns of the loop, and leaks its socket
        # if the server closes in between.
        for listening in server.sockets:
            asyncio.get_running_loop().remove_reader(listening.fileno())
        for _ in range(3):
            await asyncio.sleep(0)
        server.close()
        if not self._unix_socket and sys.platform == "linux":
            # Keeps other processes off the port. BSDs would let a connection hang instead of refusing it.
            self._reservation = self._bind()

    def give_up_address(self) -> None:
        if self._reservation:
            self._reservation.close()
            self._reservation = None
        if self._unix_socket:
            self._unix_socket.unlink(missing_ok=True)

    def _bind(self) -> socket.socket:
        bound = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", self._port))
        self._port = bound.getsockname()[1]
        return bound


def reset(transport: asyncio.Transport | None) -> None:
    """End a connection with a reset, as a killed process does, and not with an orderly close."""
    if transport is None:
        return
    if connection := transport.get_extra_info("socket"):
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


@dataclass
class _Armed:
    fault: Fault
    applies: Callable[[Seen], bool]
    times: int | None


class StandIn(Brain):
    """A `Brain` that serves HTTP on loopback for the length of an `async with` block."""

    def __init__(
        self,
        root: Path,
        *,
        unix_socket: Path | None = None,
        ssl_context: ssl.SSLContext | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `Brain`."""
        super().__init__(root, **options)
        self.requests: list[Seen] = []
        self._address = Port(unix_socket, ssl_context)
        self._http: web.Server | None = None
        # A request meets the earliest that applies to it, and no other.
        self._armed: list[_Armed] = []
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self.root.mkdir(parents=True, exist_ok=True)
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
        self._address.give_up_address()

    @property
    def url(self) -> str:
        """`http://127.0.0.1:PORT`, the same with `https`, or `unix:PATH`."""
        return self._address.url

    @property
    def posts(self) -> list[Seen]:
        return [seen for seen in self.requests if seen.is_post]

    @property
    def subscribers(self) -> int:
        """How many event streams are open."""
        return sum(map(len, self.streams.values()))

    async def start(self) -> None:
        """Listen, after a `stop` at the same address as before."""
        if self._http is None:
            self.restart()
            self._http = web.Server(
                self._serve,
                handler_cancellation=True,
                auto_decompress=False,
                access_log=None,
                keepalive_timeout=_KEEP_ALIVE + 1,
                # Above DuckBrain's own limit, so that it is `Brain` that refuses.
                max_line_size=2**17,
                max_field_size=2**17,
            )
            await self._address.open(self._http)

    async def stop(self) -> None:
        """An outage: drop every connection and refuse new ones. A held request still lands on release."""
        http, self._http = self._http, None
        if http is not None:
            await self._address.close()
            for connection in http.connections:
                reset(connection.transport)
            await http.shutdown(1)
            # Aborted transports close their sockets on the next turn of the loop.
            await asyncio.sleep(0)

    def inject(self, fault: Fault, on: Target = "post", times: int | None = 1) -> Fault:
        """Arm a fault for the next requests of a kind; with `times=None`, until `clear_faults`."""
        self._armed.append(_Armed(fault, TARGETS[on] if isinstance(on, str) else on, times))
        return fault

    def clear_faults(self) -> None:
        """Disarm all faults. What one already holds waits for its `release`."""
        self._armed.clear()

    async def until(self, predicate: Callable[[], object]) -> None:
        """Wait for a condition, checking it whenever a request arrives, lands or ends."""
        while not predicate():
            await self._changed.wait()

    def handle(
        self, request: Request, *, stores: bool = True, filters: bool = True, finishes: bool = True
    ) -> Response:
        # A late landing comes through here with no connection left to announce it.
        self._announce()
        return super().handle(request, stores=stores, filters=filters, finishes=finishes)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _serve(self, incoming: web.BaseRequest) -> web.StreamResponse:
        try:
            seen = await self._receive(incoming)
            response = await self._answer(seen, incoming.remote or "") if self._http else None
            if response is None:
                reset(incoming.transport)
                return web.Response()
            seen.status = response.status
            if response.follows is not None:
                return await self._stream(incoming, response, response.follows)
            headers = {"Keep-Alive": f"timeout={_KEEP_ALIVE}", **response.headers}
            return web.Response(status=response.status, body=response.body, headers=headers)
        finally:
            self._announce()

    async def _receive(self, incoming: web.BaseRequest) -> Seen:
        if incoming.headers.get("Expect", "").lower() == "100-continue" and incoming.transport:
            incoming.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        seen = Seen(
            method=incoming.method,
            target=incoming.raw_path,
            path=incoming.raw_path.partition("?")[0],
            query=incoming.query,
            headers=incoming.headers,
            body=await incoming.content.read(),
        )
        self.requests.append(seen)
        self._announce()
        return seen

    async def _answer(self, seen: Seen, peer: str) -> Response | None:
        request = Request(seen.method, seen.target, seen.headers, seen.body, peer)
        armed = next((each for each in self._armed if each.times != 0 and each.applies(seen)), None)
        if armed and armed.times:
            armed.times -= 1
        outcome = armed.fault.strike(self, request) if armed else self.handle(request)
        return outcome if outcome is None or isinstance(outcome, Response) else await outcome

    async def _stream(self, incoming: web.BaseRequest, first: Response, namespace: str) -> web.StreamResponse:
        frames: asyncio.Queue[bytes] = asyncio.Queue()
        frames.put_nowait(first.body)
        subscribers = self.streams.setdefault(namespace, [])
        subscribers.append(frames.put_nowait)
        stream = web.StreamResponse(status=first.status, headers=first.headers)
        try:
            with suppress(ConnectionError):
                await stream.prepare(incoming)
                while True:
                    await stream.write(await frames.get())
        finally:
            subscribers.remove(frames.put_nowait)
        return stream
