"""What confirms an entry, what never does, and how the reads are shared."""

import asyncio
from contextlib import closing

import pytest

from outbox.entry import State
from outbox.files import WriteLock
from proxy.duckbrain import reads as duckbrain_reads
from proxy.engine import readback
from proxy.testing import Fault, Grant
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    both,
    contents,
    eventually,
    history,
    in_state,
    is_listing,
    listings,
    november,
    reads,
)

ODD_KEYS = {
    "NUL": "/a\0b",
    "wildcards": "/100%/a_b",
    "long": "/" + "k" * 17_000,
    "long and wide": "/" + "\N{DUCK}" * 2000,
    "query": "/a b+c&namespace=x#'\"\\\n",
    "root": "/",
}


async def behind_one_read(rig, brain, keys):
    """Post to these keys while an earlier read is held, so that all their entries queue behind it."""
    read = brain.inject(Fault.hold(), on="read")
    first = asyncio.create_task(rig.post("/first"))
    await read.reached.wait()
    postings = [asyncio.create_task(rig.post(key)) for key in keys]
    await in_state(rig, State.POSTED, len(keys) + 1)
    assert len(reads(brain)) == 1
    read.release()
    assert {answer.status for answer in await asyncio.gather(first, *postings)} == {201}
    assert len(brain.posts) == len(keys) + 1


@both
async def test_a_lone_write_is_read_back_by_its_id_with_its_credential(rig, brain):
    answer = await rig.post(headers=KEY_ONE)

    [read] = reads(brain)
    assert read.target == f"/api/memories/{answer.json['id']}?namespace=h3"
    assert read.headers["X-API-Key"] == "key-one"


@both
async def test_the_entries_behind_a_read_share_one_listing_of_their_common_prefix(rig, brain):
    await behind_one_read(rig, brain, [f"/tick/{number}" for number in range(80)])

    assert [seen.query.get("prefix") for seen in reads(brain)] == [None, "/tick/"]


async def test_a_listing_confirms_the_later_entries_that_it_shows_and_no_others(rig, brain):
    first = brain.inject(Fault.hold(), on="read")
    postings = [asyncio.create_task(rig.post("/first"))]
    await first.reached.wait()
    postings += [asyncio.create_task(rig.post(key)) for key in ("/tick/1", "/tick/2")]
    await in_state(rig, State.POSTED, 3)
    listing = brain.inject(Fault.hold(), on="read")
    first.release()
    await listing.reached.wait()
    await postings[0]
    postings += [asyncio.create_task(rig.post(key)) for key in ("/tick/3", "/status/3")]
    await in_state(rig, State.POSTED, 4)

    listing.release()
    answers = await asyncio.gather(*postings)

    assert {answer.status for answer in answers} == {201}
    [_, shared, own] = reads(brain)
    assert (shared.query["prefix"], own.target) == (
        "/tick/",
        f"/api/memories/{answers[-1].json['id']}?namespace=h3",
    )


async def held_post(rig, brain, monkeypatch):
    """A write whose POST is in flight, after a read whose time lets the next wait for as long as it may."""
    monkeypatch.setattr(readback, "_FOR_POSTS", 10**9)
    await rig.post("/first")
    post = brain.inject(Fault.hold())
    posting = asyncio.create_task(rig.post("/tick/1"))
    await post.reached.wait()
    return post, posting


async def test_a_read_waits_for_the_posts_in_flight(rig, brain, monkeypatch):
    monkeypatch.setattr(readback, "_LONGEST_WAIT", 60)
    post, slow = await held_post(rig, brain, monkeypatch)
    quick = asyncio.create_task(rig.post("/tick/2"))
    await in_state(rig, State.POSTED)
    post.release()

    assert {answer.status for answer in await asyncio.gather(slow, quick)} == {201}
    assert [seen.query.get("prefix") for seen in reads(brain)] == [None, "/tick/"]


async def test_a_post_without_a_reply_does_not_keep_another_from_its_read(rig, brain, monkeypatch):
    monkeypatch.setattr(readback, "_LONGEST_WAIT", 0.05)
    post, slow = await held_post(rig, brain, monkeypatch)

    assert (await rig.post("/tick/2")).status == 201
    assert not slow.done()
    post.release()
    await slow


async def test_the_read_back_does_not_wait_for_the_id_to_be_saved_but_the_answer_does(rig, brain):
    post, read = brain.inject(Fault.hold()), brain.inject(Fault.hold(), on="read")
    posting = asyncio.create_task(rig.post())
    await post.reached.wait()

    with closing(WriteLock(rig.outbox.path, wait=5)) as lock, lock.held():
        post.release()
        await read.reached.wait()
        read.release()
        await eventually(lambda: reads(brain)[0].status == 200)
        assert not posting.done()

    assert (await posting).status == 201
    assert await rig.actions() == ["record", "send", "accept", "confirm"]


async def test_a_listing_that_is_too_wide_is_split_by_prefix(rig, brain, monkeypatch):
    monkeypatch.setattr(duckbrain_reads, "_BATCH_ROWS", 20)
    for number in range(50):
        brain.seed("h3", f"/c/{number}", "crowds the listing")

    await behind_one_read(rig, brain, [f"/{family}/{number}" for family in "ab" for number in range(8)])

    assert [seen.query.get("prefix") for seen in reads(brain)] == [None, "/", "/a/", "/b/"]


@both
async def test_odd_keys_confirm_from_a_shared_listing(rig, brain):
    await behind_one_read(rig, brain, list(ODD_KEYS.values()))

    assert len(reads(brain)) == 2


@pytest.mark.parametrize("other", [{"namespace": "h4", "headers": KEY_ONE}, {"headers": KEY_TWO}])
async def test_a_slow_read_holds_up_no_other_namespace_or_credential(rig, brain, other):
    read = brain.inject(Fault.hold(), on="read")
    slow = asyncio.create_task(rig.post("/slow", headers=KEY_ONE))
    await read.reached.wait()

    assert (await rig.post(**other)).status == 201
    assert not slow.done()
    read.release()
    await slow


@both
@pytest.mark.parametrize("name", ODD_KEYS)
async def test_an_odd_key_is_found_by_id_and_by_a_look(rig, brain, name):
    key = ODD_KEYS[name]
    assert (await rig.post(key, "A")).status == 201
    brain.inject(Fault.lost_reply())
    assert (await rig.post(key, "B")).status == 201

    assert contents(brain, key) == ["A", "B"]


@november
async def test_a_record_that_is_not_valid_yet_is_confirmed_by_a_look(rig, brain):
    assert (await rig.post(valid_from="2999-01-01T00:00:00Z")).status == 201

    assert [seen.status for seen in reads(brain)] == [404, 200]
    assert len(brain.posts) == 1


@both
async def test_an_id_that_is_served_under_another_key_never_confirms(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=1)
    other = brain.seed("h3", "/tick/10", "a narration")
    brain.inject(Fault.reply(201, {"id": other["id"], "key": "/tick/1"}))

    assert (await rig.post("/tick/1")).status == 503
    assert await rig.actions() == ["record", "send", "accept", "miss", "park"]


@both
async def test_an_older_record_of_the_key_never_confirms_another_id(rig, brain):
    brain.seed("h3", "/tick/1", "a narration", timestamp="2020-01-01T00:00:00.000Z")
    brain.inject(Fault.false_201())

    answer = await rig.post()

    assert (answer.json["id"], len(brain.posts)) == (brain.records("h3")[1]["id"], 2)


async def test_content_that_differs_is_confirmed_and_noted(rig, brain):
    stored = brain.seed("h3", "/tick/1", "something else")
    brain.inject(Fault.reply(201, {"id": stored["id"]}))

    assert (await rig.post()).status == 201
    assert "other content" in (await history(rig))[-1].cause


@pytest.mark.parametrize(
    "fault",
    [
        lambda: Fault.reply(500, {"error": "Connection lost"}),
        lambda: Fault.reply(502, body="Bad Gateway"),
        lambda: Fault.reply(200, body="<html>"),
        lambda: Fault.reply(403, {"error": "Forbidden: Invalid host"}),
        Fault.reset,
    ],
    ids=["500", "502", "a page", "host", "reset"],
)
async def test_a_failed_read_never_leads_to_a_post(rig, brain, fault):
    brain.inject(fault(), on="read", times=3)

    assert (await rig.post()).status == 201
    assert await rig.actions() == ["record", "send", "accept", "confirm"]


@pytest.mark.parametrize("status", [401, 403])
async def test_a_read_that_is_denied_parks_the_entry_with_its_id(rig, brain, status):
    brain.inject(Fault.reply(status, {"error": "no"}), on="read", times=None)

    answer = await rig.post()

    entry = await rig.entry()
    assert (answer.status, entry.state, entry.parked_from) == (503, State.PARKED, State.POSTED)
    assert [entry.memory_id] == [each["id"] for each in brain.records("h3")]


@november
async def test_a_parked_entry_does_not_hold_up_its_key(rig, brain):
    brain.api_keys = {"key-one": Grant(read=False), "key-two": Grant()}
    look = brain.inject(Fault.hold(), on=is_listing)
    first = asyncio.create_task(rig.post(content="A", headers=KEY_ONE))
    await look.reached.wait()
    second = asyncio.create_task(rig.post(content="B", headers=KEY_TWO))
    await in_state(rig, State.PENDING)
    look.release()

    assert [(await first).status, (await second).status] == [503, 201]
    assert len(listings(brain)) == 1


@pytest.mark.parametrize(("served", "is_synced"), [("a narration", False), ("something else", True)])
async def test_a_confirmation_that_no_look_could_repeat_is_synced_before_the_answer(
    rig, brain, monkeypatch, served, is_synced
):
    stored = brain.seed("h3", "/tick/1", served)
    brain.inject(Fault.reply(201, {"id": stored["id"]}))
    write, synced_by_action = rig.outbox.write, {}

    def noting(change, *, synced=True, **options):
        def noted(edits):
            before, result = len(edits.updates), change(edits)
            synced_by_action.update((each.action, synced) for each in edits.updates[before:])
            return result

        return write(noted, synced=synced, **options)

    monkeypatch.setattr(rig.outbox, "write", noting)

    assert (await rig.post()).status == 201
    assert synced_by_action == {"record": True, "send": True, "accept": False, "confirm": is_synced}
