"""The guard refuses the write that would make its namespace unreadable, and no other."""

import asyncio
import json
import time
from functools import partial

import pytest

import duckbrain_proxy
from outbox.edits import Edits
from outbox.entry import State
from proxy.duckbrain import damage
from proxy.duckbrain.files import partition_of
from proxy.engine import actions, guard
from proxy.reconcile.backfill import NotRecorded, Sender
from proxy.testing import Fault
from tests.behaviour.engine.helpers import begin_outage, contents, eventually, november, reads, waiting_caller
from tests.behaviour.mcp.calls import failed, remember, send, stored, tool_call
from tests.behaviour.recovery.helpers import lose
from tests.harness import Caller, narration

UPPER, LOWER = {"Owner": "ann"}, {"owner": "bob"}


@pytest.fixture
def direct(session, brain):
    return Caller(session, brain.url)


async def show_store(rig, brain):
    """As a check would."""
    for name, value in (("store", str(brain.root)), ("is_november", False)):
        await rig.outbox.write(partial(Edits.keep_setting, name=name, value=value))


@pytest.fixture(params=["by a read", "from the store"])
async def either(request, rig, brain):
    if request.param == "from the store":
        await show_store(rig, brain)
    return rig


@pytest.fixture
def soon_stale(monkeypatch):
    monkeypatch.setattr(guard, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(guard, "_SHARE_OF_TIME", float("inf"))


def refused(answer):
    assert (answer.status, answer.json["code"]) == (400, "VALIDATION_ERROR")
    return answer.json["error"]


def write_files(brain, count, attributes):
    """One record in each of so many files."""
    folder = brain.root / "h3" / "event" / "2026-01"
    folder.mkdir(parents=True)
    (brain.root / "h3" / "manifest.json").write_text('{"partitions": ["event/2026-01/"]}')
    ids = [f"39ff207a-0fe8-452f-86cc-{number:012}" for number in range(count)]
    for number, memory_id in enumerate(ids):
        row = {
            "id": memory_id,
            "key": f"/{number}",
            "domain": "event",
            "timestamp": "2026-01-02T03:04:05.678Z",
        }
        row |= {"author": "a@b.c", "action": "add", "embedding_text": "old", "attributes": attributes}
        (folder / f"{number + 1:04}.jsonl").write_text(json.dumps(row) + "\n")
    return ids


async def test_a_name_in_another_case_is_refused_and_its_body_kept(either, brain):
    await either.post("/1", attributes={"in": [UPPER]})
    answer = await either.post("/2", attributes={"in": [LOWER]})

    assert "'owner', which differs only in case from the member 'Owner'. Spell" in refused(answer)
    assert ((await either.entry(2)).state, (await either.entry(2)).key) == (State.REJECTED, "/2")
    assert b"bob" in (await either.outbox.read(lambda queries: queries.request(2))).body
    assert (await either.post("/3", attributes=LOWER)).status == 201


async def test_two_date_formats_clash_only_across_files(either, brain):
    await either.post("/1", attributes={"due": "2026-08-07"})
    timed = {"due": "2026-08-07T09:15:02Z"}

    assert (
        "it has a timestamp as YYYY-MM-DDThh:mm:ssZ in the member 'due', "
        "while the member 'due' has a date as YYYY-MM-DD elsewhere"
    ) in refused(await either.post("/2", attributes=timed, domain="concept"))
    assert (await either.post("/2", attributes=timed)).status == 201


async def test_a_record_that_bypassed_the_proxy_counts_even_once_deleted(either, direct):
    await direct.post("/0")
    gone = (await direct.post("/1", attributes=UPPER)).json["id"]
    await direct.request("DELETE", f"/api/memories/{gone}?namespace=h3")

    refused(await either.post("/2", attributes=LOWER))


async def test_a_direct_write_after_the_namespace_was_learnt_is_noticed(either, direct, soon_stale):
    await either.post("/0", attributes={"tick": 1})
    await direct.post("/1", attributes=UPPER)

    for answer in await asyncio.gather(*(either.post(f"/{n}", attributes=LOWER) for n in range(2, 6))):
        refused(answer)


async def test_new_names_and_types_are_refused_after_32_files(rig, brain):
    write_files(brain, 32, {"tick": 1})
    await show_store(rig, brain)

    assert "'marker', which is not in the first" in refused(await rig.post(attributes={"marker": 1}))
    assert "recover --apply" in refused(await rig.post(attributes={"tick": "one"}))
    assert (await rig.post(attributes={"tick": 2})).status == 201


async def test_of_many_files_only_the_sample_and_the_newest_are_read(rig, brain, monkeypatch):
    write_files(brain, 200, {"tick": 1})
    await show_store(rig, brain)
    read, lines = set(), damage.lines
    monkeypatch.setattr(damage, "lines", lambda folder, path: read.add(path) or lines(folder, path))

    refused(await rig.post(attributes={"marker": 1}))
    assert len(read) == 32 + 100


async def test_the_32nd_file_may_have_a_new_name(rig, brain):
    write_files(brain, 31, {"tick": 1})
    await show_store(rig, brain)

    assert (await rig.post(attributes={"marker": 1})).status == 201


async def test_without_the_store_the_files_are_counted_from_a_read(rig, brain):
    for _ in range(42):
        brain.seed("h3", "/large", "x" * 100_000, attributes={"tick": 1})

    refused(await rig.post(attributes={"marker": 1}))


async def test_a_write_that_pushes_a_name_out_of_the_sample_is_refused(rig, direct):
    await rig.post("/first", attributes={"tick": 1, "once": 1})
    posts = (rig.post(f"/{number}", "x" * 100_000, attributes={"tick": 1}) for number in range(41))

    assert {answer.status for answer in await asyncio.gather(*posts)} == {201}
    assert "an earlier record would leave the sample" in refused(await rig.post("/32nd", "x" * 100_000))
    assert (await direct.request("GET", "/api/memories?namespace=h3&limit=1")).json["items"]


async def test_a_tombstone_that_would_do_harm_is_refused_with_a_way_that_works(rig, brain, direct):
    [old, *_] = write_files(brain, 32, {"tick": 1})
    await direct.post("/new", attributes={"tick": 2})
    await show_store(rig, brain)
    answer = await rig.request("DELETE", f"/api/memories/{old}?namespace=h3")

    assert "its tombstone has the member 'tombstone_reason'" in refused(answer)
    assert "`forget`, giving no reason" in refused(answer)
    assert stored(await send(rig, tool_call("forget", {"id": old, "namespace": "h3"}))) == old


async def test_of_many_writes_at_once_only_one_spelling_passes(either, brain):
    posts = (either.post(f"/{n}", attributes=(UPPER, LOWER)[n % 2]) for n in range(12))
    statuses = [answer.status for answer in await asyncio.gather(*posts)]

    assert statuses in ([201, 400] * 6, [400, 201] * 6)


async def test_a_queued_write_counts_in_an_outage_and_its_repeat_joins_it(either, brain):
    await either.post("/0", attributes={"tick": 1})
    await begin_outage(either, brain)
    first = await waiting_caller(either, "/1", attributes=UPPER)

    refused(await either.post("/2", attributes=LOWER))
    again = await waiting_caller(either, "/1", attributes=UPPER)
    await brain.start()
    assert (await first).json["id"] == (await again).json["id"]


async def test_a_slow_read_is_awaited_where_the_outbox_alone_would_miss_the_harm(rig, brain, monkeypatch):
    brain.seed("h3", "/direct", "text", attributes=UPPER)
    await rig.post("/1", attributes={"tick": 1})
    monkeypatch.setattr(guard, "PATIENCE", 0)
    brain.inject(slow := Fault.hold(), on="read")
    before = len(reads(brain))
    posting = asyncio.create_task(rig.post("/2", attributes=LOWER))
    await eventually(lambda: len(reads(brain)) > before)
    slow.release()

    refused(await posting)


async def test_a_namespace_that_is_gone_refuses_nothing(either, brain):
    await either.post("/1", attributes=UPPER)
    (brain.root / "h3").rename(brain.root.parent / "moved")

    assert (await either.post("/2", attributes=LOWER)).status == 201


async def test_a_namespace_that_has_lost_all_its_records_refuses_nothing(rig, brain):
    lose(brain, (await rig.post("/1", attributes=UPPER)).json["id"])

    assert (await rig.post("/2", attributes=LOWER)).status == 201


async def test_sparse_names_may_differ_in_case(either, brain):
    for number in range(12):
        brain.seed("h3", f"/{number}", "text", attributes={f"name{number}": "text"})
    await either.post("/a", attributes=UPPER)

    assert (await either.post("/b", attributes=LOWER)).status == 201


async def test_a_known_namespace_costs_no_request(rig, brain):
    await rig.post("/plain")
    assert len(brain.requests) == 2
    for number in range(5):
        await rig.post(f"/{number}", attributes={f"name{number}": number})

    assert len(brain.requests) == 2 + 1 + 5 * 2


@pytest.mark.parametrize("fault", [Fault.hold, Fault.reset, partial(Fault.reply, 403, {"error": "no"})])
async def test_a_namespace_that_cannot_be_learnt_takes_its_writes(rig, brain, fault, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE", 0.1)
    brain.inject(fault(), on=lambda seen: seen.query.get("limit") == "5000", times=None)
    statuses = [(await rig.post(f"/{number}", attributes=UPPER)).status for number in range(3)]

    assert statuses == [201] * 3
    assert len(reads(brain)) <= 3 + 2  # the client repeats a read whose connection was reset


async def test_a_stranger_learns_no_name_from_the_guard(rig, brain):
    await show_store(rig, brain)
    await rig.post("/1", attributes=UPPER)
    brain.api_keys = ["key-one"]

    assert (await rig.post("/2", attributes=LOWER)).status == 401
    await begin_outage(rig, brain)
    assert "Owner" not in refused(await rig.post("/2", attributes=LOWER, headers={"X-API-Key": "wrong"}))


async def test_a_write_with_a_wrong_key_does_not_excuse_the_next(rig, brain):
    brain.api_keys, right = ["key-one"], {"X-API-Key": "key-one"}
    await rig.post("/1", attributes=UPPER, headers=right)
    assert (await rig.post("/2", attributes=LOWER)).status == 401

    refused(await rig.post("/2", attributes=LOWER, headers=right))


async def test_under_the_rate_limit_only_a_write_that_seems_harmful_costs_a_read(rig, brain, monkeypatch):
    monkeypatch.setattr(rig.proxy.engine.upstream.limiter, "is_scarce", lambda *_: True)
    await rig.post("/1", attributes=UPPER)
    assert len(brain.requests) == 2

    refused(await rig.post("/2", attributes=LOWER))


async def test_the_outbox_alone_refuses_nothing_that_a_direct_write_may_have_made_harmless(rig, brain):
    for number in range(12):
        brain.seed("h3", f"/{number}", "text", attributes={f"name{number}": "text"})
    await rig.post("/elsewhere", namespace="other", attributes=UPPER)
    await begin_outage(rig, brain)
    callers = [await waiting_caller(rig, f"/{n}", attributes=each) for n, each in enumerate((UPPER, LOWER))]
    await brain.start()

    assert [(await each).status for each in callers] == [201, 201]


async def test_a_refusal_does_not_make_the_writes_beside_it_count_twice(rig, brain):
    write_files(brain, 29, {"tick": 1, "Owner": "ann"})
    await show_store(rig, brain)
    await rig.post("/first", attributes={"tick": 1})
    known = rig.proxy.engine._admission.guard._learner.known("h3")
    known.fresh_until = float("inf")
    await asyncio.gather(*(rig.post(f"/{n}", attributes=({"tick": 1}, LOWER)[n == 5]) for n in range(6)))

    assert sum(each.lines for each in known.layout._sampled) <= 29 + 1 + 5


async def test_few_namespaces_are_listed_at_once(rig, brain, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE", 0.1)
    brain.inject(Fault.hold(), on=lambda seen: seen.query.get("limit") == "5000", times=None)
    answers = await asyncio.gather(*(rig.post(namespace=f"n{n}", attributes=UPPER) for n in range(8)))

    assert {answer.status for answer in answers} == {201}
    assert sum(each.query.get("limit") == "5000" for each in brain.requests) == 3


async def test_a_namespace_that_was_forgotten_for_room_is_learnt_again(rig, monkeypatch):
    monkeypatch.setattr(guard, "_MOST_WEIGHT", 150)
    for namespace in "abcd":
        await rig.post(namespace=namespace, attributes=UPPER)

    assert list(rig.proxy.engine._admission.guard._learner._known) == ["c", "d"]
    refused(await rig.post(namespace="a", attributes=LOWER))


@november
async def test_november_takes_everything(rig, brain):
    for attributes in (UPPER | LOWER, UPPER, LOWER, {"n": 2**63}):
        assert (await rig.post(attributes=attributes)).status == 201


@november
@pytest.mark.parametrize("writes", [(UPPER, LOWER), (UPPER | LOWER,)])
async def test_november_is_noticed_although_the_outbox_remembers_august(rig, brain, writes):
    await show_store(rig, brain)

    assert {(await rig.post(attributes=each)).status for each in writes} == {201}


async def test_no_guard_lets_it_pass(idle_rig, brain):
    rig = await idle_rig.start(guard=False, deadline=0.5)
    await rig.post("/1", attributes=UPPER)
    await rig.post("/2", attributes=LOWER)

    await eventually(lambda: len(contents(brain)) == 2)


@pytest.mark.parametrize("namespace", ["default", None])
async def test_mcp_and_writes_without_a_namespace_are_guarded(rig, namespace):
    await rig.post("/1", namespace=None, attributes=UPPER)

    assert "only in case" in failed(await send(rig, remember(namespace=namespace, attributes=LOWER)))["error"]
    refused(await rig.post("/2", namespace=None, attributes=LOWER))


async def test_a_put_is_refused_before_its_record_is_removed(rig, brain):
    await rig.post("/1", attributes={"due": "2026-08-07"})
    old = (await rig.post("/2", "old", domain="concept")).json["id"]
    changed = {"attributes": {"until": "07-08-2026"}}

    refused(await rig.request("PUT", f"/api/memories/{old}?namespace=h3", json=changed))
    assert contents(brain, "/2") == ["old"]


async def test_the_python_api_and_serve_see_each_others_writes(rig, brain):
    async with duckbrain_proxy.open_proxy(upstream=brain.url, outbox=rig.settings.outbox) as proxy:
        await proxy.write(namespace="h3", key="/0", content="text", attributes={"Tick": 1})
        refused(await rig.post("/1", attributes={"tick": 1}))
        await proxy.write(namespace="h3", key="/2", content="text", attributes={"Due": 1})
        refused(await rig.post("/3", attributes={"due": 1}))
        await rig.post("/4", attributes=UPPER)
        with pytest.raises(duckbrain_proxy.WriteRefused, match="only in case"):
            await proxy.write(namespace="h3", key="/5", content="text", attributes=LOWER)


async def test_a_backfill_is_guarded(rig):
    await rig.post("/1", attributes=UPPER)
    sender = Sender(rig.proxy.engine.opened, 3, 20, ())

    with pytest.raises(NotRecorded, match="only in case"):
        await sender.send("h3", json.dumps(narration(attributes=LOWER)).encode(), "backfill", None)


async def test_a_retry_passes_once_the_store_shows_that_the_clash_is_over(rig, brain):
    def retry():
        return rig.outbox.write(
            lambda edits: actions.retry_entry(edits, edits.entry(2), actions.Retry(), at=2e9)
        )

    await rig.post("/1", attributes=UPPER)
    refused(await rig.post("/2", attributes=LOWER))
    with pytest.raises(actions.Declined, match="only the store could show"):
        await retry()
    await show_store(rig, brain)
    with pytest.raises(actions.Declined, match="only in case"):
        await retry()
    (brain.root / "h3").rename(brain.root.parent / "moved")
    await retry()

    assert (await rig.drained())[1].state is State.CONFIRMED
    refused(await rig.post("/3", attributes=UPPER))


async def test_a_first_write_without_attributes_is_judged_where_the_store_is_known(rig, brain, direct):
    now = partition_of("event", time.time()) + "/"
    write_files(brain, 32, {"tick": 1})
    last = max((brain.root / "h3" / "event" / "2026-01").iterdir())
    last.write_text(last.read_text().replace('"tick"', '"once"'))
    (brain.root / "h3" / "manifest.json").write_text(json.dumps({"partitions": [now, "event/2026-01/"]}))
    (brain.root / "h3" / now).mkdir()
    await show_store(rig, brain)

    assert "an earlier record would leave the sample" in refused(await rig.post())
    assert (await direct.request("GET", "/api/memories?namespace=h3&limit=1")).json["items"]
