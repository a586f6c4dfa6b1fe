"""The engine starts of a triage: what runs in each, and what it showed.

A start is the costly step, so each configuration is started once, and all that may be asked of it
later is recorded then.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import Enum
from itertools import combinations

from workbench.config.conditions import BATCHING, Conditions, in_order
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.runner.sides import Side
from workbench.search.changes import allowed_conditions, hookable
from workbench.search.compiled import hides_modules, with_every_module
from workbench.search.engine_runs import Ahead, EngineRuns
from workbench.trace.reader import Trace
from workbench.trace.schema import Outcome
from workbench.verdict.trigger import failing_sets

Judge = Callable[[Side, Trace], Investigation]  # an audit


class Fault(Enum):
    WRONG = "wrong"
    LOAD = "failed at load"
    RUNTIME = "failed at runtime"


class OutOfStartsError(Exception):
    """The budget allows no further start."""


def fault_of(case: Investigation) -> Fault | None:
    if case.seen.b.failed:
        return Fault.LOAD if case.seen.b.manifest.outcome.stage == "load" else Fault.RUNTIME
    return Fault.WRONG if case.evidence.status in ("collapse", "diverge") else None


def subsets(conditions: Conditions) -> Iterator[Conditions]:
    """The smallest come first."""
    return (some for size in range(len(conditions) + 1) for some in combinations(conditions, size))


@dataclass
class Run:
    """One start of an engine. It has `logprobs`, an `audit` or both."""

    side: Side
    logprobs: Investigation | None = None
    capture: Trace | None = None  # it is judged only if it is needed
    audit: Investigation | None = None  # of the capture
    sets: tuple[Conditions, ...] = ()  # the smallest sets of conditions under which it fails

    @property
    def case(self) -> Investigation:
        """What decides whether it fails. Where only the capture crashed, the fault is ours."""
        if self.logprobs is None:
            assert self.audit is not None
            return self.audit
        if self.audit and fault_of(self.audit) is Fault.WRONG and not fault_of(self.logprobs):
            return self.audit
        return self.logprobs

    @property
    def fault(self) -> Fault | None:
        return fault_of(self.case)

    @property
    def conditions(self) -> Conditions:
        return next(iter(self.sets), ())

    @property
    def as_it_fails(self) -> Side:
        """The side, set so that an audit meets the conditions of its fault and no others."""
        if self.fault is not Fault.WRONG or not self.sets or not _serves(self.side):
            return self.side
        config = self.side.config.replace(conditions=self.conditions)
        alone = BATCHING not in self.conditions
        return replace(self.side, config=config.replace(batch=1) if alone else config)

    def fails_like(self, other: Run) -> bool:
        """Two crashes are alike if one function raises one type of exception at one stage. So a
        start that runs out of memory, once a setting is gone, is not taken for the fault.
        """
        ours, theirs = (_raised(run.case.seen.b.manifest.outcome) for run in (self, other))
        return self.fault is other.fault and ours == theirs


def _raised(outcome: Outcome) -> tuple[str | None, list[str]]:
    """A traceback begins with the root cause, whose last frame is where it was raised."""
    root = re.split(r"\n(?=\S)", outcome.traceback or "", maxsplit=1)[0]
    return outcome.exception, re.findall(r", line \d+, in (.+)", root)[-1:]


def _serves(side: Side) -> bool:
    return spec_of(side.config).serving is not None


def _met(trace: Trace) -> Conditions:
    return in_order([name for sequence in trace.manifest.sequences for name in sequence.conditions])


class Starts:
    def __init__(
        self, side: Side, task: Task, judge: Judge, budget: int | None, ahead: Ahead
    ) -> None:
        self._ahead = ahead
        self._side, self._task, self._judge, self._budget = side, task, judge, budget
        self.runs: dict[Config, Run] = {}
        # No later start is put under a condition that the user's own command does not meet.
        self.conditions = allowed_conditions(side.config)
        self.tested: set[str] = set()  # the conditions that some judged request met

    def first(self) -> Run:
        """The user's own command. If its logprobs are right and hooks can run, it is audited."""
        run = self._start(self._side.config, _serves(self._side), True, self.conditions)
        if not run.case.seen.b.failed:
            self.conditions = in_order(self.tested & {*self.conditions})
        return run

    def by_logprobs(self, config: Config, conditions: Conditions | None = None) -> Run:
        return self._start(config, True, False, conditions)

    def by_audit(self, config: Config, conditions: Conditions | None = None) -> Run:
        """Of the nearest configuration that hooks can follow, which may take another start."""
        run = self._start(hookable(config), False, True, conditions)
        self.judge_capture(run)
        return run

    def judge_capture(self, run: Run) -> None:
        if run.audit is None and run.capture is not None:
            run.audit = self._judged(run.as_it_fails, run.capture)

    def _start(
        self, config: Config, logprobs: bool, audit: bool, conditions: Conditions | None
    ) -> Run:
        if config in self.runs:
            return self.runs[config]
        if self._budget is not None and len(self.runs) >= self._budget:
            raise OutOfStartsError
        run = Run(replace(self._side, config=config))
        wanted = self.conditions if conditions is None else conditions
        conditions = tuple(name for name in allowed_conditions(config) if name in wanted)
        title = f"Start {len(self.runs) + 1}"
        with closing(EngineRuns(run.side, title, self._task, self._ahead)) as engine:
            if logprobs:
                self._probe(run, engine, conditions)
                self.runs[config] = run  # Ctrl-C during the capture keeps this much
                if run.case.seen.b.failed or hookable(config) != config:
                    return run
            if logprobs and (run.fault or not audit):
                run.capture = engine.capture(run.conditions if run.fault else conditions)
            else:
                self._audit(run, engine, conditions)
        return self.runs.setdefault(config, run)

    def _judged(self, side: Side, trace: Trace) -> Investigation:
        case = self._judge(side, trace)
        self.tested |= {*case.evidence.tested.conditions}
        return case

    def _probe(self, run: Run, engine: EngineRuns, conditions: Conditions) -> None:
        """Each prompt alone twice, under each condition, and under all. If only a condition makes
        it wrong, under the other sets too, since more than one may do.
        """
        every = list(subsets(conditions))
        usual = [some for some in every if len(some) < 2 or some == conditions]
        captures = every if hookable(run.side.config) == run.side.config else []
        if self._ahead and engine.can_end(captures):
            usual = every

        def served(sets: Sequence[Conditions]) -> Investigation:
            trace = engine.logprobs(sets)
            if {*sets} == {*every} and not trace.failed:
                engine.end_if_it_can(captures)
            return self._judged(run.side, trace)

        def failing(case: Investigation) -> tuple[Conditions, ...]:
            if case.seen.b.failed:
                return (in_order(case.seen.b.manifest.effective.get("conditions", "").split("+")),)
            scored = case.evidence.scored.get("b")
            return (failing_sets(scored.outcomes if scored else {}) or ((),)) * bool(fault_of(case))

        run.logprobs = served([(), *usual])
        run.sets = failing(run.logprobs)
        if run.fault is Fault.WRONG and () not in run.sets and usual != every:
            fuller = served(every)
            if fault_of(fuller):
                run.logprobs, run.sets = fuller, failing(fuller)

    def _audit(self, run: Run, engine: EngineRuns, conditions: Conditions) -> None:
        """Under all conditions at once. If that is wrong, find each smallest set that is."""
        run.capture = engine.capture(conditions)
        met, is_compiled = _met(run.capture), run.capture.manifest.detail.compiled
        eager = engine.capture(conditions, True) if is_compiled and not run.capture.failed else None
        engine.end_if_it_can([] if run.capture.failed else [s for s in subsets(met) if s != met])
        run.audit = self._judged(run.side, run.capture)
        if eager and hides_modules(run.audit, "b"):
            run.audit = with_every_module(run.audit, self._judged(run.side, eager), "b")
        if fault_of(run.audit) is not Fault.WRONG:
            return
        eagerly = is_compiled and not run.audit.seen.b.manifest.detail.compiled
        wrong: dict[Conditions, Investigation] = {}
        for some in subsets(met):
            if not any({*known} <= {*some} for known in wrong):
                is_all = some == met
                case = (
                    run.audit if is_all else self._judged(run.side, engine.capture(some, eagerly))
                )
                wrong |= {some: case} if fault_of(case) is Fault.WRONG else {}
        run.sets, run.audit = tuple(wrong), next(iter(wrong.values()))
