"""The figure: layers along x, and the first faulty one marked through every panel."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

from workbench.base.text import number
from workbench.metrics.dtypes import limits
from workbench.views import wording
from workbench.views.comparison import Comparison
from workbench.views.drawing import (
    ERROR_COLOURS,
    HEALTHY,
    INK,
    MARK,
    MUTED,
    NONFINITE,
    SIDES,
    legends,
    log_panel,
    nonfinite_lane,
    plain_log_axis,
    quality_panel,
    safe,
    styled,
    titled,
)
from workbench.views.layers import Column, Profile, calm_error, columns, not_comparable, profile
from workbench.views.logprob_figure import draw_logprobs

_MOST_HEAT_ROWS = 160
Painter = Callable[[Axes], None]


def _divergence(axes: Axes, shown: Profile) -> None:
    layers, drawn = shown.layers, shown.curves
    worst, median, band = drawn.worst, drawn.median, drawn.band
    bad, how = [column.spoiled for column in layers], "estimated " * shown.estimated
    values = [*worst, *median, *(() if band is None else band), shown.calm, 0.3]
    floor = log_panel(axes, f"Divergence of B from A ({how}relative error)", values, any(bad))
    x = np.arange(len(layers))
    if band is not None:
        area = {"color": HEALTHY, "alpha": 0.16, "linewidth": 0, "label": "healthy rounding"}
        axes.fill_between(x, floor / 2, band, **area)  # type: ignore[arg-type]
    axes.plot(x, np.maximum(worst, floor), "o-", color=INK, markersize=3.5, label="worst token")
    axes.plot(x, np.maximum(median, floor), "--", color=MUTED, label="median token")
    if (worst == 0).any():
        axes.annotate(
            "0 (identical)",
            (int(np.argmax(worst == 0)), floor),
            (7, -1),
            textcoords="offset points",
            va="center",
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5},
            fontsize=8,
            color=MUTED,
        )
    nonfinite_lane(axes, bad)


def _added(axes: Axes, shown: Profile) -> None:
    layers, drawn = shown.layers, shown.curves
    series = drawn.added
    bad = [any(column.nonfinite.values()) for column in layers]
    values = np.concatenate([*series.values(), [0.1, 2]]).clip(min=0.01)
    title = "Error that a module adds (1 = the most that rounding may add)"
    floor = log_panel(axes, title, values, any(bad))
    axes.axhspan(floor / 2, 1, color=HEALTHY, alpha=0.16, linewidth=0, label="rounding")
    for side, excess in series.items():
        axes.plot(excess.clip(min=0.01), label=f"{side.upper()}'s worst module", **SIDES[side])
    nonfinite_lane(axes, bad)


def _magnitude(axes: Axes, shown: Profile) -> None:
    layers, drawn = shown.layers, shown.curves
    sizes, hidden = drawn.largest, np.nan_to_num(drawn.overflow)
    bad = {side: [column.nonfinite[side] for column in layers] for side in SIDES}
    # The limit of the wider types is 3e38, and would flatten the curves against the axis.
    limit = float(limits("float16").max)
    values = np.concatenate([*sizes.values(), hidden, [limit]])
    floor = log_panel(axes, "Largest magnitude", values, any(bad["a"] + bad["b"]))
    for side, size in sizes.items():
        label = textwrap.fill(safe(shown.sides[side]), 26, max_lines=3)
        axes.plot(np.maximum(size, floor), label=label, **SIDES[side])
    unused = "" if shown.uses_float16 else "\n(neither side uses it)"
    axes.axhline(limit, color=INK, linestyle=":", label=f"float16 limit, {number(limit)}{unused}")
    if hidden.any():
        x = np.flatnonzero(hidden)
        axes.plot(
            x,
            hidden[x],
            "^",
            color=MARK,
            markersize=6,
            label="true size of the\noverflowing operation",
        )
    where = " and ".join(side.upper() for side in SIDES if any(bad[side]))
    nonfinite_lane(axes, [a or b for a, b in zip(*bad.values())], f"inf or NaN in {where}")


def _cost(axes: Axes, shown: Profile) -> None:
    points = [(x, cost) for x, layer in enumerate(shown.layers) for cost in layer.costs]
    x, sizes = np.array(points, dtype=float).reshape(-1, 2).T
    bad = [not all(map(math.isfinite, layer.costs)) for layer in shown.layers]
    floor = log_panel(axes, "What quantising costs (relative error)", [*sizes, 0.03, 0.4], any(bad))
    axes.plot(x, np.maximum(sizes, floor), "D", color=MUTED, markersize=3, label="one module")
    nonfinite_lane(axes, bad)


def _heatmap(axes: Axes, comparison: Comparison, layers: list[Column]) -> None:
    tokens = comparison.seen.alignment.tokens
    grid = np.stack([column.errors for column in layers], axis=1)
    size = math.ceil(len(tokens) / _MOST_HEAT_ROWS)
    grid = np.fmax.reduceat(grid, np.arange(0, len(tokens), size))  # each bin keeps its worst
    low, high = calm_error(comparison), 1.0
    box = (-0.5, len(layers) - 0.5, len(grid) * size - 0.5, -0.5)
    options: Any = {"aspect": "auto", "interpolation": "nearest", "extent": box}
    colours = ERROR_COLOURS.with_extremes(bad="#d9dce0")
    image = axes.imshow(grid.clip(low, high), cmap=colours, norm=LogNorm(low, high), **options)
    spoiled = np.ma.masked_where(~np.isinf(grid), np.ones_like(grid))
    axes.imshow(spoiled, cmap=ListedColormap([NONFINITE]), **options)
    axes.set_title("Divergence by token" + (f" (the worst of each {size})" if size > 1 else ""))
    runs = [(token.prompt, token.stream, token.phase) for token in tokens]
    starts = [n for n, run in enumerate(runs) if n == 0 or run != runs[n - 1]]
    several = len({token.prompt for token in tokens}) > 1
    ticks: dict[int, str] = {}
    for n in sorted(
        [*starts, *range(0, len(tokens), max(1, len(tokens) // 4))], key=lambda n: n not in starts
    ):
        if all(abs(n - other) >= len(tokens) / 9 for other in ticks):
            token = tokens[n]
            part = (
                "enc "
                if token.stream == "encoder"
                else "decode " * (token.phase == "decode" and n in starts)
            )
            ticks[n] = f"{f'p{token.prompt} ' if several else ''}{part}{token.position}"
    for n in starts[1:24]:
        axes.axhline(n - 0.5, color="white", linewidth=1)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylabel("token position")
    place = (1.03, 0.0, 0.018, 0.62)
    bar = axes.figure.colorbar(image, cax=axes.inset_axes(place))
    plain_log_axis(bar.ax.yaxis, ticks=4)
    for present, colour, label in (
        (np.isinf, NONFINITE, "inf or NaN"),
        (np.isnan, "#d9dce0", "no such token"),
    ):
        if present(grid).any():
            axes.plot([], [], "s", color=colour, markersize=8, label=label)


def _mark(panels: list[Axes], shown: Profile) -> None:
    index, layers = shown.mark, shown.layers
    if index is None:
        return
    for axes in panels:
        axes.axvspan(
            index - 0.5,
            index + 0.5,
            facecolor="none",
            edgecolor=MARK,
            linewidth=2,
            zorder=5,
            gid="culprit",
        )
    share = (index + 0.5) / len(layers)
    panels[0].annotate(
        safe(shown.mark_text),
        (index, 1),
        (0, 12),
        xycoords=panels[0].get_xaxis_transform(),
        textcoords="offset points",
        ha="left" if share < 0.2 else "right" if share > 0.8 else "center",
        color="white",
        fontweight="bold",
        fontsize=10.5,
        bbox={"boxstyle": "round,pad=0.35", "facecolor": MARK, "edgecolor": "none"},
        arrowprops={
            "arrowstyle": "-|>",
            "color": MARK,
            "linewidth": 2,
            "relpos": (0.0 if share < 0.2 else 1.0 if share > 0.8 else 0.5, 0),
        },
    )


def draw(comparison: Comparison, headline: bool = True) -> Figure:
    """A page that has the `headline` already leaves it out. What was planted or emulated shows."""
    seen, verdict = comparison.seen, comparison.verdict
    title = [wording.headline(verdict, seen.is_audit)] * headline + [*verdict.labels]
    with styled():
        if empty := not_comparable(comparison):
            figure = titled(title, 1.4)
            figure.text(0.01, 0.2, empty, color=MUTED)
            return figure
        if comparison.only_logprobs:
            return draw_logprobs(comparison, title)
        heatmap = partial(_heatmap, comparison=comparison, layers=columns(comparison))
        return draw_layers(
            profile(comparison),
            title,
            heatmap if seen.alignment.tokens else None,
            partial(quality_panel, comparison=comparison)
            if seen.harm and seen.harm.has_kl
            else None,
        )


def draw_layers(
    shown: Profile,
    title: Sequence[str],
    heatmap: Painter | None = None,
    by_token: Painter | None = None,
) -> Figure:
    """The panels by layer and, if they are given, the two below them that show each token."""
    own = [_divergence, *[_added] * bool(shown.curves.added), _magnitude]
    own += [_cost] * any(layer.costs for layer in shown.layers)
    painters: list[Painter] = [partial(painter, shown=shown) for painter in own]
    painters += [heatmap] if heatmap else []
    heights = [1.0] * len(painters) + [0.7] * bool(by_token)
    with styled():
        figure = titled(title, 1.6 * sum(heights) + 1.0)
        every = list(figure.subplots(len(heights), height_ratios=heights))
        for painter, axes in zip([*painters, by_token] if by_token else painters, every):
            painter(axes)
        _mark(every[: len(painters)], shown)
        _label_layers(every[: len(painters)], shown)
        legends(every)
        return figure


def _label_layers(panels: list[Axes], shown: Profile) -> None:
    layers, mark = shown.layers, shown.mark
    step = math.ceil(len(layers) / 20)
    ticks: list[int] = []
    for n in [mark, 0, len(layers) - 1, *range(1, len(layers), step)]:
        if n is not None and all(abs(n - other) >= step for other in ticks):
            ticks.append(n)
    for axes in panels:
        axes.set_xticks(sorted(ticks), [safe(layers[n].label) for n in sorted(ticks)])
        axes.set_xlim(-0.5, len(layers) - 0.5)
    panels[-1].set_xlabel("layer")
    if mark is not None:
        panels[0].set_title(panels[0].get_title("left"), pad=32)  # room for the mark's label
