"""The faults that two traces prove by themselves."""

from __future__ import annotations

from workbench.metrics import jumps
from workbench.metrics.findings import Finding
from workbench.metrics.images import different_pixels
from workbench.metrics.observation import Observation
from workbench.metrics.question import (
    different_adapters,
    different_inputs,
    lost_text,
    may_be_a_merge,
    quantisation,
)
from workbench.metrics.weights import differing_weights, unsound_weights


def evident_faults(seen: Observation, has_module: bool) -> list[Finding]:
    """Wrong inputs, and weights that are wrong whatever the reference holds."""
    found = different_adapters(seen.a, seen.b, has_module)
    for side, trace in seen.traces.items():
        found += lost_text(trace, side) + unsound_weights(trace, side)
    if seen.is_audit:  # the reference has no sketches, and may have met the same inf or NaN
        births = {finding.module for finding in seen.nonfinite["a"].findings}
        found += [f.replace(side="a") for f in found if f.kind == "weights" and f.module in births]
    return found + (different_inputs(seen.a, seen.b) or different_pixels(seen.a, seen.b))


def faults_of_b(seen: Observation) -> list[Finding]:
    """With no weights at hand, A is the reference."""
    if jumps.may_be_a_convention(seen) or quantisation(seen.a) != quantisation(seen.b):
        return []
    is_laid_out_alike = not (jumps.differ_in_code(seen) or may_be_a_merge(seen.a, seen.b, True))
    weights = differing_weights(seen.a, seen.b) if is_laid_out_alike else []
    return weights or jumps.certain_jump(seen)
