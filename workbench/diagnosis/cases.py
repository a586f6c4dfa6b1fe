"""Gather a faulty module's recorded rows and the reference's, for the explanations to test."""

from __future__ import annotations

import torch

from workbench.analysis.align import as_rows, row_width
from workbench.analysis.tolerances import compute_dtype
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.lazy import is_linear
from workbench.diagnosis.explain import Case
from workbench.diagnosis.pinning import Pair
from workbench.diagnosis.replay import Judgement, Replay
from workbench.trace.schema import PRIMARY, Record

_MOST_ROWS = 128


def _place(record: Record) -> tuple[object, ...]:
    return (record.module, record.call, record.io, record.slot, row_width(record))


def faulty_rows(judgement: Judgement) -> list[tuple[Record, torch.Tensor]]:
    """Where the module's first wrong tensor is wrong, step by step."""
    first, room, found = judgement.first_fault()[0].record, _MOST_ROWS, []
    for m in judgement.measured:
        rows = (m.errors > judgement.allowed).nonzero()[:room, 0]
        if _place(m.record) == _place(first) and len(rows):
            found.append((m.record, rows))
            room -= len(rows)
    return found


def computed_rows(replay: Replay, judgement: Judgement, calls: list[list[Pair]]) -> torch.Tensor:
    """Those rows as some model computed them."""
    pairs = {pair.record.key: pair for call in calls for pair in call}
    parts = [
        replay.measure.rows(record, pairs[record.key].computed)[rows]
        for record, rows in faulty_rows(judgement)
    ]
    return torch.cat(parts).double()


def build_case(replay: Replay, judgement: Judgement, calls: list[list[Pair]]) -> Case:
    trace, chosen = replay.trace, faulty_rows(judgement)
    first = chosen[0][0]
    places, elsewhere = [], {}
    for record, rows in chosen:
        tokens = trace.rows(record)
        places += [(tokens.prompt[r], tokens.position[r]) if tokens else (0, 0) for r in rows]
    for pair in (p for call in calls for p in call if _place(p.record) == _place(first)):
        tokens, values = trace.rows(pair.record), replay.measure.rows(pair.record, pair.computed)
        if tokens is not None:
            for row in (n for n, pad in enumerate(tokens.padding) if not pad):
                elsewhere[tokens.prompt[row], tokens.position[row]] = values[row]
    actual = torch.cat([replay.measure.rows(r, trace.whole(r))[rows] for r, rows in chosen])
    module = replay.model(torch.float32).model.get_submodule(judgement.module)
    own_output = first.io == "out" and not (first.shard and replay.rank is not None)
    bias = getattr(module, "bias", None) if own_output else None
    has_bias = isinstance(bias, torch.Tensor) and bias.shape == actual.shape[1:]
    config = trace.manifest.model.config
    width, heads = dimension(config, "width"), dimension(config, "heads")
    return Case(
        actual=actual.double(),
        expected=computed_rows(replay, judgement, calls),
        tolerance=judgement.allowed,
        dtype=compute_dtype(trace),
        places=places,
        elsewhere=elsewhere,
        inputs=_inputs(replay, chosen) if is_linear(module) else None,
        bias=bias.cpu().double() if has_bias and bias is not None else None,
        head_size=config.get("head_dim") or config.get("d_kv") or (width or 0) // (heads or 1),
    )


def _inputs(replay: Replay, chosen: list[tuple[Record, torch.Tensor]]) -> torch.Tensor | None:
    parts = []
    for record, rows in chosen:
        ranks = replay.trace.find((record.step, record.module, record.call, "in", PRIMARY))
        given = next((r for r in ranks if r.rank == record.rank), None)
        if given is None or given.axes != record.axes:
            return None
        parts.append(as_rows(replay.trace.whole(given), given)[rows])
    return torch.cat(parts).double()
