"""The known ways to misread a quantised linear. One is named only if it reproduces the output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from workbench.base.text import number
from workbench.explain.patterns import Case, Explanation
from workbench.formats.interface import Tile
from workbench.metrics import tolerances as t
from workbench.metrics.divergence import relative_error

_SUM_WIDTHS = (128, 64, 32, 16, 256, 512, 8)


def _summed_in(
    dtype: torch.dtype, x: torch.Tensor, weight: torch.Tensor, width: int
) -> torch.Tensor:
    total = torch.zeros(len(x), len(weight), dtype=dtype)
    for part, columns in zip(x.float().split(width, 1), weight.split(width, 1)):
        total += (part @ columns.to(dtype).float().T).to(dtype)
    return total.double()


def _fits_most_tokens(case: Case, predicted: torch.Tensor) -> bool:
    typical = relative_error(case.actual, predicted).median()
    return bool(typical <= case.tolerance) and case.left_over(predicted) <= t.LEFT_OVER


def _saturation(
    case: Case, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | int
) -> float | None:
    """The limit on the inputs that fits best, if that fits. Rounding them leaves some error."""

    def left(limit: float) -> float:
        return case.left_over((x.clamp(-limit, limit) @ weight.T).double() + bias)

    limit = float(x.abs().max())
    for step in (1, 1 / 8, 1 / 64):  # in octaves
        limit = min((limit * 2 ** (step * n) for n in range(-12, 9)), key=left)
    return limit if left(limit) <= t.REGRESSED and limit < float(x.abs().max()) else None


def _recomputed(words: str, *pattern: object) -> Explanation:
    sentence = f"Recomputing it with {words} reproduces its output"
    return Explanation("quantization", sentence, pattern)


def misread(
    case: Case,
    packed: Tile,
    outputs: slice,
    neighbours: Mapping[str, Tile],
    inputs: torch.Tensor,
) -> Explanation | None:
    """`packed` holds the channels of the linear that `outputs` picks out of the case's.
    `inputs` is `[ways, tokens, features]`: each way in which its kernel may round them.
    """
    weight = packed.weight()
    if case.inputs is None or case.inputs.shape[1] != weight.shape[1]:
        return None
    bias = 0 if case.bias is None else case.bias[outputs]
    x = case.inputs.float()
    case = replace(case, actual=case.actual[:, outputs], expected=case.expected[:, outputs])

    def candidates() -> Iterator[tuple[Explanation, torch.Tensor]]:
        for name, words, variant in packed.misreadings(neighbours):
            found = _recomputed(words, name)
            yield from ((found, y + bias) for y in (inputs @ variant.weight().T).double())
        for y in (inputs @ weight.T).double():
            if factor := float(((case.actual - bias) * y).sum() / y.square().sum()):
                found = _recomputed(f"its scales times {factor:.4g}", "factor", factor)
                yield found, factor * y + bias

    # Where inputs are rounded, one on a tie can spoil a token of a reading that is right.
    fitting = [
        (case.left_over(y), found)
        for found, y in candidates()
        if case.fits(y) or (len(inputs) > 1 and _fits_most_tokens(case, y))
    ]
    if fitting:  # a free factor always fits a little better than the misreading that it stands for
        least = min(left for left, _ in fitting)
        return next(found for left, found in fitting if left <= t.CLEARLY * least)
    if len(inputs) > 1 and (limit := _saturation(case, x, weight, bias)):
        reach = number(float(x.abs().max()))
        words = f"its inputs saturated at {number(limit)}, where they reach {reach},"
        return _recomputed(words, "inputs_saturated", limit)
    for dtype in (torch.float16, torch.bfloat16):
        for width in _SUM_WIDTHS:
            if case.fits(_summed_in(dtype, x, weight, width) + bias):
                return replace(_recomputed("sums in 16 bits", "narrow_sum"), kind="precision")
    return None
