"""Our own reading of the GPTQ layout: the reference that kernels are judged against.

For a linear with `K` inputs and `N` outputs, `W[n, k] = scales[g, n] * (q[k, n] - zeros[g, n])`
with `g = g_idx[k]`. `qweight` packs `q` down the inputs and `qzeros` packs `zeros` along the
outputs, each as one little-endian stream of bits in 32-bit words.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.base.files import read_json
from workbench.formats.interface import (
    ALL,
    FLOATS,
    Misreading,
    Part,
    Reading,
    Stored,
    Tensors,
    Tile,
    suffixed,
)
from workbench.formats.numbers import CACHED

PARTS = (".qweight", ".qzeros", ".scales", ".g_idx")
PACKAGE = "gptqmodel"
BITS = (2, 3, 4, 8)
SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
_PER_MODULE = ("bits", "group_size", "sym", "desc_act")


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int  # -1: one group for all inputs
    sym: bool = True
    desc_act: bool = False
    format: str = "gptq"
    dynamic: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    rounds_inputs = False
    package = PACKAGE

    @property
    def zero_offset(self) -> int:
        """Format v1 stores each zero point minus one."""
        return _ZERO_OFFSETS.get(self.format, 0)

    @property
    def readable(self) -> bool:
        return self.format in _ZERO_OFFSETS and self.bits in BITS

    def for_module(self, name: str) -> Scheme | None:
        """The first rule that matches decides. None: the module is left unquantised."""
        for rule, changes in self.dynamic.items():
            if re.match(re.sub(r"^[+-]:", "", rule), name):
                if rule.startswith("-:"):
                    return None
                return dataclasses.replace(
                    self, **{k: changes[k] for k in _PER_MODULE if k in changes}
                )
        return self

    def grid(self, module: str) -> object:
        scheme = self.for_module(module) or self
        return tuple(getattr(scheme, name) for name in _PER_MODULE)

    def find(self, tensors: Tensors) -> Iterator[Stored]:
        for prefix, entry in suffixed(tensors, ".qweight"):
            bits, order = (self.for_module(prefix) or self).bits, f"{prefix}.g_idx"
            inputs = entry.shape[0] * 32 // bits
            listed = math.prod(tensors.entries[order].shape) if order in tensors.entries else 0
            padded = inputs - 32 // bits < listed < inputs
            yield Stored(prefix, entry.shape[1], listed if padded else inputs)

    def parts(self, tensors: Tensors, stored: Stored) -> dict[str, Part] | None:
        scheme, inputs, outputs = self.for_module(stored.prefix), stored.inputs, stored.outputs
        if scheme is None:
            return None
        groups = math.ceil(inputs / scheme.group_size) if scheme.group_size > 0 else 1
        return {
            ".qweight": Part(((math.ceil(inputs * scheme.bits / 32), outputs),), ("I32",)),
            ".qzeros": Part(((groups, math.ceil(outputs * scheme.bits / 32)),), ("I32",)),
            ".scales": Part(((groups, outputs),), FLOATS, is_scale=True),
            ".g_idx": Part(((inputs,),), ("I32", "I64"), not (scheme.desc_act and groups > 1)),
        }

    def read(self, tensors: Tensors, stored: Stored, outputs: slice = ALL) -> Packed:
        return read_packed(tensors, stored.prefix, self.for_module(stored.prefix) or self, outputs)

    def readings(self, tensors: Tensors, stored: Stored, fused: Sequence[Stored]) -> list[Reading]:
        return []


def kernel(module: nn.Module) -> str | None:
    if not hasattr(module, "qweight"):
        return None
    mode = getattr(module, "linear_mode", None)
    return type(module).__name__ + (f" ({getattr(mode, 'value', mode)})" if mode else "")


def scheme_of(settings: Mapping[str, Any]) -> Scheme | None:
    """None unless these are the settings of a GPTQ checkpoint."""
    if "bits" not in settings:
        return None
    if str(settings.get("quant_method") or settings.get("method") or "gptq").lower() != "gptq":
        return None
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    words = str(settings.get("pack_dtype", "int32")).removeprefix("torch.")
    return Scheme(
        bits=settings["bits"],
        group_size=settings.get("group_size", -1),
        sym=settings.get("sym", True),
        desc_act=bool(settings.get("desc_act", False)),
        format=layout if words == "int32" else f"{layout} in {words} words",
        dynamic=settings.get("dynamic") or {},
    )


def settings_in_files(folder: Path) -> dict[str, object]:
    files = [folder / name for name in reversed(SETTINGS_FILES) if (folder / name).is_file()]
    return {key: value for file in files for key, value in read_json(file).items()}


def _all_settings(folder: Path) -> dict[str, object]:
    inside = read_json(folder / "config.json").get("quantization_config") or {}
    return {**inside, **settings_in_files(folder)}


def own_settings(folder: Path) -> dict[str, object]:
    settings = _all_settings(folder)
    return {"quant_method": "gptq", **settings} if scheme_of(settings) else {}


def read_scheme(folder: Path) -> Scheme | None:
    return scheme_of(_all_settings(folder))


def _period(bits: int) -> tuple[int, int]:
    """The words and the values after which the packing repeats: (1, 8), or for 3 bits (3, 32)."""
    shared = math.gcd(32, bits)
    return bits // shared, 32 // shared


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """`[words, columns]` of int32 to `[values, columns]` of int16."""
    per_period, values = _period(bits)
    periods = words.reshape(-1, per_period, words.shape[1])
    codes = words.new_empty((len(periods), values, words.shape[1]), dtype=torch.int16)
    for value in range(values):
        word, shift = divmod(value * bits, 32)
        here = min(bits, 32 - shift)
        code = (periods[:, word] >> shift) & (2**here - 1)
        if here < bits:  # it runs over into the next word
            code |= (periods[:, word + 1] & (2 ** (bits - here) - 1)) << here
        codes[:, value] = code
    return codes.flatten(0, 1)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    per_period, values = _period(bits)
    periods = codes.reshape(-1, values, codes.shape[1])
    words = torch.zeros((len(periods), per_period, codes.shape[1]), dtype=torch.int64)
    for value in range(values):
        word, shift = divmod(value * bits, 32)
        words[:, word] |= periods[:, value].long() << shift
        if shift + bits > 32:
            words[:, word + 1] |= periods[:, value].long() >> (32 - shift)
    return words.flatten(0, 1).to(torch.int32)


def ones_word(bits: int) -> int:
    """A word with 1 in each field."""
    return sum(1 << shift for shift in range(0, 32, bits))


def read_zeros(qzeros: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """`[groups, outputs]`. v1 subtracts from whole words, so a zero point of 0 borrows from its
    neighbour, and adding to whole words pays that back.
    """
    bits, offset = scheme.bits, scheme.zero_offset
    if 32 % bits:
        return (unpack(qzeros.T, bits).T + offset) % 2**bits
    return unpack((qzeros + offset * ones_word(bits)).T, bits).T


@dataclass(frozen=True)
class Packed:
    """Some output channels of one quantised linear, unpacked."""

    codes: torch.Tensor  # [inputs, outputs]
    zeros: torch.Tensor  # [groups, outputs]
    scales: torch.Tensor  # [groups, outputs]
    groups: torch.Tensor  # [inputs]
    scheme: Scheme

    @property
    def groups_in_order(self) -> torch.Tensor:
        """What `g_idx` would be without act-order."""
        size = self.scheme.group_size if self.scheme.group_size > 0 else len(self.codes)
        return torch.arange(len(self.codes), device=self.codes.device) // size

    def weight(self) -> torch.Tensor:
        """`[outputs, inputs]` in float32, which holds each product exactly."""
        zeros, scales = self.zeros.contiguous(), self.scales.float().contiguous()
        if not self.codes.is_cpu:
            return ((self.codes - zeros[self.groups]).float() * scales[self.groups]).T
        # As `by_rows`, but in place, which is twice as fast for a tile that is multiplied at once.
        weight = torch.empty_like(self.codes, dtype=torch.float32)
        size = max(1, CACHED // zeros.shape[1])
        for out, codes, groups in zip(*(x.split(size) for x in (weight, self.codes, self.groups))):
            out.copy_(codes - zeros.index_select(0, groups)).mul_(scales.index_select(0, groups))
        return weight.T

    def steps(self) -> torch.Tensor:
        return self.scales.float()[self.groups].T

    def misreadings(self, neighbours: Mapping[str, Tile]) -> Iterator[Misreading]:
        return _misreadings(self)


def read_packed(files: Tensors, prefix: str, scheme: Scheme, outputs: slice = ALL) -> Packed:
    scales = files.read(f"{prefix}.scales")
    codes = unpack(
        files.read(f"{prefix}.qweight", (slice(None), outputs)).contiguous(), scheme.bits
    )
    # Only the words that hold these outputs' zero points are unpacked.
    (start, stop, _), (words, values) = outputs.indices(scales.shape[1]), _period(scheme.bits)
    own = slice(start // values * words, -(-stop // values) * words)
    zeros = read_zeros(files.read(f"{prefix}.qzeros", (slice(None), own)), scheme)
    zeros = zeros[:, start % values :][:, : stop - start]
    packed = Packed(codes, zeros, scales[:, outputs], torch.empty(0), scheme)
    stored = f"{prefix}.g_idx" in files.entries
    groups = files.read(f"{prefix}.g_idx").long() if stored else packed.groups_in_order
    return dataclasses.replace(packed, codes=codes[: len(groups)], groups=groups)


_SHARD_COUNTS = (2, 4, 8, 3)


def _misreadings(p: Packed) -> Iterator[Misreading]:
    groups, inputs = len(p.scales), len(p.codes)
    in_order = p.groups_in_order.clamp(max=groups - 1)
    act_order = not torch.equal(in_order, p.groups)
    if act_order:
        yield "act_order", "act-order ignored (g_idx is not applied)", replace(p, groups=in_order)
        order = p.groups.argsort(stable=True)
        yield (
            "act_order",
            "act-order ignored on the inputs (weights are sorted by g_idx, and inputs are not)",
            replace(p, codes=p.codes[order], groups=p.groups[order]),
        )
    yield (
        "wrong_group",
        "g_idx left at zero, so that one group's scales serve for all",
        replace(p, groups=0 * p.groups),
    )
    for step in (-1, 1):
        yield (
            "zero_points",
            f"zero points off by one ({step:+d}), as between GPTQ v1 and v2",
            replace(p, zeros=p.zeros + step),
        )
    yield "zero_points", "zero points dropped", replace(p, zeros=0 * p.zeros)
    middle = torch.full_like(p.zeros, 2 ** (p.scheme.bits - 1))
    yield (
        "zero_points",
        "zero points dropped, as if the weights were symmetric",
        replace(p, zeros=middle),
    )
    for step in (-1, 1):
        words = f"scales from the wrong group ({step:+d})"
        yield "wrong_group", words, replace(p, scales=p.scales.roll(-step, 0))
        yield "wrong_group", words, replace(p, groups=(p.groups + step) % groups)
    yield (
        "wrong_group",
        "scales from the wrong group (the first serves for all)",
        replace(p, scales=p.scales[:1].expand_as(p.scales)),
    )
    yield "scales_ignored", "the scales ignored", replace(p, scales=torch.ones_like(p.scales))
    yield "scales_inverted", "the scales inverted", replace(p, scales=1 / p.scales.float())
    yield (
        "scales_transposed",
        "the scales transposed",
        replace(p, scales=p.scales.T.reshape(p.scales.shape)),
    )
    per_word = 32 // p.scheme.bits
    if 32 % p.scheme.bits == 0 and inputs % per_word == 0:
        codes = p.codes.unflatten(0, (-1, per_word)).flip(1).flatten(0, 1)
        yield "code_order", "the codes of each word in the wrong order", replace(p, codes=codes)
    for count in _SHARD_COUNTS:
        words = f"scales from the wrong shard (each of {count} ranks reads the first rank's)"
        if groups % count == 0:
            yield (
                "wrong_shard",
                words,
                replace(p, scales=p.scales[: groups // count].repeat(count, 1)),
            )
            yield "wrong_shard", words, replace(p, groups=p.groups % (groups // count))
        if p.scales.shape[1] % count == 0:
            yield (
                "wrong_shard",
                words,
                replace(p, scales=p.scales.chunk(count, 1)[0].repeat(1, count)),
            )
        if act_order and inputs % count == 0:
            words = f"act-order groups taken to be whole within each of {count} shards (is_k_full)"
            yield "is_k_full", words, replace(p, groups=_as_if_whole(p, count))


def _as_if_whole(p: Packed, shards: int) -> torch.Tensor:
    """Each shard sorts its inputs by group, and each run of `group_size` gets one's scales."""
    size = max(p.scheme.group_size, 1)
    ordered, order = p.groups.view(shards, -1).sort(dim=1, stable=True)
    first = ordered[:, torch.arange(ordered.shape[1]) // size * size]
    return torch.empty_like(first).scatter_(1, order, first).flatten()
