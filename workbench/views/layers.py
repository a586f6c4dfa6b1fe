"""Group sites into the columns of the figure: one for each block, and one for each gap."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from workbench.metrics.findings import SideName
from workbench.metrics.observation import Site
from workbench.views.comparison import Comparison


@dataclass(frozen=True)
class Column:
    label: str  # under the axis
    title: str  # in a sentence
    sites: list[Site]
    errors: np.ndarray  # per token, of what leaves the column; NaN where there is no such token

    @property
    def names(self) -> list[str]:
        return [site.module.name for site in self.sites]

    def error(self, quantile: float = 1.0, finite: bool = False) -> float:
        values = self.errors[np.isfinite(self.errors) if finite else ~np.isnan(self.errors)]
        return float(np.quantile(values, quantile, method="higher")) if len(values) else math.nan

    def magnitude(self, side: SideName) -> float:
        extents = [getattr(site, side) for site in self.sites]
        return max((extent.max_abs for extent in extents if extent), default=math.nan)

    def nonfinite(self, side: SideName) -> bool:
        return any(extent.nonfinite for site in self.sites if (extent := getattr(site, side)))


def _errors(comparison: Comparison, sites: list[Site], is_block: bool) -> np.ndarray:
    """A block shows its output, and any inf or NaN inside it. A gap shows its worst site, leaving
    out those that run again further on, such as a dropout that a stack uses at both ends.
    """
    seen, tokens = comparison.seen, len(comparison.seen.alignment.tokens)
    each = [
        site.divergence.errors
        for site in sites
        if site.divergence
        and (is_block or not any(record.call for record in seen.b.sites[site.module.name]))
    ]
    worst = np.fmax.reduce([np.full(tokens, np.nan), *each])
    return np.where(np.isinf(worst), worst, each[-1]) if is_block and each else worst


def columns(comparison: Comparison) -> list[Column]:
    groups: list[tuple[tuple[str | None, int | None], list[Site]]] = []
    for site in comparison.seen.sites:
        key = (site.module.stack, site.module.layer)
        earlier = [g for g in groups if g[0] == key] if key[1] is not None else groups[-1:]
        if earlier and earlier[0][0] == key:
            earlier[0][1].append(site)
        else:
            groups.append((key, [site]))
    several = len({stack for (stack, layer), _ in groups if layer is not None}) > 1
    found = []
    for index, ((stack, layer), sites) in enumerate(groups):
        if layer is not None:
            part = next((p for p in ("encoder", "decoder") if p in str(stack)), str(stack))
            label = f"{part[:1]}{layer}" if several else str(layer)
            title = f"{part} layer {layer}" if several else f"layer {layer}"
        elif index == 0:
            label, title = "in", "the embedding"
        elif index == len(groups) - 1:
            label, title = "out", "the head"
        else:
            label, title = "·", "between the stacks"
        found.append(Column(label, title, sites, _errors(comparison, sites, layer is not None)))
    return found


def marked(comparison: Comparison, among: list[Column]) -> int | None:
    """The column of the module that the verdict names."""
    verdict = comparison.verdict
    for index, column in enumerate(among):
        if verdict.module in column.names:
            return index
    layers = [column.sites[0].module.layer for column in among]
    return (
        layers.index(verdict.layer)
        if verdict.layer is not None and verdict.layer in layers
        else None
    )
