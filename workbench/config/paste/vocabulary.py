"""vLLM's argument names, and which of them a paste may set. What is not listed is ignored."""

from __future__ import annotations

import difflib

# From vLLM's name to ours.
FIELDS = {
    "model": "model",
    "dtype": "dtype",
    "tensor_parallel_size": "tp",
    "linear_backend": "kernel",
    "attention_backend": "attention",
    "kv_cache_dtype": "kv_cache_dtype",
    "device": "device",
}
SWITCHES = frozenset(
    """enforce_eager enable_prefix_caching enable_chunked_prefill disable_custom_all_reduce
    disable_sliding_window disable_cascade_attn calculate_kv_scales enable_expert_parallel
    async_scheduling language_model_only""".split()  # noqa: SIM905
)
NUMBERS = frozenset(
    """max_model_len gpu_memory_utilization kv_cache_memory_bytes max_num_seqs block_size seed
    max_num_batched_tokens cpu_offload_gb num_gpu_blocks_override optimization_level
    long_prefill_token_threshold""".split()  # noqa: SIM905
)
WORDS = frozenset(
    """quantization revision tokenizer_revision moe_backend mamba_cache_dtype
    mamba_ssm_cache_dtype""".split()  # noqa: SIM905
)
# The other values of these import a class, unpickle a file or join a cluster.
CHOICES = {
    "load_format": ("auto", "safetensors", "dummy", "bitsandbytes", "gguf", "mistral"),
    "tokenizer_mode": ("auto", "hf", "slow", "mistral"),
    "distributed_executor_backend": ("mp", "uni"),
    "model_impl": ("auto", "vllm", "transformers"),
}
# JSON arguments, and those of their keys that name neither code nor a path.
TABLES = {
    "hf_overrides": (
        *("rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings"),
        *("sliding_window", "attn_logit_softcapping", "final_logit_softcapping"),
    ),
    "compilation_config": (
        *("level", "mode", "custom_ops", "cudagraph_mode", "cudagraph_capture_sizes"),
    ),
    "attention_config": ("backend", "flash_attn_version"),
}
ATTENTION_VARIABLE = "VLLM_ATTENTION_BACKEND"
VARIABLES = frozenset(
    """VLLM_USE_V1 VLLM_MARLIN_USE_ATOMIC_ADD VLLM_MARLIN_INPUT_DTYPE VLLM_BATCH_INVARIANT
    VLLM_DISABLED_KERNELS VLLM_FLOAT32_MATMUL_PRECISION VLLM_FLASH_ATTN_VERSION
    VLLM_USE_TRITON_FLASH_ATTN VLLM_ALLOW_LONG_MAX_MODEL_LEN NVIDIA_TF32_OVERRIDE
    TRITON_F32_DEFAULT CUBLAS_WORKSPACE_CONFIG NCCL_ALGO NCCL_PROTO""".split()  # noqa: SIM905
)
KERNEL_OF_QUANTIZATION = {
    **dict.fromkeys(("marlin", "gptq_marlin", "awq_marlin"), "marlin"),
    **dict.fromkeys(("exllama", "exllamav2", "exllama_v2", "gptq_exllama"), "exllama"),
}
# A log line states these whether or not anybody chose them.
LOGGED_DEFAULTS = {
    "seed": "0",
    "enforce_eager": "false",
    "disable_custom_all_reduce": "false",
    "load_format": "auto",
    "tokenizer_mode": "auto",
    "pipeline_parallel_size": "1",
    "data_parallel_size": "1",
    "decode_context_parallel_size": "1",
}

_ALIASES = {
    **dict.fromkeys(("", "model_tag", "model_path", "model_id"), "model"),
    **dict.fromkeys(("tp", "tp_size"), "tensor_parallel_size"),
    "torch_dtype": "dtype",
    "q": "quantization",
    "ep": "enable_expert_parallel",
    "cc": "compilation_config",
    "ac": "attention_config",
    "o": "optimization_level",
    "max_seq_len": "max_model_len",
    "chunked_prefill_enabled": "enable_chunked_prefill",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
}
_KNOWN = sorted({*FIELDS, *SWITCHES, *NUMBERS, *WORDS, *CHOICES, *TABLES})
_SHORTEST_ABBREVIATION = 5
_ONE_SLIP = 0.92  # "disable_x" against "enable_x" stays below this


def canonical(typed: str) -> str:
    """vLLM's present name for an argument, from an older, shortened or slightly mistyped one."""
    name, dot, key = typed.lstrip("-").lower().replace("-", "_").partition(".")
    if name in _ALIASES or name in _KNOWN or name.startswith("no_"):
        return _ALIASES.get(name, name) + dot + key
    longer = [known for known in _KNOWN if known.startswith(name)]
    if len(longer) != 1 or len(name) < _SHORTEST_ABBREVIATION:
        longer = difflib.get_close_matches(name, _KNOWN, n=1, cutoff=_ONE_SLIP)
    return (longer[0] if longer else name) + dot + key


def stands_alone(flag: str) -> bool:
    """Whether a flag takes no value, so that the word after it may be the model."""
    name = canonical(flag)
    return name in SWITCHES or name.startswith(("enable_", "disable_", "no_", "trust_", "skip_"))
