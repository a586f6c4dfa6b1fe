"""Logits mean the same after a constant is added to all of a token's."""

from __future__ import annotations

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.align import row_width
from workbench.metrics.dtypes import roundoff
from workbench.trace.fingerprint import PROJECTED
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, Record

_LAST_SITES = 4


def logit_sites(trace: Trace) -> set[str]:
    """The root, and each site before it that gives the logits or a multiple of them. A head with a
    soft cap after it is not one: there, a constant matters.
    """

    def last_row(name: str) -> tuple[Record, torch.Tensor] | None:
        for record in trace.sites.get(name, []):
            if record.slot == PRIMARY and record.is_float and record.stream == "decoder":
                rows = trace.rows(record)
                assert rows is not None
                real = max((n for n, pad in enumerate(rows.padding) if not pad), default=0)
                row = trace.read_rows(record, real, real + 1)[0].double().nan_to_num(0.0, 0.0, 0.0)
                return record, row if record.form == "values" else row[PROJECTED]
        return None

    if not trace.generates:
        return set()
    root, names = last_row(ROOT), set()
    for name in list(trace.sites)[-_LAST_SITES:]:
        own = last_row(name)
        if root and own and row_width(own[0]) == row_width(root[0]):
            x, y = own[1], root[1]
            if (y - x * (x @ y) / (x @ x)).norm() <= t.TWO_ROUNDINGS * roundoff(trace) * y.norm():
                names.add(name)
    return names | {ROOT}


def shift(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """`[tokens, 1]`: the constant by which each token's logits differ."""
    return (actual - expected).nan_to_num(0.0, 0.0, 0.0).mean(-1, keepdim=True)
