import copy
import json
import shutil

import pytest
import torch
from torch import nn
from transformers import AutoTokenizer

import workbench as wb
from benchmarks.models import TINY, TRAINED, base, prompts, variant
from tests.conftest import IDS, save
from workbench.checkpoint.locate import folder_at_hand
from workbench.engines import tokens
from workbench.recorder.modules import hookable

MODELS = [*TINY, *(pytest.param(name, marks=pytest.mark.slow) for name in TRAINED)]


def first_logits(model, ids):
    ids = torch.tensor([ids])
    start = {"decoder_input_ids": torch.tensor([[0]])} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), **start).logits


@pytest.mark.parametrize("name", MODELS)
def test_hooks_change_no_bit_and_decode_matches_generate(name):
    model = base(name)
    trace = wb.capture(model, prompts=prompts(name)[:1], new_tokens=4)
    sequence = trace.manifest.sequences[0]
    assert torch.equal(trace.output(""), first_logits(model, sequence.prompt_ids))
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    ids = torch.tensor([sequence.prompt_ids])
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    assert list(sequence.free_ids) == generated[0, -4:].tolist()
    assert [step.streams["decoder"].phase[0] for step in trace.manifest.steps] == [
        "prefill",
        *["decode"] * 3,
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_agrees_with_its_prompts_run_alone(name):
    from workbench.runner.sides import Side

    alone = Side(wb.Config(batch=1), base(name))
    result = wb.compare(alone, base(name), prompts=prompts(name), new_tokens=3)
    assert any(
        result.trace_b.manifest.steps[0].streams["encoder" if "t5" in name else "decoder"].padding
    )
    assert result.verdict.status == "agree", result
    assert result.harm.kl < 1e-4


def test_every_module_that_runs_is_recorded_with_its_input():
    model, ran = variant("qwen3"), set()
    for name, module in hookable(model).items():
        module.register_forward_hook(lambda *_, name=name: ran.add(name))
    trace = wb.capture(model, prompts=IDS, new_tokens=2)
    assert set(trace.sites) == ran
    assert {r.module for r in trace.records() if r.io == "in"} == ran
    norm, query = (f"model.layers.0.{n}" for n in ("input_layernorm", "self_attn.q_proj"))
    (given,) = trace.find((0, query, 0, "in", "0"))
    assert given.data == trace.sites[norm][0].data


def test_expert_choices_are_kept():
    trace = wb.capture(base("mixtral"), prompts=IDS, new_tokens=1)
    choices = [r for r in trace.sites["model.layers.0.mlp.gate"] if r.dtype == "int64"]
    assert trace.read(choices[0]).shape == (24, 2)


def test_a_value_changed_in_place_is_not_aliased():
    model = variant("llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.up_proj(x).mul_(2))
    trace = wb.capture(model, prompts=IDS, new_tokens=0)
    (given,) = trace.find((0, "model.layers.0.mlp.down_proj", 0, "in", "0"))
    assert torch.equal(trace.read(given), 2 * trace.output("model.layers.0.mlp.up_proj"))


def test_b_is_fed_the_tokens_of_a_and_keeps_its_own_text():
    other = variant("llama")
    other.lm_head.weight.data.neg_()
    result = wb.compare(base("llama"), other, prompts=IDS, new_tokens=4)
    for a, b in zip(result.trace_a.manifest.sequences, result.trace_b.manifest.sequences):
        assert b.fed_ids == a.fed_ids == a.free_ids != b.free_ids


def test_a_live_module_is_left_as_it_was_found():
    model = variant("llama", "bfloat16").train()
    model.model.norm.eval()
    model.lm_head.register_forward_hook(lambda module, args, y: 2 * y)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def state():
        return [
            (name, m.training, len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m)))
            for name, m in model.named_modules()
        ]

    found = state()
    result = wb.compare(base("llama"), model, prompts=IDS, new_tokens=2)
    assert result.find_cure().cures
    assert state() == found
    assert torch.equal(rng, torch.get_rng_state())
    for name, value in model.state_dict().items():
        assert value.dtype == before[name].dtype and torch.equal(value, before[name])


def test_an_exception_is_a_verdict_and_keeps_what_ran():
    model = variant("llama")

    def explode(module, args):
        if args[0].shape[1] == 1:
            raise RuntimeError("wrapped") from ZeroDivisionError("the root")

    model.model.layers[2].mlp.register_forward_pre_hook(explode)
    result = wb.compare(base("llama"), model, prompts=IDS)
    v = result.verdict
    assert (v.status, v.kind, v.side, v.phase) == ("failed", "runtime", "b", "decode")
    assert (v.module, v.layer) == ("model.layers.2.mlp", 2)
    assert "ZeroDivisionError: the root" in v.summary
    assert result.trace_b.output("model.layers.1", step=1).shape == (2, 1, 64)
    assert len(result.plot().axes) >= 3


def test_a_plain_torch_module():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 256))
    broken = copy.deepcopy(model)
    assert wb.compare(model, copy.deepcopy(model).bfloat16(), prompts=IDS).verdict.status == "agree"
    broken[2].register_forward_hook(lambda module, args, y: y * 1.5)
    assert wb.compare(model, broken, prompts=IDS).verdict.module == "2"


@pytest.mark.slow
def test_chat_messages_go_through_the_template():
    chat = [{"role": "user", "content": "Name a colour."}]
    trace = wb.capture(base("smollm2"), prompts=[chat], new_tokens=1)
    text = AutoTokenizer.from_pretrained(TRAINED["smollm2"]).decode(
        trace.manifest.sequences[0].own_ids
    )
    assert text.endswith("Name a colour.<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.slow
def test_a_live_hub_model_gets_the_tokenizer_that_was_never_downloaded(tmp_path, monkeypatch):
    model = base("pythia")
    snapshot = folder_at_hand(TRAINED["pythia"])
    repository = tmp_path / snapshot.parents[1].name
    bare = repository / "snapshots" / snapshot.name
    bare.mkdir(parents=True)
    shutil.copytree(snapshot.parents[1] / "refs", repository / "refs")
    for name in ("config.json", "model.safetensors"):
        (bare / name).symlink_to(snapshot / name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    tokens.hub_tokenizer.cache_clear()
    trace = wb.capture(model, prompts=["Hello there"], new_tokens=0)
    assert (bare / "tokenizer.json").exists()
    expected = AutoTokenizer.from_pretrained(bare)("Hello there")["input_ids"]
    assert list(trace.manifest.sequences[0].prompt_ids) == expected


def test_a_live_modules_tokenizer_is_loaded_once_and_again_when_it_changes(tmp_path, monkeypatch):
    model, loads, load = variant("llama"), [], tokens.load_tokenizer
    model.name_or_path = save(model, tmp_path)
    monkeypatch.setattr(tokens, "load_tokenizer", lambda name: loads.append(name) or load(name))

    def ids():
        return wb.capture(model, prompts=["ab"], new_tokens=0).manifest.sequences[0].prompt_ids

    assert ids() == ids() and len(loads) == 1
    before, stored = ids(), json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    assert ids() == before[::-1]
