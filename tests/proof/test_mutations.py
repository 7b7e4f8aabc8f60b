"""The simulation notices when a safeguard is taken away."""

import pytest

from tests.proof.mutations import WITHOUT
from tests.proof.simulation import simulate

# Where the search begins for those that few seeds miss. It goes on from there if the runs change.
FIRST_SEED = {
    "the look before a resend": 1,
    "the readability check": 2,
    "the time to settle": 1,
    "the joining of repeats": 1,
    "the order per key": 97,
    "the sync": 2,
    "the sync of a recording": 2,
    "the handover to a key's next entry": 2,
    "the look for a change's target": 3,
    "a change's wait for its key": 28,
    "a change's deadline": 16,
    "the POST that finishes a PUT": 5,
    "the look after a PUT's refusal": 4,
    "the look after a PUT's 503": 7,
    "the doubt of a hidden tombstone": 4,
    "the check for a later month's tombstone": 5,
    "the knowledge of an emptied namespace": 13,
    "the rewrite after half a replay": 15,
    "the check that a repeat is the newest": 1,
    "the dating of a send by DuckBrain's clock": 26,
    "the adoption of altered content": 5,
    "November's codes of refusal": 5,
    "the publishing of changes": 38,
    "the sweep after a stalled recording": 23,
}


@pytest.mark.slow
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
