"""The replay reads each weight once, holds no logits whole, and judges a trace once."""

import os
import shutil
from collections import Counter

import pandas as pd
import pytest
import torch
from transformers.models.llama import modeling_llama

import workbench as wb
from benchmarks import formats
from benchmarks.format_cases import loaded, original
from benchmarks.kinds import twin
from benchmarks.models import base, variant
from benchmarks.parts import change_output
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, save
from workbench import float32, placement
from workbench.checkpoint import deferred, lazy
from workbench.checkpoint.dequantised import Dequantised
from workbench.checkpoint.files import TensorFiles
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.staging import StagedFiles
from workbench.engines.devices import require_device
from workbench.formats.interface import AS_STORED
from workbench.reference import ahead
from workbench.replay import judge, pinning
from workbench.runner import cache, remote
from workbench.runner.sides import Side

pytestmark = pytest.mark.slow
UP = "model.layers.1.mlp.up_proj"


def stored(folder, model=None, change=lambda model: None, **options):
    """A trace of a model that is on disk, taken after `change`."""
    model = model or variant("llama")
    model.name_or_path = save(model, folder)
    change(model)
    return wb.capture(Side(wb.Config(batch=1), model), **{"prompts": IDS, **options})


def doubled_at(position):
    def change(model):
        calls = iter(range(10**6))
        change_output(model.get_submodule(UP), lambda y: y * (1 + (next(calls) == position)))

    return change


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("held", [2**27, 0], ids=["in memory", "on disk"])
def test_an_audit_reads_each_weight_once(tmp_path, monkeypatch, own_cache, family, held):
    trace = stored(tmp_path / "model", variant(family), new_tokens=20)
    reads, read = Counter(), TensorFiles.read
    monkeypatch.setattr(ahead, "_HELD_BYTES", held)
    monkeypatch.setattr(TensorFiles, "read", lambda *args: reads.update(args[1:2]) or read(*args))
    result = wb.audit(trace)
    assert (result.verdict.status, set(result.table.state_b)) == ("agree", {"clean"})
    large = {n: count for n, count in reads.items() if "proj" in n or "experts" in n or "head" in n}
    assert len(large) > 20 and set(large.values()) == {1}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("verb", ["audit", "compare"])
@pytest.mark.parametrize("wrong", [None, "self_attn", "self_attn.o_proj"])
def test_reads_do_not_grow_with_steps_experts_or_faults(tmp_path, monkeypatch, family, verb, wrong):
    """In bfloat16 the reference also runs freely, twice, and shares each read."""
    monkeypatch.setenv("WORKBENCH_CACHE", "off")
    model, broken = variant(family), variant(family, "bfloat16")
    model.load_state_dict(broken.state_dict())
    first = stored(tmp_path, model, prompts=IDS[:1], new_tokens=24)
    broken.name_or_path = model.name_or_path
    if wrong:
        change_output(broken.model.layers[1].get_submodule(wrong), lambda y: 1.3 * y)
    trace = wb.capture(broken, follow=first)
    reads, read = Counter(), TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda *args: reads.update(args[1:2]) or read(*args))
    result = wb.audit(trace) if verb == "audit" else wb.compare(first, trace)
    assert result.verdict.module == (wrong and f"model.layers.1.{wrong}")
    once = 2 if verb == "audit" else 1  # the audit's float32 run is a side of its own
    large = {n: count for n, count in reads.items() if "proj" in n or "experts" in n or "head" in n}
    assert len(large) > 20
    for name, count in large.items():
        # Between two dtypes, experts are read for each side: a token may not have reached them.
        assert count <= (2 if "experts" in name else once) + bool(wrong and ".1." in name), name


def test_a_fault_in_one_late_step_is_found(tmp_path):
    verdict = wb.audit(stored(tmp_path, change=doubled_at(19), new_tokens=24)).verdict
    assert (verdict.module, verdict.phase, verdict.position) == (UP, "decode", len(IDS[0]) + 18)


def test_a_weight_that_no_token_used_is_still_checked(tmp_path):
    trace = stored(tmp_path, change=lambda m: m.model.embed_tokens.weight.data[255].fill_(9))
    verdict = wb.audit(trace).verdict
    assert (verdict.module, verdict.kind) == ("model.embed_tokens", "weights")


@pytest.mark.parametrize("factor", [1, 1.5])
def test_an_expert_that_no_token_used_is_checked_and_no_other_is_read_again(
    tmp_path, monkeypatch, factor
):
    model, experts = tiny_model("qwen3_moe", num_experts=32), "model.layers.1.mlp.experts"
    ask = {"prompts": [IDS[0][:3]], "new_tokens": 0}
    first = stored(tmp_path, model, **ask)
    (used,) = (first.whole(r) for r in first.records() if r.module == experts and r.is_choice)
    unused = max(set(range(32)) - {*used.flatten().tolist()})
    model.get_submodule(experts).down_proj.data[unused] *= factor
    trace, reads, read = wb.capture(model, **ask), Counter(), Dequantised.read
    monkeypatch.setattr(lazy, "_TILE", 1000)
    monkeypatch.setattr(lazy, "_KEPT_BYTES", 0)
    monkeypatch.setattr(Dequantised, "read", lambda *a: reads.update(a[1:2]) or read(*a))
    assert wb.audit(trace).verdict.module == (None if factor == 1 else experts)
    counts = [n for name, n in reads.items() if "layers.0.mlp.experts" in name]
    assert counts == [1] * 3 * 32


def test_an_audit_does_not_pass_over_a_named_model(tmp_path, checkpoint):
    other = variant("llama")
    other.get_submodule(UP).weight.data *= 3
    trace, live = stored(tmp_path, other), type(other).from_pretrained(tmp_path)
    for side in (trace, live):
        with pytest.raises(wb.UsageError, match="other weights than"):
            wb.audit(side, model=checkpoint)
    copy = shutil.copytree(tmp_path, tmp_path / "copy")
    assert wb.audit(trace, model=copy).verdict.status == "agree"
    assert "absent is not on this machine" in repr(wb.audit(trace, model=tmp_path / "absent"))


def test_a_rope_that_depends_on_the_length_is_audited_step_by_step(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=14)
    trace = stored(tmp_path, model, new_tokens=8)
    result = wb.audit(trace)
    assert (result.verdict.status, len(result.trace_a.manifest.steps)) == ("agree", 16), result


def test_a_large_models_own_text_stops_where_the_sides_part(tmp_path, monkeypatch):
    trace = stored(tmp_path, change=lambda m: change_output(m.lm_head, torch.neg), prompts=["ab"])
    whole = wb.audit(trace).trace_a.manifest.sequences[0]
    monkeypatch.setattr(float32, "_MOST_READ_FOR_TEXT", 0)
    short = wb.audit(trace).trace_a.manifest.sequences[0]
    assert (len(whole.free_ids), short.free_ids) == (8, whole.free_ids[:1])
    assert short.text.endswith("[...]") and not whole.text.endswith("[...]")


@pytest.mark.parametrize(("family", "loads"), [("llama", False), ("gemma2", True)])
@pytest.mark.parametrize("factor", [1, 1.5])
def test_streamed_logits_are_judged_as_whole_ones(monkeypatch, family, loads, factor):
    broken = variant(family, attention="eager")
    change_output(broken.lm_head, lambda y: y * factor)
    whole = wb.compare(base(family), broken, prompts=IDS, new_tokens=0)
    streamed, loaded, load = [], [], deferred.Deferred.load
    stream = pinning.Pins._streamed
    monkeypatch.setattr(pinning, "_STREAMED", 5 * 256)
    monkeypatch.setattr(pinning.Pins, "_streamed", lambda *a: streamed.append(1) or stream(*a))
    monkeypatch.setattr(deferred.Deferred, "load", lambda x: loaded.append(1) or load(x))
    result = wb.compare(base(family), broken, prompts=IDS, new_tokens=0)
    assert (len(streamed), bool(loaded)) == (2, loads)
    assert result.verdict.module == whole.verdict.module == (None if factor == 1 else "lm_head")
    pd.testing.assert_frame_equal(result.table, whole.table, atol=1e-6)


def test_a_side_is_judged_once_until_what_it_rests_on_changes(tmp_path, monkeypatch, own_cache):
    a = stored(tmp_path / "model")
    b = stored(tmp_path / "copy", change=doubled_at(2))
    screened, loop = [], judge._block_by_block
    monkeypatch.setattr(
        judge, "_block_by_block", lambda r, p: screened.append(r.side) or loop(r, p)
    )

    def judged_sides():
        screened.clear()
        return wb.compare(a, b, model=tmp_path / "model"), "".join(screened)

    (first, judged), (again, judged_again) = judged_sides(), judged_sides()
    assert (first.verdict.module, judged, judged_again) == (UP, "ab", "")
    assert again.verdict == first.verdict and again.table.equals(first.table)
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "rotate_half", lambda x: x)
        assert judged_sides()[1] == "ab"
    assert judged_sides()[1] == ""
    for path in cache.folder().glob("*.judged"):
        path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert judged_sides()[1] == "ab"
    shutil.copy(tmp_path / "copy" / "model.safetensors", tmp_path / "model")
    assert judged_sides()[1] == "ab"
    assert cache.clear() == 0 and not list(cache.folder().iterdir())


def test_a_replay_in_a_worker_gives_the_same_result(tmp_path, own_cache):
    trace = stored(tmp_path / "model", change=doubled_at(1), prompts=IDS[:1], new_tokens=2)
    here, there = wb.audit(trace), wb.audit(trace, replay_device="lazy")
    assert "lazy, in a worker" in [check.detail for check in there.checks]
    assert (there.verdict.module, there.verdict.summary) == (UP, here.verdict.summary)
    assert list(there.table.state_b) == list(here.table.state_b)
    assert torch.allclose(there.trace_a.output(""), here.trace_a.output(""), atol=1e-4)
    assert len(there.inside()) and (there.to_reproducer(tmp_path / "case") / "case.json").exists()


def test_a_gpu_that_fails_leaves_the_replay_to_the_cpu_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_wants_a_gpu", lambda question: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = wb.audit(stored(tmp_path, change=doubled_at(1)))
    assert result.verdict.module == UP
    assert any(check.detail.startswith("cpu, since on cuda it failed") for check in result.checks)
    with pytest.raises(remote.WorkerError, match="SIGABRT"):
        remote.call(os.abort)


def fp8_reference(folder, family, device):
    with formats.uncompiled():
        formats.write(twin(original(family), torch.bfloat16), folder, "fp8-block")
        trace = wb.capture(loaded(folder), prompts=IDS[:1], new_tokens=0)
    require_device(device)
    side = Side(wb.Config(), trace=trace, checkpoint=Checkpoint(str(folder), folder))
    return float32.reference_for(side, trace, torch.device(device))


def test_an_expert_is_read_once_for_all_the_ways_that_a_kernel_may_round(tmp_path, monkeypatch):
    reference, reads, read = (
        fp8_reference(tmp_path, "qwen3_moe", "cpu"),
        Counter(),
        Dequantised.read,
    )
    monkeypatch.setattr(lazy, "_TILE", 1000)  # so that experts are read one at a time
    monkeypatch.setattr(Dequantised, "read", lambda *a: reads.update(a[1:2]) or read(*a))
    fit = reference.fits("b")["model.layers.0.mlp.experts"]
    assert fit.clear and fit.reading == AS_STORED and fit.noise[0] > 0.01
    assert {count for name, count in reads.items() if "experts" in name} == {1}


def test_no_layer_goes_to_the_device_to_fit_how_its_linears_round(tmp_path, monkeypatch):
    reference, staged, read = fp8_reference(tmp_path, "llama", "lazy"), [], StagedFiles.read
    monkeypatch.setattr(StagedFiles, "read", lambda *a: staged.append(a[1]) or read(*a))
    assert reference.fits("b")[UP].clear and staged == []
    reference.model("b", torch.float32).linear(UP, torch.ones(1, 64, device="lazy"))
    assert f"{UP}.weight" in staged
