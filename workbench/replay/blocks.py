"""Run one block of a model alone, on every step of a trace.

A pinned block needs its own weights, its own layer of the KV cache, its recorded inputs, and what
the model hands it beside those, such as a mask. One pass with the blocks left out notes the last.

Nothing is assumed of what a block reads. Every other layer of its cache is emptied, so a block that
shares state raises, and the model is then run whole.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.engines.stepping import Stepper
from workbench.formats.kv_cache import KvCache
from workbench.recorder.modules import hookable
from workbench.recorder.slots import map_arguments, tensors_of
from workbench.replay.pinning import Pins, around_forward, is_pinned
from workbench.trace.images import recorded_images
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, block_of, is_block

Tick = Callable[[int], None]  # called with each step's index
_PLAIN = (type(None), bool, int, float, str, type, torch.Tensor)


class SharedStateError(Exception):
    """The blocks of this model cannot run alone."""


@dataclass(frozen=True)
class _Call:
    """A block's arguments in one step. Recorded tensors are only shapes: the pins fill them in."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


@dataclass(frozen=True)
class _Cache:
    """Stands in a call for the KV cache of one batch."""

    empty: Any  # as it was before the batch's first step
    unreadable: list[object]  # its layers, with no state at all

    def only(self, layer: int) -> object:
        cache = copy.copy(self.empty)
        cache.layers = list(self.unreadable)
        cache.layers[layer] = copy.deepcopy(self.empty.layers[layer])
        return cache


def _blank(layer: object) -> object:
    return object.__new__(type(layer))


def _is_cache(value: object) -> bool:
    """Whether this is a cache that keeps all its state in its layers."""
    state = getattr(value, "__dict__", {})
    others = (x for name, x in state.items() if name != "layers")
    return bool(state.get("layers")) and all(isinstance(x, _PLAIN[:-1]) for x in others)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def separable_blocks(skeleton: nn.Module, trace: Trace) -> list[str]:
    """The blocks of the last stack, if each was recorded once a step and shares no module."""
    names = [name for name in trace.sites if is_block(name)]
    stack = block_of(names[-1])[0] if names else None
    every = list(skeleton.named_modules(remove_duplicate=False))
    blocks = [name for name, _ in every if is_block(name) and block_of(name)[0] == stack]
    uses = Counter(id(module) for _, module in every)
    if any(uses[id(module)] > 1 for name, module in every if block_of(name)[0] == stack):
        return []
    once = [(step.index, 0) for step in trace.manifest.steps]
    calls = (
        [(r.step, r.call) for r in trace.sites.get(b, ()) if r.slot == PRIMARY] for b in blocks
    )
    return blocks if all(sorted(own) == once for own in calls) else []


class Blocks:
    """Drives the reference through the steps of one trace, whole or in parts."""

    def __init__(self, trace: Trace, skeleton: nn.Module) -> None:
        self.trace, self.names = trace, separable_blocks(skeleton, trace)
        self._known = set(self.names)
        self._members: dict[str, list[str]] = {}
        for name in trace.judged:
            self._members.setdefault(self.block_of(name) or ROOT, []).append(name)
        # These run in every pass of the model: it reads their cache, as for the length of a mask,
        # and they show what the others of their class return.
        firsts = {type(skeleton.get_submodule(name)): name for name in reversed(self.names)}
        self._anchors = set(firsts.values())
        self._calls: dict[object, Mapping[str, list[_Call]]] = {}

    def members(self, unit: str) -> list[str]:
        """The recorded modules of a block or, for the root, those of no block."""
        return self._members.get(unit, []) if self.names else list(self.trace.judged)

    def block_of(self, module: str) -> str | None:
        name = "{}.{}".format(*block_of(module))
        return name if name in self._known and self.names else None

    def run_model(
        self, pins: Pins, kv_cache: KvCache | None, blocks: Collection[str], tick: Tick
    ) -> Mapping[str, list[_Call]]:
        """The model with only these blocks. The rest give their recorded outputs."""
        lazy, running = pins.lazy, {*self._anchors, *blocks}
        modules = {
            name: module
            for name, module in hookable(lazy.model).items()
            if self.block_of(name) in (None, name, *running)
        }
        noter = _Noter(pins, [name for name in self.names if name not in running])
        stepper = Stepper(lazy.model, lazy.device, kv_cache, images=recorded_images(self.trace))
        with ExitStack() as undo:
            undo.enter_context(pins.hooked(modules))
            for name in self.names:
                block = modules[name]
                undo.enter_context(around_forward(block, partial(noter.call, name)))
            for step in self.trace.manifest.steps[pins.asked.variant_from : pins.asked.steps]:
                tick(step.index)
                pins.begin(step.index)
                try:
                    stepper(step)
                except AttributeError as error:
                    raise noter.explained(error) from error
        return noter.calls

    def prepare(self, unjudged: Callable[[], Pins], kv_cache: KvCache | None, tick: Tick) -> object:
        """Note the blocks' arguments, once for each dtype, attention back end and cache."""
        lazy = unjudged().lazy
        attention = getattr(getattr(lazy.model, "config", None), "_attn_implementation", None)
        key = (lazy.dtype, lazy.device, attention, kv_cache and bool(kv_cache.scales))
        if key not in self._calls:
            self._calls[key] = self.run_until_complete(unjudged, kv_cache, (), tick)
        return key

    def run_until_complete(
        self,
        pins: Callable[[], Pins],
        kv_cache: KvCache | None,
        blocks: Collection[str],
        tick: Tick,
    ) -> Mapping[str, list[_Call]]:
        """`run_model`, begun again with each further block that the model cannot do without."""
        while True:
            try:
                return self.run_model(pins(), kv_cache, blocks, tick)
            except _LayerReadError as error:
                self._anchors.add(error.block)

    def run_block(self, pins: Pins, name: str, prepared: object, tick: Tick) -> None:
        block = pins.lazy.model.get_submodule(name)
        modules = {f"{name}.{inner}".rstrip("."): m for inner, m in hookable(block).items()}
        with pins.hooked(modules):
            for step, call in enumerate(self._with_cache(name, prepared, pins.asked.steps)):
                tick(step)
                pins.begin(step)
                block(*call.args, **call.kwargs)

    def _with_cache(self, name: str, prepared: object, steps: int | None) -> Iterator[_Call]:
        latest: list[object] = [None, None]

        def real(value: object) -> object:
            if isinstance(value, _Cache) and value is not latest[0]:
                latest[:] = value, value.only(block_of(name)[1] or 0)
            return latest[1] if isinstance(value, _Cache) else value

        for call in self._calls[prepared][name][:steps]:
            yield _Call(tuple(map(real, call.args)), {k: real(x) for k, x in call.kwargs.items()})


class _LayerReadError(SharedStateError):
    """The model read the cache of a block that was left out."""

    def __init__(self, block: str) -> None:
        self.block = block


class _Noter:
    """Takes the place of each block's `forward` in one pass of the model."""

    def __init__(self, pins: Pins, left_out: list[str]) -> None:
        self.calls: dict[str, list[_Call]] = {}
        self._pins, self._left_out = pins, left_out
        self._cache: tuple[Any, _Cache] | None = None
        self._extras: dict[type, int | None] = {}  # how many Nones follow a block's output

    def call(self, name: str, block: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        def shape_only(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            record = self._pins.record(name, 0, "in", slot)
            is_recorded = record is not None and is_pinned(tensor, record)
            return _placeholder(tensor) if is_recorded else tensor

        with torch._C.DisableTorchFunction():
            plain, named = map_arguments(args, kwargs, shape_only)
        noted = _Call(tuple(map(self._noted, plain)), {k: self._noted(x) for k, x in named.items()})
        self.calls.setdefault(name, []).append(noted)
        if name in self._left_out:
            hidden, extras = tensors_of((args, kwargs))[0][1], self._extras[type(block)]
            return (
                _placeholder(hidden) if extras is None else (_placeholder(hidden), *[None] * extras)
            )
        output = forward(*args, **kwargs)
        first, *rest = output if isinstance(output, tuple) else [output]
        if (
            any(x is not None for x in rest)
            or first.shape != tensors_of((args, kwargs))[0][1].shape
        ):
            raise SharedStateError(f"{name} hands on more than the residual stream")
        self._extras[type(block)] = len(rest) if isinstance(output, tuple) else None
        return output

    def _noted(self, value: Any) -> object:
        if _is_plain(value):
            return value
        if self._cache is None or self._cache[0] is not value:
            if not _is_cache(value):
                raise SharedStateError(f"the blocks share a {type(value).__name__}")
            self._cache = value, _Cache(copy.deepcopy(value), list(map(_blank, value.layers)))
            for layer in (block_of(name)[1] or 0 for name in self._left_out):
                value.layers[layer] = _blank(value.layers[layer])
        return self._cache[1]

    def explained(self, error: AttributeError) -> Exception:
        layers = self._cache[0].layers if self._cache else ()
        read = (n for n in self._left_out if layers and layers[block_of(n)[1]] is error.obj)
        return next(map(_LayerReadError, read), error)


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(()).expand(like.shape)
