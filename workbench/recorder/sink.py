"""From a tensor to a record, at the level and under the filters that were asked for."""

from __future__ import annotations

import dataclasses
import math
from functools import cache
from typing import Any

import torch

from workbench.base.errors import UsageError, suggest
from workbench.base.text import dtype_name
from workbench.config.selection import Selection
from workbench.trace.fingerprint import fingerprint, top_logits
from workbench.trace.rows import row_blocks, token_rows
from workbench.trace.schema import PRIMARY, ROOT, TOP, Module, Record, Rows, Step, block_of
from workbench.trace.spool import Spool

_REDUCED_AT_ONCE = 2**22  # elements


class Sink:
    def __init__(
        self, spool: Spool, level: str = "full", filters: dict[str, Any] | None = None
    ) -> None:
        self.spool, self._level, self._selection = spool, level, Selection(**filters or {})
        self._windows: dict[str, tuple[tuple[int, ...], tuple[int, int] | None]] = {}
        self._keeps_all, self._order = not filters, 0
        self.wants = cache(self._wants)

    def _selects(self, name: str) -> bool:
        return self._keeps_all or self._selection.selects(name, block_of(name)[1])

    def _wants(self, name: str, io: str) -> bool:
        """Whatever the filters, the logits are kept, and so is what goes in and out of each block:
        the figure needs that, and a replay steps over the block by it.
        """
        if (name, io) == (ROOT, "out") or self._level == "logits":
            return (name, io) == (ROOT, "out")
        stack, layer = block_of(name)
        return name == f"{stack}.{layer}" or self._selects(name)

    def marked(self, modules: list[Module]) -> list[Module]:
        """The modules, with those that the filters leave out marked as not to be judged."""
        selection, layers = self._selection, [m.layer for m in modules if m.layer is not None]
        if selection.layers and min(min(selection.layers)) > max(layers, default=-1):
            raise UsageError(
                f"only_layers selects nothing: the last layer is {max(layers, default=0)}."
            )
        if not any(self._selects(module.name) for module in modules):
            hint = suggest(str((selection.modules or [""])[0]), [module.name for module in modules])
            raise UsageError(f"only_modules selects nothing. {hint}")
        return [
            module if self._selects(module.name) else dataclasses.replace(module, replayable=False)
            for module in modules
        ]

    def begin(self, step: Step) -> None:
        for stream, rows in step.streams.items():
            self._windows[stream] = (rows.shape, self._window(rows))

    def _window(self, rows: Rows) -> tuple[int, int] | None:
        """The columns of the token grid that hold a selected position."""
        if self._selection.tokens is None:
            return None
        low, high = self._selection.tokens
        cells = enumerate(zip(rows.position, rows.padding))
        columns = [n % rows.shape[1] for n, (at, pad) in cells if low <= at <= high and not pad]
        return (min(columns), max(columns) + 1) if columns else (0, 0)

    def keep(self, tensor: torch.Tensor, same_as: Record | None, **facts: Any) -> Record | None:
        """Record a tensor, or an alias of an earlier record. `facts` are the record's fields."""
        stream, axes = facts["stream"], facts["axes"]
        grid, window = self._windows[stream] if stream else ((), None)
        if window == (0, 0) or (stream is None and self._level == "fingerprint"):
            return None
        if window is not None:
            if len(axes) == 1:
                tensor, facts["axes"] = tensor.unflatten(0, grid), (0, 1)
                shard = facts["shard"]
                facts["shard"] = shard and dataclasses.replace(shard, axis=shard.axis + 1)
            tensor = tensor.narrow(facts["axes"][1], window[0], window[1] - window[0])
        facts.update(window=window, rank=self.spool.rank)
        if self._level != "fingerprint" or not tensor.is_floating_point():
            return self._add(tensor, same_as, facts)
        axes = facts["axes"]
        features = math.prod([size for axis, size in enumerate(tensor.shape) if axis not in axes])
        facts.update(axes=(0,), features=features, source_dtype=dtype_name(tensor.dtype))
        facts["form"] = "fingerprint"
        is_logits = (facts["module"], facts["io"], facts["slot"]) == (ROOT, "out", PRIMARY)
        if same_as is not None and not is_logits:
            return self._add(tensor, same_as, facts)
        rows = token_rows(tensor, axes)
        if is_logits:
            self._add(top_logits(rows), None, {**facts, "slot": TOP, "form": "top_logits"})
        if same_as is None:
            blocks = row_blocks(rows, _REDUCED_AT_ONCE)
            parts = [fingerprint(block, facts["shard"]) for block in blocks]
            rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._add(rows, same_as, facts)

    def _add(self, tensor: torch.Tensor, same_as: Record | None, facts: dict[str, Any]) -> Record:
        if same_as is None:
            dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
            data, chunks = self.spool.store(tensor, fresh="form" in facts)
        else:
            dtype, shape, data, chunks = same_as.dtype, same_as.shape, same_as.data, same_as.chunks
        record = Record(
            dtype=dtype, shape=shape, data=data, chunks=chunks, order=self._order, **facts
        )
        self._order += 1
        self.spool.add(record)
        return record
