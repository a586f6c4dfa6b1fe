"""The rivals: three plain rules on the difference, and a replay with one tolerance. Each names the
first module, in order, that breaks it.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from workbench.metrics.align import Alignment, row_width
from workbench.result import Result
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY

FIXED = "replay with one tolerance, 2%"
# Each says whether two tensors pass. NaN fails every comparison, so it never passes.
RULES: dict[str, Callable[[torch.Tensor, torch.Tensor], bool]] = {
    "cosine under 0.99": lambda a, b: bool(torch.cosine_similarity(a, b, dim=0) >= 0.99),
    "relative squared difference over 1e-3": lambda a, b: bool(
        (a - b).square().sum() <= 1e-3 * a.square().sum()
    ),
    "allclose at 1e-5": lambda a, b: torch.allclose(b, a, rtol=1e-5, atol=1e-5),
}


def first_flagged(a: Trace, b: Trace) -> dict[str, str | None]:
    alignment = Alignment(a, b)
    named: dict[str, str | None] = dict.fromkeys(RULES)
    for module, records in b.sites.items():
        width = row_width(records[0])
        theirs, ours = (
            [
                r
                for r in trace.sites.get(module, [])
                if (r.slot, r.call, row_width(r)) == (PRIMARY, 0, width) and r.stream and r.is_float
            ]
            for trace in (a, b)
        )
        blocks = list(alignment.paired(theirs, ours)) if theirs and ours else []
        if blocks:
            x, y = (torch.cat([block[n] for block in blocks]).double().flatten() for n in (1, 2))
            for rule, passes in RULES.items():
                if named[rule] is None and not passes(x, y):
                    named[rule] = module
        if None not in named.values():
            break
    return named


def first_past_one_tolerance(result: Result, tolerance: float = 0.02) -> str | None:
    """The replay's own errors, so this rival too has conventions and ties taken out."""
    added = result.table.set_index("module")["added_b"]
    return next((name for name in result.trace_b.sites if added.get(name, 0) > tolerance), None)
