"""From findings and harm to one verdict, in words that a maintainer can act on."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.base.text import count, module_name, number, percent
from workbench.metrics.findings import Finding, SideName
from workbench.metrics.jumps import within_rounding
from workbench.metrics.observation import Observation
from workbench.metrics.question import is_lossy_by_choice
from workbench.metrics.tolerances import compute_dtype
from workbench.verdict.evidence import Evidence

_FEWEST_MATCHED = 0.5  # of the sites of the side that has fewer


@dataclass(frozen=True)
class Verdict:
    """docs/verdicts.md defines each field."""

    status: str
    summary: str
    side: str | None = None
    module: str | None = None
    layer: int | None = None
    prompt: int | None = None
    position: int | None = None
    phase: str | None = None
    rank: int | None = None
    kind: str | None = None
    labels: tuple[str, ...] = ()  # what was planted, emulated or stood in for


def place(finding: Finding) -> str:
    """' (layer 5, prompt 0, position 12, prefill)', or nothing."""
    names = ("layer", "rank", "prompt", "position")
    parts = [f"{n} {getattr(finding, n)}" for n in names if getattr(finding, n) is not None]
    parts += [finding.phase] if finding.phase else []
    return f" ({', '.join(parts)})" if parts else ""


def statement(seen: Observation, finding: Finding) -> str:
    """A finding in one or two sentences."""
    side = finding.side.upper()
    if finding.module is None:
        first = f"{side} {finding.what}."
    else:
        subject = f"In {side} ({compute_dtype(seen.traces[finding.side])}), "
        first = f"{subject}{module_name(finding.module)} {finding.what}{place(finding)}."
    if not finding.why:
        return first
    return f"{first} {finding.why}."


def _harm_sentence(seen: Observation) -> str:
    harm = seen.harm
    if harm is None:
        return "The logits could not be compared."
    if harm.nonfinite:
        side, bad = max(("A", harm.nonfinite_a), ("B", harm.nonfinite_b), key=lambda x: x[1])
        return f"{side}'s logits are inf or NaN for {bad} of {count(harm.tokens, 'token')}."
    text = "the same" if harm.same_text else "different"
    if harm.looping_a != harm.looping_b:
        text = f"looping in {'A' if harm.looping_a else 'B'}"
    ending = f", and the generated text is {text}" if seen.b.manifest.detail.new_tokens else ""
    return f"Mean KL is {number(harm.kl)}, {percent(harm.top1)} of top tokens agree{ending}."


def _about(finding: Finding, status: str, summary: str, side: str | None) -> Verdict:
    f = finding
    return Verdict(
        status, summary, side, f.module, f.layer, f.prompt, f.position, f.phase, f.rank, f.kind
    )


def _failed(seen: Observation, sides: list[SideName]) -> Verdict:
    trace = seen.traces[sides[0]]
    outcome, steps = trace.manifest.outcome, trace.manifest.steps
    module = trace.modules.get(outcome.module) if outcome.module is not None else None
    step = outcome.step if outcome.step is not None else len(steps) - 1
    phase = steps[step].streams["decoder"].phase[0] if 0 <= step < len(steps) else None
    sentences = []
    for side in sides:
        its = seen.traces[side].manifest.outcome
        where = f" in {module_name(its.module)}" if its.module is not None else ""
        where += f" on rank {its.rank}" if its.rank is not None else ""
        verb = "did not load" if its.stage == "load" else "stopped while running"
        sentences.append(f"{side.upper()} {verb}{where}: {str(its.error).rstrip('.')}.")
    if trace.sites:
        last = module_name(trace.records()[-1].module)
        sentences.append(f"Its trace keeps {count(len(trace.sites), 'site')}, up to {last}.")
    return Verdict(
        "failed",
        " ".join(sentences),
        "both" if len(sides) > 1 else sides[0],
        outcome.module,
        module.layer if module else None,
        phase=phase,
        rank=outcome.rank,
        kind=outcome.stage or "runtime",
    )


def _defect(seen: Observation, findings: list[Finding]) -> Verdict:
    first, harm = findings[0], seen.harm
    collapsed = seen.harmful or (harm is not None and harm.kl_decode > seen.kl_bound)
    sides = {finding.side for finding in findings}
    side = "both" if len(sides) > 1 and first.kind != "inputs" else first.side
    summary = statement(seen, first)
    if first.kind == "inputs":
        summary += " Mend that first: the two are not answering the same question."
    else:
        summary += f" {_harm_sentence(seen)}"
    return _about(first, "collapse" if collapsed else "diverge", summary, side)


def _unproved(seen: Observation, evidence: Evidence, status: str, opening: str) -> Verdict:
    suspect = evidence.suspect
    look = f" Look first at {module_name(suspect.module or '')}{place(suspect)}." if suspect else ""
    if look and evidence.closer_look:
        look = f"{look[:-1]}: capture with --only-layers {evidence.closer_look} for a replay."
    summary = f"{opening}{look} {_harm_sentence(seen)}"
    if suspect is None:
        return Verdict(status, summary)
    side = suspect.side if status == "collapse" else None
    return _about(suspect.replace(kind=None), status, summary, side)


def _agreement(seen: Observation, evidence: Evidence) -> Verdict:
    module, worst = max(seen.matched, key=lambda pair: pair[1].worst)
    sites = count(len(seen.matched), "site")
    if worst.worst == 0:
        return Verdict("agree", f"A and B are identical at all {sites}. {_harm_sentence(seen)}")
    cause = "Rounding explains"
    if is_lossy_by_choice(seen.a, seen.b):
        cause = "Rounding and the declared quantisation explain"
    if evidence.replayed:
        opening = f"{cause} every difference: on its own input, no module of either side is wrong."
    else:
        opening = (
            f"A and B stay within rounding of each other at all {sites}, though without a replay "
            "a fault of that size would not show."
        )
    largest = f"The largest divergence is {percent(worst.worst)}, at {module_name(module.name)}."
    return Verdict("agree", f"{opening} {largest} {_harm_sentence(seen)}")


def decide(seen: Observation, evidence: Evidence) -> Verdict:
    failed = [side for side, trace in seen.traces.items() if trace.failed]
    if failed:
        return _failed(seen, failed)
    if evidence.findings:
        return _defect(seen, evidence.findings)
    if seen.harmful:
        opening = "The outputs are far apart, and no module could be proved to be the cause."
        return _unproved(seen, evidence, "collapse", opening)
    fewer = min(len(seen.a.sites), len(seen.b.sites))
    if seen.harm is None or len(seen.matched) < max(_FEWEST_MATCHED * fewer, 1):
        opening = f"Only {len(seen.matched)} of {count(fewer, 'site')} could be matched."
        return _unproved(seen, evidence, "inconclusive", opening)
    if evidence.doubt:
        return _unproved(seen, evidence, "inconclusive", evidence.doubt)
    if evidence.replayed or within_rounding(seen):
        return _agreement(seen, evidence)
    opening = "The runs differ, and without a full replay rounding can't be told from a fault."
    return _unproved(seen, evidence, "inconclusive", opening)
