"""Which identical requests are one write, and which are two."""

import asyncio
import gzip
import json
import time

import pytest

from outbox.entry import State
from proxy.testing import Fault, Grant
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    abandon,
    abandon_in_outage,
    begin_outage,
    both,
    contents,
    in_state,
    november,
    waiting_caller,
)
from tests.harness import narration

HOUR = 3600


async def test_a_request_after_its_own_success_is_a_new_write(rig, brain):
    answers = [await rig.post(), await rig.post()]

    assert [answer.json["id"] for answer in answers] == [each["id"] for each in brain.records("h3")]


@both
async def test_a_retry_after_a_failure_gets_the_first_record(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.05)
    post = brain.inject(Fault.hold())
    assert (await rig.post()).status == 503
    post.release()
    await rig.drained()
    await rig.start(deadline=20)

    answer = await rig.post()

    assert (answer.status, answer.entry_id, len(brain.posts)) == (201, 1, 1)
    assert answer.json["id"] == brain.records("h3")[0]["id"]


async def test_a_retry_after_a_disconnect_joins_the_open_entry(rig, brain):
    post = brain.inject(Fault.hold())
    await abandon(rig)
    retry = await waiting_caller(rig)
    post.release()

    answer = await retry

    assert (answer.status, answer.entry_id, len(brain.posts)) == (201, 1, 1)


async def test_a_retry_after_a_crash_joins_the_entry(rig, brain, tmp_path):
    post = brain.inject(Fault.hold(store_first=True))
    posting = await waiting_caller(rig)
    await post.reached.wait()
    # What a kill at this moment would leave behind.
    for suffix in ("", "-wal"):
        (tmp_path / f"crashed.db{suffix}").write_bytes((tmp_path / f"state/outbox.db{suffix}").read_bytes())
    post.release()
    await posting
    await rig.start(outbox=tmp_path / "crashed.db")

    answer = await rig.post()

    assert (answer.status, answer.json["id"], len(brain.posts)) == (201, (await rig.entry()).memory_id, 1)
    assert "adopt" in await rig.actions()


@pytest.mark.parametrize(("age", "records"), [(23.9 * HOUR, 1), (24.1 * HOUR, 2)])
async def test_a_credit_lasts_24_hours(rig, brain, age, records):
    await rig.post()
    entry = await rig.entry()
    await rig.outbox.write(lambda edits: edits.add_retry_token(entry, at=time.time() - age))

    assert (await rig.post()).status == 201
    assert len(brain.records("h3")) == records


@pytest.mark.parametrize("failures", [1, 3])
async def test_each_successful_repeat_spends_one_credit(rig, brain, failures):
    post = brain.inject(Fault.hold())
    for _ in range(failures):
        await abandon(rig)
    post.release()
    await rig.drained()

    assert [(await rig.post()).entry_id for _ in range(failures + 1)] == [1] * failures + [2]


async def test_identical_requests_that_wait_together_share_one_record_and_leave_no_credit(rig, brain):
    post = brain.inject(Fault.hold())
    waiting = [await waiting_caller(rig) for _ in range(3)]
    post.release()

    assert {(each.status, each.entry_id) for each in await asyncio.gather(*waiting)} == {(201, 1)}
    assert (await rig.post()).entry_id == 2


async def test_a_repeat_moves_its_pending_entry_to_the_back_of_the_key(rig, brain):
    first = brain.inject(Fault.hold())
    for content in ("first", "A", "B"):
        await abandon(rig, "/status", content)
    retry = await waiting_caller(rig, "/status", "A")
    first.release()

    assert (await retry).entry_id == 2
    assert contents(brain) == ["first", "B", "A"]


async def test_a_head_that_moves_to_the_back_lets_the_next_go(rig, brain):
    await begin_outage(rig, brain)
    for content in "ABA":
        await abandon(rig, "/status", content)
    await brain.start()

    assert len(await rig.drained()) == 2
    assert contents(brain) == ["B", "A"]


async def test_a_repeat_of_a_sent_entry_with_another_behind_it_is_a_new_write(rig, brain):
    post = brain.inject(Fault.hold())
    for content in "ABA":
        await abandon(rig, "/status", content)
    post.release()
    await rig.drained()

    assert contents(brain) == ["A", "B", "A"]


@both
async def test_a_repeat_of_a_value_overwritten_behind_the_proxy_is_a_new_write(rig, brain):
    await abandon_in_outage(rig, brain, "/status", "A")
    brain.seed("h3", "/status", "B")

    assert (await rig.post("/status", "A")).entry_id == 2
    assert contents(brain) == ["A", "B", "A"]


async def test_a_repeat_of_a_deleted_record_is_a_new_write(rig, brain):
    entry = await abandon_in_outage(rig, brain)
    brain.seed("h3", "/other", "keeps the namespace readable")
    await rig.request("DELETE", f"/api/memories/{entry.memory_id}?namespace=h3")

    answer = await rig.post()

    assert [answer.json["id"]] == [each["id"] for each in brain.records("h3", "/tick/1")]


async def test_a_repeat_of_a_confirmed_entry_is_a_new_write_while_a_later_one_is_open(rig, brain):
    await abandon_in_outage(rig, brain, "/status", "A")
    post = brain.inject(Fault.hold())
    await abandon(rig, "/status", "B")
    retry = await waiting_caller(rig, "/status", "A")
    post.release()

    assert (await retry).entry_id == 3
    assert contents(brain) == ["A", "B", "A"]


@pytest.mark.parametrize("is_confirmed", [False, True])
async def test_a_repeat_adds_no_copy_if_the_write_between_never_lands(rig, brain, is_confirmed):
    if is_confirmed:
        await abandon_in_outage(rig, brain, "/status", "A")
    post = brain.inject(Fault.hold())
    if not is_confirmed:
        await abandon(rig, "/status", "A")
    await abandon(rig, "/status", "B", domain="no such domain")
    retry = await waiting_caller(rig, "/status", "A")
    post.release()

    assert [(await retry).json["id"]] == [record["id"] for record in brain.records("h3")]


@pytest.mark.parametrize(("meanwhile", "expected"), [("", "A"), ("B", "ABA")])
async def test_a_repeat_that_cannot_be_checked_is_decided_in_its_turn(rig, brain, meanwhile, expected):
    await abandon_in_outage(rig, brain, "/status", "A")
    await begin_outage(rig, brain)
    retry = await waiting_caller(rig, "/status", "A")
    assert (await rig.entry(2)).repeat_of == 1
    if meanwhile:
        brain.seed("h3", "/status", meanwhile)
    await brain.start()

    assert (await retry).json["id"] == brain.records("h3")[-1]["id"]
    assert contents(brain) == list(expected)


@november
async def test_a_repeat_of_a_repeat_finds_a_record_older_than_its_entry(rig, brain):
    await abandon_in_outage(rig, brain, "/tick/4")
    brain.clock_skew = HOUR
    await abandon_in_outage(rig, brain, "/tick/4")
    for number in range(1001):
        brain.seed("h3", f"/tick/4{number}", "between the two", timestamp=time.time() + 60)

    assert (await rig.post("/tick/4")).status == 201
    assert len(brain.posts) == 1


@pytest.mark.parametrize("other", [{"headers": KEY_TWO}, {"namespace": "h4"}, {"attributes": {"a": 1}}])
async def test_another_credential_namespace_or_body_is_no_repeat(rig, brain, other):
    await abandon_in_outage(rig, brain, headers=KEY_ONE)

    assert (await rig.post(**{"headers": KEY_ONE, **other})).entry_id == 2
    assert len(brain.posts) == 2


async def test_a_retry_that_is_compressed_anew_is_a_repeat(rig, brain):
    await abandon_in_outage(rig, brain)
    packed = gzip.compress(json.dumps(narration()).encode())
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}

    answer = await rig.request("POST", "/api/memories?namespace=h3", data=packed, headers=headers)

    assert (answer.status, answer.entry_id) == (201, 1)


async def test_a_retry_of_a_rejected_write_is_a_new_write(rig, brain):
    brain.inject(Fault.reply(401, {"error": "Unauthorized"}))

    assert [(await rig.post()).status for _ in range(2)] == [401, 201]


@november
@pytest.mark.parametrize("headers", [KEY_ONE, {**KEY_ONE, "Idempotency-Key": "one"}])
async def test_retries_with_a_write_only_key_add_no_copy_and_succeed_once_it_may_read(rig, brain, headers):
    brain.api_keys = {"key-one": Grant(read=False)}
    for _ in range(3):
        answer = await rig.post(headers=headers)
        assert (answer.status, answer.entry_id, answer.headers["Outbox-State"]) == (503, 1, "parked")

    brain.api_keys = ["key-one"]

    assert (await rig.post(headers=headers)).status == 201
    assert len(brain.posts) == 1


@november
async def test_retries_of_a_confirmed_write_add_no_copy_once_the_key_may_not_read(rig, brain):
    await abandon_in_outage(rig, brain, headers=KEY_ONE)
    brain.api_keys = {"key-one": Grant(read=False)}

    assert [(await rig.post(headers=KEY_ONE)).entry_id for _ in range(3)] == [2, 2, 2]
    assert len(brain.posts) == 1


async def test_a_retry_of_a_write_parked_as_absent_is_a_new_write(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=1)
    brain.inject(Fault.false_201())
    assert (await rig.post()).status == 503
    await in_state(rig, State.PARKED)

    assert (await rig.post()).entry_id == 2
    assert contents(brain) == ["a narration"]


async def test_a_repeat_finds_its_record_although_a_twin_parks_after_it_came(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=1, deadline=0.5)
    await abandon_in_outage(rig, brain)
    held = brain.inject(Fault.hold(), on=lambda seen: seen.is_read, times=None)
    brain.inject(Fault.false_201(), times=2)
    await rig.post(headers={"Idempotency-Key": "a write of its own"})
    await rig.post(content="another value")
    await rig.post()
    held.release()

    assert [entry.state for entry in await rig.drained()] == ["confirmed", "parked", "parked", "confirmed"]
    assert contents(brain) == ["a narration"]


async def test_a_repeat_finds_its_record_although_a_twin_has_parked_as_absent(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=1)
    await abandon_in_outage(rig, brain)
    brain.inject(Fault.false_201())
    assert (await rig.post(headers={"Idempotency-Key": "a write of its own"})).status == 503
    await in_state(rig, State.PARKED)

    assert ((await rig.post()).entry_id, contents(brain)) == (1, ["a narration"])
