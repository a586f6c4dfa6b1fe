"""Real vLLM on quantised checkpoints. A start is slow, so each one covers as much as it can."""

import json
import re

import pytest
import torch

import workbench as wb
from benchmarks import formats
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.conftest import IDS, save

pytestmark = pytest.mark.slow
EAGER = "engine=vllm,arg.enforce_eager=true"
ASK = {"prompts": IDS[:1], "new_tokens": 3}
# A preset of compressed-tensors for each linear that vLLM runs, and its kernel on a CPU.
GROUPS = {
    "0.self_attn.[qkv]_proj": ("W4A16_ASYM", "CPUWNA16LinearKernel"),
    "0.self_attn.o_proj": ("W8A16", "StandInW8A16LinearKernel"),
    "0.mlp.(gate|up)_proj": ("W8A8", "CPUInt8LinearKernel"),
    "0.mlp.down_proj": ("FP8", "PerTensorTorchFp8LinearKernel"),
    "1.self_attn.[qkv]_proj": ("FP8", "PerTensorTorchFp8LinearKernel"),
    "1.self_attn.o_proj": ("FP8_DYNAMIC", "ChannelWiseTorchFp8LinearKernel"),
    "1.mlp.(gate|up)_proj": ("FP8_BLOCK", "TritonFp8BlockLinearKernel"),
    "1.mlp.down_proj": ("NVFP4", "EmulationNvFp4LinearKernel"),
    "2.self_attn.[qkv]_proj": ("NVFP4A16", "StandInNvFp4W4A16LinearKernel"),
    "2.self_attn.o_proj": ("W4A16", "CPUWNA16LinearKernel"),
    "2.mlp.(gate|up)_proj": ("FP8_DYNAMIC", "TorchW8A16Fp8LinearKernel"),
}
LEFT_DENSE = "model.layers.2.mlp.down_proj"


def original():
    """Qwen2, for its biases."""
    return tiny_model("qwen2", hidden_size=256, intermediate_size=256, head_dim=64).bfloat16()


def agrees(result):
    assert result.verdict.status == "agree", result
    assert set(result.table.state_b) == {"clean"}
    assert any("stand-ins" in label for label in result.verdict.labels) != torch.cuda.is_available()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return f"model={save(original(), tmp_path_factory.mktemp('dense'))},dtype=fp32"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    schemes = [
        formats.preset(name, [f"re:model.layers.{target}$"], size=128)
        for target, (name, _) in GROUPS.items()
    ]
    schemes[-1].input_activations = None  # there is no preset for FP8 weights alone
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    folder = tmp_path_factory.mktemp("mixed")
    formats.compress(original(), folder, *schemes, ignore=(LEFT_DENSE,), kv_cache_scheme=cache)
    return wb.capture(EAGER, model=folder, **ASK)


def test_each_group_of_a_checkpoint_names_its_own_kernel(mixed):
    assert not mixed.failed, mixed.manifest.outcome
    for target, (_, on_a_cpu) in GROUPS.items():
        (kernel,) = {m.kernel for n, m in mixed.modules.items() if re.search(f"{target}$", n)}
        assert "Kernel" in kernel if torch.cuda.is_available() else kernel == on_a_cpu
    assert mixed.modules[LEFT_DENSE].kernel is mixed.modules["lm_head"].kernel is None
    assert "quantization" not in mixed.manifest.effective


def test_a_checkpoint_switches_an_fp8_cache_on(mixed):
    assert mixed.manifest.effective["kv_cache_dtype"].startswith("fp8")


def test_an_input_that_vllm_would_fuse_away_is_recorded(mixed):
    """With a stored input scale, SiLU hands `down_proj` its input already in FP8."""
    assert "input rounding" in mixed.manifest.detail.overrides
    table = wb.audit(mixed).table.set_index("module")
    assert table.added_b["model.layers.0.mlp.down_proj"] < 0.01


def test_healthy_kernels_agree_with_their_checkpoint_and_its_original(mixed, dense):
    agrees(wb.audit(mixed))
    agrees(wb.compare(dense, mixed))


def test_one_global_scale_for_a_fused_projection_is_named(tmp_path):
    """vLLM keeps the largest. The settings are in hf_quant_config.json alone."""
    model = original()
    odd = model.model.layers[1].self_attn.v_proj.weight.float()
    formats.write(
        model,
        tmp_path,
        "modelopt-nvfp4",
        lambda weight: formats.nvfp4(weight, 0.5 if torch.equal(weight, odd) else 1.0),
    )
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16}
    settings["exclude_modules"] = ["lm_head"]
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    result = wb.audit(EAGER, model=tmp_path, **ASK)
    verdict, manifest = result.verdict, result.trace_b.manifest
    assert (verdict.side, verdict.module) == ("b", "model.layers.1.self_attn.v_proj"), result
    assert result.findings[0].pattern == ("global_scale",)
    assert manifest.model.config["quantization_config"]["quant_method"] == "modelopt"
    assert "quantization" not in manifest.effective


def test_quantising_on_loading_is_recorded_and_agrees(dense):
    """Two prompts, since one input scale for the whole batch makes each depend on the other."""
    side = dense.replace("dtype=fp32", f"{EAGER},arg.quantization=fp8,kv_cache_dtype=fp8_e5m2")
    result = wb.compare(dense, side, prompts=IDS, new_tokens=3)
    agrees(result)
    effective = result.trace_b.manifest.effective
    assert effective["quantization"] == "fp8_per_tensor"
    assert effective["kv_cache_dtype"] == "fp8_e5m2"


@pytest.mark.parametrize("question", [wb.audit, wb.triage])
def test_a_format_that_only_vllm_reads_is_a_gap(question, tmp_path):
    write_gptq(original(), tmp_path, tokenizer=byte_tokenizer())
    config = json.loads((tmp_path / "config.json").read_text())
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    config["quantization_config"] = settings | {"bits": 4, "group_size": 32, "sym": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").unlink(missing_ok=True)
    result = question(f"{EAGER},dtype=bf16", model=tmp_path, **ASK)
    assert (result.verdict.status, result.verdict.side) == ("inconclusive", None), result
    assert "the checkpoint in float32" in [gap.subject for gap in result.gaps if gap.matters]
    assert "the checkpoint in float32" in result.to_html(tmp_path / "report.html").read_text()
