"""Measures the proxy beside its baselines, and exits 1 if a target is missed."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.speed.cases import CASES, NEED_DUCKBRAIN, Bench
from benchmarks.speed.processes import peer
from proxy.server.answers import is_loopback


def main() -> int:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--duckbrain", metavar="URL", help="a scratch DuckBrain on loopback: no auth, no rate limit"
    )
    parser.add_argument(
        "--store", type=Path, help="its namespaces folder, where namespaces are made and removed"
    )
    parser.add_argument("--restart", metavar="COMMAND", help="restarts it, as it slows after a big namespace")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    if options.rounds < 1 or bool(options.duckbrain) != bool(options.store):
        parser.error("give at least one round, and --duckbrain and --store together")
    if options.duckbrain and not is_loopback(urlsplit(options.duckbrain).hostname or ""):
        parser.error("--duckbrain must be on loopback")

    missed = False
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="duckbrain-proxy-bench-")))
        store = options.store or scratch / "namespaces"
        url = options.duckbrain or stack.enter_context(peer("stand_in", store)).url
        bench = Bench(scratch, options.rounds, url, store, options.restart)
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
