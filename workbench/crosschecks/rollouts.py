"""Judge rollouts: are their logprobs further from the checkpoint's than bfloat16 takes them?

They are held against a healthy run, the reference in bfloat16, on a sample of the rollouts and on
any that stand out. A confident token's logprob hardly moves, so each error counts relative to the
probability that the other tokens have.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from workbench.base.text import count, listing, number
from workbench.checkpoint.experts import is_moe
from workbench.crosschecks.emulated import FP8
from workbench.crosschecks.sampled import Sampled, logprobs_in
from workbench.crosschecks.scored import Scored, Tolerance
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import Finding, at_row
from workbench.metrics.question import quantisation
from workbench.reference.model import Reference
from workbench.trace.schema import TEMPERED

_SAMPLE, _SAMPLED_SHARE = 2048, 16  # tokens for the healthy run: so many, or one in so many
_SUSPECTS = 16  # rollouts that get a healthy run of their own
_FEWEST = 32  # tokens, for a median
_PERCENTILES = (1, 50, 99)


def figures(gaps: torch.Tensor, owners: torch.Tensor) -> dict[str, float]:
    """`gaps` are the logarithms of the importance ratios: the checkpoint's over the sampler's."""
    owners, gaps = owners[gaps.isfinite()], gaps[gaps.isfinite()].double()
    if not len(gaps):
        return {}
    ratios, sums = gaps.exp(), owners.bincount(gaps)[owners.unique()]
    spread = ratios.quantile(torch.tensor(_PERCENTILES).double() / 100).tolist()
    found = {
        "tokens": len(gaps),
        "KL, k1": -gaps.mean(),
        "KL, k2": gaps.square().mean() / 2,
        "KL, k3": (gaps.expm1() - gaps).mean(),
        "mean |logprob difference|": gaps.abs().mean(),
        "ratio, least": ratios.min(),
        **{f"ratio, percentile {at}": value for at, value in zip(_PERCENTILES, spread)},
        "ratio, largest": ratios.max(),
        "effective sample size, as a share": ratios.mean().square() / ratios.square().mean(),
        "RMS of a rollout's log ratio": sums.square().mean().sqrt(),
    }
    return {name: float(value) for name, value in found.items()}


class RolloutJudge:
    def __init__(self, reference: Reference) -> None:
        """A is the checkpoint in float32, on the same tokens."""
        self.reference, self.file = reference, Sampled(reference.traces["b"])
        self.exact = logprobs_in(reference.traces["a"])
        self.tempered = int(TEMPERED in reference.traces["a"].manifest.effective)
        if not self.exact.isfinite().all():
            raise ArithmeticError("the checkpoint in float32 gives inf or NaN")
        self.scale = 1 - self.exact.exp() + t.SURE_TOKEN
        self.errors = self.errors_of(self.exact)
        self.healthy = torch.full_like(self.exact, torch.nan)
        self._has_healthy: set[int] = set()
        self.sample = self.file.sample(max(_SAMPLE, len(self.exact) // _SAMPLED_SHARE))
        self._run_healthy(self.sample)

    def errors_of(self, truth: torch.Tensor) -> torch.Tensor:
        nats = ((self.file.logprobs - truth).abs() - self.file.blur).clamp(min=0)
        return (nats / self.scale).nan_to_num(math.inf, math.inf) * self.file.is_scored

    def _of_reference(
        self, dtype: torch.dtype, chosen: Sequence[int], tip: float = 0.0
    ) -> torch.Tensor:
        lazy = self.reference.model("b", dtype, as_loaded=True, exact=bool(tip))
        return self.file.under(lazy.model, lazy.device, chosen, tip)[self.tempered]

    def _run_healthy(self, chosen: Sequence[int]) -> None:
        if new := sorted({*chosen} - self._has_healthy):
            own = self._of_reference(torch.bfloat16, new)
            self.healthy = own.where(self.file.rows_of(new), self.healthy)
            self._has_healthy |= {*new}

    @property
    def rounding(self) -> torch.Tensor:
        """The healthy run's errors, where it ran."""
        return (self.healthy - self.exact).abs() / self.scale

    def usual(self, rows: torch.Tensor) -> float:
        """The healthy run's error on those of these tokens that it has, or else on all its own."""
        own = self.rounding[rows & ~self.healthy.isnan()]
        own = own if len(own) >= _FEWEST else self.rounding[~self.healthy.isnan()]
        return max(float(own.quantile(t.USUAL)), unit_roundoff("bfloat16") / t.MARGIN)

    def excess(self, rows: torch.Tensor, errors: torch.Tensor | None = None) -> float:
        own = (self.errors if errors is None else errors)[rows].clamp(max=torch.finfo().max)
        return float(own.quantile(t.USUAL)) / self.usual(rows)

    def _worst(self) -> float:
        return max(float(self.rounding.nan_to_num(0).max()), unit_roundoff("bfloat16"))

    def bands(self) -> Iterator[tuple[int, torch.Tensor]]:
        """The tokens by position, each band twice as long as the one before."""
        octaves = (self.file.positions + 1).log2().long()
        for octave in octaves.unique().tolist():
            if int((rows := (octaves == octave) & self.file.is_scored).sum()) >= _FEWEST:
                yield 2**octave, rows

    def _groups(self) -> Iterator[torch.Tensor]:
        """Sets of tokens that a fault may single out, apart from each rollout's own."""
        file = self.file
        every = (
            file.is_scored,
            file.is_scored & (file.numbers == 0),
            *(r for _, r in self.bands()),
        )
        return (rows for rows in every if int(rows.sum()) >= _FEWEST)

    def _off_rollouts(self) -> list[int]:
        """Those whose usual token is past the margin, the worst first."""
        file, bound = self.file, t.MARGIN * self.usual(self.file.is_scored)
        sizes = {
            index: float(own[scored].clamp(max=torch.finfo().max).quantile(t.USUAL))
            for index, (own, scored) in enumerate(
                zip(self.errors.split(file.lengths), file.is_scored.split(file.lengths))
            )
            if int(scored.sum()) >= _FEWEST
        }
        return sorted((n for n in sizes if sizes[n] > bound), key=lambda n: -sizes[n])

    def _flipped(self, chosen: Sequence[int]) -> torch.Tensor:
        """How far each token moves if an MoE's near ties go the other way."""
        if not (chosen and is_moe(self.reference.skeleton)):
            return torch.zeros_like(self.exact)
        tipped = self._of_reference(
            torch.float32, chosen, t.MANY_ROUNDINGS * unit_roundoff("bfloat16")
        )
        return ((tipped - self.exact).abs() / self.scale).nan_to_num(0)

    def wrong(self) -> torch.Tensor:
        file, errors = self.file, self.errors
        wrong = torch.zeros_like(file.is_scored)
        for rows in self._groups():
            if self.excess(rows) > t.MARGIN:
                wrong |= rows & (errors > t.MARGIN * self.usual(rows))
        stands_out = (errors > t.MARGIN * self._worst()) & ~wrong
        loudest = file.owners[stands_out][errors[stands_out].argsort(descending=True)].tolist()
        off = self._off_rollouts()
        suspects = [*dict.fromkeys([*off[: _SUSPECTS // 2], *loudest])][:_SUSPECTS]
        self._run_healthy(suspects)
        for index in off:
            own = (rows := file.rows_of([index])) & (errors > t.MARGIN * self.usual(rows))
            wrong |= own if self.excess(rows) > t.MARGIN else False
        flipped = self._flipped(suspects if bool(stands_out.any()) else [])
        return wrong | (errors > t.MARGIN * flipped.clamp(min=self._worst()))

    def growth(self) -> str:
        if not self.errors.isfinite().all():
            return "The figures leave out what is not finite"
        bands = [(start, self.excess(rows)) for start, rows in self.bands()]
        if len(bands) < 2:
            return "The rollouts are too short to show whether the error grows with position"
        (early, low), (late, high) = bands[0], bands[-1]
        sizes = f"{number(low)} times a healthy run's from position {early - 1:,}"
        sizes += f", and {number(high)} times from {late - 1:,}"
        verb = "grows" if high > t.CLEARLY * max(low, 1) else "does not grow"
        return f"The error {verb} with position: it is {sizes}"

    def _by_position(self) -> Iterator[tuple[float, float, float]]:
        for _, rows in self.bands():
            healthy = (self.healthy - self.exact)[rows].abs().nanmean()
            own = (self.errors * self.scale)[rows].mean()
            yield float(self.file.positions[rows].float().mean()), float(own), float(healthy)

    def _routes(self) -> str:
        """In an MoE, the largest healthy errors are of tokens that went to other experts."""
        rows = self.file.rows_of(self.sample)
        large = rows & (self.errors > t.MARGIN * t.CLEARLY * self.usual(self.file.is_scored))
        if not (is_moe(self.reference.skeleton) and bool(large.any())):
            return ""
        flipped = large & (self._flipped(self.sample) * t.CLEARLY > self.errors)
        return (
            f" In a sample of {count(int(rows.sum()), 'token')}, {int(large.sum()):,} stand out, "
            f"and MoE routes that rounding can flip account for {int(flipped.sum()):,} of those."
        ) * bool(flipped.any())

    def _finding(self, wrong: torch.Tensor) -> Finding:
        file = self.file
        firsts = {int(file.owners[row]): row for row in reversed(wrong.nonzero()[:, 0].tolist())}
        each = [
            at_row(file.trace, "b", file.trace.logits[n], row - file.starts[n], "arithmetic", "")
            for n, row in sorted(firsts.items())
        ]
        lines = [*dict.fromkeys(file.sequences[n].line for n in sorted(firsts))]
        sizes = (file.logprobs - self.exact)[wrong].abs().nan_to_num(math.inf, math.inf)
        size = f"off by more than rounding, typically by {number(float(sizes.median()))} nats"
        what = (
            f"has {int(wrong.sum()):,} of its {count(int(file.is_scored.sum()), 'logprob')} "
            f"{size if sizes.median().isfinite() else 'at inf or NaN'}, on "
            f"line{'s' * (len(lines) > 1)} {listing(lines, 5)}"
        )
        places = tuple(filter(None, (finding.place for finding in each)))
        return each[0].replace(module=None, what=what, places=places)

    def _fp8(self) -> str:
        """Rollout engines often quantise a checkpoint as they load it, and no file says so."""
        rows = self.file.rows_of(self.sample)
        firsts = self.file.is_scored & (self.file.numbers == 0)
        parts = (part for part in (rows, firsts) if part.any())
        if quantisation(self.file.trace) or min(map(self.excess, parts)) <= t.ESTIMATE_MARGIN:
            return ""
        lazy = FP8.model(self.reference, "b", torch.bfloat16)
        own = self.file.under(lazy.model, lazy.device, self.sample)[self.tempered]
        lossy, usual = ((own - self.exact).abs() / self.scale)[rows], t.USUAL
        ratio = self.errors[rows].clamp(max=torch.finfo().max).quantile(usual) / lossy.quantile(
            usual
        )
        fits = 1 / t.ESTIMATE_MARGIN <= ratio <= t.ESTIMATE_MARGIN
        return " An emulation of FP8 weights is about as far off." * bool(fits)

    def scored(self) -> Scored:
        file, wrong = self.file, self.wrong()
        gaps, nats = [], self.errors * self.scale
        most = max(map(self.excess, self._groups()), default=0.0)
        step = "Capture the engine with --follow on a few of the lines, and audit the trace."
        if most > t.ESTIMATE_MARGIN and not wrong.any():
            why = f"some are {number(most)} times as far off as bfloat16 rounding takes them. That "
            gaps.append(("the logprobs", f"{why}is a small fault, or a coarser kernel", step))
        table = {
            name: figures((self.exact - own)[file.is_scored], file.owners[file.is_scored])
            for name, own in (("rollouts", file.logprobs), ("healthy", self.healthy))
        }
        more = self._fp8() if wrong.any() or gaps else self._routes()
        scored = Scored(
            [self._finding(wrong)] if wrong.any() else [],
            (),
            {(): not wrong.any()},
            float(nats.max()),
            max(t.MARGIN * self._worst(), float(nats[~wrong].max()) if (~wrong).any() else 0.0),
            tuple(tuple(own.tolist()) for own in nats.split(file.lengths)),
            ((),) * len(file.lengths),
            rounding="bfloat16 rounding",
            gaps=(*gaps,),
            tolerance=Tolerance(
                "bfloat16 rounding", "bfloat16", self.usual(file.is_scored), self._worst()
            ),
            figures=table,
            by_position=tuple(self._by_position()),
            remarks=f"{_in_words(table)} {self.growth()}.{more}",
        )
        if self.tempered:
            stated = listing(sorted({s.temperature for s in file.sequences if s.temperature}), 3)
            against = f"{scored.against} at each line's temperature ({stated})"
            scored = replace(scored, against=against)
        if wrong.any():
            index = int(file.owners[row := int(wrong.nonzero()[0])])
            scored = replace(scored, first=(index, row - file.starts[index]))
        return scored


def _in_words(table: dict[str, dict[str, float]]) -> str:
    def words(own: dict[str, float]) -> str:
        low, high = (own[f"ratio, percentile {at}"] for at in _PERCENTILES[::2])
        return f"{number(own['KL, k3'])} and {low:.3f} to {high:.3f}"

    if not all(table.values()):
        return "No logprob is finite."
    return (
        f"KL (k3) and the middle 98% of importance ratios are {words(table['rollouts'])}; in a "
        f"healthy bfloat16 run, {words(table['healthy'])}."
    )
