"""One module up close: its error by channel and head, the spread of its values, and its ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from workbench.metrics.align import as_rows
from workbench.metrics.breakdown import Breakdown, Errors, break_down
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import SideName
from workbench.metrics.heads import Heads, first_tensors, heads_of
from workbench.metrics.observation import Observation
from workbench.metrics.ranges import Extent
from workbench.trace.reader import Trace
from workbench.trace.schema import Record
from workbench.trace.shards import cut
from workbench.views.comparison import Comparison


@dataclass(frozen=True)
class Detail:
    output: Breakdown | None  # None: the sides did not both keep its values
    heads: Heads | None
    by_head: Errors | None  # `[aligned tokens, heads]`


@dataclass(frozen=True)
class Rank:
    side: SideName
    rank: int
    holds: str
    extent: Extent
    error: float  # against the other side's same piece; NaN if they can't be lined up


def _records(trace: Trace, module: str) -> list[Record]:
    return [record for record in first_tensors(trace, module) if record.is_float]


def detail(comparison: Comparison, module: str, call: int = 0) -> Detail:
    seen = comparison.seen
    heads = heads_of(seen.b, module, comparison.probe)
    in_output = heads is not None and (heads.module, heads.io) == (module, "out")
    output = inner = break_down(seen, module, "out", heads if in_output else None, call)
    if heads and not in_output:
        inner = break_down(seen, heads.module, heads.io, heads, call)
    return Detail(output, heads, inner.heads if inner else None)


def ranks(seen: Observation, module: str) -> list[Rank]:
    found = []
    for side, trace in seen.traces.items():
        other = seen.b if side == "a" else seen.a
        each = [r for first in _records(trace, module) for r in trace.find(first.key)]
        for rank in sorted({record.rank for record in each}):
            own = [record for record in each if record.rank == rank]
            shard = own[0].shard
            holds = f"shard {shard.index + 1} of {shard.count}" if shard else "the whole output"
            if own[0].form == "fingerprint" and len(own) == len(each) and trace.manifest.ranks > 1:
                holds = "the output of all ranks, joined"
            extent = sum(map(seen.ranges[side].of, own), Extent())
            errors = [_piece_error(trace, other, record) for record in own] if side == "b" else []
            error = max((e for e in errors if not math.isnan(e)), default=math.nan)
            found.append(Rank(side, rank, holds, extent, error))
    return found


def _piece_error(trace: Trace, other: Trace, record: Record) -> float:
    counterparts = other.find(record.key)
    if not counterparts or trace.manifest.steps != other.manifest.steps:
        return math.nan
    if {record.form, counterparts[0].form} != {"values"} or record.window != counterparts[0].window:
        return math.nan
    ours, theirs = trace.read(record), other.whole(counterparts[0])
    if record.shard and theirs.ndim == ours.ndim:
        theirs = cut(theirs, record.shard)
    if theirs.shape != ours.shape:
        return math.nan
    errors = relative_error(as_rows(ours, record), as_rows(theirs, record))
    rows = trace.rows(record)
    return float((errors.masked_fill(torch.tensor(rows.padding), 0) if rows else errors).max())
