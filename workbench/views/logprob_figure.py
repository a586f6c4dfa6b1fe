"""The figure of a side that gave only logprobs: a server, or a file of rollouts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.crosschecks.scored import Scored
from workbench.metrics.findings import SideName
from workbench.trace.reader import Trace
from workbench.views import wording
from workbench.views.comparison import Comparison
from workbench.views.drawing import (
    HEALTHY,
    INK,
    MARK,
    MUTED,
    legends,
    log_panel,
    nonfinite_lane,
    quality_panel,
    safe,
    titled,
)

_MOST_DOTS = 4000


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


def draw_logprobs(comparison: Comparison, title: Sequence[str]) -> Figure:
    """Where nothing could judge them, only the harm is known."""
    scored = comparison.evidence.scored
    rows = max(len(scored), 1)
    figure = titled(title, 2.8 * rows + 1.0)
    panels = list(figure.subplots(rows, squeeze=False)[:, 0])
    for axes, (side, own) in zip(panels, scored.items()):
        if comparison.seen.b.is_rollouts:
            _rollouts(axes, comparison.seen.b, own)
        else:
            _logprobs(axes, side, own)
    if not scored and comparison.seen.harm:
        quality_panel(panels[0], comparison)
    legends(panels)
    return figure
