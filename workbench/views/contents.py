"""`Contents`: what the templates show of a comparison, as plain data with no trace behind it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workbench.config.conditions import Conditions
from workbench.config.paste import GAP, as_pasted
from workbench.metrics.findings import Check, Failure, Finding, SideName, failures_of
from workbench.metrics.harm import Harm
from workbench.metrics.question import Setting, quantisation
from workbench.search.triage import Triage
from workbench.search.trials import CureSearch
from workbench.trace.reader import Trace
from workbench.trace.schema import Operation, Outcome
from workbench.verdict.rules import Gap
from workbench.verdict.summary import Verdict
from workbench.verdict.tested import Tested
from workbench.views import wording
from workbench.views.command import Repeat
from workbench.views.comparison import Comparison, Row
from workbench.views.layers import Profile, not_comparable, profile


@dataclass(frozen=True)
class Served:
    """The errors of a side's logprobs, in nats, over all answers under one set of conditions."""

    conditions: Conditions
    passed: bool
    worst: float
    median: float
    allowed: float


@dataclass(frozen=True)
class Contents:
    verdict: Verdict
    headline: str
    account: Sequence[tuple[str, str]]
    called: Mapping[SideName, str]  # in a sentence
    is_audit: bool
    tested: Tested
    model: str
    sides: Mapping[SideName, str]
    harm: Harm | None
    findings: Sequence[Finding]
    others: Sequence[str]  # the findings after the first, in words
    unrepeatable: Sequence[Finding]
    gaps: Sequence[Gap]
    checks: Sequence[Check]
    notes: Sequence[str]
    overflows: Sequence[Operation]
    fp16_overflows: Mapping[str, float]
    cost: Mapping[str, float]
    logprobs: Mapping[SideName, Sequence[Served]]
    only_logprobs: bool
    estimated: bool
    profile: Profile | None  # None: no modules were compared
    rows: Sequence[Row]
    names: Sequence[Mapping[str, str]]
    settings: Sequence[Setting]
    unapplied: Mapping[SideName, Sequence[str]]
    configs: Sequence[Mapping[str, object]]  # each side's config.json
    quantisation: Sequence[Mapping[str, object] | None]
    outcomes: Mapping[SideName, Outcome]
    repeat: Repeat
    triage: Triage | None
    cure: CureSearch | None
    failures: Sequence[Failure]
    mismatch: Mapping[str, Mapping[str, float]]  # of rollouts
    texts: Sequence[wording.Text] = ()
    guilty_prompt: int = 0
    redacted: bool = False


def contents(comparison: Comparison) -> Contents:
    seen, evidence = comparison.seen, comparison.evidence
    traces = seen.traces.values()
    has_modules = not (comparison.only_logprobs or not_comparable(comparison))
    return Contents(
        verdict=comparison.verdict,
        headline=wording.headline(comparison.verdict, seen.is_audit),
        account=wording.account(comparison),
        called={side: seen.name(side) for side in seen.traces},
        is_audit=seen.is_audit,
        tested=evidence.tested,
        model=seen.a.manifest.model.name or seen.b.manifest.model.name or "a live module",
        sides={side: wording.side_name(comparison, side) for side in seen.traces},
        harm=None if seen.b.is_rollouts else seen.harm,
        mismatch=evidence.scored["b"].figures if "b" in evidence.scored else {},
        findings=evidence.findings,
        others=wording.other_findings(comparison),
        unrepeatable=evidence.unrepeatable,
        gaps=evidence.gaps,
        checks=evidence.checks,
        notes=wording.notes(comparison),
        overflows=evidence.overflows,
        fp16_overflows=wording.fp16_risks(comparison),
        cost=evidence.cost,
        logprobs={side: _served(comparison, side) for side in evidence.scored},
        only_logprobs=comparison.only_logprobs,
        estimated=seen.estimated,
        profile=profile(comparison) if has_modules else None,
        rows=comparison.rows(),
        names=comparison.names(),
        settings=seen.settings,
        unapplied={side: _unapplied(trace) for side, trace in seen.traces.items()},
        # The settings have each side's dtype, and the same config need not be shown twice.
        configs=[
            {k: v for k, v in t.manifest.model.config.items() if k != "dtype"} for t in traces
        ],
        quantisation=[quantisation(trace) for trace in traces],
        outcomes={side: trace.manifest.outcome for side, trace in seen.traces.items()},
        repeat=comparison.repeat,
        triage=comparison.triage,
        cure=comparison.cure,
        failures=failures_of(evidence.findings),
        texts=wording.telling_texts(comparison),
        guilty_prompt=comparison.guilty_prompt,
    )


def _served(comparison: Comparison, side: SideName) -> list[Served]:
    scored, errors = comparison.evidence.scored[side], dict[Conditions, list[float]]()
    for conditions, own in zip(scored.conditions, scored.errors):
        errors.setdefault(conditions, []).extend(own)
    return [
        Served(met, scored.outcomes[met], max(own), statistics.median_high(own), scored.allowed)
        for met, own in sorted(errors.items(), key=lambda item: (len(item[0]), item[0]))
        if own
    ]


def _unapplied(trace: Trace) -> list[str]:
    """A run that failed did not get to give its reasons, and still names what a paste left out."""
    reasons, lines = dict(trace.manifest.detail.unapplied), []
    for key, value in trace.manifest.requested.items():
        if key.startswith(GAP) and key != GAP:
            name = as_pasted(key.removeprefix(GAP))
            lines.append(f"{name} = {value}: {reasons.pop(name, 'not taken from the paste')}")
    return lines + [f"{name}: {why}" for name, why in reasons.items()]
