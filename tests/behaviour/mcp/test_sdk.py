"""Sessions of the official SDK, and the bridge as a real process."""

import asyncio
import json
import os
import re
import signal
import sys
import sysconfig
from asyncio.subprocess import PIPE
from importlib import import_module
from operator import itemgetter

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.cli.serve import bridge_route, mcp
from proxy.testing import Fault
from tests.behaviour.engine.helpers import contents
from tests.behaviour.mcp.calls import everywhere, initialize, output, remember, sends, tool_call
from tests.harness import ROOT
from tests.manual import section

pytestmark = pytest.mark.real_time

BRIDGE = (sys.executable, "-W", "error", "-m", "proxy", "mcp")


@pytest.fixture(scope="module")
def sdk():
    return import_module("tests.behaviour.mcp.sdk")


async def run(*command, given=b"", **environment):
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env=os.environ | environment,
    )
    printed, said = await process.communicate(given)
    assert process.returncode == 0, said
    return printed.decode(), said.decode()


@pytest.mark.parametrize("transport", ["over_stdio", "over_http"])
async def test_a_session_and_then_one_that_begins_in_an_outage(idle_rig, brain, sdk, transport):
    rig, connect = await idle_rig.start(), getattr(sdk, transport)
    async with connect(rig.url, rig.settings.outbox) as client:
        tools = (await client.list_tools()).tools
        written = await client.call_tool("remember", sdk.memory(namespace="h3"))
        found = await client.call_tool("recall", {"key": "/k", "namespace": "h3"})
    assert sdk.said(found)["memories"][0]["id"] == sdk.said(written)["id"]

    await brain.stop()
    await rig.start(deadline=0.1)
    async with connect(rig.url, rig.settings.outbox) as client:
        assert (await client.list_tools()).tools == tools
        queued = await client.call_tool("remember", sdk.memory(text="queued", namespace="h3"))
        unread = await client.call_tool("recall", {"key": "/k", "namespace": "h3"})
    assert (queued.is_error, "need not be sent again" in sdk.said(queued)["error"]) == (True, True)
    assert (unread.is_error, "connection refused" in sdk.said(unread)["error"]) == (True, True)
    await brain.start()
    await (await rig.start()).drained()
    assert contents(brain) == ["a memory", "queued"]


async def test_a_memory_in_flight_when_serve_is_killed_is_written_once(served, brain, sdk):
    brain.api_keys = ["the-key"]
    await served.start()
    held = brain.inject(Fault.hold(store_first=True), on="remember")
    environment = {"DUCKBRAIN_API_KEY": "the-key", "DUCKBRAIN_NAMESPACE": "h3"}
    async with sdk.over_stdio(served.url, served.outbox, **environment) as client:
        calling = asyncio.create_task(client.call_tool("remember", sdk.memory()))
        await held.reached.wait()
        await served.stop(signal.SIGKILL)

        assert [sdk.said(await calling)["id"]] == [record["id"] for record in brain.records("h3")]
    assert len(sends(brain)) == 1


async def test_standard_output_has_the_protocol_only_and_whole_on_non_blocking_pipes(brain, tmp_path):
    large = brain.seed("h3", "/large", "x" * 3_000_000)["embedding_text"]
    # As a Node launcher leaves them.
    launch = (
        "import os, sys; [os.set_blocking(n, False) for n in range(3)]; os.execv(sys.argv[1], sys.argv[1:])"
    )
    brain.api_keys = ["the-key"]
    (tmp_path / "key").write_text("the-key\n")
    calls = [initialize(), remember(text="x" * 3_000_000, call_id=2), remember("no slash", call_id=3)]
    calls.append(tool_call("recall", {"key": "/large", "namespace": "h3"}, 5))
    lines = "\n".join(["{", *map(json.dumps, [*calls, remember(call_id=4)])])
    flags = ["--api", brain.url, "--outbox", tmp_path / "outbox.db", "--api-key-file", tmp_path / "key"]
    printed, said = await run(sys.executable, "-Sc", launch, *BRIDGE, *flags, given=lines.encode())

    responses = {each["id"]: each for each in map(json.loads, printed.splitlines())}
    assert [responses[each]["error"]["code"] for each in (None, 2)] == [-32700, -32600]
    assert [output(responses[each])["success"] for each in (3, 4)] == [False, True]
    assert output(responses[5])["memories"][0]["embedding_text"] == large
    assert [json.loads(line)["event"] for line in said.splitlines()].count("write.rejected") == 1
    assert "the-key" not in printed + said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
async def test_a_signal_ends_the_bridge_once_its_writes_are_answered(rig, brain, number):
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("under nohup, the bridge ignores it too")
    held = brain.inject(Fault.hold(), on="remember")
    flags = ["--api", rig.url, "--outbox", rig.settings.outbox]
    process = await asyncio.create_subprocess_exec(*BRIDGE, *flags, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    process.stdin.write(json.dumps(remember()).encode() + b"\n")
    await held.reached.wait()
    process.send_signal(number)
    held.release()

    assert await process.wait() == 0
    printed, said = await process.communicate()
    assert (output(json.loads(printed))["success"], said) == (True, b"")


async def test_the_manual_s_examples(rig, brain, tmp_path, monkeypatch):
    command = tmp_path / "duckbrain-proxy"
    command.write_text(f'#!/bin/sh\ncd "{ROOT}" && exec "{sys.executable}" -m proxy "$@"\n')
    command.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    printing, piping = re.findall(r"```sh\n(.*?)```", section("http.md", "## The bridge"), re.DOTALL)
    settings = {"DUCKBRAIN_PROXY_API": rig.url, "DUCKBRAIN_PROXY_OUTBOX": str(rig.settings.outbox)}
    (config, _), (piped, timing) = await asyncio.gather(
        run("sh", "-c", printing, **settings),
        run("sh", "-c", piping, **settings, PYTHONPROFILEIMPORTTIME="1"),
    )

    assert json.loads(config)["mcpServers"]["duckbrain"] == {
        "command": f"{sysconfig.get_path('scripts')}/duckbrain-proxy",
        "args": ["mcp", "--api", rig.url, "--outbox", str(rig.settings.outbox), "--namespace", "notes"],
    }
    assert output(json.loads(piped))["success"] is True
    assert everywhere(brain) == {"notes": ["Ducks sleep with one eye open."]}
    imported = {line.rpartition("|")[2].strip() for line in timing.splitlines()}
    assert "proxy.mcp.relay" in imported
    assert imported.isdisjoint({"aiohttp.web", "structlog", "proxy.engine.engine"})


def test_the_printed_entry_works_in_any_folder_and_holds_no_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_text("the-key")
    flags = ["mcp", "--print-config", "--outbox", "o.db", "--api-key-file", "key"]
    result = CliRunner().invoke(
        main, flags, env={"DUCKBRAIN_NAMESPACE": "h3", "DUCKBRAIN_API_KEY": "the-key"}
    )

    arguments = json.loads(result.stdout)["mcpServers"]["duckbrain"]["args"]
    assert "the-key" not in result.output
    monkeypatch.chdir("/")
    config, namespace = itemgetter("config", "namespace")(
        mcp.make_context("mcp", arguments[arguments.index("mcp") + 1 :]).params
    )
    assert (config["outbox"], config["api_key_file"]) == (tmp_path / "o.db", tmp_path / "key")
    assert (namespace, str(bridge_route(config).api)) == ("h3", "http://127.0.0.1:8765")
