"""Explanations for a row-parallel linear, whose output is the sum of one part from each rank."""

from __future__ import annotations

import torch

from workbench.explain.patterns import Case, Explanation
from workbench.replay.replay import Replay
from workbench.trace.schema import PRIMARY, Record


def wrong_reduction(replay: Replay, record: Record, case: Case) -> Explanation | None:
    given = replay.trace.find((record.step, record.module, record.call, "in", PRIMARY))
    shards = {r.shard.index: r for r in reversed(given) if r.shard}
    if case.inputs is None or len(shards) < 2:
        return None
    lazy, bias = replay.model(torch.float32), 0 if case.bias is None else case.bias
    owner = torch.arange(case.inputs.shape[1]) * len(shards) // case.inputs.shape[1]
    parts = {}
    for index, holder in shards.items():
        inputs = (case.inputs * (owner == index)).float().to(lazy.device)
        parts[holder.rank] = lazy.linear(record.module, inputs).cpu().double() - bias
    total = torch.stack(list(parts.values())).sum(0)
    if record.rank in parts and case.fits(parts[record.rank] + bias):
        return Explanation(
            "sharding",
            "The all-reduce is missing: a rank keeps only its own part",
            ("all_reduce", 0),
        )
    if any(case.fits(len(parts) * total + copies * bias) for copies in (1, len(parts))):
        return Explanation(
            "sharding",
            f"It gives {len(parts)} times the sum: the all-reduce ran twice",
            ("all_reduce", 2),
        )
    for rank, part in sorted(parts.items()):
        extra = float((case.gap * part).sum() / part.square().sum())
        if case.fits(case.expected + extra * part):
            sentence = f"Rank {rank}'s part enters the sum times {round(1 + extra, 3) + 0:g}"
            return Explanation("sharding", sentence, ("rank_factor", 1 + extra), rank)
    return None
