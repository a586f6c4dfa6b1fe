import os
import shutil
import stat
import weakref
from pathlib import Path

import pytest
import torch

import workbench as wb
from benchmarks.models import base
from tests.conftest import IDS, byte_tokenizer
from workbench.engines.task import Task
from workbench.runner import cache, progress
from workbench.runner.sides import read_sides

TASK = Task(IDS, 2)


def side_of(config, tokenizer=None):
    return read_sides([config], tokenizer=tokenizer)[0]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def side(checkpoint, tmp_path):
    return side_of(wb.Config(model=str(shutil.copytree(checkpoint, tmp_path / "model"))))


@pytest.fixture(scope="module")
def trace():
    return wb.capture(base("llama"), prompts=IDS, new_tokens=2)


@pytest.fixture
def runs(side, trace):
    """Whether asking for a task runs the model. A ready trace stands in for the worker's."""

    def ask(task=TASK, side=side, run=lambda: trace):
        calls = []
        cache.cached(side, task, None, lambda: calls.append(1) or run())
        return bool(calls)

    return ask


def entries():
    return sorted(cache.folder().glob("*"))


@pytest.mark.slow
def test_a_second_capture_starts_no_worker_and_repeats_the_same_way(side, tmp_path):
    options = {"model": side.config.model, "prompts": IDS, "new_tokens": 2}
    first = wb.capture("dtype=bf16", **options)
    token = progress.listener.set(lambda *state: pytest.fail(f"the model ran: {state}"))
    try:
        second = wb.capture("dtype=bf16", **options)
        saved = wb.capture("dtype=bf16", out=tmp_path / "saved", **options)
    finally:
        progress.listener.reset(token)
    assert saved.path == tmp_path / "saved" and not saved.temporary
    commands = [wb.compare(t, t, replay=False).command for t in (first, second)]
    assert commands[0] == commands[1]
    del first
    assert cache.clear() == 1
    assert torch.equal(second.output("model.norm", 1), saved.output("model.norm", 1))


def test_everything_that_affects_a_trace_changes_its_key(side, tmp_path, monkeypatch):
    keys = [cache.key(side, TASK)]
    assert cache.key(side, TASK) == keys[0]
    keys.append(cache.key(side_of(side.config.replace(dtype="fp16")), TASK))
    keys.append(cache.key(side, Task(IDS, 3)))
    keys.append(cache.key(side_of(side.config, tokenizer=byte_tokenizer()), TASK))
    monkeypatch.setenv("SOME_KERNEL_SWITCH", "1")
    keys.append(cache.key(side, TASK))
    (tmp_path / "patches").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "patches"))
    keys.append(cache.key(side, TASK))
    (tmp_path / "patches" / "sitecustomize.py").write_text("pass")
    keys.append(cache.key(side, TASK))
    weights = Path(side.config.model) / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    keys.append(cache.key(side, TASK))
    assert None not in keys and len(set(keys)) == len(keys)


def test_another_interpreters_packages_count(side, tmp_path):
    python, packages = tmp_path / "env/bin/python", tmp_path / "env/lib/python3.12/site-packages"
    python.parent.mkdir(parents=True)
    python.touch(0o700)
    other = side_of(side.config.replace(python=str(python)))
    assert cache.key(other, TASK) is None
    for name in ("torch", "vllm"):
        (packages / name).mkdir(parents=True)
    keys = [cache.key(other, TASK)]
    (packages / "triton-3.0.dist-info").mkdir()
    keys.append(cache.key(other, TASK))
    (packages / "vllm" / "patched.py").touch()
    keys.append(cache.key(other, TASK))
    assert None not in keys and len(set(keys)) == 3


def test_a_model_that_the_run_downloads_is_found_the_next_time(side, trace, runs):
    folder = Path(side.config.model)
    (folder / "model.safetensors").rename(folder.parent / "on_the_hub")

    def download():
        (folder.parent / "on_the_hub").rename(folder / "model.safetensors")
        return trace

    assert runs(run=download) and not runs()


def test_a_checkpoint_that_changes_during_the_run_is_not_cached(side, trace, runs):
    def change():
        (Path(side.config.model) / "generation_config.json").write_text("{}")
        return trace

    assert runs(run=change) and runs()


def test_failures_repeats_and_live_modules_are_never_kept(side, runs):
    class Crashing(torch.nn.Module):
        def forward(self, input_ids):
            raise RuntimeError("boom")

    failed = wb.capture(Crashing(), prompts=IDS[:1], new_tokens=0)
    assert failed.failed
    runs(run=lambda: failed)
    runs(Task(IDS, 2, repeats=2))
    runs(side=side_of(side.config, base("llama")))
    assert entries() == []


@pytest.mark.parametrize("damage", [lambda b: b[:99], lambda b: b[:-9000] + b"xy" + b[-8998:]])
def test_a_damaged_entry_is_a_miss_and_is_mended(runs, damage):
    runs()
    entries()[0].write_bytes(damage(entries()[0].read_bytes()))
    assert runs() and not runs()


def test_a_hit_reuses_the_opened_trace_until_its_entry_goes(side, trace, runs):
    def hit():
        return cache.cached(side, TASK, None, lambda: pytest.fail("the model ran"))

    runs()
    first = weakref.ref(hit())
    assert hit() is first()
    entries()[0].unlink()
    assert runs() and hit() is not first()
    latest = weakref.ref(hit())
    cache.clear()
    assert first() is None and latest() is None  # an open file would keep its disk space


def test_the_least_recently_used_entry_goes_first(runs, trace, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_GIB", str(2.5 * trace.path.stat().st_size / 2**30))
    one, two, three = (Task(IDS, n) for n in (1, 2, 3))
    assert [runs(task) for task in (one, two, one, three)] == [True, True, False, True]
    assert [runs(task) for task in (one, three, two)] == [False, False, True]


def test_entries_are_private_and_clear_takes_nothing_else(runs):
    runs()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache.folder(), *entries())] == [0o700, 0o600]
    total, listed = cache.describe().splitlines()
    assert "1 trace," in total
    assert listed.endswith("; full; 15 prompt tokens")
    (cache.folder() / "mine.zip").touch()
    assert cache.clear() == 1
    assert [path.name for path in entries()] == ["mine.zip"]


def test_it_can_be_off_or_unwritable(runs, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    assert runs() and runs()
    monkeypatch.setenv("WORKBENCH_CACHE", "off")
    assert runs() and runs()
    assert "off" in cache.describe() and cache.clear() == 0


def test_a_bad_limit_is_a_usage_error(runs, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_GIB", "lots")
    with pytest.raises(wb.UsageError, match="WORKBENCH_CACHE_GIB"):
        runs()


def test_an_edit_to_the_tokenizer_that_an_argument_names_changes_the_key(side, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "words")
    named = side_of(side.config.replace(args={"tokenizer": str(tmp_path / "words")}))
    before = cache.key(named, TASK)
    with (tmp_path / "words" / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert before not in (None, cache.key(named, TASK))
