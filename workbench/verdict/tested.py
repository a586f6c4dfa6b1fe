"""How far a verdict reaches."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.base.text import count, listing
from workbench.config.conditions import BATCHING, Conditions, in_order
from workbench.metrics.observation import Observation


@dataclass(frozen=True)
class Tested:
    """What both sides ran. A fault that needs more than this was not looked for."""

    prompts: int
    context_length: int  # the most tokens that the model had read when it made a prediction
    generated_length: int  # the most tokens generated for one prompt
    conditions: Conditions = ()  # the serving conditions that some request of B met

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
    )
