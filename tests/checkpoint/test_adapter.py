"""Reading a LoRA adapter, and `lora=` up to the point where an engine starts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.adapters import write_adapter
from benchmarks.tiny import tiny_model
from workbench.checkpoint.adapted import updates_for
from workbench.checkpoint.adapter import WEIGHTS, adapter_at_hand, find_adapter
from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.skeleton import empty_model
from workbench.checkpoint.weights import LiveWeights
from workbench.engines.task import Task
from workbench.engines.vllm import reductions, unapplied
from workbench.runner import cache
from workbench.runner.sides import read_sides

Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({}, (2, 2)),
        ({"use_rslora": True}, (4, 4)),
        ({"rank_pattern": {"down_proj": 16}, "use_rslora": True}, (4, 2)),
        ({"alpha_pattern": {r"layers\.1\..*": 2, "down_proj": 40, "proj": 1}}, (2, 0.5)),
        ({"target_modules": r".*\.q_proj"}, (2, None)),
        ({"exclude_modules": ["q_proj"]}, (None, 2)),
        ({"layers_to_transform": 0}, (2, None)),
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, (None, 2)),
    ],
)
def test_settings_mean_what_they_do_in_peft(llama, tmp_path, settings, scales):
    updates = find_adapter(write_adapter(llama, tmp_path, **settings)).updates
    assert tuple(updates[name].scale if name in updates else None for name in (Q, DOWN)) == scales


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_reference_computes_what_the_merged_model_does(family, tmp_path):
    model, ids = tiny_model(family), torch.arange(3, 12)[None]
    adapter, skeleton = find_adapter(write_adapter(model, tmp_path)), empty_model(model.config)
    updates, cpu = updates_for(adapter, skeleton), torch.device("cpu")
    lazy = LazyModel(skeleton, LiveWeights(model), torch.float32, cpu, updates=updates)
    tensors = load_file(tmp_path / WEIGHTS)
    with torch.no_grad():
        base, adapted = model(ids).logits, lazy.model(ids).logits
        for name in adapter.updates:
            a, b = (tensors[f"base_model.model.{name}.lora_{factor}.weight"] for factor in "AB")
            model.get_submodule(name).weight += 2 * (b @ a if family == "llama" else (b @ a).T)
        torch.testing.assert_close(adapted, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert (adapted - base).norm() > 0.05 * base.norm()


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"later_variant_config": {"x": 1}}, "later_variant_config"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 8}, "states the rank 8"),
        ({"r": 0}, "whole number"),
        ({"lora_alpha": "16"}, "alpha"),
        ({"alpha_pattern": {"(": 1}}, "cannot be read"),
        ({"target_modules": ["wq"]}, "no factors"),
    ],
)
def test_settings_that_are_not_modelled_are_refused(llama, tmp_path, settings, says):
    with pytest.raises(wb.UsageError, match=says):
        find_adapter(write_adapter(llama, tmp_path, **settings))


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        (["model.embed_tokens.lora_embedding_A"], "lora_embedding_A"),
        (["lm_head.lora_A.weight"], "only one of the two"),
        ([f"lm_head.lora_{factor}.weight" for factor in "AB"], "before the head"),
        ([f"model.layers.0.mlp.experts.0.w1.lora_{f}.weight" for f in "AB"], "on experts"),
        ([f"model.layers.9.mlp.up_proj.lora_{f}.weight" for f in "AB"], "this model lacks"),
        ([f"{Q}.lora_{factor}.weight" for factor in "AB"], r"the size \[4, 4\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(llama, tmp_path, keys, says):
    folder = write_adapter(llama, tmp_path, target_modules=".*")
    save_file({f"base_model.model.{key}": torch.ones(4, 4) for key in keys}, tmp_path / WEIGHTS)
    with pytest.raises(wb.UsageError, match=says):
        updates_for(find_adapter(folder), llama)


def test_a_shortened_model_takes_the_updates_of_its_blocks(llama, tmp_path):
    adapter = find_adapter(write_adapter(llama, tmp_path))
    updates = updates_for(adapter, tiny_model("llama", num_hidden_layers=1), shortened=True)
    assert len(updates) == 7 and f"{Q}.weight" in updates


def test_a_pickle_and_a_damaged_file_are_refused(llama, tmp_path):
    folder, file = write_adapter(llama, tmp_path), tmp_path / WEIGHTS
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(wb.UsageError, match="cannot be read"):
        find_adapter(folder)
    file.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(wb.UsageError, match="pickle"):
        find_adapter(folder)
    assert adapter_at_hand(folder) is None
    with pytest.raises(wb.UsageError, match="no adapter folder"):
        find_adapter(str(tmp_path / "absent"))


def test_the_digest_and_the_cache_follow_weights_and_scales(llama, checkpoint, tmp_path):
    folder = write_adapter(llama, tmp_path / "adapter")
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert find_adapter(str(copy)).digest() == find_adapter(folder).digest()
    (side,) = read_sides(["dtype=fp32"], checkpoint)
    side = type(side)(side.config.replace(lora=folder), checkpoint=side.checkpoint)
    seen = []
    for change in ({}, {"seed": 1}, {"lora_alpha": 9}):
        write_adapter(llama, tmp_path / "adapter", **change)
        seen += [find_adapter(folder).digest(), cache.key(side, Task([[1]], 1))]
    assert len(set(seen) - {None}) == 6


def test_another_engine_refuses_it(llama, checkpoint, tmp_path):
    with pytest.raises(wb.UsageError, match=r"takes no lora=\. Use engine=transformers or"):
        wb.capture(f"engine=gptqmodel,lora={write_adapter(llama, tmp_path)}", model=checkpoint)


def test_pasted_flags_are_gaps_until_a_request_names_an_adapter():
    flags = "--enable-lora --max-lora-rank 64 --max-loras 2 --lora-dtype float16"
    config = wb.Config.parse(f"vllm serve m {flags} --lora-modules sql=/data/sql")
    run = unapplied.Run(set(config.args), (), "cuda", {}, 0, False)
    gaps = unapplied.find(config, run)
    assert (config.lora, len(config.args)) == (None, 4)
    assert list(gaps) == [*config.args, "--lora-modules"]
    assert all("add lora=" in why for why in gaps.values())
    assert not unapplied.find(config.replace(lora="org/sql"), run)


def test_triage_takes_it_as_one_setting_and_writes_its_flags(llama, tmp_path):
    folder = write_adapter(llama, tmp_path, rank=20)
    config = wb.Config.parse(f"model=m,engine=vllm,lora={folder},arg.enable_lora=true,arg.seed=1")
    assert reductions.reducible(config) == ["lora", "arg.seed", "compile", "cuda_graphs"]
    assert "arg.enable_lora" in reductions.BOUND["lora"]
    assert reductions.command(config) == (
        f"vllm serve m --max-lora-rank 32 --seed 1 --enable-lora --lora-modules adapter={folder}"
    )


@pytest.mark.slow
def test_float32_factors_on_every_linear_do_not_make_a_bfloat16_side_float32(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    side = f"dtype=bf16,lora={write_adapter(llama, tmp_path / 'adapter')}"
    result = wb.audit(side, model=tmp_path, prompts=[[5, 17, 33, 9]], new_tokens=2)
    assert result.verdict.status == "agree", result
    assert result.trace_b.manifest.effective["dtype"] == "bfloat16"
