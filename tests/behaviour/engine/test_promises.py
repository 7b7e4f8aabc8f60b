"""The promises of the README, each in its plainest form."""

import asyncio

import pytest

from outbox.entry import State
from outbox.reader import read_only
from proxy.testing import Fault

pytestmark = pytest.mark.parametrize("generation", ["august", "november"])


async def test_success_waits_for_the_read_back(rig, brain):
    read = brain.inject(Fault.hold(), on="read")
    posting = asyncio.create_task(rig.post())
    await read.reached.wait()
    # The read-back begins while the id is being saved, so it may get there before the commit.
    [entry] = await rig.until(lambda entries: entries[0].state is not State.UNKNOWN)
    assert entry.state is State.POSTED
    assert not posting.done()

    read.release()
    answer = await posting

    assert answer.status == 201
    assert [record["id"] for record in brain.records("h3")] == [answer.json["id"]]


async def test_a_write_is_committed_before_it_is_sent(rig, brain):
    post = brain.inject(Fault.hold(), on="post")
    posting = asyncio.create_task(rig.post())
    await post.reached.wait()

    with read_only(rig.settings.outbox) as from_outside:
        assert from_outside.entry(1).state is State.UNKNOWN
        assert from_outside.request(1).body == brain.posts[0].body

    post.release()
    assert (await posting).status == 201


async def test_a_b_a_in_an_outage_ends_at_a(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.05)
    await brain.stop()
    for content in "ABA":
        assert (await rig.post("/status", content)).status == 503

    await brain.start()
    await rig.drained()

    assert [record["embedding_text"] for record in brain.records("h3")][-2:] == ["B", "A"]
