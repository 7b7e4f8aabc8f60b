"""The `duckbrain` fixture: each stand-in, then the server that DUCKBRAIN_CONTRACT_URL names.

Every test leaves a namespace behind, some of them unreadable on purpose, so name a scratch server,
and raise its rate limit. DUCKBRAIN_CONTRACT_API_KEY is its key, if it wants one.
"""

import os
import uuid
from contextlib import AsyncExitStack

import pytest

from proxy.testing import StandIn
from tests.contract.client import Client

REAL_URL = os.environ.get("DUCKBRAIN_CONTRACT_URL")


# Without a real server, test_real.py reports one skip in place of one for every test.
@pytest.fixture(params=["august", "november", *(["real"] if REAL_URL else [])])
async def duckbrain(request, tmp_path):
    async with AsyncExitStack() as stack:
        if request.param == "real":
            url, api_key = REAL_URL, os.environ.get("DUCKBRAIN_CONTRACT_API_KEY")
        else:
            api_key = "contract-key"
            stand_in = StandIn(tmp_path, generation=request.param, api_keys=[api_key], rate_limit=100_000)
            url = (await stack.enter_async_context(stand_in)).url
        client = await stack.enter_async_context(Client(url, f"contract-{uuid.uuid4().hex}", api_key=api_key))
        client.generation = await _generation(client)
        yield client


async def _generation(client):
    """The generations differ in the status that they give to a namespace that doesn't exist."""
    reply = await client.listing()
    assert b"does not exist" in reply.body, f"not a usable DuckBrain: {reply.status} {reply.body!r}"
    return {500: "august", 404: "november"}[reply.status]
