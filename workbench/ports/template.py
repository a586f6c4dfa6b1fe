"""What the model's own run says of its tensors: their order, their widths, and which are one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch

from workbench.base.errors import UsageError
from workbench.metrics.align import row_width
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, Record, is_block

Spot = tuple[str, str]  # a module, and "in" or "out": the first tensor of its first call
Found = TypeVar("Found")


def last_row(trace: Trace, record: Record) -> torch.Tensor:
    """Of the last token that is no padding. At the first, an attention's output is its value."""
    rows = trace.rows(record)
    assert rows is not None
    last = max(n for n, pad in enumerate(rows.padding) if not pad)
    return trace.read_rows(record, last, last + 1)[0]


def identity(row: torch.Tensor) -> bytes:
    return row.float().numpy().tobytes()


class Template:
    def __init__(self, trace: Trace) -> None:
        if "encoder" in trace.manifest.steps[0].streams:
            raise UsageError("Ports and dumps of encoder-decoder models are not supported.")
        self.trace = trace
        self.records: dict[Spot, Record] = {
            (r.module, r.io): r
            for r in trace.records()
            if (r.step, r.call, r.slot) == (0, 0, PRIMARY) and r.is_float and r.stream
        }
        same: dict[bytes, list[Spot]] = {}
        for spot, record in self.records.items():
            same.setdefault(identity(last_row(trace, record)), []).append(spot)
        # A parent returns its last child's tensor, and one module's output is the next one's input.
        self.aliases = {spot: spots for spots in same.values() for spot in spots}

    def width(self, module: str, io: str) -> int | None:
        record = self.records.get((module, io))
        return row_width(record) if record else None

    def filled(self, found: Mapping[Spot, Found]) -> dict[Spot, Found]:
        """With each tensor also wherever else the model has it: an input from its first use, and an
        output from where it was last seen. In the model's order.
        """
        whole = {}
        for spot in self.records:
            aliases = self.aliases[spot]
            earlier, later = (
                aliases[: aliases.index(spot)][::-1],
                aliases[aliases.index(spot) + 1 :],
            )
            nearest = [spot, *later, *earlier] if spot[1] == "in" else [spot, *earlier, *later]
            if alias := next((alias for alias in nearest if alias in found), None):
                whole[spot] = found[alias]
        return whole

    def answerable(
        self, whole: Mapping[Spot, Found], given: Mapping[Spot, object]
    ) -> dict[Spot, Found]:
        """A module whose input is not known would be blamed for the work before it, and so is left
        to the span around it. A block is a span.
        """

        def is_site(module: str) -> bool:
            has_input = (module, "in") in whole or (module, "in") not in self.records
            return (module, "out") in whole and (has_input or module == ROOT or is_block(module))

        return {
            spot: found
            for spot, found in whole.items()
            if is_site(spot[0]) or (spot[1] == "in" and spot in given)
        }
