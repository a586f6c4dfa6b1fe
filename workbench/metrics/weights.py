"""Compare the sketches of two sides' weights, and turn wrong weights into findings."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from workbench.base.text import count, percent
from workbench.metrics.changes import Change, estimate_change
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import Finding, Pattern, SideName, at_module, other_side
from workbench.metrics.tolerances import SAME_SKETCH, TWO_ROUNDINGS
from workbench.metrics.training import Damage, Training, damage_of, training_of
from workbench.trace.reader import Trace
from workbench.trace.schema import Sketch


def distance(a: Sketch, b: Sketch) -> float:
    """An estimate of the relative L2 distance between two weights, good to a factor of about 3."""
    if a.shape != b.shape or a.values is None or b.values is None:
        return 0.0 if a.values == b.values else math.inf
    scale = max(math.hypot(*a.values), math.hypot(*b.values))
    gap = math.hypot(*(x - y for x, y in zip(a.values, b.values)))
    return gap / scale if scale else 0.0


def by_roughly(gap: float) -> str:
    return f"by something like {percent(float(f'{gap:.1g}'))}"


def may_differ(a: Sketch, b: Sketch) -> bool:
    """Whether two weights are further apart than a cast from one dtype to the other explains."""
    rounding = TWO_ROUNDINGS * max(unit_roundoff(a.dtype), unit_roundoff(b.dtype))
    return distance(a, b) > (SAME_SKETCH if a.dtype == b.dtype else rounding)


def holder(trace: Trace, weight: str) -> str | None:
    """The innermost recorded module that contains a weight; None if that module never ran."""
    name = weight.rpartition(".")[0]
    while name and name not in trace.modules:
        name = name.rpartition(".")[0]
    return name if name in trace.sites or (name and trace.manifest.detail.compiled) else None


def weight_finding(
    trace: Trace, side: SideName, weight: str, why: str, pattern: Pattern = ()
) -> list[Finding]:
    module = holder(trace, weight)
    if module is None:
        return []
    finding = at_module(trace, side, module, "weights", "has wrong weights", f"Its weight {why}")
    return [finding.replace(pattern=pattern)]


def unsound_weights(trace: Trace, side: SideName) -> list[Finding]:
    """Weights that are wrong whatever the reference holds: never loaded, or not finite."""
    found = []
    for name in trace.manifest.model.missing_weights:
        why = f"{name} is not in the checkpoint, so it was initialised at random"
        found += weight_finding(trace, side, name, why, ("damaged_weight", "missing"))
    for name, sketch in trace.manifest.weights.items():
        if sketch.values is None and not sketch.buffer:
            found += weight_finding(
                trace, side, name, f"{name} holds inf or NaN", ("damaged_weight", "nonfinite")
            )
    return found


def damage_finding(trace: Trace, side: SideName, weight: str, damage: Damage) -> list[Finding]:
    found = weight_finding(
        trace, side, weight, f"{weight} {damage.what}", ("damaged_weight", damage.kind)
    )
    return [finding.replace(damage=damage.size) for finding in found]


def fine_tune_findings(
    traces: Mapping[SideName, Trace],
    side: SideName,
    changes: Mapping[str, Change],
    training: Training,
    tables: Container[str] = (),
) -> list[Finding]:
    """One finding for each damaged weight, and a last one for all that training explains."""
    found, trained = [], []
    for name, change in changes.items():
        if damage := damage_of(change, training, name in tables):
            at_fault = damage.side or side
            found += damage_finding(traces[at_fault], at_fault, name, damage)
        else:
            trained.append(change)
    size = f"the median matrix differs by {percent(float(f'{training.distance:.2g}'))}"
    why = "None of those shows damage, such as an outlier, a zeroed tensor or a scaled one"
    if any(change.detail is None for change in trained):
        size = f"the median matrix differs {by_roughly(training.distance)}"
        why = (
            "Only sketches of the weights were compared. They show gross damage alone, and the "
            "arithmetic of those modules was not judged. Run `workbench check` and `workbench "
            "audit` on each checkpoint"
        )
    what = (
        f"has other weights than {other_side(side).upper()}, as a fine-tune does: "
        f"{count(len(trained), 'tensor')} changed, and {size}"
    )
    return [*found, Finding(side, None, "weights", what, why)]


def sketched_changes(a: Trace, b: Trace) -> dict[str, Change]:
    """Of the weights that are further apart than any 16-bit storage explains."""
    theirs = a.manifest.weights
    estimates = {n: estimate_change(theirs[n], b.manifest.weights[n]) for n in _far_apart(a, b)}
    return {name: change for name, change in estimates.items() if change}


def _far_apart(a: Trace, b: Trace) -> dict[str, float]:
    gaps = {}
    for name, ours in b.manifest.weights.items():
        theirs = a.manifest.weights.get(name)
        if not (theirs is None or ours.buffer or None in (ours.values, theirs.values)):
            gaps[name] = distance(ours, theirs)
    least = 2 * TWO_ROUNDINGS * unit_roundoff("bfloat16")
    return {name: gap for name, gap in gaps.items() if gap > least}


def differing_weights(a: Trace, b: Trace) -> list[Finding]:
    """With no weights at hand: B's that are further from A's than any 16-bit storage explains."""
    gaps, changes, found = _far_apart(a, b), sketched_changes(a, b), []
    if training := training_of(changes):
        found = fine_tune_findings({"a": a, "b": b}, "b", changes, training)
    for name, gap in gaps.items():
        if not (training and name in changes):
            size = "in shape" if math.isinf(gap) else by_roughly(gap)
            found += weight_finding(b, "b", name, f"{name} differs from A's {size}")
    return found
