"""Group sites into the columns of the figure: one for each block, and one for each gap."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from workbench.base.text import listing
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import SIDES, SideName
from workbench.metrics.jumps import plain_bounds
from workbench.metrics.observation import Site
from workbench.metrics.tolerances import BAND
from workbench.views import wording
from workbench.views.comparison import Comparison


@dataclass(frozen=True)
class Column:
    label: str  # under the axis
    title: str  # in a sentence
    sites: list[Site]
    errors: np.ndarray  # per token, of what leaves the column; NaN where there is no such token
    origins: frozenset[SideName]  # the sides that first give inf or NaN here, if only in padding

    @property
    def names(self) -> list[str]:
        return [site.module.name for site in self.sites]

    def error(self, quantile: float = 1.0, finite: bool = False) -> float:
        values = self.errors[np.isfinite(self.errors) if finite else ~np.isnan(self.errors)]
        return float(np.quantile(values, quantile, method="higher")) if len(values) else math.nan

    def magnitude(self, side: SideName) -> float:
        extents = [getattr(site, side) for site in self.sites]
        return float(np.fmax.reduce([math.nan, *(e.largest for e in extents if e)]))

    def nonfinite(self, side: SideName) -> bool:
        extents = [getattr(site, side) for site in self.sites]
        return side in self.origins or any(extent.nonfinite for extent in extents if extent)

    @property
    def spoiled(self) -> bool:
        return bool(self.origins) or math.isinf(self.error())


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
    if is_block and not sites[-1].divergence and (seen.a.failed or seen.b.failed):
        each.append(np.full(tokens, np.nan))  # a side stopped inside it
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
    traces = comparison.seen.traces.values()
    patched = {t.modules[r.module].stack for t in traces for r in t.records() if r.on_patches}
    found = []
    for index, ((stack, layer), sites) in enumerate(groups):
        if layer is not None:
            part = next((p for p in ("encoder", "decoder") if p in str(stack)), str(stack))
            part = ("vision" if stack in patched else "text") if patched - {None} else part
            label = f"{part[:1]}{layer}" if several else str(layer)
            title = f"{part} layer {layer}" if several else f"layer {layer}"
        elif index == 0:
            label, title = "in", "the embedding"
        elif index == len(groups) - 1:
            label, title = "out", "the head"
        else:
            label, title = "·", "between the stacks"
        errors, names = (
            _errors(comparison, sites, layer is not None),
            {s.module.name for s in sites},
        )
        origins = (f.side for f in comparison.evidence.findings if f.birth and f.module in names)
        found.append(Column(label, title, sites, errors, frozenset(origins)))
    return found


@dataclass(frozen=True)
class Curves:
    """What the figure and the explorer draw: a value for each column, NaN where there is none."""

    worst: np.ndarray  # over the tokens that are finite
    median: np.ndarray
    band: np.ndarray | None  # the divergence that healthy rounding reaches
    added: dict[SideName, np.ndarray]  # the worst module's error over its allowance
    largest: dict[SideName, np.ndarray]
    overflow: np.ndarray  # the true size of an operation that overflows


def curves(comparison: Comparison, among: list[Column]) -> Curves:
    evidence = comparison.evidence

    def most(values: dict[str, float]) -> np.ndarray:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        own = ([finite[name] for name in column.names if name in finite] for column in among)
        return np.array([max(sizes, default=math.nan) for sizes in own])

    # A convention, or a mix of ranks' work, can be far from the reference and still be no fault.
    accused = {(finding.side, finding.module) for finding in evidence.findings}
    excess = {
        side: {n: one.excess for n, one in own.items() if one.excess <= 1 or (side, n) in accused}
        for side in SIDES
        if (own := evidence.measured(side))
    }
    expected = np.nan_to_num(
        most({name: spread.worst for name, spread in evidence.expected.items()})
    )
    band = BAND * np.maximum.accumulate(expected + comparison.seen.roundoff / 2)
    worst, median = (np.array([c.error(q, finite=True) for c in among]) for q in (1.0, 0.5))
    return Curves(
        worst,
        median,
        band if evidence.expected else None,
        {side: most(values) for side, values in excess.items()},
        {side: np.array([column.magnitude(side) for column in among]) for side in SIDES},
        most({op.module: op.true_max_abs or 0 for op in evidence.overflows}),
    )


def calm_error(comparison: Comparison) -> float:
    """The foot of the colour scale, whose head is 1: an error that needs no explaining."""
    return min(plain_bounds(comparison.seen.roundoff)[0], 0.1)


def mark_text(comparison: Comparison, column: Column) -> str:
    verdict = comparison.verdict
    words = {"collapse": "first collapse", "diverge": "first fault", "failed": "failed"}
    return f"{words.get(verdict.status) if verdict.kind else 'first suspect'}: {column.title}"


def not_comparable(comparison: Comparison) -> str | None:
    """Why there is nothing to draw, if so."""
    empty = [side.upper() for side, trace in comparison.seen.traces.items() if not trace.sites]
    return f"There is nothing to compare: {listing(empty)} recorded no module." if empty else None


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


@dataclass(frozen=True)
class Layer:
    """A column's figures over all of its tokens."""

    label: str
    title: str
    names: list[str]
    error: float
    largest: dict[SideName, float]
    nonfinite: dict[SideName, bool]
    spoiled: bool
    costs: list[float]  # of quantising, for each module that has one


@dataclass(frozen=True)
class Profile:
    """All that the panels by layer draw. It holds no figure for a token."""

    layers: list[Layer]
    curves: Curves
    calm: float
    estimated: bool
    uses_float16: bool
    sides: dict[SideName, str]
    mark: int | None
    mark_text: str


def profile(comparison: Comparison) -> Profile:
    seen, cost, among = comparison.seen, comparison.evidence.cost, columns(comparison)
    layers = [
        Layer(
            column.label,
            column.title,
            column.names,
            column.error(),
            {side: column.magnitude(side) for side in SIDES},
            {side: column.nonfinite(side) for side in SIDES},
            column.spoiled,
            [cost[name] for name in column.names if name in cost],
        )
        for column in among
    ]
    mark = marked(comparison, among)
    return Profile(
        layers,
        curves(comparison, among),
        calm_error(comparison),
        seen.estimated,
        "float16" in map(compute_dtype, seen.traces.values()),
        {side: wording.side_name(comparison, side) for side in SIDES},
        mark,
        "" if mark is None else mark_text(comparison, among[mark]),
    )
