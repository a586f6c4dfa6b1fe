"""A tiny random checkpoint of any text family, with each kind of layer that the family has."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.tiny import byte_tokenizer, tiny_model
from workbench.base.files import read_json
from workbench.checkpoint.skeleton import quiet_transformers

_WINDOW = 16  # shorter than the prompt
# For any family whose config has the setting, and does not switch it off.
_SMALL: dict[str, Any] = {
    **dict.fromkeys(
        (
            "sliding_window",
            "sliding_window_size",
        ),
        _WINDOW,
    ),
    **dict.fromkeys(("n_routed_experts", "num_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("moe_k", "moe_topk", "num_experts_per_token"), 2),
    **dict.fromkeys(("n_group", "num_expert_group"), 2),
    **dict.fromkeys(("topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "mamba_d_head", "mamba_head_dim"), 32),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 16),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "state_size"), 16),
    **dict.fromkeys(("chunk_size", "mamba_chunk_size", "query_pre_attn_scalar"), 16),
    **dict.fromkeys(("time_step_rank", "mamba_dt_rank", "laurel_rank", "adapter_rank"), 8),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("n_groups", "linear_num_key_heads", "sliding_window_pattern"), 2),
    **dict.fromkeys(("ffn_hidden_size", "intermediate_size_mlp"), 128),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 64),
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 16,
}
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "conv_dim": 64}
# Much of what follows is stated by the makers' checkpoints, and so read by vLLM, where transformers
# assumes it or has another name for it.
_BIASED = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
}
# vLLM's window is a token longer than transformers' for Cohere 2, and a token shorter for MiMo.
# The two agree only on sequences that fit in it.
_UNFILLED_WINDOW = 64
_OWN: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": _BIASED,
    "cohere2": {"sliding_window": _UNFILLED_WINDOW},
    "cohere2_moe": {"sliding_window": _UNFILLED_WINDOW},
    "dbrx": {
        "d_model": 64,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "topk_method": "greedy",
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v3": _BIASED,
    "deepseek_v32": _BIASED,
    "deepseek_v4": {"head_dim": 512},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "ergo": {
        "global_attention_every_n_layers": 2,
        "head_dim": 16,
        "first_dense_intermediate_size": 128,
    },
    "falcon": {"num_kv_heads": 1, "ffn_hidden_size": 256},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"intermediate_size": [128, 128], "num_kv_shared_layers": 0},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 32},
    "glm4_moe": {"head_dim": 16, "use_qk_norm": True},
    "glm4_moe_lite": _BIASED,
    "glm_moe_dsa": _BIASED,
    "gpt_bigcode": {"num_key_value_heads": None},
    "gpt_oss": {"max_position_embeddings": 131072},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": _LINEAR,
    "granitemoeshared": {"shared_intermediate_size": 64},
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 1, "L_cycles": 2, "num_hidden_layers": 6},
    "hunyuan_v1_moe": {"num_experts": 4},
    "hy_v3": _BIASED | {"expert_hidden_dim": 32, "route_norm": True, "qk_norm": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": _SLIDING | {"num_attention_heads_per_layer": [4, 4]},
    "lfm2": _CONVOLVED | {"full_attn_idxs": [1], "block_dim": 64, "block_ff_dim": 128},
    "lfm2_moe": _CONVOLVED,
    # The chunk must be a multiple of the cache's block size.
    "llama4_text": {"attention_chunk_size": 128, "num_experts_per_tok": 1},
    "longcat_flash": {
        "num_layers": 2,
        "num_hidden_layers": 4,
        "head_dim": 16,
        "zero_expert_num": 2,
        "zero_expert_type": "identity",
        "expert_ffn_hidden_size": 32,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"num_heads": 8},
    "mellum": _SLIDING,
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "head_dim": 24,
        "v_head_dim": 24,  # vLLM has only GPU backends for values narrower than the keys
        "swa_head_dim": 24,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "sliding_window_size": _UNFILLED_WINDOW,
        "sliding_window": _UNFILLED_WINDOW,
        "add_swa_attention_sink_bias": True,
        "layernorm_epsilon": 1e-5,
        "partial_rotary_factor": 0.334,
        "swa_rope_theta": 10000.0,
        "rope_theta": 5000000.0,
    },
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"num_hidden_layers": 4},
    "phi3": {"original_max_position_embeddings": 1024},
    "qwen4_exp_text": {
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"],
        "hybrid_layer_ids": [1],
        "num_key_value_heads": 4,
        "head_dim": None,
    },
}
_AS_IN_MEMORY = ("olmo_hybrid",)  # vLLM does not know the names that transformers saves it under
# What vLLM reads from the makers' config.json, and transformers does not write there.
_WRITTEN: dict[str, dict[str, Any]] = {
    "ergo": {"local_attention_window": _WINDOW},
    "param2moe": {"architectures": ["Param2MoEForCausalLM"]},
    "sarvam_mla": {"architectures": ["SarvamMLAForCausalLM"]},
    "sarvam_moe": {"architectures": ["SarvamMoEForCausalLM"]},
}


def _settings(family: str) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING

    with quiet_transformers():
        default = CONFIG_MAPPING[family]()
    known = default.to_dict()
    settings = {key: value for key, value in _SMALL.items() if known.get(key)}
    # A list with an entry for each layer keeps each of its values once.
    kinds = {
        key: list(dict.fromkeys(value))
        for key, value in known.items()
        if isinstance(value, list) and len(value) == default.num_hidden_layers
    }
    depth = max([2, *(len(v) for v in kinds.values() if isinstance(v[0], str))])
    settings |= {key: (v + v[-1:] * depth)[:depth] for key, v in kinds.items()}
    settings |= _LATENT if "kv_lora_rank" in known else {}
    return settings | {"num_hidden_layers": depth} | _OWN.get(family, {})


def family_model(family: str, **settings: Any) -> Any:
    model = tiny_model(family, **_settings(family) | settings)
    if family == "axk1":  # the makers store this norm for dense layers too, and vLLM requires it
        model.model.layers[0].mlp.post_mlp_layernorm = torch.nn.RMSNorm(model.config.hidden_size)
    generator = torch.Generator().manual_seed(0)
    for name, value in model.state_dict().items():
        if name.endswith(("correction_bias", "expert_bias")):  # often a buffer, and so still zero
            value.normal_(0, 0.1, generator=generator)
    return model.bfloat16()


def write_checkpoint(family: str, folder: Path, healthy: bool = True, **settings: Any) -> None:
    """A `healthy` one avoids what vLLM is known to read otherwise than transformers wrote it."""
    model = family_model(family, **settings)
    with quiet_transformers():
        model.save_pretrained(folder, save_original_format=family not in _AS_IN_MEMORY)
    config = folder / "config.json"
    config.write_text(json.dumps(read_json(config) | (_WRITTEN.get(family, {}) if healthy else {})))
    byte_tokenizer().save_pretrained(folder)
