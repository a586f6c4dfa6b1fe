"""The benchmark of real bugs: `python -m benchmarks.releases.score [--only TEXT] [--keep FOLDER]`.

It prints the tables of docs/accuracy.md. Each case is an audit of an old release's own trace.
"""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import workbench as wb
from benchmarks.baselines import FIXED, RULES, first_flagged, first_past_one_tolerance
from benchmarks.releases.bugs import BUGS, HEALTHY, Bug
from benchmarks.releases.runs import SAME_LOGITS, Run, distance, perform
from workbench.runner.progress import listener
from workbench.trace.schema import is_within

WORKBENCH = "The workbench"


@dataclass(frozen=True)
class Score:
    bug: Bug | None
    named: dict[str, str | None]  # the module that each method blames
    verdict: wb.Verdict
    causes: tuple[str, ...]

    def is_exact(self, method: str = WORKBENCH) -> bool:
        """A plain rule sees only outputs, so it may name a child of the module too."""
        named, modules = self.named[method], self.bug.modules if self.bug else []
        is_near = method in RULES and named and any(is_within(named, one) for one in modules)
        return named in modules or bool(is_near)

    @property
    def cause(self) -> bool | None:
        """None if it names none."""
        true = self.bug.causes if self.bug else []
        return (self.is_exact() and {*self.causes} <= {*true}) if self.causes else None

    @property
    def side(self) -> bool | None:
        """None if it is left open."""
        is_theirs = self.bug is not None and not self.bug.is_ours
        return None if self.verdict.side is None else is_theirs and self.verdict.side == "b"


def truth_runs(run: Run) -> list[Run]:
    """Whether a release differs is settled in float32."""
    return [run, replace(run, dtype="float32")]


def score(run: Run, bug: Bug | None, root: Path) -> Score:
    differs = not distance(truth_runs(run)[1], root) <= SAME_LOGITS
    assert differs == (bug is not None), f"the logits of {run} contradict the lists"
    result = wb.audit(run.folder(root) / "trace.zip", model=run.checkpoint(root))
    verdict, is_blamed = result.verdict, result.verdict.status in ("diverge", "collapse")
    named = {WORKBENCH: verdict.module if is_blamed else None}
    named |= {FIXED: first_past_one_tolerance(result)}
    named |= first_flagged(result.trace_a, result.trace_b)
    return Score(bug, named, verdict, result.findings[0].causes if result.findings else ())


def _row(name: str, scores: list[Score]) -> str:
    counts = [
        sum(s.is_exact() for s in scores),
        *(sum(s.cause is flag for s in scores) for flag in (True, False)),
        *(sum(s.side is flag for s in scores) for flag in (True, False)),
        sum(s.verdict.status == "agree" for s in scores),
    ]
    return f"| {name} | {len(scores)} | {' | '.join(map(str, counts))} |"


def tables(scores: list[Score]) -> str:
    bugs, healthy = ([s for s in scores if bool(s.bug) == flag] for flag in (True, False))
    wide, narrow = ([s for s in bugs if (s.bug.run.dtype == "float32") == x] for x in (True, False))  # type: ignore[union-attr]
    lines = [
        "| Real bugs | Cases | Exact module | Right cause | Wrong cause | Right side | Wrong side "
        "| Wrong `agree` |\n|---|---|---|---|---|---|---|---|"
    ]
    for dtype, group in (("fp32", wide), ("bf16", narrow)):
        for part, held_out in (("Fit", False), ("Held out", True)):
            lines += [_row(f"{part}, {dtype}", [s for s in group if s.bug.held_out == held_out])]  # type: ignore[union-attr]
    lines += [
        "\n| Method | Exact module, fp32 | Exact module, bf16 | False alarms |\n|---|---|---|---|"
    ]
    for method in scores[0].named:
        cells = [f"{sum(s.is_exact(method) for s in own)} of {len(own)}" for own in (wide, narrow)]
        alarms = sum(s.named[method] is not None for s in healthy)
        lines += [f"| {method} | {' | '.join(cells)} | {alarms} of {len(healthy)} |"]
    unsure = sum(s.verdict.status == "inconclusive" for s in healthy)
    mechanisms = len({s.bug.mechanism for s in bugs if s.bug})
    return "\n".join(
        [*lines, f"\n{mechanisms} mechanisms; {unsure} healthy pairs are inconclusive."]
    )


def all_cases() -> list[tuple[Run, Bug | None]]:
    narrow = [replace(bug, run=replace(bug.run, dtype="bfloat16")) for bug in BUGS]
    bugs = [*BUGS, *(bug for bug in narrow if not bug.run.autocast)]
    return [*((bug.run, bug) for bug in bugs), *((run, None) for run in HEALTHY)]


def _part(bug: Bug | None) -> str:
    return "healthy" if bug is None else "held out" if bug.held_out else "fit"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose name has any of these")
    parser.add_argument("--keep", type=Path, help="a folder for the traces, which a rerun reuses")
    args = parser.parse_args()
    listener.set(lambda *progress: None)
    cases = [
        (run, bug)
        for run, bug in all_cases()
        if any(text in f"{_part(bug)} {run}" for text in args.only)
    ]
    with tempfile.TemporaryDirectory() as folder:
        root, scores = args.keep or Path(folder), []
        perform([one for run, _ in cases for one in truth_runs(run)], root)
        for run, bug in cases:
            scores.append(one := score(run, bug, root))
            is_right = one.cause and one.side is not False if bug else one.verdict.status == "agree"
            print("ok  " if is_right else "MISS", run, flush=True)
            if bug or not is_right:
                print("    ", one.verdict.status, one.verdict.side, one.verdict.summary, flush=True)
    print(f"\n{tables(scores)}")


if __name__ == "__main__":
    main()
