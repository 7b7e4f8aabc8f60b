"""Entries that no caller drives: those of an earlier run, and those of another process."""

import asyncio
import time

import pytest

from outbox.entry import Move, State
from outbox.store import open_outbox
from proxy.engine import upstream, worker
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    abandon,
    begin_outage,
    both,
    contents,
    held_for,
    history,
    in_state,
    plant,
    posts_to,
    waiting_caller,
)


@pytest.fixture
def window(monkeypatch):
    monkeypatch.setattr(worker, "_WIDEST_WINDOW", 4)
    return 4


@both
async def test_a_start_resumes_every_open_state(idle_rig, brain):
    async with open_outbox(idle_rig.settings.outbox) as outbox:
        await plant(outbox, "/pending")
        await plant(outbox, "/unknown/absent", state=State.UNKNOWN)
        await plant(outbox, "/unknown/stored", state=State.UNKNOWN)
        await plant(outbox, "/unknown/stored", "queued behind it")
        await plant(outbox, "/posted/absent", state=State.POSTED, memory_id="never-stored")
        brain.seed("h3", "/unknown/stored", "a narration")
        stored = brain.seed("h3", "/posted/stored", "a narration")
        await plant(outbox, "/posted/stored", state=State.POSTED, memory_id=stored["id"])

    entries = await (await idle_rig.start()).drained()

    assert {entry.state for entry in entries} == {State.CONFIRMED}
    assert sorted(entry.memory_id for entry in entries) == sorted(each["id"] for each in brain.records("h3"))
    assert contents(brain, "/unknown/stored") == ["a narration", "queued behind it"]


async def test_a_backlog_larger_than_the_window_drains_a_window_at_a_time(idle_rig, brain, window):
    async with open_outbox(idle_rig.settings.outbox) as outbox:
        await asyncio.gather(*(plant(outbox, f"/tick/{each % 20}", str(each)) for each in range(60)))
    posts = brain.inject(Fault.hold(), times=None)
    rig = await idle_rig.start()
    await brain.until(lambda: len(brain.posts) >= window)
    assert len(rig.proxy.engine.leader.workers.deliveries) == window

    posts.release()
    await rig.drained()

    for tick in range(20):
        assert contents(brain, f"/tick/{tick}") == [str(tick), str(tick + 20), str(tick + 40)]


async def test_a_backlog_that_stepped_aside_in_an_outage_drains_after_it(rig, brain, window, monkeypatch):
    monkeypatch.setattr(upstream, "LONGEST_REST", 0.02)
    await begin_outage(rig, brain)
    for number in range(3 * window):
        await abandon(rig, f"/tick/{number}")

    await brain.start()
    await rig.drained()

    assert len(brain.records("h3")) == 3 * window


async def test_a_stuck_lane_starves_no_other(idle_rig, brain, window):
    async with open_outbox(idle_rig.settings.outbox) as outbox:
        await asyncio.gather(*(plant(outbox, f"/tick/{each}", namespace="stuck") for each in range(40)))
        await asyncio.gather(*(plant(outbox, f"/tick/{each}") for each in range(10)))
    posts = brain.inject(Fault.hold(), on=posts_to("stuck"), times=None)

    await in_state(await idle_rig.start(), State.CONFIRMED, 10)

    assert len(brain.records("h3")) == 10
    posts.release()


async def test_held_entries_make_room_for_the_first_sends_behind_them(idle_rig, brain, window):
    brain.seed("h3", "/other", "earlier")
    brain.tear("h3")
    async with open_outbox(idle_rig.settings.outbox) as outbox:
        await asyncio.gather(*(plant(outbox, f"/tick/{each}") for each in range(2 * window)))

    await in_state(await idle_rig.start(), State.POSTED, 2 * window)

    assert len(brain.posts) == 2 * window


async def test_an_entry_that_another_process_records_is_delivered_before_the_next_round(rig, brain):
    await rig.post("/tick/0")
    async with open_outbox(rig.settings.outbox) as outbox:
        await plant(outbox, "/tick/1")

    async with asyncio.timeout(20):
        await rig.drained()

    assert contents(brain, "/tick/1") == ["a narration"]


async def discard(rig, entry_id):
    async with open_outbox(rig.settings.outbox) as outbox:
        await outbox.write(
            lambda edits: edits.move(edits.entry(entry_id), Move.DISCARD, at=time.time(), cause="by hand")
        )


async def test_an_entry_that_another_process_discards_is_not_sent_and_frees_its_key(rig, brain):
    await begin_outage(rig, brain)
    first = await waiting_caller(rig, content="A")
    second = await waiting_caller(rig, content="B")
    await held_for(rig, "cannot be reached")
    await discard(rig, 1)

    await brain.start()

    assert [(await first).status, (await second).status] == [503, 201]
    assert contents(brain) == ["B"]


async def test_the_id_for_an_entry_discarded_in_flight_is_kept_in_its_history(rig, brain):
    post = brain.inject(Fault.hold())
    posting = await waiting_caller(rig)
    await post.reached.wait()
    await discard(rig, 1)
    post.release()

    assert (await posting).status == 503
    assert brain.records("h3")[0]["id"] in (await history(rig))[-1].cause


async def test_a_lost_secret_parks_what_it_sealed_and_a_retry_with_it_delivers(idle_rig, brain):
    rig = await idle_rig.start(secret=b"the first")
    await begin_outage(rig, brain)
    await abandon(rig, "/sealed", headers=KEY_ONE)
    await abandon(rig, "/plain")
    await held_for(rig, "cannot be reached")
    await rig.stop()
    await brain.start()

    sealed, plain = await (await rig.start(secret=b"another")).drained()
    assert (sealed.state, plain.state, len(brain.posts)) == (State.PARKED, State.CONFIRMED, 1)
    assert "DUCKBRAIN_PROXY_SECRET" in sealed.cause

    await rig.stop()
    async with open_outbox(rig.settings.outbox, secret=b"the first") as outbox:
        await outbox.write(lambda edits: edits.move(sealed, Move.RETRY, at=time.time()))
    sealed, _ = await (await rig.start(secret=b"the first")).drained()
    assert (sealed.state, sealed.sealed) == (State.CONFIRMED, None)
    assert brain.posts[1].headers["X-API-Key"] == "key-one"
