"""The servers around the proxy under test. Each runs as a process, and prints its URL when it listens."""

import asyncio
import gc
import sys
import uuid
from collections import deque
from pathlib import Path
from urllib.parse import parse_qs

import aiohttp
import orjson
from aiohttp import web

from proxy.cli.output import WHILE_SERVING
from proxy.testing import StandIn

# Twice the writers, so that a listing holds every write that waits for it.
_LISTED = 128
_REMEMBERED = 4096


class Instant(asyncio.Protocol):
    """A DuckBrain that costs next to nothing, so that a proxy's own cost is what gets measured.

    It forgets old records, and like the November generation it lists the newest first.
    """

    def __init__(self, newest: deque[tuple[str, str]], records: dict[str, bytes]) -> None:
        self._newest = newest
        self._records = records
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, end, rest = self._received.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        if end and len(rest) >= length:
            self._received = rest[length:]
            status, body = self._store(rest[:length]) if length else self._read(head.split()[1].decode())
            self._transport.write(
                b"HTTP/1.1 %d OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                % (status, len(body), body)
            )

    def _store(self, body: bytes) -> tuple[int, bytes]:
        record = orjson.loads(body) | {"id": str(uuid.uuid4())}
        self._records[record["id"]] = orjson.dumps(record)
        self._newest.appendleft((record["id"], record["key"]))
        if len(self._newest) > _REMEMBERED:
            del self._records[self._newest.pop()[0]]
        return 201, self._records[record["id"]]

    def _read(self, target: str) -> tuple[int, bytes]:
        path, _, query = target.partition("?")
        if path == "/health":
            return 200, b'{"status":"healthy"}'
        if path != "/api/memories":
            record = self._records.get(path.rpartition("/")[2])
            return (200, record) if record else (404, b"{}")
        prefix, items = parse_qs(query).get("prefix", [""])[0], []
        for record_id, key in self._newest:
            if key.startswith(prefix):
                items.append(self._records[record_id])
                if len(items) == _LISTED:
                    break
        return 200, b'{"items":[%b],"hasMore":false}' % b",".join(items)


async def instant() -> None:
    newest: deque[tuple[str, str]] = deque()
    records: dict[str, bytes] = {}
    server = await asyncio.get_running_loop().create_server(lambda: Instant(newest, records), "127.0.0.1", 0)
    await _announce(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")


async def minimal(upstream: str) -> None:
    """The least that an aiohttp proxy can do: POST and read by id, or relay a GET. It has no database."""

    async def write(request: web.Request) -> web.Response:
        headers = {"Content-Type": "application/json"}
        async with session.post(request.path_qs, data=await request.read(), headers=headers) as reply:
            body = await reply.read()
        created = orjson.loads(body)
        async with session.get(f"/api/memories/{created['id']}?{request.query_string}") as read:
            is_there = orjson.loads(await read.read())["key"] == created["key"]
        return web.Response(status=201 if is_there else 503, body=body, content_type="application/json")

    async def relay(request: web.Request) -> web.Response:
        async with session.get(request.path_qs, headers=request.headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), headers=reply.headers)

    app = web.Application()
    app.add_routes([web.post("/api/memories", write), web.get("/{rest:.*}", relay)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    async with aiohttp.ClientSession(upstream) as session:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        await _announce(f"http://127.0.0.1:{runner.addresses[0][1]}")


async def stand_in(root: str, rate_limit: str = "0") -> None:
    async with StandIn(Path(root), rate_limit=int(rate_limit) or None) as brain:
        await _announce(brain.url)


async def _announce(url: str) -> None:
    print(url, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    gc.set_threshold(WHILE_SERVING)  # as the proxy does
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
