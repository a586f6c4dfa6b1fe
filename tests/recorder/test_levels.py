"""The fingerprint level, filters, and choosing what fits."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import workbench as wb
from benchmarks.faults import FAULTS
from benchmarks.models import base, prompts, variant
from tests.conftest import IDS, planted
from workbench.engines import memory
from workbench.trace.fingerprint import combine, fingerprint
from workbench.trace.schema import Sequence, Shard
from workbench.trace.shards import cut


def test_fingerprints_add_up_across_shards():
    rows = torch.randn(5, 24, generator=torch.Generator().manual_seed(0))
    shards = [Shard(1, index, 2, (8, 2, 2)) for index in range(2)]
    joined = combine([fingerprint(cut(rows, shard), shard) for shard in shards])
    torch.testing.assert_close(joined, fingerprint(rows))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5", "mixtral"])
def test_a_fingerprint_estimates_what_a_full_trace_measures(family):
    full = wb.compare(base(family), variant(family, "bfloat16"), prompts=IDS, replay=False)
    small = wb.capture(variant(family, "bfloat16"), follow=full.trace_a, level="fingerprint")
    result = wb.compare(full.trace_a, small)
    assert result.verdict.status in ("agree", "inconclusive")
    ours, exact = (r.table.set_index("module") for r in (result, full))
    ratio = (ours.median_error / exact.median_error).dropna()
    assert len(ratio) > 30 and ratio.between(0.6, 1.5).all()
    assert (ours.max_abs_b.dropna() == exact.max_abs_b[ours.max_abs_b.notna()]).all()
    assert result.harm.top1 == pytest.approx(full.harm.top1, abs=0.1)
    assert result.harm.kl <= full.harm.kl + 1e-5


@pytest.mark.slow
def test_fingerprints_point_to_the_layers_that_a_replay_then_judges():
    broken = variant("llama", "bfloat16", "eager")
    culprit, ask = FAULTS["heads_permuted"].plant(broken, 2), {"prompts": prompts("llama")}
    first = wb.compare(base("llama"), broken, level="fingerprint", **ask)
    assert (first.verdict.layer, first.verdict.kind) == (2, None)
    assert "--only-layers 1-2" in first.verdict.summary
    assert len(first.plot().axes) >= 3
    second = wb.compare(base("llama"), broken, only_layers="1-2", **ask)
    assert [finding.module for finding in second.findings] == [culprit]
    assert "model.layers.0.mlp" not in second.trace_b.sites


def test_fingerprints_name_a_birth():
    result, culprit = planted("overflow_in_attention_scores", dtype="float16", level="fingerprint")
    assert (result.verdict.status, result.verdict.module) == ("collapse", culprit)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5", "opt"])
@pytest.mark.parametrize(
    "only", [{"only_layers": 2}, {"only_modules": "*.1.*"}, {"only_tokens": "2-8"}]
)
def test_a_filter_raises_no_false_alarm(family, only):
    result = wb.compare(base(family), variant(family, attention="eager"), prompts=IDS, **only)
    assert result.verdict.status == "agree", result
    whole = wb.capture(base(family), prompts=IDS)
    assert result.trace_a.path.stat().st_size < 0.85 * whole.path.stat().st_size


def test_a_fault_in_a_layer_that_was_left_out_never_agrees():
    result, _ = planted("doubled_output", layer=0, only_layers=2)
    assert result.verdict.status != "agree"
    assert result.verdict.layer == 0


@pytest.mark.parametrize(
    "only", [{"only_layers": 7}, {"only_modules": "*.mpl"}, {"only_tokens": 99}]
)
def test_a_filter_that_selects_nothing_is_refused(only):
    with pytest.raises(wb.UsageError, match="selects nothing"):
        wb.capture(base("llama"), prompts=IDS, **only)


def test_the_level_that_fits_is_chosen_and_said(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=400_000))
    trace = wb.capture(base("llama"), prompts=IDS)
    assert trace.manifest.detail.level == "fingerprint"
    assert "A full trace would take about" in trace.manifest.labels[0]
    with pytest.raises(wb.UsageError, match="--level fingerprint"):
        wb.capture(base("llama"), prompts=IDS, level="full")


@pytest.mark.parametrize(
    ("settings", "tokens", "advice"),
    [
        ("dtype=bf16", 100, None),
        ("dtype=fp32", 100, "layers=1"),
        ("dtype=bf16", 500, "batch=1, a shorter prompt"),
        ("dtype=bf16,attention=eager,batch=1", 150, "Use attention=sdpa"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_loading(
    checkpoint, monkeypatch, settings, tokens, advice
):
    monkeypatch.setattr(memory, "host_bytes", lambda: 490_000)
    config, ids = wb.Config.parse(settings), (5,) * tokens
    work = memory.pass_bytes(config, base("llama").config.to_dict(), [Sequence("", ids, ids)] * 2)
    with pytest.raises(wb.UsageError, match=advice) if advice else nullcontext():
        assert memory.require_memory(config, Path(checkpoint), 3, 0, work) is None


@pytest.mark.parametrize("limit", ["lots", "nan", "-1"])
def test_a_size_limit_that_is_no_size_is_a_usage_error(monkeypatch, limit):
    monkeypatch.setenv("WORKBENCH_MAX_TRACE_GIB", limit)
    with pytest.raises(wb.UsageError, match="number of GiB"):
        wb.capture(base("llama"), prompts=IDS)


def test_a_narrow_output_that_cancels_is_no_proof_of_a_fault():
    """The gate of a shared expert has one output, so a token's error can be of any size."""
    from benchmarks.cases import healthy_cases

    name = "healthy/qwen2_moe/float16,sdpa/float16,sdpa,batch=1"
    pair = next(case for case in healthy_cases(1) if case.name == name).build()
    result = wb.compare(pair.a, pair.b, level="fingerprint", new_tokens=4, **pair.options)
    assert result.verdict.status in ("agree", "inconclusive")
