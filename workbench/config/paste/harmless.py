"""What a paste may leave out with no gap: settings that cannot move a logit, and defaults.

A setting is harmless if it changes neither the tokens that a prompt becomes nor how they are
computed. Those that only pick a machine's cards, cores and memory count as harmless, since the run
is on this machine. A pattern names a whole family only where every member is harmless.
"""

from __future__ import annotations

import re


def _any_of(*families: str) -> re.Pattern[str]:
    return re.compile("|".join(" ".join(families).split()))


_ARGUMENTS = _any_of(
    # The HTTP server, and who may ask what of it
    r"""host port uds grpc(_port)? root_path headless api_server_count api_key (hf_|auth_)?token
    ssl_\w+ enable_ssl_refresh allow_credentials allowed_(origins|methods|headers) h11_\w+
    allowed_(local_media_path|media_domains) served_model_name sse_keep_alive_interval
    disable_fastapi_docs enable_offline_docs disable_frontend_multiprocessing engine_use_ray
    enable_(request_id_headers|tokenizer_info_endpoint|scale_out)
    trust_request_\w+ max_logprobs max_num_queued_\w+ subparser dispatch_function""",
    # What is made of the tokens once they are chosen
    r"""response_role return_tokens_as_token_ids enable_auto_tool_choice tool_call_parser
    enable_reasoning stream_interval reasoning_parser cohere_is_reasoning_model
    enable_(prompt_tokens_details|force_include_usage)
    fingerprint_(mode|value) multi_step_stream_outputs use_cached_outputs
    (use|disable)_async_output_proc""",
    # Logs, metrics and profiles
    r"""(uvicorn_)?log_\w+ logging_config (enable|disable)_(uvicorn_)?(access_)?log(ging)?(_\w+)?
    max_log_len aggregate_engine_logging use_tqdm(_on_load)? \w+_metrics(_sample|_for_version)?
    enable_server_load_tracking otlp_traces_endpoint collect_detailed_traces jit_monitor_\w+
    custom_histogram_buckets enable_layerwise_nvtx_tracing enable_mm_processor_stats
    (profiler|observability|watchdog|kv_events)_config ray_workers_use_nsight""",
    # Where and how fast things run or load
    r"""download_dir safetensors_prefetch_\w+ max_parallel_loading_workers swap_space
    tokenizer_pool_\w+ renderer_num_workers skip_mm_profiling device_ids numa_bind\w* node_rank
    master_(addr|port) data_parallel_(address|rpc_port|supervisor_port) dp_supervisor_\w+
    (cpu_)?distributed_timeout_seconds shutdown_timeout fail_on_environ_validation""",
    # The length of lm_eval's answers, which `new_tokens` sets here
    "max_gen_toks",
)
# lm_eval's own flags. They pick the questions and keep the answers; the prompts here are yours.
_HARNESS = _any_of(
    r"""tasks num_fewshot limit samples output_path log_samples use_cache cache_requests
    check_integrity write_out show_config include_path verbosity (wandb|trackio)_\w*args
    hf_hub_log_args predict_only seed device confirm_run_unsafe_code metadata"""
)
_VARIABLES = _any_of(
    r"""(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES CUDA_(DEVICE_ORDER|HOME|VERSION|MODULE_LOADING)
    NVIDIA_(DRIVER_CAPABILITIES|REQUIRE_CUDA|PRODUCT_NAME) PYTORCH_(CUDA_|HIP_)?ALLOC_CONF
    PYTORCH_NVML_BASED_CUDA_CHECK TORCHINDUCTOR_COMPILE_THREADS TORCH_LOGS
    (TRITON|TORCHINDUCTOR)_CACHE_DIR NCCL_(DEBUG\w*|VERSION|TIMEOUT|IB_HCA|IB_GID_INDEX)
    (NCCL|GLOO|TP)_SOCKET_IFNAME MASTER_(ADDR|PORT) MAX_JOBS NVCC_THREADS
    HF_(HOME|ENDPOINT|TOKEN\w*|\w+_CACHE|ALLOW_CODE_EVAL|(HUB|XET|DATASETS|EVALUATE)_\w+)
    (HTTPS?|FTP|ALL|NO)_PROXY
    HUGGING_?FACE_\w+ TRANSFORMERS_(CACHE|OFFLINE|VERBOSITY) TOKENIZERS_PARALLELISM
    MODELSCOPE_\w+ (AWS|S3|WANDB|OPENAI|OTEL|XDG|PROMETHEUS)_\w+ SAFETENSORS_FAST_GPU
    RAY_(DEDUP_LOGS|ADDRESS) PATH HOME TMPDIR TZ LANG LC_\w+ (NO|FORCE)_COLOR DO_NOT_TRACK
    PYTHON(UNBUFFERED|FAULTHANDLER|WARNINGS|HASHSEED)""",
    # vLLM's servers, logs, time-outs, caches and processes
    r"""VLLM_(API_KEY|HOST_IP|LOOPBACK_IP|PORT|RPC_BASE_PATH|SERVER_DEV_MODE)
    VLLM_(LOG|LOGGING|USAGE|HTTP|DEBUG|BUILD|MEDIA_CACHE|MEDIA_FETCH)(_\w+)? VLLM_\w*TIMEOUT\w*
    VLLM_(CONFIGURE_LOGGING|DISABLE_LOG_LOGO|TRACE_FUNCTION|NO_USAGE_STATS|DO_NOT_TRACK|IMAGE_TAG)
    VLLM_(CACHE_ROOT|CONFIG_ROOT|ASSETS_CACHE|\w+_FOR_PROFILING|TORCH_PROFILER_\w+|GC_DEBUG)
    VLLM_(WORKER_MULTIPROC_METHOD|ENABLE_V1_MULTIPROCESSING|KEEP_ALIVE_ON_ENGINE_DEATH)
    VLLM_(CPU_KVCACHE_SPACE|CPU_OMP_THREADS_BIND|CPU_NUM_OF_RESERVED_CPU|USE_PRECOMPILED\w*)
    VLLM_(DEEP_GEMM_WARMUP|MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS|ALLOW_INSECURE_SERIALIZATION)
    VLLM_(SKIP_MODEL_NAME_VALIDATION|ENABLE_RESPONSES_API_STORE|COMPUTE_NANS_IN_LOGITS)
    VLLM_(RINGBUFFER_WARNING_INTERVAL|NO_DEPRECATION_WARNING|SLEEP_WHEN_IDLE)""",
)


def _table(text: str) -> dict[str, list[str]]:
    entries = (entry.partition("=") for entry in text.split())
    return {name: values.lower().split("|") for name, _, values in entries}


# Defaults, where `|` parts values that mean the same. `null` is always one.
_DEFAULTS = _table(
    """VLLM_USE_V1=1 tensor_parallel_size=1 pipeline_parallel_size=1 data_parallel_size=1 nnodes=1
    decode_context_parallel_size=1 prefill_context_parallel_size=1 data_parallel_backend=mp
    dcp_kv_cache_interleave_size=1 cp_kv_cache_interleave_size=1 dcp_comm_backend=ag_rs
    all2all_backend=allgather_reducescatter expert_placement_strategy=linear dp_sync_interval=16
    dbo_decode_token_threshold=32 dbo_prefill_token_threshold=512 enable_dbo=false
    enable_eplb=false eplb_window_size=1000 eplb_step_interval=3000 eplb_config.window_size=1000
    eplb_config.step_interval=3000 eplb_config.use_async=true eplb_config.policy=default
    fault_tolerance_config.engine_recovery_timeout_sec=120 worker_cls=auto

    task=auto|generate runner=auto|generate convert=auto|none revision=main tokenizer_revision=main
    gpu_memory_utilization=0.92 logprobs_mode=raw_logprobs trust_remote_code=false
    skip_tokenizer_init=false chat_template_content_format=auto sleep_mode_backend=cumem
    enable_sleep_mode=false ignore_patterns=[]|["original/**/*"] pt_load_map_location=cpu
    guided_decoding_backend=auto enable_flash_late_interaction=true device_config=cuda
    safetensors_load_strategy=lazy|eager|prefetch cohere_format=cmd4 enable_prompt_embeds=false
    enable_mm_embeds=false exclude_tools_when_tool_choice_none=false VLLM_USE_MODELSCOPE=0|false

    enable_prefix_caching=null enable_chunked_prefill=null async_scheduling=null
    disable_cascade_attn=null disable_hybrid_kv_cache_manager=null dcp_q_replicate=null
    enable_batch_sharded_sampling=null mm_device_do_normalize=null
    prefix_caching_hash_algo=sha256 use_v2_block_manager=true swa_bounded_replay=true
    replayssm_buffer_len=16 kv_offloading_backend=native offload_num_in_group=1 max_paddings=256
    offload_prefetch_step=1 scheduling_policy=fcfs scheduler_reserve_full_isl=true
    scheduler_cls=vllm.core.scheduler.Scheduler prefill_schedule_interval=1 num_scheduler_steps=1
    max_num_partial_prefills=1 max_long_partial_prefills=1 mamba_backend=triton

    enable_lora=false max_loras=1 max_lora_rank=16 lora_extra_vocab_size=256 lora_dtype=auto
    max_prompt_adapters=1 max_prompt_adapter_token=0
    spec_decoding_acceptance_method=rejection_sampler

    mm_processor_cache_gb=4 mm_processor_cache_type=lru mm_hasher_algorithm=blake3
    mm_shm_cache_max_object_size_mb=128 mm_encoder_tp_mode=weights mm_tensor_ipc=direct_rpc
    mm_encoder_fp8_scale_save_margin=1.5 video_pruning_method=evs

    optimization_level=2 performance_mode=balanced max_seq_len_to_capture=8192
    max_context_len_to_capture=8192 cuda_graph_sizes=[] enable_flashinfer_autotune=null
    compilation_config.mode=3 compilation_config.level=3 compilation_config.backend=|inductor
    compilation_config.cudagraph_mode=FULL_AND_PIECEWISE|[2,1] compilation_config.use_inductor=true
    compilation_config.use_cudagraph=true compilation_config.compile_cache_save_format=binary
    compilation_config.cudagraph_decoder_replay=true
    compilation_config.cudagraph_specialize_lora=true
    compilation_config.decoder_replay_trim_threshold=768
    compilation_config.inductor_compile_config.combo_kernels=true
    compilation_config.inductor_compile_config.benchmark_combo_kernel=true
    compilation_config.dynamic_shapes_config.type=backed
    attention_config.minimax_m3_msa_decode_backend=triton attention_config.use_trtllm_attention=null
    attention_config.flash_attn_max_num_splits_for_cuda_graph=32
    attention_config.tokenspeed_mla_min_split_kv=1
    attention_config.tq_max_kv_splits_for_cuda_graph=32
    attention_config.trtllm_ragged_backend=trtllm-gen
    attention_config.indexer_tp_shard_min_rows=65536
    kernel_config.enable_cutedsl_warmup=true kernel_config.enable_jit_warmup=true
    kernel_config.enable_flashinfer_autotune=null

    apply_chat_template=false"""
)
# The defaults of earlier releases. In a list of every argument they show no choice; typed, they do.
_FORMER_DEFAULTS = _table(
    """gpu_memory_utilization=0.9 guided_decoding_backend=outlines|xgrammar cuda_graph_sizes=[512]
    prefix_caching_hash_algo=builtin use_v2_block_manager=false eplb_config.use_async=false"""
)
# Until 0.6 these had values of their own. Later releases work them out, and list them as None.
_EARLY_DEFAULTS = _table(
    "block_size=16 max_num_seqs=256 enable_prefix_caching=false enable_chunked_prefill=false"
)
_EMPTY = ("null", "false", "0", "0.0", "", "[]", "{}", "auto")


def is_harmless_argument(name: str) -> bool:
    return bool(_ARGUMENTS.fullmatch(name))


def is_harmless_to_harness(name: str) -> bool:
    return bool(_HARNESS.fullmatch(name))


def is_harmless_variable(name: str) -> bool:
    """No library that computes reads a name in lower case."""
    return name.islower() or bool(_VARIABLES.fullmatch(name))


def is_default(name: str, value: str) -> bool:
    return value.lower().replace(" ", "") in ("null", *_DEFAULTS.get(name, ()))


def is_unchosen(name: str, value: str, early: bool = False) -> bool:
    """The same, in a list of every argument. There, an empty value of any other name is one too."""
    if early and value.lower() in _EARLY_DEFAULTS.get(name, ()):
        return True
    if value.lower() in _FORMER_DEFAULTS.get(name, ()):
        return True
    return is_default(name, value) or (name not in _DEFAULTS and value.lower() in _EMPTY)
