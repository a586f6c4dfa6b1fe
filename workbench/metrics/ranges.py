"""How large a run's values get, and where they are not finite. Padding is kept apart."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch

from workbench.metrics.align import blocks, row_count, row_width
from workbench.metrics.divergence import widen
from workbench.metrics.dtypes import limits
from workbench.trace.fingerprint import BOUNDS
from workbench.trace.reader import Trace
from workbench.trace.schema import Record


@dataclass(frozen=True)
class Extent:
    max_abs: float = 0.0  # of the finite values
    nan: int = 0
    inf: int = 0
    minus_inf: int = 0  # counted in `inf` too
    bad_rows: tuple[int, ...] = ()
    bad_padding: tuple[int, ...] = ()

    @property
    def nonfinite(self) -> int:
        return self.nan + self.inf

    @property
    def has_nonfinite(self) -> bool:
        """Padded rows count here."""
        return bool(self.bad_rows or self.bad_padding)

    @property
    def largest(self) -> float:
        """To show: NaN where no value is finite."""
        return math.nan if self.nonfinite and not self.max_abs else self.max_abs

    def __add__(self, other: Extent) -> Extent:
        return Extent(
            max(self.max_abs, other.max_abs),
            self.nan + other.nan,
            self.inf + other.inf,
            self.minus_inf + other.minus_inf,
            self.bad_rows + other.bad_rows,
            self.bad_padding + other.bad_padding,
        )


def _extent(values: torch.Tensor, padding: tuple[bool, ...], first_row: int) -> Extent:
    """`values` is `[tokens, features]`."""
    values = widen(values)
    low, high = (float(bound) for bound in torch.aminmax(values))
    if math.isfinite(low + high) and not any(padding):
        return Extent(max(-low, high))
    is_padding, bad = torch.tensor(padding), ~values.isfinite().all(-1)
    real = values[~is_padding]
    return Extent(
        float(real.nan_to_num(0.0, 0.0, 0.0).abs().max()) if len(real) else 0.0,
        int(real.isnan().sum()),
        int(real.isinf().sum()),
        int(real.isneginf().sum()),
        tuple(((bad & ~is_padding).nonzero()[:, 0] + first_row).tolist()),
        tuple(((bad & is_padding).nonzero()[:, 0] + first_row).tolist()),
    )


# A search compares one A with many runs.
_MEASURED: WeakKeyDictionary[Trace, dict[tuple[int, int], Extent]] = WeakKeyDictionary()


class Ranges:
    """The extent of every tensor of a trace. Each is read once, however many aliases it has."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._extents = _MEASURED.setdefault(trace, {})
        self._packs: set[tuple[int, tuple[int, int]]] = set()
        self._has_encoder = any("encoder" in step.streams for step in trace.manifest.steps)

    def of(self, record: Record) -> Extent:
        key = record.stored
        if (
            key not in self._extents
            and record.pack
            and (record.rank, record.pack) not in self._packs
        ):
            self._measure_pack(record, record.pack)
        if key not in self._extents:
            self._extents[key] = (
                self._measure(record)
                if record.is_float and record.form != "top_logits"
                else Extent()
            )
        return self._extents[key]

    def _measure_pack(self, record: Record, pack: tuple[int, int]) -> None:
        """All that are finite and have no padding, at once. A pack is of one step and one shape."""
        self._packs.add((record.rank, pack))
        streams = self.trace.manifest.steps[record.step].streams.values()
        padded = self._has_encoder or any(any(rows.padding) for rows in streams)
        if padded or not record.is_float or record.form == "top_logits":
            return
        values = self.trace.read_pack(record)
        values = widen(values[..., BOUNDS] if record.form == "fingerprint" else values)
        for n, size in enumerate(values.reshape(len(values), -1).abs().amax(1).tolist()):
            if math.isfinite(size):
                self._extents[record.rank, pack[0] + n] = Extent(size)

    def _measure(self, record: Record) -> Extent:
        rows, total = self.trace.rows(record), Extent()
        padding = rows.padding if rows else (False,) * row_count(record)
        for start, stop in blocks(row_count(record), row_width(record, joined=False)):
            values = self.trace.read_rows(record, start, stop, joined=False)
            values = values[:, BOUNDS] if record.form == "fingerprint" else values
            total += _extent(values, padding[start:stop], start)
        return total

    def whole(self, record: Record) -> Extent:
        """Over all shards. Of replicas, the worst counts once."""
        if self.trace.manifest.ranks == 1:
            return self.of(record)
        extents = [self.of(r) for r in self.trace.find(record.key, record.run)]
        if record.shard is None:
            return max(extents, key=lambda extent: (extent.nonfinite, extent.max_abs))
        return sum(extents, Extent())

    def site(self, module: str) -> Extent:
        extents = list(map(self.whole, self.trace.sites.get(module, [])))
        largest = Extent(max((extent.max_abs for extent in extents), default=0.0))
        return sum((extent for extent in extents if extent.has_nonfinite), largest)

    @cached_property
    def past_fp16(self) -> dict[str, float]:
        """The modules that produce a value too large for float16, with its magnitude.

        A value that a module only passes on, such as its child's output, is not its own.
        """
        found: dict[str, float] = {}
        seen = set()
        for record in self.trace.records():
            magnitude = self.whole(record).max_abs
            if magnitude > limits("float16").max and record.stored not in seen:
                module = record.module if record.owner is None else record.owner
                found[module] = max(magnitude, found.get(module, 0.0))
                seen.add(record.stored)
        return found
