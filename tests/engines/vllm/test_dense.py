"""A float16 linear, in the stand-ins and in the reference, rounds only its result."""

import pytest
import torch

from workbench.checkpoint.lazy import _product
from workbench.engines.vllm.standins import dense


@pytest.mark.parametrize("linear", [dense.half_linear, _product])
def test_a_half_linear_rounds_once_and_overflows_only_in_its_result(linear, monkeypatch):
    monkeypatch.setattr(dense, "_TILE", 64 * 10)
    draw = torch.Generator().manual_seed(0)
    # Integers, so that float32 sums them exactly in any order, and float16 would not.
    x, weight, bias = (
        torch.randint(-300, 300, shape, generator=draw).half()
        for shape in [(2, 3, 64), (25, 64), (25,)]
    )
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).half()
    assert exact.isinf().any() and exact.isfinite().any()
    assert torch.equal(linear(x, weight, bias), exact)
