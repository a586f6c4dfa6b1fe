import ast
import math

import pytest
import torch

from benchmarks import thresholds


@pytest.mark.parametrize(
    ("comparison", "outcome", "nearest"),
    [
        ("(x > LIMIT * scale).tolist()", [False, False, True, True], [0.5, 1.5]),
        ("(x > x[1] * LIMIT).tolist()", [False, False, True, True], [0.5, 1.5]),
        ("LIMIT >= float(x[0])", True, [0.5, math.inf]),
        ("12 / max(LIMIT * scale, 1) > 1", True, [-math.inf, 3]),
        ("1 < LIMIT**2", True, [0.5, math.inf]),
        ("12 / max(LIMIT * scale, 5) > 1", True, None),  # another bound is the larger
        ("scale > 1", True, None),  # it only has the same value
        ("LIMIT + scale < 0", False, None),  # no multiple of it
    ],
)
def test_a_comparison_keeps_its_outcome_and_is_noted(monkeypatch, comparison, outcome, nearest):
    monkeypatch.setattr(thresholds, "nearest", {})
    tree = thresholds.Rewriter().visit(ast.parse(comparison, mode="eval"))
    limit = thresholds.seeded("LIMIT", 2.0)
    names = {"x": torch.tensor([1.0, 2.0, 6.0, 9.0]), "LIMIT": limit, "scale": 2.0}
    assert eval(compile(tree, "", "eval"), names | thresholds.HELPERS) == outcome
    assert thresholds.nearest.get("LIMIT") == nearest
