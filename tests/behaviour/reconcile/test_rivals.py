"""A tick is narrated once, whichever of its accepted keys each writer chooses."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest

from outbox.store import open_outbox
from proxy.duckbrain.address import parse_address
from proxy.duckbrain.client import Client
from proxy.engine.engine import run_engine
from proxy.engine.interface import Policy
from proxy.testing import Fault, StandIn
from tests.behaviour.reconcile.helpers import copies, entries, event, narrate, post_of, ticks_of

PREFIXED = "/project/h3/tick/{}"


@asynccontextmanager
async def serving(brain, path):
    async with (
        open_outbox(path, lead=True) as outbox,
        aclosing(Client(parse_address(brain.url), timeout=30)) as client,
        run_engine(outbox, client, Policy()),
    ):
        yield


def listing_of(key):
    return lambda seen: seen.query.get("prefix") == key


async def test_a_narration_that_lands_under_another_key_after_the_census_is_left_alone(
    operator, brain, route
):
    operator.ledger(1, 2, 3, event(4, {"key": "/own/4"}), 5)
    narrate(brain, 1)
    held = brain.inject(Fault.hold(), on="post")
    applying = asyncio.create_task(operator.apply())
    await held.reached.wait()
    brain.seed("h3", "/project/h3/tick/3/chain", "late")
    narrate(brain, 4)
    narrate(brain, 50, family=PREFIXED)
    held.release()

    report = await applying

    assert (ticks_of(report, "backfilled"), report["verdict"], len(brain.posts)) == ([2, 5], "VERIFIED", 2)


async def test_concurrent_runs_that_choose_different_families_write_a_tick_once(operator, brain):
    operator.ledger(1, 2)
    narrate(brain, 1)
    held = brain.inject(Fault.hold(), on=listing_of(PREFIXED.format(2)))
    first = await operator.spawn("reconcile", "--apply")
    await held.reached.wait()  # it has seen that the outbox is empty, and has recorded nothing
    narrate(brain, 3, family=PREFIXED)

    second = await operator.apply("--wait", "0.5", status=1)
    held.release()
    await first.communicate()

    [failed] = second["failed"]
    assert (failed["key"], "another command is still at tick 2" in failed["error"]) == (
        PREFIXED.format(2),
        True,
    )
    assert (first.returncode, [json.loads(seen.body)["key"] for seen in brain.posts]) == (0, ["/tick/2"])


async def test_record_does_not_double_an_unfinished_backfill_under_another_key(operator, brain, route):
    operator.ledger(1, 2)
    narrate(brain, 1)
    brain.inject(Fault.false_201(), on="post")
    await operator.apply("--retries", "1", status=1)
    narrate(brain, 3, family=PREFIXED)

    assert "entry 1 already has this tick" in await operator.run("record", "2", input="text", status=1)
    assert len(brain.posts) == 1


async def test_a_rerun_of_record_finishes_its_entry_though_the_family_has_changed(operator, brain):
    narrate(brain, 1)
    brain.inject(Fault.false_201(), on="post")
    await operator.run("record", "2", "--retries", "1", input="text", status=1)
    narrate(brain, 3, family=PREFIXED)

    assert (await operator.run("record", "2", input="text"))["key"] == "/tick/2"
    assert [entry.state for entry in entries(operator.outbox)] == ["confirmed"]


async def test_record_accepts_its_content_from_a_writer_that_got_to_another_key_first(operator, brain):
    narrate(brain, 1)
    held = brain.inject(Fault.hold(), on=listing_of(PREFIXED.format(2)))
    recording = asyncio.create_task(operator.run("record", "2", input="narration 2"))
    await held.reached.wait()
    narrate(brain, 2, family=PREFIXED)
    held.release()

    receipt = await recording

    assert (receipt["key"], receipt["written"], brain.posts) == (PREFIXED.format(2), False, [])


async def test_a_tick_whose_other_keys_cannot_be_read_is_not_written(operator, brain):
    operator.ledger(1, 2)
    narrate(brain, 1)
    brain.inject(Fault.reply(500, {"error": "no"}), on=listing_of(PREFIXED.format(2)))

    report = await operator.apply(status=1)

    assert ("could not be checked" in report["failed"][0]["error"], brain.posts) == (True, [])


async def test_an_entry_that_lands_in_another_duckbrain_is_no_backfill(operator, brain, rig, tmp_path):
    operator.ledger(1, 2)
    narrate(brain, 1)
    foreign = tmp_path / "foreign.db"
    async with StandIn(tmp_path / "other") as other:
        narrate(other, 1)
        other.inject(Fault.false_201(), on="post")
        await operator.apply("--api", other.url, "--outbox", foreign, "--retries", "1", status=1)
        async with serving(other, foreign):
            report = await operator.apply("--api", rig.url, "--outbox", foreign, status=1)

    assert (report["verdict"], report["backfilled"], copies(brain)) == ("UNVERIFIED", [], {"/tick/1": 1})
    assert "is --outbox that proxy's?" in report["failed"][0]["error"]


async def test_a_resumed_entry_whose_check_gets_no_reply_is_reported(operator, brain, rig, tmp_path):
    operator.ledger(1, 2)
    narrate(brain, 1)
    foreign = tmp_path / "foreign.db"
    async with StandIn(tmp_path / "other") as other:
        narrate(other, 1)
        other.inject(Fault.false_201(), on="post")
        await operator.apply("--api", other.url, "--outbox", foreign, "--retries", "1", status=1)
        look = brain.inject(Fault.hold(), on=listing_of("/tick/2"))
        async with serving(other, foreign):
            flags = ("--api", rig.url, "--outbox", foreign, "--upstream-timeout", "2")
            report = await operator.apply(*flags, status=1)
        look.release()

    assert "has finished, but could not be read back" in report["failed"][0]["error"]


@pytest.mark.parametrize("key", ["/tick/3", PREFIXED.format(3)])
async def test_a_copy_that_lands_with_the_backfill_stops_the_run_and_is_reported(operator, brain, route, key):
    operator.ledger(1, 2, 3, 4)
    narrate(brain, 1)
    held = brain.inject(Fault.hold(), on=post_of("/tick/3"))
    applying = asyncio.create_task(operator.apply(status=1))
    await held.reached.wait()
    other = brain.seed("h3", key, "another user's")
    held.release()

    report = await applying

    assert (report["verdict"], len(brain.posts)) == ("FAILED", 2)
    assert report["reason"] == "tick 3 was narrated twice, which stopped the run with 1 gap in 4 ticks"
    assert (ticks_of(report, "backfilled"), ticks_of(report, "failed")) == ([2, 3], [3, 4])
    assert f"beside {other['id']} under {key}" in report["failed"][0]["error"]


async def test_a_run_gives_way_to_one_with_another_outbox(operator, brain):
    operator.ledger(1, 2, 3)
    narrate(brain, 1)
    held = brain.inject(Fault.hold(), on=listing_of(PREFIXED.format(2)))
    slower = asyncio.create_task(operator.apply(status=1))
    await held.reached.wait()
    brain.seed("h3", "/tick/2", "[backfill] Tick 2 of h3, rebuilt from the ledger.")
    held.release()

    [failed] = (await slower)["failed"]

    assert (failed["error"], brain.posts) == (
        "not tried: another run has just backfilled tick 2; let it finish",
        [],
    )


async def test_a_backfill_that_cannot_be_looked_at_afterwards_is_not_verified(operator, brain):
    operator.ledger(1, 2)
    narrate(brain, 1)
    brain.inject(
        Fault.reply(500, {"error": "no"}),
        on=lambda seen: brain.posts and listing_of(PREFIXED.format(2))(seen),
    )

    report = await operator.apply(status=1)

    assert (report["verdict"], ticks_of(report, "backfilled")) == ("UNVERIFIED", [2])
    assert "could not be checked for a second record" in report["failed"][0]["error"]


async def test_a_narration_that_is_written_and_deleted_after_the_census_is_not_rebuilt(operator, brain, rig):
    operator.ledger(1, 2)
    narrate(brain, 1)
    held = brain.inject(Fault.hold(), on=listing_of(PREFIXED.format(2)))
    applying = asyncio.create_task(operator.apply(status=1))
    await held.reached.wait()
    written = await rig.post("/tick/2")
    await rig.request("DELETE", f"/api/memories/{written.json['id']}?namespace=h3")
    held.release()

    [failed] = (await applying)["failed"]

    assert ("refused or deleted" in failed["error"], len(brain.posts)) == (True, 1)
