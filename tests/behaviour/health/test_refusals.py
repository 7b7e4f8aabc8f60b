"""Which refusals are problems, how long they last, and the commands that end them."""

import json
import time

import pytest

from outbox.entry import Cause, Code, State
from outbox.retention import Bounds, prune_some
from proxy.duckbrain.lines import line_of
from proxy.health.findings import Invocation
from proxy.testing import Fault
from tests.behaviour.engine.helpers import KEY_ONE, KEY_TWO, abandon, begin_outage, contents, in_state
from tests.behaviour.health.helpers import findings, follow, status
from tests.entries import REQUEST, add
from tests.harness import narration
from tests.watching import Watching

STRANGER = {"X-API-Key": "made-up"}
CLASH = {"Tick": 1, "tick": 2}


@pytest.fixture
async def rotated(rig, brain):
    await rig.post("/before", headers=KEY_ONE)
    brain.api_keys = ["key-two"]
    return rig


@pytest.mark.parametrize("count", [2, 21], ids=["by id", "by finding"])
async def test_the_advice_after_a_rotation_sends_the_refused_writes_and_no_others(
    rotated, brain, key_file, count
):
    await rotated.post("/strangers", headers=STRANGER)
    await rotated.post("no slash", headers=KEY_ONE)
    assert await findings(rotated) == ["warning writes_refused"] * 2
    for number in range(count):
        assert (await rotated.post(f"/tick/{number}", headers=KEY_ONE)).status == 401

    problem = (await status(rotated))["problems"][0]
    await follow(problem, "retry", FILE=key_file)
    await in_state(rotated, State.CONFIRMED, count + 1)

    assert (problem["code"], "key-one" in str(problem)) == ("credential_refused", False)
    assert {each["key"] for each in brain.records("h3")} == {"/before", *(f"/tick/{n}" for n in range(count))}
    assert "problem credential_refused" not in await findings(rotated)


async def test_a_refusal_outlasts_other_writes_and_a_restart_until_its_key_is_written(rotated, operator):
    await rotated.post("/tick/1", headers=KEY_ONE)
    await rotated.post("/tick/2", headers=KEY_TWO)
    await rotated.post("/tick/1", headers=KEY_TWO, namespace="other")
    await rotated.stop()
    assert operator.json("status", exits=1)["problems"][0]["code"] == "credential_refused"

    await rotated.start()
    await rotated.post("/tick/1", headers=KEY_TWO)
    assert operator.run("status").stdout.startswith("OK")


async def test_ack_ends_the_finding_and_keeps_the_body(rotated, operator):
    await rotated.post(headers=KEY_ONE)
    done = await follow((await status(rotated))["problems"][0], "outbox ack")

    assert ([each["id"] for each in done["acknowledged"]], await findings(rotated)) == ([2], [])
    shown = operator.json("outbox show 2")
    assert (shown["history"][-1]["action"], "a narration" in shown["body"]) == ("ack", True)
    left = operator.json("outbox ack 1 2 9", exits=1)["left"]
    assert sorted(each["id"] for each in left) == [1, 2, 9]
    assert "no finding's code" in operator.run("outbox ack --named-by nonsense", exits=2).output


async def test_five_in_a_row_are_a_problem_that_a_later_success_does_not_end(rig, operator):
    async def refused(times):
        for _ in range(times):
            await rig.post("no slash", headers=KEY_ONE)

    for _ in range(2):
        await rig.post(headers=KEY_ONE)
        await refused(4)
    await rig.post(headers=KEY_TWO)
    assert await findings(rig) == ["warning writes_refused"]

    await refused(1)
    await rig.post(headers=KEY_ONE)
    assert await findings(rig) == ["problem refused_in_a_row", "warning writes_refused"]
    assert (await status(rig))["problems"][0]["what"].startswith("5 writes from one caller")
    assert len(operator.json("outbox ack --all")["acknowledged"]) == 9
    assert await findings(rig) == []


async def test_a_stranger_only_warns_and_for_a_day(rotated, brain, virtual_clock):
    for number in range(6):
        await rotated.post(f"/tick/{number}", headers=STRANGER)
    held = brain.inject(Fault.hold())
    await abandon(rotated, "/hung/up", headers=STRANGER)
    await brain.until(lambda: len(brain.posts) == 8)
    held.release()
    await in_state(rotated, State.PARKED)
    assert await findings(rotated) == ["warning writes_refused", "warning strangers_parked"]

    virtual_clock.leap(86401)
    assert await findings(rotated) == ["warning strangers_parked"]


async def test_a_412_is_no_finding(rig):
    await rig.post()
    for number in range(5):
        assert (await rig.post(content=f"text {number}", headers={"If-None-Match": "*"})).status == 412

    assert await findings(rig) == []


async def test_one_refused_narration_is_a_problem_and_another_key_is_not(idle_rig, brain, tmp_path):
    h3 = Watching(idle_rig, brain, tmp_path / "events.jsonl")
    h3.append(1, 12, 13)
    rig = (await h3.start(template="/tick/{tick}", wrong_key="refuse")).rig
    await rig.post("/first")
    await rig.post("/tick/1/supplement", attributes=CLASH)
    await rig.post("/tick/1", attributes=CLASH, namespace="unwatched")
    await rig.post("/tick/1", attributes=CLASH, headers=STRANGER)
    assert (await status(rig))["ok"]

    await rig.post("/tick/13", attributes=CLASH)
    assert (await rig.post("/project/h3/tick/12")).status == 400
    assert (await status(rig))["problems"][0]["what"] == "2 narrations of h3 were refused"
    for key, is_ok in (("/tick/1", False), ("/tick/13", False), ("/tick/12", True)):
        await rig.post(key)
        assert (await status(rig))["ok"] == is_ok


async def test_parked_entries_get_a_key_only_if_they_are_named(rig, brain, key_file):
    await rig.start(invocation=Invocation(api_key_file=str(key_file)))
    await rig.post("/before", headers=KEY_ONE)
    await begin_outage(rig, brain)
    await abandon(rig, "/ours", headers=KEY_ONE)
    await abandon(rig, "/theirs", headers=STRANGER)
    brain.api_keys = ["key-two"]
    await brain.start()
    await in_state(rig, State.PARKED, 2)

    ours, theirs = (await status(rig))["problems"]
    await follow(ours, "retry")
    await in_state(rig, State.CONFIRMED, 2)
    await follow(theirs, "discard")

    assert (contents(brain, "/ours"), contents(brain, "/theirs")) == (["a narration"], [])
    assert await findings(rig) == []


async def test_age_prunes_no_entry_that_a_problem_names(rotated):
    await rotated.post("/ours", headers=KEY_ONE)
    await rotated.post("/theirs", headers=STRANGER)
    await rotated.outbox.write(
        lambda edits: prune_some(edits, Bounds(retention=1), now=time.time() + 5, line_of=line_of)
    )

    assert [entry.key for entry in await rotated.entries()] == ["/ours"]


async def test_many_credentials_are_ten_findings_and_one_for_the_rest(rig):
    def refuse(edits):
        for number in range(15):
            own = {"credential_id": bytes([number]) * 16}
            add(edits, State.CONFIRMED, f"/a/{number}", **own)
            add(edits, State.REJECTED, f"/b/{number}", cause=Cause(Code.CREDENTIAL_REFUSED, "401"), **own)

    await rig.outbox.write(refuse)
    problems = (await status(rig))["problems"]

    assert (len(problems), problems[-1]["what"]) == (
        11,
        "5 more findings of this kind, with 5 entries in all",
    )
    assert len(await follow(problems[-1], "list")) == 15


@pytest.mark.parametrize("way", ["PUT", "DELETE", "forget"])
async def test_a_change_with_a_rotated_key_is_a_problem_until_it_is_made(rotated, way):
    memory_id = (await rotated.entry()).memory_id

    async def change(key):
        if way != "forget":
            body = {"content": "changed"} if way == "PUT" else None
            return await rotated.request(
                way, f"/api/memories/{memory_id}?namespace=h3", json=body, headers=key
            )
        params = {"name": "forget", "arguments": {"id": memory_id, "namespace": "h3"}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        accept = {"Accept": "application/json, text/event-stream"}
        return await rotated.request("POST", "/mcp", json=call, headers=key | accept)

    assert ((await change(STRANGER)).status, await findings(rotated)) == (401, ["warning writes_refused"])
    assert (await change(KEY_ONE)).status == 401
    assert await findings(rotated) == ["problem credential_refused", "warning writes_refused"]
    assert ((await change(KEY_TWO)).status < 300, await findings(rotated)) == (True, [])


async def test_a_stranger_that_uses_up_the_rate_limit_only_warns(rotated, brain):
    await rotated.start(deadline=1)
    for parked in (2, 4):  # the second time, they repeat what is parked
        brain.inject(Fault.reply(429, {"error": "slow down"}, headers={"Retry-After": "3"}))
        answers = [await rotated.post(key, headers=STRANGER) for key in ("/sent", "/queued")]
        await in_state(rotated, State.PARKED, parked)

        assert [each.status for each in answers] == [429, 429]
        assert await findings(rotated) == ["warning strangers_parked"]


async def park_refused(rig, key, credential):
    request = REQUEST._replace(body=json.dumps(narration(key)).encode())
    members = {"credential_id": credential * 16, "cause": Cause(Code.CREDENTIAL_REFUSED, "401")}
    await rig.outbox.write(lambda edits: add(edits, State.PARKED, key, request=request, **members))


@pytest.mark.parametrize("when", ["before the advice", "since"])
async def test_the_advice_for_an_unknown_caller_lends_the_key_to_no_other(rig, key_file, when):
    await park_refused(rig, "/ours", b"a")
    if when != "since":
        await park_refused(rig, "/theirs", b"b")
    await park_refused(rig, "/ours/too", b"a")
    [finding] = (await status(rig))["findings"]
    if when == "since":
        await park_refused(rig, "/theirs", b"b")
    done = await follow(finding, "retry", FILE=key_file)

    assert [each["key"] for each in done["retried"]] == ["/ours", "/ours/too"]
    assert ("That leaves 1 entry" in finding["advice"]) == (when != "since")
    again = await follow(finding, "retry", exits=1, FILE=key_file)
    assert (again["retried"], len(again["left"])) == ([], 2)


async def test_replaced_writes_are_forced_with_a_key_for_one_caller_at_a_time(rig, key_file):
    for key, credential in (("/ours", b"a"), ("/theirs", b"b")):
        await park_refused(rig, key, credential)
        await rig.post(key, "the later value")
    [finding] = (await status(rig))["findings"]
    done = await follow(finding, "--force", FILE=key_file)

    assert [each["key"] for each in done["retried"]] == ["/ours"]
