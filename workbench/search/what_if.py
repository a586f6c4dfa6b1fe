"""An emulation of how a GPU's size changes a quantised linear's sum. No GPU kernel runs.

Marlin cuts the weight into tiles and deals them out, down the inputs and then across the outputs,
in equal runs to the GPU's multiprocessors (SMs). Where a run ends in the middle of a column of
tiles, the partial sums must be added up afterwards, which older versions did in float16. More SMs,
or a smaller shard, mean more such additions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import torch

from workbench.checkpoint.arithmetic import without_autocast
from workbench.checkpoint.lazy import tiles
from workbench.explain.quantisation import recorded_inputs
from workbench.metrics.divergence import relative_error
from workbench.reference.model import Reference
from workbench.trace.reader import Trace

LABEL = "emulation: sums were split and rounded in torch; no GPU kernel ran"
_TILE = 128  # inputs and outputs, as Marlin uses for up to 16 rows
_ROWS = 32


@dataclass(frozen=True)
class Risk:
    module: str
    layer: int | None
    partial_sums: int  # the most that are added up for one output, on one rank
    error_fp16: float  # the worst token's, relative, with partial sums added in float16
    error_fp32: float
    peak: float  # the largest running total; past 65,504 it overflows
    source: str = LABEL


def split_sum(
    x: torch.Tensor, weight: torch.Tensor, columns: torch.Tensor, outputs: int, sms: int
) -> tuple[torch.Tensor, torch.Tensor, int, float]:
    """One rank's `[tokens, inputs] x [some outputs, inputs]`, reduced in 16 and in 32 bits.

    `columns` says where those outputs lie among the rank's `outputs`.
    """
    depth = math.ceil(x.shape[1] / _TILE)
    run = math.ceil(depth * math.ceil(outputs / _TILE) / sms)
    first_tile = columns // _TILE * depth
    pending, wide, narrow = (torch.zeros(len(x), len(weight)) for _ in range(3))
    pieces, peak = torch.zeros_like(columns), 0.0
    for k, (part, block) in enumerate(zip(x.split(_TILE, 1), weight.split(_TILE, 1))):
        pending += part @ block.T
        ends = ((first_tile + k + 1) % run == 0) | (k == depth - 1)
        wide += pending * ends
        narrow = torch.where(ends, (narrow + pending).half().float(), narrow)
        pending *= ~ends
        pieces += ends
        peak = max(peak, float(wide.abs().max()))
    return narrow, wide.half().float(), int(pieces.max()), peak


def _all_reduce(parts: list[torch.Tensor]) -> torch.Tensor:
    """Between ranks the sum is in float16, however the kernel reduces."""
    return reduce(torch.add, (part.half() for part in parts))


def _is_row_parallel(trace: Trace, module: str, linears: list[str]) -> bool:
    """In an attention or an MLP, the last projection is the one split along its inputs."""
    parent = trace.modules[module].parent
    return [name for name in linears if trace.modules[name].parent == parent][-1] == module


@without_autocast()
def layers_at_risk(reference: Reference, sms: int, tp: int) -> list[Risk]:
    trace = reference.traces["b"]
    linears = [name for name in trace.sites if reference.sources.packed("b", f"{name}.weight")]
    risks = []
    for module in linears:
        name, x = f"{module}.weight", recorded_inputs(trace, module, _ROWS)
        files = reference.sources.packed("b", name)
        if x is None or files is None:
            continue
        x, outputs = x.half().float(), math.prod(reference.sources.shapes[name]) // x.shape[1]
        by_rows = _is_row_parallel(trace, module, linears)
        local = outputs if by_rows else math.ceil(outputs / tp)
        exact: list[torch.Tensor] = []
        narrow: list[torch.Tensor] = []
        wide: list[torch.Tensor] = []
        pieces, peak = 0, 0.0
        for rows in tiles((outputs, x.shape[1])):
            weight = files.packed(name, rows).weight().half().float()
            columns = torch.arange(rows.start, rows.stop) % local
            shards = zip(*(t.chunk(tp if by_rows else 1, 1) for t in (x, weight)))
            ranks = [split_sum(part, block, columns, local, sms) for part, block in shards]
            exact.append(x.double() @ weight.double().T)
            narrow.append(_all_reduce([rank[0] for rank in ranks]))
            wide.append(_all_reduce([rank[1] for rank in ranks]))
            pieces = max(pieces, *(rank[2] for rank in ranks))
            peak = max(peak, *(rank[3] for rank in ranks))
        truth = torch.cat(exact, 1)
        errors = [
            float(relative_error(torch.cat(r, 1).double(), truth).max()) for r in (narrow, wide)
        ]
        risks.append(Risk(module, trace.modules[module].layer, pieces, errors[0], errors[1], peak))
    return sorted(risks, key=lambda risk: -risk.error_fp16)
