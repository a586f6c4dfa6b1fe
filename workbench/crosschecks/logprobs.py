"""Judge a side that gave only logprobs against the checkpoint in float32. The tolerance comes from
the reference in the side's own precision. This can prove a fault, and cannot say in which module.

Where that precision is not known, the side is accused only past the coarsest that it may have, and
cleared only within the finest. Between the two it gets a gap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from workbench.base.text import listing, number
from workbench.checkpoint.experts import is_moe
from workbench.checkpoint.lazy import LazyModel
from workbench.config.conditions import Conditions, in_order
from workbench.crosschecks.emulated import (
    BF16_FILE,
    FOUR_BITS,
    FP8,
    Emulation,
    GgufTypes,
    gguf_types,
)
from workbench.crosschecks.texts import logits_of, texts_of
from workbench.engines.endpoint.precision import Precision
from workbench.formats.kv_cache import BlockCache, KvCache
from workbench.formats.registry import layout_of
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import compute_dtype, is_fine, roundoff, unit_roundoff
from workbench.metrics.findings import Finding, SideName, at_row
from workbench.metrics.jumps import plain_bounds
from workbench.metrics.question import quantisation
from workbench.metrics.resolution import logit_dtype, reporting_error
from workbench.reference.model import Reference
from workbench.reference.operands import narrow_operands

_SERVE_WIDER = "Serve the same conversion as F16, and audit that."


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


Watch = Callable[[nn.Module], AbstractContextManager[object]]


def _rms(gaps: torch.Tensor) -> torch.Tensor:
    return gaps.square().mean(-1).sqrt().nan_to_num(math.inf, math.inf)


def needed(
    conditions: Sequence[Conditions], prompts: Sequence[object], wrong: Sequence[int]
) -> Conditions:
    """The conditions of every wrong run, if a wrong run's prompt was also run without them."""
    shared = set.intersection(*({*conditions[index]} for index in wrong)) if wrong else set()
    failed = [prompts[index] for index in wrong]
    twins = [met for met, prompt in zip(conditions, prompts) if prompt in failed]
    return in_order([name for name in shared if any(name not in met for met in twins)])


@dataclass(frozen=True)
class _Run:
    """The reference on the side's tokens, with the generated tokens of all sequences in a row."""

    logits: torch.Tensor  # `[tokens, candidates]`, for the side's candidates
    logprobs: torch.Tensor
    deficits: torch.Tensor  # `[tokens]`: of the token that the side chose, below the best
    scale: float  # the largest of the best logits


class _Judge:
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

    def run(self, lazy: LazyModel, kv_cache: KvCache | None = None, tip: float = 0.0) -> _Run:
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
        return _Run(logits, logprobs, deficits, float(best.abs().max()))

    def errors(self, truth: _Run) -> torch.Tensor:
        """For each token, the RMS over the side's candidates of what its digits do not explain."""
        return _rms(((self.own - truth.logprobs).abs() - self.blur).clamp(min=0))

    def tokens_of(self, sequences: Sequence[int]) -> torch.Tensor:
        return torch.isin(self.owners, torch.tensor(sequences))

    def tolerance(
        self,
        dtype: str,
        emulation: Emulation | None = None,
        truth: _Run | None = None,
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
                return _rms(self.run(lazy, kv_cache or self.kv_cache).logprobs - centre.logprobs)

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
        tipped = self.run(exact, tip=t.NEAR_TIE * self.roundoff(dtype))
        return _rms(tipped.logprobs - self.exact.logprobs)

    def place(self, row: int) -> tuple[int, int]:
        """A row's sequence, and its number among that one's generated tokens."""
        index = int(self.owners[row])
        return index, row - sum(self.lengths[:index])

    def located(self, row: int) -> Finding:
        index, token = self.place(row)
        return at_row(self.trace, self.side, self.trace.logits[index], token, "arithmetic", "")

    def finding(self, row: int, truth: _Run, allowed: float, tolerance: Tolerance) -> Finding:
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

    def held_to(self, tolerance: Tolerance, truth: _Run | None = None) -> Scored:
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

    def estimated(self, tolerance: Tolerance, name: str, why: str, step: str) -> Scored:
        """Other weights of about the same precision can accuse the side, and cannot clear it."""
        rounding = f"an estimate for {name}"
        scored = self.held_to(replace(tolerance, rounding=rounding, margin=t.ESTIMATE_MARGIN))
        why = (
            f"{why}. Its median token is {number(float(self.errors(self.exact).median()))} nats "
            f"off, and an emulation of {name} gives {number(tolerance.median)}, so a fault "
            "of that size would look the same"
        )
        gaps = () if scored.findings else (("the quantisation", why, step),)
        return replace(scored, quantised=True, gaps=gaps)

    def least_median(self, truth: _Run) -> float:
        """The median token's error, under the conditions in which that is smallest."""
        errors = self.errors(truth)
        return min(float(errors[self.tokens_of(own)].median()) for own in self.groups.values())

    def on_weights(self, types: GgufTypes, truth: _Run) -> Scored:
        """`truth` has the file's own weights, which leaves the rounding of their inputs."""
        cache = BlockCache() if self.precision.hides_cache else None
        tolerance = self.tolerance("float32", types.running, truth, cache)
        rounding = "emulated 8-bit rounding of its inputs"
        scored = self.held_to(replace(tolerance, rounding=rounding, dtype="bfloat16"), truth)
        median = float(self.errors(truth).median())
        if not scored.findings and median > t.ESTIMATE_MARGIN * tolerance.median:
            why = (
                f"its median token is {number(median)} nats off, where {rounding} gives "
                f"{number(tolerance.median)}. That is a small fault, or a coarser kernel"
            )
            scored = replace(scored, gaps=(("the quantisation", why, _SERVE_WIDER),))
        against = f"the checkpoint's with its weights rounded to Q{types.layers}_0"
        return replace(scored, against=against, quantised=True)

    def of_gguf(self, bits_per_weight: float) -> Scored:
        """Plain block types follow from the checkpoint, so such a file is judged on its weights."""
        reference = self.reference
        plain, coarsest = gguf_types(reference.skeleton, bits_per_weight)
        runs = [(p, self.run(p.stored.model(reference, self.side, torch.float32))) for p in plain]
        if runs:
            types, truth = min(runs, key=lambda pair: self.least_median(pair[1]))
            scored = self.on_weights(types, truth)
            own, plainly = (x - self.exact.logprobs for x in (self.own, truth.logprobs))
            fits = (own * plainly).sum() > t.SAME_ROUNDING * plainly.square().sum()
            # 8-bit inputs hide what 8-bit weights would show, and no other type has their size.
            if fits or coarsest.layers == 8 or not (scored.findings or scored.gaps):
                return scored
        why = f"its file has {bits_per_weight:.1f} bits a weight, and fits no plain rounding"
        tolerance = self.tolerance("bfloat16", coarsest.running)
        return self.estimated(tolerance, f"{coarsest.layers:.2g}-bit weights", why, _SERVE_WIDER)

    def is_off_throughout(self, tolerance: Tolerance) -> bool:
        """Quantised weights move every answer, from its first token on."""
        errors, starts = self.errors(self.exact), torch.tensor([0, *self.lengths[:-1]]).cumsum(0)
        parts = [errors[starts], *errors.split(self.lengths)]
        return all(part.median() > tolerance.median for part in parts) and (
            self.least_median(self.exact) > t.ESTIMATE_MARGIN * tolerance.median
        )

    def is_bf16_file(self, coarse: Tolerance) -> bool:
        """A BF16 file's error is close to its emulation's, so it needs none of the usual margin."""
        errors, margin = self.errors(self.exact), t.ESTIMATE_MARGIN
        is_close = (
            errors.median() <= margin * coarse.median and errors.max() <= margin * coarse.worst
        )
        return bool(self.precision.bits_per_weight and is_close)

    def is_scatter(self, fine: Tolerance) -> bool:
        """Whether the side is coarser than `fine` under all conditions, and differs from itself by
        about as much as from the reference. A wrong weight or setting moves all answers alike.
        """
        own, most = self.own.split(self.lengths), 0.0
        firsts: dict[tuple[int, ...], int] = {}
        for index, sequence in enumerate(self.sequences):
            first = firsts.setdefault(sequence.prompt_ids, index)
            pairs = [*zip(sequence.fed_ids, self.sequences[first].fed_ids)]
            shared = next((n for n, (x, y) in enumerate(pairs, 1) if x != y), len(pairs))
            gaps = (own[index][:shared] - own[first][:shared]).abs() - 2 * self.blur.max()
            most = max(most, float(_rms(gaps.clamp(min=0)).max()))
        is_coarser = self.least_median(self.exact) > t.ESTIMATE_MARGIN * fine.median
        return is_coarser and most > t.SCATTER * float(self.errors(self.exact).max())

    def unless_quantised(self, scored: Scored, tolerance: Tolerance) -> Scored:
        """A side is not accused of what a common quantisation that it would not tell of can do."""
        dtype, precision = tolerance.dtype, self.precision
        if not (scored.findings and self.is_off_throughout(tolerance)):
            return scored
        why = f"it is further off than {dtype} allows, and does not tell whether it quantises"
        step = f"If it does not, this is a fault: give dtype={dtype} to say so."
        if precision.hides_cache:
            lossy = self.tolerance(dtype, kv_cache=BlockCache())
            why, step = f"{why} its KV cache", f"{step} If it does, give kv_cache_dtype=."
            excused = self.estimated(lossy, "a q8_0 cache", why, step)
        elif not precision.knows_weights:
            excused = self.estimated(self.tolerance(dtype, FP8), "FP8 weights", why, step)
        else:
            return scored
        return scored if excused.findings else excused

    def of_its_kernels(self, dtype: str) -> Tolerance:
        """A format may round its inputs, and a kernel such as Marlin still leave them alone. The
        median token shows which.
        """
        layout = layout_of(quantisation(self.trace))
        if layout is not None and layout.rounds_inputs:
            plain = self.tolerance(dtype, weights_only=True)
            if float(self.errors(self.exact).median()) <= t.CLEARLY * plain.median:
                return plain
        return self.tolerance(dtype)

    def scored(self) -> Scored:
        precision, dtype = self.precision, compute_dtype(self.trace)
        if precision.bits_per_weight and precision.is_in_blocks:
            return self.of_gguf(precision.bits_per_weight)
        if method := precision.quantization:
            emulation, name = (FP8, "FP8") if precision.has_eight_bits else (FOUR_BITS, "4-bit")
            why = f"it runs {method} weights, and the checkpoint has none"
            step = "Name the quantised checkpoint with model=, or capture the engine's modules."
            return self.estimated(self.tolerance(dtype, emulation), f"{name} weights", why, step)
        fine = None
        if not precision.knows_dtype:
            if shown := logit_dtype(self.own, self.exact.logits, self.blur):
                dtype = shown
            elif not (scored := self.held_to(fine := self.tolerance("float16"))).findings:
                return scored
        tolerance = self.of_its_kernels(dtype)
        scored = self.held_to(tolerance)
        if fine and not (scored.findings or self.is_bf16_file(tolerance) or self.is_scatter(fine)):
            why = (
                f"the server does not tell it. Its logprobs are up to {number(scored.worst)} nats "
                "off, which is rounding in bfloat16 and a fault in float16 or float32"
            )
            return replace(scored, gaps=(("the dtype", why, "Say what it runs in, with dtype=."),))
        return self.unless_quantised(scored, tolerance)


def score_logprobs(
    reference: Reference, side: SideName, watch: Watch = nullcontext, like: Scored | None = None
) -> Scored:
    """`watch` is entered with the float32 model, for as long as that runs. `like` is of similar
    text from the same side: well within its tolerance, this needs no tolerance of its own.
    """
    judge = _Judge(reference, side, watch)
    if like and like.tolerance and not like.quantised:
        usual = like.tolerance
        strict = replace(usual, worst=usual.worst / t.CLEARLY, margin=usual.margin / t.CLEARLY)
        if not (scored := judge.held_to(strict)).findings:
            return scored
    return judge.scored()
