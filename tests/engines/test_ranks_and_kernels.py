"""Real ranks, real gptqmodel and real vLLM, healthy and with planted faults."""

import pytest

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.engine_cases import RIGS, checkpoint, traces
from benchmarks.models import variant
from benchmarks.planting import planted_traces
from tests.conftest import IDS, save

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", RIGS)
def test_a_healthy_pair_agrees(name):
    a, planted = traces(RIGS[name])
    result = wb.compare(a, planted[""])
    assert result.verdict.status == "agree", result
    assert [c.ran for c in result.checks if c.name.startswith("Replay")] == [True, True]
    ranks = wb.Config.parse(RIGS[name].b).tp
    assert {record.rank for record in planted[""].manifest.tensors} == set(range(ranks))
    if "vllm" not in name:
        assert result.table.error.notna().all()


@pytest.mark.parametrize(("name", "fault"), [(n, f) for n, rig in RIGS.items() for f in rig.faults])
def test_a_planted_fault_is_named(name, fault):
    a, planted = traces(RIGS[name])
    wanted, result = RIGS[name].faults[fault], wb.compare(a, planted[fault])
    verdict = result.verdict
    assert (verdict.side, verdict.module, verdict.kind) == ("b", wanted.module, wanted.kind), result
    assert (verdict.rank, verdict.phase) == (wanted.rank, wanted.phase)
    assert is_explained(result, wanted.pattern), result
    assert f"B: planted fault: {fault}" in verdict.labels


def test_a_missing_reduction_has_no_other_culprit_and_shows_without_weights():
    a, planted = traces(RIGS["ranks"])
    assert len(wb.compare(a, planted["missing all reduce"]).findings) == 1
    verdict = wb.compare(a, planted["missing all reduce"], replay=False).verdict
    assert (verdict.kind, verdict.module) == ("sharding", "model.layers.1.self_attn.o_proj")


def test_a_fingerprint_is_no_larger_for_more_ranks_and_still_shows_them_parting():
    rig, model = RIGS["ranks"], checkpoint("llama")
    full, _ = traces(rig)
    planted = planted_traces(rig.b, model, full, ["", "missing all reduce"], "fingerprint")
    one = wb.capture(rig.a, model=model, follow=full, level="fingerprint")
    assert planted[""].path.stat().st_size < 1.05 * one.path.stat().st_size
    healthy = wb.compare(one, planted[""])
    assert healthy.verdict.status in ("agree", "inconclusive")
    assert healthy.table.error.notna().all() and healthy.table.error.max() < 0.1
    verdict = wb.compare(one, planted["missing all reduce"]).verdict
    assert (verdict.kind, verdict.module) == ("sharding", "model.layers.1.self_attn.o_proj")


def test_a_size_that_does_not_divide_is_explained_before_loading():
    trace = wb.capture("tp=3", model=checkpoint("llama"), prompts=IDS)
    outcome = trace.manifest.outcome
    assert outcome.stage == "load"
    assert "4 attention heads" in outcome.error
    assert "tp=1" in outcome.error


def test_a_weight_that_is_wrong_in_its_file_is_no_fault_of_sharding(tmp_path):
    model = variant("llama")
    a = save(model, tmp_path / "a")
    model.model.layers[0].self_attn.v_proj.weight.data *= 1.5
    b = f"model={save(model, tmp_path / 'b')},dtype=fp32,tp=2"
    verdict = wb.compare(f"model={a},dtype=fp32", b, prompts=IDS, new_tokens=1).verdict
    assert (verdict.module, verdict.kind) == ("model.layers.0.self_attn.v_proj", "weights")
    assert verdict.rank is None
