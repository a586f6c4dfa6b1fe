"""Harm with no faulty module: every module is right for its dtype, and the dtype is too coarse."""

from __future__ import annotations

from collections.abc import Mapping

from workbench.base.text import number, percent
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import compute_dtype, limits
from workbench.metrics.findings import Finding, SideName, at_module
from workbench.metrics.observation import Observation
from workbench.replay.results import ModuleResult


def costliest_first(seen: Observation, added: Mapping[str, ModuleResult]) -> list[str]:
    """Modules by how much their rounding may cost: a head that explains the harm, then by error."""
    harm = seen.harm.kl if seen.harm else 0.0

    def cost(name: str) -> tuple[bool, float]:
        local = added[name].local_kl or 0.0
        return (local >= min(harm / t.CLEARLY, t.COLLAPSE_KL) > 0, added[name].typical)

    return sorted(added, key=cost, reverse=True)


def lost_precision(
    seen: Observation, side: SideName, added: Mapping[str, ModuleResult]
) -> list[Finding]:
    trace, dtype = seen.traces[side], compute_dtype(seen.traces[side])
    if not added or seen.harm is None:
        return []
    head = max(added, key=lambda name: added[name].local_kl or 0.0)
    local = added[head].local_kl or 0.0
    if local >= seen.harm.kl / t.CLEARLY:
        size = seen.ranges[side].site(head).max_abs
        what = f"costs a KL of {number(local)} by rounding alone, with no module wrong for {dtype}"
        step = number(_spacing(size, dtype))
        why = f"Its logits reach {number(size)}, where {dtype} steps by {step}"
        return [at_module(trace, side, head, "precision", what, why)]
    worst = max(a.typical for a in added.values())
    name = next(name for name, a in added.items() if a.typical >= worst / t.CLEARLY)
    what = (
        f"is the first to lose much by rounding, {percent(added[name].typical)} of a typical token"
    )
    why = f"No module is wrong for its dtype: {dtype} is too coarse for this model"
    return [at_module(trace, side, name, "precision", what, why)]


def _spacing(value: float, dtype: str) -> float:
    """The distance between neighbouring numbers of `dtype` near `value`."""
    return float(limits(dtype).eps * 2 ** max(int(value).bit_length() - 1, 0))
