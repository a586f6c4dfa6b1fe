"""Serving conditions in real vLLM, on stand-ins. Every fault is planted.

Notebook 11 has the fault that needs a hit of the prefix cache.
"""

import json

import pytest

import workbench as wb
from benchmarks.engine_cases import checkpoint
from benchmarks.models import TRAINED
from benchmarks.planting import planted_traces, with_fault
from tests.conftest import IDS

pytestmark = pytest.mark.slow
FLAGS = (
    "--dtype bfloat16 --max-model-len 256 --max-num-seqs 16 --seed 3 --enable-prefix-caching "
    "--max-num-batched-tokens 512 --block-size 32 --port 8001 --api-key hunter2hunter2"
)
DOWN = "model.layers.1.mlp.down_proj"


def test_triage_names_the_trigger_and_the_module(tmp_path):
    (switch := tmp_path / "fault").write_text("wrong on two ranks")
    cure, flags = "--max-model-len 256", "--seed 3 --port 8001 --api-key hunter2hunter2 -tp 2"
    command = f"vllm serve {checkpoint('llama')} {cure} {flags}"
    result = wb.triage(with_fault(command, switch), new_tokens=2)
    found = result.triage
    assert (result.verdict.trigger, result.verdict.module) == (("tp",), DOWN), result
    assert len(found.starts) <= 5 and found.stopped is None
    assert "--seed" not in found.failing and "--tensor-parallel-size 2" in found.failing
    assert cure in found.working and "--tensor-parallel-size" not in found.working
    outcomes = {start.command: start.outcome for start in found.starts}
    assert outcomes[found.working] == "right" and outcomes[found.failing].startswith("wrong")
    page = result.to_html(tmp_path / "report.html", redact=True).read_text()
    for text in (page, result.to_markdown(), repr(result)):
        assert cure in text and "hunter2" not in text


def test_a_fault_that_needs_the_compiler_has_that_trigger_and_its_module(tmp_path):
    (switch := tmp_path / "fault").write_text("wrong when compiled")
    side = wb.Config.parse(f"vllm serve {checkpoint('llama')} --no-enforce-eager")
    result = wb.triage(with_fault(side.replace(compile="eager"), switch), new_tokens=2)
    assert (result.verdict.module, result.verdict.trigger) == ("model.layers.1.mlp", ("compile",))
    assert result.trace_b.manifest.detail.compiled
    assert '"cudagraph_mode": "NONE"' in result.triage.failing


def test_a_healthy_trained_model_agrees_in_one_start(cli, tmp_path):
    side = wb.Config.parse(f"vllm serve {TRAINED['smollm2']} {FLAGS} --enforce-eager")
    status, out, err = cli(
        "triage",
        side.replace(layers=6),
        *("--minutes", 0, "--new-tokens", 2),
        "--json",
        report := tmp_path / "result.json",
    )
    facts = json.loads(report.read_text())
    assert (status, facts["verdict"]["trigger"]) == (0, []), out + err
    assert len(facts["triage"]["starts"]) == 1 and "1 engine start if all is well" in err
    checks = {check["name"]: check for check in facts["checks"]}
    assert checks["Replay of B"]["ran"]
    for condition in ("alone", "batching", "prefix_cache", "chunked_prefill"):
        assert f"{condition}: right" in checks["Logprobs of B"]["detail"]


def test_drafts_and_batches_are_captured():
    """The continuation repeats, so that some drafts are right and some are not."""
    model, prompts = checkpoint("llama"), [[7, 8, 9, 7, 8, 10] * 3, IDS[1] * 2, IDS[1] * 2]
    a = wb.capture("dtype=fp32", model=model, prompts=prompts, new_tokens=24)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    ngram |= {"prompt_lookup_min": 1}
    side = wb.Config.parse(f"vllm serve {model} --dtype float32 -sc '{json.dumps(ngram)}'")
    traces = planted_traces(side, model, a, ["", "wrong with drafts", "wrong in a batch"])
    healthy, *faulty = (wb.compare(a, trace) for trace in traces.values())
    assert healthy.verdict.status == "agree" and healthy.table.error.max() < 1e-4, healthy
    accepted = set()
    for sequence in healthy.trace_b.manifest.sequences:
        fed = (*sequence.prompt_ids, *sequence.fed_ids)
        assert all(fed[position] == token for position, token, kept in sequence.drafts if kept)
        accepted |= {kept for _, _, kept in sequence.drafts}
    assert accepted == {True, False}
    assert [result.verdict.module for result in faulty] == [DOWN, DOWN]
