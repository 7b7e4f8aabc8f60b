import asyncio
import json
from contextlib import AsyncExitStack, aclosing

import pytest

from proxy.duckbrain.address import parse_address
from proxy.mcp.relay import Relay, Route
from proxy.mcp.session import McpSession
from tests.behaviour.watch.conftest import h3  # noqa: F401
from tests.process.conftest import served  # noqa: F401


class Bridge:
    """A session in this process, with queues for its input and output."""

    def __init__(self, route, namespace):
        self.output = asyncio.Queue()
        # Whether its client is still there to read.
        self.is_heard = True
        self._input = asyncio.Queue()
        self._task = asyncio.create_task(self._run(route, namespace))

    async def _run(self, route, namespace):
        async def lines():
            while (line := await self._input.get()) is not None:
                yield line

        async def write(line):
            self.output.put_nowait(json.loads(line))
            return self.is_heard

        async with aclosing(Relay(route)) as relay:
            await McpSession(relay, write, namespace).run(lines())

    def send(self, *messages):
        for each in messages:
            self._input.put_nowait(json.dumps(each).encode() if type(each) in (dict, list) else each)

    async def receive(self):
        async with asyncio.timeout(45):
            return await self.output.get()

    async def ask(self, message):
        self.send(message)
        return await self.receive()

    async def end(self):
        """Gives what it wrote and nobody has received."""
        self.send(None)
        await self._task
        return [self.output.get_nowait() for _ in range(self.output.qsize())]


@pytest.fixture
async def bridges(idle_rig):
    """Starts sessions, by default with the rig's address and outbox."""
    async with AsyncExitStack() as stack:

        def start(api=None, *, outbox=None, key=None, namespace=None, **more):
            credential = (("X-API-Key", key),) if key else ()
            route = Route(parse_address(api or idle_rig.url), outbox or idle_rig.settings.outbox, credential)
            bridge = Bridge(route._replace(**more), namespace)
            stack.push_async_callback(bridge.end)
            return bridge

        yield start
