"""The phrases that every view of a comparison shares."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from workbench.base.text import count, listing, module_name, number, percent
from workbench.config.images import by_name
from workbench.config.prompts import Prompt
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import SideName
from workbench.metrics.harm import Harm
from workbench.trace.reader import Trace
from workbench.verdict.summary import Verdict, statement
from workbench.views.comparison import Comparison
from workbench.views.remedy import remedy


@dataclass(frozen=True)
class Text:
    index: int
    prompt: Prompt
    a: str
    b: str
    under: str = ""  # the serving conditions, and the earlier prompt that this repeats


_KINDS = {
    "arithmetic": "a wrong result",
    "weights": "wrong weights",
    "precision": "lost precision",
    "sharding": "wrong sharding",
    "inputs": "wrong inputs",
    "load": "a load error",
    "runtime": "a crash",
}


def headline(verdict: Verdict, is_audit: bool = False) -> str:
    """'collapse: overflow in B at gpt_neox.layers.5.attention'."""
    if verdict.status == "agree":
        return "agree: no fault found"
    if verdict.status == "inconclusive" and verdict.module is None:
        return "inconclusive: not everything is covered"
    sides = {"a": "in the reference"} if is_audit else {"a": "in A", "b": "in B"}
    sides["both"] = "in both sides"
    kind, side = _KINDS.get(str(verdict.kind), verdict.kind), sides.get(verdict.side or "")
    where = None if verdict.module is None else f"at {module_name(verdict.module)}"
    if verdict.kind is None and where:
        return f"{verdict.status}: first suspect {where}"
    return f"{verdict.status}: {' '.join(filter(None, (kind, side, where)))}".rstrip(": ")


def account(comparison: Comparison) -> list[tuple[str, str]]:
    """The summary and the cure, each part under its label."""
    told, evidence = comparison.account, comparison.evidence
    unknown = ""
    if evidence.findings and evidence.status != "failed":
        is_replayed = evidence.findings[0].side not in evidence.obstacles
        unknown = "No known cause fits." if is_replayed else "Not known without a replay."
    parts = {
        "What": told.what,
        "Where": told.where,
        "Why": told.why or unknown,
        "Cure": remedy(comparison),
        "Scope": told.reach,
    }
    return [(label, text) for label, text in parts.items() if text]


def side_name(comparison: Comparison, side: SideName) -> str:
    """'B: float16, eager': the dtype, and whatever else differs."""
    seen, title = comparison.seen, side.upper()
    trace = seen.traces[side]
    if seen.is_audit and side == "a":
        return "The reference (A): the checkpoint in float32"
    title = "This run (B)" if seen.is_audit else title
    if trace.is_rollouts:
        return f"{title}: rollouts"
    words = [compute_dtype(trace) if trace.sites else trace.manifest.requested.get("dtype", "")]
    has_loaded = not (seen.a.failed_to_load or seen.b.failed_to_load)
    engines = {one.manifest.effective.get("engine") for one in seen.traces.values()}
    for setting in seen.settings:
        value = getattr(setting, side)
        if not (setting.differs and value) or setting.name == "dtype":
            continue
        if setting.group == "asked" and not has_loaded:  # a value that is no number may be private
            words.append(f"{setting.name}={value}" if value.isdecimal() else f"its {setting.name}")
        elif setting.group == "in effect":
            bare = setting.name in ("attention", "engine", "kernel", "device")
            words.append(value if bare else f"{setting.name}={value}")
        elif setting.group == "environment" and {setting.name} == engines:
            words.append(f"{setting.name} {value}")
    return f"{title}: {', '.join(filter(None, words))}".rstrip(": ")


def _generated(trace: Trace, index: int, as_ids: bool) -> str:
    sequences = trace.manifest.sequences
    if not trace.generates:
        return f"({trace.manifest.model.output}, and no text)"
    if index >= len(sequences) or not sequences[index].free_ids:
        return "(nothing was generated)"
    sequence = sequences[index]
    return f"token ids {list(sequence.free_ids)}" if as_ids else str(sequence.text)


def texts(comparison: Comparison) -> list[Text]:
    a, b = comparison.seen.a, comparison.seen.b
    # An example's token ids only stand for rows, and A generates nothing for rollouts.
    if b.manifest.model.output == "example" or b.is_rollouts:
        return []
    sequences = max(a.manifest.sequences, b.manifest.sequences, key=len)
    prompts = (by_name(sequence.prompt) for sequence in sequences)
    under = [""] * len(sequences)
    for own in (trace.manifest.sequences for trace in (a, b)):
        if any(sequence.conditions for sequence in own):
            under[: len(own)] = [conditions_name(sequence.conditions) for sequence in own]
    # Text beside ids could not be compared by eye.
    as_ids = any(s.free_ids and s.text is None for x in (a, b) for s in x.manifest.sequences)
    return [
        Text(n, prompt, _generated(a, n, as_ids), _generated(b, n, as_ids), under[n])
        for n, prompt in enumerate(prompts)
    ]


def conditions_name(conditions: tuple[str, ...]) -> str:
    return " + ".join(conditions) or "alone"


def _distinct(every: list[Text], apart: int | None) -> list[Text]:
    """A prompt that gave the same texts under several conditions is shown once."""
    groups: dict[object, list[Text]] = {}
    firsts: dict[str, int] = {}
    for text in every:
        firsts.setdefault(repr(text.prompt), text.index)
        groups.setdefault((repr(text.prompt), text.a, text.b, text.index == apart), []).append(text)
    shown = []
    for text, *others in groups.values():
        under = ", ".join(dict.fromkeys(each.under for each in (text, *others)))
        first = firsts[repr(text.prompt)]
        again = f"prompt {first} again" * (first != text.index)
        shown.append(replace(text, under="; ".join(filter(None, [again, under]))))
    return shown


def telling_texts(comparison: Comparison) -> list[Text]:
    """The guilty prompt first, and then those whose text changed."""
    guilty, every = comparison.guilty_prompt, texts(comparison)
    if comparison.seen.has_logprobs:
        every = _distinct(every, guilty if comparison.verdict.trigger else None)
    return sorted(every, key=lambda text: (text.index != guilty, text.a == text.b))


def quality_figures(harm: Harm, names: Mapping[SideName, str]) -> dict[str, str]:
    """Those that could be measured."""
    figures, a, b = {}, names["a"], names["b"]
    if math.isfinite(harm.kl):
        name = "Mean KL of the finite tokens" if harm.nonfinite else "Mean KL"
        figures[name] = f"{'at least ' * harm.estimated}{number(harm.kl)}"
    if harm.error is None:
        figures["Same top token"] = percent(harm.top1)
    elif math.isfinite(harm.error):
        figures["Mean error of the output"] = f"{'about ' * harm.estimated}{percent(harm.error)}"
    if harm.perplexity_a is not None and harm.perplexity_b is not None:
        figures["Perplexity"] = (
            f"{number(harm.perplexity_a)} in {a}, {number(harm.perplexity_b)} in {b}"
        )
    if harm.nonfinite:
        counts = f"{harm.nonfinite_a} in {a}, {harm.nonfinite_b} in {b}, of {harm.tokens}"
        figures[f"Tokens with inf or NaN {'logits' if harm.has_kl else 'output'}"] = counts
    return figures


def kl_name(comparison: Comparison) -> str:
    return f"KL of the {'next token' if comparison.seen.b.generates else 'labels'}"


def other_findings(comparison: Comparison) -> list[str]:
    return [statement(comparison.seen, finding) for finding in comparison.evidence.findings[1:]]


def fp16_risks(comparison: Comparison) -> dict[str, float]:
    ranges = comparison.seen.ranges
    return {**ranges["b"].past_fp16, **ranges["a"].past_fp16}


def fp16_warning(risks: dict[str, float]) -> str:
    inside = "Operations inside modules were not checked: `wb.fp16_overflows` does that."
    if not risks:
        return f"No recorded output is too large for float16. {inside}"
    return (
        f"The outputs of {count(len(risks), 'module')} would overflow in float16, up to "
        f"{number(max(risks.values()))}: {listing(map(module_name, risks), 4)}. {inside}"
    )


def notes(comparison: Comparison) -> list[str]:
    evidence, seen = comparison.evidence, comparison.seen
    separating = None if evidence.status == "agree" else evidence.separating
    found = [*filter(None, [separating]), *evidence.notes]
    if risks := fp16_risks(comparison):
        found.append(fp16_warning(risks))
    unmatched = [site.module.name for site in seen.sites if site.divergence is None]
    is_partial = any(x.failed or x.manifest.detail.compiled for x in seen.traces.values())
    if unmatched and not (is_partial or seen.has_logprobs):
        states = {own[name].state for own in evidence.results.values() for name in unmatched}
        judged = " Their work was still judged, alone or within the module around them."
        found.append(
            f"No divergence is shown for {count(len(unmatched), 'module')} that the other side "
            f"fuses, lacks or shapes otherwise: {listing(map(module_name, unmatched), 4)}."
            + judged
            * ("unjudged" not in states)
        )
    return found
