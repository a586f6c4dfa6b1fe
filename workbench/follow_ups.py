"""Judge recorded sides, and then do what that calls for: another run, a check of the checkpoint,
or a second judgement against earlier weights.
"""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

import torch

from workbench.base.files import PathLike
from workbench.check import check
from workbench.checkpoint.locate import at_hand, find
from workbench.config.settings import Config
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.explain.rollouts import with_earlier_weights
from workbench.metrics.findings import SideName
from workbench.pipeline import Question
from workbench.placement import answer
from workbench.runner.rollouts import rollout_side
from workbench.runner.sides import Side
from workbench.search.compiled import followed_up
from workbench.trace.reader import Trace
from workbench.verdict.evidence import with_checkpoint_errors


def of_rollouts(
    file: Path, model: PathLike | None, earlier: PathLike | None, device: torch.device | None
) -> Investigation:
    def against(checkpoint: PathLike | None) -> Investigation:
        side = rollout_side(file, checkpoint)
        assert side.trace is not None
        return answer(Question({"b": side}, {"b": side.trace}, True, Task([], 0)), device)

    if earlier is not None:
        find(Config(model=os.fspath(earlier)))  # before minutes are spent
    case = against(model)
    if earlier is None or not case.evidence.findings:
        return case
    other = against(earlier).evidence
    if other.status not in ("agree", "diverge", "collapse"):
        return case
    found = with_earlier_weights(case.evidence.findings[0], other.findings, os.fspath(earlier))
    return dataclasses.replace(case, evidence=dataclasses.replace(case.evidence, findings=found))


def answered(question: Question, device: torch.device | None) -> Investigation:
    def rejudge(case: Investigation, name: SideName, side: Side, trace: Trace) -> Investigation:
        sides = {own: case.sides[own] for own in question.sides} | {name: side}
        traces = {own: case.seen.traces[own] for own in question.sides} | {name: trace}
        return answer(dataclasses.replace(question, sides=sides, traces=traces), device)

    case = answer(question, device)
    unloaded = [question.sides[name] for name, own in question.traces.items() if own.failed_to_load]
    # Each side has a check of its own settings, and both may find the same error in a checkpoint.
    if errors := [*dict.fromkeys(error for side in unloaded for error in checkpoint_errors(side))]:
        return dataclasses.replace(case, evidence=with_checkpoint_errors(case.evidence, errors))
    return followed_up(case, rejudge)


def checkpoint_errors(side: Side) -> list[str]:
    is_loaded = side.is_config and not side.is_server
    findings = check(side.config.model, side.config).findings if is_loaded else ()
    errors = (finding for finding in findings if finding.severity == "error")
    return [": ".join(filter(None, [error.module, error.message])) for error in errors]


def unused_model(model: PathLike | None, sides: list[Side]) -> str | None:
    """Traces are replayed only on the weights that they were made from."""
    if model is None or any(side.trace is None for side in sides):
        return None
    named = at_hand(os.fspath(model))
    if named and any(s.checkpoint and s.checkpoint.digest() == named.digest() for s in sides):
        return None
    why = "has other weights than the traces were made from" if named else "is not on this machine"
    return f"The model {os.fspath(model)} was not used, since it {why}."


def with_note(case: Investigation, note: str | None) -> Investigation:
    notes = [*filter(None, [note]), *case.evidence.notes]
    return dataclasses.replace(case, evidence=dataclasses.replace(case.evidence, notes=notes))
