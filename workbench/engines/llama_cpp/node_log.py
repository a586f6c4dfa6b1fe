"""Read what tap.c wrote, and find out which prompt and position each row was."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from workbench.recorder.logprobs import Best

_EVENT = struct.Struct("16s64s16s16s4q4qq")
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32}


class Event(NamedTuple):
    kind: str
    tensor: str  # the name of the weight that took part
    backend: str
    values: torch.Tensor  # with four axes, on the mapped file


@dataclass
class Row:
    slot: int
    position: int
    token: int
    prompt: int  # its place in the request; -1 if it has none
    best: Best | None = None


@dataclass
class Graph:
    """One pass through the model, which llama.cpp calls a micro-batch."""

    events: list[Event] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def values(self, kind: str) -> torch.Tensor | None:
        return next((event.values for event in self.events if event.kind == kind), None)


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")


def _events(path: Path) -> Iterator[Event]:
    """A crash may have cut the last one short."""
    if not path.exists() or not path.stat().st_size:
        return
    data, at, values = np.memmap(path, np.uint8, "c"), 0, torch.empty(0)
    whole = torch.from_numpy(data)
    while at + _EVENT.size <= len(data):
        kind, name, backend, dtype, *shape, size = _EVENT.unpack_from(data.data, at)
        at += _EVENT.size
        if at + size > len(data):
            return
        if size:
            flat = whole[at : at + size].view(_DTYPES[_text(dtype)])
            strides = [stride // flat.element_size() for stride in shape[4:]]
            values = flat.as_strided(shape[3::-1], strides[::-1])
        at += size + -size % 8
        name = _text(name)  # a weight's copy on another back end is called CUDA0#name#0
        yield Event(
            _text(kind), name.split("#")[1] if "#" in name else name, _text(backend), values
        )


class NodeLog:
    def __init__(self, path: Path) -> None:
        batches: list[tuple[list[Row], list[Graph]]] = []
        for event in _events(path):
            if event.kind == "batch":
                batches.append(([Row(*cells) for cells in event.values[0, 0].tolist()], []))
            elif event.kind == "refused":
                batches.pop()
            elif event.kind == "best":
                for row, *cells in event.values[0, 0].tolist():
                    ids, logprobs = cells[: len(cells) // 2], cells[len(cells) // 2 :]
                    batches[-1][0][int(row)].best = [*zip(map(int, ids), logprobs)]
            elif event.kind == "tokens":
                batches[-1][1].append(Graph([event]))
            elif batches[-1][1]:
                batches[-1][1][-1].events.append(event)
        self.rows = [row for rows, _ in batches for row in rows]
        self.graphs = [graph for _, graphs in batches for graph in graphs]
        self.together = any(len({row.slot for row in rows}) > 1 for rows, _ in batches)
        owners: dict[int, int] = {}  # a prompt is recognised only at its last token
        for row in reversed(self.rows):
            row.prompt = owners[row.slot] = (
                row.prompt if row.prompt >= 0 else owners.get(row.slot, -1)
            )
        for rows, graphs in batches:
            _deal(rows, graphs)

    def latest(self) -> dict[tuple[int, int], Row]:
        """By prompt and position. What the server computed twice counts as it did the last time."""
        return {(row.prompt, row.position): row for row in self.rows}


def _deal(rows: Sequence[Row], graphs: Sequence[Graph]) -> None:
    """llama.cpp may regroup a batch's rows, and keeps those of each slot in their order."""
    waiting: dict[int, list[tuple[int, Row]]] = {}
    for number, row in reversed([*enumerate(rows)]):
        waiting.setdefault(row.slot, []).append((number, row))
    for graph in graphs:
        tokens, positions = graph.events[0].values.flatten().tolist(), graph.values("positions")
        places = [None] * len(tokens) if positions is None else positions.flatten().tolist()
        for token, position in zip(tokens, places):
            heads = (own[-1] for own in waiting.values() if own)
            fitting = [
                (n, r) for n, r in heads if r.token == token and position in (None, r.position)
            ]
            if not fitting:
                raise RuntimeError("This build runs other tokens than its server hands it.")
            graph.rows.append(waiting[min(fitting)[1].slot].pop()[1])
