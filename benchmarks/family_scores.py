"""Audit one family's traces, and hold the verdicts against what was planted."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

import workbench as wb
from benchmarks.family_faults import EXPERT, signature
from workbench.base.errors import one_line
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.metrics.question import quantisation
from workbench.trace.schema import is_within

_NO_ACCUSATION = ("agree", "inconclusive", None)
# No run of these is healthy: vLLM 0.33's own code computes another function than transformers'.
_DIFFERENT = {
    "gemma3n_text": "vLLM's text-only model never adds the per-layer embeddings",
    "hrm_text": "vLLM lets the prompt attend both ways; transformers needs token_type_ids for that",
}


@dataclass
class Score:
    family: str
    generates: bool = False
    matched: float | None = None  # the share of transformers' modules that vLLM's trace has
    healthy: str | None = None  # the status of the healthy run
    named: dict[str, bool] = field(default_factory=dict)  # by the name of the faulty trace
    reasons: list[str] = field(default_factory=list)  # why it fails

    @property
    def passes(self) -> bool:
        return not self.reasons

    @property
    def accused(self) -> bool:
        return self.healthy not in _NO_ACCUSATION and self.family not in _DIFFERENT


def _sites(model: Any, ids: tuple[int, ...]) -> set[str]:
    """The modules that do something in a forward pass."""
    called: set[str] = set()
    for name, module in model.named_modules():
        if not isinstance(module, (nn.Dropout, nn.Identity)):
            module.register_forward_hook(lambda *_, name=name: called.add(name))
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    return called


def _owner(model: Any, wanted: list[float]) -> str:
    for name, weight in model.named_parameters():
        if signature(weight) == wanted:
            return str(name.rpartition(".")[0])
    raise LookupError("No module of transformers holds the weight in which the fault was planted.")


def _judge_healthy(score: Score, trace: wb.Trace, folder: Path) -> None:
    result = wb.audit(trace, model=folder / "model")
    score.healthy = result.verdict.status
    if score.family in _DIFFERENT:
        score.reasons.append(f"no run is healthy: {_DIFFERENT[score.family]}")
    elif score.healthy != "agree":
        score.reasons.append(f"healthy: {result.verdict.summary}")


def _judge_fault(score: Score, name: str, culprit: str, folder: Path) -> None:
    result = wb.audit(wb.Trace(folder / f"{name}.zip"), model=folder / "model")
    verdict = result.verdict
    accuses = verdict.status not in _NO_ACCUSATION and verdict.module is not None
    # Where transformers' experts take no choices, the MoE is the site, and it names the expert.
    by_number = verdict.module == culprit.removesuffix(".experts") != culprit
    by_number &= any(finding.pattern == ("experts", EXPERT) for finding in result.findings[:1])
    score.named[name] = accuses and (is_within(str(verdict.module), culprit) or by_number)
    if not score.named[name]:
        score.reasons.append(f"{name}, planted in {culprit}: {verdict.status}: {verdict.summary}")


def _judge(score: Score, folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    trace = wb.Trace(folder / "healthy.zip")
    if trace.failed:
        outcome = trace.manifest.outcome
        score.reasons.append(f"vLLM, at {outcome.stage}: {outcome.error}")
        return
    score.generates = True
    if quantisation(trace):  # no fault was planted
        return _judge_healthy(score, trace, folder)
    with quiet_transformers():
        model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    sites = _sites(model, trace.manifest.sequences[0].prompt_ids)
    score.matched = len(sites & {record.module for record in trace.manifest.tensors}) / len(sites)
    _judge_healthy(score, trace, folder)
    for name, planted in json.loads((folder / "planted.json").read_text()).items():
        _judge_fault(score, name, _owner(model, planted), folder)


def score(folder: Path) -> Score:
    """Of a folder that `family_runner` has filled. Whatever goes wrong is one of the reasons."""
    found = Score(folder.name)
    if not (folder / "healthy.zip").exists():
        log = (folder / "log").read_text() if (folder / "log").exists() else ""
        found.reasons.append(f"no trace: {''.join(log.strip().splitlines()[-1:])}")
        return found
    try:
        _judge(found, folder)
    except Exception as error:
        found.reasons.append(f"judging raised {one_line(error)}")
    return found
