"""The real bugs, and the healthy pairs. The sweep shows that a release's logits differ; the module
and the cause are read from the difference between the two releases' sources.
"""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.releases.runs import Run

_ATTENTION, _LATER_ATTENTION = "model.layers.0.self_attn", "model.layers.1.self_attn"
_ROPE = f"model.rotary_emb {_ATTENTION}"  # until 4.45 or so, each attention had its own table


@dataclass(frozen=True)
class Bug:
    run: Run
    mechanism: str
    modules: str  # any of these is exact
    causes: str  # the keys and slips that would be true to name; none if the cause is neither
    is_ours: bool = False  # the installed release is wrong, or the config allows both readings
    held_out: bool = False


def _bug(run: str, mechanism: str, modules: str, causes: str = "", is_ours: bool = False) -> Bug:
    return Bug(Run(*run.split()), mechanism, modules, causes, is_ours)  # type: ignore[arg-type]


_FIT = [
    _bug("4.42.4 gemma2/soft_cap sdpa", "soft cap dropped", _ATTENTION, "attn_logit_softcapping"),
    _bug("4.38.1 mistral/window sdpa", "window ignored", _ATTENTION, "sliding_window"),
    _bug("4.44.2 starcoder2/window", "window ignored", _ATTENTION, "sliding_window"),
    _bug(
        "4.42.4 qwen2/window",
        "window ignored",
        _LATER_ATTENTION,
        "sliding_window use_sliding_window max_window_layers",
    ),
    _bug("4.46.3 qwen2/window", "window in every layer", _ATTENTION, "max_window_layers"),
    _bug("4.51.1 qwen3/window sdpa", "window in every layer", _ATTENTION, "max_window_layers"),
    _bug(
        "4.49.0 qwen2/window_off",
        "window that is switched off",
        _ATTENTION,
        "use_sliding_window sliding_window max_window_layers",
    ),
    _bug("4.40.2 starcoder2/window", "window off by one", _ATTENTION, "sliding_window"),
    _bug("4.46.3 gemma2/window", "cache rolls too early", _ATTENTION, "sliding_window"),
    _bug("4.49.0 cohere2/window", "cache rolls too early", _ATTENTION, "sliding_window"),
    _bug("4.51.1 gemma3_text", "cache rolls too early", _ATTENTION, "sliding_window"),
    _bug(
        "4.42.1 gemma2",
        "mask lets later tokens in",
        _LATER_ATTENTION,
        "later_tokens padding use_bidirectional_attention",
    ),
    _bug("4.57.6 doge sdpa", "mask lets later tokens in", _ATTENTION, "later_tokens"),
    _bug(
        "4.46.3 gpt2/unscaled sdpa",
        "scale of the scores",
        "transformer.h.0.attn",
        "scale_attn_weights",
    ),
    _bug("4.46.3 falcon/alibi", "ALiBi added twice", "transformer.h.0.self_attention"),
    _bug(
        "4.42.4 qwen2/yarn",
        "RoPE scaling ignored",
        _ROPE,
        "rope_scaling.rope_type rope_scaling.type",
    ),
    _bug(
        "4.49.0 llama/yarn_mscale",
        "YaRN's gain",
        _ROPE,
        "rope_scaling.mscale rope_scaling.mscale_all_dim",
    ),
    _bug("4.57.6 llama/rope_parameters", "RoPE base not read", _ROPE, "rope_parameters.rope_theta"),
    _bug("4.46.3 phi3/partial_rope", "partial RoPE ignored", _ROPE, "partial_rotary_factor"),
    _bug("4.57.6 olmo3/window", "RoPE base not read", f"{_ROPE} model", "rope_theta", is_ours=True),
    Bug(
        Run("4.38.1", "llama", length=600, autocast=True),
        "RoPE angles in 16 bits",
        _ROPE,
        "rope_precision",
    ),
    _bug(
        "4.38.1 gemma/gelu",
        "other activation",
        "model.layers.0.mlp.act_fn",
        "hidden_act",
        is_ours=True,
    ),
    _bug("4.44.2 gemma/silu", "other activation", "model.layers.0.mlp.act_fn", "hidden_act"),
    _bug("4.46.3 mamba2/chunks", "state between chunks", "backbone.layers.0.mixer", "chunk_size"),
    _bug("4.57.6 zamba2/chunks", "state between chunks", "model.layers.0.mamba", "chunk_size"),
    _bug("4.51.1 bamba/groups", "groups in another order", "model.layers.0.mamba", "groups"),
    _bug("4.57.6 bamba/groups", "norm not in groups", "model.layers.0.mamba.norm", "one_group"),
    _bug("4.40.2 mamba", "padding reaches the state", "backbone.layers.0.mixer", "padding"),
]
BUGS = _FIT

_HEALTHY = {
    "4.38.1": "llama mistral mixtral gemma qwen2 phi gpt2 gpt_neox opt bloom falcon",
    "4.42.4": "llama/linear_rope mistral/window gemma2 gemma2/final_cap phi3 cohere qwen2_moe",
    "4.46.3": "llama/llama3_rope mixtral/window gemma2/scalar granite olmoe mamba mamba2 jamba",
    "4.51.1": "llama/yarn qwen3 qwen3_moe olmo2 glm bamba phi3/partial_rope deepseek_v3",
    "4.57.6": "gemma3_text/window gpt_oss smollm3 cohere2/window llama4_text exaone4/window",
}
# Each variant in float32 or in bfloat16, and every third in both.
HEALTHY = [
    Run(release, variant, dtype=dtype)
    for release, variants in _HEALTHY.items()
    for n, variant in enumerate(variants.split())
    for dtype in ("float32", "bfloat16", "float16")
    if dtype == "float32" or n % 3 == ("bfloat16", "float16").index(dtype)
]
