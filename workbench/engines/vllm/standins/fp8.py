"""Rounding to FP8.

vLLM's loader calls it to quantise a dense weight, and to bring the parts of a fused projection to
one scale. The matmuls, and the rounding of their inputs, are vLLM's own torch code.
"""

from __future__ import annotations

import torch

_LEAST_SCALE = 1e-10


def saturated(x: torch.Tensor, scale: torch.Tensor | float, dtype: torch.dtype) -> torch.Tensor:
    """`x / scale` in `dtype`. The compiled operations multiply by the reciprocal, in float32."""
    limit = torch.finfo(dtype).max
    return (x.float() * (1 / scale)).clamp(-limit, limit).to(dtype)


def _quantise(
    out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: object = None
) -> None:
    """`out` may have rows of padding."""
    if scale.numel() != 1:
        raise NotImplementedError("The stand-in rounds to FP8 with one scale for the whole tensor.")
    out[: len(x)] = saturated(x, scale.reshape(()), out.dtype)


def _gate_and_quantise(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    gate, up = x.chunk(2, -1)
    _quantise(out, torch.nn.functional.silu(gate) * up, scale)


def _gate_and_quantise_groups(
    out: torch.Tensor, x: torch.Tensor, scales: torch.Tensor, group: int, *unused: object
) -> None:
    """It also fills `scales`, `[rows, groups]`."""
    gate, up = x.float().chunk(2, -1)
    groups = (torch.nn.functional.silu(gate) * up).unflatten(-1, (-1, group))
    scales.copy_((groups.abs().amax(-1) / torch.finfo(out.dtype).max).clamp(min=_LEAST_SCALE))
    out.copy_(saturated(groups, scales[..., None], out.dtype).flatten(-2))


OPERATIONS = {
    "static_scaled_fp8_quant": _quantise,
    "silu_and_mul_quant": _gate_and_quantise,
    "silu_and_mul_per_block_quant": _gate_and_quantise_groups,
}
