"""Requests that are built to be costly are refused in bounded memory, and the proxy serves on."""

import asyncio
import gzip
import json
import tracemalloc
import zlib
from contextlib import contextmanager

import pytest

from proxy.duckbrain import rpc
from tests import wire

MIB = 2**20
HEAD = ("POST", "/api/memories?namespace=h3", "Content-Type: application/json")


@contextmanager
def within(size):
    """The caller is in this process too, so its buffers count."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def bomb(bits):
    """Under a MiB that would inflate to 900."""
    stream = zlib.compressobj(9, wbits=bits)
    first, next_one = (stream.compress(b" " * MIB) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + next_one * 899


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("gzip", bomb(31), 413),
        ("deflate", bomb(15), 413),
        ("identity", b"[" * 100_000, 400),
        ("identity", b'{"a":' * 20_000, 400),
        ("deflate", zlib.compress(b"[" * 50_000 + b"]" * 50_000), 400),
    ],
    ids=["gzip bomb", "deflate bomb", "deep arrays", "deep objects", "deep and deflated"],
)
async def test_a_bomb_or_deep_nesting_is_refused_in_bounded_memory(rig, brain, encoding, body, status):
    request = wire.request(*HEAD, f"Content-Encoding: {encoding}", body=body)
    with within(10 * MIB):
        answer = await wire.exchange(rig.url, request)

    assert (answer.status, answer.values("outbox-state"), brain.requests) == (status, ["rejected"], [])
    assert (await rig.post()).status == 201


@pytest.mark.parametrize(
    ("framing", "start"), [(f"Content-Length: {2**30}", b""), ("Transfer-Encoding: chunked", b"40000000\r\n")]
)
async def test_callers_that_stall_in_mid_body_cost_only_what_they_sent(idle_rig, brain, framing, start):
    rig = await idle_rig.start(deadline=0.2)
    request = wire.request(*HEAD, framing) + start + b" " * 20_000
    with within(10 * MIB):
        answers = await asyncio.gather(*(wire.exchange(rig.url, request) for _ in range(30)))

    told = {(each.status, json.loads(each.body)["code"], *each.values("connection")) for each in answers}
    assert told == {(408, "REQUEST_TIMEOUT", "close")}
    assert (await rig.entries(), brain.requests) == ([], [])


@pytest.mark.parametrize("item", [b"0", b"{}"])
async def test_a_huge_mcp_batch_is_refused_before_it_is_taken_apart(rig, brain, monkeypatch, item):
    monkeypatch.delattr(rpc, "Message")
    body = gzip.compress(b"[%b]" % b",".join([item] * 300_001))

    answer = await wire.exchange(
        rig.url, wire.request("POST", "/mcp", HEAD[2], "Content-Encoding: gzip", body=body)
    )

    assert (answer.status, brain.requests) == (400, [])
    assert "300,001 items is over the limit of 4,000" in json.loads(answer.body)["error"]["message"]
