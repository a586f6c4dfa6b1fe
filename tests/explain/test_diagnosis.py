import copy
import gc
import itertools
import math
import weakref

import pytest
import torch

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.faults import FAULTS
from benchmarks.kinds import twin
from benchmarks.models import base, prompts, variant
from benchmarks.parts import change_output
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, planted, save
from workbench.metrics.divergence import relative_error
from workbench.metrics.harm import is_looping
from workbench.metrics.question import differing_causes, settings


def overflowing(dtype):
    """Sound weights whose MLP product passes 65,504 in layers 0 and 2, and comes back down."""
    model = variant("llama")
    for layer in (0, 2):
        mlp = model.model.layers[layer].mlp
        for linear, factor in ((mlp.gate_proj, 256), (mlp.up_proj, 256), (mlp.down_proj, 2**-12)):
            linear.weight.data *= factor
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


@pytest.mark.parametrize(
    ("fault", "family"),
    [
        ("doubled_output", "llama"),
        ("heads_permuted", "llama"),
        ("bias_dropped", "opt"),
        ("three_bad_rows", "t5"),
        ("two_bad_columns", "llama"),
        ("rope_positions_offset", "llama"),
        ("small_values_vanish", "llama"),
        ("one_linear_in_bfloat16", "llama"),
        ("nan_from_left_padding", "llama"),
        ("routed_to_the_next_expert", "mixtral"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named_with_its_kind_and_explanation(fault, family):
    result, culprit = planted(fault, family)
    assert (result.verdict.module, result.verdict.kind) == (culprit, FAULTS[fault].kind), result
    assert is_explained(result, FAULTS[fault].pattern), result
    assert len(result.findings) == 1
    assert "planted fault" in result.verdict.labels[0]


def test_an_explanation_that_does_not_fit_is_not_offered():
    result, _ = planted("wrong_activation")
    assert result.findings[0].why is None


def test_every_fault_is_reported_with_its_side_and_place():
    a, b = variant("llama"), variant("llama")
    change_output(a.model.layers[2].mlp.up_proj, lambda y: -y)
    change_output(b.model.layers[1].self_attn.v_proj, lambda y: y / 2 if y.shape[1] == 1 else y)
    result = wb.compare(a, b, prompts=IDS, new_tokens=3)
    assert result.verdict.side == "both"
    assert [(f.side, f.layer, f.phase, f.position) for f in result.findings] == [
        ("a", 2, "prefill", 0),
        ("b", 1, "decode", 12),
    ]


@pytest.mark.slow
def test_the_checkpoint_settles_which_live_side_has_wrong_weights(checkpoint):
    from transformers import AutoModelForCausalLM

    sound = AutoModelForCausalLM.from_pretrained(checkpoint)
    changed = copy.deepcopy(sound)
    changed.model.layers[0].mlp.up_proj.weight.data *= 1.01
    assert wb.compare(changed, sound, prompts=IDS).verdict.side == "a"
    assert wb.compare(changed, copy.deepcopy(changed), prompts=IDS).verdict.status == "agree"
    verdict = wb.audit(changed, prompts=["text needs no tokenizer= here"]).verdict
    assert (verdict.side, verdict.kind, verdict.layer) == ("b", "weights", 0)


@pytest.mark.parametrize("saved", ["neither", "a", "b"])
@pytest.mark.parametrize(
    "dtypes", list(itertools.permutations(["float32", "float16", "bfloat16"], 2))
)
@pytest.mark.slow
def test_casts_of_one_model_agree_whichever_side_has_the_weights(dtypes, saved):
    sides = {name: variant("llama", dtype) for name, dtype in zip("ab", dtypes)}
    if saved in sides:
        sides[saved] = wb.capture(sides[saved], prompts=IDS, new_tokens=2)
    result = wb.compare(**sides, prompts=IDS, new_tokens=2)
    assert result.verdict.status == "agree", result
    assert result.table.added_b.notna().all()


def test_a_module_that_both_sides_replaced_is_not_judged_on_missing_weights():
    model = variant("llama")
    model.model.layers[0].mlp = torch.nn.Sequential(torch.nn.Linear(64, 64))
    assert wb.compare(model, copy.deepcopy(model), prompts=IDS).verdict.status == "agree"


def test_the_modes_of_the_caller_do_not_reach_the_reference():
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        result, culprit = planted("doubled_output")
    assert [finding.module for finding in result.findings] == [culprit]


@pytest.mark.slow
def test_an_autocast_to_the_other_16_bit_dtype_does_not_reach_the_analysis(tmp_path):
    broken = variant("llama", "float16", "eager")
    culprit = FAULTS["doubled_output"].plant(broken, 1)
    trace = wb.capture(broken, prompts=IDS, new_tokens=3)
    outside = wb.compare(base("llama"), trace)
    a = outside.trace_a
    with torch.autocast("cpu", torch.bfloat16):
        result = wb.compare(a, trace, model=save(variant("llama"), tmp_path / "model"))
        assert result.verdict.module == culprit and result.table.error.equals(outside.table.error)
        assert result.site().by_token().equals(outside.site().by_token())
        assert len(result.logit_lens()) and len(result.headroom()) and len(result.inside())
        assert culprit in result.to_html(tmp_path / "r.html").read_text()
        assert culprit in repr(result) and culprit in result.to_markdown()


def test_a_live_model_runs_again_under_the_autocast_of_its_caller():
    with torch.autocast("cpu", torch.bfloat16):
        result, culprit = planted("doubled_output")
        assert set(result.inside(culprit, "b").dtype) == {"bfloat16"}


def test_autocast_is_a_setting_that_differs():
    first = wb.capture(base("llama"), prompts=IDS, new_tokens=1)
    with torch.autocast("cpu", torch.bfloat16):
        second = wb.capture(base("llama"), follow=first)
    assert "autocast" not in first.manifest.effective
    assert second.manifest.effective["autocast"] == "bfloat16"
    assert differing_causes(settings(first, second)) == ["autocast"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "autocast"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
@pytest.mark.parametrize("culprit", [None, "model.layers.1.self_attn.o_proj"])
def test_a_forward_under_autocast_is_judged_in_that_dtype(weights, autocast, culprit):
    """Most of this model's leaves are norms, routers and experts, which keep their own."""
    model = tiny_model("qwen3_moe")
    side = twin(model, weights)
    side.forward = torch.autocast("cpu", autocast)(side.forward)
    if culprit:
        change_output(side.get_submodule(culprit), lambda y: 1.05 * y)
    result = wb.compare(model, side, prompts=IDS, new_tokens=2)
    assert (result.verdict.status == "agree", result.verdict.module) == (not culprit, culprit), (
        result
    )


def test_autocast_in_one_linear_alone_is_a_fault():
    side, name = variant("llama"), "model.layers.1.mlp.up_proj"
    inner = torch.autocast("cpu", torch.bfloat16)(side.get_submodule(name).forward)
    side.get_submodule(name).forward = inner
    verdict = wb.compare(base("llama"), side, prompts=IDS, new_tokens=0).verdict
    assert (verdict.module, verdict.kind) == (name, "precision")


def test_more_tokens_than_a_trace_has_are_refused():
    trace = wb.capture(base("llama"), prompts=IDS, new_tokens=2)
    with pytest.raises(wb.UsageError, match="2 new tokens"):
        wb.assert_agree(trace, base("llama"), new_tokens=30)
    assert wb.assert_agree(trace, base("llama"), new_tokens=2).tested.generated_length == 2


@pytest.mark.slow
def test_overflow_is_named_inside_predicted_and_cured():
    wide, narrow = overflowing(torch.float32), overflowing(torch.float16)
    layers = [f"model.layers.{n}.mlp" for n in (0, 2)]
    assert list(wb.fp16_overflows(wide, prompts=IDS).module) == layers
    result = wb.compare(wide, narrow, prompts=IDS, new_tokens=3)
    v = result.verdict
    assert (v.status, v.kind, v.side, v.module) == ("collapse", "overflow", "b", layers[0])
    assert "modeling_llama.py" in v.summary and "layer 2 too" in v.summary
    assert len(result.findings) == 1
    born = result.inside().query("born").iloc[0]
    assert born["name"] == "mul" and born.true_max_abs > 65504
    assert math.isinf(result.table.error.iloc[-1]) and result.table.nonfinite_a.sum() == 0
    assert result.cure_loads == 0
    (cure,) = result.find_cure().cures
    assert cure.harm.kl < 1e-3
    exec(cure.recipe, {"model": narrow})
    assert wb.compare(wide, narrow, prompts=IDS).verdict.status == "agree"


def test_the_same_nan_on_both_sides_never_agrees():
    model = overflowing(torch.float16)
    verdict = wb.compare(model, model, prompts=IDS, new_tokens=2).verdict
    assert (verdict.status, verdict.side) == ("collapse", "both")


def test_values_too_small_for_float16_are_underflow():
    wide = variant("llama")
    mlp = wide.model.layers[1].mlp
    for linear, factor in ((mlp.gate_proj, 2**-13), (mlp.up_proj, 2**-13), (mlp.down_proj, 2**16)):
        linear.weight.data *= factor
    result = wb.compare(wide, copy.deepcopy(wide).half(), prompts=IDS, new_tokens=2)
    assert (result.verdict.kind, result.verdict.module) == ("underflow", "model.layers.1.mlp")


def test_flushed_values_are_counted():
    wide = variant("llama")
    wide.model.embed_tokens.weight.data[:, :3] = 1e-9
    table = wb.compare(wide, copy.deepcopy(wide).half(), prompts=IDS[:1], new_tokens=0).table
    assert table.flushed_b[0] == 3 * len(IDS[0])


@pytest.mark.slow
def test_noise_is_not_blamed_on_the_configuration():
    result, culprit = planted("racing_writes", repeats=3)
    assert (result.verdict.kind, result.verdict.module) == ("nondeterminism", culprit)
    model = variant("llama")
    change_output(model.model.norm, lambda y: y * (1 + 1e-7 * torch.randn_like(y)))
    result = wb.compare(base("llama"), model, prompts=IDS, repeats=2)
    assert result.verdict.status == "agree"
    assert "model.norm differs from itself" in repr(result)


def test_other_token_ids_come_before_anything_else():
    broken = variant("llama")
    change_output(broken.model.embed_tokens, lambda y: y * torch.nan)
    a, b = (
        wb.capture(base("llama"), prompts=[[1, 5, 6]]),
        wb.capture(broken, prompts=[[1, 1, 5, 6]]),
    )
    (found,) = wb.compare(a, b).findings[:1]
    assert (found.kind, found.position, found.pattern) == ("inputs", 1, ("doubled_bos",))


def test_without_weights_the_verdict_claims_less():
    a = wb.capture(base("llama"), prompts=prompts("llama"))
    verdicts = {}
    for fault in ("doubled_output", "attention_scale_wrong", "scaled_weight"):
        model = variant("llama", attention="eager")
        culprit = FAULTS[fault].plant(model)
        result = wb.compare(a, wb.capture(model, follow=a))
        assert result.verdict.module == culprit
        assert not next(check for check in result.checks if check.name == "Replay").ran
        verdicts[fault] = result.verdict.kind
    assert verdicts == {
        "doubled_output": "arithmetic",
        "attention_scale_wrong": None,
        "scaled_weight": "weights",
    }


def test_traces_made_apart_compare_up_to_the_first_differing_token():
    other = variant("llama")
    other.lm_head.weight.data.neg_()
    result = wb.compare(*(wb.capture(m, prompts=IDS[:1]) for m in (base("llama"), other)))
    assert result.harm.tokens == len(IDS[0])
    assert "first differing token" in repr(result)


def test_a_changed_checkpoint_is_not_replayed_on(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = save(variant("llama"), tmp_path)
    trace = wb.capture(AutoModelForCausalLM.from_pretrained(folder), prompts=IDS)
    assert wb.audit(trace).verdict.status == "agree"
    tiny_model("llama", seed=1).save_pretrained(folder)
    assert wb.compare(trace, trace).verdict.status == "agree"
    with pytest.raises(wb.UsageError, match="changed"):
        wb.audit(trace)


@pytest.mark.slow
def test_assert_agree():
    assert wb.assert_agree(base("llama"), variant("llama", "bfloat16"), prompts=IDS).harm.kl > 0
    broken = variant("llama")
    change_output(broken.model.norm, lambda y: 2 * y)
    with pytest.raises(AssertionError, match=r"model\.norm .* times 2"):
        wb.assert_agree(base("llama"), broken, prompts=IDS)


def test_nan_never_passes_and_one_large_token_hides_no_other():
    reference = torch.tensor([[24000.0, 0], [1, 0], [1, 1], [0, 0], [-math.inf, 1], [1e30, 1e30]])
    value = torch.tensor(
        [[24000.0, 0], [1.25, 0], [math.nan, 1], [0, 0], [-math.inf, 1], [2e30, 2e30]]
    )
    assert relative_error(value, reference).tolist() == pytest.approx([0, 0.25, math.inf, 0, 0, 1])


def test_looping():
    assert is_looping([4, 9, 1, 2, 1, 2, 1, 2])
    assert not is_looping([4, 9, 1, 2, 1, 2, 3, 2])
    assert not is_looping([1, 1, 1])


def test_dropping_a_result_frees_its_traces_and_the_live_models_at_once():
    broken = variant("llama")
    broken.model.layers[1].mlp.register_forward_hook(lambda module, args, y: 2 * y)
    gc.disable()
    try:
        result = wb.compare(base("llama"), broken, prompts=IDS, new_tokens=2)
        assert result.find_cure().cures
        paths, weight = (
            [result.trace_a.path, result.trace_b.path],
            weakref.ref(broken.lm_head.weight),
        )
        assert all(path.exists() for path in paths)
        del result, broken
        assert weight() is None and not any(path.exists() for path in paths)
    finally:
        gc.enable()
