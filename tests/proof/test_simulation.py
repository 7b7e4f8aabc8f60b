"""The promises hold in simulated runs, and a run that breaks one can be had again."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.harness import ROOT
from tests.proof.copies import LIMITS
from tests.proof.simulation import never_occurred, simulate, simulate_all
from tests.proof.weather import EXTRAS


def test_the_promises_hold():
    failures, _ = simulate_all(range(20))

    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    "seed",
    [
        701196,
        904455,
        906045,
        701244,
        319700573,
        812613505,
        812613592,
        170239556,
        170244106,
        149527399,
        174302542,
        174304603,
        4195088,
        4217233,
        4222694,
        739138613,
        219581310,
    ],
)
def test_the_promises_hold_for_seeds_that_have_broken_them(seed):
    """A change to the simulation changes a seed's run, so each cause also has a test of its own."""
    run = simulate(seed)

    assert not run.violations, str(run)


def test_the_promises_hold_for_a_long_backlog_which_leaves_no_trace_in_the_next_run():
    before = simulate(1)
    run = simulate(0, only={"long backlog", "reset after storing"})

    assert not run.violations, str(run)
    assert run.tally["totals", "runs of over 40 entries"] == 1
    assert simulate(1) == before


@pytest.mark.slow
def test_every_common_fault_and_every_move_occurs():
    """The soak asks for the rare faults too, and for each limit."""
    tally = Counter(("copies", limit) for limit in LIMITS)
    tally.update(("faults", extra) for extra, share in EXTRAS.items() if share < 0.1)
    for run in map(simulate, range(80, 400)):
        assert not run.violations, str(run)
        tally.update(run.tally)
        if not never_occurred(tally):
            break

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
