"""The accuracy benchmark: `python -m benchmarks.accuracy [--sample N] [--only TEXT]`.

It prints the tables of docs/accuracy.md, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import workbench as wb
from benchmarks.baselines import RULES, first_flagged
from benchmarks.cases import NEW_TOKENS, Built, Case, fault_cases, healthy_cases, is_explained
from benchmarks.engine_cases import engine_cases
from benchmarks.format_cases import NAMES, file_off, format_cases, kernel_off, smallest_scale_error
from benchmarks.formats import uncompiled
from benchmarks.kinds import GAP, kind_cases
from benchmarks.margins import Ratios, measured_in_full, ratios_of
from benchmarks.models import prompts, variant
from benchmarks.parts import Parts, change_output
from workbench.base.text import percent
from workbench.metrics.tolerances import MARGIN
from workbench.runner.progress import listener

TARGET = 0.99  # of the faults whose module can be proved
WORKBENCH = "workbench"
TWO_STEPS = "workbench, fingerprints first"
_LADDER = (0.05, 0.03, 0.02, 0.01, 0.005, 0.003, 0.002, 0.001, 1e-4, 1e-5, 5e-6, 3e-6, 1e-6)


@dataclass(frozen=True)
class Score:
    name: str
    model: str
    held_out: bool
    healthy: bool
    right: dict[str, bool]  # per method: the exact module of a fault, or silence on a healthy pair
    status: str
    locatable: bool  # a fault whose module can be proved
    right_kind: bool
    right_explanation: bool | None
    ratio: float  # error over expected rounding error: the culprit's, or a healthy pair's largest
    kl: float
    summary: str


def all_cases(seed: int) -> list[Case]:
    return [
        *fault_cases(seed),
        *healthy_cases(seed),
        *kind_cases(),
        *format_cases(),
        *engine_cases(),
    ]


def two_steps(built: Built) -> tuple[str, str | None]:
    """Fingerprints first. Then, if they point somewhere, a full capture of only those layers."""
    options = {"new_tokens": NEW_TOKENS, **built.options}
    first = wb.compare(built.a, built.b, level="fingerprint", **options)
    layers = first._comparison.evidence.closer_look
    second = wb.compare(built.a, built.b, only_layers=layers, **options) if layers else first
    # An alarm at either step counts against a healthy pair.
    alarmed = [r for r in (second, first) if r.verdict.status in ("collapse", "diverge")]
    verdict = (alarmed or [second])[0].verdict
    return verdict.status, verdict.module


def score(case: Case, with_two_steps: bool = True) -> Score:
    built = case.build()
    with (
        uncompiled() if case.name.startswith("format/") else nullcontext(),
        nullcontext(Ratios()) if case.kind else measured_in_full() as in_full,
    ):
        result = wb.compare(built.a, built.b, **{"new_tokens": NEW_TOKENS, **built.options})
    verdict, ratios = result.verdict, ratios_of(result, in_full)
    named = {} if case.logic else first_flagged(result.trace_a, result.trace_b)
    if case.kind is None:
        right = {WORKBENCH: verdict.status == "agree"} | {r: named[r] is None for r in named}
        ratio = max(ratios.values(), default=0.0)
    elif case.kind == GAP:
        right, ratio = {WORKBENCH: verdict.status != "agree"}, float("nan")
    else:
        found = verdict.status in ("collapse", "diverge") and verdict.side == "b"
        right = {WORKBENCH: found and verdict.module == built.culprit}
        right |= {rule: named[rule] is not None and named[rule] == built.culprit for rule in named}
        ratio = ratios.get(("b", str(built.culprit)), 0.0)
        if right[WORKBENCH] and (ratio <= MARGIN or result.findings[0].birth):
            ratio = float("nan")  # it was proved by a NaN, a weight or a repeat
    if with_two_steps and not case.logic and not isinstance(built.a, wb.Trace):
        status, module = two_steps(built)
        alarmed = status in ("collapse", "diverge")
        right[TWO_STEPS] = alarmed and module == built.culprit if case.kind else not alarmed
    return Score(
        name=case.name,
        model=case.model,
        held_out=case.held_out,
        healthy=case.kind is None,
        right=right,
        status=verdict.status,
        locatable=case.kind not in (None, GAP),
        right_kind=case.kind in (verdict.kind, GAP),
        right_explanation=is_explained(result, case.pattern) if case.pattern else None,
        ratio=ratio,
        kl=result.harm.kl_worst if result.harm else float("nan"),
        summary=f"{verdict.status}, {verdict.kind}: {verdict.summary}",
    )


def smallest_caught(dtype: str) -> float | None:
    """The smallest constant error of one SmolLM2 linear that is named, by bisecting the ladder."""
    a, ask = variant("smollm2", dtype), {"prompts": prompts("smollm2")[:1], "new_tokens": 0}
    low, high = -1, len(_LADDER)
    while high - low > 1:
        middle, b = (low + high) // 2, variant("smollm2", dtype)
        parts = Parts(b, 14)
        change_output(parts["down"], lambda y, step=middle: y * (1 + _LADDER[step]))  # type: ignore[misc]
        b.workbench_labels = ["planted fault: a small constant factor"]
        caught = wb.compare(a, b, **ask).verdict.module == parts.culprit
        low, high = (middle, high) if caught else (low, middle)
    return _LADDER[low] if low >= 0 else None


def _share(flags: Iterable[bool | None]) -> str:
    known = [flag for flag in flags if flag is not None]
    return f"{sum(known)} of {len(known)}"


def counts(scores: list[Score]) -> dict[str, list[bool]]:
    """The three ways to be wrong. The target for each is none."""
    faults, healthy = ([s.status for s in scores if s.healthy == flag] for flag in (False, True))
    return {
        "Wrong `agree`": [status == "agree" for status in faults],
        "False alarms": [status not in ("agree", "inconclusive") for status in healthy],
        "`inconclusive` on healthy pairs": [status == "inconclusive" for status in healthy],
    }


def tables(scores: list[Score]) -> str:
    parts = {"held out": True, "fit": False}
    groups = {p: [s for s in scores if s.held_out == held] for p, held in parts.items()}
    heads = [f"{what}, {part}" for part in parts for what in ("Exact module", "False alarms")]
    lines = [f"| {' | '.join(counts(scores))} |", "|---|---|---|"]
    lines += [f"| {' | '.join(map(_share, counts(scores).values()))} |", ""]
    lines += [f"| Method | {' | '.join(heads)} |", "|---|---|---|---|---|"]
    for method in dict.fromkeys(method for s in scores for method in s.right):
        cells = []
        for group in groups.values():
            tried = [s for s in group if method in s.right]
            cells.append(_share(s.right[method] for s in tried if s.locatable))
            cells.append(_share(not s.right[method] for s in tried if s.healthy))
        lines.append(f"| {method} | {' | '.join(cells)} |")
    lines += [
        "",
        "| Part | Right kind | Right explanation | Highest healthy ratio | Lowest faulty ratio "
        "| Highest healthy KL, lossless |",
        "|---|---|---|---|---|---|",
    ]
    for part, group in groups.items():
        faults, healthy = [s for s in group if s.locatable], [s for s in group if s.healthy]
        ratios = [s.ratio for s in faults if not math.isnan(s.ratio)]
        cells = [
            _share(s.right_kind for s in faults),
            _share(s.right_explanation for s in faults),
            f"{max((s.ratio for s in healthy), default=0):.2f}",
            f"{min(ratios, default=0):.1f}",
            f"{max((s.kl for s in healthy if 'fp8' not in s.name), default=0):.3f}",
        ]
        lines.append(f"| {part} | {' | '.join(cells)} |")
    return "\n".join(lines)


def meets_targets(scores: list[Score]) -> bool:
    exact = [s.right[WORKBENCH] for s in scores if s.locatable]
    if any(map(any, counts(scores).values())) or sum(exact) < TARGET * len(exact):
        return False
    return all(ok for s in scores if s.healthy for m, ok in s.right.items() if m not in RULES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, help="run this many cases, chosen by the seed")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--light", action="store_true", help="leave out trained models and workers")
    parser.add_argument("--heavy", action="store_true", help="run only those")
    parser.add_argument("--out", type=Path, default=Path("out/accuracy.jsonl"))
    args = parser.parse_args()
    listener.set(lambda *progress: None)
    cases = [
        c for c in all_cases(args.seed) if args.only in c.name and not (args.light and c.heavy)
    ]
    cases = [case for case in cases if case.heavy or not args.heavy]
    if args.sample:
        cases = random.Random(args.seed).sample(cases, args.sample)
    scores = []
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", buffering=1) as log:
        for case in cases:
            start, result = time.monotonic(), score(case)
            scores.append(result)
            log.write(json.dumps(asdict(result)) + "\n")
            exact = result.right_kind and result.right_explanation is not False
            mark = "MISS" if not result.right[WORKBENCH] else "ok  " if exact else "kind"
            detail = "" if mark == "ok  " else f"\n       {result.summary}"
            print(f"{mark} {case.name} ({time.monotonic() - start:.0f} s){detail}", flush=True)
    print(f"\n{tables(scores)}\n")
    if not (args.sample or args.only or args.light or args.heavy):
        for dtype in ("float32", "float16", "bfloat16"):
            print(f"Smallest fault caught in {dtype}: {smallest_caught(dtype)}", flush=True)
    if args.only == "format/" or not (args.sample or args.only or args.light or args.heavy):
        print("\n| Smallest scale error caught | In the kernel | In the file |\n|---|---|---|")
        for name in NAMES:
            errors = (smallest_scale_error(name, plant) for plant in (kernel_off, file_off))
            cells = (percent(error) if error else "none" for error in errors)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return 0 if meets_targets(scores) else 1


if __name__ == "__main__":
    sys.exit(main())
