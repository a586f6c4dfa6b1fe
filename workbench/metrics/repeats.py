"""Does a side differ from itself? The first site that does had the same inputs in both runs."""

from __future__ import annotations

import torch

from workbench.base.text import module_name, percent
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import Finding, SideName, at_row
from workbench.metrics.observation import Observation
from workbench.trace.reader import Trace
from workbench.trace.schema import Record
from workbench.verdict.evidence import Check, Evidence


def row_differences(trace: Trace, first: Record, again: Record) -> torch.Tensor:
    """Per real row; zero where the two runs gave the same values, NaN included."""
    one, two = (as_rows(trace.read(record), record) for record in (first, again))
    same = ((one == two) | (one.isnan() & two.isnan())).all(-1)
    rows = trace.rows(first)
    same |= torch.tensor(rows.padding if rows else [False])
    return torch.where(same, 0.0, relative_error(two, one))


def first_unrepeatable(trace: Trace, side: SideName) -> Finding | None:
    runs = range(1, trace.manifest.detail.repeats)
    first_run = [record for record in trace.manifest.tensors if runs and record.run == 0]
    for record in sorted(first_run, key=lambda r: (r.order, r.rank)):
        others = [
            row_differences(trace, record, again)
            for run in runs
            for again in trace.find(record.key, run)
            if (again.rank, again.shape) == (record.rank, record.shape)
        ]
        errors = torch.stack(others).amax(0) if others else torch.zeros(1)
        if bool(errors.any()):
            worst = float(errors.max())
            what = f"differs from itself by up to {percent(worst)} between runs on the same input"
            row = int(errors.nonzero()[0])
            return at_row(trace, side, record, row, "nondeterminism", what).replace(error=worst)
    return None


def is_past_rounding(trace: Trace, noise: Finding) -> bool:
    """Sums in a varying order, as atomic adds make them, stay within a few roundings."""
    u = t.roundoff(trace)
    floor = t.FLOOR_FP32 if t.is_fine(u) else t.FLOOR_PARENT
    return (noise.error or 0.0) > t.MARGIN * floor * u


def with_noise_set_apart(
    seen: Observation, evidence: Evidence, found: list[Finding]
) -> list[Finding]:
    """The findings, with any that a side's own noise explains turned into `nondeterminism`."""
    runs = {side: trace.manifest.detail.repeats for side, trace in seen.traces.items()}
    if max(runs.values()) == 1:
        evidence.checks.append(Check("Repeatability", False, "each side ran once"))
    for side in (side for side, number in runs.items() if number > 1):
        trace = seen.traces[side]
        noise = first_unrepeatable(trace, side)
        detail = f"{runs[side]} runs are identical"
        if noise is not None:
            evidence.unrepeatable.append(noise)
            detail = f"{module_name(noise.module or '')} {noise.what}"
            here = [f for f in found if (f.side, f.module) == (side, noise.module)]
            large = any((noise.error or 0) > (f.error or 0) / t.MARGIN for f in here)
            if large or is_past_rounding(trace, noise):
                noise = noise.replace(birth=any(f.birth for f in here))
                why = "That is noise within one side, not a difference between the two"
                found = [f for f in found if f not in here] + [noise.replace(why=why)]
            else:
                evidence.notes.append(f"In {side.upper()}, {detail}, within rounding.")
        evidence.checks.append(Check(f"Repeatability of {side.upper()}", True, detail))
    return found
