"""Give an empty model its weights on demand, so that it runs without ever holding them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.base.heap import trim_heap
from workbench.checkpoint.adapter import Update
from workbench.checkpoint.experts import ExpertStack, is_experts, takes_routes, with_readings
from workbench.checkpoint.weights import Weights
from workbench.formats.interface import ALL, AS_STORED, Reading

_TILE = 2**22  # elements of a weight that are upcast at once; larger blocks are paged in anew
_DEVICE_TILE = 2**26  # there, each tile costs some thirty launches
_TRIMMED = 2**25  # elements of a weight whose tiles leave gaps in the heap worth giving back
_KEPT_BYTES = 2**20  # smaller weights, such as a norm's, are read once
_FEW_ROWS = 3  # up to here a CPU multiplies float16 as fast as it upcasts the weight


class OnDemand(dict[str, Any]):
    """Stands in for a module's `_parameters`, so that a parent that reaches into it works too.

    Asking for a weight by name reads it. Iterating gives placeholders that take no memory and have
    the right shape, dtype and device, which is all that `model.dtype` and the like look at.
    """

    reads_on_demand = True  # so the recorder does not sketch the placeholders

    def __init__(self, placeholders: dict[str, Any], fetch: Callable[[str], torch.Tensor]) -> None:
        super().__init__(placeholders)
        self._fetch = fetch
        self._kept: dict[str, torch.Tensor] = {}
        self._holding = False

    def __getitem__(self, name: str) -> Any:
        if name in self._kept or self.get(name) is None:
            return self._kept.get(name)
        value = self._fetch(name)
        if self._holding or value.numel() * value.element_size() <= _KEPT_BYTES:
            self._kept[name] = value
        return value

    def hold_while_running(self, module: nn.Module) -> None:
        """Stacked experts ask for their weights once for each expert. Read them once a call."""

        def hold(*_: object) -> None:
            self._holding = True

        def release(*_: object) -> None:
            self._holding, self._kept = False, {}

        module.register_forward_pre_hook(hold)
        module.register_forward_hook(release, always_call=True)


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "Conv1D"


def is_lookup(module: nn.Module) -> bool:
    return type(module).forward is nn.Embedding.forward and module.max_norm is None


def is_tokenwise(module: nn.Module) -> bool:
    """Whether each row of its output depends on its weights and on that row of its inputs alone."""
    return is_linear(module) or takes_routes(module)


def output_width(module: nn.Module) -> int | None:
    """Of a linear or an embedding. None for experts, whose output is as wide as their input."""
    if not (is_linear(module) or is_lookup(module)):
        return None
    return weight_shape(module)[0 if isinstance(module, nn.Linear) else 1]


def weight_shape(module: nn.Module) -> tuple[int, ...]:
    """Without reading the weight."""
    placeholder: Any = module._parameters.get("weight")
    return tuple(placeholder.shape)


def tiles(shape: tuple[int, ...], elements: int = _TILE) -> list[slice]:
    """Slices of a weight's first axis. Multiples of 128 are whole words, and whole FP8 blocks."""
    if len(shape) < 2:
        return [ALL]
    unit = 128 if len(shape) == 2 else 1
    step = max(unit, elements // math.prod(shape[1:]) // unit * unit)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A float16 linear sums its products in float32 and rounds the sum once, on a GPU as on a CPU.
    Most CPUs do that several times faster from operands that are already upcast. Where
    operations are being listed, those casts would pass for the model's own.
    """
    is_slow = x.is_cpu and x.dtype == torch.float16 and x.shape[:-1].numel() > _FEW_ROWS
    if is_slow and not torch._C._len_torch_dispatch_stack():
        wide = None if bias is None else bias.float()
        return nn.functional.linear(x.float(), weight.float(), wide).half()
    return nn.functional.linear(x, weight, bias)


@dataclass(frozen=True)
class _Reader:
    """What a lazy model's modules call. It refers to none of them, so that dropping the model frees
    its source of weights at once, which may be a user's model on a GPU.
    """

    weights: Weights
    dtype: torch.dtype
    device: torch.device
    wide: Callable[[str], bool]
    readings: Mapping[str, Reading]

    def cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.to(self.device)
        wide = self.wide(name) and self.dtype != torch.float64
        return tensor.to(self.device).to(torch.float32 if wide else self.dtype)

    def rows(self, name: str, rows: slice = ALL) -> torch.Tensor:
        return self.cast(name, self.weights.read(name, rows))

    def linear(self, key: str, own: OnDemand, x: torch.Tensor) -> torch.Tensor:
        placeholder: Any = own.get("weight")
        shape, bias, result = tuple(placeholder.shape), own["bias"], None
        if math.prod(shape) >= _TRIMMED:
            trim_heap()
        reading = self.readings.get(key, AS_STORED)
        x = reading.inputs(x) if reading.inputs else x
        for rows in tiles(shape, _TILE if self.device.type == "cpu" else _DEVICE_TILE):
            weight = self.weights.read(key, rows)
            weight = self.cast(key, reading.weights(weight) if reading.weights else weight)
            x = x.to(weight.dtype)
            part = _product(x, weight, None if bias is None else bias[rows])
            if len(weight) == shape[0]:
                return part
            result = part.new_empty((*x.shape[:-1], shape[0])) if result is None else result
            result[..., rows] = part
        assert result is not None
        return result

    def transposed_linear(self, key: str, own: OnDemand, x: torch.Tensor) -> torch.Tensor:
        """GPT-2's Conv1D."""
        weight = self.cast(key, self.weights.read(key)).t()
        rounding = self.readings.get(key, AS_STORED).inputs
        x = rounding(x) if rounding else x
        # 16-bit matmul on a CPU is many times faster this way round.
        weight = weight.contiguous() if weight.element_size() == 2 else weight
        return _product(x.to(weight.dtype), weight, own["bias"])

    def lookup(self, key: str, ids: torch.Tensor) -> torch.Tensor:
        if getattr(self.weights, "is_packed", lambda name: False)(key):  # only what is looked up
            wanted, ids = ids.unique(return_inverse=True)
            table = torch.cat([self.weights.read(key, slice(n, n + 1)) for n in wanted.tolist()])
        else:
            table = self.weights.read(key)
        return self.cast(key, nn.functional.embedding(ids.to(table.device), table))


def _adapted(base: Callable[..., torch.Tensor], update: Update, x: torch.Tensor) -> torch.Tensor:
    """The adapter sees the input as it is, however the base's kernel rounds it."""
    y = base(x)
    return y + update(x.to(y.dtype))


class LazyModel:
    """`model`, computing in `dtype` on `device`, with weights from `weights`.

    Parameters are cast; buffers keep their precision, as they do when transformers loads a model.
    A module whose weights are not to be had gets zeros, and its name goes into `unknown`.
    `readings` says, by weight, where a kernel rounds more than its checkpoint does, and `updates`
    what an adapter adds to its linear.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        dtype: torch.dtype,
        device: torch.device,
        wide: Callable[[str], bool] = lambda name: False,
        readings: Mapping[str, Reading] | None = None,
        updates: Mapping[str, Update] | None = None,
    ) -> None:
        self.updates = updates or {}
        self.model, self.weights, self.dtype, self.device = model, weights, dtype, device
        self._reader = _Reader(weights, dtype, device, wide, readings or {})
        self.mixes_rows: set[str] = set()  # a token's output depends on the rest of the call
        self.unknown: set[str] = set()
        for prefix, module in model.named_modules():
            self._prepare(prefix, module)

    def _prepare(self, prefix: str, module: nn.Module) -> None:
        reader = self._reader

        def full(name: str) -> str:
            return f"{prefix}.{name}".lstrip(".")

        placeholders = {
            name: None if p is None else reader.cast(full(name), torch.zeros(())).expand(p.shape)
            for name, p in module._parameters.items()
        }

        def fetch(name: str) -> Any:
            like: Any = placeholders[name]
            if not reader.weights.has(full(name)):
                return like
            if like.ndim == 3 and like.numel() > _TILE and is_experts(prefix):
                return ExpertStack.reading(like, partial(reader.rows, full(name)))
            return reader.rows(full(name))

        for name, buffer in module._buffers.items():
            if buffer is not None:
                stored = name not in module._non_persistent_buffers_set
                if stored and self.weights.has(full(name)):
                    buffer = self.weights.read(full(name)).to(buffer.dtype)
                module._buffers[name] = buffer.to(self.device)
        if any(
            p is not None and not self.weights.has(full(n)) for n, p in module._parameters.items()
        ):
            self.unknown.add(prefix)
        module._parameters = on_demand = OnDemand(placeholders, fetch)
        if any(p is not None and p.ndim > 2 for p in placeholders.values()):
            on_demand.hold_while_running(module)
        own = ((name, reader.readings.get(full(name), AS_STORED)) for name in placeholders)
        readings = {name: reading for name, reading in own if reading != AS_STORED}
        if any(reading.inputs and reading.inputs.mixes_rows for reading in readings.values()):
            self.mixes_rows.add(prefix)
        if readings and not is_linear(module):
            module.forward = partial(with_readings, module.forward, on_demand, readings)
        if prefix not in self.unknown and is_linear(module):
            module.forward = self._linear(full("weight"), module)
        elif prefix not in self.unknown and is_lookup(module):
            module.forward = partial(reader.lookup, full("weight"))

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """A linear layer, a tile of its weight at a time. `[..., in]` to `[..., out]`."""
        return self._linear(f"{name}.weight", self.model.get_submodule(name))(x)

    def _linear(self, key: str, module: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        reader = self._reader
        compute = reader.linear if isinstance(module, nn.Linear) else reader.transposed_linear
        base = partial(compute, key, module._parameters)
        return partial(_adapted, base, self.updates[key]) if key in self.updates else base
