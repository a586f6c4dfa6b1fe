"""The largest and the non-finite values of a weight, with their indices, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from workbench.base.text import count, number

_KEPT = 64  # of the largest values


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    value: float

    def __str__(self) -> str:
        return f"{number(self.value)} at {list(self.index)}"


@dataclass(frozen=True)
class Extremes:
    largest: tuple[Element, ...]  # finite, in falling order of magnitude
    nonfinite: int
    first_nonfinite: Element | None
    constant: float | None  # the value of every element, if they are all the same

    @property
    def peak(self) -> float:
        return abs(self.largest[0].value) if self.largest else 0.0


class Scanner:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._low, self._high = shape, math.inf, -math.inf
        self._largest: list[Element] = []
        self._nonfinite = 0
        self._first: Element | None = None

    @property
    def peak(self) -> float:
        return max(-self._low, self._high)

    def add(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        """Gives the tile back in 32 bits or more, with zero in place of each inf and NaN."""
        tile = tile if tile.dtype == torch.float64 else tile.float()
        flat, start = tile.reshape(-1), (rows.start or 0) * math.prod(self._shape[1:])
        low, high = map(float, torch.aminmax(flat))
        if not math.isfinite(low + high):
            bad = ~flat.isfinite()
            self._nonfinite += int(bad.sum())
            self._first = self._first or self._elements(flat, bad.byte().argmax()[None], start)[0]
            flat = flat.nan_to_num(0.0, 0.0, 0.0)
            low, high = map(float, torch.aminmax(flat))
        self._low, self._high = min(self._low, low), max(self._high, high)
        if len(self._largest) < _KEPT or max(-low, high) > abs(self._largest[-1].value):
            found = self._elements(flat, flat.abs().topk(min(_KEPT, len(flat))).indices, start)
            both = sorted(self._largest + found, key=lambda e: (-abs(e.value), e.index))
            self._largest = both[:_KEPT]
        return flat.view(tile.shape)

    def _elements(self, flat: torch.Tensor, places: torch.Tensor, start: int) -> list[Element]:
        shape = self._shape
        axes = [(math.prod(shape[axis + 1 :]), size) for axis, size in enumerate(shape)]
        return [
            Element(tuple((start + place) // stride % size for stride, size in axes), value)
            for place, value in zip(places.tolist(), flat[places].tolist())
        ]

    def extremes(self) -> Extremes:
        constant = self._low if self._low == self._high and not self._nonfinite else None
        return Extremes(tuple(self._largest), self._nonfinite, self._first, constant)


def some_values(outliers: Sequence[Element]) -> str:
    """'3 outliers, such as 1e+20 at [5, 7]'."""
    if len(outliers) == 1:
        return f"an outlier, {outliers[0]}"
    many = "at least " * (len(outliers) == _KEPT)
    return f"{many}{count(len(outliers), 'outlier')}, such as {outliers[0]}"
