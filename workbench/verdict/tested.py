"""How far a verdict reaches."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from workbench.base.text import count, listing
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.experts import is_experts
from workbench.config.conditions import BATCHING, Conditions, in_order
from workbench.metrics.align import as_rows
from workbench.metrics.observation import Observation
from workbench.trace.reader import Trace
from workbench.trace.schema import in_any_layer


@dataclass(frozen=True)
class Tested:
    """What both sides ran. A fault that needs more than this was not looked for."""

    prompts: int
    context_length: int  # the most tokens that the model had read when it made a prediction
    generated_length: int  # the most tokens generated for one prompt
    conditions: Conditions = ()  # the serving conditions that some request of B met
    experts: tuple[int, int] = (0, 0)  # over all layers: those that got a token, and all of them
    # The rest is set by a search for a failing input.
    audited_length: int | None = None  # in longer contexts, only the logprobs were judged
    vocabulary: tuple[int, int] = (0, 0)  # the tokens that were swept, and all of them
    cut_off: tuple[str, ...] = ()  # what it did not get to, each with the reason

    def beyond(self) -> str:
        """Further sentences, each after a space."""
        shares = ((self.vocabulary, "tokens of the vocabulary"), (self.experts, "experts"))
        reached = [f"{some:,} of {every:,} {what}" for (some, every), what in shares if some]
        text = f" That reached {listing(reached)}." if reached else ""
        if self.audited_length and self.audited_length < self.context_length:
            text += f" Past {count(self.audited_length, 'token')}, only logprobs were judged."
        return text + f" Not reached: {'; '.join(self.cut_off)}." * bool(self.cut_off)

    def __str__(self) -> str:
        parts = [
            count(self.prompts, "prompt"),
            f"contexts of up to {count(self.context_length, 'token')}",
            f"{count(self.generated_length, 'token')} generated",
        ]
        return listing(parts) + (f", under {listing(self.conditions)}" if self.conditions else "")


def reach_of(seen: Observation) -> Tested:
    """Only tokens that were compared count, so not those after the sides' texts part."""
    lengths: dict[int, int] = {}
    longest = 0
    for token in seen.alignment.tokens if seen.harm else ():
        longest = max(longest, token.position + 1)
        if token.stream == "decoder":
            lengths[token.prompt] = token.position + 1
    run = seen.b.manifest
    sequences = [(run.sequences[n], length) for n, length in lengths.items()]
    has_encoder = any("encoder" in step.streams for step in run.steps)
    generated = (
        min(len(s.fed_ids), length if has_encoder else length - len(s.prompt_ids) + 1)
        for s, length in sequences
    )
    met = [name for sequence, _ in sequences for name in sequence.conditions]
    met += [BATCHING] * any(len(set(step.streams["decoder"].prompt)) > 1 for step in run.steps)
    return Tested(
        len({repr((s.prompt, s.prompt_ids)) for s, _ in sequences}),
        longest,
        max([0, *generated]),
        in_order(met),
        _experts_reached(seen.b),
    )


def _experts_reached(trace: Trace) -> tuple[int, int]:
    """An expert that no token was sent to did no work that could be judged."""
    reached: dict[str, set[int]] = {}
    for record in trace.records():
        is_route = record.is_choice and record.io == "in" and is_experts(record.module)
        if is_route and record.form == "values" and (rows := trace.rows(record)):
            routes = as_rows(trace.whole(record), record)[~torch.tensor(rows.padding)]
            reached.setdefault(record.module, set()).update(routes.unique().tolist())
    each = dimension(trace.manifest.model.config, "experts")
    layers = {in_any_layer(name) for name in reached}  # filters may have left some out
    total = (each or 0) * sum(in_any_layer(name) in layers for name in trace.modules)
    return (sum(map(len, reached.values())), total) if total else (0, 0)
