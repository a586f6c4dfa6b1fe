"""The known ways to misread a quantised linear. One is named only if it reproduces the output."""

from __future__ import annotations

from dataclasses import replace

import torch

from workbench.explain.patterns import Case, Explanation
from workbench.formats.interface import Tile

_SUM_WIDTHS = (128, 64, 32, 16, 256, 512, 8)


def _summed_in(
    dtype: torch.dtype, x: torch.Tensor, weight: torch.Tensor, width: int
) -> torch.Tensor:
    total = torch.zeros(len(x), len(weight), dtype=dtype)
    for part, columns in zip(x.float().split(width, 1), weight.split(width, 1)):
        total += (part @ columns.to(dtype).float().T).to(dtype)
    return total.double()


def misread(case: Case, packed: Tile, outputs: slice) -> Explanation | None:
    """`packed` holds the channels of the linear that `outputs` picks out of the case's."""
    weight = packed.weight()
    if case.inputs is None or case.inputs.shape[1] != weight.shape[1]:
        return None
    x, bias = case.inputs, 0 if case.bias is None else case.bias[outputs]
    case = replace(case, actual=case.actual[:, outputs], expected=case.expected[:, outputs])
    for words, variant in packed.misreadings():
        if case.fits((x.float() @ variant.weight().T).double() + bias):
            return Explanation("quantization", f"Recomputing it with {words} reproduces its output")
    for dtype in (torch.float16, torch.bfloat16):
        for width in _SUM_WIDTHS:
            if case.fits(_summed_in(dtype, x, weight, width) + bias):
                return Explanation(
                    "precision", "Recomputing it with sums in 16 bits reproduces its output"
                )
    return None
