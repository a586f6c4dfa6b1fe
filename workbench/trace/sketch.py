"""Sketch a weight: eight fixed projections `left . W . right`, stored in every trace.

Unlike a hash, a sketch says how far two weights are apart, so it sees through rounding. Unlike a
sample, it depends on every element.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

import torch

from workbench.base.text import dtype_name
from workbench.trace.fingerprint import fixed_noise
from workbench.trace.rows import row_blocks
from workbench.trace.schema import Sketch

_PROJECTIONS = 8
_TILE = 2**20
_FEWEST_ROWS = 32


def sketch(weight: torch.Tensor, buffer: bool = False) -> Sketch:
    return sketch_parts([weight.detach()], tuple(weight.shape), buffer)


def sketch_parts(
    parts: Iterable[torch.Tensor], shape: tuple[int, ...], buffer: bool = False
) -> Sketch:
    """The sketch of a weight that arrives as consecutive slices of its first axis."""
    sketcher, start = Sketcher(shape), 0
    for part in parts:
        sketcher.add(part, start)
        start += len(part) if part.ndim else 1
    return sketcher.sketch(buffer)


def project_piece(
    piece: torch.Tensor, shape: tuple[int, ...], corner: tuple[int, ...]
) -> list[float]:
    """The projections of a weight of that shape which is zero but for `piece`, from `corner` on."""
    spans = [slice(at, at + size) for at, size in zip(corner, piece.shape)]
    rows = math.prod(shape[:-1])
    if rows < _FEWEST_ROWS:
        whole = piece.new_zeros(shape)
        whole[tuple(spans)] = piece
        return list(sketch(whole).values or [math.nan] * _PROJECTIONS)
    right = _right(shape[-1], piece.device)[spans[-1]]
    tiles = row_blocks(piece.reshape(-1, piece.shape[-1]), _TILE)
    # A sum, where a product could round to TF32.
    sums = torch.cat([(tile.float() * right).sum(1) for tile in tiles]).cpu().double()
    left = _left(rows).unflatten(1, shape[:-1])[(slice(None), *spans[:-1])]
    return (left.flatten(1) @ sums).tolist()


class Sketcher:
    """Takes the slices of a weight's first axis in any order, each once."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._dtype = shape, ""
        # With few rows, all projections would rest on the same few numbers: use one long column.
        self._width = shape[-1] if math.prod(shape[:-1]) >= _FEWEST_ROWS else 1
        self._values = torch.zeros(_PROJECTIONS, dtype=torch.float64, device="cpu")

    def add(self, part: torch.Tensor, start: int) -> None:
        right, matrix = _right(self._width, part.device), part.reshape(-1, self._width)
        tiles = [matrix] if part.dtype == torch.float32 else row_blocks(matrix, _TILE)
        sums = right.new_empty(matrix.shape[0])  # at once, or the heap could not reuse the tiles
        for tile, out in zip(tiles, sums.split([tile.shape[0] for tile in tiles])):
            torch.mv(tile.float(), right, out=out)  # autocast leaves a call with `out` alone
        left = _left(math.prod(self._shape) // self._width)
        first = start * math.prod(self._shape[1:]) // self._width
        self._values += torch.mv(left[:, first : first + len(sums)], sums.cpu().double())
        self._dtype = dtype_name(part.dtype)

    def sketch(self, buffer: bool = False) -> Sketch:
        values = tuple(self._values.tolist())
        finite = all(map(math.isfinite, values))
        return Sketch(self._dtype, self._shape, values if finite else None, buffer)


@lru_cache(maxsize=64)
def _right(width: int, device: torch.device) -> torch.Tensor:
    return fixed_noise(1, width)[0].to(device)


@lru_cache(maxsize=16)
def _left(rows: int) -> torch.Tensor:
    return fixed_noise(_PROJECTIONS, rows, seed=1).double()
