"""Today's architectures in real vLLM, on stand-ins. Every fault is planted."""

import json

import pytest

import workbench as wb
from benchmarks import families, image_models
from benchmarks.engine_cases import checkpoint
from benchmarks.planting import planted_traces
from benchmarks.releases.in_vllm import DIFFERENCES
from benchmarks.tiny import tiny_model
from tests.conftest import IDS, save
from workbench.engines.vllm import arguments

FAMILIES = {
    "deepseek_v3": "MLA, a shared expert, and in fp16 a rescaled residual",
    "llama4_text": "q and k are permuted on loading",
    "gpt_oss": "sinks, a sliding window and interleaved experts",
    "qwen3_next": "a delta net, with its state",
    "gemma4_text": "the router has children, and stands in the block itself",
    "ernie4_5": "its root is called with no hooks",
    "bloom": "two conventions in a block: both halves add the residual themselves",
    "falcon": "its linears are of a class of its own",
    "mamba2": "vLLM's own kernels for the scan and the convolution",
}


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    families.capture([*FAMILIES, "hrm_text", "gemma3n_text"], folder, "fp16")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_family_agrees_and_its_faults_are_named(captured, family):
    (score,) = families.judge([family], captured)
    assert score.reasons == []
    assert score.healthy == "agree" and score.named["faulty"] and score.matched > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hrm_text", "gemma3n_text"])
def test_a_real_difference_is_not_laid_on_a_linear(captured, family):
    """HRM stores its gate ahead of q, k and v. No output of a Gemma 3n block is recorded."""
    result = wb.audit(captured / family / "healthy.zip", model=captured / family / "model")
    assert result.verdict.module == DIFFERENCES[family][0]
    assert not any(result.trace_b.modules[one.module].leaf for one in result.findings)


@pytest.mark.slow
def test_a_weight_that_vllm_holds_wrongly_is_a_fault_of_the_weights(captured):
    home = captured / "deepseek_v3"
    result = wb.audit(wb.Trace(home / "expert.zip"), model=home / "model")
    assert (result.verdict.module, result.verdict.kind) == ("model.layers.1.mlp.experts", "weights")
    (reached,) = (check.detail for check in result.checks if check.name == "Experts")
    used = (result.site().by_expert().tokens_b > 0).sum()
    assert reached.startswith(f"{used} of B's 8 were sent a token")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rank"), [("pipeline", 1), ("data", 0)])
def test_stages_and_replicas_are_ranks_of_one_trace(captured, kind, rank):
    """The first stage rescales the residual stream, and the second has to know."""
    model = captured / "deepseek_v3" / "model"
    a = wb.capture("dtype=fp32", model=model, prompts=IDS, new_tokens=3)
    side = f"engine=vllm,dtype=fp16,arg.{kind}_parallel_size=2"
    traces = planted_traces(side, model, a, ["", "wrong shared expert", "one expert too few"])
    *others, too_few = (wb.compare(a, trace) for trace in traces.values())
    healthy, shared = (result.verdict for result in others)
    assert traces[""].manifest.ranks == 2 and healthy.status == "agree", healthy
    assert (shared.module, shared.rank) == ("model.layers.1.mlp.shared_experts.down_proj", rank)
    assert too_few.findings[0].pattern == ("experts_chosen", 1)


@pytest.mark.slow
def test_an_image_goes_through_vllms_tower(tmp_path):
    model = image_models.write("llava", tmp_path)
    a = wb.capture("dtype=fp32", model=model, prompts=[image_models.chat()], new_tokens=3)
    traces = planted_traces(
        "engine=vllm,dtype=bf16", model, a, ["", "wrong tower", "image dropped"]
    )
    healthy, faulty, dropped = (wb.compare(a, trace) for trace in traces.values())
    assert healthy.verdict.status == "agree"
    assert healthy.table.set_index("module").error["model.multi_modal_projector"] < 0.05
    assert faulty.verdict.module.startswith("model.vision_tower.")
    assert faulty.verdict.module.endswith("layers.1.mlp.fc2")
    assert (dropped.verdict.module, dropped.verdict.layer) == ("", None), dropped


@pytest.mark.slow
def test_a_model_that_transformers_lacks_is_compared_under_vllms_names(tmp_path):
    model = save(tiny_model("qwen3"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "only_vllm", "auto_map": {"AutoConfig": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(
        "from transformers import PretrainedConfig\n"
        "class Own(PretrainedConfig):\n    model_type = 'only_vllm'\n"
    )
    leader = wb.capture("dtype=fp32", model=checkpoint("llama"), prompts=IDS, new_tokens=3)
    side = "engine=vllm,dtype=fp32,arg.trust_remote_code=true"
    healthy, faulty = planted_traces(side, model, leader, ["", "wrong projection"]).values()
    assert "model.layers.1.mlp.gate_up_proj" in healthy.sites
    assert wb.compare(healthy, healthy).verdict.status == "agree"
    verdict = wb.compare(healthy, faulty).verdict
    assert (verdict.side, verdict.module) == ("b", "model.layers.1.mlp.down_proj")
    assert any("the engine's names" in label for label in verdict.labels)


@pytest.mark.parametrize(
    ("installed", "side", "needed"),
    [("0.10.2", "dtype=auto", "0.11"), ("0.12.0", "attention=flashinfer", "0.13")],
)
def test_a_release_that_is_too_old_is_named(installed, side, needed, monkeypatch):
    config = wb.Config.parse(f"engine=vllm,{side}")
    monkeypatch.setattr(arguments.metadata, "version", lambda name: installed)
    with pytest.raises(RuntimeError, match=f"needs vLLM {needed} or later"):
        arguments.require_version(config)
    monkeypatch.setattr(arguments.metadata, "version", lambda name: f"{needed}.0rc1")
    arguments.require_version(config)


def test_a_numbered_card_counts_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert arguments.visible_cards(1) == "5,7"
    assert arguments.visible_cards(1, 1) == "5"
