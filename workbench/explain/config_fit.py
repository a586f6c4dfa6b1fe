"""Fit the config: find the key, or the slip, under which the reference gives what a side recorded.

It knows no model. The candidates come from what the faulty module reads, and one is named only if
it reproduces the output.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import product
from operator import or_

import torch
from torch import nn

from workbench.checkpoint.lazy import is_linear, is_lookup
from workbench.explain.cases import like_the_first_fault
from workbench.explain.config_keys import Keys, Unbounded, keys_of, other_values, through_loading
from workbench.explain.config_words import Departure, config_file, departure, stated_departure
from workbench.explain.patterns import Explanation
from workbench.explain.slips import Slip, slips_of
from workbench.explain.trials import Change, Key, Outcome, Trials, rounded_alike
from workbench.metrics import tolerances as t
from workbench.replay.knobs import knobs_of, turned
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.replay import Replay
from workbench.trace.schema import block_of

_MOST_TOGETHER = 3  # causes of one module's error


@dataclass(frozen=True)
class _Candidate:
    """Other values for keys that the model reads, or else a slip."""

    settings: Mapping[Key, object] = field(default_factory=dict)
    stated: Mapping[str, object] = field(default_factory=dict)  # what those follow from, if any
    slip: Slip | None = None

    @property
    def change(self) -> Change:
        return Change(self.settings, (self.slip.patch,) if self.slip else ())


_Tried = tuple[_Candidate, Outcome]


def _together(candidates: list[_Candidate]) -> Change:
    return reduce(or_, (one.change for one in candidates), Change())


def _turning(knob: str, by: float, model: nn.Module, at: str) -> AbstractContextManager[None]:
    return turned(model.get_submodule(at), knob, by)


def onset_of(replay: Replay, errors: ModuleErrors, padded: bool = False) -> int | None:
    """The first wrong position of any prompt, if some before it are right. A cache counts the
    padding too.
    """
    steps = (step.streams["decoder"] for step in replay.trace.manifest.steps if padded)
    pads = Counter(n for rows in steps for n, is_pad in zip(rows.prompt, rows.padding) if is_pad)
    positions = [
        tokens.position[row] + pads[tokens.prompt[row]]
        for measured in like_the_first_fault(errors)
        if measured.measure != "systematic" and (tokens := replay.trace.rows(measured.record))
        for row in errors.wrong_rows(measured).tolist()
    ]
    return min(positions) if positions and min(positions) > 1 else None


class ConfigFit:
    def __init__(self, replay: Replay, errors: ModuleErrors) -> None:
        self._replay, self._errors, self._name = replay, errors, errors.module
        self._trials, self._onset = Trials(replay, errors, brief=True), onset_of(replay, errors)
        reference = replay.reference
        self._config = getattr(reference.skeleton, "config", None)
        is_stock = hasattr(reference.skeleton, "_from_config") and not reference.code.lent
        self._keys = keys_of(self._trials) if is_stock else Keys({}, frozenset())

    @staticmethod
    def applies(replay: Replay, errors: ModuleErrors) -> bool:
        module = replay.modules[errors.module]
        return not (is_linear(module) or is_lookup(module))

    def cause(self) -> Explanation | None:
        """Where no one candidate is enough, the one that helps most is kept, and more are tried."""
        trials, chosen, outcome = self._trials, list[_Candidate](), self._trials.base
        candidates = list(self._candidates())
        while len(chosen) < _MOST_TOGETHER:
            start, before = _together(chosen), trials.left_over(outcome)
            each = ((one, trials.outcome(start | one.change)) for one in candidates)
            tried = [(one, result) for one, result in each if result is not None]
            best = self._best(tried, chosen)
            is_exact = best and trials.left_over(best[1]) <= 1 / t.CANCELS**2
            # A free number fits the rounding too, so it must do clearly better than a plain value.
            for one in () if is_exact else self._fitted(start, outcome):
                most = t.MOST * trials.left_over(best[1]) if best else math.inf
                best = one if trials.left_over(one[1]) < most else best
            if best is None or trials.left_over(best[1]) > t.MOST * before:
                return None
            chosen, outcome = [*chosen, best[0]], best[1]
            if trials.reproduces(outcome):
                whole = Trials(self._replay, self._errors, brief=False)
                if (found := whole.outcome(_together(chosen))) and whole.reproduces(found):
                    return self._explanation(chosen, whole.reach(found))
                return None
            tried = [one for one in tried if not trials.changes_nothing(one[1])]
            candidates = [one for one, _ in tried if not one.settings.keys() & best[0].settings]
        return None

    @cached_property
    def _live(self) -> dict[Key, object]:
        """A number is left out if a far smaller one changes nothing."""

        def is_idle(key: Key, value: object) -> bool:
            if type(value) not in (int, float):
                return False
            smaller = 2 if isinstance(value, int) and value > 2 else float(value) / 64 or 1.0  # type: ignore[arg-type]
            return self._trials.changes_nothing(self._trials.outcome(Change({key: smaller})))

        return {key: value for key, value in self._keys.read.items() if not is_idle(key, value)}

    def _candidates(self) -> Iterator[_Candidate]:
        if self._keys.read:
            file = config_file(self._replay)[1]
            yield from (
                _Candidate(x, edits) for edits, x in through_loading(self._config, file, self._keys)
            )
        longest = max(len(s.prompt_ids + s.fed_ids) for s in self._replay.trace.manifest.sequences)
        counts = [Unbounded(longest + 1), self._onset] if self._onset else []
        # A mode that is ignored is likelier than a number that happens to undo it.
        for key in sorted(self._live, key=lambda key: not isinstance(self._live[key], str)):
            values = other_values(self._config, key, block_of(self._name)[1], counts)
            yield from (_Candidate({key: value}) for value in values)
        yield from (_Candidate(slip=slip) for slip in slips_of(self._trials, self._onset))

    def _best(self, tried: list[_Tried], chosen: list[_Candidate]) -> _Tried | None:
        """Two keys can be the same to one layer, and not to the next. Otherwise the first wins."""
        trials = self._trials
        least = min((trials.left_over(outcome) for _, outcome in tried), default=math.inf)
        tied = [one for one in tried if t.NEARLY_ALL * trials.left_over(one[1]) <= least]
        stack, layer = block_of(self._name)
        if len(tied) > 1 and least < t.MOST and layer is not None:
            names = (f"{stack}.{n}" for n in (layer + 1, layer - 1))
            others = (self._name.replace(f"{stack}.{layer}", name, 1) for name in names)
            for name in [name for name in others if name in self._replay.trace.judged][:1]:
                there = Trials(self._replay, self._errors, True, name)
                left = [there.outcome(_together([*chosen, one])) for one, _ in tied]
                sizes = [math.inf if x is None else float(x.left.norm()) for x in left]
                tied = [one for one, x in zip(tied, sizes) if x <= t.CLEARLY * min(sizes)]
        return next(iter(tied), None)

    def _fitted(self, start: Change, outcome: Outcome) -> Iterator[_Tried]:
        """Each number in the config, and then each that the module keeps."""
        trials = self._trials
        for key, value in self._live.items():
            if type(value) in (int, float) and value and key not in start.settings:

                def scaled(by: float, key: Key = key, value: float = value) -> _Candidate:  # type: ignore[assignment]
                    return _Candidate({key: value * math.exp(by)})

                by, result = trials.fit(lambda by, f=scaled: start | f(by).change, outcome)  # type: ignore[misc]
                yield scaled(by), result
        for knob in knobs_of(self._replay.modules[self._name]):
            one = partial(self._knob, knob)
            by, result = trials.fit(lambda by, f=one: start | f(by).change, outcome)  # type: ignore[misc]
            yield one(by), result

    def _knob(self, knob: str, by: float) -> _Candidate:
        own = getattr(self._replay.modules[self._name], knob)
        if isinstance(own, float):
            ours, theirs = rounded_alike([own * math.exp(by), own])
            as_if = f"were {ours:g}, where the reference has {theirs:g}"
        else:
            as_if = f"were {abs(by):.3g} {'higher' if by > 0 else 'lower'} throughout"
        sentence = f"It behaves as if its `{knob}` {as_if}"
        return _Candidate(slip=Slip(knob, partial(_turning, knob, by), sentence))

    def _departures(self, one: _Candidate) -> list[Departure]:
        if one.stated:
            return [stated_departure(self._replay, *item) for item in one.stated.items()]
        return [departure(self._replay, self._name, self._keys, *x) for x in one.settings.items()]

    def _explanation(self, chosen: list[_Candidate], reach: str | None) -> Explanation:
        slips = [one.slip for one in chosen if one.slip]
        found = [departure for one in chosen for departure in self._departures(one)]
        sentences = [f"It behaves as if {one.as_if}; {one.against}" for one in found]
        sentence = ". ".join(sentences + [slip.sentence for slip in slips])
        if reach:
            sentence = f"In {reach} alone, {sentence[0].lower()}{sentence[1:]}"
        verdicts = [one.is_at_fault for one in found] + [x.is_never_meant or None for x in slips]
        return Explanation(
            next((slip.kind for slip in slips), "arithmetic"),
            sentence + "; it takes these together" * (len(chosen) > 1),
            ("config", *(x.value for x in found)) if found else ("slip", *(x.name for x in slips)),
            causes=tuple([one.key for one in found] + [slip.name for slip in slips]),
            is_at_fault=True if True in verdicts else False if False in verdicts else None,
        )

    def onset_key(self) -> Explanation | None:
        """A key whose value is the position where the error begins, and that counts positions: to
        double it changes no token before that.
        """
        trials, before = self._trials, self._trials.base.errors <= self._errors.allowed()
        onsets = (self._onset, onset_of(self._replay, self._errors, padded=True))
        for onset, (key, value) in product(onsets, self._keys.read.items()):
            if type(value) is int and onset and value - onset in (0, 1):
                doubled = trials.outcome(Change({key: 2 * value}))
                if doubled and bool(torch.all(doubled.errors[before] <= self._errors.allowed())):
                    name = ".".join(key)
                    when = "after" if value == onset else "on reaching"
                    what = "tokens" if onset == self._onset else "tokens with the padding"
                    sentence = f"The error begins {when} {value} {what}, the config's `{name}`"
                    return Explanation("arithmetic", sentence, ("onset", value), causes=(name,))
        return None
