"""The promises hold in simulated runs, and a run that breaks one can be had again."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.proof.simulation import never_occurred, simulate, simulate_all


@pytest.mark.timeout(600)
def test_the_promises_hold_through_every_fault_and_move():
    failures, tally = simulate_all(range(250))

    assert not failures, "\n".join(failures)
    assert never_occurred(tally) == []


def test_a_seed_gives_the_same_run_in_another_process():
    run = next(run for run in map(simulate, range(200)) if run.tally["faults", "power cut in a commit"])
    assert simulate(run.seed + 2).story != run.story

    replayed = subprocess.run(
        [sys.executable, "-m", "tests.proof.replay", str(run.seed)],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )

    assert replayed.stdout == "\n".join([*run.story, str(run), ""])
