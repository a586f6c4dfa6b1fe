"""An adapter against its merge. Each side is replayed on its own weights, and here those are held
against each other: base plus update on one side is the merged weight on the other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from workbench.base.text import percent
from workbench.checkpoint.wrapped import WrappedWeights
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import is_fine, narrowest_dtype, roundoff, unit_roundoff
from workbench.metrics.findings import SIDES, Finding, Pattern, SideName
from workbench.metrics.weights import weight_finding
from workbench.reference.errors import NoReferenceError
from workbench.reference.model import Reference


@dataclass(frozen=True)
class _Weight:
    """On the host."""

    merged: torch.Tensor
    base: torch.Tensor | None  # None: no adapter adds to it here

    @property
    def stored(self) -> torch.Tensor:
        return self.merged if self.base is None else self.base


def _weight(reference: Reference, side: SideName, name: str) -> _Weight:
    source = reference.sources.own(side, name)
    if source is None or reference.hides_adapter(side, name):
        raise NoReferenceError(f"{side.upper()}'s {name} is not at hand, with its adapter")
    live = source if isinstance(source, WrappedWeights) and name in source.adapted else None
    base = live.base(name) if live else None
    if source.is_packed(name) or (live and base is None):
        raise NoReferenceError("a merge cannot be checked on quantised weights")
    weight, update = source.read(name).cpu().float(), reference.updates(side).get(name)
    if update is not None:
        added = update.weight()
        return _Weight(weight + (added.T if name in source.transposed else added), weight)
    return _Weight(weight, None if base is None else base.cpu().float())


def _excess(gap: torch.Tensor, update: torch.Tensor) -> float:
    return float((gap * update).sum() / update.square().sum())


def _mismatch(a: _Weight, b: _Weight, least_u: float) -> tuple[str, Pattern] | None:
    """The words complete "Its weight ...", of B."""
    if a.merged.shape != b.merged.shape:
        return "has another shape than A's", ()
    dtype = max((narrowest_dtype([x.stored]) for x in (a, b)), key=unit_roundoff)
    u = max(unit_roundoff(dtype), least_u)
    allowed = (t.FLOOR_FP32 if is_fine(u) else t.FEW_ROUNDINGS) * u * float(a.merged.norm())
    size = float((b.merged - a.merged).norm())
    adapted, plain = (a, b) if a.base is not None else (b, a)
    update = adapted.merged - adapted.stored
    if bool(update.any()) and size < math.inf:
        # An update can be smaller than the rounding of the whole weight, and still show along its
        # own direction. Rounding a merge loses some of it, so both readings have to miss.
        rounded = adapted.merged.to(getattr(torch, dtype)).float()
        gaps = [plain.merged - x for x in (adapted.merged, rounded)]
        excess = min((_excess(gap, update) for gap in gaps), key=abs)
        chance = t.MERGE_CHANCE * allowed / float(update.norm()) / math.sqrt(update.numel())
        is_wrong = size > allowed or abs(excess) > max(t.MERGE_EXCESS, chance)
        rest = float((gaps[0] - excess * update).norm())
        if is_wrong and rest <= max(allowed, t.LEFT_OVER * size):
            times = 1 + max((_excess(gap, update) for gap in gaps), key=abs)
            return _times(times, adapted is a), ("adapter", times)
    if not size <= allowed:
        return f"is {percent(size / float(a.merged.norm()))} from A's, with the adapter merged", ()
    return None


def _times(times: float, is_merge: bool) -> str:
    how = f"holds the adapter's update times {times:.2g}"
    for whole, words in ((0, "lacks the adapter's update"), (2, "has the adapter merged twice")):
        how = words if abs(times - whole) < t.MERGE_EXCESS / 2 else how
    return how if is_merge else f"differs from A's, which {how}"


def wrong_merges(reference: Reference) -> list[Finding]:
    traces, found = reference.traces, []
    tf32 = [roundoff(x) for x in traces.values() if x.manifest.effective.get("tf32") == "on"]
    for name in (name for name in reference.sources.shapes if name in reference.sources.apart):
        a, b = (_weight(reference, side, name) for side in SIDES)
        if mismatch := _mismatch(a, b, min(tf32, default=0.0)):
            why, pattern = mismatch
            found += weight_finding(traces["b"], "b", name, f"{name} {why}", pattern)
    return found
