"""The write lock and the driver lock, against other processes."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from outbox.entry import State
from outbox.files import LeaderBusy, OutboxError, has_leader
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.store import open_outbox
from proxy.health.report import read_status
from tests.entries import add
from tests.harness import ROOT

HOLDER = """
import pathlib, sys
from outbox.files import WriteLock, leader_lock, yielding_lock
path = pathlib.Path(sys.argv[1])
with {lock}:
    print("held", flush=True)
    input()
"""
WRITER = """
import asyncio, pathlib, sys
from outbox.store import open_outbox
from tests.entries import add
async def main():
    async with open_outbox(pathlib.Path(sys.argv[1])) as outbox:
        for _ in range(40):
            await outbox.write(add)
asyncio.run(main())
"""


@contextmanager
def held_elsewhere(lock, path):
    """Ends with `kill -9`, which must free the lock."""
    command = [sys.executable, "-c", HOLDER.format(lock=lock), path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            yield holder
        finally:
            holder.kill()


async def test_the_wait_for_the_write_lock_is_bounded(path):
    async with open_outbox(path, lock_wait=0.05) as outbox:
        with held_elsewhere("WriteLock(path, wait=5).held()", path):
            with pytest.raises(OutboxError, match="held its write lock"):
                await outbox.write(add)
            assert await outbox.read(Queries.oldest) is None

        assert (await outbox.write(add)).id == 1


async def test_there_is_one_driver_under_any_name_and_others_may_still_write(outbox, path, tmp_path):
    link = tmp_path / "link.db"
    link.symlink_to(path)
    assert not has_leader(path)

    with held_elsewhere("leader_lock(path)", path) as holder:
        assert has_leader(link)
        with pytest.raises(LeaderBusy, match=f"in use by process {holder.pid};"):
            async with open_outbox(link, lead=True):
                pass
        assert (await outbox.write(add)).id == 1

    assert not has_leader(path)
    async with open_outbox(path, lead=True):
        assert has_leader(path)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
@pytest.mark.parametrize("lock", ["yielding_lock(path)", "WriteLock(path, wait=5).held()"])
async def test_a_stopped_process_that_holds_a_lock_is_named_with_the_way_out(outbox, path, lock):
    def problems():
        with read_only(path) as queries:
            return read_status(queries, path)[0].problems

    with held_elsewhere(lock, path) as holder:
        assert problems() == []
        holder.send_signal(signal.SIGSTOP)
        await asyncio.to_thread(os.waitpid, holder.pid, os.WUNTRACED)
        way_out = f"kill -CONT {holder.pid}"

        assert [(each.code, way_out in each.advice) for each in problems()] == [("process_stopped", True)]
        with pytest.raises(OutboxError, match=way_out):
            async with open_outbox(path, lead=True, lock_wait=0.01):
                pass
    assert problems() == []


async def test_processes_that_make_and_fill_one_outbox_at_once_lose_nothing(path):
    writers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", WRITER, path, cwd=ROOT) for _ in range(3)
    ]
    assert [await writer.wait() for writer in writers] == [0, 0, 0]

    async with open_outbox(path) as outbox:
        assert (await outbox.read(Queries.counts))[State.PENDING] == 120
        assert (await outbox.write(add)).position == 121
