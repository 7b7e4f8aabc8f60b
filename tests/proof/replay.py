"""`python -m tests.proof.replay SEED`: one simulated run, told from start to end."""

import argparse
import sys

from tests.proof.simulation import simulate
from tests.proof.weather import FAULTS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--basic", action="store_true", help="callers only POST and retry")
    parser.add_argument(
        "--only", action="append", default=[], choices=FAULTS, help="in place of the seed's faults"
    )
    run = simulate(**vars(parser.parse_args()))
    print(*run.story, run, sep="\n")
    sys.exit(bool(run.violations))
