"""Emulations of the arithmetic of healthy GPU kernels, put into a live model on a CPU."""

from __future__ import annotations

import copy
import dataclasses
from functools import partial
from typing import Any

import torch
from torch import nn

import workbench as wb
from benchmarks.parts import change_attention, split_sums, weight_of
from workbench.checkpoint.lazy import is_linear

_KEYS = 16  # in one tile
_SPLITS = 8  # of a linear's sum


def modules_like(model: nn.Module, ending: str) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith(ending)]


def tiled_attention(
    _: object, q: Any, k: Any, v: Any, mask: Any, scaling: float, **options: Any
) -> Any:
    """Scores in fp32, and probabilities in 16 bits. Decode also rounds each tile's output."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q * scaling).float() @ k.mT
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    outputs, masses = [], []
    for tile, values in zip((scores + mask).split(_KEYS, -1), v.split(_KEYS, -2)):
        weights = (tile - tile.amax(-1, keepdim=True)).exp()
        output = weights.to(q.dtype).float() @ values / weights.sum(-1, keepdim=True)
        outputs.append(output.to(q.dtype).float() if q.shape[2] == 1 else output)
        masses.append(tile.logsumexp(-1, keepdim=True))
    if (sinks := options.get("s_aux")) is not None:
        outputs.append(torch.zeros_like(outputs[0]))
        masses.append(sinks.float()[:, None, None].expand_as(masses[0]))
    merged = torch.stack(masses).softmax(0) * torch.stack(outputs)
    return merged.sum(0).to(q.dtype).transpose(1, 2).contiguous()


def _rounded_once(wide: nn.Module, x: Any) -> Any:
    return wide(x.float()).to(x.dtype)


def _weighted_first(experts: Any, x: Any, routes: Any, weights: Any) -> Any:
    """Each expert's weight goes in before its down projection, and the sum is in 16 bits."""
    total = torch.zeros_like(x)
    for chosen, weight in zip(routes.T, weights.T):
        gate, up = (experts.gate_up_proj[chosen].float() @ x.float()[..., None]).chunk(2, 1)
        inner = (experts.act_fn(gate) * up * weight[:, None, None]).to(x.dtype)
        total += (experts.down_proj[chosen].float() @ inner.float())[..., 0].to(x.dtype)
    return total


def with_gpu_arithmetic(model: Any) -> Any:
    """Of a 16-bit model with eager attention."""
    for attention in modules_like(model, "Attention"):
        change_attention(attention, tiled_attention)
    for linear in filter(is_linear, model.modules()):
        split_sums(linear, weight_of(linear).shape[1] // _SPLITS, model.dtype)
    for norm in modules_like(model, "Norm"):
        norm.forward = partial(_rounded_once, copy.deepcopy(norm).float())
    for experts in modules_like(model, "Experts"):
        experts.forward = partial(_weighted_first, experts)
    model.workbench_labels = ["emulation: the arithmetic of GPU kernels"]
    return model


def _ten_bits(x: Any) -> Any:
    fraction, exponent = x.frexp()
    return torch.ldexp((fraction * 2**11).round() / 2**11, exponent)


def _tf32_linear(linear: Any, x: Any) -> Any:
    return nn.functional.linear(_ten_bits(x), _ten_bits(weight_of(linear)), linear.bias)


def tf32_trace(model: Any, **options: Any) -> wb.Trace:
    """Of a float32 model, as the recorder would mark it on a GPU with TF32 on."""
    model = copy.deepcopy(model)
    for linear in filter(is_linear, model.modules()):
        linear.forward = partial(_tf32_linear, linear)
    model.workbench_labels = ["emulation: TF32"]
    trace = wb.capture(model, **options)
    effective = {**trace.manifest.effective, "tf32": "on"}
    trace.manifest = dataclasses.replace(trace.manifest, effective=effective)
    return trace
