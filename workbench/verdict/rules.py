"""The rules of the verdict. No other place picks a status."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workbench.metrics.findings import Code, Finding
from workbench.replay.results import Reason

Status = Literal["failed", "collapse", "diverge", "inconclusive", "agree"]


@dataclass(frozen=True)
class Gap:
    """Something that the verdict does not cover."""

    code: Code | Reason  # a `Reason` is why some modules were not judged
    subject: str
    why: str
    next_step: str
    matters: bool = True  # False: other evidence shows that it did not change this output

    def __str__(self) -> str:
        return f"{self.subject}: {self.why}. {self.next_step}"


def decide(failed: bool, findings: Sequence[Finding], harmful: bool, gaps: Sequence[Gap]) -> Status:
    """`agree` is what is left when everything that could change the output is accounted for."""
    if failed:
        return "failed"
    if harmful:
        return "collapse"
    if findings:
        return "diverge"
    if any(gap.matters for gap in gaps):
        return "inconclusive"
    return "agree"
