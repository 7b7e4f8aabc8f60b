"""Batches, and everything on `/mcp` that is no `remember`."""

import gzip
import json

import pytest

from proxy.testing import Fault
from tests import wire
from tests.behaviour.engine.helpers import contents
from tests.behaviour.mcp.calls import HEADERS, everywhere, output, remember, send, sends, tool_call

PING = {"jsonrpc": "2.0", "id": "p", "method": "ping"}
NOTICE = {"jsonrpc": "2.0", "method": "notifications/initialized"}


def as_bytes(message):
    return json.dumps(message, indent=1).encode()


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        pytest.param(as_bytes(PING), {}, 200, id="ping"),
        pytest.param(as_bytes(NOTICE), {}, 202, id="notification"),
        pytest.param(as_bytes([PING, tool_call("recall", {"key": "remember"})]), {}, 200, id="batch"),
        pytest.param(b" [ ] ", {}, 202, id="empty batch"),
        pytest.param(gzip.compress(as_bytes(PING), mtime=0), {"Content-Encoding": "gzip"}, 200, id="gzip"),
        pytest.param(as_bytes([[remember()]]), {}, 400, id="nested"),
        pytest.param(as_bytes(remember())[:-1], {}, 400, id="broken"),
        pytest.param(b"", {}, 400, id="empty"),
        pytest.param(as_bytes(remember()), {"Content-Type": "text/plain"}, 415, id="not JSON"),
        pytest.param(as_bytes(remember(text="x" * 10**6 * 2)), {}, 500, id="huge"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_what_cannot_write_passes_through_unchanged(rig, brain, body, headers, status):
    answer = await send(rig, body, headers=headers | {"Mcp-Session-Id": "s"})

    [seen] = brain.requests
    assert (answer.status, seen.body, seen.headers["Mcp-Session-Id"]) == (status, body, "s")
    assert (await rig.entries(), everywhere(brain)) == ([], {})


async def test_an_event_stream_passes_through(rig, brain):
    brain.streams_mcp = True

    answer = await send(rig, PING)

    assert (answer.headers["Content-Type"], answer.body[:14]) == ("text/event-stream", b"event: message")


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        pytest.param(b"anything", {"Content-Encoding": "br"}, 415, id="brotli"),
        pytest.param(
            as_bytes(remember()), {"Content-Type": "application/json;charset=utf-7"}, 415, id="utf-7"
        ),
        pytest.param(b"[" * 40_000 + b"]" * 40_000, {}, 400, id="deep"),
        pytest.param(as_bytes([remember(), [remember()]]), {}, 400, id="batch in a batch"),
        pytest.param(as_bytes([remember()] * 101), {}, 400, id="long batch"),
    ],
)
async def test_a_body_that_could_hide_a_write_is_refused_and_kept(rig, brain, body, headers, status):
    answer = await send(rig, body, headers=headers)

    assert (answer.status, answer.json["error"]["data"]["outbox"]["state"]) == (status, "rejected")
    assert brain.requests == []


@pytest.mark.parametrize("streams", [False, True])
async def test_each_write_of_a_batch_is_its_own_entry_and_the_order_holds(rig, brain, streams):
    if streams:
        brain.streams_mcp = True
    await rig.request("POST", "/api/namespaces", json={"name": "b"})
    brain.inject(Fault.lost_reply(), on="remember")
    batch = [
        remember(text="one", call_id=1, namespace=None),
        NOTICE,
        tool_call("switch_namespace", {"name": "b"}, 2),
        remember("no slash", call_id=3),
        remember(text="two", call_id=4, namespace=None),
        tool_call("recall", {"key": "/k"}, 5),
    ]

    answer = await send(rig, gzip.compress(as_bytes(batch)), headers={"Content-Encoding": "gzip"})

    assert [each["id"] for each in answer.json] == [1, 2, 3, 4, 5]
    assert [output(each).get("success") for each in answer.json] == [True, True, False, True, None]
    assert output(answer.json[-1])["memories"][0]["id"] == output(answer.json[-2])["id"]
    assert everywhere(brain) == {"b": ["two"], "default": ["one"]}
    assert [entry.state for entry in await rig.entries()] == ["confirmed", "rejected", "confirmed"]


async def test_a_batch_ends_where_its_caller_hangs_up_and_a_retry_completes_it(rig, brain):
    batch = [remember("/a", "a"), remember("/b", "b", call_id=2)]
    held = brain.inject(Fault.hold(), on="remember")
    lines = [f"{name}: {value}" for name, value in HEADERS.items()]
    async with wire.connected(rig.url, wire.request("POST", "/mcp", *lines, body=as_bytes(batch))):
        await held.reached.wait()
    held.release()

    assert [entry.key for entry in await rig.drained()] == ["/a"]
    await send(rig, batch)
    assert contents(brain) == ["a", "b"]


async def test_a_part_of_a_batch_keeps_its_spelling(rig, brain):
    part = json.dumps(remember(text="], é", attributes={"n": "N"}), indent=2).replace('"N"', "1.0e2").encode()

    answer = await send(rig, b"\n[ %b ,\t%b]" % (as_bytes(NOTICE), part))

    assert (sends(brain)[0].body, answer.json["id"]) == (part, 1)


async def test_a_failed_message_does_not_hide_the_writes_beside_it(rig, brain):
    brain.inject(Fault.reset(), on=lambda seen: b"ping" in seen.body)

    failure, success = (await send(rig, [PING, remember()])).json

    assert (failure["id"], "UPSTREAM_UNAVAILABLE" in failure["error"]["message"]) == ("p", True)
    assert output(success)["id"] == brain.records("h3")[0]["id"]


async def test_a_batch_that_is_refused_throughout_keeps_the_status(rig, brain):
    brain.api_keys = ["key-one"]

    assert (await send(rig, [PING, remember()])).status == 401


async def test_an_idempotency_key_covers_each_write_of_a_batch(rig, brain):
    for _ in range(2):
        await send(
            rig, [remember("/a", "a"), remember("/b", "b", call_id=2)], headers={"Idempotency-Key": "i"}
        )

    assert contents(brain) == ["a", "b"]
