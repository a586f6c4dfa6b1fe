"""What a worker's process needs before its first task: its variables, and on a CPU vLLM itself."""

from __future__ import annotations

import os
from importlib import import_module, metadata

import torch

from workbench.config.engines import WARM_UP
from workbench.config.settings import Config
from workbench.engines.vllm import standins

_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that a batch is scheduled alike each time
}
_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.transformers",
    "workbench.engines.vllm.engine",
    "vllm.v1.executor.multiproc_executor",
    "vllm.entrypoints.common.cli_args",  # last, since older releases lack it
)


def start_environment(config: Config) -> dict[str, str]:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if config.device == "cpu" else {}
    return {WARM_UP: f"{__name__}:warm_up", **hidden}


def needs_standins() -> bool:
    """The makers' wheel is a CUDA build, and has none of the compiled operations for a CPU."""
    return torch.cuda.device_count() == 0 and "cpu" not in metadata.version("vllm")


def set_variables() -> None:
    """Call it before vLLM or Triton is imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.update(standins.ENVIRONMENT if needs_standins() else {})


def warm_up() -> None:
    """With a GPU each run imports vLLM itself, once it has chosen its cards."""
    set_variables()
    if needs_standins():
        standins.prepare()
        for name in _IMPORTS:
            import_module(name)
