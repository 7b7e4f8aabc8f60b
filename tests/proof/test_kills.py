import pytest

from tests.proof.kills import kill_under_load


@pytest.mark.slow
async def test_the_promises_hold_when_a_real_process_is_killed_under_load(tmp_path):
    violations, tally = await kill_under_load(tmp_path, kills=3, generation="august")

    assert violations == []
    assert tally["totals", "successes"] >= 8
    assert any(count for (heading, _), count in tally.items() if heading == "open at a kill")
