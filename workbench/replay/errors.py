"""Four measures of a tensor's error. Each takes `[tokens, features]` and gives `[tokens]`.

A token's relative L2 is the plain one. It is blind where a few values own the norm: a massive
channel, the residual stream beside what a block adds to it, or the unlikely tokens' logits.
All are computed on the device that holds the tensors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.divergence import norms, widen
from workbench.metrics.dtypes import is_fine
from workbench.metrics.logits import shift

Measure = Literal["token", "channel", "added", "kl", "integer", "systematic"]
_SAMPLED_CHANNELS = 64


@dataclass(frozen=True)
class Rows:
    """What is to be measured, as `[tokens, features]`."""

    actual: torch.Tensor
    expected: torch.Tensor
    given: torch.Tensor | None  # the input of the module that made them
    is_logits: bool
    least: torch.Tensor | float = 0.0  # the size that an expected row counts as, at least


def row_errors(rows: Rows, u: float, tiny: float) -> dict[str, torch.Tensor]:
    """On the host, for each row: each measure that applies, `raw`, and two flags. `unknown` says
    that the reference is not finite, and `shifted` that logits differ by a constant.
    """
    recorded, reference = widen(rows.actual), widen(rows.expected)
    ours, theirs = finite_only(recorded, reference)
    found: dict[str, torch.Tensor] = {}
    if ours is not recorded:
        found["unknown"] = (recorded.isfinite() & ~reference.isfinite()).any(1)
    size = rows.least
    if rows.is_logits:
        level, scale = shift(ours, theirs), norms(theirs)
        ours, size = ours - level, level[:, 0].double().abs() * math.sqrt(ours.shape[1])
        floor = t.FLOOR_FP32 if is_fine(u) else 1
        found["shifted"] = size > t.MARGIN * u * floor * scale
        chances = reference.nan_to_num(neginf=-math.inf).softmax(-1)
        found["kl"] = kl_errors(ours, theirs, chances) * (scale / size).clamp(max=1).nan_to_num(1.0)
    found["token"], found["raw"] = token_errors(ours, theirs, tiny, size)
    if ours.shape[1] >= t.FEW_FEATURES and not rows.is_logits:
        found["channel"] = channel_errors(ours, theirs, tiny)
        if rows.given is not None:
            found["added"] = added_errors(ours, theirs, widen(rows.given), u, tiny)
    return {name: values.cpu() for name, values in found.items()}


def finite_only(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both with zeros wherever either is not finite. The caller accounts for those places."""
    if math.isfinite(float(actual.sum()) + float(expected.sum())):
        return actual, expected
    finite = actual.isfinite() & expected.isfinite()
    return actual.where(finite, 0).double(), expected.where(finite, 0).double()


def token_errors(
    actual: torch.Tensor, expected: torch.Tensor, tiny: float, least: torch.Tensor | float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """`|actual - expected| / (|expected| + tiny * sqrt(n))`, and the same with no `tiny`.

    `|expected|` counts as at least `least`.
    """
    gap, size = norms(actual - expected), norms(expected).clamp(min=least)
    return gap / (size + tiny * math.sqrt(actual.shape[1])), gap / size.clamp(min=1e-300)


def channel_errors(actual: torch.Tensor, expected: torch.Tensor, tiny: float) -> torch.Tensor:
    """The same with massive channels scaled down to ordinary ones; zero for a token with none."""
    width = expected.shape[1]
    sample = expected[:, :: max(1, width // _SAMPLED_CHANNELS)].abs()
    usual = sample.kthvalue(math.ceil(t.USUAL * sample.shape[1]), 1)[0]
    massive = (usual > 0) & (norms(expected) > t.MASSIVE_TOKEN * math.sqrt(width) * usual)
    errors, rows = torch.zeros_like(usual, dtype=torch.float64), massive.nonzero()[:, 0]
    if not len(rows):
        return errors
    ours, theirs = actual[rows], expected[rows]
    weight = (t.MASSIVE_CHANNEL * usual[rows, None] / theirs.abs()).clamp(max=1)
    return errors.index_copy(0, rows, token_errors(ours * weight, theirs * weight, tiny)[0])


def added_errors(
    actual: torch.Tensor, expected: torch.Tensor, given: torch.Tensor, u: float, tiny: float
) -> torch.Tensor:
    """Against what the module adds to `given`, its input, with the stream's own rounding forgiven
    channel by channel. Zero for a token that is no residual stream.
    """
    added = norms(expected - given)
    rounding = t.TWO_ROUNDINGS * u * torch.maximum(expected.abs(), given.abs())
    gap = norms(((actual - expected).abs() - rounding).clamp(min=0))
    is_stream = (added > 0) & (added < norms(given))
    return torch.where(is_stream, gap / (added + tiny * math.sqrt(actual.shape[1])), 0.0)


def kl_errors(actual: torch.Tensor, expected: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """`sqrt(2 KL)` to second order, over the size of the logits that carry the probability.

    In this form it is exact in float32, where KL itself is lost in rounding.
    """
    gap = actual - expected
    spread = (chances * (gap - (chances * gap).sum(1, keepdim=True)).square()).sum(1)
    squares = expected.square()
    size = torch.maximum((chances * squares).sum(1), squares.mean(1))
    return (spread / size).nan_to_num(0.0).sqrt().double()
