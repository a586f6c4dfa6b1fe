"""Quantised KV caches: FP8, with each layer's scales for keys and for values, and ggml's blocks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from workbench.base.text import dtype_name
from workbench.formats.ggml import BLOCK, FLOAT_TYPES, through_blocks
from workbench.formats.interface import Tensors
from workbench.trace.schema import block_of

KV_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
BLOCK_CACHES = {"q8_0": 8, "q5_0": 5, "q5_1": 5, "q4_0": 4, "q4_1": 4}  # with their bits
_ROTATED = 64  # channels of a value that are rotated together
# As llm-compressor, ModelOpt, Quark and AutoFP8 name them.
SCALE = re.compile(r"\.(k|v|kv)(_scale|_proj\.output_scale)$")


@dataclass(frozen=True)
class KvCache:
    dtype: torch.dtype
    scales: Mapping[tuple[int, str], torch.Tensor] = field(default_factory=dict)  # absent: 1

    @property
    def name(self) -> str:
        return dtype_name(self.dtype)

    @property
    def roundoff(self) -> float:
        return torch.finfo(self.dtype).eps / 2

    def stored(self, values: torch.Tensor, layer: int, of: str) -> torch.Tensor:
        """`[batch, heads, tokens, size]` as it comes back from the cache. `of` is "k" or "v"."""
        scale = self.scales.get((layer, of), torch.ones(())).to(values.device).reshape(-1, 1, 1)
        limit = torch.finfo(self.dtype).max
        codes = (values / scale).clamp(-limit, limit).to(self.dtype)
        return (codes.float() * scale).to(values.dtype)


@dataclass(frozen=True)
class BlockCache(KvCache):
    """llama.cpp's. Newer builds rotate each head by a Hadamard matrix first, which loses less."""

    dtype: torch.dtype = torch.uint8
    keys: str = "q8_0"
    values: str = "q8_0"
    paired: bool = False  # each key has the channels that RoPE turns together side by side
    rotated: bool = False

    @staticmethod
    def effective(keys: str, values: str, paired: bool, rotated: bool) -> dict[str, str]:
        """As a manifest keeps it. A cache of floats is covered by the rounding of operands."""
        if {keys.upper(), values.upper()} <= {*FLOAT_TYPES}:
            return {}
        layout = "+".join(["paired"] * paired + ["rotated"] * rotated) or "plain"
        return {"kv_cache_dtype": "/".join(dict.fromkeys((keys, values))), "kv_cache": layout}

    @classmethod
    def recorded(cls, effective: Mapping[str, str]) -> BlockCache | None:
        kinds, layout = (
            effective.get("kv_cache_dtype", "").split("/"),
            effective.get("kv_cache", ""),
        )
        if not all(kind in BLOCK_CACHES or kind.upper() in FLOAT_TYPES for kind in kinds):
            return None
        how = {word: word in layout for word in ("paired", "rotated")}
        cache = cls(torch.uint8, {}, kinds[0], kinds[-1], **how)
        return cache if any(kind in BLOCK_CACHES for kind in kinds) else None

    @property
    def name(self) -> str:
        return "/".join(dict.fromkeys((self.keys, self.values)))

    @property
    def roundoff(self) -> float:
        """Half a step, in usual values, of which a block's largest is about two."""
        return 2 / 2 ** min(BLOCK_CACHES.get(kind, 16) for kind in (self.keys, self.values))

    def stored(self, values: torch.Tensor, layer: int, of: str) -> torch.Tensor:
        kind, size = self.keys if of == "k" else self.values, values.shape[-1]
        if kind not in BLOCK_CACHES or size % BLOCK:
            return values
        # As rows, the result of reordering and rotating each channel.
        change = torch.eye(size, device=values.device)
        if self.paired and of == "k":
            change = change.unflatten(1, (2, -1)).mT.flatten(1)
        if self.rotated and size % _ROTATED == 0:
            width = size & -size if of == "k" else _ROTATED
            change = (change.unflatten(1, (-1, width)) @ _hadamard(width).to(change)).flatten(1)
        with torch._C.DisableTorchFunction():  # this is no product of the model's
            rounded = through_blocks(values.float() @ change, kind.upper()) @ change.T
        return rounded.to(values.dtype)


def _hadamard(size: int) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / size**0.5


def stored_scales(tensors: Tensors) -> dict[tuple[int, str], torch.Tensor]:
    """One for a layer's keys and one for its values, or one for each head."""
    scales = {}
    for key in tensors.entries:
        found, layer = SCALE.search(key), block_of(key)[1]
        for of in found[1] if found and layer is not None else "":
            scales[layer or 0, of] = tensors.read(key).float().clone()
    return scales


def own_cache_dtype(model: nn.Module) -> str | None:
    """compressed-tensors rounds the keys and values of a loaded model as its checkpoint asks."""
    for attention in model.modules():
        scheme = vars(attention).get("quantization_scheme")
        if "kv_cache" in attention._modules and (how := getattr(scheme, "input_activations", None)):
            kind = f"{'fp' if how.type == 'float' else 'int'}{how.num_bits}"
            return f"{kind}_dynamic" if how.dynamic else kind
    return None
