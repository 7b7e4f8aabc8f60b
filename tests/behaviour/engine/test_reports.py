"""Faults that DuckBrain's users have reported, each replayed through the proxy."""

import asyncio

import pytest

from outbox.entry import State
from proxy.testing import Fault, StandIn
from tests.behaviour.engine.helpers import (
    abandon,
    begin_outage,
    both,
    contents,
    held_for,
    november,
    reads,
    waiting_caller,
)
from tests.harness import narration


@pytest.fixture
def options():
    return {}


@pytest.fixture
async def brain(tmp_path, generation, options):
    async with StandIn(tmp_path / "namespaces", generation=generation, **options) as stand_in:
        yield stand_in


@november
async def test_a_record_glued_to_a_torn_line_is_written_again_and_readable_once(rig, brain):
    """DB-GAP-035"""
    brain.seed("h3", "/other", "earlier")
    brain.tear("h3")

    answer = await rig.post()

    listed = await rig.request("GET", "/api/memories?namespace=h3&prefix=/tick/1")
    assert [item["id"] for item in listed.json["items"]] == [answer.json["id"]]
    assert [seen.status for seen in brain.posts] == [201, 201]


@both
async def test_four_parallel_writes_to_one_key_each_confirm_on_their_own_id(rig, brain):
    """DB-GAP-045"""
    answers = await asyncio.gather(*(rig.post("/status", content) for content in "ABCD"))

    stored = [(each["embedding_text"], each["id"]) for each in brain.records("h3")]
    assert sorted(stored) == [
        (content, each.json["id"]) for content, each in zip("ABCD", answers, strict=True)
    ]


async def test_an_empty_second_page_causes_no_resend(rig, brain):
    """DB-GAP-046, GAP-024"""
    for number in range(120):
        brain.seed("h3", f"/tick/4{number}", "a narration")
    brain.inject(Fault.lost_reply(), times=None)

    assert {(await rig.post("/tick/4", content)).status for content in "ABCDE"} == {201}
    assert contents(brain, "/tick/4") == list("ABCDE")


@both
@pytest.mark.parametrize("fault", [Fault.false_201, Fault.reset])
async def test_an_upstream_that_ignores_filters_confirms_nothing(idle_rig, brain, fault):
    """DF-0926-02"""
    rig = await idle_rig.start(max_attempts=1)
    brain.seed("h3", "/other", "a narration")
    brain.inject(fault())
    brain.inject(Fault.ignore_filters(), on="read", times=None)

    assert (await rig.post()).status == 503
    assert {seen.status for seen in reads(brain)} == {200}
    assert (await rig.entry()).state is State.PARKED


@november
async def test_a_queued_write_without_a_namespace_is_confirmed_in_the_new_default(rig, brain):
    """DOGFOOD-017"""
    await rig.post("/tick/0", namespace=None)
    await begin_outage(rig, brain)
    await abandon(rig, namespace=None)
    brain.default_namespace = "switched"
    await brain.start()

    _, entry = await rig.drained()

    assert (entry.state, entry.namespace, len(brain.posts)) == (State.CONFIRMED, "switched", 2)


@pytest.mark.parametrize(("generation", "landing"), [("august", "default"), ("november", "h3")])
async def test_a_namespace_in_the_body_alone_is_confirmed_where_it_landed(rig, brain, landing):
    """DF-0926-04"""
    answer = await rig.request("POST", "/api/memories", json=narration(namespace="h3"))

    assert (answer.status, (await rig.entry()).namespace) == (201, landing)
    assert contents(brain, namespace=landing) == ["a narration"]


@november
async def test_the_marker_of_a_namespace_made_by_mistake_reaches_the_caller(rig):
    """NAMESPACE-AUTOCREATE-001"""
    answer = await rig.post(namespace="h33")

    assert (answer.json["namespace"], answer.json["namespace_autocreated"]) == ("h33", True)


@november
@pytest.mark.parametrize("options", [{"auto_create": False}])
async def test_a_missing_namespace_without_auto_create_is_404_once(rig, brain):
    """DF-1003-03"""
    answer = await rig.post(namespace="h33")

    assert (answer.status, answer.json["code"]) == (404, "NAMESPACE_NOT_FOUND")
    assert ((await rig.entry()).state, len(brain.posts)) == (State.REJECTED, 1)


@november
async def test_a_record_that_has_already_expired_is_confirmed_once(rig, brain):
    """DF-0919-05, DOC-26"""
    answer = await rig.post(validUntil="2020-01-01T00:00:00Z")

    assert (await rig.request("GET", f"/api/memories/{answer.json['id']}?namespace=h3")).status == 404
    assert (answer.status, len(brain.posts)) == (201, 1)


@november
@pytest.mark.parametrize("content", ["  ", "N/A"])
async def test_placeholder_content_is_refused_and_not_sent_again(rig, brain, content):
    """DB-GAP-058"""
    assert (await rig.post(content=content)).status == 400
    assert ((await rig.entry()).state, len(brain.posts)) == (State.REJECTED, 1)


@november
async def test_a_permanent_500_in_the_backlog_parks_and_blocks_no_later_write(rig, brain):
    """DF-0926-06, DF-2026-6, DF-1013-01"""
    await begin_outage(rig, brain)
    await abandon(rig, content="A", valid_from="2026-01-01")
    await abandon(rig, content="B")
    await brain.start()

    assert [entry.state for entry in await rig.drained()] == [State.PARKED, State.CONFIRMED]
    assert [seen.status for seen in brain.posts] == [500, 201]


@both
@pytest.mark.parametrize("options", [{"rate_limit": 6000, "burst": 100}])
async def test_a_burst_over_the_rate_limit_drains_without_a_duplicate(rig, brain):
    """HARDEN-DUCKBRAIN-003, with a bucket that refills 60 times as fast."""
    brain.inject(Fault.reply(429, {"error": "slow down"}, headers={"Retry-After": "0.05"}), "read", times=3)

    await asyncio.gather(*(rig.post(f"/tick/{number}") for number in range(200)))
    entries = await rig.drained()

    assert {(entry.state, entry.attempts) for entry in entries} == {(State.CONFIRMED, 1)}
    assert sorted(each["key"] for each in brain.records("h3")) == sorted(f"/tick/{n}" for n in range(200))


@both
async def test_a_crash_between_append_and_reply_leaves_one_record(rig, brain):
    """GAP-059, OPS-001, README-19-R2"""
    post = brain.inject(Fault.hold(store_first=True))
    posting = await waiting_caller(rig)
    await post.reached.wait()
    await brain.stop()
    assert (await held_for(rig, "DuckBrain at")).state is State.UNKNOWN

    await brain.start()

    assert [(await posting).json["id"]] == [each["id"] for each in brain.records("h3")]
    post.release()


@november
async def test_the_backlog_drains_while_health_is_503(rig, brain):
    """DF-0919-04, GAP-030"""
    brain.healthy = False
    await begin_outage(rig, brain)
    await abandon(rig)
    await held_for(rig, "cannot be reached")

    await brain.start()

    assert [entry.state for entry in await rig.drained()] == [State.CONFIRMED]
    assert "/health" not in {seen.path for seen in brain.requests}
