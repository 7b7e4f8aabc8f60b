"""What each view of the console costs on a large outbox, against a small one.

Each measurement is one signed-in request to a running proxy. Times are the CPU time of this process and its
children, the least of several interleaved rounds. It exits 1 if a target is missed.
"""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp

from benchmarks.inspection import MEMORY_ID, SMALL, build
from outbox.entry import State
from outbox.retention import Bounds
from proxy.cli.output import silence_logs
from proxy.duckbrain.address import parse_address
from proxy.inputs import Endpoint
from proxy.page.links import signer_of
from proxy.reconcile.project import Project, Watch
from proxy.recovery.settings import Checking
from proxy.server.run import running
from proxy.settings import Settings
from proxy.testing import StandIn

# Seconds more than on the small outbox.
_FOR_A_FILTER = 0.5
MOST_TIMES_SMALL = 2
TICKS = 300
VIEWS = [
    "",
    "activity",
    "projects",
    "project?namespace=watched",
    "tick?namespace=watched&number=50",
    "entries/7",
    "entries/3",
    "preview?action=retry&pick=3&pick=5",
    "preview?action=discard&state=parked&until=29d",
    # A preview tries the action on each entry that it lists, so both outboxes must list as many.
    "preview?action=retry&state=parked&after={all_but_five}",
    "entries",
    "entries?before=60",
    "entries?after=0",
    "entries?state=confirmed",
    "entries?state=parked",
    "entries?state=open",
    "entries?state=confirmed,rejected",
    "entries?namespace=h3",
    "entries?namespace=retired",
    "entries?namespace=none",
    "entries?key=/project/",
    "entries?key=/project/h3/tick/7777",
    "entries?key=/none",
    "entries?id=7",
    f"entries?id={MEMORY_ID}",
    "entries?cause=refused",
    "entries?cause=unreachable",
    "entries?finding=entries_parked:other",
    "entries?since=7d",
    "entries?until=15d",
    "entries?state=parked&namespace=h3",
    "entries?state=confirmed&namespace=retired",
    "entries?state=rejected&key=/project/&since=29d",
    "entries?state=confirmed&namespace=h3&key=/project/h3/&since=20d&until=10d",
    # A fifth of all entries have this prefix, and no recent one does.
    "entries?key=/project/retired/",
    "entries?namespace=h3&key=/project/retired/",
    "entries?namespace=h3&key=/project/h3/",
]


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def watched_project(brain: StandIn, ledger: Path) -> Watch:
    ticks = range(1, TICKS + 1)
    ledger.write_text("".join(json.dumps({"tick_number": tick, "detail": "work"}) + "\n" for tick in ticks))
    for tick in (tick for tick in ticks if tick % 25):
        brain.seed("watched", f"/tick/{tick}", "a narration")
    return Watch(Project("watched", events=ledger), interval=3600)


async def signed_in(stack: AsyncExitStack, settings: Settings) -> aiohttp.ClientSession:
    proxy = await stack.enter_async_context(running(settings))
    await proxy.watchers.by_name["watched"].round()
    signer = signer_of(settings.outbox)
    assert signer
    jar = aiohttp.CookieJar(unsafe=True)  # for an address in place of a name
    session = await stack.enter_async_context(aiohttp.ClientSession(signer.url, cookie_jar=jar))
    ticket = signer.link().partition("?ticket=")[2]
    await session.post("/_proxy/sign-in", data={"ticket": ticket}, raise_for_status=True)
    return session


async def measured(session: aiohttp.ClientSession, view: str) -> tuple[float, int]:
    """Its time, and the entries that it lists."""
    began = cpu_seconds()
    page = await (await session.get(f"/_proxy/{view}", raise_for_status=True)).read()
    return cpu_seconds() - began, page.count(b'<li id="entry-')


async def run(folder: Path, large: int, rounds: int) -> dict[str, list[tuple[float, int]]]:
    async with AsyncExitStack() as stack:
        brain = await stack.enter_async_context(StandIn(folder / "namespaces"))
        watch, sessions = watched_project(brain, folder / "events.jsonl"), []
        for count in (SMALL, large):
            # A backlog that is parked stays. No record is in the stand-in, so nothing is to be checked.
            build(folder / f"{count}.db", count, State.PARKED)
            settings = Settings(
                folder / f"{count}.db",
                parse_address(brain.url),
                Endpoint("127.0.0.1", 0),
                bounds=Bounds(retention=60 * 86400),
                watches=(watch,),
                checking=Checking(interval=0),
            )
            sessions.append((count, await signed_in(stack, settings)))
        least = {}
        for view in VIEWS:
            asked = [(session, view.format(all_but_five=count - 5)) for count, session in sessions]
            times = [[await measured(*each) for each in asked] for _ in range(rounds)]
            least[view] = [min(each) for each in zip(*times, strict=True)]
        return least


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    silence_logs()
    with tempfile.TemporaryDirectory() as folder:
        least = asyncio.run(run(Path(folder), options.entries, options.rounds))

    print(f"{SMALL:>13,} {options.entries:>13,}  ratio  (CPU ms, entries listed)")
    missed = False
    for view, (small, large) in least.items():
        ratio = large[0] / small[0]
        # A filter may read many entries to find few, but does so off the thread that records writes.
        is_filtered = view.startswith(("entries?", "preview?"))
        most = small[0] + _FOR_A_FILTER if is_filtered else small[0] * MOST_TIMES_SMALL
        missed |= (is_missed := large[0] > most)
        times = " ".join(f"{seconds * 1000:9.1f} {listed:3}" for seconds, listed in (small, large))
        print(f"{times} {ratio:6.2f}  /_proxy/{view}{'  MISSED' * is_missed}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
