"""Does a side differ from itself? Each run is judged alone, and then against the others."""

from __future__ import annotations

import torch

from workbench.base.text import percent
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.divergence import relative_error
from workbench.metrics.dtypes import is_fine, roundoff
from workbench.metrics.findings import Finding, SideName, at_row
from workbench.trace.reader import Trace
from workbench.trace.schema import Record


def row_differences(trace: Trace, first: Record, again: Record) -> torch.Tensor:
    """Per real row; zero where the two runs gave the same values, NaN included."""
    one, two = (as_rows(trace.read(record), record) for record in (first, again))
    same = ((one == two) | (one.isnan() & two.isnan())).all(-1)
    rows = trace.rows(first)
    same |= torch.tensor(rows.padding if rows else [False])
    return torch.where(same, 0.0, relative_error(two, one))


def leaps_between_runs(trace: Trace, side: SideName) -> list[Finding]:
    """Where the runs first differ at all, and each later site that parts them far more."""
    runs, leaps, before = range(1, trace.manifest.detail.repeats), [], 0.0
    first_run = [record for record in trace.manifest.tensors if runs and record.run == 0]
    for record in sorted(first_run, key=lambda r: (r.order, r.rank)):
        others = [
            row_differences(trace, record, again)
            for run in runs
            for again in trace.find(record.key, run)
            if (again.rank, again.shape) == (record.rank, record.shape)
        ]
        errors = torch.stack(others).amax(0) if others else torch.zeros(1)
        worst = float(errors.max())
        if worst > t.MARGIN * before:
            what = f"differs from itself by up to {percent(worst)} between runs on the same input"
            row = int((errors > t.MARGIN * before).nonzero()[0])
            leaps.append(
                at_row(trace, side, record, row, "nondeterminism", what).replace(error=worst)
            )
        before = max(before, worst)
    return leaps


def is_past_rounding(trace: Trace, noise: Finding) -> bool:
    """Sums in a varying order, as atomic adds make them, stay within a few roundings."""
    u = roundoff(trace)
    floor = t.FLOOR_FP32 if is_fine(u) else t.MANY_ROUNDINGS
    return (noise.error or 0.0) > t.MARGIN * floor * u


def with_noise_set_apart(
    trace: Trace, leaps: list[Finding], by_run: list[list[Finding]]
) -> list[Finding]:
    """One side's findings. A module that is wrong in some runs only, or by another amount in each,
    gets one of kind `nondeterminism`. `by_run` has what was found in each run by itself.
    """
    found = [finding for run in by_run for finding in run]
    noisy: dict[str | None, Finding] = {}
    for leap in leaps:
        here = [f for f in found if f.module == leap.module]
        large = any((leap.error or 0) > (f.error or 0) / t.MARGIN for f in here)
        # Only the first had the same input in every run.
        if large or (leap is leaps[0] and is_past_rounding(trace, leap)):
            noisy[leap.module] = leap.replace(birth=any(f.birth for f in here))
    for finding in found:
        wrong = sum(any(f.module == finding.module for f in run) for run in by_run)
        if wrong < len(by_run):
            what = f"differs from itself: in {wrong} of {len(by_run)} runs it {finding.what}"
            noisy.setdefault(finding.module, finding.replace(kind="nondeterminism", what=what))
    why = "That is noise within one side, not a difference between the two"
    steady = [finding for finding in by_run[0] if finding.module not in noisy]
    return steady + [finding.replace(why=why) for finding in noisy.values()]
