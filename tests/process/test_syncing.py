"""What only system calls can show: a kill loses nothing even without a sync."""

import asyncio
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest


@pytest.fixture
def strace(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    command = ["strace", "-f", "-y", "-s", "5000", "-o", tmp_path / "trace"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("strace is not permitted here")
    return command


async def test_a_write_is_synced_before_a_byte_of_it_is_sent(served, strace, tmp_path):
    await served.start(under=[*strace, "-qq", "-e", "trace=pwrite64,fsync,fdatasync,sendto,sendmsg"])
    assert (await served.post(content="traced-content")).status == 201
    await served.stop()

    calls = (tmp_path / "trace").read_text().splitlines()
    written = next(n for n, call in enumerate(calls) if "-wal>" in call and "traced-content" in call)
    sent = next(n for n, call in enumerate(calls) if "POST /api/memories" in call and " send" in call)
    between = calls[written:sent]
    assert any("sync(" in call and "-wal>" in call for call in between)
    assert any("sync" in call and call.endswith("= 0") for call in between)


@asynccontextmanager
async def failing_syncs(strace, served):
    inject = ("-e", "trace=fsync,fdatasync", "-e", "inject=fsync,fdatasync:error=EIO")
    tracer = await asyncio.create_subprocess_exec(
        *strace, *inject, "-p", str(served.process.pid), stderr=subprocess.PIPE
    )
    try:
        if b" attached" not in await tracer.stderr.readline():
            pytest.skip("strace may not attach to a running process here")
        yield
    finally:
        if tracer.returncode is None:
            tracer.terminate()
        await tracer.communicate()


async def test_a_write_whose_sync_fails_is_not_forwarded(served, strace, brain):
    await served.start()
    async with failing_syncs(strace, served):
        refused = await served.post("/during")

    assert (refused.status, refused.json["code"]) == (503, "OUTBOX_UNAVAILABLE")
    assert "I/O error" in refused.json["error"]
    assert brain.posts == []
    assert (await served.post("/after")).status == 201
    assert [record["key"] for record in brain.records("h3")] == ["/after"]


async def test_a_failed_sync_and_then_a_crash_cost_a_retry_no_copy(served, strace, brain):
    """The refused commit is in the WAL all the same, and the next start may find it there."""
    await served.start()
    async with failing_syncs(strace, served):
        assert (await served.post()).status == 503
    await served.stop(signal.SIGKILL)
    await served.start()

    assert (await served.post()).status == 201
    assert len(brain.posts) == 1
