"""Weights that transformers assembles on loading are read without loading the model."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

import workbench as wb
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, save
from workbench.checkpoint.files import TensorFiles
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights, stored_tensors


def opened(folder):
    return CheckpointWeights(Path(folder), empty_model(load_config(folder)))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_every_weight_reads_back_as_it_was_saved(family, tmp_path):
    model = tiny_model(family, num_local_experts=12, num_experts=12)  # "10" sorts before "2"
    weights = opened(save(model, tmp_path))
    for name, tensor in stored_tensors(model).items():
        assert weights.has(name) and torch.equal(weights.read(name), tensor), name


def test_a_stack_that_lacks_an_expert_is_no_weight(tmp_path):
    save(tiny_model("mixtral"), tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    del stored["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    found = [opened(tmp_path).has(f"model.layers.{n}.mlp.experts.gate_up_proj") for n in range(3)]
    assert found == [True, False, True]


def test_an_audit_of_experts_loads_no_model_and_reads_each_once(tmp_path, monkeypatch):
    model = tiny_model("mixtral", intermediate_size=2048)
    model.name_or_path = save(model, tmp_path / "model")
    trace = wb.capture(model, prompts=IDS, new_tokens=0)
    reads, read = [], TensorFiles.read
    monkeypatch.delattr(PreTrainedModel, "from_pretrained")
    monkeypatch.setattr(TensorFiles, "read", lambda *args: reads.append(args[1]) or read(*args))
    result = wb.audit(trace)
    assert result.verdict.status == "agree"
    assert result.table.added_b.notna().all()
    assert reads.count("model.layers.1.block_sparse_moe.experts.0.w1.weight") == 1
