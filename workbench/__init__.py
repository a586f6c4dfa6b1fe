"""Find where, and why, a model that works under one configuration breaks under another.

Only `__all__` is public. Names load at first use, so importing this imports neither torch nor an
engine.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.analysis.verdict import Verdict
    from workbench.api import assert_agree, audit, capture, compare, fp16_overflows, what_if
    from workbench.base.errors import UsageError
    from workbench.bisection import bisect
    from workbench.config.prompts import read_prompts
    from workbench.config.settings import Config
    from workbench.diagnosis.check import check
    from workbench.engines.interventions import keep_in_fp32
    from workbench.result import Result
    from workbench.sweeps import sweep
    from workbench.trace.reader import Trace
    from workbench.widgets.workbench import Workbench

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Result",
    "Trace",
    "UsageError",
    "Verdict",
    "Workbench",
    "assert_agree",
    "audit",
    "bisect",
    "capture",
    "check",
    "compare",
    "fp16_overflows",
    "keep_in_fp32",
    "read_prompts",
    "sweep",
    "what_if",
]

_HOMES = {
    "Config": "config.settings",
    "Result": "result",
    "Trace": "trace.reader",
    "UsageError": "base.errors",
    "Verdict": "analysis.verdict",
    "Workbench": "widgets.workbench",
    "sweep": "sweeps",
    "bisect": "bisection",
    "check": "diagnosis.check",
    "keep_in_fp32": "engines.interventions",
    "read_prompts": "config.prompts",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
