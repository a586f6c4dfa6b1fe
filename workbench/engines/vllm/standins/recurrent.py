"""Layers that carry a state: short convolutions, and Mamba 1 and 2.

Each is its recurrence, a token at a time in float32. `states` has a slot for each request.
"""

from __future__ import annotations

from collections.abc import Iterator
from inspect import get_annotations
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def _requests(bounds: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*pair) for pair in pairwise(bounds.tolist()))


def _slots(indices: Tensor, tokens: int) -> Tensor:
    if indices.numel() != tokens:
        raise NotImplementedError("The stand-ins decode one token for each request.")
    return indices.flatten().long()


def _convolve_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    indices: Tensor,
    *unused: object,
) -> Tensor:
    """`x` is `[requests, channels]`, and `states` is `[slots, channels, width - 1]`."""
    slots, past = _slots(indices, len(x)), weight.shape[1] - 1
    window = torch.cat([states[slots, :, :past], x[..., None].to(states.dtype)], -1)
    states[slots, :, :past] = window[..., 1:]
    y = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (functional.silu(y) if activation else y).to(x.dtype)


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


def _mamba2_prefill(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    bounds: Tensor,
) -> None:
    """`dt`, `a` and `d` have one value for each head. `states` has a row for each request."""
    dt, a, d = dt[..., None], a[:, None, None], None if d is None else d.view(len(a), -1)
    for request, at in _requests(bounds):
        gate = None if z is None else z[at]
        out[at], states[request] = _scan(states[request], x[at], dt[at], a, b[at], c[at], d, gate)


def _mamba_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    null_slot: int,
    out: Tensor,
    *unused: object,
) -> None:
    if states.ndim == 3:  # Mamba 1 has no axis of heads
        states, x, dt, b, c, out = (t[:, None] for t in (states, x, dt, b, c, out))
        z = None if z is None else z[:, None]
    dt = _step_sizes(dt, dt_bias, softplus)
    targets = _slots(sources if targets is None else targets, len(x))
    for row, slot in enumerate(_slots(sources, len(x)).tolist()):
        at = slice(row, row + 1)
        gate = None if z is None else z[at]
        if slot != null_slot:
            step = _scan(states[slot], x[at], dt[at], a, b[at], c[at], d, gate)
            out[at], states[int(targets[row])] = step


OPERATIONS = {
    "causal_conv1d_update_cpu_vec": _convolve_step,
    "selective_scan_fwd": _mamba1_prefill,
    "mamba_chunk_scan_fwd_cpu": _mamba2_prefill,
    "selective_state_update_cpu": _mamba_step,
}


def install() -> None:
    """A gated delta net takes the path that it takes on a GPU, through fla's Triton kernels."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def core(
        mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: object
    ) -> None:
        context = get_forward_context()
        layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
        if context.attn_metadata is not None:
            layer._forward_core(mixed_qkv, b, a, core_attn_out)

    # torch makes the operation's schema from these.
    core.__annotations__ = get_annotations(gdn_attention.cpu_gdn_attention_core, eval_str=True)
    gdn_attention.cpu_gdn_attention_core = core
