"""Order per key, and writes whose query names no namespace."""

import asyncio
import time
from functools import partial

import pytest

from outbox.entry import State
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    SENT_TWICE,
    abandon,
    both,
    callers,
    contents,
    eventually,
    november,
    reads,
    waiting_caller,
)
from tests.behaviour.mcp.calls import everywhere
from tests.harness import QUICK, narration
from tests.proof.checker import check
from tests.proof.history import History
from tests.proof.writes import Write


@pytest.mark.parametrize("step", ["post", "read"])
async def test_an_entry_waits_only_for_its_own_key_and_namespace(rig, brain, step):
    held = brain.inject(Fault.hold(), on=step)
    await abandon(rig, "/status", "A")
    await held.reached.wait()
    second = await waiting_caller(rig, "/status", "B")
    below = await waiting_caller(rig, "/status/2") if step == "read" else rig.post("/status/2")

    assert (await rig.post("/status", namespace="h4")).status == 201
    assert (await rig.entry(2)).state is State.PENDING
    held.release()

    assert [(await second).status, (await below).status] == [201, 201]
    assert contents(brain, "/status") == ["A", "B"]


@both
async def test_a_key_keeps_its_order_through_every_kind_of_fault(rig, brain):
    first = brain.inject(Fault.hold())
    for fault in (
        Fault.reset(),
        Fault.lost_reply(),
        Fault.false_201(),
        Fault.reply(429, {"error": "slow down"}, headers={"Retry-After": "0.01"}),
        Fault.reply(500, {"error": "EIO"}, store=True),
    ):
        brain.inject(fault)
    history = History(time.monotonic, settle=QUICK.settle).watch(brain)
    postings = []
    for content in "ABCDE":
        postings.append(asyncio.create_task(history.call(rig, Write("/status", content))))
        await eventually(lambda: callers(rig) == len(postings))
    first.release()

    calls = await asyncio.gather(*postings)

    assert contents(brain) == list("ABCDE")
    assert [call.memory_id for call in calls] == [each["id"] for each in brain.records("h3")]
    await rig.outbox.read(partial(history.close, brain))
    assert check(history) == ([], {})


@pytest.mark.parametrize(("first", "second"), [(None, "default"), ("default", None)])
async def test_a_write_without_a_namespace_queues_with_its_key_in_all_of_them(rig, brain, first, second):
    post = brain.inject(Fault.hold())
    await abandon(rig, "/status", "A", namespace=first)
    posting = await waiting_caller(rig, "/status", "B", namespace=second)
    assert (await rig.entry(2)).state is State.PENDING
    post.release()

    await posting

    assert contents(brain, namespace="default") == ["A", "B"]


@pytest.mark.parametrize(("generation", "landing"), [("august", "default"), ("november", "active")])
async def test_a_write_without_a_namespace_goes_as_it_came_and_is_read_where_it_landed(rig, brain, landing):
    brain.default_namespace = "active"

    assert (await rig.post(namespace=None)).status == 201

    assert brain.posts[0].target == "/api/memories"
    assert [seen.query["namespace"] for seen in reads(brain)] == [landing]


@pytest.mark.parametrize("fault", [Fault.lost_reply, Fault.reset])
@pytest.mark.parametrize(
    ("generation", "in_body", "landing"),
    [
        ("august", None, "default"),
        ("august", "body", "default"),
        ("november", None, "active"),
        ("november", "body", "body"),
    ],
)
async def test_the_first_write_without_a_namespace_in_its_query_outlives_a_lost_reply(
    rig, brain, fault, in_body, landing
):
    brain.default_namespace = "active"
    brain.inject(fault())

    answer = await rig.request("POST", "/api/memories", json=narration(namespace=in_body))

    assert (answer.status, everywhere(brain)) == (201, {landing: ["a narration"]})


@november
async def test_a_new_default_namespace_makes_no_second_copy_of_a_write_in_doubt(rig, brain):
    await rig.post("/tick/0", "first", namespace=None)
    brain.default_namespace = "new"
    brain.inject(Fault.lost_reply())

    assert (await rig.post(namespace=None)).status == 201
    assert (everywhere(brain), len(brain.posts)) == ({"default": ["first"], "new": ["a narration"]}, 2)


@november
@pytest.mark.parametrize(
    ("fault", "actions"), [(Fault.lost_reply, ["record", "send", "adopt"]), (Fault.reset, SENT_TWICE)]
)
async def test_a_lost_reply_without_a_namespace_is_looked_for_where_the_last_went(rig, brain, fault, actions):
    brain.default_namespace = "active"
    await rig.post("/tick/0", namespace=None)
    await rig.start()
    brain.inject(fault())

    assert (await rig.post(namespace=None)).status == 201

    assert await rig.actions(2) == actions
    assert contents(brain, "/tick/1", "active") == ["a narration"]


@november
async def test_the_last_landing_is_remembered_for_each_namespace_of_the_body(rig, brain):
    async def post(key, namespace):
        body = {"key": key, "domain": "event", "content": "a narration", "namespace": namespace}
        return await rig.request("POST", "/api/memories", json=body)

    await post("/tick/0", "one")
    await post("/tick/0", "two")
    brain.inject(Fault.lost_reply())

    assert (await post("/tick/1", "one")).status == 201
    assert ((await rig.entry(3)).namespace, len(brain.posts)) == ("one", 3)
