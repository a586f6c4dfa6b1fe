"""Many configurations, or prompt lengths, against one reference: a grid of verdicts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from workbench.base.errors import UsageError
from workbench.base.privacy import Scrubber
from workbench.config.images import image_parts
from workbench.config.prompts import Prompts
from workbench.engines.task import Task
from workbench.engines.tokens import load_tokenizer, prepare
from workbench.runner.pair import whole_number
from workbench.runner.sides import Side, SideLike
from workbench.trace.reader import Trace

Cell = tuple[str, int | None]  # a configuration's label, and a prompt length


R = TypeVar("R")


def run_cells(
    configs: object,
    prompts: Prompts | None,
    task: Task,
    lengths: Sequence[int] | None,
    read: Callable[[SideLike], list[Side]],
    judge: Callable[[SideLike, Prompts | None], R],
) -> dict[Cell, R | UsageError]:
    """`read` gives the sides of one configuration's comparison, and `judge` runs it."""
    named = _named(configs)
    # A slip in the last configuration should not wait for all the others to run.
    sides = [read(side) for side in named.values()]
    columns: dict[int | None, Prompts | None] = {None: prompts}
    if lengths is not None:
        columns = dict(_resized(task, lengths, [side for pair in sides for side in pair]))
    cells: dict[Cell, R | UsageError] = {}
    for (label, side), (length, asked) in itertools.product(named.items(), columns.items()):
        try:
            cells[label, length] = judge(side, asked)
        except UsageError as error:  # too long for the model, say: the other cells still count
            cells[label, length] = error
    errors = [found for found in cells.values() if isinstance(found, UsageError)]
    if len(errors) == len(cells):
        raise errors[0]
    return cells


def label_of(side: SideLike) -> str:
    if isinstance(side, nn.Module):
        return f"a live {type(side).__name__}"
    return Scrubber().text(side.path.name if isinstance(side, Trace) else str(side))


def _named(configs: object) -> dict[str, SideLike]:
    if not isinstance(configs, (list, tuple, Mapping)) or not configs:
        raise UsageError("configs must be a list of sides, such as ['dtype=fp16', 'dtype=bf16'].")
    if isinstance(configs, Mapping):
        return {str(label): side for label, side in configs.items()}
    labels = [label_of(side) for side in configs]
    return {
        label if labels.count(label) == 1 else f"{label} ({n})": side
        for n, (label, side) in enumerate(zip(labels, configs))
    }


def _resized(
    task: Task, lengths: Sequence[int], sides: list[Side]
) -> list[tuple[int, list[list[int]]]]:
    if not hasattr(lengths, "__len__") or isinstance(lengths, str) or not len(lengths):
        raise UsageError("lengths must be a list of token counts, such as [16, 64, 256].")
    if any(side.trace is not None for side in sides):
        raise UsageError("A trace supplies its own prompts. Leave lengths out.")
    if any(map(image_parts, task.prompts)):
        raise UsageError("A prompt with an image cannot be cut or repeated. Leave lengths out.")
    tokenizer = sides[0].tokenizer
    if tokenizer is None or isinstance(tokenizer, str):
        tokenizer = load_tokenizer(tokenizer or sides[0].model_name)
    ids = [sequence.own_ids for sequence in prepare(task, tokenizer, {})]
    sizes = [whole_number("a length", length, 1) for length in lengths]
    return [(n, [list(itertools.islice(itertools.cycle(one), n)) for one in ids]) for n in sizes]
