"""Torch stand-ins for the compiled CPU operations that vLLM 0.33's CUDA wheel lacks.

With them vLLM's own loader, models, scheduler and collectives run on a machine with no GPU. They
say nothing about its CUDA kernels, and every result made with them carries `LABEL`. They share no
code with `workbench.formats`, which judges what they compute.
"""

from __future__ import annotations

import torch

from workbench.engines.vllm.standins import attention, fp8, int8, packed, recurrent, speculation

LABEL = "stand-ins: vLLM ran on a CPU, with torch code for its compiled kernels and no CUDA graphs"
_NEVER_CALLED = ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul")


def prepare() -> None:
    """Call it before vLLM builds its configuration, which may be in another process than the model.

    With AMX or AVX-512, vLLM would choose other layouts and operations, which have no stand-ins.
    """
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False

    from vllm.model_executor.models import registry

    # vLLM imports a model's class in a new interpreter, only so as not to start CUDA in this one.
    registry._run_in_subprocess = lambda inspect: inspect()


def install() -> None:
    prepare()
    compiled = {
        "init_cpu_memory_env": lambda nodes: None,
        "greedy_argmax": lambda logits: logits.argmax(-1).flatten(),
        **dict.fromkeys(_NEVER_CALLED),
        **attention.OPERATIONS,
        **fp8.OPERATIONS,
        **int8.OPERATIONS,
        **packed.OPERATIONS,
        **recurrent.OPERATIONS,
        **speculation.OPERATIONS,
    }
    for name, function in compiled.items():
        setattr(torch.ops._C, name, function)
    attention.install()
    recurrent.install()

    # These import vLLM.
    from workbench.engines.vllm.standins import collectives, dense, experts, kernels, routing

    collectives.install()
    dense.install()
    experts.install()
    kernels.install()
    routing.install()
