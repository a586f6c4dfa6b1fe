"""What lets SGLang's CUDA wheel run on a machine with no GPU.

It has torch code of its own for a CPU without AMX, so nothing here computes: its compiled package
is replaced by an empty one. That says nothing about its CUDA kernels. Every result carries `LABEL`.
"""

from __future__ import annotations

import importlib.abc
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

import torch

from workbench.base.forking import release_openmp_threads

LABEL = (
    "stand-ins: SGLang ran on a CPU, on its own torch code in place of its CUDA kernels, with any "
    "Triton kernels under an interpreter, and no CUDA graphs"
)
_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
_LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_PACKAGE = "sgl_kernel"
_CACHED_TOKENS = 2**15


class _Empty(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(f"{self.__name__}.{name} is a kernel that needs a GPU")

        return missing


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        # Where `scalar_type` cannot be imported, SGLang has a stand-in of its own.
        is_ours = name.partition(".")[0] == _PACKAGE and not name.endswith(".scalar_type")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Empty(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


@cache
def are_needed() -> bool:
    has_cpu_build = os.environ.get("SGLANG_USE_CPU_ENGINE") == "1" and find_spec(_PACKAGE)
    return torch.cuda.device_count() == 0 and not has_cpu_build


def set_variables() -> None:
    for name, value in (_LOOPBACK | (_ENVIRONMENT if are_needed() else {})).items():
        os.environ.setdefault(name, value)


def _allow_latent_attention() -> None:
    """On a CPU it builds no RoPE for MLA but DeepSeek's YaRN, so the GPU's factory builds the plain
    one. Its attention in torch reads only the cache, so every step takes the absorbed form.
    """
    ropes: Any = import_module("sglang.srt.layers.rotary_embedding.factory")
    yarn = ropes.get_rope_cpu
    ropes.get_rope_cpu = lambda *given: yarn(*given) if given[5] else ropes.get_rope(*given[:-1])
    forms = import_module("sglang.srt.models.deepseek_common.attention_backend_handler")
    forms.AttentionBackendRegistry.register("torch_native", forms._dispatch_mla_subtype)


@cache
def install() -> None:
    """Call it before SGLang is imported."""
    set_variables()
    torch.cpu._is_amx_tile_supported = lambda: False
    sys.meta_path.insert(0, _Finder())
    for name in ("init_cpu_threads_env", "initialize"):
        setattr(torch.ops.sgl_kernel, name, lambda *_: None)
    from workbench.engines.common import interpreter

    interpreter.install()
    _allow_latent_attention()
    set_start_method = multiprocessing.set_start_method

    def forking(method: str | None, force: bool = False) -> None:
        """With no CUDA to inherit, its processes can be forked, which spares each the imports."""
        release_openmp_threads()
        set_start_method("fork", force)

    multiprocessing.set_start_method = forking


def arguments(ranks: int) -> dict[str, Any]:
    """Only what it cannot run without. It binds each rank to cores, which here does nothing."""
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(["0"] * ranks))
    backends = {"attention_backend": "torch_native", "sampling_backend": "pytorch"}
    return {"device": "cpu", "max_total_tokens": _CACHED_TOKENS, **backends}


def warm_up() -> None:
    """With a GPU each run imports SGLang itself, once it has chosen its cards."""
    set_variables()
    if are_needed():
        install()
        for name in ("entrypoints.engine", "models.registry"):
            import_module(f"sglang.srt.{name}")
