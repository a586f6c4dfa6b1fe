"""Look for a failing input where the usual prompts were right, and turn it into a verdict."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from workbench.base.errors import UsageError
from workbench.base.text import count
from workbench.config.conditions import STATES, UPTIME
from workbench.config.images import image_parts
from workbench.config.selection import read_filters
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Code
from workbench.runner.pair import record
from workbench.runner.progress import OutOfTimeError, duration, say, until
from workbench.runner.sides import Side
from workbench.search.changes import hookable
from workbench.search.inputs.corpus import Corpus
from workbench.search.inputs.plan import Kind, Plan
from workbench.search.inputs.screen import Hit, LimitError, Probe, Screen
from workbench.search.inputs.shrinking import Shrinking, Shrunk
from workbench.search.probes import tokenizer_of
from workbench.search.starts import Judge, fault_of
from workbench.search.triage import Start, Triage, command_of, with_gaps
from workbench.verdict.rules import Gap
from workbench.verdict.trigger import trigger_sentence

# Reduces the settings on a task's prompts, and names the module. It gets the starts that are left.
Pursue = Callable[[Task, int | None], tuple[Investigation, Triage]]
_SCREENS_SHARE, _LAST_SHARE = 0.6, 0.95  # of the time, by which the screens and all else end
_AFTER = {
    "uptime": "on a cache and an engine that other requests have used",
    "preemption": "when they are preempted and resumed",
    "sleep": "after the engine has slept and woken",
}


@dataclass(frozen=True)
class _Found:
    case: Investigation
    probe: Probe
    trigger: str | None
    sentence: str
    triage: Triage | None = None


class InputSearch:
    def __init__(
        self,
        side: Side,
        judge: Judge,
        pursue: Pursue,
        device: torch.device | None,
        budget: int | None,
    ) -> None:
        """`budget` is the number of engine starts that are left."""
        self._side, self._pursue, self._budget = side, pursue, budget
        self._screen = Screen(side, judge, device, lambda: self._starts_left() != 0)
        self._plan: Plan | None = None
        self._starts: list[Start] = []  # those of `pursue`
        self._gaps: list[Gap] = []
        self._suspect: Probe | None = None  # it went wrong, and has not been cleared

    def _starts_left(self) -> int | None:
        used = len(self._screen.starts) + len(self._starts)
        return None if self._budget is None else max(self._budget - used, 0)

    def run(
        self, case: Investigation, triage: Triage, began: float, seconds: float
    ) -> tuple[Investigation, Triage]:
        """It has until `seconds` after `began`, and half as many once its engine has started."""
        found, why, self._seconds = None, "out of time", seconds
        say(f"These prompts are right. Searching for a failing one for up to {duration(seconds)}.")
        try:
            with closing(self._screen):
                found = self._search(case, began + seconds)
        except KeyboardInterrupt:
            why, triage = "interrupted", replace(triage, stopped="it was interrupted")
        except LimitError as error:
            why = str(error)
        tested = replace(case.evidence.tested, cut_off=(f"the search for a failing input ({why})",))
        if self._plan:
            tested = self._plan.tested(case.evidence.tested, "a fault was found" if found else why)
        if found:  # the suspect's own runs
            own = found.case.evidence.tested.context_length
            audited = tested.audited_length
            audited = audited if found.case.seen.has_logprobs else max(audited or 0, own)
            longest = max(tested.context_length, own)
            tested = replace(tested, context_length=longest, audited_length=audited)
        searched = [Start(command_of(c), "searched") for c in self._screen.starts]
        starts = (*triage.starts, *searched, *self._starts)
        probe = found.probe if found else self._suspect
        triage = replace(
            found.triage if found and found.triage else triage,
            starts=starts,
            prompts=tuple(map(list, probe.prompts)) if probe else None,
            new_tokens=probe.new_tokens if probe else None,
        )
        case = _with_trigger(found) if found else with_gaps(case, self._open_gaps(why))
        loudest = tuple(ids for _, ids in self._screen.coverage.peaks)
        return replace(
            case, evidence=replace(case.evidence, tested=tested), loudest=loudest
        ), triage

    def _open_gaps(self, why: str) -> list[Gap]:
        gaps = [*self._gaps, *self._screen.gaps]
        if self._suspect:
            what = f"its logprobs were wrong, and the search stopped before it knew why ({why})"
            gaps.append(
                Gap(
                    Code.UNFINISHED, _subject(self._suspect), what, "Audit the side on that prompt."
                )
            )
        return gaps

    def _search(self, case: Investigation, deadline: float) -> _Found | None:
        run = case.seen.b.manifest
        if run.model.output != "tokens" or run.model.config.get("is_encoder_decoder"):
            raise LimitError("it takes a decoder that generates text")
        texts = dict.fromkeys(s.prompt_ids for s in run.sequences if not image_parts(s.prompt))
        corpus = Corpus(run.model.config, tokenizer_of(self._side))
        control = Probe((*texts,)[:4] or (corpus.text(16),), run.detail.new_tokens)
        hit = self._screen.ask(control)
        assert self._screen.latest is not None
        if hit and hit.trace.failed:
            raise LimitError(str(hit.trace.manifest.outcome.error)[:200])
        self._plan = plan = Plan(self._screen, corpus, control, self._screen.latest)
        self._control_was_right = hit is None
        if hit and (found := self._follow(hit)):
            return found
        now = time.monotonic()
        whole = max(deadline - now, self._seconds / 2)
        again = [Kind(UPTIME, iter([control]))]
        stages = [(plan.screens, _SCREENS_SHARE if plan.audits else _LAST_SHARE)]
        if self._screen.has_one_engine:
            stages += [(plan.audits, _LAST_SHARE), (plan.screens, _LAST_SHARE), (again, 1.0)]
        else:
            stages += [(again, 1.0), (plan.audits, 1.0)]
        for kinds, share in stages:
            if found := self._stage(kinds, now + whole * share):
                return found
        plan.met |= {UPTIME} if again[0].seconds else set()
        return None

    def _stage(self, kinds: Sequence[Kind], deadline: float) -> _Found | None:
        assert self._plan is not None
        while True:
            hit, began = None, time.monotonic()
            with until(deadline):
                ready = [kind for kind in kinds if kind.has_time()]
                if not ready:
                    return None
                kind = min(ready, key=lambda kind: kind.seconds)
                probe = kind.waiting
                assert probe is not None
                try:
                    if reason := self._plan.why_not(probe):
                        raise LimitError(reason)
                    hit = self._screen.ask(probe)
                except LimitError as error:
                    kind.stopped = str(error)
                    continue
                except OutOfTimeError:
                    return None
            if hit and (found := self._follow(hit)):
                return found
            self._plan.passed(kind, probe, began)

    def _follow(self, hit: Hit) -> _Found | None:
        """A suspect is followed up however little time is left."""
        assert self._plan is not None
        self._suspect, control = hit.probe, self._plan.control
        state = next((name for name in hit.probe.conditions if name in STATES), None)
        if hit.trace.failed and (self._side.is_server or state):  # a server is crashed only once
            return _Found(self._screen.judged(hit.trace), hit.probe, state, "")
        if self._control_was_right and not (state or hit.trace.failed or hit.probe.by_modules):
            worn = hit if hit.probe == control else self._screen.ask(control)
            hit, state = (worn, UPTIME) if worn else (hit, None)
        found = self._of_state(hit, state) if state else self._of_input(hit)
        self._suspect = None
        return found

    def _of_state(self, hit: Hit, state: str) -> _Found:
        """The modules are captured in an engine that has been through the same requests."""
        screen, case = self._screen, None
        history = [] if screen.has_one_engine else [*screen.history]
        lasting = tuple(name for name in hit.probe.conditions if name == UPTIME)
        with suppress(LimitError, OutOfTimeError), until(time.monotonic() + self._seconds):
            for probe in () if self._side.is_server else history:
                screen.run(probe, hooked=True)
            if not self._side.is_server:
                audit = screen.ask(replace(hit.probe, conditions=lasting, by_modules=True))
                case = audit and audit.case
        sentence = f"Trigger: `{state}` (these prompts were right, and are wrong {_AFTER[state]})."
        return _Found(case or screen.judged(hit.trace), hit.probe, state, sentence)

    def _of_input(self, hit: Hit) -> _Found | None:
        assert self._plan is not None
        screen, bar = self._screen, hit.allowed * (hit.error > hit.allowed)
        shrinking = Shrinking(hit, partial(screen.ask, at_least=bar), self._plan.corpus)
        try:
            with until(time.monotonic() + self._seconds / 2):
                if not (hit.case or screen.ask(hit.probe, bar)):
                    self._flaky(hit)
                    return None
                shrinking.run()
                best = shrinking.best.hit
                can_audit = screen.has_one_engine and self._plan.fits_an_audit(best.probe)
                if can_audit and not best.trace.failed and not shrinking.sharpen():
                    return None
        except (LimitError, OutOfTimeError):
            pass
        self._suspect = shrinking.best.hit.probe
        screen.close()
        return self._verdict(shrinking.best)

    def _flaky(self, hit: Hit) -> None:
        """Kernels that sum in no fixed order may take one token just past its bound."""
        if hit.error > t.CLEARLY * hit.allowed:
            why = "its output was wrong once, and right when it was asked again"
            self._gaps.append(
                Gap(Code.UNSTEADY, _subject(hit.probe), why, "Audit the side with repeats=8.")
            )

    def _verdict(self, shrunk: Shrunk) -> _Found | None:
        hit, probe = shrunk.hit, shrunk.hit.probe
        task = Task([[*ids] for ids in probe.prompts], probe.new_tokens, level="auto")
        found = partial(_Found, probe=probe, trigger=shrunk.trigger, sentence=shrunk.sentence())
        if self._starts_left() == 0:
            if hit.case or not probe.scored:
                return found(hit.case or self._screen.judged(hit.trace))
            raise LimitError("the budget of starts was spent")
        case, triage = self._pursue(task, self._starts_left())
        self._starts += triage.starts
        if not (case.evidence.complete or case.seen.b.failed or self._side.is_server):
            case = self._some_layers(case, task)
        if fault_of(case):
            return found(case, triage=triage)
        if triage.stopped:
            raise LimitError(triage.stopped)
        if hit.case:
            return found(hit.case)
        if case.evidence.status == "agree" and (case.evidence.complete or self._side.is_server):
            self._flaky(hit)
            return None
        if probe.scored:
            raise LimitError("its modules could not be judged")
        return found(self._screen.judged(hit.trace))

    def _some_layers(self, case: Investigation, task: Task) -> Investigation:
        """A long text has room only for fingerprints. They say which layers to record in full."""
        if case.seen.b.manifest.detail.level != "fingerprint":
            return case
        side = replace(case.sides["b"], config=hookable(case.sides["b"].config))
        layers = read_filters(case.evidence.closer_look or "0-1", None, None)
        with suppress(UsageError):
            trace = record(side, "B, some layers", replace(task, level="full", filters=layers))
            closer = self._screen.judged(trace, side.config)
            if any(finding.module for finding in closer.evidence.findings):
                known = case.evidence
                trigger = {"trigger": known.trigger, "trigger_sentence": known.trigger_sentence}
                return replace(closer, evidence=replace(closer.evidence, **trigger))  # type: ignore[arg-type]
        return case


def _subject(probe: Probe) -> str:
    return f"an input of {count(probe.context, 'token')}"


def _with_trigger(found: _Found) -> Investigation:
    evidence = found.case.evidence
    if found.trigger is None or found.trigger in evidence.trigger:
        return found.case
    settings = trigger_sentence(evidence)
    sentence = found.sentence or f"Trigger: `{found.trigger}`."
    sentence += f" Also {settings[0].lower()}{settings[1:]}" if settings else ""
    trigger = (found.trigger, *evidence.trigger)
    return replace(
        found.case, evidence=replace(evidence, trigger=trigger, trigger_sentence=sentence)
    )
