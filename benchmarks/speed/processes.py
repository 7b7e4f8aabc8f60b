"""Starts the processes of a measurement, and reads what they have cost. Linux only."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

NO_LIMIT = 1_000_000
_open = build_opener(ProxyHandler({})).open


class Process(NamedTuple):
    url: str
    pid: int
    # From its start until it was ready.
    start_seconds: float

    def cpu_seconds(self, *, of_loop: bool = False) -> float:
        """Of all its threads, or of the first alone."""
        task = f"{self.pid}/task/{self.pid}" if of_loop else self.pid
        fields = Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    @property
    def peak_megabytes(self) -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000

    def metric(self, name: str, *labels: str) -> float:
        """The sum of a metric's samples: all of them, or those with one of these label values."""
        with _open(f"{self.url}/_proxy/metrics", timeout=30) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        samples = [each for family in families for each in family.samples]
        named = [each for each in samples if each.name == f"duckbrain_proxy_{name}"]
        assert named, name
        return sum(each.value for each in named if not labels or set(each.labels.values()) & set(labels))


@contextmanager
def _running(
    *arguments: str, stdout: int | None = None, stderr: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, stdout=stdout, stderr=stderr, env=_environment()) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def peer(*arguments: object) -> Iterator[Process]:
    """A server of `peers.py`."""
    with _running("benchmarks.speed.peers", *map(str, arguments), stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield Process(process.stdout.readline().decode().strip(), process.pid, 0)


@contextmanager
def proxy(upstream: str, outbox: Path, *flags: str) -> Iterator[Process]:
    """A real `serve`, logging to a file as it would in production."""
    log, started = outbox.with_suffix(".log"), time.monotonic()
    arguments = ["--upstream", upstream, "--listen", "127.0.0.1:0", "--outbox", str(outbox), *flags]
    with log.open("wb") as file, _running("proxy", "serve", *arguments, stderr=file) as process:
        while not (line := next((each for each in log.read_text().splitlines() if "listening" in each), "")):
            if process.poll() is not None:
                raise SystemExit(f"the proxy did not start: {log.read_text()}")
            time.sleep(0.005)
        url = json.loads(line)["url"]
        wait_for(f"{url}/_proxy/ready")
        yield Process(url, process.pid, time.monotonic() - started)


def wait_for(url: str) -> None:
    for _ in range(600):
        try:
            with _open(url, timeout=30):
                return
        except (URLError, ConnectionError):
            time.sleep(0.1)
    raise SystemExit(f"{url} does not answer with success")


DUCKBRAIN_HELP = (
    "runs DuckBrain on 127.0.0.1:{port}, with a rate limit of {limit} and no auth. It is started in an empty "
    "folder, and must keep its namespaces there"
)


@contextmanager
def duckbrain(command: str, folder: Path, limit: int = NO_LIMIT) -> Iterator[str]:
    """A real DuckBrain with its store in `folder`/namespaces. Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [word.format(port=port, limit=limit) for word in shlex.split(command)]
    with (
        (folder / "duckbrain.log").open("wb") as log,
        subprocess.Popen(words, cwd=folder, stdout=log, stderr=log, env=_environment()) as server,
    ):
        try:
            wait_for(f"http://127.0.0.1:{port}/health")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def _environment() -> dict[str, str]:
    """Without the user's own settings, which could name a store or an outbox that is in use."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("DUCKBRAIN_")}
    return others | {"XDG_CONFIG_HOME": os.devnull}
