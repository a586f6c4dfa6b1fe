"""The phrases that every view of a comparison shares."""

from __future__ import annotations

import math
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


@dataclass(frozen=True)
class Text:
    index: int
    prompt: Prompt
    a: str
    b: str
    under: str = ""  # the serving conditions, and the earlier prompt that this repeats


def headline(verdict: Verdict) -> str:
    """'collapse: overflow in B at gpt_neox.layers.5.attention'."""
    if verdict.status == "agree":
        return "agree: no fault found"
    if verdict.status == "inconclusive" and verdict.module is None:
        return "inconclusive: not everything is covered"
    side = {"a": "in A", "b": "in B", "both": "in both sides"}.get(verdict.side or "")
    where = None if verdict.module is None else f"at {module_name(verdict.module)}"
    if verdict.kind is None and where:
        return f"{verdict.status}: first suspect {where}"
    return f"{verdict.status}: {' '.join(filter(None, (verdict.kind, side, where)))}".rstrip(": ")


def side_name(comparison: Comparison, side: SideName) -> str:
    """'B: float16, eager': the dtype, and whatever else differs."""
    trace = comparison.seen.traces[side]
    if trace.is_rollouts:
        return f"{side.upper()}: rollouts"
    words = [compute_dtype(trace) if trace.sites else trace.manifest.requested.get("dtype", "")]
    has_loaded = all(t.manifest.outcome.stage != "load" for t in comparison.seen.traces.values())
    for setting in comparison.seen.settings:
        value = getattr(setting, side)
        if not (setting.differs and value) or setting.name == "dtype":
            continue
        if setting.group == "asked" and not has_loaded:  # a value that is no number may be private
            words.append(f"{setting.name}={value}" if value.isdecimal() else f"its {setting.name}")
        elif setting.group == "in effect":
            bare = setting.name in ("attention", "engine", "kernel", "device")
            words.append(value if bare else f"{setting.name}={value}")
    return f"{side.upper()}: {', '.join(filter(None, words))}".rstrip(": ")


def _generated(trace: Trace, index: int) -> str:
    sequences = trace.manifest.sequences
    if not trace.generates:
        return f"({trace.manifest.model.output}, and no text)"
    if index >= len(sequences) or not sequences[index].free_ids:
        return "(nothing was generated)"
    sequence = sequences[index]
    return f"token ids {list(sequence.free_ids)}" if sequence.text is None else sequence.text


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
    return [Text(i, p, _generated(a, i), _generated(b, i), under[i]) for i, p in enumerate(prompts)]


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


def harm_figures(harm: Harm) -> dict[str, str]:
    """Those that could be measured."""
    figures = {}
    if math.isfinite(harm.kl):
        name = "Mean KL of the finite tokens" if harm.nonfinite else "Mean KL"
        figures[name] = f"{'at least ' * harm.estimated}{number(harm.kl)}"
    if harm.error is None:
        figures["Same top token"] = percent(harm.top1)
    elif math.isfinite(harm.error):
        figures["Mean error of the output"] = f"{'about ' * harm.estimated}{percent(harm.error)}"
    if harm.perplexity_a is not None and harm.perplexity_b is not None:
        figures["Perplexity"] = (
            f"{number(harm.perplexity_a)} in A, {number(harm.perplexity_b)} in B"
        )
    if harm.nonfinite:
        counts = f"{harm.nonfinite_a} in A, {harm.nonfinite_b} in B, of {harm.tokens}"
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
    found = [*filter(None, [evidence.separating]), *evidence.notes]
    if risks := fp16_risks(comparison):
        found.append(fp16_warning(risks))
    unmatched = [module_name(site.module.name) for site in seen.sites if site.divergence is None]
    is_partial = any(x.failed or x.manifest.detail.compiled for x in seen.traces.values())
    if unmatched and not (is_partial or seen.has_logprobs):
        found.append(
            f"{count(len(unmatched), 'site')} could not be matched: {listing(unmatched, 4)}."
        )
    return found
