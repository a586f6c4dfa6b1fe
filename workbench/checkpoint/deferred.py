"""A tensor that is made only if something computes with it.

It stands for what would be too large to hold: a long prompt's logits or its attention mask, or all
the experts of an MoE layer. Code that knows this asks for a part, and other code gets the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

Kind = TypeVar("Kind", bound="Deferred")
_FACTS = {"shape", "dtype", "device", "ndim", "_version", "numel", "size", "dim", "__len__"}
_FACTS |= {"is_floating_point", "element_size"}


class Deferred(torch.Tensor):
    _read: Callable[[], torch.Tensor]
    pinned_as: object = None

    @classmethod
    def of(
        cls: type[Kind], shape: Sequence[int], like: torch.Tensor, read: Callable[[], torch.Tensor]
    ) -> Kind:
        """`like` gives the dtype and the device."""
        deferred = like.new_zeros(()).expand(shape).as_subclass(cls)
        deferred._read = cache(read)
        return deferred

    def load(self) -> torch.Tensor:
        self.pinned_as = None  # the values may be written to from now on
        return self._read()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in _FACTS:
            args, kwargs = _loaded(args), {key: _loaded(x) for key, x in (kwargs or {}).items()}
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _loaded(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_loaded, value))
    return value.load() if isinstance(value, Deferred) else value
