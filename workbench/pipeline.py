"""One comparison, from two recorded sides to an explained status."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from workbench.checkpoint.arithmetic import without_autocast
from workbench.crosschecks.end_to_end import EndToEnd
from workbench.crosschecks.run import Checked, cross_check
from workbench.engines.task import Task
from workbench.explain.explainer import explain
from workbench.explain.investigation import Investigation
from workbench.float32 import float32_run
from workbench.metrics.findings import SideName
from workbench.metrics.observation import Observation, observe
from workbench.reference.shared_read import SharedRead
from workbench.replay.pair import prepare, replay_sides
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.verdict.evidence import weigh, without_a_reference


@dataclass(frozen=True)
class Question:
    """Two recorded sides; or for an audit B alone, with the task for its float32 run."""

    sides: dict[SideName, Side]
    traces: dict[SideName, Trace]
    replay: bool
    task: Task | None = None


@without_autocast()
def investigate(question: Question, device: torch.device) -> Investigation:
    sides, traces, shared = question.sides, question.traces, None
    if question.task is not None:  # an audit's A is the checkpoint in float32, on B's tokens
        side, trace, shared = float32_run(sides["b"], traces["b"], question.task, device)
        sides, traces = {"a": side, **sides}, {"a": trace, **traces}
    seen = observe(traces["a"], traces["b"], question.task is not None)
    checked = judge(seen, sides, device, question.replay, shared)
    evidence = weigh(checked)
    if evidence.status != "failed":  # nothing from here on can change the status
        evidence = explain(checked, sides, evidence)
    elif question.task is not None and not seen.b.failed:
        evidence = without_a_reference(evidence, str(seen.a.manifest.outcome.error))
    replayed = checked.replayed
    return Investigation(seen, sides, device, replayed.reference, replayed.replays, evidence)


def judge(
    seen: Observation,
    sides: dict[SideName, Side],
    device: torch.device,
    replay: bool = True,
    shared: SharedRead | None = None,
) -> Checked:
    """Replay each module of each side, and then check what no single module shows."""
    prepared = prepare(seen, sides, device, replay, shared)
    with EndToEnd(seen, prepared) as free_runs:
        replayed = replay_sides(seen, prepared, free_runs.after_block)
        has_module = any(side.module is not None for side in sides.values())
        return cross_check(replayed, has_module, free_runs)
