"""What the reply to a `remember` means."""

import json

import pytest

from proxy.duckbrain.parsed import parse_remember, ruling_on_remember
from proxy.duckbrain.replies import Meaning, Reply
from tests.behaviour.mcp.calls import HEADERS, remember, tool_reply

WRITE = parse_remember("/mcp", HEADERS.items(), json.dumps(remember()).encode(), max_body=102_400)
SUCCESS = {"success": True, "id": "m"}


def failure(error="no", **more):
    return tool_reply({"success": False, "error": error, **more})


def rpc_error(code, message="no"):
    return {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}}


def rule(body, status=200):
    return ruling_on_remember(Reply(status, (), json.dumps(body).encode()), WRITE)


@pytest.mark.parametrize(
    ("body", "meaning"),
    [
        (tool_reply(SUCCESS), Meaning.ACCEPTED),
        (tool_reply(SUCCESS, isError=True), Meaning.UNKNOWN),
        (tool_reply({"success": True}), Meaning.UNKNOWN),
        ({"id": "the id of the call, not of a record"}, Meaning.UNKNOWN),
        ({"jsonrpc": "2.0", "id": 1, "result": {"content": [None]}}, Meaning.UNKNOWN),
        (None, Meaning.UNKNOWN),
        (tool_reply("Error: anything"), Meaning.UNKNOWN),
        (tool_reply("MCP error -32602: Input validation error", isError=True), Meaning.REFUSED),
        (failure("Memory validation failed: key"), Meaning.REFUSED),
        (failure("Invalid input: date"), Meaning.REFUSED),
        (failure("ENOSPC: no space left on device"), Meaning.UNKNOWN),
        (failure(code="NAMESPACE_NOT_FOUND"), Meaning.REFUSED),
        (failure(code="FORBIDDEN"), Meaning.REFUSED),
        (failure(code="SERIALIZER_LOCKED"), Meaning.UNWRITTEN),
        (failure(code="SERIALIZER_FENCED"), Meaning.UNKNOWN),
        (failure(code="DURABILITY_FSYNC_FAILED"), Meaning.UNKNOWN),
        (rpc_error(-32601), Meaning.REFUSED),
        (rpc_error(-32603), Meaning.UNKNOWN),
        (rpc_error(-32603, "Server does not support task creation"), Meaning.REFUSED),
    ],
)
def test_a_200_means_what_it_holds(body, meaning):
    assert rule(body).meaning is meaning


@pytest.mark.parametrize(
    ("status", "meaning"), [(406, Meaning.REFUSED), (429, Meaning.UNWRITTEN), (500, Meaning.UNKNOWN)]
)
def test_another_status_means_what_it_does_on_rest(status, meaning):
    ruling = rule(rpc_error(-32000, "the cause"), status)

    assert (ruling.meaning, ruling.said.summary()) == (meaning, f"{status} the cause")


def test_the_pause_that_a_tool_asks_for_is_kept():
    assert rule(failure(code="SERIALIZER_QUEUE_FULL", retryAfter=3)).said.retry_after == 3


def test_the_response_is_found_among_other_events():
    data = "".join(f"data:{line}\r\n" for line in json.dumps(tool_reply(SUCCESS), indent=1).splitlines())
    stream = f': hi\r\n\r\nid: 1\r\ndata:\r\n\r\ndata: {{"jsonrpc":"2.0","method":"m"}}\r\n\r\n{data}\r\n'

    ruling = ruling_on_remember(Reply(200, (("content-type", "text/event-stream"),), stream.encode()), WRITE)

    assert (ruling.memory_id, ruling.answer.json) == ("m", tool_reply(SUCCESS))
    assert ruling.answer.headers == (("Content-Type", "application/json"),)
