"""vLLM's own Triton kernels under the interpreter, and emulations of what only a GPU does.

Every fault is planted.
"""

import pytest
import torch

import workbench as wb
from benchmarks import formats
from benchmarks.family_models import family_model, write_checkpoint
from benchmarks.planting import planted_traces
from tests.conftest import IDS

pytestmark = pytest.mark.slow
EAGER = "engine=vllm,dtype=bf16,arg.enforce_eager=true"
LONG = [(37 * n * n + 11 * n) % 250 + 3 for n in range(40)]
IN_BLOCKS = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), 256),
    **dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "q_lora_rank"), 128),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 64),
    "n_routed_experts": 4,
}
EXPERTS = "model.layers.1.mlp.experts"


def audits(side, model, faults, prompts=IDS, new_tokens=3):
    leader = wb.capture("dtype=fp32", model=model, prompts=prompts, new_tokens=new_tokens)
    traces = planted_traces(side, model, leader, faults)
    return [wb.audit(trace, model=model) for trace in traces.values()]


def agrees(result):
    assert result.verdict.status == "agree", result
    return result


def test_triton_attention_runs_under_the_gpus_model_runner(tmp_path):
    write_checkpoint("gemma2", tmp_path, head_dim=32, attn_logit_softcapping=2.0)
    healthy, faulty = audits(f"{EAGER},attention=triton_attn", tmp_path, ["", "no soft cap"])
    assert agrees(healthy).trace_b.modules["model.layers.0.self_attn"].kernel == "triton_attn"
    assert any("interpreter" in x for x in healthy.verdict.labels) != torch.cuda.is_available()
    assert faulty.verdict.module == "model.layers.1.self_attn"
    assert faulty.findings[0].causes == ("attn_logit_softcapping",)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    formats.write_block_fp8(family_model("deepseek_v3", **IN_BLOCKS), folder)
    return folder


def test_block_fp8_with_mla_and_experts_as_on_an_h100(deepseek):
    """A prompt of 40 tokens takes DeepGEMM's scales, and decode FlashInfer's."""
    faults = ["", "deepgemm", "deepgemm+monolithic experts", "deepgemm+block scales rolled"]
    faults += ["deepgemm+expert scales high", "deepgemm+monolithic experts+expert scales high"]
    plain, hopper, monolithic, *faulty = audits(EAGER, deepseek, faults, [LONG], 2)
    assert "Triton" in agrees(plain).trace_b.modules["model.layers.0.mlp.down_proj"].kernel
    (kernels,) = (c.detail for c in agrees(hopper).checks if c.name == "Quantised kernels of B")
    assert "powers of two" in kernels and "emulation: deepgemm" in hopper.verdict.labels
    assert EXPERTS not in agrees(monolithic).trace_b.sites
    named = [result.verdict.module for result in faulty]
    assert named == ["model.layers.1.self_attn.o_proj", EXPERTS, "model.layers.1.mlp"]


def test_mla_that_never_calls_its_up_projection_agrees(deepseek):
    """With a prompt of one token every step runs absorbed, as up to 512 tokens do on a GPU."""
    (result,) = audits(EAGER, deepseek, ["deepgemm"], [[7]], 8)
    assert "model.layers.0.self_attn.kv_b_proj" not in agrees(result).trace_b.sites


def test_four_bit_experts_run_on_the_triton_kernel(tmp_path):
    model = family_model("qwen3_moe", hidden_size=128, moe_intermediate_size=128)
    formats.write_w4a16(model, tmp_path)
    healthy, faulty = audits(EAGER, tmp_path, ["", "expert scales high"])
    agrees(healthy)
    assert faulty.verdict.module == EXPERTS


def test_compiled_vllm_is_recorded_without_a_change_to_its_logits(tmp_path):
    write_checkpoint("llama", tmp_path, head_dim=32)
    result = agrees(wb.audit("engine=vllm,dtype=bf16", model=tmp_path, prompts=IDS, new_tokens=3))
    manifest = result.trace_b.manifest
    assert manifest.detail.compiled and manifest.effective["compile"] == "inductor"
    assert {sequence.unhooked_error for sequence in manifest.sequences} == {0}


def test_an_all_reduce_that_is_fused_with_the_next_norm_is_no_fault(tmp_path):
    write_checkpoint("qwen3", tmp_path, hidden_size=128, head_dim=32)
    faults = ["fused all-reduce", "fused all-reduce+one shard is wrong"]
    healthy, faulty = audits(f"{EAGER},tp=2", tmp_path, faults)
    assert agrees(healthy).table.set_index("module").error["model.layers.1"] < 0.05
    assert (faulty.verdict.module, faulty.verdict.rank) == ("model.layers.1.mlp.gate_proj", 1)
