"""Placement, on torch's lazy device: like CUDA, it refuses to mix with host tensors."""

import pytest
import torch

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.models import base, variant
from benchmarks.parts import change_output
from tests.conftest import IDS
from tests.crosschecks.test_merges import V, adapted, merged
from tests.ports.models import FeedForward, Port
from workbench.engines.devices import require_device

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def lazy_device():
    require_device("lazy")
    with pytest.raises(RuntimeError):
        torch.ones(2).to("lazy") + torch.ones(2)


@pytest.mark.parametrize("level", ["full", "fingerprint"])
def test_capture_and_replay_on_the_second_device(level):
    options = {"prompts": IDS, "new_tokens": 2, "level": level, "replay_device": "lazy"}
    result = wb.compare(base("llama"), variant("llama").to("lazy"), **options)
    assert result.trace_b.manifest.effective["device"].startswith("lazy")
    assert result.verdict.status == "agree", result
    assert level != "full" or [c.name for c in result.checks if not c.ran] == ["Repeatability"]


def test_drill_down_and_cure_on_the_second_device():
    broken = variant("llama").to("lazy")
    change_output(broken.model.layers[1].mlp.up_proj, lambda y: y * 2)
    result = wb.compare(base("llama"), broken, prompts=IDS[:1], new_tokens=1, replay_device="lazy")
    assert result.verdict.module == "model.layers.1.mlp.up_proj"
    assert is_explained(result, ("factor", 2.0)), result
    assert "mul" in list(result.inside().name)
    assert result.find_cure().cures


def test_a_worker_on_the_second_device(checkpoint):
    result = wb.audit("device=lazy", model=checkpoint, prompts=IDS, new_tokens=2)
    assert result.trace_b.manifest.effective["device"].startswith("lazy")
    assert result.verdict.status == "agree", result


def test_a_port_a_merge_and_a_module_on_the_second_device():
    ask = {"prompts": IDS[:1], "new_tokens": 1, "replay_device": "lazy"}
    port = Port(base("llama"), "split", "interleaved").to("lazy")
    assert wb.compare(base("llama"), port, **ask).findings[0].causes == ("rope_style",)
    model = adapted()
    twice = merged(model, 2).to("lazy")
    assert [f.module for f in wb.compare(model.to("lazy"), twice, **ask).findings] == [V]
    mlp = base("llama").model.layers[0].mlp
    result = wb.compare(mlp, FeedForward(mlp, {"split"}).to("lazy"), inputs=torch.randn(9, 64))
    assert result.verdict.status == "agree", result
