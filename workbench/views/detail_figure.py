"""The figure of one module: error by token, head and channel, and values against range."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from workbench.base.text import module_name, number
from workbench.metrics.breakdown import BIAS, over_tokens
from workbench.metrics.dtypes import compute_dtype, limits
from workbench.metrics.findings import SIDES
from workbench.metrics.observation import Observation
from workbench.views import drawing as base
from workbench.views.comparison import Comparison
from workbench.views.detail import Detail

_MOST_POINTS = 512
_NEARBY = 2.0**24  # a limit further than this from every value is named, and not drawn


def _errors(axes: Axes, unit: str, errors: np.ndarray, nonfinite: np.ndarray) -> None:
    size = math.ceil(len(errors) / _MOST_POINTS) or 1
    title = f"Error by {unit}" + (f" (worst of each {size})" if size > 1 else "")
    if np.isnan(errors).all() and not nonfinite.any():
        axes.set_title(title)
        axes.text(0.5, 0.5, "Not recorded on both sides.", ha="center", color=base.MUTED)
        axes.set_axis_off()
        return
    starts = np.arange(0, len(errors), size)
    worst = np.fmax.reduceat(np.where(np.isinf(errors), np.nan, errors), starts)
    bad = np.logical_or.reduceat(nonfinite, starts)
    floor = base.log_panel(axes, title, worst, bool(bad.any()))
    shown = np.where(bad & (worst == 0), np.nan, np.maximum(worst, floor))
    axes.plot(starts, shown, "o", color=base.INK, markersize=2 if len(starts) > 64 else 3.5)
    base.nonfinite_lane(axes, bad.tolist(), spacing=size)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    notes = ["crosses: inf or NaN"] * bool(bad.any()) + ["lowest: zero"] * bool(
        (shown == floor).any()
    )
    axes.set_xlabel(f"{unit} ({'; '.join(notes)})" if notes else unit)


def _values(axes: Axes, seen: Observation, both: np.ndarray) -> None:
    axes.set_title("Values against the dtype's range")
    used = np.flatnonzero(both.sum(0)[1:]) + 1
    if not len(used):
        axes.text(
            0.5,
            0.5,
            "No finite, nonzero values\nwere kept on both sides.",
            ha="center",
            color=base.MUTED,
        )
        axes.set_axis_off()
        return
    span, edges = slice(used[0], used[-1] + 1), 2.0 ** (np.arange(used[0], used[-1] + 1) - BIAS)
    for side, counts in zip(SIDES, both):
        colour, name = (
            base.SIDES[side]["color"],
            f"{side.upper()}: {compute_dtype(seen.traces[side])}",
        )
        shape = {"fill": side == "b", "alpha": 0.6 if side == "b" else 1, "linewidth": 1.3}
        axes.stairs(counts[span], [*edges, 2 * edges[-1]], color=colour, label=name, **shape)  # type: ignore[arg-type]
    dtype = min(map(compute_dtype, seen.traces.values()), key=lambda name: limits(name).max)
    low, high = float(limits(dtype).tiny), float(limits(dtype).max)
    for bound in (low, high):
        if edges[0] / _NEARBY < bound < edges[-1] * _NEARBY:
            axes.axvline(bound, color=base.INK, linestyle=":")
    axes.set_xscale("log")
    axes.set_yscale("log")
    tallest = int(both[:, span].max())
    axes.set_ylim(0.7, 2 * tallest**1.3)
    base.plain_log_axis(axes.xaxis, ticks=5)
    base.plain_log_axis(axes.yaxis)
    axes.set_xlabel(f"magnitude ({dtype}: {number(low)} to {number(high)})")
    axes.legend(loc="upper left", ncols=2, frameon=True, edgecolor="none", framealpha=1)


def draw_detail(comparison: Comparison, module: str, by_token: np.ndarray, found: Detail) -> Figure:
    units = {"token": (by_token, np.isinf(by_token))}
    if found.heads and found.by_head:
        heads = over_tokens(found.by_head)
        units[found.heads.unit] = (heads.finite, heads.nonfinite > 0)
    if found.output:
        units["channel"] = (found.output.channels.finite, found.output.channels.nonfinite > 0)
    with base.styled():
        figure = base.NotebookFigure((9.0, 5.2), layout="constrained")
        about = ["Estimated from fingerprints"] * comparison.seen.estimated
        lines = [module_name(module), *about, *comparison.verdict.labels]
        figure.suptitle(base.safe("\n".join(lines)), x=0.01, ha="left", fontsize=11)
        panels = len(units) + bool(found.output)
        rows, across = (2, 2) if panels > 3 else (1, panels)
        figure.set_figheight(0.4 + 2.4 * rows)
        each = iter(figure.subplots(rows, across, squeeze=False).flat)
        for (unit, values), axes in zip(units.items(), each):
            _errors(axes, unit, *values)
        if found.output:
            _values(next(each), comparison.seen, found.output.counts)
        return figure
