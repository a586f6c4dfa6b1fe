"""An MoE's routes on both sides, and the error of its output by expert."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.checkpoint.architecture import dimension
from workbench.metrics.align import row_width
from workbench.metrics.divergence import diverge
from workbench.metrics.findings import SideName
from workbench.metrics.heads import first_tensors
from workbench.metrics.observation import Observation
from workbench.trace.reader import Trace
from workbench.trace.schema import Record

_CHOICES, _WEIGHTS = "1", "2"  # among the inputs of an MoE's experts


@dataclass(frozen=True)
class Routes:
    """`[tokens, k]`, with each token's experts in rising order."""

    experts: np.ndarray
    weights: np.ndarray | None  # None: only their fingerprints were kept

    def visits(self, expert: int) -> np.ndarray:
        return (self.experts == expert).any(1)


@dataclass(frozen=True)
class Moe:
    numbers: np.ndarray  # of the aligned tokens that the other arrays have a row for
    routes: dict[SideName, Routes]  # of the sides that recorded them
    errors: np.ndarray  # of each token's output; NaN where the sides have none in common
    count: int  # of experts
    ranks: dict[SideName, tuple[int, ...]]  # of the sides that ran with expert parallelism

    @cached_property
    def changed(self) -> np.ndarray:
        """Whether each token went to other experts in B. With one side's routes, none is known."""
        own = [routes.experts for routes in self.routes.values()]
        if own[0].shape != own[-1].shape:
            return np.ones(len(self.numbers), dtype=bool)
        return (own[0] != own[-1]).any(1)

    def loads(self, side: SideName) -> list[int]:
        return [int(self.routes[side].visits(expert).sum()) for expert in range(self.count)]

    def by_expert(self) -> tuple[np.ndarray, np.ndarray]:
        """The median and the worst error among each expert's tokens; NaN if it has none.

        A token whose route changed is far off whatever the experts do, so it is left out.
        """
        routes = next(iter(self.routes.values()))
        counted = ~self.changed & ~np.isnan(self.errors)
        each = (self.errors[counted & routes.visits(expert)] for expert in range(self.count))
        pairs = [(np.median(own), own.max()) if len(own) else (np.nan, np.nan) for own in each]
        median, worst = np.array(pairs).T
        return median, worst


def _given(trace: Trace, module: str, call: int) -> tuple[list[Record], list[Record]] | None:
    """The choices and weights given to this module, or to the one child of it that takes any."""
    found = []
    for name in (m.name for m in trace.modules.values() if module in (m.name, m.parent)):
        choices = first_tensors(trace, name, "in", call, _CHOICES)
        if choices and choices[0].is_choice and choices[0].form == "values":
            weights = first_tensors(trace, name, "in", call, _WEIGHTS)
            if weights and weights[0].is_float and row_width(weights[0]) == row_width(choices[0]):
                found.append((choices, weights))
    return found[0] if len(found) == 1 else None


def _errors(seen: Observation, modules: list[str], call: int) -> np.ndarray:
    """Of the first of these whose output both sides have."""
    for module in filter(None, modules):
        in_a, in_b = (first_tensors(trace, module, "out", call) for trace in (seen.a, seen.b))
        if found := diverge(seen.alignment, in_a, in_b, False):
            return found.errors
    return np.full(len(seen.alignment.tokens), np.nan)


def moe_of(seen: Observation, module: str, call: int = 0) -> Moe | None:
    """Of an MoE's experts, or of the module around them. None if no side recorded routes."""
    given = {s: found for s, trace in seen.traces.items() if (found := _given(trace, module, call))}
    read = {s: seen.alignment.rows_of(seen.traces[s], own[0]) for s, own in given.items()}
    each = [numbers for numbers, _ in read.values()]
    if not each or not len(numbers := np.intersect1d(each[0], each[-1])):
        return None
    routes, ranks, outputs = {}, dict[SideName, tuple[int, ...]](), [module]
    for side, (choices, weights) in given.items():
        trace, (own, chosen) = seen.traces[side], read[side]
        rows = np.searchsorted(own, numbers)
        experts, order = chosen.long().sort(1)
        shares = None
        if weights[0].form == "values":
            weighted, values = seen.alignment.rows_of(trace, weights)
            if np.array_equal(weighted, own):
                shares = values.float().gather(1, order).numpy()[rows]
        routes[side] = Routes(experts.numpy()[rows], shares)
        holder = trace.modules[choices[0].module]
        ranks |= {side: holder.expert_ranks} if holder.expert_ranks else {}
        outputs += [holder.parent or ""]
    declared = dimension(seen.b.manifest.model.config, "experts") or 1
    count = max(declared, *(int(own.experts.max()) + 1 for own in routes.values()))
    return Moe(numbers, routes, _errors(seen, outputs, call)[numbers], count, ranks)
