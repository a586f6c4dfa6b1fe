"""Files of rollouts, sampled from a tiny model in bfloat16. Every fault is planted."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks.parts import change_output
from benchmarks.rollouts import sample
from benchmarks.tiny import tiny_model
from tests.conftest import save
from workbench.crosschecks import texts

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_model("llama", num_hidden_layers=2), tmp_path_factory.mktemp("policy"))


def engine(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def rolled_out(model, new_tokens=40, **settings):
    torch.manual_seed(0)
    return list(sample(model, torch.randint(3, 256, (6, 9)), new_tokens, **settings))


@pytest.fixture(scope="module")
def healthy(folder):
    return rolled_out(engine(folder))


@pytest.fixture
def audit(folder, tmp_path):
    def run(lines, **options):
        (file := tmp_path / "rollouts.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return wb.audit(file, model=folder, **options)

    return run


def with_logprobs(lines, change):
    return [line | {"logprobs": change(line["logprobs"])} for line in lines]


def test_healthy_rollouts_agree_beside_a_healthy_runs_figures(audit, healthy, tmp_path):
    result = audit(healthy)
    assert result.verdict.status == "agree" and result.failures.empty, result
    figures = result.mismatch
    assert figures.rollouts["tokens"] == 240
    assert 0.3 < figures.rollouts["KL, k3"] / figures.healthy["KL, k3"] < 3
    assert "rollouts.jsonl" in result.command
    for redact in (False, True):
        assert "KL, k3" in result.to_html(tmp_path / "page.html", redact=redact).read_text()
        assert "KL, k3" in result.to_json(tmp_path / "facts.json", redact=redact).read_text()


def test_the_figures_are_those_of_the_ratios(audit, healthy):
    figures = audit(with_logprobs(healthy, lambda own: [x - 0.5 for x in own])).mismatch.rollouts
    assert figures["KL, k1"] == pytest.approx(-0.5, abs=0.01)
    assert figures["KL, k3"] == pytest.approx(math.exp(0.5) - 1.5, abs=0.01)
    assert figures["ratio, percentile 50"] == pytest.approx(math.exp(0.5), abs=0.01)


@pytest.mark.parametrize("value", [-20.0, math.nan])
def test_one_wrong_token_is_found(audit, healthy, value):
    lines = [*healthy[:4], *with_logprobs(healthy[4:5], lambda x: [*x[:7], value, *x[8:]])]
    result = audit(lines)
    assert (
        result.verdict.status in ("diverge", "collapse") and "on line 5" in result.verdict.summary
    )
    assert result.failures[["prompt", "position"]].to_numpy().tolist() == [[4, 15]]


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.6}, {"top_p": 0.8}, {"temperature": 1.3, "top_k": 20}]
)
@pytest.mark.slow
def test_a_sampling_setting_that_was_applied_first_is_named(audit, folder, settings):
    (finding,) = audit(rolled_out(engine(folder), **settings)).findings
    assert finding.causes == (*settings,)
    assert all(f"{name} {value}" in finding.why for name, value in settings.items())


def test_a_stated_temperature_may_be_applied_or_not(audit, folder, healthy):
    for lines in (rolled_out(engine(folder), temperature=0.6), healthy):
        assert audit([line | {"temperature": 0.6} for line in lines]).verdict.status == "agree"


@pytest.mark.parametrize("shift", [lambda x: [*x[1:], -1.0], lambda x: [-1.0, *x[:-1]]])
def test_a_shift_by_one_token_is_named(audit, healthy, shift):
    assert audit(with_logprobs(healthy, shift)).findings[0].causes == ("shift",)


@pytest.mark.slow
def test_stale_weights_are_named_only_if_they_fit(audit, folder, tmp_path):
    others = []
    for seed in (1, 2):
        model = tiny_model("llama", num_hidden_layers=2)
        torch.manual_seed(seed)
        model.lm_head.weight.data.mul_(1 + 0.3 * torch.randn_like(model.lm_head.weight))
        others.append(save(model, tmp_path / str(seed)))
    lines = rolled_out(engine(others[0]))
    causes = [audit(lines, earlier=other).findings[0].causes for other in others]
    assert causes == [("stale_weights",), ()]
    mixed = audit([*lines, *rolled_out(engine(others[1]))[:2]], earlier=others[0])
    assert list(mixed.failures.kind) == ["weights"] * 6 + ["arithmetic"] * 2


@pytest.mark.slow
def test_a_late_fault_grows_with_position_and_following_names_its_module(audit, folder, tmp_path):
    model, at = engine(folder), [0]
    model.register_forward_pre_hook(
        lambda _, args, kwargs: at.append(int(kwargs["position_ids"].max())), with_kwargs=True
    )
    change_output(model.get_submodule(DOWN), lambda y: y * 3 if at[-1] >= 31 else y)
    lines = rolled_out(model)
    result = audit(lines)
    assert "The error grows with position" in result.verdict.summary
    assert result.failures.position.min() == 31 and not result.findings[0].causes
    short = {name: own[:25] for name, own in lines[1].items()}
    (file := tmp_path / "two.jsonl").write_text(f"{json.dumps(lines[0])}\n{json.dumps(short)}")
    trace = wb.capture(model, follow=file)
    assert list(trace.manifest.sequences[0].fed_ids) == lines[0]["response_token_ids"]
    assert wb.audit(trace, model=folder).verdict.module == DOWN


def test_logits_that_are_made_in_parts_are_the_same(monkeypatch):
    """Gemma 2 caps them after its head."""
    model, cpu = tiny_model("gemma2", final_logit_softcapping=0.1), torch.device("cpu")
    asked = [texts.Text((*range(3, 3 + size),), last) for size, last in ((30, 30), (21, 4))]

    def logits():
        parts = sorted(texts.logits_of(model, cpu, asked), key=lambda part: part.text)
        return len(parts), torch.cat([part.values for part in parts])

    whole = logits()
    monkeypatch.setattr(texts, "_MOST_LOGITS", 256 * 7)
    parts = logits()
    assert whole[0] == 2 < parts[0] and torch.allclose(whole[1], parts[1], atol=1e-6)


def test_rollouts_are_only_for_an_audit_with_their_model(audit, healthy, folder, tmp_path, cli):
    with pytest.raises(wb.UsageError, match="line 2, has the token 999, past the vocabulary"):
        audit([healthy[0], healthy[1] | {"prompt_token_ids": [999]}])
    file = tmp_path / "rollouts.jsonl"
    with pytest.raises(wb.UsageError, match="Name it as the model"):
        wb.audit(file)
    with pytest.raises(wb.UsageError, match="audit it"):
        wb.compare("dtype=fp32", file, model=folder)
    audit(healthy)
    assert cli("audit", folder, "--config", file)[0] == 0
