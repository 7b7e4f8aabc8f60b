"""What the tests of the delivery share."""

import asyncio
import json
import time
from contextlib import suppress

import pytest

from outbox.entry import Move, Request, State
from proxy.duckbrain.parsed import ParsedWrite
from proxy.engine.interface import WriteOptions
from proxy.engine.repeats import draft_of
from tests.harness import narration

both = pytest.mark.parametrize("generation", ["august", "november"])
november = pytest.mark.parametrize("generation", ["november"])

KEY_ONE, KEY_TWO = {"X-API-Key": "key-one"}, {"X-API-Key": "key-two"}
SENT_TWICE = ["record", "send", "miss", "send", "accept", "confirm"]


def contents(brain, key=None, namespace="h3"):
    return [record["embedding_text"] for record in brain.records(namespace, key)]


def reads(brain):
    return [seen for seen in brain.requests if seen.is_read]


def is_listing(seen):
    """Not a read-back on November, which lists one domain."""
    return seen.is_read and "prefix" in seen.query and "domain" not in seen.query


def listings(brain):
    return [seen for seen in brain.requests if is_listing(seen)]


def posts_to(namespace):
    return lambda seen: seen.is_post and seen.query.get("namespace") == namespace


def arrival_times(brain, applies):
    """A list that gets the time of each such request. Call it before injecting faults."""
    times = []

    def watch(seen):
        if applies(seen):
            times.append(time.monotonic())

    brain.inject(None, on=watch, times=None)
    return times


async def eventually(holds):
    """For the few conditions that neither a commit nor a request announces."""
    async with asyncio.timeout(45):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def callers(rig):
    return rig.proxy.engine.upstream.limiter.wanted.total()


async def waiting_caller(rig, *args, **options):
    """Post, and give the task once the proxy has recorded the write. The entry must be unable to end."""
    before = callers(rig)
    posting = asyncio.create_task(rig.post(*args, **options))
    await eventually(lambda: callers(rig) > before)
    return posting


async def hang_up(rig, posting):
    before = callers(rig)
    posting.cancel()
    with suppress(asyncio.CancelledError):
        await posting
    await eventually(lambda: callers(rig) < before)


async def abandon(rig, *args, **options):
    """A caller that gives up once its write is recorded."""
    await hang_up(rig, await waiting_caller(rig, *args, **options))


async def abandon_in_outage(rig, brain, *args, **options):
    """Leaves a confirmed entry whose caller never heard of it."""
    await begin_outage(rig, brain)
    await abandon(rig, *args, **options)
    await brain.start()
    return (await rig.drained())[-1]


async def begin_outage(rig, brain):
    await brain.stop()
    # One round through the proxy's loop, so that it has seen its idle connections close.
    await rig.request("GET", "/_proxy/health")


async def held_for(rig, words, entry_id=1):
    """Wait until the entry's cause has these words, and give the entry."""
    entries = await rig.until(
        lambda entries: any(each.id == entry_id and words in (each.cause or "") for each in entries)
    )
    return next(each for each in entries if each.id == entry_id)


async def in_state(rig, state, count=1):
    return await rig.until(lambda entries: sum(each.state is state for each in entries) >= count)


async def history(rig, entry_id=1):
    return await rig.outbox.read(lambda queries: queries.history(entry_id))


def plant(outbox, key, content="a narration", *, namespace="h3", state=State.PENDING, memory_id=None):
    """Record an entry as another process would, or an earlier run that got as far as `state`."""
    body = json.dumps(narration(key, content)).encode()
    request = Request(f"/api/memories?namespace={namespace}", (("Content-Type", "application/json"),), body)
    at = time.time()
    draft = draft_of(ParsedWrite.of(request), WriteOptions(), outbox.sealer, at=at)

    def change(edits):
        entry = edits.record(draft if state is State.PENDING else draft.after(Move.SEND, at=at), request)
        return edits.move(entry, Move.ACCEPT, at=at, memory_id=memory_id) if memory_id else entry

    return outbox.write(change)
