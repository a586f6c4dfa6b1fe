"""Whether a declared quantisation differs from its original by no more than its format costs."""

from __future__ import annotations

import math

import torch

from workbench.base.text import dtype_name, percent
from workbench.checkpoint.lazy import tiles
from workbench.formats.interface import ALL
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import Finding, SideName, at_module, other_side
from workbench.metrics.weights import holder
from workbench.replay.pinning import Pair, declared_kv_dtype
from workbench.replay.reference import Reference
from workbench.replay.replay import Replay
from workbench.replay.sources import Sources
from workbench.trace.reader import Trace


def unfaithful_weights(reference: Reference) -> list[Finding]:
    """Each side may compute exactly what its weights say, and the weights still be no rounding of
    the other side's.
    """
    found = []
    for name in filter(reference.sources.is_requantised, reference.sources.shapes):
        side: SideName = "b" if reference.sources.packed("b", name) else "a"
        module, why = holder(reference.traces[side], name), misfit(reference.sources, side, name)
        if module is not None and why:
            what = "has quantised weights that are no rounding of the other side's"
            found.append(at_module(reference.traces[side], side, module, "quantization", what, why))
    return found


def misfit(sources: Sources, side: SideName, name: str) -> str | None:
    files, other = sources.packed(side, name), other_side(side)
    also_packed, dense = sources.packed(other, name), sources.own(other, name)
    assert files is not None and dense is not None
    turned = name in files.transposed
    for rows in [ALL] if turned else tiles(sources.shapes[name]):
        tile, original = files.packed(name, rows), dense.read(name, rows).cpu().float()
        weight, steps, original = (
            tile.weight(),
            tile.steps().abs(),
            original.T if turned else original,
        )
        if weight.shape != original.shape:
            return "The two differ in shape"
        if also_packed:
            steps = steps.hypot(also_packed.packed(name, rows).steps())
        gap = weight - original
        errors, rounding = gap.norm(dim=1), steps.norm(dim=1) / math.sqrt(12)
        size = original.norm()
        along = (gap * original).sum().abs() / size.square()  # of a wrong factor in the scales
        fits = (
            errors.norm() <= t.QUANTISED_WEIGHT * rounding.norm()
            and bool((errors <= t.QUANTISED_CHANNEL * rounding.clamp(min=rounding.median())).all())
            and gap.mean().abs() <= t.QUANTISED_SHIFT * steps.mean()
            and not along > rounding.norm() / size
        )
        if not fits:
            apart, usual = (percent(float(x.norm() / size)) for x in (errors, rounding))
            return f"They are {apart} apart, where rounding to this format gives about {usual}"
    return None


def cache_cost(replay: Replay) -> dict[str, float]:
    """For each parent module: the median token's error against a reference with an exact cache."""
    trace = replay.trace
    errors: dict[str, dict[object, list[torch.Tensor]]] = {}

    def note(pairs: list[Pair]) -> None:
        for m in replay.measure.floats(pairs):
            if m.raw is not None and len(m.raw):
                places = errors.setdefault(str(m.record.owner), {})
                places.setdefault(m.record.key[1:], []).append(m.raw)

    parents = [name for name in replay.judgements if not trace.modules[name].leaf]
    replay.run(replay.model(torch.float32, replay.quick_attention), note, parents, exact_cache=True)
    return {
        module: max(float(torch.cat(parts).median()) for parts in places.values())
        for module, places in errors.items()
        if not replay.judgements[module].faulty
    }


def unfaithful_cache(trace: Trace, side: SideName, cost: dict[str, float]) -> list[Finding]:
    """The attentions that a quantised cache moves by far more than its format's own rounding, as
    when values saturate, or a large bias takes all the precision.
    """
    name = dtype_name(declared_kv_dtype(trace))
    u = unit_roundoff(name)
    why = f"The format rounds by {percent(u)} at most, so these keys or values do not suit it"
    what = f"off for the typical token, through its {name} KV cache"
    return [
        at_module(trace, side, module, "quantization", f"is {percent(error)} {what}", why)
        for module, error in cost.items()
        if error > t.MARGIN * u
    ]
