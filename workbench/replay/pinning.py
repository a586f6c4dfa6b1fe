"""Hooks that put the recorded value in place of the computed one at every module boundary.

Each module of the reference thus works on exactly the input that it had in the trace, and what it
computes can be held against what was recorded.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.attention import tiled_attention
from workbench.checkpoint.deferred import Deferred
from workbench.checkpoint.lazy import LazyModel, is_lookup, is_tokenwise, output_width
from workbench.engines.stepping import restoring_rope
from workbench.metrics.align import row_count, row_width
from workbench.recorder.layout import token_axes
from workbench.recorder.operations import OperationWatcher
from workbench.recorder.slots import Visit, is_activation, map_arguments, map_tensors, tensors_of
from workbench.reference.ahead import Ahead, Forward
from workbench.replay.moe import Selections
from workbench.trace.reader import Key, Trace
from workbench.trace.schema import PRIMARY, ROOT, Record, block_of

_STREAMED = 2**24  # elements. Larger logits are judged a few rows at a time, where asked.
Place = tuple[str, int, str, str]  # of a record, in whichever step
RowBlocks = Iterator[tuple[torch.Tensor, torch.Tensor]]  # recorded and computed
Focus = Mapping[int, torch.Tensor]  # for some steps, `[tokens]`: the columns that are of interest


@dataclass(frozen=True)
class Pair:
    """One tensor as the trace has it and as the reference computed it."""

    record: Record
    recorded: torch.Tensor
    computed: torch.Tensor
    given: torch.Tensor | None = None  # the input of the module that made it, if of this shape
    focus: torch.Tensor | None = None  # `[rows]` on the host: only these were really computed


@dataclass(frozen=True)
class Pinning:
    """What one run of the reference is asked."""

    judged: Collection[str]  # other linears and experts are not even computed
    visit: Callable[[list[Pair]], None] = lambda pairs: (
        None
    )  # gets each call's inputs, then outputs
    stream: Callable[[Record, RowBlocks], None] | None = None  # gets large logits in its place
    unpinned: Collection[Place] = ()  # here the reference's own values flow on, and are visited
    gains: Mapping[str, float] = field(default_factory=dict)  # on some linears' pinned outputs
    jitter: float = 0.0  # relative noise on each pinned value
    seed: int = 0
    blanks_padding: bool = False  # padded rows are pinned to zero
    keeps_nonfinite: bool = False  # an inf or NaN is pinned like any other value
    selections: Selections | None = None
    focus: Focus | None = None  # attention computes only these queries
    watch: Collection[str] = ()  # modules whose operations to list
    steps: int | None = None  # only so many of the first
    # For a variant of the reference, which may hand its blocks other masks: the step to start at.
    variant_from: int | None = None


@dataclass(frozen=True)
class Source:
    """Where the pinned values come from."""

    trace: Trace
    rank: int  # whose copy of a replicated tensor to use
    loose: Collection[Place]  # these are as good as not recorded
    known: Container[str]  # the modules that can be held to account for a value
    is_library_code: bool  # other code may write in place without autograd's knowledge
    is_finite: bool
    ahead: Ahead | None = None  # outputs that another run has computed already


@dataclass
class _Call:
    name: str
    number: int
    given: torch.Tensor | None = None


class Pins:
    """The state of one run. `pinned` and `called` say afterwards how far it reached."""

    def __init__(self, source: Source, lazy: LazyModel, asked: Pinning) -> None:
        self.lazy, self.asked, self._source, self._trace = lazy, asked, source, source.trace
        self.pinned: set[Key] = set()
        self.called: set[str] = set()
        self.watcher = OperationWatcher(lazy.model, asked.watch)
        self._judged = set(asked.judged) - lazy.unknown
        self._free = {*source.loose, *asked.unpinned}
        self._ahead = source.ahead or Ahead(source.trace, source.rank)
        self._noise = torch.Generator().manual_seed(asked.seed)
        self._calls: Counter[str] = Counter()
        self._open: list[_Call] = []
        self._step = 0
        # Attention may be left out only where what follows it is pinned again. In place of an inf
        # or NaN, the run goes on with what it computed itself.
        spills = any(place[0] == "{}.{}".format(*block_of(place[0])) for place in self._free)
        self._may_skip = source.is_finite and not spills
        self._busy = {block_of(name) for name in self._judged}

    @contextmanager
    def hooked(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(plain_arithmetic(self.lazy.device))
            undo.enter_context(tiled_attention(self._wanted_queries))
            undo.enter_context(restoring_rope(modules.values()))
            for name, module in modules.items():
                enter = partial(self._enter, name)
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(self._leave, name)))
                if is_tokenwise(module) or is_lookup(module):
                    undo.enter_context(around_forward(module, partial(self._weighted_leaf, name)))
            if self.asked.watch:
                undo.enter_context(self.watcher)
            if self.asked.selections is not None:
                undo.enter_context(self.asked.selections)
            yield

    def begin(self, step: int) -> None:
        self._step = self.watcher.step = step
        self._calls.clear()
        self._open.clear()

    def record(self, name: str, call: int, io: str, slot: str) -> Record | None:
        return self._trace.on_rank((self._step, name, call, io, slot), self._source.rank)

    def _wanted_queries(self, queries: int) -> torch.Tensor | None:
        block = block_of(self._open[-1].name)
        if not self._may_skip or "{}.{}".format(*block) not in self._trace.sites:
            return None
        if block not in self._busy:
            return torch.zeros(queries, dtype=torch.bool)
        columns = self._columns()
        return columns if columns is not None and len(columns) == queries else None

    def _columns(self) -> torch.Tensor | None:
        return self.asked.focus.get(self._step) if self.asked.focus and self._may_skip else None

    def _weighted_leaf(
        self, name: str, module: nn.Module, forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Most of the cost is in reading weights and multiplying by them, so avoid both."""
        if kwargs:
            return forward(*args, **kwargs)
        x, lookup, number = args[0], is_lookup(module), self._open[-1].number
        record = self.record(name, number, "out", PRIMARY)
        width = output_width(module) or x.shape[-1]
        shape = (*(x.shape if lookup else x.shape[:-1]), width)
        facts = self._trace.modules.get(name)
        if record is None and facts and not (lookup or facts.replayable):
            if self._trace.manifest.detail.filters:  # it was left out, and its block is pinned
                return x.new_zeros(shape)
        elif record and (
            record.place in self._free or row_count(record) * row_width(record) != math.prod(shape)
        ):
            record = None
        if record is not None and name not in self._judged:
            return (self._read if lookup else self._unread)(
                record, shape, next(module.parameters())
            )
        if lookup or number or self.asked.watch or name in self.lazy.mixes_rows:
            return forward(*args)
        given = self._ahead.inputs(name, self._step, len(args))
        ready = self._ahead.take(name, self._step)
        if ready is not None and all(map(is_pinned, args, given)):
            return ready.to(x.device).view(shape)
        if record is not None and self.asked.stream and self._is_large_head(record, shape):
            return self._streamed(record, forward, x, shape)
        steps = range(len(self._trace.manifest.steps))
        later = steps[self._step + 1 : self.asked.steps] if ready is None else ()
        return self._ahead.multiply(name, forward, width, args, later, self._jittered)

    def _is_large_head(self, record: Record, shape: tuple[int, ...]) -> bool:
        is_head = block_of(record.module)[1] is None and record.axes == (0, 1) and len(shape) == 3
        return self._source.is_library_code and is_head and math.prod(shape) > _STREAMED

    def _read(self, record: Record, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        return self._pinned(record, self._trace.whole(record).reshape(shape), like.dtype)

    def _unread(self, record: Record, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        """The recorded output. Most models only hand their logits on, which can be gigabytes."""
        if not self._is_large_head(record, shape):
            return self._read(record, shape, like)
        value = Deferred.of(shape, like, partial(self._read, record, shape, like))
        value.pinned_as = (record.stored, value._version)
        return value

    def _streamed(
        self, record: Record, forward: Forward, x: torch.Tensor, shape: tuple[int, ...]
    ) -> torch.Tensor:
        assert self.asked.stream is not None
        rows, size = x.flatten(0, -2), max(1, _STREAMED // shape[-1])
        blocks = (
            (
                self._trace.read_rows(record, at, at + size).to(x.device),
                forward(rows[at : at + size]),
            )
            for at in range(0, len(rows), size)
        )
        with torch._C.DisableTorchFunction():
            self.asked.stream(record, blocks)
        return self._unread(record, shape, x)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = _Call(name, self._calls[name])
        self._calls[name] += 1
        self.called.add(name)
        if name != ROOT:
            args, kwargs = self._pin(call, "in", partial(map_arguments, args, kwargs))
        if module._modules:
            call.given = next((x for x in (*args, *kwargs.values()) if torch.is_tensor(x)), None)
        self._open.append(call)
        return args, kwargs

    def _leave(self, name: str, module: nn.Module, args: object, output: Any) -> Any:
        if not self._has_other_outputs(call := self._open[-1], output):
            output = self._pin(call, "out", partial(map_tensors, output))
        self._open.pop()
        return output * self.asked.gains[name] if name in self.asked.gains else output

    def _has_other_outputs(self, call: _Call, output: object) -> bool:
        """Where one module has indices and the other values, their outputs do not mean the same."""
        return isinstance(output, tuple) and any(
            record.is_float != tensor.is_floating_point()
            for slot, tensor in tensors_of(output)
            if (record := self.record(call.name, call.number, "out", slot))
        )

    def _pin(self, call: _Call, io: str, walk: Callable[[Visit], Any]) -> Any:
        pairs: list[Pair] = []
        self.watcher.paused = True
        try:
            with torch._C.DisableTorchFunction():  # our own arithmetic is no part of the routing
                result = walk(partial(self._swap, call, io, pairs))
                if pairs:
                    self.asked.visit(pairs)
        finally:
            self.watcher.paused = False
        return result

    def _swap(
        self, call: _Call, io: str, pairs: list[Pair], slot: str, tensor: torch.Tensor
    ) -> torch.Tensor:
        record = self.record(call.name, call.number, io, slot)
        # A value that no module here can be held to account for is not taken on trust.
        if record is None or record.owner not in self._source.known:
            return tensor
        # A variant may hand on unchanged what the reference changes, and that is its result.
        is_tried = self.asked.variant_from is not None and record.owner in self._judged
        if self._source.is_library_code and is_pinned(tensor, record) and not is_tried:
            self.pinned.add(record.key)  # it was pinned before, and neither run has changed it
            return tensor
        if not is_activation(slot, tensor):
            return tensor
        tensor = tensor.load() if isinstance(tensor, Deferred) else tensor
        pins = not self._free or record.place not in self._free
        judged = record.owner in self._judged and (pins or record.place not in self._source.loose)
        if not pins and tensor.dtype == torch.float64:
            # A float64 mask is -inf to a float32 softmax, whose NaN would spread from padded rows.
            tensor = tensor.nan_to_num(0.0, math.inf, -math.inf)
        if not (pins or judged):
            return tensor
        recorded = self._trace.whole(record)
        if recorded.numel() != tensor.numel() or record.is_float != tensor.is_floating_point():
            return tensor  # our own value flows on, and the module around it is judged
        # Another engine may keep tokens ahead of heads where this model has it the other way.
        rows = self._trace.rows(record) if recorded.ndim == 4 and record.axes == (0, 1) else None
        turned = rows is not None and token_axes(tensor, rows.shape) == (0, 2)
        view = tensor.transpose(1, 2) if turned else tensor
        if judged:
            pairs.append(self._pair(record, recorded.to(view.device), view))
        if not pins:
            return tensor
        self.pinned.add(record.key)
        recorded = recorded.reshape(view.shape).transpose(1, 2) if turned else recorded
        # A float32 table can widen a 16-bit model's values, where the side had cast it too.
        dtype = recorded.dtype if recorded.dtype == self.lazy.dtype else tensor.dtype
        return self._pinned(record, recorded.reshape(tensor.shape), dtype, tensor)

    def _pair(self, record: Record, recorded: torch.Tensor, computed: torch.Tensor) -> Pair:
        given = self._open[-1].given if self._open else None  # the owner is the innermost call
        alike = given is not None and given.shape == computed.shape and given.is_floating_point()
        start = given.reshape(recorded.shape) if given is not None and alike else None
        columns = self._columns() if record.stream == "decoder" else None
        focus = None if columns is None else columns.repeat(row_count(record) // len(columns))
        return Pair(record, recorded, computed.reshape(recorded.shape), start, focus)

    def _jittered(self, value: torch.Tensor) -> torch.Tensor:
        if not self.asked.jitter or value.dtype not in (torch.float32, torch.float64):
            return value
        noise = torch.rand(value.shape, generator=self._noise, dtype=value.dtype) * 2 - 1
        return value * (1 + self.asked.jitter * noise)

    def _pinned(
        self,
        record: Record,
        recorded: torch.Tensor,
        dtype: torch.dtype,
        computed: torch.Tensor | None = None,
    ) -> torch.Tensor:
        paused, self.watcher.paused = self.watcher.paused, True
        value = recorded.to(dtype)
        is_cleaned = record.is_float and not self.asked.keeps_nonfinite
        if is_cleaned and not math.isfinite(value.sum(dtype=torch.float32)):
            # Go on with what the value should have been, or else with zero: NaN would spread
            # through the attention to every token, those of padded rows included.
            own = torch.zeros_like(value) if computed is None else computed.cpu()
            keep = value.isfinite() | (value.isneginf() & own.isneginf())
            value = torch.where(keep, value, own.nan_to_num(0.0, 0.0, 0.0))
        if self.asked.blanks_padding and record.is_float and record.axes == (0, 1):
            rows = self._trace.rows(record)
            padding = torch.tensor(rows.padding if rows else [False])
            value = value.reshape(len(padding), -1).where(~padding[:, None], 0).view(value.shape)
        value = self._jittered(value).to(self.lazy.device)
        value.pinned_as = (record.stored, value._version)  # type: ignore[attr-defined]
        self.watcher.paused = paused
        return value


@contextmanager
def around_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For now, the module calls `wrapper(module, its own forward, ...)`."""
    own = vars(module).get("forward")
    module.forward = partial(wrapper, module, module.forward)
    try:
        yield
    finally:
        del module.forward
        vars(module).update({"forward": own} if own else {})


def is_pinned(tensor: torch.Tensor, record: Record) -> bool:
    return getattr(tensor, "pinned_as", None) == (record.stored, tensor._version)
