"""What quantising cost, as opposed to whether a kernel computes what its checkpoint says."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from workbench.base.text import number, percent
from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import is_linear, is_tokenwise, tiles
from workbench.crosschecks.folds import dense_counterpart
from workbench.crosschecks.quantisation import quantised_side
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import Code, Finding, SideName, at_module, other_side
from workbench.reference.ahead import Ahead
from workbench.reference.model import Reference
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
    """For each module that the sides quantise differently: the median token's relative error
    between the two, on the quantised side's own inputs.
    """
    side, sources = quantised_side(reference.sources), reference.sources
    if not sources.requantised and any(fit.reading.inputs for fit in reference.fits("b").values()):
        side = "b"
    trace, other = reference.traces[side], other_side(side)
    rounding = [
        {n: str(f.reading) for n, f in reference.fits(s).items() if f.reading.inputs}
        for s in (side, other)
    ]
    names = {name.rpartition(".")[0] for name in sources.requantised}
    names |= {name for name, _ in rounding[0].items() ^ rounding[1].items()}
    if not names:
        return {}
    models = [
        reference.model(other, torch.float32, weights=dense_counterpart(reference, side)),
        reference.model(side, torch.float32),
    ]
    cost = {}
    for name in (name for name in trace.sites if name in names):
        module = reference.skeleton.get_submodule(name)
        inputs = [recorded_inputs(trace, name)] if is_linear(module) else _routed(trace, name)
        if inputs and inputs[0] is not None and is_tokenwise(module):
            with plain_arithmetic(reference.device):
                given = [x.to(reference.device) for x in inputs if x is not None]
                a, b = (lazy.model.get_submodule(name)(*given).cpu() for lazy in models)
            cost[name] = float(relative_error(b, a).nanmedian())
    return cost


def _routed(trace: Trace, experts: str) -> list[torch.Tensor | None]:
    """The first rows that entered an MoE's experts, with their routes and weights."""
    values = [trace.whole(record)[:_MOST_ROWS] for record in Ahead(trace).inputs(experts, 0, 3)]
    return [x.float() if x.is_floating_point() else x for x in values]


def costly_quantisation(reference: Reference, cost: Mapping[str, float]) -> Finding:
    """For a collapse in which every kernel is right: the first module whose cost stands out."""
    module = next(name for name, value in cost.items() if value >= max(cost.values()) / t.CLEARLY)
    sources = reference.sources
    side = quantised_side(sources) if sources.requantised else "b"
    fit = reference.fits(side).get(module)
    what = (
        f"is the first that quantising moves much, by {percent(cost[module])} of a typical output"
    )
    why = "Each side computes what its weights say, so the format costs this model too much"
    if fit and (inputs := fit.reading.inputs):
        why += f", with its {inputs}"
        if inputs.limit and fit.reach > inputs.limit:
            why += f": they reach {number(fit.reach)}, and saturate at {number(inputs.limit)}"
    finding = at_module(reference.traces[side], side, module, "quantization", what, why)
    return finding.replace(code=Code.FORMAT_TOO_COARSE)


def costly_cache(trace: Trace, side: SideName, cost: Mapping[str, float]) -> Finding:
    module = next(name for name, value in cost.items() if value >= max(cost.values()) / t.CLEARLY)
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
    of_the_file = finding.kind == "quantization" and finding.error is None
    if not of_the_file or not (files and dense and reference.sources.is_requantised(name)):
        return finding
    rows = tiles(reference.sources.shapes[name])[0]
    target = dense.read(name, rows).cpu().float()
    tile = files.packed(name, rows)

    def is_target(weight: torch.Tensor) -> bool:
        close = t.SAME_WEIGHT * target.norm()
        return weight.shape == target.shape and bool((weight - target).norm() <= close)

    for way, words, variant in () if is_target(tile.weight()) else tile.misreadings({}):
        if is_target(variant.weight()):
            why = f"Reading the checkpoint with {words} reproduces its weights"
            return finding.replace(side=other, why=why, pattern=(way,))
    return finding
