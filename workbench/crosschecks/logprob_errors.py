"""How far a side's logprobs are from the reference's, and how far a given rounding takes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import nn

from workbench.base.text import listing, number
from workbench.checkpoint.experts import is_moe
from workbench.checkpoint.lazy import LazyModel
from workbench.config.conditions import Conditions, in_order
from workbench.crosschecks.emulated import (
    BF16_FILE,
    Emulation,
)
from workbench.crosschecks.scored import Scored, Tolerance
from workbench.crosschecks.texts import logits_of, texts_of
from workbench.engines.endpoint.precision import Precision
from workbench.formats.kv_cache import KvCache
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import compute_dtype, is_fine, roundoff, unit_roundoff
from workbench.metrics.findings import Finding, SideName, at_row
from workbench.metrics.jumps import plain_bounds
from workbench.metrics.resolution import reporting_error
from workbench.reference.model import Reference
from workbench.reference.operands import narrow_operands

Watch = Callable[[nn.Module], AbstractContextManager[object]]


def rms(gaps: torch.Tensor) -> torch.Tensor:
    return gaps.square().mean(-1).sqrt().nan_to_num(math.inf, math.inf)


def needed(
    conditions: Sequence[Conditions], prompts: Sequence[object], wrong: Sequence[int]
) -> Conditions:
    """The conditions of every wrong run, if a wrong run's prompt was also run without them."""
    shared = set.intersection(*({*conditions[index]} for index in wrong)) if wrong else set()
    failed = [prompts[index] for index in wrong]
    reruns = [met for met, prompt in zip(conditions, prompts) if prompt in failed]
    return in_order([name for name in shared if any(name not in met for met in reruns)])


@dataclass(frozen=True)
class Logprobs:
    """The reference on the side's tokens, with the generated tokens of all sequences in a row."""

    logits: torch.Tensor  # `[tokens, candidates]`, for the side's candidates
    logprobs: torch.Tensor
    deficits: torch.Tensor  # `[tokens]`: of the token that the side chose, below the best
    scale: float  # the largest of the best logits


class LogprobErrors:
    def __init__(self, reference: Reference, side: SideName, watch: Watch) -> None:
        self.reference, self.side = reference, side
        self.trace = trace = reference.traces[side]
        self.sequences = trace.manifest.sequences
        self.precision = Precision.recorded(trace.manifest.effective)
        self.kv_cache = reference.kv_cache(side)
        rows = [trace.read(record) for record in trace.logits]
        self.lengths, k = [len(own) for own in rows], rows[0].shape[1] // 2
        self.ids = [own[:, k:-1].long() for own in rows]
        self.own = torch.cat(rows)[:, :k]
        self.blur = reporting_error(self.own)
        self.owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(self.lengths))
        self.groups: dict[Conditions, list[int]] = {}
        for index, sequence in enumerate(self.sequences):
            self.groups.setdefault(sequence.conditions, []).append(index)
        exact = reference.model(side, torch.float32, exact=True)
        with watch(exact.model):
            self.exact = self.run(exact)
        if not self.exact.logprobs.isfinite().all():
            raise ArithmeticError("the checkpoint in float32 gives inf or NaN")

    def run(self, lazy: LazyModel, kv_cache: KvCache | None = None, tip: float = 0.0) -> Logprobs:
        parts, mixes, texts = {}, bool(lazy.mixes_rows), texts_of(self.trace)
        for index, rows, logits in logits_of(lazy.model, lazy.device, texts, kv_cache, tip, mixes):
            # A prompt's own tokens were not the side's choice, and stand here as -1.
            fed = self.sequences[index].fed_ids
            chosen = torch.tensor([*[-1] * (self.lengths[index] - len(fed)), *fed])[rows]
            ids, best = self.ids[index][rows].to(logits.device), logits.amax(-1).cpu()
            own = logits.gather(1, chosen.clamp(min=0)[:, None].to(logits.device))[:, 0].cpu()
            parts[index, rows.start] = (
                logits.gather(1, ids).cpu(),
                logits.log_softmax(-1).gather(1, ids).cpu(),
                (best - own) * (chosen >= 0),
                best,
            )
        logits, logprobs, deficits, best = map(torch.cat, zip(*map(parts.get, sorted(parts))))
        return Logprobs(logits, logprobs, deficits, float(best.abs().max()))

    def errors(self, truth: Logprobs) -> torch.Tensor:
        """For each token, the RMS over the side's candidates of what its digits do not explain."""
        return rms(((self.own - truth.logprobs).abs() - self.blur).clamp(min=0))

    def tokens_of(self, sequences: Sequence[int]) -> torch.Tensor:
        return torch.isin(self.owners, torch.tensor(sequences))

    def tolerance(
        self,
        dtype: str,
        emulation: Emulation | None = None,
        truth: Logprobs | None = None,
        kv_cache: KvCache | None = None,
        weights_only: bool = False,
    ) -> Tolerance:
        reference, side, centre = self.reference, self.side, truth or self.exact
        if self.precision.bits_per_weight and dtype == "bfloat16" and emulation is None:
            own = self.tolerance("float32", BF16_FILE, truth, kv_cache)
            return replace(own, rounding="emulated bfloat16 rounding of its inputs", dtype=dtype)

        def measured(dtype: str) -> torch.Tensor:
            kind = getattr(torch, dtype)
            lazy = (
                emulation.model(reference, side, kind)
                if emulation
                else reference.model(side, kind, as_loaded=True, exact=weights_only)
            )
            with narrow_operands(self.trace):
                return rms(self.run(lazy, kv_cache or self.kv_cache).logprobs - centre.logprobs)

        errors = measured(dtype)
        if dtype == "float16" and not errors.isfinite().all():  # the side may avoid that
            finer = 1 if emulation else unit_roundoff("float16") / unit_roundoff("bfloat16")
            errors = measured("bfloat16") * finer
        # A logit is itself rounded. In float32 the order of sums matters more.
        u, wide = self.roundoff(dtype), is_fine(unit_roundoff(dtype))
        floors = [bound / t.MARGIN for bound in plain_bounds(u)] if wide else [u / 2] * 2
        sizes = (errors.median(), errors.max())
        median, worst = (
            max(float(size), floor * centre.scale) for size, floor in zip(sizes, floors)
        )
        if not math.isfinite(worst):
            raise ArithmeticError(f"the reference in {dtype} gives inf or NaN")
        return Tolerance(f"{dtype} rounding", dtype, median, worst)

    def roundoff(self, dtype: str) -> float:
        return roundoff(self.trace) if dtype == compute_dtype(self.trace) else unit_roundoff(dtype)

    def ties(self, dtype: str) -> torch.Tensor:
        """How far each token moves if an MoE's near ties go the other way."""
        if not is_moe(self.reference.skeleton):
            return torch.zeros(len(self.own))
        exact = self.reference.model(self.side, torch.float32, exact=True)
        tipped = self.run(exact, tip=t.MANY_ROUNDINGS * self.roundoff(dtype))
        return rms(tipped.logprobs - self.exact.logprobs)

    def place(self, row: int) -> tuple[int, int]:
        """A row's sequence, and its number among that one's generated tokens."""
        index = int(self.owners[row])
        return index, row - sum(self.lengths[:index])

    def located(self, row: int) -> Finding:
        index, token = self.place(row)
        return at_row(self.trace, self.side, self.trace.logits[index], token, "arithmetic", "")

    def finding(self, row: int, truth: Logprobs, allowed: float, tolerance: Tolerance) -> Finding:
        found, error = self.located(row), float(self.errors(truth)[row])
        where = f"prompt {found.prompt}, position {found.position}, {found.phase}"
        if not math.isfinite(error):
            kind = "overflow" if tolerance.dtype == "float16" else "arithmetic"
            what = f"gives logprobs that are inf or NaN ({where})"
            return found.replace(module=None, kind=kind, what=what)
        what = f"gives logprobs that are {number(error)} nats off"
        if error <= allowed:
            what = (
                f"chooses a token that is {number(float(truth.deficits[row]))} nats below the best"
            )
            allowed *= 2
        what += f", where {tolerance.rounding} allows {number(allowed)} ({where})"
        return found.replace(module=None, what=what)

    def held_to(self, tolerance: Tolerance, truth: Logprobs | None = None) -> Scored:
        truth = truth or self.exact
        errors, usual = self.errors(truth), tolerance.margin * tolerance.median
        allowed = torch.full_like(errors, t.MARGIN * tolerance.worst)
        if ((errors > allowed) | (truth.deficits > 2 * allowed)).any():
            allowed = allowed.maximum(t.MARGIN * self.ties(tolerance.dtype))
        is_bad = (errors > allowed) | (truth.deficits > 2 * allowed)
        firsts: dict[Conditions, int] = {}
        for conditions, members in self.groups.items():
            own = self.tokens_of(members)
            # No one token stands out, but most are further off than rounding takes them.
            if not is_bad[own].any() and errors[own].median() > usual:
                is_bad[own], allowed[own] = errors[own] > usual, usual
            if is_bad[own].any():
                firsts[conditions] = int((is_bad & own).nonzero()[0])
        met = tuple(sequence.conditions for sequence in self.sequences)
        scored = Scored(
            [],
            needed(met, [s.prompt_ids for s in self.sequences], self.owners[is_bad].tolist()),
            {conditions: conditions not in firsts for conditions in self.groups},
            float(errors.max()),
            t.MARGIN * tolerance.worst,
            tuple(tuple(own.tolist()) for own in errors.split(self.lengths)),
            met,
            rounding=tolerance.rounding,
            tolerance=tolerance,
        )
        if not firsts:
            return scored
        row = min(firsts.values()) if () in firsts else firsts[min(firsts, key=len)]
        finding = self.finding(row, truth, float(allowed[row]), tolerance)
        enough = [own[0] for own in firsts if len(own) == 1]
        if len(enough) > 1 and scored.outcomes.get(()):
            what = f"{finding.what}. It is right alone, and each of {listing(enough)} is enough"
            finding = finding.replace(what=f"{what} to make it wrong")
        bad = {self.place(row)[0]: row for row in reversed(is_bad.nonzero()[:, 0].tolist())}
        places = (self.located(row).place for row in sorted(bad.values()))
        finding = finding.replace(places=(*filter(None, places),))
        return replace(scored, findings=[finding], first=self.place(row))
