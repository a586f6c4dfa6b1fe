"""Find a fault that is smaller than one token's rounding, in a side that runs in 16 bits.

Rounding scatters, and a wrong parameter points one way. So a module's error is regressed on the
directions in which a mistake would move its output: the output itself, its bias, each expert's
part, one block of output channels, and the derivative by each of its knobs. In compiled code, the
last term that was added to the residual stream is one too. What counts is the slope less its
uncertainty.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import nlargest
from itertools import accumulate, chain, pairwise
from operator import itemgetter

import torch

from workbench.checkpoint.experts import is_experts
from workbench.checkpoint.lazy import is_linear, is_tokenwise
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, row_count
from workbench.metrics.divergence import relative_error
from workbench.metrics.dtypes import is_fine, sum_error
from workbench.metrics.question import has_exact_cache
from workbench.replay.knobs import knobs_of, turned
from workbench.replay.measure import Measured
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Focus, Pair, Pinning, Place
from workbench.replay.replay import Replay
from workbench.replay.samples import (
    MOST_COLUMNS,
    MOST_ROWS,
    Sample,
    Sampler,
    Samples,
    is_decode,
    relative,
)
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, is_block

_STEPS = 48  # of the trace, the first; fewer once they hold as many decoded positions
_PARTS = 4  # of a token's features. Heads round apart, so each part is a draw of its own.
_MOST_TERMS = 4  # of the residual stream that are tried, at a run each
_BLOCK = 128  # output channels: a kernel's usual tile, and what shares a scale in block FP8
_TURN = 2**-6  # small enough to be linear, and large beside float32's rounding


def proved_slope(errors: torch.Tensor, direction: torch.Tensor) -> float:
    """The size of the least-squares slope, less its uncertainty. Both are `[tokens, features]`.

    The standard error is the robust one, and few draws widen it as Student's t does.
    """
    along, energy = (
        torch.cat([part.sum(1) for part in (x * direction).double().tensor_split(_PARTS, 1)])
        for x in (errors, direction)
    )
    total = float(energy.sum())
    freedom = total**2 / float(energy.square().sum()) - 1 if total > 1e-100 else 0.0
    if not freedom >= 1:
        return 0.0
    slope = float(along.sum()) / total
    spread = float((along - slope * energy).norm()) / total
    widening = math.sqrt((freedom + 1) * math.expm1(t.STANDARD_ERRORS**2 / freedom))
    return max(0.0, abs(slope) - widening * spread)


@dataclass(frozen=True)
class _Tensor:
    """One place of one module, over the steps. Errors and directions are relative."""

    replay: Replay
    samples: Sequence[Sample]

    @property
    def owner(self) -> str:
        return str(self.samples[0].record.owner)

    @cached_property
    def expected(self) -> torch.Tensor:
        return torch.cat([one.computed for one in self.samples])

    @cached_property
    def errors(self) -> torch.Tensor:
        return self.scaled(torch.cat([one.recorded for one in self.samples]) - self.expected)

    @cached_property
    def phases(self) -> list[torch.Tensor]:
        """All tokens, and decode alone; but only those whose whole error is past the bound."""
        decode = is_decode(self.replay.measure, self.samples)
        both = [torch.ones_like(decode), *[decode] * (0 < int(decode.sum()) < len(decode))]
        return [rows for rows in both if _rms(self.errors[rows]) > self.bound]

    @property
    def bound(self) -> float:
        return t.SYSTEMATIC_EFFECT * self.replay.measure.u

    def scaled(self, difference: torch.Tensor) -> torch.Tensor:
        return relative(difference, self.expected, self.replay.measure.tiny).nan_to_num(0, 0, 0)

    def moved(self, other: Samples) -> torch.Tensor:
        """How far another run of the reference lies from this one."""
        rows = [other.get(one.record.key, one).computed for one in self.samples]
        return self.scaled(torch.cat(rows) - self.expected)

    def effect(self, errors: torch.Tensor, direction: torch.Tensor, rows: torch.Tensor) -> float:
        """A constant that was rounded to the dtype moves along its own direction too."""
        slope = proved_slope(errors[rows], direction[rows])
        is_rounding = slope <= t.SYSTEMATIC_SLOPE * self.replay.measure.u
        return 0.0 if is_rounding else slope * _rms(direction[rows])


@dataclass(frozen=True)
class _Suspect:
    tensor: _Tensor
    direction: torch.Tensor
    rows: torch.Tensor
    effect: float

    def measured(self) -> Iterator[Measured]:
        samples = self.tensor.samples
        for one, own in zip(samples, self.rows.split([len(one.rows) for one in samples])):
            errors = torch.zeros(row_count(one.record), dtype=torch.float64)
            errors[one.rows[own]] = self.effect
            yield Measured(one.record, "systematic", errors, float(errors.max()))


def _worst_block(errors: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """The output, with only the block of channels in which a gain explains most of the error."""
    along, energy = (
        torch.stack([block.sum() for block in (x * output).sum(0).split(_BLOCK)])
        for x in (errors, output)
    )
    worst = (along.square() / energy).nan_to_num().argmax()
    return output * (torch.arange(output.shape[1]) // _BLOCK == worst)


def _first_steps(trace: Trace) -> int:
    grids = (step.streams["decoder"] for step in trace.manifest.steps[:_STEPS])
    decoded = (rows.phase.count("decode") // rows.shape[0] for rows in grids)
    return sum(before < _STEPS for before in [0, *accumulate(decoded)][:-1])


def _rms(rows: torch.Tensor) -> float:
    return float(rows.square().sum(1).mean().sqrt())


class SystematicTest:
    """Of some modules. Give `add` what their first run visits."""

    def __init__(self, replay: Replay, names: Collection[str]) -> None:
        self._replay, self._steps = replay, _first_steps(replay.trace)
        self._names = set() if is_fine(replay.measure.u) else set(filter(self._applies, names))
        self._sampler = Sampler(replay.measure, self._names, self._focus if self._names else {})

    def _applies(self, name: str) -> bool:
        """Other leaves than linears and experts have their worst token held to as little."""
        replay, module = self._replay, self._replay.modules.get(name)
        if module is None:
            return False
        if fit := replay.reference.fits(replay.side).get(name):
            # Where a kernel rounds otherwise, the reference's rounding looks like a loss of gain.
            return t.CLEARLY * fit.noise[0] ** 2 < t.SYSTEMATIC_SLOPE * replay.measure.u
        facts = replay.trace.modules[name]
        if is_linear(module):
            has_bias = module._parameters.get("bias") is not None
            return has_bias or not sum_error(replay.trace, 1)  # a 16-bit sum may lose small terms
        is_rounded = bool(facts.kernel) and not has_exact_cache(replay.trace)
        return is_experts(name) or not (facts.leaf or is_rounded)

    @cached_property
    def _focus(self) -> Focus:
        """The last tokens of a long step, which have the most before them."""
        steps = self._replay.trace.manifest.steps[: self._steps]
        if any("encoder" in step.streams for step in steps):
            return {}
        widths = {step.index: step.streams["decoder"].shape[1] for step in steps}
        return {
            step: torch.arange(width) >= width - MOST_COLUMNS
            for step, width in widths.items()
            if width > MOST_COLUMNS
        }

    def add(self, pairs: list[Pair]) -> None:
        record = pairs[0].record
        is_logits = record.module in self._replay.measure.logits and record.io == "out"
        if record.owner in self._names and record.step < self._steps and not is_logits:
            wide = (p for p in pairs if p.recorded.shape[-1:] >= (t.FEW_FEATURES,))
            floats = (p for p in wide if p.record.is_float and p.record.stream)
            self._sampler.add([pair for pair in floats if self._may_show(pair)])

    def _may_show(self, pair: Pair) -> bool:
        """A right linear is far within the bound, so its many rows need not be kept."""
        if not is_linear(self._replay.modules[str(pair.record.owner)]):
            return True
        last = (as_rows(x, pair.record)[-MOST_ROWS:] for x in (pair.recorded, pair.computed))
        return bool((relative_error(*last) > t.SYSTEMATIC_EFFECT * self._replay.measure.u).any())

    def applied(self, cleared: Sequence[ModuleErrors]) -> list[ModuleErrors]:
        """Those of these modules that err systematically, with that among their measures."""
        by_name = {one.module: one for one in cleared}
        places: dict[tuple[Place, int], list[Sample]] = defaultdict(list)
        for one in self._sampler.samples.values():
            if one.record.owner in by_name:
                places[one.record.place, one.computed.shape[1]].append(one)
        tensors = [_Tensor(self._replay, samples) for samples in places.values()]
        tensors = [tensor for tensor in tensors if tensor.phases]
        suspects = [
            _Suspect(tensor, direction, rows, effect)
            for tensor, direction in chain(
                self._plain_directions(tensors), self._derivatives(tensors), self._terms(tensors)
            )
            for rows in tensor.phases
            if (effect := tensor.effect(tensor.errors, direction, rows)) > tensor.bound
        ]
        worst = {s.tensor.owner: s for s in sorted(self._confirmed(suspects), key=_by_effect)}
        return [
            replace(own, rounding={**own.rounding, "systematic": one.tensor.bound}).having(
                [*own.measured, *one.measured()]
            )
            for own, one in ((by_name[name], one) for name, one in worst.items())
        ]

    def _plain_directions(self, tensors: list[_Tensor]) -> Iterator[tuple[_Tensor, torch.Tensor]]:
        replay = self._replay
        for tensor in tensors:
            model = replay.model(torch.float32, replay.quick_attention).model
            module, output = model.get_submodule(tensor.owner), tensor.scaled(tensor.expected)
            bias = module.bias if is_linear(module) else None
            if isinstance(bias, torch.Tensor) and bias.shape == output.shape[1:]:
                yield tensor, tensor.scaled(bias.cpu().expand_as(output))
            yield tensor, output
            if is_tokenwise(module) and output.shape[1] > _BLOCK:
                yield tensor, _worst_block(tensor.errors, output)
            yield from ((tensor, output * share[:, None]) for share in self._shares(tensor))

    def _shares(self, tensor: _Tensor) -> torch.Tensor:
        """`[experts, tokens]`: about how much of each token's output is each expert's. The mean is
        taken out, since a gain of the whole is another direction.
        """
        trace, parts = self._replay.trace, []
        for one in tensor.samples if is_experts(tensor.owner) else ():
            keys = ((one.record.step, tensor.owner, one.record.call, "in", n) for n in "12")
            routes = [record for key in keys for record in trace.find(key)[:1]]
            if [record.is_choice for record in routes] != [True, False]:
                return torch.empty(0)
            parts.append([as_rows(trace.whole(record), record)[one.rows] for record in routes])
        if not parts:
            return torch.empty(0)
        ids, weights = map(torch.cat, zip(*parts))
        energy, ids = weights.float().square(), ids.long().clamp(min=0)
        shares = torch.zeros(len(ids), int(ids.max()) + 1)
        shares.scatter_add_(1, ids, (energy / energy.sum(1, keepdim=True)).nan_to_num())
        return (shares - shares.mean(0)).T

    def _derivatives(self, tensors: list[_Tensor]) -> Iterator[tuple[_Tensor, torch.Tensor]]:
        """Every module is pinned, so one run can turn a knob of each."""
        replay = self._replay
        knobs = {tensor.owner: knobs_of(replay.modules[tensor.owner]) for tensor in tensors}
        for n in range(max(map(len, knobs.values()), default=0)):
            chosen = {name: own[n] for name, own in knobs.items() if n < len(own)}
            model = replay.model(torch.float32, replay.quick_attention).model
            with ExitStack() as undo:
                for name, knob in chosen.items():
                    undo.enter_context(turned(model.get_submodule(name), knob, _TURN))
                moved = self._run(chosen, torch.float32, replay.quick_attention)
            yield from ((x, x.moved(moved) / _TURN) for x in tensors if x.owner in chosen)

    def _terms(self, tensors: list[_Tensor]) -> Iterator[tuple[_Tensor, torch.Tensor]]:
        """A compiled span shows only the sum of the residual stream, in which a wrong term is
        small. Where the stream's error grows most, the gain of the linear before is a direction.
        """
        replay, trace = self._replay, self._replay.trace
        readers = [x for x in tensors if x.owner in trace.spans and is_block(x.owner)]
        readers += [x for x in tensors if x.owner == ROOT and x.samples[0].record.io == "in"]
        readers.sort(key=lambda tensor: tensor.samples[0].record.order)
        energies = [0.0, *(_rms(tensor.errors) ** 2 for tensor in readers)]
        growth = [after - before for before, after in pairwise(energies)]
        for grown, tensor in nlargest(_MOST_TERMS, zip(growth, readers), key=itemgetter(0)):
            term = trace.output_before(tensor.samples[0].record) if trace.spans else None
            if term and grown > tensor.bound**2 and is_linear(replay.modules[term.module]):
                gains = {term.module: 1 + _TURN}
                moved = self._run([tensor.owner], torch.float32, replay.quick_attention, gains)
                yield tensor, tensor.moved(moved) / _TURN

    def _confirmed(self, suspects: list[_Suspect]) -> list[_Suspect]:
        """The model's own code can lean one way in 16 bits, as a state that decays slowly does."""
        replay = self._replay
        names = {
            s.tensor.owner for s in suspects if not is_tokenwise(replay.modules[s.tensor.owner])
        }
        own = self._run(names, replay.dtype, replay.attention) if names else {}
        return [
            s
            for s in suspects
            if s.effect > t.CLEARLY * s.tensor.effect(s.tensor.moved(own), s.direction, s.rows)
        ]

    def _run(
        self,
        names: Collection[str],
        dtype: torch.dtype,
        attention: str,
        gains: Mapping[str, float] | None = None,
    ) -> Samples:
        replay, sampler = self._replay, Sampler(self._replay.measure, names, self._focus)
        asked = Pinning(names, sampler.add, gains=gains or {}, focus=self._focus, steps=self._steps)
        replay.run(replay.model(dtype, attention), asked)
        return sampler.samples


def _by_effect(suspect: _Suspect) -> float:
    return suspect.effect
