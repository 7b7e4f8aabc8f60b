"""The August stand-in against exchanges recorded from the real server."""

import json
import re
from pathlib import Path

import pytest

from proxy.testing import StandIn
from tests.contract.client import Client

RECORDING = Path(__file__).resolve().parents[3] / "shared" / "duckbrain-recorded.json"


def body_of(request):
    if "json" in request:
        return json.dumps(request["json"]).encode()
    if repeat := request.get("text_repeat"):
        return (repeat["before"] + repeat["unit"] * repeat["count"] + repeat["after"]).encode()
    return request["text"].encode() if "text" in request else None


def comparable(body, exchange):
    """A body without what differs from run to run."""
    if not isinstance(body, dict):
        return body
    body = {name: "varies" if name in ("timestamp", "author") else value for name, value in body.items()}
    if exchange.get("error_text_varies"):
        body["error"] = "varies"
    if "result" in body:
        [content] = body["result"]["content"]
        output = json.loads(content["text"])
        output |= {"id": len(output["id"]), "partition": re.sub(r"\d", "0", output["partition"])}
        body["result"] = body["result"] | {"content": [content | {"text": comparable(output, {})}]}
    if "items" in body:
        items = sorted((comparable(item, {}) for item in body["items"]), key=lambda item: item["id"])
        body["items"] = len(items) if exchange.get("items_arbitrary_subset") else items
    return body


async def test_the_august_stand_in_answers_as_the_real_server_did(tmp_path):
    if not RECORDING.exists():
        pytest.skip(f"the recording is kept outside the repository, and {RECORDING} is absent")
    exchanges = json.loads(RECORDING.read_text())["exchanges"]
    assert exchanges
    captured, our_ids = {}, {}

    async with StandIn(tmp_path, generation="august") as brain, Client(brain.url) as client:
        for exchange in exchanges:
            request, recorded = exchange["request"], exchange["response"]
            target = request["path"].format(**captured)
            reply = await client.send(request["method"], target, body_of(request), request["headers"])

            assert reply.status == recorded["status"], exchange["name"]
            assert {name: reply.headers.get(name) for name in recorded["headers"]} == recorded["headers"]
            if reply.status == 201:
                our_ids[recorded["json"]["id"]] = reply.json["id"]
            captured |= {name: reply.json[member] for name, member in exchange.get("capture", {}).items()}

            expected = json.dumps(recorded["json"])
            for theirs, ours in our_ids.items():
                expected = expected.replace(theirs, ours)
            answered = reply.json if reply.body else None
            assert comparable(answered, exchange) == comparable(json.loads(expected), exchange), exchange[
                "name"
            ]
