"""Compile on a CPU as on a GPU, with no more warming up than that takes."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.v1.worker.cpu.model_runner import CPUModelRunner

from workbench.engines.vllm.standins.platform import pretend

_TOKENS = 8  # a first pass of one token would fix that size in the graph


def configure(config: Any) -> None:
    """`config` is vLLM's. There are no Triton kernels to build ahead."""
    config.kernel_config.enable_jit_warmup = False
    if not config.compilation_config.mode:  # nor wait for the compiler in a few helpers
        torch.compiler.set_stance("force_eager")


def install() -> None:
    pretend([moe_runner], is_cpu=False)  # an MoE is then one operation, which stays uncompiled
    CPUModelRunner.warming_up_model = lambda runner: runner._dummy_run(
        _TOKENS, skip_attn=True, is_profile=True
    )
