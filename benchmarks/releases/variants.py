"""The tiny models of the sweep: a family, and settings that make its features act on few tokens."""

from __future__ import annotations

Settings = dict[str, object]
SMALL: Settings = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEAD: Settings = {"head_dim": 16}
_MHA: Settings = {"num_key_value_heads": None}
_WINDOW: Settings = {"sliding_window": 16}
_GEMMA: Settings = _HEAD | {"query_pre_attn_scalar": 16, "sliding_window": 512}
_UNCAPPED: Settings = {"attn_logit_softcapping": 1e6, "final_logit_softcapping": 1e6}
_MOE: Settings = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_YARN: Settings = {"rope_type": "yarn", "type": "yarn", "factor": 4.0}
_LLAMA3: Settings = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_NO_ATTENTION: Settings = dict.fromkeys(["num_attention_heads", "num_key_value_heads"])
_MAMBA2: Settings = _NO_ATTENTION | {
    **{"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 256},
    "intermediate_size": None,
}
_BAMBA: Settings = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
_MLA: Settings = _MOE | {
    **{"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
    **{"v_head_dim": 16, "n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    **{"first_k_dense_replace": 1, "num_key_value_heads": 4},
}
_LLAMA4: Settings = _HEAD | {"num_local_experts": 4, "intermediate_size_mlp": 128}
_LONG: Settings = {"short_factor": [1.0] * 8, "long_factor": [1.0 + n for n in range(8)]}
_ALIBI: Settings = _MHA | {"alibi": True, "multi_query": False, "parallel_attn": False}
_GPT_OSS: Settings = _HEAD | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}

# By "family" or "family/feature".
VARIANTS: dict[str, Settings] = {
    "llama": {},
    "llama/linear_rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama/llama3_rope": {
        "rope_scaling": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "llama/yarn": {"rope_scaling": _YARN | {"original_max_position_embeddings": 256}},
    "llama/yarn_mscale": {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "llama/yarn_untruncated": {"rope_scaling": _YARN | {"truncate": False}},
    "llama/rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    "mistral": {"sliding_window": 512},
    "mistral/window": _WINDOW,
    "mistral/yarn": {"sliding_window": 512, "rope_scaling": _YARN},
    "mixtral": {"num_local_experts": 4},
    "mixtral/window": _WINDOW | {"num_local_experts": 4},
    "qwen2": {},
    "qwen2/window": _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen2/window_off": _WINDOW | {"use_sliding_window": False},
    "qwen2/yarn": {"rope_scaling": _YARN},
    "qwen2_moe": _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3": _HEAD,
    "qwen3/window": _HEAD | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3_moe": _HEAD | _MOE | {"num_experts": 4, "norm_topk_prob": True},
    "gemma": _HEAD | {"hidden_act": "gelu_pytorch_tanh"},
    "gemma/gelu": _HEAD | {"hidden_act": "gelu"},
    "gemma/silu": _HEAD | {"hidden_act": "silu"},
    "gemma2": _GEMMA | _UNCAPPED,
    "gemma2/soft_cap": _GEMMA | _UNCAPPED | {"attn_logit_softcapping": 2.0},
    "gemma2/final_cap": _GEMMA | _UNCAPPED | {"final_logit_softcapping": 2.0},
    "gemma2/scalar": _GEMMA | _UNCAPPED | {"query_pre_attn_scalar": 9},
    "gemma2/window": _GEMMA | _UNCAPPED | _WINDOW,
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text/window": _GEMMA | _WINDOW | {"sliding_window_pattern": 2},
    "gemma3_text/soft_cap": _GEMMA | {"attn_logit_softcapping": 2.0},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "attention_window_size": 16},
    "phi": _MHA,
    "phi3": {},
    "phi3/window": _WINDOW,
    "phi3/partial_rope": {"partial_rotary_factor": 0.5},
    "phi3/longrope": {
        "original_max_position_embeddings": 256,
        "rope_scaling": {"type": "longrope", **_LONG},
    },
    "phimoe": {"num_local_experts": 4},
    "starcoder2": {},
    "starcoder2/window": _WINDOW,
    "cohere": {},
    "cohere2/window": _WINDOW | {"sliding_window_pattern": 2},
    "olmo/clip": {"clip_qkv": 1.0},
    "olmo2": {},
    "olmoe": _MOE | {"num_experts": 4},
    "granite": {"attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 4.0},
    "granitemoe": {"num_local_experts": 4, "attention_multiplier": 0.1, "logits_scaling": 4.0},
    "stablelm": {},
    "stablelm/parallel": {"use_parallel_residual": True, "qk_layernorm": False},
    "persimmon": _MHA,
    "nemotron": {},
    "helium": _HEAD,
    "glm": _HEAD,
    "glm4": _HEAD,
    "gpt2": _MHA,
    "gpt2/layer_scale": _MHA | {"scale_attn_by_inverse_layer_idx": True},
    "gpt2/unscaled": _MHA | {"scale_attn_weights": False},
    "gpt_bigcode": _MHA,
    "gpt_bigcode/unscaled": _MHA | {"scale_attn_weights": False},
    "gpt_neox": _MHA,
    "gptj": _MHA | {"rotary_dim": 8},
    "opt": _MHA | {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "bloom": _MHA,
    "falcon": _MHA,
    "falcon/alibi": _ALIBI,
    "mamba": _NO_ATTENTION,
    "falcon_mamba": _NO_ATTENTION,
    "mamba2": _MAMBA2,
    "mamba2/chunks": _MAMBA2 | {"chunk_size": 16},
    "mamba2/groups": _MAMBA2 | {"n_groups": 2},
    "bamba": _BAMBA | {"attn_layer_indices": [1]},
    "bamba/groups": _BAMBA | {"attn_layer_indices": [1], "mamba_n_groups": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "zamba2/chunks": {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 16},
    "deepseek_v3": _MLA,
    "deepseek_v2/normalised": _MLA | {"norm_topk_prob": True},
    "deepseek_v2/yarn": _MLA | {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "llama4_text": _LLAMA4 | {"attn_temperature_tuning": True},
    "llama4_text/eps": _LLAMA4 | {"attn_temperature_tuning": True, "rms_norm_eps": 0.01},
    "llama4_text/chunks": _LLAMA4 | {"attn_temperature_tuning": True, "attention_chunk_size": 16},
    "gpt_oss": _GPT_OSS,
    "smollm3": {"no_rope_layer_interval": 2},
    "exaone4/window": _WINDOW | {"sliding_window_pattern": 2},
    "olmo3/window": _WINDOW | {"num_hidden_layers": 4},
    "olmo3/yarn": {"num_hidden_layers": 4, "rope_scaling": _YARN},
    "doge": {},
}


def settings_of(variant: str) -> tuple[str, Settings]:
    chosen = SMALL | VARIANTS[variant]
    return variant.partition("/")[0], {k: v for k, v in chosen.items() if v is not None}
