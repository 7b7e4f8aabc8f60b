"""`outbox pause` and `resume`."""

import asyncio

import pytest

from outbox.entry import State
from proxy.tasks import RetryLater
from proxy.testing import Fault
from tests.behaviour.engine.helpers import abandon, contents, eventually, held_for, in_state, reads


async def test_a_pause_holds_from_the_moment_that_the_command_returns(idle_rig, brain, operator):
    rig = await idle_rig.start(deadline=3600)  # so that any answer is one given at once
    assert operator.json("outbox pause") == {"paused": True, "changed": True, "open": 0}

    answer = await rig.post()

    assert (answer.status, answer.json["code"]) == (503, "WRITE_UNCONFIRMED")
    assert "paused" in answer.json["outbox"]["cause"]
    assert "goes on delivering" not in answer.json["error"]
    assert (await held_for(rig, "paused")).state is State.PENDING
    assert brain.requests == []

    assert operator.json("outbox resume") == {"paused": False, "changed": True, "open": 1}
    await in_state(rig, State.CONFIRMED)
    assert contents(brain) == ["a narration"]


async def test_a_sent_entry_is_not_read_back_during_a_pause(rig, brain, operator):
    held = brain.inject(Fault.hold())
    await abandon(rig)
    await held.reached.wait()
    operator.run("outbox pause")
    await eventually(lambda: rig.proxy.engine.upstream.paused)
    held.release()

    assert (await held_for(rig, "paused")).state is State.POSTED
    assert reads(brain) == []


async def test_a_read_that_was_waiting_for_its_turn_is_stopped_too(rig, brain):
    link = rig.proxy.engine.upstream
    wait_for_turn = link.limiter.permit

    async def paused_meanwhile(*asking):
        link.set_paused(True)
        return await wait_for_turn(*asking)

    link.limiter.permit = paused_meanwhile
    with pytest.raises(RetryLater, match="paused"):
        await link.get(b"", (), "/api/memories", 1000)
    assert brain.requests == []


async def test_a_pause_survives_a_restart(rig, brain, operator):
    await rig.stop()
    operator.run("outbox pause")
    await rig.start()
    await rig.post()
    await rig.start()

    answers = await asyncio.gather(rig.post(), rig.post("/tick/2"))

    assert [(each.status, each.entry_id) for each in answers] == [(503, 1), (503, 2)]
    assert brain.requests == []
    assert operator.json("status")["paused"]
    assert operator.run("outbox pause").stdout.startswith("Already paused, with 2 entries open")


async def test_after_a_resume_no_entry_still_says_that_it_is_paused(rig, operator):
    operator.run("outbox pause")
    await rig.post()
    await held_for(rig, "paused")
    await rig.stop()

    operator.run("outbox resume")

    assert "paused" not in operator.run("status").stdout.replace(str(rig.settings.outbox), "")


async def test_other_routes_pass_through_a_pause(rig, operator):
    operator.run("outbox pause")
    await rig.post()

    assert (await rig.request("GET", "/health")).status == 200
    assert (await rig.request("GET", "/_proxy/ready")).status == 200
