"""The command, when its text cannot be written."""

import errno
import os
import subprocess
import sys

import pytest

import workbench as wb

# The real command, around a check that needs no torch.
COMMAND = """
import pathlib, sys, types, workbench as wb, workbench.cli
save = lambda path: pathlib.Path(path).write_text("saved")
def check(*_):
    print("a stage", file=sys.stderr, flush=True)
    return types.SimpleNamespace(ok=True, to_json=save)
wb.check = check
sys.exit(workbench.cli.run())
"""
pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def run(*words, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.run([sys.executable, "-c", COMMAND, *words], text=True, **streams)


@pytest.mark.parametrize(
    ("streams", "status"), [(["stdout"], 2), (["stderr"], 0), (["stdout", "stderr"], 2)]
)
def test_a_full_disk_is_no_bug_and_costs_no_report(tmp_path, streams, status):
    with open("/dev/full", "w") as full:
        done = run("check", "m", "--json", tmp_path / "r.json", **dict.fromkeys(streams, full))
    assert done.returncode == status
    assert (tmp_path / "r.json").read_text() == "saved"
    assert done.stderr is None or os.strerror(errno.ENOSPC) in done.stderr


def test_help_on_a_full_disk():
    with open("/dev/full", "w") as full:
        assert run("--help", stdout=full).returncode == 2


def test_a_closed_pipe_costs_only_the_text(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = run("check", "m", "--json", tmp_path / "r.json", stdout=writer, stderr=writer)
    os.close(writer)
    assert (done.returncode, (tmp_path / "r.json").read_text()) == (0, "saved")


@pytest.mark.parametrize(("number", "status"), [(errno.ENOSPC, 2), (errno.EBADF, 3)])
def test_a_full_disk_anywhere_else_is_no_bug_either(cli, monkeypatch, number, status):
    def check(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(wb, "check", check)
    assert cli("check", "m")[0] == status
