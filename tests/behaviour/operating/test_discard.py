"""`outbox discard`, against a proxy that really delivers."""

import asyncio

import pytest

from outbox.entry import State
from proxy.testing import Fault
from tests.behaviour.engine.helpers import abandon, begin_outage, contents, in_state, waiting_caller


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
async def test_a_discarded_entry_is_never_sent_and_frees_its_key(rig, brain, operator, is_running):
    await begin_outage(rig, brain)
    await abandon(rig, content="unwanted")
    await abandon(rig, content="wanted")
    await in_state(rig, State.PENDING, 2)
    if not is_running:
        await rig.stop()

    said = operator.run("outbox discard 1 --reason", "a test write").stdout
    await brain.start()
    if not is_running:
        await rig.start()
    await in_state(rig, State.CONFIRMED)

    shown = operator.json("outbox show 1")
    assert said.startswith("Discarded 1 entry:")
    assert (shown["state"], shown["cause"]) == ("discarded", "a test write")
    assert "unwanted" in shown["body"]
    assert contents(brain) == ["wanted"]


async def test_a_discard_that_races_the_post_says_what_became_of_it(rig, brain, operator):
    held = brain.inject(Fault.hold())
    posting = await waiting_caller(rig)
    await held.reached.wait()

    operator.run("outbox discard 1 --reason oops")
    held.release()
    answer = await posting

    entry, [record] = await rig.entry(), brain.records("h3")
    assert (answer.status, answer.headers["Outbox-State"]) == (503, "discarded")
    assert (entry.state, entry.memory_id) == (State.DISCARDED, record["id"])
    assert "may be in DuckBrain" in entry.cause
    assert await rig.actions() == ["record", "send", "discard", "late_reply"]


async def test_a_discard_that_races_the_read_back_is_not_undone(rig, brain, operator):
    held = brain.inject(Fault.hold(), on="read")
    posting = await waiting_caller(rig)
    await held.reached.wait()

    operator.run("outbox discard 1 --reason oops")
    held.release()

    assert (await posting).status == 503
    entry = await rig.entry()
    assert (entry.state, entry.memory_id) == (State.DISCARDED, brain.records("h3")[0]["id"])


@pytest.mark.parametrize(
    "namespaces", [("default", "default"), (None, "default"), ("default", None)], ids=str
)
async def test_the_next_write_does_not_overtake_the_post_of_a_discarded_entry(
    rig, brain, operator, namespaces
):
    held = brain.inject(Fault.hold())
    await abandon(rig, content="old", namespace=namespaces[0])
    await held.reached.wait()
    operator.run("outbox discard 1 --reason stuck")

    posting = await waiting_caller(rig, content="new", namespace=namespaces[1])
    await rig.post("/other")  # a whole delivery, in which time an overtaking POST would have landed
    held.release()

    assert (await asyncio.wait_for(posting, 45)).status == 201
    assert contents(brain, "/tick/1", "default") == ["old", "new"]


async def test_a_confirmed_entry_cannot_be_discarded(rig, operator):
    await rig.post()

    assert "1: it is confirmed" in operator.run("outbox discard 1 --reason late", exits=1).stdout
    assert operator.states() == ["confirmed"]


@pytest.mark.parametrize(
    "arguments", ["--reason=x", "--reason=x --prefix=", "--reason=x 1 --all", "--reason= 1", "--reason=x /a"]
)
async def test_an_unclear_choice_discards_nothing(rig, brain, operator, arguments):
    await begin_outage(rig, brain)
    await abandon(rig)

    operator.run(f"outbox discard {arguments}", exits=2)

    assert (await rig.entry()).is_open
