"""`make gpu-check`: run the CUDA paths on small generated models, offline, and keep the traces."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import workbench as wb
from benchmarks.gpu_cases import PROMPTS, SHAPE, Case, gpu_cases
from benchmarks.peers import peers
from benchmarks.timing import bare, row
from benchmarks.tiny import tiny_model
from workbench.base.errors import one_line
from workbench.recorder.environment import describe_environment

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


class Row(NamedTuple):
    outcome: str
    verdict: str = ""
    divergence: str = ""
    remark: str = ""


def judged(case: Case, result: wb.Result) -> Row:
    verdict = result.verdict
    remarks = [c.detail for c in result.checks if "replay" in c.name and not c.ran]
    remarks += [c.detail for c in result.checks if c.detail.startswith("cpu, since")]
    if case.culprit:
        right = (verdict.side, verdict.module) == ("b", case.culprit)
        right &= verdict.status in ("diverge", "collapse")
    else:
        right = verdict.status == "agree" and not remarks
    if verdict.status != "agree":
        remarks.insert(0, verdict.summary)
    kernels = (trace.manifest.effective.get("kernel") for trace in (result.trace_a, result.trace_b))
    remarks += filter(None, kernels)
    largest = f"{result.table.error.max():.2g}" if len(result.table) else ""
    return Row(PASSED if right else FAILED, verdict.status, largest, "; ".join(remarks))


def _compare(case: Case, cards: int, out: Path) -> Row:
    if obstacle := case.obstacle(cards):
        return Row(NOT_RUN, remark=obstacle)
    with tempfile.TemporaryDirectory() as folder:
        result = case.run(Path(folder))
        result.trace_a.save(out / f"{case.name}-a.zip")
        result.trace_b.save(out / f"{case.name}-b.zip")
        result.to_html(out / f"{case.name}.html")
        return judged(case, result)


def _synchronisations(model: Any, level: str) -> int:
    """How often a capture of three decode steps makes the host wait for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            wb.capture(model, prompts=PROMPTS, new_tokens=4, level=level)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    in_hooks = ("recorder", "trace")
    return sum(
        Path(w.filename).parent.name in in_hooks for w in caught if "synchroniz" in str(w.message)
    )


def _hook_cost(device: str) -> Row:
    model = tiny_model("llama", num_hidden_layers=12, **SHAPE).to(device)
    ids, steps = PROMPTS[1], 32 if device == "cuda" else 4
    capture = partial(wb.capture, model, prompts=[ids], new_tokens=steps)
    works = {level: partial(capture, level=level) for level in ("fingerprint", "full")}
    costs = []
    for name, work in {**works, **peers(model, ids, steps)}.items():
        work()
        cells = row(name, partial(bare, model, ids, steps), work, 3).strip("| ").split(" | ")
        costs.append(" ".join(cells[:2]))
    remark = f"Times {steps} bare decode steps: {'; '.join(costs)}."
    if device != "cuda":
        return Row(PASSED, remark=remark)
    for level in works:  # the first run sends the projections to the GPU
        _synchronisations(model, level)
    counts = {level: _synchronisations(model, level) for level in works}
    outcome = FAILED if any(counts.values()) else PASSED
    return Row(outcome, remark=f"{remark} Synchronisations inside hooks: {counts}")


def _checks(cards: int, out: Path) -> dict[str, Callable[[], Row]]:
    device = "cuda" if cards else "cpu"
    pairs = {case.name: partial(_compare, case, cards, out) for case in gpu_cases(device)}
    return {**pairs, "hooks": partial(_hook_cost, device)}


def run(checks: dict[str, Callable[[], Row]]) -> int:
    """Prints a row for each. The exit status is 2 if none could run."""
    print("| Case | Outcome | Verdict | Largest divergence | |\n|---|---|---|---|---|", flush=True)
    counts: Counter[str] = Counter()
    for name, check in checks.items():
        try:
            found = check()
        except Exception as error:
            traceback.print_exc()
            found = Row(FAILED, remark=one_line(error, 300))
        counts[found.outcome] += 1
        print("|", " | ".join([name, *found]), "|", flush=True)
    print(f"\n{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} not run.")
    return 1 if counts[FAILED] else 0 if counts[PASSED] else 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names, or patterns such as 'vllm-*'")
    parser.add_argument("--list", action="store_true", help="print the names, and run nothing")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with its own kernels")
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", GPTQMODEL_OFFLINE="1", WORKBENCH_CACHE="off")
    cards = 0 if args.rehearse else torch.cuda.device_count()
    known, chosen = _checks(cards, args.out), {}
    for pattern in args.cases or ["*"]:
        matches = {name: check for name, check in known.items() if fnmatch(name, pattern)}
        if not matches:
            parser.error(f"no case is named {pattern!r}. --list prints the names.")
        chosen |= matches
    if args.list:
        print(*chosen, sep="\n")
        return 0
    if not (cards or args.rehearse):
        print(
            f"torch {torch.__version__} sees no CUDA GPU, so nothing was checked.", file=sys.stderr
        )
        return 2
    args.out.mkdir(parents=True, exist_ok=True)
    if args.rehearse:
        print("A rehearsal: all of this runs on the CPU, whatever a case is called.")
    print(describe_environment(bool(cards)), f"\nTraces and reports go to {args.out}.\n")
    return run(chosen)


if __name__ == "__main__":
    sys.exit(main())
