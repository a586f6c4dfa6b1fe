"""A few rows of each of a module's tensors, kept so that two runs can be compared."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import torch

from workbench.metrics.divergence import norms
from workbench.replay.measure import Measurer
from workbench.replay.pinning import Focus, Pair
from workbench.trace.reader import Key
from workbench.trace.schema import Record

MOST_COLUMNS = 128  # of one step
_EXPERTS = 1024  # columns for a token's routes: the same in every run, whichever experts it chose
MOST_ROWS = 256  # of one tensor, the last


@dataclass(frozen=True)
class Sample:
    """On the host. Values are `[rows, features]`."""

    record: Record
    rows: torch.Tensor  # their numbers in the whole tensor
    recorded: torch.Tensor
    computed: torch.Tensor


Samples = Mapping[Key, Sample]


class Sampler:
    """Use `add` as a run's `visit`. Routes become a weight for each expert, in any order."""

    def __init__(self, measure: Measurer, modules: Container[str], focus: Focus) -> None:
        self._measure, self._modules, self._focus = measure, modules, focus
        self.samples: dict[Key, Sample] = {}

    def add(self, pairs: list[Pair]) -> None:
        routes = next((pair for pair in pairs if pair.record.is_choice), None)
        for pair in (pair for pair in pairs if pair.record.owner in self._modules):
            record, rows = pair.record, self._rows(pair.record)
            values = self._values(pair, rows)
            if routes and routes.recorded.shape == pair.recorded.shape and len(rows):
                ids = [x.long() % _EXPERTS for x in self._values(routes, rows)]
                weights = values if record.is_float else [torch.ones_like(x) for x in values]
                blank = torch.zeros(len(rows), _EXPERTS)
                values = [blank.scatter(1, *both) for both in zip(ids, weights)]
            if len(rows):
                self.samples[record.key] = Sample(record, rows, *values)

    def _values(self, pair: Pair, rows: torch.Tensor) -> list[torch.Tensor]:
        whole = (self._measure.rows(pair.record, x) for x in (pair.recorded, pair.computed))
        return [x.index_select(0, rows.to(x.device)).float().cpu() for x in whole]

    def _rows(self, record: Record) -> torch.Tensor:
        counted = self._measure.counted(record)
        columns = self._focus.get(record.step) if record.stream == "decoder" else None
        if columns is not None:
            counted = counted & columns.repeat(len(counted) // len(columns))
        return counted.nonzero()[-MOST_ROWS:, 0]


def relative(difference: torch.Tensor, to: torch.Tensor, tiny: float) -> torch.Tensor:
    """Each row over the norm of that row of `to`, as `token_errors` has it."""
    return difference / (norms(to) + tiny * to.shape[1] ** 0.5).float()[:, None]


def is_decode(measure: Measurer, samples: Iterable[Sample]) -> torch.Tensor:
    """For each row of these samples, in order."""
    tokens = ((measure.trace.rows(one.record), one.rows.tolist()) for one in samples)
    return torch.tensor(
        [bool(own and own.phase[n] == "decode") for own, rows in tokens for n in rows]
    )
