"""How far `agree` reaches, and differences that lie beyond it."""

import copy
from contextlib import ExitStack

import pytest
import torch

import workbench as wb
from benchmarks.kinds import build
from benchmarks.models import base, variant
from tests.conftest import IDS, save


def with_config(family, **keys):
    config = copy.deepcopy(base(family).config)
    for key, value in keys.items():
        setattr(config, key, value)
    model = type(base(family))(config).eval()
    model.load_state_dict(base(family).state_dict())
    return model


def test_agree_says_how_far_it_looked():
    result = wb.compare(base("llama"), variant("llama"), prompts=IDS, new_tokens=3)
    tested = result.tested
    assert (tested.prompts, tested.context_length, tested.generated_length) == (2, 14, 3)
    assert tested.conditions == ("batching",)
    assert result.verdict.status == "agree" and str(tested) in result.verdict.summary


@pytest.mark.parametrize("layers", [None, "1"])
def test_the_experts_that_real_tokens_reached_are_counted(layers):
    model, prompts, reached = build("qwen3_moe", num_experts=64), [IDS[0][:4], IDS[1][:1]], set()
    with ExitStack() as hooks:
        for n, layer in enumerate(model.model.layers):
            hooks.enter_context(
                layer.mlp.experts.register_forward_pre_hook(
                    lambda _, args, n=n: reached.update((n, e) for e in args[1].flatten().tolist())
                )
            )
        for ids in prompts:
            model(torch.tensor([ids]))
    result = wb.compare(
        model, copy.deepcopy(model), prompts=prompts, new_tokens=1, only_layers=layers
    )
    count = sum(layers in (None, str(n)) for n, _ in reached)
    assert result.tested.experts == (count, 64 * len(model.model.layers))


def test_tokens_after_the_texts_part_are_not_counted():
    broken = variant("llama")
    broken.lm_head.register_forward_hook(lambda _, args, logits: -logits)
    a, b = (wb.capture(model, prompts=IDS[:1], new_tokens=4) for model in (base("llama"), broken))
    tested = wb.compare(a, b).tested
    assert (tested.context_length, tested.generated_length) == (12, 1)


@pytest.mark.parametrize(
    ("family", "key", "a", "b"),
    [
        ("mixtral", "sliding_window", 4096, 2000),
        ("mixtral", "sliding_window", None, 2000),
        ("llama", "max_position_embeddings", 256, 128),
        ("llama", "attention_chunk_size", ..., 64),  # Llama declares none, and its cache reads it
    ],
)
def test_a_config_key_that_was_not_exercised_is_a_gap(family, key, a, b):
    one, two = (with_config(family, **({} if x is ... else {key: x})) for x in (a, b))
    result = wb.compare(one, two, prompts=IDS[:1], new_tokens=2)
    assert result.verdict.status == "inconclusive"
    assert [(gap.subject, gap.matters) for gap in result.gaps] == [(key, True)]


def test_keys_that_change_no_output_leave_no_gap():
    other = with_config("llama", initializer_range=0.5, use_cache=False, uploaded_with="a tool")
    result = wb.compare(with_config("llama"), other, prompts=IDS[:1], new_tokens=2)
    assert (result.verdict.status, result.gaps) == ("agree", [])


def test_an_audit_does_not_vouch_for_an_override_of_the_config(tmp_path):
    folder = save(variant("mixtral"), tmp_path)
    live = type(base("mixtral")).from_pretrained(folder, sliding_window=4)
    result = wb.audit(live, prompts=IDS[:1], new_tokens=2)
    assert result.verdict.status == "inconclusive"
    assert [(gap.subject, gap.matters) for gap in result.gaps] == [("sliding_window", True)]
    live = type(base("mixtral")).from_pretrained(folder, num_hidden_layers=2)
    assert wb.audit(live, prompts=IDS[:1], new_tokens=2).verdict.status == "agree"
