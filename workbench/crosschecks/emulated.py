"""Emulate the quantisation of a server whose own weights are out of reach, on the checkpoint's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import nn

from workbench.checkpoint.lazy import LazyModel, is_linear
from workbench.checkpoint.weights import Weights
from workbench.formats.interface import ALL
from workbench.metrics import tolerances as t
from workbench.metrics.findings import SideName
from workbench.reference.model import Reference

Rounding = Callable[[torch.Tensor], torch.Tensor]
_BLOCK = 32
_PLAIN = (4, 5, 8)  # Q4_0, Q5_0 and Q8_0, which round each block to its nearest steps
_BYTES = {4: 144, 5: 176, 6: 210, 8: 272, 16: 512}  # of 256 weights with their scales; 6 is Q6_K
_STORED_BITS = {bits: 8 * size / 256 for bits, size in _BYTES.items()}


def in_blocks(values: torch.Tensor, bits: float) -> torch.Tensor:
    """Round blocks along the last axis. With 4, 5 and 8 bits this is GGUF's Q4_0, Q5_0 and Q8_0."""
    if bits >= 16 or values.shape[-1] % _BLOCK:
        return values
    blocks, half = values.float().unflatten(-1, (-1, _BLOCK)), 2 ** (bits - 1)
    peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scale = peak.abs() / 127 if bits == 8 else peak / -half
    steps = blocks * (1 / scale).nan_to_num(0, 0, 0)
    if bits == 8:
        codes = (steps.abs().double() + 0.5).floor().float() * steps.sign()
    else:
        codes = (steps + (half + 0.5)).floor().clamp(max=2 * half - 1) - half
    return (codes * scale.half().float()).flatten(-2)


def in_fp8(values: torch.Tensor) -> torch.Tensor:
    """e4m3, with a scale for each row."""
    scale = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def _in_bfloat16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16()


def _as_it_is(values: torch.Tensor) -> torch.Tensor:
    return values


@dataclass(frozen=True)
class Emulation:
    """How each part of a model is rounded."""

    layers: Rounding = _as_it_is
    embedding: Rounding = _as_it_is
    head: Rounding = _as_it_is
    inputs: Rounding = _as_it_is  # of each linear in the layers

    def model(self, reference: Reference, side: SideName, dtype: torch.dtype) -> LazyModel:
        embedding, head = _ends(reference.skeleton)
        own = {f"{embedding}.weight": _as_it_is, f"{head}.weight": self.head}
        weights = _Rounded(reference.weights_on(side, reference.device), self.layers, own)
        lazy = reference.model(side, dtype, as_loaded=True, weights=weights, exact=True)
        for name, module in lazy.model.named_modules():
            if name == embedding:  # only the rows that are looked up
                module.register_forward_hook(lambda _, x, y: self.embedding(y).to(y.dtype))
            elif is_linear(module) and (name != head or self.head is not _as_it_is):
                module.register_forward_pre_hook(lambda _, x: self.inputs(x[0]).to(x[0].dtype))
        return lazy


# llama.cpp rounds only a matrix and its input, and keeps the residual stream in float32.
BF16_FILE = Emulation(_in_bfloat16, _in_bfloat16, _in_bfloat16, _in_bfloat16)
FP8 = Emulation(layers=in_fp8, inputs=in_fp8)
FOUR_BITS = Emulation(layers=partial(in_blocks, bits=t.GROUPED_BITS))


@dataclass(frozen=True)
class _Rounded:
    source: Weights
    usual: Rounding
    own: dict[str, Rounding]

    def has(self, name: str) -> bool:
        return self.source.has(name)

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        weight = self.source.read(name, rows)
        is_matrix = weight.ndim > 1 and weight.is_floating_point()
        return self.own.get(name, self.usual)(weight) if is_matrix else weight


def _ends(model: nn.Module) -> tuple[str | None, str | None]:
    """The names of the embedding and of the head."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = (getattr(model, f"get_{end}_embeddings")() for end in ("input", "output"))
    return names.get(embedding), names.get(head)


@dataclass(frozen=True)
class GgufTypes:
    """The bits of a GGUF file's matrices."""

    layers: float
    embedding: float
    head: float

    @property
    def stored(self) -> Emulation:
        """The weights that follow from the checkpoint. A K-quant's do not, so those stay exact."""
        bits = (self.layers, self.embedding, self.head)
        return Emulation(*(partial(in_blocks, bits=b if b in _PLAIN else 16) for b in bits))

    @property
    def running(self) -> Emulation:
        """llama.cpp rounds the input of a quantised matrix to 8 bits."""
        bits = (self.layers, self.embedding, self.head, 8)
        return Emulation(*(partial(in_blocks, bits=b) for b in bits))


def gguf_types(model: nn.Module, bits_per_weight: float) -> tuple[list[GgufTypes], GgufTypes]:
    """The plain files that would have this size, and the coarsest that a file of it may be."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    embedding, head = (sizes.get(f"{name}.weight", 0) for name in _ends(model))
    vectors = sum(weight.numel() for weight in model.parameters() if weight.ndim < 2)
    total = sum(sizes.values())
    if getattr(model.config, "tie_word_embeddings", False):  # the file has that matrix once
        total, head = total - head, 0

    def in_layers(embedding_bits: float, head_bits: float) -> float:
        rest = (
            bits_per_weight * total - 32 * vectors - embedding_bits * embedding - head_bits * head
        )
        return rest / (total - vectors - embedding - head)

    plain = [
        GgufTypes(bits, first, last)
        for bits, first, last in product(_PLAIN, _STORED_BITS, _STORED_BITS)
        if first == last or (head and first == bits)
        if last >= bits
        and math.isclose(
            in_layers(_STORED_BITS[first], _STORED_BITS[last]),
            _STORED_BITS[bits],
            rel_tol=t.SAME_FILE_SIZE,
        )
    ]
    # The embedding and the head are often kept in 8 bits, and beside 4 or more sometimes in 16.
    usual, wide = (in_layers(ends, ends) - 0.5 for ends in (_STORED_BITS[8], 16))
    bits = max(1, min([own.layers for own in plain] or [usual, max(wide, 4)]))
    return plain, GgufTypes(bits, bits, bits)
