"""The audit of a large checkpoint: `python -m benchmarks.large`. A new process for each figure."""

from __future__ import annotations

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

import torch

import workbench as wb
from benchmarks.generated import (
    LLAMA_70B,
    PROMPT_TOKENS,
    lazy_model,
    record_decoding,
    write_random_gptq,
)
from benchmarks.processes import in_a_process
from benchmarks.timing import seconds
from workbench.checkpoint.lazy import is_linear

_STEPS = [16, 160]


def prepare(folder: str, layers: int, device: str) -> None:
    write_random_gptq(Path(folder), layers, LLAMA_70B)
    record_decoding(Path(folder), _STEPS, device)


def multiply(folder: str, rows: int, device: str) -> float:
    """Dequantise each weight once, a tile at a time, and multiply as many rows by it."""
    linears = [m for m in lazy_model(Path(folder), device).model.modules() if is_linear(m)]
    torch.ones(8, 8, device=device).matrix_power(2)

    def work() -> None:
        for linear in linears:
            linear(torch.randn(rows, linear.in_features, device=device)).sum().item()

    return seconds(work)


def audit(folder: str, steps: int, device: str) -> float:
    import_module("workbench.api")  # neither figure counts its imports

    def work() -> None:
        result = wb.audit(Path(folder) / f"{steps}.zip", replay_device=device)
        if result.verdict.status != "agree" or not result.table.added_b.notna().all():
            raise RuntimeError(f"The replay did not judge every site: {result}")

    return seconds(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_a_process(prepare, folder, args.layers, args.device)
        rows = PROMPT_TOKENS + _STEPS[0] - 1
        unit, _ = in_a_process(multiply, folder, rows, args.device)
        print(f"| Dequantise once, and multiply {rows} rows | {unit:.1f} s | 1 | |", flush=True)
        both, _ = in_a_process(multiply, folder, 2 * rows, args.device)
        cells = f"{both:.1f} s | {both / unit:.2f} |"
        print(f"| The same for an audit's two runs, {2 * rows} rows | {cells} |", flush=True)
        for steps in _STEPS:
            took, peak = in_a_process(audit, folder, steps, args.device)
            cells = f"{took:.1f} s | {took / unit:.2f} | {peak:,} MiB"
            print(f"| Audit, {steps} decode steps | {cells} |", flush=True)


if __name__ == "__main__":
    main()
