"""What a triage may take away from a vLLM side, and how to write what is left."""

from __future__ import annotations

import re
import shlex

from workbench.checkpoint.adapter import adapter_at_hand
from workbench.config.conditions import BATCHING, CHUNKED_PREFILL, PREFIX_CACHE
from workbench.config.paste import rewrite
from workbench.config.paste.vocabulary import platform_of
from workbench.config.settings import Config
from workbench.engines.vllm import compiling, lora
from workbench.engines.vllm.arguments import capture_changes

SWITCHED_OFF = {
    BATCHING: {"arg.max_num_seqs": "1"},
    PREFIX_CACHE: {"arg.enable_prefix_caching": "false"},
    CHUNKED_PREFILL: {"arg.enable_chunked_prefill": "false"},
}
BOUND = {
    "lora": tuple(f"{kind}.{name}" for kind in ("arg", "gap") for name in lora.ARGUMENTS),
    "arg.spec_method": ("arg.spec_model", "arg.spec_tokens"),
    "arg.spec_model": ("arg.spec_tokens",),
}
# These say which model and whose code runs, or make it fit. They stay in every start.
_KEPT = re.compile(
    r"\w*revision|\w*tokenizer\w*|\w+_cls|trust_remote_code|(load|config)_format|download_dir"
    r"|hf_token|additional_config|max_model_len|gpu_memory_utilization|kv_cache_memory_bytes"
    r"|cpu_offload_gb|distributed_executor_backend|language_model_only|limit_mm_per_prompt"
    r"|enforce_eager|nnodes|master_(addr|port)"
)
_LIKELY = re.compile(r"parallel|quantization|speculative|backend|dtype|compilation|optimization")


def reducible(config: Config) -> list[str]:
    """The likeliest causes come first, which saves starts. What hooks cannot run under comes last,
    so that most starts of a bisection can be captured, and wait for no compiler.
    """
    pairs, given = config.pairs(), config.engine_arguments()
    own = [
        k for k in ("lora", "tp", "kernel", "kv_cache_dtype", "attention", "dtype") if k in pairs
    ]
    arguments = [f"arg.{name}" for name in given if not _KEPT.fullmatch(name)]
    arguments.sort(key=lambda key: not _LIKELY.search(key))
    variables = [f"env.{name}" for name in config.env if platform_of(name)]
    keys = [*own, *variables, *arguments, *compiling.switches_on(config)]
    keys.sort(key=capture_changes(config).__contains__)
    bound = {key for first in keys for key in BOUND.get(first, ())}
    return [key for key in keys if key not in bound]


def command(config: Config) -> str:
    config = compiling.spelled(config)
    bare = config.replace(pasted=f"vllm serve {shlex.quote(str(config.model))}", unapplied={})
    if config.lora is None:
        return str(rewrite(bare))
    args = {**lora.arguments(adapter_at_hand(config.lora)), **config.args}
    args.pop("enable_lora", None)
    line, newline, comment = str(rewrite(bare.replace(lora=None, args=args))).partition("\n")
    named = shlex.quote(f"{lora.NAME}={config.lora}")
    return f"{line} --enable-lora --lora-modules {named}{newline}{comment}"
