"""A fine-tune against its base: training is one finding, and damage is named before it."""

import copy
import math
from collections import Counter

import pytest
import torch

import workbench as wb
from benchmarks.models import variant
from benchmarks.parts import change_output
from tests.conftest import IDS, save
from workbench.checkpoint.weights import LiveWeights
from workbench.metrics.changes import measure_change
from workbench.metrics.training import damage_of, training_of
from workbench.reference.sources import Sources

UP, DOWN = "model.layers.2.mlp.up_proj", "model.layers.0.mlp.down_proj"
NORM = "model.layers.1.input_layernorm"
ASK = {"prompts": IDS[:1], "new_tokens": 1}


def trained(how="all", size=0.02):
    model = variant("llama").requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if how == "all" or (how == "one layer" and ".layers.2." in name):
            weight += size * weight.std() * torch.randn_like(weight)
        elif how == "lora" and ("q_proj" in name or "v_proj" in name):
            update = torch.randn(len(weight), 2) @ torch.randn(2, weight.shape[1])
            weight += size * weight.std() * update
    return model


def sources_of(a, b):
    shapes = {name: tuple(weight.shape) for name, weight in a.named_parameters()}
    return Sources({}, {"a": LiveWeights(a), "b": LiveWeights(b)}, shapes, {a.dtype})


def damages(a, b):
    sources = sources_of(a, b)
    found = {n: damage_of(change, sources.training) for n, change in sources.changes.items()}
    return {n.removesuffix(".weight"): (d.kind, d.side) for n, d in found.items() if d}


def named(result):
    return [(f.side, f.module, f.kind) for f in result.findings]


@pytest.mark.parametrize("how", ["all", "one layer", "lora"])
@pytest.mark.parametrize(
    ("module", "damage", "expected"),
    [
        (UP, lambda w: w[5, 7:10].fill_(1e20), ("outliers", "b")),
        (UP, lambda w: w[5, 7].fill_(-4), ("outliers", "b")),
        (NORM, lambda w: w[5].fill_(300), ("outliers", "b")),
        (UP, lambda w: w[5, 7].fill_(math.nan), ("nonfinite", "b")),
        (UP, lambda w: w.zero_(), ("constant", "b")),
        (NORM, lambda w: w.fill_(1), ("constant", "b")),
        (UP, lambda w: w.normal_(0, 0.02), ("replaced", None)),
        (UP, lambda w: w.mul_(1.25), ("scaled", None)),
        (UP, lambda w: w.mul_(100), ("scaled", None)),
        (UP, lambda w: w.mul_(0.01), ("scaled", None)),
        (NORM, lambda w: w.mul_(2), ("scaled", None)),
        (UP, lambda w: w[3:5].zero_(), ("channels", None)),
    ],
)
def test_damage_is_told_from_training(how, module, damage, expected):
    model = trained(how)
    damage(model.get_submodule(module).weight)
    assert damages(variant("llama"), model) == {module: expected}


@pytest.mark.parametrize("size", [1e-3, 0.02, 0.3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["all", "one layer", "lora"])
def test_training_is_no_damage(how, dtype, size):
    a, b = variant("llama").to(dtype), trained(how, size).to(dtype)
    assert sources_of(a, b).training and damages(a, b) == {}


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.half().float(),  # a second cast
        lambda w: w * 1.01,
        lambda w: w * (0.5 + torch.rand(w.shape[-1])) * (0.5 + torch.rand(len(w), 1)),
        lambda w: w - w.mean(0),
        lambda w: w.index_fill(0, torch.tensor([3]), 0.1),
    ],
)
def test_casts_conventions_and_local_faults_are_no_training(change):
    model = variant("llama")
    torch.manual_seed(0)
    for weight in (w for w in model.parameters() if w.ndim == 2):
        weight.data = change(weight.data)
    sources = sources_of(variant("llama").bfloat16(), model.bfloat16())
    assert sources.changes and sources.training is None


def test_tiles_give_the_index_in_the_whole_weight_in_any_order():
    a = torch.randn(3, 8, 16)
    b = a.clone()
    b[2, 5, 7] = 1e30
    pairs = [(slice(n, n + 1), a[n : n + 1], b[n : n + 1]) for n in (2, 0, 1)]
    change = measure_change(pairs, (3, 8, 16), 0.0)
    assert [element.index for element in change.outliers("b")] == [(2, 5, 7)]
    assert change.distance == pytest.approx(1e30 / float(a.norm()), rel=1e-4)
    assert training_of({"only": change}) is None


def test_each_weight_is_read_once_to_be_compared(monkeypatch):
    reads, read = Counter(), LiveWeights.read
    monkeypatch.setattr(
        LiveWeights, "read", lambda w, n, rows: reads.update([(w, n)]) or read(w, n, rows)
    )
    sources = sources_of(variant("llama"), trained("one layer"))
    assert all(sources.choose(side, name) for side in "ab" for name in sources.shapes)
    assert set(reads.values()) == {1}


@pytest.mark.slow
def test_a_healthy_fine_tune_is_one_finding_and_its_arithmetic_is_still_judged():
    model = trained()
    result = wb.compare(variant("llama"), model, **ASK)
    assert (result.verdict.status, named(result)) == ("diverge", [("b", None, "weights")])
    assert set(result.table.state_b) == {"clean"}
    assert result.to_markdown() and result._repr_html_()
    change_output(model.get_submodule(UP), lambda y: 1.1 * y)
    result = wb.compare(variant("llama"), model, **ASK)
    assert named(result) == [("b", UP, "arithmetic"), ("b", None, "weights")]


def damaged():
    model = trained()
    model.get_submodule(DOWN).weight.zero_()
    model.get_submodule(UP).weight[5, 7:10] = 1e20
    return model


@pytest.mark.slow
@pytest.mark.parametrize("side", ["a", "b"])
def test_the_worst_damage_comes_first_with_its_index_and_value(side):
    sides = [variant("llama"), damaged()]
    result = wb.compare(*(sides if side == "b" else sides[::-1]), **ASK)
    assert named(result)[:2] == [(side, UP, "weights"), (side, DOWN, "weights")]
    assert f"{UP}.weight holds 3 outliers, such as 1e+20 at [5, 7]" in result.verdict.summary


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["a", "b", "ab"])
def test_sketches_tell_them_apart_where_the_weights_are_not_at_hand(saved):
    for model, modules in ((trained(size=0.05), []), (damaged(), [UP, DOWN])):
        sides = dict(zip("ab", (variant("llama"), model)))
        sides |= {side: wb.capture(sides[side], **ASK) for side in saved}
        result = wb.compare(*sides.values())
        found, own = named(result), result.table.set_index("module")[f"state_{saved[0]}"]
        assert own["model.layers.1.mlp.up_proj"] == "unjudged"
        assert [module for _, module, kind in found if kind == "weights"] == [*modules, None]
        assert found[0] == ("b", [*modules, None][0], "weights")


@pytest.mark.slow
def test_the_checkpoint_tells_which_live_side_was_trained(tmp_path):
    stored = type(variant("llama")).from_pretrained(save(variant("llama"), tmp_path))
    tuned = copy.deepcopy(stored)
    tuned.load_state_dict(trained().state_dict())
    assert named(wb.compare(tuned, stored, **ASK)) == [("a", None, "weights")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_one_wrong_row_is_found_though_the_whole_is_within_a_rounding(dtype):
    a, b = variant("llama"), variant("llama", dtype)
    b.model.embed_tokens.weight.data[1] *= 1.03  # of a token that no prompt holds
    assert named(wb.compare(a, b, **ASK)) == [("b", "model.embed_tokens", "weights")]
