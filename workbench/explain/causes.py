"""From a replay's faulty modules to findings, each with its kind and a tested explanation."""

from __future__ import annotations

import torch

from workbench.base.text import dtype_name, number, percent
from workbench.checkpoint.lazy import tiles
from workbench.checkpoint.weights import CheckpointWeights
from workbench.explain.cases import build_case, computed_rows, faulty_rows, rank_at_fault
from workbench.explain.misreadings import misread
from workbench.explain.patterns import Case, Explanation, explain, summing_noise
from workbench.explain.sharding import wrong_reduction
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.findings import Finding, at_module, at_row
from workbench.replay.pinning import Pair
from workbench.replay.replay import Judgement, Replay
from workbench.trace.schema import PRIMARY, Record

_MOST_EXPLAINED = 8  # faults of one side; each later one is reported without an explanation
_REPRODUCED = 0.5  # of the error is left, at most, when a rerun in fewer bits matches


def replay_findings(replay: Replay) -> list[Finding]:
    faulty = [judgement for judgement in replay.judgements.values() if judgement.faulty]
    faulty = [judgement for judgement in faulty if not _is_gathered(replay, judgement)]
    faulty.sort(key=lambda judgement: judgement.first_fault()[0].record.order)
    findings = [_finding(replay, judgement) for judgement in faulty]
    for group in replay.groups([judgement.module for judgement in faulty[:_MOST_EXPLAINED]]):
        calls = replay.expected(group)
        for index, judgement in enumerate(faulty):
            if judgement.module in group:
                rank = rank_at_fault(replay, judgement, calls)
                found = _explanation(replay, judgement, rank, calls, thorough=index == 0)
                if found is not None:
                    findings[index] = findings[index].replace(kind=found.kind, why=found.sentence)
                if replay.trace.manifest.ranks > 1:
                    named = found.rank if found and found.rank is not None else rank
                    findings[index] = findings[index].replace(rank=named)
    return [_as_sharding(replay, finding) for finding in findings] + _underflows(replay)


def _is_gathered(replay: Replay, judgement: Judgement) -> bool:
    """An output that every rank shares, made from inputs that they no longer share, is a mix of
    the ranks' work. No one rank's replay can judge it, and the fault lies earlier.
    """
    trace, record = replay.trace, judgement.first_fault()[0].record
    if replay.rank is None or record.io != "out" or record.shard:
        return False

    def shared(copies: list[Record]) -> bool:
        return all(r.shard or torch.equal(trace.read(r), trace.read(copies[0])) for r in copies)

    inputs = trace.find((record.step, record.module, record.call, "in", PRIMARY))
    return shared(trace.find(record.key)) and not shared(inputs)


def _as_sharding(replay: Replay, finding: Finding) -> Finding:
    """Wrong arithmetic in a module that the ranks share out, or on one rank alone."""
    split = any(r.shard for r in replay.trace.records() if finding.module in (r.module, r.parent))
    is_sharding = finding.kind == "arithmetic" and (split or replay.rank is not None)
    return finding.replace(kind="sharding") if is_sharding else finding


def _finding(replay: Replay, judgement: Judgement) -> Finding:
    first, row = judgement.first_fault()
    record = first.record
    sizes = f"{percent(judgement.error)} off, where rounding allows {percent(judgement.allowed)}"
    if not record.is_float:
        what = (
            "gives wrong indices"
            if record.io == "out"
            else f"passes wrong indices to {record.module}"
        )
    elif record.io == "in":
        what = f"hands {record.module.rpartition('.')[2]} a value that is {sizes}"
    else:
        what = f"turns its own input into an output that is {sizes}"
    finding = at_row(replay.trace, replay.side, record, row, "arithmetic", what)
    return finding.replace(error=judgement.error)


def _explanation(
    replay: Replay, judgement: Judgement, rank: int, calls: list[list[Pair]], thorough: bool
) -> Explanation | None:
    record = judgement.first_fault()[0].record
    if not record.is_float:
        pair = next((p for call in calls for p in call if p.record.key == record.key), None)
        return _integer_offset(replay, pair) if pair else None
    chosen = faulty_rows(replay, judgement, rank)
    case = build_case(replay, judgement, chosen, calls)
    if not bool(case.actual.isfinite().all() and case.expected.isfinite().all()):
        return None
    found = wrong_reduction(replay, chosen[0][0], case)
    found = found or _misreading(replay, chosen[0][0], case) or explain(case)
    if found is None and thorough:
        found = _fewer_bits(replay, judgement, chosen, case)
    return found or summing_noise(case)


def _misreading(replay: Replay, record: Record, case: Case) -> Explanation | None:
    name, width = f"{record.module}.weight", case.actual.shape[1]
    files = replay.reference.weights[replay.side].source(name)
    if case.inputs is None or not isinstance(files, CheckpointWeights) or not files.is_packed(name):
        return None
    tile = tiles((width, case.inputs.shape[1]))[0]
    start = record.shard.index * width if record.shard else 0
    return misread(case, files.packed(name, slice(start, start + tile.stop)), tile)


def _integer_offset(replay: Replay, pair: Pair) -> Explanation | None:
    gap = as_rows(pair.recorded.long() - pair.computed.long(), pair.record)
    offsets = gap[replay.measure.counted(pair.record)].unique()
    if len(offsets) != 1:
        return None
    name = "positions" if "position" in pair.record.slot else "indices"
    return Explanation("arithmetic", f"The {name} are offset by {int(offsets[0]):+d}")


def _fewer_bits(
    replay: Replay, judgement: Judgement, chosen: list[tuple[Record, torch.Tensor]], case: Case
) -> Explanation | None:
    """Run the sound module in a coarser dtype, or with its tables rounded, and compare."""
    for dtype in (torch.bfloat16, torch.float16):
        variants = []
        if judgement.module in replay.with_tables:
            lazy = replay.reference.model(replay.side, replay.dtype, replay.attention)
            buffers = lazy.model.get_submodule(judgement.module)._buffers
            for name, table in buffers.items():
                if table is not None and table.is_floating_point():
                    buffers[name] = table.to(dtype).to(table.dtype)
            variants.append((lazy, f"Rounding its table to {dtype_name(dtype)} reproduces it"))
        if t.unit_roundoff(dtype_name(dtype)) > replay.measure.u:
            lazy = replay.model(dtype, replay.attention)
            variants.append((lazy, f"Computing it in {dtype_name(dtype)} reproduces it"))
        for lazy, sentence in variants:
            rows = computed_rows(chosen, replay.expected([judgement.module], lazy))
            if case.left_over(rows) <= _REPRODUCED:
                return Explanation("precision", sentence)
    return None


def _underflows(replay: Replay) -> list[Finding]:
    """Modules that are right for their dtype, only because it cannot hold their small results."""
    findings = []
    for name, judgement in replay.judgements.items():
        added = judgement.added()
        forgiven = added.error <= judgement.floor * t.MARGIN < added.typical
        if forgiven and added.typical > t.UNDERFLOW_LOSS:
            what = f"loses {percent(added.typical)} of the typical token's output"
            smallest = number(replay.measure.tiny)
            why = f"Its values lie far below {smallest}, where {dtype_name(replay.dtype)} runs out"
            finding = at_module(replay.trace, replay.side, name, "underflow", what, why)
            findings.append(finding.replace(error=added.typical))
    return findings
