from contextlib import AsyncExitStack

import pytest

from proxy.testing import StandIn
from tests.contract.client import Client


@pytest.fixture
async def serve(tmp_path):
    """Starts a stand-in in `tmp_path`, and gives it with a client for its namespace `demo`."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            brain = await stack.enter_async_context(StandIn(tmp_path, **options))
            return brain, await stack.enter_async_context(Client(brain.url))

        yield start
