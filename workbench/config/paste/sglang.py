"""Read a pasted SGLang command or log line, by `srt/arg_groups/fields/` of SGLang 1.0.1.

An argument that is listed nowhere here is a gap, unless the engine finds it at its default.
"""

from __future__ import annotations

import re

from workbench.base.privacy import is_secret
from workbench.config.paste import commands, harmless, shell
from workbench.config.paste.calls import arguments, closing_bracket
from workbench.config.paste.containers import after_image, is_container
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.literals import as_text, from_json, printed
from workbench.config.paste.logs import SERVER_ARGS
from workbench.config.paste.shell import Word

ENGINE = "sglang"
FIELDS = {
    "model_path": "model",
    "dtype": "dtype",
    "tp_size": "tp",
    "attention_backend": "attention",
    "kv_cache_dtype": "kv_cache_dtype",
}
_ALIASES = {
    "model": "model_path",
    **dict.fromkeys(("tp", "tensor_parallel_size"), "tp_size"),
    **dict.fromkeys(("ep", "expert_parallel_size"), "ep_size"),
    **dict.fromkeys(("dp", "data_parallel_size"), "dp_size"),
    **dict.fromkeys(("pp", "pipeline_parallel_size"), "pp_size"),
    "mem_fraction": "mem_fraction_static",
    "quant": "quantization",
}
_NUMBERS = re.compile(
    r"""context_length|mem_fraction_static|max_(running_requests|total_tokens|prefill_tokens)
    |chunked_prefill_size|page_size|ep_size|cpu_offload_gb|swa_full_tokens_ratio
    |triton_attention_(num_kv_splits|split_tile_size)|cuda_graph_max_bs_(decode|prefill)
    |torch_compile_max_bs|num_continuous_decode_steps|max_mamba_cache_size""",
    re.VERBOSE,
)
_WORDS = re.compile(
    r"""quantization|revision|(prefill|decode)_attention_backend|(moe|fp[48]_gemm)_runner_backend
    |(bf16_gemm|sampling|mamba|linear_attn|dsa_(prefill|decode))_backend|mamba_ssm_dtype
    |model_impl|schedule_policy""",
    re.VERBOSE,
)
_SWITCHES = re.compile(
    r"""disable_(radix_cache|(prefill_|decode_)?cuda_graph(_padding)?|overlap_schedule
    |custom_all_reduce|shared_experts_fusion|hybrid_swa_memory|chunked_prefix_cache
    |flashinfer_autotune)|flashinfer_mla_disable_ragged
    |enable_(torch_compile|mixed_chunk|deterministic_inference|fp32_lm_head|tf32_matmul|symm_mem
    |nccl_nvls|fused_qk_norm_rope)""",
    re.VERBOSE,
)
# The server's interface, logging, parsing of the output, and what only changes how fast it runs.
_HARMLESS = re.compile(
    r"""host|\w*port|(admin_)?api_key|ssl_\w+|served_model_name|weight_version|download_dir|device
    |(dist|nccl)_init_addr|\w*timeout\w*|random_seed|base_gpu_id|gpu_id_step|node_rank|sleep_on_idle
    |log_\w+|\w*metrics?(_\w+)?|bucket_\w+|decode_log_interval|show_time_cost|otlp_\w+|trace_modules
    |enable_(trace|cache_report|p2p_check|request_time_stats_logging|memory_saver)|gc_\w+
    |(reasoning|tool_call)_parser|grammar_backend|constrained_json\w+|stream_\w+|sampling_defaults
    |skip_(server_warmup|tokenizer_init)|file_storage_path|max_queued_requests|(de)?tokenizer_worker_num
    |schedule_conservativeness|weight_loader_\w+|allow_auto_truncate|trust_remote_code""",
    re.VERBOSE,
)
# These act only beside a switch, which is itself a gap. A log line lists them all.
_DEPENDENT = re.compile(
    r"""_\w+|(hicache|deepep|eplb|elastic_ep|expert|ds|kt|offload|watermark|prefill_delayer|grpc|http2
    |asr|media|mm|encoder|modelopt|weight_cache|remote_instance|kv_canary|dynamic_batch|dllm|tbo
    |paged_experts|uniboost|priority|load_balance|ple|fuseep)_(?!algorithm$|backend$)\w+
    |speculative_(?!algorithm$)\w+|disaggregation_(?!mode$)\w+|\w*lora_(?!paths$)\w+|max_\w*loras\w*
    |cuda_graph_(bs\w*|config|max_bs|backend_\w+)|piecewise_cuda_graph_\w+|torchao_config""",
    re.VERBOSE,
)
_UNCHOSEN = ("null", "false", "auto", "none", "", "{}", "[]")
_VARIABLE = re.compile(r"(SGLANG|SGL|NCCL)_[A-Z\d_]+")
_IMAGE = re.compile(r"\S*lmsysorg/sglang([:@]\S+)?")
_TYPED_SWITCH = re.compile(r"(enable|disable|skip|allow|trust|show|sleep)_\w+|log_requests")


def canonical(flag: str) -> str:
    name = flag.lstrip("-").replace("-", "_")
    return _ALIASES.get(name, name)


def _after_launcher(words: list[Word]) -> int | None:
    texts = [word.text for word in words]
    for at, (before, text) in enumerate(zip(texts, texts[1:]), 2):
        is_module = (before, text) == ("-m", "sglang.launch_server")
        if is_module or (before.rpartition("/")[2], text) == (ENGINE, "serve"):
            return at
    at = after_image(words) if is_container(words) else len(words)
    return (
        at if at < len(words) and _IMAGE.fullmatch(texts[at - 1]) and texts[at][0] == "-" else None
    )


def _stands_alone(flag: str) -> bool:
    return bool(_SWITCHES.fullmatch(canonical(flag)) or _TYPED_SWITCH.fullmatch(canonical(flag)))


_DIALECT = commands.Dialect(
    after_launcher=_after_launcher,
    canonical=lambda flag: FIELDS.get(canonical(flag), canonical(flag)),
    stands_alone=_stands_alone,
    needs_value=lambda flag: canonical(flag) in FIELDS or bool(_NUMBERS.fullmatch(canonical(flag))),
    takes_several=lambda flag: bool(re.fullmatch(r"cuda_graph_bs\w*|lora_\w+s", canonical(flag))),
)


def scan(text: str) -> Scan | None:
    """None unless the text starts SGLang's server, or holds the line that it logs."""
    if any(map(_after_launcher, shell.commands(text))):
        found = commands.scan_command(text, _DIALECT)
    elif header := SERVER_ARGS.search(text):
        found = _scan_log(text, header.end())
    else:
        return None
    found.engine = ENGINE
    return found


def _scan_log(text: str, start: int) -> Scan:
    found, closed = Scan("log"), closing_bracket(text[start:])
    end = len(text) if closed is None else start + closed
    items = [
        Item(n, printed(text[slice(*at)]), span, at) for n, span, at in arguments(text[:end], start)
    ]
    if closed is None:
        items = items[:-1]  # its value may have lost its end
        found.unread.append("the end of the log line, which is cut off")
    values = {item.name: item.value for item in items}
    for item in (item for item in items if item.name):
        is_usual = item.value in _UNCHOSEN or (
            item.value == "1" and re.search("_size$|^nnodes$", item.name)
        )
        is_own = item.name == "tokenizer_path" and item.value == values.get("model_path")
        if not (
            is_usual or is_own or _DEPENDENT.fullmatch(item.name) or _HARMLESS.fullmatch(item.name)
        ):
            found.items.append(item)
    return found


def pairs_of(item: Item) -> dict[str, str] | None:
    """None if it is not applied, and nothing if it is harmless."""
    name, value = canonical(item.name) or "model_path", item.value
    if item.variable:
        if is_secret(item.name) or harmless.is_harmless_variable(item.name):
            return {}
        is_plain = re.fullmatch(r"(?i)\d{1,9}|true|false", value or "")
        return (
            {f"env.{item.name}": str(value)}
            if is_plain and _VARIABLE.fullmatch(item.name)
            else None
        )
    if _HARMLESS.fullmatch(name):
        return {}
    if not value:
        return None
    if name == "json_model_override_args":
        return _overrides(from_json(value))
    is_word = re.fullmatch(r"[\w.-]{1,64}", value)
    if name in FIELDS:
        return {FIELDS[name]: value} if is_word or name == "model_path" else None
    if (_SWITCHES.fullmatch(name) and value.lower() in ("true", "false")) or (
        _NUMBERS.fullmatch(name) and re.fullmatch(r"-?\d{1,9}(\.\d{1,20})?", value)
    ):
        return {f"arg.{name}": value.lower()}
    return {f"arg.{name}": value} if is_word and _WORDS.fullmatch(name) else None


def _overrides(table: object) -> dict[str, str] | None:
    """Keys that name code, or a class to load, are not taken from a paste."""
    text = as_text(table)
    names_code = re.search(r'"(auto_map|architectures|_\w+|\w*implementation|custom_\w+)":', text)
    return (
        {"arg.json_model_override_args": text}
        if isinstance(table, dict) and not names_code
        else None
    )
