"""What can happen between a write's send and its read-back: its record is deleted, or its key expires."""

import asyncio
import time

import pytest

from outbox.entry import Code, State
from proxy.duckbrain.address import REMEMBERED
from proxy.engine import actions
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    both,
    contents,
    in_state,
    november,
    waiting_caller,
)
from tests.behaviour.recovery.helpers import behind, delete


@pytest.fixture
async def with_store(rig, brain):
    brain.seed("h3", "/other", "keeps the namespace readable")
    await rig.outbox.write(lambda edits: edits.keep_setting(REMEMBERED, str(brain.root)))
    return rig


@both
@pytest.mark.parametrize("has_id", [True, False])
async def test_a_record_whose_tombstone_the_store_shows_is_not_written_again(with_store, brain, has_id):
    rig = with_store
    if not has_id:
        brain.inject(Fault.lost_reply())
    read = brain.inject(Fault.hold(), on=lambda seen: seen.is_read and brain.posts)
    posting = asyncio.create_task(rig.post("/k"))
    await read.reached.wait()
    await delete(behind(rig, brain), brain.records("h3", "/k")[0]["id"])
    read.release()

    assert (await posting).status == 503
    entry = await rig.entry()
    assert (entry.state, entry.cause_code, contents(brain, "/k")) == (State.PARKED, Code.REMOVED, [])

    await rig.outbox.write(lambda edits: actions.retry_entry(edits, entry, actions.Retry(), at=time.time()))
    await in_state(rig, State.CONFIRMED)
    assert contents(brain, "/k") == ["a narration"]


@pytest.mark.parametrize("deleted", ["an earlier entry's", "an older one", "another value"])
async def test_the_tombstone_of_another_record_does_not_stop_a_resend(with_store, brain, deleted):
    rig = with_store
    if deleted == "an earlier entry's":
        await rig.post("/k")
    elif deleted == "an older one":
        brain.seed("h3", "/k", "a narration", timestamp=time.time() - 60)
    else:
        brain.seed("h3", "/k", "other")
    await delete(behind(rig, brain), brain.records("h3", "/k")[0]["id"])
    brain.inject(Fault.reset())

    assert ((await rig.post("/k")).status, contents(brain, "/k")) == (201, ["a narration"])


def expiring(brain, fault):
    """`fault` strikes the next POST, and from then on only the second key is accepted."""

    def effect(_, brain, request):
        outcome = fault.strike(brain, request) if fault else brain.handle(request)
        brain.api_keys = ["key-two"]
        return outcome

    brain.api_keys = ["key-one", "key-two"]
    brain.inject(Fault(effect))


@november
@pytest.mark.parametrize("fault", [lambda: None, Fault.lost_reply, Fault.reset])
async def test_a_repeat_with_a_new_key_finishes_a_write_whose_key_has_expired(rig, brain, fault):
    expiring(brain, fault())
    assert (await rig.post(headers=KEY_ONE)).headers["Outbox-Cause-Code"] == "read_denied"
    assert (await rig.post(headers={"X-API-Key": "no key at all"})).status == 503

    answer = await rig.post(headers=KEY_TWO)

    assert [record["id"] for record in brain.records("h3")] == [answer.json["id"]]
    assert [entry.state for entry in await rig.entries()] == ["confirmed"]


@november
async def test_so_does_a_repeat_that_comes_before_the_read_is_denied(rig, brain):
    expiring(brain, None)
    read = brain.inject(Fault.hold(), on=lambda seen: seen.is_read and brain.posts)
    first = await waiting_caller(rig, headers=KEY_ONE)
    await read.reached.wait()
    second = await waiting_caller(rig, headers=KEY_TWO)
    read.release()

    [answer, _] = await asyncio.gather(second, first)

    assert [record["id"] for record in brain.records("h3")] == [answer.json["id"]]
    assert [entry.state for entry in await rig.drained()] == ["confirmed"] * 2


@november
@pytest.mark.parametrize(("content", "more"), [("other", {}), ("a narration", {"Idempotency-Key": "new"})])
async def test_another_write_lends_its_key_to_no_parked_entry(rig, brain, content, more):
    expiring(brain, None)
    await rig.post(headers=KEY_ONE)

    await rig.post(content=content, headers=KEY_TWO | more)

    assert [entry.state for entry in await rig.entries()] == ["parked", "confirmed"]


async def test_the_refusal_of_a_resend_says_that_the_first_send_may_still_land(rig, brain):
    brain.inject(Fault.late_landing())
    brain.inject(Fault.reply(401, {"error": "Unauthorized"}), times=2)

    for key in ("/sent twice", "/sent once"):
        assert (await rig.post(key)).status == 401

    assert ["may still take effect" in entry.cause for entry in await rig.entries()] == [True, False]
