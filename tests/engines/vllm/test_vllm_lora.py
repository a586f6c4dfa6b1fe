"""A LoRA adapter in real vLLM. All traces come from one start."""

from pathlib import Path

import pytest

import workbench as wb
from benchmarks.adapters import write_adapter
from benchmarks.cases import is_explained
from benchmarks.planting import planted_traces
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, save

pytestmark = pytest.mark.slow
FAULTS = {
    "wrong adapter scale": ("model.layers.1.mlp.down_proj", ("adapter", 2.0)),
    "adapter ignored": ("model.layers.0.self_attn.q_proj", ("adapter", 0)),
    "adapter slices swapped": ("model.layers.1.self_attn.q_proj", ()),
}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """A rank above vLLM's default limit, and a scale that differs between modules."""
    model = tiny_model("llama", hidden_size=128, head_dim=32, num_hidden_layers=2)
    folder = save(model, tmp_path_factory.mktemp("model"))
    settings = {"use_rslora": True, "rank_pattern": {"v_proj": 20}, "alpha_pattern": {"o_proj": 3}}
    adapter = write_adapter(model, tmp_path_factory.mktemp("adapter"), **settings)
    base = wb.capture(model, model=folder, prompts=IDS, new_tokens=2)
    config = f"engine=vllm,dtype=bf16,lora={adapter}"
    return {"base": base, **planted_traces(config, folder, base, ["", *FAULTS])}


def test_a_healthy_adapter_agrees(traces):
    result = wb.audit(traces[""])
    assert result.verdict.status == "agree", result
    assert set(result.table.set_index("module").state_b.filter(like="_proj")) == {"clean"}
    assert "model.layers.1.self_attn.v_proj" in traces[""].sites


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_at_its_module(traces, fault):
    result, (module, pattern) = wb.audit(traces[fault]), FAULTS[fault]
    assert (result.verdict.side, result.verdict.module) == ("b", module), result
    assert is_explained(result, pattern), result


def test_a_side_without_the_adapter_is_another_model(traces):
    result = wb.compare(traces["base"], traces[""])
    assert result.verdict.status in ("diverge", "collapse")
    assert result.verdict.kind == "inputs"
    assert len(result.findings) == 1


def test_a_changed_adapter_is_not_replayed(traces):
    file = Path(traces[""].manifest.model.adapter) / "adapter_model.safetensors"
    stored = file.read_bytes()
    file.write_bytes(stored[:-4] + bytes(4))
    try:
        result = wb.compare(traces[""], traces["wrong adapter scale"])
        with pytest.raises(wb.UsageError, match="has changed"):
            wb.audit(traces[""])
    finally:
        file.write_bytes(stored)
    assert result.verdict.status != "agree"
    assert any(gap.matters and "has changed" in gap.why for gap in result.gaps)
