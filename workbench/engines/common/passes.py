"""Send a task's prompts through an engine whose ranks are hooked, with their tokens forced."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from workbench.config.conditions import Conditions
from workbench.engines.common.batches import Request
from workbench.engines.common.serving import Answer, Asked, groups
from workbench.engines.task import Progress, Task
from workbench.trace.schema import Sequence

# Runs one group of requests, given the number of its first step and which repeat it is; with None
# for that, nothing is recorded. Gives the requests as the ranks left them, and the next step.
RunGroup = Callable[[list[Asked], list[Request], int, int | None], tuple[list[Request], int]]


@dataclass
class Passes:
    run_group: RunGroup
    asked: Callable[[list[Sequence], bool], list[Asked]]  # with their own ids, or with those fed
    task: Task
    conditions: Conditions

    def record(
        self, sequences: list[Sequence], free: list[Answer], progress: Progress
    ) -> list[Sequence]:
        """The sequences, with how far the captured engine is from the answers without hooks."""
        self._sequences, self._free = sequences, free
        for run in range(self.task.repeats):
            seen = self._all(run, progress)
            if run == 0:
                recorded = seen
        own = recorded
        # Would the captured engine have said what the user's own settings said?
        if any((s.own_ids, s.free_ids) != (s.prompt_ids, s.fed_ids) for s in sequences):
            own = self._all(None, progress)
        return [
            dataclasses.replace(
                sequence,
                surprise=max(own[n].gaps, default=0.0),
                unhooked_error=max(own[n].errors, default=None),
                drafts=tuple(recorded[n].drafts),
            )
            for n, sequence in enumerate(sequences)
        ]

    def _all(self, run: int | None, progress: Progress) -> dict[int, Request]:
        """With no `run`, each prompt is fed its own tokens, and nothing is recorded."""
        asked, seen, step = self.asked(self._sequences, run is None), dict[int, Request](), 0
        # Capture has to record a prefix itself, and so must know how much of it will be hit.
        asked = [
            one._replace(cached=min(a.cached, len(one.ids) - 1))
            for one, a in zip(asked, self._free)
        ]
        batches = groups(asked, self.conditions)
        for number, group in enumerate(batches):
            progress("recording" if run is not None else "checking", number, len(batches))
            requests = [self._request(one.prompt, run is None) for one in group]
            done, step = self.run_group(group, requests, step, run)
            seen |= {request.prompt: request for request in done}
        return seen

    def _request(self, index: int, own: bool) -> Request:
        s = self._sequences[index]
        ids, forced = (s.own_ids, s.free_ids) if own else (s.prompt_ids, s.fed_ids)
        return Request(index, list(ids), list(forced), self._free[index].best)
