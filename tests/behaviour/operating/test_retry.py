"""`outbox retry`, against a proxy that really delivers."""

import asyncio

import pytest

from outbox.entry import State
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    abandon,
    begin_outage,
    contents,
    in_state,
    waiting_caller,
)

DENIED = {"error": "Unauthorized"}


async def park_by_rotation(rig, brain, *writes, headers=KEY_ONE):
    """Callers give up in an outage, and DuckBrain comes back with another key."""
    await begin_outage(rig, brain)
    for key, content in writes:
        await abandon(rig, key, content, headers=headers)
    brain.api_keys = ["key-two"]
    await brain.start()
    return await rig.drained()


async def park_after_sending(rig, brain, fault, content="a narration"):
    brain.inject(fault)
    brain.inject(Fault.reply(401, DENIED), on="read", times=None)
    assert (await rig.post(content=content)).headers["Outbox-State"] == "parked"
    brain.clear_faults()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
async def test_a_key_rotated_in_an_outage_parks_the_entries_and_one_retry_delivers_them(
    rig, brain, operator, is_running
):
    await park_by_rotation(rig, brain, ("/a", "first"), ("/b", "other"), ("/a", "second"))
    assert operator.states() == ["parked"] * 3
    assert "--state parked --api-key-file" in operator.run("status", exits=1).stdout
    if not is_running:
        await rig.stop()

    said = operator.run("outbox retry --state parked", operator.key_file("key-two")).stdout
    if not is_running:
        await rig.start()
    await in_state(rig, State.CONFIRMED, 3)

    assert said.startswith("Retried 3 entries:")
    assert ("No proxy is running" in said) != is_running
    assert (contents(brain, "/a"), contents(brain, "/b")) == (["first", "second"], ["other"])
    assert operator.json("status")["ok"]


@pytest.mark.parametrize("more", [{}, {"Idempotency-Key": "once"}], ids=["plain", "idempotent"])
async def test_a_repeat_with_the_new_key_joins_the_retried_entry(rig, brain, operator, more):
    await park_by_rotation(rig, brain, ("/a", "x"), headers=KEY_ONE | more)
    operator.run("outbox retry 1", operator.key_file("key-two"))

    answer = await rig.post("/a", "x", headers=KEY_TWO | more)

    assert (answer.status, answer.entry_id) == (201, 1)
    assert contents(brain) == ["x"]


async def test_a_repeat_that_came_with_the_new_key_before_the_retry_adds_no_copy(rig, brain, operator):
    await park_by_rotation(rig, brain, ("/a", "x"))
    operator.run("outbox pause")
    assert (await rig.post("/a", "x", headers=KEY_TWO)).entry_id == 2

    operator.run("outbox retry 1", operator.key_file("key-two"))
    operator.run("outbox resume")

    await in_state(rig, State.CONFIRMED, 2)
    assert contents(brain) == ["x"]


@pytest.mark.parametrize(
    ("written", "stored"), [("xxx", ["x"]), ("aba", ["a", "b", "a"])], ids=["repeats", "changes"]
)
@pytest.mark.parametrize("at_once", [True, False], ids=["at once", "one by one"])
async def test_reviving_a_callers_rejected_tries_stores_each_value_once(
    rig, brain, operator, written, stored, at_once
):
    brain.api_keys = ["key-two"]
    for content in written:
        assert (await rig.post(content=content, headers=KEY_ONE)).status == 401

    for which, confirmed in [("--all", 3)] if at_once else [(1, 1), (2, 2), (3, 3)]:
        operator.run("outbox retry", which, operator.key_file("key-two"))
        await in_state(rig, State.CONFIRMED, confirmed)

    assert contents(brain) == stored


async def test_a_rejected_entry_whose_credential_is_erased_needs_a_new_one(rig, brain, operator):
    brain.api_keys = ["key-two"]
    await rig.post(headers=KEY_ONE)

    assert operator.run("outbox retry --all").stdout == "No entry matches.\n"
    assert "give --api-key-file" in operator.json("outbox retry 1", exits=1)["left"][0]["why"]
    assert operator.states() == ["rejected"]


async def test_what_the_guard_refused_is_revived_only_once_it_passes(idle_rig, brain, operator):
    rig = await idle_rig.start(max_body=100)
    assert (await rig.post(content="x" * 200)).status == 413

    assert "the guard still refuses it" in operator.run("outbox retry 1 --max-body 100", exits=1).stdout
    operator.run("outbox retry --state rejected")

    [entry] = await in_state(rig, State.CONFIRMED)
    assert (entry.key, contents(brain)) == ("/tick/1", ["x" * 200])


async def test_a_revived_write_keeps_its_condition(idle_rig, brain, operator):
    rig = await idle_rig.start(max_body=100)
    brain.seed("h3", "/tick/1", "there first")
    assert (await rig.post(content="x" * 200, headers={"If-None-Match": "*"})).status == 413

    operator.run("outbox retry 1")

    [entry] = await rig.drained()
    assert entry.cause.startswith("the key already has a record")
    assert brain.posts == []


async def test_retry_finds_a_record_that_landed_and_does_not_send_again(rig, brain, operator):
    await park_after_sending(rig, brain, Fault.lost_reply())

    assert operator.json("outbox retry 1")["retried"][0]["state"] == "unknown"

    await in_state(rig, State.CONFIRMED)
    assert len(brain.posts) == 1


async def test_retry_resends_only_after_a_proof_of_absence(rig, brain, operator):
    await park_after_sending(rig, brain, Fault.reset())

    operator.run("outbox retry 1")

    await in_state(rig, State.CONFIRMED)
    assert await rig.actions() == ["record", "send", "park", "retry", "miss", "send", "accept", "confirm"]
    assert contents(brain) == ["a narration"]


async def test_force_sends_without_a_proof(rig, brain, operator):
    await park_after_sending(rig, brain, Fault.lost_reply())

    operator.run("outbox retry 1 --force")

    await in_state(rig, State.CONFIRMED)
    assert contents(brain) == ["a narration"] * 2


async def test_an_overtaken_entry_is_left_unless_forced(rig, brain, operator):
    await park_by_rotation(rig, brain, ("/a", "old"))
    await rig.post("/a", "new", headers=KEY_TWO)
    key = operator.key_file("key-two")

    assert "add --force" in operator.run("outbox retry 1", key, exits=1).stdout
    assert operator.states() == ["parked", "confirmed"]

    operator.run("outbox retry 1 --force", key)
    await in_state(rig, State.CONFIRMED, 2)
    assert contents(brain) == ["new", "old"]


async def test_an_overtaken_entry_that_proves_absent_is_parked_again(rig, brain, operator):
    await park_after_sending(rig, brain, Fault.reset(), "old")
    await rig.post(content="new")

    operator.run("outbox retry 1")

    entry, _ = await rig.drained()
    assert (entry.state, entry.parked_from) == (State.PARKED, State.PENDING)
    assert "would replace it" in entry.cause
    assert contents(brain) == ["new"]


@pytest.mark.parametrize("which", ["--all", "--all --force", "1 2 --force"])
async def test_a_b_a_ends_at_a_after_a_retry(rig, brain, operator, which):
    entries = await park_by_rotation(rig, brain, ("/a", "A"), ("/a", "B"), ("/a", "A"))
    assert len(entries) == 2  # the second A moved the first behind B

    operator.run(f"outbox retry {which}", operator.key_file("key-two"))

    await in_state(rig, State.CONFIRMED, 2)
    assert contents(brain) == ["B", "A"]


async def test_a_retry_during_the_post_does_not_cost_its_reply(rig, brain, operator):
    held = brain.inject(Fault.hold())
    posting = await waiting_caller(rig)
    await held.reached.wait()

    operator.run("outbox retry --all")
    held.release()

    assert (await posting).status == 201
    assert await rig.actions() == ["record", "send", "retry", "accept", "confirm"]


async def test_finished_and_missing_entries_are_left_and_named(rig, operator):
    await rig.post()

    assert operator.json("outbox retry 1 9", exits=1)["left"] == [
        {"id": 9, "why": "there is no such entry"},
        {"id": 1, "why": "it is confirmed"},
    ]


@pytest.mark.parametrize(
    ("served", "given", "words"),
    [
        (b"one", "two", "has another secret"),
        (None, "two", "has another secret"),
        (b"one", None, "set that too"),
    ],
)
async def test_a_key_is_not_sealed_with_a_secret_that_the_proxy_lacks(
    idle_rig, brain, operator, served, given, words
):
    rig = await idle_rig.start(secret=served)
    before = await park_by_rotation(rig, brain, ("/a", "x"))
    retry = ("outbox retry 1", operator.key_file("key-two"))

    assert words in operator.run(*retry, env={"DUCKBRAIN_PROXY_SECRET": given}, exits=1).stderr
    assert await rig.entries() == before
    assert await asyncio.to_thread(rig.outbox.path.with_suffix(".db.key").exists) == (served is None)

    operator.run(*retry, env={"DUCKBRAIN_PROXY_SECRET": served and served.decode()})
    await in_state(rig, State.CONFIRMED)


async def test_a_write_refused_for_its_idempotency_key_is_sent_only_by_id(rig, brain, operator):
    once = {"Idempotency-Key": "once"}
    assert [(await rig.post(content=each, headers=once)).status for each in "AB"] == [201, 422]

    assert "give its id" in operator.run("outbox retry --state rejected", exits=1).output
    assert operator.states() == ["confirmed", "rejected"]

    operator.run("outbox retry 2")
    await in_state(rig, State.CONFIRMED, 2)
    assert contents(brain) == ["A", "B"]
