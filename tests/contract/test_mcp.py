"""MCP over HTTP, as far as the proxy relies on it."""

import json

import pytest

from tests.behaviour.mcp.calls import HEADERS, output, remember


async def call(duckbrain, message, target="/mcp", **headers):
    return await duckbrain.send("POST", target, json.dumps(message).encode(), HEADERS | headers)


@pytest.mark.parametrize(("target", "status"), [("/MCP", 200), ("/mcp/", 200), ("/mcp//", 404)])
async def test_the_route_forgives_case_and_one_slash(duckbrain, target, status):
    assert (await call(duckbrain, remember(namespace=duckbrain.namespace), target)).status == status


async def test_what_is_remembered_is_served_by_rest(duckbrain):
    said = output((await call(duckbrain, remember(namespace=duckbrain.namespace))).json)

    assert (await duckbrain.by_id(said["id"])).json["content"] == "a memory"
    assert ("namespace" in said) == duckbrain.november


async def test_without_a_namespace_it_writes_to_the_active_one(duckbrain):
    await duckbrain.call("POST", "/api/namespaces", {"name": duckbrain.namespace, "setDefault": True})
    try:
        said = output((await call(duckbrain, remember(namespace=None))).json)
        listed = (await duckbrain.call("GET", "/api/namespaces")).json
    finally:
        await duckbrain.call("POST", "/api/namespaces", {"name": "default"})
        await duckbrain.call("POST", "/api/namespaces/switch", {"name": "default"})

    assert await duckbrain.ids() == {said["id"]}
    assert listed["currentNamespace"] == duckbrain.namespace
    assert duckbrain.namespace in [each["name"] for each in listed["namespaces"]]


async def test_a_tools_failure_is_a_200_which_only_november_flags(duckbrain):
    reply = await call(duckbrain, remember("no slash", namespace=duckbrain.namespace))

    assert (reply.status, reply.json["result"].get("isError", False)) == (200, duckbrain.november)
    assert output(reply.json)["error"].startswith("Memory validation failed:")


async def test_arguments_that_do_not_fit_the_schema_never_reach_the_tool(duckbrain):
    result = (await call(duckbrain, remember(domain="diary", namespace=duckbrain.namespace))).json["result"]

    assert (result["isError"], result["content"][0]["text"][:17]) == (True, "MCP error -32602:")


async def test_only_august_takes_empty_text(duckbrain):
    reply = await call(duckbrain, remember(text="", namespace=duckbrain.namespace))

    assert output(reply.json)["success"] is not duckbrain.november


async def test_a_call_without_an_id_gets_202_and_stores_nothing(duckbrain):
    first = await duckbrain.write()
    message = remember(namespace=duckbrain.namespace)
    del message["id"]

    assert ((await call(duckbrain, message)).status, await duckbrain.ids()) == (202, {first})


async def test_a_batch_runs_and_a_lone_response_comes_bare(duckbrain):
    batch = [remember(call_id=each, namespace=duckbrain.namespace) for each in (1, 2)]

    assert [each["id"] for each in (await call(duckbrain, batch)).json] == [1, 2]
    assert (await call(duckbrain, batch[:1])).json["id"] == 1
    assert (await call(duckbrain, [batch])).status == 400
    assert (await call(duckbrain, batch, Accept="*/*")).status == 406
