"""PUT, DELETE and `forget` as entries."""

import asyncio
import json

import pytest

from outbox.entry import Code, State
from proxy.engine import actions
from proxy.testing import Fault, Grant
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    abandon,
    begin_outage,
    both,
    callers,
    contents,
    eventually,
    hang_up,
    held_for,
    in_state,
    november,
)
from tests.behaviour.mcp.calls import failed, output, send, tool_call
from tests.behaviour.recovery.helpers import behind, delete

LONG_AGO = "2020-01-01T00:00:00.000Z"
each_way = pytest.mark.parametrize("way", ["put", "delete", "forget"])


def put(caller, memory_id, headers=None, **fields):
    body = json.dumps(fields or {"content": "v2"})
    headers = {"Content-Type": "application/json", **(headers or {})}
    return caller.request("PUT", f"/api/memories/{memory_id}?namespace=h3", data=body, headers=headers)


def change(caller, way, memory_id, headers=None):
    if way == "forget":
        return send(caller, tool_call("forget", {"id": memory_id, "namespace": "h3"}), headers=headers)
    return (put if way == "put" else delete)(caller, memory_id, headers=headers)


def succeeded(way, answer):
    if way == "forget":
        return "isError" not in answer.json["result"] and output(answer.json)["tombstoned"]
    return answer.status == (200 if way == "put" else 204)


def after(way):
    return ["v2"] if way == "put" else []


def sent(brain):
    return [seen for seen in brain.requests if seen.method in ("PUT", "DELETE") or seen.is_forget]


async def v1(rig, **options):
    return (await rig.post("/k", "v1", **options)).json["id"]


async def waiting(rig, request):
    before, task = callers(rig), asyncio.create_task(request)
    await eventually(lambda: callers(rig) > before)
    return task


@both
@each_way
@pytest.mark.parametrize("is_known", [True, False], ids=["ours", "never seen"])
async def test_a_change_is_recorded_with_its_record_before_it_is_sent(rig, brain, way, is_known):
    old = await v1(rig) if is_known else brain.seed("h3", "/k", "v1")["id"]
    held = brain.inject(Fault.hold(), on=way)
    changing = asyncio.create_task(change(rig, way, old))
    await held.reached.wait()

    entry = (await rig.entries())[-1]
    original = json.loads(await rig.outbox.read(lambda queries: queries.original(entry.id)))
    assert (entry.state, entry.key, entry.target_id, original["content"]) == ("unknown", "/k", old, "v1")
    held.release()
    answer = await changing
    assert (succeeded(way, answer), answer.entry_id) == (True, entry.id)
    assert (answer.headers["Outbox-State"], contents(brain)) == ("confirmed", after(way))


@both
@each_way
@pytest.mark.parametrize("fault", [Fault.lost_reply, Fault.reset, lambda: Fault.reply(500, {}, store=True)])
async def test_a_change_whose_outcome_is_unknown_is_made_once(rig, brain, way, fault):
    brain.seed("h3", "/other", "shows that the namespace can be read")
    old = await v1(rig)
    brain.inject(fault(), on=way)

    answer = await change(rig, way, old)

    assert (succeeded(way, answer), contents(brain, "/k")) == (True, after(way))
    assert len(sent(brain)) == (2 if fault == Fault.reset else 1)
    if way == "put":
        assert (answer.json["id"], answer.json["action"]) == (brain.records("h3")[-1]["id"], "update")


@pytest.mark.parametrize(("way", "lie"), [("put", (200, {"id": "made-up"})), ("delete", (204,))])
async def test_a_success_that_changed_nothing_is_not_passed_on(rig, brain, way, lie):
    old = await v1(rig)
    brain.inject(Fault.reply(*lie), on=way, times=None)

    answer = await change(rig, way, old)

    assert (answer.status >= 500, contents(brain), len(brain.posts)) == (True, ["v1"], 1)


@both
async def test_a_removal_in_an_unreadable_namespace_is_not_confirmed_until_that_is_mended(rig, brain):
    brain.seed("h3", "/other", "text")
    old, blank = await v1(rig), {"items": [], "hasMore": False}
    held = brain.inject(Fault.hold(), on="delete")
    deleting = asyncio.create_task(delete(rig, old))
    await held.reached.wait()
    blind = Fault.reply(200, blank)
    brain.inject(blind, on=lambda seen: seen.is_read and seen.path == "/api/memories", times=4)
    held.release()

    assert (await held_for(rig, "unreadable", 2)).state is State.POSTED
    assert (await deleting).status == 204


# A PUT that stops halfway


async def test_a_content_only_put_in_a_new_namespace_is_finished_by_a_post(rig, brain):
    brain.node_api = True

    answer = await put(rig, await v1(rig))

    [record] = brain.records("h3")
    assert (answer.status, answer.json["id"], answer.json["action"]) == (200, record["id"], "update")
    assert (record["key"], record["embedding_text"], len(sent(brain))) == ("/k", "v2", 1)


@both
@pytest.mark.parametrize(
    "answer",
    [
        None,
        (503, {"code": "SERIALIZER_LOCKED"}),
        (403, {"code": "FORBIDDEN"}),
        (500, {"error": "Invalid input:"}),
    ],
)
async def test_a_put_that_stops_halfway_is_finished_with_the_attributes_merged(rig, brain, answer):
    old = await v1(rig, attributes={"kept": "x", "n": 1})
    brain.inject(Fault.half_put(answer and Fault.reply(*answer)), on="put")

    assert (await put(rig, old, attributes={"n": 2})).status == 200
    [record] = brain.records("h3")
    assert (record["embedding_text"], record["attributes"]) == ("v1", {"kept": "x", "n": 2})


async def test_a_half_put_is_finished_after_its_caller_and_the_proxy_have_gone(rig, brain):
    old = await v1(rig)
    await rig.start(deadline=1, settle=5)
    brain.inject(Fault.half_put(), on="put")
    assert (await put(rig, old)).status == 503

    await rig.start()
    await rig.drained()

    assert contents(brain) == ["v2"]
    assert ((await put(rig, old)).status, contents(brain)) == (200, ["v2"])


async def test_a_half_put_whose_post_is_refused_is_parked_and_can_be_retried(rig, brain):
    old = await v1(rig)
    brain.inject(Fault.half_put(), on="put")
    brain.inject(Fault.reply(401, {"error": "Unauthorized"}))

    assert (await put(rig, old)).headers["Outbox-State"] == "parked"
    await rig.outbox.write(lambda edits: actions.retry_entry(edits, edits.entry(2), actions.Retry(), at=1))
    await in_state(rig, State.CONFIRMED, 2)
    assert contents(brain) == ["v2"]


async def test_a_put_is_not_finished_over_another_callers_delete(rig, brain):
    old = await v1(rig)
    held = brain.inject(Fault.hold(), on="delete")
    deleting = await waiting(rig, delete(rig, old))
    putting = await waiting(rig, put(rig, old))
    brain.inject(Fault.lost_reply(), on="put")
    held.release()

    assert ((await deleting).status, (await putting).status, contents(brain)) == (204, 404, [])


@pytest.mark.parametrize(
    "refusal", [(403, {"code": "FORBIDDEN"}), (401, {}), (500, {"error": "Invalid input:"})]
)
async def test_a_refused_put_gets_duckbrains_answer(rig, brain, refusal):
    old = await v1(rig)
    brain.inject(Fault.reply(*refusal), on="put")

    answer = await put(rig, old)

    assert ((answer.status, answer.json), answer.headers["Outbox-State"]) == (refusal, "rejected")
    assert (contents(brain), len(sent(brain))) == (["v1"], 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "half a \ud83d"},
        {"attributes": {"a": "\ud83d"}},
        {"content": 5},
        {"attributes": [1]},
        {"attributes": {"Tick": 2}},
        {"attributes": {"big": 2**63}},
        {"key": "/no change"},
    ],
)
async def test_the_guard_refuses_a_put_that_would_do_harm_and_keeps_its_body(rig, brain, fields):
    answer = await put(rig, await v1(rig, attributes={"tick": 1}), **fields)

    entry = await rig.entry(answer.entry_id)
    assert (answer.status, entry.cause_code, entry.operation) == (400, Code.GUARD, "replace")
    assert (sent(brain), contents(brain)) == ([], ["v1"])
    with pytest.raises(actions.Declined, match="send the request again"):
        await rig.outbox.write(lambda edits: actions.retry_entry(edits, entry, actions.Retry(), at=1))


async def test_the_guard_refuses_to_keep_content_that_is_not_served_as_text(rig, brain):
    old = (await rig.post("/last-run", "2026-08-07")).json["id"]

    assert ((await put(rig, old, attributes={"a": 1})).status, sent(brain)) == (400, [])


async def test_the_guard_refuses_a_reason_that_would_blind_the_namespace(rig, brain):
    call = tool_call("forget", {"id": await v1(rig), "namespace": "h3", "reason": "\ud83d"})

    assert (failed(await send(rig, call))["code"], sent(brain)) == ("VALIDATION_ERROR", [])


# Order and time


@both
async def test_a_put_that_is_retried_through_an_outage_lands_after_the_queued_posts(rig, brain):
    old = await v1(rig)
    await begin_outage(rig, brain)
    for content in "ABC":
        await abandon(rig, "/k", content)
    down = await put(rig, old)
    assert (down.status, down.json["code"], len(await rig.entries())) == (502, "UPSTREAM_UNAVAILABLE", 4)

    await brain.start()

    assert ((await put(rig, old)).status, contents(brain)) == (200, ["A", "B", "C", "v2"])


@both
@each_way
@pytest.mark.parametrize("state", ["posted", "unknown"])
async def test_a_change_of_a_record_whose_entry_is_open_stands(rig, brain, way, state):
    if state == "posted":
        brain.inject(Fault.reply(500), on="read", times=2)
    else:
        brain.inject(Fault.lost_reply())
        brain.inject(Fault.reply(500), on="read")
    await abandon(rig, "/k", "v1")
    assert (await held_for(rig, "answered a read")).state == state

    answer = await change(rig, way, brain.records("h3")[0]["id"])

    assert [entry.state for entry in await rig.drained()] == ["confirmed"] * 2
    assert (succeeded(way, answer), contents(brain), len(brain.posts)) == (True, after(way), 1)


@each_way
async def test_a_change_that_cannot_start_in_time_fails_and_is_never_carried_out(
    rig, brain, way, monkeypatch
):
    monkeypatch.setattr("proxy.engine.admission._TIME_TO_GIVE_UP", 2)  # so that a busy machine is in time
    old = await v1(rig)
    await rig.start(deadline=8)
    held = brain.inject(Fault.hold())
    await abandon(rig, "/k", "later")

    answer = await change(rig, way, old)
    held.release()

    assert (failed(answer) if way == "forget" else answer.json)["code"] == "UPSTREAM_UNAVAILABLE"
    assert [entry.cause_code for entry in await rig.drained()] == [None, None, Code.NOT_CARRIED_OUT]
    assert (sent(brain), contents(brain)) == ([], ["v1", "later"])


@each_way
async def test_a_change_that_was_waiting_or_lost_at_a_restart_is_not_carried_out(rig, brain, way):
    old = await v1(rig)
    await rig.start(deadline=1, settle=5)
    brain.inject(Fault.reset(), on=way)
    assert not succeeded(way, await change(rig, way, old))

    await rig.start()

    assert (await rig.drained())[-1].cause_code is Code.NOT_CARRIED_OUT
    assert (len(sent(brain)), contents(brain)) == (1, ["v1"])


async def test_a_change_does_not_wait_past_its_deadline_for_a_discarded_entrys_post(rig, brain):
    old = await v1(rig)
    await rig.start(deadline=1)
    held = brain.inject(Fault.hold())
    await abandon(rig, "/k", "later")
    await rig.outbox.write(lambda edits: actions.discard_entry(edits, edits.entry(2), "hangs", at=1))

    answer = await delete(rig, old)
    held.release()

    await rig.drained()
    assert (answer.status, sent(brain), contents(brain)) == (502, [], ["v1", "later"])


async def test_a_change_fails_at_once_while_paused(rig, brain):
    old = await v1(rig)
    await rig.outbox.write(lambda edits: edits.set_paused(True))

    answer = await delete(rig, old)

    assert (answer.status, "paused" in answer.json["error"], sent(brain)) == (502, True, [])


@both
@each_way
@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_repeated_change_joins_its_entry_and_gets_its_answer(rig, brain, way, has_ended):
    old = await v1(rig)
    held = brain.inject(Fault.hold(store_first=True), on=way)
    first = await waiting(rig, change(rig, way, old))
    await held.reached.wait()
    await hang_up(rig, first)
    repeat = change(rig, way, old) if has_ended else await waiting(rig, change(rig, way, old))
    held.release()
    await rig.drained()

    answer = await repeat

    assert (succeeded(way, answer), answer.entry_id, len(sent(brain))) == (True, 2, 1)
    assert contents(brain) == after(way)


async def test_of_puts_that_race_for_one_record_only_one_writes(rig, brain):
    old = await v1(rig)

    answers = await asyncio.gather(*(put(rig, old, content=f"v{number}") for number in range(2, 6)))

    assert sorted(answer.status for answer in answers) == [200, 404, 404, 404]
    assert len(brain.records("h3")) == 1


# What passes through


@november
@each_way
async def test_a_credential_that_may_not_read_passes_through_with_a_warning(rig, brain, way):
    old = brain.seed("h3", "/k", "v1")["id"]
    brain.api_keys = {"key-one": Grant(read=False)}

    answer = await change(rig, way, old, KEY_ONE)

    assert (succeeded(way, answer), contents(brain), await rig.entries()) == (True, after(way), [])
    assert "may not read" in answer.headers["Outbox-Warning"]


@november
async def test_a_record_removed_by_such_a_credential_is_not_written_again(rig, brain):
    brain.seed("h3", "/other", "text")
    brain.api_keys = {"key-one": Grant(read=False)}
    await rig.post("/k", "v1", headers=KEY_ONE)
    await delete(rig, (await rig.entry()).memory_id, headers=KEY_ONE)
    brain.api_keys = ["key-one"]

    await rig.outbox.write(lambda edits: actions.retry_entry(edits, edits.entry(1), actions.Retry(), at=1))

    assert (await held_for(rig, "asked to remove")).cause_code is Code.REMOVED
    assert contents(brain, "/k") == []


@both
@pytest.mark.parametrize("memory_id", ["3f1c2a44-0000-4000-8000-000000000000", "no-uuid", "x" * 300])
@pytest.mark.parametrize("way", ["put", "delete"])
async def test_an_id_that_is_not_served_gets_duckbrains_own_answer(rig, brain, way, memory_id):
    await v1(rig)

    ours, theirs = [await change(each, way, memory_id) for each in (rig, behind(rig, brain))]

    assert (ours.status, ours.json, len(await rig.entries())) == (theirs.status, theirs.json, 1)


@both
async def test_a_change_without_a_namespace_is_found_where_duckbrain_applies_it(rig, brain):
    old = brain.seed("default", "/k", "v1")["id"]

    answer = await rig.request("DELETE", f"/api/memories/{old}")

    assert (answer.status, (await rig.entry()).namespace, brain.records("default")) == (204, "default", [])


@november
async def test_an_expired_record_is_deleted_and_read_back(rig, brain):
    old = await v1(rig, valid_until=LONG_AGO)
    brain.inject(Fault.reply(204), on="delete")

    assert ((await delete(rig, old)).status, contents(brain), len(sent(brain))) == (204, [], 2)


# Records of an earlier month, whose tombstones a listing by prefix does not see


@both
@each_way
async def test_a_record_of_an_earlier_month_is_changed_and_read_back(rig, brain, way):
    old = brain.seed("h3", "/k", "v1", timestamp=LONG_AGO)["id"]
    await rig.post("/other")

    answer = await change(rig, way, old)

    assert (succeeded(way, answer), contents(brain, "/k"), len(sent(brain))) == (True, after(way), 1)


async def test_a_delete_that_august_takes_and_does_not_show_is_parked_until_it_does(rig, brain):
    old = brain.seed("h3", "/k", "v1", timestamp=LONG_AGO)["id"]

    answer = await delete(rig, old)
    assert (answer.status, answer.headers["Outbox-Cause-Code"]) == (503, "still_served")
    await rig.post("/other")

    assert ((await delete(rig, old)).status, len(sent(brain))) == (204, 1)


@pytest.mark.parametrize("is_refused", [True, False], ids=["refused halfway", "reset halfway"])
async def test_a_half_put_that_august_does_not_show_is_parked_and_can_be_finished(
    idle_rig, brain, is_refused
):
    rig = await idle_rig.start(max_attempts=1)
    old = brain.seed("h3", "/k", "v1", timestamp=LONG_AGO)["id"]
    brain.node_api = is_refused
    if not is_refused:
        brain.inject(Fault.half_put(), on="put")

    await put(rig, old)
    await in_state(rig, State.PARKED)
    assert (await rig.entry(1)).cause_code is Code.STILL_SERVED
    await rig.post("/other")

    assert ((await put(rig, old)).status, contents(brain, "/k")) == (200, ["v2"])


async def test_a_parked_put_that_is_repeated_takes_its_place_behind_later_writes(idle_rig, brain):
    rig = await idle_rig.start(max_attempts=1)
    old = brain.seed("h3", "/k", "v1", timestamp=LONG_AGO)["id"]
    brain.inject(Fault.reset(), on="put")
    await put(rig, old)
    await in_state(rig, State.PARKED)
    await rig.post("/k", "between")

    assert (await put(rig, old)).status == 200
    repeated, between = await rig.entry(1), await rig.entry(2)
    assert (contents(brain, "/k"), repeated.position > between.position) == (["between", "v2"], True)


@november
@pytest.mark.parametrize("lost_replies", [0, 1])
async def test_a_put_whose_record_was_removed_since_is_not_called_rejected(rig, brain, lost_replies):
    old = await v1(rig)
    if lost_replies:
        brain.inject(Fault.lost_reply(), on="put")
    brain.tear("h3")  # so that its tombstone is glued to the torn line, and skipped
    assert (await put(rig, old)).headers["Outbox-Cause-Code"] == "still_served"
    [new] = (each["id"] for each in brain.records("h3", "/k") if each["id"] != old)
    assert [(await delete(rig, each)).status for each in (new, old)] == [204, 204]

    for _ in range(2):
        repeat = await put(rig, old)

        assert (repeat.headers["Outbox-State"], repeat.headers["Outbox-Cause-Code"]) == ("parked", "removed")
    assert contents(brain, "/k") == []


@november
async def test_a_put_whose_record_was_deleted_directly_is_not_called_rejected(rig, brain):
    await rig.post("/other")
    old = await v1(rig)
    brain.tear("h3")
    assert (await put(rig, old)).headers["Outbox-Cause-Code"] == "still_served"
    [new] = (each["id"] for each in brain.records("h3", "/k") if each["id"] != old)
    assert (await delete(behind(rig, brain), new)).status == 204
    assert (await delete(rig, old)).status == 204

    repeat = await put(rig, old)

    assert (repeat.headers["Outbox-State"], repeat.headers["Outbox-Cause-Code"]) == ("parked", "removed")


@both
@pytest.mark.parametrize("has_live_one", [False, True])
async def test_a_record_deleted_in_a_later_month_does_not_take_its_key(rig, brain, has_live_one):
    if has_live_one:
        brain.seed("h3", "/k", "live", timestamp="2019-01-01T00:00:00.000Z")
    gone = brain.seed("h3", "/k", "v1", timestamp=LONG_AGO)["id"]
    await rig.post("/other")
    await delete(behind(rig, brain), gone)

    answer = await rig.post("/k", "v2", headers={"If-None-Match": "*"})

    assert answer.status == (412 if has_live_one else 201)


@november
async def test_an_expired_record_of_an_earlier_month_still_takes_its_key(rig, brain):
    brain.clock_skew = -90 * 86400
    await v1(rig, valid_until=LONG_AGO)
    brain.clock_skew = 0

    assert (await rig.post("/k", "v2", headers={"If-None-Match": "*"})).status == 412


# A namespace that was emptied


@both
async def test_a_namespace_emptied_through_the_proxy_is_empty_and_one_emptied_behind_it_is_not(rig, brain):
    await delete(rig, await v1(rig))
    brain.inject(Fault.reset())
    second = await rig.post("/other")
    assert (second.status, len(brain.posts)) == (201, 3)

    await delete(behind(rig, brain), second.json["id"])
    brain.inject(Fault.reset())
    await abandon(rig, "/third")

    assert (await held_for(rig, "unreadable", 4)).cause_code is Code.UNREADABLE


@november
@pytest.mark.parametrize("is_known", [True, False])
async def test_an_expired_record_behind_a_page_of_newer_ones_is_deleted_and_read_back(rig, brain, is_known):
    old = await v1(rig if is_known else behind(rig, brain), valid_until=LONG_AGO)
    brain.clock_skew = 5
    for number in range(1001):
        brain.seed("h3", f"/newer/{number}", "text")
    brain.inject(Fault.reply(204), on="delete")

    assert ((await delete(rig, old)).status, contents(brain, "/k")) == (204, [])


async def test_a_post_does_not_pass_a_put_that_is_still_reading_its_record(rig, brain):
    old = await v1(rig)
    read = brain.inject(Fault.hold(), on=lambda seen: seen.is_read and old in seen.path)
    putting = asyncio.create_task(put(rig, old))
    await read.reached.wait()
    posting = asyncio.create_task(rig.post("/k", "v3"))
    await asyncio.wait([posting], timeout=1)
    read.release()

    assert ((await putting).status, (await posting).status, contents(brain)) == (200, 201, ["v2", "v3"])


@november
async def test_a_put_of_an_expired_record_gets_duckbrains_404_after_a_lost_reply(rig, brain):
    brain.clock_skew = -90 * 86400
    old = await v1(behind(rig, brain), valid_until=LONG_AGO)
    brain.clock_skew = 0
    brain.inject(Fault.lost_reply(), on="put")

    answer = await put(rig, old)

    assert (answer.status, answer.headers["Outbox-State"], contents(brain)) == (404, "rejected", ["v1"])


@each_way
async def test_a_caller_is_told_that_a_change_which_went_out_may_still_land(rig, brain, way):
    old = await v1(rig)
    await rig.start(max_attempts=1)
    late = brain.inject(Fault.late_landing(), on=way)

    answer = await change(rig, way, old)
    late.release()

    said = failed(answer) if way == "forget" else answer.json
    assert (said["code"], said["outbox"]["state"]) == ("OUTCOME_UNKNOWN", "rejected")
    assert said["error"].endswith("may still take effect")
    assert ("may or may not be forgotten" in said["error"], contents(brain)) == (way == "forget", after(way))
