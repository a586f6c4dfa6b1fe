"""Differences that cancel are taken out, and what is left is still judged module by module."""

import sys

import pytest
import torch

import workbench as wb
from benchmarks.kinds import KINDS, MLP, pair
from benchmarks.parts import change_output
from tests.conftest import IDS
from workbench.replay import equivalence
from workbench.replay.results import Reason

ASK = {"prompts": IDS, "new_tokens": 2}
SLIDING, FULL = "sliding_attention", "full_attention"
both = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
pytestmark = pytest.mark.slow


def reasons(result):
    return {name: own.reason for name, own in result._case.evidence.results["b"].items()}


@both
def test_a_fault_inside_a_rescaled_residual_stream_is_named_alone(dtype):
    built = KINDS[f"residual_rescaled/{dtype}"].build()
    change_output(built.b.get_submodule(MLP).up_proj, lambda y: 1.06 * y)
    assert [f.module for f in wb.compare(built.a, built.b, **ASK).findings] == [f"{MLP}.up_proj"]


@both
@pytest.mark.parametrize("factor", [1, 1.2])
def test_a_scale_that_moved_out_of_the_embedding_is_never_blamed(dtype, factor):
    a, b = pair(getattr(torch, dtype))
    change_output(b.model.embed_tokens, lambda y: y / 8)
    b.model.layers[0].register_forward_pre_hook(lambda _, args: (8 * args[0], *args[1:]))
    for layer in b.model.layers:
        layer.self_attn.scaling *= factor
    found = [finding.module for finding in wb.compare(a, b, **ASK).findings]
    assert found == [f"model.layers.{n}.self_attn" for n in range(3) if factor != 1]


def test_means_that_a_layer_norm_takes_out_are_a_convention():
    a, b = pair(torch.float32, "gpt2")
    for name, module in b.named_modules():
        if name.endswith(("wte", "wpe", "c_proj")):
            change_output(module, lambda y: y - y.mean(-1, keepdim=True))
    assert wb.compare(a, b, **ASK).verdict.status == "agree"


def test_experts_in_another_order_are_a_convention():
    a, b = pair(torch.float32, "mixtral")
    for weight in b.get_submodule(MLP).parameters():
        weight.copy_(weight.roll(1, 0))
    result = wb.compare(a, b, **ASK)
    assert result.verdict.status == "agree", result
    assert reasons(result)[f"{MLP}.experts"] is Reason.CONVENTION


def test_a_search_that_raises_accuses_nobody_and_leaves_a_gap(monkeypatch):
    def crash(*args):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(equivalence._Search, "run", crash)
    built = KINDS["heads_permuted_throughout/float32"].build()
    result = wb.compare(built.a, built.b, **ASK)
    assert (result.verdict.status, result.findings) == ("inconclusive", [])
    assert reasons(result)["model.layers.1.self_attn.q_proj"] is Reason.MAY_CANCEL
    assert any("no such kernel" in gap.why for gap in result.gaps)


@pytest.mark.parametrize("factor", [1, 3])
def test_rope_tables_made_in_another_order_are_a_convention(monkeypatch, factor):
    """Gemma 3 makes its two tables in the order of a set, which differs between processes."""
    a, b = pair(
        torch.float32, "gemma3_text", layer_types=[SLIDING, FULL, SLIDING], sliding_window=8
    )
    change_output(b.get_submodule(MLP).up_proj, lambda y: factor * y)
    home = sys.modules[type(a).__module__]
    monkeypatch.setattr(home, "set", lambda _: [SLIDING, FULL], raising=False)
    trace = wb.capture(b, **ASK)
    monkeypatch.setattr(home, "set", lambda _: [FULL, SLIDING])
    result = wb.compare(a, trace)
    assert reasons(result)["model.rotary_emb"] is Reason.CONVENTION
    assert [f.module for f in result.findings] == [f"{MLP}.up_proj"] * (factor != 1)
