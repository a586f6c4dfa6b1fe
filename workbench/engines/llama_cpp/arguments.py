"""A side's settings as llama-server's flags, and what of them does not act in a run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from workbench.base.errors import UsageError, suggest
from workbench.config.paste import as_pasted, llama_cpp
from workbench.config.settings import Config

_OWN_KEYS = ("model", "engine", "build", "device", "kv_cache_dtype", "batch", "conditions", "image")
# The workbench sets these itself, or they would run a second model, or reach the network.
_RESERVED = re.compile(
    r"host|port|model\w*|hf_\w+|docker_repo|api_\w+|ssl_\w+|rpc|spec_\w+|\w*draft\w*|embeddings?"
    r"|rerank\w*|n?_?predict|reverse_prompt|backend_sampling|sleep_\w+|tools|lora\w*|control_\w+"
)
_NEVER_ACT = {
    "context_shift": "no text filled the context, and one that was shifted could not be judged",
    "cache_reuse": "no request reused a part of the cache from another position",
}
_ROPE_KEYS = {
    "rope_freq_base": "rope.freq_base",
    "rope_scaling": "rope.scaling.type",
    "rope_scale": "rope.scaling.factor",
    "yarn_orig_ctx": "rope.scaling.original_context_length",
    "yarn_beta_fast": "rope.scaling.yarn_beta_fast",
    "yarn_beta_slow": "rope.scaling.yarn_beta_slow",
}
_CHANGE_THE_MODEL = ("override_kv", "yarn_attn_factor", "yarn_ext_factor")
_OF_A_BACKEND = re.compile(r"GGML_(CUDA|VK|SYCL|HIP|OPENCL)_(?!VISIBLE_DEVICES)\w+")
_RUNS_AS = {"CUDA": ("CUDA", "ROCM", "MUSA"), "HIP": ("ROCM",), "VK": ("VULKAN",)}
_USUAL_MICRO_BATCH = 512


def require_own_keys(config: Config) -> None:
    others = [key for key in config.pairs() if key not in _OWN_KEYS and "." not in key]
    if others or config.batch not in (None, 1) or config.device not in (None, "auto", "cpu"):
        key = next(iter(others), "device" if config.batch in (None, 1) else "batch")
        raise UsageError(
            f"llama.cpp takes no {key}={config.pairs()[key]}. Give its own flags, as in "
            "arg.flash_attn=off or arg.gpu_layers=0. To hold a GGUF file against float32, audit it."
        )
    for name in (name for name in config.env if name.startswith("LLAMA_ARG_")):
        flag = name.removeprefix("LLAMA_ARG_").lower()
        raise UsageError(f"Give env.{name} as the flag that it stands for, such as arg.{flag}=.")
    for name in filter(_RESERVED.fullmatch, settings(config)):
        raise UsageError(f"llama.cpp cannot be recorded with arg.{name}. Leave it out.")


def spelled(config: Config) -> Config:
    """The same side, with all that it says written as llama.cpp's flags, under their long names."""
    args = {llama_cpp.canonical(name): value for name, value in config.args.items()}
    if config.kv_cache_dtype not in (None, "auto"):
        args = dict.fromkeys(("cache_type_k", "cache_type_v"), str(config.kv_cache_dtype)) | args
    args |= {"device": "none"} if config.device == "cpu" else {}
    return config.replace(args=args, kv_cache_dtype=None, device=None)


def settings(config: Config) -> dict[str, Any]:
    return spelled(config).engine_arguments()


def flags_for(config: Config, usage: str) -> tuple[list[str], list[str]]:
    """The flags, and the settings that this build has no flag for. `usage` is its help."""
    known = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", usage))
    flags, lacking = [], []
    for name, value in spelled(config).args.items():
        words = llama_cpp.flag(name, value)
        if name == "flash_attn" and not re.search(r"--flash-attn \S", usage):  # it was a switch
            words = words[:1] * (words[1] == "on")
        is_usual = value == "false" and as_pasted(name) in known
        if not words or words[0] in known:
            flags += words
        elif not (is_usual or name == "cache_prompt"):  # that one is also a field of a request
            lacking.append(name)
    if lacking and not config.pasted:
        hint = suggest(lacking[0], sorted(flag[2:].replace("-", "_") for flag in known))
        raise UsageError(f"This llama-server has no flag {as_pasted(lacking[0])}. {hint}")
    return flags, lacking


def cache_types(config: Config) -> tuple[str, str]:
    given = settings(config)
    return str(given.get("cache_type_k", "f16")), str(given.get("cache_type_v", "f16"))


def micro_batch(config: Config) -> int:
    given = settings(config)
    sizes = (given.get("ubatch_size", _USUAL_MICRO_BATCH), given.get("batch_size"))
    return min((n for n in sizes if isinstance(n, int) and n > 0), default=_USUAL_MICRO_BATCH)


def rope_changes(config: Config) -> dict[str, object]:
    """The flags that take the place of a key of the file's metadata."""
    given = settings(config)
    changes = {key: given[name] for name, key in _ROPE_KEYS.items() if given.get(name)}
    if isinstance(scale := given.get("rope_freq_scale"), (int, float)) and scale > 0:
        changes["rope.scaling.factor"] = 1 / scale
    return changes


def unread_overrides(config: Config) -> Iterator[tuple[str, str, str]]:
    """Gaps. The replay sees what these flags do only if the prompts bring it out."""
    for name in (name for name in _CHANGE_THE_MODEL if name in settings(config)):
        why = "it changes the model, and the reference follows the file"
        yield as_pasted(name), why, "Write the value into a copy of the file, and run that."


def has_gpu(backends: list[str]) -> bool:
    return bool(set(backends) - {"CPU", "BLAS"})


def unapplied(config: Config, lacking: list[str], backends: list[str]) -> Iterator[tuple[str, str]]:
    """`backends` are those that ran, if they are known."""
    given = settings(config)
    yield from ((as_pasted(name), "this build has no such flag") for name in lacking)
    yield from ((as_pasted(name), why) for name, why in _NEVER_ACT.items() if given.get(name))
    yield from ((as_pasted(name), "it is not taken from a paste") for name in config.unapplied)
    if config.image:
        yield f"the image {config.image}", "a build on this machine ran in its place"
    for name in config.env if backends else ():
        kind = _OF_A_BACKEND.fullmatch(name)
        if kind and not any(
            own.upper().startswith(_RUNS_AS.get(kind[1], kind[1])) for own in backends
        ):
            yield name, "it is for a back end that did not run"
    layers = given.get("gpu_layers", 0)
    wants_a_gpu = layers not in (0, "auto") and given.get("device") != "none"
    if wants_a_gpu and backends and not has_gpu(backends):
        yield "--gpu-layers", "this build found no GPU, so every layer ran on the CPU"
