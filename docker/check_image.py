"""`make test-image`: builds the image and runs it in front of the stand-in for DuckBrain."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import click

from docker.buildah import ROOT, Container, Failed, Image, keeping, make_base, run
from proxy.testing import StandIn

_API_KEY, _OPERATORS_KEY = "key-of-the-image-check", "key-of-its-operator"
_PATIENCE = 180
_DUCKBRAINS_USER = "1234"


def check(claim: str, holds: bool, seen: object) -> None:
    if not holds:
        raise Failed(f"not true: {claim}\nseen: {seen}")
    click.echo(f"ok  {claim}")


async def write(url: str, key: str) -> tuple[int, dict[str, Any]]:
    body = {"key": key, "domain": "event", "content": f"narration of {key}"}
    headers = {"X-API-Key": _API_KEY}
    async with aiohttp.request(
        "POST", f"{url}/api/memories?namespace=h3", json=body, headers=headers
    ) as reply:
        return reply.status, await reply.json()


async def check_health(claim: str, container: Container, *, says: str = "") -> None:
    result = await container.health()
    check(claim, result.status == (1 if says else 0) and says in result.output, result)


async def check_status(claim: str, container: Container, **counts: int) -> None:
    result = await container.exec("duckbrain-proxy", "status", "--json")
    report = json.loads(result.output) if result.status == 0 else {"counts": {}}
    found = {state: count for state, count in report["counts"].items() if count}
    check(claim, found == counts and report["running"], result)


async def first_life(container: Container, brain: StandIn) -> None:
    """The image's own command, set by variables. Leaves an entry open."""
    await check_health("the health check fails before the start", container, says="not listening")
    await container.start()
    url = (await container.logged("proxy.listening"))["url"]
    first = container.processes()[0]
    user = await run("stat", "--format=%u", f"/proc/{first}")
    check(f"it runs as user {user}, not as root", user != "0", user)
    await check_health("the health check finds a port set by a variable", container)

    status, answer = await write(url, "/tick/1")
    stored = [record["id"] for record in brain.records("h3", "/tick/1")]
    check("a write is confirmed, and stored once", (status, stored) == (201, [answer.get("id")]), answer)

    await brain.stop()
    status, answer = await write(url, "/tick/2")
    check(
        "a write in an outage is recorded", (status, answer.get("code")) == (503, "WRITE_UNCONFIRMED"), answer
    )
    await check_health("the health check passes in the outage", container)
    await check_status("`status` finds the outbox without flags", container, confirmed=1, pending=1)

    os.kill(first, signal.SIGTERM)
    await container.logged("proxy.stopped")
    status = await container.wait()
    check("SIGTERM to the first process stops the proxy, with status 0", status == 0, status)
    written = await run("find", container.root, "-uid", user, "-type", "f")
    check("it wrote no file outside the volume", not written, written)


async def second_life(container: Container, brain: StandIn) -> None:
    """A flag overrides the variable. Only the volume holds the open entry and its sealed API key."""
    await brain.start()
    await container.start("serve", "--listen", "127.0.0.2:0")
    line = await container.logged("proxy.listening")
    check("a new container on the volume finds the open entry", line["open"] == 1, line)
    line = await container.logged("write.confirmed")
    stored = [record["id"] for record in brain.records("h3", "/tick/2")]
    check("it delivers the entry, once, with the caller's API key", stored == [line["memory_id"]], stored)
    await check_status("both entries are confirmed", container, confirmed=2)
    await check_health("the health check finds an address set by a flag", container)
    os.kill(container.processes()[0], signal.SIGSTOP)
    await check_health("the health check fails when the proxy hangs", container, says="no answer")


async def as_under_compose(container: Container, brain: StandIn) -> None:
    """It starts as root, with another user's store and with the volume of the lives before."""
    ids = {record["id"] for record in brain.records("h3")}
    await run("chown", "--recursive", f"{_DUCKBRAINS_USER}:{_DUCKBRAINS_USER}", brain.root.parent)
    await container.start()
    await container.logged("proxy.listening")
    status = await run("grep", "-E", "^(Uid|Gid|CapPrm):", f"/proc/{container.processes()[0]}/status")
    expected = ["Uid:", *[_DUCKBRAINS_USER] * 4, "Gid:", *[_DUCKBRAINS_USER] * 4, "CapPrm:", "0" * 16]
    check("it becomes the store's owner, with no capability", status.split() == expected, status)
    await check_health("the health check passes when it is started as root", container)
    await check_status("it has kept its outbox", container, confirmed=2)

    await asyncio.to_thread(shutil.rmtree, brain.root)
    result = await container.exec("duckbrain-proxy", "recover", "--apply")
    back = {record["id"] for record in brain.records("h3")}
    check(
        "`recover --apply` brings a lost store back with its ids", (result.status, back) == (0, ids), result
    )
    foreign = await run("find", brain.root, "!", "-uid", _DUCKBRAINS_USER)
    check("all that it wrote is DuckBrain's", not foreign, foreign)


async def check_image(base: Path | None, folder: Path) -> None:
    if base is None:
        click.echo("making the base")
        await make_base(base := folder / "base.tar")
    click.echo("building the image")
    image = await Image.build(base, folder)
    async with (
        asyncio.timeout(_PATIENCE),
        StandIn(folder / "duckbrain/namespaces", api_keys=[_API_KEY, _OPERATORS_KEY]) as brain,
    ):
        variables = {
            "DUCKBRAIN_API_KEY": _OPERATORS_KEY,
            "DUCKBRAIN_PROXY_UPSTREAM": brain.url,
            "DUCKBRAIN_PROXY_LISTEN": "127.0.0.1:0",
        }
        [capabilities] = re.findall(r"cap_add: \[(.*)\]", (ROOT / "docker/compose.yaml").read_text())
        of_compose = [
            *("--user=0:0", keeping(*capabilities.split(", "))),
            *(f"--volume={brain.root.parent}:/duckbrain", "--env=DUCKBRAIN_PROXY_STORE=/duckbrain"),
        ]
        plain = ["--cap-drop=ALL"]
        for life, flags in ((first_life, plain), (second_life, plain), (as_under_compose, of_compose)):
            async with image.container(folder / "volume", *flags, **variables) as container:
                await life(container, brain)


@click.command()
@click.option(
    "--base",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A tarball of a root file system with Python, in place of a new one from mmdebstrap.",
)
def main(base: Path | None) -> None:
    """Build the image with buildah, run it, and check what it does."""
    if missing := [tool for tool in ["buildah"] + ["mmdebstrap"] * (not base) if not shutil.which(tool)]:
        raise click.ClickException(f"{' and '.join(missing)} must be installed")
    if os.geteuid() != 0:
        raise click.ClickException("run this as root, which it needs to start a process as the image's user")
    if os.getpid() != 1:
        # A chroot hides no process. In a namespace of its own, the health check can't find another run's
        # proxy, and nothing outlives a failure.
        os.execvp("unshare", ["unshare", "--pid", "--kill-child", "--mount-proc", *sys.orig_argv])
    with tempfile.TemporaryDirectory(prefix="duckbrain-proxy-image-") as folder:
        try:
            asyncio.run(check_image(base, Path(folder)))
        except Failed as error:
            raise click.ClickException(str(error)) from None
        except TimeoutError:
            raise click.ClickException(f"the next check did not end within {_PATIENCE} s") from None


if __name__ == "__main__":
    main()
