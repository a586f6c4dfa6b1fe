"""The largest trace that is written or opened. Workers import this: standard library only."""

from __future__ import annotations

import os
from contextlib import suppress

from workbench.base.errors import UsageError

LIMIT_VARIABLE = "WORKBENCH_MAX_TRACE_GIB"
_DEFAULT_GIB = 64


def limit_gib() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GIB)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"{LIMIT_VARIABLE} is {text!r}. Give a number of GiB, such as 200.")
