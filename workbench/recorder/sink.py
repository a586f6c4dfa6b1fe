"""From a tensor to a record, at the level and under the filters that were asked for."""

from __future__ import annotations

import dataclasses
import math
from functools import cache
from typing import Any, Union

import torch

from workbench.base.errors import UsageError, suggest
from workbench.base.text import dtype_name
from workbench.config.selection import Filters, Selection
from workbench.trace.chunks import checksum, on_host
from workbench.trace.fingerprint import fingerprint, top_logits
from workbench.trace.rows import row_blocks, token_rows
from workbench.trace.schema import (
    CHUNK_BYTES,
    PRIMARY,
    ROOT,
    TOP,
    Module,
    Record,
    Rows,
    Step,
    block_of,
)
from workbench.trace.spool import Spool

_REDUCED_AT_ONCE = 2**22  # elements
Digest = Union[int, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Kept:
    record: Record
    digest: Digest | None  # of its values; None leaves the comparing to the spool


def _equal(one: Digest, two: Digest) -> bool:
    return one == two if isinstance(one, int) else bool((one == two).all())


class Sink:
    def __init__(self, spool: Spool, level: str = "full", filters: Filters | None = None) -> None:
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

    def keep(self, tensor: torch.Tensor, earlier: Kept | None, **facts: Any) -> Kept | None:
        """Record a tensor. `facts` are the record's fields.

        `earlier` is of the same tensor at another hook, and the record is its alias only if the
        values are still the same. A kernel can write in place without autograd's knowledge.
        """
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
        content, like = self._digest(tensor), earlier.record if earlier else None
        before = earlier.digest if earlier else None
        same = content is not None and before is not None and _equal(content, before)
        if self._level == "fingerprint" and tensor.is_floating_point():
            tensor = self._reduced(tensor, facts, same)
        return Kept(self._add(tensor, like, same, facts), content)

    def _digest(self, tensor: torch.Tensor) -> Digest | None:
        """To compare on a device is to wait for it, which only a large tensor is worth."""
        if on_host(tensor):
            return checksum(tensor)
        large = tensor.numel() * tensor.element_size() > CHUNK_BYTES
        if not large or self._level == "fingerprint":
            return None
        blocks = row_blocks(tensor.reshape(-1, tensor.shape[-1]), _REDUCED_AT_ONCE)
        return torch.cat([fingerprint(block) for block in blocks])

    def _reduced(self, tensor: torch.Tensor, facts: dict[str, Any], same: bool) -> torch.Tensor:
        axes = facts["axes"]
        features = math.prod([size for axis, size in enumerate(tensor.shape) if axis not in axes])
        facts.update(axes=(0,), features=features, source_dtype=dtype_name(tensor.dtype))
        facts["form"] = "fingerprint"
        if (facts["module"], facts["io"], facts["slot"]) == (ROOT, "out", PRIMARY):
            best = top_logits(token_rows(tensor, axes))
            self._add(best, None, False, {**facts, "slot": TOP, "form": "top_logits"})
        if same:
            return tensor
        blocks = row_blocks(token_rows(tensor, axes), _REDUCED_AT_ONCE)
        parts = [fingerprint(block, facts["shard"]) for block in blocks]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _add(
        self, tensor: torch.Tensor, like: Record | None, same: bool, facts: dict[str, Any]
    ) -> Record:
        if like is not None and same:
            dtype, shape, data, chunks = like.dtype, like.shape, like.data, like.chunks
        else:
            dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
            data, chunks = self.spool.store(tensor, "form" in facts, like.data if like else None)
        record = Record(
            dtype=dtype, shape=shape, data=data, chunks=chunks, order=self._order, **facts
        )
        self._order += 1
        self.spool.add(record)
        return record
