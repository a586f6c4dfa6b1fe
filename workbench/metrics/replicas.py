"""Check the ranks' copies of each replicated tensor against one another."""

from __future__ import annotations

from workbench.base.text import percent
from workbench.metrics.findings import Finding, SideName, at_row
from workbench.metrics.repeats import is_past_rounding, row_differences
from workbench.trace.reader import Trace
from workbench.trace.schema import Record, Shard


def replica_splits(trace: Trace, side: SideName) -> list[Finding]:
    """Where copies first differ at all, and where they first differ by more than rounding."""
    splits: list[Finding] = []
    compared = set()
    for record in trace.records() if trace.manifest.ranks > 1 else []:
        holders: dict[Shard | None, Record] = {}
        for copy in trace.find(record.key):
            first = holders.setdefault(copy.shard, copy)
            pair = (first.rank, first.data, copy.rank, copy.data)
            if copy is first or copy.shape != first.shape or pair in compared:
                continue
            compared.add(pair)
            errors = row_differences(trace, first, copy)
            if bool(errors.any()):
                worst = float(errors.max())
                what = f"gives rank {copy.rank} a value {percent(worst)} off rank {first.rank}'s"
                split = at_row(trace, side, copy, int(errors.argmax()), "sharding", what)
                split = split.replace(error=worst, why="The two should hold the same copy")
                if is_past_rounding(trace, split):
                    return [*splits, split]
                splits = splits or [split]
    return splits
