"""A GGUF file's tensors, under the names and in the order of rows that transformers has.

The converter only moves whole rows, and blocks lie within a row. So a quantised weight is handed on
as its bytes, under its name with the block type in place of `weight`, for `formats/ggml.py`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench.checkpoint.gguf.header import Header
from workbench.formats.ggml import FLOAT_TYPES, row_bytes
from workbench.formats.interface import Entry

_OUTSIDE = {"token_embd": "embed_tokens", "output_norm": "norm"}
_MODULES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": "mlp.experts" for part in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_OWN_MODULES = {
    **dict.fromkeys(("gemma2", "gemma3"), (("ffn_norm", "pre_feedforward_layernorm"),)),
    "phi3": (("ffn_up", "mlp.gate_up_proj"),),
    "gpt-oss": (("ffn_gate_inp", "mlp.router"),),
}
_MIXTRAL = {"gate": "w1", "down": "w2", "up": "w3"}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_IN_THE_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
PAIRS_CHANNELS = ("llama", "mistral3")  # their RoPE turns neighbouring channels
_ONE_ADDED_TO_NORMS = ("gemma2", "gemma3")


def in_halves(values: torch.Tensor, heads: int, axis: int = 0) -> torch.Tensor:
    """From each head's channels in pairs to transformers' order, where a pair lies half a head
    apart.
    """
    return (
        values.unflatten(axis, (heads, -1, 2)).transpose(axis + 1, axis + 2).flatten(axis, axis + 2)
    )


@dataclass(frozen=True)
class Place:
    """Where the rows of one of the model's tensors are."""

    sources: tuple[str, ...]  # of two, the rows alternate
    expert: int | None = None
    rows: tuple[int, int] | None = None  # of that expert's
    heads: int | None = None  # whose channels are in pairs
    less_one: bool = False
    transposed: bool = False


class Names:
    """`base` is the module that holds the layers."""

    def __init__(self, header: Header, base: str = "model") -> None:
        self.header, self.base = header, base
        self._modules = _MODULES | dict(_OWN_MODULES.get(header.architecture, ()))

    def module(self, tensor: str) -> str | None:
        """The module that computes with one of the file's tensors."""
        layer, own, _ = found.groups() if (found := _NAME.fullmatch(tensor)) else (None, "", "")
        if layer is not None:
            return (
                f"{self.base}.layers.{layer}.{self._modules[own]}" if own in self._modules else None
            )
        return f"{self.base}.{_OUTSIDE[own]}" if own in _OUTSIDE else {"output": "lm_head"}.get(own)

    def paired_heads(self, module: str) -> int | None:
        """The heads of a linear whose outputs llama.cpp has in pairs."""
        heads = self.header.own("attention.head_count")
        each = {"q_proj": heads, "k_proj": self.header.own("attention.head_count_kv", heads)}
        own = each.get(module.rpartition(".")[2])
        return own if self.header.architecture in PAIRS_CHANNELS and isinstance(own, int) else None

    def places(self) -> Iterator[tuple[str, Place]]:
        """A tensor that has no place in the model keeps its name."""
        for tensor, info in self.header.tensors.items():
            module, (stem, _, kind) = self.module(tensor), tensor.rpartition(".")
            if module is None:
                yield from () if stem in _IN_THE_CONFIG else [(tensor, Place((tensor,)))]
            elif module.endswith(".experts"):
                yield from self._experts(tensor, module)
            else:
                heads = self.paired_heads(module)
                shifted = "norm" in module and self.header.architecture in _ONE_ADDED_TO_NORMS
                heads = heads if heads and info.shape[0] % (2 * heads) == 0 else None
                key = module if module.endswith(".sinks") else f"{module}.{kind}"
                yield key, Place((tensor,), heads=heads, less_one=shifted)

    def _experts(self, tensor: str, module: str) -> Iterator[tuple[str, Place]]:
        stem, _, kind = tensor.rpartition(".")
        part = stem.rpartition(".")[2].removeprefix("ffn_").removesuffix("_exps")
        info, up = self.header.tensors[tensor], tensor.replace("_gate_", "_up_")
        if self.header.architecture == "gpt-oss":
            key = f"{module}.{'down' if part == 'down' else 'gate_up'}_proj"
            key, turned = (f"{key}_bias", False) if kind == "bias" else (key, True)
            other = self.header.tensors.get(up)
            if part == "down" or (part == "gate" and other and other[2:] == info[2:]):
                yield key, Place(tuple(dict.fromkeys((tensor, up))), transposed=turned)
        elif len(info.shape) != 3:
            yield tensor, Place((tensor,))
        else:
            parts, is_mixtral = part.split("_"), self.header.architecture == "llama"
            size = info.shape[1] // len(parts)
            home = module.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else module
            for expert in range(info.shape[0]):
                for n, own in enumerate(parts):
                    linear = _MIXTRAL[own] if is_mixtral else f"{own}_proj"
                    place = Place((tensor,), expert, (n * size, (n + 1) * size))
                    yield f"{home}.{expert}.{linear}.{kind}", place


class GgufTensors:
    def __init__(self, names: Names, files: list[Path]) -> None:
        self.names, self.header, self._files = names, names.header, files
        self.places: dict[str, Place] = {}
        self.entries: dict[str, Entry] = {}
        for key, place in names.places():
            info = self.header.tensors[place.sources[0]]
            shape, is_float = [*self._stored_shape(place.sources[0])], info.type in FLOAT_TYPES
            if place.rows:
                shape[:2] = [place.rows[1] - place.rows[0]]
            if len(place.sources) > 1:
                shape[1] *= 2
            if place.transposed and is_float:
                shape[1:] = shape[:0:-1]
            key = key if is_float else f"{key.removesuffix('.weight')}.{info.type}"
            self.places[key] = place
            self.entries[key] = Entry((*shape,), info.type if is_float else "U8", files[info.part])

    def _stored_shape(self, tensor: str) -> tuple[int, ...]:
        info = self.header.tensors[tensor]
        is_float = info.type in FLOAT_TYPES
        return (
            *info.shape[:-1],
            info.shape[-1] if is_float else row_bytes(info.type, info.shape[-1]),
        )

    def stored(self, tensor: str) -> torch.Tensor:
        """As the file has it: floats, or rows of bytes. It is mapped, and nothing is read yet."""
        import numpy as np

        info, shape = self.header.tensors[tensor], self._stored_shape(tensor)
        dtype = FLOAT_TYPES.get(info.type, torch.uint8)
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        data = np.memmap(self._files[info.part], np.uint8, "c", info.offset, size)
        return torch.from_numpy(data).view(dtype).view(shape)

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor:
        place = self.places[name]
        tensor, *other = map(self.stored, place.sources)
        if other:
            first = index if isinstance(index, slice) else slice(None)  # only these experts
            tensor = torch.stack([tensor[first], other[0][first]], 2).flatten(1, 2)
            index = None if first is index else index
        if place.rows:
            tensor = tensor[place.expert, slice(*place.rows)]
        if place.heads:
            tensor = in_halves(tensor, place.heads)
        if tensor.is_floating_point():
            tensor = tensor.float() - 1 if place.less_one else tensor
            tensor = tensor.mT if place.transposed else tensor
        return tensor if index is None else tensor[index]
