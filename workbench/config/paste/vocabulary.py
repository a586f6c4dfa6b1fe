"""vLLM's names for what a paste may set, from the source of 0.33 and the logs of earlier releases.

A setting that is neither here nor in `harmless.py` is a gap.
"""

from __future__ import annotations

import difflib
import re
from functools import lru_cache

from workbench.config.paste.harmless import is_harmless_argument


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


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
SWITCHES = _names(
    """enforce_eager enable_prefix_caching enable_chunked_prefill disable_custom_all_reduce
    disable_sliding_window disable_cascade_attn calculate_kv_scales enable_expert_parallel
    async_scheduling language_model_only enable_flashinfer_autotune allow_deprecated_quantization
    disable_hybrid_kv_cache_manager disable_chunked_mm_input enable_ep_weight_filter
    enable_mamba_cache_stochastic_rounding enable_lora"""
)
NUMBERS = _names(
    """max_model_len gpu_memory_utilization kv_cache_memory_bytes max_num_seqs block_size seed
    max_num_batched_tokens cpu_offload_gb num_gpu_blocks_override optimization_level
    long_prefill_token_threshold pipeline_parallel_size data_parallel_size mamba_block_size
    max_cudagraph_capture_size mamba_cache_philox_rounds max_loras max_lora_rank"""
)
WORDS = _names(
    """quantization revision tokenizer_revision moe_backend mamba_cache_dtype all2all_backend
    mamba_ssm_cache_dtype expert_placement_strategy performance_mode gdn_prefill_backend
    kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend mm_encoder_attn_backend
    mm_encoder_attn_dtype lora_dtype"""
)
# The other values of these import a class, read a path, unpickle a file or join a cluster.
CHOICES = {
    "load_format": ("auto", "safetensors", "dummy", "bitsandbytes", "gguf", "mistral"),
    "config_format": ("auto", "hf", "mistral"),
    "tokenizer_mode": ("auto", "hf", "slow", "mistral"),
    "distributed_executor_backend": ("mp", "uni"),
    "model_impl": ("auto", "vllm", "transformers"),
    "generation_config": ("auto", "vllm"),
}
# JSON arguments, and those of their keys that name neither code nor a path.
TABLES = {
    "hf_overrides": _names(
        """rope_scaling rope_parameters rope_theta max_position_embeddings sliding_window
        attn_logit_softcapping final_logit_softcapping"""
    ),
    "compilation_config": _names(
        """mode custom_ops cudagraph_mode cudagraph_capture_sizes max_cudagraph_capture_size
        compile_sizes pass_config use_inductor_graph_partition"""
    ),
    "attention_config": _names(
        """backend flash_attn_version use_trtllm_attention disable_flashinfer_q_quantization
        use_prefill_query_quantization flash_attn_max_num_splits_for_cuda_graph"""
    ),
    "kernel_config": _names(
        "moe_backend linear_backend sparse_indexer_topk_backend enable_flashinfer_autotune"
    ),
    "override_generation_config": _names(
        "temperature top_k top_p min_p repetition_penalty max_new_tokens"
    ),
    "speculative_config": _names(
        "method num_speculative_tokens prompt_lookup_max prompt_lookup_min"
    ),
    "limit_mm_per_prompt": _names("image video audio"),
    "mm_processor_kwargs": _names("min_pixels max_pixels size num_crops do_pan_and_scan"),
}
APPLIED = frozenset({*FIELDS, *SWITCHES, *NUMBERS, *WORDS, *CHOICES, *TABLES})
# Never applied. They are listed so that none is taken for a slip in another name, and because
# their values are known not to be credentials.
WITHHELD = _names(
    """tokenizer chat_template chat_template_content_format default_chat_template_kwargs config
    task runner convert worker_cls worker_extension_cls scheduler_cls logits_processors nnodes
    lora_modules spec_method
    spec_model spec_tokens speculative_model num_speculative_tokens kv_transfer_config
    decode_context_parallel_size prefill_context_parallel_size quantization_config eplb_config
    structured_outputs_config guided_decoding_backend hf_config_path code_revision mamba_cache_mode
    data_parallel_size_local data_parallel_backend mamba_backend prefix_caching_hash_algo
    kv_cache_dtype_skip_layers mm_encoder_tp_mode gen_kwargs add_bos_token cohere_format
    safetensors_load_strategy enable_prompt_embeds enable_mm_embeds tool_parser_plugin
    reasoning_parser_plugin exclude_tools_when_tool_choice_none"""
)

# Variables whose values are plain words, by the platform on which they act.
ATTENTION_VARIABLE = "VLLM_ATTENTION_BACKEND"
VARIABLES = {
    "any": _names(
        """VLLM_USE_V1 VLLM_DISABLED_KERNELS VLLM_FLOAT32_MATMUL_PRECISION VLLM_MLA_DISABLE
        VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_PP_LAYER_PARTITION VLLM_SSM_CONV_STATE_LAYOUT
        VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE OMP_NUM_THREADS MKL_NUM_THREADS"""
    ),
    "gpu": _names(
        """VLLM_USE_V2_MODEL_RUNNER VLLM_BATCH_INVARIANT VLLM_USE_TRITON_FLASH_ATTN
        VLLM_USE_TRITON_AWQ VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_KV_CACHE_LAYOUT VLLM_DISABLE_PYNCCL
        VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE
        VLLM_GDN_DECODE_KERNEL VLLM_MOE_SKIP_PADDING VLLM_USE_STANDALONE_COMPILE
        VLLM_USE_AOT_COMPILE VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_DISABLE_COMPILE_CACHE
        VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING
        VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD
        VLLM_SKIP_P2P_CHECK TRITON_F32_DEFAULT NCCL_ALGO NCCL_PROTO NCCL_P2P_DISABLE
        NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_CUMEM_ENABLE CUDA_LAUNCH_BLOCKING"""
    ),
    "cuda": _names(
        """VLLM_MARLIN_USE_ATOMIC_ADD VLLM_MARLIN_INPUT_DTYPE VLLM_FLASH_ATTN_VERSION
        VLLM_USE_DEEP_GEMM VLLM_MOE_USE_DEEP_GEMM VLLM_USE_DEEP_GEMM_E8M0
        VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER
        VLLM_USE_FLASHINFER_MOE_INT4 VLLM_FLASHINFER_ALLREDUCE_BACKEND VLLM_ALLREDUCE_USE_SYMM_MEM
        VLLM_ALLREDUCE_USE_FLASHINFER VLLM_USE_NCCL_SYMM_MEM VLLM_HUMMING_USE_F16_ACCUM
        VLLM_HUMMING_MOE_GEMM_TYPE VLLM_B12X_MOE_FP4_FORCE_A16 VLLM_USE_OINK_OPS
        VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE VLLM_ENABLE_GEMM_RS NCCL_NVLS_ENABLE
        NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE CUBLAS_WORKSPACE_CONFIG"""
    ),
}
_ROCM_VARIABLE = re.compile(r"VLLM_ROCM_(USE_|AITER_|QUICK_REDUCE_|FP8_|MOE_|SHUFFLE_)\w+")
# The variables of vLLM and of the libraries under it.
LIBRARY_VARIABLE = re.compile(
    r"(?:VLLM|NCCL|RCCL|CUDA|CUBLAS\w*?|CUDNN|NVIDIA|TRITON|(?:PY)?TORCH\w*?|FLASHINFER|HIP\w*?|HSA"
    r"|ROCM|AITER|ONEDNN|DNNL|LMCACHE|LD)_[A-Z0-9_]+|PYTHONPATH"
)

_ALIASES = {
    **dict.fromkeys(("", "model_tag", "model_path", "model_id", "pretrained"), "model"),
    **dict.fromkeys(("tp", "tp_size"), "tensor_parallel_size"),
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpb": "data_parallel_backend",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "n": "nnodes",
    "device_memory_utilization": "gpu_memory_utilization",
    "r": "node_rank",
    "asc": "api_server_count",
    "torch_dtype": "dtype",
    "device_config": "device",
    "q": "quantization",
    "ep": "enable_expert_parallel",
    "cc": "compilation_config",
    "ac": "attention_config",
    "sc": "speculative_config",
    "o": "optimization_level",
    **dict.fromkeys(("max_seq_len", "max_length"), "max_model_len"),
    "chunked_prefill_enabled": "enable_chunked_prefill",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "cudagraph_capture_sizes": "compilation_config.cudagraph_capture_sizes",
}
_KNOWN = sorted(APPLIED | WITHHELD)
_OPPOSITE = {"enable": "disable", "disable": "enable"}  # vLLM takes either as the other's `no`
_SHORTEST_ABBREVIATION = 5
_ONE_SLIP = 0.92  # "disable_x" against "enable_x" stays below this
_VALUELESS = re.compile(
    r"(enable|disable|no|trust|skip|use|return|allow|exclude)_(?!access_log_for)\w+|\w+_lb|headless"
    r"|grpc|tokens_only|fully_sharded_loras|numa_bind|interleave_mm_strings|log_error_stack"
    r"|kv_sharing_fast_prefill|mm_encoder_only|monokernel|(kv_cache|cudagraph)_metrics"
    r"|aggregate_engine_logging|\w+_use_(ray|nsight)|\w+_(verbose|adaptive|replicate|normalize)"
    r"|cohere_is_\w+|swa_bounded_replay|specialize_active_lora|scheduler_reserve_full_isl"
    r"|sleep_mode_offload_cudagraph|fail_on_environ_validation"
)
_LISTS = re.compile(
    r"served_model_name|\w+_(modules|sizes|domains|processors|patterns|layers|params|traces|names)"
    r"|numa_bind_\w+"
)


def _spelling(typed: str) -> tuple[str, str]:
    name, dot, key = typed.lstrip("-").partition(".")
    return name.lower().replace("-", "_"), dot + key


def is_exact(typed: str) -> bool:
    """Whether this is the whole of a known name."""
    name = _spelling(typed)[0].removeprefix("no_")
    return name in _ALIASES or name in _KNOWN or is_harmless_argument(name)


@lru_cache(maxsize=1024)
def canonical(typed: str) -> str:
    """vLLM's present name for an argument, from an older, shortened or slightly mistyped one."""
    name, key = _spelling(typed)
    if is_exact(name) or name.startswith("no_"):
        return _ALIASES.get(name, name) + key
    prefix, _, subject = name.partition("_")
    if prefix in _OPPOSITE and is_exact(f"{_OPPOSITE[prefix]}_{subject}"):
        return f"no_{_OPPOSITE[prefix]}_{subject}"
    longer = [known for known in _KNOWN if known.startswith(name)]
    if len(name) >= _SHORTEST_ABBREVIATION and longer and all(longer[0] in k for k in longer):
        return longer[0] + key
    return next(iter(difflib.get_close_matches(name, _KNOWN, n=1, cutoff=_ONE_SLIP)), name) + key


def stands_alone(flag: str) -> bool:
    """Whether a flag takes no value, so that the word after it may be the model."""
    name = canonical(flag)
    return name in SWITCHES or bool(_VALUELESS.fullmatch(name))


def takes_several(flag: str) -> bool:
    return bool(_LISTS.fullmatch(_spelling(flag)[0]))


def is_cut_name(left: str, right: str) -> bool:
    """Whether the end of one line and the start of the next are one flag or variable."""
    whole = left + right
    if not whole.startswith("-"):
        return platform_of(whole) is not None or whole == ATTENTION_VARIABLE
    name = _spelling(whole)[0].removeprefix("no_")
    return name in _KNOWN or (
        is_harmless_argument(name) and not (left.strip("-") and is_exact(left))
    )


def platform_of(variable: str) -> str | None:
    """Where a variable acts: any, gpu, cuda or rocm. None if a paste may not set it."""
    listed = (platform for platform, names in VARIABLES.items() if variable in names)
    return "rocm" if _ROCM_VARIABLE.fullmatch(variable) else next(listed, None)
