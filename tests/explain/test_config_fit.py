"""Planted: B computes under other settings, or with a slip, and reports A's config."""

import pytest
import torch

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.kernels import modules_like
from benchmarks.kinds import BF16, FP32, build, long_prompt, twin
from benchmarks.parts import change_attention, change_output

ATTENTION = "model.layers.0.self_attn"


def misconfigured(family, stated, used, dtype=FP32):
    a = build(family, num_hidden_layers=2, **stated)
    b = twin(build(family, num_hidden_layers=2, **stated | used), dtype)
    for model in (a, b):
        model.set_attn_implementation("eager")
    b.config = a.config
    return a, b


def judged(a, b):
    return wb.compare(a, b, prompts=long_prompt(40), new_tokens=2)


def theta(value):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": value}}


@pytest.mark.parametrize(
    ("family", "key", "stated", "used", "dtype", "module"),
    [
        ("mistral", "sliding_window", 16, None, BF16, "self_attn"),
        ("mistral", "sliding_window", 16, 15, FP32, "self_attn"),
        ("granite", "attention_multiplier", 0.3, 0.17, FP32, "self_attn"),
        ("llama", "hidden_act", "silu", "gelu", BF16, "mlp.act_fn"),
        ("llama", "rms_norm_eps", 1e-5, 0.02, FP32, "input_layernorm"),
        ("qwen3_moe", "norm_topk_prob", True, False, BF16, "mlp.gate"),
    ],
)
@pytest.mark.slow
def test_the_cause_is_a_key_of_the_config(family, key, stated, used, dtype, module):
    result = judged(*misconfigured(family, {key: stated}, {key: used}, dtype))
    assert (result.verdict.side, result.verdict.module) == ("b", f"model.layers.0.{module}")
    assert result.findings[0].causes == (key,)
    assert is_explained(result, ("config", used)), result


def test_a_nested_number_is_fitted():
    a, b = misconfigured("llama", theta(5e5), theta(3e4))
    b.model.rotary_emb.forward = twin(b, FP32).model.rotary_emb.forward
    b.model.rotary_emb._buffers.update(a.model.rotary_emb._buffers)
    result = judged(a, b)
    assert result.findings[0].causes == ("rope_parameters.rope_theta",)
    assert "were 30000; the config says 500000" in result.verdict.summary


def test_a_step_that_is_left_out_is_unset_and_no_large_number():
    key = "final_logit_softcapping"
    a, b = (build("gemma2", num_hidden_layers=2, **{key: 0.5}) for _ in "ab")
    setattr(b.config, key, None)
    result = judged(a, b)
    assert (result.findings[0].causes, result.findings[0].pattern) == ((key,), ("config", None))


def test_a_mode_comes_before_a_number_that_would_undo_it():
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    stated = {"rope_parameters": dynamic, "max_position_embeddings": 16}
    result = judged(*misconfigured("llama", stated, theta(1e4)))
    assert result.findings[0].causes == ("rope_parameters.rope_type",)


def test_a_key_that_changes_only_the_routes_is_found():
    stated = {"n_routed_experts": 16, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    stated |= {"first_k_dense_replace": 1, "moe_intermediate_size": 32, "num_key_value_heads": 4}
    stated |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16}
    result = judged(*misconfigured("deepseek_v3", stated, {"n_group": 1}))
    assert result.findings[0].causes == ("n_group",)


def test_a_stuck_channel_is_no_copy_of_a_slow_one():
    a, b = misconfigured("llama", theta(5e5), {})
    b.model.rotary_emb.inv_freq[1] = 0
    name, *channels = judged(a, b).findings[0].pattern
    assert (name, len(channels)) == ("output_channels", 2)


def without_a_mask(sound, q, k, v, mask, **options):
    return sound(q, k, v, None, **options)


def kv_heads_in_turn(sound, q, k, v, mask, **options):
    return sound(q[:, [0, 2, 1, 3]], k, v, mask, **options)[:, :, [0, 2, 1, 3]]


def short_memory(sound, q, k, v, mask, **options):
    is_old = torch.ones_like(mask, dtype=torch.bool).tril(k.shape[2] - q.shape[2] - 12)
    return sound(q, k, v, mask.masked_fill(is_old, -torch.inf), **options)


@pytest.mark.parametrize(
    ("core", "slip"),
    [(without_a_mask, "later_tokens"), (kv_heads_in_turn, "kv_heads"), (short_memory, "window")],
)
def test_a_slip_that_no_key_expresses(core, slip):
    a, b = misconfigured("llama", {}, {}, BF16)
    for attention in modules_like(b, "Attention"):
        change_attention(attention, core)
    result = judged(a, b)
    assert (result.verdict.module, result.findings[0].causes) == (ATTENTION, (slip,))


@pytest.mark.slow
def test_no_key_is_named_for_a_fault_that_none_reproduces():
    a, b = misconfigured("gemma2", {"attn_logit_softcapping": 2.0}, {})
    change_attention(
        b.get_submodule(ATTENTION),
        lambda sound, q, k, v, mask, **options: sound(q, k.roll(1, 2), v, mask, **options),
    )
    result = judged(a, b)
    assert (result.verdict.module, result.findings[0].causes) == (ATTENTION, ())


def test_a_convention_is_taken_out_before_a_fault_in_every_layer():
    a, b = misconfigured("gemma2", {"attn_logit_softcapping": 1.0}, {"attn_logit_softcapping": 1e9})
    change_output(b.model.embed_tokens, lambda x: x / 8)
    forward = b.model.forward
    b.model.forward = lambda input_ids, inputs_embeds=None, **rest: forward(
        inputs_embeds=8 * b.model.embed_tokens(input_ids), **rest
    )
    result = judged(a, b)
    assert [finding.module for finding in result.findings] == [
        ATTENTION,
        "model.layers.1.self_attn",
    ]
    assert result.findings[0].causes == ("attn_logit_softcapping",)
