"""What a result says of what it did not cover, and of a reference that may be wrong."""

import copy
import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.kinds import ATTENTION, KINDS, MLP
from benchmarks.models import base, variant
from benchmarks.parts import change_output
from tests.conftest import IDS, gap_codes, planted, save
from workbench.metrics.findings import Code
from workbench.replay.results import Reason
from workbench.views.report import overview

ASK = {"prompts": IDS, "new_tokens": 2}


@pytest.fixture(scope="module")
def open_result():
    built = KINDS["unreplayable_and_wrong/float32"].build()
    return wb.compare(built.a, built.b)


def test_a_gap_names_its_site_and_the_next_step(open_result):
    (gap,) = open_result.gaps
    assert open_result.verdict.status == "inconclusive"
    assert ATTENTION in gap.subject and gap.why and gap.next_step and gap.matters
    table = open_result.table
    assert list(table.module[table.state_b == "unjudged"]) == [ATTENTION]
    assert set(table.state_a) == {"clean"}


@pytest.mark.slow
def test_every_view_says_what_was_not_covered(open_result, tmp_path):
    (gap,) = open_result.gaps
    views = [
        open_result.verdict.summary,
        open_result.to_html(tmp_path / "r.html").read_text(),
        open_result.to_markdown(),
        overview(open_result._comparison),  # the widget's
    ]
    assert all(gap.subject in view and gap.next_step in view for view in views)
    document = json.loads(open_result.to_json(tmp_path / "r.json").read_text())
    assert document["gaps"] == [dataclasses.asdict(gap)]
    assert {site["state_b"] for site in document["sites"]} == {"clean", "unjudged"}


def test_showing_a_result_runs_no_model(tmp_path):
    result, _ = planted("doubled_output", dtype="bfloat16")
    calls = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(1)):
        legend = result.plot().axes[0].get_legend_handles_labels()[1]
    assert "healthy rounding" in legend and calls == []


def test_a_replay_that_crashes_is_a_gap_and_its_message_can_be_redacted(monkeypatch, tmp_path):
    def crash(*args):
        raise KeyError("a private word")

    monkeypatch.setattr("workbench.replay.judge._measured", crash)
    broken = variant("llama")
    broken.get_submodule(ATTENTION).scaling *= 1.2
    result = wb.compare(base("llama"), broken, **ASK)
    assert result.verdict.status == "inconclusive" and "a private word" in result.gaps[0].why
    assert "private" not in result.to_json(tmp_path / "r.json", redact=True).read_text()


def test_with_no_replay_only_runs_within_rounding_agree():
    first = wb.capture(base("llama"), **ASK)
    result = wb.compare(first, wb.capture(variant("llama", attention="eager"), follow=first))
    assert result.verdict.status == "agree" and Reason.NO_REPLAY in gap_codes(result, False)
    assert [gap.matters for gap in result.gaps] == [False]
    assert set(result.table.state_b) == {"unjudged"}


def test_a_fault_outside_the_recorded_tokens_does_not_agree():
    broken = variant("llama")
    change_output(broken.model.norm, lambda y: -y if y.shape[1] == 1 else y)
    result = wb.compare(base("llama"), broken, only_tokens="0-2", **ASK)
    assert result.verdict.status == "inconclusive" and Code.UNRECORDED in gap_codes(result)


@pytest.mark.parametrize("step", ["with_causes", "inside.reference_operations"])
def test_an_explanation_that_crashes_leaves_the_verdict(monkeypatch, step):
    def crash(*args):
        raise wb.UsageError("no explanation")

    monkeypatch.setattr(f"workbench.explain.explainer.{step}", crash)
    result, culprit = planted("five_percent_off")
    assert (result.verdict.status, result.verdict.module) == ("diverge", culprit)
    assert any("no explanation" in check.detail for check in result.checks if not check.ran)


@pytest.mark.slow
def test_a_bug_in_the_installed_code_is_not_blamed_on_the_good_trace(monkeypatch, checkpoint):
    model = variant("llama")
    good = wb.capture(model, **ASK)
    kind = type(model.get_submodule(MLP))
    monkeypatch.setattr(
        kind, "forward", lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) + m.up_proj(x))
    )
    result = wb.compare(good, model)
    verdict = result.verdict
    assert verdict.status in ("diverge", "collapse")
    assert (verdict.side, verdict.module) == (None, "model.layers.0.mlp")
    assert "same code as B" in verdict.summary and "faulty" not in set(result.table.state_a)
    for other in (
        wb.compare(model, good),
        wb.compare(good, good, model=checkpoint),
        wb.audit(good, model=checkpoint),
    ):
        assert other.verdict.side is None and "patched in this process" in other.verdict.summary


def test_a_trace_with_a_wrong_linear_is_still_blamed_as_a():
    """The workbench computes linears itself, so there the reference is independent."""
    broken = variant("llama")
    change_output(broken.get_submodule(MLP).up_proj, lambda y: 2 * y)
    assert wb.compare(wb.capture(broken, **ASK), base("llama")).verdict.side == "a"


def test_a_convention_is_noted():
    built = KINDS["heads_permuted_throughout/float32"].build()
    text = repr(wb.compare(built.a, built.b, **ASK))
    assert "A convention, and no fault" in text and f"cancels within {ATTENTION}." in text


def test_an_audit_holds_generation_settings_against_the_checkpoints(checkpoint):
    model = variant("llama")
    assert wb.audit(model, model=checkpoint, **ASK).verdict.status == "agree"
    model.generation_config.eos_token_id = [2, 7]
    result = wb.audit(model, model=checkpoint, **ASK)
    assert result.verdict.status == "inconclusive" and gap_codes(result) == [Code.GENERATION]
    assert "eos_token_id" in result.gaps[0].why


@pytest.mark.slow
def test_tensors_that_the_loader_leaves_unread_are_a_gap(tmp_path):
    folder = save(variant("llama"), tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), f"{ATTENTION}.q_proj.bias"
    save_file({**tensors, name: torch.ones(64)}, tmp_path / "model.safetensors", {"format": "pt"})
    result = wb.audit("dtype=fp32", model=folder, **ASK)
    assert result.verdict.status == "inconclusive" and gap_codes(result) == [Code.CHECKPOINT]
    assert name in result.gaps[0].subject


def test_looking_inside_a_side_that_no_longer_runs_is_a_usage_error():
    model = copy.deepcopy(base("llama"))
    result = wb.compare(base("llama"), model, **ASK)
    model.model.embed_tokens.forward = lambda ids: 1 / 0
    with pytest.raises(wb.UsageError, match="did not run again"):
        result.inside(MLP)
