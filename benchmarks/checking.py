"""What the checks of `serve` take of DuckBrain's rate limit, and what they cost live writes.

Each case runs two real `serve` processes side by side, one with its checks and one without, on equal
outboxes. All cases run at once, as they mostly wait. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import shutil
import statistics
import time
from bisect import bisect_left
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp

from benchmarks.speed.processes import proxy
from proxy.engine.interface import Policy
from proxy.testing import Seen, StandIn

_CALLER, _OPERATOR = "the-callers-key", "the-operators-key"
# DuckBrain's requests a minute, and the callers' writes a minute. A write takes two requests.
_CASES = ((100, 30), (100, 45), (6000, 300))
_RECORDS_EACH = 3


class Run(NamedTuple):
    # How long each live write took, and how many got no success.
    seconds: list[float]
    failed: int
    # The checks' requests in the busiest minute, and the namespaces that they got to.
    busiest: int
    checked: int


@asynccontextmanager
async def _serving(brain: StandIn, folder: Path, *flags: str) -> AsyncIterator[str]:
    with ExitStack() as stack:
        started = await asyncio.to_thread(stack.enter_context, proxy(brain.url, folder / "outbox.db", *flags))
        yield started.url
        await asyncio.to_thread(stack.close)  # the stand-in must go on answering while the proxy stops


async def _write(session: aiohttp.ClientSession, url: str, namespace: int, tick: int) -> tuple[float, bool]:
    body = {"key": f"/tick/{tick}", "domain": "event", "content": f"the narration of tick {tick} " * 10}
    began = time.monotonic()
    async with session.post(f"{url}/api/memories?namespace=space{namespace}", json=body) as response:
        return time.monotonic() - began, response.status == 201


async def _seed(session: aiohttp.ClientSession, folder: Path, namespaces: int) -> None:
    async with StandIn(folder / "namespaces") as brain, _serving(brain, folder, "--verify-interval=0") as url:
        for first in range(0, namespaces, 10):
            spaces = range(first, min(first + 10, namespaces))
            writes = (_write(session, url, each, tick) for each in spaces for tick in range(_RECORDS_EACH))
            assert all(is_stored for _, is_stored in await asyncio.gather(*writes))


async def _run(
    session: aiohttp.ClientSession,
    folder: Path,
    case: tuple[int, int],
    flag: str,
    options: argparse.Namespace,
) -> Run:
    limit, rate = case
    times: list[float] = []
    checked = set()

    def note(seen: Seen) -> bool:
        if _OPERATOR in seen.headers.values():
            times.append(time.monotonic())
            checked.add(seen.query.get("namespace"))
        return False

    (folder / "key").write_text(_OPERATOR)
    brain = StandIn(folder / "namespaces", api_keys=[_CALLER, _OPERATOR], rate_limit=limit)
    async with brain, _serving(brain, folder, f"--api-key-file={folder / 'key'}", flag) as url:
        brain.inject(None, on=note, times=None)  # type: ignore[arg-type]  # it never applies
        writes = []
        for number in range(round(options.seconds * rate / 60)):
            space = number * 37 % options.namespaces
            writes.append(asyncio.create_task(_write(session, url, space, _RECORDS_EACH + number)))
            await asyncio.sleep(60 / rate)
        answers = await asyncio.gather(*writes)
    busiest = max((bisect_left(times, at + 60) - place for place, at in enumerate(times)), default=0)
    return Run([took for took, _ in answers], sum(not ok for _, ok in answers), busiest, len(checked))


async def _measure(work: Path, options: argparse.Namespace) -> list[Run]:
    async with aiohttp.ClientSession(headers={"X-API-Key": _CALLER}) as session:
        (work / "seed").mkdir()
        await _seed(session, work / "seed", options.namespaces)
        runs = [
            _run(session, shutil.copytree(work / "seed", work / f"{case}{flag}"), case, flag, options)
            for case in _CASES
            for flag in ("--verify-interval=15m", "--verify-interval=0")
        ]
        return await asyncio.gather(*runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--namespaces", type=int, default=800)
    parser.add_argument("--seconds", type=float, default=600, help="how long the callers write")
    options = parser.parse_args()
    with TemporaryDirectory() as work:
        runs = asyncio.run(_measure(Path(work), options))
    all_met = True
    for (limit, rate), on, off in zip(_CASES, runs[::2], runs[1::2], strict=True):
        is_met = 0 < on.busiest <= limit / 4 and not on.failed and max(on.seconds) < Policy().deadline
        all_met &= is_met
        print(
            f"limit {limit}/min, {rate} writes/min: the checks took {on.busiest / limit:.1%} of the limit in "
            f"their busiest minute, and got to {on.checked} namespaces; the median write took "
            f"{statistics.median(on.seconds) / statistics.median(off.seconds):.2f} times as long as without "
            f"them, the slowest {max(on.seconds):.2f} s (without: {max(off.seconds):.2f} s); {on.failed} of "
            f"{len(on.seconds)} failed: {'met' if is_met else 'MISSED'}"
        )
    raise SystemExit(0 if all_met else 1)


if __name__ == "__main__":
    main()
