"""Line up the token rows of two traces, however each was batched, padded or stepped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from workbench.checkpoint.arithmetic import without_autocast
from workbench.trace.fingerprint import fingerprint, top_logits
from workbench.trace.reader import Trace
from workbench.trace.rows import token_rows
from workbench.trace.schema import Record

BLOCK = 2**21  # elements handled at once, so that a long prompt's logits are never whole
_REDUCERS = {"fingerprint": fingerprint, "top_logits": top_logits}


@dataclass(frozen=True)
class Token:
    stream: str
    prompt: int
    position: int
    phase: str
    id: int


def as_rows(tensor: torch.Tensor, record: Record) -> torch.Tensor:
    return token_rows(tensor, record.axes)


def row_count(record: Record) -> int:
    return math.prod(record.shape[axis] for axis in record.axes)


def row_width(record: Record, joined: bool = True) -> int:
    """The features of the model's own tensor, whatever form was kept of it."""
    pieces = record.shard.count if record.shard and joined else 1
    return (record.features or math.prod(record.shape) // row_count(record)) * pieces


def blocks(rows: int, width: int) -> Iterator[tuple[int, int]]:
    size = max(1, BLOCK // width)
    return ((start, min(start + size, rows)) for start in range(0, rows, size))


def _fed(trace: Trace) -> dict[tuple[str, int, int], Token]:
    return {
        (stream, prompt, position): Token(stream, prompt, position, phase, token)
        for step in trace.manifest.steps
        for stream, r in step.streams.items()
        for prompt, position, token, pad, phase in zip(
            r.prompt, r.position, r.token, r.padding, r.phase
        )
        if not pad
    }


class Alignment:
    """The tokens that both sides saw after the same history, in reading order."""

    def __init__(self, a: Trace, b: Trace) -> None:
        self.a, self.b = a, b
        ours, theirs = _fed(b), _fed(a)
        differs = [
            key
            for key in ours.keys() | theirs.keys()
            if key not in ours or key not in theirs or ours[key].id != theirs[key].id
        ]
        # An encoder looks both ways, so one different token there spoils its whole prompt.
        parted: dict[int, int] = {}
        for stream, prompt, position in differs:
            first = 0 if stream == "encoder" else position
            parted[prompt] = min(first, parted.get(prompt, first))
        shared = [t for t in ours.values() if t.position < parted.get(t.prompt, math.inf)]
        self.tokens = sorted(shared, key=lambda t: (t.prompt, t.stream != "encoder", t.position))
        self.parted = parted  # per prompt, the first position that cannot be compared
        self._number = {(t.stream, t.prompt, t.position): n for n, t in enumerate(self.tokens)}
        self._numbers: dict[tuple[object, ...], np.ndarray] = {}
        self._rows: dict[tuple[object, ...], tuple[list[int], np.ndarray]] = {}

    def numbers(self, trace: Trace, record: Record) -> np.ndarray:
        """For each row of a tensor, its index in `tokens`, or -1."""
        key = (trace is self.a, record.step, record.stream, record.window)
        if key not in self._numbers:
            rows = trace.rows(record)
            assert rows is not None and record.stream is not None
            self._numbers[key] = np.array(
                [
                    -1 if pad else self._number.get((record.stream, prompt, position), -1)
                    for prompt, position, pad in zip(rows.prompt, rows.position, rows.padding)
                ]
            )
        return self._numbers[key]

    def paired(
        self, in_a: Sequence[Record], in_b: Sequence[Record]
    ) -> Iterator[tuple[np.ndarray, torch.Tensor, torch.Tensor]]:
        """Blocks of token numbers, with A's rows and B's rows for them. All of one width.

        If one side kept only a reduced form, the other's values are reduced to match.
        """
        forms = {record.form for record in (*in_a, *in_b)}
        reduce = next((_REDUCERS[form] for form in forms - {"values"}), None)
        width = row_width(in_b[0]) if "values" in forms else 1
        for start, stop in blocks(len(self.tokens), width):
            numbers_a, rows_a = self._gather(self.a, in_a, start, stop, reduce)
            numbers_b, rows_b = self._gather(self.b, in_b, start, stop, reduce)
            if rows_a is None or rows_b is None:
                continue
            if not np.array_equal(numbers_a, numbers_b):
                numbers_b, of_a, of_b = np.intersect1d(numbers_a, numbers_b, return_indices=True)
                rows_a, rows_b = rows_a[torch.from_numpy(of_a)], rows_b[torch.from_numpy(of_b)]
            if len(numbers_b):
                yield numbers_b, rows_a, rows_b

    def rows_of(self, trace: Trace, records: Sequence[Record]) -> tuple[np.ndarray, torch.Tensor]:
        """One side's rows, `[tokens, features]` in reading order, and their token numbers."""
        numbers, rows = self._gather(trace, records, 0, len(self.tokens), None)
        order = np.argsort(numbers)
        return numbers[order], torch.empty(0, 0) if rows is None else rows[torch.from_numpy(order)]

    @without_autocast()  # a site is read long after the comparison
    def _gather(
        self,
        trace: Trace,
        records: Sequence[Record],
        start: int,
        stop: int,
        reduce: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        found, parts = [], []
        for record in records:
            key = (trace is self.a, record.step, record.stream, record.window, start, stop)
            if key not in self._rows:
                numbers = self.numbers(trace, record)
                within = np.flatnonzero((numbers >= start) & (numbers < stop))
                self._rows[key] = (within.tolist(), numbers[within])
            rows, numbers = self._rows[key]
            if rows:
                span = trace.read_rows(record, rows[0], rows[-1] + 1)
                span = reduce(span) if reduce and record.form == "values" else span
                is_whole = rows[-1] - rows[0] + 1 == len(rows)
                parts.append(span if is_whole else span[torch.tensor(rows) - rows[0]])
                found.append(numbers)
        if not parts:
            return np.empty(0), None
        return np.concatenate(found), parts[0] if len(parts) == 1 else torch.cat(parts)
