"""Add kinds, causes and operations to the findings. A cause accuses no module, but it may settle
which side is wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import ne

from workbench.base.text import count
from workbench.crosschecks.run import Checked
from workbench.explain import inside
from workbench.explain.causes import with_causes
from workbench.explain.patterns import Explanation
from workbench.explain.quantisation import (
    costly_cache,
    costly_quantisation,
    misread_on_loading,
    quantisation_cost,
)
from workbench.explain.rollouts import with_cause
from workbench.explain.rounding import lost_precision
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import compute_dtype, unit_roundoff
from workbench.metrics.findings import Check, Code, Finding, SideName, other_side, ranked
from workbench.reference.errors import NoReferenceError
from workbench.replay.pair import failure
from workbench.replay.tolerance import worst_columns
from workbench.runner.sides import Side
from workbench.trace.schema import Operation
from workbench.verdict.evidence import Evidence, weigh, with_findings


def explain(checked: Checked, sides: dict[SideName, Side], evidence: Evidence) -> Evidence:
    return _Explainer(checked, sides, evidence).explained()


class _Explainer:
    def __init__(self, checked: Checked, sides: dict[SideName, Side], evidence: Evidence) -> None:
        self.checked, self.sides, self.evidence = checked, sides, evidence
        self.replayed, self.seen = checked.replayed, checked.replayed.seen
        self.findings, self.checks = list(checked.findings), list(evidence.checks)
        self.overflows: list[Operation] = []
        self.operations: list[Operation] = []
        self.rerun = False
        self.cost: dict[str, float] = {}

    def explained(self) -> Evidence:
        seen, reference = self.seen, self.replayed.reference
        for judged in (rank for ranks in self.replayed.judged.values() for rank in ranks):
            with self._step(f"Explaining {judged.replay.side.upper()}"):
                self.findings = with_causes(judged, self.findings)
        doubts = ([f.doubted for f in own] for own in (self.findings, self.checked.findings))
        if ne(*doubts):  # the config has said who is right, so other modules count as judged
            self.checked = replace(self.checked, findings=self.findings)
            self.evidence = weigh(self.checked)
            self.checks[: len(self.evidence.checks)] = self.evidence.checks
        if reference:
            with self._step("Cost of quantising"):
                self.cost = quantisation_cost(reference)
        self.findings = ranked(self.findings)
        if self.findings:
            self._look_inside()
        elif self.evidence.status == "collapse" and self._all_is_accounted_for():
            with self._step("The cause of the poor output"):
                self.findings = self._harm_without_a_fault()
        if self.findings and reference and seen.b.is_rollouts:
            with self._step("The usual causes"):
                self.findings[0] = with_cause(reference, self.findings[0], self.checked.scored["b"])
        elif self.findings and reference:
            with self._step("Misreadings"):
                self.findings[0] = misread_on_loading(reference, self.findings[0])
        if self.findings and not seen.traces[self.findings[0].side].is_logprobs:
            self.checks.append(Check("Cure", False, "none has been sought", Code.CURE))
        return replace(
            self.evidence,
            findings=self.findings,
            results=with_findings(self.replayed.results, [*self.checked.findings, *self.findings]),
            checks=self.checks,
            overflows=self.overflows,
            operations=self.operations,
            operations_rerun=self.rerun,
            cost=self.cost,
        )

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.checks.append(Check(name, False, failure(error)))

    def _all_is_accounted_for(self) -> bool:
        adds_up = all(drift.adds_up for drift in self.checked.drifts.values())
        return self.evidence.complete and adds_up and not self.checked.unfinished

    def _harm_without_a_fault(self) -> list[Finding]:
        if self.cost and self.replayed.reference:
            return [costly_quantisation(self.replayed.reference, self.cost)]
        for side, cost in reversed(list(self.checked.cache_cost.items())):
            return [costly_cache(self.seen.traces[side], side, cost)]
        return lost_precision(
            self.seen, self.seen.coarser, self.evidence.measured(self.seen.coarser)
        )

    def _look_inside(self) -> None:
        culprit = self.findings[0]
        if (
            culprit.module is None
            or culprit.doubted
            or culprit.kind not in ("arithmetic", "overflow", "underflow")
        ):
            return
        with self._step("Inside the module at fault"):
            cause = self._operations_cause(culprit, culprit.module)
            if cause is not None:
                culprit = culprit.replace(
                    kind=cause.kind, why=cause.sentence, pattern=cause.pattern
                )
                self.findings[0] = culprit
        replay, other = self.replayed.replays.get(culprit.side), other_side(culprit.side)
        if culprit.kind != "overflow" or replay is None:
            return
        with self._step("Other overflows"):
            clean = other if not self.seen.nonfinite[other].findings else culprit.side
            survey = inside.overflow_survey(replay, self.seen, clean)
            # The summary has the culprit's overflow on its own input, so that is the one listed.
            own = inside.first_origin(self.operations, culprit.module)
            own = own if own and inside.worst_overflows([own]) else None
            self.overflows = [own if own and op.module == own.module else op for op in survey]
            more = inside.other_overflows(self.overflows, replay.trace, culprit.module)
            if culprit.why:
                self.findings[0] = culprit.replace(why=culprit.why + more)
            detail = f"{count(len(self.overflows), 'module')} overflow on {clean.upper()}'s values"
            self.checks.append(Check("Other overflows", True, detail))

    def _operations_cause(self, culprit: Finding, module: str) -> Explanation | None:
        side, replay = self.sides[culprit.side], self.replayed.replays.get(culprit.side)
        trace, live = self.seen.traces[culprit.side], side.module is not None
        if not live and replay is None:
            raise NoReferenceError("it needs the weights, or the side as a live module")
        expected = []
        if replay:
            errors = self.replayed.judged[culprit.side][0].errors.get(module)
            focus = worst_columns(replay, [errors]) if errors and not culprit.birth else None
            expected = inside.reference_operations(replay, module, culprit.step, focus)
        actual = inside.run_and_watch(side, culprit.side, trace, module) if live else expected
        self.operations, self.rerun = actual, live
        how = "followed in the side itself" if live else "redone by the reference on its inputs"
        self.checks.append(Check("Inside the module at fault", True, f"its operations were {how}"))
        cause = inside.out_of_range(actual, module)
        if cause is not None or not live or culprit.birth or culprit.why or replay is None:
            return cause
        op = inside.narrow_operation(actual, expected, module, compute_dtype(trace))
        if op is None or ("float8" in op.dtype and trace.modules[module].kernel):  # as it should
            return None
        small = (culprit.error or 0) <= min(t.JUMP * unit_roundoff(op.dtype), t.LARGEST_ROUNDING)
        sentence = f"Its {inside.operation_name(op)} at {op.source} runs in {op.dtype}"
        return (
            Explanation("precision", sentence, ("dtype", op.dtype))
            if small or module in replay.with_tables
            else None
        )
