"""Hosts, credentials and the routes that the proxy only passes through."""

import json

import pytest

from tests.contract.client import memory


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1:1"])
async def test_a_loopback_host_passes_on_any_port(duckbrain, host):
    assert (await duckbrain.post(memory(), headers={"Host": host})).status == 201


@pytest.mark.parametrize("host", ["duckbrain.example", "LOCALHOST", "[::1]:3000"])
async def test_another_host_is_refused_before_anything_is_written(duckbrain, host):
    reply = await duckbrain.post(memory(), headers={"Host": host})

    assert (reply.status, reply.json) == (403, {"error": "Forbidden: Invalid host"})
    assert "does not exist" in (await duckbrain.listing()).json["error"]


@pytest.mark.parametrize("key", [None, "not-a-key"])
async def test_reads_and_writes_need_the_api_key_and_health_does_not(duckbrain, key):
    if not duckbrain.api_key:
        pytest.skip("this DuckBrain has authentication off")
    headers = {"X-API-Key": key, "Authorization": f"Bearer {duckbrain.api_key}"}

    assert (await duckbrain.post(memory(), headers=headers)).outcome == (401, None)
    assert (await duckbrain.listing(headers=headers)).outcome == (401, None)
    assert (await duckbrain.send("GET", "/health", headers=headers)).status in (200, 503)
    assert "does not exist" in (await duckbrain.listing()).json["error"]


async def test_ordinary_replies_report_the_rate_limit_and_the_keep_alive(duckbrain):
    headers = (await duckbrain.post(memory())).headers

    assert 0 <= int(headers["X-RateLimit-Remaining"]) < int(headers["X-RateLimit-Limit"])
    assert headers["Keep-Alive"] == "timeout=5"


async def test_the_proxys_own_prefix_is_no_route(duckbrain):
    assert (await duckbrain.send("POST", "/_proxy/health")).outcome == (404, "ROUTE_NOT_FOUND")


async def test_the_event_stream_carries_broadcasts_and_no_writes(duckbrain):
    path = f"/api/events/{duckbrain.namespace}"
    async with duckbrain.open("GET", path) as stream:
        greeting = await stream.content.readuntil(b"\n\n")
        await duckbrain.write()
        await duckbrain.call("POST", f"{path}/broadcast", {"type": "ping"})
        following = await stream.content.readuntil(b"\n\n")

    assert stream.content_type == "text/event-stream"
    types = [json.loads(frame.removeprefix(b"data: "))["type"] for frame in (greeting, following)]
    assert types == ["connected", "ping"]
