"""Real vLLM. With no GPU it runs on the stand-in operations, and must say so."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.engine_cases import RIGS, checkpoint, traces
from benchmarks.models import TRAINED, prompts
from benchmarks.planting import planted_traces
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.conftest import IDS, gap_codes, save
from workbench.engines.sizing import trace_bytes
from workbench.engines.task import Task
from workbench.metrics.findings import Code

pytestmark = pytest.mark.slow
EAGER = "engine=vllm,arg.enforce_eager=true"
WIDE = {"hidden_size": 128, "head_dim": 32}


def agrees(result):
    assert result.verdict.status == "agree", result
    assert any(check.name == "B without hooks" for check in result.checks)
    assert all(check.ran for check in result.checks if "Replay" in check.name)
    assert any("stand-ins" in label for label in result.verdict.labels) != torch.cuda.is_available()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_smollm2_agrees_with_transformers(dtype):
    options = {"model": TRAINED["smollm2"], "prompts": prompts("smollm2")[:1], "new_tokens": 3}
    result = wb.compare(f"dtype={dtype},layers=8", f"{EAGER},dtype={dtype},layers=8", **options)
    agrees(result)
    table = result.table.set_index("module")
    for part in ("", ".self_attn.k_proj", ".mlp.up_proj", ".post_attention_layernorm"):
        assert table.error[f"model.layers.7{part}"] < (1e-4 if dtype == "fp32" else 0.2)
    assert any("No divergence is shown" in line for line in repr(result).splitlines())


@pytest.mark.parametrize(
    ("family", "config", "site"),
    [
        ("gpt2", "tp=2,layers=2", "transformer.h.1.attn.c_attn"),
        ("gpt_neox", "arg.max_num_batched_tokens=8,arg.max_num_seqs=2", "gpt_neox.layers.1.mlp"),
    ],
)
def test_other_families_agree(family, config, site, tmp_path):
    """GPT-2's fused projection is cut across ranks. GPT-NeoX loads through vLLM's transformers
    backend, here with its prompt prefilled in chunks.
    """
    model = save(tiny_model(family, hidden_size=128), tmp_path)
    a = "dtype=fp32" + ",layers=2" * ("layers" in config)
    result = wb.compare(a, f"{EAGER},dtype=fp32,{config}", model=model, prompts=IDS, new_tokens=3)
    agrees(result)
    assert result.table.set_index("module").error[site] < 1e-4


@pytest.fixture(scope="module")
def one_rank():
    leader, _ = traces(RIGS["vllm ranks"])
    faults = ["", "wrong projection", "wrong only without hooks"]
    return planted_traces("engine=vllm,dtype=fp32", checkpoint("llama"), leader, faults)


def test_one_rank_agrees_with_two(one_rank):
    agrees(wb.compare(one_rank[""], traces(RIGS["vllm ranks"])[1][""]))


def test_a_fault_on_one_rank_is_arithmetic(one_rank):
    verdict = wb.compare(one_rank[""], one_rank["wrong projection"]).verdict
    assert (verdict.module, verdict.kind) == ("model.layers.1.mlp.down_proj", "arithmetic")


def test_a_fault_that_hooks_drive_away_is_inconclusive(one_rank):
    result = wb.compare(one_rank[""], one_rank["wrong only without hooks"])
    assert result.table.error.max() == 0
    assert result.verdict.status == "inconclusive"
    assert Code.OTHER_WITHOUT_HOOKS in gap_codes(result)


def test_a_pasted_command_on_a_4_bit_checkpoint_agrees_with_gptqmodel(tmp_path, cli):
    """This mode would compile the hooks, so it first runs as it is, in a process of its own."""
    model = write_gptq(
        tiny_model("llama", **WIDE, num_hidden_layers=1),
        tmp_path / "model",
        tokenizer=byte_tokenizer(),
    )
    paste = f"$ vllm serve {model} \\\r\n --dtype bfloat16 -cc.mode=1 --api-key hunter2hunter2"
    report = tmp_path / "result.json"
    status, out, err = cli(
        *("compare", "--a", "engine=gptqmodel,dtype=bf16", "--b", paste, "--json", report),
        *("--prompt-json", json.dumps(IDS[0]), "--new-tokens", 2),
    )
    assert status == 0, out + err
    assert "compile: off" in out
    assert "hunter2" not in out + err + report.read_text()


def test_a_misshapen_fused_tensor_is_named(tmp_path):
    model = tiny_model("gpt2", n_embd=128)
    model.save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "transformer.h.1.attn.c_attn.weight"
    tensors[name] = tensors[name][:, :-32].contiguous()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    result = wb.compare(model, "engine=vllm,dtype=fp32", model=tmp_path, prompts=IDS)
    verdict = result.verdict
    assert (verdict.status, verdict.kind, verdict.side) == ("failed", "load", "b")
    assert verdict.module == "transformer.h.1.attn.c_attn"
    assert name in verdict.summary
    assert "352" in verdict.summary
    assert "weight_loader" in result.trace_b.manifest.outcome.traceback


def test_a_pasted_flag_that_did_not_take_effect_is_a_gap(one_rank):
    """A flag of another release is dropped, which takes the worker knowing that this is a paste."""
    flags = "--dtype float32 --calculate-kv-scales --enable-lora --port 1 --served-model-name m"
    flags += " --enforce-eager"
    paste = "docker run -e VLLM_USE_V1=0 vllm/vllm-openai:v0.8.5"
    paste += f" {checkpoint('llama')} {flags} --enable-chunked-prefill"
    result = wb.compare(one_rank[""], paste)
    assert result.verdict.status == "inconclusive", result
    assert [gap.subject for gap in result.gaps] == [
        "calculate_kv_scales in B",
        "enable_lora in B",
        "VLLM_USE_V1 in B",
        "the image vllm/vllm-openai:v0.8.5 in B",
    ]
    listed = result.to_markdown().partition("Not applied in B:")[2].partition("Not covered")[0]
    assert "add lora=" in listed and "VLLM_USE_V1" in listed and "--port" not in listed


def test_each_rank_counts_in_the_size_of_a_trace(one_rank):
    two = traces(RIGS["vllm ranks"])[1][""]
    model, task = two.manifest.model.config, Task([], 0)
    estimated = [trace_bytes(model, task, 1, 4, "full", ranks) for ranks in (1, 2)]
    real = two.path.stat().st_size / one_rank[""].path.stat().st_size
    assert estimated[1] / estimated[0] == pytest.approx(real, rel=0.25) and real > 1.3


def test_a_command_gets_the_servers_defaults_and_not_those_of_the_class():
    def budget(paste):
        trace = wb.capture(paste, model=checkpoint("llama"), prompts=IDS[:1], new_tokens=1)
        return trace.manifest.detail.limits["step"]

    assert budget("vllm serve m --enforce-eager") < budget('LLM("m", enforce_eager=True)')
