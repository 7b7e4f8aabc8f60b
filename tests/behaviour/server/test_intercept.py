"""Which requests are writes, and what of them reaches DuckBrain and the disk."""

import gzip
import json
import zlib

import pytest

from outbox.entry import State
from tests import wire
from tests.harness import narration

TEXT = json.dumps(narration(content="naïve 🦆"), ensure_ascii=False, indent=3)


@pytest.mark.parametrize(
    ("target", "sent"),
    [
        ("/api/memories/?namespace=h3", None),
        ("/API/Memories//?namespace=h%33&x=%7E", None),
        ("http://localhost/api/memories?namespace=h%33", "/api/memories?namespace=h%33"),
        ("/api/memories?namespace=h3#part", "/api/memories?namespace=h3"),
    ],
)
async def test_every_target_that_duckbrain_takes_for_a_write_is_intercepted(rig, brain, target, sent):
    answer = await wire.exchange(rig.url, wire.write_request(target=target))

    assert (answer.status, answer.values("outbox-state")) == (201, ["confirmed"])
    assert [post.target for post in brain.posts] == [sent or target]


async def test_every_other_request_is_passed_through_unrecorded(rig, brain):
    near_misses = (
        "//api/memories /api//memories /api/%6demories /api/memories;x /api/./memories /api/memories/1"
    )
    others = [("POST", target) for target in near_misses.split()] + [
        ("PUT", "/api/memories"),
        ("POST", "/mcp//"),
    ]
    for method, target in others:
        answer = await rig.request(method, target, json=narration())
        assert (answer.status, answer.headers.get("Outbox-Id")) == (404, None)

    assert [(seen.method, seen.target) for seen in brain.requests] == others
    assert await rig.entries() == []


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (gzip.compress(TEXT.encode()), {"Content-Encoding": "gzip"}),
        (zlib.compress(TEXT.encode()), {"Content-Encoding": "deflate"}),
        (TEXT.encode("utf-8-sig"), {"Content-Type": "Application/JSON"}),
        (TEXT.encode("utf-16"), {"Content-Type": "application/json; charset=utf-16"}),
        (TEXT.encode()[:-1] + b', "attributes": {"n": 123456789012345678901234567890, "x": 1.0}}', {}),
        (TEXT.encode()[:-1] + b', "unknown": "\\ud800 \xff", "domain": "event"}', {}),
    ],
    ids=["gzip", "deflate", "bom", "utf-16", "numbers", "unknown field"],
)
async def test_the_body_goes_upstream_byte_for_byte(rig, brain, body, headers):
    headers = {"Content-Type": "application/json", **headers}
    answer = await rig.request("POST", "/api/memories?namespace=h3", data=body, headers=headers)

    assert (answer.status, answer.json["content"]) == (201, "naïve 🦆")
    [post] = brain.posts
    assert post.body == body
    assert {name: post.headers[name] for name in headers} == headers


async def test_a_chunked_body_is_taken_whole(rig, brain):
    async def pieces():
        for byte in TEXT.encode():
            yield bytes([byte])

    headers = {"Content-Type": "application/json"}
    answer = await rig.request("POST", "/api/memories", data=pieces(), headers=headers, expect100=True)

    assert (answer.status, brain.posts[0].body) == (201, TEXT.encode())


async def test_an_offer_to_upgrade_does_not_lose_the_body(rig):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA")
    assert (await wire.exchange(rig.url, wire.write_request(*offer))).status == 201


@pytest.mark.parametrize("length", [1, 100_000])
async def test_a_caller_that_sends_and_hangs_up_at_once_has_its_write_land(rig, brain, length):
    for tick in range(10):
        async with wire.connected(rig.url, wire.write_request(key=f"/tick/{tick}", content="x" * length)):
            pass

    await rig.until(lambda entries: [entry.state for entry in entries] == [State.CONFIRMED] * 10)
    assert len(brain.records("h3")) == 10


async def test_a_caller_that_hangs_up_halfway_has_nothing_sent(rig, brain):
    async with wire.connected(rig.url, wire.write_request(key="/half")[:-1]):
        pass
    await rig.post("/whole")

    assert [entry.key for entry in await rig.entries()] == ["/whole"]
    assert len(brain.posts) == 1


async def test_credentials_reach_duckbrain_and_no_file(rig, brain):
    secrets = {"X-API-Key": "secret-key", "Authorization": "Bearer secret-token"}
    headers = {**secrets, "Cookie": "id=secret-cookie", "Idempotency-Key": "secret-idempotency"}
    assert (await rig.post(content="plain-content", headers=headers)).status == 201
    assert (await rig.post("refused", headers=headers)).status == 400

    for seen in brain.requests:
        assert {name: seen.headers[name] for name in secrets} == secrets
    on_disk = b"".join(file.read_bytes() for file in rig.settings.outbox.parent.iterdir())
    assert b"plain-content" in on_disk
    assert b"secret-" not in on_disk
