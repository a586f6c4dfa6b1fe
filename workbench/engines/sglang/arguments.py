"""A side's settings in SGLang's words, and those that do not act in a run."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from workbench.base.errors import UsageError
from workbench.config.conditions import (
    BATCHING,
    CHUNKED_PREFILL,
    PREFIX_CACHE,
    Conditions,
    in_order,
)
from workbench.config.paste import as_pasted
from workbench.config.paste.literals import as_text
from workbench.config.paste.reading import stated
from workbench.config.paste.sglang import FIELDS
from workbench.config.settings import Config

SWITCHED_OFF = {
    BATCHING: {"arg.max_running_requests": "1"},
    PREFIX_CACHE: {"arg.disable_radix_cache": "true"},
    CHUNKED_PREFILL: {"arg.chunked_prefill_size": "-1"},
}
_OTHER_KEYS = ("kernel", "layers", "cache", "keep_fp32", "uncompiled", "transformers")
_OVERRIDES = "json_model_override_args"
# Capture follows one whole request on each rank, one token a step.
_NOT_FOLLOWED = re.compile(
    r"(pp|dp|dcp|attn_(dp|cp)|moe_dp)_size|nnodes|enable_(dp_attention|prefill_cp|two_batch_overlap)"
    r"|speculative_algorithm|disaggregation_mode|dllm_algorithm|is_embedding|(enable_)?lora(_paths)?"
)
_RESERVED = re.compile(r"host|\w*port|(dist|nccl)_init_addr|model_path|skip_tokenizer_init")
# These say which model and whose code runs, or make it fit. They stay in every start.
_KEPT = re.compile(
    r"revision|tokenizer\w*|trust_remote_code|load_format|download_dir|forward_hooks|context_length"
    r"|mem_fraction_static|max_total_tokens|cpu_offload_gb"
)
_LIKELY = re.compile(r"_size$|quantization|backend|dtype|compile")
_GPU_ONLY = re.compile(
    r"\w*flashinfer\w*|\w+_(gemm_)?runner_backend|bf16_gemm_backend|enable_(torch_compile|symm_mem"
    r"|nccl_nvls|mscclpp|fused_qk_norm_rope|tf32_matmul)"
)
_OFF: tuple[object, ...] = (None, False, "auto", "none", "null")


def checked(config: Config) -> Config:
    pairs, given = config.pairs(), config.engine_arguments()
    others = [key for key in _OTHER_KEYS if key in pairs] + ["batch"] * (
        config.batch not in (None, 1)
    )
    others += [f"arg.{n}" for n, v in given.items() if _NOT_FOLLOWED.fullmatch(n) and v not in _OFF]
    others += [f"arg.{name}" for name in given if _RESERVED.fullmatch(name)]
    if others:
        raise UsageError(f"SGLang cannot be recorded with {others[0]}=. Leave it out of this side.")
    if not isinstance(overrides(config), dict):
        raise UsageError(f"arg.{_OVERRIDES} is no JSON object.")
    return config


def overrides(config: Config) -> Any:
    return config.engine_arguments().get(_OVERRIDES, {})


def engine_arguments(config: Config) -> dict[str, Any]:
    given = {theirs: getattr(config, ours) for theirs, ours in FIELDS.items() if ours != "model"}
    given = {name: value for name, value in given.items() if value not in _OFF}
    given |= {"kv_cache_dtype": "fp8_e4m3"} if config.kv_cache_dtype == "fp8" else {}
    given |= {} if config.cuda_graphs else {"disable_cuda_graph": True}
    given |= {"enable_torch_compile": True} if config.compiles else {}
    given |= {"base_gpu_id": int(card)} if (card := str(config.device).partition(":")[2]) else {}
    given |= config.engine_arguments()
    return given | ({_OVERRIDES: json.dumps(given[_OVERRIDES])} if _OVERRIDES in given else {})


def conditions(config: Config) -> Conditions:
    return in_order([*config.conditions, *[BATCHING] * (config.batch != 1)])


def reducible(config: Config) -> list[str]:
    pairs = config.pairs()
    own = [key for key in ("tp", "kv_cache_dtype", "attention", "dtype", "compile") if key in pairs]
    names = sorted(
        (n for n in config.args if not _KEPT.fullmatch(n)), key=lambda n: not _LIKELY.search(n)
    )
    variables = [f"env.{name}" for name in config.env if name.startswith(("SGL", "NCCL_"))]
    return [
        *own,
        *variables,
        *(f"arg.{name}" for name in names),
        *["cuda_graphs"] * config.cuda_graphs,
    ]


def command(config: Config) -> str:
    words = ["sglang", "serve", "--model-path", str(config.model)]
    for name, value in engine_arguments(config).items():
        if value is not False and (name, value) != ("tp_size", 1):
            words += [as_pasted(name), *[as_text(value)] * (value is not True)]
    variables = [f"{name}={shlex.quote(value)}" for name, value in config.env.items()]
    return " ".join([*variables, shlex.join(words)])


def unapplied(
    config: Config, defaults: Mapping[str, object], met: Collection[str], on_cpu: bool, version: str
) -> Iterator[tuple[str, str]]:
    """`defaults` has every argument of the installed release."""
    yield from ((name, "no request met it") for name in config.conditions if name not in met)
    for name, value in engine_arguments(config).items():
        if name not in defaults and value not in _OFF:
            yield as_pasted(name), "this release of SGLang has no such argument"
        elif on_cpu and _GPU_ONLY.fullmatch(name) and value not in _OFF and "disable" not in name:
            yield as_pasted(name), "it acts only on a GPU"
    for name in (name for name in config.env if on_cpu and name.startswith(("SGL", "NCCL_"))):
        yield name, "it may act only on a GPU"
    for name, value in config.unapplied.items():
        if name not in defaults or value != stated(name, as_text(defaults[name])):
            yield as_pasted(name), "it is not taken from a paste"
    same = rf"(docker\.io/)?lmsysorg/sglang(:latest|:v?{re.escape(version)}(-cu\d+)?)?"
    if config.image and not re.fullmatch(same, config.image):
        yield f"the image {config.image}", f"SGLang {version} ran in its place"
