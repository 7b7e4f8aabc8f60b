"""However a caller uses its socket, it gets what the real DuckBrain gives it."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from proxy import answers
from proxy.duckbrain.address import parse_address
from proxy.server import connections
from proxy.server.connections import Framer
from proxy.testing import Fault
from tests import wire
from tests.behaviour.mcp.calls import HEADERS, output, remember
from tests.harness import narration

WRITE = ("POST", "/api/memories?namespace=h3", "Content-Type: application/json")
BODY = json.dumps(narration()).encode()
CHUNKS = b'%X;a="b c"\r\n%b\r\n0\r\nX-Trailer: 1\r\n\r\n' % (len(BODY), BODY)
CHUNKED = wire.request(*WRITE, "Transfer-Encoding: chunked")
HEALTH = wire.request("GET", "/health")
LAST = wire.request("GET", "/health", "Connection: close")


async def statuses(reader):
    """Of every answer, up to the end of the connection."""
    found = []
    with suppress(asyncio.IncompleteReadError):
        while True:
            found.append((await wire.read_message(reader)).status)
    return found


ODD = {
    "a second type": (wire.write_request("Content-Type: text/plain") + LAST, [201, 200]),
    "a second host and agent": (
        wire.write_request("Host: x", "User-Agent: a", "user-agent: b") + LAST,
        [201, 200],
    ),
    "an empty port": (wire.write_request(host="localhost:") + LAST, [201, 200]),
    "spaces after a value": (wire.write_request(host="localhost \t") + LAST, [201, 200]),
    "300 headers": (wire.write_request(*["X-A: a"] * 300) + LAST, [201, 200]),
    "a list of expectations": (wire.write_request("Expect: 100-continue, x") + LAST, [100, 201, 200]),
    "an unknown expectation": (wire.request("GET", "/health", "Expect: x") + LAST, [417, 200]),
    "a websocket offer": (wire.write_request("Connection: Upgrade", "Upgrade: websocket") + LAST, [201, 200]),
    "blank lines": (b"\r\n\n" + wire.write_request() + b"\r\n" + LAST, [201, 200]),
    "HTTP/1.0, then junk": (wire.write_request().replace(b"HTTP/1.1", b"HTTP/1.0") + b"junk", [201]),
    "more after close": (LAST + HEALTH, [200]),
    "junk after a write": (wire.write_request() + b"junk", [201, 400]),
    "a long pipeline": (wire.request("GET", "/_proxy/health", "X: " + "x" * 9000) * 80 + LAST, [200] * 81),
    "an asterisk": (wire.request("OPTIONS", "*") + LAST, [200, 200]),
    "chunks and a trailer": (CHUNKED + CHUNKS + LAST, [201, 200]),
    "two codings": (
        CHUNKED.replace(b"Transfer", b"Transfer-Encoding: identity\r\nTransfer") + CHUNKS + LAST,
        [201, 200],
    ),
}
BROKEN = {
    "TLS": (b"\x16\x03\x01\x02\x00", 400),
    "bare line feeds": (HEALTH.replace(b"\r", b""), 400),
    "a bad chunk": (CHUNKED + b"2\r\n{}}\r\n", 400),
    "two framings": (wire.request(*WRITE, "Transfer-Encoding: chunked", body=CHUNKS) + LAST, 400),
    "two lengths": (wire.write_request("Content-Length: 0") + LAST, 400),
    "an endless head": (HEALTH[:-2] + b"X: x\r\n" * 11_000, 431),
}


async def test_odd_requests_are_answered_as_duckbrain_answers_them(rig):
    for name, (data, expected) in ODD.items():
        async with wire.connected(rig.url, data) as (reader, _):
            assert await statuses(reader) == expected, name


async def test_broken_requests_are_refused_at_once_and_go_nowhere(rig, brain):
    for name, (data, expected) in BROKEN.items():
        async with wire.connected(rig.url, data) as (reader, _):
            assert await statuses(reader) == [expected], name
    assert (await rig.entries(), brain.requests) == ([], [])


@given(st.lists(st.integers(0, 700), max_size=12))
def test_requests_are_told_apart_wherever_the_packets_end(cuts):
    requests = [HEALTH, wire.request(*WRITE, body=HEALTH), CHUNKED + CHUNKS, wire.write_request()]
    stream, framer, found = b"".join(requests), Framer(), []
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        framer.buffer += stream[start:end]
        while True:
            begun = found.pop() if framer.in_body else b""
            piece = framer.read()
            found += [begun + piece] if begun + piece else []
            if not piece:
                break

    assert [sorted(each.split(b"\r\n")) for each in found] == [
        sorted(each.split(b"\r\n")) for each in requests
    ]


async def test_an_answer_that_does_not_wait_for_the_body_is_relayed(idle_rig):
    async def answer_the_head(reader, writer):
        await wire.read_message(reader, head_only=True)
        writer.write(wire.OK)
        writer.close()

    async with await asyncio.start_server(answer_the_head, "127.0.0.1", 0) as server:
        rig = await idle_rig.start(
            upstream=parse_address(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        )
        assert (await wire.exchange(rig.url, wire.request("GET", "/x", "Content-Length: 2"))).body == b"ok"


async def half_closed(rig, data):
    async with wire.connected(rig.url, data) as (reader, writer):
        writer.write_eof()
        return await statuses(reader)


async def test_a_caller_that_closes_its_half_gets_every_answer_and_then_the_end(rig):
    pipeline = wire.write_request(key="/a") + HEALTH + CHUNKED + CHUNKS + wire.request("GET", "/_proxy/ready")

    assert await half_closed(rig, pipeline + b"\r\n") == [201, 200, 201, 200]
    assert await half_closed(rig, b"") == []
    assert await half_closed(rig, HEALTH + HEALTH[:-1]) == [200, 400]
    assert await half_closed(rig, wire.write_request(key="/cut")[:-1]) == [400]
    assert len(await rig.entries()) == 2


async def test_it_gets_the_beginning_of_a_stream_which_then_ends(rig, brain):
    async with wire.connected(rig.url, wire.request("GET", "/api/events/h3")) as (reader, writer):
        writer.write_eof()
        assert b"connected" in await reader.read()
    await brain.until(lambda: brain.subscribers == 0)


async def test_it_gets_a_whole_batch(rig, brain):
    batch = json.dumps([remember(f"/{number}", call_id=number) for number in range(3)]).encode()
    lines = [f"{name}: {value}" for name, value in HEADERS.items()]
    async with wire.connected(rig.url, wire.request("POST", "/mcp", *lines, body=batch)) as (reader, writer):
        writer.write_eof()
        answer = await wire.read_message(reader)

    assert [output(each)["id"] for each in json.loads(answer.body)] == [r["id"] for r in brain.records("h3")]
    assert len(brain.records("h3")) == 3


async def test_it_may_have_gone_so_it_keeps_its_credit_for_one_repeat(rig):
    assert await half_closed(rig, wire.write_request()) == [201]

    repeats = [await wire.exchange(rig.url, wire.write_request()) for _ in range(3)]

    assert [each.values("outbox-id") for each in repeats] == [["1"], ["2"], ["3"]]


async def test_it_is_told_of_a_refusal_but_may_not_hear_so_its_write_is_parked(rig):
    assert await half_closed(rig, wire.write_request(domain="no such domain")) == [400]
    assert [entry.state for entry in await rig.entries()] == ["parked"]


async def test_it_is_answered_when_its_write_has_waited_behind_another(rig, brain):
    post = brain.inject(Fault.hold())
    first = asyncio.create_task(rig.post(content="first"))
    await post.reached.wait()
    second = asyncio.create_task(half_closed(rig, wire.write_request()))
    await rig.until(lambda entries: len(entries) == 2)
    await rig.request("GET", "/_proxy/ready")  # by its answer the proxy has seen the half close
    post.release()

    assert ((await first).status, await second) == (201, [201])
    await rig.request("GET", "/_proxy/ready")
    assert rig.proxy.engine.leader.workers.deliveries == {}


async def test_a_caller_that_left_while_the_proxy_was_busy_keeps_its_credit(rig, monkeypatch):
    about_write = answers.about_write
    with socket.create_connection(("127.0.0.1", URL(rig.url).port)) as caller:
        monkeypatch.setattr(answers, "about_write", lambda outcome: caller.close() or about_write(outcome))
        caller.sendall(wire.write_request())
        await rig.drained()
        await rig.request("GET", "/_proxy/ready")

    assert (await wire.exchange(rig.url, wire.write_request())).values("outbox-id") == ["1"]


async def test_a_body_may_take_longer_than_the_deadline_while_it_keeps_coming(virtual_clock, idle_rig):
    rig = await idle_rig.start(deadline=3)
    write = wire.write_request()
    async with wire.connected(rig.url, write[:-4]) as (reader, writer):
        for byte in write[-4:]:
            await asyncio.sleep(2)
            writer.write(bytes([byte]))
        assert (await wire.read_message(reader)).status == 201


async def test_a_quoted_idempotency_key_is_the_bare_one(rig):
    spellings = ["a", '"a"', '"a', 'a"b\\', r'"a\"b\\"']
    ids = [(await rig.post(headers={"Idempotency-Key": each})).entry_id for each in spellings]
    assert ids == [1, 1, 2, 3, 3]


@pytest.fixture
async def cramped(idle_rig, monkeypatch):
    """A proxy with room for four connections."""
    monkeypatch.setattr(connections, "_capacity", lambda: 4)
    monkeypatch.setattr(connections, "_LEAST_IDLE", 0.1)
    monkeypatch.setattr(connections, "_LONGEST_STANDSTILL", 0.2)
    return await idle_rig.start()


@pytest.mark.parametrize(
    "sent",
    [b"", HEALTH[:-2], HEALTH, wire.write_request()[:-1], wire.request("GET", "/api/events/h3")],
    ids=["silent", "half a head", "kept alive", "half a body", "a stream"],
)
async def test_connections_that_only_take_up_room_give_way_and_a_waiting_write_does_not(cramped, brain, sent):
    post = brain.inject(Fault.hold())
    waiting = asyncio.create_task(cramped.post("/first"))
    await post.reached.wait()
    async with AsyncExitStack() as crowd, asyncio.timeout(15):
        for _ in range(6):
            await crowd.enter_async_context(wire.connected(cramped.url, sent))

        assert (await cramped.post("/second")).status == 201

    post.release()
    assert (await waiting).status == 201


async def test_an_idle_connection_is_closed_in_time_and_a_stream_is_not(idle_rig, monkeypatch):
    monkeypatch.setattr(connections, "_LONGEST_IDLE", 0.3)
    rig = await idle_rig.start()
    async with wire.connected(rig.url, wire.request("GET", "/api/events/h3")) as (stream, _):
        await stream.readuntil(b"connected")
        async with wire.connected(rig.url) as (silent, _):
            assert await silent.read() == b""

        await rig.request("POST", "/api/events/h3/broadcast", json={"type": "late", "data": {}})
        assert await stream.readuntil(b"late")
