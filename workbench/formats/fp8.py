"""FP8 e4m3 weights, with a scale for the tensor, for each channel, or for each block.

The scale multiplies, even where it is called `weight_scale_inv`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from workbench.formats.inputs import TENSOR, InputRounding
from workbench.formats.interface import (
    ALL,
    FLOATS,
    Part,
    Reading,
    Shape,
    Stored,
    Tensors,
    one_scale,
    suffixed,
)
from workbench.formats.numbers import E4M3, by_rows
from workbench.formats.scaled import Scaled, block_of_grid, grid_shape

_SCALES = (".weight_scale_inv", ".weight_scale")
_INPUT_SCALES = (".input_scale", ".activation_scale")
PARTS = (".weight", *_SCALES, *_INPUT_SCALES)
CODES = "F8_E4M3"
POWERS_OF_TWO = ("U8", "F8_E8M0")
_LEAST_BLOCK = 1e-4  # the magnitude that DeepGEMM gives a block of zeros
_METHODS = ("fp8", "fbgemm_fp8", "mxfp8")


def spelling(tensors: Tensors, stored: Stored, parts: Sequence[str]) -> str:
    return next((part for part in parts if stored.prefix + part in tensors.entries), parts[0])


def scalars(tensors: Tensors, weights: Sequence[Stored], *parts: str) -> list[float]:
    """The value of a one-number tensor for each weight; none unless they all have it."""
    keys = [stored.prefix + spelling(tensors, stored, parts) for stored in weights]
    found = all(one_scale().fits(tensors.entries.get(key)) for key in keys)
    return [float(tensors.read(key)) for key in keys] if found else []


def dynamic_roundings(block: Shape | None) -> list[InputRounding]:
    if block is None:
        return [InputRounding(E4M3), InputRounding(E4M3, TENSOR)]
    return [InputRounding(E4M3, block[1], power_of_two=choice) for choice in (False, True)]


@dataclass(frozen=True)
class _OneScale:
    scale: float

    def __str__(self) -> str:
        return "fused weights rounded again to one scale"

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        return by_rows(weight, lambda rows: self._rounded(weight[rows])).to(weight.dtype)

    def _rounded(self, weight: torch.Tensor) -> torch.Tensor:
        return E4M3.round(weight.half().float() / self.scale) * self.scale


@dataclass(frozen=True)
class _PowersOfTwo:
    """DeepGEMM's loader rounds each block again, to a scale that is a power of two."""

    block: Shape

    def __str__(self) -> str:
        return "weights rounded again to scales that are powers of two"

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        """`[outputs, inputs]`, from the first row of a block on."""
        rounded = by_rows(weight, lambda rows: self._rounded(weight[rows]), self.block[0])
        return rounded.to(weight.dtype)

    def _rounded(self, weight: torch.Tensor) -> torch.Tensor:
        (outputs, inputs), (height, width) = weight.shape, self.block
        padded = nn.functional.pad(weight.float(), (0, -inputs % width, 0, -outputs % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        largest = blocks.abs().amax((1, 3), keepdim=True).clamp(min=_LEAST_BLOCK)
        scales = (largest / E4M3.high).log2().ceil().exp2()
        rounded = (E4M3.round(blocks / scales) * scales).flatten(2).flatten(0, 1)
        return rounded[:outputs, :inputs]


def with_block_scales(readings: list[Reading], block: Shape) -> list[Reading]:
    again = _PowersOfTwo(tuple(block))
    return [*readings, *(replace(reading, weights=again) for reading in [*readings, Reading()])]


def with_one_scale(readings: list[Reading], own: list[float], fused: list[float]) -> list[Reading]:
    """A kernel that takes one scale for a fused weight has its parts rounded to the largest."""
    if not (own and fused) or max(fused) == own[0]:
        return readings
    again = _OneScale(max(fused))
    return [*readings, *(replace(reading, weights=again) for reading in [*readings, Reading()])]


@dataclass(frozen=True)
class Fp8:
    block: Shape | None = None
    static: bool = False
    dense: tuple[str, ...] = ()  # patterns for the modules that are left so
    package: str | None = None
    readable: bool = True
    format: str = "FP8"
    rounds_inputs = True

    def grid(self, module: str) -> object:
        return ("fp8", self.block)

    def leaves_dense(self, module: str) -> bool:
        patterns = (re.escape(name).replace(r"\*", ".*") for name in self.dense)
        return any(re.search(rf"(^|\.){pattern}(\.|$)", module) for pattern in patterns)

    def find(self, tensors: Tensors) -> Iterator[Stored]:
        for prefix, entry in suffixed(tensors, ".weight"):
            if entry.dtype == CODES:
                yield Stored(prefix, *entry.shape)

    def parts(self, tensors: Tensors, stored: Stored) -> dict[str, Part] | None:
        if self.leaves_dense(stored.prefix):
            return None
        by_channel = ((stored.outputs,), (stored.outputs, 1))
        shapes = [grid_shape(stored, self.block)] if self.block else one_scale().shapes + by_channel
        scales = spelling(tensors, stored, _SCALES if self.package else _SCALES[::-1])
        return {
            ".weight": Part((stored.shape,), (CODES,)),
            scales: Part(tuple(shapes), FLOATS + POWERS_OF_TWO, is_scale=True),
            spelling(tensors, stored, _INPUT_SCALES): one_scale(optional=not self.static),
        }

    def read(self, tensors: Tensors, stored: Stored, outputs: slice = ALL) -> Scaled:
        scales = tensors.read(stored.prefix + spelling(tensors, stored, _SCALES))
        scales = scales if self.block else scales.reshape(-1, 1)
        block = self.block or block_of_grid(stored, scales.shape)
        return Scaled(E4M3, tensors.read(stored.key, outputs), scales, block, outputs.start or 0)

    def readings(self, tensors: Tensors, stored: Stored, fused: Sequence[Stored]) -> list[Reading]:
        roundings = dynamic_roundings(self.block)
        if self.static:  # the parts of a fused projection get the largest of their input scales
            own, every = (scalars(tensors, group, *_INPUT_SCALES) for group in ([stored], fused))
            roundings = [InputRounding(E4M3, scale=scale) for scale in (*own, max(every + own))]
        own, every = (scalars(tensors, group, *_SCALES) for group in ([stored], fused))
        readings = list(map(Reading, roundings))
        if self.block:
            return with_block_scales(readings, self.block)
        return with_one_scale(readings, own, every)


def scheme_of(settings: Mapping[str, Any]) -> Fp8 | None:
    method = str(settings.get("quant_method")).lower()
    if method not in _METHODS:
        return None
    block = settings.get("weight_block_size")
    # transformers reads `weight_scale_inv` alone, and the tools that write it also write this key.
    package = "torch" if "weight_block_size" in settings else None
    return Fp8(
        tuple(block) if block else None,
        str(settings.get("activation_scheme")).lower() == "static",
        tuple(settings.get("ignored_layers") or settings.get("modules_to_not_convert") or ()),
        "fbgemm_gpu" if method == "fbgemm_fp8" else package,
        readable=str(settings.get("fmt", "e4m3")).lower() == "e4m3",
        format=f"FP8 {settings.get('fmt') or ''}".strip(),
    )


def kernel(module: nn.Module) -> str | None:
    weights = (weight for weight in module._parameters.values() if weight is not None)
    holds = any(w.ndim > 1 and "float8" in str(w.dtype) for w in weights)
    return type(module).__name__ if holds else None
