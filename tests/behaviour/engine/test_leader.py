"""Writes that are taken in outside `serve`, whoever drives the outbox."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from outbox import files
from outbox.entry import Code, Operation, Request, State
from outbox.files import LeaderBusy, has_leader, has_server, yielding_lock
from outbox.queries import Queries
from outbox.rows import Filter
from outbox.store import open_outbox
from proxy.duckbrain.address import WrongUpstream, parse_address
from proxy.engine.engine import open_engine
from proxy.engine.interface import NotStarted, Refused, WriteOptions
from proxy.tasks import monotonic
from proxy.testing import Fault
from tests.harness import narration

JSON = (("Content-Type", "application/json"),)


def post(key="/tick/1", content="a narration", **more):
    return Request("/api/memories?namespace=h3", JSON, json.dumps(narration(key, content, **more)).encode())


def call(tool, **arguments):
    params = {"name": tool, "arguments": {"namespace": "h3", **arguments}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return Request(
        "/mcp", (*JSON, ("Accept", "application/json, text/event-stream")), json.dumps(body).encode()
    )


def delay(brain, seconds):
    asyncio.get_running_loop().call_later(seconds, brain.inject(Fault.hold()).release)


async def take(engine, request, within=None, **options):
    async with engine.submit(request, WriteOptions(**options), within and monotonic() + within) as outcome:
        return outcome


async def forget(engine, memory_id, **options):
    return await take(engine, call("forget", id=memory_id), operation=Operation.REMOVE, **options)


async def entries(engine):
    return await engine.outbox.read(lambda queries: list(queries.matching(Filter())))


async def drained(engine):
    async with asyncio.timeout(60):
        while not (found := await entries(engine)) or any(each.is_open for each in found):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return found


@pytest.fixture
def path(idle_rig):
    return idle_rig.settings.outbox


@pytest.fixture
async def alone(path, brain):
    async with open_engine(path, parse_address(brain.url)) as engine:
        yield engine


@pytest.fixture(params=["alone", "beside serve", "beside a standby"])
async def engine(request, idle_rig, path, brain):
    if request.param == "beside serve":
        await idle_rig.start()
    async with open_engine(path, parse_address(brain.url)) as first:
        if request.param == "beside a standby":
            async with open_engine(path) as second:
                yield second
        else:
            yield first


async def test_a_write_comes_back_with_duckbrains_answer(engine, brain):
    outcome = await take(engine, post())
    assert (outcome.entry.state, outcome.answer.status) == (State.CONFIRMED, 201)
    assert [json.loads(outcome.answer.body)["id"]] == [each["id"] for each in brain.records("h3")]


async def test_remember_and_forget_are_carried(engine, brain):
    arguments = {"key": "/a", "domain": "event", "attributes": {}, "embedding_text": "a"}
    made = await take(engine, call("remember", **arguments))
    assert made.entry.memory_id.encode() in made.answer.body
    removed = await forget(engine, made.entry.memory_id)
    assert (removed.entry.state, removed.answer.status) == (State.CONFIRMED, 200)
    assert brain.records("h3") == []


async def test_duckbrains_refusal_reaches_the_caller_without_the_key(engine, brain):
    brain.inject(Fault.reply(401, {"error": "sesame is no key"}))
    outcome = await take(engine, post(), credential=(("X-API-Key", "sesame"),))
    assert (outcome.entry.state, outcome.answer.status) == (State.REJECTED, 401)
    assert b"is no key" in outcome.answer.body
    kept = await engine.outbox.read(lambda queries: queries.receipt(1))
    assert json.loads(kept.body) == {"error": "*** is no key"}


async def test_a_refusal_that_nobody_waits_for_parks_the_entry(engine, brain):
    await brain.stop()
    writing = asyncio.create_task(take(engine, post(), within=600))
    while not await entries(engine):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    writing.cancel()
    await asyncio.sleep(1)
    brain.inject(Fault.reply(400, {"error": "no"}))
    await brain.start()
    assert [each.state for each in await drained(engine)] == [State.PARKED]


async def test_the_guards_refusal_is_kept(engine, brain):
    with pytest.raises(Refused) as refused:
        await take(engine, post(attributes={"Tick": 1, "tick": 1}))
    assert await entries(engine) == [refused.value.entry]
    assert (refused.value.entry.state, refused.value.entry.cause_code) == (State.REJECTED, Code.GUARD)
    assert brain.records("h3") == []


async def test_a_repeat_joins_its_entry_and_a_later_write_does_not(engine, brain):
    await brain.stop()
    failed = await take(engine, post(), within=1)
    assert (failed.entry.is_open, failed.answer, failed.entry.cause_code) == (True, None, Code.UNREACHABLE)
    await brain.start()
    await drained(engine)
    assert (await take(engine, post())).entry.id == failed.entry.id
    assert len(brain.records("h3")) == 1
    await take(engine, post())
    assert len(brain.records("h3")) == 2


async def test_a_forget_is_not_queued_through_an_outage(engine, brain):
    made = await take(engine, post())
    await brain.stop()
    with pytest.raises(NotStarted):
        await forget(engine, made.entry.memory_id)
    assert len(await entries(engine)) == 1


async def test_a_forget_that_misses_its_turn_is_never_carried_out(engine, brain, monkeypatch):
    monkeypatch.setattr("proxy.engine.admission._TIME_TO_GIVE_UP", 2)  # so that a busy machine is in time
    made = await take(engine, post())
    delay(brain, 12)
    await take(engine, post(content="later"), within=0.5)
    outcome = await forget(engine, made.entry.memory_id, within=8)
    assert (outcome.entry.state, outcome.entry.cause_code) == (State.REJECTED, Code.NOT_CARRIED_OUT)
    await drained(engine)
    assert len(brain.records("h3")) == 2


async def test_a_slow_read_does_not_put_off_giving_up_a_forget(alone, brain, virtual_clock, monkeypatch):
    monkeypatch.setattr("proxy.engine.admission._TIME_TO_GIVE_UP", 2)
    made = await take(alone, post())
    delay(brain, 12)
    await take(alone, post(content="later"), within=0.5)
    time_left, stalls = Queries.time_left, [1.5]

    def slow_once(*arguments, **options):
        left = time_left(*arguments, **options)
        virtual_clock.leap(stalls.pop() if stalls else 0)
        return left

    monkeypatch.setattr(Queries, "time_left", slow_once)
    outcome = await forget(alone, made.entry.memory_id, within=8)

    assert (outcome.entry.cause_code, stalls) == (Code.NOT_CARRIED_OUT, [])


@pytest.mark.parametrize("seconds", [1, 4], ids=["within the grace", "past the grace"])
async def test_serve_starts_while_a_write_is_in_flight(alone, idle_rig, brain, path, seconds):
    delay(brain, seconds)
    writing = asyncio.create_task(take(alone, post(), within=60))
    await asyncio.sleep(0.3)
    assert (has_leader(path), has_server(path)) == (True, False)
    await idle_rig.start(settle=5)
    assert has_server(path)
    assert (await writing).answer.status == 201
    assert len(brain.records("h3")) == 1


async def test_it_takes_over_when_serve_goes_and_a_second_serve_is_refused(alone, idle_rig, brain, path):
    await idle_rig.start()
    with pytest.raises(LeaderBusy, match="in use by process"):
        async with open_outbox(path, lead=True):
            pass
    await brain.stop()
    await idle_rig.start(deadline=0.2)
    assert (await idle_rig.post()).status == 503
    await idle_rig.stop()
    await brain.start()
    outbox = alone.outbox
    async with asyncio.timeout(30):
        while (await outbox.read(lambda queries: queries.entry(1))).is_open:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    assert len(brain.records("h3")) == 1


async def test_serve_gives_up_on_a_standby_that_does_not_yield(idle_rig, path, monkeypatch):
    monkeypatch.setattr("outbox.files._TIME_TO_YIELD", 0.1)
    path.parent.mkdir()
    with yielding_lock(path), pytest.raises(LeaderBusy, match="has not let go"):
        await idle_rig.start()


async def test_a_write_waits_for_an_upstream_and_then_serves_settings_hold(idle_rig, brain, path):
    async with open_engine(path) as engine:
        assert "not known where DuckBrain is" in (await take(engine, post(), within=0.3)).entry.cause
        await idle_rig.start(guard=False)
        await idle_rig.drained()
        await idle_rig.stop()
        await take(engine, post("/tick/2", attributes={"Tick": 1, "tick": 1}), within=0.3)
        assert [each.attempts for each in await entries(engine)] == [1, 1]


async def test_it_leads_again_after_yielding_in_an_outage(alone, idle_rig, brain):
    await idle_rig.start()
    await idle_rig.stop()
    await brain.stop()
    await take(alone, post(), within=1)
    await idle_rig.start()
    await alone.refresh()
    await idle_rig.stop()
    await brain.start()

    assert (await take(alone, post("/tick/2"))).entry.state is State.CONFIRMED


async def test_an_outbox_that_serve_has_rebound_takes_no_write(alone, idle_rig, brain):
    await idle_rig.start(upstream=parse_address(brain.url + "/other"))
    with pytest.raises(WrongUpstream):
        await take(alone, post())
    assert await idle_rig.entries() == []


def test_a_forked_child_does_not_keep_a_standbys_lock(tmp_path, monkeypatch):
    inherited, opener = [], files._open

    def open_and_copy(file):
        inherited.append(os.dup(descriptor := opener(file)))
        return descriptor

    monkeypatch.setattr(files, "_open", open_and_copy)
    with yielding_lock(tmp_path / "outbox.db"):
        assert has_leader(tmp_path / "outbox.db")
    assert not has_leader(tmp_path / "outbox.db")
    os.close(*inherited)


def test_a_forked_child_does_not_keep_the_lock_of_a_parent_that_was_killed(tmp_path):
    path = tmp_path / "outbox.db"
    program = """if True:
        import os, sys
        from pathlib import Path
        from outbox.files import yielding_lock
        with yielding_lock(Path(sys.argv[1])):
            if os.fork() == 0:
                print("forked", flush=True)
                sys.stdin.read()
            os._exit(0)
    """
    with subprocess.Popen(
        [sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert (parent.stdout.readline(), parent.wait()) == (b"forked\n", 0)
        assert not has_leader(path)
