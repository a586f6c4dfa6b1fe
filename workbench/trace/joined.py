"""A trace as it would be if its short steps, such as those of decoding, had run as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from workbench.base.heap import young_collections_only
from workbench.trace.images import image_records
from workbench.trace.reader import Key, Trace
from workbench.trace.schema import ROOT, Record, Rows, Step

_MOST_COLUMNS = 64  # of a joined step. With that many, a step's own cost no longer counts.
_MOST_ROWS = 256


def as_one_step(steps: Sequence[Step]) -> Step:
    """The steps of one batch, with each prompt's tokens in one row."""
    parts = [step.streams["decoder"] for step in steps]
    batch, width = parts[0].shape[0], sum(rows.shape[1] for rows in parts)
    cells = [
        (rows.prompt[n], rows.position[n], rows.token[n], rows.padding[n], rows.phase[n])
        for row in range(batch)
        for rows in parts
        for n in range(row * rows.shape[1], (row + 1) * rows.shape[1])
    ]
    return replace(
        steps[0], streams={**steps[0].streams, "decoder": Rows((batch, width), *zip(*cells))}
    )


def _with_tokens(record: Record, tokens: int) -> tuple[int, ...]:
    """Its shape, with another size of its last token axis."""
    axis = record.axes[-1]
    return (*record.shape[:axis], tokens, *record.shape[axis + 1 :])


def _layout(records: list[Record]) -> list[object] | None:
    """What two steps must share to be joined. None for one that cannot be."""
    if any(record.stream != "decoder" for record in records):
        return None
    return [
        (r.place, r.rank, r.parent, r.dtype, r.shard, r.axes, _with_tokens(r, 0)) for r in records
    ]


class JoinedTrace(Trace):
    """Of a trace's first run. Its tensors are put together as they are read."""

    @young_collections_only()
    def __init__(self, trace: Trace) -> None:
        self._original, steps = trace, trace.manifest.steps
        by_step: list[list[Record]] = [[] for _ in steps]
        pictured = {r.step for own in image_records(trace).values() for r in own.values()}
        for first in trace.records():  # the root's ids and masks are made anew from each step
            if (first.module, first.io) != (ROOT, "in") or first.step in pictured:
                by_step[first.step] += trace.find(first.key)
        self.groups = _groups(steps, by_step)  # for each step, those that it is made of
        self._parts: dict[tuple[Key, int], tuple[Record, ...]] = {}
        self._keys: dict[tuple[int, ...], int] = {}
        tensors = [
            self._joined(index, parts)
            for index, group in enumerate(self.groups)
            for parts in zip(*(by_step[step.index] for step in group))
        ]
        joined = (as_one_step(group) if group[1:] else group[0] for group in self.groups)
        numbered = tuple(replace(step, index=index) for index, step in enumerate(joined))
        trace.share_file(self, replace(trace.manifest, steps=numbered, tensors=tuple(tensors)))

    def _joined(self, step: int, parts: tuple[Record, ...]) -> Record:
        """It is an alias of another if each of its parts is."""
        first, key = parts[0], self._keys.setdefault(tuple(p.data for p in parts), len(self._keys))
        tokens = sum(part.shape[first.axes[-1]] for part in parts) if parts[1:] else None
        shape = first.shape if tokens is None else _with_tokens(first, tokens)
        record = replace(first, step=step, shape=shape, data=key)
        self._parts[record.key, record.rank] = parts
        return record

    def parts(self, record: Record) -> tuple[Record, ...]:
        """The original trace's records that this one is made of."""
        return self._parts[record.key, record.rank]

    def read_flat(self, record: Record, start: int, stop: int) -> torch.Tensor:
        parts = self.parts(record)
        if len(parts) == 1:
            return self._original.read_flat(parts[0], start, stop)
        values = [self._original.read(part) for part in parts]
        if len(record.axes) == 1:
            return self.join_rows(record.step, values).view(-1)[start:stop]
        return torch.cat(values, record.axes[1]).view(-1)[start:stop]

    def join_rows(self, step: int, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """`[rows, ...]` of one of its steps, from those of each step that it is made of."""
        batch = self.manifest.steps[step].streams["decoder"].shape[0]
        return torch.cat([rows.unflatten(0, (batch, -1)) for rows in parts], 1).flatten(0, 1)

    def split_rows(self, step: int, rows: torch.Tensor) -> list[torch.Tensor]:
        """The inverse of `join_rows`."""
        grids = [part.streams["decoder"].shape for part in self.groups[step]]
        if len(grids) == 1:
            return [rows]
        parts = rows.unflatten(0, (grids[0][0], -1)).split([width for _, width in grids], 1)
        return [part.flatten(0, 1) for part in parts]


def _groups(steps: Sequence[Step], by_step: list[list[Record]]) -> list[list[Step]]:
    groups: list[list[Step]] = []
    latest, columns = None, 0
    for step, records in zip(steps, by_step):
        (batch, width), layout = step.streams["decoder"].shape, _layout(records)
        fits = columns + width <= min(_MOST_COLUMNS, _MOST_ROWS // batch)
        if not (layout and fits and (step.batch, layout) == latest):
            groups.append([])
            latest, columns = (step.batch, layout), 0
        groups[-1].append(step)
        columns += width
    return groups
