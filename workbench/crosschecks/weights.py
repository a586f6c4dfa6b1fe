"""Did a side run with the reference's weights? Its trace's sketches answer, wherever it ran."""

from __future__ import annotations

import math

import torch

from workbench.checkpoint.lazy import is_lookup, tiles
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import compute_dtype, unit_roundoff
from workbench.metrics.findings import Code, Finding, SideName, other_side
from workbench.metrics.training import evident_damage, training_of
from workbench.metrics.weights import (
    by_roughly,
    damage_finding,
    distance,
    fine_tune_findings,
    holder,
    may_differ,
    sketched_changes,
    weight_finding,
)
from workbench.reference.model import Reference
from workbench.trace.schema import Sketch, block_of
from workbench.trace.sketch import sketch_parts


def gap_to_reference(reference: Reference, side: SideName, name: str, recorded: Sketch) -> float:
    weights, shape = reference.weights[side], reference.sources.shapes.get(name)
    if shape is None or not weights.has(name) or not hasattr(torch, recorded.dtype):
        return 0.0
    taken = reference.shared.sketch(name) if reference.shared and side == "b" else None
    dtype, gap = getattr(torch, recorded.dtype), distance(recorded, taken) if taken else math.inf
    # A module that is kept in float32 may have been loaded in the side's own dtype first.
    for via in dict.fromkeys([dtype, getattr(torch, compute_dtype(reference.traces[side]))]):
        if gap > t.SAME_SKETCH:
            parts = (weights.read(name, rows).to(via).to(dtype) for rows in tiles(shape))
            gap = min(gap, distance(recorded, sketch_parts(parts, shape)))
    return gap


def _has_one_folded_in(reference: Reference, side: SideName, name: str, recorded: Sketch) -> bool:
    """A norm that scales by 1 + w may add that 1 once, as it loads."""
    if len(recorded.shape) != 1:
        return False
    folded = (reference.weights[side].read(name) + 1).to(getattr(torch, recorded.dtype))
    return distance(recorded, sketch_parts([folded], recorded.shape)) <= _rounding(recorded)


def wrong_weights(reference: Reference, side: SideName, faulty: set[str | None]) -> list[Finding]:
    """Only the weights of faulty modules, and those that the two sides disagree on, are read."""
    trace = reference.traces[side]
    other = reference.traces["b" if side == "a" else "a"].manifest.weights
    findings, settled = _fine_tune(reference, side, faulty)
    for name, recorded in trace.manifest.weights.items():
        at_fault = holder(trace, name) in faulty
        if name in settled and not (at_fault and reference.sources.training):
            continue
        change = reference.sources.changes.get(name)
        is_changed = change is not None and change.is_past_rounding
        if not (at_fault or is_changed or name not in other or may_differ(recorded, other[name])):
            continue
        if trace.is_translated and not at_fault:
            continue  # a port may fold one weight into another
        if recorded.shape != reference.sources.shapes.get(name) and not at_fault:
            continue  # padded or laid out otherwise, and judged by what it computes
        gap = gap_to_reference(reference, side, name, recorded)
        # A weight that was cast twice on its way is off by a rounding, and no fault by itself.
        lent = t.TWO_ROUNDINGS * reference.lent_roundoff(side)
        if gap > max(t.SAME_SKETCH if at_fault or is_changed else _rounding(recorded), lent):
            is_judged = holder(trace, name) in trace.sites and not at_fault
            if not (is_judged and _has_one_folded_in(reference, side, name, recorded)):
                findings += _differs(reference, side, name, gap)
    for name in reference.sources.shapes if side == "b" else ():  # packed weights have no sketch
        if reference.sources.is_damaged_copy(name):
            findings += weight_finding(
                trace, side, name, f"{name} differs from A's copy in the same format"
            )
    return findings


def _differs(reference: Reference, side: SideName, name: str, gap: float) -> list[Finding]:
    trace, change = reference.traces[side], reference.sources.change(name)
    damage = change and evident_damage(change)
    is_stored = change and change.is_past_rounding and side == reference.sources.changed_side(name)
    if damage and damage.side == side:
        found = damage_finding(trace, side, name, damage)
    else:
        gap = change.distance if change and is_stored and math.isfinite(gap) else gap
        size = by_roughly(gap) if gap < 1e30 else "altogether"
        found = weight_finding(trace, side, name, f"{name} differs from the reference {size}")
    return [one.replace(code=Code.STORED_WEIGHT) for one in found] if is_stored else found


def _fine_tune(
    reference: Reference, side: SideName, faulty: set[str | None]
) -> tuple[list[Finding], set[str]]:
    """If the sides are a model and its fine-tune: the findings, and the weights that they cover."""
    sources, traces = reference.sources, reference.traces
    if training := sources.training:
        changes = sources.changes
        changed = sources.changed_side(min(changes, key=lambda n: math.prod(sources.shapes[n])))
        found = fine_tune_findings(traces, changed, changes, training, _tables(reference))
        return [finding for finding in found if finding.side == side], set(changes)
    # A saved trace whose weights are not at hand was replayed on the other side's. Modules that the
    # replay cleared, as it does those of a convention, are no sign of training.
    holders = {
        name: module
        for name in traces[side].manifest.weights
        if (module := holder(traces[side], name)) is not None and module in faulty
        if not sources.own(side, name) and not traces[side].is_translated
    }
    sketched = sketched_changes(traces["a"], traces["b"])
    changes = {name: change for name, change in sketched.items() if name in holders}
    if not (training := training_of(changes)):
        return [], set()
    *damaged, whole = fine_tune_findings(traces, "b", changes, training)
    recorded, theirs = (traces[s].manifest.weights for s in (side, other_side(side)))
    moved = {n for n in holders if n in theirs and may_differ(recorded[n], theirs[n])}
    moved = {n for n in moved if recorded[n].values and not recorded[n].buffer}
    innocent = {holders[name] for name in moved} - {finding.module for finding in damaged}
    return [*damaged, whole.replace(explains=tuple((side, m) for m in sorted(innocent)))], moved


def _tables(reference: Reference) -> set[str]:
    """The embeddings, and the heads, which have the shape of one."""
    shapes, modules = reference.sources.shapes, reference.skeleton.named_modules()
    lookups = {shapes.get(f"{name}.weight") for name, module in modules if is_lookup(module)}
    return {n for n, shape in shapes.items() if shape in lookups and block_of(n)[1] is None}


def _rounding(recorded: Sketch) -> float:
    return max(t.SAME_SKETCH, t.TWO_ROUNDINGS * unit_roundoff(recorded.dtype))
