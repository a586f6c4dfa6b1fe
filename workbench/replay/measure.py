"""The error of one recorded tensor against what the reference computed in its place."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, blocks
from workbench.metrics.divergence import norms, widen
from workbench.metrics.nonfinite import NonFinite
from workbench.replay.pinning import Pair
from workbench.trace.reader import Trace
from workbench.trace.schema import Record
from workbench.trace.shards import cut

_UNEXPLAINED_ROUTING = 0.25  # of the tokens, where the scores don't show which ties were near


@dataclass(frozen=True)
class Measured:
    """Per token row. Padding, and rows that descend from an inf or NaN, count as zero."""

    record: Record
    errors: torch.Tensor  # relative, forgiving what lies below the dtype's smallest normal number
    raw: torch.Tensor  # relative, forgiving nothing; only of the rows that count


def row_errors(
    actual: torch.Tensor, expected: torch.Tensor, tiny: float, least: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """`|actual - expected| / (|expected| + tiny * sqrt(n))` per row, and the same with no `tiny`.

    `|expected|` counts as at least `least`. Elements that are not finite are left to the search
    for their origin.
    """
    gaps, sizes = [], []
    for start, stop in blocks(*actual.shape):
        ours, theirs = widen(actual[start:stop]), widen(expected[start:stop])
        gap = norms(ours - theirs)
        if not bool(gap.isfinite().all()):
            finite = ours.isfinite() & theirs.isfinite()
            ours, theirs = ours.where(finite, 0), theirs.where(finite, 0)
            gap = norms(ours.double() - theirs.double())
        gaps.append(gap)
        sizes.append(norms(theirs))
    gap, size, width = torch.cat(gaps), torch.cat(sizes).clamp(min=least), actual.shape[1]
    return gap / (size + tiny * math.sqrt(width)), gap / size.clamp(min=1e-300)


class Measurer:
    def __init__(
        self, trace: Trace, nonfinite: NonFinite, own_shard_only: bool = False, least_u: float = 0.0
    ) -> None:
        self.trace, self._births, self._own_shard_only = trace, nonfinite, own_shard_only
        self.u = max(t.roundoff(trace), least_u)
        self.tiny = float(t.limits(t.compute_dtype(trace)).tiny)
        self._scores: list[Pair] = []
        self._scales: dict[tuple[str, str, str], float] = {}

    def counted(self, record: Record) -> torch.Tensor:
        """Which rows of a tensor can be held against its owner."""
        rows = self.trace.rows(record)
        if rows is None:
            prompts = range(len(self.trace.manifest.sequences))
            return torch.tensor([not any(self._births.excuses(record, p) for p in prompts)])
        excused = {p for p in set(rows.prompt) if self._births.excuses(record, p)}
        if not excused and not any(rows.padding):
            return torch.ones(len(rows.padding), dtype=torch.bool)
        return torch.tensor(
            [not pad and p not in excused for p, pad in zip(rows.prompt, rows.padding)]
        )

    def rows(self, record: Record, tensor: torch.Tensor) -> torch.Tensor:
        own = self._own_shard_only and record.shard is not None
        return as_rows(cut(tensor, record.shard) if own and record.shard else tensor, record)

    def __call__(self, pairs: list[Pair]) -> list[Measured]:
        """Measure the tensors that entered, or left, one call."""
        floats = [pair for pair in pairs if pair.record.is_float]
        choices = [pair for pair in pairs if not pair.record.is_float]
        measured = [self._choices(pair, floats + self._scores) for pair in choices]
        for pair in floats:
            actual, expected = (self.rows(pair.record, x) for x in (pair.recorded, pair.computed))
            counted = self.counted(pair.record)
            routing = next((c for c in choices if c.recorded.shape == pair.recorded.shape), None)
            if routing is not None:  # weights of the chosen experts: compare expert by expert
                ours, theirs = (
                    self.rows(routing.record, x).sort(-1)
                    for x in (routing.recorded, routing.computed)
                )
                actual, expected = actual.gather(1, ours[1]), expected.gather(1, theirs[1])
                counted = counted & (ours[0] == theirs[0]).all(-1)
            least = self._least(pair.record, expected, counted)
            errors, raw = row_errors(actual, expected, self.tiny, least)
            measured.append(Measured(pair.record, errors * counted, raw[counted]))
        if pairs[0].record.io == "out":
            self._scores = floats
        return measured

    def _least(self, record: Record, expected: torch.Tensor, counted: torch.Tensor) -> float:
        """A narrow row can cancel to nothing. Its scale is then that of the site's other rows."""
        if expected.shape[1] >= t.FEW_FEATURES or not bool(counted.any()):
            return 0.0
        rows = widen(expected[counted]).nan_to_num(0.0, 0.0, 0.0)
        size = float(norms(rows).square().mean().sqrt())
        return self._scales.setdefault((record.module, record.io, record.slot), size)

    def _choices(self, pair: Pair, scores: list[Pair]) -> Measured:
        """Integers must be equal, except that experts are a set and near ties go either way."""
        ours, theirs = (self.rows(pair.record, x).long() for x in (pair.recorded, pair.computed))
        counted = self.counted(pair.record)
        wrong = (ours != theirs).any(-1) & counted
        router = self._router_scores(pair, scores, theirs) if bool(wrong.any()) else None
        if router is not None:
            width = router.shape[1]
            picked, best = (
                router.gather(1, ids.clamp(0, width - 1)).sort(-1)[0] for ids in (ours, theirs)
            )
            close = t.NEAR_TIE * max(self.u, t.FLOOR_FP32 * 2**-24) * router.abs().amax(-1)
            wrong &= (picked - best).abs().amax(-1) > close
            top = router.topk(theirs.shape[1])[0].sort(-1)[0]
            by_scores_alone = bool(((top - best).abs().amax(-1) <= close).all())
            few = int(wrong.sum()) <= max(1, _UNEXPLAINED_ROUTING * int(counted.sum()))
            if few and not by_scores_alone:
                wrong[:] = False
        return Measured(pair.record, wrong.double(), wrong.double()[counted])

    def _router_scores(
        self, pair: Pair, candidates: list[Pair], choices: torch.Tensor
    ) -> torch.Tensor | None:
        """A float tensor of this call, or of the one before, that the choices index into."""
        if pair.recorded.ndim <= len(pair.record.axes):  # ids and positions: one number a token
            return None
        for candidate in candidates:
            rows = as_rows(candidate.computed, candidate.record)
            if len(rows) == len(choices) and rows.shape[1] > max(
                choices.shape[1], int(choices.max())
            ):
                return widen(rows)
        return None
