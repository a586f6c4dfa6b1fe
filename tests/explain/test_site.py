"""A module's tensors, the tokens and the logit lens, against plain hooks on the same models."""

import math

import numpy as np
import pytest
import torch

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.models import base, prompts, variant
from benchmarks.tiny import tiny_model
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, ROOT, byte_tokenizer
from workbench.explain.patterns import Case, explain
from workbench.views.drawing import as_png

pytestmark = pytest.mark.slow
ATTENTION = "model.layers.1.self_attn"


def hooked(model, name, ids):
    """Input and output for one prompt alone, in one pass."""
    kept = []
    with model.get_submodule(name).register_forward_hook(lambda m, x, y: kept.append((x[0], y))):
        model(torch.tensor([ids]))
    return [tensor[0].detach() for tensor in kept[0]]


def scaled(model, name, rows, factor=1.5):
    with torch.no_grad():
        model.get_submodule(name).weight[rows] *= factor
    return model


@pytest.fixture(scope="module")
def bad_head():
    broken = scaled(variant("llama"), f"{ATTENTION}.q_proj", slice(32, 48))
    return wb.compare(base("llama"), broken, prompts=IDS, new_tokens=3), broken


def test_a_site_has_each_prompts_rows_in_reading_order_without_padding(bad_head):
    result, broken = bad_head
    site = result.site()
    assert site.module == f"{ATTENTION}.q_proj"
    assert site.a.shape == site.b.shape == (len(site.tokens), 64) == (12 + 3 + 2 * 2, 64)
    for prompt, tokens in site.tokens.groupby("prompt"):
        assert tokens.position.tolist() == list(range(len(IDS[prompt]) + 2))
        ids, rows = tokens.id.tolist(), tokens.index.tolist()
        for model, own in (
            (base("llama"), (site.input_a, site.a)),
            (broken, (site.input_b, site.b)),
        ):
            for expected, actual in zip(hooked(model, site.module, ids), own):
                torch.testing.assert_close(actual[rows], expected, atol=1e-4, rtol=1e-4)


def test_the_reference_is_the_sound_module_on_the_sides_own_input(bad_head):
    result, _ = bad_head
    later = result.site("model.layers.2.mlp")
    sound = base("llama").get_submodule(later.module)(later.input_b)
    torch.testing.assert_close(later.reference, sound, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(later.reference, later.a, atol=1e-4)
    around = result.site(ATTENTION)  # its children are not the faulty side's
    torch.testing.assert_close(around.reference_b, around.a, atol=1e-5, rtol=1e-4)
    assert len(around.inputs("b")) > 1 and torch.equal(around.inputs()["0"], around.input_b)


def test_errors_by_token_channel_and_head(bad_head):
    site = bad_head[0].site()
    expected = (site.b - site.a).norm(dim=1) / site.a.norm(dim=1)
    np.testing.assert_allclose(site.by_token().error, expected, rtol=1e-5)
    np.testing.assert_allclose(site.by_channel().error, [0] * 32 + [0.5] * 16 + [0] * 16, atol=1e-5)
    for errors in (site.by_head(), site.by_head(token=5)):
        np.testing.assert_allclose(errors.error, [0, 0, 0.5, 0], atol=1e-5)
    assert (bad_head[0].site(ATTENTION).by_head().error > 1e-5).tolist() == [0, 0, 1, 0]
    assert bad_head[0].findings[0].pattern == ("heads", 2)


def test_changing_a_sites_tensor_leaves_the_trace_alone(bad_head):
    bad_head[0].site().a.zero_()
    assert bad_head[0].site().a.any()


@pytest.mark.parametrize(
    ("family", "name", "rows"),
    [
        (
            "gpt_neox",
            "gpt_neox.layers.1.attention.query_key_value",
            slice(2 * 48 + 16, 2 * 48 + 32),
        ),
        ("phi3", f"{ATTENTION}.qkv_proj", slice(2 * 16, 3 * 16)),
        ("falcon", "transformer.h.1.self_attention.query_key_value", slice(2 * 16, 3 * 16)),
    ],
)
def test_a_fused_projections_heads_are_found_in_either_order(family, name, rows):
    broken = scaled(tiny_model(family), name, rows)
    result = wb.compare(tiny_model(family), broken, prompts=IDS, new_tokens=1)
    assert (result.site(name).by_head().error > 1e-5).tolist() == [0, 0, 1, 0]
    assert result.findings[0].pattern == ("heads", 2)


def test_a_few_channels_of_one_head_are_not_called_a_head():
    broken = scaled(variant("llama"), f"{ATTENTION}.q_proj", [33, 35])
    result = wb.compare(base("llama"), broken, prompts=IDS, new_tokens=1)
    assert result.findings[0].pattern == ("output_channels", 33, 35)


def test_a_massive_channels_rounding_is_not_listed_as_wrong():
    expected = torch.randn(16, 1024, generator=torch.Generator().manual_seed(0)).double()
    expected[:, 900] *= 60
    actual = expected.half().double()
    actual[:, :64] *= 2
    case = Case(actual, expected, 0.002, "float16", [(0, n) for n in range(16)], {})
    assert explain(case).pattern[0] == "output_channels" and len(explain(case).pattern[1:]) == 64


@pytest.mark.parametrize("where", ["decode", "last prompt"])
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_fault_of_a_phase_or_a_prompt_is_not_laid_on_the_expert_that_it_favours(where, layer):
    def fault(module, args, output):
        gain = torch.ones(len(output), 1, 1)
        gain[-1] = 0.7 if where == "last prompt" or output.shape[1] == 1 else 1
        return output * gain

    broken = variant("mixtral")
    broken.model.layers[layer].mlp.register_forward_hook(fault)
    asked = [[3 + n * n % 200 for n in range(40)], [7] * 12]  # one token keeps to its experts
    result = wb.compare(base("mixtral"), broken, prompts=asked, new_tokens=8)
    assert result.verdict.module == f"model.layers.{layer}.mlp"
    assert is_explained(result, ("factor", 0.7)), result


def test_a_wrong_expert_is_named():
    broken = variant("mixtral")
    with torch.no_grad():
        broken.model.layers[1].mlp.experts.down_proj[2] *= 1.5
    result = wb.compare(base("mixtral"), broken, prompts=prompts("mixtral"), new_tokens=2)
    assert result.findings[0].pattern == ("experts", 2)
    broken = scaled(variant("mixtral"), "model.layers.1.mlp.gate", 3, 1.01)
    result = wb.compare(base("mixtral"), broken, prompts=prompts("mixtral"), new_tokens=2)
    errors = result.site("model.layers.1.mlp.gate").by_head()
    assert (errors.index.name, errors.error.idxmax()) == ("expert", 3)


def test_an_expert_whose_tokens_all_met_the_wrong_one_is_not_cleared():
    broken = variant("mixtral")
    broken.model.layers[1].mlp.experts.down_proj.data[[1, 2]] *= 1.5
    ids = [[5, 9, 33, 71, 12, 90, 44, 18, 200, 7, 66], [8, 3, 99, 120, 45]]
    summary = wb.compare(base("mixtral"), broken, prompts=ids, new_tokens=2).verdict.summary
    assert "expert 1 are wrong" in summary and "2, which this does not clear" in summary


def test_a_pattern_of_few_tokens_says_how_few():
    broken, factors = variant("llama"), torch.tensor([1.0] * 11 + [1.5])[:, None]
    broken.model.layers[1].mlp.down_proj.register_forward_hook(lambda m, x, y: y * factors)
    summary = wb.compare(base("llama"), broken, prompts=IDS[:1], new_tokens=0).verdict.summary
    assert "times 1.5 (seen at 1 of 12 tokens)" in summary


def test_nan_is_never_a_small_error():
    result = wb.compare(overflowing(), overflowing("float16"), prompts=IDS, new_tokens=2)
    site = result.site()
    assert site.module == OVERFLOWS and site.reference.isfinite().all()
    spoiled = (~site.b.isfinite()).any(0).numpy()
    assert np.array_equal(np.isinf(site.by_channel().error), spoiled) and spoiled.any()
    assert math.inf in site.by_token().error.tolist() and math.inf in result.tokens.kl.tolist()
    assert 65504 in [line.get_xdata()[0] for line in site.plot().axes[-1].lines]
    lens = result.logit_lens(int(site.by_token().error.idxmax()))
    assert lens.top_b.isna().tolist() == [False, True, True] and lens.top_a.notna().all()
    for module in ("", "model.rotary_emb", "model.embed_tokens", ATTENTION):
        assert as_png(result.site(module).plot(), 30).startswith(b"\x89PNG")


def test_tokens_spell_the_prompt_and_have_each_predictions_kl(bad_head):
    prompt, broken = "naïve 日本 <b>", bad_head[1]
    ask = {"prompts": [prompt], "new_tokens": 2, "tokenizer": byte_tokenizer()}
    tokens = wb.compare(base("llama"), broken, **ask).tokens
    assert "".join(tokens.query("phase == 'prefill'").text) == prompt
    ids = torch.tensor([tokens.id.tolist()])
    p, q = (model(ids).logits[0].detach().log_softmax(-1) for model in (base("llama"), broken))
    np.testing.assert_allclose(tokens.kl, (p.exp() * (p - q)).sum(-1), atol=1e-5)
    assert bad_head[0].tokens.text[0] == "<5>"


def test_an_encoders_sites_have_its_tokens():
    ask = {"prompts": ["abcde", "xy"], "new_tokens": 3, "tokenizer": byte_tokenizer()}
    result = wb.compare(base("t5"), variant("t5", "bfloat16"), **ask)
    assert "".join(result.site("encoder.block.0").tokens.text) == "abcdexy"
    assert result.site("decoder.block.0").tokens.position.tolist() == [0, 1, 2] * 2
    assert result.logit_lens().groupby("layer").kl_a.max().iloc[-1] < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2", "opt"])
def test_the_logit_lens_is_the_models_own_head_on_each_layer(family):
    model = base(family)
    result = wb.compare(model, variant(family, "bfloat16"), prompts=IDS[:1], new_tokens=0)
    lens, final = result.logit_lens(), model(torch.tensor(IDS[:1])).logits[0]
    last = lens[lens.layer == lens.layer.max()]
    assert last.top_a.tolist() == [f"<{n}>" for n in final.argmax(-1).tolist()]
    np.testing.assert_allclose(last.probability_a, final.softmax(-1).amax(-1).detach(), rtol=1e-3)
    if family == "llama":
        early = model.lm_head(model.model.norm(result.site("model.layers.0").b))
        assert lens.query("layer == 0").top_b.tolist() == [
            f"<{n}>" for n in early.argmax(-1).tolist()
        ]


def test_shards_are_joined():
    trace = wb.Trace(ROOT / "tests/fixtures/v2-two-ranks.zip")
    name = next(name for name in trace.sites if name.endswith("q_proj"))
    site = wb.compare(trace, trace, replay=False).site(name)
    assert site.b.shape[1] == trace.output(name).shape[-1] == 2 * trace.sites[name][0].shape[-1]


def test_what_cannot_be_given_is_refused_with_the_way_out(bad_head):
    sides, ask = (base("llama"), bad_head[1]), {"prompts": IDS, "new_tokens": 1}
    brief = wb.compare(*sides, level="fingerprint", **ask)
    assert brief.site(ATTENTION).by_token().error.max() > 0 and brief.site(ATTENTION).plot()
    refused = {
        "level='full'": lambda: brief.site(ATTENTION).a,
        "needs a replay": brief.logit_lens,
        "not replayed": lambda: wb.compare(*sides, replay=False, **ask).site(ATTENTION).reference,
        "names no module": wb.compare(sides[0], sides[0], **ask).site,
        "Did you mean": lambda: bad_head[0].site("model.layers.1.self_atn"),
        "has no heads": bad_head[0].site("model.layers.1.mlp").by_head,
        "no token 99": lambda: bad_head[0].site().by_head(99),
    }
    for words, call in refused.items():
        with pytest.raises(wb.UsageError, match=words):
            call()
