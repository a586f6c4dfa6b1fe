"""Replay both sides of a comparison, or say why one cannot be replayed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from workbench.base.errors import UsageError, one_line
from workbench.base.privacy import Scrubber
from workbench.metrics.findings import Finding, SideName
from workbench.metrics.observation import Observation
from workbench.metrics.replicas import replica_splits
from workbench.reference.errors import NoReferenceError
from workbench.reference.model import Reference
from workbench.reference.shared_read import SharedRead
from workbench.replay.replay import Replay
from workbench.replay.results import ModuleResult, NoReplay, Reason, result_of
from workbench.replay.side import Judged, judge_runs, over_ranks, unreplayable
from workbench.runner.sides import Side

REPORT_IT = "This is a limit of the workbench: please report it."
_SWITCHED_OFF = NoReplay("it was switched off", "Run again with the replay on.")


@dataclass(frozen=True)
class Prepared:
    """Each side is in `replays`, is in `obstacles`, or is the reference itself."""

    reference: Reference | None
    obstacles: Mapping[SideName, NoReplay]
    replays: Mapping[SideName, Sequence[Replay]] = field(default_factory=dict)
    # Where a side's ranks disagree. Each rank then had its own inputs, and gets its own replay.
    splits: Mapping[SideName, Sequence[Finding]] = field(default_factory=dict)


@dataclass(frozen=True)
class Replayed:
    seen: Observation
    reference: Reference | None
    obstacles: Mapping[SideName, NoReplay]
    judged: Mapping[SideName, Sequence[Judged]]  # once, or once for each rank
    splits: Mapping[SideName, Sequence[Finding]]

    @cached_property
    def results(self) -> dict[SideName, dict[str, ModuleResult]]:
        """For every module that either side recorded."""
        names = [site.module.name for site in self.seen.sites]
        results = {}
        for side in self.seen.traces:
            if side in self.judged:
                own = over_ranks(self.judged[side])
                results[side] = {name: result_of(name, own) for name in names}
            else:
                reason = Reason.NO_REPLAY if side in self.obstacles else Reason.WITHIN_TOLERANCE
                results[side] = dict.fromkeys(names, ModuleResult(reason))
        return results

    @property
    def replays(self) -> dict[SideName, Replay]:
        return {side: ranks[0].replay for side, ranks in self.judged.items()}

    def findings(self, side: SideName) -> list[Finding]:
        return [finding for rank in self.judged.get(side, ()) for finding in rank.findings]

    def unjudged(self, side: SideName) -> list[str]:
        own = self.results[side]
        return [name for name in self.seen.traces[side].judged if own[name].state == "unjudged"]

    @property
    def is_complete(self) -> bool:
        """Whether every module of both sides was judged, alone or as a part of a larger one."""
        return not any(map(self.unjudged, self.seen.traces))


def failure(error: Exception) -> str:
    return str(error) if isinstance(error, NoReferenceError) else Scrubber().text(one_line(error))


def _obstacle(error: Exception) -> NoReplay:
    next_step = error.next_step if isinstance(error, NoReferenceError) else REPORT_IT
    return NoReplay(failure(error), next_step)


def prepare(
    seen: Observation,
    sides: dict[SideName, Side],
    device: torch.device,
    wanted: bool,
    shared: SharedRead | None,
) -> Prepared:
    """Build the reference. No weight of a block is read yet."""
    if seen.a.failed or seen.b.failed:
        return Prepared(None, dict.fromkeys(sides, NoReplay("a side failed", "Fix that first.")))
    traces = seen.traces
    splits = {side: replica_splits(trace, side) for side, trace in traces.items()}
    each = {side: unreplayable(x) if wanted else _SWITCHED_OFF for side, x in traces.items()}
    obstacles = {side: obstacle for side, obstacle in each.items() if obstacle}
    if len(obstacles) == len(sides) and not (wanted and seen.has_logprobs):
        return Prepared(None, obstacles, splits=splits)
    try:
        reference = Reference(sides, traces, device, shared)
        reference.require_readable()
        replays = {
            side: replays_of(reference, side, seen, side, bool(splits[side]))
            for side in traces
            if side not in obstacles and not sides[side].is_reference
        }
    except UsageError:  # a damaged trace
        raise
    except Exception as error:
        return Prepared(None, dict.fromkeys(sides, _obstacle(error)), splits=splits)
    barred = {side: why for side, why in obstacles.items() if not sides[side].is_reference}
    return Prepared(reference, barred, replays, splits)


def replays_of(
    reference: Reference, side: SideName, seen: Observation, run: SideName, by_rank: bool
) -> list[Replay]:
    """Of the trace that `seen` calls `run`, on the weights of `side`."""
    trace, nonfinite = seen.traces[run], seen.nonfinite[run]
    ranks = range(trace.manifest.ranks) if by_rank else [None]
    return [Replay(reference, side, trace, nonfinite, rank) for rank in ranks]


def replay_sides(
    seen: Observation, prepared: Prepared, after_block: Callable[[str, bool], None]
) -> Replayed:
    """A side whose replay raises is left unjudged, with the error as the reason."""
    every = [replay for ranks in prepared.replays.values() for replay in ranks]
    judged: dict[SideName, list[Judged]] = {}
    obstacles = dict(prepared.obstacles)
    for replay, outcome in zip(every, judge_runs(every, seen.divergences, after_block)):
        if isinstance(outcome, Exception):
            obstacles[replay.side] = _obstacle(outcome)
        else:
            judged.setdefault(replay.side, []).append(outcome)
    judged = {side: ranks for side, ranks in judged.items() if side not in obstacles}
    return Replayed(seen, prepared.reference, obstacles, judged, prepared.splits)
