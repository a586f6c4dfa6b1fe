"""The figure of each layer's headroom."""

from __future__ import annotations

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from workbench.views.drawing import NotebookFigure, styled

_LINES = {
    "fp16": ("float16, eager attention", "#D55E00", "o"),
    "fp16_fused": ("float16, fused attention", "#0072B2", "."),
    "fp8_cache": ("FP8 cache", "#009E73", "s"),
}


def draw(table: pd.DataFrame, title: str) -> Figure:
    with styled():
        return _drawn(table, title)


def _drawn(table: pd.DataFrame, title: str) -> Figure:
    figure = NotebookFigure((8, 3.8), layout="constrained")
    axes, layers = figure.subplots(), table.dropna(subset="layer")
    for column, (label, colour, marker) in _LINES.items():
        if layers[column].notna().any():
            own = layers[column].astype(float)
            axes.plot(layers["layer"], own, color=colour, marker=marker, label=label)
    axes.set_yscale("log")
    low = min(axes.get_ylim()[0], 0.3)
    axes.axhspan(low, 1, color="#D55E00", alpha=0.12, linewidth=0, label="overflows, or is clipped")
    axes.set(ylim=(low, None), xlabel="Layer", ylabel="Limit / largest value")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure
