"""What a POST's reply says about whether it wrote."""

import asyncio
import gzip
import json
import uuid
import zlib

import pytest

from tests.contract.client import memory

BODY = json.dumps(memory(content="café"), ensure_ascii=False)
MAX_BODY = 102_400


def body_of_size(size):
    empty = json.dumps(memory(content=""))
    return json.dumps(memory(content="x" * (size - len(empty)))).encode()


async def test_a_write_is_answered_with_a_fresh_id_and_an_echo(duckbrain):
    sent = memory("/tick/4", attributes={"tick": 4}, id=str(uuid.uuid4()), unknown="ignored")
    reply = await duckbrain.post(sent)

    assert reply.status == 201
    assert str(uuid.UUID(reply.json["id"])) != sent["id"]
    echo = memory("/tick/4", attributes={"tick": 4}, isTombstone=False, action="add")
    assert echo.items() <= reply.json.items()
    assert reply.json.get("namespace") == (duckbrain.namespace if duckbrain.november else None)


async def test_the_same_write_twice_makes_two_records_despite_an_idempotency_key(duckbrain):
    replies = [await duckbrain.post(memory(), headers={"Idempotency-Key": "once"}) for _ in range(2)]

    assert await duckbrain.ids() == {reply.json["id"] for reply in replies}
    assert len(await duckbrain.ids()) == 2


async def test_if_none_match_does_not_stop_a_write(duckbrain):
    await duckbrain.write()

    assert (await duckbrain.post(memory(), headers={"If-None-Match": "*"})).status == 201


async def test_concurrent_writes_to_one_key_all_survive(duckbrain):
    ids = await asyncio.gather(*(duckbrain.write(content=f"version {n}") for n in range(4)))

    assert sorted(await duckbrain.ids(prefix="/k")) == sorted(ids)


@pytest.mark.parametrize("path", ["/api/memories/", "/api/memories//", "/API/Memories"])
async def test_other_spellings_of_the_route_write(duckbrain, path):
    reply = await duckbrain.call("POST", path, memory())

    assert await duckbrain.ids() == {reply.json["id"]}


@pytest.mark.parametrize(
    "path",
    [
        "//api/memories",
        "/api//memories",
        "/api/%6demories",
        "/api/memories;x",
        "/api/./memories",
        "/api/memories///",
    ],
)
async def test_near_misses_of_the_route_do_not(duckbrain, path):
    assert (await duckbrain.call("POST", path, memory())).outcome == (404, "ROUTE_NOT_FOUND")


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(gzip.compress(BODY.encode()), {"Content-Encoding": "gzip"}, id="gzip"),
        pytest.param(zlib.compress(BODY.encode()), {"Content-Encoding": "deflate"}, id="deflate"),
        pytest.param(BODY.encode("utf-8-sig"), {}, id="bom"),
        pytest.param(
            BODY.encode("utf-16"), {"Content-Type": "application/json; charset=utf-16"}, id="utf-16"
        ),
        pytest.param(
            BODY.encode("utf-16be"), {"Content-Type": "application/json; charset=utf-16"}, id="no-bom"
        ),
        pytest.param(BODY.encode(), {"Content-Type": 'Application/JSON; Charset="UTF-8"'}, id="mixed-case"),
        pytest.param(b'{"content":"first",' + BODY.encode()[1:], {}, id="member-twice"),
    ],
)
async def test_encodings_that_are_accepted(duckbrain, body, headers):
    reply = await duckbrain.post(body, headers=headers)

    assert (await duckbrain.by_id(reply.json["id"])).json["content"] == "café"


async def test_invalid_utf8_is_replaced(duckbrain):
    reply = await duckbrain.post(BODY.encode("latin-1"))

    assert (await duckbrain.by_id(reply.json["id"])).json["content"] == "caf\ufffd"


async def test_a_body_of_exactly_the_limit_is_accepted(duckbrain):
    assert (await duckbrain.post(body_of_size(MAX_BODY))).status == 201


@pytest.mark.parametrize("attributes", [None, "", 0, False])
async def test_falsy_attributes_mean_none(duckbrain, attributes):
    assert (await duckbrain.post(memory(attributes=attributes))).json["attributes"] == {}


async def test_numbers_become_doubles(duckbrain):
    attributes = b'{"a":1.0,"b":9007199254740993,"c":1e400}'
    body = b'{"key":"/k","domain":"event","content":"text","attributes":%b}' % attributes

    assert b'{"a":1,"b":9007199254740992,"c":null}' in (await duckbrain.post(body)).body


INVALID = (400, "VALIDATION_ERROR")
NOT_JSON = (400, "INVALID_JSON")
INTERNAL = (500, "INTERNAL_ERROR")
UNCODED = (500, None)
GZIP = {"Content-Encoding": "gzip"}

REFUSALS = {
    "no content": ({"key": "/k", "domain": "event"}, {}, INVALID, INVALID),
    "empty content": (memory(content=""), {}, INVALID, INVALID),
    "unknown domain": (memory(domain="Event"), {}, INVALID, INVALID),
    "empty body": (b"", {}, INVALID, INVALID),
    "array": ([], {}, INVALID, INVALID),
    "broken JSON": (b'{"key":', {}, NOT_JSON, NOT_JSON),
    "scalar": (b'"text"', {}, NOT_JSON, NOT_JSON),
    "NaN": (memory(attributes={"n": float("nan")}), {}, NOT_JSON, NOT_JSON),
    "key without a slash": (memory("k"), {}, UNCODED, INVALID),
    "key is a number": (memory(5), {}, UNCODED, INTERNAL),
    "content is a number": (memory(content=5), {}, UNCODED, INVALID),
    "no content type": (memory(), {"Content-Type": None}, INTERNAL, NOT_JSON),
    "a +json type": (memory(), {"Content-Type": "application/ld+json"}, INTERNAL, NOT_JSON),
    "latin1": (memory(), {"Content-Type": "application/json; charset=latin1"}, INTERNAL, INTERNAL),
    "too large": (body_of_size(MAX_BODY + 1), {}, INTERNAL, INTERNAL),
    "too large once inflated": (gzip.compress(body_of_size(MAX_BODY + 1)), GZIP, INTERNAL, INTERNAL),
    "corrupt gzip": (b"not gzip", GZIP, INTERNAL, INTERNAL),
    "zstd": (memory(), {"Content-Encoding": "zstd"}, INTERNAL, INTERNAL),
}


@pytest.mark.parametrize(("body", "headers", "august", "november"), REFUSALS.values(), ids=REFUSALS)
async def test_a_refused_write_stores_nothing(duckbrain, body, headers, august, november):
    reply = await duckbrain.post(body, headers=headers)

    assert reply.outcome == (november if duckbrain.november else august)
    assert "does not exist" in (await duckbrain.listing()).json["error"]


async def test_permanent_500s_are_told_apart_by_their_opening_words(duckbrain):
    if duckbrain.november:
        refused = {"Invalid input:": memory(valid_until="2030-01-01T00:00:00+00:00")}
    else:
        refused = {"Invalid input:": memory(attributes=[]), "Memory validation failed:": memory("k")}

    for opening, body in refused.items():
        reply = await duckbrain.post(body)
        assert reply.outcome == UNCODED
        assert reply.json["error"].startswith(opening)


@pytest.mark.parametrize("content", ["  ", "N/A", " null "])
async def test_only_november_refuses_placeholder_content(duckbrain, content):
    assert (await duckbrain.post(memory(content=content))).status == (400 if duckbrain.november else 201)


async def test_a_namespace_given_twice_is_a_500(duckbrain):
    target = f"/api/memories?namespace={duckbrain.namespace}&namespace={duckbrain.namespace}"
    reply = await duckbrain.send("POST", target, BODY.encode(), {"Content-Type": "application/json"})

    assert reply.outcome == UNCODED


async def test_the_namespace_in_the_query_beats_the_one_in_the_body(duckbrain):
    record_id = await duckbrain.write(namespace=f"{duckbrain.namespace}-body")

    assert await duckbrain.ids() == {record_id}


async def test_without_one_in_the_query_only_november_reads_the_body_and_says_so(duckbrain):
    reply = await duckbrain.post(
        memory(f"/{duckbrain.namespace}", namespace=duckbrain.namespace), namespace=None
    )
    landed = reply.json.get("namespace", "default")

    assert landed == (duckbrain.namespace if duckbrain.november else "default")
    assert (await duckbrain.by_id(reply.json["id"], namespace=landed)).status == 200


async def test_put_replaces_a_record_with_one_of_a_new_id(duckbrain):
    old = await duckbrain.write()
    reply = await duckbrain.call("PUT", f"/api/memories/{old}", {"content": "changed"})

    assert (await duckbrain.by_id(old)).status == 404
    assert [(item["id"], item["content"]) for item in await duckbrain.items()] == [
        (reply.json["id"], "changed")
    ]
