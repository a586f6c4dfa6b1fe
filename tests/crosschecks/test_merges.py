import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks.models import variant
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, save

pytestmark = pytest.mark.slow

ASK = {"prompts": IDS, "new_tokens": 2}
V = "model.layers.1.self_attn.v_proj"


def adapted(model=None, size=0.05, config=None, **options):
    torch.manual_seed(0)
    config = config or LoraConfig(
        **{"target_modules": ["q_proj", "v_proj"], "lora_alpha": 16, "lora_dropout": 0.1} | options
    )
    model = get_peft_model(model or variant("llama"), config)
    for name, weight in model.named_parameters():
        if (
            "lora_B" in name
            or "lora_embedding_A" in name
            or "ia3" in name
            or "modules_to_save" in name
        ):
            weight.data += size * torch.randn_like(weight)
    return model.eval()


def stored_in_bf16(model):
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def merged(model, times=1):
    """With the update of one layer entering so many times."""
    merge = copy.deepcopy(model).merge_and_unload()
    if times != 1:
        update = model.get_base_model().get_submodule(V).get_delta_weight("default")
        merge.get_submodule(V).weight.data += ((times - 1) * update).to(merge.dtype)
    return merge


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["embed_tokens", "down_proj"], "modules_to_save": ["lm_head"]},
        {
            "config": IA3Config(
                target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
            )
        },
    ],
    ids=["lora", "dora", "embedding and head", "ia3"],
)
def test_a_right_merge_agrees(options):
    model = adapted(stored_in_bf16(variant("llama")), **options)
    for merge in (merged(model), merged(model).bfloat16(), stored_in_bf16(merged(model))):
        verdict = wb.compare(model, merge, **ASK).verdict
        assert verdict.status == "agree", verdict.summary


def test_transposed_weights_with_biases_agree():
    model = adapted(tiny_model("gpt2"), target_modules=["c_attn"], fan_in_fan_out=True)
    assert wb.compare(merged(model), model, **ASK).verdict.status == "agree"


@pytest.mark.parametrize("times", [2, 0, 0.5])
def test_a_wrong_merge_is_named(times):
    model = adapted()
    for sides in ((model, merged(model, times)), (merged(model, times), model)):
        result = wb.compare(*sides, **ASK)
        assert [(f.side, f.module, f.kind) for f in result.findings] == [("b", V, "weights")]
        assert result.findings[0].pattern == ("adapter", pytest.approx(times, abs=0.01))


def test_an_update_under_the_rounding_of_the_output_still_shows():
    model = adapted(variant("llama", "bfloat16"), size=0.001)
    assert wb.compare(model, merged(model), **ASK).verdict.status == "agree"
    assert wb.compare(model, merged(model, 2), **ASK).verdict.module == V


def test_trained_tokens_that_the_prompts_lack_are_checked_too():
    model = adapted(trainable_token_indices=[250])
    model.get_base_model().model.embed_tokens.token_adapter.trainable_tokens_delta[
        "default"
    ].data += 1
    merge = merged(model)
    assert wb.compare(model, merge, **ASK).verdict.status == "agree"
    merge.model.embed_tokens.weight.data[250] -= 1
    assert wb.compare(model, merge, **ASK).verdict.module == "model.embed_tokens"
    with pytest.raises(wb.UsageError, match="works in place"):
        wb.compare(model, model.merge_and_unload(), **ASK)


def test_two_adapted_models_are_compared_and_left_as_they_were():
    model = adapted().train()
    other = copy.deepcopy(model).bfloat16()
    assert wb.compare(model, other, **ASK).verdict.status == "agree"
    assert all(module.training for module in model.modules())
    other.get_base_model().get_submodule(V).scaling["default"] *= 2
    assert wb.compare(model, other, **ASK).verdict.module == V


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    model = adapted(AutoModelForCausalLM.from_pretrained(checkpoint))
    folder = tmp_path_factory.mktemp("adapter")
    model.save_pretrained(folder / "adapter")
    merges = [save(merged(model, times), folder / f"merged{times}") for times in (1, 2)]
    return model, str(folder / "adapter"), *merges


def test_an_adapter_s_folder_is_a_model(saved):
    model, adapter, right, wrong = saved
    for a in (f"model={adapter}", model):
        assert wb.compare(a, f"model={right},dtype=bf16", **ASK).verdict.status == "agree"
        assert [f.module for f in wb.compare(a, f"model={wrong}", **ASK).findings] == [V]
    assert wb.compare(model, f"model={adapter}", **ASK).verdict.status == "agree"
    assert wb.audit("dtype=bf16", model=adapter, **ASK).verdict.status == "agree"


def test_what_cannot_be_checked_is_not_passed_or_accused(saved, tmp_path):
    model = saved[0]
    assert wb.compare(wb.capture(model, **ASK), merged(model)).verdict.status == "inconclusive"
    with pytest.raises(wb.UsageError, match="Save the adapter"):
        wb.audit(model, **ASK)
    tuned = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(wb.UsageError, match="acts on the prompt"):
        wb.compare(adapted(config=tuned), variant("llama"), **ASK)
    adapted().save_pretrained(tmp_path)
    with pytest.raises(wb.UsageError, match="model=BASE,lora="):
        wb.audit("dtype=bf16", model=tmp_path, **ASK)
