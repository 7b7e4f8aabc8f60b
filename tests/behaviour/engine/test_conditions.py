"""`Idempotency-Key` and `If-None-Match: *`."""

import asyncio

from outbox.entry import State
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    abandon,
    abandon_in_outage,
    both,
    contents,
    held_for,
    waiting_caller,
)

ONCE = {"Idempotency-Key": "one"}
IF_ABSENT = {"If-None-Match": "*"}


async def test_an_idempotency_key_gives_the_same_answer_even_after_a_later_write(rig, brain):
    first = await rig.post("/status", "A", headers=ONCE)
    await rig.post("/status", "B")
    await rig.start()

    again = await rig.post("/status", "A", headers=ONCE)

    assert (again.status, again.body, again.entry_id) == (201, first.body, 1)
    assert contents(brain) == ["A", "B"]


async def test_concurrent_requests_with_one_idempotency_key_make_one_record(rig, brain):
    answers = await asyncio.gather(*(rig.post(headers=ONCE) for _ in range(10)))

    assert {(each.status, each.entry_id) for each in answers} == {(201, 1)}
    assert len(brain.posts) == 1


async def test_another_body_under_an_idempotency_key_is_422(rig, brain):
    await rig.post(content="A", headers=ONCE)

    assert (await rig.post(content="B", headers=ONCE)).status == 422
    assert (await rig.post(content="A", namespace="h4", headers=ONCE)).status == 422
    assert (await rig.post(content="A", headers=ONCE)).entry_id == 1
    assert len(brain.posts) == 1


async def test_a_rejected_write_frees_its_idempotency_key(rig, brain):
    assert (await rig.post(domain="none", headers=ONCE)).status == 400
    assert (await rig.post(headers=ONCE)).status == 201


async def test_an_idempotency_key_belongs_to_its_credential(rig, brain):
    for credential in (KEY_ONE, KEY_TWO):
        await rig.post(headers=ONCE | credential)

    assert len(brain.records("h3")) == 2


async def test_a_fresh_idempotency_key_is_a_new_write_despite_a_credit(rig, brain):
    await abandon_in_outage(rig, brain, headers=ONCE)

    assert (await rig.post(headers={"Idempotency-Key": "two"})).entry_id == 2


@both
async def test_if_none_match_on_a_taken_key_is_412_without_a_post(rig, brain):
    brain.seed("h3", "/tick/1", "older", domain="concept", timestamp="2020-01-01T00:00:00.000Z")

    answer = await rig.post(headers=IF_ABSENT)

    assert (answer.status, (await rig.entry()).state, brain.posts) == (412, State.REJECTED, [])


@both
async def test_if_none_match_writes_to_a_free_key_whatever_lies_below_it(rig, brain):
    assert (await rig.post("/tick/10", headers=IF_ABSENT)).status == 201
    assert (await rig.post("/tick/1", headers=IF_ABSENT)).status == 201
    assert not any("If-None-Match" in seen.headers for seen in brain.requests)


async def test_if_none_match_looks_when_its_turn_comes(rig, brain):
    post = brain.inject(Fault.hold())
    await abandon(rig, content="first")
    second = await waiting_caller(rig, content="second", headers=IF_ABSENT)
    post.release()

    assert (await second).status == 412
    assert contents(brain) == ["first"]


async def test_if_none_match_sees_a_record_though_the_namespace_is_mended_during_its_look(rig, brain):
    brain.seed("h3", "/tick/1", "taken")
    brain.tear("h3")
    look = brain.inject(Fault.hold(store_first=True), on="read")
    posting = asyncio.create_task(rig.post(headers={"If-None-Match": "*"}))
    await look.reached.wait()
    brain.mend("h3")
    look.release()

    assert ((await posting).status, brain.posts) == (412, [])


async def test_if_none_match_takes_its_own_record_for_a_success(rig, brain):
    brain.inject(Fault.lost_reply())

    assert (await rig.post(headers=IF_ABSENT)).status == 201
    assert len(brain.posts) == 1


async def test_if_none_match_waits_while_the_namespace_is_unreadable(rig, brain):
    brain.seed("h3", "/tick/1", "hidden")
    brain.tear("h3")
    posting = await waiting_caller(rig, headers=IF_ABSENT)
    await held_for(rig, "unreadable")

    brain.mend("h3")

    assert ((await posting).status, brain.posts) == (412, [])
