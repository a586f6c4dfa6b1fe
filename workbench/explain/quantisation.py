"""What quantising cost, as opposed to whether a kernel computes what its checkpoint says."""

from __future__ import annotations

import torch

from workbench.base.text import percent
from workbench.checkpoint.lazy import tiles
from workbench.metrics.align import as_rows
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import Finding, SideName, at_module
from workbench.replay.reference import Reference
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY

_MOST_ROWS = 128
_SAME_WEIGHT = 0.01  # relative: a dequantised weight that was then stored in 16 bits
_STANDS_OUT = 0.5  # of the highest cost


def recorded_inputs(trace: Trace, module: str, most: int = _MOST_ROWS) -> torch.Tensor | None:
    """Up to `most` real, finite token rows that entered a module, `[tokens, features]`."""
    parts: list[torch.Tensor] = []
    for step in trace.manifest.steps:
        for record in trace.find((step.index, module, 0, "in", PRIMARY))[:1]:
            rows, values = trace.rows(record), as_rows(trace.whole(record), record).float()
            if rows is not None:
                parts.append(values[~torch.tensor(rows.padding) & values.isfinite().all(-1)])
        if sum(map(len, parts)) >= most:
            break
    return torch.cat(parts)[:most] if sum(map(len, parts)) else None


def quantisation_cost(reference: Reference) -> dict[str, float]:
    """For each linear that the sides quantise differently: the median token's relative error
    between the two weights, on A's own inputs.
    """
    models = [reference.model(side, torch.float32) for side in reference.traces]
    cost = {}
    for module in reference.traces["a"].sites:
        name = f"{module}.weight"
        if reference.sources.is_requantised(name):
            inputs = recorded_inputs(reference.traces["a"], module)
            if inputs is not None:
                a, b = (lazy.linear(module, inputs.to(lazy.device)).cpu() for lazy in models)
                cost[module] = float(relative_error(b, a).median())
    return cost


def costly_quantisation(reference: Reference, cost: dict[str, float]) -> list[Finding]:
    """For a collapse in which every kernel is right: the first linear whose cost stands out."""
    module = next(name for name, value in cost.items() if value >= _STANDS_OUT * max(cost.values()))
    name = f"{module}.weight"
    side: SideName = "b" if reference.sources.packed("b", name) else "a"
    other: SideName = "a" if side == "b" else "b"
    why = "Each side computes what its weights say, so the quantised weights are the cause"
    files, dense = reference.sources.packed(side, name), reference.sources.own(other, name)
    if files and dense:
        rows = tiles(reference.sources.shapes[name])[0]
        target = dense.read(name, rows).cpu().float()
        for words, variant in files.packed(name, rows).misreadings():
            weight = variant.weight()
            if (
                weight.shape == target.shape
                and (weight - target).norm() <= _SAME_WEIGHT * target.norm()
            ):
                side, why = other, f"Reading the checkpoint with {words} reproduces its weights"
                break
    what = f"is the first whose weights differ much, by {percent(cost[module])} of a typical output"
    return [at_module(reference.traces[side], side, module, "quantization", what, why)]
