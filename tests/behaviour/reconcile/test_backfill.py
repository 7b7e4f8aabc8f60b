"""Backfills land once, by every route and whatever gets in between."""

import asyncio
import json

import pytest

from outbox.entry import State
from outbox.store import open_outbox
from proxy.testing import Fault, StandIn
from tests.behaviour.reconcile.helpers import (
    both,
    copies,
    entries,
    event,
    narrate,
    post_of,
    statuses,
    ticks_of,
)

ONCE = {f"/tick/{tick}": 1 for tick in range(1, 5)}


def is_census(seen):
    is_whole = "prefix" not in seen.query and seen.query.get("limit", "1") != "1"
    return is_whole and seen.path == "/api/memories" and seen.status == 200


@pytest.fixture(autouse=True)
def three_gaps(operator, brain):
    operator.ledger(4, 3, 2, 1)
    narrate(brain, 1)


async def test_backfills_go_oldest_first_with_the_operators_key_and_keep_their_origin(
    operator, brain, route, tmp_path
):
    brain.api_keys = ["key-one"]
    (tmp_path / "key").write_text("key-one\r\n", encoding="utf-16")

    report = await operator.apply("--api-key-file", tmp_path / "key")

    assert [json.loads(seen.body)["key"] for seen in brain.posts] == ["/tick/2", "/tick/3", "/tick/4"]
    assert [(entry.origin, entry.state, entry.memory_id) for entry in entries(operator.outbox)] == [
        ("backfill", State.CONFIRMED, each["id"]) for each in report["backfilled"]
    ]
    assert "key-one" not in json.dumps(report)


async def test_retries_bound_the_attempts_and_the_next_run_resumes(operator, brain, route):
    brain.inject(Fault.false_201(), on=post_of("/tick/3"), times=None)

    report = await operator.apply("--retries", "2", status=1)

    assert (ticks_of(report, "failed"), ticks_of(report, "backfilled")) == ([3], [2, 4])
    assert "--retries" in report["failed"][0]["error"]
    assert (len(brain.posts), report["verdict"]) == (4, "FAILED")
    assert statuses(await operator.run("check", status=3))[3] == "queued"

    brain.clear_faults()
    assert ticks_of(await operator.apply(), "backfilled") == [3]
    assert (copies(brain), len(entries(operator.outbox))) == (ONCE, 3)


async def test_a_backfill_that_outlasts_the_wait_fails_and_is_not_written_again(operator, brain, route):
    held = brain.inject(Fault.hold(), on="post")

    report = await operator.apply("--ticks", "2", "--wait", "3", status=1)
    await held.reached.wait()
    held.release()

    assert ticks_of(report, "failed") == [2]
    await operator.apply()
    assert (copies(brain), len(brain.posts)) == (ONCE, 3)


async def test_a_record_that_lands_after_the_census_is_left_alone(operator, brain, route):
    held = brain.inject(Fault.hold(), on="post")
    applying = asyncio.create_task(operator.apply())
    await held.reached.wait()
    narrate(brain, 3)
    held.release()

    report = await applying

    assert (ticks_of(report, "backfilled"), report["verdict"], copies(brain)) == ([2, 4], "VERIFIED", ONCE)
    assert report["warnings"] == ["tick 3 needed no backfill after all: another writer got there first"]


@pytest.mark.slow
async def test_concurrent_runs_write_nothing_twice(operator, brain, route):
    held = brain.inject(Fault.hold(), on="post")
    runs = [await operator.spawn("reconcile", "--apply") for _ in range(2)]
    await brain.until(lambda: sum(map(is_census, brain.requests)) >= 2)
    held.release()

    for run in runs:
        printed, said = await run.communicate()
        assert (run.returncode, said) == (0, b""), printed
    assert (copies(brain), len(brain.posts)) == (ONCE, 3)


@pytest.mark.parametrize("fault", [Fault.hold, lambda: Fault.hold(store_first=True)], ids=["lands", "landed"])
async def test_a_run_after_kill_9_writes_nothing_twice(operator, brain, fault):
    held = brain.inject(fault(), on=post_of("/tick/3"))
    run = await operator.spawn("reconcile", "--apply")
    await held.reached.wait()
    run.kill()
    await run.wait()
    held.release()

    await operator.apply()

    assert (copies(brain), len(brain.posts)) == (ONCE, 3)
    assert {entry.state for entry in entries(operator.outbox)} == {State.CONFIRMED}


async def test_a_run_takes_over_from_a_driver_that_goes(operator, brain):
    async with open_outbox(operator.outbox, lead=True) as outbox:
        applying = asyncio.create_task(operator.apply())
        while not await outbox.read(lambda queries: queries.entry(1)):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert brain.posts == []

    assert ticks_of(await applying, "backfilled") == [2, 3, 4]
    assert copies(brain) == ONCE


async def test_the_run_stops_once_the_namespace_is_unreadable(operator, brain):
    held = brain.inject(Fault.hold(), on="post")
    applying = asyncio.create_task(operator.apply(status=1))
    await held.reached.wait()
    brain.tear("h3")
    held.release()

    errors = [each["error"] for each in (await applying)["failed"]]

    assert ["is unreadable" in error for error in errors] == [True] * 3
    assert (len(brain.posts), len(entries(operator.outbox))) == (1, 1)


async def test_a_refused_backfill_does_not_stop_the_others(operator, brain, route):
    operator.ledger(1, event(2, {"content": "x" * 110_000}), 3, 4)
    brain.inject(Fault.reply(400, {"error": "not that one"}), on=post_of("/tick/3"))

    report = await operator.apply(status=1)

    too_large, refused = (each["error"] for each in report["failed"])
    assert ("--max-body" in too_large, "not that one" in refused) == (True, True)
    assert ticks_of(report, "backfilled") == [4]


async def test_the_rate_limit_delays_a_run_and_spends_no_attempt(operator, brain, route):
    for kind in ("read", "post"):
        brain.inject(Fault.reply(429, {}, headers={"Retry-After": "0.2"}), on=kind, times=2)

    await operator.apply("--retries", "1")

    assert (copies(brain), sum(seen.status == 429 for seen in brain.requests)) == (ONCE, 4)


async def test_a_larger_plan_than_max_writes_is_refused_whole(operator, brain):
    report = await operator.apply("--max-writes", "2", status=2)

    assert ("3 writes" in report["refused"], brain.posts, operator.outbox.exists()) == (True, [], False)
    assert len((await operator.apply("--max-writes", "3"))["backfilled"]) == 3


@both
async def test_a_namespace_is_made_only_on_request(operator, brain):
    report = await operator.apply("-n", "h33", status=2)

    assert (ticks_of(report, "gaps"), brain.posts) == ([1, 2, 3, 4], [])
    assert "--create-namespace" in report["refused"]
    await operator.apply("-n", "h33", "--create-namespace")
    assert len(brain.records("h33")) == 4


async def test_an_outbox_of_another_duckbrain_is_not_written_through(operator, brain, tmp_path):
    await operator.apply("--ticks", "2")
    await operator.apply("--ticks", "3", "--api", brain.url.replace("127.0.0.1", "localhost"))

    async with StandIn(tmp_path / "other") as other:
        narrate(other, 1)
        report = await operator.apply("--api", other.url, status=1)

    assert (f"belongs to {brain.url}" in report["failed"][0]["error"], other.posts) == (True, [])


async def test_a_callers_parked_entry_is_left_to_the_operator(operator, brain, idle_rig):
    brain.inject(Fault.false_201(), on="post")
    await (await idle_rig.start(max_attempts=1)).post("/tick/2")

    report = await operator.apply()

    assert (statuses(report)[2], report["verdict"], ticks_of(report, "backfilled")) == (
        "queued",
        "UNVERIFIED",
        [3, 4],
    )
    assert "tick 2 waits in the outbox as entry 1, parked" in report["warnings"][0]
