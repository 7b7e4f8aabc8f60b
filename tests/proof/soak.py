"""`make soak`: many simulated runs, and many kills of a real process, on every core."""

import argparse
import asyncio
import gc
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.testing.world import GENERATIONS
from tests.proof.kills import kill_under_load
from tests.proof.recovery import simulation as recovery
from tests.proof.simulation import never_occurred, simulate_all

_BLOCK = 100


def _kill(generation, kills):
    with TemporaryDirectory() as folder:
        violations, tally = asyncio.run(kill_under_load(Path(folder), kills=kills, generation=generation))
    return [f"killing on {generation}: {kind}: {detail}" for kind, detail in violations], tally


def _report(title, jobs):
    """Print what these jobs found, and give the number of their failures and their tally."""
    failures, tally = 0, Counter()
    for done, job in enumerate(jobs, 1):
        found, counted = job.result()
        failures += len(found)
        tally.update(counted)
        print(*(f"{each}\n" for each in found), sep="", end="", flush=True)
        if done % 10 == 0:
            print(f"{done * _BLOCK:,} so far, {failures} failed", file=sys.stderr, flush=True)
    print(f"{title}: {failures} failed")
    for heading, lines in groupby(sorted(tally.items()), lambda line: line[0][0]):
        print(f"  {heading}", *(f"{count:12,} {name}" for (_, name), count in lines), sep="\n", flush=True)
    return failures, tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20_000)
    parser.add_argument("--recovery-seeds", type=int, default=2000)
    parser.add_argument(
        "--first", type=int, default=random.randrange(10**9), help="the first seed; by default, any"
    )
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--basic", action="store_true", help="callers only POST and retry")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    options, start = parser.parse_args(), time.monotonic()
    seeds = range(options.first, options.first + options.seeds)
    losses = range(options.first, options.first + (0 if options.basic else options.recovery_seeds))
    print(f"seeds from {seeds.start}; --first {seeds.start} runs them again", flush=True)
    shares = zip(GENERATIONS, (options.kills // 2, options.kills - options.kills // 2), strict=True)

    gc.freeze()
    gc.set_threshold(20_000)
    with ProcessPoolExecutor(options.processes) as pool:
        killing = [pool.submit(_kill, generation, kills) for generation, kills in shares if kills]
        running = [
            pool.submit(simulate_all, seeds[at : at + _BLOCK], basic=options.basic)
            for at in range(0, len(seeds), _BLOCK)
        ]
        recovering = [
            pool.submit(recovery.simulate_all, losses[at : at + _BLOCK])
            for at in range(0, len(losses), _BLOCK)
        ]
        of_kills, _ = _report(f"{options.kills:,} kills", killing)
        of_seeds, tally = _report(f"{len(seeds):,} seeds", running)
        of_losses, of_recovery = _report(f"{len(losses):,} recovery seeds", recovering)
    missing = never_occurred(tally) if seeds and not options.basic else []
    missing += recovery.never_occurred(of_recovery) if losses else []
    print(f"never occurred: {', '.join(missing) or 'nothing'}; {time.monotonic() - start:.0f} s")
    return bool(of_kills or of_seeds or of_losses or missing)


if __name__ == "__main__":
    sys.exit(main())
