"""A fingerprint keeps eleven numbers for each token of a tensor, in place of its values.

They are its norm, lowest and highest value, and eight fixed random projections. Projections are
linear, so their difference estimates the distance between two runs, and they add up across shards.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import nn

from workbench.trace.rows import row_blocks
from workbench.trace.schema import Shard
from workbench.trace.shards import cut

SEED = 2
PROJECTIONS = 8
TOP_LOGITS = 32
NORM, BOUNDS, PROJECTED = 0, slice(1, 3), slice(3, None)


@lru_cache(maxsize=64)
def fixed_noise(rows: int, columns: int, seed: int = 0) -> torch.Tensor:
    """`[rows, columns]` with mean 0 and variance 1, the same in every version of torch."""
    first = (seed * 7919 + 1) * 104729
    state = torch.arange(first, first + rows * columns, dtype=torch.int64)
    shifted = torch.empty_like(state)  # in place: a new worker is slow to touch fresh memory
    for multiplier in (0x45D9F3B, 0x119DE1F3, 0x2C1B3C6D):
        state ^= torch.bitwise_right_shift(state, 15, out=shifted)
        state.bitwise_and_(0xFFFFFFFF).mul_(multiplier).bitwise_and_(0xFFFFFFFF)
    return state.double().div_(2**32).sub_(0.5).mul_(math.sqrt(12)).float().reshape(rows, columns)


@lru_cache(maxsize=256)
def _directions(width: int, shard: Shard | None, device: torch.device) -> torch.Tensor:
    """`[projections, width]`: of a shard, its own columns of the whole tensor's."""
    whole = fixed_noise(width * (shard.count if shard else 1), PROJECTIONS, SEED)
    own = cut(whole, dataclasses.replace(shard, axis=0)) if shard else whole
    return own.T.contiguous().to(device)


def fingerprint(rows: torch.Tensor, shard: Shard | None = None) -> torch.Tensor:
    """`[tokens, features]` to `[tokens, 11]`, on the device that holds them."""
    rows = rows.float()
    directions = _directions(rows.shape[1], shard, rows.device)
    # A CPU is faster this way round, and autocast leaves a call with `out` alone.
    projected = torch.mm(directions, rows.t(), out=rows.new_empty(PROJECTIONS, rows.shape[0]))
    norm = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return torch.cat([norm, rows.amin(1, True), rows.amax(1, True), projected.t()], 1)


def estimated_error(
    value: torch.Tensor, reference: torch.Tensor, level: torch.Tensor | None = None
) -> torch.Tensor:
    """Relative error per row, from fingerprints. Eight projections give it to about a quarter.

    A difference along `level`, the projections of a constant row, is left out.
    """
    gaps = (value[:, PROJECTED] - reference[:, PROJECTED]).double()
    if level is not None:
        unit = nn.functional.normalize(level.double(), dim=0)
        gaps = gaps - (gaps @ unit)[:, None] * unit
    gap, size = (
        gaps.norm(dim=1) / math.sqrt(PROJECTIONS - (level is not None)),
        reference[:, NORM].double(),
    )
    error = torch.where(gap == 0, 0.0, gap / torch.where(size > 0, size, gap))
    return error.nan_to_num(math.inf, math.inf)


def combine(shards: Sequence[torch.Tensor]) -> torch.Tensor:
    """The whole tensor's fingerprint, from those of its shards."""
    parts = torch.stack(list(shards))
    sizes = (parts[..., 0].norm(dim=0), parts[..., 1].amin(0), parts[..., 2].amax(0))
    return torch.cat([torch.stack(sizes, -1), parts[..., PROJECTED].sum(0)], -1)


def top_logits(rows: torch.Tensor) -> torch.Tensor:
    """`[tokens, vocabulary]` to `[tokens, 2k + 1]`: the best logits, their ids, and logsumexp."""
    parts = []
    for block in row_blocks(rows, 2**21):
        block = block.float()
        best, ids = block.topk(min(TOP_LOGITS, rows.shape[1]))
        total = (block - best[:, :1]).exp_().sum(1, keepdim=True).log_() + best[:, :1]
        parts.append(torch.cat([best, ids.float(), total], 1))
    return torch.cat(parts)
