"""The error of one recorded tensor against what the reference computed in its place."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, blocks
from workbench.metrics.divergence import norms, widen
from workbench.metrics.dtypes import compute_dtype, is_fine, limits, roundoff
from workbench.metrics.logits import logit_sites, shift
from workbench.metrics.nonfinite import NonFinite
from workbench.replay.errors import (
    added_errors,
    channel_errors,
    finite_only,
    kl_errors,
    token_errors,
)
from workbench.replay.pinning import Pair
from workbench.replay.routing import Selection, proved_ties
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, Record
from workbench.trace.shards import cut

Measure = Literal["token", "channel", "added", "kl", "integer"]


@dataclass(frozen=True)
class Measured:
    """Per token row. Padding, and rows that descend from an inf or NaN, count as zero."""

    record: Record
    measure: Measure
    errors: torch.Tensor  # relative, forgiving what lies below the dtype's smallest normal number
    raw: torch.Tensor | None = None  # relative, forgiving nothing; only of the rows that count
    unknown: str | None = None  # why some rows could not be measured


class Measurer:
    def __init__(
        self, trace: Trace, nonfinite: NonFinite, own_shard_only: bool = False, least_u: float = 0.0
    ) -> None:
        self.trace, self._nonfinite, self._own_shard_only = trace, nonfinite, own_shard_only
        self.u = max(roundoff(trace), least_u)
        self.tiny = float(limits(compute_dtype(trace)).tiny)
        self.logits = logit_sites(trace)
        self.shifted: dict[str, None] = {}  # the sites whose logits differ by a constant
        self._least_shift = t.MARGIN * self.u * (t.FLOOR_FP32 if is_fine(self.u) else t.FLOOR_LEAF)
        self._scores: list[Pair] = []
        self._scales: dict[tuple[str, str, str], float] = {}

    def counted(self, record: Record) -> torch.Tensor:
        """Which rows of a tensor can be held against its owner."""
        rows = self.trace.rows(record)
        if rows is None:
            prompts = range(len(self.trace.manifest.sequences))
            return torch.tensor([not any(self._nonfinite.excuses(record, p) for p in prompts)])
        excused = {p for p in set(rows.prompt) if self._nonfinite.excuses(record, p)}
        if not excused and not any(rows.padding):
            return torch.ones(len(rows.padding), dtype=torch.bool)
        return torch.tensor(
            [not pad and p not in excused for p, pad in zip(rows.prompt, rows.padding)]
        )

    def rows(self, record: Record, tensor: torch.Tensor) -> torch.Tensor:
        own = self._own_shard_only and record.shard is not None
        return as_rows(cut(tensor, record.shard) if own and record.shard else tensor, record)

    def is_logits(self, record: Record) -> bool:
        return record.module in self.logits and (record.io, record.slot) == ("out", PRIMARY)

    def integers(self, pairs: list[Pair], known: list[Selection]) -> list[Measured]:
        """Of the tensors that entered, or left, one call. Call it for each, in order."""
        floats = [pair for pair in pairs if pair.record.is_float]
        found = [
            self._integers(p, floats + self._scores, known) for p in pairs if not p.record.is_float
        ]
        if pairs[0].record.io == "out":
            self._scores = floats
        return found

    def floats(self, pairs: list[Pair]) -> list[Measured]:
        choices = [pair for pair in pairs if not pair.record.is_float]
        measured = []
        for pair in (pair for pair in pairs if pair.record.is_float):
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
            measured += self._measures(pair, actual, expected, counted)
        return measured

    def _measures(
        self, pair: Pair, actual: torch.Tensor, expected: torch.Tensor, counted: torch.Tensor
    ) -> list[Measured]:
        record, least = pair.record, self._least(pair.record, expected, counted)
        given = None if pair.given is None else self.rows(record, pair.given)
        parts: dict[Measure, list[torch.Tensor]] = {}
        raws, unknown = [], None
        for start, stop in blocks(*actual.shape):
            rows = slice(start, stop)
            recorded, sound = widen(actual[rows]), widen(expected[rows])
            ours, theirs = finite_only(recorded, sound)
            if ours is not recorded and bool(
                (recorded.isfinite() & ~sound.isfinite())[counted[rows]].any()
            ):
                unknown = "the reference gives inf or NaN there"
            found: dict[Measure, torch.Tensor] = {}
            size: torch.Tensor | float = least
            if self.is_logits(record):
                level = shift(ours, theirs)
                ours, size = ours - level, level[:, 0].double().abs() * math.sqrt(ours.shape[1])
                if bool((size > self._least_shift * norms(theirs))[counted[rows]].any()):
                    self.shifted[record.module] = None
                chances = sound.nan_to_num(neginf=-math.inf).softmax(-1)
                found["kl"] = kl_errors(ours, theirs, chances) * (norms(theirs) / size).clamp(
                    max=1
                ).nan_to_num(1.0)
            found["token"], raw = token_errors(ours, theirs, self.tiny, size)
            if ours.shape[1] >= t.FEW_FEATURES and not self.is_logits(record):
                found["channel"] = channel_errors(ours, theirs, self.tiny)
                if given is not None:
                    found["added"] = added_errors(
                        ours, theirs, widen(given[rows]), self.u, self.tiny
                    )
            raws.append(raw)
            for measure, errors in found.items():
                parts.setdefault(measure, []).append(errors)
        joined = {
            m: torch.cat(e).nan_to_num(math.inf, math.inf).where(counted, 0)
            for m, e in parts.items()
        }
        plain = Measured(record, "token", joined.pop("token"), torch.cat(raws)[counted], unknown)
        return [plain, *(Measured(record, m, e) for m, e in joined.items() if bool(e.any()))]

    def _least(self, record: Record, expected: torch.Tensor, counted: torch.Tensor) -> float:
        """A narrow row can cancel to nothing. Its scale is then that of the site's other rows."""
        if expected.shape[1] >= t.FEW_FEATURES or not bool(counted.any()):
            return 0.0
        rows = widen(expected[counted]).nan_to_num(0.0, 0.0, 0.0)
        size = float(norms(rows).square().mean().sqrt())
        return self._scales.setdefault((record.module, record.io, record.slot), size)

    def _integers(self, pair: Pair, floats: list[Pair], known: list[Selection]) -> Measured:
        """Integers must be equal, except that experts are a set, and a tie goes either way."""
        ours, theirs = (self.rows(pair.record, x).long() for x in (pair.recorded, pair.computed))
        counted, unknown = self.counted(pair.record), None
        if pair.record.is_choice:
            ours, theirs = ours.sort()[0], theirs.sort()[0]
        wrong = (ours != theirs).any(-1) & counted
        if pair.record.is_choice and bool(wrong.any()):
            tied = self._ties(ours, theirs, floats, known)
            if tied is None:
                unknown = "it chooses other experts, and its selection scores could not be seen"
            wrong = torch.zeros_like(wrong) if tied is None else wrong & ~tied
        return Measured(pair.record, "integer", wrong.double(), wrong.double()[counted], unknown)

    def _ties(
        self, ours: torch.Tensor, theirs: torch.Tensor, floats: list[Pair], known: list[Selection]
    ) -> torch.Tensor | None:
        """The router's logits, of this call or of the one before, show how far it really rounded.
        They also stand in for the scores of a router that chooses without `topk`.
        """
        slack, k = None, theirs.shape[1]
        for pair in floats:
            recorded, logits = (
                widen(as_rows(x, pair.record)) for x in (pair.recorded, pair.computed)
            )
            if len(logits) == len(ours) and logits.shape[1] > max(k, int(theirs.max())):
                if not known or logits.shape == known[-1].scores.shape:
                    slack = (recorded - logits).nan_to_num(0.0, 0.0, 0.0).abs().amax(-1)
                known = [Selection(logits, logits.argsort(descending=True)[:, :k]), *known]
                break
        return proved_ties(ours, theirs, known, self.u, slack)
