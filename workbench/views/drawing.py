"""The style and the panels that every figure shares.

Colours are Okabe and Ito's, and no meaning rests on colour alone. Every label is drawn as plain
text, since a module's or a setting's name may hold a dollar sign.
"""

from __future__ import annotations

import io
import math
import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from workbench.base.privacy import Scrubber
from workbench.base.text import printable
from workbench.metrics.findings import SideName
from workbench.metrics.tolerances import COLLAPSE_KL
from workbench.views import wording
from workbench.views.comparison import Comparison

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
_MOST_POINTS = 256
TOP_LANE = 0.93  # of a panel's height, where inf and NaN are drawn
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
        lane = np.full(len(x), TOP_LANE)
        axes.plot(x, lane, transform=axes.get_xaxis_transform(), label=label, **style)  # type: ignore[arg-type]


def titled(lines: Sequence[str], height: float) -> Figure:
    figure = NotebookFigure((9.0, height), layout="constrained")
    title = "\n".join(textwrap.fill(safe(line), 96) for line in lines)
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontsize=11, color=INK)
    return figure


def legends(panels: list[Axes]) -> None:
    for axes in (axes for axes in panels if axes.get_legend_handles_labels()[0]):
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1.05))


def quality_panel(axes: Axes, comparison: Comparison) -> None:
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
