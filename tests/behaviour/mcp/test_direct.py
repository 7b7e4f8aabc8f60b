"""The bridge without a proxy: `serve` is stopped, or `--api` is DuckBrain."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from outbox.files import has_leader
from outbox.reader import FORMAT, read_only
from outbox.rows import Filter
from proxy.inputs import Endpoint
from proxy.mcp import relay
from proxy.reconcile.keys import parse_template
from proxy.reconcile.project import Project, Watch
from proxy.testing import Fault, StandIn
from tests.behaviour.engine.helpers import contents
from tests.behaviour.mcp.calls import (
    initialize,
    output,
    refusal,
    remember,
    request,
    send,
    sends,
    stored,
    tool_call,
    tool_names,
)


def entries(rig):
    with read_only(rig.settings.outbox) as queries:
        return [(each.operation, each.state) for each in queries.matching(Filter())]


async def start_again(rig):
    await rig.start(listen=Endpoint("127.0.0.1", int(rig.url.rpartition(":")[2])))


@pytest.fixture(params=["serve is stopped", "the api is DuckBrain"])
async def api(request, idle_rig, brain):
    if request.param == "the api is DuckBrain":
        return brain.url
    await (await idle_rig.start()).stop()
    return idle_rig.url


@pytest.fixture
async def lossy(rig, aiohttp_raw_server):
    """The proxy behind a relay that loses the answer to a write, then runs `afterwards`."""

    async def relay(incoming):
        body, headers = await incoming.read(), incoming.headers
        answer = await rig.request(incoming.method, incoming.raw_path, data=body, headers=headers)
        if b"remember" in body:
            await server.afterwards()
            incoming.transport.abort()
        return web.Response(status=answer.status, body=answer.body)

    server = await aiohttp_raw_server(relay)
    server.afterwards = rig.stop
    return server


async def test_writes_go_through_the_outbox_and_reads_work(api, idle_rig, brain, bridges):
    bridge = bridges(api, namespace="h3")
    brain.inject(Fault.lost_reply(), on="remember")
    memory_id = output(await bridge.ask(remember(namespace=None)))["id"]

    assert [each["id"] for each in brain.records("h3")] == [memory_id]
    assert "differ only in" in refusal(await bridge.ask(remember(attributes={"Tick": 1, "tick": 2})))
    assert output(await bridge.ask(tool_call("recall", {"key": "/k"})))["count"] == 1
    assert output(await bridge.ask(tool_call("forget", {"id": memory_id})))["success"]
    assert "not found" in str(await bridge.ask(tool_call("forget", {"id": "0" * 8 + memory_id[8:]})))
    assert output(await bridge.ask(tool_call("switch_namespace", {"name": "default"})))["success"]
    assert entries(idle_rig) == [("create", "confirmed"), ("create", "rejected"), ("remove", "confirmed")]
    assert not any("Outbox-Call-Id" in seen.headers for seen in brain.requests)


@pytest.mark.parametrize("action", ["warn", "refuse"])
async def test_a_misfiled_narration_is_noticed(api, brain, bridges, action):
    watch = Watch(Project("h3", key_template=parse_template("/project/h3/tick/{tick}")), wrong_key=action)
    response = await bridges(api, watches=(watch,)).ask(remember("/tick/1"))

    assert "write it under /project/h3/tick/1" in response["result"]["content"][-1]["text"]
    assert len(brain.records("h3")) == (action == "warn")


async def test_a_session_begins_in_an_outage_and_its_memory_is_delivered(api, brain, bridges):
    earlier = bridges(api)
    usual = [await earlier.ask(each) for each in (initialize(), request("tools/list"))]
    await earlier.end()
    await brain.stop()
    bridge = bridges(api)

    assert [await bridge.ask(each) for each in (initialize(), request("tools/list"))] == usual
    assert "is queued" in refusal(await bridge.ask(remember()))
    assert "connection refused" in refusal(await bridge.ask(tool_call("recall", {"key": "/k"})))
    await brain.start()
    await brain.until(lambda: sends(brain))
    assert output(await bridge.ask(remember(call_id=2)))["success"]
    assert contents(brain) == ["a memory"]


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_first_session_does_not_wait_long_for_a_duckbrain_that_hangs(rig, brain, bridges, is_served):
    if not is_served:
        await rig.stop()
    brain.inject(Fault.hold(), on="any", times=None)

    async with asyncio.timeout(8):
        assert tool_names(await bridges().ask(request("tools/list"))) == ["remember"]


async def test_the_next_session_delivers_what_the_last_one_queued(api, brain, bridges):
    earlier = bridges(api)
    await earlier.ask(initialize())
    await brain.stop()
    await earlier.ask(remember())
    await earlier.end()
    await brain.start()
    await bridges(api).ask(initialize())

    async with asyncio.timeout(45):
        await brain.until(lambda: sends(brain))


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize(("is_heard", "copies"), [(False, 1), (True, 2)])
async def test_the_same_memory_again_is_a_retry_unless_its_success_reached_the_client(
    rig, brain, bridges, is_served, is_heard, copies
):
    if not is_served:
        await rig.stop()
    first = bridges()
    first.is_heard = is_heard
    await first.ask(remember())
    await first.end()

    assert output(await bridges().ask(remember()))["success"]
    assert contents(brain) == ["a memory"] * copies


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("between", [[], [tool_call("switch_namespace", {"name": "h3"})]])
async def test_writes_behind_one_that_hangs_are_recorded_before_it_is_answered(
    rig, brain, bridges, is_served, between
):
    if not is_served:
        await rig.stop()
    held = brain.inject(Fault.hold(), on="remember")
    bridge = bridges(namespace="h3")
    bridge.send(remember(text="a", call_id="first"), *between)
    bridge.send(*(remember(text=text, call_id=text) for text in "ba"))
    async with asyncio.timeout(45):
        while len(entries(rig)) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    assert bridge.output.qsize() == len(between)
    held.release()
    assert all(output(each)["success"] for each in await bridge.end())
    assert contents(brain) == ["a", "b", "a"]


async def test_the_bridge_yields_to_a_starting_serve(rig, brain, bridges):
    bridge = bridges()
    await rig.stop()
    await bridge.ask(remember(text="without"))
    await start_again(rig)

    assert output(await bridge.ask(remember(text="with")))["success"]
    assert contents(brain) == ["without", "with"]


async def test_before_anything_has_ever_run_a_memory_waits_for_serve(rig, brain, bridges, tmp_path):
    await rig.stop()
    fresh = tmp_path / "fresh" / "outbox.db"
    bridge = bridges(outbox=fresh)

    assert tool_names(await bridge.ask(request("tools/list"))) == ["remember"]
    assert "the proxy at" in refusal(await bridge.ask(tool_call("recall", {"key": "/k"})))
    assert not fresh.exists()
    assert "start `duckbrain-proxy serve`" in refusal(await bridge.ask(remember()))
    await (await rig.start(outbox=fresh)).drained()
    assert contents(brain) == ["a memory"]


async def test_or_for_the_api_to_turn_out_to_be_duckbrain(brain, bridges):
    await brain.stop()
    assert "is queued" in refusal(await bridges(brain.url).ask(remember()))
    await brain.start()

    async with asyncio.timeout(45):
        await brain.until(lambda: sends(brain))


async def test_a_write_whose_answer_was_lost_is_not_made_twice(rig, brain, bridges, lossy):
    async def overwrite_and_stop():
        await rig.post("/k", "somebody else's")
        await rig.stop()

    lossy.afterwards = overwrite_and_stop
    said = await bridges(f"http://127.0.0.1:{lossy.port}").ask(remember())

    assert output(said)["id"] == brain.records("h3")[0]["id"]
    assert contents(brain) == ["a memory", "somebody else's"]


async def test_a_call_id_joins_only_while_its_record_is_there(rig, brain):
    async def sent():
        return stored(await send(rig, remember(), headers={"Outbox-Call-Id": "a call"}))

    first = await sent()
    await rig.post("/k", "somebody else's")
    assert await sent() == first
    await rig.request("DELETE", f"/api/memories/{first}?namespace=h3")
    assert await sent() != first


async def test_nothing_is_queued_in_an_outbox_that_is_not_the_proxy_s(
    brain, bridges, lossy, tmp_path, capsys
):
    bridge = bridges(f"http://127.0.0.1:{lossy.port}", outbox=tmp_path / "other.db")

    assert refusal(await bridge.ask(remember())).startswith("The memory may or may not be stored.")
    await lossy.close()
    said = refusal(await bridge.ask(remember("/later")))
    assert said.startswith("The memory is not stored.")
    assert "is not the outbox of the proxy" in said
    assert "is not the outbox of the proxy" in capsys.readouterr().err
    assert (contents(brain), (tmp_path / "other.db").exists()) == (["a memory"], False)


async def test_a_duckbrain_that_takes_the_proxy_s_address_gets_no_unprotected_write(
    rig, brain, bridges, lossy
):
    bridge = bridges(f"http://127.0.0.1:{lossy.port}")
    await bridge.ask(initialize())
    rig.url = brain.url

    assert refusal(await bridge.ask(remember())).startswith("The memory is not stored.")
    assert sends(brain) == []


async def test_memories_stranded_in_the_wrong_outbox_are_told_of(rig, bridges, tmp_path):
    await rig.stop()
    earlier = bridges(outbox=tmp_path / "other.db")
    await earlier.ask(remember())
    await earlier.end()
    await start_again(rig)
    said = await bridges(outbox=tmp_path / "other.db").ask(remember("/later"))

    assert "holds queued memories" in said["result"]["content"][1]["text"]


async def test_with_another_duckbrain_s_outbox_reads_work_and_no_write_is_made(rig, brain, bridges, tmp_path):
    async with StandIn(tmp_path / "second") as second:
        bridge = bridges(second.url)

        assert "recall" in tool_names(await bridge.ask(request("tools/list")))
        assert "belongs to" in refusal(await bridge.ask(remember()))
        await second.stop()
        assert refusal(await bridge.ask(remember())).startswith("The memory is not stored.")
        assert sends(second) == sends(brain) == []


@pytest.fixture
def upgrade_files(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "_PACKAGES", [tmp_path])
    return (tmp_path / "new.py").touch


def set_format(rig, number):
    with closing(sqlite3.connect(rig.settings.outbox)) as db:
        db.execute(f"PRAGMA user_version = {number}")


async def test_after_an_upgrade_it_asks_for_a_restart_and_goes_on_relaying(
    upgrade_files, rig, brain, bridges
):
    bridge = bridges()
    await bridge.ask(initialize())
    await rig.stop()
    upgrade_files()

    said = refusal(await bridge.ask(remember()))
    assert said.startswith("The memory is not stored.")
    assert "must be restarted" in said
    assert entries(rig) == []

    await start_again(rig)
    response = await bridge.ask(remember())
    assert output(response)["success"] is True
    assert "must be restarted" in response["result"]["content"][1]["text"]
    assert len(brain.records("h3")) == 1


async def test_an_engine_that_is_loaded_outlasts_new_files(upgrade_files, api, bridges):
    bridge = bridges(api)
    await bridge.ask(remember("/before"))
    upgrade_files()

    assert output(await bridge.ask(remember("/after")))["success"] is True


@pytest.mark.parametrize("is_open", [False, True])
async def test_an_outbox_of_a_newer_format_is_left_alone(api, idle_rig, brain, bridges, is_open):
    bridge = bridges(api)
    await bridge.ask(remember("/before"))
    if not is_open:
        await bridge.end()
        bridge = bridges(api)
    set_format(idle_rig, FORMAT + 1)

    assert "must be restarted" in refusal(await bridge.ask(remember("/after")))
    assert not has_leader(idle_rig.settings.outbox)
    set_format(idle_rig, FORMAT)
    assert entries(idle_rig) == [("create", "confirmed")]


async def test_an_idle_bridge_stops_delivering_from_an_outbox_of_a_newer_format(api, idle_rig, bridges):
    await bridges(api).ask(remember())
    assert has_leader(idle_rig.settings.outbox)
    set_format(idle_rig, FORMAT + 1)

    await asyncio.sleep(5)  # on the virtual clock

    assert not has_leader(idle_rig.settings.outbox)
