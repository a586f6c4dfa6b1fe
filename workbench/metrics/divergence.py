"""Relative error, B against A, for each site and token."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from workbench.metrics.align import Alignment, row_count, row_width
from workbench.metrics.dtypes import limits
from workbench.metrics.images import charge, patch_pairs
from workbench.metrics.logits import shift
from workbench.trace.fingerprint import PROJECTED, estimated_error, fingerprint
from workbench.trace.schema import Record


def norms(rows: torch.Tensor) -> torch.Tensor:
    """`[tokens, features]` to `[tokens]` in float64, safe from overflow and underflow."""
    quick = torch.linalg.vector_norm(rows, dim=-1).double()
    if rows.dtype == torch.float64 or not len(quick):
        return quick
    low, high = map(float, torch.aminmax(quick))
    if low > 1e-15 and high < 1e18:
        return quick
    if high == 0 and not any(map(float, torch.aminmax(rows))):  # where two runs are the same
        return quick
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64)


def widen(rows: torch.Tensor) -> torch.Tensor:
    return rows if rows.dtype == torch.float64 else rows.float()


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Per row. A row with inf or NaN gives inf, never NaN, which would pass any threshold.

    A -inf that both sides hold in the same place is a mask, and is left out. A row of one value,
    such as a logprob, can be next to zero, so it counts as no smaller than the RMS of all rows.
    """
    value, reference = widen(value), widen(reference)
    gap, size = norms(value - reference), norms(reference)
    if not bool(gap.isfinite().all()):
        masked = value.isneginf() & reference.isneginf()
        value, reference = value.masked_fill(masked, 0), reference.masked_fill(masked, 0)
        gap, size = norms(value.double() - reference.double()), norms(reference)
    if reference.shape[-1] == 1:
        size = size.maximum(size.nan_to_num(0.0, 0.0).square().mean().sqrt())
    error = gap / torch.where(size > 0, size, gap)  # against a row of zeros, anything is 100% off
    return torch.where(gap == 0, 0.0, error).nan_to_num(math.inf, math.inf)


def logit_error(value: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    value, reference = widen(value), widen(reference)
    return relative_error(value - shift(value, reference), reference)


def _flushed(value: torch.Tensor, other: torch.Tensor, dtype: str) -> int:
    """How many of `value` are zero where the other side holds a number too small for `dtype`."""
    if value.dtype == other.dtype or dtype != "float16":
        return 0
    return int(((value == 0) & (other != 0) & (other.abs() < limits(dtype).tiny)).sum())


@dataclass(frozen=True)
class Divergence:
    errors: np.ndarray  # per aligned token; NaN where this site has no such row
    flushed_a: int = 0
    flushed_b: int = 0

    @cached_property
    def measured(self) -> np.ndarray:
        return self.errors[~np.isnan(self.errors)]

    @property
    def worst(self) -> float:
        return float(self.measured.max())

    @property
    def median(self) -> float:
        return float(np.sort(self.measured)[len(self.measured) // 2])


def _grouped(records: Iterable[Record]) -> dict[tuple[int, str, int], list[Record]]:
    groups: dict[tuple[int, str, int], list[Record]] = {}
    for record in records:
        if record.is_float and record.stream is not None and record.form != "top_logits":
            groups.setdefault((record.call, record.slot, row_width(record)), []).append(record)
    return groups


def _without_token_axes(alignment: Alignment, in_b: Iterable[Record], errors: np.ndarray) -> None:
    """A table of position biases, say. Its error is charged to every token of its step."""
    a, b = alignment.a, alignment.b
    if a.manifest.steps != b.manifest.steps:
        return
    for record in in_b:
        counterparts = [other for other in a.find(record.key) if other.shape == record.shape]
        if record.is_float and record.stream is None and not record.axes and counterparts:
            ours, theirs = b.read(record), a.read(counterparts[0])
            error = relative_error(ours.reshape(1, -1), theirs.reshape(1, -1))
            numbers = alignment.numbers(b, dataclasses.replace(record, stream="decoder"))
            numbers = numbers[numbers >= 0]
            errors[numbers] = np.fmax(errors[numbers], float(error))


def _of_patches(
    alignment: Alignment, prompt: int, a: Record, b: Record, errors: np.ndarray
) -> None:
    rows_a, rows_b = (
        trace.read_rows(r, 0, row_count(r)) for trace, r in ((alignment.a, a), (alignment.b, b))
    )
    if a.form == b.form == "values":
        error = relative_error(rows_b, rows_a)
    else:
        both = ((rows_b, b), (rows_a, a))
        error = estimated_error(*(fingerprint(x) if r.form == "values" else x for x, r in both))
    charge(errors, alignment, prompt, error.numpy())


def diverge(
    alignment: Alignment, in_a: Iterable[Record], in_b: Iterable[Record], logits: bool = False
) -> Divergence | None:
    """The worst error of each token over a site's tensors; None if none could be matched.

    Of `logits`, a constant for each token is left out.
    """
    errors = np.full(len(alignment.tokens), np.nan)
    flushed_a = flushed_b = 0
    groups_a = _grouped(in_a)
    for key, ours in _grouped(in_b).items():
        theirs = groups_a.get(key, [])
        for numbers, rows_a, rows_b in alignment.paired(theirs, ours):
            exact = theirs[0].form == ours[0].form == "values"
            if exact:
                error = (logit_error if logits else relative_error)(rows_b, rows_a)
            else:
                level = fingerprint(torch.ones(1, key[2]))[0, PROJECTED] if logits else None
                error = estimated_error(rows_b, rows_a, level)
            errors[numbers] = np.fmax(errors[numbers], error.numpy())
            if exact:
                flushed_a += _flushed(rows_a, rows_b, theirs[0].dtype)
                flushed_b += _flushed(rows_b, rows_a, ours[0].dtype)
    if np.isnan(errors).all():
        for prompt, a, b in patch_pairs(alignment.a, alignment.b, in_a, in_b):
            _of_patches(alignment, prompt, a, b, errors)
    if np.isnan(errors).all() and not alignment.parted:
        _without_token_axes(alignment, in_b, errors)
    return None if np.isnan(errors).all() else Divergence(errors, flushed_a, flushed_b)
