"""A status with all that it rests on, as plain data that the views can show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from workbench.base.text import count
from workbench.crosschecks.end_to_end import Spread
from workbench.crosschecks.run import Checked
from workbench.crosschecks.scored import Scored
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Check, Code, Finding, SideName, at_module, ranked
from workbench.metrics.jumps import first_suspect
from workbench.metrics.observation import Observation
from workbench.metrics.question import is_lossy_by_choice
from workbench.replay.pair import Replayed
from workbench.replay.results import ModuleResult, NoReplay, Reason
from workbench.trace.schema import Operation
from workbench.verdict.coverage import checks_of, closer_look, how_to_separate, notes_of
from workbench.verdict.gaps import Results, find_gaps
from workbench.verdict.rules import Gap, Status, decide
from workbench.verdict.tested import Tested, reach_of


@dataclass(frozen=True)
class Evidence:
    status: Status
    findings: Sequence[Finding]
    gaps: Sequence[Gap]
    results: Results
    obstacles: Mapping[SideName, NoReplay]  # of the sides that had no replay
    complete: bool  # every module of both sides was judged
    has_convention: bool
    expected: Mapping[str, Spread]  # the divergence that rounding gives, at each block
    unrepeatable: Sequence[Finding]
    suspect: Finding | None  # where to look, when nothing is proved
    closer_look: str | None  # after fingerprints: the layers to capture in full
    checks: Sequence[Check]
    notes: Sequence[str]
    separating: str | None  # advice for sides that differ in several settings
    tested: Tested
    scored: Mapping[SideName, Scored] = field(default_factory=dict)  # sides with only logprobs
    trigger: tuple[str, ...] = ()
    trigger_sentence: str | None = None  # what a triage's runs show, in words
    checkpoint_errors: Sequence[str] = ()  # that `check` found
    # What explaining adds.
    overflows: Sequence[Operation] = ()  # the worst in each module
    operations: Sequence[Operation] = ()  # of the culprit
    operations_rerun: bool = False  # those are the side's own, and not the reference's
    cost: Mapping[str, float] = field(default_factory=dict)  # of quantising, per module

    def measured(self, side: SideName) -> dict[str, ModuleResult]:
        return {name: result for name, result in self.results[side].items() if result.is_measured}


def weigh(checked: Checked) -> Evidence:
    replayed, seen = checked.replayed, checked.replayed.seen
    failed, findings = seen.a.failed or seen.b.failed, ranked(checked.findings)
    results = with_findings(replayed.results, checked.findings)
    gaps, complete = find_gaps(checked, results), replayed.is_complete
    harmful = seen.harmful and not (complete and not findings and _is_down_to_ties(seen, gaps))
    if checked.scored and seen.harm and not findings:  # a phase is then as little as one token
        harmful &= seen.harm.kl > t.COLLAPSE_KL
        harmful &= not any(scored.quantised for scored in checked.scored.values())
    suspect = None if failed or complete else _unproved(replayed) or first_suspect(seen)
    layers, advice = closer_look(seen, next(iter(findings), suspect))
    reasons = {result.reason for own in results.values() for result in own.values()}
    conventions = (rank.conventions for ranks in replayed.judged.values() for rank in ranks)
    tested = reach_of(seen)
    return Evidence(
        status=decide(failed, findings, harmful, gaps),
        findings=findings,
        gaps=gaps,
        results=results,
        obstacles=replayed.obstacles,
        complete=complete,
        has_convention=Reason.CONVENTION in reasons or any(conventions),
        expected=checked.expected,
        unrepeatable=[leap for leaps in checked.leaps.values() for leap in leaps],
        suspect=suspect,
        closer_look=layers,
        checks=checks_of(checked, tested),
        notes=notes_of(checked) + advice,
        separating=how_to_separate(seen),
        tested=tested,
        scored=checked.scored,
        trigger=next((s.trigger for s in checked.scored.values() if s.findings), ()),
    )


def with_checkpoint_errors(evidence: Evidence, errors: Sequence[str]) -> Evidence:
    """`errors` are what `check` found. The prompts may not have reached them."""
    gaps = list(evidence.gaps)
    if errors and evidence.status != "failed":  # or else the summary has the first
        why = f"it has {count(len(errors), 'error')}, such as this: {errors[0].rstrip('.')}"
        gaps.insert(
            0,
            Gap(Code.CHECKPOINT, "the checkpoint", why, "Run `workbench check` for all of them."),
        )
    was = evidence.status
    return replace(
        evidence,
        status=decide(was == "failed", evidence.findings, was == "collapse", gaps),
        gaps=gaps,
        checkpoint_errors=errors,
        checks=[Check("The checkpoint", True, count(len(errors), "error")), *evidence.checks],
    )


def without_a_reference(evidence: Evidence, why: str) -> Evidence:
    """An audit's A is ours, so its failure is a gap. An inf or NaN in B needs no reference."""
    step = "Compare two sides that run this checkpoint."
    gaps = [
        Gap(
            Code.NO_REFERENCE,
            "the checkpoint in float32",
            f"it cannot be run ({why.rstrip('.')})",
            step,
        )
    ]
    harmful = any(finding.birth for finding in evidence.findings)
    return replace(evidence, gaps=gaps, status=decide(False, evidence.findings, harmful, gaps))


def _unproved(replayed: Replayed) -> Finding | None:
    """The first module that differs from the reference, though that is no proof of a fault."""
    for side in reversed(list(replayed.judged)):
        trace, results = replayed.seen.traces[side], replayed.results[side]
        for name in (name for name in replayed.unjudged(side) if results[name].excess > 1):
            return at_module(trace, side, name, "arithmetic", "differs from the reference")
    return None


def with_findings(results: Results, findings: Sequence[Finding]) -> Results:
    """The replay's results, with what other checks have found of single modules.

    A module that the replay faulted becomes unjudged if a finding `explains` it, and never clean.
    """
    new = {side: dict(own) for side, own in results.items()}
    for side, name in (place for finding in findings for place in finding.explains):
        if name in new[side] and new[side][name].state == "faulty":
            new[side][name] = replace(new[side][name], reason=Reason.OTHER_SIDES_WEIGHTS)
    for finding in ranked(findings):
        if (result := new[finding.side].get(str(finding.module))) is None:
            continue
        reason = result.reason if result.state == "faulty" else Reason.FOUND_BY_ANOTHER_CHECK
        # Rows with an inf or NaN are not measured. The module that made them has no bound.
        is_origin = finding.birth and not math.isnan(result.allowed)
        new[finding.side][str(finding.module)] = replace(
            result,
            reason=Reason.REFERENCE_IN_DOUBT if finding.doubted else reason,
            error=math.inf if is_origin else result.error,
        )
    return new


def _is_down_to_ties(seen: Observation, gaps: Sequence[Gap]) -> bool:
    """Whether only tokens that went to other experts take a short phase past the bound. Every
    router was proved right on its own input, so rounding alone sent them there.
    """
    harm = seen.harm
    if harm is None or harm.nonfinite or not harm.has_kl or is_lossy_by_choice(seen.a, seen.b):
        return False
    return max(harm.kl, harm.kl_same_routes) <= t.COLLAPSE_KL and not any(g.matters for g in gaps)
