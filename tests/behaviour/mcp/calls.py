"""MCP messages, and a way to send them through the proxy."""

import json

HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


def tool_call(name, arguments, call_id=1):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": call_id, "method": "tools/call", "params": params}


def remember(key="/k", text="a memory", *, call_id=1, namespace="h3", **more):
    arguments = {"key": key, "domain": "event", "embedding_text": text, "attributes": {}, **more}
    return tool_call("remember", arguments | ({} if namespace is None else {"namespace": namespace}), call_id)


async def send(rig, message, *, target="/mcp", headers=None):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    return await rig.request("POST", target, data=body, headers=HEADERS | (headers or {}))


def output(response):
    return json.loads(response["result"]["content"][0]["text"])


def stored(answer, call_id=1):
    """The record's id, from an answer that must be a success."""
    assert (answer.status, answer.headers["Outbox-State"], answer.json["id"]) == (200, "confirmed", call_id)
    assert "isError" not in answer.json["result"]
    assert output(answer.json)["success"] is True
    return output(answer.json)["id"]


def failed(answer, call_id=1):
    """The tool's output, from an answer that must be a tool error."""
    assert (answer.status, answer.json["id"], answer.json["result"]["isError"]) == (200, call_id, True)
    assert output(answer.json)["success"] is False
    return output(answer.json)


def sends(brain):
    return [seen for seen in brain.requests if seen.is_remember]


def everywhere(brain):
    """The texts in each namespace that has any."""
    names = sorted(folder.name for folder in brain.root.iterdir())
    texts = {name: [record["embedding_text"] for record in brain.records(name)] for name in names}
    return {name: each for name, each in texts.items() if each}


def tool_reply(text, **result):
    content = [{"type": "text", "text": text if isinstance(text, str) else json.dumps(text)}]
    return {"jsonrpc": "2.0", "id": 1, "result": {"content": content, **result}}


def request(method, call_id=1, **params):
    return {"jsonrpc": "2.0", "id": call_id, "method": method, "params": params}


def initialize(version="2025-11-25", call_id=1):
    client = {"name": "a test", "version": "1"}
    return request("initialize", call_id, protocolVersion=version, capabilities={}, clientInfo=client)


def tool_names(response):
    return [tool["name"] for tool in response["result"]["tools"]]


def refusal(response):
    """What a tool error says."""
    assert response["result"]["isError"] is True
    return output(response)["error"]
