"""Planted faults that are smaller than one token's rounding, and emulated kernels with none."""

import pytest
import torch

import workbench as wb
from benchmarks.honest import honest_result, sharp_model
from benchmarks.kernels import modules_like, tiled_attention
from benchmarks.kinds import BF16, build, long_prompt, twin
from benchmarks.parts import change_attention, change_output
from workbench.replay.systematic import proved_slope


def test_a_slope_is_proved_only_beyond_its_uncertainty():
    noise, direction = torch.randn(2, 200, 64, generator=torch.Generator().manual_seed(0))
    assert proved_slope(noise, direction) == 0
    assert 0.1 < proved_slope(noise + 0.2 * direction, direction) < 0.2
    assert proved_slope((noise + 0.2 * direction)[:1], direction[:1]) == 0


def scores_3_percent_large(model):
    for attention in modules_like(model, "Attention"):
        attention.scaling *= 1.03


def one_expert_5_percent_large(model):
    for experts in modules_like(model, "Experts"):
        experts.forward = lambda x, routes, weights, own=experts.forward: own(
            x, routes, weights * torch.where(routes == 1, 1.05, 1).to(x.dtype)
        )


def no_sinks_in_decode(model):
    def core(sound, q, *rest, s_aux, **options):
        return tiled_attention(sound, q, *rest, s_aux=s_aux if q.shape[2] > 1 else None, **options)

    for attention in modules_like(model, "Attention"):
        change_attention(attention, core)


@pytest.mark.parametrize(
    ("family", "plant", "module"),
    [
        ("llama", scores_3_percent_large, "self_attn"),
        ("mixtral", one_expert_5_percent_large, "experts"),
    ],
)
@pytest.mark.slow
def test_a_small_systematic_fault_is_found_in_bfloat16(family, plant, module):
    a = sharp_model(family, num_hidden_layers=2)
    plant(b := twin(a, BF16))
    verdict = wb.compare(a, b, prompts=long_prompt(96)).verdict
    assert (verdict.status, verdict.side) == ("diverge", "b") and verdict.module.endswith(module)


@pytest.mark.slow
def test_one_wrong_tile_of_a_wide_linear_is_found():
    a, name = build(num_hidden_layers=2, intermediate_size=4096), "model.layers.1.mlp.up_proj"
    gains = torch.where(torch.arange(4096) // 128 == 1, 1.05, 1).to(BF16)
    change_output((b := twin(a, BF16)).get_submodule(name), lambda y: gains * y)
    verdict = wb.compare(a, b, prompts=long_prompt(24), new_tokens=2).verdict
    assert (verdict.status, verdict.module) == ("diverge", name)


@pytest.mark.slow
def test_a_decode_that_leaves_out_sinks_of_one_percent_is_found():
    a = build("gpt_oss", num_hidden_layers=2, sliding_window=40)
    a.set_attn_implementation("eager")
    no_sinks_in_decode(b := twin(a, BF16))
    result = wb.compare(a, b, prompts=long_prompt(96))
    assert (result.verdict.module, result.verdict.phase) == ("model.layers.0.self_attn", "decode")
    assert result.findings[0].causes == ("no_sinks",) and result.findings[0].error < 0.02


@pytest.mark.parametrize(
    ("family", "way"), [("qwen2", "bfloat16"), ("mixtral", "float16"), ("llama", "tf32")]
)
@pytest.mark.slow
def test_the_arithmetic_of_gpu_kernels_agrees(family, way):
    assert honest_result(family, way, seed=0).verdict.status == "agree"
