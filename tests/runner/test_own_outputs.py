"""Encoders, single modules, and the gate for a test suite."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import workbench as wb
from benchmarks.models import base, variant
from benchmarks.parts import change_output
from tests.conftest import IDS, save
from workbench.metrics.findings import Code

pytestmark = pytest.mark.slow

DENSE = "encoder.layer.1.intermediate.dense"


def encoder(name="BertModel", **options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = kind.config_class(
        vocab_size=256, num_hidden_layers=3, initializer_range=0.1, **sizes, **options
    )
    return kind(config).eval()


@pytest.mark.parametrize(
    ("name", "options", "has_kl"),
    [
        ("BertModel", {}, False),
        ("RobertaForSequenceClassification", {"num_labels": 1}, False),
        ("BertForSequenceClassification", {"num_labels": 3}, True),
        ("BertForTokenClassification", {}, True),
        ("BertForQuestionAnswering", {}, False),
        ("BertForMaskedLM", {}, True),
        ("LlamaForSequenceClassification", {}, True),
        ("LlamaModel", {}, False),
    ],
)
def test_a_model_that_generates_nothing_is_judged_on_its_own_output(
    name, options, has_kl, tmp_path
):
    a = encoder(name, **options)
    b = copy.deepcopy(a).bfloat16()
    result = wb.compare(a, b, prompts=IDS)
    assert result.verdict.status == "agree", result.verdict.summary
    assert math.isnan(result.harm.kl) != has_kl and (result.harm.error is None) == has_kl
    culprit = next(n for n, _ in b.named_modules() if n.endswith((DENSE, "1.mlp.up_proj")))
    change_output(b.get_submodule(culprit), lambda y: 1.2 * y)
    result = wb.compare(a, b, prompts=IDS)
    assert [f.module for f in result.findings] == [culprit]
    text = repr(result) + result.to_markdown()
    assert "nan" not in text and result.to_html(tmp_path / "r.html").exists()


def test_a_constant_added_to_a_score_is_a_fault():
    a = encoder("BertForSequenceClassification", num_labels=1)
    change_output((b := copy.deepcopy(a)).classifier, lambda y: y + 3)
    result = wb.compare(a, b, prompts=IDS)
    assert (result.verdict.status, result.verdict.module) == ("collapse", "classifier")
    assert wb.compare(a, b, prompts=IDS, level="fingerprint").verdict.status == "collapse"
    assert result.find_cure().cures


@pytest.mark.parametrize("named", ["BertModel", "BertForMaskedLM"])
def test_a_checkpoint_without_its_pooler_or_its_head_is_sound(tmp_path, named):
    model = encoder()
    model.pooler = None
    config = Path(save(model, tmp_path), "config.json")
    config.write_text(config.read_text().replace("BertModel", named))
    assert wb.audit("dtype=bf16", model=tmp_path, prompts=IDS).verdict.status == "agree"


def test_a_real_reranker_gives_its_own_scores_for_pairs():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("Who keeps the light?", "The keeper trims the wick."), ("Who keeps it?", "Rain.")]
    result = wb.audit("dtype=fp16", model=name, prompts=pairs)
    assert result.verdict.status == "agree", result.verdict.summary
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        *map(list, zip(*pairs)), padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(
        result.trace_a.output("")[:, 0], model(**tokens).logits, atol=1e-3, rtol=0
    )


def test_audio_and_misplaced_pairs_are_refused(checkpoint):
    config = transformers.WhisperConfig(d_model=12, encoder_layers=1, decoder_layers=1)
    model = transformers.WhisperForConditionalGeneration(config)
    with pytest.raises(wb.UsageError, match="audio is not supported"):
        wb.compare(model, model, prompts=IDS)
    with pytest.raises(wb.UsageError, match="pair of texts"):
        wb.compare(base("llama"), base("llama"), model=checkpoint, prompts=[("a", "b")])


class Fused(nn.Module):
    def __init__(self, mlp, act=F.silu):
        super().__init__()
        self.both = nn.Parameter(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        self.down, self.act = copy.deepcopy(mlp.down_proj), act

    def forward(self, x):
        gate, up = F.linear(x, self.both).chunk(2, -1)
        return self.down(self.act(gate) * up)


@pytest.mark.parametrize("shape", [(2, 9, 64), (300, 64), (64,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_module_is_held_against_its_replacement(shape, dtype):
    mlp, x = base("llama").model.layers[0].mlp, torch.randn(shape)
    assert wb.compare(mlp, Fused(mlp).to(dtype), inputs=x).verdict.status == "agree"
    result = wb.compare(mlp, Fused(mlp, F.relu).to(dtype), inputs=x)
    assert (result.verdict.side, result.verdict.module) == ("b", "module")
    assert "inputs=inputs" in result.command


def test_one_wrong_row_of_a_kernel_is_found(tmp_path):
    def kernel(x, scale):
        x = x.mul_(scale).softmax(-1)
        x[1, 200] *= 1.1
        return x

    x = torch.randn(2, 256, 64).bfloat16()
    before = x.clone()
    result = wb.compare(
        lambda x, scale: (x * scale).softmax(-1), kernel, inputs={"x": x, "scale": 2}
    )
    verdict = result.verdict
    assert (verdict.status, verdict.prompt, verdict.position) == ("diverge", 1, 200)
    assert torch.equal(x, before) and result.to_html(tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    ("a", "right", "wrong"),
    [
        (lambda x: {"a": x, "b": -x}, lambda x: {"b": -x, "a": x}, lambda x: {"b": x, "a": -x}),
        (lambda x: (1j * x).exp(), lambda x: x.cos() + 1j * x.sin(), lambda x: (-1j * x).exp()),
        (lambda x: (x, 2.0), lambda x: (x, torch.tensor(2.0)), lambda x: (x, 2.5)),
        (lambda x: (x, x.argsort()), lambda x: (x, x.sort()[1]), lambda x: (x, (-x).argsort())),
        (
            lambda x: x.masked_fill(x < 0, -1e9),
            lambda x: x.where(x >= 0, -1e9),
            lambda x: (2 * x).where(x >= 0, -1e9),
        ),
    ],
    ids=["keys", "complex", "numbers", "integers", "masked"],
)
def test_no_form_of_output_hides_a_fault(a, right, wrong):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    assert wb.compare(a, right, inputs=x).verdict.status == "agree"
    assert wb.compare(a, wrong, inputs=x).verdict.module == "module"


def test_a_few_other_integers_are_a_gap():
    x = torch.randn(8, 32)
    result = wb.compare(
        lambda x: (x, (9 * x).round().int()), lambda x: (x, (9 * x + 0.1).round().int()), inputs=x
    )
    assert result.verdict.status == "inconclusive" and result.gaps[0].code is Code.INTEGERS


def test_every_output_counts():
    q, k = torch.randn(2, 1, 4, 9, 16)
    assert (
        wb.compare(
            lambda q, k: (q + q, k + k), lambda q, k: (2 * q, 2 * k), inputs=(q, k)
        ).verdict.status
        == "agree"
    )
    for wrong in (lambda q, k: (2 * q, k), lambda q, k: (2 * q + 1, 2 * k)):
        assert (
            wb.compare(lambda q, k: (q + q, k + k), wrong, inputs=(q, k)).verdict.module == "module"
        )


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (lambda x: x.T, {}, r"A returns \[3, 20\] float32, and B \[20, 3\] float32"),
        (lambda x: (x, object()), {}, "B returns a object"),
        (lambda x: x.to(torch.float8_e4m3fn), {}, "dequantised"),
        (lambda x: (x.bfloat16(), x), {}, "one at a time"),
        (lambda x: None, {}, "B returns no tensor"),
        (nn.Linear(5, 5), {}, "B does not run on these inputs"),
        ("dtype=fp16", {}, "a torch module or a function"),
        (torch.sin, {"inputs": (1, 2)}, "holds no torch tensor"),
        (torch.sin, {"prompts": ["a"]}, "Leave prompts"),
    ],
)
def test_examples_that_do_not_fit_are_refused(b, options, message):
    with pytest.raises(wb.UsageError, match=message):
        wb.compare(torch.sin, b, **{"inputs": torch.randn(3, 20)} | options)


def test_the_gate_bounds_kl_and_leaves_a_report(tmp_path):
    baseline, report = tmp_path / "baseline.zip", tmp_path / "out" / "report.html"
    wb.capture(base("llama"), prompts=IDS, new_tokens=2, out=baseline)
    half = variant("llama", "bfloat16")
    kl = wb.assert_agree(baseline, half, max_kl=0.01, report=report).harm.kl
    assert not report.exists()
    with pytest.raises(AssertionError, match=r"(?s)past max_kl=.*report\.html"):
        wb.assert_agree(baseline, half, max_kl=kl / 2, report=report)
    assert report.exists()
    for wrong in (-1, "0.1", math.nan):
        with pytest.raises(wb.UsageError, match="max_kl"):
            wb.assert_agree(baseline, half, max_kl=wrong)
    with pytest.raises(wb.UsageError, match="has no KL"):
        wb.assert_agree(torch.sin, torch.sin, inputs=torch.ones(3, 20), max_kl=1)


@pytest.mark.parametrize(
    ("batch", "shaped", "prompt"),
    [
        (1, lambda y: y, 0),
        (1, lambda y: y[0], 0),
        (1, lambda y: y[:, :-1], 0),
        (3, lambda y: y, 2),
    ],
)
def test_an_output_with_a_value_for_each_token_gives_the_position(batch, shaped, prompt):
    torch.manual_seed(0)
    inputs = (torch.randn(batch, 24, 64), torch.randint(64, (batch, 24)))

    def right(logits, labels):
        return shaped(logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0])

    def wrong(logits, labels):
        labels[-1, 12:] = (labels[-1, 12:] + 1) % 64
        return right(logits, labels)

    verdict = wb.compare(right, wrong, inputs=inputs).verdict
    assert (verdict.side, verdict.prompt, verdict.position) == ("b", prompt, 12)


def test_sums_for_each_token_that_cancel_agree_in_16_bits():
    torch.manual_seed(0)
    inputs = (torch.randn(1, 200, 64).bfloat16(), torch.randn(64).bfloat16())
    result = wb.compare(lambda x, w: x @ w, lambda x, w: (x * w).sum(-1), inputs=inputs)
    assert result.verdict.status == "agree", result


def test_logprobs_next_to_zero_agree_in_16_bits():
    torch.manual_seed(0)
    logits = (12 * torch.randn(1, 200, 64)).bfloat16()

    def fused(logits, labels):
        return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]

    def in_float32(logits, labels):
        return fused(logits.float(), labels).to(logits.dtype)

    result = wb.compare(fused, in_float32, inputs=(logits, logits.argmax(-1)))
    assert result.verdict.status == "agree", result


def test_the_features_of_one_token_are_no_positions():
    inputs = (torch.randn(1, 64), torch.randn(24, 64))
    wrong = torch.arange(24) >= 12
    result = wb.compare(F.linear, lambda x, w: F.linear(x, w) + wrong, inputs=inputs)
    assert (result.verdict.side, result.verdict.position) == ("b", 0)
