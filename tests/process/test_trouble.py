"""A disk, file or port that a real `serve` process cannot use."""

import asyncio
import os
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from outbox.files import beside
from outbox.store import open_outbox
from proxy.testing import Fault

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux has prlimit")


def leave_room(served, size):
    """Let the outbox grow by `size` bytes, or by any number with None."""
    _, most = resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE)
    limit = most if size is None else beside(served.outbox, "-wal").stat().st_size + size
    resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (limit, most))


@needs_prlimit
@pytest.mark.parametrize("room", [0, 20_000], ids=["no room", "room for a small commit"])
async def test_a_full_disk_refuses_writes_and_needs_no_restart_once_freed(served, brain, room):
    await served.start()
    assert (await served.post("/before")).status == 201
    assert (await served.request("GET", "/_proxy/ready")).status == 200
    leave_room(served, room)

    refused = await served.post("/during")

    assert (refused.status, refused.json["code"]) == (503, "OUTBOX_UNAVAILABLE")
    assert "full" in (await served.logged("write.unrecorded"))["cause"]
    assert len(brain.posts) == 1
    for target, status in (("/_proxy/ready", 503), ("/_proxy/health", 200), ("/health", 200)):
        assert (await served.request("GET", target)).status == status

    leave_room(served, None)
    assert (await served.request("GET", "/_proxy/ready")).status == 200
    assert (await served.post("/after")).status == 201
    assert [record["key"] for record in brain.records("h3")] == ["/before", "/after"]


@needs_prlimit
async def test_a_disk_that_fills_during_a_post_costs_no_second_post(served, brain):
    await served.start()
    post = brain.inject(Fault.hold())
    posting = asyncio.create_task(served.post())
    await post.reached.wait()
    leave_room(served, 0)
    post.release()
    await served.logged("delivery.held")
    assert not posting.done()

    leave_room(served, None)

    assert (await posting).status == 201
    assert len(brain.posts) == 1


@pytest.fixture
def bound_by_modes():
    """What to run a command under, so that file modes hold for it."""
    if os.geteuid():
        return []
    command = ["setpriv", "--bounding-set=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("root ignores file modes, and setpriv cannot change that here")
    return command


@pytest.mark.parametrize("exists", [True, False])
async def test_a_read_only_outbox_gives_one_message(served, bound_by_modes, exists):
    folder = served.outbox.parent
    folder.mkdir()
    if exists:
        async with open_outbox(served.outbox, lead=True):
            pass
    for path in (*folder.iterdir(), folder):
        path.chmod(0o500)

    said = await served.refusal(under=bound_by_modes)

    assert f"cannot use the outbox {served.outbox}: Permission denied" in said


async def test_a_file_that_is_no_outbox_is_left_alone(served, tmp_path):
    notes = tmp_path / "notes" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("not a database\n")

    assert "this file is not an outbox" in await served.refusal("--outbox", notes)
    assert "it is not a file" in await served.refusal("--outbox", notes.parent)
    assert {file: file.read_text() for file in notes.parent.iterdir()} == {notes: "not a database\n"}


async def test_an_outbox_from_a_newer_release_is_left_alone(served):
    async with open_outbox(served.outbox):
        pass
    with closing(sqlite3.connect(served.outbox)) as db:
        db.execute("PRAGMA user_version = 999")
    before = served.outbox.read_bytes()

    assert "a newer release wrote it (format 999" in await served.refusal()
    assert served.outbox.read_bytes() == before


async def test_a_busy_port_gives_one_message(served, brain):
    taken = brain.url.removeprefix("http://")
    assert f"cannot listen on {taken}: the port is already in use" in await served.refusal("--listen", taken)


async def test_a_second_serve_on_one_outbox_names_the_first_and_leaves_it_working(served):
    first = (await served.start()).process
    assert f"in use by process {first.pid}" in await served.refusal()
    assert (await served.post()).status == 201
