"""A change of a namespace's last record. What is left looks just like a namespace that cannot be read."""

import asyncio
import json

import pytest

from outbox.entry import Code, State
from proxy.duckbrain.reads import Reads
from proxy.duckbrain.replies import Reply
from proxy.testing import Fault
from tests.behaviour.engine.helpers import abandon, both, contents, held_for
from tests.behaviour.engine.test_changes import change, put, succeeded, v1
from tests.behaviour.mcp.calls import failed
from tests.behaviour.recovery.helpers import behind, delete


@pytest.fixture(params=["/other", "/k"])
async def used(rig, brain, request):
    """A record was deleted without the outbox knowing, as it is once that entry has been pruned."""
    await delete(behind(rig, brain), (await rig.post(request.param, "gone")).json["id"])
    return rig


def go_blind(brain):
    blank = Fault.reply(200, {"items": [], "hasMore": False})
    brain.inject(blank, on=lambda seen: seen.is_read and seen.path == "/api/memories", times=None)


@both
@pytest.mark.parametrize("way", ["delete", "forget"])
async def test_removing_the_last_record_is_confirmed_and_frees_its_key(used, brain, way):
    assert succeeded(way, await change(used, way, await v1(used)))
    brain.inject(Fault.reset())

    assert ((await used.post("/k", "v2")).status, contents(brain)) == (201, ["v2"])


async def test_the_last_records_can_be_removed_side_by_side(used, brain):
    ids = [brain.seed("h3", f"/k/{number}", "text")["id"] for number in range(3)]

    answers = await asyncio.gather(*(delete(used, each) for each in ids))

    assert [answer.status for answer in answers] == [204] * 3


async def test_a_put_of_the_last_record_that_stops_halfway_is_finished(used, brain):
    old = await v1(used)
    brain.inject(Fault.half_put(), on="put")

    assert ((await put(used, old)).status, contents(brain)) == (200, ["v2"])


async def test_a_namespace_that_has_had_a_write_since_is_not_taken_for_empty(used, brain):
    await delete(used, await v1(used))
    go_blind(brain)
    brain.inject(Fault.reply(404, {"code": "NOT_FOUND"}), on=lambda seen: seen.is_read and "-" in seen.path)

    await abandon(used, "/k", "v2")

    assert (await held_for(used, "unreadable", 4)).cause_code is Code.UNREADABLE


async def test_a_key_with_another_record_that_the_outbox_never_saw_is_not_taken_for_emptied(rig, brain):
    old, _ = (brain.seed("h3", "/k", content)["id"] for content in "AB")
    await rig.start(deadline=1)
    lost = brain.inject(Fault.reset(), on="delete")
    deleting = asyncio.create_task(delete(rig, old))
    await lost.reached.wait()
    go_blind(brain)

    assert ((await deleting).status, contents(brain)) == (503, ["A", "B"])


@pytest.mark.parametrize("way", ["delete", "forget"])
async def test_a_dropped_removal_is_no_success_while_a_date_clash_hides_its_record(rig, brain, way):
    old = await v1(rig, attributes={"day": "2026-08-07"})
    dropped = brain.inject(Fault.reset(), on=way)
    removing = asyncio.create_task(change(rig, way, old))
    await dropped.reached.wait()
    clash = brain.seed("h3", "/k", "clash", "message", {"other": "07-08-2026"})

    answer = await removing

    assert answer.status == 503 if way == "delete" else failed(answer)
    assert ((await rig.entry(2)).state, sorted(contents(brain))) == (State.PARKED, ["clash", "v1"])
    next(path for path in brain.root.rglob("*.jsonl") if clash["id"] in path.read_text()).write_text("")
    assert (succeeded(way, await change(rig, way, old)), contents(brain)) == (True, [])


async def test_an_unanswered_removal_of_the_last_record_is_confirmed_once_another_is_served(rig, brain):
    old = await v1(rig)
    brain.inject(Fault.lost_reply(), on="delete")
    assert (await delete(rig, old)).status == 503

    assert (await rig.post("/k", "v2")).status == 201
    assert ((await delete(rig, old)).status, contents(brain)) == (204, ["v2"])


async def test_a_namespace_that_is_mended_just_before_its_keys_are_read_is_not_taken_for_emptied():
    pages = [[], [{"id": "a", "key": "/k"}]]

    async def get(target, _):
        body = {"keys": ["/k"]} if "/keys/" in target else {"items": pages.pop(0), "hasMore": False}
        return Reply(200, (), json.dumps(body).encode())

    async def emptied(_):
        return True

    assert await Reads(get, "h3", emptied=emptied).check_readable()
