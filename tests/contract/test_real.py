import os

import pytest

from tests.contract.client import Client

URL = os.environ.get("DUCKBRAIN_CONTRACT_URL")


@pytest.mark.skipif(not URL, reason="DUCKBRAIN_CONTRACT_URL is unset: the contract ran on the stand-ins only")
async def test_the_real_server_reports_its_health():
    async with Client(URL) as client:
        assert (await client.send("GET", "/health")).json["status"] in ("healthy", "degraded")
