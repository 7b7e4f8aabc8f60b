"""Accepts connections, but never so many that the outbox or DuckBrain is left without a file descriptor.

asyncio's own server accepts until none is left, and then logs each further try.
"""

import asyncio
import math
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import structlog

from proxy.server.connections import Connection

log = structlog.get_logger()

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
