"""Emulate a float32 run whose products round their operands, as under TF32 and in ggml."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.metrics.dtypes import operand_roundoff, sum_error, unit_roundoff
from workbench.trace.reader import Trace

_OPERANDS = {"linear": 2, "matmul": 2, "__matmul__": 2, "bmm": 2, "scaled_dot_product_attention": 3}


class NarrowOperands(TorchFunctionMode):
    """Each product rounds its operands as a side's do. A sum in 16 bits gets noise of its size."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace, self._draws, roundoff = trace, torch.Generator(), operand_roundoff(trace)
        self._dropped = round(math.log2(roundoff / unit_roundoff("float32")))  # bits

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        if type(x) is not torch.Tensor or x.dtype != torch.float32:
            return x
        bits = x.contiguous().view(torch.int32) + (1 << self._dropped - 1)
        return (bits & -(1 << self._dropped)).view(torch.float32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = _OPERANDS.get(func.__name__, 0)
        result = func(*map(self._rounded, args[:count]), *args[count:], **kwargs or {})
        if func.__name__ == "linear" and (error := sum_error(self._trace, args[0].shape[-1])):
            noise = torch.randn(result.shape, generator=self._draws).to(result)
            return result * (1 + error * noise)
        return result


def narrow_operands(trace: Trace) -> AbstractContextManager[object]:
    return NarrowOperands(trace) if operand_roundoff(trace) else nullcontext()
