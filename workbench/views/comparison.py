"""`Comparison`: the observation, the evidence and the verdict, which is all that a view needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.metrics.observation import Observation, Site
from workbench.search.trials import CureSearch
from workbench.verdict.evidence import Evidence
from workbench.verdict.summary import Verdict, describe


@dataclass(frozen=True)
class Comparison:
    seen: Observation
    evidence: Evidence
    command: str  # repeats the run
    cure: CureSearch | None = None

    @cached_property
    def verdict(self) -> Verdict:
        return describe(self.seen, self.evidence)

    def rows(self) -> list[dict[str, Any]]:
        """A row for each site. NaN means not measured; a non-finite value gives an error of inf."""
        return [self._row(site) for site in self.seen.sites]

    def _row(self, site: Site) -> dict[str, Any]:
        name, divergence = site.module.name, site.divergence
        row: dict[str, Any] = {
            "module": name,
            "layer": site.module.layer,
            "error": divergence.worst if divergence else math.nan,
            "median_error": divergence.median if divergence else math.nan,
        }
        for side, trace in self.seen.traces.items():
            extent, added = getattr(site, side), self.evidence.added.get(side, {}).get(name)
            row |= {
                f"max_abs_{side}": extent.max_abs if extent else math.nan,
                f"nonfinite_{side}": extent.nonfinite if extent else 0,
                f"flushed_{side}": getattr(divergence, f"flushed_{side}", 0),
                f"added_{side}": added.error if added else math.nan,
                f"allowed_{side}": added.allowed if added else math.nan,
                f"dtype_{side}": trace.sites[name][0].ran_in if extent else None,
                f"kernel_{side}": trace.modules[name].kernel if extent else None,
            }
        row["quantization_cost"] = self.evidence.cost.get(name, math.nan)
        return row | {
            f"state_{side}": states[name].name for side, states in self.evidence.states.items()
        }
