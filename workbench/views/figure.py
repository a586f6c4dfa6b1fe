"""The figure: layers along x, and the first faulty one marked through every panel.

Colours are Okabe and Ito's, and no meaning rests on colour alone. Every label is drawn as plain
text, since a module's or a setting's name may hold a dollar sign.
"""

from __future__ import annotations

import io
import math
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from workbench.base.privacy import Scrubber
from workbench.base.text import number, printable
from workbench.crosschecks.logprobs import Scored
from workbench.metrics.dtypes import limits
from workbench.metrics.findings import SideName
from workbench.metrics.tolerances import COLLAPSE_KL
from workbench.trace.reader import Trace
from workbench.views import wording
from workbench.views.comparison import Comparison
from workbench.views.layers import Column, Profile, calm_error, columns, not_comparable, profile

SIDES: dict[SideName, dict[str, Any]] = {
    "a": {"color": "#0072B2", "marker": "o", "markersize": 5, "markerfacecolor": "white"},
    "b": {"color": "#E69F00", "marker": "s", "markersize": 3},
}
NONFINITE, MARK, HEALTHY, INK, MUTED = "#CC79A7", "#D55E00", "#009E73", "#1f2328", "#6a737d"
# The shade grows with the square of the place on a log scale, so that rounding stays pale.
ERROR_COLOURS = LinearSegmentedColormap.from_list("error", ["#f7fafc", "#08519c"], gamma=2)
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_MOST_HEAT_ROWS = 160
_MOST_POINTS = 256
_TOP_LANE = 0.93  # of a panel's height, where inf and NaN are drawn
Painter = Callable[[Axes], None]
_DRAWING = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    """matplotlib's settings are global, and the widget draws from more than one thread."""
    with _DRAWING, matplotlib.style.context(["default", STYLE]):
        yield


class NotebookFigure(Figure):
    """Shows itself in a notebook with no need for pyplot, which would keep it alive."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


_MOST_DOTS = 4000


def as_png(figure: Figure, dpi: int = 110) -> bytes:
    buffer = io.BytesIO()
    with styled():  # tick labels are made only now
        figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def safe(text: str) -> str:
    return Scrubber().text(printable(text))


def plain_log_axis(axis: Axis, ticks: int = 6) -> None:
    axis.set_major_locator(LogLocator(numticks=ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))


def log_panel(axes: Axes, title: str, values: object, lane: bool) -> float:
    """Set a log scale that holds `values`, and return the floor at which zero is drawn."""
    values = np.asarray(values, dtype=float)
    shown = values[np.isfinite(values) & (values > 0)]
    low, high = (shown.min(), shown.max()) if len(shown) else (1e-8, 1e-2)
    low, high = max(low, high * 1e-14) / 3, min(high, 1e38) * 3
    axes.set_yscale("log")
    axes.set_ylim(low / 1.6, high * (high / low) ** (0.18 if lane else 0))
    plain_log_axis(axes.yaxis)
    axes.set_title(title)
    axes.grid(axis="y", color="#e6e8eb", linewidth=0.6)
    return float(low)


def nonfinite_lane(
    axes: Axes, bad: list[bool], label: str = "inf or NaN", spacing: int = 1
) -> None:
    x = spacing * np.flatnonzero(bad)
    if len(x):
        size = 8 if len(bad) <= 32 else 5
        style = {"color": NONFINITE, "marker": "X", "markersize": size, "linestyle": "none"}
        lane = np.full(len(x), _TOP_LANE)
        axes.plot(x, lane, transform=axes.get_xaxis_transform(), label=label, **style)  # type: ignore[arg-type]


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


def _harm(axes: Axes, comparison: Comparison) -> None:
    seen = comparison.seen
    size = math.ceil(len(seen.kl) / _MOST_POINTS)
    starts = np.arange(0, len(seen.kl), size)
    kl = np.fmax.reduceat(seen.kl, starts)
    title = f"Output quality: {wording.kl_name(comparison)}{' (a lower bound)' * seen.estimated}"
    title += f", the worst of each {size}" * (size > 1)
    bad = np.isinf(kl).tolist()
    floor = log_panel(axes, title, [*kl.clip(min=1e-5), 1e-3, 1], any(bad))
    shown = np.where(bad, np.nan, np.maximum(kl, floor))
    axes.plot(starts, shown, "o", color=INK, markersize=2, label="one token" * (not all(bad)))
    axes.axhline(COLLAPSE_KL, color=MARK, linestyle=":", label=f"a mean of {COLLAPSE_KL} collapses")
    nonfinite_lane(axes, bad, spacing=size)
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    axes.set_xlabel("token")


def _logprobs(axes: Axes, side: SideName, scored: Scored) -> None:
    """Generated tokens along x, with the answers under one set of conditions together."""
    order = list(scored.outcomes)
    answers = sorted(range(len(scored.errors)), key=lambda n: order.index(scored.conditions[n]))
    errors = np.concatenate([scored.errors[n] for n in answers])
    starts = np.cumsum([0, *(len(scored.errors[n]) for n in answers)])
    bad = np.isinf(errors).tolist()
    title = f"Error of {side.upper()}'s logprobs against the checkpoint in float32 (nats)"
    floor = log_panel(axes, title, [*errors.clip(min=scored.allowed / 1e3), scored.allowed], True)
    axes.axhspan(floor / 2, scored.allowed, color=HEALTHY, alpha=0.16, lw=0, label="rounding")
    shown = np.where(bad, np.nan, np.maximum(errors, floor))
    axes.plot(shown, "o", color=INK, markersize=3, label="one token")
    nonfinite_lane(axes, bad)
    if scored.first:
        x = starts[answers.index(scored.first[0])] + scored.first[1]
        axes.axvline(x, color=MARK, linewidth=1.5, zorder=1, label="first bad token", gid="culprit")
    for conditions, is_sound in scored.outcomes.items():
        left = starts[[scored.conditions[n] for n in answers].index(conditions)] - 0.5
        axes.axvline(left, color=MUTED, linewidth=0.8)
        axes.annotate(
            safe(f"{wording.conditions_name(conditions)}: {'right' if is_sound else 'WRONG'}"),
            (left, 1),
            (4, -2),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            va="top",
            color=MUTED if is_sound else MARK,
            fontweight="normal" if is_sound else "bold",
        )
    step = math.ceil(len(answers) / 24)
    axes.set_xticks(starts[:-1:step], map(str, answers[::step]))
    axes.set_xlim(-0.5, len(errors) - 0.5)
    axes.set_xlabel("generated tokens, by prompt")


def _rollouts(axes: Axes, trace: Trace, scored: Scored) -> None:
    """Of many tokens, the worst and an even sample are drawn."""
    starts = (len(sequence.prompt_ids) - 1 for sequence in trace.manifest.sequences)
    positions = np.concatenate([n + np.arange(len(own)) for n, own in zip(starts, scored.errors)])
    errors = np.concatenate(scored.errors)
    worst = np.argsort(-errors)[: _MOST_DOTS // 4]
    shown = np.union1d(worst, np.arange(0, len(errors), math.ceil(len(errors) / _MOST_DOTS)))
    title = "Difference of each logprob from the checkpoint's in float32 (nats)"
    floor = log_panel(axes, title, [*errors.clip(min=scored.allowed / 1e3), scored.allowed], True)
    axes.axhspan(
        floor / 2, scored.allowed, color=HEALTHY, alpha=0.16, lw=0, label="allowed for one"
    )
    dots = errors[shown].clip(floor, np.finfo(np.float32).max)
    axes.plot(positions[shown], dots, ".", color=MUTED, markersize=3, alpha=0.5, label="one token")
    if scored.by_position:
        at, own, healthy = zip(*scored.by_position)
        axes.plot(at, own, "o-", color=MARK if scored.findings else INK, label="mean")
        axes.plot(at, healthy, "s--", color=HEALTHY, label="mean, healthy")
    axes.set_xlabel("position")


def _titled(lines: Sequence[str], height: float) -> Figure:
    figure = NotebookFigure((9.0, height), layout="constrained")
    title = "\n".join(textwrap.fill(safe(line), 96) for line in lines)
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontsize=11, color=INK)
    return figure


def _legends(panels: list[Axes]) -> None:
    for axes in (axes for axes in panels if axes.get_legend_handles_labels()[0]):
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1.05))


def _draw_logprobs(comparison: Comparison, title: Sequence[str]) -> Figure:
    """Where nothing could judge them, only the harm is known."""
    scored = comparison.evidence.scored
    rows = max(len(scored), 1)
    figure = _titled(title, 2.8 * rows + 1.0)
    panels = list(figure.subplots(rows, squeeze=False)[:, 0])
    for axes, (side, own) in zip(panels, scored.items()):
        if comparison.seen.b.is_rollouts:
            _rollouts(axes, comparison.seen.b, own)
        else:
            _logprobs(axes, side, own)
    if not scored and comparison.seen.harm:
        _harm(panels[0], comparison)
    _legends(panels)
    return figure


def draw(comparison: Comparison, headline: bool = True) -> Figure:
    """A page that has the `headline` already leaves it out. What was planted or emulated shows."""
    seen, verdict = comparison.seen, comparison.verdict
    title = [wording.headline(verdict, seen.is_audit)] * headline + [*verdict.labels]
    with styled():
        if empty := not_comparable(comparison):
            figure = _titled(title, 1.4)
            figure.text(0.01, 0.2, empty, color=MUTED)
            return figure
        if comparison.only_logprobs:
            return _draw_logprobs(comparison, title)
        heatmap = partial(_heatmap, comparison=comparison, layers=columns(comparison))
        return draw_layers(
            profile(comparison),
            title,
            heatmap if seen.alignment.tokens else None,
            partial(_harm, comparison=comparison) if seen.harm and seen.harm.has_kl else None,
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
        figure = _titled(title, 1.6 * sum(heights) + 1.0)
        every = list(figure.subplots(len(heights), height_ratios=heights))
        for painter, axes in zip([*painters, by_token] if by_token else painters, every):
            painter(axes)
        _mark(every[: len(painters)], shown)
        _label_layers(every[: len(painters)], shown)
        _legends(every)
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
