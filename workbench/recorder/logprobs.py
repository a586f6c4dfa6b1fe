"""A trace of logprobs alone: all that a run without hooks, or a server, gives away."""

from __future__ import annotations

from collections.abc import Sequence as Many

import torch

from workbench.trace.schema import ROOT, TOP, Module, Phase, Record, Rows, Sequence, Step
from workbench.trace.spool import Spool

Best = list[tuple[int, float]]  # the likeliest tokens at one position, with their logprobs
ROOT_MODULE = Module(ROOT, "model", ROOT, leaf=False)


def _row(best: Best, width: int) -> list[float]:
    """As `top_logits` has it. Logprobs are logits whose logsumexp is zero."""
    ids, values = zip(*sorted(best, key=lambda pair: -pair[1])[:width])
    return [*values, *ids, float("nan") if any(value != value for _, value in best) else 0.0]


def record_logprobs(
    spool: Spool, sequences: Many[Sequence], best: Many[list[Best]], vocabulary: int
) -> None:
    """`best` has, for each sequence, the candidates for each of its `fed_ids`, and before them for
    any of its prompt's last tokens. One step stands for all of a sequence's passes.
    """
    width = min(len(candidates) for own in best for candidates in own)
    for index, (sequence, own) in enumerate(zip(sequences, best)):
        ids, prompt = (*sequence.prompt_ids, *sequence.fed_ids[:-1]), len(sequence.prompt_ids)
        count = len(ids)
        phases: tuple[Phase, ...] = tuple(
            "prefill" if n < prompt else "decode" for n in range(count)
        )
        rows = Rows((1, count), (index,) * count, (*range(count),), ids, (False,) * count, phases)
        spool.begin(Step(index, index, {"decoder": rows}))
        values = torch.tensor([_row(each, width) for each in own], dtype=torch.float32)
        record = Record(
            *(ROOT, 0, "out", TOP, 0, 0, None, "float32", tuple(values.shape), 0, ()),
            stream="decoder",
            axes=(0,),
            window=(count - len(own), count),
            form="top_logits",
            features=vocabulary,
        )
        spool.add((spool.template(record), index, 0, index, spool.store(values)))
    spool.flush()
