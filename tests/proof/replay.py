"""`python -m tests.proof.replay SEED`: one simulated run, told from start to end."""

import sys

from tests.proof.simulation import simulate

if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    run = simulate(int(sys.argv[1]))
    print(*run.story, run, sep="\n")
    sys.exit(bool(run.violations))
