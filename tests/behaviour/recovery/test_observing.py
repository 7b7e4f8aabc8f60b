"""What the proxy notes of the changes that pass through it."""

import asyncio
import gzip
import json
import shutil

import pytest

from outbox.audit import Audit
from outbox.files import OutboxError
from proxy.testing import Fault
from tests.behaviour.engine.helpers import KEY_ONE, begin_outage, contents, history
from tests.behaviour.mcp.calls import remember, send, tool_reply
from tests.behaviour.recovery.helpers import call, delete, is_delete, is_mcp, keys, lose, write

JSON = {"Content-Type": "application/json"}
DONE = tool_reply({"success": True})


@pytest.fixture
def mcp(brain):
    """The stand-in has no tools that remove, so it answers as if it had."""
    brain.inject(Fault.reply(200, DONE), on=is_mcp, times=None)


async def removed(rig, entry_id=1):
    return [event.status for event in await history(rig, entry_id) if event.action == "remove"]


async def rows(rig):
    return await rig.outbox.read(lambda queries: queries._value("SELECT count(*) FROM removals"))


async def counted(rig):
    lines = (await rig.request("GET", "/_proxy/metrics")).body.decode().splitlines()
    ours = (line for line in lines if line.startswith("duckbrain_proxy_unprotected_writes_total{"))
    return {line.split('"')[1]: float(line.split()[1]) for line in ours}


async def test_a_removal_is_on_disk_before_duckbrain_hears_of_it(rig, brain):
    [gone] = await write(rig, "/k")
    held = brain.inject(Fault.hold(), on=is_delete)
    deleting = asyncio.create_task(delete(rig, gone))
    await held.reached.wait()

    assert await removed(rig) == [None]
    held.release()
    await deleting
    assert await removed(rig) == [204]


@pytest.mark.parametrize(
    ("fault", "noted"),
    [(Fault.lost_reply, [None]), (lambda: Fault.reply(500), [500]), (lambda: Fault.reply(404), [])],
)
async def test_only_a_refusal_withdraws_a_removal(rig, brain, fault, noted):
    [gone] = await write(rig, "/k")
    brain.inject(fault(), on=is_delete)

    await delete(rig, gone)

    assert await removed(rig) == noted


async def test_a_removal_that_never_went_out_is_withdrawn(rig, brain):
    [gone] = await write(rig, "/k")
    await begin_outage(rig, brain)

    assert ((await delete(rig, gone)).status, await removed(rig)) == (502, [])


async def test_a_refused_repeat_leaves_the_first_removal(rig):
    [gone] = await write(rig, "/k")

    assert [(await delete(rig, gone)).status for _ in range(2)] == [204, 404]
    assert await removed(rig) == [204]


async def test_a_forget_with_a_bad_key_does_not_count(rig, brain):
    brain.api_keys = ["key-one"]
    [kept] = await write(rig, "/k", headers=KEY_ONE)

    answer = await rig.request("POST", "/mcp", json=call("forget", id=kept))

    assert (answer.status, await removed(rig)) == (401, [])


async def test_any_spelling_that_duckbrain_routes_is_seen(rig):
    [gone] = await write(rig, "/k")

    answer = await rig.request("DELETE", f"/API/Memories/{gone.replace('-', '%2D')}/?namespace=h3")

    assert (answer.status, await removed(rig)) == (204, [204])


@pytest.mark.parametrize("chunked", [None, True])
async def test_a_packed_batch_is_seen_and_passes_unchanged(rig, brain, mcp, chunked):
    first, second, _ = await write(rig, "/a", "/b", "/c")
    batch = [call("forget", id=first), call("recall"), 7, call("forget", id=second)]
    body = gzip.compress(json.dumps(batch).encode())

    await rig.request("POST", "/mcp", data=body, headers=JSON | {"Content-Encoding": "gzip"}, chunked=chunked)

    assert brain.requests[-1].body == body
    assert [await removed(rig, each) for each in (1, 2, 3)] == [[200], [200], []]
    assert await counted(rig) == {"mcp": 2, "put": 0, "delete": 0}


@pytest.mark.parametrize("body", [b"{", b"null", json.dumps(call("forget", id="\ud800")).encode()], ids=len)
async def test_an_odd_mcp_body_passes_unchanged(rig, brain, mcp, body):
    answer = await rig.request("POST", "/mcp", data=body, headers=JSON)

    assert (answer.status, brain.requests[-1].body) == (200, body)


async def test_a_forget_beside_a_remember_is_seen_and_only_it_counts_as_unprotected(rig, brain):
    [gone] = await write(rig, "/a")
    brain.inject(Fault.reply(200, DONE), on=lambda seen: b"forget" in seen.body)

    await send(rig, [remember(call_id=2), call("forget", id=gone)])

    assert (await removed(rig), (await rig.entry(2)).state) == ([200], "confirmed")
    assert (await counted(rig))["mcp"] == 1


async def test_changes_that_pass_through_are_counted_and_those_of_strange_records_not_recorded(rig, brain):
    theirs = brain.seed("h3", "/theirs", "text")["id"]
    brain.inject(Fault.reply(403), on="read", times=2)
    new = await rig.request("PUT", f"/api/memories/{theirs}?namespace=h3", json={"content": "new"})
    await delete(rig, new.json["id"])
    await delete(rig, *await write(rig, "/ours"))

    assert (await counted(rig), await rows(rig)) == ({"mcp": 0, "put": 1, "delete": 1}, 0)


async def test_a_removal_that_cannot_be_recorded_is_not_forwarded(rig, brain, mcp, monkeypatch):
    [ours], theirs = await write(rig, "/ours"), brain.seed("h3", "/theirs", "text")["id"]

    def fail(*_, **__):
        raise OutboxError("the disk is full")

    monkeypatch.setattr(Audit, "begin_removal", fail)
    brain.inject(Fault.reply(403), on="read", times=None)
    refused = [await delete(rig, ours), await rig.request("POST", "/mcp", json=call("forget", id=ours))]

    assert [(each.status, each.json["code"]) for each in refused] == [(503, "OUTBOX_UNAVAILABLE")] * 2
    assert not any(is_delete(seen) or is_mcp(seen) for seen in brain.requests)
    assert ((await delete(rig, theirs)).status, contents(brain)) == (204, ["about /ours"])


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("DELETE", "/api/namespaces/h3", None),
        ("POST", "/mcp", call("delete_namespace", name="h3", confirm=True)),
    ],
)
async def test_a_namespaces_deletion_covers_what_was_in_it_then(rig, brain, verify, method, target, body):
    await write(rig, "/a", "/b")
    await write(rig, "/other", namespace="two")
    brain.inject(Fault.reply(200, DONE), on=lambda seen: seen.path == target)
    await rig.request(method, target, json=body)
    await write(rig, "/later")
    for namespace in ("h3", "two"):
        shutil.rmtree(brain.root / namespace)

    report = await verify("--apply", "--force")

    assert (keys(report, "deleted"), keys(report, "restored")) == (["/a", "/b"], ["/other", "/later"])


async def test_removals_take_one_row_each_and_go_with_the_last_entry_that_they_concern(rig, mcp):
    first, _ = await write(rig, "/a", "/b")
    for _ in range(3):
        batch = [call("forget", id=first), call("delete_namespace", name="h3", confirm=True)]
        await rig.request("POST", "/mcp", json=batch)
    assert await rows(rig) == 2

    await rig.outbox.write(lambda edits: edits.delete([2]))
    assert await removed(rig) == [200, 200]
    await rig.outbox.write(lambda edits: edits.delete([1]))
    assert await rows(rig) == 0


async def test_a_removal_counts_with_its_id_in_capitals(rig, brain, verify):
    *_, gone = await write(rig, "/k", "/k")
    brain.inject(Fault.reply(200, {}), on=is_delete)
    await delete(rig, gone.upper())
    lose(brain, gone)

    report = await verify("--apply")

    assert (report["exit"], keys(report, "deleted"), len(brain.posts)) == (0, ["/k"], 2)
