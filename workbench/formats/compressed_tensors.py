"""compressed-tensors, which llm-compressor writes: integers, FP8 and FP4, in config groups.

`weight` holds int8 or FP8 codes. `weight_packed` holds narrower ones along the inputs, the lowest
bits first: integers in int32 words with half their range added, or FP4 in bytes. Its global scales
divide, where ModelOpt's multiply.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from workbench.formats.fp8 import CODES, POWERS_OF_TWO, scalars, with_block_scales, with_one_scale
from workbench.formats.inputs import TENSOR, TOKEN, InputRounding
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
from workbench.formats.numbers import E2M1, E4M3, Number, fields, from_fp4, integers
from workbench.formats.scaled import Scaled, grid_shape

PARTS = (
    *(".weight", ".weight_packed", ".weight_shape", ".weight_g_idx"),
    *(f".{of}_{part}" for of in ("weight", "input") for part in ("scale", "zero_point")),
    *(".weight_global_scale", ".input_global_scale"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block", "token")
_LAYOUTS = re.compile(r"(int|float|naive|mxfp8|pack|(nv|mx)fp4-pack)-quantized|mixed-precision")


@dataclass(frozen=True)
class Arguments:
    """How a config group rounds its weights, or its inputs."""

    number: Number | None  # None: one that is not read here
    bits: int
    strategy: str
    group_size: int | None
    block: Shape | None
    symmetric: bool
    static: bool
    act_order: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Arguments:
        bits, size = given.get("num_bits", 8), given.get("group_size")
        floats = str(given.get("type", "int")).lower() == "float"
        implied = "tensor" if size is None else "group" if size > 0 else "channel"
        block = given.get("block_structure")
        block = [int(n) for n in block.split("x")] if isinstance(block, str) else block
        return cls(
            {8: E4M3, 4: E2M1}.get(bits) if floats else integers(bits) if 8 % bits == 0 else None,
            bits,
            str(given.get("strategy") or implied).lower(),
            size if size and size > 0 else None,
            tuple(block) if block else None,
            given.get("symmetric", True),
            not given.get("dynamic"),
            given.get("actorder") in (True, "group", "dynamic"),
        )

    def block_in(self, stored: Stored) -> Shape:
        if self.strategy == "tensor":
            return stored.shape
        return self.block or (1, self.group_size or stored.inputs)


@dataclass(frozen=True)
class Group:
    targets: tuple[str, ...]
    weights: Arguments
    inputs: Arguments | None


def matches(module: str, rule: str) -> bool:
    return bool(re.match(rule[3:], module)) if rule.startswith("re:") else rule == module


@dataclass(frozen=True)
class CompressedTensors:
    groups: tuple[Group, ...]
    ignore: tuple[str, ...]
    unreadable: str | None = None  # what it has that is not read here
    package = "compressed_tensors"

    @property
    def format(self) -> str:
        return "compressed-tensors" + (f" ({self.unreadable})" if self.unreadable else "")

    @property
    def readable(self) -> bool:
        return self.unreadable is None

    @property
    def rounds_inputs(self) -> bool:
        return any(group.inputs for group in self.groups)

    def group_of(self, module: str) -> Group | None:
        """A name goes before a pattern, and a pattern before a class."""
        if any(matches(module, rule) for rule in self.ignore):
            return None
        by_target = {target: group for group in self.groups for target in group.targets}
        named = sorted((t for t in by_target if matches(module, t)), key=lambda t: (t != module, t))
        kind = "Embedding" if re.search(r"(embed_tokens|embed_in|wte)$", module) else "Linear"
        return by_target.get(next(iter(named), kind))

    def grid(self, module: str) -> object:
        group = self.group_of(module)
        return group and group.weights

    def find(self, tensors: Tensors) -> Iterator[Stored]:
        for prefix, entry in suffixed(tensors, ".weight"):
            if entry.dtype in ("I8", CODES):
                yield Stored(prefix, *entry.shape)
        for prefix, entry in suffixed(tensors, ".weight_packed"):
            group = self.group_of(prefix)
            per_word = (8 if entry.dtype == "U8" else 32) // (group.weights.bits if group else 4)
            inputs, stated = per_word * entry.shape[1], f"{prefix}.weight_shape"
            if stated in tensors.entries:  # the last word may be padded
                last = int(tensors.read(stated).flatten()[-1])
                inputs = last if inputs - per_word < last < inputs else inputs
            yield Stored(prefix, entry.shape[0], inputs)

    def parts(self, tensors: Tensors, stored: Stored) -> dict[str, Part] | None:
        group = self.group_of(stored.prefix)
        if group is None:
            return None
        parts, inputs = _weight_parts(tensors, stored, group.weights), group.inputs
        if inputs and inputs.strategy == "tensor_group":
            parts[".input_global_scale"] = one_scale()
        elif inputs and inputs.static:
            parts[".input_scale"] = one_scale()
            parts[".input_zero_point"] = Part((), ("I8", "I32", CODES), inputs.symmetric)
        return parts

    def read(self, tensors: Tensors, stored: Stored, outputs: slice = ALL) -> Scaled:
        group, prefix = self.group_of(stored.prefix), stored.prefix
        assert group is not None and group.weights.number is not None
        how, number, block = group.weights, group.weights.number, group.weights.block_in(stored)
        grid, packed = grid_shape(stored, block), _is_packed(tensors, stored, how)
        codes = tensors.read(f"{prefix}.weight{'_packed' * packed}", outputs)
        packing = (1, range(8 * codes.element_size() // how.bits)) if packed else None
        if packed:
            codes = from_fp4(codes) if number == E2M1 else _signed(codes, how.bits)
        scales = tensors.read(f"{prefix}.weight_scale").reshape(grid)
        tile = Scaled(number, codes[:, : stored.inputs], scales, block, outputs.start or 0)
        if not how.symmetric:
            zeros = tensors.read(f"{prefix}.weight_zero_point")
            if zeros.dtype == torch.int32:  # packed along the outputs
                zeros = _signed(zeros.T, how.bits).T[: stored.outputs]
            tile = replace(tile, zeros=zeros.reshape(grid))
        if how.strategy == "tensor_group":
            tile = replace(
                tile, global_scale=float(1 / tensors.read(f"{prefix}.weight_global_scale"))
            )
        if f"{prefix}.weight_g_idx" in tensors.entries:
            groups = tensors.read(f"{prefix}.weight_g_idx").long()
            tile = tile if int(groups.min()) < 0 else replace(tile, groups=groups)  # -1: in order
        return replace(tile, packing=packing)

    def readings(self, tensors: Tensors, stored: Stored, fused: Sequence[Stored]) -> list[Reading]:
        group = self.group_of(stored.prefix)
        assert group is not None
        readings = list(map(Reading, _roundings(tensors, stored, fused, group.inputs)))
        if (group.weights.number, group.weights.strategy) == (E4M3, "block") and readings:
            return with_block_scales(readings, group.weights.block_in(stored))
        if (group.weights.number, group.weights.strategy) != (E4M3, "tensor"):
            return readings
        own, every = (scalars(tensors, some, ".weight_scale") for some in ([stored], fused))
        return with_one_scale(readings, own, every)


def _signed(words: torch.Tensor, bits: int) -> torch.Tensor:
    return fields(words, bits).short() - 2 ** (bits - 1)


def _is_packed(tensors: Tensors, stored: Stored, how: Arguments) -> bool:
    if how.number in (E2M1, E4M3):
        return how.number == E2M1
    return stored.key not in tensors.entries


def _weight_parts(tensors: Tensors, stored: Stored, how: Arguments) -> dict[str, Part]:
    grid, packed = grid_shape(stored, how.block_in(stored)), _is_packed(tensors, stored, how)
    grids = one_scale().shapes if how.strategy == "tensor" else (grid,)
    parts = {".weight": Part((stored.shape,), (CODES if how.number == E4M3 else "I8",))}
    if packed:
        dtype, per_word = ("U8", 2) if how.number == E2M1 else ("I32", 32 // how.bits)
        parts = {
            ".weight_packed": Part((grid_shape(stored, (1, per_word)),), (dtype,)),
            ".weight_shape": Part(((2,),), ("I64", "I32"), optional=True),
            ".weight_g_idx": Part(((stored.inputs,),), ("I32", "I64"), not how.act_order),
        }
    parts[".weight_scale"] = Part(grids, (*FLOATS, CODES, *POWERS_OF_TWO), is_scale=True)
    parts[".weight_zero_point"] = Part(grids, ("I8", CODES), optional=how.symmetric)
    if packed and how.strategy != "tensor" and not how.symmetric:
        words = -(-stored.outputs * how.bits // 32)
        parts[".weight_zero_point"] = Part(((words, grid[1]),), ("I32",))
    if how.strategy == "tensor_group":
        parts[".weight_global_scale"] = one_scale()
    return parts


def _roundings(
    tensors: Tensors, stored: Stored, fused: Sequence[Stored], how: Arguments | None
) -> list[InputRounding]:
    """The parts of a fused projection get the largest of their stored scales."""
    if how is None or how.number is None:
        return []
    plain = InputRounding(how.number, how.group_size or TOKEN, zero=None if how.symmetric else 0)
    part = ".input_global_scale" if how.strategy == "tensor_group" else ".input_scale"
    own, every = (scalars(tensors, some, part) for some in ([stored], fused))
    if how.strategy == "tensor_group":
        ways = [replace(plain, global_scale=1 / s) for s in (*own, max(every + own)) if s]
        # Its own torch code rounds the groups' scales only if the settings name their dtype.
        return [*ways, *(replace(way, wide_scales=True) for way in ways[:1])]
    if how.static:
        zero = None if how.symmetric else float(tensors.read(f"{stored.prefix}.input_zero_point"))
        return [replace(plain, scale=scale, zero=zero) for scale in (*own, max(every + own))]
    if how.group_size:
        return [plain, replace(plain, power_of_two=True)]
    # Whichever is declared, some kernels have only the other. So has an MoE in torch code.
    both = [plain, replace(plain, group=TENSOR)]
    return both[::-1] if how.strategy == "tensor" else both


def scheme_of(settings: Mapping[str, Any]) -> CompressedTensors | None:
    if str(settings.get("quant_method")).lower().replace("_", "-") != "compressed-tensors":
        return None
    given = list((settings.get("config_groups") or {}).values())
    groups = tuple(
        Group(
            tuple(group.get("targets") or ()),
            Arguments.of(group["weights"]),
            Arguments.of(group["input_activations"]) if group.get("input_activations") else None,
        )
        for group in given
        if isinstance(group, Mapping) and group.get("weights")
    )
    arguments = [how for group in groups for how in (group.weights, group.inputs) if how]
    layout = str(settings.get("format"))
    obstacles = {
        f"stored as {layout}": groups and not _LAYOUTS.fullmatch(layout),
        "with sparse storage": (settings.get("sparsity_config") or {}).get("format", "dense")
        != "dense",
        "with rotations": settings.get("transform_config"),
        "with a config group that is not spelled out": len(groups) < len(given),
        "with quantised outputs": any(
            isinstance(group, Mapping) and group.get("output_activations") for group in given
        ),
        "with an unusual number type or strategy": any(
            how.number is None or how.strategy not in _STRATEGIES for how in arguments
        ),
    }
    unreadable = next((what for what, found in obstacles.items() if found), None)
    return CompressedTensors(groups, tuple(settings.get("ignore") or ()), unreadable)


def kernel(module: nn.Module) -> str | None:
    scheme = vars(module).get("quantization_scheme")
    return (
        f"{type(module).__name__} (compressed-tensors)" if getattr(scheme, "weights", 0) else None
    )
