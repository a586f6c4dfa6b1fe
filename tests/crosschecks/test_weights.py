"""A stored trace's weights against its checkpoint, where no token shows a difference."""

import pytest
import torch

import workbench as wb
from benchmarks.kinds import twin
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, save

pytestmark = pytest.mark.slow
ASK = {"prompts": [IDS[0][:3]], "new_tokens": 0}
EMBEDDING, EXPERTS = "model.embed_tokens", "model.layers.1.mlp.experts"


def saved(folder, family="llama", **shape):
    model = tiny_model(family, **shape)
    model.name_or_path = save(model, folder)
    return model


def modules_named(folder, model, broken):
    """By an audit, and against a healthy run in the same dtype and in each other one."""
    trace = wb.capture(broken, **ASK)
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    healthy = (wb.capture(twin(model, dtype), **ASK) for dtype in dtypes)
    results = [wb.audit(trace), *(wb.compare(one, trace, model=folder) for one in healthy)]
    assert all(r.verdict.status == "agree" or r.verdict.side == "b" for r in results), results
    return {result.verdict.module for result in results}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_row_of_a_large_embedding_that_no_token_reached(tmp_path, dtype):
    model = saved(tmp_path, vocab_size=150_000)
    broken = twin(model, dtype)
    assert modules_named(tmp_path, model, broken) == {None}
    broken.get_submodule(EMBEDDING).weight.data[149_000] *= 1.1
    assert modules_named(tmp_path, model, broken) == {EMBEDDING}


def test_one_expert_of_many_that_no_token_reached(tmp_path):
    model = saved(tmp_path, "qwen3_moe", num_experts=128)
    broken = twin(model, torch.bfloat16)
    trace = wb.capture(broken, **ASK)
    (used,) = (trace.whole(r) for r in trace.records() if r.module == EXPERTS and r.is_choice)
    unused = max(set(range(128)) - {*used.flatten().tolist()})
    broken.get_submodule(EXPERTS).down_proj.data[unused] *= 1.02
    assert modules_named(tmp_path, model, broken) == {EXPERTS}


def test_a_cast_to_bfloat16_by_way_of_float16_is_no_fault(tmp_path):
    model = saved(tmp_path)
    twice = twin(twin(model, torch.float16), torch.bfloat16)
    once = twin(model, torch.bfloat16).get_submodule(EMBEDDING).weight
    assert not torch.equal(twice.get_submodule(EMBEDDING).weight, once)
    assert modules_named(tmp_path, model, twice) == {None}


def test_a_nan_in_the_checkpoint_is_the_cause_in_the_reference_too(tmp_path):
    model, name = tiny_model("llama"), "model.layers.1.mlp.down_proj"
    model.get_submodule(name).weight.data[0, 0] = torch.nan
    model.name_or_path = save(model, tmp_path)
    found = {(f.module, f.kind, f.pattern) for f in wb.audit(model, **ASK).findings}
    assert found == {(name, "weights", ("damaged_weight", "nonfinite"))}


def test_a_redacted_report_names_no_row_of_an_embedding(tmp_path):
    model = saved(tmp_path, vocab_size=5000)
    model.get_submodule(EMBEDDING).weight.data[4321, 7] = 1e20
    result = wb.audit(model, prompts=[[5, 4321, 6]], new_tokens=0)
    assert "4321" in result.findings[0].why.replace(",", "")
    text = result.to_json(tmp_path / "r.json", redact=True).read_text()
    assert EMBEDDING in text and "4321" not in text.replace(",", "")
