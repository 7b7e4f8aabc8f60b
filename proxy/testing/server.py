"""The stand-in on a real socket, with a log of requests and faults to inject."""

import asyncio
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aiohttp import web

from proxy.testing.brain import Brain
from proxy.testing.faults import TARGETS, Fault, Seen, Target
from proxy.testing.messages import Request, Response

_KEEP_ALIVE = 5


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
