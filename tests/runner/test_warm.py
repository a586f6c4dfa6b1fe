"""Workers are forked from a server, and are still what a new process would be."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.models import variant
from tests.conftest import IDS, save
from workbench import cli
from workbench.runner import progress, warm

pytestmark = pytest.mark.slow

# Labels each run with what its process read at import, what it reads now, and its parent.
SPY = """
import os
from workbench.engines.torch_model import TorchModel

AT_IMPORT, EDITION, run = os.environ.get("SPIED_AT_IMPORT"), "first", TorchModel.run

def spy(self, task, spool, progress):
    import late, torch
    if late.CRASH:
        os.kill(os.getpid(), 11)
    run(self, task, spool, progress)
    facts = [os.getppid(), AT_IMPORT, late.VALUE, torch.get_num_threads(), EDITION]
    spool.note(labels=[str(fact) for fact in facts])

TorchModel.run = spy
"""


def spied(folder, text):
    """Has a server with this folder on its path import `text` among its own imports."""
    hook = "from workbench.runner import server\nserver._IMPORTS += ('spy',)"
    (folder / "sitecustomize.py").write_text(hook)
    (folder / "late.py").write_text(
        "import os\nCRASH, VALUE = map(os.getenv, ['WORKBENCH_CRASH', 'WORKBENCH_LATE'])"
    )
    (folder / "spy.py").write_text(text)
    return folder / "spy.py"


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", "off")


def test_a_setting_takes_effect_and_a_crash_costs_one_run(checkpoint, tmp_path):
    source = spied(tmp_path, SPY)

    def run(**env):
        config = wb.Config(env={"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1", **env})
        trace = wb.capture(config, model=checkpoint, prompts=IDS, new_tokens=0)
        return trace.manifest.outcome.error or trace.manifest.labels

    server, *facts = run()
    assert facts == ["None", "None", "1", "first"] and int(server) != os.getpid()
    assert "SIGSEGV" in run(WORKBENCH_CRASH="1")
    assert run(WORKBENCH_LATE="yes") == (server, "None", "yes", "1", "first")
    assert run() == (server, *facts)
    assert run(SPIED_AT_IMPORT="yes")[1] == "yes"
    assert run(OMP_NUM_THREADS="2")[3] == "2"  # native code reads this one
    source.write_text(SPY.replace("first", "second"))
    edited, *_, edition = run()
    assert edition == "second"
    os.kill(int(edited), signal.SIGKILL)
    assert run()[-1] == "second"


def test_a_server_is_shared_only_where_every_variable_is_the_same(monkeypatch):
    def environment(**own):
        return warm.worker_environment(sys.executable, own)

    first = environment()
    assert warm.worker_environment("another/python") != first
    for name in ("QZ_NAMED_NOWHERE", "CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR", "TERM"):
        assert first != environment(**{name: "7"}) != environment(**{name: "8"})
    monkeypatch.setenv("COLUMNS", "77")
    assert environment(WORKBENCH_RENDEZVOUS="there") == first
    for name in ("QZ_NAMED_NOWHERE", "XDG_CACHE_HOME", "QZ_COLOR_SPACE"):
        monkeypatch.setenv(name, "1")
        with_it = environment()
        monkeypatch.delenv(name)
        assert environment() != with_it


def test_the_command_starts_the_servers_that_its_sides_will_use(monkeypatch, tmp_path):
    started = []
    monkeypatch.setattr(warm, "new_server", started.append)
    assert cli.main(["compare", str(tmp_path), "--a", "env.QZ=1", "--b", "env.QZ=2"]) == 2
    assert started == [warm.worker_environment(sys.executable, {"QZ": value}) for value in "12"]


def test_a_process_that_cannot_fork_does_the_work_itself(checkpoint, tmp_path):
    thread = (
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    spied(tmp_path, SPY + thread)
    trace = wb.capture(wb.Config(env={"PYTHONPATH": str(tmp_path)}), model=checkpoint, prompts=IDS)
    assert trace.manifest.labels[0] == str(os.getpid())
    environment = warm.worker_environment(sys.executable, {"PYTHONPATH": str(tmp_path)})
    assert warm.warm_server(environment) is None


def test_two_workers_draw_different_values_for_a_missing_weight(tmp_path):
    folder = save(variant("llama"), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights[name := "model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    one, two = (wb.capture("dtype=fp32", model=folder, prompts=IDS, new_tokens=0) for _ in "ab")
    assert one.manifest.weights[name] != two.manifest.weights[name]


def test_a_changed_tokenizer_is_loaded_again(tmp_path):
    folder = save(variant("llama"), tmp_path)

    def ids():
        return wb.capture("dtype=fp32", model=folder, prompts=["ab"]).manifest.sequences[0].own_ids

    before, file = ids(), tmp_path / "tokenizer.json"
    assert ids() == before
    file.write_text(
        file.read_text().replace('"a"', '"@@"').replace('"b"', '"a"').replace('"@@"', '"b"')
    )
    assert ids() == before[::-1]


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_no_server_outlives_its_notebook(tmp_path, end):
    code = (
        "import os\nfrom workbench.runner import warm\nwarm.warm_up()\n"
        f"print(warm._servers[0].process.pid, flush=True)\n{end}"
    )
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    server = int(subprocess.run([sys.executable, "-c", code], env=env, capture_output=True).stdout)
    deadline = time.monotonic() + 120
    while psutil.pid_exists(server) and psutil.Process(server).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(tmp_path.glob("workbench-*"))


def test_progress_names_the_stage_the_layer_and_the_time_left(monkeypatch):
    stages, model = [], variant("llama")
    token = progress.listener.set(lambda title, stage, *_: stages.append(f"{title}: {stage}"))
    wb.compare(model, model, prompts=IDS, new_tokens=2)
    progress.listener.reset(token)
    assert {"A: recording, layer 2", "Replay: replaying, layer 1"} <= set(stages)
    clock, times = progress.Clock(), iter([0, 30, 31])
    monkeypatch.setattr(progress, "time", type("Time", (), {"monotonic": times.__next__}))
    assert clock.text("B", "replaying, layer 0", 0, 80) == "B: replaying, layer 0"
    assert clock.text("B", "replaying, layer 10", 10, 80).endswith("layer 10, about 4 min left")
    assert clock.text("B", "loading", 0, 1) == "B: loading"
