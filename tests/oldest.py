"""`make test-oldest`: the installed command serves, takes a write and stops, on the oldest dependencies.

With `pins` it prints those. It uses no test library, since that would bring versions of its own.
"""

import asyncio
import json
import re
import sys
import tempfile
import tomllib
from asyncio.subprocess import PIPE
from pathlib import Path

COMMAND = Path(sys.executable).with_name("duckbrain-proxy")


def pins():
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    return ["==".join(re.match(r"(.+?)>=([^,]+)", each).groups()) for each in project["dependencies"]]


async def use(url):
    import aiohttp

    async with aiohttp.ClientSession(url, headers={"X-API-Key": "key"}, raise_for_status=True) as session:
        narration = {"key": "/tick/1", "domain": "event", "content": "a narration"}
        async with session.post("/api/memories?namespace=h3", json=narration) as answer:
            assert answer.headers["Outbox-State"] == "confirmed"
        for target in ("/health", "/_proxy/", "/_proxy/ready", "/_proxy/metrics"):
            async with session.get(target) as answer:
                assert await answer.read()


async def main(folder):
    from proxy.testing import StandIn

    outbox = ("--outbox", folder / "outbox.db")
    async with asyncio.timeout(60), StandIn(folder / "namespaces", api_keys=["key"]) as brain:
        (key := folder / "api.key").write_text("key")
        flags = ("--listen", "127.0.0.1:0", "--upstream", brain.url, "--api-key-file", key, *outbox)
        serve = await asyncio.create_subprocess_exec(COMMAND, "serve", *flags, stderr=PIPE)
        try:
            first = await serve.stderr.readline()
            assert b"proxy.listening" in first, (first + await serve.stderr.read()).decode()
            await use(json.loads(first)["url"])
            status = await asyncio.create_subprocess_exec(COMMAND, "status", *outbox)
            assert (await status.wait(), len(brain.records("h3"))) == (0, 1)
            serve.terminate()
            assert await serve.wait() == 0
        finally:
            if serve.returncode is None:
                serve.kill()


if __name__ == "__main__":
    if sys.argv[1:] == ["pins"]:
        print(*pins(), sep="\n")
    else:
        with tempfile.TemporaryDirectory() as temporary:
            asyncio.run(main(Path(temporary)))
