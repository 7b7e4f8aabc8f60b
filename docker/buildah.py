"""Builds and runs the image with no container engine and no image registry, for `check_image.py`."""

import ast
import asyncio
import json
import os
import platform
import shlex
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Those that Docker gives a container. Buildah's are among them.
_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
_PIP_SETTINGS = ("index-url", "trusted-host", "proxy", "cert")


class Failed(Exception):
    """The message names what went wrong."""


class Result(NamedTuple):
    status: int
    output: str


async def attempt(*command: object) -> Result:
    process = await asyncio.create_subprocess_exec(
        *map(str, command), stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    )
    output, errors = await process.communicate()
    status = await process.wait()
    return Result(status, (output + errors if status else output).decode(errors="replace").strip())


async def run(*command: object) -> str:
    status, output = await attempt(*command)
    if status:
        raise Failed(f"{shlex.join(map(str, command))} exited {status}:\n{output}")
    return output


def keeping(*capabilities: str) -> str:
    """The flag that drops all others. After `--cap-drop=ALL`, buildah 1.28 adds none back."""
    return "--cap-drop=" + ",".join(f"CAP_{each}" for each in sorted(_CAPABILITIES.difference(capabilities)))


async def make_base(tarball: Path) -> None:
    """This machine's release of Debian with Python, from the mirror that its apt uses."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    query = ("--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {release}")
    mirrors = (await run("apt-get", "indextargets", *query)).split()
    if not mirrors:
        raise Failed(f"apt knows no mirror of Debian {release}; run `apt-get update`, or give --base")
    await run(
        "mmdebstrap", "--variant=apt", "--include=python3-venv,ca-certificates", release, tarball, mirrors[0]
    )


async def _pip_mounts(folder: Path) -> list[str]:
    """Lends the build this machine's way to its package index, as mounts, which the image doesn't keep."""
    listing = await run(sys.executable, "-m", "pip", "config", "list")
    given = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {
        name: " ".join(ast.literal_eval(given[key]).split())
        for section in ("global", "install", ":env:")
        for name in _PIP_SETTINGS
        if (key := f"{section}.{name}") in given
    }
    mounts = [f"--volume={folder / 'pip.conf'}:/etc/pip.conf:ro"]
    if "cert" in settings:
        mounts.append(f"--volume={settings['cert']}:/etc/pip.pem:ro")
        settings["cert"] = "/etc/pip.pem"
    (folder / "pip.conf").write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    return mounts


class Image(NamedTuple):
    buildah: tuple[str, ...]
    name: str
    # What an engine would read: User, Entrypoint, Cmd, Volumes, Healthcheck.
    config: dict[str, Any]

    @classmethod
    async def build(cls, base: Path, folder: Path) -> "Image":
        """Everything is stored under `folder`."""
        buildah = ("buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run")
        scratch = await run(*buildah, "from", "scratch")
        await run(*buildah, "add", scratch, base, "/")
        await run(*buildah, "config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", scratch)
        base_id = await run(*buildah, "commit", "--quiet", "--rm", scratch, "base")
        await run(
            *buildah,
            *("build", "--isolation=chroot", "--pull-never", "--tag=duckbrain-proxy"),
            # The OCI format has no place for a health check.
            "--format=docker",
            f"--build-arg=BASE_IMAGE={base_id}",
            *await _pip_mounts(folder),
            *("--file", ROOT / "docker/Dockerfile", ROOT),
        )
        about = json.loads(await run(*buildah, "inspect", "--type=image", "duckbrain-proxy"))
        return cls(buildah, "duckbrain-proxy", about["Docker"]["config"])

    @asynccontextmanager
    async def container(self, volume: Path, *flags: str, **variables: str) -> AsyncIterator["Container"]:
        """A new container, with `volume` where the image wants one. `flags` are for `buildah run`."""
        name = await run(*self.buildah, "from", "--pull-never", self.name)
        root = Path(await run(*self.buildah, "mount", name))
        [target] = self.config["Volumes"]
        if not await asyncio.to_thread(volume.exists):
            # As an engine fills a new named volume, owner and mode included.
            await run("cp", "--archive", f"{root}{target}", volume)
        # Otherwise buildah mounts an empty volume of its own there, and either of the two may win.
        await run(*self.buildah, "config", f"--volume={target}-", name)
        options = [f"--volume={volume}:{target}", *(f"--env={k}={v}" for k, v in variables.items())]
        prefix = [*self.buildah, "run", "--isolation=chroot", *flags, *options, name, "--"]
        container = Container(self.config, prefix, root)
        try:
            yield container
        finally:
            await container.kill()
            await run(*self.buildah, "rm", name)


class Container:
    _buildah: Process | None = None

    def __init__(self, config: dict[str, Any], prefix: list[str], root: Path) -> None:
        self.root = root
        self._config = config
        self._prefix = prefix

    async def exec(self, *command: str) -> Result:
        return await attempt(*self._prefix, *command)

    async def health(self) -> Result:
        form, *command = self._config["Healthcheck"]["Test"]
        return await self.exec(*(command if form == "CMD" else ["sh", "-c", *command]))

    async def start(self, *arguments: str) -> None:
        """As `docker run IMAGE ARGUMENTS`."""
        command = [*self._prefix, *self._config["Entrypoint"], *(arguments or self._config["Cmd"])]
        self._buildah = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
        )

    async def logged(self, event: str) -> dict[str, Any]:
        """Waits for the next log line of that event."""
        assert self._buildah
        assert self._buildah.stdout
        passed = ""
        async for line in self._buildah.stdout:
            with suppress(ValueError):
                fields: dict[str, Any] = json.loads(line)
                if fields["event"] == event:
                    return fields
            passed += line.decode(errors="replace")
        raise Failed(f"the container ended without logging {event}:\n{passed}")

    def processes(self) -> list[int]:
        """The container's own processes. The first is the one that an engine would signal."""
        if self._buildah is None or self._buildah.returncode is not None:
            return []
        return [pid for pid in _descendants(self._buildah.pid) if not _is_buildah(pid)]

    async def wait(self) -> int:
        assert self._buildah
        return await self._buildah.wait()

    async def kill(self) -> None:
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if self._buildah:
            await self.wait()


def _descendants(pid: int) -> Iterator[int]:
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                yield child
                yield from _descendants(child)


def _is_buildah(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"buildah")
    return True
