"""The engine of one start of a triage, which ends as soon as nothing more can be asked of it.

A serving engine takes nearly all of its GPU's memory, so a replay finds room there only afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import IntEnum

import torch

from workbench.config.conditions import Conditions
from workbench.engines.task import Task
from workbench.runner.capabilities import capabilities
from workbench.runner.session import Session
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.trace.schema import LOGPROBS


class Ahead(IntEnum):
    """What is recorded before it is known to be needed, so that the engine can end sooner."""

    NOTHING = 0
    LOGPROBS = 1  # under every set of conditions, which costs a GPU next to nothing
    CAPTURES = 2  # those too, which take up to 8 times the disk space of one


def ahead_for(replay_device: torch.device | None) -> Ahead:
    """A replay may move to the CPU only if the user named no device."""
    if replay_device is not None:
        return Ahead.NOTHING if replay_device.type == "cpu" else Ahead.CAPTURES
    has_gpu = torch.backends.cuda.is_built() and capabilities().gpus
    return Ahead.LOGPROBS if has_gpu else Ahead.NOTHING


class EngineRuns:
    def __init__(self, side: Side, title: str, task: Task, ahead: Ahead) -> None:
        self._side, self._title, self._task, self._ahead = side, title, task, ahead
        self._session: Session | None = None
        self._exit = ExitStack()
        self._captures: dict[tuple[Conditions, bool], Trace] = {}

    def _run(self, task: Task) -> Trace:
        if self._session is None:
            self._session = self._exit.enter_context(self._side.session(self._title))
        return self._session.run(task)

    def logprobs(self, sets: Sequence[Conditions]) -> Trace:
        return self._run(replace(self._task, level=LOGPROBS, conditions=[*map(list, sets)]))

    def capture(self, conditions: Conditions, eagerly: bool = False) -> Trace:
        if (conditions, eagerly) not in self._captures:
            task = replace(self._task, conditions=[list(conditions)], eagerly=eagerly)
            self._captures[conditions, eagerly] = self._run(task)
        return self._captures[conditions, eagerly]

    def can_end(self, captures: Sequence[Conditions]) -> bool:
        """Whether it can end now, though captures under these sets may yet be asked for."""
        return self._ahead is Ahead.CAPTURES or all((s, False) in self._captures for s in captures)

    def end_if_it_can(self, captures: Sequence[Conditions]) -> None:
        if self.can_end(captures):
            for some in captures:
                if self.capture(some).failed:  # that has ended the engine
                    break
            self.close()

    def close(self) -> None:
        self._session = None
        self._exit.close()
