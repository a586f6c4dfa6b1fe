import random

import pytest

from benchmarks import accuracy
from benchmarks.cases import fault_cases, healthy_cases


@pytest.mark.slow
def test_a_seeded_part_of_the_accuracy_benchmark_meets_its_targets():
    """One tiny case of each fault, and a sample of the healthy pairs."""
    faults = {case.name.split("/")[0]: case for case in fault_cases(0) if not case.heavy}
    healthy = random.Random(0).sample([c for c in healthy_cases(0) if not c.heavy], 20)
    scores = [
        accuracy.score(case, with_two_steps=case.kind is None)
        for case in [*faults.values(), *healthy]
    ]
    assert len(faults) >= 40
    assert accuracy.meets_targets(scores), [s for s in scores if not s.right["workbench"]]
    found = [s for s in scores if not s.healthy and s.right["workbench"]]
    wrong = [s for s in found if not s.right_kind or s.right_explanation is False]
    assert len(wrong) <= 0.05 * len(found), wrong
