"""Four measures of a tensor's error. Each takes `[tokens, features]` and gives `[tokens]`.

A token's relative L2 is the plain one. It is blind where a few values own the norm: a massive
channel, the residual stream beside what a block adds to it, or the unlikely tokens' logits.
"""

from __future__ import annotations

import math

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.divergence import norms

_SAMPLED_CHANNELS = 64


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
    width, errors = expected.shape[1], torch.zeros(len(expected), dtype=torch.float64)
    sample = expected[:, :: max(1, width // _SAMPLED_CHANNELS)].abs()
    usual = sample.kthvalue(math.ceil(t.USUAL_CHANNEL * sample.shape[1]), 1)[0]
    massive = (usual > 0) & (norms(expected) > t.MASSIVE_TOKEN * math.sqrt(width) * usual)
    if bool(massive.any()):
        ours, theirs = actual[massive], expected[massive]
        weight = (t.MASSIVE_CHANNEL * usual[massive, None] / theirs.abs()).clamp(max=1)
        errors[massive] = token_errors(ours * weight, theirs * weight, tiny)[0]
    return errors


def added_errors(
    actual: torch.Tensor, expected: torch.Tensor, given: torch.Tensor, u: float, tiny: float
) -> torch.Tensor:
    """Against what the module adds to `given`, its input, with the stream's own rounding forgiven
    channel by channel. Zero for a token that is no residual stream.
    """
    added = norms(expected - given)
    rounding = t.RESIDUAL_ROUNDING * u * torch.maximum(expected.abs(), given.abs())
    gap = norms(((actual - expected).abs() - rounding).clamp(min=0))
    is_stream = (added > 0) & (added < t.RESIDUAL * norms(given))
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
