"""Give the findings of a replay their kinds, and explanations that were tested."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch

from workbench.base.text import count, dtype_name
from workbench.checkpoint.lazy import tiles
from workbench.checkpoint.weights import QuantisedWeights
from workbench.explain.adapters import adapters_part, of_the_base, wrong_scale
from workbench.explain.cases import (
    build_case,
    computed_rows,
    expected_calls,
    faulty_rows,
    input_rows,
    like_the_first_fault,
    rank_at_fault,
)
from workbench.explain.config_fit import ConfigFit
from workbench.explain.experts import bad_expert
from workbench.explain.misreadings import misread
from workbench.explain.patterns import Case, Explanation, explain, summing_noise
from workbench.explain.sharding import wrong_reduction
from workbench.formats.interface import AS_STORED, Reading
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import Finding
from workbench.replay.blocks import SharedStateError
from workbench.replay.faults import as_sharding
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Pair
from workbench.replay.reasons import ignores_cache_scales
from workbench.replay.replay import Replay
from workbench.replay.side import Judged
from workbench.trace.schema import Record, in_any_layer

_MOST_EXPLAINED = 8  # faults of one side; each later one is reported without an explanation


def with_causes(judged: Judged, findings: list[Finding]) -> list[Finding]:
    """The findings, with a kind and a sentence wherever an explanation fits in this replay."""
    findings, replay = list(findings), judged.replay
    own: dict[str, int] = {}
    for index, finding in sorted(enumerate(findings), key=lambda item: item[1].order):
        errors = judged.errors.get(str(finding.module))
        is_open = finding.doubted or not finding.why
        unexplained = finding.side == replay.side and finding.error and is_open
        if unexplained and errors and errors.faulty and len(own) < _MOST_EXPLAINED:
            record = errors.first_fault()[0].record
            if finding.order == record.order and finding.rank in (None, record.rank):
                own[errors.module] = index
    with replay.showing("explaining"):
        for name, index in own.items():
            asked = (replay, judged.errors[name], findings[index], name == next(iter(own)))
            try:
                findings[index] = _with_cause(*asked)
            except SharedStateError:  # as under another attention back end than the replay's
                replay.run_whole()
                findings[index] = _with_cause(*asked)
    first = next((findings[index] for index in own.values()), None)
    return [_like_the_first(f, first) for f in findings] if first and first.causes else findings


def _like_the_first(finding: Finding, first: Finding) -> Finding:
    """Later layers run the same code, so whether it or the reference is wrong holds there too."""
    names = {in_any_layer(str(one.module)) for one in (finding, first)}
    if finding.side != first.side or len(names) > 1 or finding.doubted == first.doubted:
        return finding
    return finding.replace(doubted=first.doubted, why=None, pattern=())


def _with_cause(replay: Replay, errors: ModuleErrors, finding: Finding, thorough: bool) -> Finding:
    calls = expected_calls(replay, errors)
    rank = rank_at_fault(replay, errors, calls)
    found = None
    if ignores_cache_scales(replay, errors):
        why = "A KV cache that ignores the checkpoint's scales reproduces its output"
        found = Explanation("quantization", why, ("cache_scales_ignored",))
    if found := found or _explanation(replay, errors, rank, calls, thorough):
        stays = finding.doubted and found.is_at_fault is None
        why = ". ".join([found.sentence, str(finding.why)][: 1 + stays])
        doubted = stays or found.is_at_fault is False
        finding = finding.replace(
            kind=found.kind, why=why, pattern=found.pattern, causes=found.causes, doubted=doubted
        )
    if found and found.rank is not None:
        finding = finding.replace(rank=found.rank)
    elif replay.trace.manifest.ranks > 1:  # every rank holds the sum of all ranks' experts
        is_shared = replay.trace.modules[errors.module].expert_ranks
        finding = finding.replace(rank=None if is_shared else rank)
    return as_sharding(replay, finding)


def _explanation(
    replay: Replay, errors: ModuleErrors, rank: int, calls: list[list[Pair]], thorough: bool
) -> Explanation | None:
    record = errors.first_fault()[0].record
    is_fitted = thorough and ConfigFit.applies(replay, errors)
    fit = ConfigFit(replay, errors) if is_fitted else None
    if fit and (found := fit.cause()):
        return found
    if not record.is_float:
        pair = next((p for call in calls for p in call if p.record.key == record.key), None)
        return _integer_offset(replay, pair) if pair else None
    chosen = faulty_rows(replay, errors, rank)
    case = build_case(replay, errors, chosen, calls)
    if not bool(case.actual.isfinite().all() and case.expected.isfinite().all()):
        return None
    found = wrong_reduction(replay, chosen[0][0], case)
    part = adapters_part(replay, chosen[0][0], case)
    found = found or _with_extent(wrong_scale(case, part), replay, errors)
    found = found or _misreading(replay, chosen, of_the_base(case, part))
    found = found or bad_expert(replay, errors)
    found = found or _with_extent(explain(case), replay, errors)
    if found is None and thorough:
        found = _fewer_bits(replay, errors, chosen, case) or (fit.onset_key() if fit else None)
    return found or summing_noise(case)


def _with_extent(
    found: Explanation | None, replay: Replay, errors: ModuleErrors
) -> Explanation | None:
    """A pattern is fitted to the wrong tokens alone. Where those are few, it must say so."""
    own = like_the_first_fault(errors)
    wrong = sum(len(errors.wrong_rows(measured)) for measured in own)
    total = sum(int(replay.measure.counted(measured.record).sum()) for measured in own)
    if found is None or 2 * wrong > total:
        return found
    return replace(found, sentence=f"{found.sentence} (seen at {wrong} of {count(total, 'token')})")


def _misreading(
    replay: Replay, chosen: list[tuple[Record, torch.Tensor]], case: Case
) -> Explanation | None:
    record = chosen[0][0]
    name, width = f"{record.module}.weight", case.actual.shape[1]
    files = replay.reference.weights[replay.side].source(name)
    if case.inputs is None or not isinstance(files, QuantisedWeights) or not files.is_packed(name):
        return None
    tile = tiles((width, case.inputs.shape[1]))[0]
    start = record.shard.index * width if record.shard else 0
    modules = replay.trace.modules
    beside = (n for n, m in modules.items() if m.parent == modules[record.module].parent)
    neighbours = {
        other.rpartition(".")[2]: files.packed(f"{other}.weight", slice(0, 32))
        for other in beside
        if other != record.module and files.is_packed(f"{other}.weight")
    }
    readings = [AS_STORED, *files.readings(name)]
    if fit := replay.reference.fits(replay.side).get(record.module):
        dtype = replay.dtype  # a gross fault hides which of them the kernel takes
        each = (way for r in readings if r.inputs for way in r.inputs.variants(1, dtype))
        readings = [fit.reading, AS_STORED, *map(Reading, each)]
    ways = dict.fromkeys(reading.inputs for reading in readings)
    inputs = [rows for way in ways if (rows := input_rows(replay, chosen, way)) is not None]
    packed = files.packed(name, slice(start, start + tile.stop))
    return misread(case, packed, tile, neighbours, torch.stack(inputs).float())


def _integer_offset(replay: Replay, pair: Pair) -> Explanation | None:
    gap = as_rows(pair.recorded.long() - pair.computed.long(), pair.record)
    offsets = gap[replay.measure.counted(pair.record)].unique()
    if len(offsets) != 1:
        return None
    name = "positions" if "position" in pair.record.slot else "indices"
    offset = int(offsets[0])
    return Explanation("arithmetic", f"The {name} are offset by {offset:+d}", ("position", offset))


def _fewer_bits(
    replay: Replay, errors: ModuleErrors, chosen: list[tuple[Record, torch.Tensor]], case: Case
) -> Explanation | None:
    """Run the reference's module in a coarser dtype, and compare."""
    for dtype in (torch.bfloat16, torch.float16):
        if unit_roundoff(dtype_name(dtype)) > replay.measure.u or dtype == replay.dtype:
            with suppress(RuntimeError):  # not every operation has a form in 16 bits
                calls = expected_calls(replay, errors, replay.model(dtype, replay.attention))
                if case.left_over(computed_rows(chosen, calls)) <= 1 / t.CLEARLY:
                    sentence = f"Computing it in {dtype_name(dtype)} reproduces it"
                    return Explanation("precision", sentence, ("dtype", dtype_name(dtype)))
    return None
