"""`Investigation`: what a finished comparison leaves for later questions."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from workbench.metrics.findings import SideName
from workbench.metrics.observation import Observation
from workbench.reference.model import Reference
from workbench.replay.replay import Replay
from workbench.runner.sides import Side
from workbench.verdict.evidence import Evidence


@dataclass(frozen=True)
class Investigation:
    """The evidence, with what it takes to run the models again."""

    seen: Observation
    sides: dict[SideName, Side]
    device: torch.device
    reference: Reference | None
    replays: dict[SideName, Replay]
    evidence: Evidence
    loudest: tuple[tuple[int, ...], ...] = ()  # the search's inputs with the largest values
