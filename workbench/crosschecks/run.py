"""Make every check beyond the replay of single modules. What comes out is data, with no status."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from workbench.base.errors import UsageError
from workbench.crosschecks.batching import batch_dependence
from workbench.crosschecks.blame import with_blame_settled
from workbench.crosschecks.end_to_end import (
    Drift,
    EndToEnd,
    Spread,
    blocks_of,
    is_expected,
    needs_no_check,
)
from workbench.crosschecks.logprobs import score_logprobs
from workbench.crosschecks.merges import wrong_merges
from workbench.crosschecks.quantisation import (
    cache_cost,
    unfaithful_cache,
    unfaithful_weights,
    unsuited_input_scales,
)
from workbench.crosschecks.rollouts import RolloutJudge
from workbench.crosschecks.scored import Scored
from workbench.crosschecks.weights import wrong_weights
from workbench.metrics import jumps, repeats
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import roundoff
from workbench.metrics.faults import evident_faults, faults_of_b
from workbench.metrics.findings import Check, Finding, SideName
from workbench.metrics.observation import observe
from workbench.metrics.question import cache_dtype
from workbench.reference.model import Reference
from workbench.replay.pair import Replayed, failure, replays_of
from workbench.replay.results import Reason, result_of
from workbench.replay.side import judge_runs, over_ranks

_CANCEL = (Reason.CONVENTION, Reason.MAY_CANCEL)


@dataclass(frozen=True)
class Checked:
    replayed: Replayed
    findings: Sequence[Finding]  # the replay's among them
    unfinished: Sequence[Check]  # needed steps that raised
    scored: Mapping[SideName, Scored]  # the sides that gave only logprobs
    leaps: Mapping[SideName, Sequence[Finding]]  # between repeated runs
    unsteady: Sequence[SideName]  # their repeats differ, and were not cleared
    expected: Mapping[str, Spread]  # the divergence that rounding gives, at each block
    drifts: Mapping[SideName, Drift]
    cache_cost: Mapping[SideName, Mapping[str, float]]


def cross_check(replayed: Replayed, has_module: bool, free_runs: EndToEnd) -> Checked:
    """With `has_module`, a side is a live module."""
    checker, seen = _Checker(replayed), replayed.seen
    findings = [] if seen.a.failed or seen.b.failed else checker.faults(has_module)
    if not (seen.a.failed or seen.b.failed or seen.has_logprobs):
        findings = checker.end_to_end(findings, free_runs)
    return Checked(
        replayed,
        findings,
        checker.unfinished,
        checker.scored,
        checker.leaps,
        checker.unsteady,
        checker.expected,
        checker.drifts,
        checker.cache_cost,
    )


class _Checker:
    def __init__(self, replayed: Replayed) -> None:
        self.replayed, self.seen, self.reference = replayed, replayed.seen, replayed.reference
        self.unfinished = [
            Check(f"The search for conventions in {side.upper()}", False, failure(error))
            for side, ranks in replayed.judged.items()
            for error in [rank.search_error for rank in ranks if rank.search_error][:1]
        ]
        self.scored: dict[SideName, Scored] = {}
        self.leaps: dict[SideName, list[Finding]] = {}
        self.unsteady: list[SideName] = []
        self.expected: dict[str, Spread] = {}
        self.drifts: dict[SideName, Drift] = {}
        self.cache_cost: dict[SideName, dict[str, float]] = {}

    @contextmanager
    def _needed(self, name: str) -> Iterator[None]:
        """A step that cannot run on this model leaves a gap."""
        try:
            yield
        except UsageError:  # a damaged trace
            raise
        except Exception as error:
            self.unfinished.append(Check(name, False, failure(error)))

    def faults(self, has_module: bool) -> list[Finding]:
        seen, replayed = self.seen, self.replayed
        steady = evident_faults(seen, has_module) + self._weights() + self._logprobs()
        steady += [] if replayed.is_complete else self._ranks_that_part()
        if not (replayed.judged or steady or any(n.findings for n in seen.nonfinite.values())):
            steady += faults_of_b(seen)
        found = [finding for side in seen.traces for finding in self._over_all_runs(side, steady)]
        if self.reference is not None:
            found = with_blame_settled(self.reference, found) + self._quantisation(self.reference)
            with self._needed("The merge"):
                found += wrong_merges(self.reference)
        return found

    def _logprobs(self) -> list[Finding]:
        for side, trace in self.seen.traces.items():
            if trace.is_logprobs and self.reference and not self.reference.sides[side].is_reference:
                with self._needed(f"Logprobs of {side.upper()}"):
                    self.scored[side] = (
                        RolloutJudge(self.reference).scored()
                        if trace.is_rollouts
                        else score_logprobs(self.reference, side)
                    )
        return [finding for scored in self.scored.values() for finding in scored.findings]

    def _ranks_that_part(self) -> list[Finding]:
        """At a module that the replay has not faulted. Its finding would say more."""
        return [
            split
            for side, splits in self.replayed.splits.items()
            for split in splits
            if repeats.is_past_rounding(self.seen.traces[side], split)
            if all(split.module != finding.module for finding in self.replayed.findings(side))
        ]

    def _weights(self) -> list[Finding]:
        found: list[Finding] = []
        for side, replay in self.replayed.replays.items():
            sources, results = replay.reference.sources, self.replayed.results[side]
            faulty = {f.module for f in self.replayed.findings(side) + replay.nonfinite.findings}
            cancelled = {n for n, result in results.items() if result.reason in _CANCEL}
            cancelled |= {n for c in self.replayed.judged[side][0].conventions for n in c.modules}
            with self._needed(f"Weights of {side.upper()}"):
                wrong = wrong_weights(replay.reference, side, faulty)
                wrong = [f for f in wrong if f.module not in cancelled - faulty]
                if side == "a" and "a" not in sources.live and "a" not in sources.files:
                    # A was judged on B's weights. Where the two differ, A is still the reference.
                    wrong = [
                        f.replace(side="b", explains=(*f.explains, ("a", str(f.module))))
                        for f in wrong
                    ]
                found += wrong
        return found

    def _over_all_runs(self, side: SideName, steady: list[Finding]) -> list[Finding]:
        """A side's findings. Where its repeats differ at all, each is judged as the first was."""
        trace, explained = self.seen.traces[side], {place for f in steady for place in f.explains}
        steady = [finding for finding in steady if finding.side == side]
        own = [f for f in self.replayed.findings(side) if (side, f.module) not in explained]
        by_run = [steady + self.seen.nonfinite[side].findings + own]
        leaps = self.leaps[side] = repeats.leaps_between_runs(trace, side)
        for run in range(1, trace.manifest.detail.repeats) if leaps else ():
            by_run.append(steady + [f.replace(side=side) for f in self._later_run(side, run)])
        return repeats.with_noise_set_apart(trace, leaps, by_run)

    def _later_run(self, side: SideName, run: int) -> list[Finding]:
        trace = self.seen.traces[side]
        again = observe(trace.of_run(0), trace.of_run(run))
        found, cleared = list(again.nonfinite["b"].findings), False
        with self._needed(f"Run {run} of {side.upper()}"):
            if side in self.replayed.judged and self.reference:
                by_rank, ranks = bool(self.replayed.splits[side]), []
                for rank in judge_runs(replays_of(self.reference, side, again, "b", by_rank), {}):
                    if isinstance(rank, Exception):
                        raise rank
                    ranks.append(rank)
                found += [finding for rank in ranks for finding in rank.findings]
                results = over_ranks(ranks)
                cleared = all(result_of(name, results).state == "clean" for name in again.b.judged)
            elif not found:
                found += jumps.certain_jump(again)
        if not (found or cleared or jumps.within_rounding(again) or side in self.unsteady):
            self.unsteady.append(side)
        return found

    def _quantisation(self, reference: Reference) -> list[Finding]:
        found: list[Finding] = []
        with self._needed("The declared quantisation"):
            found += unfaithful_weights(reference)
            for side, (judged, *_) in self.replayed.judged.items():
                trace = self.seen.traces[side]
                found += unsuited_input_scales(reference, side)
                cache = judged.replay.kv_cache
                if cache and cache_dtype(self.seen.a) != cache_dtype(self.seen.b):
                    self.cache_cost[side] = cache_cost(judged)
                    found += unfaithful_cache(trace, side, cache, self.cache_cost[side])
        return found

    def end_to_end(self, findings: list[Finding], free_runs: EndToEnd) -> list[Finding]:
        """The cheapest proof first: plain rounding, then a short sample, then all tokens."""
        seen, replayed = self.seen, self.replayed
        if needs_no_check(seen):
            plain = Spread(*(bound / t.BAND for bound in jumps.plain_bounds(seen.roundoff)))
            self.expected = dict.fromkeys(blocks_of(seen.b), plain)
            return findings
        self.expected = free_runs.expected_divergence()
        is_explained = is_expected(self.expected, seen) and not seen.harmful
        if findings or is_explained or not replayed.is_complete:
            return findings
        with self._needed("The end-to-end check"):
            findings = batch_dependence(seen, next(iter(replayed.replays.values())))
            for side, (judged, *_) in replayed.judged.items():
                if roundoff(seen.traces[side]) == seen.roundoff and not findings:
                    least = max((one.left_over for one in judged.conventions), default=0.0)
                    self.drifts[side] = free_runs.drift(judged.replay, least)
        return findings
