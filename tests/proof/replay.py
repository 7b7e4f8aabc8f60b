"""`python -m tests.proof.replay SEED`: one simulated run, told from start to end."""

import argparse
import sys

from tests.proof.recovery import simulation as recovery
from tests.proof.simulation import simulate
from tests.proof.weather import FAULTS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--basic", action="store_true", help="callers only POST and retry")
    parser.add_argument("--recovery", action="store_true", help="a run in which DuckBrain loses records")
    faults = sorted({*FAULTS, *recovery.FAULTS})
    parser.add_argument(
        "--only", action="append", default=[], choices=faults, help="in place of the seed's faults"
    )
    options = parser.parse_args()
    if options.recovery:
        run = recovery.simulate(options.seed, only=options.only)
    else:
        run = simulate(options.seed, basic=options.basic, only=options.only)
    print(*run.story, run, sep="\n")
    sys.exit(bool(run.violations))
