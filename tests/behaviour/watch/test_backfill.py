"""What the watch writes, and above all what it does not."""

import asyncio
import time
from functools import partial

import pytest

from outbox.entry import State
from proxy.engine.actions import note_paused
from proxy.health.diagnosis import diagnose
from proxy.testing import Fault
from tests.behaviour.recovery.helpers import lose
from tests.watching import LONG


async def in_mid_round(h3, happen):
    """A round in which `happen` comes after the ledger and DuckBrain have been read, and before any write."""
    listing = h3.brain.inject(Fault.hold(store_first=True), on=lambda seen: seen.path == "/api/memories")
    running = asyncio.create_task(h3.rounds())
    await listing.reached.wait()
    await asyncio.gather(*filter(asyncio.iscoroutine, [happen()]))
    listing.release()
    return await running


@pytest.mark.parametrize("generation", ["august", "november"])
async def test_an_overdue_gap_is_named_and_filled_once(h3, logged):
    await h3.start(backfill=True)
    h3.append(3)
    assert ((await h3.rounds()).gaps, h3.posted) == (1, [])
    after = await h3.rounds()
    await h3.rounds()

    [record], [entry] = h3.brain.records("h3", "/tick/3"), await h3.rig.entries()
    assert "the work of tick 3" in record["embedding_text"]
    assert (entry.state, entry.origin, entry.if_absent) == (State.CONFIRMED, "backfill", True)
    assert (after.verdict, after.overdue, len(logged("watch.gap"))) == ("VERIFIED", 0, 1)
    assert [line["memory_id"] for line in logged("watch.backfilled")] == [record["id"]]
    assert h3.metric("watch_backfills_total", outcome="confirmed") == 1


async def test_a_narration_within_the_grace_is_not_doubled(h3, logged):
    h3.append(3)
    await (await h3.start(backfill=True, grace=LONG)).rounds(2)
    await h3.rig.post("/tick/3")

    assert (await h3.rounds()).verdict == "VERIFIED"
    assert (h3.posted, logged("watch.gap")) == (["/tick/3"], [])


@pytest.mark.parametrize("key", ["/tick/3", "/project/h3/tick/3"])
@pytest.mark.parametrize("way", ["past the proxy", "through the proxy"])
async def test_a_narration_in_mid_round_is_not_doubled(h3, way, key):
    h3.append(3)
    await (await h3.start(backfill=True)).rounds()
    if way == "past the proxy":
        after = await in_mid_round(h3, lambda: h3.brain.seed("h3", key, "a narration"))
    else:
        after = await in_mid_round(h3, lambda: h3.rig.post(key))

    assert after.verdict == "VERIFIED"
    assert [record["embedding_text"] for record in h3.brain.records("h3")[2:]] == ["a narration"]


async def test_a_ledger_that_stands_half_rewritten_for_a_round_is_not_copied_from(h3):
    h3.append(3)
    half = h3.ledger.read_text()
    h3.append(3, detail="the second event")
    whole = h3.ledger.read_text()
    await (await h3.start(backfill=True)).rounds()
    h3.ledger.write_text(half)
    assert ((await h3.rounds()).overdue, h3.posted) == (1, [])
    h3.ledger.write_text(whole)
    await h3.rounds(2)

    [record] = h3.brain.records("h3", "/tick/3")
    assert "the second event" in record["embedding_text"]


async def test_no_verdict_means_no_write(h3):
    h3.append(3)
    await (await h3.start(backfill=True)).rounds()
    h3.brain.tear("h3")

    assert "unreadable" in (await h3.rounds()).no_verdict
    assert await h3.rig.entries() == []


async def test_a_namespace_is_not_created(h3):
    h3.namespace = "misspelt"
    await h3.start(backfill=True)

    assert "does not create a namespace" in (await h3.rounds(2)).not_filled
    assert h3.posted == []


async def test_a_round_writes_at_most_max_writes_oldest_first(h3):
    h3.append(3, 4, 5)
    await h3.start(backfill=True, max_writes=2)

    assert ((await h3.rounds(2)).overdue, h3.posted) == (1, ["/tick/3", "/tick/4"])
    assert ((await h3.rounds()).overdue, h3.posted[2:]) == (0, ["/tick/5"])


async def test_a_watch_that_may_write_nothing_says_so(h3):
    h3.append(3)
    await h3.start(backfill=True, max_writes=0)

    assert ((await h3.rounds(2)).not_filled, h3.posted) == ("max_writes is 0", [])


async def test_a_backfill_that_fails_ends_the_round_but_does_not_hold_up_the_others(h3):
    h3.append(3, 4)
    h3.brain.inject(Fault.reply(400, {"error": "no"}), on=lambda seen: b'"/tick/3"' in seen.body, times=None)
    await h3.start(backfill=True, max_writes=1)

    assert "the backfill of tick 3 failed" in (await h3.rounds(2)).not_filled
    await h3.rounds()
    assert h3.posted == ["/tick/3", "/tick/4"]
    assert h3.metric("watch_backfills_total", outcome="failed") == 1


@pytest.mark.parametrize("key", ["/tick/3", "/project/h3/tick/3"])
async def test_a_lost_narration_is_left_to_recover_and_holds_up_every_backfill(h3, key):
    h3.append(3, 4)
    await h3.start(backfill=True, max_writes=1)
    lose(h3.brain, (await h3.rig.post(key)).json["id"])
    after = await h3.rounds(2)

    assert (h3.posted, after.overdue_ticks) == ([key], "3-4")
    assert "its namespace has lost records" in after.not_filled
    diagnosis = await h3.rig.proxy.outbox.read(partial(diagnose, outbox=h3.rig.settings.outbox, running=True))
    assert [("recover" in each.advice) for each in diagnosis.problems] == [True, True]


async def test_a_round_that_meets_a_pause_records_nothing(h3):
    h3.append(3)
    await (await h3.start(backfill=True)).rounds()

    async def pause():
        await h3.rig.proxy.outbox.write(lambda edits: note_paused(edits, True))
        h3.rig.proxy.engine.upstream.set_paused(True)

    after = await in_mid_round(h3, pause)

    assert "paused" in (after.no_verdict or after.not_filled)
    assert await h3.rig.entries() == []


async def test_nothing_is_written_beside_another_family(h3):
    h3.append(*range(3, 9))
    for tick in range(3, 9):
        h3.brain.seed("h3", f"/ticks/{tick}", "the real one")
    await h3.start(backfill=True)

    assert "give --accept '/ticks/{tick}'" in (await h3.rounds(3)).no_verdict
    assert h3.posted == []


async def test_a_project_that_moves_to_other_keys_gets_no_backfill_from_its_first_tick_there(h3, logged):
    await h3.start(backfill=True, template="/tick/{tick}")
    for tick in (3, 4, 5):
        h3.append(tick)
        h3.brain.seed("h3", f"/ticks/{tick}", "the real one")
        watched = await h3.rounds(2)
        assert "--accept '/ticks/{tick}'" in (watched.no_verdict or watched.not_filled)

    assert (h3.posted, watched.is_blind, len(logged("watch.keys_in_doubt"))) == ([], True, 1)


async def test_a_copy_that_lands_with_a_backfill_ends_the_round_and_is_logged(h3, logged):
    h3.append(3, 4)
    await (await h3.start(backfill=True)).rounds()
    held = h3.brain.inject(Fault.hold(), on="post")
    running = asyncio.create_task(h3.rounds())
    await held.reached.wait()
    h3.brain.seed("h3", "/tick/3", "another user's")
    held.release()

    assert "another writer narrated tick 3" in (await running).not_filled
    assert (h3.posted, len(logged("watch.backfill_failed"))) == (["/tick/3"], 1)


async def test_a_clock_that_is_set_back_in_mid_round_hides_no_narration(h3, monkeypatch):
    h3.append(3)
    await (await h3.start(backfill=True)).rounds()

    async def narrate_and_delete():
        monkeypatch.setattr(time, "time", lambda now=time.time: now() - LONG)
        written = await h3.rig.post("/tick/3")
        await h3.rig.request("DELETE", f"/api/memories/{written.json['id']}?namespace=h3")

    await in_mid_round(h3, narrate_and_delete)

    assert h3.posted == ["/tick/3"]


@pytest.mark.parametrize("when", ["before the round", "in mid-round"])
async def test_a_narration_refused_after_a_key_rotation_is_not_rebuilt_and_a_strangers_is(h3, when):
    h3.append(3, 4)
    h3.brain.api_keys = ["old", "new"]
    await h3.start(backfill=True, credential=(("X-API-Key", "new"),))
    await h3.rig.post("/status", headers={"X-API-Key": "old"})
    h3.brain.api_keys = ["new"]
    await h3.rig.post("/tick/4", headers={"X-API-Key": "a stranger's"})
    await h3.rounds()
    refused = partial(h3.rig.post, "/tick/3", headers={"X-API-Key": "old"})
    await (in_mid_round(h3, refused) if when == "in mid-round" else refused())

    after = await h3.rounds(2)

    assert [record["key"] for record in h3.brain.records("h3")[3:]] == ["/tick/4"]
    assert "the outbox has its real narration" in after.not_filled
    assert after.first_run == ("outbox", "retry", "3", "--api-key-file", "FILE")
    diagnosis = await h3.rig.proxy.outbox.read(partial(diagnose, outbox=h3.rig.settings.outbox, running=True))
    assert any(
        "Run `duckbrain-proxy outbox retry 3 --api-key-file" in each.advice for each in diagnosis.problems
    )


async def test_scattered_gaps_that_another_family_has_are_not_filled(h3):
    h3.narrated(4, 5, 7, 8)
    h3.append(3, 6, 9)
    for tick in (3, 6, 9):
        h3.brain.seed("h3", f"/notes/{tick}", "the real text")
    await h3.start(backfill=True)

    watched = await h3.rounds(3)

    assert (h3.posted, watched.overdue) == ([], 3)
    assert "--accept '/notes/{tick}'" in watched.not_filled
    assert "may hold its narration" in (await h3.rig.proxy.watchers.by_name["h3"].inspect([3]))[0].not_filled
