"""Each layer's distance from the limits of float16 and of an FP8 cache."""

import pytest
import torch

import workbench as wb
from benchmarks.tiny import tiny_model
from tests.conftest import IDS


def table_of(model):
    result = wb.audit(model, prompts=IDS[:1], new_tokens=1)
    return result, result.headroom().dropna(subset="layer").set_index("layer")


def overflows(model, attention):
    model.set_attn_implementation(attention)
    return not model.half()(torch.tensor(IDS[:1])).logits.isfinite().all()


def test_scores_that_overflow_count_only_under_eager_attention():
    model = tiny_model("llama")
    for linear in (model.model.layers[1].self_attn.q_proj, model.model.layers[1].self_attn.k_proj):
        linear.weight.data *= 200
    result, table = table_of(model)
    assert (table.module[1], table.operation[1]) == ("model.layers.1.self_attn", "bmm")
    assert table.fp16[1] < 1 < table.fp16_fused[1] and (table.fp16.drop(1) > 100).all()
    assert table.fp8_cache[1] < 1 < table.fp8_cache[0] and table.fp8_error[1] > table.fp8_error[0]
    (eager, *_) = result.plot_headroom().axes[0].lines
    assert list(eager.get_ydata()) == list(table.fp16)
    assert not overflows(model, "sdpa") and overflows(model, "eager")


def test_a_product_inside_a_module_counts_and_a_norms_float32_squares_do_not():
    model = tiny_model("llama")
    model.model.embed_tokens.weight.data *= 1000 / model.model.embed_tokens.weight.abs().max()
    mlp = model.model.layers[2].mlp
    for linear, factor in ((mlp.gate_proj, 300), (mlp.up_proj, 300), (mlp.down_proj, 1e-6)):
        linear.weight.data *= factor
    _, table = table_of(model)
    assert (table.module[2], table.operation[2]) == ("model.layers.2.mlp", "mul")
    assert table.fp16_fused[2] < 1 and table.fp16[0] == pytest.approx(65, rel=0.3)
