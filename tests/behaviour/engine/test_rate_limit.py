"""Callers at DuckBrain's default rate limit, with the proxy on its default settings."""

import asyncio
import time
from collections import Counter
from random import Random

import pytest

from proxy.engine import sweeper
from proxy.engine.interface import Policy
from proxy.health import monitor, scrubber
from proxy.recovery.settings import Checking
from proxy.testing import StandIn
from proxy.testing.messages import RateLimit
from tests.behaviour.engine.helpers import both
from tests.behaviour.health.helpers import status
from tests.behaviour.mcp.calls import remember, send, stored
from tests.harness import Caller


@pytest.fixture
async def brain(tmp_path, generation):
    async with StandIn(tmp_path / "namespaces", generation=generation, rate_limit=100) as stand_in:
        yield stand_in


@pytest.fixture
async def rig(idle_rig, monkeypatch):
    # These loops ask DuckBrain nothing, and would take most of the test's real time.
    monkeypatch.setattr(sweeper, "_POLL", 30)
    monkeypatch.setattr(monitor, "_POLL", 30)
    monkeypatch.setattr(scrubber, "_FILES_EVERY", 30)
    return await idle_rig.start(**Policy()._asdict(), checking=Checking())


async def empty_the_bucket(session, url):
    while (await Caller(session, url).request("GET", "/api/none")).status != 429:
        pass


def arrivals(random, *, callers, each_a_minute, minutes):
    """Each caller has a rhythm of its own, and calls at a random moment of each beat."""
    beat = 60 / each_a_minute
    return [
        (caller, (number + random.random()) * beat)
        for caller in range(callers)
        for number in range(each_a_minute * minutes)
    ]


async def load(rig, writes, reads):
    """Counts the answers. No caller waits for an earlier answer, and none tries again."""

    async def write(caller, at):
        await asyncio.sleep(at)
        return "write", (await rig.post(f"/{caller}/tick/{at:.4f}")).status

    async def read(_, at):
        await asyncio.sleep(at)
        return "read", (await rig.request("GET", "/api/memories?namespace=h3&limit=1")).status

    return Counter(await asyncio.gather(*(write(*e) for e in writes), *(read(*e) for e in reads)))


@pytest.mark.slow
async def test_80_writes_and_6_reads_a_minute_all_succeed_from_an_empty_bucket(rig, brain, session):
    random = Random(1)
    await rig.post("/first")
    await empty_the_bucket(session, brain.url)
    writes = arrivals(random, callers=8, each_a_minute=10, minutes=10)
    reads = arrivals(random, callers=2, each_a_minute=3, minutes=10)

    assert await load(rig, writes, reads) == {("write", 201): 800, ("read", 200): 60}
    assert len(brain.records("h3")) == 801
    # The checks have given way, and have not stopped.
    report = await status(rig)
    assert (report["findings"], bool(report["last_checked_at"])) == ([], True)
    assert sum(seen.path == "/health" for seen in brain.requests) >= 3


@both
async def test_requests_that_pass_through_wait_for_a_token(rig, brain, session, generation):
    await rig.post()
    await empty_the_bucket(session, brain.url)
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "list_keys", "arguments": {}},
    }
    accept = {"Accept": "application/json, text/event-stream"}

    assert (await rig.request("POST", "/mcp", json=call, headers=accept)).status == 200
    assert await load(rig, [], [(0, 0)] * 4) == {("read", 200): 4}


async def test_the_copy_at_a_start_leaves_scarce_tokens_to_the_backlog(rig, brain, session):
    for number in range(20):
        brain.seed(f"old{number}", "/k", "from before")
    brain.reported_root = str(brain.root)
    await rig.start(deadline=0.01)
    await brain.stop()
    for number in range(20):
        await rig.post(f"/k/{number}")
    await rig.stop()
    await brain.start()
    await empty_the_bucket(session, brain.url)
    brain.requests.clear()

    await (await rig.start()).proxy.rounds.begin_first_round()
    await rig.drained()

    of_checks = [each for each in brain.requests if each.query.get("namespace") != "h3"]
    assert (len(brain.records("h3")), 0 < len(of_checks) <= 3) == (20, True)


async def test_reads_in_an_outage_use_no_tokens(rig, brain):
    await rig.post("/first")
    await brain.stop()
    assert await load(rig, [], [(0, 0)] * 130) == {("read", 502): 130}
    await brain.start()

    assert (await rig.post()).status == 201


async def test_a_caller_that_waits_for_each_answer_is_not_held_for_others(rig, brain, session):
    await empty_the_bucket(session, brain.url)
    began = time.monotonic()
    answers = [await rig.post(f"/tick/{number}") for number in range(30)]

    # A write and its read-back take 1.2 s of tokens, and the reserve takes 15 s to fill.
    assert ({each.status for each in answers}, time.monotonic() - began < 30 * 1.2 + 20) == ({201}, True)


async def test_writes_to_one_key_are_each_read_back_in_time(rig, brain, session):
    await rig.post("/first")
    await empty_the_bucket(session, brain.url)
    others = asyncio.create_task(load(rig, [(0, 2 * number) for number in range(6)], []))
    answers = await asyncio.gather(*(rig.post("/status", value) for value in "abc"))

    assert ([each.status for each in answers], await others) == ([201] * 3, {("write", 201): 6})


@pytest.mark.slow
async def test_where_the_limit_binds_status_names_one_that_does(rig, brain, session):
    writes = arrivals(Random(1), callers=4, each_a_minute=35, minutes=1)
    await empty_the_bucket(session, brain.url)
    answers = await load(rig, writes, [])

    # Most of what the limit allows still succeeds in time.
    assert (answers.keys(), answers["write", 201] > 70) == ({("write", 201), ("write", 429)}, True)
    [finding] = [each for each in (await status(rig))["findings"] if each["code"] == "rate_limited"]
    assert "limit of 100 requests a minute is too low; --rate-limit=400 would do" in finding["what"]

    brain.limiter = RateLimit(400, None)
    assert await load(rig, [(4 + caller, at) for caller, at in writes], []) == {("write", 201): 140}
    assert (await status(rig))["findings"] == []


@pytest.mark.slow
async def test_calls_without_a_namespace_succeed_at_that_rate_too(rig, brain, session):
    async def call(at):
        await asyncio.sleep(at)
        return stored(await send(rig, remember(f"/tick/{at:.4f}", namespace=None)))

    await call(0)
    await empty_the_bucket(session, brain.url)
    times = arrivals(Random(1), callers=8, each_a_minute=10, minutes=1)

    assert all(await asyncio.gather(*(call(at) for _, at in times)))
