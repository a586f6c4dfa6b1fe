"""Did a side run with the reference's weights? Its trace's sketches answer, wherever it ran."""

from __future__ import annotations

import math

import torch

from workbench.checkpoint.experts import is_experts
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
from workbench.trace.sketch import Sketcher, sketch_parts


def gap_to_reference(reference: Reference, side: SideName, name: str, recorded: Sketch) -> float:
    weights, shape = reference.weights[side], reference.sources.shapes.get(name)
    if shape is None or not weights.has(name) or not hasattr(torch, recorded.dtype):
        return 0.0
    taken = reference.shared.sketch(name) if reference.shared and side == "b" else None
    gap, trace = distance(recorded, taken) if taken else math.inf, reference.traces[side]
    # A module that is kept in float32 may have been loaded in the side's own dtype first. And
    # float16 has more bits than bfloat16, so to pass through it is no loss.
    vias = [recorded.dtype, compute_dtype(trace), *["float16"] * (recorded.dtype == "bfloat16")]
    for via in dict.fromkeys(vias):
        if gap > t.SAME_SKETCH:
            gap = min(gap, distance(recorded, _sketch(reference, side, name, via, recorded.dtype)))
    return gap


def _sketch(reference: Reference, side: SideName, name: str, via: str, dtype: str) -> Sketch:
    """Of the weight, cast to `via` and then to `dtype`. One read serves the other side too."""
    source, known = reference.weights[side].source(name), reference.sketches
    if (source, name, via, dtype) not in known:
        shape, theirs = reference.sources.shapes[name], reference.traces[other_side(side)]
        other = theirs.manifest.weights.get(name)
        casts = {(via, dtype)} | ({(other.dtype,) * 2} if other and side == "a" else set())
        each = {cast: Sketcher(shape) for cast in casts if hasattr(torch, cast[0])}
        for rows in tiles(shape):
            part = reference.weights[side].read(name, rows)
            for (first, last), sketcher in each.items():
                sketcher.add(
                    part.to(getattr(torch, first)).to(getattr(torch, last)), rows.start or 0
                )
        known |= {(source, name, *cast): sketcher.sketch() for cast, sketcher in each.items()}
    return known[source, name, via, dtype]


def _is_only_cast(reference: Reference, side: SideName, name: str) -> bool:
    """Whether the side is held against the very file that it loaded, where the weight is dense."""
    files = reference.sources.files.get(side)
    is_own = files is reference.sources.own(side, name) is reference.weights[side].source(name)
    return files is not None and is_own and not files.is_packed(name)


def _has_one_folded_in(reference: Reference, side: SideName, name: str, recorded: Sketch) -> bool:
    """A norm that scales by 1 + w may add that 1 once, as it loads."""
    if len(recorded.shape) != 1:
        return False
    folded = (reference.weights[side].read(name) + 1).to(getattr(torch, recorded.dtype))
    return distance(recorded, sketch_parts([folded], recorded.shape)) <= _rounding(recorded)


def wrong_weights(reference: Reference, side: SideName, faulty: set[str | None]) -> list[Finding]:
    """The weights of faulty modules are read, and those that the two sides may disagree on. Between
    two dtypes a small difference looks like the cast, and the replay shows none in a row of an
    embedding, or in an expert, that no token reached. So those are read too.
    """
    trace = reference.traces[side]
    other = reference.traces[other_side(side)].manifest.weights
    tables = _tables(reference)
    findings, settled = _fine_tune(reference, side, faulty, tables)
    for name, recorded in trace.manifest.weights.items():
        at_fault = holder(trace, name) in faulty
        if name in settled and not (at_fault and reference.sources.training):
            continue
        change = reference.sources.changes.get(name)
        is_changed = change is not None and change.is_past_rounding
        is_cast = name in reference.sources.shapes and _is_only_cast(reference, side, name)
        is_open = name not in other or may_differ(recorded, other[name])
        if is_cast and (name in tables or is_experts(name.rpartition(".")[0])):
            is_open = is_open or recorded.dtype != other[name].dtype
        if not (at_fault or is_changed or is_open):
            continue
        if trace.is_translated and not at_fault:
            continue  # a port may fold one weight into another
        if recorded.shape != reference.sources.shapes.get(name) and not at_fault:
            continue  # padded or laid out otherwise, and judged by what it computes
        gap = gap_to_reference(reference, side, name, recorded)
        # A weight that came by another way is off by a rounding, which is no fault by itself.
        usual = t.SAME_SKETCH if at_fault or is_changed or is_cast else _rounding(recorded)
        lent = t.TWO_ROUNDINGS * reference.lent_roundoff(side)
        if gap > max(usual, lent):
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
    reference: Reference, side: SideName, faulty: set[str | None], tables: set[str]
) -> tuple[list[Finding], set[str]]:
    """If the sides are a model and its fine-tune: the findings, and the weights that they cover."""
    sources, traces = reference.sources, reference.traces
    if training := sources.training:
        changes = sources.changes
        changed = sources.changed_side(min(changes, key=lambda n: math.prod(sources.shapes[n])))
        found = fine_tune_findings(traces, changed, changes, training, tables)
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
