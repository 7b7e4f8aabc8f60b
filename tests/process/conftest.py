import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import pytest

from tests.harness import ROOT, Caller


class Served(Caller):
    """Real `serve` processes on one outbox, and a caller of the latest."""

    def __init__(self, session, outbox, upstream):
        super().__init__(session)
        self.outbox = outbox
        self.upstream = upstream
        self.processes = []
        self.log = []
        # Delivery starts before the proxy says that it listens, so a test can wait for one of these lines.
        self._early = []

    async def spawn(self, *flags, under=(), program=("-m", "proxy"), env=None, stderr=PIPE):
        """`under` is a command that runs the proxy. Of a flag that is given twice, the last counts."""
        usual = ["--listen", "127.0.0.1:0", "--upstream", self.upstream, "--outbox", self.outbox]
        command = [*under, sys.executable, "-W", "error", *program, "serve", *usual, "--settle", "0.05"]
        self.process = await asyncio.create_subprocess_exec(
            *command,
            *("--deadline", "30", *flags),
            cwd=ROOT,
            env=os.environ | (env or {}),
            stdout=PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        self.processes.append(self.process)
        return self.process

    async def start(self, *flags, **options):
        await self.spawn(*flags, **options)
        self.log, self._early = [], []
        self.url = (await self.logged("proxy.listening"))["url"]
        self._early = self.log[:-1]
        return self

    async def logged(self, event):
        """Read the log up to the next line of this event. Every line must be JSON."""
        for early in self._early:
            if early["event"] == event:
                self._early.remove(early)
                return early
        async for line in self.process.stderr:
            assert line.startswith(b"{"), line + await self.process.stderr.read(10_000)
            self.log.append(json.loads(line))
            if self.log[-1]["event"] == event:
                return self.log[-1]
        pytest.fail(f"the log ended without {event}: {self.log}")

    async def stop(self, number=signal.SIGTERM):
        """Gives the exit status."""
        os.killpg(self.process.pid, number)
        printed, rest = await self.process.communicate()
        assert printed == b""
        self.log += map(json.loads, (rest or b"").splitlines())
        return self.process.returncode

    async def refusal(self, *flags, status=1, **options):
        """The one line with which `serve` declines to start."""
        process = await self.spawn(*flags, **options)
        async with asyncio.timeout(45):
            _, said = await process.communicate()
        assert process.returncode == status, said
        [line] = said.decode().splitlines()
        assert line.startswith("Error: ")
        return line


@pytest.fixture
async def served(tmp_path, brain, session):
    served = Served(session, tmp_path / "state" / "outbox.db", brain.url)
    yield served
    for process in served.processes:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()
