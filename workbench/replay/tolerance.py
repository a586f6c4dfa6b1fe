"""How far rounding may take a module from the reference.

Every module gets a floor, from its dtype and its sort. One that is past that may only be
ill-conditioned, so its expected rounding error is measured: by running the reference in the side's
own dtype, pinned the same way, and by seeing how far rounding its inputs moves it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch

from workbench.checkpoint.attention import LONGEST_WHOLE
from workbench.checkpoint.experts import is_experts
from workbench.formats.kv_cache import BlockCache
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import is_fine, sum_error
from workbench.metrics.question import quantisation
from workbench.reference.other_readings import other_readings
from workbench.replay.errors import Measure
from workbench.replay.measure import Measured
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.moe import Selections
from workbench.replay.pinning import Focus, Pair, Pinning
from workbench.replay.replay import Calls, Replay

_JITTER_RUNS = 3
_TIE_RUNS = 8  # each tips a tie with even chances
Rounding = dict[Measure, float]


def _reads_a_quantised_cache(replay: Replay, name: str) -> bool:
    module = replay.trace.modules[name]
    return bool(replay.kv_cache and module.kernel and not module.leaf)


def floor_of(replay: Replay, name: str) -> float:
    weights = replay.modules[name].parameters(False) if name in replay.modules else ()
    is_lookup = isinstance(replay.modules.get(name), torch.nn.Embedding)
    # Experts are two or three products in a row.
    terms = sum(w.shape[-1] if w.ndim == 2 else sum(w.shape[1:]) for w in weights if w.ndim > 1)
    return max(_by_sort(replay, name), 0 if is_lookup else sum_error(replay.trace, terms))


def _by_sort(replay: Replay, name: str) -> float:
    u, module = replay.measure.u, replay.trace.modules[name]
    if _reads_a_quantised_cache(replay, name):
        return max(t.FLOOR_FP8_CACHE, t.MANY_ROUNDINGS * u)
    if is_fine(u):
        return t.FLOOR_FP32 * u
    hides_experts = f"{name}.experts" in replay.modules and not module.replayable
    is_quantised_moe = (is_experts(name) or hides_experts) and quantisation(replay.trace)
    if name in replay.with_rounded_tables or is_quantised_moe:
        return t.MANY_ROUNDINGS * u
    if is_experts(name):
        return t.TWO_ROUNDINGS * u
    if not module.leaf:
        return t.FEW_ROUNDINGS * u
    return (t.TWO_ROUNDINGS if module.kernel else 1) * u


def worst_columns(replay: Replay, suspects: Iterable[ModuleErrors]) -> Focus:
    """For each long step, the positions at which each suspect is worst. A module is ill-conditioned
    where it errs, so attention need not compute the rest again.
    """
    focus: dict[int, torch.Tensor] = {}
    for m in (m for suspect in suspects for m in suspect.measured):
        batch, width = replay.trace.manifest.steps[m.record.step].streams["decoder"].shape
        if m.record.stream != "decoder":
            return {}
        if width > 2 * LONGEST_WHOLE and m.worst:
            worst = m.errors.view(batch, width).amax(0).topk(LONGEST_WHOLE // 2).indices
            focus.setdefault(m.record.step, torch.zeros(width, dtype=torch.bool))[worst] = True
    return focus


def with_tolerances(replay: Replay, suspects: list[ModuleErrors]) -> list[ModuleErrors]:
    """The suspects of one block, measured again in a finer dtype, with their own tolerances."""
    if not suspects:
        return []
    study = _Study(replay, suspects)
    fits = replay.reference.fits(replay.side)
    rounds = {name for name, fit in fits.items() if fit.reading.inputs}
    found = study.in_own_dtype(study.remeasured)
    # Beside keys in blocks, a kernel rounds its queries to 8 bits.
    in_blocks = isinstance(replay.kv_cache, BlockCache)
    coarse = {s.module for s in found if in_blocks and _reads_a_quantised_cache(replay, s.module)}
    return [
        *study.under_jitter(
            [s for s in found if s.module not in rounds | coarse], replay.measure.u
        ),
        *study.under_jitter([s for s in found if s.module in coarse], t.FLOOR_FP8_CACHE),
        *study.with_input_ties([one for one in found if one.module in rounds]),
    ]


class _Study:
    """Runs of the reference that are held against its own finest one."""

    def __init__(self, replay: Replay, suspects: list[ModuleErrors]) -> None:
        self._replay, self._routes = replay, replay.selections()
        self._asked = Pinning([s.module for s in suspects], focus=worst_columns(replay, suspects))
        calls = replay.expected(replace(self._asked, selections=self._routes))
        self._truth = {pair.record.key: pair for pairs in calls for pair in pairs}
        self.remeasured = self._measured_on(calls, suspects)
        if self._routes and self._routes.choices and any(s.faulty for s in self.remeasured):
            tipped = replace(self._asked, selections=Selections(tip=replay.measure.u))
            calls = _nearer(calls, replay.expected(tipped))
            self.remeasured = self._measured_on(calls, suspects)
        if any(s.faulty and _errs_only_beside_padding(replay, s) for s in self.remeasured):
            # One model clears its padded rows before a linear, and another after it. Pinning would
            # then let those of the second into the first.
            blank = replace(self._asked, blanks_padding=True, selections=replay.selections())
            calls = _nearer(calls, replay.expected(blank))
            self.remeasured = self._measured_on(calls, suspects)
        for name in [suspect.module for suspect in self.remeasured if suspect.faulty]:
            for other in under_other_readings(replay, name, self._asked.focus):
                calls = _nearer(calls, other)
                own = (s for s in suspects if s.module == name)
                (anew,) = self._measured_on(_of_module(calls, name), [*own])
                self.remeasured = [anew if s.module == name else s for s in self.remeasured]
                if not anew.faulty:
                    break

    def _measured_on(self, calls: Calls, suspects: list[ModuleErrors]) -> list[ModuleErrors]:
        """Integers keep their first measurement, which alone saw other modules' router scores."""
        anew = {(m.record.key, m.measure): m for m in self._replay.measure.floats(*calls)}

        def updated(first: Measured) -> Measured | None:
            pair, second = (
                self._truth.get(first.record.key),
                anew.get((first.record.key, first.measure)),
            )
            if first.measure == "integer" or pair is None:
                return first
            if pair.focus is None:
                return second
            errors = first.errors.where(~pair.focus, 0 if second is None else second.errors)
            return replace(first, errors=errors, worst=float(errors.max()))

        return [one.having(filter(None, map(updated, one.measured))) for one in suspects]

    def _run(
        self,
        among: list[ModuleErrors],
        dtype: torch.dtype,
        attention: str,
        jitter: float,
        seed: int,
    ) -> list[Measured]:
        """On the routes that the finest run took."""
        replay, truth = self._replay, self._truth

        def against_the_truth(pairs: list[Pair]) -> None:
            known = (pair for pair in pairs if pair.record.key in truth)
            replay.measure.add([replace(truth[p.record.key], recorded=p.computed) for p in known])

        if among:
            names, routes = [one.module for one in among], replay.selections(self._routes)
            asked = Pinning(
                names, against_the_truth, jitter=jitter, seed=seed, selections=routes,
                focus=self._asked.focus,
            )  # fmt: skip
            replay.run(replay.model(dtype, attention), asked)
        return replay.measure.take()

    def _worst(
        self,
        among: list[ModuleErrors],
        dtype: torch.dtype,
        attention: str,
        jitter: float = 0.0,
        seed: int = 0,
    ) -> dict[str, Rounding]:
        worst: dict[str, Rounding] = {one.module: {} for one in among}
        for m in self._run(among, dtype, attention, jitter, seed):
            own = worst[str(m.record.owner)]
            error = m.worst if m.worst < math.inf else float(m.errors.nan_to_num(posinf=0).max())
            own[m.measure] = max(own.get(m.measure, 0.0), error)
        return worst

    def in_own_dtype(self, suspects: list[ModuleErrors]) -> list[ModuleErrors]:
        replay = self._replay
        seen = self._worst([s for s in suspects if s.faulty], replay.dtype, replay.attention)
        found = _with(suspects, seen)
        if replay.attention == "eager":
            return found
        # A fused back end may itself depart from the model's definition, and so excuse too much.
        excused = [s for s in found if s.module in seen and not s.faulty and s.error() > t.GROSS]
        for name, eager in self._worst(excused, replay.dtype, "eager").items():
            seen[name] |= {
                m: min(seen[name].get(m, 0), t.MARGIN * x) for m, x in eager.items() if x
            }
        return _with(suspects, seen)

    def under_jitter(self, suspects: list[ModuleErrors], u: float) -> list[ModuleErrors]:
        """A run in the side's dtype is one draw, and another kernel draws differently. It is also
        of the model's own code, which may be what is wrong in 16 bits. Jitter depends on neither.
        """
        replay = self._replay
        usual = max(t.MANY_ROUNDINGS * u, t.GROSS / t.MARGIN)
        claimed = {one.module: one.rounding for one in suspects}
        known = {n: {m: min(x, usual) for m, x in own.items()} for n, own in claimed.items()}
        jitter = t.JITTER * u
        for seed in range(_JITTER_RUNS):
            reach = t.MARGIN if seed else t.JITTER_REACH  # one draw is much like the next
            close = [
                one
                for one in _with(suspects, known)
                if one.faulty
                and (one.excess < reach or not replace(one, rounding=claimed[one.module]).faulty)
            ]
            moved = self._worst(close, replay.precise, replay.quick_attention, jitter, seed)
            for name, errors in moved.items():
                for measure, error in errors.items():
                    confirmed = min(claimed[name].get(measure, 0.0), t.UNCONFIRMED * error)
                    known[name][measure] = max(known[name].get(measure, 0.0), error, confirmed)
        return _with(suspects, known)

    def with_input_ties(self, suspects: list[ModuleErrors]) -> list[ModuleErrors]:
        """Kernels that round their inputs alike can still part on one that lies on a tie. Such a
        step is as large as the format's, so it excuses only its own token, and with little margin.
        Ties are few, so they excuse nothing where the typical token is wrong.
        """
        wrong = [replace(s, rounding={}) for s in suspects if s.typical > t.MARGIN * s.floor]
        tied = [s for s in suspects if s.typical <= t.MARGIN * s.floor]
        share = t.TIE_MARGIN / t.MARGIN
        tied = _with(tied, {s.module: {m: share * x for m, x in s.rounding.items()} for s in tied})
        for seed in range(_TIE_RUNS):
            moved = self._run([s for s in tied if s.faulty], torch.float32, "eager", t.TIE, seed)
            ties = {(m.record.key, m.measure): t.TIE_MARGIN * m.errors for m in moved}
            tied = [
                s.having(
                    _excused(m, ties.get((m.record.key, m.measure)), s.floor) for m in s.measured
                )
                for s in tied
            ]
        return [*wrong, *tied]


def under_other_readings(replay: Replay, name: str, focus: Focus | None) -> Iterator[Calls]:
    """A module's work under each other way in which its quantised weights may rightly be read."""
    others = other_readings(replay.reference, replay.side, name)
    outputs = (record for inner in others.hidden for record in replay.trace.sites.get(inner, ()))
    asked = Pinning([name], unpinned={record.place for record in outputs}, focus=focus)
    for choice in others.choices:
        lazy = replay.reference.model(
            replay.side, torch.float32, replay.quick_attention, choice=choice
        )
        yield replay.expected(replace(asked, selections=replay.selections()), lazy)


def _of_module(calls: Calls, name: str) -> Calls:
    return [pairs for pairs in calls if any(pair.record.owner == name for pair in pairs)]


def _errs_only_beside_padding(replay: Replay, errors: ModuleErrors) -> bool:
    first = errors.first_fault()[0]
    rows = replay.trace.rows(first.record)
    if rows is None or replay.trace.modules[errors.module].leaf:
        return False
    padded = {prompt for prompt, is_padding in zip(rows.prompt, rows.padding) if is_padding}
    return {rows.prompt[row] for row in errors.wrong_rows(first).tolist()} <= padded


def _with(suspects: list[ModuleErrors], rounding: Mapping[str, Rounding]) -> list[ModuleErrors]:
    return [replace(one, rounding=dict(rounding.get(one.module, {}))) for one in suspects]


def _excused(measured: Measured, allowed: torch.Tensor | None, floor: float) -> Measured:
    """Rows within their own tolerance count for no more than the floor."""
    if allowed is None:
        return measured
    errors = measured.errors
    errors = torch.where(errors <= allowed.nan_to_num(posinf=0), errors.clamp(max=floor), errors)
    return replace(measured, errors=errors, worst=float(errors.max()))


def _nearer(calls: Calls, second: Calls) -> Calls:
    """Each token is held against the nearer of two runs that are both right, as those are in which
    a tie between routes that were not recorded falls either way.
    """
    others = {pair.record.key: pair.computed for pairs in second for pair in pairs}

    def nearer(pair: Pair) -> Pair:
        other, axes = others.get(pair.record.key, pair.computed), pair.record.axes
        features = [axis for axis in range(other.ndim) if axis not in axes]
        if not (axes and features):
            return pair
        gaps = (x.double() - pair.recorded for x in (pair.computed, other))
        one, two = (gap.square().sum(features, keepdim=True) for gap in gaps)
        return replace(pair, computed=torch.where(two < one, other, pair.computed))

    return [
        [nearer(pair) for pair in pairs] if all(p.record.is_float for p in pairs) else pairs
        for pairs in calls
    ]
