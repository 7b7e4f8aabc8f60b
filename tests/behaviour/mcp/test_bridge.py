"""A session over stdio, beside a running proxy."""

import io
import json

import pytest

from proxy.streams import read_lines
from proxy.testing import Fault
from tests.behaviour.engine.helpers import contents
from tests.behaviour.mcp.calls import (
    everywhere,
    initialize,
    output,
    refusal,
    remember,
    request,
    send,
    sends,
    tool_call,
    tool_names,
    tool_reply,
)

PING = request("ping", "p")
PONG = {"jsonrpc": "2.0", "id": "p", "result": {}}


def cancel(call_id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": call_id}}


def is_recall(seen):
    return b'"recall"' in seen.body


@pytest.fixture
async def bridge(rig, bridges):
    return bridges()


@pytest.mark.parametrize("generation", ["august", "november"])
async def test_every_tool_is_relayed_and_writes_are_entries(rig, brain, bridges):
    brain.api_keys = ["the-key"]
    bridge = bridges(key="the-key")
    await bridge.ask(initialize("2025-06-18"))
    assert "recall" in tool_names(await bridge.ask(request("tools/list")))
    memory_id = output(await bridge.ask(remember()))["id"]
    recall = tool_call("recall", {"key": "/k", "namespace": "h3"})

    assert [each["id"] for each in output(await bridge.ask(recall))["memories"]] == [memory_id]
    assert output(await bridge.ask(tool_call("forget", {"id": memory_id, "namespace": "h3"})))["success"]
    assert [(each.operation, each.state) for each in await rig.entries()] == [
        ("create", "confirmed"),
        ("remove", "confirmed"),
    ]
    names = ("MCP-Protocol-Version", "Mcp-Method", "Mcp-Name")
    assert [sends(brain)[0].headers[name] for name in names] == ["2025-06-18", "tools/call", "remember"]


async def test_a_name_that_no_header_can_hold_is_encoded(bridge, brain):
    assert "not found" in (await bridge.ask(tool_call("é\r\nX: y", {})))["result"]["content"][0]["text"]
    assert brain.requests[-1].headers["Mcp-Name"] == "=?base64?w6kNClg6IHk=?="


async def test_a_refused_key_says_where_the_key_comes_from(rig, brain, bridges):
    brain.api_keys = ["the-key"]
    bridge = bridges(key="a-wrong-key")

    assert "DUCKBRAIN_API_KEY" in (await bridge.ask(initialize()))["error"]["message"]
    assert refusal(await bridge.ask(remember())).startswith("The memory is not stored.")


async def test_the_namespace_is_filled_in_and_switched_for_this_session_alone(rig, brain, bridges):
    await rig.request("POST", "/api/namespaces", json={"name": "other"})
    bridge = bridges(namespace="h3")
    bridge.send(
        remember("/a", "first", namespace=None, call_id=1),
        tool_call("switch_namespace", {"name": "other"}, 2),
        remember("/a", "second", namespace=None, call_id=3),
        remember("/b", "named", namespace="third", call_id=4),
    )
    said = {each["id"]: output(each) for each in [await bridge.receive() for _ in range(4)]}
    await send(rig, remember("/c", "somebody else's", namespace=None))

    assert said[2] == {"success": True, "previous": "h3", "current": "other"}
    assert everywhere(brain) == {
        "default": ["somebody else's"],
        "h3": ["first"],
        "other": ["second"],
        "third": ["named"],
    }
    assert "not found" in refusal(await bridge.ask(tool_call("switch_namespace", {"name": "missing"})))
    [found] = output(await bridge.ask(tool_call("recall", {"key": "/a"})))["memories"]
    assert found["embedding_text"] == "second"


async def test_a_tool_without_a_namespace_is_given_none(rig, brain, bridges):
    bridge = bridges(namespace="h3")
    tools = [{"name": "stats", "inputSchema": {"type": "object", "properties": {}}}]
    brain.inject(Fault.reply(200, {"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}}), "any")
    await bridge.ask(request("tools/list"))

    for name in ("stats", "list_namespaces"):
        await bridge.ask(tool_call(name, {}))
        assert json.loads(brain.requests[-1].body)["params"]["arguments"] == {}


@pytest.mark.parametrize("generation", ["november"])
async def test_a_search_of_all_namespaces_is_given_none(rig, brain, bridges):
    bridge = bridges(namespace="h3")
    await bridge.ask(remember(namespace=None, allNamespaces=True))
    await bridge.ask(remember(text="elsewhere", namespace="other"))

    for is_all, count in ((True, 2), (False, 1)):
        found = await bridge.ask(tool_call("recall", {"key": "/k", "allNamespaces": is_all}))
        assert output(found)["count"] == count
    assert everywhere(brain) == {"h3": ["a memory"], "other": ["elsewhere"]}


async def test_a_duckbrain_that_cannot_search_all_namespaces_searches_the_session_s(rig, brain, bridges):
    bridge = bridges(namespace="h3")
    tools = [{"name": "recall", "inputSchema": {"type": "object", "properties": {"namespace": {}}}}]
    brain.inject(Fault.reply(200, {"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}}), "any")
    await bridge.ask(request("tools/list"))
    brain.seed("h3", "/k", "a memory")

    assert output(await bridge.ask(tool_call("recall", {"key": "/k", "allNamespaces": True})))["count"] == 1


async def test_a_listing_shows_the_session_s_namespace_which_follows_a_new_default(rig, brain, bridges):
    bridge = bridges(namespace="h3")
    listing = {"success": True, "namespaces": [], "currentNamespace": "default"}
    for reply in ({"success": True}, listing):
        brain.inject(Fault.reply(200, tool_reply(reply)), on=lambda seen: b"_namespace" in seen.body)
    await bridge.ask(tool_call("create_namespace", {"name": "new", "setDefault": True}))

    assert json.loads(brain.requests[-1].body)["params"]["arguments"] == {"name": "new", "setDefault": False}
    assert output(await bridge.ask(tool_call("list_namespaces", {}))) == listing | {"currentNamespace": "new"}


async def test_without_a_namespace_a_switch_is_duckbrain_s(rig, brain, bridge):
    await rig.request("POST", "/api/namespaces", json={"name": "other"})
    bridge.send(tool_call("switch_namespace", {"name": "other"}), remember(namespace=None, call_id=2))
    await bridge.end()

    assert everywhere(brain) == {"other": ["a memory"]}


async def test_calls_run_side_by_side(bridge, brain):
    held = brain.inject(Fault.hold(), on="remember")
    bridge.send(remember("/slow", call_id="slow"))
    await held.reached.wait()

    assert (await bridge.ask(remember("/quick", call_id="quick")))["id"] == "quick"
    held.release()
    assert (await bridge.receive())["id"] == "slow"


async def test_writes_to_a_key_keep_their_order_and_the_end_of_input_waits_for_them(bridge, brain):
    texts = list("abaacabb")
    bridge.send(*(remember(text=text, call_id=number) for number, text in enumerate(texts)))

    assert [output(each)["success"] for each in await bridge.end()] == [True] * len(texts)
    assert contents(brain) == texts


async def test_a_read_that_hangs_does_not_keep_the_bridge_alive(bridge, brain):
    brain.inject(Fault.hold(), on=is_recall)
    bridge.send(tool_call("recall", {"key": "/k"}))

    assert await bridge.end() == []


async def test_a_cancelled_call_gets_no_answer_and_its_write_is_made_once(rig, bridge, brain):
    brain.inject(Fault.hold(), on=is_recall)
    bridge.send(tool_call("recall", {"key": "/k"}, "r"), cancel("r"), remember(call_id=7), cancel(7))
    await rig.drained()

    assert await bridge.ask(PING) == PONG
    assert output(await bridge.ask(remember(call_id=8)))["id"] == brain.records("h3")[0]["id"]
    assert (await bridge.end(), contents(brain)) == ([], ["a memory"])


async def test_the_retry_of_a_cancelled_call_is_written_if_its_record_is_gone(rig, bridge, brain):
    bridge.send(remember(), cancel(1))
    [entry] = await rig.drained()
    await rig.request("DELETE", f"/api/memories/{entry.memory_id}?namespace=h3")

    assert output(await bridge.ask(remember(call_id=2)))["id"] != entry.memory_id


async def test_cancelled_calls_keep_a_b_a(bridge, brain):
    bridge.send(remember(text="a"), cancel(1), remember(text="b", call_id=2), cancel(2))
    await bridge.ask(remember(text="a", call_id=3))

    assert contents(brain) == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("line", "code", "call_id"),
    [
        (b'{"jsonrpc": "2.0", "id": 1, "meth', -32700, None),
        (json.dumps(remember(text="é"), ensure_ascii=False).encode("latin-1"), -32700, 1),
        (b'{"id": 7, "params": ' + b"[" * 100_000, -32600, 7),
        (b"[" * 100_000, -32600, None),
        (b"[]", -32600, None),
        (b"5", -32600, None),
        (remember(call_id=None), -32600, None),
        (remember(call_id=True), -32600, None),
        (remember() | {"jsonrpc": "1.0"}, -32600, 1),
        ({"jsonrpc": "2.0", "id": "x", "method": 5}, -32600, "x"),
    ],
    ids=lambda each: str(each)[:30],
)
async def test_a_broken_line_gets_an_error_and_the_session_goes_on(bridge, brain, line, code, call_id):
    said = await bridge.ask(line)

    assert (said["error"]["code"], said["id"]) == (code, call_id)
    assert (await bridge.ask(PING), sends(brain)) == (PONG, [])


@pytest.mark.parametrize(
    ("text", "call_id"),
    [
        ('{"jsonrpc": "2.0", "id": 7, "params": {"id": 1, "text": "%s"}}', 7),
        ('{"method":"tools/call","params":{"text":"%s","id":1},"jsonrpc":"2.0","id":"b"}', "b"),
        ('{"params": {"id": 1, "text": "%s", "id": 1}}', None),
        ('{"id": 007, "params": {"text": "%s"}}', None),
    ],
)
async def test_an_oversized_line_gets_an_error_with_its_id(bridge, text, call_id):
    bridge.send(*read_lines(io.BytesIO(f"{text % ('x' * 5000)}\n{json.dumps(PING)}".encode()), 1000))
    said, pong = await bridge.end()

    assert (said["id"], "too long" in said["error"]["message"], pong) == (call_id, True, PONG)


async def test_blank_lines_a_bom_and_responses_are_no_errors_and_a_batch_is_answered(bridge):
    bridge.send(b"\r\n", PONG, b"\xef\xbb\xbf" + json.dumps([PING, cancel(5), remember()]).encode() + b"\r\n")
    [[pong, written]] = await bridge.end()

    assert (pong, output(written)["success"]) == (PONG, True)


async def test_a_memory_that_is_too_large_is_a_tool_error(bridge):
    assert refusal(await bridge.ask(remember(text="x" * 200_000))).startswith("The memory is not stored.")


async def test_a_first_session_in_an_outage_gets_remember_and_later_the_rest(bridge, brain):
    await brain.stop()

    assert (await bridge.ask(request("server/discover")))["error"]["code"] == -32601
    assert (await bridge.ask(initialize("2025-03-26")))["result"]["protocolVersion"] == "2025-03-26"
    assert tool_names(await bridge.ask(request("tools/list"))) == ["remember"]
    assert "is queued" in refusal(await bridge.ask(remember()))
    await brain.start()
    assert (await bridge.receive())["method"] == "notifications/tools/list_changed"
    assert "recall" in tool_names(await bridge.ask(request("tools/list")))


async def test_an_agent_s_own_retry_joins_also_from_another_session(rig, brain, bridges):
    await brain.stop()
    await bridges().ask(remember())
    await brain.start()
    await rig.drained()

    assert output(await bridges().ask(remember(call_id=2)))["id"] == brain.records("h3")[0]["id"]
    assert contents(brain) == ["a memory"]
