"""A status and its evidence, in words that a maintainer can act on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.base.text import capitalised, count, listing, module_name, number, percent
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import Finding, failures_of
from workbench.metrics.jumps import may_be_a_convention
from workbench.metrics.observation import Observation
from workbench.metrics.question import runs_gguf
from workbench.metrics.tolerances import COLLAPSE_ERROR, COLLAPSE_KL
from workbench.verdict.agreement import why_it_agrees
from workbench.verdict.evidence import Evidence
from workbench.verdict.rules import Gap
from workbench.verdict.trigger import trigger_sentence

_MOST_GAPS = 2  # in a summary


@dataclass(frozen=True)
class Verdict:
    """docs/read-a-verdict.md defines each field."""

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


@dataclass(frozen=True)
class Account:
    """The parts of a summary, in the order in which every view gives them. Any may be empty."""

    what: str
    where: str = ""
    why: str = ""
    reach: str = ""  # how far we looked


def sentences(*parts: str | None) -> str:
    return " ".join(capitalised(part.strip()) for part in parts if part)


def place(finding: Finding) -> str:
    """' (layer 5, prompt 0, position 12, prefill)', or nothing."""
    names = ("layer", "rank", "prompt", "position")
    parts = [f"{n} {getattr(finding, n)}" for n in names if getattr(finding, n) is not None]
    parts += [finding.phase] if finding.phase else []
    return f" ({', '.join(parts)})" if parts else ""


def _where(seen: Observation, finding: Finding) -> str:
    side = seen.name(finding.side)
    if finding.module is None:
        first = f"{side} {finding.what}."
    elif finding.doubted:
        subject = f"{side} and the reference differ at {module_name(finding.module)}"
        first = f"{subject}: in {side} it {finding.what}{place(finding)}."
    else:
        subject = f"In {side} ({compute_dtype(seen.traces[finding.side])}), "
        first = f"{subject}{module_name(finding.module)} {finding.what}{place(finding)}."
    own = own_name(seen, finding.module)
    is_other = own and own[1] != finding.module
    return sentences(first, f"In the {own[0]}, that is {own[1]}." if own and is_other else None)


def statement(seen: Observation, finding: Finding) -> str:
    """A finding in one or two sentences."""
    return _where(seen, finding) + f" {finding.why}." * bool(finding.why)


def own_name(seen: Observation, name: str | None) -> tuple[str, str] | None:
    """Whether a side is a port, a dump or a GGUF file, and its name for a module."""
    for trace in (seen.b, seen.a):
        module = trace.modules.get(str(name))
        if module and runs_gguf(trace):
            return "GGUF file", module.engine_name
        if module and module.matched_by:
            return trace.manifest.effective["engine"], module.engine_name
    return None


def _output_quality(seen: Observation, evidence: Evidence) -> str:
    harm = seen.harm
    if seen.b.is_rollouts:
        return evidence.scored["b"].remarks if evidence.scored else ""
    if harm is None:
        return "The logits could not be compared."
    if harm.nonfinite:
        side = seen.name("a" if harm.nonfinite_a >= harm.nonfinite_b else "b")
        output = "logits are" if harm.has_kl else "output is"
        bad = max(harm.nonfinite_a, harm.nonfinite_b)
        return f"{side}'s {output} inf or NaN for {bad} of {count(harm.tokens, 'token')}."
    if harm.error is not None:
        size = f"{'about ' * harm.estimated}{percent(harm.error)}"
        if harm.error <= COLLAPSE_ERROR < harm.worst:
            size += f" ({percent(harm.worst)} for prompt {harm.worst_prompt})"
        return f"The outputs are {size} apart."
    text = "the same" if harm.same_text else "different"
    if harm.looping_a != harm.looping_b:
        text = f"looping in {seen.name('a' if harm.looping_a else 'b')}"
    ending = f", and the generated text is {text}" if seen.b.manifest.detail.new_tokens else ""
    kl = f"{'at least ' * harm.estimated}{number(harm.kl)}"
    if harm.kl <= COLLAPSE_KL < harm.kl_worst:
        kl += f" ({number(harm.kl_worst)} in the {harm.worst_phase} of prompt {harm.worst_prompt})"
    tops = "tokens" if seen.b.generates else "labels"
    return f"Mean KL is {kl}, {percent(harm.top1)} of top {tops} agree{ending}."


def _about(finding: Finding, status: str, side: str | None) -> Verdict:
    f = finding
    return Verdict(
        status, "", side, f.module, f.layer, f.prompt, f.position, f.phase, f.rank, f.kind
    )


def _failed(seen: Observation, evidence: Evidence) -> tuple[Verdict, Account]:
    sides = [side for side, trace in seen.traces.items() if trace.failed]
    sides = sides[-1:] if seen.is_audit else sides  # the reference takes over the side's config
    trace = seen.traces[sides[0]]
    outcome, steps = trace.manifest.outcome, trace.manifest.steps
    module = trace.modules.get(outcome.module) if outcome.module is not None else None
    step = outcome.step if outcome.step is not None else len(steps) - 1
    phase = steps[step].streams["decoder"].phase[0] if 0 <= step < len(steps) else None
    what, where, why = [], [], []
    for side in sides:
        its, name = seen.traces[side].manifest.outcome, seen.name(side)
        at = f" in {module_name(its.module)}" if its.module is not None else ""
        at += f" on rank {its.rank}" if its.rank is not None else ""
        what.append(f"{name} {'did not load' if its.stage == 'load' else 'stopped while running'}.")
        where += [f"{name if sides[1:] else 'it'} failed{at}."] * bool(at)
        why.append(f"In {name}: " * len(sides[1:]) + f"{str(its.error).rstrip('.!')}.")
    why += [
        f"`workbench check` finds this: {e.rstrip('.')}." for e in evidence.checkpoint_errors[:1]
    ]
    reach = ""
    if trace.sites:
        last = module_name(trace.records()[-1].module)
        reach = f"Its trace keeps {count(len(trace.sites), 'module')}, up to {last}."
    verdict = Verdict(
        "failed",
        "",
        "both" if len(sides) > 1 else sides[0],
        outcome.module,
        module.layer if module else None,
        phase=phase,
        rank=outcome.rank,
        kind=outcome.stage or "runtime",
    )
    return verdict, Account(sentences(*what), sentences(*where), " ".join(why), reach)


def _failing_prompts(seen: Observation, evidence: Evidence) -> str:
    """A side that gave only logprobs has each prompt several times."""
    failing, total = failures_of(evidence.findings), len(seen.b.manifest.sequences)
    if len(failing) < 2 or seen.has_logprobs:
        return ""
    if len(failing) == total:
        return f"The fault shows in {'both' if total == 2 else f'all {total:,}'} prompts."
    numbers = listing([failure.prompt for failure in failing], 5)
    return f"The fault shows in {len(failing):,} of {total:,} prompts ({numbers})."


def _defect(seen: Observation, evidence: Evidence) -> tuple[Verdict, Account]:
    first = evidence.findings[0]
    alike = (
        f
        for f in evidence.findings
        if not f.doubted and (f.kind == "inputs") == (first.kind == "inputs")
    )
    side = None if first.doubted else "both" if len({f.side for f in alike}) > 1 else first.side
    if first.kind == "inputs":
        what = "The two sides are not answering the same question."
        what = "Neither side is answering the question that was asked." if side == "both" else what
        what = "The model is not given what was asked." if seen.is_audit else what
    else:
        opening = "There is a real fault, though the output survives it here."
        if evidence.status == "collapse":
            is_lost = seen.harm is None or seen.harm.nonfinite
            opening = "The output is ruined." if is_lost else "The output is far off."
        what = sentences(opening, _output_quality(seen, evidence), _failing_prompts(seen, evidence))
    why = f"{first.why}." * bool(first.why)
    account = Account(what, _where(seen, first), why, _reach(seen, evidence))
    return _about(first, evidence.status, side), account


def _not_covered(gaps: Sequence[Gap]) -> str:
    parts = [f"Not covered: {gap}" for gap in gaps[:_MOST_GAPS]]
    if len(gaps) > _MOST_GAPS:
        parts.append(f"See {count(len(gaps) - _MOST_GAPS, 'more gap')}.")
    return sentences(*parts)


def _unproved(seen: Observation, evidence: Evidence) -> tuple[Verdict, Account]:
    status, suspect = evidence.status, evidence.suspect
    opening = "No fault was proved, and agreement was not proved either."
    if status == "collapse":
        opening = "The outputs are far apart, and no module could be proved to be the cause."
    look = f"Look first at {module_name(suspect.module or '')}{place(suspect)}." if suspect else ""
    if look and evidence.closer_look:
        look = f"{look[:-1]}: capture with --level full --only-layers {evidence.closer_look}."
    gaps = _not_covered([gap for gap in evidence.gaps if gap.matters])
    what = sentences(opening, _output_quality(seen, evidence))
    account = Account(what, look, gaps, _reach(seen, evidence))
    if suspect is None:
        return Verdict(status, ""), account
    side = suspect.side if status == "collapse" and not may_be_a_convention(seen) else None
    return _about(suspect.replace(kind=None), status, side), account


def _reach(seen: Observation, evidence: Evidence) -> str:
    if seen.b.manifest.model.output == "example":
        return "Tested on the given inputs only."
    return f"Tested on {evidence.tested}.{evidence.tested.beyond()}" if seen.harm else ""


def _agreement(seen: Observation, evidence: Evidence) -> tuple[Verdict, Account]:
    what = sentences("No fault was found.", _output_quality(seen, evidence))
    reach = sentences(_reach(seen, evidence), _not_covered(evidence.gaps))
    why = sentences(*why_it_agrees(seen, evidence))
    return Verdict(evidence.status, ""), Account(what, "", why, reach)


def describe(seen: Observation, evidence: Evidence) -> tuple[Verdict, Account]:
    tell = {"failed": _failed, "agree": _agreement}.get(evidence.status)
    verdict, account = (tell or (_defect if evidence.findings else _unproved))(seen, evidence)
    account = replace(
        account, why=" ".join(filter(None, [account.why, trigger_sentence(evidence)]))
    )
    labels = (
        label if seen.is_audit and side == "b" else f"{seen.name(side)}: {label}"
        for side, trace in seen.traces.items()
        for label in trace.manifest.labels
    )
    own = own_name(seen, verdict.module)
    return replace(
        verdict,
        summary=" ".join(filter(None, vars(account).values())),
        labels=tuple(labels),
        trigger=evidence.trigger,
        own_module=own and own[1],
    ), account
