"""The widget's controls, pressed from Python."""

import json
import shutil
import threading
from dataclasses import replace

import psutil
import pytest
import torch

import workbench as wb
from benchmarks.models import base
from benchmarks.rollouts import sample
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, save
from workbench.base import errors
from workbench.runner.capabilities import Capabilities
from workbench.runner.session import WorkerSession
from workbench.search.trials import Trial
from workbench.widgets import side
from workbench.widgets.jobs import Jobs
from workbench.widgets.presets import PRESETS


def idle(*args, **options):
    bench = wb.Workbench(*args, **options)._bench
    bench.automatic.value = False
    return bench


def press(bench, label):
    boxes = [bench.box]
    for box in boxes:
        boxes += getattr(box, "children", ())
    next(box for box in boxes if getattr(box, "description", None) == label).click()
    bench.jobs.wait()
    bench.export.jobs.wait()


def test_b_inherits_what_was_not_chosen_on_it():
    bench = idle("m", a="dtype=bf16,layers=2", b="dtype=fp16")
    bench.a.choose("attention", "eager")
    assert str(bench.b.side()) == "dtype=float16,attention=eager,layers=2"
    assert [k for k, row in bench.b._rows.items() if "wb-changed" in row._dom_classes] == ["dtype"]
    bench.b.choose("attention", "auto")
    bench.b.choose("dtype", "bfloat16")
    bench.a.choose("dtype", "float32")
    assert str(bench.b.side()) == "dtype=float32,layers=2"


def test_a_config_object_is_taken_whole():
    assert idle("m", a="tp=2,attention=eager", b=wb.Config()).b.side() == wb.Config()


def test_an_option_that_cannot_run_is_disabled_with_its_reason(monkeypatch):
    monkeypatch.setattr(side, "capabilities", lambda: Capabilities(gpus=()))
    panel = idle("m").b
    chip = panel._chips["device", "cuda"]
    assert chip.disabled and "GPU" in chip.tooltip and chip.tooltip in panel._notes.value
    assert not panel._chips["device", "cpu"].disabled


def test_presets_differ_in_one_setting():
    bench, differences = idle("m", b="attention=eager"), []
    for preset in PRESETS[:3]:
        bench._apply(preset)
        differences.append(dict(bench.b.side().pairs().items() - bench.a.side().pairs().items()))
    assert differences == [{"dtype": "float16"}, {"tp": "2"}, {"kernel": "marlin"}]
    press(bench, "Two machines")
    with pytest.raises(wb.UsageError, match="path of A's trace"):
        press(bench, "Run")


def test_a_pasted_command_is_read_and_its_interpreter_is_not_used():
    pasted = "/opt/other/bin/python -m vllm.entrypoints.openai.api_server --model m --dtype half"
    panel = idle(b=pasted).b
    assert (panel.side().engine, panel.side().dtype, panel.side().python) == (
        "vllm",
        "float16",
        None,
    )
    assert "Not applied" in panel._notes.value


def test_the_model_box_says_that_it_overrules_a_paste():
    assert "overrules it with <code>mine" in idle("mine", b="vllm serve theirs").b._notes.value
    for model in (None, "theirs"):
        assert "overrules" not in idle(model, b="vllm serve theirs").b._notes.value


def test_prompts_beside_a_trace_are_disabled_with_the_reason(tmp_path):
    question = idle("m", a=tmp_path / "a.zip", prompts=["Hi"]).question
    assert question._controls[1].disabled and "not used" in question._unused.value


def test_a_job_that_is_replaced_says_so():
    jobs, release, heard = Jobs(), threading.Event(), []
    jobs.start("Seeking a cure", lambda: release.wait() and print, heard.append)
    jobs.start("Sweeping", lambda: print)
    release.set()
    jobs.wait()
    assert "Stopped, to make way for this: Seeking a cure" in jobs._replaced.value and heard
    jobs.start("Sweeping", lambda: print)
    jobs.wait()
    assert not jobs._replaced.value


@pytest.mark.parametrize(
    ("b", "side", "settings", "pair"),
    [
        ("dtype=fp16,layers=2", "b", {"keep_fp32": "x+y"}, ("", "layers=2,keep_fp32=x+y")),
        ("dtype=fp16", "b", {"attention": "sdpa"}, ("", "attention=sdpa")),
        ("dtype=fp16", "a", {"attention": "eager"}, (",attention=eager", "")),
        ("dtype=fp16", "a", {"keep_fp32": "x"}, (",keep_fp32=x", "")),
        ("vllm serve m --dtype half -tp 2", "b", {"tp": "1"}, ("", "model=m,engine=vllm")),
    ],
)
def test_a_cure_is_applied_to_its_own_side_as_it_was_then(b, side, settings, pair, monkeypatch):
    bench = idle("m", b=b)
    monkeypatch.setattr(bench, "run", lambda: None)
    bench._shown_for = bench.state
    bench.a.choose("dtype", "bfloat16")
    bench._apply_cure(Trial("", True, None, side=side, settings=settings))
    expected = (f"dtype=fp32{pair[0]}", f"dtype=fp16,{pair[1]}")
    assert (bench.a.side(), bench.b.side()) == tuple(map(wb.Config.parse, expected))


def test_a_cure_that_leaves_other_text_is_partial():
    harm = wb.compare(base("llama"), base("llama"), prompts=IDS, new_tokens=1).harm
    after = [harm, replace(harm, same_text=False), replace(harm, top1=0.7)]
    assert [Trial("", True, h).outcome for h in after] == ["cure", "partial cure", "partial cure"]


def test_prompts_of_every_form_survive_the_text_box():
    prompts = ["plain", "two\nlines", "[1, 2]", [1, 2], [{"role": "user", "content": "Hi"}], '"q"']
    assert idle("m", prompts=prompts).request().prompts == prompts


def test_an_error_shows_in_place_as_text(tmp_path):
    bench = wb.Workbench(str(tmp_path / "<b>absent"))
    with pytest.raises(wb.UsageError, match="no model folder"):
        bench.run(wait=True)
    assert "&lt;b&gt;absent" in bench._bench.jobs.message.value and bench.result is None


def test_without_ipywidgets_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(wb.UsageError, match=r"\[notebook\]"):
        wb.Workbench("m")


@pytest.mark.slow
def test_saved_traces_and_the_python_that_repeats_them(tmp_path):
    a = wb.capture(overflowing(), prompts=IDS, new_tokens=2, out=tmp_path / "a.zip")
    wb.capture(overflowing("float16"), follow=a, out=tmp_path / "b.zip")
    bench, scope = wb.Workbench(a=str(tmp_path / "a.zip"), b=tmp_path / "b.zip"), {}
    bench.run(wait=True)
    exec(bench._bench.request().python(), scope)
    assert scope["result"].verdict == bench.result.verdict
    assert bench.result.verdict.module == OVERFLOWS


@pytest.mark.slow
def test_from_an_audit_to_operations_cure_exports_and_a_sweep(tmp_path):
    public = wb.Workbench(a=None, b=overflowing("float16"), prompts=IDS, new_tokens=2)
    bench = public._bench
    press(bench, "Run")
    overview = bench.explorer.overview
    assert overview["modules"][overview["start"]["module"]]["name"] == OVERFLOWS
    operations = bench.explorer._explored.operations(overview["start"]["module"], "b")
    assert [row[0] for row in operations["rows"] if row[-1]] == ["mm"]
    press(bench, "Try the cure")
    (tried,) = bench.cure._found.children[0].children  # its result does not fit either: no Apply
    assert "keep in float32" in tried.value and "no cure" in tried.value
    bench.export.path.value, bench.export.redact.value = str(tmp_path / "r.html"), True
    press(bench, "Save report")
    press(bench, "Save reproducer")
    assert "Redacted" in (tmp_path / "r.html").read_text()
    assert (tmp_path / "r-reproducer" / "reproduce.py").exists()
    (tmp_path / "r.html").write_text("mine")
    for answer, kept in (("Keep it", True), ("Overwrite", False)):
        press(bench, "Save report")
        press(bench, answer)
        assert ((tmp_path / "r.html").read_text() == "mine") == kept
    bench.sweeps.configs.value, bench.sweeps.lengths.value = "", "3, 9"
    press(bench, "Run sweep")
    assert public.sweep.table["length"].tolist() == [3, 9]
    assert not bench.sweeps._stale.value
    bench.automatic.value = False
    bench.question.restore(("", "[1, 2]", 1))
    assert "earlier settings" in bench.sweeps._stale.value
    assert all("wb-old" in part._dom_classes for part in (bench._findings, bench.export.box))
    bundle = public._repr_mimebundle_()
    assert OVERFLOWS in bundle["text/plain"] and OVERFLOWS in bundle["text/html"]
    assert "application/vnd.jupyter.widget-view+json" in bundle


@pytest.mark.slow
def test_flipping_back_runs_nothing_until_the_checkpoint_changes(checkpoint, tmp_path, monkeypatch):
    model, started = shutil.copytree(checkpoint, tmp_path / "model"), []
    start = WorkerSession._start
    monkeypatch.setattr(WorkerSession, "_start", lambda s: started.append(s.title) or start(s))
    bench = wb.Workbench(model, a=None, b="dtype=fp16", prompts=IDS, new_tokens=1)._bench

    def flip(dtype):
        bench.b.choose("dtype", dtype)
        bench.jobs.wait()
        return bench.result

    first = flip("float16")
    assert flip("bfloat16") is not first
    (model / "README.md").write_text("A model card")
    assert flip("float16") is first and started == ["B", "B"]
    save(overflowing(), model)
    assert (first.verdict.status, flip("float16").verdict.status) == ("agree", "collapse")


@pytest.mark.slow
def test_cancel_leaves_no_worker(checkpoint, monkeypatch):
    running = threading.Event()
    start = WorkerSession._start
    monkeypatch.setattr(WorkerSession, "_start", lambda s: start(s) or running.set())
    bench = wb.Workbench(checkpoint, a=base("llama"), prompts=[[9, 8, 7]])
    bench.run()
    assert running.wait(120)
    bench.cancel()
    bench._bench.jobs.wait()
    workers = [w for server in psutil.Process().children() for w in server.children()]
    assert psutil.wait_procs(workers, timeout=30)[1] == []
    assert bench.result is None and "Cancelled" in bench._bench.jobs.message.value


def test_a_toggle_takes_its_key_out_of_more():
    panel = idle("m").b
    panel._more.value = "layers=2,Dtype=bf16"
    panel.choose("dtype", "float16")
    assert str(panel.side()) == "dtype=float16,layers=2"


def test_a_sweep_refuses_changes_to_a_side_that_has_no_settings():
    bench = idle(a=base("llama"), b=base("llama"), prompts=IDS)
    with pytest.raises(wb.UsageError, match="no settings to change"):
        press(bench, "Run sweep")
    bench.question.restore(("", "[1, 2]", 1))
    assert not bench.jobs.message.value


@pytest.mark.slow
def test_a_triage_is_in_the_history_and_in_the_python_tab(tmp_path):
    model = save(overflowing(), tmp_path)
    bench = idle(model, prompts=IDS, new_tokens=2)
    press(bench, "Triage B")
    triaged = bench.result
    assert "wb.triage(" in bench._python.value and "a triage of B" in str(bench.history.box)
    assert triaged.verdict.trigger == ("dtype",) and "triggered by dtype" in bench._headline.value
    assert bench._overview.value.count('class="wb-copy"') == 2  # the failing and the working one
    press(bench, "Run")
    assert "wb.compare(" in bench._python.value
    bench.history.box.children[-1].children[0].click()
    bench.jobs.wait()
    assert bench.result is triaged


def test_every_engine_and_the_compiler_have_a_toggle():
    panel = idle("m").b
    assert {("engine", "sglang"), ("engine", "llama.cpp"), ("compile", "on")} <= {*panel._chips}
    panel.choose("compile", "on")
    assert panel.side().compiles


@pytest.mark.slow
def test_a_file_of_rollouts_is_judged_against_the_checkpoint(tmp_path):
    lines = sample(base("llama"), torch.randint(3, 256, (2, 6)), 8)
    (file := tmp_path / "rollouts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    bench = idle(save(base("llama"), tmp_path / "model"), b=file)
    press(bench, "Run")
    assert bench.result.verdict.status == "agree" and bench.result.trace_b.is_rollouts
    assert "wb.audit(" in bench._python.value
