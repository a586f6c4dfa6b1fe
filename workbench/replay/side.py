"""Judge runs against the reference: a result for each module, and a finding for each faulty one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from workbench.base.errors import UsageError
from workbench.metrics.divergence import Divergence
from workbench.metrics.findings import Finding
from workbench.replay import cached
from workbench.replay.equivalence import (
    Convention,
    differing_modules,
    find_conventions,
    judged_anew,
)
from workbench.replay.faults import findings_of
from workbench.replay.judge import Errors, judge_blocks
from workbench.replay.reasons import results_of
from workbench.replay.replay import Replay
from workbench.replay.results import ModuleResult, NoReplay, Reason
from workbench.trace.images import lacks_pixels, splits_an_image
from workbench.trace.reader import Trace

_WORST_FIRST = ("faulty", "unjudged", "clean")
ONLY_LOGPROBS = NoReplay("only logprobs were seen", "Capture it with hooks.")


@dataclass(frozen=True)
class Judged:
    """One run of one side, as one rank saw it."""

    replay: Replay
    errors: Errors
    results: Mapping[str, ModuleResult]
    findings: Sequence[Finding]
    conventions: Sequence[Convention]
    search_error: Exception | None = None  # what ended the search for conventions


def unreplayable(trace: Trace) -> NoReplay | None:
    if trace.is_logprobs:
        return ONLY_LOGPROBS
    if trace.manifest.detail.level != "full" or "tokens" in trace.manifest.detail.filters:
        why = "it needs every token's values"
        return NoReplay(why, "Capture with --level full and no --only-tokens.")
    if any(len(step.streams["decoder"].shape) != 2 for step in trace.manifest.steps):
        why = "its engine runs sequences as one flat list of tokens"
        return NoReplay(why, "Record it with `workbench capture`.")
    if lacks_pixels(trace):
        why = "the trace does not hold the pixels that the model was given"
        return NoReplay(why, "Record it with `workbench capture`, with the image in the prompt.")
    if splits_an_image(trace):
        why = "a prompt with an image was prefilled in parts"
        return NoReplay(why, "Raise max_num_batched_tokens to the length of that prompt.")
    return None


def judge_runs(
    replays: Sequence[Replay],
    divergences: Mapping[str, Divergence],
    after_block: Callable[[str, bool], None] = lambda block, is_faulty: None,
) -> list[Judged | Exception]:
    """All go through the blocks together, but for those that the trace cache has judged before."""
    places = [cached.place_of(replay) for replay in replays]
    known = [cached.recall(place) for place in places]
    fresh = iter(judge_blocks([r for r, own in zip(replays, known) if own is None], after_block))
    outcomes: list[Judged | Exception] = []
    for replay, place, own in zip(replays, places, known):
        errors = next(fresh) if own is None else own
        if own is None and isinstance(errors, dict):
            cached.keep(place, errors)
        try:
            is_error = isinstance(errors, Exception)
            outcomes.append(errors if is_error else _concluded(replay, errors, divergences))  # type: ignore[arg-type]
        except UsageError:
            raise
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _concluded(replay: Replay, errors: Errors, divergences: Mapping[str, Divergence]) -> Judged:
    """If the search for conventions fails, the modules that it might have cleared are unjudged."""
    conventions, failure = list[Convention](), None
    try:
        with replay.showing("looking for differences that cancel"):
            conventions = find_conventions(replay, errors, divergences)
        if conventions:
            loosened = replay.loosened(place for one in conventions for place in one.loose)
            with loosened.showing("replaying without them"):
                replay, errors = loosened, judged_anew(loosened, errors, conventions)
        given = {name: Reason.CONVENTION for one in conventions for name in one.modules}
    except UsageError:
        raise
    except Exception as error:
        replay.measure.take()
        conventions, failure = [], error
        given = dict.fromkeys(differing_modules(errors), Reason.MAY_CANCEL)
    results = results_of(replay, errors, given)
    findings = findings_of(replay, errors, results)
    return Judged(replay, errors, results, findings, conventions, failure)


def over_ranks(ranks: Sequence[Judged]) -> dict[str, ModuleResult]:
    """Each module's result on the rank where it is worst."""

    def badness(result: ModuleResult) -> tuple[int, float]:
        return -_WORST_FIRST.index(result.state), result.excess

    names = dict.fromkeys(name for rank in ranks for name in rank.results)
    return {n: max((r.results[n] for r in ranks if n in r.results), key=badness) for n in names}
