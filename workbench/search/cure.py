"""Search for a cure. Nothing is called one until it has been run.

The engine's own switches come first, a model load each. Then one more load serves for every trial
of the search for the smallest set of modules to keep in float32 or to replace by the reference's.
For a faithful quantisation, the set is one of modules to leave dense: see `keep_dense.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from workbench.base.privacy import Scrubber
from workbench.base.text import count, listing
from workbench.config.paste import rewrite
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.explain.rounding import costliest_first
from workbench.metrics import tolerances as t
from workbench.metrics.align import Alignment
from workbench.metrics.dtypes import is_fine, roundoff
from workbench.metrics.findings import Code, SideName
from workbench.metrics.harm import measure_harm
from workbench.metrics.observation import observe
from workbench.pipeline import Question, judge
from workbench.placement import answer
from workbench.runner.pair import following
from workbench.runner.session import Session
from workbench.runner.sides import Side
from workbench.search.changes import Change
from workbench.search.compiled import COMPILE, in_every_layer
from workbench.search.keep_dense import keep_dense_for
from workbench.search.starts import fault_of
from workbench.search.switches import NUMERICAL, Switches
from workbench.search.trials import CureSearch, Trial
from workbench.trace.reader import Trace
from workbench.trace.schema import LOGPROBS, ROOT, is_block

_MOST_PRUNING_TRIALS = 12


class Cure:
    """`command` turns a side's name and its new configuration into the line that runs it."""

    def __init__(self, case: Investigation, command: Callable[[SideName, Config], str]) -> None:
        self.case, self._command = case, command
        findings = case.evidence.findings
        self.name: SideName = findings[0].side if findings else case.seen.coarser
        self.keep_dense = keep_dense_for(case)
        self.name = self.keep_dense.name if self.keep_dense else self.name
        self.other: SideName = "a" if self.name == "b" else "b"
        self.side, self.trace = case.sides[self.name], case.seen.traces[self.name]
        self.kind = findings[0].kind if findings else "precision"

    def obstacle(self) -> str | None:
        """Why no search can be made, if so."""
        seen = self.case.seen
        if seen.a.failed or seen.b.failed:
            return "a side failed"
        if self.side.is_server:
            return f"{seen.name(self.name)} is a running server, whose settings cannot be changed"
        if self.keep_dense:
            return None
        if not (self.case.evidence.findings or seen.harmful):
            return "no fault was proved"
        if self.kind == "inputs":
            return "the inputs are at fault"
        if any(f.code is Code.NO_ROUNDING for f in self.case.evidence.findings[:1]):
            return "the checkpoint is at fault; quantise that module again"
        if self.trace.is_translated:
            return f"{seen.name(self.name)} runs code of its own"
        if self.side.trace is not None:
            return f"{seen.name(self.name)} is a saved trace, which cannot be run again"
        if seen.harm is None or getattr(seen.harm, f"nonfinite_{self.other}"):
            return "the other side has no usable logits to measure a cure against"
        return None

    def switches(self) -> list[Change]:
        """Changes to the configuration, the likeliest first."""
        if not self.side.is_config:
            return []
        switches = Switches(self.case, self.name)
        # In a faithful quantisation every kernel is right, so only a lossy cache is left to blame.
        return switches.cache() if self.keep_dense else switches.all()

    def _can_repair_modules(self) -> bool:
        config = self.side.config
        return bool(self._suspects()) and config.tp == 1 and spec_of(config).transformers_modules

    def loads(self) -> int:
        """The most model loads that the search can need."""
        if self.keep_dense:
            return len(self.switches()) + self.keep_dense.loads()
        return len(self.switches()) + (self.side.module is None and self._can_repair_modules())

    def search(self, budget: int | None = None, most_dense: int | None = None) -> CureSearch:
        budget = self.loads() if budget is None else budget
        repair_loads = self.loads() - len(self.switches())
        trials: list[Trial] = []
        untried: list[str] = []
        loads = 0
        for change in self.switches():
            text = ",".join(
                f"{key}={value}" if value else f"leave out {key}" for key, value in change.items()
            )
            if any(trial.cured for trial in trials):
                break
            if loads >= budget - (repair_loads if budget > 1 else 0):
                untried.append(text)
                continue
            loads += 1
            side = replace(self.side, config=self.side.config.changed(change))
            attempt = self._try_logprobs if self.trace.is_logprobs else self._try
            with side.session(f"cure {text}") as session:
                trial = attempt(session, side, text)
            trials.append(self._as_typed(trial, change))
        if self.keep_dense:
            trial, used = self.keep_dense.search(loads + repair_loads <= budget, most_dense)
            trials, loads = [*trials, trial], loads + used
        elif self._can_repair_modules() and loads + repair_loads <= budget:
            loads += repair_loads
            trials += self._repair_modules()
        elif self._can_repair_modules():
            untried.append("repairing single modules")
        return CureSearch(self.case.seen.harm, tuple(trials), loads, tuple(untried))

    def _as_typed(self, trial: Trial, change: Change) -> Trial:
        config = self.side.config.changed(change)
        recipe = Scrubber().text(rewrite(spec_of(config).spelled(config)) or "")
        recipe = recipe or self._command(self.name, config)
        fields = {k: value for k, value in change.items() if value and hasattr(config, k)}
        return replace(trial, recipe=recipe, settings=fields if fields == change else {})

    def _suspects(self) -> list[str]:
        evidence = self.case.evidence
        names = [f.module for f in evidence.findings if f.side == self.name and f.module]
        names += [op.module for op in evidence.overflows]
        if self.kind == "precision":
            names += costliest_first(self.case.seen, evidence.measured(self.name))
        return [name for name in dict.fromkeys(names) if name != ROOT]

    def _replacements(
        self, task: Task, dtype: torch.dtype, attention: str, device: torch.device
    ) -> nn.Module:
        assert self.case.reference is not None
        return self.case.reference.model(self.name, dtype, attention, device).model

    def _repair_modules(self) -> list[Trial]:
        if COMPILE in self.case.evidence.trigger:
            with self.side.session("cure") as session:
                return [self._smallest_part_uncompiled(session)]
        reference = self.case.reference
        folder = reference and (reference.folders["a"] or reference.folders["b"])
        can_replace = reference is not None and (self.side.module is not None or folder)
        can_replace = can_replace and not self.side.config.transformers  # its modules would not fit
        widen = self.kind in NUMERICAL and not is_fine(roundoff(self.trace))
        trials: list[Trial] = []
        with self.side.session("cure", self._replacements) as session:
            for method in ["keep_fp32"] * widen + ["replace"] * bool(can_replace):
                if not any(trial.cured or trial.error for trial in trials):
                    trials.append(self._smallest_set(session, method, str(folder)))
        return trials

    def _smallest_part_uncompiled(self, session: Session) -> Trial:
        """The culprit, then its like in every layer, then the modules around those."""
        name = self._suspects()[0]
        parts = [[name]]
        while name != ROOT:
            parts.append(in_every_layer(self.trace, name))
            name = ROOT if is_block(name) else name.rpartition(".")[0]
        for names in (names for n, names in enumerate(parts) if names not in parts[:n]):
            change = f"leave uncompiled: {listing(names, 3)}"
            trial = self._try(session, self.side, change, replace(self._task, uncompiled=names))
            if trial.cured or trial.error:
                break
        if self.side.is_config:
            kept = dict.fromkeys([*self.side.config.uncompiled, *names])
            return self._as_typed(trial, {"uncompiled": "+".join(kept)})
        return replace(trial, recipe=self._recipe("uncompiled", names))

    def _smallest_set(self, session: Session, method: str, folder: str) -> Trial:
        """Double the set until it cures, then drop each module that the cure does not need."""

        def attempt(names: list[str]) -> Trial:
            how = "keep in float32" if method == "keep_fp32" else "replace by the reference's"
            change = f"{how}: {listing(names, 8)}"
            if len(names) > 8:
                change = f"{how} {count(len(names), 'module')}: {listing(names, 3)}"
            wide, swapped = (names, []) if method == "keep_fp32" else ([], names)
            task = replace(self._task, reference=folder, keep_fp32=wide, replace=swapped)
            trial = self._try(session, self.side, change, task)
            if method == "keep_fp32" and self.side.is_config:
                kept = dict.fromkeys([*self.side.config.keep_fp32, *names])
                return self._as_typed(trial, {method: "+".join(kept)})
            return replace(trial, recipe=self._recipe(method, names))

        suspects, size = self._suspects(), 1
        while True:
            names = suspects[:size]
            best = attempt(names)
            if best.cured or best.error or size >= len(suspects):
                break
            size *= 2
        for name in names[::-1][:_MOST_PRUNING_TRIALS] if best.cured and size > 1 else []:
            fewer = [other for other in names if other != name]
            trial = attempt(fewer) if fewer else None
            if trial is not None and trial.cured:
                best, names = trial, fewer
        # The collapse is gone; rounded logits may still tip a close choice of token.
        head = [name for name in self.trace.sites if self.trace.modules[name].leaf][-1]
        if best.cured and method == "keep_fp32" and not _same_text(best) and head not in names:
            trial = attempt([*names, head])
            best = trial if trial.cured and _same_text(trial) else best
        return best

    def _recipe(self, method: str, names: list[str]) -> str | None:
        if method == "uncompiled":
            return (
                f"for name in {names!r}:  # before compiling\n"
                "    part = model.get_submodule(name)\n"
                "    part.forward = torch.compiler.disable(part.forward)"
            )
        if method == "replace":
            return (
                f"for name in {names!r}:\n"
                "    model.set_submodule(name, reference.get_submodule(name))"
            )
        return f"import workbench as wb\nwb.keep_in_fp32(model, {names!r})"

    def _try_logprobs(self, session: Session, side: Side, change: str) -> Trial:
        """For a fault that hooks drive away, under which any change would pass for a cure."""
        run = self.trace.manifest
        prompts = list({repr(s.prompt): s.prompt for s in run.sequences}.values())
        sets = [list(names) for names in dict.fromkeys(s.conditions for s in run.sequences)]
        task = Task(prompts, run.detail.new_tokens, level=LOGPROBS, conditions=sets)
        after = session.run(task)
        if after.failed:
            return Trial(change, False, None, error=after.manifest.outcome.error, side=self.name)
        question = Question({"b": side}, {"b": after}, True, following(after, task))
        case = answer(question, None)
        cured = bool(case.evidence.scored) and not fault_of(case)
        texts = tuple(sequence.text for sequence in after.manifest.sequences)
        return Trial(change, cured, case.seen.harm, texts, side=self.name)

    @property
    def _task(self) -> Task:
        return Task.following(self.trace.manifest)

    def _try(self, session: Session, side: Side, change: str, task: Task | None = None) -> Trial:
        seen = self.case.seen
        # Where the fault does little harm, harm cannot show that it is gone: judge the run anew.
        level = "logits" if seen.harmful else "full"
        after = session.run(replace(task or self._task, level=level))
        if after.failed:
            return Trial(change, False, None, error=after.manifest.outcome.error, side=self.name)
        traces: dict[SideName, Trace] = {**seen.traces, self.name: after}
        harm, _ = measure_harm(Alignment(traces["a"], traces["b"]))
        assert seen.harm is not None
        cured = harm is not None and not harm.past_bound
        if cured and harm and seen.harmful:
            cured = seen.harm.nonfinite or harm.worst <= t.CURED_SHARE * seen.harm.worst
        elif cured:
            sides, again = {**self.case.sides, self.name: side}, observe(traces["a"], traces["b"])
            anew = judge(again, sides, self.case.device)
            proved = anew.replayed.is_complete or not self.case.evidence.complete
            cured = proved and not any(finding.side == self.name for finding in anew.findings)
        texts = tuple(sequence.text for sequence in after.manifest.sequences)
        return Trial(change, cured, harm, texts, side=self.name)


def _same_text(trial: Trial) -> bool:
    return trial.harm is not None and trial.harm.same_text
