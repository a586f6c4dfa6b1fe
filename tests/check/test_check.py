import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.models import TRAINED, variant
from benchmarks.rtn import quantise, write_gptq
from benchmarks.tiny import tiny_model
from tests.conftest import save
from workbench.check import check
from workbench.formats.gptq import Scheme

DOWN = "model.layers.1.mlp.down_proj"


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def declare(folder, **changes):
    """Change the quantisation settings in both files that hold them."""
    edit_json(folder / "quantize_config.json", **changes)
    settings = json.loads((folder / "quantize_config.json").read_text())
    edit_json(folder / "config.json", quantization_config=settings)


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"model-{n % 3}.safetensors" for n, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    return folder


def found(report, severity, words):
    """The modules of the findings that have this severity and these words."""
    return [f.module for f in report.findings if f.severity == severity and words in f.message]


@pytest.fixture
def dense(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "dense")


@pytest.fixture
def packed(tmp_path):
    return write_gptq(variant("llama"), tmp_path / "packed")


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "mixtral", "gpt_bigcode", "phi3", "opt", "t5"]
)
def test_a_sound_checkpoint_has_only_notes(family, tmp_path):
    model = variant(family)
    model.save_pretrained(tmp_path / "dense", max_shard_size="200KB")
    for folder in (
        tmp_path / "dense",
        shard(write_gptq(model, tmp_path / "packed", desc_act=True)),
    ):
        report = check(folder)
        assert report.tensors > 20
        assert {f.severity for f in report.findings} <= {"note"}, report


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "options", [{}, {"v2": True, "group_size": -1, "desc_act": True}, {"sym": False}]
)
def test_every_sound_layout_passes(bits, options, tmp_path):
    assert check(write_gptq(variant("llama"), tmp_path, bits, **options)).findings == ()


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED.values())
def test_published_checkpoints_pass(name):
    report = check(name)
    assert report.ok and report.tensors > 100, report
    assert not [f for f in report.findings if f.module and f.severity == "warning"], report


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t, k: t.pop(k), "is missing"),
        (lambda t, k: t.update({k: t[k].T}), "has shape [128, 64]"),
        (lambda t, k: t.update({k: t[k].int()}), "stored as I32"),
        (lambda t, k: t[k][3, :2].fill_(torch.nan), "2 non-finite values"),
    ],
)
def test_a_damaged_weight_is_named(dense, change, words):
    report = check(edit_tensors(dense, lambda t: change(t, f"{DOWN}.weight")))
    assert found(report, "error", words) == [DOWN]
    assert not report.ok


@pytest.mark.parametrize(
    ("module", "place", "value", "severity", "words"),
    [
        (DOWN, (5, slice(7, 10)), 1e20, "error", "3 outliers, such as 1e+20 at [5, 7]"),
        (DOWN, (63, 127), -900, "warning", "an outlier, -900 at [63, 127]"),
        (DOWN, (), 1e12, "error", "at least 64 outliers"),
        (DOWN, (3, 2), torch.inf, "error", "first inf at [3, 2]"),
        ("model.norm", 9, 1e9, "error", "1e+09 at [9]"),
        (DOWN, (5, 7), 30, None, ""),  # as large, beside the rest, as GPT-2's largest
        ("model.norm", 9, 500, None, ""),
    ],
)
def test_outliers_are_named_with_their_index(dense, module, place, value, severity, words):
    report = check(edit_tensors(dense, lambda t: t[f"{module}.weight"][place].fill_(value)))
    named = [(f.severity, f.module, words in f.message) for f in report.findings]
    assert named == [(severity, module, True)] * bool(severity)


@pytest.mark.parametrize(
    ("head", "warned"),
    [(torch.clone, []), (torch.Tensor.bfloat16, []), (torch.randn_like, ["lm_head"])],
)
def test_a_tied_head_must_be_a_copy_of_the_embedding(head, warned, tmp_path):
    save(tiny_model("llama", tie_word_embeddings=True), tmp_path)
    embedding = "model.embed_tokens.weight"
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": head(t[embedding])}))
    assert [f.module for f in check(tmp_path).findings] == warned
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert check(tmp_path).findings == ()


@pytest.mark.parametrize("family", ["marian", "bart", "pegasus"])
def test_tensors_that_a_model_makes_itself_may_be_absent_or_zero(family, tmp_path):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_start_token_id": 0}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_vocab_size": 256}
    model = tiny_model(family, **sizes)
    model.save_pretrained(tmp_path)
    assert check(tmp_path).findings == ()
    assert check(edit_tensors(tmp_path, lambda t: t.pop("final_logits_bias"))).findings == ()


def test_experts_are_checked_one_by_one(tmp_path):
    save(variant("mixtral"), tmp_path)
    experts = "model.layers.0.block_sparse_moe.experts"

    def pack(tensors):
        for key in [k for k in tensors if ".experts." in k]:
            parts = quantise(tensors.pop(key), Scheme(4, 32))
            tensors.update({key.replace("weight", part): v for part, v in parts.items()})

    edit_json(tmp_path / "config.json", quantization_config={"bits": 4, "group_size": 32})
    assert check(edit_tensors(tmp_path, pack)).findings == ()
    edit_tensors(tmp_path, lambda t: t.pop(f"{experts}.2.w1.scales"))
    assert found(check(tmp_path), "error", "missing") == [f"{experts}.2.w1"]


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("g_idx", lambda t, k: t[k][:1].fill_(4), "out of range"),
        ("g_idx", lambda t, k: t[k][:1].fill_(-1), "out of range"),
        ("g_idx", lambda t, k: t.update({k: t[k].flip(0)}), "desc_act is false"),
        ("g_idx", lambda t, k: t.update({k: t[k][:64]}), "has shape [64]"),
        ("qweight", lambda t, k: t.pop(k), "qweight is missing"),
        ("scales", lambda t, k: t.update({k: t[k][:2]}), "imply [4, 64]"),
        ("scales", lambda t, k: t[k][0, :1].fill_(torch.inf), "non-finite"),
        ("qzeros", lambda t, k: t[k][0].fill_(0), "sym is true"),
    ],
)
def test_a_damaged_packed_linear_is_named(packed, part, change, words):
    report = check(edit_tensors(packed, lambda t: change(t, f"{DOWN}.{part}")))
    assert found(report, "error", words) == [DOWN]


def test_act_order_needs_a_whole_g_idx(tmp_path):
    write_gptq(variant("llama"), tmp_path, desc_act=True)
    edit_tensors(tmp_path, lambda t: t[f"{DOWN}.g_idx"].fill_(0))
    assert found(check(tmp_path), "error", "each group 32 inputs") == [DOWN]
    edit_tensors(tmp_path, lambda t: t.pop(f"{DOWN}.g_idx"))
    assert found(check(tmp_path), "error", "desc_act=true needs it") == [DOWN]


@pytest.mark.parametrize(
    ("changes", "severity", "words"),
    [
        ({"desc_act": True}, "warning", "plain order"),
        ({"checkpoint_format": "gptq_v2"}, "error", "off by one"),
        ({"bits": 8}, "error", "bits=8"),
        ({"group_size": 0}, "error", "impossible"),
        ({"dynamic": {"-:.*down_proj": {}}}, "error", "stored packed"),
        ({"dynamic": {"(": {}}}, "error", "unusable"),
        ({"quant_method": "hqq"}, "warning", "unchecked"),
    ],
)
def test_settings_at_odds_with_the_tensors(packed, changes, severity, words):
    declare(packed, **changes)
    report = check(packed)
    assert found(report, severity, words)
    assert report.ok == (severity != "error")


def test_files_that_disagree(packed, dense):
    edit_json(packed / "quantize_config.json", sym=False)
    assert found(check(packed), "error", "sym is true in config.json and false in quantize")
    edit_json(dense / "generation_config.json", eos_token_id=[2, 7], bos_token_id=9)
    edit_json(dense / "tokenizer_config.json", pad_token="A")
    report = check(dense)
    assert [f.message.split()[1] for f in report.findings] == ["BOS", "PAD"]


def test_a_lost_or_truncated_shard(packed):
    (shard(packed) / "model-0.safetensors").unlink()
    (packed / "model-1.safetensors").write_bytes((packed / "model-1.safetensors").read_bytes()[:-9])
    report = check(packed)
    assert found(report, "error", "model-0.safetensors is missing")
    assert found(report, "error", "model-1.safetensors cannot be read")


def test_an_unknown_architecture_still_has_its_values_checked(packed):
    edit_json(packed / "config.json", model_type="brand_new")
    assert check(packed).ok
    edit_tensors(packed, lambda t: t[f"{DOWN}.g_idx"].add_(1))
    assert found(check(packed), "error", "out of range") == [DOWN]


def test_a_fused_projection_with_a_g_idx_is_a_note(tmp_path):
    report = check(write_gptq(variant("gpt_bigcode"), tmp_path))
    assert found(report, "note", "g_idx") == [f"transformer.h.{n}.attn.c_attn" for n in range(3)]
    assert "transformer.h.0.attn.c_attn and 2 more" in repr(report)


@pytest.mark.parametrize(
    ("options", "config", "words"),
    [
        ({}, "kernel=marlin,tp=2", None),
        ({"sym": False, "v2": True}, "engine=gptqmodel,kernel=exllama", None),
        ({"sym": False}, "engine=gptqmodel,kernel=exllama", "unless meta.quantizer names"),
        ({"sym": False}, "engine=gptqmodel,kernel=marlin", "only symmetric"),
        ({"bits": 8}, "kernel=exllama", "4 bits, not 8"),
        ({"group_size": 16}, "kernel=gptq_torch_aten", "not 16"),
        ({"desc_act": True}, "kernel=marlin", "multiples of 128 and 64, or of 64 and 128"),
        ({"desc_act": True}, "vllm serve elsewhere/model", "refuses act-order"),
        ({}, "--linear-backend exllama --dtype bfloat16", "not bfloat16"),
        ({}, "kernel=marlin,device=cpu", "runs on cuda"),
        ({}, "kernel=exllama,tp=2", "gets 64 and 16 at tp=2"),
        ({"group_size": 64}, "engine=vllm,tp=4", "cuts a group of 64"),
        ({}, "tp=3", "4 attention heads"),
        ({"group_size": 16}, "tp=4", "2 KV heads"),
        ({"group_size": -1}, "engine=vllm,tp=4", None),
        ({"group_size": 16}, "engine=vllm", "64 and 128, not 16"),
    ],
)
def test_what_a_configuration_cannot_take(options, config, words, tmp_path):
    report = check(write_gptq(variant("llama"), tmp_path, **options), config)
    assert found(report, "error", words) if words else report.ok, report


def test_a_dense_model_against_a_configuration(tmp_path):
    save(tiny_model("llama", intermediate_size=129).bfloat16(), tmp_path)
    assert found(check(tmp_path, "tp=2"), "error", "129 MLP channels")
    assert found(check(tmp_path, "kernel=marlin"), "error", "no weight is quantised")
    assert found(check(tmp_path, "dtype=fp16"), "warning", "bfloat16 model forced to float16")
    edit_tensors(tmp_path, lambda t: t[f"{DOWN}.weight"][0].fill_(1e5))
    assert found(check(tmp_path, "dtype=fp16"), "error", "inf in float16") == [DOWN]
    report = check(tmp_path, "dtype=bf16")
    assert found(report, "warning", "outliers") == [DOWN] and len(report.findings) == 1


def test_the_json_lists_the_findings(dense, tmp_path):
    path = check(edit_tensors(dense, lambda t: t.pop(f"{DOWN}.weight"))).to_json(tmp_path / "c")
    assert json.loads(path.read_text())["findings"] == [
        {"severity": "error", "module": DOWN, "message": f"{DOWN}.weight is missing."}
    ]


def test_a_wrong_call_is_refused(tmp_path):
    for model in (tmp_path, tmp_path / "absent", None, variant("llama")):
        with pytest.raises(wb.UsageError):
            check(model)
