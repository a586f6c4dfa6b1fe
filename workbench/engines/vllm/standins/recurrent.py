"""Layers that carry a state run on vLLM's Triton kernels. Only Mamba 1's prefill needs a stand-in,
which is its recurrence, a token at a time in float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from importlib import import_module, reload
from itertools import pairwise
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from workbench.engines.vllm.standins.platform import pretend

_WITH_TRITON_KERNELS = ("causal_conv1d", "mamba_ssm", "ssd_combined")


def _requests(bounds: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*pair) for pair in pairwise(bounds.tolist()))


def _scan(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the last state. `state` and `a` are `[heads, width, size]`; `x`, `dt` and
    `z` are `[tokens, heads, width]`; `b` and `c` are `[tokens, groups, size]`.
    """
    b, c = (t.float().repeat_interleave(len(state) // t.shape[1], 1)[:, :, None] for t in (b, c))
    state, x, y = state.float(), x.float(), torch.empty(x.shape, dtype=torch.float32)
    for t in range(len(x)):
        state = state * (dt[t, ..., None] * a).exp() + (dt[t] * x[t])[..., None] * b[t]
        y[t] = (state * c[t]).sum(-1)
    y = y if d is None else y + d * x
    return y if z is None else y * functional.silu(z.float()), state


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() + (0 if bias is None else bias)
    return functional.softplus(dt) if softplus else dt


def _mamba1_prefill(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor,
    dt_bias: Tensor | None,
    softplus: bool,
    bounds: Tensor,
    slots: Tensor,
    continues: Tensor,
    states: Tensor,
    *unused: object,
) -> None:
    """There is one head, and the tokens are the last axis. The output takes the place of `z`."""
    x, dt, z = (t.T[:, None] for t in (x, dt, z))
    b, c, dt = b.permute(2, 0, 1), c.permute(2, 0, 1), _step_sizes(dt, dt_bias, softplus)
    for request, at in _requests(bounds):
        kept = states[int(slots[request])][None]
        state = kept if continues[request] else torch.zeros_like(kept)
        z[at], kept[:] = _scan(state, x[at], dt[at], a, b[at], c[at], d, z[at])


OPERATIONS = {"selective_scan_fwd": _mamba1_prefill}


@cache
def prepare() -> None:
    """These modules swap their Triton kernels for compiled ones as a CPU imports them."""
    from vllm.platforms import current_platform

    for name in _WITH_TRITON_KERNELS:
        module = import_module(f"vllm.model_executor.layers.mamba.ops.{name}")
        with patch.object(current_platform, "is_cpu", lambda: False):
            reload(module)


def install() -> None:
    from vllm.model_executor.layers.mamba import short_conv
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
    from vllm.model_executor.layers.mamba.ops import ssu_dispatch

    backends, kinds = ssu_dispatch._BACKEND_REGISTRY, ssu_dispatch.MambaBackendEnum
    backends[kinds.CPU] = backends[kinds.TRITON]
    pretend([short_conv, qwen_gdn_linear_attn], is_cpu=False)
