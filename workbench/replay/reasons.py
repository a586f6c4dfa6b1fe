"""From a module's errors to its result. Each rule gives a reason or none, in any order.

Most decide that a mismatch cannot be blamed on a module, because the reference may not compute the
same thing. A match still clears such a module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import torch

from workbench.checkpoint.experts import is_moe
from workbench.checkpoint.lazy import is_linear, is_tokenwise
from workbench.formats.kv_cache import KvCache
from workbench.metrics import tolerances as t
from workbench.metrics.question import has_exact_cache, quantisation
from workbench.replay.judge import own_records
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Pinning
from workbench.replay.recurrence import forgets_state, has_continued_steps, is_recurrent
from workbench.replay.replay import Replay
from workbench.replay.results import ModuleResult, Reason
from workbench.replay.tolerance import under_other_readings, worst_columns
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, Record, enclosing, is_block


def results_of(
    replay: Replay, errors: Mapping[str, ModuleErrors], given: Mapping[str, Reason]
) -> dict[str, ModuleResult]:
    """`given` has the reasons that the search for conventions found. A module whose outputs the
    reference did not give has no result: it is a part of the module around it.
    """
    trace, results = replay.trace, {}
    given = {**_after_a_fault_in_the_stream(trace, errors), **given}
    for name, facts in trace.modules.items():
        if trace.manifest.detail.filters and not facts.replayable:
            results[name] = ModuleResult(Reason.LEFT_OUT)
        elif name in errors and (reasons := list(_reasons(replay, errors[name]))):
            reasons += [given[name]] if name in given else []
            results[name] = errors[name].result(min(reasons, key=list(Reason).index))
    return results


def _after_a_fault_in_the_stream(
    trace: Trace, errors: Mapping[str, ModuleErrors]
) -> dict[str, Reason]:
    """Compiled code does not show the residual stream. Once it is wrong, every span that reads it
    differs from the reference, so only the first can be blamed.
    """
    readers = [name for name in trace.spans if is_block(name)]
    faulty = [n for n in ([*readers, ROOT] if readers else ()) if n in errors and errors[n].faulty]
    faulty.sort(key=lambda name: errors[name].first_fault()[0].record.order)
    return dict.fromkeys(faulty[1:], Reason.AFTER_A_COMPILED_FAULT)


def _reasons(replay: Replay, errors: ModuleErrors) -> Iterator[Reason]:
    if errors.unknown:
        yield errors.unknown
    if errors.faulty:
        yield Reason.PAST_TOLERANCE
        doubts = [reason for reason, applies in _DOUBTS.items() if applies(replay, errors)]
        yield from () if doubts and ignores_cache_scales(replay, errors) else doubts
    elif errors.complete:
        first = own_records(replay.trace, errors.module)[0]
        if not bool(replay.measure.counted(first).any()):
            yield Reason.NONFINITE_INPUT
        yield Reason.CONVENTION if errors.shifted else Reason.WITHIN_TOLERANCE


def _mixes_ranks(replay: Replay, errors: ModuleErrors) -> bool:
    """An output that every rank shares, made from inputs that they no longer share, is a mix of
    the ranks' work. No one rank's replay can judge it, and the fault lies earlier.
    """
    trace, record = replay.trace, errors.first_fault()[0].record
    if replay.rank is None or record.io != "out" or record.shard:
        return False

    def shared(copies: list[Record]) -> bool:
        return all(r.shard or torch.equal(trace.read(r), trace.read(copies[0])) for r in copies)

    inputs = trace.find((record.step, record.module, record.call, "in", PRIMARY))
    return shared(trace.find(record.key)) and not shared(inputs)


def _reads_an_unmodelled_cache(replay: Replay, errors: ModuleErrors) -> bool:
    trace, facts = replay.trace, replay.trace.modules[errors.module]
    return bool(facts.kernel) and not (facts.leaf or replay.kv_cache or has_exact_cache(trace))


def _depends_on_the_unrecorded(replay: Replay, errors: ModuleErrors) -> bool:
    """Routes that were not recorded can differ by a tie, but not for most tokens. So can the keys
    that a sparse attention selects, once there are more than it takes.
    """
    indexer = getattr(replay.modules[errors.module], "indexer", None)
    if (most := getattr(indexer, "index_topk", None)) is not None:
        first, row = errors.first_fault()
        rows = replay.trace.rows(first.record)
        if rows and rows.position[row] >= most:
            return True
    facts = replay.trace.modules[errors.module]
    is_routed = not facts.leaf and is_moe(replay.modules[errors.module])
    return not (facts.replayable or (is_routed and errors.typical > errors.allowed()))


def _has_an_unknown_adapter(replay: Replay, errors: ModuleErrors) -> bool:
    return replay.reference.hides_adapter(replay.side, f"{errors.module}.weight")


def _lacks_recurrent_state(replay: Replay, errors: ModuleErrors) -> bool:
    sites = replay.trace.judged
    recurrent = (name for name, module in replay.modules.items() if is_recurrent(module))
    mixers = [n for n in recurrent if (n if n in sites else enclosing(n, sites)) == errors.module]
    if not (mixers and has_continued_steps(replay.trace)):
        return False
    return forgets_state(replay.exact_model(torch.float32), replay.trace, mixers[0])


def _has_unread_weights(replay: Replay, errors: ModuleErrors) -> bool:
    """Whether a quantised module was held against a dense weight."""
    name, sources = errors.module, replay.reference.sources
    module = replay.modules[name]
    weights = [f"{name}.{own}" for own, _ in module.named_parameters(recurse=False)]
    if not is_tokenwise(module) or any(sources.packed(replay.side, key) for key in weights):
        return False
    if is_linear(module):
        return bool(replay.trace.modules[name].kernel)
    files = sources.files.get(replay.side)
    declared = quantisation(replay.trace) and not (files and files.layout)
    return bool(declared) and replay.side not in sources.live


def _may_round_its_inputs_otherwise(replay: Replay, errors: ModuleErrors) -> bool:
    fit = replay.reference.fits(replay.side).get(errors.module)
    if fit is None:
        return _is_within_hidden_rounding(replay, errors)
    if fit.biased and errors.typical > t.MARGIN * errors.floor:
        return False
    most = (t.OTHER_ROUNDING[0],) * 2 if fit.clear else t.OTHER_ROUNDING
    sizes = zip((errors.typical, errors.error()), most, fit.noise)
    return all(error <= times * noise for error, times, noise in sizes)


def _is_within_hidden_rounding(replay: Replay, errors: ModuleErrors) -> bool:
    """For a module with quantised weights inside it whose inputs were not recorded."""
    runs = list(islice(under_other_readings(replay, errors.module, None), 2))
    if not runs:
        return False
    stored, declared = runs
    apart = (
        [replace(pair, recorded=other.computed) for pair, other in zip(*both)]
        for both in zip(stored, declared)
    )
    noise = errors.having(replay.measure.floats(*apart))
    sizes = zip((errors.typical, errors.error()), t.OTHER_ROUNDING, (noise.typical, noise.error()))
    return all(error <= times * usual for error, times, usual in sizes)


_DOUBTS: dict[Reason, Callable[[Replay, ModuleErrors], bool]] = {
    Reason.MIXED_RANKS: _mixes_ranks,
    Reason.UNMODELLED_CACHE: _reads_an_unmodelled_cache,
    Reason.UNRECORDED_INPUT: _depends_on_the_unrecorded,
    Reason.UNKNOWN_ADAPTER: _has_an_unknown_adapter,
    Reason.NO_RECURRENT_STATE: _lacks_recurrent_state,
    Reason.UNREAD_WEIGHTS: _has_unread_weights,
    Reason.OTHER_INPUT_ROUNDING: _may_round_its_inputs_otherwise,
}


def ignores_cache_scales(replay: Replay, errors: ModuleErrors) -> bool:
    """Whether a KV cache with no scales reproduces a faulty output, which ends all doubt."""
    cache = replay.kv_cache
    if cache is None or not cache.scales or replay.trace.modules[errors.module].leaf:
        return False
    asked = Pinning([errors.module], focus=worst_columns(replay, [errors]))
    calls = replay.with_cache(KvCache(cache.dtype)).expected(asked)
    left = errors.having(replay.measure.floats(*calls)).excess
    return bool(calls) and left <= min(1, t.LEFT_OVER * errors.excess)
