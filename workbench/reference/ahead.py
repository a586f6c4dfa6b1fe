"""Run a module that has weights and no state on the recorded inputs of all steps at once.

Its weights are then read and dequantised once, however many steps and prompts there are. Whatever
has state, such as an attention with its cache, still runs step by step.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import IO

import torch

from workbench.metrics.align import row_count, row_width
from workbench.trace.chunks import memory_of
from workbench.trace.joined import JoinedTrace
from workbench.trace.reader import Trace
from workbench.trace.schema import Record

MOST_AT_ONCE = 2**26  # elements in and out. With that many, to read a weight again costs little.
_HELD_BYTES = 2**27  # of outputs that wait for their step; more wait on disk
Forward = Callable[..., torch.Tensor]


class Ahead:
    """The outputs for one rank of one trace, until their step comes."""

    def __init__(self, trace: Trace, rank: int = 0) -> None:
        self.trace, self._rank = trace, rank
        self._waiting: dict[
            tuple[str, int], torch.Tensor | tuple[int, torch.Size, torch.dtype]
        ] = {}
        self._held = 0
        self._lock = threading.Lock()  # each GPU's thread takes its own blocks' outputs

    def inputs(self, name: str, step: int, count: int) -> list[Record]:
        """The records of the first arguments of a module's first call; none if any is missing."""
        found = [
            self.trace.on_rank((step, name, 0, "in", str(n)), self._rank) for n in range(count)
        ]
        return [record for record in found if record] if all(found) else []

    def multiply(
        self,
        name: str,
        forward: Forward,
        width: int,
        now: Sequence[torch.Tensor],
        steps: Iterable[int],
        change: Forward = lambda rows: rows,
    ) -> torch.Tensor:
        """`forward(*now)`, with the recorded rows of as many of `steps` as fit taken along. Those
        go through `change` first.
        """
        columns = [[x.reshape(-1, x.shape[-1])] for x in now]
        room, taken = MOST_AT_ONCE // (width + now[0].shape[-1]) - len(columns[0][0]), []
        for step in steps:
            records = self.inputs(name, step, len(now))
            if not _fits(records, now):
                continue
            if (room := room - row_count(records[0])) < 0:
                break
            taken.append(step)
            for column, record, x in zip(columns, records, now):
                column.append(self.trace.whole(record).reshape(-1, x.shape[-1]))
        if not taken:
            return forward(*now)
        output = forward(*(_joined(column, change) for column in columns))
        sizes = [len(rows) for rows in columns[0]]
        for step, rows in zip(taken, output[sizes[0] :].cpu().split(sizes[1:])):
            self._put(name, step, rows)
        return output[: sizes[0]].view(*now[0].shape[:-1], -1)

    def _put(self, name: str, step: int, rows: torch.Tensor) -> None:
        if self._held + rows.nbytes <= _HELD_BYTES:
            self._waiting[name, step], self._held = rows.clone(), self._held + rows.nbytes
        else:
            dense = rows.contiguous()
            with self._lock:
                self._waiting[name, step] = (self._file.seek(0, 2), rows.shape, rows.dtype)
                self._file.write(memory_of(dense))

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(prefix="workbench-")

    def take(self, name: str, step: int) -> torch.Tensor | None:
        """`[rows, outputs]`, on the host."""
        waiting = self._waiting.pop((name, step), None)
        if isinstance(waiting, tuple):
            rows = torch.empty(waiting[1], dtype=waiting[2], device="cpu")
            with self._lock:
                self._file.seek(waiting[0])
                self._file.readinto(memory_of(rows))  # type: ignore[attr-defined]
            return rows
        self._held -= 0 if waiting is None else waiting.nbytes
        return waiting


class JoinedAhead(Ahead):
    """It also has the outputs that were computed for the original trace's steps."""

    trace: JoinedTrace

    def __init__(self, trace: JoinedTrace, earlier: Ahead) -> None:
        super().__init__(trace)
        self._earlier = earlier

    def take(self, name: str, step: int) -> torch.Tensor | None:
        taken = [self._earlier.take(name, part.index) for part in self.trace.groups[step]]
        parts = [rows for rows in taken if rows is not None]
        if len(parts) < len(taken):
            return super().take(name, step)
        return self.trace.join_rows(step, parts) if parts[1:] else parts[0]


def _fits(records: list[Record], now: Sequence[torch.Tensor]) -> bool:
    return bool(records) and all(
        row_width(record) == x.shape[-1]
        and record.axes == tuple(range(len(record.shape) - 1))
        and row_count(record) == row_count(records[0])
        and record.is_float == x.is_floating_point()
        for record, x in zip(records, now)
    )


def _joined(column: list[torch.Tensor], change: Forward) -> torch.Tensor:
    """A recorded row with an inf or NaN is held against nobody, so any finite values do for it."""
    now, recorded = column[0], torch.cat([rows.to(column[0].dtype) for rows in column[1:]])
    recorded = recorded.nan_to_num_(0.0, 0.0, 0.0) if recorded.is_floating_point() else recorded
    return torch.cat([now, change(recorded).to(now.device)])
