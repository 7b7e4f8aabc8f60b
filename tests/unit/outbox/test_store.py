"""Group commit, and what a writer is told when its change cannot be kept."""

import asyncio
import sqlite3
import threading
from functools import partial

import pytest

from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.rows import Filter
from outbox.store import Database, open_outbox
from tests.entries import add


def keys_on_disk(path):
    with read_only(path) as queries:
        return [entry.key for entry in queries.matching(Filter())]


async def test_a_commit_is_synced_unless_none_of_its_changes_needs_that(path):
    def level(edits):
        return edits._value("PRAGMA synchronous")

    async with open_outbox(path) as outbox:
        alone = await outbox.write(level, synced=False)
        together = await asyncio.gather(outbox.write(level), outbox.write(level, synced=False))

    assert (alone, together) == (1, [2, 2])


async def test_writes_that_queue_during_a_commit_share_the_next_in_order(outbox, path, monkeypatch):
    batches, commit = [], Database.commit
    monkeypatch.setattr(Database, "commit", lambda db, jobs: batches.append(len(jobs)) or commit(db, jobs))
    begun, go_on = threading.Event(), threading.Event()
    writes = [outbox.write(lambda _: begun.set() or go_on.wait(30))]
    await asyncio.to_thread(begun.wait, 30)

    keys = [f"/{number}" for number in range(200)]
    for key in keys:
        writes.append(outbox.write(partial(add, key=key)))
        await asyncio.sleep(0)
    go_on.set()
    await asyncio.gather(*writes)

    assert batches == [1, 200]
    assert keys_on_disk(path) == keys


@pytest.mark.parametrize("error", [ValueError, sqlite3.IntegrityError])
async def test_a_change_that_fails_is_undone_whole_and_alone(outbox, path, error):
    def half_done(edits):
        add(edits, key="/undone")
        raise error

    changes = [partial(add, key="/before"), half_done, partial(add, key="/after")]
    results = await asyncio.gather(*map(outbox.write, changes), return_exceptions=True)

    assert isinstance(results[1], error)
    assert keys_on_disk(path) == ["/before", "/after"]


async def test_a_full_disk_fails_the_whole_batch_and_the_next_goes_through(outbox, path):
    await outbox.write(lambda edits: edits._db.execute("PRAGMA max_page_count = 100").fetchall())

    batch = [outbox.write(partial(add, key="/lost")), outbox.write(lambda edits: edits.touch(2**20))]
    for write in batch:
        with pytest.raises(OutboxError, match="the disk is full"):
            await write
    await outbox.write(partial(add, key="/kept"))

    assert keys_on_disk(path) == ["/kept"]


async def test_a_change_that_is_cancelled_before_it_begins_is_withdrawn(outbox, path):
    outbox.write(partial(add, key="/withdrawn")).cancel()
    await outbox.write(partial(add, key="/kept"))
    assert keys_on_disk(path) == ["/kept"]


async def test_closing_commits_what_is_queued_and_takes_nothing_more(path):
    async with open_outbox(path) as outbox:
        outbox.write(add)

    assert keys_on_disk(path) == ["/tick/1"]
    with pytest.raises(OutboxError, match="closed"):
        outbox.write(add)
    with pytest.raises(OutboxError, match="closed"):
        await outbox.read(Queries.counts)


@pytest.mark.parametrize("replaced", [False, True])
async def test_no_write_is_acknowledged_once_the_file_is_gone(outbox, path, replaced):
    path.unlink()
    if replaced:
        path.touch()
    with pytest.raises(OutboxError, match="removed or replaced"):
        await outbox.write(add)


async def test_a_commit_by_another_writer_is_noticed_and_ones_own_is_not(outbox, path):
    version = await outbox.read(Queries.outside_version)
    await outbox.write(add)
    assert await outbox.read(Queries.outside_version) == version

    async with open_outbox(path) as other:
        await other.write(add)

    assert await outbox.read(Queries.outside_version) != version
