"""The memory benchmark: `python -m benchmarks.memory`. Each figure is one process's peak RSS."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch

import workbench as wb
from benchmarks.formats import write_any
from benchmarks.generated import lazy_model
from benchmarks.kinds import twin
from benchmarks.models import base
from benchmarks.processes import in_a_process
from benchmarks.timing import bare
from benchmarks.tiny import tiny_model

_TOKENS = 2048
_FORMATS = ("dense", "awq", "fp8-block", "ct-w4a16", "modelopt-nvfp4")


def _ids() -> list[int]:
    return [100 + 37 * n % 9000 for n in range(_TOKENS)]


def bare_pass() -> None:
    bare(base("smollm2"), _ids())


def capture(out: str) -> None:
    wb.capture(base("smollm2"), prompts=[_ids()], new_tokens=0, level="full", out=out)


def replay(trace: str) -> None:
    wb.assert_agree(trace, trace)


def write_and_record(folder: str, name: str) -> None:
    """A stand-in: two random layers of Llama 8B's width, run by the workbench's own reader."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
    model = twin(tiny_model("llama", **shape), torch.bfloat16)
    if name == "dense":
        model.save_pretrained(folder)
    else:
        write_any(model, Path(folder), name)
    side = model if name == "dense" else lazy_model(Path(folder)).model
    side.name_or_path = folder
    wb.capture(side, prompts=[list(range(3, 35))], new_tokens=0, out=f"{folder}/trace.zip")


def fingerprint_bytes(ranks: int) -> int:
    """A fingerprint's size does not depend on the width, so a narrow model of 80 layers serves."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_model("llama", num_hidden_layers=80).save_pretrained(folder)
        ask = {"model": folder, "prompts": [[n % 250 for n in range(256)]], "level": "fingerprint"}
        trace = wb.capture(f"tp={ranks},device=cpu", **ask)
    if trace.failed:
        raise RuntimeError(trace.manifest.outcome.error)
    return trace.path.stat().st_size


def main() -> None:
    os.environ["WORKBENCH_CACHE"] = "off"
    for name in _FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            in_a_process(write_and_record, folder, name)
            peak = in_a_process(replay, f"{folder}/trace.zip")[1]
        print(f"| Replay of 32 tokens at width 4,096, {name} | {peak:,} MiB |", flush=True)
    for ranks in (1, 2):
        size = fingerprint_bytes(ranks) / 1e6
        print(f"| Fingerprint, 80 layers, 256 tokens, tp={ranks} | {size:.1f} MB |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        trace = f"{folder}/trace.zip"
        for work in ((bare_pass,), (capture, trace), (replay, trace)):
            print(
                f"| {work[0].__name__}, {_TOKENS} tokens | {in_a_process(*work)[1]:,} MiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
