"""A listening socket that can go away and come back at the same address."""

import asyncio
import socket
import ssl
import struct
import sys
from contextlib import suppress
from pathlib import Path

from aiohttp import web


class Listener:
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
