"""An MoE's experts: how to know them, read them one at a time, and round their inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.checkpoint.deferred import Deferred
from workbench.formats.interface import ALL, Reading

_PRODUCTS = ("linear", "matmul", "__matmul__", "bmm", "mm")


def is_experts(name: str) -> bool:
    """Whether this module of a transformers model holds the routed experts of an MoE layer."""
    return name.rpartition(".")[2].endswith("experts")


def is_moe(module: nn.Module) -> bool:
    """Whether a model, or a part of one, sends tokens to experts."""
    return any(is_experts(name) for name, _ in module.named_modules())


def takes_routes(module: nn.Module) -> bool:
    """Whether these are stacked experts that take tokens, expert ids and weights, row by row."""
    if not any(weight.ndim == 3 for weight in module.parameters(recurse=False)):
        return False
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return len(names) == 3 and "ind" in names[1] and "weight" in names[2]


def stacked(experts: range, one: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Unlike `torch.stack`, it holds only one expert beside the result."""
    if len(experts) == 1:
        return one(experts[0])[None]
    whole = None
    for place, expert in enumerate(experts):
        weight = one(expert)
        whole = weight.new_empty((len(experts), *weight.shape)) if whole is None else whole
        whole[place] = weight
    assert whole is not None
    return whole


class ExpertStack(Deferred):
    """`[experts, ...]`, of which only the expert in use is in memory."""

    some: Callable[[slice], torch.Tensor]
    held: dict[int, torch.Tensor] | None = None  # the latest expert, inside `holding`

    @classmethod
    def reading(cls, like: torch.Tensor, some: Callable[[slice], torch.Tensor]) -> ExpertStack:
        stack = cls.of(like.shape, like, partial(some, ALL))
        stack.some = some
        return stack

    def expert(self, index: int) -> torch.Tensor:
        if self.held and index in self.held:
            return self.held[index]
        weight = self.some(slice(index, index + 1))[0]
        _base(weight).part_of = self  # type: ignore[attr-defined]
        if self.held is not None:
            self.held = {index: weight}
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[0], cls):
            index = args[1]
            if isinstance(index, int) or (torch.is_tensor(index) and index.ndim == 0):
                return args[0].expert(int(index))
        if func is torch.bmm and isinstance(args[1], cls):
            return stacked(range(len(args[1])), lambda n: args[0][n] @ args[1].expert(n))
        return super().__torch_function__(func, types, args, kwargs)


@contextmanager
def holding(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Inside, an expert that runs several times in a row is read once."""
    stacks = [weight for weight in weights if isinstance(weight, ExpertStack)]
    try:
        for stack in stacks:
            stack.held = {}
        yield
    finally:
        for stack in stacks:
            stack.held = None


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if isinstance(tensor, Deferred) or tensor._base is None else tensor._base


class _AsRead(TorchFunctionMode):
    def __init__(self, readings: list[tuple[torch.Tensor, Reading]]) -> None:
        super().__init__()
        self._readings = readings

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _PRODUCTS and len(args) > 1:
            x, weight, base = args[0], args[1], _base(args[1])
            for stack, reading in self._readings:
                if getattr(base, "part_of", base) is stack:
                    if reading.weights and weight.ndim == 2:
                        weight = reading.weights(weight)
                    args = (reading.inputs(x) if reading.inputs else x, weight, *args[2:])
        return func(*args, **kwargs or {})


def with_readings(
    forward: Callable[..., Any],
    weights: Mapping[str, torch.Tensor],
    readings: Mapping[str, Reading],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run experts as a kernel does that quantises its inputs, or rounds its weights again.
    `weights` must give the same tensors for as long as the call lasts.
    """
    with _AsRead([(_base(weights[name]), readings[name]) for name in readings]):
        return forward(*args, **kwargs)
