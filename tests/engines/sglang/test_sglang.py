"""Real SGLang, on stand-ins. Every fault is planted."""

import psutil
import pytest

import workbench as wb
from benchmarks.engine_cases import checkpoint
from benchmarks.family_models import write_checkpoint
from benchmarks.planting import planted_traces, with_fault
from tests.conftest import IDS
from workbench.engines.task import Task
from workbench.runner.sides import read_sides

pytestmark = pytest.mark.slow
PROJECTION = "model.layers.1.self_attn.o_proj"
ASK = {"prompts": IDS, "new_tokens": 3}


@pytest.fixture
def planted(tmp_path):
    """Every side has the fault's hook, so that all share one warm server."""

    def side(config, fault=""):
        (switch := tmp_path / "fault").write_text(fault)
        return with_fault(config, switch)

    return side


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_healthy_run_agrees_and_faults_are_named(ranks):
    a = wb.capture("dtype=fp32", model=checkpoint("llama"), **ASK)
    faults = ["", "wrong projection", "raises in decode"]
    side = f"engine=sglang,dtype=fp32,tp={ranks}"
    healthy, wrong, crash = planted_traces(side, checkpoint("llama"), a, faults).values()
    result = wb.compare(a, healthy)
    assert result.verdict.status == "agree" and result.table.error.max() < 1e-5, result
    assert {"model.layers.0", "model.layers.1.mlp.up_proj", "lm_head"} <= {*healthy.sites}
    assert "stand-ins" in healthy.manifest.labels[0]
    assert wb.compare(a, wrong).verdict.module == PROJECTION
    assert crash.manifest.outcome.exception == "ZeroDivisionError"


@pytest.mark.parametrize(("family", "pairs"), [("qwen3_moe", "tp=2"), ("deepseek_v3", "tp=1")])
def test_experts_and_latent_attention_agree(family, pairs, planted, tmp_path):
    write_checkpoint(family, tmp_path / family)
    result = wb.audit(planted(f"engine=sglang,dtype=bf16,{pairs}"), model=tmp_path / family, **ASK)
    assert result.verdict.status == "agree", result
    assert any(record.is_choice for record in result.trace_b.records())


def test_triage_names_the_conditions_and_the_cure(planted):
    paste = f"sglang serve --model-path {checkpoint('llama')} --dtype float32 --port 30000"
    side = planted(f"{paste} --disable-radix-cache", "wrong in a resumed prefill")
    result = wb.triage(side.replace(cuda_graphs=False), new_tokens=2, minutes=0)
    assert (result.verdict.module, result.verdict.trigger) == (PROJECTION, ("chunked_prefill",))
    assert "--chunked-prefill-size -1" in result.triage.working


def test_a_hit_of_the_radix_cache_is_recorded_and_only_loopback_listens(planted):
    side = planted("engine=sglang,dtype=fp32,conditions=prefix_cache+chunked_prefill")
    (side,) = read_sides([side], checkpoint("llama"))
    with side.session("B") as session:
        trace = session.run(Task([[*range(3, 90)], IDS[0]], 3))
        sockets = [
            connection
            for child in psutil.Process().children(recursive=True)
            if child.status() != psutil.STATUS_ZOMBIE
            for connection in child.net_connections("tcp")
        ]
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} <= {"127.0.0.1", "::1"}
    result = wb.audit(trace, model=checkpoint("llama"))
    assert result.verdict.status == "agree", result
    assert result.tested.conditions == ("batching", "prefix_cache", "chunked_prefill")


def test_vllm_is_a_side_beside_it_and_its_triton_attention_runs(planted):
    sides = (
        "engine=vllm,dtype=fp16,compile=off",
        planted("engine=sglang,dtype=fp16,attention=triton"),
    )
    result = wb.compare(*sides, model=checkpoint("llama"), **ASK)
    assert result.verdict.status == "agree", result
    assert result.trace_b.manifest.effective["attention"] == "triton"


def test_a_load_failure_names_the_tensor(planted):
    paste = f"""sglang serve {checkpoint("llama")} --json-model-override-args"""
    trace = wb.capture(planted(f"""{paste} '{{"hidden_size": 2048}}'"""), **ASK)
    outcome = trace.manifest.outcome
    assert outcome.stage == "load" and outcome.module and "2048" in outcome.error, outcome


@pytest.mark.parametrize(
    "override",
    [
        '{"num_hidden_layers": 1}',
        '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0, '
        '"original_max_position_embeddings": 256}}',
    ],
)
def test_an_override_of_the_config_does_not_agree(override, planted):
    paste = f"sglang serve {checkpoint('llama')} --json-model-override-args '{override}'"
    result = wb.audit(planted(paste), **ASK)
    assert result.verdict.status == "inconclusive" and not result.findings, result


def test_a_norm_that_folds_its_one_in_on_loading_agrees(planted, tmp_path):
    write_checkpoint("gemma", tmp_path / "gemma")
    result = wb.audit(planted("engine=sglang,dtype=bf16"), model=tmp_path / "gemma", **ASK)
    assert result.verdict.status == "agree", result


def test_the_log_line_of_the_installed_release_pastes_with_no_gap(planted):
    line = f"server_args=ServerArgs(model_path='{checkpoint('llama')}', dtype='float32', "
    line += "prefill_decode_interval=None, scheduler_recv_interval=1, retraction_policy='odd')"
    result = wb.audit(planted(line), **ASK)
    assert [gap.subject for gap in result.gaps if gap.matters] == [
        "--retraction-policy in this run"
    ]


@pytest.mark.parametrize("pairs", ["arg.pp_size=2", "arg.host=0.0.0.0", "layers=1"])
def test_what_cannot_be_recorded_is_refused(pairs):
    with pytest.raises(wb.UsageError, match="cannot be recorded"):
        wb.capture(f"engine=sglang,{pairs}", model=checkpoint("llama"))
