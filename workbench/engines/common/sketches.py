"""Sketch the weights as a serving engine holds them, in transformers' names and layout.

A sketch is linear, so each rank sketches its own pieces and those are added up. A weight that a
kernel has repacked is left out, and is judged only by what it computes.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from workbench.base.text import dtype_name
from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Experts, Layers
from workbench.engines.common.matching import Match
from workbench.trace.schema import Sketch
from workbench.trace.sketch import project_piece

_Held = tuple[str, str, torch.Tensor, tuple[int, ...]]  # module, tensor's name, values, corner


@dataclass(frozen=True)
class Piece:
    """The sketch of one rank's rectangle of a weight. `corner` is its first index in the whole."""

    weight: str
    dtype: str
    shape: list[int]  # of the whole
    corner: list[int]
    elements: int
    values: list[float]


def _linear(layers: Layers, match: Match, counterparts: dict[str, Counterpart]) -> Iterator[_Held]:
    linear: Any = match.module
    layout, place, start, within = layers.linear(linear), layers.place, 0, 0
    parts = layout.parts
    weight, bias = linear.weight, getattr(linear, "bias", None)
    if weight.ndim != 2 or len(weight) != sum(width for width, _ in parts):
        return
    column = place.shard(layout.input_shards) * weight.shape[1]
    for index, (width, count) in enumerate(parts):
        name = match.names[index if len(match.names) > 1 else 0]
        row, rows = within + place.shard(count) * width, slice(start, start + width)
        if counterparts[name].transposed:
            yield name, "weight", weight[rows].T, (column, row)
        else:
            yield name, "weight", weight[rows], (row, column)
        if bias is not None:
            yield name, "bias", bias[rows], (row,)
        start, within = start + width, within + width * count * (len(match.names) == 1)


def _experts(name: str, held: Experts | None, counterpart: Counterpart) -> Iterator[_Held]:
    if held is None or not counterpart.slots:
        return
    both, down, shard, width = held.gate_up, held.down, held.shard, held.down.shape[2]
    first = "gate_up_proj" if both.shape[1] == 2 * width else "up_proj"
    whole = counterpart.shapes.get(first, [0] * 3)[2 if counterpart.transposed else 1]
    if both.shape[1] * held.shards != whole:
        return  # they are padded, and engines differ in where they put the zeros
    halves = 2 if first == "gate_up_proj" and not counterpart.interleaved else 1
    for local, expert in enumerate(held.numbers):
        pieces = [("down_proj", down[local], (0, shard * width))]
        for half, part in enumerate(both[local].chunk(halves)):
            pieces.append((first, part, (half * whole // 2 + shard * len(part), 0)))
        for own, part, corner in pieces:
            part, corner = (part.T, corner[::-1]) if counterpart.transposed else (part, corner)
            yield name, own, part[None], (expert, *corner)


def _held(layers: Layers, match: Match, counterparts: dict[str, Counterpart]) -> Iterator[_Held]:
    module: Any = match.module
    name, is_linear = match.names[0], layers.role(module) == "linear"
    if match.kind == "experts":
        yield from _experts(name, layers.dense_experts(module), counterparts[name])
    elif not layers.is_dense(module):
        return
    elif is_linear:
        yield from _linear(layers, match, counterparts)
    elif rows := layers.vocabulary_rows(module):
        yield name, "weight", module.weight[: len(rows)], (rows.start, 0)
    if not layers.vocabulary_rows(module):
        for own, tensor in module.named_parameters(recurse=False):
            is_done = is_linear and own in ("weight", "bias")
            if not is_done and list(tensor.shape) == counterparts[name].shapes.get(own):
                yield name, own, tensor, (0,) * tensor.ndim


def in_use(matches: list[Match], called: Container[str]) -> list[Match]:
    """A stage of a pipeline may hold a module that only another stage calls. The last one has an
    embedding whose weight is its tied head's, and damage to that copy is the head's alone.
    """
    unhooked = ("head", "experts", "other")  # their calls are not seen
    return [match for match in matches if match.kind in unhooked or match.names[0] in called]


def sketch_pieces(
    layers: Layers, matches: list[Match], counterparts: dict[str, Counterpart]
) -> Iterator[Piece]:
    for match in matches:
        for name, own, tensor, corner in _held(layers, match, counterparts):
            shape = counterparts[name].shapes.get(own, [])
            inside = all(at + n <= size for at, n, size in zip(corner, tensor.shape, shape))
            if len(shape) == tensor.ndim and inside and tensor.is_floating_point():
                values = project_piece(tensor.detach(), tuple(shape), corner)
                dtype, elements = dtype_name(tensor.dtype), tensor.numel()
                yield Piece(f"{name}.{own}", dtype, shape, list(corner), elements, values)


def joined(pieces: Iterable[Piece]) -> dict[str, Sketch]:
    """Add up the ranks' pieces. Copies of a piece are averaged, so that one wrong copy shows."""
    places: dict[str, dict[tuple[int, ...], list[Piece]]] = {}
    for piece in pieces:
        places.setdefault(piece.weight, {}).setdefault(tuple(piece.corner), []).append(piece)
    sketches = {}
    for name, corners in places.items():
        copies = list(corners.values())
        first = copies[0][0]
        if sum(same[0].elements for same in copies) == math.prod(first.shape):
            each = (torch.tensor([p.values for p in same], dtype=torch.float64) for same in copies)
            values = torch.stack([rows.mean(0) for rows in each]).sum(0)
            finite = tuple(values.tolist()) if bool(values.isfinite().all()) else None
            sketches[name] = Sketch(first.dtype, tuple(first.shape), finite)
    return sketches
