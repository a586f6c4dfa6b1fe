"""From a run in a wider dtype, the values that would not fit in float16, inside modules too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from workbench.base.text import listing, module_name
from workbench.checkpoint.lazy import tiles
from workbench.engines.stepping import input_device
from workbench.explain.inside import operation_name, survey
from workbench.metrics.dtypes import limits
from workbench.metrics.nonfinite import find_nonfinite
from workbench.metrics.ranges import Ranges
from workbench.metrics.weights import holder
from workbench.reference.errors import NoReferenceError
from workbench.reference.model import Reference
from workbench.replay.replay import Replay
from workbench.replay.side import unreplayable
from workbench.runner.sides import Side
from workbench.trace.reader import Trace


@dataclass(frozen=True)
class Overflow:
    module: str
    max_abs: float
    operation: str = "output"
    source: str = ""  # file:line of the operation
    attention: Literal["any", "eager"] = "any"  # the back ends under which it overflows


@dataclass(frozen=True)
class Forecast:
    overflows: list[Overflow]  # the largest of each module, in the order of the run
    unseen: list[str]  # a sentence for each part of the run that could not be looked at


def forecast(side: Side, trace: Trace) -> Forecast:
    """Each module is run in float16 on its recorded inputs, so no overflow hides a later one."""
    ranges, unseen = Ranges(trace), []
    found = {name: Overflow(name, size) for name, size in ranges.past_fp16.items()}
    if origins := [f.module or "" for f in find_nonfinite(ranges, ranges, "b").findings]:
        where = listing(map(module_name, dict.fromkeys(origins)), 3)
        unseen.append(f"What follows {where}: the run gave inf or NaN there. Use a wider dtype.")
    if trace.manifest.detail.filters:
        unseen.append("What the filters left out. Capture every layer, module and token.")
    try:
        inside, weightless = _inside(side, trace, ranges)
    except NoReferenceError as error:
        unseen.append(f"The operations inside modules: {error}. {error.next_step}")
    else:
        for new in inside:
            old = found.get(new.module)
            # An output that is too large overflows under every back end.
            if old is None or (new.attention == "any" and new.max_abs > old.max_abs):
                found[new.module] = new
        if weightless:
            unseen.append(f"The operations inside {listing(weightless, 3)}: no weights were found.")
    order = {name: records[0].order for name, records in trace.sites.items() if records}
    return Forecast(sorted(found.values(), key=lambda o: order.get(o.module, 0)), unseen)


def _inside(side: Side, trace: Trace, ranges: Ranges) -> tuple[list[Overflow], list[str]]:
    """The overflows, and the modules that ran with no weights. Eager attention computes q.k in the
    model's dtype, and fused kernels keep it in float32, so both are tried.
    """
    if obstacle := unreplayable(trace):
        raise NoReferenceError(obstacle.why, obstacle.next_step)
    device = torch.device("cpu") if side.module is None else input_device(side.module)
    # As in a comparison of two sides, a live model's own modules replace the stock ones.
    reference = Reference({"a": side, "b": replace(side)}, {"a": trace, "b": trace}, device)
    reference.require_readable()
    eager = reference.model("b", torch.float16, "eager", as_loaded=True)
    replay = Replay(reference, "b", trace, find_nonfinite(ranges, ranges, "b")).with_cache(None)
    operations, called = survey(replay, eager, ranges.past_fp16)
    fused = {}
    if operations:
        model = reference.model("b", torch.float16, "sdpa", as_loaded=True)
        fused = {op.module: op for op in survey(replay, model, ranges.past_fp16)[0]}
    overflows = [
        Overflow(
            name,
            op.true_max_abs or 0,
            operation_name(op),
            op.source,
            "any" if name in fused else "eager",
        )
        for name, op in ({op.module: op for op in operations} | fused).items()
    ]
    return [*overflows, *_large_weights(reference, trace)], sorted(called & eager.unknown)


def _large_weights(reference: Reference, trace: Trace) -> Iterator[Overflow]:
    """These overflow as they are loaded."""
    weights = reference.weights["b"]
    for name, shape in reference.sources.shapes.items():
        module = holder(trace, name)
        if module is None or name in reference.sources.buffers or not weights.has(name):
            continue
        parts = (weights.read(name, rows).float().nan_to_num(0, 0, 0) for rows in tiles(shape))
        largest = max((float(part.abs().max()) for part in parts if part.numel()), default=0.0)
        if largest > limits("float16").max:
            yield Overflow(module, largest, name.rpartition(".")[2])
