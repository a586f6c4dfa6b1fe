"""A declared quantisation explains what its format costs, and no more."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.kinds import ATTENTION, MLP, build
from benchmarks.models import base
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer
from tests.conftest import IDS
from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.devices import require_device
from workbench.formats.gptq import ones_word
from workbench.runner.sides import Side

pytestmark = pytest.mark.slow
ASK = {"prompts": IDS[:1], "new_tokens": 2}
DOWN = f"{MLP}.down_proj"
DAMAGE = {
    "qweight": torch.zeros_like,
    "scales": lambda scales: 1.3 * scales,
    "qzeros": lambda zeros: zeros + ones_word(4),
}


def run(folder):
    """A trace from the workbench's own reader, which stands in for a faithful kernel."""
    config = load_config(folder)
    skeleton = empty_model(config)
    model = LazyModel(
        skeleton, CheckpointWeights(folder, skeleton), torch.float32, torch.device("cpu")
    ).model
    model.config.quantization_config, model.name_or_path = config.quantization_config, str(folder)
    return wb.capture(model, **ASK)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    model = build()
    return model, write_gptq(model, tmp_path_factory.mktemp("sound"), tokenizer=byte_tokenizer())


def damaged(folder, part, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{DOWN}.{part}"] = DAMAGE[part](tensors[f"{DOWN}.{part}"])
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return run(tmp_path)


def test_a_sound_copy_agrees_with_its_original_and_with_another_format(sound, tmp_path):
    trace = run(sound[1])
    for other in (sound[0], run(write_gptq(sound[0], tmp_path, bits=8))):
        result = wb.compare(other, trace)
        assert result.verdict.status == "agree", result
        assert "declared quantisation" in result.verdict.summary


@pytest.mark.parametrize("part", DAMAGE)
def test_a_damaged_copy_is_no_rounding_of_its_original(sound, part, tmp_path):
    verdict = wb.compare(sound[0], damaged(sound[1], part, tmp_path)).verdict
    assert (verdict.side, verdict.module, verdict.kind) == ("b", DOWN, "quantization")


def test_two_copies_of_one_format_must_hold_the_same_weights(sound, tmp_path):
    verdict = wb.compare(run(sound[1]), damaged(sound[1], "qweight", tmp_path)).verdict
    assert (verdict.side, verdict.module, verdict.kind) == ("b", DOWN, "weights")


def test_a_faithful_quantisation_that_ruins_the_output_is_a_finding(tmp_path):
    model = build()
    model.lm_head.weight.mul_(3)
    result = wb.compare(model, run(write_gptq(model, tmp_path, bits=2)))
    assert (result.verdict.status, result.verdict.kind) == ("collapse", "quantization"), result
    assert result.harm.kl < 2


def test_a_cache_that_saturates_is_a_finding_even_with_little_harm():
    model = build("qwen2")
    attention = model.get_submodule(ATTENTION)
    attention.v_proj.weight.mul_(2000)
    attention.o_proj.weight.div_(8000)
    verdict = wb.compare(model, Side(wb.Config(kv_cache_dtype="fp8"), model), **ASK).verdict
    assert (verdict.status, verdict.module, verdict.kind) == ("diverge", ATTENTION, "quantization")


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_tile_on_the_second_device_is_those_rows_of_the_weight(tmp_path, monkeypatch, bits):
    monkeypatch.setattr("workbench.checkpoint.staging._SMALL", 200)
    require_device("lazy")
    write_gptq(base("llama"), tmp_path, bits=bits, group_size=32, desc_act=True, sym=False)
    files = CheckpointWeights(tmp_path, empty_model(load_config(tmp_path)))
    name, staged = "model.layers.1.mlp.up_proj.weight", files.on(torch.device("lazy"))
    assert torch.equal(files.read(name, slice(37, 70)), files.read(name)[37:70])
    tile = staged.read(name, slice(32, 64))
    assert tile.device.type == "lazy" and torch.equal(tile.cpu(), files.read(name)[32:64])
    assert [layer for _, layer in staged.view.tensors._held] == [1, 2]
