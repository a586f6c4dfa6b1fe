"""The error of one recorded tensor against what the reference computed in its place.

A decode step's tensors have a row or two, so many of them wait and are measured together.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np
import torch

from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, blocks, row_count
from workbench.metrics.divergence import norms, widen
from workbench.metrics.dtypes import compute_dtype, limits, roundoff
from workbench.metrics.logits import logit_sites
from workbench.metrics.nonfinite import NonFinite
from workbench.replay.errors import Measure, Rows, row_errors
from workbench.replay.moe import Selection, proved_ties
from workbench.replay.pinning import Pair, RowBlocks
from workbench.replay.results import Reason
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, Record
from workbench.trace.shards import cut

_FLOAT_MEASURES: tuple[Measure, ...] = ("token", "kl", "channel", "added")
_BATCH = 2**18  # elements, few enough to stay in the processor's cache


@dataclass(frozen=True)
class Measured:
    """For each token, on the host. Padding and descendants of an inf or NaN count as zero."""

    record: Record
    measure: Measure
    errors: torch.Tensor  # relative, forgiving what lies below the dtype's smallest normal number
    worst: float
    raw: torch.Tensor | None = None  # relative, forgiving nothing; NaN where a row does not count
    unknown: Reason | None = None  # why some rows could not be measured
    shifted: bool = False  # these are logits that differ by a constant for each token


@dataclass(frozen=True)
class _Waiting:
    record: Record
    counted: torch.Tensor
    rows: Rows


class Measurer:
    """Use `add` as a run's `visit`, and `take` what was measured once the run is over."""

    def __init__(
        self, trace: Trace, nonfinite: NonFinite, own_shard_only: bool = False, least_u: float = 0.0
    ) -> None:
        self.trace, self._nonfinite, self._own_shard_only = trace, nonfinite, own_shard_only
        self.u = max(roundoff(trace), least_u)
        self.tiny = float(limits(compute_dtype(trace)).tiny)
        self.logits = logit_sites(trace)
        self._waiting: dict[object, list[_Waiting]] = {}
        self._sizes: dict[object, int] = {}
        self._done: list[Measured] = []
        self._counted: dict[object, torch.Tensor] = {}
        self._scores: list[Pair] = []
        self._scales: dict[tuple[str, str, str], float] = {}

    def counted(self, record: Record) -> torch.Tensor:
        """Which rows of a tensor can be held against its owner."""
        rows = self.trace.rows(record)
        if rows is None:
            prompts = range(len(self.trace.manifest.sequences))
            counts = not any(self._nonfinite.excuses(record, p) for p in prompts)
            return torch.full((row_count(record),), counts)
        tainted = set(rows.prompt if self._nonfinite.tainted else ())
        excused = frozenset(p for p in tainted if self._nonfinite.excuses(record, p))
        key = (record.step, record.stream, record.window, excused)
        if key not in self._counted:
            cells = zip(rows.prompt, rows.padding)
            self._counted[key] = torch.tensor([not pad and p not in excused for p, pad in cells])
        return self._counted[key]

    def rows(self, record: Record, tensor: torch.Tensor) -> torch.Tensor:
        own = self._own_shard_only and record.shard is not None
        return as_rows(cut(tensor, record.shard) if own and record.shard else tensor, record)

    def is_logits(self, record: Record) -> bool:
        return record.module in self.logits and (record.io, record.slot) == ("out", PRIMARY)

    def floats(self, *calls: list[Pair]) -> list[Measured]:
        for pairs in calls:
            self.add(pairs)
        return self.take()

    def add(self, pairs: list[Pair]) -> None:
        """The floating-point tensors that entered, or left, one call."""
        choices = [pair for pair in pairs if not pair.record.is_float]
        for pair in (pair for pair in pairs if pair.record.is_float):
            record = pair.record
            actual, expected = self.rows(record, pair.recorded), self.rows(record, pair.computed)
            counted = self.counted(record)
            counted = counted if pair.focus is None else counted & pair.focus
            routing = next((c for c in choices if c.recorded.shape == pair.recorded.shape), None)
            if routing is not None:  # weights of the chosen experts: compare expert by expert
                ids = (self.rows(routing.record, x) for x in (routing.recorded, routing.computed))
                ours, theirs = (x.sort(-1) for x in ids)
                actual, expected = actual.gather(1, ours[1]), expected.gather(1, theirs[1])
                counted = counted & (ours[0] == theirs[0]).all(-1).cpu()
            given = None if pair.given is None else self.rows(record, pair.given)
            least = self._least(record, expected, counted)
            rows = Rows(actual, expected, given, self.is_logits(record), least)
            if actual.numel() < _BATCH:
                self._wait(record, counted, rows)
            else:
                parts = (_part(rows, some) for some in starmap(slice, blocks(*actual.shape)))
                self._in_parts(record, counted, parts)

    def add_integers(self, pairs: list[Pair], known: list[Selection]) -> None:
        """The other tensors of a call. Give it every call, in order."""
        floats = [pair for pair in pairs if pair.record.is_float]
        for pair in (pair for pair in pairs if not pair.record.is_float):
            self._done.append(self._integers(pair, floats + self._scores, known))
        if pairs[0].record.io == "out":
            self._scores = floats

    def add_streamed(self, record: Record, row_blocks: RowBlocks) -> None:
        """A wide tensor whose rows arrive in turn."""
        whole = (Rows(*both, None, self.is_logits(record)) for both in row_blocks)
        parts = (_part(x, slice(*some)) for x in whole for some in blocks(*x.actual.shape))
        self._in_parts(record, self.counted(record), parts)

    def take(self) -> list[Measured]:
        for kind in list(self._waiting):
            self._flush(kind)
        done, self._done, self._scores = self._done, [], []
        return done

    def _wait(self, record: Record, counted: torch.Tensor, rows: Rows) -> None:
        """The rows are copied, since the model may go on to write to them."""
        actual, expected, given = rows.actual, rows.expected, rows.given
        dtypes = (actual.dtype, expected.dtype, given is None or given.dtype)
        kind = (actual.shape[1], dtypes, rows.is_logits)
        copy = None if given is None else given.clone()
        own = Rows(actual.clone(), expected.clone(), copy, rows.is_logits, rows.least)
        self._waiting.setdefault(kind, []).append(_Waiting(record, counted, own))
        self._sizes[kind] = self._sizes.get(kind, 0) + actual.numel()
        if self._sizes[kind] >= _BATCH:
            self._flush(kind)

    def _flush(self, kind: object) -> None:
        waiting = self._waiting.pop(kind)
        del self._sizes[kind]
        parts = [one.rows for one in waiting]
        actual, given = torch.cat([x.actual for x in parts]), [x.given for x in parts]
        least = np.repeat([x.least for x in parts], [x.actual.shape[0] for x in parts])
        joined = Rows(
            actual,
            torch.cat([x.expected for x in parts]),
            None if given[0] is None else torch.cat(given),  # type: ignore[arg-type]
            parts[0].is_logits,
            torch.from_numpy(least).to(actual.device),
        )
        found = row_errors(joined, self.u, self.tiny)
        self._share(found, [one.record for one in waiting], [one.counted for one in waiting])

    def _in_parts(self, record: Record, counted: torch.Tensor, parts: Iterable[Rows]) -> None:
        found = [row_errors(rows, self.u, self.tiny) for rows in parts]
        joined = {
            name: torch.cat([f.get(name, torch.zeros_like(f["raw"], dtype=bool)) for f in found])  # type: ignore[arg-type]
            for name in {name for f in found for name in f}
        }
        self._share(joined, [record], [counted])

    def _share(
        self, found: dict[str, torch.Tensor], records: list[Record], each: list[torch.Tensor]
    ) -> None:
        """Deal the rows of a batch out to the tensors that they came from."""
        sizes = [rows.shape[0] for rows in each]
        counted, starts = torch.cat(each), np.cumsum([0, *sizes[:-1]])
        unknown, shifted = (
            np.logical_or.reduceat((found.get(flag, False) & counted).numpy(), starts).tolist()
            for flag in ("unknown", "shifted")
        )
        raws = found["raw"].where(counted, math.nan).split(sizes)
        for measure in (measure for measure in _FLOAT_MEASURES if measure in found):
            errors = found[measure].nan_to_num(math.inf, math.inf).where(counted, 0)
            worsts = np.maximum.reduceat(errors.numpy(), starts).tolist()
            if measure != "token" and not any(worsts):
                continue
            for n, (record, rows, worst) in enumerate(zip(records, errors.split(sizes), worsts)):
                if measure == "token":
                    why = Reason.NONFINITE_REFERENCE if unknown[n] else None
                    self._done.append(
                        Measured(record, measure, rows, worst, raws[n], why, shifted[n])
                    )
                elif worst:
                    self._done.append(Measured(record, measure, rows, worst))

    def _least(self, record: Record, expected: torch.Tensor, counted: torch.Tensor) -> float:
        """A narrow row can cancel to nothing. Its scale is then that of the site's other rows."""
        if expected.shape[1] >= t.FEW_FEATURES or not bool(counted.any()):
            return 0.0
        rows = widen(expected.cpu()[counted]).nan_to_num(0.0, 0.0, 0.0)
        size = float(norms(rows).square().mean().sqrt())
        return self._scales.setdefault((record.module, record.io, record.slot), size)

    def _integers(self, pair: Pair, floats: list[Pair], known: list[Selection]) -> Measured:
        """Integers must be equal, except that experts are a set, and a tie goes either way."""
        ours, theirs = (
            self.rows(pair.record, x.cpu()).long() for x in (pair.recorded, pair.computed)
        )
        counted, unknown = self.counted(pair.record), None
        is_result = self.trace.is_result(pair.record)
        # One expert for each of single tokens has the shape of their ids, or of their positions.
        was_selected = any(torch.equal(selection.chosen, theirs) for selection in known)
        is_choice = (pair.record.is_choice or was_selected) and not is_result
        if is_choice:
            ours, theirs = ours.sort()[0], theirs.sort()[0]
        wrong = (ours != theirs).any(-1) & counted
        if is_result:  # a few can be ties, as a quantiser's are: see the gap for those
            wrong &= ours.numel() >= t.FEW_FEATURES and 2 * (ours != theirs).sum() > ours.numel()
        if is_choice and bool(wrong.any()):
            tied = self._ties(ours, theirs, floats, known)
            if tied is None:
                unknown = Reason.UNSEEN_ROUTER_SCORES
            wrong = torch.zeros_like(wrong) if tied is None else wrong & ~tied
        return Measured(
            pair.record,
            "integer",
            wrong.double(),
            float(wrong.any()),
            wrong.double().where(counted, math.nan),
            unknown,
        )

    def _ties(
        self, ours: torch.Tensor, theirs: torch.Tensor, floats: list[Pair], known: list[Selection]
    ) -> torch.Tensor | None:
        """The router's logits, of this call or of the one before, show how far it really rounded.
        They also stand in for the scores of a router that chooses without `topk`.
        """
        slack, k = None, theirs.shape[1]
        for pair in floats:
            recorded, logits = (
                widen(as_rows(x.cpu(), pair.record)) for x in (pair.recorded, pair.computed)
            )
            if len(logits) == len(ours) and logits.shape[1] > max(k, int(theirs.max())):
                if not known or logits.shape == known[-1].scores.shape:
                    slack = (recorded - logits).nan_to_num(0.0, 0.0, 0.0).abs().amax(-1)
                known = [Selection(logits, logits.argsort(descending=True)[:, :k]), *known]
                break
        return proved_ties(ours, theirs, known, self.u, slack)


def _part(rows: Rows, some: slice) -> Rows:
    given = None if rows.given is None else rows.given[some]
    return replace(rows, actual=rows.actual[some], expected=rows.expected[some], given=given)
