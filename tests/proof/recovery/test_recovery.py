"""Recovery keeps its promises in simulated runs, and the checker notices when a safeguard is taken away."""

import pytest

from tests.proof.recovery.mutations import WITHOUT
from tests.proof.recovery.simulation import simulate, simulate_all

# Where the search begins, for those that the first seed misses. It goes on from there if the runs change.
FIRST_SEED = {
    "the memory of a deletion": 2,
    "the order of a key's rewrites": 2,
    "the search for a stand-in": 10,
    "the evidence for a deletion": 1,
}
ONCE_FAILED = {
    376010198: "a copy over HTTP replaced the exact text of an entry that was confirmed during the listing",
    154237865: "a deleted record counted toward the copy's coverage",
    154237743: "a rewrite was restored above a later value that was lost too",
    154237912: "a power cut undid the confirmation of a PUT, and DuckBrain lost the PUT too",
    319700195: "a dry run with --force reported a loss that it had failed to store",
    319700422: "a caller's new removal hid that a deleted record was back",
    154238510: "a rewrite was restored above a later value from a backup",
    294166317: "a missing record that a caller was changing passed for a survivor of an emptied store",
    635648256: "a parked rewrite that a later write had overtaken kept its record out of the store",
    635650074: "a backup brought back the first send of a rewrite, and the record was restored beside it",
}


def test_the_promises_hold():
    failures, tally = simulate_all([*range(8), *ONCE_FAILED])

    assert not failures, "\n".join(failures)
    assert all(tally["events", each] for each in ("put back", "written again", "status during a loss"))


def test_a_seed_gives_the_same_run_again():
    assert simulate(9) == simulate(9)


@pytest.mark.slow
@pytest.mark.parametrize("safeguard", WITHOUT)
def test_without_a_safeguard_a_seed_fails(monkeypatch, safeguard):
    patches, kind, faults = WITHOUT[safeguard]
    with monkeypatch.context() as mutated:
        for each in patches:
            mutated.setattr(*each)
        first = FIRST_SEED.get(safeguard, 0)
        runs = (simulate(seed, only=faults) for seed in range(first, first + 50))
        run = next((run for run in runs if any(each.kind == kind for each in run.violations)), None)

    assert run, f"no seed misses {safeguard}"
    assert simulate(run.seed, only=faults).violations == []
