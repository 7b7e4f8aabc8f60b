"""The bridge against a real DuckBrain, whose command line DUCKBRAIN_CONTRACT_COMMAND runs."""

import asyncio
import itertools
import json
import os
import random
import re
import shlex
import signal
import socket
from collections import Counter
from contextlib import suppress
from importlib import import_module

import aiohttp
import pytest

from outbox.entry import OPEN
from outbox.reader import read_only
from tests.process.conftest import Served

COMMAND = shlex.split(os.environ.get("DUCKBRAIN_CONTRACT_COMMAND", ""))
ROUNDS, AGENTS = 12, 4

pytestmark = [
    pytest.mark.skipif(not COMMAND, reason="DUCKBRAIN_CONTRACT_COMMAND does not name a real DuckBrain"),
    pytest.mark.real_time,
    pytest.mark.timeout(400),
]


def free_port():
    """For a server that must come back at the same address."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def confined(folder):
    """The options of a process that keeps its store, settings and process id in `folder`."""
    folder.mkdir(exist_ok=True)
    places = dict.fromkeys(["HOME", "TMPDIR", "DUCKBRAIN_DATA_DIR"], str(folder))
    return {"cwd": folder, "env": {"PATH": os.environ["PATH"], **places}}


class Real:
    def __init__(self, folder, session):
        self.folder, self._session, self._port = folder, session, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    async def start(self):
        arguments = ["http", f"--port={self._port}", "--auth=none", "--rate-limit=1000000"]
        self._process = await asyncio.create_subprocess_exec(*COMMAND, *arguments, **confined(self.folder))
        while True:
            with suppress(aiohttp.ClientError):
                async with self._session.get(f"{self.url}/api/namespaces"):
                    return
            assert self._process.returncode is None
            await asyncio.sleep(0.1)

    async def kill(self):
        self._process.kill()
        await self._process.wait()


@pytest.fixture
def sdk():
    return import_module("tests.behaviour.mcp.sdk")


@pytest.fixture
async def real(tmp_path, session):
    real = Real(tmp_path / "daemon", session)
    await real.start()
    yield real
    await real.kill()


@pytest.fixture
async def proxy(tmp_path, session, real):
    proxy = Served(session, tmp_path / "state" / "outbox.db", real.url)
    proxy.flags = ("--listen", f"127.0.0.1:{free_port()}", "--deadline", "3", "--settle", "2")
    yield await proxy.start(*proxy.flags)
    await proxy.stop()


async def transcript(client, sdk):
    """Every tool but the two that probe and start a daemon on port 3000."""
    seen = [client.server_info, client.server_capabilities, (await client.list_tools()).tools]
    flags = []

    async def call(name, /, **arguments):
        result = await client.call_tool(name, arguments)
        [text] = [each.text for each in result.content]
        seen.append(
            (name, re.sub(r'[0-9a-f-]{36}|\d{4}-\d\d-\d\dT[\d:.]+Z|"/[^"]*/(?=namespaces)', "…", text))
        )
        flags.append((name, result.is_error, '"success": false' in text))
        return result

    await call("create_namespace", name="notes")
    await call("switch_namespace", name="missing")
    await call("switch_namespace", name="notes")
    first = await call("remember", **sdk.memory("/a/b", "naïve 🦆", attributes={"n": 1.5, "tags": ["x"]}))
    await call("remember", **sdk.memory("/a/c", namespace="default"))
    await call("remember", **sdk.memory(domain="no such domain"))
    await call("recall", key="/a/b")
    await call("recall", keyPrefix="/a", namespace="default")
    await call("list_keys", prefix="/")
    await call("list_namespaces")
    await call("get_compaction_stats")
    await call("squash", dryRun=True)
    for _ in range(2):
        await call("forget", id=sdk.said(first)["id"])
    await call("recall", key="/a/b")
    await call("create_namespace", name="spare")
    await call("delete_namespace", name="spare", confirm=True)
    await call("no_such_tool")
    return seen, flags


async def test_the_bridge_gives_what_duckbrain_s_own_stdio_server_gives(proxy, sdk, tmp_path):
    own = sdk.StdioServerParameters(
        command=COMMAND[0], args=[*COMMAND[1:], "stdio"], **confined(tmp_path / "own")
    )
    async with sdk.Client(own) as client:
        expected, expected_flags = await transcript(client, sdk)
    async with sdk.over_stdio(proxy.url, proxy.outbox) as client:
        seen, flags = await transcript(client, sdk)

    assert seen == expected
    for (name, was_error, has_failed), (_, is_error, _) in zip(expected_flags, flags, strict=True):
        assert is_error == was_error or (name in ("remember", "forget") and has_failed and is_error)


async def test_each_memory_has_one_record_across_kills(proxy, real, sdk, tmp_path):
    """Agents call again when they get no answer or are told to, and never for a memory that is queued."""
    chance, numbers, pid_file = random.Random(12), itertools.count(), tmp_path / "bridge.pid"
    under = ("sh", "-c", 'echo $$ >"$0"; exec "$@"', pid_file)
    unanswered, told, stop = [], Counter(), asyncio.Event()

    async def agent(client):
        while unanswered or not stop.is_set():
            key = unanswered.pop() if unanswered else f"/memory/{next(numbers)}"
            try:
                result = await client.call_tool("remember", sdk.memory(key, key, namespace="kills"))
            except import_module("mcp").MCPError:
                told["nothing"] += 1
                unanswered.append(key)
                return
            assert not result.is_error or "need not be sent again" in sdk.said(result)["error"]
            told["queued" if result.is_error else "stored"] += 1

    for victim in itertools.islice(itertools.cycle(["bridge", "proxy", "duckbrain"]), ROUNDS):
        stop.clear()
        async with (
            sdk.over_stdio(proxy.url, proxy.outbox, under=under) as client,
            asyncio.TaskGroup() as agents,
        ):
            await client.list_tools()  # or the SDK asks after a call's result, and fails the call if killed
            for _ in range(AGENTS):
                agents.create_task(agent(client))
            await asyncio.sleep(chance.uniform(0.2, 0.6))
            if victim == "bridge":
                os.kill(int(pid_file.read_text()), signal.SIGKILL)
            elif victim == "proxy":
                await proxy.stop(signal.SIGKILL)
                await asyncio.sleep(chance.uniform(0, 1.5))
                await proxy.start(*proxy.flags)
            else:
                await real.kill()
                await asyncio.sleep(chance.uniform(0, 4))
                await real.start()
            stop.set()
    while True:
        with read_only(proxy.outbox) as queries:
            if not queries.count(OPEN):
                break
        await asyncio.sleep(0.2)

    files = (real.folder / "namespaces" / "kills").rglob("*.jsonl")
    copies = Counter(json.loads(line)["key"] for file in files for line in file.read_text().splitlines())
    print(f"{len(copies)} memories; the agents were told: {dict(told)}")
    assert [(key, count) for key, count in copies.items() if count != 1] == []
    assert len(copies) == next(numbers)
    assert told.keys() == {"stored", "queued", "nothing"}
