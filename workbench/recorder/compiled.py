"""Watch compiled code without changing it.

No hook fires inside a compiled graph, and one that is traced into it changes what is fused. But the
graph still hands each matmul to torch's dispatcher, where a weight's address names its linear. What
lies between two matmuls cannot be seen, and is judged as one span.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.trace.schema import ROOT, block_of, is_within

# Gets a linear, its input and its output, each `[rows, features]`. The output is None where the
# compiler has folded something else into it.
OnMatmul = Callable[[nn.Module, torch.Tensor, torch.Tensor | None], None]


@dataclass(frozen=True)
class Watched:
    """A linear as one rank holds it."""

    inputs: int
    outputs: int
    bias: torch.Tensor | None  # that belongs in this rank's output


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return [x for x in held if isinstance(x, torch.Tensor) and x.numel()]


def _address(value: object) -> int | None:
    """None for a wrapper, such as a DTensor, which has no memory of its own."""
    is_plain = isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__")
    return value.data_ptr() if is_plain else None  # type: ignore[attr-defined]


class Matmuls(TorchDispatchMode):
    """Tells `seen` of each operation that is one of these linears, whichever kernel it is."""

    supports_higher_order_operators = True

    def __init__(self, linears: Mapping[nn.Module, Watched], seen: OnMatmul) -> None:
        super().__init__()
        self._linears, self._seen = linears, seen
        self._own = {linear: {*map(_address, _own_tensors(linear))} for linear in linears}
        self._holders: dict[int | None, nn.Module | None] = {None: None}
        for linear in linears:
            weight = _address(max(_own_tensors(linear), key=torch.numel, default=None))
            self._holders[weight] = None if weight in self._holders else linear

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would step aside, and run the model's Python."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        linear = next(filter(None, (self._holders.get(_address(x)) for x in args)), None)
        if linear is not None and hasattr(func, "_schema") and not _is_capturing():
            self._describe(linear, func, args, kwargs or {}, result)
        return result

    def _describe(self, linear: nn.Module, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        sizes, given, written = self._linears[linear], list[object](), [result]
        for argument, value in zip(func._schema.arguments, args):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            (written if is_written else given).append(value)
        foreign = [x for x in _floats(given) if _address(x) not in self._own[linear]]
        is_addmm = func.overloadpacket is torch.ops.aten.addmm
        x = args[1] if is_addmm else foreign[0] if len(foreign) == 1 else None
        y = next(iter(_floats(written)), None)
        if x is None or y is None or _address(x) in self._own[linear] or x.element_size() < 2:
            return
        if (x.shape[-1], y.shape[-1], x.shape[:-1]) != (sizes.inputs, sizes.outputs, y.shape[:-1]):
            return
        x, y = x.flatten(0, -2), y.flatten(0, -2)
        if len(foreign) > 1 or {kwargs.get("alpha", 1), kwargs.get("beta", 1)} != {1}:
            return self._seen(linear, x, None)  # the residual is added in the same call
        if sizes.bias is not None and _address(sizes.bias) not in map(_address, args):
            y = y + sizes.bias  # the compiler left it for the next kernel
        self._seen(linear, x, y)


def _floats(values: list[Any]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim]


def _is_capturing() -> bool:
    """While a CUDA graph is captured, no kernel runs."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Spans:
    """Names the module that answers for each linear's input, where no hook has shown the caller.

    That is the smallest one that holds this linear and an earlier one, as an MLP does for its last.
    An input that comes from the residual stream is the block's.
    """

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}
        self._block: list[tuple[str, torch.Tensor]] = []  # the inputs so far

    def owner(self, name: str, value: torch.Tensor) -> str:
        """It is settled in the first step, since comparing values waits for the device."""
        if name not in self._owners:
            self._owners[name] = self._find(name, value.nan_to_num())
        return self._owners[name]

    def _find(self, name: str, value: torch.Tensor) -> str:
        stack, layer = block_of(name)
        if layer is None:
            return ROOT
        earlier = [one for one in self._block if block_of(one[0]) == (stack, layer)]
        self._block = [*earlier, (name, value)]
        for other, its in earlier:
            if its.dtype == value.dtype and torch.equal(its, value):
                return self._owners[other]
        owner = name.rpartition(".")[0]
        while block_of(owner)[1] == layer and owner != f"{stack}.{layer}":
            if any(is_within(other, owner) for other, _ in earlier):
                break
            owner = owner.rpartition(".")[0]
        return owner
