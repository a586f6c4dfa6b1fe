import ast
import math

import pytest
import torch

from benchmarks import thresholds


@pytest.mark.parametrize(
    ("comparison", "outcome", "nearest"),
    [
        ("(x > LIMIT * scale).tolist()", [False, False, True, True], [0.5, 1.5]),
        ("LIMIT >= float(x[0])", True, [0.5, math.inf]),
        ("LIMIT + scale < 0", False, None),  # no multiple of it
    ],
)
def test_a_comparison_keeps_its_outcome_and_is_noted(monkeypatch, comparison, outcome, nearest):
    monkeypatch.setattr(thresholds, "nearest", {})
    tree = thresholds.Rewriter({"LIMIT"}).visit(ast.parse(comparison, mode="eval"))
    names = {"x": torch.tensor([1.0, 2.0, 6.0, 9.0]), "LIMIT": 2.0, "scale": 2.0}
    assert (
        eval(compile(tree, "", "eval"), {**names, "_note_comparison": thresholds._noted}) == outcome
    )
    assert thresholds.nearest.get("LIMIT") == nearest
