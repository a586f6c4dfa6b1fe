"""Whether one weight is a rounding of another, perhaps after a factor for each row and column."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from workbench.base.text import percent
from workbench.checkpoint.lazy import tiles
from workbench.formats.interface import ALL
from workbench.metrics import tolerances as t
from workbench.metrics.findings import SIDES, SideName, other_side
from workbench.reference.sources import Sources

_PATCH = (32, 16)
_ROUNDS = 6  # of alternating least squares


@dataclass(frozen=True)
class Factors:
    """In the shapes that multiply the weight: `[..., rows, 1]` and `[..., 1, columns]`."""

    rows: torch.Tensor
    columns: torch.Tensor

    def applied(self, weight: torch.Tensor, rows: slice = ALL) -> torch.Tensor:
        """`weight` is those rows of the whole, or those experts."""
        columns = self.columns[rows] if weight.ndim == 3 else self.columns
        return weight.float() * self.rows[rows].to(weight.device) * columns.to(weight.device)

    def centred(self) -> Factors:
        """Less any common factor, so that the largest and the smallest are each other's inverse."""
        return Factors(*(x / (x.abs().max() * x.abs().min()).sqrt() for x in vars(self).values()))


def _pairs(
    sources: Sources, side: SideName, name: str
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """A tile or an expert at a time: its place, this side's values, and the other's."""
    own, other = (sources.own(s, name) for s in (side, other_side(side)))
    assert own is not None and other is not None
    shape = sources.shapes[name]
    for rows in [ALL] if name in own.transposed else tiles(shape, 1) if shape[2:] else tiles(shape):
        yield rows, own.read(name, rows).cpu().float(), other.read(name, rows).cpu().float()


def fitted_factors(sources: Sources, side: SideName, name: str) -> Factors:
    """The columns' come from the first tile of a weight, or from each expert."""
    rows: list[torch.Tensor] = []
    columns: list[torch.Tensor] = []
    for _, weight, original in _pairs(sources, side, name):
        across, square = weight * original, original.square()
        if weight.ndim == 3 or not columns:
            share = (1 / weight.square().sum(-1, keepdim=True)).nan_to_num(posinf=0)
            by_row = torch.ones_like(share)
            for _ in range(_ROUNDS):
                by_column = _ratio((share * by_row).mT @ across, (share * by_row**2).mT @ square)
                by_row = _ratio(across @ by_column.mT, square @ by_column.square().mT)
            columns.append(by_column)
        rows.append(_ratio(across @ columns[-1].mT, square @ columns[-1].square().mT))
    return Factors(torch.cat(rows), torch.cat(columns))


def _ratio(above: torch.Tensor, below: torch.Tensor) -> torch.Tensor:
    """No fold makes a channel vanish, or turns it round."""
    ratio = above / below
    return torch.where((ratio > 0) & ratio.isfinite(), ratio, 1.0)


def misfit(
    sources: Sources, side: SideName, name: str, factors: Factors | None = None
) -> str | None:
    """Why the two sides' weights are no roundings of each other, if they are not."""
    packed = [source for s in SIDES if (source := sources.packed(s, name))]
    for rows, weight, original in _pairs(sources, side, name):
        if weight.shape != original.shape:
            return "The two differ in shape"
        scaled = factors.applied if factors else lambda x, rows: x
        steps = [source.steps(name, rows).cpu() for source in packed]
        if factors and sources.packed(other_side(side), name):
            steps[0 if side == "b" else -1] = scaled(steps[0 if side == "b" else -1], rows)
        trio = (weight, scaled(original, rows), torch.stack(steps).norm(dim=0))
        turned = name in packed[0].transposed
        if why := _why_not(*(x.T if turned else x.flatten(0, -2) for x in trio)):
            return f"In expert {rows.start}, {why[0].lower()}{why[1:]}" if weight.ndim == 3 else why
    return None


def _why_not(weight: torch.Tensor, original: torch.Tensor, steps: torch.Tensor) -> str | None:
    gap, size = weight - original, original.norm()
    errors, rounding = gap.norm(dim=1), steps.norm(dim=1) / math.sqrt(12)
    along = (gap * original).sum() / size.square()  # of a wrong factor in the scales
    if (
        errors.norm() <= t.MARGIN * rounding.norm()
        and bool(
            (errors <= t.MARGIN * t.CHANNEL_FLOOR * rounding.clamp(min=rounding.median())).all()
        )
        and gap.mean().abs() <= t.QUANTISED_SHIFT * steps.mean()
        and not along.abs() > min(rounding.norm() / size, t.QUANTISED_GAIN)
    ):
        return _wrong_in_part(gap, original, steps)
    apart, usual = (percent(float(x.norm() / size)) for x in (errors, rounding))
    why = f"They are {apart} apart, where rounding to this format gives about {usual}"
    if torch.cosine_similarity(weight.flatten(), original.flatten(), 0) < t.ONLY_A_GAIN:
        return why
    is_gain = along.abs() * size > t.BIASED * errors.norm()
    return (
        f"{why}, as if the scales were {float(1 + along):.3g} times what they should be"
        if is_gain
        else why
    )


def _wrong_in_part(gap: torch.Tensor, original: torch.Tensor, steps: torch.Tensor) -> str | None:
    """A wrong scale in a row, or in a patch of a few rows and inputs. Clipping makes those smaller,
    by half at most, and nothing makes them larger.
    """
    if bool(((steps == 0) & (original.abs() > steps.mean())).any()):
        return "Some of its scales are zero, where the other side has weights"
    for where, patch in (("some rows", (1, gap.shape[1])), ("some rows and inputs", _PATCH)):
        across, size, noise = (
            nn.functional.avg_pool2d(x[None], patch, ceil_mode=True, divisor_override=1)
            for x in (gap * original, original.square(), steps.square() / 12)
        )
        gain = across / size
        clear = across.abs() > t.CLEARLY * (size * noise).sqrt()
        if bool((wrong := clear & ((gain > 0) | (gain < -t.MOST_CLIPPED))).any()):
            worst = gain[wrong][gain[wrong].abs().argmax()]
            return f"In {where} they are {float(1 + worst):.3g} times the other side's"
    return None
