"""What the diagnosis adds to an observation, as plain data that the views can show."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.metrics.findings import Finding, SideName
from workbench.replay.states import Added
from workbench.search.trials import CureSearch
from workbench.trace.schema import Operation


@dataclass(frozen=True)
class Check:
    """One step of the method, and what came of it."""

    name: str
    ran: bool
    detail: str


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    added: dict[SideName, dict[str, Added]] = field(default_factory=dict)
    replayed: bool = False  # every site of both sides was judged
    # A sound model's divergence, per site. Only the figure needs it, so it is measured on demand.
    band: Callable[[], dict[str, float]] = dict
    overflows: list[Operation] = field(default_factory=list)  # the worst in each module
    unrepeatable: list[Finding] = field(default_factory=list)
    cost: dict[str, float] = field(default_factory=dict)  # of quantising, per module
    suspect: Finding | None = None  # where to look, when nothing is proved
    closer_look: str | None = None  # after fingerprints: the layers to capture in full
    doubt: str | None = None  # why the lack of a finding would prove nothing
    cure: CureSearch | None = None
