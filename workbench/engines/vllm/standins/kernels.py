"""Kernel classes for the formats that vLLM runs only on a GPU, or on a CPU with AMX.

Each takes the tensors that vLLM's loader prepared for a real kernel. Its name begins with
`StandIn`, and goes into the trace.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

_Answer = tuple[bool, "str | None"]


class StandInW8A16LinearKernel(linear.CPUWNA16LinearKernel):  # type: ignore[misc]
    """vLLM's 4-bit CPU kernel, with 8-bit codes in the same layout."""

    @classmethod
    def can_implement(cls, c: Any) -> _Answer:
        if c.weight_type not in (scalar_types.uint8, scalar_types.uint8b128):
            return False, "takes only 8-bit weights"
        return super().can_implement(dataclasses.replace(c, weight_type=scalar_types.uint4))

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        words, scales, zeros, *_ = self._get_weight_params(layer)
        out = x.new_empty((len(x), scales.shape[1]))
        torch.ops._C.cpu_gemm_wna16(x, words, out, scales, zeros, bias, 4, layer.isa_hint)
        return out


class StandInNvFp4W4A16LinearKernel(linear.EmulationNvFp4LinearKernel):  # type: ignore[misc]
    """vLLM's emulation of NVFP4 without its rounding of the inputs, in Marlin's place."""

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        stored = (layer.weight.data, layer.weight_scale.data, layer.weight_global_scale)
        return functional.linear(x, dequantize_to_dtype(*stored, x.dtype, swizzle=False), bias)


def install() -> None:
    cpu = PlatformEnum.CPU
    linear.register_linear_kernel(StandInW8A16LinearKernel, cpu, "mp")
    linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, cpu, "nvfp4")
    linear.MarlinNvFp4LinearKernel = StandInNvFp4W4A16LinearKernel  # it is chosen by this name
    on_cuda = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]
    (triton,) = (kernel for kernel in on_cuda if kernel.__name__.startswith("Triton"))
    triton.is_supported = staticmethod(lambda capability=None: (True, None))
    linear._POSSIBLE_FP8_BLOCK_KERNELS[cpu] = [triton]
