"""What the replay concludes about one module, and why."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from workbench.trace.schema import enclosing

State = Literal["clean", "faulty", "unjudged"]


class Reason(str, Enum):
    """Where several apply to a module, the one that is listed first is given."""

    @staticmethod
    def _generate_next_value_(name: str, *_: object) -> str:
        return name.lower()

    # The module could not be judged.
    NO_REPLAY = auto()
    LEFT_OUT = auto()
    NO_WEIGHTS = auto()
    MIXED_RANKS = auto()
    UNMODELLED_CACHE = auto()
    UNRECORDED_INPUT = auto()
    UNKNOWN_ADAPTER = auto()
    NO_RECURRENT_STATE = auto()
    UNREAD_WEIGHTS = auto()
    OTHER_INPUT_ROUNDING = auto()
    AFTER_A_COMPILED_FAULT = auto()
    MAY_CANCEL = auto()
    OTHER_SIDES_WEIGHTS = auto()
    REFERENCE_IN_DOUBT = auto()
    # It is at fault.
    PAST_TOLERANCE = auto()
    FOUND_BY_ANOTHER_CHECK = auto()
    # Nothing that was measured is wrong, and something could not be measured.
    NONFINITE_REFERENCE = auto()
    UNSEEN_ROUTER_SCORES = auto()
    NONFINITE_INPUT = auto()
    INSIDE_A_FAULT = auto()
    NO_COUNTERPART = auto()
    # It is right.
    CONVENTION = auto()
    WITHIN_TOLERANCE = auto()

    @property
    def state(self) -> State:
        if self in (Reason.PAST_TOLERANCE, Reason.FOUND_BY_ANOTHER_CHECK):
            return "faulty"
        return "clean" if self in (Reason.CONVENTION, Reason.WITHIN_TOLERANCE) else "unjudged"


@dataclass(frozen=True)
class ModuleResult:
    """The errors are of the module's own work, on exactly the input that it had. They are relative,
    and NaN where nothing was measured.
    """

    reason: Reason
    error: float = math.nan  # of the worst token
    allowed: float = math.nan  # what rounding may add
    typical: float = (
        math.nan
    )  # of the median token, with no allowance for numbers too small to store
    local_kl: float | None = None  # for a module that gives logits

    @property
    def state(self) -> State:
        return self.reason.state

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.error)

    @property
    def excess(self) -> float:
        """Above 1, the module is past its tolerance."""
        return self.error / self.allowed if self.is_measured else 0.0


@dataclass(frozen=True)
class NoReplay:
    """Why a whole side was not replayed."""

    why: str
    next_step: str


def result_of(name: str, results: Mapping[str, ModuleResult]) -> ModuleResult:
    """A module that was not judged alone was judged as a part of the nearest one around it."""
    if name in results:
        return results[name]
    outer = enclosing(name, results)
    if outer is None:
        return ModuleResult(Reason.NO_COUNTERPART)
    is_faulty = results[outer].state == "faulty"
    return ModuleResult(Reason.INSIDE_A_FAULT if is_faulty else results[outer].reason)
