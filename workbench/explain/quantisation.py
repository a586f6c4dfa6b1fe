"""What quantising cost, as opposed to whether a kernel computes what its checkpoint says."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from workbench.base.text import percent
from workbench.checkpoint.lazy import tiles
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import Finding, SideName, at_module, other_side
from workbench.replay.reference import Reference
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY

_MOST_ROWS = 128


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


def costly_quantisation(reference: Reference, cost: Mapping[str, float]) -> Finding:
    """For a collapse in which every kernel is right: the first linear whose cost stands out."""
    module = next(
        name for name, value in cost.items() if value >= t.STANDS_OUT * max(cost.values())
    )
    side: SideName = "b" if reference.sources.packed("b", f"{module}.weight") else "a"
    what = f"is the first whose weights differ much, by {percent(cost[module])} of a typical output"
    why = "Each side computes what its weights say, so the quantised weights are the cause"
    return at_module(reference.traces[side], side, module, "quantization", what, why)


def costly_cache(trace: Trace, side: SideName, cost: Mapping[str, float]) -> Finding:
    module = next(
        name for name, value in cost.items() if value >= t.STANDS_OUT * max(cost.values())
    )
    what = (
        f"is the first that the quantised KV cache moves much, by {percent(cost[module])} of a "
        "typical token"
    )
    why = "Each module computes what that cache holds, so the cache's format is the cause"
    return at_module(trace, side, module, "quantization", what, why)


def misread_on_loading(reference: Reference, finding: Finding) -> Finding:
    """A dense side may hold the quantised side's weights, read in a known wrong way."""
    name, other = f"{finding.module}.weight", other_side(finding.side)
    files, dense = reference.sources.packed(finding.side, name), reference.sources.own(other, name)
    if finding.kind != "quantization" or not (
        files and dense and reference.sources.is_requantised(name)
    ):
        return finding
    rows = tiles(reference.sources.shapes[name])[0]
    target = dense.read(name, rows).cpu().float()
    for words, variant in files.packed(name, rows).misreadings():
        weight = variant.weight()
        if (
            weight.shape == target.shape
            and (weight - target).norm() <= t.SAME_WEIGHT * target.norm()
        ):
            return finding.replace(
                side=other, why=f"Reading the checkpoint with {words} reproduces its weights"
            )
    return finding
