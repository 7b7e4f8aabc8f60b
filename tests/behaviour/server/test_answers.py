"""Each outcome of a write, as its caller sees it."""

import asyncio
import gzip
import json
import socket

import pytest

from outbox.entry import State
from proxy.duckbrain.address import parse_address
from proxy.inputs import Endpoint
from proxy.testing import Fault
from tests import wire
from tests.behaviour.mcp.calls import remember, send
from tests.harness import narration

TARGET = "/api/memories?namespace=h3"
JSON = {"Content-Type": "application/json"}


def assert_error(answer, status, code, state=None):
    """The proxy's own error, about entry 1 if a `state` is given."""
    assert (answer.status, answer.json["code"]) == (status, code)
    assert answer.headers["Content-Type"] == "application/json; charset=utf-8"
    assert set(answer.json) == {"error", "code", "outbox"}
    assert answer.json["error"]
    about = answer.json["outbox"]
    assert about.pop("cause")
    assert about == {"id": state and 1, "state": state}
    assert (answer.headers.get("Outbox-Id"), answer.headers.get("Outbox-State")) == (state and "1", state)


async def test_a_confirmed_write_gets_duckbrains_own_answer(rig, brain):
    memory_id = (await rig.post()).json["id"]
    body = b'{ "id" : "%b", "n": 123456789012345678901234567890 }' % memory_id.encode()
    headers = {"X-Theirs": "kept", "Outbox-State": "forged", "Content-Type": "application/json"}
    brain.inject(Fault.reply(200, body=body, headers=headers))

    answer = await rig.post()

    assert (answer.status, answer.body, answer.entry_id) == (200, body, 2)
    assert answer.headers["X-Theirs"] == "kept"
    assert answer.headers.getall("Outbox-State") == ["confirmed"]
    assert not {"Keep-Alive", "Server"} & set(answer.headers)


async def test_an_adopted_record_is_answered_in_the_same_shape(rig, brain):
    usual = await rig.post("/tick/1", attributes={"tick": 1})
    brain.inject(Fault.lost_reply())
    adopted = await rig.post("/tick/2", attributes={"tick": 2})

    assert (adopted.status, adopted.headers["Outbox-State"]) == (201, "confirmed")
    assert set(adopted.json) == set(usual.json)
    assert [adopted.json["id"]] == [record["id"] for record in brain.records("h3", "/tick/2")]


async def test_duckbrains_refusal_is_passed_on_unchanged(rig, brain):
    brain.inject(Fault.reply(401, body=b'{"error" :"Unauthorized"}', headers={"X-Theirs": "kept"}))
    answer = await rig.post()

    assert (answer.status, answer.body) == (401, b'{"error" :"Unauthorized"}')
    assert answer.headers["X-Theirs"] == "kept"
    assert (answer.entry_id, answer.headers["Outbox-State"]) == (1, "rejected")


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        (json.dumps(narration("no/slash")).encode(), JSON, 400, "VALIDATION_ERROR"),
        (json.dumps(narration("/\ud800")).encode(), JSON, 400, "VALIDATION_ERROR"),
        (b"", JSON, 400, "VALIDATION_ERROR"),
        (b'{"key": \xff', JSON, 400, "INVALID_JSON"),
        (b"not gzip", {**JSON, "Content-Encoding": "gzip"}, 400, "INVALID_JSON"),
        (b" " * 2**20, JSON, 413, "PAYLOAD_TOO_LARGE"),
        (json.dumps(narration()).encode(), {"Content-Type": "text/plain"}, 415, "UNSUPPORTED_MEDIA_TYPE"),
    ],
    ids=["key", "surrogate", "empty", "json", "gzip", "1 MiB", "type"],
)
async def test_a_write_that_the_guard_refuses_is_kept_and_not_sent(rig, brain, body, headers, status, code):
    answer = await rig.request("POST", TARGET, data=body, headers=headers)

    assert_error(answer, status, code, "rejected")
    assert (await rig.outbox.read(lambda queries: queries.request(1))).body == body
    assert (await rig.entry()).namespace == "h3"
    assert brain.requests == []


@pytest.mark.parametrize("size", [2**20 + 1, 2**23])
async def test_a_refused_body_over_1_mib_is_not_kept(rig, size):
    answer = await wire.exchange(rig.url, wire.request("POST", TARGET, body=b" " * size))

    assert (answer.status, json.loads(answer.body)["code"]) == (413, "PAYLOAD_TOO_LARGE")
    assert await rig.entries() == []


async def test_a_body_that_stalls_is_answered_by_the_deadline(idle_rig):
    rig = await idle_rig.start(deadline=0.05)
    answer = await wire.exchange(rig.url, wire.write_request()[:-1])

    assert (answer.status, json.loads(answer.body)["code"]) == (408, "REQUEST_TIMEOUT")
    assert await rig.entries() == []


async def test_a_write_that_is_recorded_but_unconfirmed_gets_503(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.5)
    await brain.stop()
    await rig.post()
    await rig.until(lambda entries: entries and entries[0].state is State.PENDING)

    answer = await rig.post()

    assert_error(answer, 503, "WRITE_UNCONFIRMED", "pending")
    assert int(answer.headers["Retry-After"]) >= 1
    assert "cannot be reached" in answer.json["outbox"]["cause"]


async def test_a_throttled_write_gets_429(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.5)
    brain.inject(Fault.reply(429, {"error": "Rate limit exceeded"}, headers={"Retry-After": "30"}))
    await rig.post()
    await rig.until(lambda entries: entries and entries[0].state is State.PENDING)

    answer = await rig.post()

    assert_error(answer, 429, "WRITE_UNCONFIRMED", "pending")
    assert 5 < int(answer.headers["Retry-After"]) <= 30


async def test_a_write_that_cannot_be_recorded_gets_503_and_is_not_sent(rig, brain):
    rig.settings.outbox.unlink()
    answer = await rig.post()

    assert_error(answer, 503, "OUTBOX_UNAVAILABLE")
    assert int(answer.headers["Retry-After"]) >= 1
    assert brain.requests == []


async def test_a_refusal_stands_though_its_body_cannot_be_kept(rig):
    rig.settings.outbox.unlink()
    assert_error(await rig.post("no/slash"), 400, "VALIDATION_ERROR")


async def test_a_write_without_a_namespace_is_confirmed_with_a_warning(rig):
    assert "?namespace=" in (await rig.post(namespace=None)).headers["Outbox-Warning"]
    assert "Outbox-Warning" not in (await rig.post()).headers


async def test_a_foreign_host_gets_403(rig):
    assert_error(await rig.post(headers={"Host": "rebound.example"}), 403, "HOST_NOT_ALLOWED")


async def test_a_request_that_cannot_be_passed_through_gets_502(rig, brain):
    await brain.stop()
    answer = await rig.request("GET", "/health")

    assert_error(answer, 502, "UPSTREAM_UNAVAILABLE")
    assert "connection refused" in answer.json["error"]


async def test_a_proxy_that_is_its_own_upstream_says_so(idle_rig):
    # Bound but not listening, which keeps the port from others and lets the proxy have it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        own = Endpoint(*reserved.getsockname())
        rig = await idle_rig.start(listen=own, upstream=parse_address(f"http://{own}"))

    async with asyncio.timeout(rig.settings.policy.deadline - 1):
        assert_error(await rig.request("GET", "/health"), 508, "PROXY_LOOP")
        assert_error(await rig.post(), 508, "PROXY_LOOP", "pending")
    assert len(await rig.entries()) == 1


async def test_a_write_that_is_refused_for_its_size_keeps_its_key_and_namespace(rig):
    long = "x" * 200_000
    packed = gzip.compress(json.dumps(narration("/packed", long)).encode())

    await rig.post("/rest", long)
    await rig.request("POST", "/api/memories", json=narration("/in-body", long, namespace="b"))
    await rig.request("POST", TARGET, data=packed, headers={**JSON, "Content-Encoding": "gzip"})
    await send(rig, remember("/mcp", long, namespace="m"))

    entries = await rig.entries()
    assert all("PAYLOAD_TOO_LARGE" in each.cause for each in entries)
    assert {each.key: each.namespace for each in entries} == {
        "/rest": "h3",
        "/in-body": "b",
        "/packed": "h3",
        "/mcp": "m",
    }
