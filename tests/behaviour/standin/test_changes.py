"""What of PUT, DELETE and `forget` takes a hand on the store or the server, and so is no contract test."""

import json

import pytest

from proxy.testing import Fault, Grant
from tests.behaviour.mcp.calls import HEADERS, output, remember, tool_call

LONG_AGO = "2020-01-01T00:00:00.000Z"


def tombstones(brain):
    lines = [
        json.loads(line) for file in brain.root.rglob("*.jsonl") for line in file.read_text().splitlines()
    ]
    return [line for line in lines if line["action"] == "tombstone"]


@pytest.mark.parametrize("generation", ["august", "november"])
async def test_filters_still_serve_a_record_deleted_in_a_later_month(serve, generation):
    brain, client = await serve(generation=generation)
    old = brain.seed("demo", "/k", "text", timestamp=LONG_AGO)["id"]
    other = await client.write("/other")

    assert (await client.call("DELETE", f"/api/memories/{old}")).status == 204

    assert [
        (each["id"], each["key"], each["domain"], each["embedding_text"]) for each in tombstones(brain)
    ] == [(old, "/unknown", "raw_note", "")]
    assert ((await client.by_id(old)).status, await client.ids()) == (404, {other})
    assert await client.ids(prefix="/k") == await client.ids(prefix="/k", domain="event") == {old}
    assert await client.ids(domain="event") == {old, other}
    assert (await client.call("GET", "/api/memories/key/k")).json["id"] == old


@pytest.mark.parametrize(("generation", "again", "count"), [("august", 204, 2), ("november", 404, 1)])
async def test_only_november_lists_a_folder_that_a_tombstone_opened(serve, generation, again, count):
    brain, client = await serve(generation=generation)
    path = f"/api/memories/{brain.seed('demo', '/k', 'text', timestamp=LONG_AGO)['id']}"

    assert [(await client.call("DELETE", path)).status for _ in range(2)] == [204, again]
    assert len(tombstones(brain)) == count


@pytest.mark.parametrize("validity", [{"valid_until": LONG_AGO}, {"valid_from": "2999-01-01T00:00:00Z"}])
async def test_november_deletes_a_hidden_record_but_does_not_replace_it(serve, validity):
    brain, client = await serve(generation="november")
    path = f"/api/memories/{await client.write(**validity)}"

    assert ((await client.call("PUT", path, {"content": "v2"})).status, tombstones(brain)) == (404, [])
    assert ((await client.call("DELETE", path)).status, await client.ids(historical="true")) == (204, set())


async def test_novembers_put_drops_the_validity(serve):
    brain, client = await serve(generation="november")
    old = await client.write(valid_until="2999-01-01T00:00:00Z")
    await client.call("PUT", f"/api/memories/{old}", {"content": "v2"})

    assert [(each["content"], "valid_until" in each) for each in brain.records("demo")] == [("v2", False)]


@pytest.mark.parametrize(("more", "status", "left"), [({}, 500, 0), ({"attributes": {}}, 200, 1)])
async def test_with_node_api_a_put_needs_attributes_where_no_record_has_any(serve, more, status, left):
    brain, client = await serve()
    brain.node_api = True
    old = await client.write()
    assert (await client.by_id(old)).json["attributes"] == []

    reply = await client.call("PUT", f"/api/memories/{old}", {"content": "v2", **more})

    assert (reply.status, len(brain.records("demo"))) == (status, left)


@pytest.mark.parametrize("generation", ["august", "november"])
async def test_half_a_put_leaves_no_record_and_no_reply(serve, generation):
    brain, client = await serve(generation=generation)
    path = f"/api/memories/{await client.write()}"
    brain.inject(Fault.half_put(), on="put")

    # aiohttp itself repeats a PUT whose connection drops.
    repeat = await client.call("PUT", path, {"content": "v2"})

    assert [seen.status for seen in brain.requests[1:]] == [None, repeat.status] == [None, 404]
    assert (brain.records("demo"), len(tombstones(brain))) == ([], 1)


async def test_half_a_put_can_end_in_an_error_that_would_mean_nothing_was_written(serve):
    brain, client = await serve(generation="november")
    path = f"/api/memories/{await client.write()}"
    brain.inject(Fault.half_put(Fault.reply(503, {"code": "SERIALIZER_LOCKED"})), on="put")

    assert (await client.call("PUT", path, {"content": "v2"})).outcome == (503, "SERIALIZER_LOCKED")
    assert brain.records("demo") == []


@pytest.mark.parametrize(
    ("grant", "code"),
    [
        (Grant(namespaces=["other"]), "NAMESPACE_SCOPE"),
        (Grant(role="analyst"), "ROLE"),
        (Grant(write=False), "TABLE_GRANT"),
    ],
)
async def test_novembers_tools_say_why_they_refuse_a_credential(serve, grant, code):
    brain, client = await serve(generation="november", api_keys={"key": grant})
    client.api_key = "key"
    record = brain.seed("demo", "/k", "text")
    calls = [remember(namespace="demo"), tool_call("forget", {"id": record["id"], "namespace": "demo"}, 2)]

    replies = (await client.send("POST", "/mcp", json.dumps(calls).encode(), HEADERS)).json

    assert [(each["result"]["isError"], output(each)["code"]) for each in replies] == [(True, code)] * 2
    assert (await client.call("DELETE", f"/api/memories/{record['id']}")).status == 403
    assert brain.records("demo") == [record]
