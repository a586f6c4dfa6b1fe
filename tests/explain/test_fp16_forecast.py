"""`fp16_overflows` sees inside modules, and says what it could not see."""

import pytest
import torch
from torch import nn

import workbench as wb
from benchmarks.models import variant
from tests.conftest import IDS, save

pytestmark = pytest.mark.slow

ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.2.mlp"
ASK = {"prompts": IDS, "new_tokens": 1}


def loud(attention="eager", dtype="float32"):
    """Every module's inputs and outputs fit in float16, and one q.k product does not."""
    model = variant("llama", dtype, attention)
    for name in ("q_proj", "k_proj"):
        model.get_submodule(f"{ATTENTION}.{name}").weight.data *= 256
    return model


def rows(table):
    return list(zip(table.module, table.attention))


@pytest.mark.parametrize(("attention", "dtype"), [("eager", "float32"), ("sdpa", "bfloat16")])
def test_an_overflow_of_eager_attention_is_found_under_any_back_end(attention, dtype):
    table = wb.fp16_overflows(loud(attention, dtype), **ASK)
    assert rows(table) == [(ATTENTION, "eager")] and table.times_limit[0] > 1


def test_the_forecast_is_what_float16_then_does():
    for attention, overflows in (("eager", True), ("sdpa", False)):
        logits = loud(attention, "float16")(torch.tensor(IDS[:1])).logits
        assert bool(logits.isfinite().all()) != overflows
    assert wb.fp16_overflows(variant("llama"), **ASK).empty


def test_a_models_own_module_is_looked_into():
    class Squaring(nn.Module):
        def forward(self, x):
            return (x * 300).square() / 90_000

    model = variant("llama")
    model.model.layers[2].mlp = Squaring()
    assert rows(wb.fp16_overflows(model, **ASK)) == [(MLP, "any")]


def test_a_saved_trace_needs_its_checkpoint_and_every_value(tmp_path):
    folder = save(loud(), tmp_path / "model")
    trace = wb.capture(type(loud()).from_pretrained(folder), **ASK, out=tmp_path / "run.zip")
    assert rows(wb.fp16_overflows(trace.path)) == [(ATTENTION, "eager")]
    brief = wb.capture(loud(), **ASK, level="fingerprint")
    part = wb.capture(loud(), **ASK, only_layers="0")
    for unseen in (wb.capture(loud(), **ASK), brief, part):
        table = wb.fp16_overflows(unseen)
        assert len(table) and table.module.isna().all() and table.not_seen.all()


def test_a_run_that_overflowed_itself_is_no_comfort():
    assert wb.fp16_overflows(loud(dtype="float16"), **ASK).not_seen.notna().any()


def test_experts_are_looked_into():
    model = variant("mixtral")
    experts = model.model.layers[1].mlp.experts
    experts.gate_up_proj.data *= 3000
    experts.down_proj.data /= 3000**2
    table = wb.fp16_overflows(model, **ASK)
    assert list(zip(table.module, table.operation)) == [("model.layers.1.mlp.experts", "mul")]


def test_a_weight_that_does_not_fit_is_found():
    model = variant("llama")
    model.model.embed_tokens.weight.data[0, 0] = 1e5  # of a token that no prompt holds
    table = wb.fp16_overflows(model, **ASK)
    assert list(zip(table.module, table.operation)) == [("model.embed_tokens", "weight")]
