"""Put the ranks' pieces of a tensor together, and cut one rank's piece out again."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from workbench.trace.schema import Shard


def join(pieces: Sequence[torch.Tensor], shard: Shard) -> torch.Tensor:
    """`pieces` are in order of their index. A fused tensor's parts are joined one by one."""
    sizes = list(shard.segments) or [pieces[0].shape[shard.axis]]
    parts = zip(*(piece.split(sizes, shard.axis) for piece in pieces))
    return torch.cat([piece for part in parts for piece in part], shard.axis)


def cut(whole: torch.Tensor, shard: Shard) -> torch.Tensor:
    """The inverse of `join`, for the piece that `shard` describes."""
    sizes = [size * shard.count for size in shard.segments] or [whole.shape[shard.axis]]
    parts = whole.split(sizes, shard.axis)
    return torch.cat([p.chunk(shard.count, shard.axis)[shard.index] for p in parts], shard.axis)
