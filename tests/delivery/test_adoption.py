"""Which record an entry may take for its own when its reply was lost."""

import time

import pytest

from outbox.states import Move
from proxy.testing import Fault
from tests.delivery.helpers import SENT_TWICE, both, contents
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


def test_a_resend_after_the_clock_was_set_back_may_adopt_from_its_own_time():
    lost = draft().after(Move.SEND, at=5000).after(Move.MISS, at=1400)

    assert lost.after(Move.SEND, at=1401).first_sent_at == 1401
