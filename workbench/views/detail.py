"""One module up close: its error by channel or head, the spread of its values, and its ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from workbench.checkpoint.architecture import dimension
from workbench.metrics.align import as_rows, row_width
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import SideName
from workbench.metrics.observation import Observation
from workbench.metrics.ranges import Extent
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, Record
from workbench.trace.shards import cut

EXPONENTS = np.arange(-150, 129)  # of two: every bfloat16 and float32 falls in one of these bins
_BY_HEAD = {"q_proj": "heads", "k_proj": "kv_heads", "v_proj": "kv_heads"}


@dataclass(frozen=True)
class Detail:
    unit: str  # "channel" or "head"
    errors: np.ndarray  # relative L2 of each unit, over its finite values
    nonfinite: np.ndarray  # whether each unit holds an inf or NaN
    counts: dict[SideName, np.ndarray]  # how many nonzero values lie in each of EXPONENTS


@dataclass(frozen=True)
class Rank:
    side: SideName
    rank: int
    holds: str
    extent: Extent
    error: float  # against the other side's same piece; NaN if they can't be lined up


def _records(trace: Trace, module: str, io: str = "out") -> list[Record]:
    keys = ((step.index, module, 0, io, PRIMARY) for step in trace.manifest.steps)
    return [r for key in keys for r in trace.find(key)[:1] if r.is_float]


def _paired(seen: Observation, module: str, io: str = "out") -> tuple[torch.Tensor, torch.Tensor]:
    """`[3, channels]` sums (of the squared gap, A squared, and non-finite values), and
    `[2, EXPONENTS]` counts of A's and B's values.
    """
    in_a, in_b = (
        [r for r in _records(trace, module, io) if r.stream and r.form == "values"]
        for trace in (seen.a, seen.b)
    )
    width = row_width(in_b[0]) if in_a and in_b and row_width(in_a[0]) == row_width(in_b[0]) else 0
    sums, counts = torch.zeros(3, width).double(), torch.zeros(2, len(EXPONENTS)).long()
    in_a, in_b = ([r for r in records if row_width(r) == width] for records in (in_a, in_b))
    for _, rows_a, rows_b in seen.alignment.paired(in_a, in_b) if width else ():
        a, b = rows_a.double(), rows_b.double()
        finite = a.isfinite() & b.isfinite()
        squares = [x.where(finite, 0).square().sum(0) for x in (b - a, a)]
        sums += torch.stack([*squares, (~finite).sum(0)])
        for side, values in enumerate((a, b)):
            powers = values[values.isfinite() & (values != 0)].abs().log2().floor().long()
            bins = (powers - int(EXPONENTS[0])).clamp(0, len(EXPONENTS) - 1)
            counts[side] += bins.bincount(minlength=len(EXPONENTS))
    return sums, counts


def _head_sums(seen: Observation, module: str, own: torch.Tensor) -> torch.Tensor | None:
    """An attention's heads are still apart at the input of its last projection."""
    last, config = module.rpartition(".")[2].lower(), seen.b.manifest.model.config
    heads = dimension(config, _BY_HEAD.get(last, "heads"))
    if last.endswith(("attn", "attention")):
        linears = [n for n, m in seen.b.modules.items() if m.parent == module and _projects(m.type)]
        inner = [name for name in seen.b.sites if name in linears]
        if not inner:
            return None
        own = _paired(seen, inner[-1], "in")[0]
    elif last not in _BY_HEAD:
        return None
    if not heads or not own.shape[1] or own.shape[1] % heads:
        return None
    return own.view(3, heads, -1).sum(-1)


def _projects(kind: str) -> bool:
    return "Linear" in kind or kind == "Conv1D"


def detail(seen: Observation, module: str) -> Detail:
    channels, counts = _paired(seen, module)
    heads = _head_sums(seen, module, channels)
    gap, size, bad = channels if heads is None else heads
    errors = torch.where(gap == 0, 0.0, gap / torch.where(size > 0, size, gap)).sqrt()
    return Detail(
        "channel" if heads is None else "head",
        errors.numpy(),
        (bad > 0).numpy(),
        {"a": counts[0].numpy(), "b": counts[1].numpy()},
    )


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
    twins = other.find(record.key)
    if not twins or trace.manifest.steps != other.manifest.steps:
        return math.nan
    if {record.form, twins[0].form} != {"values"} or record.window != twins[0].window:
        return math.nan
    ours, theirs = trace.read(record), other.whole(twins[0])
    if record.shard and theirs.ndim == ours.ndim:
        theirs = cut(theirs, record.shard)
    if theirs.shape != ours.shape:
        return math.nan
    errors = relative_error(as_rows(ours, record), as_rows(theirs, record))
    rows = trace.rows(record)
    return float((errors.masked_fill(torch.tensor(rows.padding), 0) if rows else errors).max())
