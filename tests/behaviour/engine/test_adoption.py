"""Which record an entry may take for its own when its reply was lost."""

import asyncio
import time

import pytest

from outbox.entry import Move, State
from proxy.engine import actions
from proxy.testing import Fault
from tests.behaviour.engine.helpers import SENT_TWICE, abandon, both, contents, november, plant
from tests.behaviour.mcp.calls import send, tool_call
from tests.behaviour.recovery.helpers import behind, delete
from tests.entries import draft


@both
async def test_an_adopted_record_is_answered_like_a_201(rig, brain):
    plain = await rig.post("/tick/0", attributes={"other": 1})
    brain.inject(Fault.lost_reply())

    answer = await rig.post(attributes={"day": "2026-08-07"})

    assert (answer.status, answer.json["id"]) == (201, brain.records("h3")[1]["id"])
    assert answer.json["attributes"] == {"day": "2026-08-07"}
    assert set(answer.json) >= set(plain.json) - {"namespace", "namespace_autocreated"}
    assert len(brain.posts) == 2


@both
async def test_a_record_that_another_entry_owns_is_not_adopted(rig, brain):
    for content in "AB":
        await rig.post("/status", content)
    brain.inject(Fault.reset())

    await rig.post("/status", "A")

    assert contents(brain) == ["A", "B", "A"]


@pytest.mark.parametrize(
    "other", [{"key": "/tick/10"}, {"key": "/TICK/1"}, {"domain": "concept"}, {"content": "a narration."}]
)
async def test_a_record_with_another_key_domain_or_content_is_not_adopted(rig, brain, other):
    brain.seed("h3", **{"key": "/tick/1", "content": "a narration", **other})
    brain.inject(Fault.reset())

    await rig.post()

    assert await rig.actions() == SENT_TWICE


async def test_a_key_that_matches_only_by_a_wildcard_is_not_adopted(rig, brain):
    brain.seed("h3", "/aXb", "a narration")
    brain.inject(Fault.reset())

    assert (await rig.post("/a_b")).json["key"] == "/a_b"


@pytest.mark.parametrize("skew", [-3600, 0, 3600])
async def test_a_record_older_than_the_send_on_duckbrains_clock_is_not_adopted(rig, brain, skew):
    brain.clock_skew = skew
    brain.seed("h3", "/tick/1", "a narration", timestamp=time.time() + skew - 30)
    brain.inject(Fault.reset())

    await rig.post()

    assert await rig.actions() == SENT_TWICE


@both
@pytest.mark.parametrize("skew", [-3600, 3600])
async def test_its_own_record_is_adopted_whatever_duckbrains_clock_says(rig, brain, skew):
    brain.clock_skew = skew
    brain.inject(Fault.lost_reply())

    assert (await rig.post()).status == 201
    assert len(brain.posts) == 1


@pytest.mark.parametrize(
    "content",
    ["2026-08-07", "2026-08-07T01:02:03Z", "epoch", "12:30", "66DB1C5E-0000-4000-8000-00000000ABCD"],
)
async def test_content_that_august_serves_changed_is_adopted(rig, brain, content):
    brain.inject(Fault.lost_reply())

    answer = await rig.post(content=content)

    [served] = (await rig.request("GET", "/api/memories?namespace=h3")).json["items"]
    assert served["content"] != content
    assert (answer.json["id"], answer.json["content"]) == (served["id"], content)


@both
async def test_a_stray_record_from_before_an_earlier_entrys_is_not_adopted(rig, brain):
    brain.seed("h3", "/status", "A")
    await rig.post("/status", "B")
    brain.inject(Fault.reset())

    assert (await rig.post("/status", "A")).status == 201
    assert contents(brain) == ["A", "B", "A"]


async def test_nor_is_one_from_before_an_earlier_entrys_deleted_record(rig, brain):
    brain.seed("h3", "/status", "A")
    await delete(behind(rig, brain), (await rig.post("/status", "B")).json["id"])
    brain.inject(Fault.reset())

    assert (await rig.post("/status", "A")).status == 201
    assert contents(brain) == ["A", "A"]


def test_a_resend_after_the_clock_was_set_back_may_adopt_from_its_own_time():
    lost = draft().after(Move.SEND, at=5000).after(Move.MISS, at=1400)

    assert lost.after(Move.SEND, at=1401).first_sent_at == 1401


PAST, FUTURE = "2020-01-01T00:00:00Z", "2999-01-01T00:00:00Z"


@november
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"valid_until": PAST}),
        ({"validUntil": FUTURE}, {}),
        ({"valid_from": PAST}, {"valid_from": FUTURE}),
    ],
)
async def test_a_record_of_another_validity_is_not_adopted(rig, brain, ours, theirs):
    other = await behind(rig, brain).post(**theirs)
    brain.inject(Fault.reset())

    answer = await rig.post(**ours)

    assert [each["id"] for each in brain.records("h3")] == [other.json["id"], answer.json["id"]]


@both
@pytest.mark.parametrize("validity", [{"valid_until": PAST}, {"validFrom": FUTURE}])
async def test_a_record_of_the_same_validity_is_adopted(rig, brain, validity):
    brain.inject(Fault.lost_reply())

    assert ((await rig.post(**validity)).status, len(brain.posts)) == (201, 1)


@november
async def test_a_remembered_record_that_is_served_with_its_content_is_adopted(rig, brain):
    served = brain.seed("h3", "/k", "the whole text")
    brain.inject(Fault.reset(), on="remember")
    arguments = {"key": "/k", "domain": "event", "attributes": {}, "namespace": "h3"}

    await send(
        rig, tool_call("remember", arguments | {"embedding_text": "gist", "content": "the whole text"})
    )

    assert ((await rig.entry()).memory_id, len(brain.records("h3"))) == (served["id"], 1)


async def test_a_record_has_one_owner_although_a_discarded_entry_learns_its_id_late(rig, brain):
    first = brain.inject(Fault.hold(store_first=True))
    await abandon(rig)
    await first.reached.wait()
    await rig.outbox.write(
        lambda edits: actions.discard_entry(edits, edits.entry(1), "not wanted", at=time.time())
    )
    adopted = brain.records("h3")[0]["id"]
    await plant(rig.outbox, "/tick/1", state=State.UNKNOWN, memory_id=adopted)

    first.release()

    while "late_reply" not in await rig.actions():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert [entry.memory_id for entry in await rig.entries()] == [None, adopted]
