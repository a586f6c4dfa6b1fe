"""vLLM 0.33, which still has Llama's own class and Mamba 1. Every fault is planted."""

import pytest

import workbench as wb
from benchmarks.engine_cases import checkpoint
from benchmarks.family_models import write_checkpoint
from benchmarks.planting import planted_traces
from tests.conftest import IDS, ROOT
from workbench.replay import recurrence
from workbench.replay.results import Reason

pytestmark = pytest.mark.slow
OLDER = f"engine=vllm,dtype=fp16,arg.enforce_eager=true,env.PYTHONPATH={ROOT}/.engines/vllm-0.33"
ASK = {"prompts": [IDS[0] * 2, IDS[1]], "new_tokens": 3}


def test_a_healthy_run_agrees_and_a_fault_is_named():
    a = wb.capture("dtype=fp32", model=checkpoint("llama"), **ASK)
    traces = planted_traces(OLDER, checkpoint("llama"), a, ["", "wrong projection"])
    healthy, faulty = (wb.compare(a, trace).verdict for trace in traces.values())
    assert traces[""].manifest.environment["vllm"] == "0.33.0"
    assert (healthy.status, faulty.module) == ("agree", "model.layers.1.mlp.down_proj")


def test_a_reference_that_forgets_its_state_accuses_nobody(tmp_path, monkeypatch):
    """transformers starts each chunk of a Mamba's prompt from an empty state."""
    write_checkpoint("falcon_mamba", tmp_path)
    trace = wb.capture(f"{OLDER},conditions=chunked_prefill", model=tmp_path, **ASK)
    monkeypatch.setenv("WORKBENCH_CACHE", "off")
    assert wb.audit(trace).verdict.status == "agree"
    monkeypatch.setattr(recurrence, "_SCAN", "another_release_has_no_such_function")
    result = wb.audit(trace)
    assert not result.findings and result.gaps[0].code is Reason.NO_RECURRENT_STATE
