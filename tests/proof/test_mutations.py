"""The simulation notices when a safeguard is taken away."""

import pytest

from tests.proof.mutations import WITHOUT
from tests.proof.simulation import simulate


@pytest.mark.parametrize("safeguard", WITHOUT)
def test_without_a_safeguard_a_seed_fails_and_fails_again(monkeypatch, safeguard):
    patch, kind, faults = WITHOUT[safeguard]
    with monkeypatch.context() as mutated:
        mutated.setattr(*patch)
        runs = (simulate(seed, only=faults) for seed in range(300))
        run = next((run for run in runs if any(each.kind == kind for each in run.violations)), None)

        assert run, f"no seed misses {safeguard}"
        assert simulate(run.seed, only=faults) == run
    assert f"tests.proof.replay {run.seed}" in str(run)
    assert simulate(run.seed, only=faults).violations == []
