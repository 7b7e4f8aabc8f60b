"""Looks, the proof of absence that alone allows a resend, and namespaces that prove nothing."""

import asyncio
import time

import pytest

from outbox.entry import State
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    SENT_TWICE,
    abandon,
    arrival_times,
    both,
    contents,
    held_for,
    is_listing,
    listings,
    november,
    waiting_caller,
)


def steps_seen(brain):
    """The POSTs and looks that DuckBrain got, as a string of P and L."""
    return "".join("P" if seen.is_post else "L" * is_listing(seen) for seen in brain.requests)


def at_listing(brain, number):
    return lambda seen: is_listing(seen) and len(listings(brain)) == number


@both
@pytest.mark.parametrize("fault", [Fault.false_201, Fault.reset])
async def test_a_resend_follows_two_misses_and_one_last_look(rig, brain, fault):
    brain.seed("h3", "/other", "makes the namespace readable")
    brain.inject(fault())

    answer = await rig.post()

    assert [answer.json["id"]] == [each["id"] for each in brain.records("h3", "/tick/1")]
    # Each look lists the key before and after it has found the namespace readable.
    assert (steps_seen(brain), (await rig.entry()).attempts) == ("P" + "LL" * 3 + "P", 2)
    assert all("after" in seen.query for seen in brain.requests if "domain" in seen.query)  # only read-backs
    assert all(seen.query["historical"] == "true" for seen in listings(brain))


@both
@pytest.mark.parametrize("made", [True, False])
async def test_an_empty_or_missing_namespace_is_a_miss(rig, brain, made):
    if made:
        assert (await rig.request("POST", "/api/namespaces", json={"name": "h3"})).status == 201
    brain.inject(Fault.reset())

    assert (await rig.post()).status == 201
    assert await rig.actions() == SENT_TWICE


@pytest.mark.parametrize(
    "fault", [Fault.reset, lambda: Fault.reply(504, {"error": "timed out"})], ids=["reset", "504"]
)
async def test_without_duckbrains_own_reply_the_second_miss_waits_to_settle(idle_rig, brain, fault):
    rig = await idle_rig.start(settle=1.3)
    times = arrival_times(brain, is_listing)
    brain.inject(fault())

    await rig.post()

    assert times[1] - times[0] >= 1.3


@pytest.mark.parametrize(
    "fault", [Fault.false_201, lambda: Fault.reply(500, {"error": "EIO"})], ids=["201", "500"]
)
async def test_after_duckbrains_own_reply_one_second_is_enough(idle_rig, brain, fault):
    rig = await idle_rig.start(settle=3600)
    times = arrival_times(brain, is_listing)
    brain.inject(fault())

    assert (await rig.post()).status == 201
    assert times[1] - times[0] >= 1


@both
@pytest.mark.parametrize(("look", "actions"), [(2, ["adopt"]), (3, ["miss", "adopt"])])
async def test_a_post_that_lands_before_the_last_look_is_not_sent_again(rig, brain, look, actions):
    late = brain.inject(Fault.late_landing())
    held = brain.inject(Fault.hold(), on=at_listing(brain, look))
    posting = asyncio.create_task(rig.post())
    await held.reached.wait()
    late.release()
    held.release()

    assert (await posting).status == 201
    assert await rig.actions() == ["record", "send", *actions]
    assert len(brain.posts) == 1


async def test_a_failed_read_between_two_misses_starts_the_proof_again(rig, brain):
    brain.inject(Fault.reset())
    brain.inject(Fault.reply(500, {"error": "Connection lost"}), on=at_listing(brain, 2))

    await rig.post()

    assert steps_seen(brain) == "PLLLLLP"


async def test_resends_back_off_and_the_last_attempt_parks(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=3)
    times = arrival_times(brain, lambda seen: seen.is_post)
    brain.inject(Fault.false_201(), times=None)

    answer = await rig.post()

    entry = await rig.entry()
    assert (answer.status, entry.state, entry.parked_from) == (503, State.PARKED, State.PENDING)
    assert (entry.attempts, len(times)) == (3, 3)
    assert "--max-attempts" in entry.cause
    assert times[2] - times[1] >= 0.375


async def test_a_look_finds_its_record_among_more_than_a_page_on_august(rig, brain):
    for number in range(1100):
        brain.seed("h3", f"/tick/4{number}", "a narration")
    brain.inject(Fault.lost_reply())

    assert (await rig.post("/tick/4")).json["key"] == "/tick/4"
    assert steps_seen(brain) == "PL"


@november
@pytest.mark.parametrize(("age", "steps"), [(-60, "PLL"), (60, "PL")])
async def test_a_look_pages_on_november_until_rows_are_older_than_the_send(rig, brain, age, steps):
    for number in range(1100):
        brain.seed("h3", f"/tick/4{number}", "a narration", timestamp=time.time() - age)
    brain.inject(Fault.lost_reply())

    assert (await rig.post("/tick/4")).json["key"] == "/tick/4"
    assert steps_seen(brain) == steps


@pytest.mark.parametrize("reply_is_lost", [False, True])
async def test_a_torn_line_stops_resends_until_the_file_is_mended(rig, brain, reply_is_lost):
    brain.seed("h3", "/other", "earlier")
    torn = brain.tear("h3")
    brain.inject(Fault.lost_reply(), times=int(reply_is_lost))
    await abandon(rig)
    entry = await held_for(rig, "unreadable")
    assert torn.name in entry.cause
    await brain.until(lambda: sum(seen.path == "/api/keys/flat" for seen in brain.requests) >= 2)

    brain.mend("h3")
    [entry] = await rig.drained()

    assert (entry.state, len(brain.posts)) == (State.CONFIRMED, 1)
    assert contents(brain, "/tick/1") == ["a narration"]


async def test_first_sends_go_out_to_an_unreadable_namespace_and_all_confirm_after_mending(rig, brain):
    brain.seed("h3", "/other", "earlier")
    brain.tear("h3")
    postings = []
    for number in (1, 2, 3):
        postings.append(await waiting_caller(rig, f"/tick/{number}"))
        assert (await held_for(rig, "unreadable", number)).state is State.POSTED

    brain.mend("h3")

    assert [answer.status for answer in await asyncio.gather(*postings)] == [201] * 3
    assert len(brain.posts) == 3


async def test_a_namespace_that_lists_keys_but_serves_nothing_is_unreadable(rig, brain):
    brain.seed("h3", "/other", "blinds every read", attributes={"n": 2**63 + 2048})

    await abandon(rig)

    assert (await held_for(rig, "lists keys but serves no record")).state is State.POSTED
