"""How the proxy treats a DuckBrain that is down, busy or slow."""

import asyncio

import pytest

from outbox.entry import State
from proxy.engine import upstream
from proxy.engine.worker import Worker
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    abandon,
    arrival_times,
    begin_outage,
    eventually,
    held_for,
    in_state,
    posts_to,
    reads,
    waiting_caller,
)

BUSY = {"error": "full", "code": "SERIALIZER_QUEUE_FULL"}


def is_probe(seen):
    return not (seen.is_post or seen.is_read)


async def test_while_duckbrain_is_down_only_one_probe_goes_out(rig, brain):
    brain.inject(Fault.reset())
    probe = brain.inject(Fault.hold(), on=is_probe)
    postings = [await waiting_caller(rig, "/tick/0")]
    await probe.reached.wait()
    postings += await asyncio.gather(*(waiting_caller(rig, f"/tick/{number}") for number in range(1, 6)))
    await rig.until(lambda entries: len(entries) == 6 and all(entry.cause for entry in entries))

    assert [(seen.method, seen.path) for seen in brain.requests] == [
        ("POST", "/api/memories"),
        ("GET", "/api/_probe"),
    ]
    probe.release()
    assert {answer.status for answer in await asyncio.gather(*postings)} == {201}


async def test_callers_do_not_wait_once_an_outage_has_outlasted_the_deadline(rig, brain):
    await begin_outage(rig, brain)
    first = await waiting_caller(rig, "/tick/1")
    await held_for(rig, "cannot be reached")
    rig.proxy.engine.upstream._down_since -= 60

    answer = await rig.post("/tick/2")

    assert (answer.status, answer.json["outbox"]["state"], first.done()) == (503, "pending", False)
    assert "cannot be reached" in answer.json["error"]
    await brain.start()
    assert (await first).status == 201
    assert (await rig.post("/tick/3")).status == 201


async def test_an_outage_parks_nothing(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=1)
    brain.inject(Fault.lost_reply())
    brain.inject(Fault.reset(), on="any", times=8)

    assert (await rig.post()).status == 201
    assert len(brain.posts) == 1


async def test_an_outage_that_ends_while_its_cause_is_saved_is_not_waited_out(rig, brain, monkeypatch):
    monkeypatch.setattr(upstream, "LONGEST_REST", 3600)
    await begin_outage(rig, brain)
    await abandon(rig, "/tick/1")
    await held_for(rig, "cannot be reached")
    explain, line = Worker._wait, rig.proxy.engine.upstream

    async def on_a_slow_disk(*args):
        await brain.start()
        await eventually(lambda: not line.outage)
        await explain(*args)

    monkeypatch.setattr(Worker, "_wait", on_a_slow_disk)

    assert (await rig.post("/tick/2")).status == 201


@pytest.mark.parametrize("reply_is_lost", [False, True])
async def test_reads_that_are_dropped_back_off_although_the_probe_is_answered(rig, brain, reply_is_lost):
    times = arrival_times(brain, lambda seen: seen.is_read)
    brain.inject(Fault.lost_reply(), times=int(reply_is_lost))
    # The client tries each read twice.
    brain.inject(Fault.reset(), on="read", times=2)

    assert (await rig.post()).status == 201
    assert times[-1] - times[0] >= 0.5


async def test_entries_share_the_back_off_from_an_upstream_that_is_not_duckbrain(rig, brain):
    brain.inject(Fault.reply(200, body="<html>"), on="any", times=None)
    postings = [asyncio.create_task(rig.post(f"/tick/{number}")) for number in range(20)]

    await rig.until(lambda entries: sum("DuckBrain's shape" in (each.cause or "") for each in entries) == 20)

    assert len(reads(brain)) < 10
    await rig.stop()
    await asyncio.gather(*postings)


async def test_a_busy_namespace_waits_for_retry_after_and_holds_up_no_other(rig, brain):
    times = arrival_times(brain, posts_to("busy"))
    brain.inject(Fault.reply(503, BUSY, headers={"Retry-After": "1"}), on=posts_to("busy"))
    first = await waiting_caller(rig, "/tick/1", namespace="busy")
    await in_state(rig, State.PENDING)

    assert (await rig.post("/tick/2", namespace="busy")).status == 201
    assert (await first).status == 201
    assert min(times[1:]) - times[0] >= 1

    brain.inject(Fault.reply(503, BUSY, headers={"Retry-After": "600"}), on=posts_to("busy"))
    await abandon(rig, "/tick/3", namespace="busy")
    await held_for(rig, "SERIALIZER_QUEUE_FULL", 3)
    assert (await rig.post()).status == 201


async def test_a_429_pauses_its_credential_in_every_namespace_and_no_other(rig, brain):
    brain.inject(Fault.reply(429, {"error": "Rate limit exceeded"}, headers={"Retry-After": "600"}))
    await abandon(rig, headers=KEY_ONE)
    await held_for(rig, "rate limit")
    await abandon(rig, namespace="h4", headers=KEY_ONE)

    assert (await rig.post("/tick/2", headers=KEY_TWO)).status == 201
    assert [seen.headers["X-API-Key"] for seen in brain.posts] == ["key-one", "key-two"]


async def test_a_throttled_caller_gets_429_and_the_time_left(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.05)
    brain.inject(Fault.reply(429, {"error": "Rate limit exceeded"}, headers={"Retry-After": "300"}))
    await rig.post()
    await held_for(rig, "rate limit")

    answer = await rig.post()

    assert (answer.status, answer.json["code"]) == (429, "WRITE_UNCONFIRMED")
    assert 200 < int(answer.headers["Retry-After"]) <= 300


async def test_a_429_on_a_read_is_waited_out(rig, brain):
    times = arrival_times(brain, lambda seen: seen.is_read)
    brain.inject(Fault.reply(429, {"error": "slow down"}, headers={"Retry-After": "0.3"}), on="read")

    assert (await rig.post()).status == 201
    assert times[1] - times[0] >= 0.3
    assert len(brain.posts) == 1


async def test_at_most_32_posts_are_in_flight_and_every_turn_comes_back(rig, brain):
    posts = brain.inject(Fault.hold(), times=None)
    postings = [asyncio.create_task(rig.post(f"/{each}", namespace=f"n{each % 3}")) for each in range(50)]
    await brain.until(lambda: len(brain.posts) >= 32)
    entries = await rig.until(lambda entries: len(entries) == 50)

    assert sum(entry.state is State.UNKNOWN for entry in entries) == len(brain.posts) == 32
    posts.release()
    assert {answer.status for answer in await asyncio.gather(*postings)} == {201}
    engine = rig.proxy.engine
    await eventually(lambda: not engine.leader.workers.deliveries)
    assert (engine.upstream.limiter.posts_in_flight, engine.upstream.limiter.wanted) == (0, {})
