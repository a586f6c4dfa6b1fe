"""An MoE's routes and its error by expert. All faults are planted."""

import numpy as np
import pytest
import torch

import workbench as wb
from benchmarks.kinds import pair
from benchmarks.models import base, prompts, variant
from benchmarks.tiny import tiny_model
from tests.browser import rerouted
from tests.conftest import IDS

MLP = "model.layers.1.mlp"
EXPERTS = f"{MLP}.experts"


@pytest.fixture(scope="module")
def result():
    return rerouted()


def test_routes_are_those_that_the_experts_were_given(result):
    site = result.site(EXPERTS)
    every, given = site.routes(every=True), {side: site.inputs(side) for side in "ab"}
    for side, own in given.items():
        found = zip(every[f"experts_{side}"], every[f"weights_{side}"])
        wanted = zip(own["1"].tolist(), own["2"].tolist())
        assert [dict(zip(*pair)) for pair in found] == [dict(zip(*pair)) for pair in wanted]
    differs = [set(a) != set(b) for a, b in zip(*(own["1"].tolist() for own in given.values()))]
    assert 0 < sum(differs) < len(differs)
    assert site.routes().token.tolist() == site.tokens.token[differs].tolist()
    assert result.site(MLP).routes().token.tolist() == site.routes().token.tolist()


def test_the_wrong_expert_has_the_highest_error_and_its_rank(result):
    table, every = result.site(EXPERTS).by_expert(), result.site(EXPERTS).routes(every=True)
    assert table.error.idxmax() == 2 and table.rank_b.tolist() == [0, 0, 1, 1]
    assert "rank_a" not in table
    assert table.tokens_a.sum() == table.tokens_b.sum() == 2 * len(every)
    its = every[~every.changed & every.experts_a.map(lambda own: 2 in own)]
    assert table.loc[2, ["error", "worst_error"]].tolist() == [its.error.median(), its.error.max()]


def test_a_module_with_no_routes_says_so(result):
    for module in ("model.layers.1", f"{MLP}.gate", "model.layers.1.self_attn"):
        with pytest.raises(wb.UsageError, match="No routes were recorded"):
            result.site(module).by_expert()


def _fused(model, tells):
    """The experts' work goes unseen. If it `tells`, they get int32 routes and give nothing."""
    block = model.get_submodule(MLP)
    work, block.experts.forward = block.experts.forward, lambda *given: None

    def forward(x):
        rows = x.flatten(0, 1)
        _, weights, chosen = block.gate(rows)
        if tells:
            block.experts(x, *(t.unflatten(0, x.shape[:2]) for t in (chosen.int(), weights)))
        return work(rows, chosen, weights).view_as(x)

    block.forward = forward
    return model


@pytest.mark.parametrize("level", ["full", "fingerprint"])
def test_one_sides_routes_and_the_parents_output_are_enough(level):
    broken = variant("mixtral")
    with torch.no_grad():
        broken.get_submodule(EXPERTS).down_proj[2] *= 1.5
    sides = _fused(variant("mixtral"), False), _fused(broken, True)
    ask = {"prompts": prompts("mixtral"), "new_tokens": 2, "level": level, "replay": False}
    site = wb.compare(*sides, **ask).site(MLP)
    table = site.by_expert()
    assert table.error.idxmax() == 2 and np.isnan(table.tokens_a).all()
    with pytest.raises(wb.UsageError, match="Only B recorded"):
        site.routes()
    every = site.routes(every=True)
    assert every.experts_a.isna().all() and every.changed.isna().all()
    assert [2 in own for own in every.experts_b] == (every.error > 1e-3).tolist()
    assert not wb.compare(base("mixtral"), sides[1], **ask).site(MLP).routes().size


def test_a_router_that_returns_other_things_is_judged_within_its_moe():
    """As GPT-OSS's did: a weight for every expert and the indices, and no logits."""

    def verdict(gain):
        a, b = pair(torch.float32, "mixtral")
        moe = b.get_submodule(MLP)
        route = moe.gate.forward

        def dense(x):
            logits, weights, chosen = route(x)
            return torch.zeros_like(logits).scatter(1, chosen, gain * weights), chosen

        def forward(x):
            weights, chosen = moe.gate(rows := x.flatten(0, 1))
            return moe.experts(rows, chosen, weights.gather(1, chosen)).view_as(x)

        moe.gate.forward, moe.forward = dense, forward
        return wb.compare(a, b, prompts=IDS, new_tokens=2).verdict

    assert verdict(1).status == "agree"
    assert verdict(1.5).module == MLP


def test_a_tie_of_a_top_one_router_in_decode_is_no_fault():
    """Each token's one choice then has the shape of a position."""
    model = tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    gate = model.model.layers[0].mlp.gate.weight.data
    gate[1] = gate[0]
    gate[1, 0] *= 1.02
    result = wb.audit(model.bfloat16(), prompts=[[5, 17, 33], [44, 6, 91]], new_tokens=12)
    assert result.verdict.status == "agree", result
