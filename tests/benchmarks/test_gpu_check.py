import subprocess
import sys

import pytest

import workbench as wb
from benchmarks import gpu_check
from benchmarks.gpu_cases import Case, gpu_cases
from benchmarks.models import base, prompts
from tests.conftest import ROOT


@pytest.mark.slow
def test_the_gpu_check_runs_as_a_rehearsal_on_the_cpu(tmp_path):
    cases = ["deepseek_v3", "planted-exp*", "one-card-spread", "hooks"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path]
    done = subprocess.run([*command, *cases], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| deepseek_v3 | passed | agree |" in done.stdout
    assert "sent to expert 3 are wrong" in done.stdout
    assert "3 passed, 0 failed, 1 not run." in done.stdout
    assert len(list(tmp_path.glob("*.zip"))) == 4


def test_an_exception_ends_one_case_and_nothing_run_is_no_success(capsys):
    checks = {"first": lambda: 1 / 0, "second": lambda: gpu_check.Row(gpu_check.PASSED)}
    assert gpu_check.run(checks) == 1
    printed = capsys.readouterr().out
    assert "| first | FAILED |" in printed and "| second | passed |" in printed
    assert gpu_check.run({"only": lambda: gpu_check.Row(gpu_check.NOT_RUN)}) == 2


def test_a_planted_fault_that_agrees_fails_its_case():
    result = wb.compare(base("llama"), base("llama"), prompts=prompts("llama"), new_tokens=0)
    assert gpu_check.judged(Case("healthy", None), result).outcome == gpu_check.PASSED
    assert gpu_check.judged(Case("planted", None, "lm_head"), result).outcome == gpu_check.FAILED


def test_a_case_says_what_it_lacks():
    cases = {case.name: case for case in gpu_cases("cuda")}
    assert cases["vllm-expert-parallel"].obstacle(cards=1) == "it needs 2 GPUs"
    assert cases["tp1-tp2"].obstacle(cards=2) is None
    assert Case("any", None, needs=("no_such",)).obstacle(cards=1) == "no_such is not installed"
