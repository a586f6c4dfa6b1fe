import pytest

from benchmarks.random_faults import PAST_ROUNDING, try_seed


@pytest.mark.slow
def test_no_random_fault_gets_agree_once_it_moves_the_logits():
    outcomes = [try_seed(seed) for seed in range(40)]
    assert [outcome.fault for outcome in outcomes if outcome.wrongly_agrees] == []
    assert sum(outcome.moved > PAST_ROUNDING for outcome in outcomes) >= 20
