"""`Comparison`: the observation, the evidence and the verdict, which is all that a view needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.explain.lens import Reading
from workbench.metrics.heads import Probe
from workbench.metrics.observation import Observation, Site
from workbench.search.triage import Triage
from workbench.search.trials import CureSearch
from workbench.verdict.evidence import Evidence
from workbench.verdict.summary import Account, Verdict, describe
from workbench.views.command import Repeat

Row = dict[str, str | int | float | None]  # docs/read-a-verdict.md lists the columns


@dataclass(frozen=True)
class Comparison:
    seen: Observation
    evidence: Evidence
    repeat: Repeat
    cure: CureSearch | None = None
    probe: Probe | None = None  # gives the order of heads in a fused projection
    lens: Sequence[Reading] = ()
    triage: Triage | None = None
    cure_obstacle: str | None = None  # why no cure can be sought

    @cached_property
    def _described(self) -> tuple[Verdict, Account]:
        return describe(self.seen, self.evidence)

    @property
    def verdict(self) -> Verdict:
        return self._described[0]

    @property
    def account(self) -> Account:
        return self._described[1]

    @property
    def only_logprobs(self) -> bool:
        """Whether there are tokens to show, and no layers."""
        return self.seen.has_logprobs and self.verdict.module is None

    @cached_property
    def guilty_token(self) -> int | None:
        """Among the aligned tokens: where the verdict points, or else where harm is greatest."""
        seen, verdict = self.seen, self.verdict
        tokens, own = seen.alignment.tokens, seen.divergences.get(str(verdict.module))
        places = [n for n, token in enumerate(tokens) if verdict.prompt in (None, token.prompt)]
        named = [n for n in places if tokens[n].position == verdict.position]
        named = [n for n in named if own is None or not np.isnan(own.errors[n])]
        if named or not places:
            return next(iter(named), None)
        errors = own.errors if own and verdict.prompt is None else seen.kl
        return places[int(np.nan_to_num(errors[places], nan=-1.0).argmax())]

    @property
    def guilty_prompt(self) -> int:
        if self.verdict.prompt is not None:
            return self.verdict.prompt
        token = self.guilty_token
        return 0 if token is None else self.seen.alignment.tokens[token].prompt

    def names(self) -> list[dict[str, str]]:
        """Of a port or a dump: a row for each module that was matched, in execution order."""
        return [
            {"module": name, "own_module": module.engine_name, "matched_by": module.matched_by}
            for trace in self.seen.traces.values()
            for name in trace.sites
            if (module := trace.modules[name]).matched_by
        ]

    def rows(self) -> list[Row]:
        """A row for each site. NaN means not measured; a non-finite value gives an error of inf."""
        return [self._row(site) for site in self.seen.sites]

    def _row(self, site: Site) -> Row:
        name, divergence = site.module.name, site.divergence
        row: Row = {
            "module": name,
            "layer": site.module.layer,
            "error": divergence.worst if divergence else math.nan,
            "median_error": divergence.median if divergence else math.nan,
        }
        for side, trace in self.seen.traces.items():
            extent, result = getattr(site, side), self.evidence.results[side][name]
            row |= {
                f"max_abs_{side}": extent.largest if extent else math.nan,
                f"nonfinite_{side}": extent.nonfinite if extent else 0,
                f"flushed_{side}": getattr(divergence, f"flushed_{side}", 0),
                f"added_{side}": result.error,
                f"allowed_{side}": result.allowed if result.is_measured else math.nan,
                f"dtype_{side}": trace.sites[name][0].ran_in if extent else None,
                f"kernel_{side}": trace.modules[name].kernel if extent else None,
            }
        row["quantization_cost"] = self.evidence.cost.get(name, math.nan)
        return row | {
            f"state_{side}": own[name].state for side, own in self.evidence.results.items()
        }
