"""Float16 linears, and the memory of the KV cache. Both only save time."""

from __future__ import annotations

import mmap
from typing import Any
from unittest.mock import patch

import torch

_FEW_ROWS = 3  # up to here torch's own float16 product is as fast; at 160 rows it is 9 times slower
_TILE = 2**21  # elements of a weight that are upcast at once


@torch.library.custom_op("workbench::half_linear", mutates_args=())
def half_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """As on a GPU, the products are summed in float32 and the sum is rounded once.

    vLLM's CPU build multiplies with oneDNN too. On AMD it takes half the time of torch's default.
    """
    if x.shape[:-1].numel() <= _FEW_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    wide, rows = x.float().contiguous(), max(1, _TILE // weight.shape[1])
    result = x.new_empty((*x.shape[:-1], len(weight)))
    for start in range(0, len(weight), rows):
        tile = slice(start, start + rows)
        added = None if bias is None else bias.data[tile].float()
        result[..., tile] = torch.ops.mkldnn._linear_pointwise(
            wide, weight.data[tile].float(), added, "none", [], ""
        )
    return result


half_linear.register_fake(torch.nn.functional.linear)


def _untouched_zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The system zeroes each page when it is first used, and a few prompts use few of them."""
    pages = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype)


def install() -> None:
    from vllm.model_executor.layers import utils
    from vllm.v1.worker.gpu import attn_utils

    own_gemm, own_allocation = utils.cpu_unquantized_gemm, attn_utils.allocate_kv_cache

    def gemm(
        layer: torch.nn.Module,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> Any:
        if x.dtype == weight.dtype == torch.float16 and weight.ndim == 2 and weight.numel():
            return half_linear(x, weight, bias)
        return own_gemm(layer, x, weight, bias)

    def allocate(*args: object, **kwargs: object) -> Any:
        with patch.object(torch, "zeros", _untouched_zeros):
            return own_allocation(*args, **kwargs)

    attn_utils.allocate_kv_cache = allocate
    if torch.backends.mkldnn.is_available():
        utils.cpu_unquantized_gemm = gemm
