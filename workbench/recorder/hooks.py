"""Hook every module and stream what goes in and out to a spool. Hooks change no value."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from workbench.base.heap import HeapTrimmer
from workbench.recorder.layout import Split, inherited_shard, linear_split, token_axes
from workbench.recorder.modules import hookable
from workbench.recorder.sink import Kept, Sink
from workbench.recorder.slots import is_activation, map_arguments, map_tensors
from workbench.trace.schema import PRIMARY, ROOT, Shard, Step, block_of
from workbench.trace.spool import Spool


@dataclass
class _Call:
    name: str
    module: nn.Module
    number: int
    stream: str
    splits: list[Split] = field(default_factory=list)


@dataclass
class _Seen:
    """A tensor that has passed a hook, for when it passes the next."""

    tensor: weakref.ref[torch.Tensor]
    form: tuple[object, ...]  # its shape and dtype, which can change in place too
    stream: str | None
    axes: tuple[int, ...]
    shard: Shard | None
    kept: Kept | None = None


class Recorder:
    """Use as a context manager, and call `begin` before each forward pass."""

    def __init__(
        self, model: nn.Module, spool: Spool, ranks: int = 1, sink: Sink | None = None
    ) -> None:
        self._model, self._spool, self._ranks = model, spool, ranks
        self._sink = sink or Sink(spool)
        seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self._encoder = model.get_encoder() if seq2seq else None  # type: ignore[operator]
        self._handles: list[Any] = []
        self._stack: list[_Call] = []
        self._calls: Counter[str] = Counter()
        self._stored: dict[int, _Seen] = {}
        self._grids: dict[str, tuple[int, ...]] = {}
        self._step = self._run = 0
        self._trim = HeapTrimmer()

    def __enter__(self) -> Recorder:
        # First in and last out, so that a hook of the user's counts as part of its module.
        for name, module in hookable(self._model).items():
            enter, leave = partial(self._enter, name), partial(self._leave, name)
            self._handles += [
                module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
                module.register_forward_hook(leave),
            ]
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    @property
    def running(self) -> str | None:
        """The innermost module that has been entered and not left."""
        return self._stack[-1].name if self._stack else None

    def begin(self, step: Step, run: int = 0) -> None:
        if run != self._run:
            self._stored.clear()
        self._step, self._run = step.index, run
        self._sink.begin(step)
        self._grids.update({stream: rows.shape for stream, rows in step.streams.items()})
        self._stored = {k: entry for k, entry in self._stored.items() if entry.tensor() is not None}
        self._calls.clear()
        self._stack.clear()

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        outer = self._stack[-1].stream if self._stack else "decoder"
        stream = "encoder" if module is self._encoder else outer
        self._stack.append(_Call(name, module, self._calls[name], stream))
        self._calls[name] += 1
        map_arguments(args, kwargs, partial(self._record, "in"))

    def _leave(self, name: str, module: nn.Module, args: object, output: object) -> None:
        while self._stack[-1].name != name:  # the model caught an exception from a child
            self._stack.pop()
        map_tensors(output, partial(self._record, "out"))
        self._stack.pop()
        stack, layer = block_of(name)
        if name in (ROOT, f"{stack}.{layer}"):  # a crash then loses at most the open block
            self._spool.flush()
            self._trim()

    def _record(self, io: Literal["in", "out"], slot: str, tensor: torch.Tensor) -> torch.Tensor:
        call = self._stack[-1]
        if not is_activation(slot, tensor):
            return tensor
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        seen = self._stored.get(id(tensor))
        form = (local.shape, local.dtype)
        if not (seen and seen.tensor() is tensor and seen.form == form):
            stream, axes = self._tokens(io, slot, local)
            shard = self._shard(io, local, axes) if self._ranks > 1 and stream else None
            seen = _Seen(weakref.ref(tensor), form, stream, axes, shard)
            self._stored[id(tensor)] = seen
        elif self._ranks > 1 and seen.stream:
            self._shard(io, local, seen.axes)  # a row-parallel input closes the open shards
        if io == "in" and slot == PRIMARY and seen.stream and not call.module._modules:
            call.stream = seen.stream  # cross-attention projects the encoder's rows
        if self._sink.wants(call.name, io):
            seen.kept = self._sink.keep(
                local,
                seen.kept,
                module=call.name,
                call=call.number,
                io=io,
                slot=slot,
                step=self._step,
                run=self._run,
                parent=self._stack[-2].name if len(self._stack) > 1 else None,
                stream=seen.stream,
                axes=seen.axes,
                shard=seen.shard,
            )
        return tensor

    def _tokens(
        self, io: str, slot: str, tensor: torch.Tensor
    ) -> tuple[str | None, tuple[int, ...]]:
        call = self._stack[-1]
        stream = call.stream
        if call.name == ROOT and self._encoder is not None and io == "in":
            stream = "decoder" if slot.startswith("decoder") else "encoder"
        axes = token_axes(tensor, self._grids[stream])
        return (stream, axes) if axes else (None, ())

    def _shard(self, io: str, tensor: torch.Tensor, axes: tuple[int, ...]) -> Shard | None:
        call = self._stack[-1]
        splits = self._stack[-2].splits if len(self._stack) > 1 else []
        if not hasattr(call.module, "in_features"):
            return inherited_shard(tensor, axes, splits) if tensor.is_floating_point() else None
        split = linear_split(call.module, io, tensor.shape[-1], self._spool.rank, self._ranks)
        if split is None:
            return None
        splits[:] = [*splits, split] if io == "out" else []
        return Shard(tensor.ndim - 1, split.index, split.count)
