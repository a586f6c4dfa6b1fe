"""Judge a side that gave only logprobs against the checkpoint in float32. The tolerance comes from
the reference in the side's own precision. This can prove a fault, and cannot say in which module.

Where that precision is not known, the side is accused only past the coarsest that it may have, and
cleared only within the finest. Between the two it gets a gap.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

import torch

from workbench.base.text import number
from workbench.crosschecks.emulated import (
    FOUR_BITS,
    FP8,
    GgufTypes,
    gguf_types,
)
from workbench.crosschecks.logprob_errors import LogprobErrors, Logprobs, Watch, rms
from workbench.crosschecks.scored import Scored, Tolerance
from workbench.formats.kv_cache import BlockCache
from workbench.formats.registry import layout_of
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import SideName
from workbench.metrics.question import quantisation
from workbench.metrics.resolution import logit_dtype
from workbench.reference.model import Reference

_SERVE_WIDER = "Serve the same conversion as F16, and audit that."


class _Judge(LogprobErrors):
    """Chooses the rounding that the side is held to."""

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

    def least_median(self, truth: Logprobs) -> float:
        """The median token's error, under the conditions in which that is smallest."""
        errors = self.errors(truth)
        return min(float(errors[self.tokens_of(own)].median()) for own in self.groups.values())

    def on_weights(self, types: GgufTypes, truth: Logprobs) -> Scored:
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
            most = max(most, float(rms(gaps.clamp(min=0)).max()))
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
