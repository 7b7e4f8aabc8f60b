"""The simulation notices when a safeguard is taken away."""

import pytest

from tests.proof.mutations import WITHOUT
from tests.proof.simulation import simulate

# Where the search begins for those that few seeds miss. It goes on from there if the runs change.
FIRST_SEED = {
    "the knowledge of an emptied namespace": 13,
    "the publishing of changes": 38,
    "a change's wait for its key": 15,
    "the order per key": 88,
    "the look for a change's target": 3,
    "a change's deadline": 8,
    "the POST that finishes a PUT": 4,
    "the look after a PUT's refusal": 4,
    "the look after a PUT's 503": 5,
    "the check for a later month's tombstone": 5,
    "the rewrite after half a replay": 6,
    "the dating of a send by DuckBrain's clock": 7,
    "the adoption of altered content": 4,
    "November's codes of refusal": 5,
}


@pytest.mark.parametrize("safeguard", WITHOUT)
def test_without_a_safeguard_a_seed_fails_and_fails_again(monkeypatch, safeguard):
    patch, kind, faults = WITHOUT[safeguard]
    with monkeypatch.context() as mutated:
        mutated.setattr(*patch)
        first = FIRST_SEED.get(safeguard, 0)
        runs = (simulate(seed, only=faults) for seed in range(first, first + 300))
        run = next((run for run in runs if any(each.kind == kind for each in run.violations)), None)

        assert run, f"no seed misses {safeguard}"
        assert simulate(run.seed, only=faults) == run
    assert f"tests.proof.replay {run.seed}" in str(run)
    assert simulate(run.seed, only=faults).violations == []
