"""What lets vLLM's CUDA wheel run on a machine with no GPU.

Its loader, models, scheduler, model runner and collectives are its own. So are its Triton kernels,
which an interpreter runs. Its compiled operations get stand-ins in torch, which say nothing about
the CUDA kernels, and share no code with `workbench.formats`, which judges what they compute. Every
result carries `LABEL`.
"""

from __future__ import annotations

import multiprocessing
from multiprocessing.context import BaseContext

import torch

from workbench.base.forking import release_openmp_threads

LABEL = (
    "stand-ins: vLLM ran on a CPU, with its Triton kernels under an interpreter, torch code for "
    "its CUDA kernels, and no CUDA graphs"
)
# To be set before vLLM or Triton is imported. With no card visible, vLLM keeps its Triton kernels.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
}
_NEVER_CALLED = ("gelu_new", "gelu_fast", "gelu_quick")


def prepare() -> None:
    """Call it before vLLM builds its configuration, which may be in another process than the model.

    With AMX or AVX-512, vLLM would choose other layouts and operations, which have no stand-ins.
    """
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False

    from workbench.engines.common import interpreter
    from workbench.engines.vllm.standins import recurrent

    interpreter.install()
    recurrent.prepare()

    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.v1.executor import multiproc_executor

    # A CPU's weights stay where they are, and the scheduler still sleeps and wakes.
    type(current_platform).is_sleep_mode_available = lambda *platform: True
    # vLLM imports a model's class in a new interpreter, only so as not to start CUDA in this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    multiproc_executor.get_mp_context = _forking


def _forking() -> BaseContext:
    """With no CUDA to inherit, ranks can be forked, which spares each of them the imports."""
    release_openmp_threads()
    return multiprocessing.get_context("fork")


def install(config: object) -> None:
    """`config` is vLLM's, of the worker that is about to start."""
    prepare()
    from workbench.engines.vllm.standins import (
        attention,
        collectives,
        compiling,
        dense,
        experts,
        fp8,
        int8,
        kernels,
        packed,
        recurrent,
        routing,
    )

    compiled = {"init_cpu_memory_env": lambda nodes: None, **dict.fromkeys(_NEVER_CALLED)}
    for part in (attention, experts, fp8, int8, packed, recurrent):
        compiled |= part.OPERATIONS
    for name, function in compiled.items():
        setattr(torch.ops._C, name, function)
    for part in (attention, collectives, compiling, dense, experts, kernels, recurrent, routing):
        part.install()
    compiling.configure(config)
