"""Hook every module and stream what goes in and out to a spool. Hooks change no value."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from workbench.base.heap import HeapTrimmer
from workbench.checkpoint.outputs import output_of
from workbench.recorder.layout import Split, inherited_shard, linear_split, patch_axes, token_axes
from workbench.recorder.modules import beside_the_text, hookable
from workbench.recorder.sink import Earlier, Plan, Sink, Site
from workbench.recorder.slots import (
    argument_tensors,
    is_activation,
    tensors_of,
)
from workbench.recorder.step_buffer import StepBuffer
from workbench.trace.images import image_slots
from workbench.trace.schema import PRIMARY, ROOT, Shard, Step, block_of
from workbench.trace.spool import Spool


@dataclass(eq=False)
class Hook:
    name: str
    module: nn.Module
    io: Literal["in", "out"]
    caller: str | None = None  # where it is not the module whose hook fired last


@dataclass
class _Call:
    name: str
    module: nn.Module
    number: int
    stream: str
    parent: str | None
    splits: list[Split] = field(default_factory=list)
    on_patches: bool = False  # its rows are an image's, and no tokens


@dataclass
class _Seen:
    """A tensor that has passed a hook, for when it passes the next."""

    tensor: weakref.ref[torch.Tensor]
    form: tuple[object, ...]  # its shape and dtype, which can change in place too
    stream: str | None
    axes: tuple[int, ...]
    shard: Shard | None
    kept: Earlier | None = None


class Recorder:
    """Use as a context manager, and call `begin` before each forward pass."""

    def __init__(
        self, model: nn.Module, spool: Spool, ranks: int = 1, sink: Sink | None = None
    ) -> None:
        self._modules = hookable(model)
        self._model, self._spool, self._ranks = model, spool, ranks
        self._sink = sink or Sink(spool)
        seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        seq2seq = seq2seq and output_of(model) == "tokens"
        self._encoder = model.get_encoder() if seq2seq else None  # type: ignore[operator]
        self._beside = set() if seq2seq else beside_the_text(model)
        self._image_slots: list[str] = []
        self._handles: list[RemovableHandle] = []
        self._stack: list[_Call] = []
        self._calls: Counter[str] = Counter()
        self._stored: dict[int, _Seen] = {}
        self._grids: dict[str, tuple[int, ...]] = {}
        self._run = 0
        self._trim = HeapTrimmer()
        self.on_block: Callable[[int], None] | None = None  # told each layer that a prefill ends
        self._buffer: StepBuffer[Hook] | None = None
        self._usual: tuple[object, list[Plan | None]] = (None, [])  # a step's marks, and its plans
        # An encoder's rows outlive their step, and a filter would have most copies thrown away.
        self.may_buffer = not (seq2seq or self._sink.is_selective)

    def __enter__(self) -> Recorder:
        # First in and last out, so that a hook of the user's counts as part of its module.
        for name, module in self._modules.items():
            enter = partial(self._enter, Hook(name, module, "in"))
            self._handles += [
                module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
                module.register_forward_hook(partial(self._leave, Hook(name, module, "out"))),
            ]
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        # After a device's error its copies are lost. The first exception is the one to report.
        with suppress(Exception) if exception[0] else nullcontext():
            self._describe_buffered()

    @property
    def running(self) -> str | None:
        """The innermost module that has been entered and not left."""
        return self._stack[-1].name if self._stack else None

    @property
    def autocast(self) -> str | None:
        return self._sink.autocast

    def begin(self, step: Step, run: int = 0) -> None:
        if run != self._run:
            self._stored.clear()
        self._run = run
        self._sink.begin(step, run)
        self._grids.update({stream: rows.shape for stream, rows in step.streams.items()})
        self._stored = {k: entry for k, entry in self._stored.items() if entry.tensor() is not None}
        self._calls.clear()
        self._stack.clear()
        self._buffer = StepBuffer() if self.may_buffer and self._sink.decoding else None

    def _enter(
        self, hook: Hook, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        buffer = self._buffer
        if buffer is None or kwargs or len(args) != 1 or not buffer.add_one(hook, args[0]):
            self._take(hook, argument_tensors(args, kwargs))

    def _leave(self, hook: Hook, module: nn.Module, args: object, output: object) -> None:
        if self._buffer is None or not self._buffer.add_one(hook, output):
            self._take(hook, tensors_of(output))
        if hook.name == ROOT:
            self._end_step()

    def _take(self, hook: Hook, tensors: list[tuple[str, torch.Tensor]]) -> None:
        if self._buffer is not None and self._buffer.add(hook, tensors):
            return
        self._describe_buffered()
        self._describe(hook, [(slot, tensor, tensor) for slot, tensor in tensors])
        stack, layer = block_of(hook.name)
        if hook.io == "out" and hook.name == f"{stack}.{layer}" and self._sink.end_block():
            self._trim()
            if self.on_block is not None and layer is not None:
                self.on_block(layer)

    def _end_step(self) -> None:
        if self._buffer is not None:
            marks = (self._grids["decoder"], self._buffer.hooks, self._buffer.marks)
            if marks == self._usual[0]:
                buffer, self._buffer = self._buffer, None
                self._sink.keep_buffered(buffer, self._usual[1])
            else:
                self._usual = (marks, self._describe_buffered())
        self._spool.flush()
        self._trim()

    def _describe_buffered(self) -> list[Plan | None]:
        """Describe all that is in the buffer, and go on without one."""
        buffer, self._buffer = self._buffer, None
        events = buffer.events() if buffer else ()
        return [plan for hook, tensors in events for plan in self._describe(hook, tensors)]

    def _describe(
        self, hook: Hook, tensors: list[tuple[str, torch.Tensor, torch.Tensor]]
    ) -> list[Plan | None]:
        stack, name = self._stack, hook.name
        if hook.io == "in":
            stream, parent = (stack[-1].stream, stack[-1].name) if stack else ("decoder", None)
            caller = parent if hook.caller is None else hook.caller
            stream = "encoder" if hook.module is self._encoder else stream
            stack.append(_Call(name, hook.module, self._calls[name], stream, caller))
            self._calls[name] += 1
            if name == ROOT:
                self._image_slots = image_slots((s, t.is_floating_point()) for s, t, _ in tensors)
            elif name in self._beside:
                within = len(stack) > 1 and stack[-2].on_patches
                stack[-1].on_patches = within or not (tensors and self._is_text(tensors[0][1]))
        while stack[-1].name != name:  # the model caught an exception from a child
            stack.pop()
        plans = [self._record(hook.io, *found) for found in tensors]
        if hook.io == "out":
            stack.pop()
        return plans

    def _is_text(self, tensor: torch.Tensor) -> bool:
        """An image can have as many patches as the prompt has tokens, so shape is asked last."""
        seen = self._stored.get(id(tensor))
        if seen is not None and seen.tensor() is tensor:
            return seen.stream is not None
        return tensor.ndim < 4 and tuple(tensor.shape[:2]) == self._grids.get("decoder")

    def _record(
        self, io: Literal["in", "out"], slot: str, tensor: torch.Tensor, values: torch.Tensor
    ) -> Plan | None:
        """`values` are what `tensor` held at the hook."""
        call = self._stack[-1]
        if call.name == ROOT and io == "in" and slot in self._image_slots and values.numel():
            site: Site = (ROOT, call.number, io, slot, None, None, (), None)
            self._sink.keep(values, None, plan := self._sink.plan(values, site))
            return plan
        if not is_activation(slot, values):
            return None
        local = values.to_local() if hasattr(values, "to_local") else values
        seen = self._stored.get(id(tensor))
        form = (local.shape, local.dtype)
        if seen is None or seen.tensor() is not tensor or seen.form != form:
            stream, axes = self._tokens(io, slot, local)
            shard = self._shard(io, local, axes) if self._ranks > 1 and stream else None
            seen = self._stored[id(tensor)] = _Seen(weakref.ref(tensor), form, stream, axes, shard)
        elif self._ranks > 1 and seen.stream:
            self._shard(io, local, seen.axes)  # a row-parallel input closes the open shards
        if io == "in" and slot == PRIMARY and seen.stream and not call.module._modules:
            call.stream = seen.stream  # cross-attention projects the encoder's rows
        site = (call.name, call.number, io, slot, call.parent, seen.stream, seen.axes, seen.shard)
        plan = self._sink.plan(local, site)
        seen.kept = self._sink.keep(local, seen.kept, plan)
        return plan

    def _tokens(
        self, io: str, slot: str, tensor: torch.Tensor
    ) -> tuple[str | None, tuple[int, ...]]:
        call = self._stack[-1]
        if call.on_patches:
            is_convolved = io == "out" and isinstance(call.module, nn.modules.conv._ConvNd)
            return None, patch_axes(tensor, is_convolved)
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
