"""The key policy at write time."""

import asyncio
import threading

import orjson
import pytest

from outbox.entry import State
from outbox.queries import Queries
from proxy.reconcile import misfiled
from proxy.reconcile.keys import parse_accepted
from tests import wire
from tests.behaviour.mcp.calls import failed, remember, send

DRIFTED = "/project/h3/protocol/tick/3"


async def test_a_misfiled_key_is_written_with_a_warning_that_names_the_family_in_use(h3, logged):
    await (await h3.start()).rounds()
    answer = await h3.rig.post(DRIFTED)

    assert (answer.status, h3.posted) == (201, [DRIFTED])
    assert answer.headers["Outbox-Warning"] == "this key does not count for tick 3; write it under /tick/3"
    assert [(line["key"], line["right_key"]) for line in logged("key.misfiled")] == [(DRIFTED, "/tick/3")]
    assert h3.metric("wrong_keys_total", action="warn") == 1


async def test_a_misfiled_key_is_refused_and_its_body_kept(h3):
    await h3.start(template="/tick/{tick}", wrong_key="refuse")
    answer = await h3.rig.post("/project/h3/tick/3", "keep me")

    assert (answer.status, answer.json["code"], h3.posted) == (400, "WRONG_KEY", [])
    assert answer.json["error"].endswith("under /tick/3")
    entry = await h3.rig.entry(answer.entry_id)
    assert (entry.state, entry.namespace, entry.key) == (State.REJECTED, "h3", "/project/h3/tick/3")
    request = await h3.rig.outbox.read(lambda queries: Queries.request(queries, entry.id))
    assert orjson.loads(request.body)["content"] == "keep me"
    assert h3.metric("wrong_keys_total", action="refuse") == 1


async def test_an_mcp_call_meets_the_same_policy(h3):
    await h3.start(template="/tick/{tick}", wrong_key="refuse")
    said = failed(await send(h3.rig, remember("/project/h3/tick/3")))

    assert (said["code"], said["outbox"]["state"]) == ("WRONG_KEY", "rejected")
    assert said["error"].endswith("under /tick/3")


async def test_allow_says_nothing(h3):
    await h3.start(wrong_key="allow")
    answer = await h3.rig.post(DRIFTED)

    assert (answer.status, answer.headers.get("Outbox-Warning")) == (201, None)


async def test_a_key_is_refused_exactly_if_a_census_calls_its_tick_misfiled(h3):
    keys = {
        10: "/tick/10",
        11: "/project/h3/tick/11",  # accepted for these ticks only
        12: "/project/h3/tick/12",
        13: "/project/h3/h3/tick/13",
        14: "/tick/14/supplement",
        15: "/project/h3-shim/tick/15",
        16: "/project/h3/named/tick/16",
        4: "/project/h3/tick/4",  # before from_tick
        0: "/project/h3/h3/tick/0",
        20260820: "/project/h3/protocol/tick/20260820",
    }
    project = {"accept": (parse_accepted("{prefix}{tick}@5-11"),), "from_tick": 5}
    await h3.start(template="/tick/{tick}", wrong_key="refuse", project=project)
    h3.append(*range(3, 16))
    h3.append(16, detail={"key": keys[16]})

    refused = [tick for tick, key in keys.items() if (await h3.rig.post(key)).status == 400]
    for tick in refused:
        h3.brain.seed("h3", keys[tick], "written past the proxy")
    await h3.rounds()

    cells = await h3.rig.outbox.read(lambda queries: queries.strip("h3"))
    assert refused == [cell.first for cell in cells if cell.status == "misfiled"] == [12, 13]


async def test_a_key_that_an_old_event_names_is_known_from_the_census(h3):
    h3.append(3, detail={"key": DRIFTED})
    h3.append(4, detail="x" * 200_000)
    await (await h3.start(wrong_key="refuse")).rounds()

    assert (await h3.rig.post(DRIFTED)).status == 201


async def test_a_key_is_not_judged_by_a_reading_of_the_ledger_that_began_before_its_event(h3, monkeypatch):
    read_tail, has_read, may_end = misfiled._read_tail, threading.Event(), threading.Event()

    def slowly(path, size):
        keys = read_tail(path, size)
        has_read.set()
        may_end.wait(30)
        return keys

    monkeypatch.setattr(misfiled, "_read_tail", slowly)
    monkeypatch.setattr(misfiled, "_PATIENCE", 30)
    await h3.start(wrong_key="refuse")
    check_key = h3.rig.proxy.watchers.by_name["h3"].keys.misfiled
    earlier = asyncio.create_task(check_key("/project/h3/other/tick/1"))
    await asyncio.to_thread(has_read.wait, 30)

    h3.append(3, detail={"key": DRIFTED})
    asyncio.get_running_loop().call_soon(may_end.set)  # once the next check is waiting

    assert await check_key(DRIFTED) is None
    assert await earlier == (1, "/project/h3/tick/1/chain")


@pytest.mark.parametrize(("action", "state"), [("warn", State.CONFIRMED), ("refuse", State.REJECTED)])
async def test_a_write_is_kept_if_its_caller_hangs_up_while_its_key_is_checked(h3, action, state):
    await h3.start(wrong_key=action)

    async with wire.connected(h3.rig.url, wire.write_request(key=DRIFTED)):
        pass

    await h3.rig.until(lambda entries: [(entry.key, entry.state) for entry in entries] == [(DRIFTED, state)])
    assert h3.metric("wrong_keys_total", action=action) == 1
    await h3.rig.post(DRIFTED)  # the caller's retry
    assert h3.posted == ([DRIFTED] if action == "warn" else [])


async def test_another_namespace_is_left_alone(h3):
    await h3.start(wrong_key="refuse")

    assert (await h3.rig.post(DRIFTED, namespace="other")).status == 201


async def test_keys_are_checked_without_a_ledger(h3):
    await h3.start(wrong_key="refuse")
    h3.ledger.unlink()

    assert (await h3.rig.post(DRIFTED)).status == 400


@pytest.mark.parametrize(
    "middle", ["a\r\nSet-Cookie: x", "\0\x1b[2J", "🦆" * 20_000], ids=["lines", "controls", "long"]
)
async def test_the_warning_is_a_plain_header_whatever_the_keys(h3, middle):
    await h3.start(template="/tické/{tick}")
    answer = await h3.rig.request(
        "POST",
        "/api/memories?namespace=h3",
        data=orjson.dumps({"key": f"/project/h3/{middle}/tick/3", "domain": "event", "content": "x"}),
        headers={"Content-Type": "application/json"},
    )

    assert answer.headers["Outbox-Warning"].endswith(r"write it under /tick\xe9/3")
    assert "Set-Cookie" not in answer.headers


@pytest.mark.parametrize("action", ["warn", "refuse"])
async def test_a_call_of_remember_meets_the_same_policy(h3, action):
    await h3.start(template="/tick/{tick}", wrong_key=action)
    arguments = {
        "key": DRIFTED,
        "domain": "event",
        "embedding_text": "x",
        "attributes": {},
        "namespace": "h3",
    }
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "remember", "arguments": arguments},
    }
    accept = {"Accept": "application/json, text/event-stream"}
    answer = await h3.rig.request("POST", "/mcp", json=call, headers=accept)

    result, is_refused = answer.json["result"], action == "refuse"
    assert result.get("isError", False) is is_refused
    assert "under /tick/3" in (
        result["content"][0]["text"] if is_refused else answer.headers["Outbox-Warning"]
    )
    assert len(h3.brain.records("h3", DRIFTED)) == (0 if is_refused else 1)
