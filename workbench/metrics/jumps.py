"""What divergence alone can say, for when there are no weights to replay on."""

from __future__ import annotations

import numpy as np

from workbench.base.text import percent
from workbench.metrics import tolerances as t
from workbench.metrics.align import row_width
from workbench.metrics.divergence import Divergence, diverge
from workbench.metrics.dtypes import is_fine
from workbench.metrics.findings import Finding, at_module
from workbench.metrics.observation import Observation
from workbench.metrics.question import has_own_model_code, is_lossy_by_choice
from workbench.trace.schema import PRIMARY, ROOT, Module, in_any_layer


def plain_bounds(u: float) -> tuple[float, float]:
    """For the median token and the worst: a divergence that needs no explaining."""
    return t.PLAIN_MEDIAN[is_fine(u)] * u, t.PLAIN_WORST[is_fine(u)] * u


def is_plain(divergence: Divergence, u: float) -> bool:
    median, worst = plain_bounds(u)
    return divergence.median <= median and divergence.worst <= worst


def within_rounding(seen: Observation) -> bool:
    """Whether the runs stay so close that there is no room for a fault."""
    return all(is_plain(divergence, seen.roundoff) for _, divergence in seen.matched)


def may_be_a_convention(seen: Observation) -> bool:
    """Whether a large difference has gone again by the logits. Only a replay can tell why."""
    logits = seen.divergences.get(ROOT)
    largest = max((divergence.median for _, divergence in seen.matched), default=0.0)
    if logits is None or not t.GROSS < largest < np.inf:
        return False
    return is_plain(logits, seen.roundoff) and largest > t.JUMP * logits.median


def _input_divergence(seen: Observation, name: str) -> Divergence | None:
    inputs = [
        [r for r in trace.records() if (r.module, r.io, r.slot) == (name, "in", PRIMARY)]
        for trace in (seen.a, seen.b)
    ]
    return diverge(seen.alignment, inputs[0], inputs[1])


def differ_in_code(seen: Observation) -> bool:
    """Then a module of one name may hold its values in another order, or another scale."""
    return has_own_model_code(seen.a) != has_own_model_code(seen.b)


def _undone(seen: Observation) -> set[str]:
    """The modules whose large difference is gone again by the end of their block, in some layer."""
    found = set()
    for module, divergence in seen.matched if differ_in_code(seen) else ():
        block = seen.divergences.get(f"{module.stack}.{module.layer}")
        if block and is_plain(block, seen.roundoff) and divergence.median > t.JUMP * block.median:
            found.add(in_any_layer(module.name))
    return found


def _is_alike_elsewhere(seen: Observation, name: str) -> bool:
    same = (d for m, d in seen.matched if in_any_layer(m.name) == in_any_layer(name))
    return any(is_plain(divergence, seen.roundoff) for divergence in same)


def _first_jump(
    seen: Observation, factor: float, least: float, statistic: str
) -> tuple[Module, Divergence, float] | None:
    before, undone = seen.roundoff, _undone(seen)
    for module, divergence in seen.matched:
        if in_any_layer(module.name) in undone:
            continue
        error = getattr(divergence, statistic)
        if error > max(factor * before, least):
            return module, divergence, max(factor * before, least)
        before = max(before, error)
    return None


def _located(seen: Observation, module: Module, errors: np.ndarray, bound: float) -> Finding:
    """The finding for a jump. One that is already in the module's input belongs to its caller."""
    name, arriving = module.name, _input_divergence(seen, module.name)
    caller = seen.b.sites[name][0].parent
    worst = float(np.nanmax(errors))
    if arriving and arriving.worst > worst / t.MARGIN and caller in seen.b.sites:
        name = caller
    token = seen.alignment.tokens[int(np.argmax(errors > bound))]
    what = f"is where the runs part: its worst token is {percent(worst)} off"
    if seen.estimated:  # the largest of many estimates is mostly their noise
        typical = percent(float(np.median(errors[errors > bound])))
        what = f"is where the runs part: its wrong tokens are about {typical} off"
    return at_module(seen.b, "b", name, "arithmetic", what).replace(
        prompt=token.prompt, position=token.position, phase=token.phase, error=worst
    )


def certain_jump(seen: Observation) -> list[Finding]:
    """A leaf whose inputs agree and whose outputs are far apart. A parent is never certain: an
    attention core can amplify rounding a thousandfold.
    """
    jump = _first_jump(seen, t.JUMP, t.PAST_FP32, "worst")
    if jump is None or is_lossy_by_choice(seen.a, seen.b) or not np.isfinite(jump[1].worst):
        return []
    module, divergence, bound = jump
    finding = _located(seen, module, divergence.errors, bound)
    certain = module.leaf and finding.module == module.name and _is_smooth(seen, module.name)
    certain &= not differ_in_code(seen) or _is_alike_elsewhere(seen, module.name)
    return [finding] if certain else []


def _is_smooth(seen: Observation, name: str) -> bool:
    """A narrow row can cancel to nothing, and a near tie can send a token to another expert."""
    records = [r for r in seen.b.records() if r.module == name]
    routed = any(not r.is_float and (r.io, r.slot) != ("in", PRIMARY) for r in records)
    return not routed and all(row_width(r) >= t.FEW_FEATURES for r in seen.b.sites[name])


def first_suspect(seen: Observation) -> Finding | None:
    """The first place to look: where the error first leaps above all before it."""
    least = plain_bounds(seen.roundoff)[0]
    jump = _first_jump(seen, t.MARGIN, least, "median") or _first_jump(
        seen, 2 * t.MARGIN, least, "worst"
    )
    return _located(seen, jump[0], jump[1].errors, jump[2]) if jump else None
