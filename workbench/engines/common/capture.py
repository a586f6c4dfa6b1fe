"""Hooks inside one rank of a serving engine, which record in transformers' names and shapes.

Fused projections are split, the separate residual is added back, partial sums are completed and
padded rows are dropped, so that the rest of the workbench sees an ordinary trace. For each forward
pass the engine calls `begin`, then `pause` and `keep_logits` if it has the logits, then `end`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file
from torch import nn

from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Io, Layers
from workbench.engines.common.matching import Match
from workbench.engines.common.names import parent_name
from workbench.engines.common.residual import Stream
from workbench.recorder.compiled import Matmuls, Spans, Watched
from workbench.recorder.layout import Split, inherited_shard, token_axes
from workbench.recorder.sink import Earlier, Sink, Site
from workbench.trace.schema import PRIMARY, ROOT, Shard, Step, block_of, is_block

_STAGE_RECORDS = 2**20  # more than one stage of a pipeline makes in a step


@dataclass
class _Call:
    """A call of a module that has begun and has not returned."""

    match: Match
    width: int | None  # of its input
    splits: list[Split] = field(default_factory=list)
    separate_residual: bool = False  # a norm inside it was handed the residual to add
    unreduced: bool = False
    has_called: bool = False  # any of its children
    last: torch.Tensor | None = None  # of a block's first call: what its last child gave


def floats(values: object) -> list[torch.Tensor]:
    values = values if isinstance(values, (tuple, list)) else [values]
    return [v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()]


class RankCapture:
    def __init__(
        self,
        layers: Layers,
        matches: list[Match],
        counterparts: dict[str, Counterpart],
        sink: Sink,
        is_compiled: bool = False,
    ) -> None:
        self._sink, self.spool, self._counterparts = sink, sink.spool, counterparts
        self._layers, self._place, self._batched = layers, layers.place, layers.has_batch_axis()
        self._head = next((m.names[0] for m in matches if m.kind == "head"), None)
        self._parents = {m.names[0] for m in matches if m.kind in ("parent", "router")}
        self._on_cache = layers.cache_readers()
        place, scale = self._place, self.spool.folder / "scale"
        self._stream = Stream(
            scale.with_suffix(f".{place.in_trace - place.ranks}") if place.stage else None,
            scale.with_suffix(f".{place.in_trace}") if not place.has_logits else None,
        )
        self._stack: list[_Call] = []
        self._calls: Counter[str] = Counter()  # in this pass
        self.called: set[str] = set()  # in any pass
        self._steps: dict[int, Step] = {}  # of this pass, by the first row of each
        self._run = self._padded = 0
        self._is_on = self._reads_cache = False
        # An image tower runs before the step that its output enters.
        self._early: list[tuple[torch.Tensor, Site]] | None = None
        # A block's output, until the next module shows whether its residual is still to be added.
        self._undecided: Callable[[bool], None] | None = None
        self._was_separate = False
        self._open_block: tuple[str, int] | None = None  # it left its residual to the next norm
        self._hands_on: dict[str, bool] = {}  # by block: it returns its last child's output as is
        self._term: tuple[torch.Tensor, torch.Tensor] | None = None  # a rank's own, and the sum
        self._undo = ExitStack()
        for match in matches:
            self._hook(match)
        # In compiled code, hooks fire only inside operations that the compiler leaves whole.
        self._linears = {m.module: m for m in matches if layers.role(m.module) == "linear"}
        watched = {linear: self._watched(linear) for linear in self._linears}
        self._matmuls = Matmuls(watched, self._matmul) if is_compiled else None
        self._spans, self._watching = Spans(), self._undo.enter_context(ExitStack())

    def _watched(self, module: nn.Module) -> Watched:
        linear = self._layers.linear(module)
        inputs, outputs = linear.inputs // linear.input_shards, sum(w for w, _ in linear.parts)
        return Watched(inputs, outputs, self._layers.bias(module))

    def _matmul(self, linear: nn.Module, x: torch.Tensor, y: torch.Tensor | None) -> None:
        match = self._linears[linear]
        if self._stack and self._stack[-1].match is match:
            return
        is_term = self._layers.linear(linear).input_shards > 1
        if y is not None and is_term and not self._layers.leaves_sum_unreduced(linear):
            y = self._layers.summed_over_ranks(y)
        self._enter(match, linear, (x,), {})
        self._leave(match, linear, (), y)

    def _hook(self, match: Match) -> None:
        module, name = match.module, match.names[0]
        if match.kind == "experts":
            if self._layers.shows_routes(module):
                tap = self._layers.tap_experts(
                    module, name, self._counterparts, self._record, lambda: self._is_on
                )
                self._undo.push(tap)
        elif match.kind not in ("head", "other"):
            module = match.wrapper or module
            if block_of(name)[1] is not None:
                self._layers.let_hooks_fire(module, self._undo)
            enter, leave = partial(self._enter, match), partial(self._leave, match)
            before = module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
            self._undo.callback(before.remove)
            self._undo.callback(module.register_forward_hook(leave).remove)

    def remove(self) -> None:
        self._undo.close()

    @property
    def running(self) -> str | None:
        return self._stack[-1].match.names[0] if self._stack else None

    def expect_images(self, file: str | None) -> None:
        """`file` holds the image inputs of the next request, if it has any."""
        self._calls.clear()
        self._early = None if file is None else []
        if file is not None and self.spool.rank == 0:
            self._early = [
                (tensor, (ROOT, 0, "in", slot, None, None, (), None))
                for slot, tensor in load_file(file).items()
            ]

    def begin(self, steps: dict[int, Step], run: int, padded: int) -> None:
        """`steps` are keyed by their first row. `padded` counts all rows of the pass."""
        first, place = next(iter(steps.values())), self._place
        self._steps, self._run, self._padded, self._is_on = steps, run, padded, True
        self._reads_cache = any(step.streams["decoder"].position[0] for step in steps.values())
        self._stack.clear()
        self._term = self._open_block = None
        self._stream.restart()
        self._sink.begin(first, run)
        if place.stages > 1:
            self._sink.skip_to(
                (first.index * place.stages + place.stage * len(steps)) * _STAGE_RECORDS
            )
        for step in steps.values() if run == 0 and self.spool.rank == 0 else ():
            self.spool.begin(step)
        for value, site in self._early or ():
            self._sink.keep(value, None, self._sink.plan(value, site))
        self._early = None if self._early is None else []
        if self._matmuls is not None:
            self._watching.enter_context(self._matmuls)

    def pause(self) -> None:
        self._watching.close()
        self._decide(self._was_separate)
        self._is_on = False

    def _each_step(self, value: torch.Tensor, axis: int) -> Iterator[torch.Tensor]:
        """Each request's rows, with the sink turned to its step."""
        for offset, step in self._steps.items():
            if len(self._steps) > 1:
                self._sink.begin(step, self._run)
            yield value.narrow(axis, offset, step.streams["decoder"].shape[1])

    def keep_logits(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        for rows in self._each_step(hidden[None], 1) if self._head else ():
            self._keep(str(self._head), "in", rows)
        for rows in self._each_step(logits[None], 1):
            stored = self._keep(self._head, "out", rows) if self._head else None
            self._keep(ROOT, "out", rows, earlier=stored)

    def end(self) -> None:
        self.pause()
        self._stream.hand_on()
        self._calls.clear()
        self.spool.flush()

    def _wants(self, match: Match) -> bool:
        if self._counterparts[match.names[0]].sees_images:
            return self._early is not None
        # An attention core may call a linear on cached tokens too, which are not this step's rows.
        return self._is_on and not (self._reads_cache and match.module in self._on_cache)

    def _enter(
        self, match: Match, called: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        if not self._wants(match):
            return
        module, given = match.module, floats([*args, *kwargs.values()])
        value, shard = (given[0] if given else None), None
        if match.kind == "norm" and value is not None:
            value = self._completed(value)
            adds = self._layers.adds_residual(module) and len(given) > 1
            self._decide(adds)
            for outer in self._stack if adds else ():
                outer.separate_residual = True
            if self._layers.adds_residual(module) and (adds or is_block(self.running or ROOT)):
                value = self._stream.enter(match.own, value, given[1] if adds else None)
                self._close_block(value if adds else None)
                self._block_input(value)
        elif self._layers.role(module) == "linear":
            self._decide(False)
            self._close_block(None)
            shard = self._shard(self._layers.linear(module).input_shards)
        elif match.kind != "router":
            value = None  # a parent's input is its caller's last value, and a function's may differ
        if value is not None:
            for name in match.names:
                self._record(name, "in", value, shard=shard, inherit=match.kind == "norm")
        for outer in self._stack[-1:]:
            outer.has_called = True
        self._stack.append(_Call(match, given[0].shape[-1] if given else None))

    def _close_block(self, stream: torch.Tensor | None) -> None:
        """With no `stream`, the norm that had it was fused into another kernel."""
        block, self._open_block = self._open_block, None
        if block is not None and stream is not None:
            self._record(block[0], "out", stream, number=block[1])
            self._sink.end_block()

    def _block_input(self, stream: torch.Tensor) -> None:
        """An image's features are put into the stream between blocks, which is not their doing."""
        name = self.running or ROOT
        is_first = is_block(name) and not self._stack[-1].has_called
        if is_first and self._early is not None and not self._counterparts[name].sees_images:
            self._record(name, "in", stream)

    def _leave(self, match: Match, called: nn.Module, args: object, output: object) -> None:
        if not self._wants(match):
            return
        module = match.module
        call, values, name = self._stack.pop(), floats(output), match.names[0]
        if values and (self._layers.leaves_sum_unreduced(module) or call.unreduced):
            if self._stack and match.kind == "linear":
                self._stack[-1].unreduced = not is_block(str(self.running))
            self._term = (values[0].clone(), self._layers.summed_over_ranks(values[0]))
            values = [self._term[1], *values[1:]]
        if self._stack and is_block(str(self.running)):
            self._stack[-1].last = values[0].clone() if values and not self._is_settled() else None
        if is_block(name) and len(values) < 2 and self._layers.keeps_residual_aside(module):
            self._open_block = (name, self._calls[name])
        elif not values:
            pass
        elif match.kind == "router":
            if slot := self._counterparts[name].slots.get("logits"):
                is_linear = self._layers.role(module) == "linear"
                self._record(name, "out", _biased(values) if is_linear else values[0], slot)
        elif match.kind == "linear":
            self._linear_output(match, module, _biased(values))
        elif match.kind == "function":
            if values[0].shape[-1] == call.width:
                self._record(name, "out", values[0], inherit=True)
        elif is_block(name):
            self._block_output(call, values)
        else:
            is_bias = len(values) == 2 and values[1].shape == values[0].shape[-1:]
            value = _biased(values) if is_bias else values[0]
            self._record(name, "out", value, inherit=match.kind == "norm")
        self._calls.update(match.names)
        self.called.update(match.names)

    def _is_settled(self) -> bool:
        return self.running in self._hands_on

    def _completed(self, value: torch.Tensor) -> torch.Tensor:
        """A kernel that fuses the all-reduce with the next norm is handed one rank's term."""
        if self._term is None or self._term[0].shape != value.shape:
            return value
        term, total = self._term
        return torch.where((value == term).all(), total, value)

    def _block_output(self, call: _Call, values: list[torch.Tensor]) -> None:
        self._decide(self._was_separate)
        name = call.match.names[0]
        values = [self._completed(values[0]), *values[1:]]
        has_two = len(values) == 2 and values[0].shape == values[1].shape
        if name not in self._hands_on:  # its norms may be fused into other kernels, and go unseen
            is_last = call.last is not None and torch.equal(call.last, values[0])
            self._hands_on[name] = is_last
        if self._hands_on[name] and len(values) > 2:
            return  # the next block puts the stream together, in a way of its own
        number, hidden = self._calls[name], values[0]
        whole = self._stream.whole(*values) if has_two else hidden

        def keep(separate: bool) -> None:
            self._was_separate = separate
            self._record(name, "out", whole if separate else hidden, number=number)
            if self._is_on:
                self._sink.end_block()

        if has_two and not (call.separate_residual or self._hands_on[name]):
            hidden, self._undecided = hidden.clone(), keep
        else:
            keep(has_two)

    def _decide(self, separate: bool) -> None:
        """Record the last block's output, now that it is known whether its residual is apart."""
        keep, self._undecided = self._undecided, None
        if keep is not None:
            keep(separate)

    def _shard(self, count: int, segments: tuple[int, ...] = ()) -> Shard | None:
        return Shard(2, self._place.shard(count), count, segments) if count > 1 else None

    def _linear_output(self, match: Match, linear: nn.Module, value: torch.Tensor) -> None:
        parts = self._layers.linear(linear).parts
        widths, counts = zip(*parts)
        if self._stack:
            shards = [(width, self._shard(count)) for width, count in parts]
            opened = [Split(w, s.index, s.count) for w, s in shards if s]
            self._stack[-1].splits[:] = [*self._stack[-1].splits, *opened] if opened else []
        if len(match.names) > 1:
            for name, count, part in zip(match.names, counts, value.split(list(widths), -1)):
                self._record(name, "out", part, shard=self._shard(count))
        elif len(set(counts)) == 1:  # else queries are split and keys are not: no one layout fits
            self._record(match.names[0], "out", value, shard=self._shard(counts[0], widths))

    def _record(
        self,
        name: str,
        io: Io,
        value: torch.Tensor,
        slot: str = PRIMARY,
        *,
        shard: Shard | None = None,
        inherit: bool = False,
        number: int | None = None,
    ) -> None:
        if self._counterparts[name].sees_images:
            return self._record_patches(name, io, value, shard, inherit)
        value = value if self._batched and value.ndim > 2 else value[None]
        axes = token_axes(value, (1, self._padded)) if self._batched else (0, 1)
        if axes is None or len(axes) < 2 or value.shape[axes[1]] != self._padded:
            return
        if inherit and self._stack:
            shard = inherited_shard(value, axes, self._stack[-1].splits)
        for rows in self._each_step(value, axes[1]):
            self._keep(name, io, rows, slot, axes, shard, number)

    def _record_patches(
        self, name: str, io: Io, value: torch.Tensor, shard: Shard | None, inherit: bool
    ) -> None:
        assert self._early is not None
        if not (inherit and self._stack and self._stack[-1].splits):  # its shard is not known
            value = value.reshape(1, -1, value.shape[-1]).clone()
            site = (name, self._calls[name], io, PRIMARY, self._owner(name), None, (0, 1), shard)
            self._early.append((value, site))

    def _owner(self, name: str) -> str:
        while name and (name := parent_name(name)) not in self._parents:
            pass
        return name

    def _keep(
        self,
        name: str,
        io: Io,
        value: torch.Tensor,
        slot: str = PRIMARY,
        axes: tuple[int, ...] = (0, 1),
        shard: Shard | None = None,
        number: int | None = None,
        earlier: Earlier | None = None,
    ) -> Earlier | None:
        is_routing = (
            self._counterparts[name].kind == "router"
        )  # its choices come after its linear's call
        number = 0 if is_routing else self._calls[name] if number is None else number
        parent = ROOT if is_block(name) and io == "in" else self._owner(name) if name else None
        if self._matmuls is not None and (io, slot) == ("in", PRIMARY):
            parent = self._spans.owner(name, value)
        site = (name, number, io, slot, parent, "decoder", axes, shard)
        return self._sink.keep(value, earlier, self._sink.plan(value, site))


def _biased(values: list[torch.Tensor]) -> torch.Tensor:
    """A second value is a bias that the caller is to add."""
    return sum(values[1:], values[0])
