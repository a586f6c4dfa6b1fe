import runpy
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import workbench as wb
from benchmarks.models import base, prompts, variant
from tests.conftest import planted

pytestmark = pytest.mark.slow


def outcomes(folder, capsys):
    """The script's status, and its word on the reference, the side's weights and the trace."""
    capsys.readouterr()
    status = runpy.run_path(str(folder / "reproduce.py"))["main"]()
    return status, [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:]]


@pytest.mark.parametrize(
    ("fault", "family", "dtype", "with_its_weights"),
    [
        ("scrambled_weight", "llama", "bfloat16", "MISMATCH"),
        ("norm_left_unloaded", "llama", "float32", "MISMATCH"),
        ("doubled_output", "gpt_bigcode", "float32", "ok"),
        ("wrong_in_decode_only", "llama", "float32", "ok"),
        ("attention_scale_wrong", "llama", "float32", "ok"),
        ("rope_positions_offset", "llama", "float32", "ok"),
        ("overflow_inside_a_kernel", "llama", "float16", "ok"),
        ("two_experts_swapped", "mixtral", "float32", "MISMATCH"),
    ],
)
def test_the_script_shows_the_mismatch(tmp_path, capsys, fault, family, dtype, with_its_weights):
    result, _ = planted(fault, family, dtype)
    folder = result.to_reproducer(tmp_path / "case")
    assert outcomes(folder, capsys) == (1, ["ok", with_its_weights, "MISMATCH"])


def test_the_script_runs_alone_on_one_layers_weights(tmp_path):
    result, culprit = planted("scrambled_weight")
    folder = result.to_reproducer(tmp_path)
    assert list(load_file(folder / "weights.safetensors")) == ["weight"]
    assert "workbench" not in (folder / "reproduce.py").read_text()
    ran = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert ran.returncode == 1
    assert culprit in ran.stdout and "MISMATCH" in ran.stdout


def test_an_earlier_reproducers_weights_do_not_linger(tmp_path, capsys):
    planted("scrambled_weight")[0].to_reproducer(tmp_path)
    planted("five_percent_off")[0].to_reproducer(tmp_path)
    assert outcomes(tmp_path, capsys) == (1, ["ok", "ok", "MISMATCH"])


def test_it_says_why_it_cannot_be_made(tmp_path):
    healthy = wb.compare(base("llama"), variant("llama"), prompts=prompts("llama"), new_tokens=1)
    refused = {
        "no module": healthy,
        "replay": planted("nan_in_a_weight", replay=False)[0],
        "KV cache": planted("cache_read_one_slot_late")[0],
    }
    for reason, result in refused.items():
        with pytest.raises(wb.UsageError, match=reason):
            result.to_reproducer(tmp_path / "case")
    assert not (tmp_path / "case").exists()
