"""PUT, DELETE and MCP's `forget`."""

import json
import uuid

import pytest

from tests.behaviour.mcp.calls import HEADERS, output, tool_call

NOBODY = str(uuid.UUID(int=1, version=4))


async def put(duckbrain, record_id, **body):
    return await duckbrain.call("PUT", f"/api/memories/{record_id}", body)


async def delete(duckbrain, record_id):
    return await duckbrain.call("DELETE", f"/api/memories/{record_id}")


async def forget(duckbrain, record_id, **more):
    message = tool_call("forget", {"id": record_id, "namespace": duckbrain.namespace, **more})
    return (await duckbrain.send("POST", "/mcp", json.dumps(message).encode(), HEADERS)).json


async def test_a_put_keeps_what_it_does_not_name_and_cannot_be_repeated(duckbrain):
    old = await duckbrain.write(attributes={"a": 1, "b": 2})
    reply = await put(duckbrain, old, content="", attributes={"b": 3}, key="/other", domain="person")

    expected = {"key": "/k", "domain": "event", "content": "text", "attributes": {"a": 1, "b": 3}}
    assert (expected | {"action": "update"}).items() <= reply.json.items()
    assert await duckbrain.ids() == {reply.json["id"]}
    assert (await put(duckbrain, old, content="again")).outcome == (404, "NOT_FOUND")


@pytest.mark.parametrize("body", [{}, {"content": ""}, {"content": None, "attributes": 0}])
async def test_a_put_of_nothing_changes_nothing(duckbrain, body):
    old = await duckbrain.write()

    assert (await put(duckbrain, old, **body)).outcome == (400, "VALIDATION_ERROR")
    assert await duckbrain.ids() == {old}


@pytest.mark.parametrize("content", [5, True, [], {"a": 1}])
async def test_august_removes_the_record_before_it_refuses_content_that_is_no_string(duckbrain, content):
    old = await duckbrain.write(attributes={"a": 1})
    reply = await put(duckbrain, old, content=content)

    assert (reply.status, await duckbrain.ids()) == ((400, {old}) if duckbrain.november else (500, set()))
    assert duckbrain.november or reply.json["error"].startswith("Invalid input:")


async def test_august_loses_a_date_whose_attributes_are_changed(duckbrain):
    """It reads the content as `{}`, and then refuses to write that."""
    reply = await put(duckbrain, await duckbrain.write(content="2026-08-07"), attributes={"a": 1})

    assert (reply.status, len(await duckbrain.ids())) == ((200, 1) if duckbrain.november else (500, 0))


async def test_a_put_of_content_alone_is_lost_exactly_where_attributes_are_served_as_a_list(duckbrain):
    old = await duckbrain.write()
    as_list = (await duckbrain.by_id(old)).json["attributes"] == []
    reply = await put(duckbrain, old, content="v2")

    assert (reply.status, len(await duckbrain.ids())) == ((500, 0) if as_list else (200, 1))


async def test_august_spreads_a_puts_attributes_that_are_no_object_and_november_drops_them(duckbrain):
    reply = await put(duckbrain, await duckbrain.write(attributes={"a": 1}), attributes=["x"])

    assert reply.json["attributes"] == ({"a": 1} if duckbrain.november else {"a": 1, "0": "x"})


async def test_a_put_of_a_lone_surrogate_succeeds_and_cannot_be_read(duckbrain):
    other = await duckbrain.write("/other", attributes={"a": 1})
    reply = await put(duckbrain, await duckbrain.write(attributes={"a": 1}), content="\ud83d")

    assert (reply.status, await duckbrain.ids()) == (200, {other} if duckbrain.november else set())


async def test_a_missing_namespace_is_a_404_except_to_augusts_put(duckbrain):
    assert (await delete(duckbrain, NOBODY)).outcome == (404, "NOT_FOUND")
    assert (await put(duckbrain, NOBODY, content="v2")).status == (404 if duckbrain.november else 500)


async def test_an_id_that_is_no_uuid_is_a_500_to_delete_and_a_404_to_put(duckbrain):
    await duckbrain.write()
    reply = await delete(duckbrain, "nonsense")

    assert (reply.outcome, reply.json["error"]) == ((500, None), "Invalid input: Invalid UUID")
    assert (await put(duckbrain, "nonsense", content="v2")).status == 404


async def test_only_august_takes_an_id_in_capitals(duckbrain):
    shouted = (await duckbrain.write()).upper()
    statuses = [(await duckbrain.by_id(shouted)).status, (await delete(duckbrain, shouted)).status]

    assert (statuses, len(await duckbrain.ids())) == (
        ([404, 404], 1) if duckbrain.november else ([200, 204], 0)
    )


async def test_forget_deletes_once_and_only_november_flags_the_repeat(duckbrain):
    kept, gone = await duckbrain.write("/kept"), await duckbrain.write()
    first, second = await forget(duckbrain, gone), await forget(duckbrain, gone)

    assert output(first) == {"success": True, "id": gone, "tombstoned": True}
    assert output(second) == {"success": False, "error": f"Memory '{gone}' not found"}
    assert second["result"].get("isError", False) == duckbrain.november
    assert await duckbrain.ids() == {kept}


@pytest.mark.parametrize("reason", [None, "obsolete"])
async def test_on_august_a_reason_becomes_an_attribute_of_the_other_records(duckbrain, reason):
    kept, gone = [await duckbrain.write(attributes={"a": 1}) for _ in range(2)]
    await forget(duckbrain, gone, **({"reason": reason} if reason else {}))

    shown = "tombstone_reason" in (await duckbrain.by_id(kept)).json["attributes"]
    assert shown == (bool(reason) and not duckbrain.november)


async def test_forget_looks_only_where_it_is_told_to(duckbrain):
    assert output(await forget(duckbrain, NOBODY))["error"] == f"Namespace '{duckbrain.namespace}' not found"
    record_id = await duckbrain.write()
    await duckbrain.write(domain="person")
    said = [output(await forget(duckbrain, record_id, domain=each)) for each in ("diary", "person", "event")]

    assert [each.get("error") for each in said] == [
        "No partitions found in namespace",
        f"Memory '{record_id}' not found",
        None,
    ]


@pytest.mark.parametrize("arguments", [{"record_id": "nonsense"}, {"record_id": NOBODY, "reason": 5}])
async def test_arguments_that_do_not_fit_never_reach_forget(duckbrain, arguments):
    result = (await forget(duckbrain, **arguments))["result"]

    assert (result["isError"], result["content"][0]["text"][:17]) == (True, "MCP error -32602:")
