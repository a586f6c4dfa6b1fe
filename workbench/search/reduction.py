"""Take settings and serving conditions away from a failing command, to learn what the fault needs.

Nothing is named as a cause unless a start without it was right, modules included.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.config.conditions import CONDITIONS, Conditions
from workbench.config.settings import Config
from workbench.search.changes import (
    Change,
    allowed_conditions,
    removable,
    removal,
    switching_off,
)
from workbench.search.starts import Fault, Run, Starts, subsets


@dataclass(frozen=True)
class Cause:
    """Settings that together bring the fault about, under any one of some sets of conditions."""

    settings: tuple[str, ...]
    sets: tuple[Conditions, ...]
    remedy: Change  # what was changed in the smallest failing command to get `working`
    working: Run


def most_starts(settings: int) -> int:
    """The most that it takes to find the one setting at fault among these, and to prove it."""
    return 4 + math.ceil(math.log2(settings)) if settings > 1 else 1 + settings


class Reduction:
    """Its fields hold what has been learned so far, so that it can be stopped at any start."""

    def __init__(self, starts: Starts, first: Run) -> None:
        self._starts, self._first = starts, first
        self._by_audit = first.case is not first.logprobs  # the logprobs do not show the fault
        self.smallest = first
        self.causes: list[Cause] = []  # each is enough by itself
        self.is_cured = False  # the user's whole command was right with every remedy
        self.conditions_refuted = False  # it still failed with its conditions switched off

    def run(self) -> None:
        """Find a cause and take it out of the whole command. If that still fails, go on."""
        failing = self._first
        while cause := self._cause(failing):
            self.causes.append(cause)
            config = failing.side.config.changed(cause.remedy)
            if not cause.settings and self._is_known_to_cure(config, failing):
                self.is_cured = True
                return
            is_wider = {*allowed_conditions(config)} - {*allowed_conditions(failing.side.config)}
            failing = self._start(config, CONDITIONS if is_wider else None)
            if not failing.fails_like(self._first):
                self.is_cured = failing.fault is None
                return

    def _is_known_to_cure(self, config: Config, failing: Run) -> bool:
        """Whether that start has already run, and was right, under all that `config` allows."""
        allowed = {*allowed_conditions(config)}
        ran_all = failing.fault is Fault.WRONG and bool(failing.sets)
        return ran_all and not any({*some} <= allowed for some in failing.sets)

    def _start(self, config: Config, conditions: Conditions | None = None) -> Run:
        start = self._starts.by_audit if self._by_audit else self._starts.by_logprobs
        return start(config, conditions)

    def _is_right(self, run: Run) -> bool:
        """A fault may only have become too small for the logprobs, so the modules must agree."""
        return not run.fault and self._starts.by_audit(run.side.config).fault is not Fault.WRONG

    def _cause(self, failing: Run) -> Cause | None:
        smallest, needed = self._needed(failing.side.config)
        config = smallest.side.config
        # If it does not load without a setting, that does not show that the fault goes away.
        fewer = {key: self._start(config.changed(removal(config, [key]))) for key in needed}
        proved = tuple(key for key in needed if self._is_right(fewer[key]))
        if proved:
            sets = smallest.sets or ((),)
            return Cause(proved, sets, removal(config, proved[:1]), fewer[proved[0]])
        return self._condition_at_fault(smallest) or self._switch_at_fault(config)

    def _needed(self, config: Config) -> tuple[Run, list[str]]:
        """Bisect for the last setting that is needed, then for the one before it, and so on."""
        switches = self._switches(config)
        settings = [key for key in removable(config) if key not in switches]

        def with_only(kept: Sequence[str]) -> Run:
            gone = [key for key in settings if key not in kept]
            run = self._start(config.changed(removal(config, gone)))
            if run.fails_like(self._first) and not self.causes:
                self.smallest = run
            return run

        bare = with_only([])
        if bare.fault and not bare.fails_like(self._first):  # it may need its ranks to load
            settings = [k for k in settings if k != "tp" and not k.endswith("_parallel_size")]
        needed: list[str] = []
        left = list(settings)
        while left and not with_only(needed).fails_like(self._first):
            right, wrong = 0, len(left)
            while wrong - right > 1:
                middle = (right + wrong) // 2
                fails = with_only([*needed, *left[:middle]]).fails_like(self._first)
                right, wrong = (right, middle) if fails else (middle, wrong)
            needed, left = [*needed, left[wrong - 1]], left[: wrong - 1]
        return with_only(needed), needed

    @staticmethod
    def _switches(config: Config) -> Change:
        """The settings by which a command rules conditions out. To take one away would bring in
        faults that the user cannot have met, so they stay during the bisection.
        """
        return switching_off(config, {*CONDITIONS} - {*allowed_conditions(config)})

    def _condition_at_fault(self, smallest: Run) -> Cause | None:
        """Switch off the fewest conditions that leave none of the failing sets whole."""
        config, sets = smallest.side.config, list(smallest.sets)
        refused: list[Conditions] = []  # the engine does not run with these switched off
        for off in subsets(allowed_conditions(config)) if sets else ():
            breaks_each = all({*some} & {*off} for some in sets)
            is_needed = {*off} <= {name for some in sets for name in some}
            if not (breaks_each and is_needed) or any({*some} <= {*off} for some in refused):
                continue
            remedy = switching_off(config, off)
            run = self._start(config.changed(remedy))
            if self._is_right(run):
                return Cause((), tuple(sets), remedy, run)
            if run.fault and not run.fails_like(self._first):
                refused.append(off)
            else:
                self.conditions_refuted = True
                sets += run.sets or [()]
        return None

    def _switch_at_fault(self, config: Config) -> Cause | None:
        """With nothing else to blame, the fault may come from switching a condition off."""
        for key in self._switches(config):
            run = self._start(config.changed({key: None}), CONDITIONS)
            if self._is_right(run):
                return Cause((key,), ((),), {key: None}, run)
        return None
