"""The tile of most formats: `W = (codes - zeros) * scales * global_scale`.

`scales` and `zeros` are grids, with one value for each block of the weight. A block may be the
whole weight, a row, part of a row, or a rectangle; the last in each direction may be cut short.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from workbench.formats.interface import Misreading, Shape, Stored, Tile
from workbench.formats.numbers import E4M3, Number, as_floats, as_scales, by_rows

_FNUZ_LARGEST = 240  # of the FP8 of some AMD GPUs, whose bits also stand for half as much
_SHARD_COUNTS = (2, 4, 8)


def grid_shape(stored: Stored, block: Shape) -> Shape:
    return (-(-stored.outputs // block[0]), -(-stored.inputs // block[1]))


def block_of_grid(stored: Stored, grid: Shape) -> Shape:
    """For formats that declare no block: the one that a grid of this shape implies."""
    rows, columns = (*grid, 1, 1)[:2]
    return (-(-stored.outputs // rows), -(-stored.inputs // columns))


@dataclass(frozen=True)
class Scaled:
    number: Number
    codes: torch.Tensor  # [outputs, inputs], as the numbers that they stand for
    scales: torch.Tensor  # of the whole weight, as stored
    block: Shape
    first: int = 0  # the tile's first output
    zeros: torch.Tensor | None = None
    global_scale: float | None = None
    groups: torch.Tensor | None = None  # [inputs]: each one's column of the grids, if reordered
    # How the codes were packed: along which axis, and the place in its word of each in turn.
    packing: tuple[int, Sequence[int]] | None = None
    table: torch.Tensor | None = None  # all the codes, in order, where `number` has no rule

    def _spread(self, grid: torch.Tensor, as_scale: bool = False) -> torch.Tensor:
        """A grid's values for each element of the tile, or in a shape that broadcasts to it."""
        (outputs, inputs), (height, width) = self.codes.shape, self.block
        top = self.first // height
        rows = grid[top : -(-(self.first + outputs) // height)]
        rows = as_scales(rows) if as_scale else rows.float()
        if height > 1 and len(rows) > 1:
            rows = rows.repeat_interleave(height, 0)[self.first - top * height :][:outputs]
        if self.groups is not None:
            return rows.index_select(1, self.groups)
        if rows.shape[1] == 1:
            return rows
        return rows[:, :, None].expand(-1, -1, width).flatten(1)[:, :inputs]

    def _scales(self) -> torch.Tensor:
        scales = self._spread(self.scales, as_scale=True)
        return scales if self.global_scale is None else scales * self.global_scale

    def weight(self) -> torch.Tensor:
        return by_rows(self.codes, self._values)

    def _values(self, rows: slice) -> torch.Tensor:
        part = replace(self, codes=as_floats(self.codes[rows]), first=self.first + rows.start)
        codes = part.codes if self.zeros is None else part.codes - part._spread(self.zeros)
        return codes * part._scales()

    def steps(self) -> torch.Tensor:
        codes = self.codes.float()
        if self.table is None:
            return self.number.step(codes) * self._scales()
        gaps = torch.gradient(self.table)[0]
        places = torch.bucketize(codes, self.table).clamp(max=len(gaps) - 1)
        return gaps[places] * self._scales()

    def misreadings(self, neighbours: Mapping[str, Tile]) -> Iterator[Misreading]:
        plain = replace(self, scales=as_scales(self.scales), codes=self.codes.float())
        alike = {name: tile for name, tile in neighbours.items() if isinstance(tile, Scaled)}
        yield from _of_the_global_scale(plain, alike)
        yield from _of_the_scales(plain, alike)
        yield from _of_the_codes(plain)


def _of_the_global_scale(p: Scaled, neighbours: Mapping[str, Scaled]) -> Iterator[Misreading]:
    if not p.global_scale:
        return
    yield "global_scale", "the global scale ignored", replace(p, global_scale=1.0)
    yield "global_scale", "the global scale inverted", replace(p, global_scale=1 / p.global_scale)
    for name, other in neighbours.items():
        words = f"one global scale, that of {name}, for all the parts of the fused projection"
        yield "global_scale", words, replace(p, global_scale=other.global_scale)


def _of_the_scales(p: Scaled, neighbours: Mapping[str, Scaled]) -> Iterator[Misreading]:
    scales = p.scales
    yield "scales_ignored", "the scales ignored", replace(p, scales=torch.ones_like(scales))
    yield "scales_inverted", "the scales inverted", replace(p, scales=1 / scales)
    for name, other in neighbours.items():
        if other.scales.shape == scales.shape:
            words = f"the scales taken from its neighbour {name}"
            yield "neighbours_scales", words, replace(p, scales=as_scales(other.scales))
    if min(scales.shape) > 1:
        for turned in (scales.T.reshape(scales.shape), scales.reshape(scales.shape[::-1]).T):
            yield "scales_transposed", "the scales transposed", replace(p, scales=turned)
    elif scales.shape == (p.codes.shape[1], 1):
        by_input = replace(p, scales=scales.T, block=(len(scales), 1))
        yield "scales_transposed", "the scales transposed", by_input
    for axis, along in enumerate(("outputs", "inputs")):
        size = scales.shape[axis]
        for step in (-1, 1) if size > 1 else ():
            words = f"each scale taken from its neighbour along the {along} ({step:+d})"
            yield "wrong_group", words, replace(p, scales=scales.roll(-step, axis))
        for count in (count for count in _SHARD_COUNTS if size % count == 0):
            words = f"scales from the wrong shard (each of {count} ranks reads the first rank's)"
            yield (
                "wrong_shard",
                words,
                replace(p, scales=torch.cat([scales.chunk(count, axis)[0]] * count, axis)),
            )
    if scales.numel() > 1:
        yield (
            "wrong_group",
            "the first scale serving for all",
            replace(p, scales=scales[:1, :1].expand_as(scales)),
        )
    if p.groups is not None and bool((p.groups.diff() < 0).any()):
        yield "act_order", "act-order ignored (g_idx is not applied)", replace(p, groups=None)


def _of_the_codes(p: Scaled) -> Iterator[Misreading]:
    if p.zeros is not None:
        yield "zero_points", "zero points dropped", replace(p, zeros=None)
    if p.packing is not None and p.codes.shape[p.packing[0]] % len(p.packing[1]) == 0:
        axis, places = p.packing
        unit, words = (
            "bytes" if p.number.high > 7 else "nibbles",
            p.codes.unflatten(axis, (-1, len(places))),
        )
        in_word = sorted(range(len(places)), key=places.__getitem__)
        orders = {
            "as they lie in the word": in_word,
            "the highest first": in_word[::-1],
            "each pair swapped": [n ^ 1 for n in range(len(places))],
        }
        for how, order in ((h, order) for h, order in orders.items() if order != sorted(order)):
            codes = words.movedim(axis + 1, 0)[order].movedim(0, axis + 1).reshape(p.codes.shape)
            yield "code_order", f"{unit} in the wrong order ({how})", replace(p, codes=codes)
    if p.number == E4M3:
        clipped = p.codes.clamp(-_FNUZ_LARGEST, _FNUZ_LARGEST)
        yield (
            "e4m3fnuz",
            f"weights saturated at {_FNUZ_LARGEST}, as in e4m3fnuz",
            replace(p, codes=clipped),
        )
        yield (
            "e4m3fnuz",
            "its bits read as e4m3fnuz, with the scale not doubled",
            replace(p, codes=p.codes / 2),
        )
