"""A caller's connection: its requests in turn, and their answers even after it has closed its own half."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

import structlog
from aiohttp import web

from proxy.server.framing import Framer, Malformed

log = structlog.get_logger()

# Of requests that wait for their turn. More stay in the kernel.
_MOST_BUFFERED = 256 * 1024
_TIME_FOR_A_FIRST_EVENT = 1.0
_REFUSAL = "HTTP/1.1 {}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class Connection(asyncio.Protocol):
    """Stands between the socket and `handler`, which is aiohttp's protocol."""

    def __init__(
        self, sock: socket.socket, handler: asyncio.Protocol, on_lost: Callable[["Connection"], object]
    ) -> None:
        self._socket = sock
        self._handler = handler
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._framer = Framer()
        # When it was accepted, or its last answer ended.
        self.since = self._loop.time()
        self._owes_answer = False
        self._is_answering = False
        self._is_streaming = False
        self._is_paused = False
        # Done once the caller has closed its half.
        self.ended: asyncio.Future[None] = self._loop.create_future()

    @property
    def is_idle(self) -> bool:
        """It has nothing to lose but, at most, the beginning of a head."""
        return not (self._owes_answer or self.is_held)

    @property
    def is_held(self) -> bool:
        """Only its caller can end the request, by sending the body, reading the answer or leaving."""
        unsent = self._transport and self._transport.get_write_buffer_size()
        return self._framer.in_body or self._is_streaming or bool(unsent)

    def is_listening(self) -> bool:
        """False once the caller has closed its half, since that looks the same as having gone."""
        try:  # the kernel may know it before the event loop does
            return not self.ended.done() and bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handler.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._on_lost(self)
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._framer.buffer += data
        self._go_on()

    def eof_received(self) -> bool:
        if not self.ended.done():
            self.ended.set_result(None)
        self._go_on()
        return not self._is_streaming

    def answering(self, task: "asyncio.Task[object]", *, is_endless: bool) -> None:
        self._is_answering, self._is_streaming = True, is_endless
        task.add_done_callback(self._answered)
        if is_endless and self.ended.done():
            self._loop.call_later(_TIME_FOR_A_FIRST_EVENT, self.abort)

    def _answered(self, _: object) -> None:
        self._owes_answer = self._is_answering = self._is_streaming = False
        self.since = self._loop.time()
        self._go_on()

    def _go_on(self) -> None:
        transport, framer = self._transport, self._framer
        if transport is None or transport.is_closing():
            return
        try:
            self._feed()
        except Malformed as error:
            log.warning("request.malformed", error=str(error))
            if not self._is_answering and (self._owes_answer or not framer.in_body):
                transport.write(_REFUSAL.format(error).encode())
            transport.close()
            return
        if self.ended.done() and not self._owes_answer:
            transport.close()
        elif len(framer.buffer) > _MOST_BUFFERED:
            self._is_paused = True
            transport.pause_reading()
        elif self._is_paused:
            self._is_paused = False
            transport.resume_reading()

    def _feed(self) -> None:
        framer = self._framer
        if framer.in_body:
            self._handler.data_received(framer.read())
        if not (framer.in_body or self._owes_answer):
            self._owes_answer = True  # also if `read` refuses it
            if request := framer.read():
                self._handler.data_received(request)
            self._owes_answer = bool(request)
        if self.ended.done() and (framer.in_body or (framer.buffer and not self._owes_answer)):
            raise Malformed("400 Bad Request")


def _connection_of(request: web.BaseRequest) -> Connection | None:
    protocol = request.transport and request.transport.get_protocol()
    return protocol if isinstance(protocol, Connection) else None


def is_listening(request: web.BaseRequest) -> bool:
    """Whether an answer that is sent now can be expected to arrive."""
    connection = _connection_of(request)
    return connection.is_listening() if connection else request.transport is not None


def leaving(request: web.BaseRequest) -> "asyncio.Future[None] | None":
    """Done once the caller may have gone. If it is known to have, its handler is cancelled."""
    connection = _connection_of(request)
    return connection.ended if connection else None


async def follow_answer(request: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`. aiohttp gives each request a task, which ends with its answer."""
    if (connection := _connection_of(request)) and (task := asyncio.current_task()):
        is_events = response.headers.get("Content-Type", "").startswith("text/event-stream")
        connection.answering(task, is_endless=is_events and request.method == "GET")
