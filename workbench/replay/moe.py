"""An MoE's routing, seen through the `topk` calls that choose its experts.

Their input is the router's own selection scores, with whatever bias, activation or mask it applies.
So a tie can be proved with no knowledge of the model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.metrics import tolerances as t
from workbench.metrics.divergence import widen
from workbench.metrics.dtypes import unit_roundoff


@dataclass(frozen=True)
class Selection:
    scores: torch.Tensor  # [rows, candidates]
    chosen: torch.Tensor  # [rows, k]


def tie_width(scores: torch.Tensor, u: float, most: float = math.inf) -> torch.Tensor:
    """Per row: two scores this close may swap places by rounding. They count as at most `most`."""
    least = t.FLOOR_FP32 * unit_roundoff("float32")
    size = widen(scores).nan_to_num(0.0, 0.0, 0.0).abs().amax(-1)
    return t.MANY_ROUNDINGS * torch.maximum(u * size.clamp(max=most), least * size)


def _margin(scores: torch.Tensor, k: int) -> torch.Tensor:
    """Per row: how far the last one in is ahead of the first one out."""
    ordered = widen(scores).sort(-1, descending=True)[0]
    return ordered[..., k - 1] - ordered[..., k]


class Selections(TorchFunctionMode):
    """Notes each `topk` along a last axis, and can steer it.

    With `forced`, each call gives what the same call gave in that run. With `tip`, a unit roundoff,
    each near tie goes the other way.
    """

    def __init__(self, forced: Selections | None = None, tip: float = 0.0) -> None:
        super().__init__()
        self.choices: list[torch.Tensor] = []
        self.latest: list[Selection] = []  # the last few
        self._forced, self._tip = forced, tip

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        scores, chosen = args[0] if args else kwargs["input"], result.indices
        k = chosen.shape[-1]
        if scores.shape[:-1] != chosen.shape[:-1] or not 0 < k < scores.shape[-1]:
            return result
        if self._forced is not None:
            chosen = self._forced.choices[len(self.choices)]
        elif self._tip:
            best = scores.topk(k + 1).indices
            tied = _margin(scores, k) <= tie_width(scores, self._tip)
            other = torch.cat([best[..., : k - 1], best[..., k:]], -1)
            chosen = torch.where(tied[..., None], other, chosen)
        self.choices.append(chosen)
        rows = (x.detach().cpu().reshape(-1, x.shape[-1]).clone() for x in (scores, chosen))
        self.latest = [*self.latest[-2:], Selection(*rows)]
        return type(result)((scores.gather(-1, chosen), chosen))


def proved_ties(
    ours: torch.Tensor,
    expected: torch.Tensor,
    known: Sequence[Selection],
    u: float,
    slack: torch.Tensor | None,
) -> torch.Tensor | None:
    """Per token: whether `ours` is `expected` but for a tie. Both are `[tokens, k]` expert ids.

    `slack` is how far the side's logits lie from the reference's, if they were recorded. They are
    then the first of `known`. The result is None if nothing in
    `known` made the expected choice, so that there are no scores to ask.
    """
    wanted = expected.sort()[0]
    at = [n for n, s in enumerate(known) if torch.equal(s.chosen.sort()[0], wanted)]
    if not at:
        return None
    scores = widen(known[at[-1]].scores)
    experts = scores.shape[1]
    # Scores made from the logits are probabilities. What lies beyond 1 is a bias, and a side that
    # adds a large one in 16 bits loses its routing.
    most = (
        1.0
        if at[-1] > 0 and slack is not None and not torch.equal(scores, known[0].scores)
        else math.inf
    )
    slack = torch.zeros(len(ours)) if slack is None else slack
    picked, best = (scores.gather(1, x.clamp(0, experts - 1)).sort()[0] for x in (ours, expected))
    tied = (picked - best).abs().amax(-1) <= tie_width(scores, u, most) + 2 * slack
    # Some routers choose groups of experts first. A tie there changes the candidates.
    for groups in known[: at[-1]][-1:]:
        count, k = groups.scores.shape[1], groups.chosen.shape[1]
        if len(groups.scores) == len(scores) and count < experts and experts % count == 0:
            close = tie_width(groups.scores, u, 2 * most) + 2 * slack
            lowest = widen(groups.scores).gather(1, groups.chosen).amin(-1, keepdim=True)
            used = widen(groups.scores).gather(1, (ours // (experts // count)).clamp(0, count - 1))
            reachable = (used >= lowest - close[:, None]).all(-1)
            tied |= reachable & (_margin(groups.scores, k) <= close)
    ordered = ours.sort()[0]
    valid = (ordered[:, 0] >= 0) & (ordered[:, -1] < experts) & (ordered.diff() != 0).all(-1)
    return tied & valid
