"""A session over HTTP that begins, or goes on, while DuckBrain is down."""

import pytest
from mcp_types.methods import validate_server_result
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS

from outbox import summary
from proxy.testing import Fault
from tests.behaviour.mcp.calls import (
    failed,
    initialize,
    output,
    remember,
    request,
    send,
    sends,
    stored,
    tool_call,
    tool_names,
)

NOTICE = {"jsonrpc": "2.0", "method": "notifications/initialized"}
ONE, TWO = {"X-API-Key": "the-first-key"}, {"X-API-Key": "the-second-key"}


async def open_session(rig, headers=None):
    return [(await send(rig, each, headers=headers)).json for each in (initialize(), request("tools/list"))]


async def test_a_session_begins_from_the_last_answers_also_after_a_restart(rig, brain):
    usual = await open_session(rig, ONE)
    await brain.stop()
    await rig.start()

    assert await open_session(rig, ONE) == usual
    assert (await send(rig, NOTICE, headers=ONE)).status == 202
    pong = await send(rig, request("ping", "p"), headers=ONE)
    assert pong.json == {"jsonrpc": "2.0", "id": "p", "result": {}}
    assert "last answers" in pong.headers["Outbox-Warning"]
    assert not any(b"the-first-key" in file.read_bytes() for file in rig.settings.outbox.parent.iterdir())


@pytest.mark.parametrize("headers", [TWO, {}])
async def test_one_credential_does_not_get_the_answers_of_another(rig, brain, headers):
    await open_session(rig, ONE)
    await brain.stop()

    for message in (initialize(), request("ping"), request("tools/list")):
        assert (await send(rig, message, headers=headers)).status == 502


async def test_a_revoked_key_loses_its_answers(rig, brain):
    await open_session(rig, ONE)
    brain.api_keys = ["the-second-key"]

    assert (await send(rig, initialize(), headers=ONE)).status == 401
    await brain.stop()
    assert (await send(rig, request("tools/list"), headers=ONE)).status == 502


@pytest.mark.parametrize(
    "fault",
    [Fault.hold, Fault.reset, lambda: Fault.reply(502, body="<html>"), lambda: Fault.reply(429, {})],
    ids=["hangs", "resets", "gateway", "throttled"],
)
async def test_other_ways_of_being_down(rig, brain, fault):
    usual = await open_session(rig)
    brain.inject(fault(), on="any", times=None)

    assert await open_session(rig) == usual


async def test_there_is_no_event_stream_in_an_outage_either(rig, brain):
    summary = [await rig.request("GET", "/mcp")]
    brain.inject(Fault.reply(502, body="<html>"), on="any")
    summary.append(await rig.request("GET", "/mcp"))
    await brain.stop()
    summary.append(await rig.request("GET", "/mcp"))

    assert [(each.status, each.json["error"]["code"]) for each in summary] == [(405, -32000)] * 3
    assert summary[-1].headers["Allow"] == "POST"


async def test_the_latest_answer_counts_and_each_page_is_its_own(rig, brain):
    await open_session(rig)
    for cursor, name in ((None, "new"), ("2", "more")):
        brain.inject(
            Fault.reply(200, {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": name}]}}), "any"
        )
        await send(rig, request("tools/list", cursor=cursor))
    await brain.stop()

    assert tool_names((await send(rig, request("tools/list"))).json) == ["new"]
    assert tool_names((await send(rig, request("tools/list", cursor="2"))).json) == ["more"]


@pytest.mark.parametrize(("asked", "given"), [("2024-11-05", "2024-11-05"), ("2025-11-25", "2025-06-18")])
async def test_no_version_is_agreed_that_duckbrain_may_not_speak(rig, brain, asked, given):
    await send(rig, initialize("2025-06-18"))
    await brain.stop()

    assert (await send(rig, initialize(asked))).json["result"]["protocolVersion"] == given


async def test_the_answers_are_bounded_in_number_and_size(rig, brain, monkeypatch):
    monkeypatch.setattr(summary, "MOST_ANSWERS", 2)
    keys = [{"X-API-Key": f"key-{number}"} for number in range(4)]
    for key in keys[:3]:
        await send(rig, initialize(), headers=key)
    large = {"jsonrpc": "2.0", "id": 1, "result": {"instructions": "x" * summary.LARGEST_ANSWER}}
    brain.inject(Fault.reply(200, large), "any")
    assert (await send(rig, initialize(), headers=keys[3])).json == large
    await brain.stop()

    assert [(await send(rig, initialize(), headers=key)).status for key in keys] == [502, 200, 200, 502]


async def test_a_memory_is_queued_and_no_read_pretends_to_have_it(rig, brain):
    await brain.stop()

    assert "is queued and need not be sent again" in failed(await send(rig, remember()))["error"]
    said = failed(await send(rig, tool_call("recall", {"key": "/k", "namespace": "h3"})))
    assert "connection refused" in said["error"]
    assert "a memory" not in str(said)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (remember(attributes={"Tick": 1, "tick": 2}), "The memory is not stored."),
        (remember(domain="fact"), "will refuse it, since `domain` is none of"),
        (remember(attributes=None), "will refuse it, since `attributes`"),
        (tool_call("forget", {"id": "0" * 8 + "-0000" * 3 + "-" + "0" * 12}), "is not forgotten."),
    ],
)
async def test_what_will_not_be_carried_out_is_not_called_queued(rig, brain, call, words):
    await brain.stop()
    said = failed(await send(rig, call))["error"]

    assert words in said
    assert "need not" not in said


async def test_a_wrong_key_warning_is_in_the_result(h3):
    await (await h3.start()).rounds()
    warned = await send(h3.rig, remember("/project/h3/protocol/tick/3"))

    assert stored(warned)
    assert warned.json["result"]["content"][1]["text"].endswith("write it under /tick/3")
    for call in (remember("/tick/4"), remember(namespace=None)):
        assert len((await send(h3.rig, call)).json["result"]["content"]) == 1


async def test_the_headers_of_newer_versions_go_along_also_after_a_restart(rig, brain):
    await brain.stop()
    await send(rig, remember(), headers={"mcp-method": "tools/call", "mcp-name": "remember"})
    await brain.start()
    await (await rig.start()).drained()

    assert [sends(brain)[0].headers[name] for name in ("Mcp-Method", "Mcp-Name")] == [
        "tools/call",
        "remember",
    ]


@pytest.mark.parametrize("version", KNOWN_PROTOCOL_VERSIONS)
async def test_the_proxy_s_own_results_are_valid_in_each_version(rig, brain, bridges, tmp_path, version):
    is_stateless = version >= "2026"
    await open_session(rig)
    brain.inject(Fault.lost_reply(), on="remember")
    adopted = remember()
    await send(rig, adopted, headers={"Idempotency-Key": "i"})
    brain.inject(Fault.reply(200, {"jsonrpc": "2.0", "id": 1, "result": {"tools": []}}), "any")
    await send(rig, request("tools/list"), headers={"MCP-Protocol-Version": version})
    await brain.stop()
    calls = [
        adopted,
        remember("/queued"),
        remember("no slash"),
        tool_call("recall", {}),
        request("tools/list"),
    ]
    calls += [] if is_stateless else [initialize(version), request("ping")]
    bridge = bridges(key=None if is_stateless else "never-seen")

    for call in calls:
        call["params"]["_meta"] = {"io.modelcontextprotocol/protocolVersion": version} if is_stateless else {}
        headers = {"MCP-Protocol-Version": version} | ({"Idempotency-Key": "i"} if call is adopted else {})
        over_http = (await send(rig, call, headers=headers)).json
        for response in (over_http, await bridge.ask(call)):
            validate_server_result(call["method"], version, response["result"])
            assert ("resultType" in response["result"]) == is_stateless
        if call is adopted:
            assert output(over_http)["success"] is True
