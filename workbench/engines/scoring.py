"""A torch model's logprobs, with no hook: the cheapest way to ask whether it is right."""

from __future__ import annotations

from dataclasses import replace

import torch

from workbench.config.conditions import BATCHING
from workbench.engines.common.serving import CANDIDATES
from workbench.engines.generation import Batch, Generator
from workbench.engines.task import Progress, Task
from workbench.recorder.logprobs import ROOT_MODULE, Best, record_logprobs
from workbench.recorder.tokenizers import Tokenizer, decode, with_pieces
from workbench.trace.schema import Sequence, Step
from workbench.trace.spool import Spool


def _best(logits: torch.Tensor) -> list[Best]:
    values, ids = logits.float().log_softmax(-1).topk(min(CANDIDATES, logits.shape[1]))
    return [list(zip(*row)) for row in zip(ids.tolist(), values.tolist())]


class Scoring:
    """The prompts share a batch under `batching`, and otherwise each runs alone."""

    def __init__(self, generator: Generator, task: Task, progress: Progress) -> None:
        self._generator, self._task, self._progress = generator, task, progress
        self._best: dict[int, list[Best]] = {}
        self._vocabulary = 0
        generator.last, generator.on_logits = task.scored + 1, self._keep

    def _keep(self, step: Step, logits: torch.Tensor) -> None:
        rows, self._vocabulary = step.streams["decoder"], logits.shape[-1]
        width = rows.shape[1]
        for row, own in enumerate(logits):
            real = width - sum(rows.padding[row * width : (row + 1) * width])
            best = self._best.setdefault(rows.prompt[row * width], [])
            best += _best(own[-min(real, self._task.scored + 1) :])
        self._progress("scoring", len(best), self._task.scored + self._task.new_tokens)

    def record(self, asked: list[Sequence], tokenizer: Tokenizer | None, spool: Spool) -> None:
        together = len(asked) > 1 and any(BATCHING in each for each in self._task.conditions or ())
        groups = [[*range(len(asked))]] if together else [[n] for n in range(len(asked))]
        sequences = []
        for number, group in enumerate(groups):
            batch = Batch(number, group, [asked[index].prompt_ids for index in group])
            for index, ids in zip(group, self._generator.cached(batch, self._task.new_tokens)):
                own = replace(asked[index], fed_ids=(*ids,), free_ids=(*ids,))
                own = replace(own, text=decode(ids, tokenizer), conditions=(BATCHING,) * together)
                sequences.append(with_pieces(own, tokenizer))
        spool.note(sequences=sequences, modules=[ROOT_MODULE])
        if spool.rank == 0:
            best = [self._best[index] for index in range(len(asked))]
            record_logprobs(spool, sequences, best, self._vocabulary)
