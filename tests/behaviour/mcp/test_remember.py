"""A call of `remember` has the promises of a REST write."""

import asyncio
import gzip
import json
import time

import pytest

from outbox.entry import State
from outbox.files import OutboxError
from proxy.engine.actions import Retry, retry_entry
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    SENT_TWICE,
    begin_outage,
    both,
    callers,
    contents,
    eventually,
    november,
)
from tests.behaviour.mcp.calls import HEADERS, failed, output, remember, send, sends, stored, tool_reply


@both
@pytest.mark.parametrize("streams", [False, True])
async def test_it_goes_as_it_came_and_is_answered_once_read_back(rig, brain, streams):
    if streams:
        brain.streams_mcp = True
    body = json.dumps(remember(call_id="é"), indent=3).encode()

    answer = await send(rig, body, headers={"MCP-Protocol-Version": "2025-06-18"})

    [record], [seen] = brain.records("h3"), sends(brain)
    assert stored(answer, "é") == record["id"]
    assert output(answer.json)["partition"].startswith("event/")
    assert (seen.body, seen.headers["MCP-Protocol-Version"]) == (body, "2025-06-18")
    assert seen.headers["Accept"] == HEADERS["Accept"]
    assert await rig.actions() == ["record", "send", "accept", "confirm"]


@pytest.mark.parametrize("target", ["/MCP", "/mcp/", "/mcp?namespace=other"])
async def test_every_target_that_duckbrain_routes_is_protected(rig, brain, target):
    assert stored(await send(rig, remember(), target=target)) == brain.records("h3")[0]["id"]


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (lambda text: gzip.compress(text.encode()), {"Content-Encoding": "gzip"}),
        (lambda text: text.encode("utf-16"), {"Content-Type": "application/json; charset=utf-16"}),
        (lambda text: text.replace("remember", "\\u0072emember").encode("utf-8-sig"), {}),
    ],
)
async def test_no_spelling_of_the_body_hides_it(rig, brain, encode, headers):
    answer = await send(rig, encode(json.dumps(remember())), headers=headers)

    assert stored(answer) == brain.records("h3")[0]["id"]


@pytest.mark.parametrize(
    ("generation", "text"), [("august", "a memory"), ("august", ""), ("november", "a memory")]
)
@pytest.mark.parametrize(
    "fault",
    [
        Fault.lost_reply,
        lambda: Fault.reply(200, tool_reply({"success": False, "error": "git failed"}), store=True),
        lambda: Fault.reply(200, body="data: {", headers={"Content-Type": "text/event-stream"}, store=True),
    ],
)
async def test_a_record_whose_reply_is_lost_or_says_nothing_is_adopted(rig, brain, fault, text):
    brain.inject(fault(), on="remember")

    answer = await send(rig, remember(text=text, call_id=7))

    assert [stored(answer, 7)] == [record["id"] for record in brain.records("h3")]
    assert (output(answer.json)["namespace"], len(sends(brain))) == ("h3", 1)


@both
async def test_a_success_that_stored_nothing_is_sent_again(rig, brain):
    brain.inject(Fault.false_201(), on="remember")

    answer = await send(rig, remember())

    assert [stored(answer)] == [record["id"] for record in brain.records("h3")]
    assert await rig.actions() == ["record", "send", "accept", *SENT_TWICE[2:]]


@november
async def test_a_full_queue_spends_no_attempt(rig, brain):
    busy = {"success": False, "code": "SERIALIZER_QUEUE_FULL", "error": "full"}
    brain.inject(Fault.reply(200, tool_reply(busy, isError=True)), on="remember")

    stored(await send(rig, remember()))

    assert ((await rig.entry()).attempts, contents(brain)) == (1, ["a memory"])


@pytest.mark.parametrize(
    ("generation", "changes", "words"),
    [("august", {"domain": "diary"}, "Invalid option"), ("november", {"text": " "}, "BLANK_CONTENT")],
)
async def test_duckbrains_refusal_is_relayed_and_final(rig, brain, changes, words):
    answer = await send(rig, remember(call_id=4, **changes))

    assert (answer.json["id"], answer.json["result"]["isError"]) == (4, True)
    assert words in answer.json["result"]["content"][0]["text"]
    entry = await rig.entry()
    assert (entry.state, words in entry.cause, len(sends(brain))) == (State.REJECTED, True, 1)


async def test_a_refusal_that_august_does_not_flag_is_flagged(rig, brain):
    refusal = {"success": False, "error": "Memory validation failed: author"}
    brain.inject(Fault.reply(200, tool_reply(refusal)), on="remember")

    assert failed(await send(rig, remember())) == refusal


@pytest.mark.parametrize("namespace", ["h3", None])
@pytest.mark.parametrize(
    ("headers", "status"),
    [({"Accept": "*/*"}, 406), ({"MCP-Protocol-Version": "1"}, 400), ({"X-API-Key": "wrong"}, 401)],
)
async def test_a_refusal_of_the_request_itself_keeps_its_status(rig, brain, headers, status, namespace):
    brain.api_keys = ["key-one"]

    answer = await send(rig, remember(namespace=namespace), headers=KEY_ONE | headers)

    assert (answer.status, answer.headers["Outbox-State"]) == (status, "rejected")


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"key": "k"}, "VALIDATION_ERROR", "slash"),
        ({"text": None}, "VALIDATION_ERROR", "embedding_text is missing"),
        ({"text": "\ud83d"}, "VALIDATION_ERROR", "surrogate"),
        ({"author": "\ud83d"}, "VALIDATION_ERROR", "surrogate"),
        ({"attributes": {"a": 1, "A": 2}}, "VALIDATION_ERROR", "differ only in case"),
        ({"namespace": "../up"}, "VALIDATION_ERROR", "plain folder name"),
        ({"namespace": "\ud83d"}, "VALIDATION_ERROR", "plain folder name"),
        ({"namespace": 5}, "VALIDATION_ERROR", "must be a string"),
        ({"text": "x" * 110_000}, "PAYLOAD_TOO_LARGE", "--max-body"),
    ],
)
async def test_the_guards_refusal_is_a_tool_error_and_the_body_is_kept(rig, brain, changes, code, words):
    body = json.dumps(remember(call_id="mine", **changes)).encode()

    said = failed(await send(rig, body), "mine")

    assert (said["code"], said["outbox"]["id"], said["outbox"]["state"]) == (code, 1, "rejected")
    assert words in said["error"]
    assert ((await rig.outbox.read(lambda queries: queries.request(1))).body, sends(brain)) == (body, [])


async def test_a_call_without_an_id_is_refused_since_duckbrain_would_drop_it(rig, brain):
    answer = await send(rig, {name: value for name, value in remember().items() if name != "id"})

    assert (answer.status, answer.json["id"]) == (400, None)
    assert "no id" in answer.json["error"]["message"]
    entry = await rig.entry()
    assert (entry.state, entry.namespace, entry.key, brain.requests) == (State.REJECTED, "h3", "/k", [])


async def test_one_that_cannot_be_recorded_is_a_tool_error_and_is_not_sent(rig, brain, monkeypatch):
    def full(*_, **__):
        raise OutboxError("the disk is full")

    monkeypatch.setattr("proxy.engine.repeats.admit", full)

    said = failed(await send(rig, remember()))

    assert (said["code"], said["outbox"]["id"], brain.requests) == ("OUTBOX_UNAVAILABLE", None, [])
    assert "the disk is full" in said["error"]


@pytest.mark.parametrize("namespace", ["default", None])
async def test_an_unconfirmed_one_is_delivered_after_a_restart_and_its_retry_joins(
    idle_rig, brain, namespace
):
    rig = await idle_rig.start(deadline=0.2)
    await begin_outage(rig, brain)
    first = remember(namespace=namespace)
    first["params"]["_meta"] = {"progressToken": 1}
    said = failed(await send(rig, first))
    assert (said["code"], said["outbox"]["id"]) == ("WRITE_UNCONFIRMED", 1)
    assert said["outbox"]["cause"] in said["error"]
    await rig.stop()
    await brain.start()
    await rig.start(deadline=20)
    await rig.drained()

    again = remember(namespace=namespace, call_id=2)
    again["params"]["_meta"] = {"progressToken": 2}
    answer = await send(rig, json.dumps(again, sort_keys=True).encode())

    assert [stored(answer, 2)] == [record["id"] for record in brain.records("default")]


async def test_callers_that_share_an_entry_each_get_their_own_id(rig, brain):
    held, ids = brain.inject(Fault.hold(), on="remember"), [0, "", 2**53 - 1]
    calls = [asyncio.create_task(send(rig, remember(call_id=each))) for each in ids]
    await eventually(lambda: callers(rig) == len(ids))
    held.release()

    records = {stored(await call, each) for call, each in zip(calls, ids, strict=True)}

    assert (len(records), contents(brain)) == (1, ["a memory"])


async def test_the_same_call_after_a_success_is_a_new_write(rig, brain):
    assert stored(await send(rig, remember())) != stored(await send(rig, remember()))


async def test_rest_and_mcp_writes_to_one_key_keep_their_order(rig, brain):
    held = brain.inject(Fault.hold(), on="remember")
    first = asyncio.create_task(send(rig, remember(text="first")))
    await held.reached.wait()
    second = asyncio.create_task(rig.post("/k", "second"))
    await eventually(lambda: callers(rig) == 2)
    held.release()
    await asyncio.gather(first, second)

    assert contents(brain) == ["first", "second"]


async def test_an_operator_can_retry_a_rejected_one(idle_rig, brain):
    rig = await idle_rig.start(max_body=10)
    failed(await send(rig, remember(namespace=None)))

    await rig.outbox.write(lambda edits: retry_entry(edits, edits.entry(1), Retry(), at=time.time()))
    await rig.start()

    [entry] = await rig.drained()
    assert (entry.state, entry.namespace, entry.key) == (State.CONFIRMED, "default", "/k")
    assert contents(brain, namespace="default") == ["a memory"]
