"""A status and its evidence, in words that a maintainer can act on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.base.text import count, listing, module_name, number, percent
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import Finding, SideName, failures_of
from workbench.metrics.jumps import may_be_a_convention
from workbench.metrics.observation import Observation
from workbench.metrics.question import is_lossy_by_choice, runs_gguf
from workbench.metrics.tolerances import COLLAPSE_ERROR, COLLAPSE_KL
from workbench.verdict.evidence import Evidence
from workbench.verdict.rules import Gap
from workbench.verdict.trigger import trigger_sentence

_MOST_GAPS = 2  # in a summary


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
    trigger: tuple[str, ...] = ()  # the settings and conditions without which the fault goes away
    own_module: str | None = None  # what a port or a dump calls `module`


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
    elif finding.doubted:
        subject = f"{side} and the reference differ at {module_name(finding.module)}"
        first = f"{subject}: in {side} it {finding.what}{place(finding)}."
    else:
        subject = f"In {side} ({compute_dtype(seen.traces[finding.side])}), "
        first = f"{subject}{module_name(finding.module)} {finding.what}{place(finding)}."
    own = own_name(seen, finding.module)
    first += f" In the {own[0]}, that is {own[1]}." if own and own[1] != finding.module else ""
    if not finding.why:
        return first
    return f"{first} {finding.why}."


def own_name(seen: Observation, name: str | None) -> tuple[str, str] | None:
    """Whether a side is a port, a dump or a GGUF file, and its name for a module."""
    for trace in (seen.b, seen.a):
        module = trace.modules.get(str(name))
        if module and runs_gguf(trace):
            return "GGUF file", module.engine_name
        if module and module.matched_by:
            return trace.manifest.effective["engine"], module.engine_name
    return None


def _harm_sentence(seen: Observation, evidence: Evidence) -> str:
    harm = seen.harm
    if seen.b.is_rollouts:
        return evidence.scored["b"].remarks if evidence.scored else ""
    if harm is None:
        return "The logits could not be compared."
    if harm.nonfinite:
        side, bad = max(("A", harm.nonfinite_a), ("B", harm.nonfinite_b), key=lambda x: x[1])
        output = "logits are" if harm.has_kl else "output is"
        return f"{side}'s {output} inf or NaN for {bad} of {count(harm.tokens, 'token')}."
    if harm.error is not None:
        size = f"{'about ' * harm.estimated}{percent(harm.error)}"
        if harm.error <= COLLAPSE_ERROR < harm.worst:
            size += f" ({percent(harm.worst)} for prompt {harm.worst_prompt})"
        return f"The outputs are {size} apart."
    text = "the same" if harm.same_text else "different"
    if harm.looping_a != harm.looping_b:
        text = f"looping in {'A' if harm.looping_a else 'B'}"
    ending = f", and the generated text is {text}" if seen.b.manifest.detail.new_tokens else ""
    kl = f"{'at least ' * harm.estimated}{number(harm.kl)}"
    if harm.kl <= COLLAPSE_KL < harm.kl_worst:
        kl += f" ({number(harm.kl_worst)} in the {harm.worst_phase} of prompt {harm.worst_prompt})"
    tops = "tokens" if seen.b.generates else "labels"
    return f"Mean KL is {kl}, {percent(harm.top1)} of top {tops} agree{ending}."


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
        sentences.append(f"{side.upper()} {verb}{where}: {str(its.error).rstrip('.!')}.")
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


def _failing_prompts(seen: Observation, evidence: Evidence) -> str:
    """A side that gave only logprobs has each prompt several times."""
    failing, total = failures_of(evidence.findings), len(seen.b.manifest.sequences)
    if len(failing) < 2 or seen.has_logprobs:
        return ""
    if len(failing) == total:
        return f" All {total:,} prompts go wrong."
    numbers = listing([failure.prompt for failure in failing], 5)
    return f" Of {total:,} prompts, {len(failing):,} go wrong ({numbers})."


def _defect(seen: Observation, evidence: Evidence) -> Verdict:
    first = evidence.findings[0]
    alike = (
        f
        for f in evidence.findings
        if not f.doubted and (f.kind == "inputs") == (first.kind == "inputs")
    )
    side = None if first.doubted else "both" if len({f.side for f in alike}) > 1 else first.side
    summary = statement(seen, first)
    if first.kind != "inputs":
        summary += f"{_failing_prompts(seen, evidence)} {_harm_sentence(seen, evidence)}"
    elif side == "both":
        summary += " Mend that first: neither side is answering the question that was asked."
    else:
        summary += " Mend that first: the two are not answering the same question."
    return _about(first, evidence.status, summary, side)


def _not_covered(gaps: Sequence[Gap]) -> str:
    sentences = [f" Not covered: {gap}" for gap in gaps[:_MOST_GAPS]]
    if len(gaps) > _MOST_GAPS:
        sentences.append(f" See {count(len(gaps) - _MOST_GAPS, 'more gap')}.")
    return "".join(sentences)


def _unproved(seen: Observation, evidence: Evidence) -> Verdict:
    status, suspect = evidence.status, evidence.suspect
    opening = "No fault was proved, and agreement was not proved either."
    if status == "collapse":
        opening = "The outputs are far apart, and no module could be proved to be the cause."
    look = f" Look first at {module_name(suspect.module or '')}{place(suspect)}." if suspect else ""
    if look and evidence.closer_look:
        look = f"{look[:-1]}: capture with --only-layers {evidence.closer_look} for a replay."
    gaps = _not_covered([gap for gap in evidence.gaps if gap.matters])
    summary = f"{opening}{gaps}{look} {_harm_sentence(seen, evidence)}"
    summary += f" {_reach(seen, evidence)}" if status == "inconclusive" and seen.harm else ""
    if suspect is None:
        return Verdict(status, summary)
    side = suspect.side if status == "collapse" and not may_be_a_convention(seen) else None
    return _about(suspect.replace(kind=None), status, summary, side)


def _reach(seen: Observation, evidence: Evidence) -> str:
    if seen.b.manifest.model.output == "example":
        return "Tested on the given inputs only."
    return f"Tested on {evidence.tested}.{evidence.tested.beyond()}"


def _agreement(seen: Observation, evidence: Evidence) -> Verdict:
    reach = _reach(seen, evidence)
    if evidence.scored:
        side, scored = list(evidence.scored.items())[-1]
        opening = (
            f"Only {side.upper()}'s logprobs were seen, and no module. They are within "
            f"{number(scored.worst)} nats of {scored.against}, where {scored.rounding} allows "
            f"{number(scored.allowed)}."
        )
        gaps = _not_covered(evidence.gaps)
        return Verdict(evidence.status, f"{opening} {reach} {_harm_sentence(seen, evidence)}{gaps}")
    module, worst = max(seen.matched, key=lambda pair: pair[1].worst)
    sites = count(len(seen.matched), "site")
    size = f"{'about ' * seen.estimated}{percent(worst.worst)}"
    largest = f" The largest divergence is {size}, at {module_name(module.name)}."
    if worst.worst == 0:
        opening, largest = f"A and B are identical at all {sites}.", ""
    elif evidence.complete:
        causes = ["Rounding"]
        causes += ["the declared quantisation"] * is_lossy_by_choice(seen.a, seen.b)
        causes += ["a convention"] * evidence.has_convention
        verb = "explain" if len(causes) > 1 else "explains"
        opening = (
            f"{listing(causes)} {verb} every difference: on its own input, no module of either "
            "side is wrong."
        )
    else:
        opening = (
            f"A and B stay within rounding of each other at all {sites}, so a fault could be no "
            "larger than that."
        )
    gaps = _not_covered(evidence.gaps)
    return Verdict(
        evidence.status, f"{opening} {reach}{largest} {_harm_sentence(seen, evidence)}{gaps}"
    )


def describe(seen: Observation, evidence: Evidence) -> Verdict:
    if evidence.status == "failed":
        verdict = _failed(seen, [side for side, trace in seen.traces.items() if trace.failed])
    elif evidence.status == "agree":
        verdict = _agreement(seen, evidence)
    else:
        verdict = _defect(seen, evidence) if evidence.findings else _unproved(seen, evidence)
    labels = (
        f"{side.upper()}: {label}"
        for side, trace in seen.traces.items()
        for label in trace.manifest.labels
    )
    summary = " ".join(filter(None, [verdict.summary, trigger_sentence(evidence)]))
    own = own_name(seen, verdict.module)
    verdict = replace(verdict, own_module=own and own[1])
    return replace(verdict, summary=summary, labels=tuple(labels), trigger=evidence.trigger)
