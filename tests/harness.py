"""A real proxy in this process, in front of the stand-in, and a caller to drive it."""

import asyncio
import socket
import weakref
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import orjson
from yarl import URL

from outbox.rows import Filter
from proxy.duckbrain.address import parse_address
from proxy.engine.interface import Policy
from proxy.inputs import Endpoint
from proxy.server.run import running
from proxy.settings import Settings

ROOT = Path(__file__).parent.parent

# A deadline that only a test about deadlines should meet, and a proof of absence that takes no time.
QUICK = Policy(deadline=20, settle=0.05)


class Answer(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return orjson.loads(self.body)

    @property
    def entry_id(self):
        return int(self.headers["Outbox-Id"])


def narration(key="/tick/1", content="a narration", **more):
    return {"key": key, "domain": "event", "content": content, **more}


class Caller:
    """Sends exactly what it is given to `url`."""

    def __init__(self, session, url=None):
        self.session = session
        self.url = url

    async def request(self, method, target, **options):
        url = URL(self.url + target, encoded=True)
        async with self.session.request(method, url, allow_redirects=False, **options) as response:
            return Answer(response.status, response.headers, await response.read())

    async def post(self, key="/tick/1", content="a narration", *, namespace="h3", headers=None, **more):
        target = "/api/memories" + (f"?namespace={namespace}" if namespace else "")
        return await self.request("POST", target, json=narration(key, content, **more), headers=headers)


class Rig(Caller):
    """A proxy that can be stopped and started again on one outbox."""

    def __init__(self, session, path, upstream):
        super().__init__(session)
        self.settings = Settings(path, parse_address(upstream), Endpoint("127.0.0.1", 0), QUICK, stop_grace=0)
        self.proxy = None
        self._stack = AsyncExitStack()
        self._committed = asyncio.Event()

    async def start(self, *, secret=None, **changes):
        """Start, or start again. `changes` are members of `Policy` or `Settings`, and last."""
        await self.stop()
        policy = {name: changes.pop(name) for name in Policy._fields if name in changes}
        self.settings = self.settings._replace(policy=self.settings.policy._replace(**policy), **changes)
        self.proxy = await self._stack.enter_async_context(running(self.settings, secret=secret))
        self.url = self.proxy.url
        write = self.outbox.write

        def write_and_tell(change, **options):
            done = write(change, **options)
            done.add_done_callback(lambda _: self._tell())
            return done

        self.outbox.write = write_and_tell
        return self

    async def stop(self):
        """Its port stays reserved, or another test's server could take it and answer in its place."""
        await self._stack.aclose()
        if self.url:
            reserved = socket.socket()
            weakref.finalize(self, reserved.close)
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with suppress(OSError):  # the test itself may be listening there
                reserved.bind(("127.0.0.1", URL(self.url).port))

    def _tell(self):
        self._committed.set()
        self._committed = asyncio.Event()

    @property
    def outbox(self):
        return self.proxy.outbox

    async def entries(self):
        return await self.outbox.read(lambda queries: list(queries.matching(Filter())))

    async def entry(self, entry_id=1):
        return await self.outbox.read(lambda queries: queries.entry(entry_id))

    async def actions(self, entry_id=1):
        """The entry's history, without its waits."""
        history = await self.outbox.read(lambda queries: queries.history(entry_id))
        return [event.action for event in history if event.action != "wait"]

    async def until(self, holds):
        """Wait, a commit at a time, until `holds` is true of the list of entries. Gives that list."""
        async with asyncio.timeout(45):
            while True:
                committed = self._committed
                entries = await self.entries()
                if holds(entries):
                    return entries
                await committed.wait()

    async def drained(self):
        """Wait until there are entries and none is open."""
        return await self.until(lambda entries: entries and not any(entry.is_open for entry in entries))


def new_session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    )
