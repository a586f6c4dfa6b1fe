"""The reference's logprobs of the tokens that rollouts sampled, all in one row."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import nn

from workbench.crosschecks.texts import logits_of, texts_of
from workbench.engines.task import Progress
from workbench.metrics.resolution import reporting_error
from workbench.trace.reader import Trace


class Sampled:
    """A trace of rollouts. Each tensor has a value for every token of every response."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.sequences, self.texts = trace, trace.manifest.sequences, texts_of(trace)
        self.lengths = [text.last for text in self.texts]
        self.starts = torch.tensor([0, *self.lengths]).cumsum(0).tolist()
        self.logprobs = logprobs_in(trace)
        self.owners = torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))
        self.numbers = torch.cat([torch.arange(length) for length in self.lengths])
        self.is_scored = torch.ones(len(self.logprobs), dtype=torch.bool)
        for start, sequence in zip(self.starts, self.sequences):
            self.is_scored[[start + number for number in sequence.unscored]] = False

    @cached_property
    def positions(self) -> torch.Tensor:
        """Of the token from which each was predicted."""
        prompts = torch.tensor([len(sequence.prompt_ids) for sequence in self.sequences])
        return prompts[self.owners] + self.numbers - 1

    @cached_property
    def blur(self) -> torch.Tensor:
        """What the file's own digits leave open."""
        blur = torch.zeros_like(self.logprobs)
        blur[self.is_scored] = reporting_error(self.logprobs[self.is_scored, None])[:, 0]
        return blur

    def rows_of(self, chosen: Iterable[int]) -> torch.Tensor:
        return torch.isin(self.owners, torch.tensor([*chosen], dtype=torch.long)) & self.is_scored

    def sample(self, tokens: int) -> list[int]:
        """Rollouts of about so many tokens: the longest, and others at random."""
        order = random.Random(0).sample(range(len(self.texts)), len(self.texts))
        longest = max(order, key=lambda index: len(self.texts[index].ids))
        chosen = []
        for index in dict.fromkeys([longest, *order]):
            chosen.append(index)
            if (tokens := tokens - self.lengths[index]) <= 0:
                break
        return chosen

    def under(
        self,
        model: nn.Module,
        device: torch.device,
        chosen: Sequence[int],
        tip: float = 0.0,
        progress: Progress = lambda *report: None,
    ) -> torch.Tensor:
        """`[2, tokens]`: as the model gives them, and after each line's temperature. Those of the
        rollouts that were not `chosen` are NaN.
        """
        found = torch.full((2, len(self.logprobs)), torch.nan)
        texts = [self.texts[index] for index in chosen]
        for done, (number, rows, logits) in enumerate(logits_of(model, device, texts, tip=tip)):
            progress("scoring", min(done, len(texts)), len(texts))
            sequence, start = self.sequences[chosen[number]], self.starts[chosen[number]]
            ids = torch.tensor(sequence.fed_ids[rows], device=logits.device)[:, None]
            each = [logits, logits / sequence.temperature] if sequence.temperature else [logits]
            own = [x.gather(1, ids)[:, 0] - x.logsumexp(1) for x in each]
            found[:, start + rows.start : start + rows.stop] = torch.stack(own).cpu()
        return found

    def nearer(self, both: torch.Tensor) -> int:
        """Which row of `under` the file follows. Engines differ in that."""
        raw, tempered = ((self.logprobs - own)[self.is_scored].abs().nanmedian() for own in both)
        return int(tempered < raw)


def logprobs_in(trace: Trace) -> torch.Tensor:
    return torch.cat([trace.read(record)[:, 0] for record in trace.logits])
