"""Whether a declared quantisation differs from its original by no more than its format costs."""

from __future__ import annotations

import torch

from workbench.base.text import number, percent
from workbench.crosschecks.folds import dense_counterpart, uncancelled, unfolded_biases
from workbench.formats.kv_cache import KvCache
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Code, Finding, SideName, at_module, other_side
from workbench.metrics.weights import holder, weight_finding
from workbench.reference.model import Reference
from workbench.reference.rounded import misfit
from workbench.reference.sources import Sources
from workbench.replay.module_errors import typical_errors
from workbench.replay.pinning import Pinning
from workbench.replay.side import Judged
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, is_within


def _no_rounding(trace: Trace, side: SideName, module: str, why: str) -> Finding:
    what = "has quantised weights that are no rounding of the other side's"
    finding = at_module(trace, side, module, "quantization", what, why)
    return finding.replace(code=Code.NO_ROUNDING, pattern=(Code.NO_ROUNDING.value,))


def quantised_side(sources: Sources) -> SideName:
    return "b" if any(sources.packed("b", name) for name in sources.requantised) else "a"


def unfaithful_weights(reference: Reference) -> list[Finding]:
    """Each side may compute exactly what its weights say, and the weights still be no rounding of
    the other side's.
    """
    sources, found = reference.sources, []
    counterpart = dense_counterpart(reference, quantised_side(sources))
    trace, other = reference.traces[counterpart.side], other_side(counterpart.side).upper()
    wrong = uncancelled(reference, counterpart) if sources.changed or counterpart.folded else []
    for name in sources.requantised:
        side = (
            counterpart.side
            if sources.packed(counterpart.side, name)
            else other_side(counterpart.side)
        )
        module = holder(reference.traces[side], name)
        # With no dense weight changed, factors that do not cancel were no fold to begin with.
        refuted = not sources.changed and any(is_within(name, span.span) for span in wrong)
        factors = None if refuted else counterpart.folded.get(name)
        why = (
            misfit(sources, counterpart.side, name, factors)
            if factors
            else reference.misfit(counterpart.side, name)
        )
        if module is not None and why:
            found.append(_no_rounding(reference.traces[side], side, module, why))
    for name in unfolded_biases(counterpart):
        found += weight_finding(
            trace, counterpart.side, name, f"{name} is not {other}'s, with the factors of its rows"
        )
    for span in wrong:
        if not sources.changed and any(is_within(str(f.module), span.span) for f in found):
            continue
        module = holder(trace, f"{span.module}.weight") or ROOT
        size = f"{span.span} is {percent(span.error)} off before any rounding"
        if span.dense:
            why = f"{span.dense} differs from {other}'s, and nothing undoes that: {size}"
            found.append(
                at_module(trace, counterpart.side, module, "weights", "has wrong weights", why)
            )
        else:
            why = f"They differ by factors for each channel that do not cancel, so {size}"
            found.append(_no_rounding(trace, counterpart.side, module, why))
    return found


def unsuited_input_scales(reference: Reference, side: SideName) -> list[Finding]:
    """The kernel is faithful to a static input scale that is far too small, or too large."""
    found = []
    for module, fit in reference.fits(side).items():
        limit, error = fit.reading.inputs and fit.reading.inputs.limit, fit.noise[0]
        if limit and fit.reach and error > t.COLLAPSE_ERROR:
            name, how = "inputs_too_coarse", "are rounded far too coarsely"
            if fit.clipped > error / 2:
                name, how = "inputs_saturated", "saturate"
            what = f"is {percent(error)} off for the typical token, because its inputs {how}"
            why = (
                f"They reach {number(fit.reach)}, and the checkpoint's input scale covers "
                f"{number(limit)}"
            )
            finding = at_module(reference.traces[side], side, module, "quantization", what, why)
            found.append(finding.replace(pattern=(name, limit)))
    return found


def cache_cost(judged: Judged) -> dict[str, float]:
    """For each parent module: the median token's error against a reference with an exact cache."""
    replay, modules = judged.replay.with_cache(None), judged.replay.trace.modules
    parents = {
        name for name, own in judged.errors.items() if not (modules[name].leaf or own.faulty)
    }
    lazy, cost = replay.model(torch.float32, replay.quick_attention), dict[str, float]()
    for unit in replay.units():
        names = [name for name in replay.blocks.members(unit) if name in parents]
        replay.run(lazy, Pinning(names, replay.measure.add))
        measured = replay.measure.take()
        for name in names:
            errors = typical_errors(m for m in measured if m.record.owner == name)
            cost |= {name: max(errors.values())} if errors else {}
    return {name: cost[name] for name in replay.trace.sites if name in cost}


def unfaithful_cache(
    trace: Trace, side: SideName, cache: KvCache, cost: dict[str, float]
) -> list[Finding]:
    """The attentions that a quantised cache moves by far more than its format's own rounding, as
    when values saturate, or a large bias takes all the precision.
    """
    name, u = cache.name, cache.roundoff
    why = f"The format rounds by {percent(u)} at most, so these keys or values do not suit it"
    what = f"off for the typical token, through its {name} KV cache"
    return [
        at_module(trace, side, module, "quantization", f"is {percent(error)} {what}", why)
        for module, error in cost.items()
        if error > t.MARGIN * u
    ]
