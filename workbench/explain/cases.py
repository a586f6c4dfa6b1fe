"""Gather a faulty module's recorded rows and the reference's, for the explanations to test."""

from __future__ import annotations

import dataclasses

import torch

from workbench.checkpoint.architecture import head_size
from workbench.checkpoint.attention import LONGEST_WHOLE
from workbench.checkpoint.lazy import LazyModel, is_linear
from workbench.explain.patterns import Case
from workbench.explain.probes import head_probe
from workbench.formats.inputs import InputRounding
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, row_width
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.heads import heads_of
from workbench.replay.measure import Measured
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Pinning
from workbench.replay.replay import Calls, Replay, on_the_host
from workbench.trace.schema import PRIMARY, Record
from workbench.trace.shards import cut

_MOST_ROWS = 128


def _place(record: Record) -> tuple[object, ...]:
    return (record.module, record.call, record.io, record.slot, row_width(record))


def expected_calls(replay: Replay, errors: ModuleErrors, lazy: LazyModel | None = None) -> Calls:
    """On the host: what the reference, or a variant of it, computes for a faulty module. It stops
    after the last step that an explanation looks at, and in a long one it takes only those rows.
    """
    chosen = faulty_rows(replay, errors, replay.rank or 0)
    focus = {}
    for record, rows in chosen if chosen[0][0].stream == "decoder" else ():
        width = replay.trace.manifest.steps[record.step].streams["decoder"].shape[1]
        if width > 2 * LONGEST_WHOLE:
            focus[record.step] = torch.zeros(width, dtype=torch.bool).index_fill(
                0, rows % width, True
            )
    asked = Pinning([errors.module], focus=focus, steps=chosen[-1][0].step + 2)
    return [list(map(on_the_host, call)) for call in replay.expected(asked, lazy)]


def rank_at_fault(replay: Replay, errors: ModuleErrors, calls: Calls) -> int:
    """The first rank whose own shard is wrong, or else the rank that was replayed."""
    first, row = errors.first_fault()
    pair = next((p for call in calls for p in call if p.record.key == first.record.key), None)
    if pair is None or first.record.shard is None or replay.rank is not None:
        return first.record.rank
    gaps = {}
    for record in replay.trace.find(first.record.key):
        actual, expected = (
            own_rows(record, x)[row].double() for x in (pair.recorded, pair.computed)
        )
        gaps[record.rank] = float((actual - expected).nan_to_num().norm())
    return min(rank for rank, gap in gaps.items() if gap >= max(gaps.values()) / t.MARGIN)


def own_rows(record: Record, whole: torch.Tensor) -> torch.Tensor:
    return as_rows(cut(whole, record.shard) if record.shard else whole, record)


def _on_rank(replay: Replay, record: Record, rank: int) -> Record:
    return next((r for r in replay.trace.find(record.key) if r.rank == rank), record)


def like_the_first_fault(errors: ModuleErrors) -> list[Measured]:
    """The first wrong tensor in every step, by the measure that showed it."""
    first = errors.first_fault()[0]
    like = (first.measure, _place(first.record))
    return [m for m in errors.measured if (m.measure, _place(m.record)) == like]


def faulty_rows(
    replay: Replay, errors: ModuleErrors, rank: int
) -> list[tuple[Record, torch.Tensor]]:
    """Where the module's first wrong tensor is wrong, step by step."""
    room, found = _MOST_ROWS, []
    for m in like_the_first_fault(errors):
        rows = errors.wrong_rows(m)[:room]
        if len(rows):
            found.append((_on_rank(replay, m.record, rank), rows))
            room -= len(rows)
    return found


def computed_rows(chosen: list[tuple[Record, torch.Tensor]], calls: Calls) -> torch.Tensor:
    """Those rows as some model computed them."""
    pairs = {pair.record.key: pair for call in calls for pair in call}
    return torch.cat([own_rows(r, pairs[r.key].computed)[rows] for r, rows in chosen]).double()


def build_case(
    replay: Replay,
    errors: ModuleErrors,
    chosen: list[tuple[Record, torch.Tensor]],
    calls: Calls,
) -> Case:
    trace, first = replay.trace, chosen[0][0]
    places, elsewhere = [], {}
    for record, rows in chosen:
        tokens = trace.rows(record)
        places += [(tokens.prompt[r], tokens.position[r]) if tokens else (0, 0) for r in rows]
    for pair in (p for call in calls for p in call if _place(p.record) == _place(first)):
        tokens, values = (
            trace.rows(pair.record),
            own_rows(_on_rank(replay, pair.record, first.rank), pair.computed),
        )
        if tokens is not None:
            for row in (n for n, pad in enumerate(tokens.padding) if not pad):
                elsewhere[tokens.prompt[row], tokens.position[row]] = values[row]
    actual = torch.cat([as_rows(trace.read(r), r)[rows] for r, rows in chosen])
    module = replay.model(torch.float32, replay.quick_attention).model.get_submodule(errors.module)
    bias = getattr(module, "bias", None) if first.io == "out" else None
    if isinstance(bias, torch.Tensor) and first.shard:
        bias = cut(bias, dataclasses.replace(first.shard, axis=0))
    has_bias = isinstance(bias, torch.Tensor) and bias.shape == actual.shape[1:]
    heads = heads_of(trace, first.module, head_probe(replay.reference, replay.side))
    fits = heads and (heads.io, PRIMARY) == (first.io, first.slot) and heads.module == first.module
    shard = first.shard
    fits = fits and not (shard and shard.segments)
    return Case(
        actual=actual.double(),
        expected=computed_rows(chosen, calls),
        tolerance=errors.allowed(),
        dtype=compute_dtype(trace),
        places=places,
        elsewhere=elsewhere,
        inputs=input_rows(replay, chosen) if is_linear(module) else None,
        bias=bias.cpu().double() if has_bias and bias is not None else None,
        head_size=head_size(trace.manifest.model.config),
        heads=heads if fits else None,
        first_channel=shard.index * actual.shape[1] if shard else 0,
    )


def input_rows(
    replay: Replay, chosen: list[tuple[Record, torch.Tensor]], rounding: InputRounding | None = None
) -> torch.Tensor | None:
    parts = []
    for record, rows in chosen:
        ranks = replay.trace.find((record.step, record.module, record.call, "in", PRIMARY))
        given = next((r for r in ranks if r.rank == record.rank), None)
        if given is None or given.axes != record.axes:
            return None
        x = as_rows(replay.trace.whole(given), given)
        if rounding is None:
            parts.append(x[rows])
        else:
            parts.append(
                rounding(x.float())[rows] if rounding.mixes_rows else rounding(x[rows].float())
            )
    return torch.cat(parts).double()
