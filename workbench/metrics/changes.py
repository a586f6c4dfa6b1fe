"""Measure how one weight differs between the two sides, in one pass over its tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from workbench.base.text import dtype_name
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import SIDES, SideName
from workbench.metrics.outliers import Element, Extremes, Scanner
from workbench.trace.schema import Sketch

TilePair = tuple[slice, torch.Tensor, torch.Tensor]  # rows of the first axis, in A and in B
_LARGEST_SQUARED = 1e12  # sums of the squares of larger values could overflow in float32


@dataclass(frozen=True)
class Channels:
    """The rows, or the columns, that changed by about as much as they held."""

    axis: str
    first: tuple[int, ...]  # the index of the one that changed most
    steps: tuple[float, ...]  # of each: the RMS of its change


@dataclass(frozen=True)
class Detail:
    """What only the weights themselves show, and their sketches do not."""

    extremes: dict[SideName, Extremes]
    flips: int  # elements whose sign changed, which no rounding and no positive factor does
    breadth: float  # the share of the rows that changed, or of the columns if that is less
    changed: float  # the share of the elements
    doubled: dict[SideName, float]  # the share that are over twice as large on that side
    by_channel: float  # the share of `Change.rest` that factors and offsets of channels explain
    replaced: tuple[Channels, ...]
    worst_row: float  # the largest change of one row, relative to the larger of its two copies


@dataclass(frozen=True)
class Change:
    """With `d = b - a`, each of `aa`, `ad`, `dd` and `bb` is the mean of that product."""

    shape: tuple[int, ...]
    roundoff: float  # of the narrowest dtype that either copy has been in
    aa: float
    ad: float
    dd: float
    bb: float
    detail: Detail | None = None

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1

    @property
    def step(self) -> float:
        """How far the typical element moved."""
        return math.sqrt(self.dd)

    @property
    def distance(self) -> float:
        """Relative to A's copy."""
        return math.sqrt(self.dd / self.aa) if self.aa else math.inf

    @property
    def gain(self) -> float:
        """The multiple of A's copy that is closest to B's."""
        return 1 + self.ad / self.aa if self.aa else 1.0

    @property
    def cosine(self) -> float:
        return self.gain * math.sqrt(self.aa / self.bb) if self.bb else 0.0

    @property
    def rest(self) -> float:
        """The part of `dd` that the gain leaves."""
        return max(self.dd - (self.gain - 1) * self.ad, 0.0)

    @property
    def is_past_rounding(self) -> bool:
        """In some row. One wrong row of an embedding is far less than a rounding of the whole."""
        return bool(self.detail and self.detail.worst_row > t.TWO_ROUNDINGS * self.roundoff)

    def outliers(self, side: SideName) -> list[Element]:
        """Of this side's largest values, those far past any that the other side has."""
        if self.detail is None:
            return []
        own, other = (self.detail.extremes[s] for s in (SIDES if side == "a" else SIDES[::-1]))
        usual = other.peak if self.is_matrix else max(other.peak, t.USUAL_VECTOR)
        # If most values are larger, one copy was scaled or drawn anew, unless a bias began at zero.
        are_few = self.detail.doubled[side] < t.FEW_DOUBLED
        stand_alone = usual > 0 and (are_few or (not self.is_matrix and self.cosine < t.RELATED))
        return [e for e in own.largest if stand_alone and abs(e.value) > t.UNLIKE_TRAINING * usual]


def estimate_change(a: Sketch, b: Sketch) -> Change | None:
    """From two sketches, so each figure is good only to a factor of about 3."""
    if a.shape != b.shape or a.values is None or b.values is None:
        return None
    x, y = (torch.tensor(s.values, dtype=torch.float64) for s in (a, b))
    pairs = ((x, x), (x, y - x), (y - x, y - x), (y, y))
    aa, ad, dd, bb = (float((p * q).mean()) / max(math.prod(a.shape), 1) for p, q in pairs)
    return Change(a.shape, max(unit_roundoff(s.dtype) for s in (a, b)), aa, ad, dd, bb)


def measure_change(
    pairs: Iterable[TilePair], shape: tuple[int, ...], roundoff: float
) -> Change | None:
    """The tiles may come in any order. None if the two copies are not floats of this shape."""
    width = shape[-1] if shape else 1
    height = math.prod(shape[:-1])
    # For each row and each column, the sums of a.a, a.d, d.d, d and b.b.
    by_row, by_column = (torch.zeros(5, n, dtype=torch.float64) for n in (height, width))
    scanners, flips, changed = {side: Scanner(shape) for side in SIDES}, 0, 0
    doubled = dict.fromkeys(SIDES, 0)
    for rows, *copies in pairs:
        fits = copies[0].shape == copies[1].shape and copies[0].shape[1:] == shape[1:]
        if not (fits and all(copy.is_floating_point() for copy in copies)):
            return None
        if len(shape) == 1 and len(copies[0]) != width:
            return None
        roundoff = max(roundoff, *(unit_roundoff(dtype_name(copy.dtype)) for copy in copies))
        a, b = (scanners[s].add(rows, x).reshape(-1, width) for s, x in zip(SIDES, copies))
        if max(scanner.peak for scanner in scanners.values()) > _LARGEST_SQUARED:
            a, b = a.double(), b.double()
        d, start = b - a, (rows.start or 0) * math.prod(shape[1:-1])
        flips += int(torch.count_nonzero(a * b < 0))
        changed += int(torch.count_nonzero(d))
        ratio = (b / a).abs_()
        doubled["a"] += int(torch.count_nonzero(ratio < 1 / 2))
        doubled["b"] += int(torch.count_nonzero(ratio > 2))
        for n, (p, q) in enumerate(((a, a), (a, d), (d, d), (d, None), (b, b))):
            product = p if q is None else p * q
            by_row[n, start : start + len(a)] = product.sum(1).cpu()
            by_column[n] += product.sum(0).cpu()
    aa, ad, dd, _, bb = by_row.sum(1).tolist()
    size, gain = height * width, ad * ad / aa if aa else 0.0
    explained = _explained(by_row, width) + _explained(by_column, height) - 2 * gain
    rows_replaced = _replaced("row", by_row, shape[:-1], width)
    detail = Detail(
        {side: scanner.extremes() for side, scanner in scanners.items()},
        flips,
        min(float((sums[2] > 0).double().mean()) for sums in (by_row, by_column)),
        changed / size,
        {side: number / size for side, number in doubled.items()},
        explained / (dd - gain) if dd > gain else 1.0,
        (*rows_replaced, *_replaced("column", by_column, (width,), height)),
        float((by_row[2] / by_row[0].maximum(by_row[4])).nan_to_num(0.0).max().sqrt()),
    )
    return Change(shape, roundoff, aa / size, ad / size, dd / size, bb / size, detail)


def _explained(sums: torch.Tensor, length: int) -> float:
    """How much of the change's energy a factor and an offset for each channel account for."""
    aa, ad, _, d, _ = sums
    return float((ad * ad / aa).nan_to_num(0.0, 0.0, 0.0).sum() + (d * d).sum() / length)


def _replaced(axis: str, sums: torch.Tensor, grid: tuple[int, ...], length: int) -> list[Channels]:
    aa, _, dd, _, _ = sums
    found = (dd > t.REPLACED**2 * aa).nonzero()[:, 0]
    if not (len(found) and grid and length > 1):
        return []
    first = torch.unravel_index(found[dd[found].argmax()], grid)
    return [Channels(axis, tuple(map(int, first)), tuple((dd[found] / length).sqrt().tolist()))]
