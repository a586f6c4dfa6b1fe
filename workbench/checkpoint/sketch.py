"""Sketch a weight: eight fixed projections `left . W . right`, stored in every trace.

Unlike a hash, a sketch says how far two weights are apart, so it sees through rounding. Unlike a
sample, it depends on every element.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import nn

from workbench.checkpoint.lazy import OnDemand
from workbench.trace.fingerprint import fixed_noise
from workbench.trace.schema import Sketch
from workbench.trace.spool import dtype_name

_PROJECTIONS = 8
_TILE = 2**20
_FEWEST_ROWS = 32


def sketch(weight: torch.Tensor, buffer: bool = False) -> Sketch:
    return sketch_parts([weight.detach()], tuple(weight.shape), buffer)


def sketch_parts(
    parts: Iterable[torch.Tensor], shape: tuple[int, ...], buffer: bool = False
) -> Sketch:
    """The sketch of a weight that arrives as consecutive slices of its first axis."""
    # With few rows, all projections would rest on the same few numbers: use one long column.
    width = shape[-1] if math.prod(shape[:-1]) >= _FEWEST_ROWS else 1
    sums = []
    for part in parts:
        right = fixed_noise(1, width)[0].to(part.device)
        matrix = part.reshape(-1, width)
        tiles = [matrix] if part.dtype == torch.float32 else matrix.split(max(1, _TILE // width))
        with torch.autocast("cuda" if part.is_cuda else "cpu", enabled=False):
            sums.append(torch.cat([torch.mv(tile.float(), right) for tile in tiles]).cpu())
    rows = torch.cat(sums).double()
    values = fixed_noise(_PROJECTIONS, len(rows), seed=1).double() @ rows
    finite = bool(values.isfinite().all())
    return Sketch(dtype_name(part.dtype), shape, tuple(values.tolist()) if finite else None, buffer)


def sketch_model(model: nn.Module) -> dict[str, Sketch]:
    """Sketch every float weight. Packed modules are left out: each kernel has its own layout."""
    sketches, done = {}, {}
    for prefix, module in model.named_modules():
        if hasattr(module, "qweight") or isinstance(module._parameters, OnDemand):
            continue
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is None or tensor.is_meta or not tensor.is_floating_point():
                continue
            if id(tensor) not in done and tensor.numel():
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                done[id(tensor)] = sketch(whole, buffer=name in module._buffers)
            if id(tensor) in done:
                sketches[f"{prefix}.{name}".lstrip(".")] = done[id(tensor)]
    return sketches
