"""Dense weights that an engine rounds to FP8 as it loads them. Each scale is a largest value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from workbench.formats.fp8 import dynamic_roundings, with_block_scales
from workbench.formats.interface import ALL, FLOATS, Part, Reading, Stored, Tensors
from workbench.formats.numbers import E4M3
from workbench.formats.scaled import Scaled

PARTS: tuple[str, ...] = ()
METHOD = "on loading"
_BLOCK = 128
_KINDS = _PER_TENSOR, _PER_CHANNEL, _PER_BLOCK = (
    "fp8_per_tensor",
    "fp8_per_channel",
    "fp8_per_block",
)


def _largest(weight: torch.Tensor, width: int) -> torch.Tensor:
    """Of each run of so many inputs in each row."""
    padding = (0, -weight.shape[1] % width)
    strips = (nn.functional.pad(strip.abs(), padding) for strip in weight.split(_BLOCK))
    return torch.cat([strip.unflatten(1, (-1, width)).amax(2) for strip in strips]).float()


@dataclass(frozen=True)
class OnLoading:
    kind: str
    # The prefix of each weight that it rounded, with those of all that it fused with it.
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32  # what they were loaded as, first
    shards: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # of outputs, and of inputs
    _scales: dict[tuple[str, torch.device], torch.Tensor] = field(default_factory=dict)
    rounds_inputs = True
    package = None

    @property
    def format(self) -> str:
        return f"{self.kind} (quantised on loading)"

    @property
    def readable(self) -> bool:
        return self.kind in _KINDS

    def grid(self, module: str) -> object:
        return (self.kind, self.dtype)

    def find(self, tensors: Tensors) -> Iterator[Stored]:
        return (Stored(name, *tensors.entries[f"{name}.weight"].shape) for name in self.fused)

    def parts(self, tensors: Tensors, stored: Stored) -> dict[str, Part] | None:
        return {".weight": Part((stored.shape,), FLOATS)}

    def _in_blocks(self, tensors: Tensors, prefix: str) -> torch.Tensor:
        """For each row. Blocks are cut from a rank's shards of all the fused parts."""
        shards = {name: self.shards.get(name, (1, 1)) for name in self.fused[prefix]}
        ranks, parts = max(count for count, _ in shards.values()), {}
        own: dict[int, torch.Tensor] = {}
        for name, (outputs, inputs) in shards.items():
            pieces = tensors.read(f"{name}.weight").chunk(inputs, 1)
            parts[name] = torch.cat([_largest(piece, _BLOCK) for piece in pieces], 1).chunk(outputs)
        for rank in range(ranks):
            held = {name: part[rank * len(part) // ranks] for name, part in parts.items()}
            whole = torch.cat(list(held.values()))
            spread = _largest(whole.T, _BLOCK).T.repeat_interleave(_BLOCK, 0)[: len(whole)]
            by_name = dict(zip(held, spread.split([len(piece) for piece in held.values()])))
            own.setdefault(rank * len(parts[prefix]) // ranks, by_name[prefix])
        return torch.cat(list(own.values()))

    def _grid(self, tensors: Tensors, stored: Stored) -> torch.Tensor:
        if self.kind == _PER_BLOCK:
            largest = self._in_blocks(tensors, stored.prefix)
        elif self.kind == _PER_TENSOR:
            fused = (tensors.read(f"{name}.weight") for name in self.fused[stored.prefix])
            largest = torch.cat([_largest(weight, stored.inputs) for weight in fused])
            largest = largest.max().expand(stored.outputs, 1)
        else:
            largest = _largest(tensors.read(stored.key), stored.inputs)
        return (largest.to(self.dtype).float() / E4M3.high).clamp(min=2**-100)

    def read(self, tensors: Tensors, stored: Stored, outputs: slice = ALL) -> Scaled:
        weight = tensors.read(stored.key, outputs).to(self.dtype).float()
        key, groups = (stored.prefix, weight.device), None
        if key not in self._scales:  # those of the latest weight are kept for its other tiles
            self._scales.clear()
            self._scales[key] = self._grid(tensors, stored)
        if self.kind == _PER_BLOCK:
            width = stored.inputs // self.shards.get(stored.prefix, (1, 1))[1]
            place = torch.arange(stored.inputs, device=weight.device)
            groups = place // width * -(-width // _BLOCK) + place % width // _BLOCK
        block, first = (1, stored.inputs), outputs.start or 0
        tile = Scaled(E4M3, torch.ones_like(weight), self._scales[key], block, first, groups=groups)
        # Many 16-bit values lie on a tie, which a quotient and a product settle differently.
        scales = tile.weight()
        codes = weight / scales if self.kind == _PER_CHANNEL else weight * scales.reciprocal()
        return replace(tile, codes=E4M3.round(codes))

    def readings(self, tensors: Tensors, stored: Stored, fused: Sequence[Stored]) -> list[Reading]:
        block = (_BLOCK, _BLOCK) if self.kind == _PER_BLOCK else None
        readings = list(map(Reading, dynamic_roundings(block)))
        return with_block_scales(readings, block) if block else readings


def scheme_of(settings: Mapping[str, Any]) -> OnLoading | None:
    return OnLoading(str(settings.get("kind"))) if settings.get("quant_method") == METHOD else None


def kernel(module: nn.Module) -> str | None:
    return None
