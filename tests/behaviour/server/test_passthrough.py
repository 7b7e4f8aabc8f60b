"""Pass-through, against an upstream that shows and sends exact bytes."""

import asyncio
import gzip
import io
import json
from contextlib import AsyncExitStack
from random import Random

import pytest

from proxy.duckbrain import client
from proxy.duckbrain.address import parse_address
from tests import wire

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
async def upstream():
    async with wire.Scripted() as server:
        yield server


@pytest.fixture
async def url(upstream, idle_rig):
    # By name, since a cookie jar ignores what a bare address sets.
    await idle_rig.start(upstream=parse_address(upstream.url.replace("127.0.0.1", "localhost")))
    return idle_rig.url


async def drop(reader, writer):
    """Close without a reply."""


async def test_the_target_goes_out_as_it_came(url, upstream):
    targets = ["/a%3Ab/%2e%2e/c%7E", "//a/../b/./", "/x?", "/x?a=%2f+%20&a&b=%zz", "/%0a%00", "/_proxyish"]
    for target in targets:
        assert (await wire.exchange(url, wire.request("GET", target))).body == b"ok"
    assert [seen.first_line for seen in upstream.requests] == [f"GET {each} HTTP/1.1" for each in targets]


@pytest.mark.parametrize(("method", "body"), [("GET", b""), ("POST", b"{}"), ("PROPFIND", b"{}")])
async def test_no_header_is_added_but_via(url, upstream, method, body):
    answer = await wire.exchange(url, wire.request(method, "/x", "X-API-Key: k", body=body))

    [seen] = upstream.requests
    assert {name for name, _ in seen.headers} == {
        "Host",
        "X-API-Key",
        "Via",
        *["Content-Length"] * bool(body),
    }
    assert seen.values("host") == [upstream.url.replace("http://127.0.0.1", "localhost")]
    assert seen.values("via")[0].startswith("1.1 duckbrain-proxy")
    assert answer.headers == [("Content-Length", "2")]


async def test_repeated_headers_all_pass_in_any_spelling(url, upstream):
    upstream.replies = [
        b"HTTP/1.1 418 Tea\r\nSet-Cookie: a=1\r\nset-cookie: b=2\r\nContent-Length: 0\r\n\r\n"
    ]
    answer = await wire.exchange(
        url, wire.request("GET", "/x", "X-N: 1", "x-n: 2", "X-N: 3", "VIA: 1.1 edge")
    )

    assert upstream.requests[0].values("x-n") == ["1", "2", "3"]
    assert upstream.requests[0].values("via")[0] == "1.1 edge"
    assert (answer.first_line, answer.values("set-cookie")) == ("HTTP/1.1 418 Tea", ["a=1", "b=2"])


async def test_hop_by_hop_headers_stop_at_the_proxy(url, upstream):
    hops = [
        "Connection: X-Hop",
        "X-Hop: 1",
        "Keep-Alive: timeout=5",
        "TE: trailers",
        "Proxy-Authorization: p",
    ]
    upstream.replies = ["\r\n".join(["HTTP/1.1 200 OK", *hops, "Content-Length: 0", "", ""]).encode()]

    answer = await wire.exchange(url, wire.request("GET", "/x", *hops))

    assert [name for name, _ in upstream.requests[0].headers] == ["Host", "Via"]
    assert answer.headers == [("Content-Length", "0")]


async def test_one_callers_cookie_does_not_reach_the_next(url, upstream):
    upstream.replies = [b"HTTP/1.1 200 OK\r\nSet-Cookie: session=one\r\nContent-Length: 0\r\n\r\n"]
    await wire.exchange(url, wire.request("GET", "/x", "Cookie: own=1; bare"))
    await wire.exchange(url, wire.request())
    assert [seen.values("cookie") for seen in upstream.requests] == [["own=1; bare"], []]


async def test_nothing_is_inflated_in_either_direction(url, upstream):
    packed = gzip.compress(b"x" * 1000)
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(packed)
    upstream.replies = [head + packed]

    answer = await wire.exchange(url, wire.request("PUT", "/x", "Content-Encoding: gzip", body=packed))

    for message in (upstream.requests[0], answer):
        assert (message.body, message.values("content-encoding")) == (packed, ["gzip"])


async def test_a_redirect_is_left_to_the_caller(url, upstream):
    upstream.replies = [b"HTTP/1.1 307 Moved\r\nLocation: /y\r\nContent-Length: 0\r\n\r\n"]
    answer = await wire.exchange(url, wire.request())
    assert (answer.status, answer.values("location"), len(upstream.requests)) == (307, ["/y"], 1)


@pytest.mark.parametrize(("method", "body"), [("PUT", b"{}"), ("PUT", b""), ("DELETE", b""), ("POST", b"{}")])
async def test_a_change_is_not_resent_when_its_socket_drops(url, upstream, method, body):
    upstream.replies = [wire.OK, drop]
    await wire.exchange(url, wire.request())  # aiohttp resends on a connection that it has used before

    answer = await wire.exchange(url, wire.request(method, "/api/memories/1", body=body))

    assert (answer.status, json.loads(answer.body)["code"]) == (502, "UPSTREAM_UNAVAILABLE")
    assert len(upstream.requests) == 2


async def test_an_idle_connection_is_closed_before_duckbrain_would(upstream, idle_rig, monkeypatch):
    assert client._KEEP_ALIVE < 5
    monkeypatch.setattr(client, "_KEEP_ALIVE", 0.05)
    rig = await idle_rig.start(upstream=parse_address(upstream.url))

    assert (await rig.request("GET", "/x")).body == b"ok"

    async with asyncio.timeout(12):  # aiohttp's own is 15 s
        await upstream.hang_ups.get()


@pytest.mark.parametrize("chunked", [None, True])
async def test_big_bodies_pass_both_ways(url, upstream, idle_rig, chunked):
    big = Random(1).randbytes(5 * 2**20)
    upstream.replies = [CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(big), big)]

    answer = await idle_rig.request("POST", "/mcp", data=io.BytesIO(big), chunked=chunked)

    assert upstream.requests[0].body == big
    assert answer.body == big


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("HEAD", "200 OK\r\nContent-Length: 123"),
        ("HEAD", "200 OK\r\nEtag: x"),
        ("DELETE", "204 No Content\r\nEtag: x"),
        ("GET", "304 Not Modified\r\nEtag: x"),
    ],
)
async def test_an_answer_without_a_body_gets_none_and_keeps_the_connection(url, upstream, method, head):
    reply = f"HTTP/1.1 {head}\r\n\r\n".encode()
    upstream.replies = [reply]
    async with wire.connected(url, wire.request(method)) as (reader, writer):
        assert await reader.readuntil(b"\r\n\r\n") == reply
        writer.write(wire.request())
        assert await reader.readexactly(len(wire.OK)) == wire.OK


async def test_a_body_that_follows_its_head_is_relayed_as_it_comes(url, upstream):
    head, go_on = b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n", asyncio.Event()

    async def in_two(reader, writer):
        writer.write(head + b"ab")
        await go_on.wait()
        writer.write(b"cd")

    upstream.replies = [in_two]
    async with wire.connected(url, wire.request()) as (reader, _):
        assert await reader.readuntil(b"ab") == head + b"ab"
        go_on.set()
        assert await reader.readexactly(2) == b"cd"


@pytest.mark.parametrize(
    "half", [CHUNKED + b"2\r\nok\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok"]
)
async def test_half_an_answer_is_not_passed_off_as_whole(url, upstream, half):
    async def cut_short(reader, writer):
        writer.write(half)

    upstream.replies = [cut_short]
    with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
        await wire.exchange(url, wire.request())


@pytest.mark.parametrize(("reply", "cause"), [(b"", "gave no reply within"), (b"SSH-2.0\r\n\r\n", "in HTTP")])
async def test_an_upstream_that_is_silent_or_no_web_server_gives_502(upstream, idle_rig, reply, cause):
    rig = await idle_rig.start(upstream=parse_address(upstream.url), upstream_timeout=30 if reply else 1)
    upstream.replies = [reply]

    answer = await rig.request("GET", "/x")

    assert answer.status == 502
    assert cause in answer.json["error"]


async def test_a_stream_is_relayed_as_it_comes_and_outlives_the_upstream_timeout(idle_rig, brain):
    rig = await idle_rig.start(upstream_timeout=1)
    async with wire.connected(rig.url, wire.request("GET", "/api/events/h3")) as (reader, _):
        await reader.readuntil(b"connected")
        await asyncio.sleep(1.1)  # the passing of time is what is tested
        await rig.request("POST", "/api/events/h3/broadcast", json={"type": "late", "data": {}})
        assert await reader.readuntil(b"late")


async def test_many_streams_starve_nothing_and_end_with_their_callers(rig, brain):
    async with AsyncExitStack() as streams:
        for _ in range(120):
            stream = wire.connected(rig.url, wire.request("GET", "/api/events/h3"))
            reader, _ = await streams.enter_async_context(stream)
            await reader.readuntil(b"connected")

        assert brain.subscribers == 120
        assert (await rig.post()).status == 201
        assert (await rig.request("GET", "/health")).status == 200

    await brain.until(lambda: brain.subscribers == 0)
