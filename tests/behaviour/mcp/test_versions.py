"""No `remember` is queued in a request that DuckBrain will refuse unread."""

import pytest

from outbox.reader import read_only
from outbox.rows import Filter
from proxy.testing import Fault
from proxy.testing import mcp as stand_in
from tests.behaviour.engine.helpers import contents
from tests.behaviour.mcp.calls import failed, initialize, refusal, remember, request, send, sends, stored

NEW = "2026-07-28"
IN_NEW = {"MCP-Protocol-Version": NEW}


def in_new(call):
    call["params"]["_meta"] = {"io.modelcontextprotocol/protocolVersion": NEW}
    return call


def supported(response):
    assert (response["error"]["code"], response["error"]["data"]["requested"]) == (-32022, NEW)
    return response["error"]["data"]["supported"]


@pytest.fixture
def _newer(monkeypatch):
    monkeypatch.setattr(stand_in, "_VERSIONS", (*stand_in._VERSIONS, NEW))


@pytest.mark.parametrize("is_up", [False, True])
async def test_a_version_that_duckbrain_has_not_agreed_to_is_refused(rig, brain, is_up):
    await send(rig, request("tools/list"))
    if not is_up:
        await brain.stop()
    answer = await send(rig, in_new(remember(call_id=7)), headers=IN_NEW)

    assert (answer.status, answer.json["id"], supported(answer.json)[-1]) == (400, 7, "2025-11-25")
    assert answer.json["error"]["message"].startswith("The memory is not stored.")
    assert (await send(rig, in_new(request("tools/list")), headers=IN_NEW)).status == 400
    assert [(each.key, each.namespace, each.state) for each in await rig.entries()] == [
        ("/k", "h3", "rejected")
    ]
    assert sends(brain) == []


@pytest.mark.parametrize("stopped", ["DuckBrain", "both", "both, and neither has ever run"])
async def test_the_bridge_refuses_it_too_and_queues_in_an_older_one(rig, brain, bridges, tmp_path, stopped):
    await brain.stop()
    if stopped != "DuckBrain":
        await rig.stop()
    outbox = tmp_path / "fresh.db" if "neither" in stopped else rig.settings.outbox
    bridge = bridges(outbox=outbox)

    for call in (request("tools/list"), remember()):
        assert NEW not in supported(await bridge.ask(in_new(call)))
    assert (await bridge.ask(in_new(request("server/discover"))))["error"]["code"] == -32601
    assert (await bridge.ask(initialize(NEW)))["result"]["protocolVersion"] == "2025-11-25"
    assert "is queued" in refusal(await bridge.ask(remember()))
    with read_only(outbox) as queries:
        assert sorted(each.state for each in queries.matching(Filter())) == ["pending", "rejected"]


@pytest.mark.usefixtures("_newer")
async def test_a_version_that_duckbrain_has_agreed_to_is_queued_also_after_a_restart(rig, brain):
    assert stored(await send(rig, remember(text="first"), headers=IN_NEW))
    await send(rig, initialize("2024-11-05"))
    await brain.stop()
    await rig.start()

    assert "is queued" in failed(await send(rig, remember(text="second"), headers=IN_NEW))["error"]
    await brain.start()
    await rig.drained()
    assert contents(brain) == ["first", "second"]


async def test_an_agreement_ends_when_an_older_duckbrain_refuses_the_version(rig, brain):
    discover = request("server/discover")
    brain.inject(Fault.reply(200, {"jsonrpc": "2.0", "id": 1, "result": {"supportedVersions": [NEW]}}), "any")
    assert [(await send(rig, discover, headers=IN_NEW)).status for _ in range(2)] == [200, 400]
    await brain.stop()

    assert (await send(rig, discover, headers=IN_NEW)).json["error"]["code"] == -32601
    assert NEW not in supported((await send(rig, remember(), headers=IN_NEW)).json)


async def test_nor_is_anything_else_queued_that_duckbrain_refuses_unread(rig, brain):
    requests = [
        (remember(), {"Accept": "application/json"}),
        (remember(), {"MCP-Protocol-Version": "latest"}),
        ([remember(), remember("/b")], IN_NEW),
        (remember() | {"jsonrpc": "1.0"}, {}),
        (remember() | {"more": 1}, {}),
        (remember(call_id=None), {}),
        (remember(call_id=1.5), {}),
    ]
    await brain.stop()

    assert [(await send(rig, body, headers=headers)).status for body, headers in requests] == [406] + [
        400
    ] * 6
    assert {each.state for each in await rig.entries()} == {"rejected"}
