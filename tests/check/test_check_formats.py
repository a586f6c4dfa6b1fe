import json
import shutil
from functools import cache

import pytest
import torch

from benchmarks import formats
from benchmarks.models import variant
from benchmarks.rtn import quantise, write_gptq
from benchmarks.tiny import tiny_model
from tests.check.test_check import DOWN, declare, edit_json, edit_tensors, found
from workbench.check import check
from workbench.formats.gptq import Scheme

pytestmark = pytest.mark.slow
ATTENTION = "model.layers.1.self_attn"
EXPERTS = "model.layers.1.block_sparse_moe.experts"
SKIPPED = ["lm_head", "model.layers.0.mlp"]
SCALES = {
    "awq": ".scales",
    "fp8-static": ".weight_scale",
    "fp8-block": ".weight_scale_inv",
    "modelopt-nvfp4": ".weight_scale",
    "ct-w4a16-asym": ".weight_scale",
    "ct-w8a8": ".weight_scale",
    "ct-nvfp4": ".weight_scale",
    "nf4": ".weight.absmax",
    "int8": ".SCB",
    "torchao": "._weight_scale",
}


def as_torchao(model, folder, name):
    """The tensors that it saves for int8 weights, with the first MLP left dense."""

    def pack(tensors):
        for key in [k for k in tensors if k.endswith("_proj.weight") and ".0.mlp." not in k]:
            weight, prefix = tensors.pop(key), key.removesuffix("weight")
            scale = tensors[f"{prefix}_weight_scale"] = weight.abs().amax(1, True) / 127
            tensors[f"{prefix}_weight_qdata"] = (weight / scale).round().to(torch.int8)

    model.save_pretrained(folder)
    kind = {"default": {"_type": "Int8WeightOnlyConfig"}}
    settings = {"quant_method": name, "quant_type": kind, "modules_to_not_convert": SKIPPED}
    edit_json(folder / "config.json", quantization_config=settings)
    return edit_tensors(folder, pack)


def through_bitsandbytes(model, folder, name):
    from transformers import BitsAndBytesConfig

    # Codes that are stored as floats may look like NaN.
    as_floats = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.bfloat16}
    settings = {
        "nf4": BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=SKIPPED, **as_floats),
        "int8": BitsAndBytesConfig(load_in_8bit=True),
    }[name]
    model.save_pretrained(folder / "dense")
    model = type(model).from_pretrained(
        folder / "dense", quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(folder)
    return folder


WRITERS = {"torchao": as_torchao, "nf4": through_bitsandbytes, "int8": through_bitsandbytes}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A fresh copy of a tiny checkpoint in a format."""

    @cache
    def original(name, family):
        model, folder = tiny_model(family, num_hidden_layers=2), tmp_path_factory.mktemp(name)
        return WRITERS.get(name, formats.write_any)(model, folder, name)

    def copy(name, family="llama"):
        return shutil.copytree(original(name, family), tmp_path_factory.mktemp(name) / "copy")

    return copy


def settle(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config={**settings, **changes})
    return folder


def fill(tensors, key, value, first=False):
    values = tensors[key].float()
    values.view(-1)[: 1 if first else None] = value
    tensors[key] = values.to(tensors[key].dtype)


@pytest.mark.parametrize("name", SCALES)
def test_each_format_passes_as_written_and_each_damage_is_named(written, name):
    folder = written(name)
    assert check(folder).findings == ()
    other = "model.layers.1.mlp.up_proj"
    q, k, v, o = (f"{ATTENTION}.{letter}_proj" for letter in "qkvo")

    def damage(tensors):
        del tensors[DOWN + SCALES[name]]
        codes = max((key for key in tensors if key.startswith(o)), key=lambda k: tensors[k].numel())
        del tensors[codes]
        fill(tensors, q + SCALES[name], torch.nan, first=True)
        fill(tensors, k + SCALES[name], 0)
        tensors[v + SCALES[name]] = tensors[v + SCALES[name]].float().int()
        tensors[other + SCALES[name]] = torch.ones(7, 3)

    report = check(edit_tensors(folder, damage))
    assert found(report, "error", "is missing") == [o, DOWN]
    assert found(report, "error", "1 non-finite value") == [q]
    assert found(report, "error", "zero") == [k]
    assert found(report, "error", "stored as I32") == [v]
    assert found(report, "error", "has shape [7, 3]") == [other]
    assert len(report.findings) == 6, report


@pytest.mark.parametrize("name", ["awq", "fp8-block", "ct-nvfp4", "torchao"])
def test_a_transposed_grid_is_called_so(written, name):
    # torchao's settings give no shape, so other weights of that size must.
    key = (f"{ATTENTION}.o_proj" if name == "torchao" else DOWN) + SCALES[name]
    folder = edit_tensors(written(name), lambda t: t.update({key: t[key].T}))
    assert found(check(folder), "error", "looks transposed") == [key.removesuffix(SCALES[name])]


@pytest.mark.parametrize(
    ("name", "part", "value", "severity", "words"),
    [
        ("fp8-block", ".weight_scale_inv", -1, "error", "1 negative scale"),
        ("fp8-block", ".weight_scale_inv", 0, "warning", "1 zero"),
        ("fp8-block", ".weight", torch.nan, "error", "non-finite"),
        ("fp8-static", ".input_scale", 0, "error", "is zero"),
        ("awq", ".scales", -1, "warning", "1 negative scale"),
    ],
)
def test_one_impossible_value(written, name, part, value, severity, words):
    folder = edit_tensors(written(name), lambda t: fill(t, DOWN + part, value, first=True))
    assert found(check(folder), severity, words) == [DOWN]


def test_scales_that_only_look_wrong(written):
    folder = edit_tensors(written("awq"), lambda t: t[f"{DOWN}.scales"][::2].neg_())
    assert check(folder).findings == ()
    key = f"{DOWN}.weight_global_scale"
    folder = edit_tensors(written("ct-nvfp4"), lambda t: t[key].fill_(1e5))
    assert check(folder, "dtype=fp16").ok


def test_stacked_experts(written):
    folder, experts = written("mxfp4", "gpt_oss"), "model.layers.1.mlp.experts"
    assert check(folder).findings == ()

    def damage(tensors):
        del tensors[f"{experts}.down_proj_blocks"]
        tensors[f"{experts}.gate_up_proj_scales"][0, 0, 0] = 255

    report = check(edit_tensors(folder, damage))
    assert found(report, "error", "non-finite") == [f"{experts}.gate_up_proj"]
    assert found(report, "error", "is missing") == [f"{experts}.down_proj"]


def test_stacked_experts_in_a_way_that_is_not_read(written):
    folder, name = written("fp8-block", "gpt_oss"), "model.layers.1.mlp.experts.down_proj"
    edit_tensors(folder, lambda t: t.update({name: t[name].to(formats.FP8)}))
    report = check(folder)
    assert found(report, "warning", "unchecked") == [name]
    assert report.ok and not report.complete


def test_g_idx_in_compressed_tensors(written):
    folder, key = written("ct-w4a16-asym"), f"{DOWN}.weight_g_idx"
    assert check(edit_tensors(folder, lambda t: t.update({key: torch.full((128,), -1)}))).ok
    edit_tensors(folder, lambda t: t.update({key: torch.arange(128) % 4}))
    assert found(check(folder), "error", "act-order is false") == [DOWN]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("awq", {"modules_to_not_convert": [DOWN]}),
        ("fp8-block", {"ignored_layers": [DOWN]}),
        ("ct-w8a8", {"ignore": ["lm_head", r"re:.*\.1\.mlp\.down"]}),
        ("modelopt-nvfp4", {"ignore": ["lm_head", "*.1.mlp.down*"]}),
        ("int8", {"llm_int8_skip_modules": ["lm_head", DOWN]}),
    ],
)
def test_the_settings_and_the_files_differ_on_what_is_packed(written, name, changes):
    def dense(tensors):
        for key in [key for key in tensors if key.startswith(DOWN)]:
            del tensors[key]
        tensors[f"{DOWN}.weight"] = torch.ones(64, 128)

    assert found(check(settle(written(name), **changes)), "error", "stored packed") == [DOWN]
    folder = edit_tensors(written(name), dense)
    assert found(check(folder), "warning" if name == "awq" else "error", "is dense") == [DOWN]
    assert check(settle(folder, **changes)).findings == ()


def test_packed_weights_with_no_settings(written):
    folder = written("fp8-static")
    edit_json(folder / "config.json", quantization_config=None)
    assert len(found(check(folder), "error", "stored packed")) == 14


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("awq", {"group_size": 0}, "group_size=0 is impossible"),
        ("fp8-block", {"weight_block_size": 128}, "two sizes"),
        ("fp8-block", {"ignored_layers": "lm_head"}, "a list of names"),
        ("ct-w8a8", {"ignore": ["re:("]}, "'(' is no regular expression"),
        ("ct-w8a8", {"config_groups": {"a": {"weights": {"num_bits": 0}}}}, "num_bits=0"),
        ("fp8-block", {"quant_method": "gptq"}, "how many bits"),
    ],
)
def test_unusable_settings_are_explained(written, name, changes, words):
    report = check(settle(written(name), **changes))
    assert found(report, "error", words) == [None] and len(report.findings) == 1, report


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("awq", {"quant_method": "quark"}, "(quark)"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("torchao", {"quant_type": {"default": {"_type": "Int4WeightOnlyConfig"}}}, "torchao"),
    ],
)
def test_a_format_that_is_not_read_is_never_plainly_fine(written, name, changes, words, tmp_path):
    folder = settle(written(name), **changes)
    report = check(folder)
    assert found(report, "warning", words) and report.ok
    assert "not all could be checked" in repr(report)
    assert json.loads(report.to_json(tmp_path / "c").read_text())["complete"] is False
    edit_tensors(folder, lambda t: t.pop("lm_head.weight"))
    assert found(check(folder), "error", "missing") == ["lm_head"]


def test_modelopts_own_file(written):
    folder = written("modelopt-nvfp4")
    own = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    assert check(folder).findings == ()
    edit_json(folder / "hf_quant_config.json", quantization=own | {"quant_algo": "FP8"})
    assert found(check(folder), "error", '"nvfp4" in config.json and "fp8" in hf_quant_config')
    edit_json(folder / "hf_quant_config.json", quantization=own)
    edit_json(folder / "config.json", quantization_config=None)
    assert check(folder).findings == ()


def test_kv_cache_scales(written):
    folder = settle(written("ct-w8a8"), kv_cache_scheme={"num_bits": 8, "type": "float"})
    assert found(check(folder), "error", "all missing")
    keys = [f"model.layers.{n}.self_attn.{of}_scale" for n in range(2) for of in "kv"]
    edit_tensors(folder, lambda t: t.update({key: torch.ones(1) for key in keys}))
    assert check(folder).findings == ()
    report = check(edit_tensors(folder, lambda t: (t.pop(keys[3]), t[keys[2]].neg_())))
    assert found(report, "error", "v_scale missing") == [ATTENTION]
    assert found(report, "error", "negative") == [ATTENTION]


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("fp8-block", "engine=vllm,tp=2", "16 of 32 outputs, which cuts a block of 32"),
        ("ct-w4a16-asym", "engine=vllm,tp=4", "16 of 64 inputs, which cuts a group of 32"),
        ("awq", "engine=vllm,kernel=marlin,device=cpu", "runs on cuda"),
        ("awq", "engine=vllm,tp=2,kernel=marlin", None),
        ("fp8-static", "engine=vllm,tp=4", None),
        ("ct-w8a8", "engine=vllm,tp=4", None),
        ("ct-nvfp4", "engine=vllm,tp=4", None),
    ],
)
def test_what_an_engine_cannot_take(written, name, config, words):
    report = check(written(name), config)
    assert found(report, "error", words) if words else not report.findings, report


def test_expert_parallelism_leaves_experts_whole(tmp_path):
    def moe(width):
        tiny_model("mixtral", num_hidden_layers=2, intermediate_size=width).save_pretrained(
            tmp_path
        )
        settings = {"bits": 4, "group_size": 64}
        edit_json(tmp_path / "config.json", quantization_config=settings)
        return edit_tensors(tmp_path, pack)

    def pack(tensors):
        for key in [k for k in tensors if ".experts." in k]:
            parts = quantise(tensors.pop(key), Scheme(4, 64))
            tensors.update({key.replace("weight", part): v for part, v in parts.items()})

    split = "engine=vllm,tp=4"
    whole = f"{split},arg.enable_expert_parallel=true"
    assert found(check(moe(192), split), "error", "cuts a group of 64")
    assert found(check(tmp_path, "engine=vllm,tp=2"), "warning", "regroups by 32")
    assert check(tmp_path, whole).findings == ()
    assert check(tmp_path, "vllm serve m -tp 4 --enable-expert-parallel").findings == ()
    edit_tensors(tmp_path, lambda t: t.pop(f"{EXPERTS}.2.w3.qweight"))
    assert found(check(tmp_path, whole), "error", "missing") == [f"{EXPERTS}.2.w3"]
    tiny_model("mixtral", num_hidden_layers=2, intermediate_size=66).save_pretrained(tmp_path)
    assert not check(tmp_path, split).ok and check(tmp_path, whole).ok


@pytest.mark.parametrize(
    ("name", "part"), [("modelopt-nvfp4", "weight_scale_2"), ("ct-nvfp4", "weight_global_scale")]
)
def test_fused_parts_share_a_global_scale(written, name, part):
    folder = edit_tensors(written(name), lambda t: t[f"{ATTENTION}.v_proj.{part}"].mul_(2))
    assert found(check(folder, "engine=vllm"), "error", "factor of up to 2") == [ATTENTION]
    assert check(folder, "engine=transformers").ok


@pytest.mark.parametrize(
    ("rule", "parts", "words"),
    [
        (r"-:.*\.1\.self_attn\.k_proj", "k", "only k_proj dense"),
        (r".*\.1\.self_attn\.k_proj", "k", "quantise them differently"),
        (r".*\.1\.self_attn\.[qkv]_proj", "qkv", "match qkv_proj too"),
        (r".*\.1\.self_attn\.[qkv]+_proj", "qkv", None),
    ],
)
def test_dynamic_rules_on_a_fused_projection(rule, parts, words, tmp_path):
    model = variant("llama")

    def change(tensors):
        for name in (f"{ATTENTION}.{part}_proj" for part in parts):
            weight = model.get_submodule(name).weight.detach()
            for part, value in quantise(weight, Scheme(8, 32)).items():
                tensors[f"{name}.{part}"] = value
                if rule.startswith("-:"):
                    del tensors[f"{name}.{part}"]
                    tensors[f"{name}.weight"] = weight

    declare(edit_tensors(write_gptq(model, tmp_path), change), dynamic={rule: {"bits": 8}})
    assert check(tmp_path, "engine=gptqmodel").findings == ()
    report = check(tmp_path, "engine=vllm")
    assert found(report, "error", words) == [ATTENTION] if words else report.ok, report


def test_config_groups_on_a_fused_projection(tmp_path):
    groups = [formats.preset("W8A16", ["re:.*k_proj"]), formats.preset("W4A16", ["Linear"])]
    formats.compress(tiny_model("llama", num_hidden_layers=2), tmp_path, *groups)
    assert check(tmp_path).findings == ()
    assert ATTENTION in found(check(tmp_path, "engine=vllm"), "error", "differently")


def test_asymmetric_v1_needs_its_quantiser(tmp_path):
    declare(write_gptq(variant("llama"), tmp_path, sym=False), meta={})
    assert found(check(tmp_path), "warning", "no meta.quantizer")
    assert found(check(tmp_path, "engine=gptqmodel"), "error", "meta.quantizer")
    declare(tmp_path, meta={"quantizer": ["gptqmodel:1.4.2"]})
    assert check(tmp_path, "engine=gptqmodel").findings == ()


def test_a_multimodal_checkpoint_without_its_head(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text = small | {"model_type": "mistral", "vocab_size": 64}
    vision = small | {"model_type": "pixtral", "image_size": 16, "patch_size": 8}
    config = AutoConfig.for_model(
        "mistral3", text_config=text, vision_config=vision, tie_word_embeddings=False
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    assert check(tmp_path).findings == ()
    edit_tensors(tmp_path, lambda t: t.pop(next(key for key in t if "lm_head" in key)))
    assert found(check(tmp_path), "error", "missing") == ["lm_head"]
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert check(tmp_path).findings == ()
    silent = json.loads((tmp_path / "config.json").read_text())
    del silent["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(silent))
    assert found(check(tmp_path), "warning", "unless they were tied") == ["lm_head"]
