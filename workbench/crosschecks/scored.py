"""What the judgement of a side by its logprobs gives."""

from __future__ import annotations

from dataclasses import dataclass, field

from workbench.config.conditions import Conditions
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Finding


@dataclass(frozen=True)
class Tolerance:
    rounding: str
    dtype: str
    median: float  # the reference's own error under that rounding, for the median token
    worst: float
    margin: float = t.MARGIN  # for the median token


@dataclass(frozen=True)
class Scored:
    findings: list[Finding]  # the first bad token, if there is one
    trigger: Conditions  # each was in every wrong run, and the same prompt was right without it
    outcomes: dict[Conditions, bool]  # whether each set of conditions that ran was right
    worst: float  # in nats: the side's worst token
    allowed: float
    errors: tuple[tuple[float, ...], ...] = ()  # of each sequence's generated tokens
    conditions: tuple[Conditions, ...] = ()  # of each sequence
    first: tuple[int, int] | None = None  # the finding's sequence and generated token
    against: str = "the checkpoint's in float32"  # the logprobs that `errors` are measured from
    rounding: str = "rounding"  # what `allowed` allows for
    quantised: bool = False  # `allowed` allows for weights that are coarser than the checkpoint's
    gaps: tuple[tuple[str, str, str], ...] = ()  # what, why and the next step
    tolerance: Tolerance | None = None
    # Of rollouts: RL's own figures, for them and for a healthy run, and the gist of those in words.
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    remarks: str = ""
    by_position: tuple[tuple[float, float, float], ...] = ()  # and their mean errors, in bands
