"""A side's settings in vLLM's words: its arguments, and the variables that it reads."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

from workbench.base.errors import UsageError, suggest
from workbench.checkpoint.architecture import context_length
from workbench.config.conditions import (
    BATCHING,
    CHUNKED_PREFILL,
    PREFIX_CACHE,
    Conditions,
    in_order,
)
from workbench.config.settings import Config
from workbench.engines.vllm import compiling
from workbench.engines.vllm.replicas import replica_size

SWITCHES = {PREFIX_CACHE: "enable_prefix_caching", CHUNKED_PREFILL: "enable_chunked_prefill"}
OLDEST = "0.11"
_ATTENTION_ARGUMENT = "0.13"
_GPU_SHARE = 0.92  # 0.33's default. Later releases take all, and capture needs some room.
_CPU_KV_BYTES = 2**29
_SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")


def require_version(config: Config) -> None:
    installed = metadata.version("vllm")
    needed, why = (_ATTENTION_ARGUMENT, "attention=") if config.attention else (OLDEST, "Capture")
    if Version(installed).release < Version(needed).release:
        older = " In older ones, set env.VLLM_ATTENTION_BACKEND." if config.attention else ""
        raise RuntimeError(f"{why} needs vLLM {needed} or later, and this is {installed}.{older}")


def visible_cards(first: int, count: int | None = None) -> str:
    """vLLM always starts at its first visible card. So hide those before `first`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else map(str, range(torch.cuda.device_count()))
    return ",".join(list(cards)[first:][:count])


def gpu_bytes(cards: int) -> int | None:
    """The memory of the first cards, asked without a CUDA context. None if it is not to be had."""
    from vllm.platforms import current_platform

    try:
        return sum(current_platform.get_device_total_memory(card) for card in range(cards))
    except Exception:  # such as too few cards on this node
        return None


def linear_backend(kernel: str) -> str:
    """`gptq_marlin` and `awq_marlin` are one backend."""
    return kernel.removeprefix("gptq_").removeprefix("awq_")


def standin_arguments(ranks: int, model: Mapping[str, Any]) -> dict[str, Any]:
    """Only what the stand-ins cannot run without. Every other default is the one that a GPU has."""
    return {
        # -1 is the model's own, lowered until the cache has room. vLLM needs it to be declared.
        "max_model_len": -1 if context_length(model) else None,
        "kv_cache_memory_bytes": _CPU_KV_BYTES,
        "distributed_executor_backend": "mp" if ranks > 1 else "uni",
    }


def engine_arguments(config: Config, standins: bool, model: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings in vLLM's words. `model` is the checkpoint's config."""
    from vllm import EngineArgs

    config = compiling.spelled(config)
    known, ranks = {field.name for field in dataclasses.fields(EngineArgs)}, replica_size(config)
    arguments: dict[str, Any] = {"dtype": config.dtype, "tensor_parallel_size": config.tp}
    if standins:
        arguments |= standin_arguments(ranks, model)
    if config.kv_cache_dtype:
        arguments["kv_cache_dtype"] = config.kv_cache_dtype
    if config.attention:
        arguments["attention_backend"] = config.attention.upper()
    backend = linear_backend(config.kernel or "auto")
    method = (model.get("quantization_config") or {}).get("quant_method")
    if backend != "auto" and "linear_backend" in known:
        arguments["linear_backend"] = backend
    elif backend != "auto" and method in (None, "gptq", "awq"):  # earlier releases
        family = method or "gptq"
        arguments["quantization"] = family if backend == "exllama" else f"{family}_{backend}"
    for name, value in config.engine_arguments().items():
        if name not in known and not config.pasted:
            raise UsageError(f"vLLM has no argument {name!r}. {suggest(name, sorted(known))}")
        # A paste may come from a release with other flags. Replicas are set by variables.
        if name in known and not name.startswith("data_parallel_"):
            arguments[name] = value
    if standins:
        arguments["compilation_config"] = compiling.on_standins(arguments)
    elif "kv_cache_memory_bytes" not in arguments:
        arguments.setdefault("gpu_memory_utilization", _GPU_SHARE)
    if standins and arguments.get("quantization") in ("awq_marlin", "auto_awq"):
        arguments["quantization"] = "awq"  # the same loader, by the one name that it has on a CPU
    if config.layers:
        overrides = {**arguments.get("hf_overrides", {}), "num_hidden_layers": config.layers}
        arguments["hf_overrides"] = overrides
    return arguments


def conditions(config: Config) -> Conditions:
    """Several prompts share a batch. The others hold where the side asks for them by any name."""
    given, names = config.engine_arguments(), list(config.conditions)
    names += [BATCHING] * (config.batch != 1)
    names += [name for name, switch in SWITCHES.items() if given.get(switch) is True]
    return in_order(names)


def capture_changes(config: Config) -> dict[str, str | None]:
    """The pairs that must change for each token to be recorded, once. None leaves a key out."""
    given = config.engine_arguments()
    speculation = given.get("speculative_config")
    method = speculation.get("method") if isinstance(speculation, dict) else None
    has_drafter = (method or given.get("spec_method")) != "ngram"
    dropped = [
        f"arg.{name}" for name in _SPECULATION if has_drafter and given.get(name) is not None
    ]
    return {**dict.fromkeys(dropped), **compiling.needed_for_capture(config)}


def hookable(config: Config) -> Config:
    return config.changed(capture_changes(config))


def needs_own_start(changes: Collection[str], standins: bool) -> bool:
    """Whether the side's own settings need an engine apart from the one that captures. A CPU has no
    CUDA graphs to switch off.
    """
    return bool({*changes} - {"cuda_graphs"} if standins else changes)
