"""All that was measured of one module's own work, with the tolerance that it is held to."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from workbench.metrics import tolerances as t
from workbench.replay.errors import Measure
from workbench.replay.measure import Measured
from workbench.replay.results import ModuleResult, Reason


@dataclass(frozen=True)
class ModuleErrors:
    module: str
    floor: float  # relative: the rounding error that any module of its sort may have
    rounding: Mapping[Measure, float] = field(default_factory=dict)  # what this one is seen to have
    measured: tuple[Measured, ...] = ()  # token by token, and kept only while it is a suspect
    worst: Mapping[Measure, float] = field(default_factory=dict)
    typical: float = 0.0
    local_kl: float | None = None
    unknown: Reason | None = None  # why some of its work could not be measured
    shifted: bool = False  # its logits differ from the reference's by a constant for each token
    complete: bool = False  # the reference gave each of its outputs

    def having(self, measured: Iterable[Measured]) -> ModuleErrors:
        """The same, with these measurements in place of any others."""
        ordered = tuple(sorted(measured, key=lambda m: m.record.order))
        worst: dict[Measure, float] = {}
        for m in ordered:
            worst[m.measure] = max(worst.get(m.measure, 0.0), m.worst)
        return replace(
            self,
            measured=ordered,
            worst=worst,
            typical=max(typical_errors(ordered).values(), default=0.0),
            unknown=next((m.unknown for m in ordered if m.unknown), None),
            shifted=any(m.shifted for m in ordered),
        )

    def compact(self) -> ModuleErrors:
        """Of a module that is right, the summary is enough."""
        return self if self.faulty else replace(self, measured=())

    def error(self, measure: Measure = "token") -> float:
        return self.worst.get(measure, 0.0)

    def allowed(self, measure: Measure = "token") -> float:
        if measure == "systematic":  # its uncertainty has been taken off, so it needs no margin
            return self.rounding[measure]
        floor = self.floor * (t.CHANNEL_FLOOR if measure == "channel" else 1)
        return t.MARGIN * max(self.rounding.get(measure, 0.0), floor)

    @property
    def excess(self) -> float:
        """The most that any measure is past its tolerance, as a ratio."""
        return max((x / self.allowed(measure) for measure, x in self.worst.items()), default=0.0)

    @property
    def faulty(self) -> bool:
        return self.excess > 1

    def wrong_rows(self, measured: Measured) -> torch.Tensor:
        return (measured.errors > self.allowed(measured.measure)).nonzero()[:, 0]

    def first_fault(self) -> tuple[Measured, int]:
        """The first wrong tensor, by the plainest measure that shows it, and its first bad row."""
        first = next(m for m in self.measured if m.worst > self.allowed(m.measure))
        return first, int(self.wrong_rows(first)[0])

    def result(self, reason: Reason) -> ModuleResult:
        measure = self.first_fault()[0].measure if self.faulty else "token"
        if reason.state == "unjudged" and not self.error(measure):
            return ModuleResult(reason, allowed=self.allowed())
        sizes = (self.error(measure), self.allowed(measure), self.typical)
        return ModuleResult(reason, *sizes, self.local_kl)


def typical_errors(measured: Iterable[Measured]) -> dict[tuple[str, int, str, str], float]:
    """For each place, the error of the median token over all steps."""
    rows: dict[tuple[str, int, str, str], list[torch.Tensor]] = {}
    for m in measured:
        if m.raw is not None:
            rows.setdefault(m.record.place, []).append(m.raw)
    medians = {place: float(torch.cat(raw).nanmedian()) for place, raw in rows.items()}
    return {place: median for place, median in medians.items() if not math.isnan(median)}
