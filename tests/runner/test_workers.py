"""Configurations in worker processes, and the command line."""

import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

import workbench as wb
from benchmarks.models import base, variant
from benchmarks.planting import planted_trace, with_fault
from tests.conftest import IDS, ROOT, save
from workbench.runner.progress import progress_bar

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("MODEL --a dtpye=fp16 --b dtype=bf16", "'dtype'"),
        ("MODEL --a dtype=fp61 --b dtype=bf16", "'fp16'"),
        ("MODEL --a attention=egaer --b dtype=bf16", "'eager'"),
        ("MODEL --a missing.zip --b dtype=bf16", "neither a trace file"),
        ("MODEL --a dtype=fp16 --b dtype=bf16 --prompt ''", "empty"),
        ("MODEL --a dtype=fp16 --b dtype=bf16 --promt x", "--prompt"),
        ("MODEL --a dtype=fp16 --b dtype=bf16 --prompts nowhere.txt", "nowhere.txt"),
        ("MODEL --a dtype=fp16 --b dtype=bf16 --new-tokens -1", "from 0 up"),
        ("MODEL --a dtype=fp16 --b dtype=bf16 --html /", "folder"),
        ("MODEL --a dtype=fp16 --b dtype=bf16 --only-layers 3-1", "4-6,9"),
        ("MODEL --a dtype=fp16 --b layers=2", "different architectures"),
        ("MODEL --a layers=9 --b layers=9", "has 3"),
        ("MODEL --a dtype=fp16 --b python=/no/python", "python="),
        ("MODEL --a dtype=fp16", "--b"),
        ("./no/such/model --a dtype=fp16 --b dtype=bf16", "no model folder"),
        ("--a dtype=fp16 --b dtype=bf16", "No model"),
        pytest.param(
            f"MODEL --a tp=1 --b tp=1 --prompt {'x' * 1025}", "context", marks=slow, id="long"
        ),
    ],
)
def test_bad_input_gets_status_2_and_one_line(cli, checkpoint, words, expected):
    status, out, err = cli("compare", *shlex.split(words.replace("MODEL", checkpoint)))
    lines = [line for line in err.splitlines() if not line.startswith("A: ")]
    assert (status, out, len(lines)) == (2, "", 1)
    assert expected in lines[0]


def test_a_log_gets_lines_and_no_bar_even_if_a_kernel_was_imported(capsys, monkeypatch):
    importlib.import_module("ipykernel")
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    with progress_bar("a script") as progress:
        progress("loading", 0, 1)
    assert capsys.readouterr().err == "a script: loading\n"


@pytest.mark.parametrize(
    ("error", "words"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "Cannot find")]
)
def test_what_the_hub_refuses_is_a_usage_error(monkeypatch, error, words):
    import huggingface_hub

    kind = getattr(huggingface_hub.errors, error)

    def refuse(*args, **kwargs):
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(wb.UsageError, match=words):
        wb.capture("dtype=fp16", model="some/model")


def test_two_architectures_are_refused():
    with pytest.raises(wb.UsageError, match="llama against qwen3"):
        wb.compare(base("llama"), base("qwen3"), prompts=IDS)


def test_our_own_crash_gets_status_3(cli, monkeypatch):
    monkeypatch.setattr("workbench.api.first_task", lambda *args: 1 / 0)
    status, _, err = cli("compare", "--a", "tp=1", "--b", "tp=1")
    assert status == 3
    assert "ZeroDivisionError" in err


def test_import_and_help_load_no_torch():
    code = (
        "import sys, workbench, workbench.cli\nworkbench.Config.parse('dtype=fp16')\n"
        "try: workbench.cli.main(['--help'])\nexcept SystemExit: pass\n"
        "assert not {'torch', 'transformers', 'pandas'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "compare" in done.stdout


@slow
def test_capture_follow_and_compare_leak_no_secret(cli, checkpoint, tmp_path, monkeypatch):
    a, b, report = tmp_path / "a.trace", tmp_path / "b", tmp_path / "r.json"
    monkeypatch.setenv("HOME", str(Path(checkpoint).parent))
    secret = f"layers=2,dtype=bf16,env.MY_API_KEY=opensesame123,python={sys.executable}"
    assert (
        cli("capture", checkpoint, "--config", "layers=2", "--prompt", "-a\x1b[2J", "--out", a)[0]
        == 0
    )
    assert cli("capture", checkpoint, "--config", secret, "--follow", a, "--out", b)[0] == 0
    status, out, _ = cli(
        "compare", "--a", a, "--b", b, "--json", report, "--html", tmp_path / "r.html"
    )
    assert status == 0
    assert "\x1b" not in out
    document = json.loads(report.read_text(), parse_constant=pytest.fail)
    assert document["verdict"]["status"] == "agree"
    assert {site["layer"] for site in document["sites"]} == {None, 0, 1}
    assert all(check["ran"] for check in document["checks"] if "replay" in check["name"])
    manifest = zipfile.ZipFile(b).read("manifest.json").decode()
    for text in (manifest, report.read_text(), (tmp_path / "r.html").read_text()):
        assert "opensesame123" not in text
        assert checkpoint not in text


@slow
def test_the_printed_command_repeats_the_run_from_the_cache(cli, checkpoint, capsys):
    result = wb.compare(
        "dtype=fp32", "dtype=fp32", model=checkpoint, prompts=["it's $HOME", IDS[1]]
    )
    assert result.verdict.status == "agree"
    assert result.table.error.max() == 0
    capsys.readouterr()
    status, out, err = cli(*shlex.split(result.command)[1:])
    assert (status, out.strip()) == (0, repr(result))
    assert "starting" not in err


@slow
def test_another_checkpoint_is_judged_against_that_of_a(checkpoint, tmp_path):
    model = variant("llama")
    model.model.layers[2].mlp.up_proj.weight.data[:4] = 0
    copy = f"model={save(model, tmp_path)}"
    verdict = wb.compare("dtype=fp32", copy, model=checkpoint, prompts=IDS).verdict
    assert (verdict.side, verdict.module, verdict.kind) == (
        "b",
        "model.layers.2.mlp.up_proj",
        "weights",
    )


@slow
@pytest.mark.parametrize(
    ("fault", "words"), [("killed in decode", "out of memory"), ("segfault in decode", "SIGSEGV")]
)
def test_a_dead_worker_is_a_verdict_and_keeps_what_ran(checkpoint, fault, words):
    a = wb.capture(base("llama"), prompts=IDS)
    result = wb.compare(a, planted_trace(fault, "dtype=fp32", checkpoint, a))
    assert (result.verdict.status, result.verdict.kind, result.verdict.side) == (
        "failed",
        "runtime",
        "b",
    )
    assert words in result.verdict.summary
    assert result.table.error.max() == 0
    assert result.trace_b.output("").shape == (2, 12, 256)


@slow
@pytest.mark.parametrize(
    ("config", "words"), [("device=cuda:63", "CUDA GPU"), ("python=/bin/false", "status 1")]
)
def test_what_the_machine_cannot_honour_fails_to_load(cli, checkpoint, tmp_path, config, words):
    status, out, _ = cli("capture", checkpoint, "--config", config, "--out", tmp_path / "t")
    assert status == 1
    assert words in out
    assert wb.Trace(tmp_path / "t").manifest.outcome.stage == "load"


@slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(checkpoint, tmp_path, sent):
    (switch := tmp_path / "fault").write_text("hangs in decode")
    (out := tmp_path / "trace").write_text("the old one")
    words = ["capture", checkpoint, "--config", str(with_fault("dtype=fp32", switch)), "--out", out]
    command = subprocess.Popen(
        [sys.executable, "-m", "workbench", *words],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        deadline = time.monotonic() + 300
        while not switch.read_text().startswith("hanging"):
            assert time.monotonic() < deadline and command.poll() is None
            time.sleep(0.1)
        worker = psutil.Process(int(switch.read_text().split()[1]))
        command.send_signal(sent)
        assert command.wait(60) == (130 if sent == signal.SIGINT else -sent)
    finally:
        command.kill()
    while psutil.pid_exists(worker.pid) and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert out.read_text() == "the old one"
    assert sent == signal.SIGKILL or not list(tmp_path.glob("workbench-*"))


@slow
def test_bisect_names_the_setting_that_matters(tmp_path):
    model = variant("llama")
    mlp = model.model.layers[1].mlp
    for linear in (mlp.gate_proj, mlp.up_proj):
        linear.weight.data *= 400
    found = wb.bisect(
        # With one prompt, `batch` is a gap, so the first run in bfloat16 is inconclusive.
        "dtype=bf16",
        "dtype=fp16,attention=eager,batch=1",
        model=save(model, tmp_path),
        prompts=IDS[:1],
    )
    assert found.settings == ("dtype",)
    assert "dtype=float16" in found.summary


@slow
def test_a_reader_that_stops_early_costs_no_file(tmp_path):
    sides = [ROOT / "data" / f"pythia-{dtype}.zip" for dtype in ("fp32", "fp16")]
    words = ["compare", "--a", sides[0], "--b", sides[1], "--json", tmp_path / "r.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-m", "workbench", *words], **pipes) as command:
        command.stdout.close()
    assert command.returncode == 1
    assert json.loads((tmp_path / "r.json").read_text())["verdict"]["status"] == "collapse"
