"""The collectives that pass tokens between data-parallel replicas."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _all_gatherv(group: Any, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
    """Of one tensor, or of each in a list."""
    if isinstance(input_, list):
        return [_all_gatherv(group, tensor, dim, sizes) for tensor in input_]
    pieces: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(pieces, input_.clone(), group=group.device_group)
    return torch.cat(pieces, dim)


def _reduce_scatterv(
    group: Any, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
) -> torch.Tensor:
    total = group.all_reduce(input_.clone(memory_format=torch.contiguous_format))
    pieces = total.split(sizes or input_.shape[dim] // group.world_size, dim)
    return pieces[group.rank_in_group].contiguous()


def install() -> None:
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
