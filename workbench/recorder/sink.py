"""From a tensor to a record, at the level and under the filters that were asked for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Literal, Optional, Union

import torch

from workbench.base.errors import UsageError, suggest
from workbench.base.text import dtype_name
from workbench.config.selection import Filters, Selection
from workbench.recorder.stacks import Copy, Kept, Stack, copy_of
from workbench.recorder.step_buffer import Hook, StepBuffer
from workbench.trace.chunks import checksum, on_host
from workbench.trace.fingerprint import PROJECTIONS, TOP_LOGITS, fingerprint, top_logits
from workbench.trace.rows import row_blocks, token_rows
from workbench.trace.schema import (
    CHUNK_BYTES,
    PRIMARY,
    ROOT,
    TOP,
    Module,
    Record,
    Rows,
    Shard,
    Step,
    block_of,
)
from workbench.trace.spool import DIRECT_BYTES, Spool
from workbench.trace.writer import Stored

_REDUCED_AT_ONCE = 2**22  # elements
_HELD_BYTES = CHUNK_BYTES // 2  # of copies that wait to be stacked
_PRINT_BYTES = 4 * (3 + PROJECTIONS)  # for each token
Digest = Union[int, torch.Tensor]
Window = Optional[tuple[int, int]]
# A record's module, call, io, slot, parent, stream, axes and shard.
Site = tuple[
    str,
    int,
    Literal["in", "out"],
    str,
    str | None,
    str | None,
    tuple[int, ...],
    Shard | None,
]


@dataclasses.dataclass(frozen=True)
class _Large:
    stored: Stored
    digest: Digest | None  # of its values; None leaves the comparing to the spool


Earlier = Union[Kept, _Large]


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is done with one site's tensor. It is worked out once, and holds for each step."""

    template: int
    axes: tuple[int, ...]
    shard: Shard | None
    cut: Callable[[torch.Tensor], torch.Tensor] | None  # down to the selected tokens
    reduced: bool
    top: int | None  # the template of its best logits
    stack: Stack | None  # where a small one waits
    size: int


def _equal(one: Digest, two: Digest) -> bool:
    return one == two if isinstance(one, int) else bool((one == two).all())


def _columns(
    grid: tuple[int, ...], axes: tuple[int, ...], window: tuple[int, int], tensor: torch.Tensor
) -> torch.Tensor:
    if len(axes) == 1:
        tensor, axes = tensor.unflatten(0, grid), (0, 1)
    return tensor.narrow(axes[1], window[0], window[1] - window[0])


class Sink:
    def __init__(self, spool: Spool, level: str = "full", filters: Filters | None = None) -> None:
        self.spool, self._level, self._selection = spool, level, Selection(**filters or {})
        self._windows: dict[str, tuple[tuple[int, ...], Window]] = {}
        self._plans_by_window: dict[object, dict[object, Plan | None]] = {}
        self._stacks: dict[object, Stack] = {}
        self._keeps_all, self._order, self._held = not filters, 0, 0
        self.is_selective = bool(filters) or level == "logits"
        self.decoding = False
        self.autocast: str | None = None  # its dtype, once it was on at any hook
        spool.before_flush = self._settle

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

    def begin(self, step: Step, run: int = 0) -> None:
        self._step, self._run = step.index, run
        self.decoding = "prefill" not in step.streams["decoder"].phase
        for stream, rows in step.streams.items():
            self._windows[stream] = (rows.shape, self._window(rows))
        self._plans = self._plans_by_window.setdefault(tuple(self._windows.items()), {})

    def skip_to(self, order: int) -> None:
        """So that the stages of a pipeline number their records in one order."""
        self._order = order

    def end_block(self) -> bool:
        """A crash loses at most the open block of a prefill, or the open decode step. Gives whether
        anything was handed on.
        """
        if not self.decoding:
            self.spool.flush()
        return not self.decoding

    def _window(self, rows: Rows) -> Window:
        """The columns of the token grid that hold a selected position."""
        if self._selection.tokens is None:
            return None
        low, high = self._selection.tokens
        cells = enumerate(zip(rows.position, rows.padding))
        columns = [n % rows.shape[1] for n, (at, pad) in cells if low <= at <= high and not pad]
        return (min(columns), max(columns) + 1) if columns else (0, 0)

    def plan(self, tensor: torch.Tensor, site: Site) -> Plan | None:
        """None if nothing of it is to be kept."""
        key = (site, tensor.shape, tensor.dtype, tensor.device, type(tensor))
        if key not in self._plans:
            self._plans[key] = self._plan(tensor, site)
        return self._plans[key]

    def keep(
        self, tensor: torch.Tensor, earlier: Earlier | None, plan: Plan | None
    ) -> Earlier | None:
        """Record a tensor.

        `earlier` is of the same tensor at another hook, and the record is its alias only if the
        values are still the same. A kernel can write in place without autograd's knowledge.
        """
        if plan is None:
            return earlier
        tensor = tensor.detach() if tensor.requires_grad else tensor
        tensor = tensor if plan.cut is None else plan.cut(tensor)
        if plan.top is not None:
            self._add(plan.top, self.spool.store(top_logits(token_rows(tensor, plan.axes))))
        if plan.stack is None:
            return self._keep_large(tensor, earlier if type(earlier) is _Large else None, plan)
        return self._keep_copy(copy_of(tensor), earlier, plan.stack, plan)

    def keep_buffered(self, buffer: StepBuffer[Hook], plans: list[Plan | None]) -> None:
        """Record a step that went like the one which these plans were made for."""
        kept: list[Earlier | None] = []
        for plan, copy, last in zip(plans, buffer.copies, buffer.earlier):
            earlier = None if last is None else kept[last]
            if plan is None or plan.stack is None or plan.top is not None:
                kept.append(self.keep(buffer.values(len(kept)), earlier, plan))
            else:
                kept.append(self._keep_copy(copy, earlier, plan.stack, plan))

    def _keep_copy(self, copy: Copy, earlier: Earlier | None, stack: Stack, plan: Plan) -> Kept:
        kept = stack.add(copy, earlier)
        self._add(plan.template, kept)
        self._held += plan.size
        if self._held > _HELD_BYTES:
            self.spool.flush()
        return kept

    def _add(self, template: int, stored: Stored) -> None:
        self.spool.add((template, self._step, self._run, self._order, stored))
        self._order += 1

    def _settle(self) -> None:
        self._held = 0
        with torch._C.DisableTorchFunction():
            for stack in self._stacks.values():
                if stack.kept:
                    stack.settle(self.spool)

    def _plan(self, tensor: torch.Tensor, site: Site) -> Plan | None:
        module, call, io, slot, parent, stream, axes, shard = site
        if torch.is_autocast_enabled(kind := "cuda" if tensor.is_cuda else "cpu"):
            self.autocast = dtype_name(torch.get_autocast_dtype(kind))
        grid, window = self._windows[stream] if stream else ((), None)
        untold = window == (0, 0) or (not axes and self._level == "fingerprint")
        is_pixels = (module, io, stream) == (ROOT, "in", None) and self._level == "full"
        if untold or not (is_pixels or self._wants(module, io)):
            return None
        cut = None if window is None else partial(_columns, grid, axes, window)
        if cut is not None:
            tensor = cut(tensor)
            if len(axes) == 1:
                axes, shard = (0, 1), shard and dataclasses.replace(shard, axis=shard.axis + 1)
        dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
        where = (stream, axes, shard, self.spool.rank, 0, window)
        record = Record(module, call, io, slot, 0, 0, parent, dtype, shape, 0, (), *where)
        reduced = self._level == "fingerprint" and tensor.is_floating_point()
        size, top, stack = tensor.numel() * tensor.element_size(), None, None
        if reduced:
            record = _as_fingerprint(record)
            size = max(size, record.shape[0] * _PRINT_BYTES)
            if (module, io, slot) == (ROOT, "out", PRIMARY):
                top = self.spool.template(_as_top_logits(record))
        if size < DIRECT_BYTES:
            alike = (shape, dtype, tensor.device, on_host(tensor), axes, shard)
            stack = self._stacks.setdefault(
                alike, Stack(shape, tensor.dtype, axes if reduced else None, shard)
            )
        return Plan(self.spool.template(record), axes, shard, cut, reduced, top, stack, size)

    def _keep_large(self, tensor: torch.Tensor, earlier: _Large | None, plan: Plan) -> _Large:
        digest, like = self._digest(tensor), earlier.stored if earlier else None
        before = earlier.digest if earlier else None
        if like and digest is not None and before is not None and _equal(digest, before):
            stored = like
        elif plan.reduced:
            blocks = row_blocks(token_rows(tensor, plan.axes), _REDUCED_AT_ONCE)
            parts = [fingerprint(block, plan.shard) for block in blocks]
            stored = self.spool.store(parts[0] if len(parts) == 1 else torch.cat(parts), like)
        else:
            stored = self.spool.store(tensor, like)
        self._add(plan.template, stored)
        return _Large(stored, digest)

    def _digest(self, tensor: torch.Tensor) -> Digest | None:
        """To compare on a device is to wait for it, which only a large tensor is worth."""
        if on_host(tensor):
            return checksum(tensor)
        large = tensor.numel() * tensor.element_size() > CHUNK_BYTES
        if not large or self._level == "fingerprint":
            return None
        blocks = row_blocks(tensor.reshape(-1, tensor.shape[-1]), _REDUCED_AT_ONCE)
        return torch.cat([fingerprint(block) for block in blocks])


def _as_fingerprint(record: Record) -> Record:
    tokens = math.prod([record.shape[axis] for axis in record.axes])
    return dataclasses.replace(
        record,
        dtype="float32",
        shape=(tokens, 3 + PROJECTIONS),
        axes=(0,),
        form="fingerprint",
        features=math.prod(record.shape) // tokens,
        source_dtype=record.dtype,
    )


def _as_top_logits(record: Record) -> Record:
    shape = (record.shape[0], 2 * min(TOP_LOGITS, record.features or 0) + 1)
    return dataclasses.replace(record, slot=TOP, shape=shape, form="top_logits")
