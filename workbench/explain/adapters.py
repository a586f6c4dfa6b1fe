"""Explanations for a linear that an adapter adds to."""

from __future__ import annotations

from dataclasses import replace

import torch

from workbench.explain.patterns import Case, Explanation
from workbench.replay.replay import Replay
from workbench.trace.schema import Record
from workbench.trace.shards import cut


def adapters_part(replay: Replay, record: Record, case: Case) -> torch.Tensor | None:
    """Of the case's expected rows."""
    update = replay.reference.updates(replay.side).get(f"{record.module}.weight")
    if update is None or case.inputs is None or record.io != "out":
        return None
    part = update(case.inputs)
    return cut(part, replace(record.shard, axis=1)) if record.shard else part


def wrong_scale(case: Case, part: torch.Tensor | None) -> Explanation | None:
    if part is None or not bool(part.any()):
        return None
    if case.fits(case.expected - part):
        return Explanation(
            "arithmetic", "The adapter is ignored: the base alone reproduces it", ("adapter", 0)
        )
    extra = float((case.gap * part).sum() / part.square().sum())
    if case.fits(case.expected + extra * part):
        return Explanation(
            "arithmetic", f"The adapter's part enters times {1 + extra:.3g}", ("adapter", 1 + extra)
        )
    return None


def of_the_base(case: Case, part: torch.Tensor | None) -> Case:
    if part is None:
        return case
    return replace(case, actual=case.actual - part, expected=case.expected - part)
