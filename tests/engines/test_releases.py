"""Real releases of transformers, with their real bugs. pip installs each into the test's cache."""

import json

import pytest

import workbench as wb
from benchmarks.models import variant
from benchmarks.releases.bugs import BUGS
from benchmarks.releases.runs import Run, perform
from benchmarks.releases.score import score, truth_runs
from tests.conftest import IDS, save

CHOSEN = [
    Run("4.42.4", "gemma2/soft_cap", "sdpa"),
    Run("4.42.4", "qwen2/yarn"),
    Run("4.46.3", "qwen2/window"),
    Run("4.38.1", "mistral/window", "sdpa"),
    Run("4.38.1", "llama", length=600, autocast=True),
    Run("4.40.2", "mamba"),
]
HEALTHY = [Run("4.42.4", "gemma2", dtype="bfloat16"), Run("4.38.1", "gemma")]
# It clears its padded rows after a linear, where the installed release does so before it.
HEALTHY += [Run("4.46.3", "mamba")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    perform([one for run in CHOSEN + HEALTHY for one in truth_runs(run)], folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("run", CHOSEN, ids=str)
def test_a_real_bug_gets_its_module_side_and_cause(run, root):
    found = score(run, next(bug for bug in BUGS if bug.run == run), root)
    assert found.is_exact() and found.cause and found.side, found.verdict


@pytest.mark.slow
@pytest.mark.parametrize("run", HEALTHY, ids=str)
def test_a_healthy_release_agrees(run, root):
    assert score(run, None, root).verdict.status == "agree"


@pytest.mark.slow
@pytest.mark.parametrize("run", [CHOSEN[0], CHOSEN[2]], ids=str)
def test_a_release_is_a_side(run, root):
    old, ids = f"dtype=fp32,attention=sdpa,transformers={run.release}", [IDS[0] * 2, IDS[1]]
    new = "dtype=fp32,attention=eager"
    result = wb.compare(new, old, model=run.checkpoint(root), prompts=ids, new_tokens=3)
    assert result.trace_b.manifest.environment["transformers"] == run.release
    assert (result.verdict.side, result.verdict.module) == ("b", "model.layers.0.self_attn")
    assert result.findings[0].causes == tuple(next(b for b in BUGS if b.run == run).causes)


@pytest.mark.parametrize(
    "text", ["4.42.4 --index-url=x", "git+https://x/y", "4", "4.37.2", "latest"]
)
def test_only_a_release_number_reaches_pip(text):
    with pytest.raises(wb.UsageError, match="transformers="):
        wb.Config(transformers=text)


def test_a_paste_installs_nothing():
    assert wb.Config.parse("transformers=4.42").transformers == "4.42.0"
    assert wb.Config.parse("vllm serve org/model --transformers 4.42.4").transformers is None


def test_a_config_that_the_installed_release_rejects_is_a_gap(tmp_path):
    model = variant("llama")
    folder = save(model, tmp_path)
    traces = [wb.capture(side, prompts=IDS) for side in (model, variant("llama", "bfloat16"))]
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attention_bias": 4}))
    result = wb.compare(*traces, model=folder)
    assert result.verdict.status == "inconclusive"
    assert any("attention_bias" in gap.why for gap in result.gaps)
    audit = wb.audit(traces[1], model=folder).verdict
    assert audit.status == "inconclusive" and "attention_bias" in audit.summary
