"""Emulate TF32 in a float32 run of the reference, on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_OPERANDS = {"linear": 2, "matmul": 2, "__matmul__": 2, "bmm": 2, "scaled_dot_product_attention": 3}
_DROPPED = 13  # of float32's 23 stored bits


def _rounded(x: torch.Tensor) -> torch.Tensor:
    if type(x) is not torch.Tensor or x.dtype != torch.float32:
        return x
    bits = x.contiguous().view(torch.int32) + (1 << _DROPPED - 1)
    return (bits & -(1 << _DROPPED)).view(torch.float32)


class Tf32(TorchFunctionMode):
    """Each product rounds its operands to 10 bits, and sums in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = _OPERANDS.get(func.__name__, 0)
        return func(*map(_rounded, args[:count]), *args[count:], **kwargs or {})
