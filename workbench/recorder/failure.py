"""From an exception to the outcome that a trace stores."""

from __future__ import annotations

import traceback
from dataclasses import replace

from workbench.base.errors import one_line, root_cause
from workbench.trace.schema import Outcome


def from_exception(
    error: BaseException, loaded: bool, module: str | None = None, step: int | None = None
) -> Outcome:
    cause = root_cause(error)
    message = one_line(cause)
    if cause is not error:
        message += f" (raised as {one_line(error, 200)})"
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    where = Outcome("failed", "runtime" if loaded else "load", message, text, module, step)
    return replace(where, exception=type(cause).__name__)
