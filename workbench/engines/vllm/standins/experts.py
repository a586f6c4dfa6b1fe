"""An MoE runs on vLLM's Triton kernel. These are the compiled operations around that kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import _custom_ops as wrappers
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, unquantized

from workbench.engines.vllm.standins.platform import pretend

_LIMIT, _ALPHA = 7.0, 1.702  # vLLM's kernel for GPT-OSS has these built in


def _gated(activation: Callable[[Tensor], Tensor], out: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(activation(gate) * up)


def _swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + beta)


def _clamped(out: Tensor, x: Tensor, limit: float, alpha: float, beta: float) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(_swiglu(gate, up, limit, alpha, beta))


def _interleaved(out: Tensor, x: Tensor, alpha: float = _ALPHA, limit: float = _LIMIT) -> None:
    out.copy_(_swiglu(x[..., ::2], x[..., 1::2], limit, alpha, 1.0))


def _align(
    choices: Tensor,
    experts: int,
    block: int,
    rows: Tensor,
    owners: Tensor,
    total: Tensor,
    local: Tensor | None = None,
    unused: object = None,
) -> None:
    """Fill `rows` with the choices' indices, in whole blocks for each expert, and `owners` with
    each block's expert. With `local`, other ranks' experts are left out.
    """
    chosen = choices.flatten().long()
    chosen = chosen if local is None else local[chosen].where(chosen >= 0, -1)
    rows.fill_(len(chosen))
    owners.fill_(-1)
    start = 0
    for expert in chosen[chosen >= 0].unique().tolist():
        own = (chosen == expert).nonzero()[:, 0]
        end = start + -(-len(own) // block) * block
        rows[start : start + len(own)], owners[start // block : end // block] = own, expert
        start = end
    total.fill_(start)


def _sum(
    parts: Tensor, out: Tensor, choices: Tensor | None = None, local: Tensor | None = None
) -> None:
    """`parts` is `[tokens, choices, hidden]`. Nothing was written for other ranks' experts."""
    if choices is not None and local is not None:
        parts = parts.where((local[choices.long()] >= 0)[..., None], 0)
    out.copy_(parts.float().sum(1))


OPERATIONS: dict[str, Callable[..., None]] = {
    "silu_and_mul": partial(_gated, functional.silu),
    "gelu_and_mul": partial(_gated, functional.gelu),
    "gelu_tanh_and_mul": partial(_gated, partial(functional.gelu, approximate="tanh")),
    "silu_and_mul_with_clamp": _clamped,
    "swigluoai_and_mul": _interleaved,
}


def _triton_first(own: Callable[..., list[Any]], *settings: Any, **more: Any) -> list[Any]:
    backends = own(*settings, **more)
    return list(dict.fromkeys([type(backends[0]).TRITON, *backends]))


def install() -> None:
    wrappers.moe_align_block_size, wrappers.moe_sum = _align, _sum
    pretend([triton_moe], supports_fp8=True)
    for oracle in (unquantized, fp8, int_wna16):
        oracle._get_priority_backends = partial(_triton_first, oracle._get_priority_backends)
    for kind in (triton_moe.TritonExperts, triton_moe.TritonWNA16Experts):
        kind._supports_current_device = staticmethod(lambda: True)
