"""The guide works as written: its commands are taken from the page, and print what the page shows.

Only the addresses are replaced. A `text` block has lines from the output of the `sh` block before it.
"""

import asyncio
import json
import os
import re
import shutil
import sys
from asyncio.subprocess import PIPE, STDOUT
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from click.testing import CliRunner

from proxy.cli import main
from proxy.settings import default_config
from proxy.testing import StandIn
from tests.behaviour.reconcile.helpers import repo
from tests.harness import ROOT
from tests.manual import page

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


@pytest.fixture
def home(tmp_path, monkeypatch, unused_tcp_port):
    home = tmp_path / "home"
    repo(home / "src/h3", *range(1, 9))
    repo(home / "src/garden", *range(1, 4))
    monkeypatch.chdir(home)
    monkeypatch.setenv("DUCKBRAIN_PROXY_LISTEN", f"127.0.0.1:{unused_tcp_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.delenv("XDG_STATE_HOME")
    return home


@pytest.fixture
async def brain(home):
    async with StandIn(home / "duckbrain/namespaces", api_keys=["your-key"]) as brain:
        for namespace, ticks in {"h3": (1, 2, 3, 5, 7, 8), "garden": (1, 2, 3)}.items():
            for tick in ticks:
                brain.seed(namespace, f"/tick/{tick}", f"The narration of tick {tick}.")
        yield brain


@pytest.fixture
async def receiver():
    async def take(request):
        server.events.append((await request.json())["event"])
        return web.Response()

    async with RawTestServer(take) as server:
        server.events = []
        yield server


@asynccontextmanager
async def serving():
    """In a second terminal, which lacks the first one's variables."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "proxy", "serve", cwd=ROOT, stderr=PIPE
    )
    try:
        assert json.loads(await process.stderr.readline())["event"] == "proxy.listening"
        yield
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def shell(line, variables):
    process = await asyncio.create_subprocess_shell(
        line, env=os.environ | variables, stdout=PIPE, stderr=STDOUT
    )
    printed, _ = await process.communicate()
    return process.returncode, printed.decode()


async def run(line, variables):
    """A shell expands the words of our own command, which then runs here, since each start takes a second."""
    if line.startswith("duckbrain-proxy "):
        _, words = await shell(line.replace("duckbrain-proxy", r"printf '%s\n'", 1), variables)
        # The guide promises that no later command needs the key's variable.
        env = {} if default_config().exists() else variables
        result = await asyncio.to_thread(CliRunner().invoke, main, words.splitlines(), env=env)
        status, printed = result.exit_code, result.output
    else:
        status, printed = await shell(line, variables)
    assert status == ("# exits 1" in line), f"{line}\n{printed}"
    return printed


def records(brain):
    fields = ("id", "key", "timestamp", "embedding_text")
    stored = (record for namespace in ("h3", "garden", "notes") for record in brain.records(namespace))
    return sorted(tuple(record[each] for each in fields) for record in stored)


async def test_the_guide_protects_a_fleet_and_gets_its_lost_store_back(home, brain, receiver):
    guide = page("guide.md")
    for written, ours in {
        "http://127.0.0.1:3000": brain.url,
        "127.0.0.1:8765": os.environ["DUCKBRAIN_PROXY_LISTEN"],
        "https://hooks.example": f"http://127.0.0.1:{receiver.port}",
        "https://cron.example": f"http://127.0.0.1:{receiver.port}",
        "/home/you": str(home),
    }.items():
        assert written in guide
        guide = guide.replace(written, ours)
    install, *blocks = re.findall(r"```(\w*)\n(.*?)```", guide, re.DOTALL)
    assert install == ("sh", "pipx install .\n")  # the one command that needs a network

    variables, printed, before_losses = {}, "", []
    async with AsyncExitStack() as terminals:
        for kind, block in blocks:
            if kind == "text":
                assert [line for line in block.splitlines() if line not in printed] == [], printed
            elif kind == "python":
                await asyncio.to_thread(exec, block, {})
            elif block == "duckbrain-proxy serve\n":
                await terminals.enter_async_context(serving())
            else:
                if block.startswith("mv "):
                    before_losses.append(records(brain))
                printed = ""
                for line in block.replace("\\\n", "").splitlines():
                    variables.update(re.findall(r"^export (\w+)=(\S+)$", line))
                    printed += await run(line, variables)

    assert before_losses == [records(brain)] * 2
    assert len(records(brain)) == 13
    assert receiver.events == ["test"]
