"""The block types of GGUF files, which the `gguf` library dequantises.

`NAME.Q4_K` is `[outputs, bytes]`, or `[experts, outputs, bytes]`: each row's blocks, end to end.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.formats.inputs import InputRounding
from workbench.formats.interface import ALL, Misreading, Part, Reading, Stored, Tensors, Tile
from workbench.formats.numbers import Number

METHOD = "gguf"
PARTS: tuple[str, ...] = ()  # no safetensors file has them
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BLOCK, SUPER_BLOCK = 32, 256
_INT8 = Number("int8", -127, 127)
_TYPED = re.compile(r"(.+)\.([A-Z][A-Z\d_]+)")
_SUB_SCALE_STEPS = 16  # the fewest by which a super-block's scale is shared out


def _sizes(kind: str) -> tuple[int, int]:
    """The values and the bytes of a block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def row_bytes(kind: str, values: int) -> int:
    block, size = _sizes(kind)
    return values // block * size


def dequantised(rows: torch.Tensor, kind: str) -> torch.Tensor:
    """The library works on the host."""
    import gguf
    import numpy as np

    with np.errstate(all="ignore"):  # a damaged scale gives NaN, which is for the caller to find
        data = rows.cpu().contiguous().numpy()
        return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind])).to(
            rows.device
        )


def through_blocks(values: torch.Tensor, kind: str) -> torch.Tensor:
    """Quantised along the last axis, and read back."""
    import gguf
    import numpy as np

    if kind in FLOAT_TYPES:
        return values.to(FLOAT_TYPES[kind]).to(values.dtype)
    with np.errstate(all="ignore"):
        rows = values.detach().float().cpu().reshape(-1, BLOCK * (values.shape[-1] // BLOCK))
        codes = gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType[kind])
    return dequantised(torch.from_numpy(codes), kind).to(values).view(values.shape)


def can_dequantise(kind: str) -> bool:
    try:
        dequantised(torch.zeros(1, _sizes(kind)[1], dtype=torch.uint8), kind)
    except (NotImplementedError, KeyError):
        return False
    return True


@dataclass(frozen=True)
class Blocks:
    rows: torch.Tensor  # bytes
    kind: str

    def weight(self) -> torch.Tensor:
        return dequantised(self.rows, self.kind)

    def steps(self) -> torch.Tensor:
        """As if each 32 values had even steps over their range, which few types do worse than."""
        block, size = _sizes(self.kind)
        peaks = self.weight().abs().unflatten(1, (-1, block // BLOCK, BLOCK)).amax(-1)
        peaks = peaks.maximum(peaks.amax(-1, keepdim=True) / _SUB_SCALE_STEPS)
        steps = 2 * peaks / (2 ** (8 * size // block) - 1)
        return steps.flatten(1).repeat_interleave(BLOCK, 1)

    def misreadings(self, neighbours: Mapping[str, Tile]) -> Iterator[Misreading]:
        return iter(())


@dataclass(frozen=True)
class Ggml:
    kinds: tuple[str, ...]
    file: str  # its digest
    is_known: bool  # its architecture
    rounds_inputs = True
    package = None

    @property
    def format(self) -> str:
        return f"GGUF {'/'.join(self.kinds)}" if self.is_known else "this architecture's GGUF"

    @property
    def readable(self) -> bool:
        return self.is_known and all(map(can_dequantise, self.kinds))

    def grid(self, module: str) -> object:
        """An importance matrix moves the scales, so two files of one type may rightly differ."""
        return self.file

    def _kind(self, tensors: Tensors, stored: Stored) -> str:
        return next(k for k in self.kinds if f"{stored.prefix}.{k}" in tensors.entries)

    def find(self, tensors: Tensors) -> Iterator[Stored]:
        for key, entry in tensors.entries.items():
            typed = _TYPED.fullmatch(key)
            if typed and typed[2] in self.kinds and len(entry.shape) in (2, 3):
                (block, size), (*experts, outputs, row) = _sizes(typed[2]), entry.shape
                yield Stored(typed[1], outputs, row // size * block, *experts)

    def parts(self, tensors: Tensors, stored: Stored) -> dict[str, Part] | None:
        return {f".{self._kind(tensors, stored)}": Part((), ("U8",))}

    def read(self, tensors: Tensors, stored: Stored, outputs: slice = ALL) -> Blocks:
        kind = self._kind(tensors, stored)
        return Blocks(tensors.read(f"{stored.prefix}.{kind}").flatten(0, -2)[outputs], kind)

    def readings(self, tensors: Tensors, stored: Stored, fused: Sequence[Stored]) -> list[Reading]:
        """A CPU rounds inputs to Q8_K beside super-blocks, and otherwise to Q8_0 or Q8_1. CUDA
        takes blocks of 32, or of 64 for Q2_K. BLAS and most shaders round nothing.
        """
        usual = InputRounding(_INT8, BLOCK, scale_dtype=torch.float16)
        is_super = _sizes(self._kind(tensors, stored))[0] == SUPER_BLOCK
        on_a_cpu = InputRounding(_INT8, SUPER_BLOCK) if is_super else usual
        ways = (on_a_cpu, usual, InputRounding(_INT8, BLOCK), InputRounding(_INT8, 2 * BLOCK))
        return [Reading(way, by_batch=True) for way in ways]


def settings(kinds: Sequence[str], file: str, is_known: bool) -> dict[str, object]:
    return {"quant_method": METHOD, "types": [*kinds], "file": file, "known": is_known}


def scheme_of(settings: Mapping[str, Any]) -> Ggml | None:
    if settings.get("quant_method") != METHOD or "types" not in settings:
        return None
    return Ggml(
        (*map(str, settings["types"]),), str(settings.get("file")), bool(settings.get("known"))
    )


def kernel(module: nn.Module) -> str | None:
    return None
