import copy
import json
import shutil
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

import workbench as wb
from benchmarks.models import TINY, TRAINED, base, prompts, variant
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.conftest import IDS, save
from workbench.checkpoint.locate import folder_at_hand
from workbench.engines import tokens
from workbench.engines.devices import require_device
from workbench.engines.stepping import prefill_rows
from workbench.recorder.modules import hookable
from workbench.recorder.sink import Sink
from workbench.trace.archive import read_journal
from workbench.trace.schema import Step
from workbench.trace.spool import Spool

MODELS = [*TINY, *(pytest.param(name, marks=pytest.mark.slow) for name in TRAINED)]


def first_logits(model, ids):
    ids = torch.tensor([ids])
    start = {"decoder_input_ids": torch.tensor([[0]])} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), **start).logits


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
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
@pytest.mark.slow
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


def with_a_vision_tower(family, **own):
    text = base("llama").config.to_dict()
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
    text = {key: text[key] for key in (*sizes, "num_attention_heads", "num_key_value_heads")}
    vision = {**dict.fromkeys(sizes[1:3], 32), "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 32, "patch_size": 8}
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=vision, tie_word_embeddings=False, **own
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight.data.normal_(0, 0.125)
    return model


OTHERS = {
    **{
        name: partial(tiny_model, name)
        for name in ("gpt2", "gpt_neox", "gpt_oss", "qwen2", "qwen3_moe")
    },
    "glm4_moe": partial(tiny_model, "glm4_moe", n_routed_experts=8),
    "llama4_text": partial(tiny_model, "llama4_text", intermediate_size_mlp=128),
    "gemma3": partial(with_a_vision_tower, "gemma3", mm_tokens_per_image=4),
    "mistral3": partial(with_a_vision_tower, "mistral3"),
}


@pytest.mark.parametrize("name", [*TINY, *OTHERS])
@pytest.mark.slow
def test_stepping_a_padded_batch_gives_the_tokens_of_generate(name):
    model = OTHERS[name]() if name in OTHERS else base(name)
    trace = wb.capture(model, prompts=IDS, new_tokens=4, only_layers=0)
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    for sequence in trace.manifest.sequences:
        ids = torch.tensor([sequence.prompt_ids])
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert list(sequence.free_ids) == generated[0, -4:].tolist()


@pytest.mark.parametrize("level", ["full", "fingerprint"])
@pytest.mark.parametrize("past", [[], ["DIRECT_BYTES"], ["DIRECT_BYTES", "CHUNK_BYTES"]], ids=len)
@pytest.mark.parametrize("device", ["cpu", pytest.param("lazy", marks=pytest.mark.slow)])
def test_an_alias_is_decided_by_the_values(device, level, past, tmp_path, monkeypatch):
    """The second device stands for CUDA, whose small tensors are compared on the host."""
    for bound in past:
        monkeypatch.setattr(f"workbench.recorder.sink.{bound}", 8)
    require_device(device)
    sink = Sink(Spool(tmp_path), level)
    sink.begin(Step(0, 0, {"decoder": prefill_rows([0], [[1, 2]], 0, True)}))
    kept = None
    for value in (1.0, 1.0, 2.0, 2.0):
        tensor = torch.full((1, 2, 32), value).to(device)
        plan = sink.plan(tensor, ("m", 0, "out", "0", None, "decoder", (0, 1), None))
        kept = sink.keep(tensor, kept, plan)
        sink.spool.flush()
    sink.spool.close()
    journal = read_journal(tmp_path, 0)
    keys = journal["table"]["data"]
    assert keys[0] == keys[1] != keys[2] == keys[3] and len(journal["chunks"]) == 2


def test_a_live_model_is_held_against_the_revision_that_it_was_loaded_from(tmp_path, monkeypatch):
    repository, commits = tmp_path / "models--org--tiny", {"a" * 40: 0, "b" * 40: 1}
    for commit, seed in commits.items():
        tiny_model("llama", seed).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("b" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model = tiny_model("llama", 0)
    model.name_or_path, model.config._commit_hash = "org/tiny", "a" * 40
    result = wb.audit(model, prompts=IDS, new_tokens=1, tokenizer=byte_tokenizer())
    assert (result.verdict.status, result.trace_b.manifest.model.revision) == ("agree", "a" * 40)
    assert wb.audit(result.trace_b).verdict.status == "agree"


@pytest.mark.parametrize(
    ("template", "status"),
    [("m.content", "agree"), ("m.content if m.role == 'user'", "diverge")],
)
def test_a_chat_template_that_drops_a_message_is_a_fault_of_the_inputs(template, status):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ " + template + " }}{% endfor %}"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    model = base("llama")
    verdict = wb.compare(model, model, prompts=[chat], tokenizer=tokenizer, new_tokens=1).verdict
    assert (verdict.status, verdict.kind) == (status, None if status == "agree" else "inputs")


@pytest.mark.parametrize("level", ["full", "fingerprint"])
@pytest.mark.parametrize("room", [2**27, 9000], ids=["whole steps", "overflowing"])
def test_buffered_decode_steps_hold_what_immediate_ones_do(monkeypatch, level, room):
    def captured():
        model, calls = variant("mixtral"), iter(range(99))
        block = model.model.layers[1]
        norm = block.post_attention_layernorm

        def erratic(module, args):  # one step writes in place, and another makes one more call
            step = next(calls)
            args[0].data.mul_(1 + (step == 3))
            if step == 5:
                norm(args[0])

        block.mlp.register_forward_pre_hook(erratic)
        trace = wb.capture(model, prompts=IDS, new_tokens=8, level=level)
        return [(r.key, r.parent, r.axes, r.shape) for r in trace.records()], trace

    monkeypatch.setattr("workbench.recorder.step_buffer._MOST_BYTES", room)
    layout, buffered = captured()
    monkeypatch.setattr("workbench.recorder.step_buffer._MOST_BYTES", 0)
    expected, immediate = captured()
    assert layout == expected
    assert sum(key[1].endswith("1.post_attention_layernorm") and key[2] for key, *_ in layout) == 2
    for ours, theirs in zip(buffered.records(), immediate.records()):
        assert torch.allclose(
            buffered.read(ours), immediate.read(theirs), atol=1e-5 * (level != "full"), rtol=0
        )
