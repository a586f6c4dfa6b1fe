"""What really runs in a loaded vLLM model: its kernels, its cache, and what its loader quantised.

Like `internals`, this depends on vLLM's version. It is read from the layers and not from the
arguments, since vLLM chooses for each layer, and a checkpoint can overrule an argument.
"""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import nn

from workbench.engines.vllm import internals
from workbench.recorder.facts import tf32_is_on

# Where a method or a scheme keeps its kernel. Earlier releases have both of the first two.
_KERNEL_ATTRIBUTES = (
    "w8a8_block_fp8_linear",
    "fp8_linear",
    "kernel",
    "linear_kernel",
    "ocp_mx_linear",
)
_ON_LOADING = {
    "Fp8PerTensorOnlineLinearMethod": "fp8_per_tensor",
    "Fp8PtpcOnlineLinearMethod": "fp8_per_channel",
    "Fp8PerBlockOnlineLinearMethod": "fp8_per_block",
}
_EXACT_CACHES = ("auto", "float16", "bfloat16")


def _method(module: nn.Module) -> Any:
    """None for a module that is left dense."""
    method: Any = getattr(module, "quant_method", None)
    if hasattr(getattr(method, "quant_method", None), "apply"):  # a rotation wraps the real one
        method = method.quant_method
    return None if "Unquantized" in type(method).__name__ else method


def is_dense(module: nn.Module) -> bool:
    return _method(module) is None


def _cores(modules: Any) -> list[Any]:
    """Those of the language model. An image tower's have no backend class, and no cache."""
    return [m for m in modules if hasattr(getattr(m, "attn_backend", None), "get_name")]


def _own_cores(module: nn.Module) -> list[Any]:
    """Latent attention has its core in a wrapper."""
    wrappers = [child for child in module.children() if type(child).__name__.endswith("Wrapper")]
    return _cores(child for holder in (module, *wrappers) for child in holder.children())


def _kernel(module: nn.Module) -> Any:
    """The kernel, or the method or scheme where that calls operations itself."""
    method = _method(module)
    if method is None or internals.role(module) not in ("linear", "head"):
        return None
    holders = (method, getattr(method, "scheme", None), getattr(module, "scheme", None))
    kernels = (getattr(holder, name, None) for holder in holders for name in _KERNEL_ATTRIBUTES)
    return next(x for x in (*kernels, *reversed(holders)) if x is not None)


def linear_kernel(module: nn.Module) -> str | None:
    kernel = _kernel(module)
    return None if kernel is None else type(kernel).__name__


def kernel_of(module: nn.Module) -> str | None:
    """What runs in a quantised linear, or in the attention core that a module calls."""
    backends = (str(core.attn_backend.get_name()).lower() for core in _own_cores(module))
    return linear_kernel(module) or next(backends, None)


def linear_kernels(model: nn.Module) -> list[str]:
    return sorted(set(filter(None, map(linear_kernel, model.modules()))))


def attention_backends(model: nn.Module) -> list[str]:
    return sorted({str(core.attn_backend.get_name()).lower() for core in _cores(model.modules())})


def rounds_to_tf32(model: nn.Module) -> bool:
    """For float32 on a GPU. vLLM sets torch's precision from VLLM_FLOAT32_MATMUL_PRECISION.
    Triton's kernels, for attention, experts and recurrent layers, have a switch of their own.
    """
    has_triton = any("triton" in name for name in attention_backends(model)) or any(
        internals.role(module) == "experts" or hasattr(module, "get_state_shape")
        for module in model.modules()
    )
    return tf32_is_on() or (has_triton and os.environ.get("TRITON_F32_DEFAULT") != "ieee")


def cache_dtypes(model: nn.Module, config: Any) -> list[str]:
    """Several where `kv_cache_dtype_skip_layers` exempts some layers."""
    asked = config.cache_config.cache_dtype
    used = {getattr(core, "kv_cache_dtype", asked) for core in _cores(model.modules())}
    return sorted(used or {asked})


def rounds_its_cache(module: nn.Module) -> bool:
    cores = _own_cores(module)
    return any(getattr(core, "kv_cache_dtype", "auto") not in _EXACT_CACHES for core in cores)


def on_loading(model: nn.Module, config: Any) -> str | None:
    """How vLLM quantised weights as it loaded them, if it did."""
    methods = {type(method) for method in map(_method, model.modules()) if method is not None}
    online = {method for method in methods if ".quantization.online." in method.__module__}
    if _stored_quantised(config.model_config):
        return "online" if online else None  # vLLM's name for that, beside what was stored
    names = {_ON_LOADING.get(m.__name__) for m in online if "MoE" not in m.__name__}
    if len(names) == 1 and None not in names:
        return names.pop()
    own = config.model_config.quantization
    if online:
        return own or "online"
    # A method that reads a file of its own, such as quantize_config.json, loads stored codes.
    return own if own and not config.quant_config.get_config_filenames() else None


def _stored_quantised(model_config: Any) -> bool:
    configs = (model_config.hf_config, model_config.hf_text_config)
    keys = ("quantization_config", "compression_config")
    return any(getattr(config, key, None) for config in configs for key in keys)


def belongs_to(kernel: str, backend: str) -> bool:
    """Whether `kernel=backend` asks for the class of that name."""
    try:
        from vllm.model_executor.kernels.linear import _LINEAR_BACKEND_KERNEL_MAP as classes
    except ImportError:
        classes = {}
    if backend in classes:
        return kernel in {c.__name__ for c in classes[backend]}
    is_old_exllama = (kernel, backend) == ("GPTQLinearMethod", "exllama")  # it called that kernel
    return is_old_exllama or backend.replace("_", "") in kernel.lower()


def mixes_rows(model: nn.Module) -> bool:
    """Whether a kernel rounds the inputs of a whole batch by one scale that it finds from them."""
    for method in filter(None, map(_method, model.modules())):
        experts = getattr(method, "moe_quant_config", None)
        if experts and experts.quant_dtype and experts.is_per_tensor and experts.a1_scale is None:
            return True
    rounders = (getattr(_kernel(module), "quant_fp8", None) for module in model.modules())
    return any(one and not one.static and one.group_shape.is_per_tensor() for one in rounders)


def unfuse_input_rounding(model: nn.Module, undo: ExitStack) -> bool:
    """Have each linear round its own input for now. Gives whether any did not.

    vLLM can fuse an activation with that rounding, and then the input is nowhere to be recorded.
    """
    fused: list[Any] = [
        module
        for module in model.modules()
        if getattr(module, "_input_quant_key", None) is not None
        and not getattr(module, "requires_unquantized_input", False)
    ]
    for module in fused:
        undo.enter_context(patch.object(module, "requires_unquantized_input", True, create=True))
    return bool(fused)


def is_one_matmul(module: nn.Module) -> bool:
    """False for a linear whose kernel rounds or rotates its input first."""
    kernel = _kernel(module)
    if kernel is None:
        return True
    if _method(module) is not module.quant_method:
        return False
    if internals.is_a(type(kernel), "MPLinearKernel"):
        return bool(kernel.config.act_type.itemsize > 1)
    return "Marlin" in type(kernel).__name__ and not getattr(kernel, "marlin_input_dtype", None)
