"""Subscribers hear of what was committed, and of nothing else."""

import asyncio

import pytest

from outbox.entry import Cause, Code, State
from outbox.store import open_outbox
from tests.entries import add


async def test_commits_are_published_in_order_before_their_writers_go_on(path):
    heard = []
    async with open_outbox(path) as outbox:
        unsubscribe = outbox.subscribe(heard.append)
        await outbox.write(lambda edits: add(edits, State.PARKED, cause=Cause(Code.NOWHERE, "why")), by="me")
        assert [(each.action, each.entry.cause_code, each.by) for each in heard] == [
            ("record", None, "me"),
            ("park", Code.NOWHERE, "me"),
        ]
        await outbox.write(lambda edits: edits.set_paused(True))
        unsubscribe()
        await outbox.write(add)

    assert [each.action for each in heard[2:]] == ["pause"]


async def test_a_change_that_is_rolled_back_is_not_published_and_its_neighbours_only_once(path):
    def half_done(edits):
        add(edits, key="/failed")
        raise KeyError

    heard = []
    async with open_outbox(path) as outbox:
        outbox.subscribe(heard.append)
        first, failed, last = (outbox.write(change) for change in (add, half_done, add))
        await asyncio.gather(first, last)
        with pytest.raises(KeyError):
            await failed

    assert [each.entry.key for each in heard] == ["/tick/1"] * 2


async def test_a_subscriber_that_fails_is_reported_and_keeps_nothing_from_the_others(path):
    heard, reported = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))
    async with open_outbox(path) as outbox:
        outbox.subscribe(lambda _: 1 / 0)
        outbox.subscribe(heard.append)
        await outbox.write(lambda edits: add(edits, State.PARKED))

    assert [each.action for each in heard] == ["record", "park"]
    assert [type(each) for each in reported] == [ZeroDivisionError] * 2
