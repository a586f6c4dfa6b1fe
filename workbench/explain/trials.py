"""Run variants of the reference on a faulty module's recorded inputs, to see which reproduce it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn

from workbench.checkpoint.skeleton import empty_like
from workbench.explain.cases import faulty_rows
from workbench.metrics import tolerances as t
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Pinning
from workbench.replay.replay import Replay
from workbench.replay.samples import MOST_COLUMNS, Sampler, Samples, is_decode, relative

Key = tuple[str, ...]  # of a config, with the keys around it first
Patch = Callable[[nn.Module, str], AbstractContextManager[object]]  # of a model, at one module
REMOVED = object()  # in place of a value, within a dictionary
_LATER_STEPS = 16  # after the first wrong one
_MOST_STEPS = 10  # of a fit


@dataclass(frozen=True)
class Change:
    """Other values for keys of the config, and patches of the model's code."""

    settings: Mapping[Key, object] = field(default_factory=dict)
    patches: tuple[Patch, ...] = ()

    def __or__(self, other: Change) -> Change:
        return Change({**self.settings, **other.settings}, self.patches + other.patches)


@dataclass(frozen=True)
class Outcome:
    """What a variant leaves of the error."""

    errors: torch.Tensor  # of each sampled row, relative
    left: torch.Tensor  # the values in the steps that were wrong, flat


def with_settings(config: object, settings: Mapping[Key, object]) -> object:
    """A copy. The values are not validated: code that ignores a key acts as if it were unset."""
    config = copy.deepcopy(config)
    for key, value in settings.items():
        holder = vars(config)
        for part in key[:-1]:
            holder = getattr(holder[part], "__dict__", holder[part])
        holder.update({key[-1]: value})
        if value is REMOVED:
            del holder[key[-1]]
    return config


class Trials:
    """Of one module. With `like`, it is judged on the tokens where another one is wrong. A `brief`
    one runs only the batch of the first wrong step, and little past that step.
    """

    def __init__(
        self, replay: Replay, errors: ModuleErrors, brief: bool, like: str | None = None
    ) -> None:
        self.replay, self.errors, self.module = replay, errors, like or errors.module
        chosen, every = faulty_rows(replay, errors, replay.rank or 0), replay.trace.manifest.steps
        first, rows = chosen[0]
        self._start = next(s.index for s in every if s.batch == every[first.step].batch) * brief
        later = _LATER_STEPS if not brief else 0 if len(rows) >= t.FEWEST_ROWS else t.FEWEST_ROWS
        self._steps = min(chosen[-1][0].step + 1, first.step + later) + 1
        self._focus: dict[int, torch.Tensor] = {}
        wrong = {record.step: rows for record, rows in chosen if record.stream == "decoder"}
        for step in replay.trace.manifest.steps[: self._steps] if wrong else ():
            if (width := step.streams["decoder"].shape[1]) > MOST_COLUMNS:
                columns = wrong.get(step.index, torch.arange(width - MOST_COLUMNS, width)) % width
                self._focus[step.index] = torch.zeros(width, dtype=torch.bool)
                self._focus[step.index][columns] = True
                # A cause must also leave the tokens before the first wrong one right.
                onset = int(columns.min())
                self._focus[step.index][max(onset - t.FEWEST_ROWS, 0) : onset] = True
        replay.units()
        self._base = self.sampled(Change())
        self._decode = is_decode(replay.measure, self._base.values())
        steps = {record.step for record, _ in chosen}
        each = ([one.record.step in steps] * len(one.rows) for one in self._base.values())
        self._is_wrong = torch.tensor([flag for flags in each for flag in flags])
        self.base = self._outcome(self._base)

    def skeleton(self, settings: Mapping[Key, object]) -> nn.Module:
        """Raises if the checkpoint's weights would not fit it."""
        usual = self.replay.reference.skeleton
        variant = empty_like(usual, with_settings(usual.config, settings))
        shapes = {name: weight.shape for name, weight in usual.named_parameters()}
        if any(shapes.get(name, w.shape) != w.shape for name, w in variant.named_parameters()):
            raise ValueError("the variant has weights of other shapes")
        return variant

    def sampled(self, change: Change, skeleton: nn.Module | None = None) -> Samples:
        replay, sampler = self.replay, Sampler(self.replay.measure, [self.module], self._focus)
        skeleton = self.skeleton(change.settings) if change.settings else skeleton
        if skeleton is None:
            lazy = replay.model(torch.float32)
        else:
            lazy = replay.reference.model(replay.side, torch.float32, variant=skeleton)
        asked = Pinning(
            [self.module],
            sampler.add,
            focus=self._focus,
            steps=self._steps,
            variant_from=self._start,
        )
        with ExitStack() as undo:
            for patch in change.patches:
                undo.enter_context(patch(lazy.model, self.module))
            replay.run(lazy, asked)
        return sampler.samples

    def outcome(self, change: Change) -> Outcome | None:
        """None if there is no such variant: most keys cannot take most values."""
        try:
            outcome = self._outcome(self.sampled(change))
        except Exception:
            return None
        return outcome if bool(outcome.left.isfinite().all()) else None

    def _outcome(self, samples: Samples) -> Outcome:
        gaps = []
        for key, usual in self._base.items():
            own = samples[key]
            gap = (own.recorded - own.computed).where(own.recorded.isfinite(), 0)
            if self.replay.measure.is_logits(own.record):
                gap = gap - gap.mean(1, keepdim=True)
            gaps.append(relative(gap, usual.computed, self.replay.measure.tiny))
        kept = self._is_wrong.split([len(gap) for gap in gaps])
        left = torch.cat([gap[rows].flatten() for gap, rows in zip(gaps, kept)])
        return Outcome(torch.cat([gap.norm(dim=1) for gap in gaps]), left.double())

    def left_over(self, outcome: Outcome | None) -> float:
        """The share of the error that a variant leaves."""
        return math.inf if outcome is None else float(outcome.left.norm() / self.base.left.norm())

    def changes_nothing(self, outcome: Outcome | None) -> bool:
        return outcome is not None and torch.equal(outcome.left, self.base.left)

    def reproduces(self, outcome: Outcome | None) -> bool:
        """Whether what is left is no more than rounding, and no longer points the same way."""
        if outcome is None or not self.left_over(outcome) < 1:
            return False
        moved, errors = self.base.left - outcome.left, outcome.errors[self._is_wrong]
        overshoot = abs(float(outcome.left @ moved / moved.square().sum()))
        allowed, usual = self.errors.allowed(), self.base.errors[self._is_wrong]
        moved_most = errors[usual >= usual.square().mean().sqrt()]
        is_rounding = float(moved_most.square().mean().sqrt()) <= allowed / t.MARGIN
        is_rounding &= float(errors.max()) <= allowed and overshoot <= 1 / t.CANCELS
        is_rounding &= self.left_over(outcome) <= t.MOST_LEFT_OVER
        return is_rounding or self.left_over(outcome) <= 1 / t.CANCELS**2

    def reach(self, outcome: Outcome) -> str | None:
        """Where a variant holds, if it would spoil steps that were right."""
        spoilt = (outcome.errors > self.errors.allowed()) & ~self._is_wrong
        if not bool(spoilt.any()):
            return None
        wrong, right = ({*self._decode[rows].tolist()} for rows in (self._is_wrong, spoilt))
        return "some steps" if wrong & right else "decode" if True in wrong else "prefill"

    def fit(self, change: Callable[[float], Change], start: Outcome) -> tuple[float, Outcome]:
        """Least squares over one number, by secants. At zero the change gives `start`."""
        best, at = (0.0, start), t.FIT_STEPS[0]
        for turn in range(_MOST_STEPS):
            if (outcome := self.outcome(change(at))) is None:
                break
            other, best = sorted([best, (at, outcome)], key=lambda x: -self.left_over(x[1]))
            slope = (other[1].left - best[1].left) / (other[0] - best[0])
            along = float(torch.cosine_similarity(slope, best[1].left, 0, 1e-300))
            if abs(along) < (t.UNBIASED if turn == 0 else 1 / t.CANCELS):
                break
            step = -along * float(best[1].left.norm() / slope.norm())
            at = best[0] + math.copysign(min(abs(step), t.FIT_STEPS[1]), step)
        return best


def rounded_alike(values: Sequence[float], digits: int = 3) -> list[float]:
    """With the fewest digits that still tell them apart."""
    shown = [float(f"{value:.{digits}g}") for value in values]
    is_clear = len(set(shown)) == len(set(values)) or digits > 8
    return shown if is_clear else rounded_alike(values, digits + 1)
