"""What the digits of a server's logprobs show: how it rounded them, and its logits before them."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import unit_roundoff

_NARROW = ("bfloat16", "float16")
_MOST_DIGITS = 5  # float32 holds about seven, so it cannot tell more from no rounding at all
_FLOAT32 = unit_roundoff("float32")


def _spacing(values: torch.Tensor, dtype: str) -> torch.Tensor:
    """The distance between neighbouring numbers of `dtype`, around each value."""
    size = values.abs().clamp(min=torch.finfo(getattr(torch, dtype)).tiny)
    return size.log2().floor().exp2() * 2 * unit_roundoff(dtype)


def _off_grid(values: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return (values - (values / steps).round() * steps).abs()


def _grids(values: torch.Tensor) -> Iterator[torch.Tensor]:
    """Each value's step, for each number of decimals or significant digits, and each dtype."""
    leading = 10 ** values.abs().clamp(min=1e-30).log10().floor()
    for digits in range(_MOST_DIGITS + 1):
        yield torch.full_like(values, 10**-digits)
        yield leading * 10**-digits
    yield from (_spacing(values, dtype) for dtype in _NARROW)


def reporting_error(logprobs: torch.Tensor) -> torch.Tensor:
    """For each logprob, the most that the server's own rounding of it can have moved it."""
    values, most = logprobs.double().nan_to_num(0, 0, 0), torch.zeros_like(logprobs)
    for steps in _grids(values):
        if (_off_grid(values, steps) <= 2 * _FLOAT32 * values.abs()).all():
            most = most.maximum(steps.float() / 2)
    return most


def logit_dtype(logprobs: torch.Tensor, logits: torch.Tensor, blur: torch.Tensor) -> str | None:
    """The 16-bit dtype that the server's logits were in, if its logprobs show one.

    All are `[tokens, candidates]`. `logits` are the reference's, and say only how large the
    server's were. `blur` is the `reporting_error`.
    """
    gaps = logprobs.double().diff()
    slack = (
        blur[:, 1:] + blur[:, :-1] + 8 * _FLOAT32 * (logprobs[:, 1:].abs() + logits[:, 1:].abs())
    )
    # The server's logit may lie just under a power of two that the reference's lies over.
    smaller = logits[:, 1:].abs().minimum(logits[:, :-1].abs()).double() * 7 / 8
    for dtype in _NARROW:
        steps = _spacing(smaller, dtype)
        telling = (steps > 8 * slack) & gaps.isfinite()
        fits = (_off_grid(gaps, steps) <= slack)[telling]
        if len(fits) >= t.FEW_FEATURES and fits.double().mean() >= t.MOST:
            return dtype
    return None
