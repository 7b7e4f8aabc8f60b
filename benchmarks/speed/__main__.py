"""Measures the proxy beside its baselines, and exits 1 if a target is missed."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.speed.cases import CASES, NEED_DUCKBRAIN, Bench
from benchmarks.speed.processes import DUCKBRAIN_HELP


def main() -> int:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--duckbrain", metavar="COMMAND", help=f"{DUCKBRAIN_HELP}; by default, the stand-in")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    if options.rounds < 1:
        parser.error("give at least one round")
    if options.duckbrain and not ("{port}" in options.duckbrain and "{limit}" in options.duckbrain):
        parser.error("--duckbrain must have {port} and {limit} in it")

    missed = False
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="duckbrain-proxy-bench-")))
        bench = Bench(scratch, options.rounds, options.duckbrain)
        for name in options.cases or CASES:
            is_judged = options.duckbrain or CASES[name] not in NEED_DUCKBRAIN
            for what, measured, target, is_met in CASES[name](bench):
                verdict = (
                    f"{'met' if is_met else 'MISSED'} ({target})"
                    if is_judged
                    else "on the stand-in: no target"
                )
                print(f"{what:38}  {measured:52}  {verdict if target else ''}", flush=True)
                missed |= bool(is_judged and not is_met)
    return int(missed)


raise SystemExit(main())
