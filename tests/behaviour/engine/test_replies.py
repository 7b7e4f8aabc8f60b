"""What becomes of an entry for each reply to its POST."""

import asyncio

import pytest

from outbox.entry import State
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    SENT_TWICE,
    abandon,
    begin_outage,
    both,
    contents,
    held_for,
    history,
    reads,
    waiting_caller,
)

SOON = {"Retry-After": "0.01"}
UNWRITTEN = [
    (429, {"error": "Rate limit exceeded"}),
    (503, {"error": "full", "code": "SERIALIZER_QUEUE_FULL"}),
    (503, {"error": "locked", "code": "SERIALIZER_LOCKED"}),
    (503, {"error": "draining", "code": "SERVER_SHUTTING_DOWN"}),
    (403, {"error": "Forbidden: Invalid host"}),
]
REFUSED = [
    (400, {"error": "Invalid domain", "code": "VALIDATION_ERROR"}),
    (401, {"error": "expired", "code": "TOKEN_EXPIRED"}),
    (403, {"error": "no grant", "code": "FORBIDDEN"}),
    (404, {"error": "Namespace 'h3' does not exist", "code": "NAMESPACE_NOT_FOUND"}),
    (500, {"error": "Invalid input: Invalid ISO datetime"}),
    (500, {"error": "Memory validation failed: Invalid email"}),
]
UNKNOWN = {
    "500": {"status": 500, "json": {"error": "Internal server error", "code": "INTERNAL_ERROR"}},
    "fsync": {"status": 500, "json": {"error": "fsync", "code": "DURABILITY_FSYNC_FAILED"}},
    "fenced": {"status": 503, "json": {"error": "lock lost", "code": "SERIALIZER_FENCED"}},
    "502": {"status": 502, "body": "Bad Gateway"},
    "504": {"status": 504, "body": "Gateway Timeout"},
    "201 without an id": {"status": 201, "json": {"key": "/tick/1"}},
    "200 page": {"status": 200, "body": "<html>"},
    "redirect": {"status": 307, "headers": {"Location": "/api/memories?namespace=h3"}},
}


@both
async def test_a_2xx_with_an_id_is_posted_then_confirmed_in_one_attempt(rig, brain):
    answer = await rig.post()

    entry = await rig.entry()
    assert (answer.status, entry.memory_id, entry.attempts) == (201, answer.json["id"], 1)
    assert await rig.actions() == ["record", "send", "accept", "confirm"]


async def test_no_connection_leaves_the_entry_pending_and_spends_no_attempt(rig, brain):
    await begin_outage(rig, brain)
    posting = await waiting_caller(rig)
    entry = await held_for(rig, "connection refused")
    assert (entry.state, entry.attempts) == (State.PENDING, 0)

    await brain.start()

    assert (await posting).status == 201
    assert (await rig.entry()).attempts == 1


@pytest.mark.parametrize(("status", "body"), UNWRITTEN)
async def test_a_reply_that_rules_out_a_write_is_sent_again_without_a_look(idle_rig, brain, status, body):
    rig = await idle_rig.start(max_attempts=1)
    brain.inject(Fault.reply(status, body, headers=SOON))

    assert (await rig.post()).status == 201

    assert await rig.actions() == ["record", "send", "turn_back", "send", "accept", "confirm"]
    assert ((await rig.entry()).attempts, len(reads(brain)), len(brain.records("h3"))) == (1, 1, 1)


@pytest.mark.parametrize(("status", "body"), REFUSED)
async def test_a_refusal_reaches_a_waiting_caller_and_rejects_the_entry(rig, brain, status, body):
    brain.inject(Fault.reply(status, body))

    answer = await rig.post()

    assert (answer.status, answer.json) == (status, body)
    assert (await rig.entry()).state is State.REJECTED
    assert len(brain.posts) == 1


@pytest.mark.parametrize(("status", "body"), REFUSED)
async def test_a_refusal_that_no_caller_hears_parks_the_entry(rig, brain, status, body):
    await begin_outage(rig, brain)
    await abandon(rig)
    brain.inject(Fault.reply(status, body))
    await brain.start()

    [entry] = await rig.drained()

    assert (entry.state, entry.parked_from, entry.attempts) == (State.PARKED, State.PENDING, 0)
    assert body["error"] in entry.cause


async def test_the_generic_500_for_a_body_over_duckbrains_limit_is_permanent(idle_rig, brain):
    rig = await idle_rig.start(max_body=200_000)

    assert (await rig.post(content="x" * 102_400)).status == 500
    assert ((await rig.entry()).state, len(brain.posts)) == (State.REJECTED, 1)


@pytest.mark.parametrize("name", UNKNOWN)
async def test_an_unclear_reply_after_a_store_ends_in_adoption(rig, brain, name):
    brain.inject(Fault.reply(**UNKNOWN[name], store=True))

    answer = await rig.post()

    assert (answer.status, [answer.json["id"]]) == (201, [each["id"] for each in brain.records("h3")])
    assert await rig.actions() == ["record", "send", "adopt"]
    assert len(brain.posts) == 1


@pytest.mark.parametrize("name", ["500", "502", "201 without an id", "redirect"])
async def test_an_unclear_reply_without_a_store_ends_in_a_resend(rig, brain, name):
    brain.inject(Fault.reply(**UNKNOWN[name]))

    assert (await rig.post()).status == 201

    assert await rig.actions() == SENT_TWICE
    assert contents(brain) == ["a narration"]


async def test_a_post_that_times_out_is_looked_for(idle_rig, brain):
    rig = await idle_rig.start(upstream_timeout=1)
    post = brain.inject(Fault.hold(store_first=True))

    assert (await rig.post()).status == 201

    assert await rig.actions() == ["record", "send", "adopt"]
    post.release()


async def test_a_reply_after_the_callers_deadline_is_still_taken(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.05)
    post = brain.inject(Fault.hold())

    answer = await rig.post()
    assert (answer.status, answer.json["code"]) == (503, "WRITE_UNCONFIRMED")
    post.release()
    await rig.drained()

    assert await rig.actions() == ["record", "send", "accept", "confirm"]


async def test_an_error_that_echoes_the_credential_or_content_leaves_neither_in_the_history(rig, brain):
    brain.inject(Fault.reply(500, {"error": "cannot cache auth_s3cr3t-token for 'private words'"}))

    await rig.post(content="private words", headers={"Authorization": "Bearer s3cr3t-token"})

    causes = " ".join(event.cause or "" for event in await history(rig))
    assert "cannot cache auth_[hidden] for '[hidden]'" in causes
    assert "s3cr3t" not in causes


async def test_a_header_that_is_not_utf_8_does_not_stop_a_write(rig, brain):
    body = b'{"key":"/k","domain":"event","content":"c"}'
    reader, writer = await asyncio.open_connection("127.0.0.1", int(rig.url.rpartition(":")[2]))
    writer.write(
        b"POST /api/memories?namespace=h3 HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"User-Agent: caf\xe9\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
        % (len(body), body)
    )
    answer = await reader.read()
    writer.close()
    await writer.wait_closed()

    assert answer.startswith(b"HTTP/1.1 201")
    assert contents(brain) == ["c"]
