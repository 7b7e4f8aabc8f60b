"""Callers' connections. Three things stand between the socket and aiohttp, to make it as forgiving as Node.

- `Framer` finds where each request ends, and respells what Node takes and aiohttp does not. aiohttp parses
  all that it is given at once, drops the requests before one that it dislikes, and does not say how many it
  still holds, so it is given one at a time. It remains the judge of what is valid: a head that could be
  framed in two ways goes to it unchanged, to be refused.
- `Connection` has a caller's requests answered in turn, even after the caller has closed its own half.
- `Listener` never accepts so many that the outbox or DuckBrain is left without a file descriptor. asyncio's
  own server accepts until none is left, and then logs each further try.
"""

import asyncio
import math
import re
import resource
import socket
from collections.abc import Callable, Generator
from contextlib import suppress
from operator import attrgetter
from typing import Any, cast

from aiohttp import web

from proxy.duckbrain.client import LONGEST_HEAD
from proxy.duckbrain.replies import Reply
from proxy.logs import log

_BLANK_LINE = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\n")
_METHOD = re.compile(rb"[A-Z_-]*(?: |\Z)")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]+)(?:;.*)?\r\n")
# Express routes `*` and an absolute URL by their path.
_BEFORE_PATH = re.compile(rb"^([A-Z_-]+ )(?:\*|[A-Za-z]+://[^/?#\s]*)/?")
# Of these Node keeps the first, where aiohttp refuses the request.
_SINGLE = frozenset(
    b"content-location content-range content-type etag host max-forwards server user-agent".split()
)
# The proxy upgrades no connection, and aiohttp would stop parsing at these.
_UPGRADE = (b"upgrade", b"sec-websocket-key1")
_LONGEST = 2 * LONGEST_HEAD

# Of requests that wait for their turn. More stay in the kernel.
_MOST_BUFFERED = 256 * 1024
_TIME_FOR_A_FIRST_EVENT = 1.0
_REFUSAL = "HTTP/1.1 {}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"

_BACKLOG = 1024
_MOST_DESCRIPTORS = 65536
# For the outbox, the backlog's delivery and the watch.
_RESERVED = 128
# Longer than DuckBrain waits for a head, and than common clients keep a connection in their pools.
_LONGEST_IDLE = 100.0
# When there is no room, a connection has this long to send a head,
_LEAST_IDLE = 0.5
# and once nobody has got in for this long, those that only their callers can end are closed too.
_LONGEST_STANDSTILL = 1.0
_RETRY = 0.05

# It yields when it needs more bytes.
_Step = Generator[None, None, bytes]


class Malformed(Exception):
    """The message is the answer's status and reason."""


class Framer:
    def __init__(self) -> None:
        # Received, and not yet given out.
        self.buffer = bytearray()
        self.in_body = False
        self._out: list[bytes] = []
        self._request: Generator[None, None, None] | None = None

    def read(self) -> bytes:
        """What has come of the request whose body is being read, or else of the next. Raises `Malformed`."""
        self._request = self._request or self._read_request()
        if next(self._request, True):
            self._request = None
        out, self._out = self._out, []
        return b"".join(out)

    def _read_request(self) -> Generator[None, None, None]:
        while True:
            if self.buffer.startswith((b"\r", b"\n")):
                self.buffer = self.buffer.lstrip(b"\r\n")
            if self.buffer:
                break
            yield
        if not _METHOD.match(self.buffer):  # TLS, say, which must not wait for a blank line
            raise Malformed("400 Bad Request")
        head, length = _respelled((yield from self._through(_BLANK_LINE)))
        self._out.append(head)
        self.in_body = True
        yield from self._chunks() if length is None else self._copy(length)
        self.in_body = False

    def _chunks(self) -> Generator[None, None, None]:
        while True:
            size = _CHUNK_SIZE.fullmatch((yield from self._line()))
            if size is None:
                raise Malformed("400 Bad Request")
            if not int(size[1], 16):
                break
            yield from self._copy(int(size[1], 16))
            if (yield from self._line()) != b"\r\n":
                raise Malformed("400 Bad Request")
        while (yield from self._line()).strip(b"\r\n"):  # trailers
            pass

    def _copy(self, length: int) -> Generator[None, None, None]:
        while True:
            self._out.append(self._take(length))
            if not (length := length - len(self._out[-1])):
                return
            yield

    def _line(self) -> _Step:
        line = yield from self._through(_LINE_END)
        self._out.append(line)
        return line

    def _through(self, end: re.Pattern[bytes]) -> _Step:
        searched = 0
        while not (found := end.search(self.buffer, searched, _LONGEST)):
            if len(self.buffer) >= _LONGEST:
                raise Malformed("431 Request Header Fields Too Large")
            searched = max(len(self.buffer) - 2, 0)
            yield
        return self._take(found.end())

    def _take(self, length: int) -> bytes:
        taken = bytes(self.buffer[:length])
        del self.buffer[:length]
        return taken


def _respelled(head: bytes) -> tuple[bytes, int | None]:
    """With the length of its body, or None if that is chunked."""
    first, *lines = head.split(b"\r\n")
    kept, seen, length, codings = [_BEFORE_PATH.sub(rb"\1/", first)], set(), 0, []
    for line in lines:
        name, _, value = line.lower().partition(b":")
        value = value.strip(b" \t")
        if name in _UPGRADE or (name in _SINGLE and name in seen):
            continue
        if name == b"content-length" and value.isdigit():
            length = int(value.lstrip(b"0")[:20] or 0)
        elif name == b"expect" and b"100-continue" in value:
            line = b"Expect: 100-continue"
        elif name == b"transfer-encoding":
            codings += [value] if value else []
            continue
        seen.add(name)
        kept.append(line.rstrip(b" \t") if value else line)  # some versions of aiohttp keep the spaces
    if codings:
        kept.insert(1, b"Transfer-Encoding: " + b", ".join(codings))
    return b"\r\n".join(kept), None if codings else length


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


def as_response(answer: web.StreamResponse | Reply) -> web.StreamResponse:
    if isinstance(answer, Reply):
        return web.Response(status=answer.status, headers=answer.headers, body=answer.body)
    return answer


async def send(request: web.BaseRequest, response: web.StreamResponse) -> None:
    """Raises `ConnectionError` unless the answer can be expected to arrive."""
    # Asked first, since a caller that has its answer may leave at once.
    was_listening = is_listening(request)
    await response.prepare(request)
    await response.write_eof()
    transport = request.transport
    if not (was_listening and transport) or transport.is_closing() or transport.get_write_buffer_size():
        raise ConnectionError


async def follow_answer(request: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`. aiohttp gives each request a task, which ends with its answer."""
    if (connection := _connection_of(request)) and (task := asyncio.current_task()):
        is_events = response.headers.get("Content-Type", "").startswith("text/event-stream")
        connection.answering(task, is_endless=is_events and request.method == "GET")


def raise_file_limit() -> None:
    """As Node does. The usual soft limit of 1,024 is for programs that use select(2)."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _bounded(hard)), hard))


def _bounded(limit: int) -> int:
    return _MOST_DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit, _MOST_DESCRIPTORS)


def _capacity() -> int:
    """Each connection may need another, to DuckBrain."""
    limit = _bounded(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    return max(limit - _RESERVED, limit // 2) // 2


class Listener:
    def __init__(self, make_handler: Callable[[], asyncio.Protocol]) -> None:
        self._make_handler = make_handler
        self._loop = asyncio.get_running_loop()
        self._capacity = _capacity()
        self._sockets: list[socket.socket] = []
        self._connections: set[Connection] = set()
        self._connecting: set[asyncio.Task[Any]] = set()
        self._accepted_at = self._warned_at = -math.inf
        self._reaper = self._loop.call_later(_LONGEST_IDLE, self._reap)

    @property
    def addresses(self) -> list[Any]:
        return [each.getsockname() for each in self._sockets]

    async def listen(self, host: str, port: int) -> None:
        """Raises `OSError`, or `UnicodeError` for a name that cannot be one."""
        # Only to bind every address of the name.
        async with await self._loop.create_server(
            asyncio.Protocol, host, port, start_serving=False
        ) as server:
            self._sockets = [each.dup() for each in server.sockets]
        for each in self._sockets:
            each.listen(_BACKLOG)
            self._watch(each)

    async def aclose(self) -> None:
        """Accept no more. Those that are open stay so."""
        self._reaper.cancel()
        while self._sockets:
            self._loop.remove_reader(self._sockets[-1])
            self._sockets.pop().close()
        await asyncio.gather(*self._connecting)

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        room = self._capacity - len(self._connections)
        try:
            for _ in range(room):
                self._connect(listening.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # something else has used up the descriptors, or the memory
            room = 0
        if not room:
            self._make_room()
            self._loop.remove_reader(listening)
            self._loop.call_later(_RETRY, self._watch, listening)

    def _connect(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        connection = Connection(sock, self._make_handler(), self._connections.discard)
        self._connections.add(connection)
        self._accepted_at = connection.since
        task = self._loop.create_task(self._loop.connect_accepted_socket(lambda: connection, sock))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    def _make_room(self) -> None:
        now = self._loop.time()
        if now - self._warned_at > 60:
            self._warned_at = now
            log.warning("connections.crowded", open=len(self._connections), advice="raise `ulimit -n`")
        spare = self._idle_for(_LEAST_IDLE)
        if not spare and now - self._accepted_at > _LONGEST_STANDSTILL:
            spare = [each for each in self._connections if each.is_held]
        for each in sorted(spare, key=attrgetter("since"))[: math.ceil(len(self._connections) / 2)]:
            each.abort()

    def _reap(self) -> None:
        self._reaper = self._loop.call_later(_LONGEST_IDLE / 10, self._reap)
        for each in self._idle_for(_LONGEST_IDLE):
            each.abort()

    def _idle_for(self, seconds: float) -> list[Connection]:
        before = self._loop.time() - seconds
        return [each for each in self._connections if each.since < before and each.is_idle]
