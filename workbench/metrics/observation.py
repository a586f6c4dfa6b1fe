"""All that two traces show by themselves, with no weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.metrics.align import Alignment
from workbench.metrics.divergence import Divergence, diverge
from workbench.metrics.dtypes import roundoff
from workbench.metrics.findings import SideName
from workbench.metrics.harm import Harm, measure_harm
from workbench.metrics.logits import logit_sites
from workbench.metrics.nonfinite import NonFinite, find_nonfinite
from workbench.metrics.question import Setting, settings
from workbench.metrics.ranges import Extent, Ranges
from workbench.trace.reader import Trace
from workbench.trace.schema import Module


@dataclass(frozen=True)
class Site:
    module: Module
    divergence: Divergence | None  # None: it could not be matched
    a: Extent | None  # None: this side did not record it
    b: Extent | None


@dataclass(frozen=True)
class Observation:
    traces: dict[SideName, Trace]
    alignment: Alignment
    sites: list[Site]  # in execution order
    ranges: dict[SideName, Ranges]
    nonfinite: dict[SideName, NonFinite]
    harm: Harm | None
    kl: np.ndarray  # of each aligned token
    settings: list[Setting]
    logit_sites: set[str]  # there, a constant for each token is no difference
    is_audit: bool = False  # the user gave one side, and A is its checkpoint in float32

    def name(self, side: SideName) -> str:
        """For a sentence. Whoever gave only one side knows of no A and B."""
        return {"a": "the reference", "b": "this run"}[side] if self.is_audit else side.upper()

    @property
    def a(self) -> Trace:
        return self.traces["a"]

    @property
    def b(self) -> Trace:
        return self.traces["b"]

    @property
    def roundoff(self) -> float:
        return max(roundoff(self.a), roundoff(self.b))

    @property
    def coarser(self) -> SideName:
        return "a" if roundoff(self.a) > roundoff(self.b) else "b"

    @property
    def estimated(self) -> bool:
        """Whether a side kept fingerprints: errors are then estimates, and counts lower bounds."""
        return any(t.manifest.detail.level == "fingerprint" for t in self.traces.values())

    @property
    def has_logprobs(self) -> bool:
        """Whether a side gave nothing else."""
        return self.a.is_logprobs or self.b.is_logprobs

    @property
    def harmful(self) -> bool:
        return self.harm is not None and self.harm.past_bound

    @cached_property
    def divergences(self) -> dict[str, Divergence]:
        return {module.name: divergence for module, divergence in self.matched}

    @property
    def matched(self) -> list[tuple[Module, Divergence]]:
        return [(site.module, site.divergence) for site in self.sites if site.divergence]


def _execution_order(a: Trace, b: Trace) -> list[str]:
    """The order of the side with more sites, with the other's own put in after their neighbours."""
    longer, shorter = sorted((a, b), key=lambda trace: -len(trace.judged))
    order, previous = list(longer.judged), None
    for name in shorter.judged:
        if name not in longer.judged:
            order.insert(0 if previous is None else order.index(previous) + 1, name)
        previous = name
    return order


def observe(a: Trace, b: Trace, is_audit: bool = False) -> Observation:
    alignment, ranges_a, ranges_b = Alignment(a, b), Ranges(a), Ranges(b)
    sites, logits = [], logit_sites(a) & logit_sites(b)
    known: dict[object, Divergence | None] = {}
    for name in _execution_order(a, b):
        in_a, in_b = a.sites.get(name, []), b.sites.get(name, [])
        # A parent that returns its last child's tensor has that child's divergence.
        data = tuple(tuple(record.stored for record in records) for records in (in_a, in_b))
        if data not in known:
            known[data] = diverge(alignment, in_a, in_b, name in logits)
        module = a.modules[name] if name in a.judged else b.modules[name]
        extents = (ranges_a.site(name) if in_a else None, ranges_b.site(name) if in_b else None)
        sites.append(Site(module, known[data], *extents))
    harm, kl = measure_harm(alignment)
    return Observation(
        traces={"a": a, "b": b},
        alignment=alignment,
        sites=sites,
        ranges={"a": ranges_a, "b": ranges_b},
        nonfinite={
            "a": find_nonfinite(ranges_a, ranges_b, "a"),
            "b": find_nonfinite(ranges_b, ranges_a, "b"),
        },
        harm=harm,
        kl=kl,
        settings=settings(a, b),
        logit_sites=logits,
        is_audit=is_audit,
    )
