"""The MCP bridge: its start beside DuckBrain's own stdio server, and a call beside one straight to the proxy.

python -m benchmarks.bridge --stdio 'node /path/to/bin/duckbrain.js stdio' --upstream http://127.0.0.1:3001

It writes to a namespace of its own in that DuckBrain, and leaves it there.
"""

import argparse
import asyncio
import http.client
import json
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from mcp import Client, StdioServerParameters

from benchmarks.speed.processes import proxy

Json = dict[str, Any]
# Calls a tool, and gives its output.
Caller = Callable[[str, Json], Awaitable[str]]

_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
_HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}


def _request(method: str, params: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


@contextmanager
def _piped(command: list[str], folder: Path) -> Iterator[Callable[[bytes], bytes]]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, cwd=folder) as server:

        def ask(line: bytes) -> bytes:
            assert server.stdin
            assert server.stdout
            os.write(server.stdin.fileno(), line + b"\n")
            return server.stdout.readline()

        try:
            yield ask
        finally:
            server.terminate()


def _start(command: list[str], folder: Path) -> float:
    """Until a client has the tools."""
    began = time.perf_counter()
    with _piped(command, folder) as ask:
        ask(_request("initialize", _HELLO))
        if b'"recall"' not in ask(_request("tools/list", {})):
            raise SystemExit(f"{shlex.join(command)} does not list DuckBrain's tools")
        return time.perf_counter() - began


def _bare(ask: Callable[[bytes], bytes]) -> Caller:
    async def call(tool: str, arguments: Json) -> str:
        response = json.loads(ask(_request("tools/call", {"name": tool, "arguments": arguments})))
        return str(response["result"]["content"][0]["text"])

    return call


def _with_sdk(client: Client) -> Caller:
    async def call(tool: str, arguments: Json) -> str:
        return str((await client.call_tool(tool, arguments)).model_dump()["content"][0]["text"])

    return call


async def _compare(name: str, bridged: Caller, straight: Caller, namespace: str, calls: int) -> None:
    for tool in ("remember", "recall"):
        seconds: dict[Caller, list[float]] = {bridged: [], straight: []}
        for number in range(calls):
            # In turns, and each first in every other one, so that both meet the same machine and namespace.
            for side, call in list(enumerate(seconds))[:: 1 if number % 2 else -1]:
                key = f"/{name}/{side}/{number}"
                memory = {"domain": "event", "attributes": {"n": number}, "embedding_text": "a memory " * 50}
                arguments = {"key": key, "namespace": namespace} | (memory if tool == "remember" else {})
                await asyncio.sleep(0.02)  # so that no call pays for what the other left to do
                began = time.perf_counter()
                output = await call(tool, arguments)
                seconds[call].append(time.perf_counter() - began)
                if key not in output or '"success": false' in output:
                    raise SystemExit(f"{tool} failed: {output}")
        _report(f"`{tool}`, {name} client", seconds[bridged], seconds[straight])


def _report(what: str, bridged: list[float], other: list[float]) -> None:
    ours, theirs = median(bridged), median(other)
    print(f"| {what} | {ours * 1000:.1f} ms | {theirs * 1000:.1f} ms | {ours / theirs:.2f} |", flush=True)


async def _calls(bridge: list[str], url: str, folder: Path, calls: int) -> None:
    namespace = f"bench-{secrets.token_hex(4)}"
    stdio = StdioServerParameters(command=bridge[0], args=bridge[1:], env=dict(os.environ))
    async with Client(stdio) as bridged, Client(f"{url}/mcp") as straight:
        await _compare("SDK", _with_sdk(bridged), _with_sdk(straight), namespace, calls)
    with _piped(bridge, folder) as ask, closing(http.client.HTTPConnection(url.partition("//")[2])) as kept:

        def post(body: bytes) -> bytes:
            kept.request("POST", "/mcp", body, _HEADERS)
            return kept.getresponse().read()

        await _compare("bare", _bare(ask), _bare(post), namespace, calls)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--stdio", required=True, type=shlex.split, help="The command of `duckbrain stdio`.")
    parser.add_argument(
        "--upstream", required=True, help="The URL of a DuckBrain without keys or rate limit."
    )
    parser.add_argument("--starts", type=int, default=9)
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()

    print("| Median of | Bridge | Without it | Ratio |\n|---|---|---|---|")
    with TemporaryDirectory() as name, proxy(options.upstream, outbox := Path(name, "outbox.db")) as served:
        folder = Path(name)
        bridge = [sys.executable, "-m", "proxy", "mcp", "--api", served.url, "--outbox", str(outbox)]
        # The first start of each fills its compiler's cache, and does not count.
        starts = [(_start(bridge, folder), _start(options.stdio, folder)) for _ in range(options.starts + 1)]
        _report("start, until the tools are listed", *(list(each) for each in zip(*starts[1:], strict=True)))
        asyncio.run(_calls(bridge, served.url, folder, options.calls))


if __name__ == "__main__":
    main()
