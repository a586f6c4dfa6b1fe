"""Put one probe to a side, and say whether it goes wrong there."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from workbench.base.errors import UsageError, one_line
from workbench.config.conditions import Conditions
from workbench.config.settings import Config
from workbench.crosschecks.logprobs import score_logprobs
from workbench.crosschecks.scored import Scored
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.float32 import reference_for
from workbench.placement import placed
from workbench.runner.progress import OutOfTimeError
from workbench.runner.session import Session
from workbench.runner.sides import Side
from workbench.search.changes import hookable
from workbench.search.inputs.corpus import Ids
from workbench.search.inputs.coverage import Coverage, Watcher
from workbench.search.starts import Judge, fault_of
from workbench.trace.reader import Trace
from workbench.trace.schema import LOGPROBS, Outcome
from workbench.verdict.rules import Gap

_FEW_TOKENS = 32  # fewer do not show how far rounding reaches
# The search asked for more than the side or the machine has. That is no fault of the side.
_LIMITS = ("OutOfMemoryError", "MemoryError", "SIGKILL", "RefusedError", "BusyError")
_HOST_ALLOCATOR = re.compile("DefaultCPUAllocator")  # torch gives its failure no type of its own


@dataclass(frozen=True)
class Probe:
    prompts: tuple[Ids, ...]
    new_tokens: int
    scored: int = 0  # how many of each prompt's last tokens are judged too
    conditions: Conditions = ()
    by_modules: bool = False  # it is captured and audited, and not only screened

    @property
    def context(self) -> int:
        return max(map(len, self.prompts)) + self.new_tokens - 1

    @property
    def tokens(self) -> int:
        return len(self.prompts) * self.context

    def task(self) -> Task:
        level, sets = "auto" if self.by_modules else LOGPROBS, [[*self.conditions]]
        asked = Task([[*ids] for ids in self.prompts], self.new_tokens)
        return replace(asked, level=level, scored=self.scored, conditions=sets)


@dataclass(frozen=True)
class Hit:
    probe: Probe
    trace: Trace
    prompt: int = 0
    fed: Ids | None = None  # that prompt and its continuation, as far as the first bad token
    error: float = torch.inf  # of the logprobs, with what rounding allows them
    allowed: float = 0.0
    case: Investigation | None = None  # of its modules


class LimitError(Exception):
    """A probe could not be run or judged. The message says why."""


def _is_a_limit(outcome: Outcome) -> bool:
    return outcome.exception in _LIMITS or bool(_HOST_ALLOCATOR.search(str(outcome.error)))


def _scored(
    like: Scored | None, side: Side, trace: Trace, device: torch.device
) -> tuple[Scored, Coverage]:
    watcher = Watcher()
    scored = score_logprobs(reference_for(side, trace, device), "b", watcher.watching, like)
    return scored, watcher.coverage


def _hit(probe: Probe, trace: Trace, prompt: int | None, position: int | None) -> Hit:
    if prompt is None or position is None:
        return Hit(probe, trace, prompt or 0)
    own = trace.manifest.sequences[prompt]
    return Hit(probe, trace, prompt, (*own.prompt_ids, *own.fed_ids)[: position + 1])


class Screen:
    """It keeps one engine at a time: the side's own, or the nearest that can be captured."""

    def __init__(
        self, side: Side, judge: Judge, device: torch.device | None, may_start: Callable[[], bool]
    ) -> None:
        self.side, self._judge, self._device, self._may_start = side, judge, device, may_start
        self._open: tuple[Config, Session] | None = None
        self._exit = ExitStack()
        self.starts: list[Config] = []
        self.coverage, self.gaps = Coverage(), list[Gap]()
        self.history: list[Probe] = []  # of the engine that is open
        self.latest: Trace | None = None
        self._first: dict[bool, Scored] = {}  # of text, and of rows of the vocabulary

    @property
    def has_one_engine(self) -> bool:
        """Whether the side's own engine can be captured."""
        return hookable(self.side.config) == self.side.config and not self.side.is_server

    def close(self) -> None:
        self._open = None
        self._exit.close()

    def run(self, probe: Probe, hooked: bool = False) -> Trace:
        config = hookable(self.side.config) if probe.by_modules or hooked else self.side.config
        if self._open is None or self._open[0] != config:
            self.close()
            if self.side.is_config and not self.side.is_server:
                if not self._may_start():
                    raise LimitError("the budget of starts was spent")
                self.starts.append(config)
            session = replace(self.side, config=config).session("Search")
            self._open, self.history = (config, self._exit.enter_context(session)), []
        try:
            self.latest = trace = self._open[1].run(probe.task())
        except OutOfTimeError:
            self.close()  # a worker is still at it
            raise
        except UsageError as error:
            self.close()
            raise LimitError(one_line(error, 200)) from None
        self.history.append(probe)
        if trace.failed:
            self.close()
            if _is_a_limit(trace.manifest.outcome) or probe.by_modules:
                raise LimitError(str(trace.manifest.outcome.error)[:200])
        return trace

    def ask(self, probe: Probe, at_least: float = 0.0) -> Hit | None:
        """None if the side is right. A logprob counts as wrong only past `at_least`."""
        trace = self.run(probe)
        if trace.failed:
            return Hit(probe, trace)
        return (
            self._audited(probe, trace)
            if probe.by_modules
            else self._by_logprobs(probe, trace, at_least)
        )

    def _by_logprobs(self, probe: Probe, trace: Trace, at_least: float) -> Hit | None:
        like = self._first.get(bool(probe.scored))
        try:
            scored, coverage = placed(partial(_scored, like), self.side, trace, self._device)
        except Exception as error:
            raise LimitError(f"the reference could not run ({one_line(error, 200)})") from None
        self.coverage.add(coverage)
        usual = self._first.setdefault(bool(probe.scored), scored).allowed
        is_few = sum(map(len, scored.errors)) < _FEW_TOKENS
        if not scored.findings or scored.worst < max(at_least, usual * is_few):
            return None
        hit = _hit(probe, trace, scored.findings[0].prompt, scored.findings[0].position)
        return replace(hit, error=scored.worst, allowed=scored.allowed)

    def _audited(self, probe: Probe, trace: Trace) -> Hit | None:
        case = self.judged(trace, hookable(self.side.config))
        if fault_of(case):
            where = [(f.prompt, f.position) for f in case.evidence.findings] or [(None, None)]
            return replace(_hit(probe, trace, *where[0]), case=case)
        if not case.evidence.complete:
            raise LimitError("not every module could be judged")
        self.gaps += [gap for gap in case.evidence.gaps if gap.matters]
        return None

    def judged(self, trace: Trace, config: Config | None = None) -> Investigation:
        return self._judge(replace(self.side, config=config or self.side.config), trace)
