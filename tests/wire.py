"""HTTP as bytes, for what a client or server library would tidy up."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from yarl import URL

from tests.harness import narration

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Message(NamedTuple):
    first_line: str
    headers: list[tuple[str, str]]
    body: bytes

    @property
    def status(self):
        return int(self.first_line.split()[1])

    def values(self, name):
        return [value for each, value in self.headers if each.lower() == name]


def request(method="GET", target="/x", *headers, body=b"", host="localhost"):
    length = [f"Content-Length: {len(body)}"] if body else []
    lines = [f"{method} {target} HTTP/1.1", f"Host: {host}", *headers, *length, "", ""]
    return "\r\n".join(lines).encode() + body


def write_request(*headers, target="/api/memories?namespace=h3", host="localhost", **fields):
    body = json.dumps(narration(**fields)).encode()
    return request("POST", target, "Content-Type: application/json", *headers, body=body, host=host)


async def read_message(reader, *, head_only=False):
    first_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    message = Message(first_line, [tuple(line.split(": ", 1)) for line in lines], b"")
    if head_only:
        return message
    if not message.values("transfer-encoding"):
        return message._replace(
            body=await reader.readexactly(sum(map(int, message.values("content-length"))))
        )
    body = bytearray()
    while size := int(await reader.readuntil(b"\r\n"), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readexactly(2)
    return message._replace(body=bytes(body))


@asynccontextmanager
async def connected(url, data=b""):
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
    try:
        writer.write(data)
        yield reader, writer
    finally:
        writer.close()
        with suppress(ConnectionError):
            await writer.wait_closed()


async def exchange(url, data):
    async with connected(url, data) as (reader, _):
        return await read_message(reader)


class Scripted:
    """A server that gives each request the next of `replies`, and then `OK`.

    A reply is bytes, or a coroutine function of the reader and writer, after which the connection is closed.
    """

    def __init__(self):
        self.replies = []
        self.requests = []
        # Gets an item whenever the other side has closed a connection between requests.
        self.hang_ups = asyncio.Queue()
        self._handlers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers)

    async def _serve(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        try:
            while True:
                self.requests.append(await read_message(reader))
                reply = self.replies.pop(0) if self.replies else OK
                if callable(reply):
                    return await reply(reader, writer)
                writer.write(reply)
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            self.hang_ups.put_nowait(None)
        finally:
            writer.close()
