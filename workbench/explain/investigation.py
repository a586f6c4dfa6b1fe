"""The method from end to end: observe two traces, replay each side, and look inside the culprit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch

from workbench.base.errors import UsageError, one_line
from workbench.base.privacy import Scrubber
from workbench.base.text import count
from workbench.explain import inside
from workbench.explain.causes import replay_findings
from workbench.explain.patterns import Explanation
from workbench.explain.quantisation import costly_quantisation, quantisation_cost
from workbench.explain.rounding import lost_precision
from workbench.metrics import jumps, repeats
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Finding, SideName, ranked
from workbench.metrics.observation import Observation
from workbench.metrics.question import (
    different_inputs,
    is_lossy_by_choice,
)
from workbench.metrics.replicas import replica_splits
from workbench.metrics.weights import differing_weights, unsound_weights
from workbench.replay.band import healthy_band
from workbench.replay.reference import NoReferenceError, Reference
from workbench.replay.replay import Replay
from workbench.replay.states import Added
from workbench.replay.weights import wrong_weights
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.verdict.coverage import advise_closer_look, note_coverage
from workbench.verdict.evidence import Check, Evidence

_LEAST_JUDGED = 0.9  # of a side's sites, for its replay to clear it
_WIDEST_ROUNDING = 64  # in u of the narrower dtype: a larger error is not down to that dtype


def _unreplayable(trace: Trace) -> str | None:
    if trace.manifest.detail.level != "full" or "tokens" in trace.manifest.detail.filters:
        return "it needs every token's values"
    if any(len(step.streams["decoder"].shape) != 2 for step in trace.manifest.steps):
        return "its engine runs sequences as one flat list of tokens"
    return None


class Investigation:
    def __init__(
        self,
        seen: Observation,
        sides: dict[SideName, Side],
        replay: bool = True,
        device: torch.device | None = None,
    ) -> None:
        self.seen, self.sides, self._wants_replay = seen, sides, replay
        self.device = device or torch.device("cpu")
        self.evidence = Evidence()
        self.reference: Reference | None = None
        self.replays: dict[SideName, Replay] = {}
        self._splits: dict[SideName, list[Finding]] = {}

    def run(self, brief: bool = False) -> Evidence:
        """A `brief` one finds the same faults, and leaves out what only explains them."""
        seen, evidence = self.seen, self.evidence
        note_coverage(seen, evidence)
        if seen.a.failed or seen.b.failed:
            evidence.checks.append(Check("Pinned replay", False, "a side failed"))
            return evidence
        found = different_inputs(seen.a, seen.b)
        for side, trace in seen.traces.items():
            found += seen.nonfinite[side].findings + unsound_weights(trace, side)
            self._splits[side] = replica_splits(trace, side)
        found += self._replay()
        if not evidence.replayed:
            for side, splits in self._splits.items():
                found += [s for s in splits if repeats.is_past_rounding(seen.traces[side], s)]
            if not self.replays:
                found += differing_weights(seen.a, seen.b)
                found += [] if found else jumps.certain_jump(seen)
            evidence.suspect = jumps.first_suspect(seen)
        evidence.findings = ranked(repeats.with_noise_set_apart(seen, evidence, found))
        if evidence.replayed and seen.harmful and not evidence.findings:
            evidence.findings = self._harm_without_a_fault()
        elif not brief:
            self._look_inside()
        advise_closer_look(seen, evidence)
        if evidence.findings:
            evidence.checks.append(Check("Intervention", False, "no cure has been sought"))
        if seen.coarser in self.replays:
            evidence.band = cache(partial(healthy_band, self.replays[seen.coarser]))
        return evidence

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """A step that cannot run on this model costs its own evidence, and nothing else."""
        try:
            yield
        except UsageError:
            raise
        except NoReferenceError as error:
            self.evidence.checks.append(Check(name, False, str(error)))
        except Exception as error:
            self.evidence.checks.append(Check(name, False, Scrubber().text(one_line(error))))

    def _harm_without_a_fault(self) -> list[Finding]:
        seen, evidence = self.seen, self.evidence
        if evidence.cost and self.reference:
            return costly_quantisation(self.reference, evidence.cost)
        if is_lossy_by_choice(seen.a, seen.b) and evidence.suspect is None:
            evidence.suspect = jumps.first_suspect(seen)
            evidence.notes.append("No module is wrong. Try the run without its quantised KV cache.")
            return []
        return lost_precision(seen, seen.coarser, evidence.added)

    def _replay(self) -> list[Finding]:
        obstacles = {side: _unreplayable(trace) for side, trace in self.seen.traces.items()}
        if not self._wants_replay or all(obstacles.values()):
            reason = str(obstacles["b"]) if self._wants_replay else "it was switched off"
            self.evidence.checks.append(Check("Pinned replay", False, reason))
            return []
        with self._step("Pinned replay"):
            reference = Reference(self.sides, self.seen.traces, self.device)
            reference.require_readable()
            self.reference = reference
        found: list[Finding] = []
        cleared = []
        for side in self.seen.traces if self.reference else ():
            if self.sides[side].is_reference:
                cleared.append(side)
                continue
            with self._step(f"Pinned replay of {side.upper()}"):
                if obstacles[side]:
                    raise NoReferenceError(obstacles[side])
                found += self._judge(side)
                judged, sites = len(self.evidence.added[side]), len(self.seen.traces[side].sites)
                detail = f"{judged} of {count(sites, 'site')} judged on their own inputs"
                self.evidence.checks.append(Check(f"Pinned replay of {side.upper()}", True, detail))
                cleared += [side] if judged >= _LEAST_JUDGED * sites else []
        filtered = any(trace.manifest.detail.filters for trace in self.seen.traces.values())
        self.evidence.replayed = len(cleared) == 2 and not filtered
        if self.reference and is_lossy_by_choice(self.seen.a, self.seen.b):
            with self._step("Cost of quantising"):
                self.evidence.cost = quantisation_cost(self.reference)
        return found

    def _judge(self, side: SideName) -> list[Finding]:
        assert self.reference is not None
        trace, nonfinite = self.seen.traces[side], self.seen.nonfinite[side]
        # Once copies differ, each rank has had its own inputs, and needs a replay of its own.
        ranks: list[int | None] = [*range(trace.manifest.ranks)] if self._splits[side] else [None]
        found: list[Finding] = []
        added: dict[str, Added] = {}
        for rank in ranks:
            replay = Replay(self.reference, side, nonfinite, rank)
            for name, judgement in replay.judge().items():
                ours = judgement.added()
                added[name] = max(added.get(name, ours), ours, key=lambda a: a.excess)
            found += replay_findings(replay)
            self.replays.setdefault(side, replay)
        self.evidence.added[side] = added
        faulty = {finding.module for finding in found + nonfinite.findings}
        wrong = wrong_weights(self.reference, side, faulty)
        sources = self.reference.sources
        if side == "a" and "a" not in sources.live and "a" not in sources.files:
            # A was judged on B's weights. Where the two differ, A is still the reference.
            disputed = {finding.module for finding in wrong}
            theirs = [finding.replace(side="b") for finding in wrong]
            return [finding for finding in found if finding.module not in disputed] + theirs
        return found + wrong

    def _look_inside(self) -> None:
        findings = self.evidence.findings
        if not findings or findings[0].module is None:
            return
        culprit = findings[0]
        if culprit.kind not in ("arithmetic", "overflow", "underflow"):
            return
        with self._step("Inside the culprit"):
            cause = self._operations_cause(culprit, str(culprit.module))
            if cause is not None:
                findings[0] = culprit = culprit.replace(kind=cause.kind, why=cause.sentence)
        other: SideName = "a" if culprit.side == "b" else "b"
        if culprit.kind != "overflow" or culprit.side not in self.replays:
            return
        with self._step("Reverse replay"):
            clean = other if not self.seen.nonfinite[other].findings else culprit.side
            replay, ranges = self.replays[culprit.side], self.seen.ranges[clean]
            overflows = inside.overflow_survey(replay, self.seen.traces[clean], ranges.past_fp16)
            self.evidence.overflows = overflows
            more = inside.other_overflows(overflows, replay.trace, culprit.module)
            if culprit.why:
                findings[0] = culprit.replace(why=culprit.why + more)
            detail = f"{count(len(overflows), 'module')} overflow on {clean.upper()}'s values"
            self.evidence.checks.append(Check("Reverse replay", True, detail))

    def _operations_cause(self, culprit: Finding, module: str) -> Explanation | None:
        side, replay = self.sides[culprit.side], self.replays.get(culprit.side)
        trace = self.seen.traces[culprit.side]
        live = side.module is not None
        if not live and replay is None:
            raise NoReferenceError("it needs the weights, or the side as a live module")
        sound = inside.sound_operations(replay, module) if replay else []
        actual = inside.run_and_watch(side, culprit.side, trace, module) if live else sound
        how = "followed in the side itself" if live else "redone by a sound module on its inputs"
        self.evidence.checks.append(Check("Inside the culprit", True, f"its operations were {how}"))
        cause = inside.out_of_range(actual, module)
        if cause is not None or not live or culprit.birth or culprit.why or replay is None:
            return cause
        op = inside.narrow_operation(actual, sound, module, t.compute_dtype(trace))
        if op is None:
            return None
        small = (culprit.error or 0) <= min(_WIDEST_ROUNDING * t.unit_roundoff(op.dtype), 0.5)
        sentence = f"Its {inside.operation_name(op)} at {op.source} runs in {op.dtype}"
        return Explanation("precision", sentence) if small or module in replay.with_tables else None
