"""The weights of a live model in which an adapter's layers wrap some of the modules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.weights import LiveWeights
from workbench.formats.interface import ALL
from workbench.formats.registry import is_quantised
from workbench.trace.schema import BASE_LAYER

_PROBED_AT_ONCE = 2**24  # elements


def wraps(module: nn.Module) -> bool:
    return any(name in module._modules for name in (BASE_LAYER, "modules_to_save", "token_adapter"))


def _inner(wrapper: Any) -> Any:
    """The module whose place a wrapper has taken."""
    if BASE_LAYER in wrapper._modules:
        return _inner(wrapper.base_layer)
    return wrapper.original_module if wraps(wrapper) else wrapper


def _is_probed(wrapper: nn.Module) -> bool:
    inner = _inner(wrapper)
    return isinstance(inner, (nn.Linear, nn.Embedding)) or type(inner).__name__ == "Conv1D"


def _effective(wrapper: nn.Module) -> dict[str, torch.Tensor]:
    """The weight and bias of one plain layer that computes what the wrapper does, in float32.

    They are found by calling it, so any kind of adapter will do, and any scale.
    """
    inner, modes = _inner(wrapper), {module: module.training for module in wrapper.modules()}
    dense = {n: m for n, m in wrapper.named_modules() if not is_quantised(m)}
    wide = {
        name: weight.detach().float()
        for prefix, module in dense.items()
        for name, weight in module.named_parameters(prefix, recurse=False)
    }

    def call(x: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
        with plain_arithmetic(x.device):
            y: torch.Tensor = torch.func.functional_call(wrapper, weights, x, tie_weights=False)
        return y.float()

    device, is_turned = inner.weight.device, not isinstance(inner, (nn.Linear, nn.Embedding))
    try:
        wrapper.eval()
        if isinstance(inner, nn.Embedding):
            ids = torch.arange(inner.num_embeddings, device=device)
            scale = getattr(inner, "embed_scale", 1)  # its class applies this again
            return {"weight": call(ids, wide) / scale}
        width = inner.weight.shape[0] if is_turned else inner.in_features
        zero = torch.zeros(1, width, device=device)
        # A large bias would round the weights away.
        bare = {n: torch.zeros_like(w) if n.endswith(".bias") else w for n, w in wide.items()}
        bias, level = call(zero, wide)[0], call(zero, bare)
        size, inputs = max(1, _PROBED_AT_ONCE // len(bias)), torch.arange(width)
        units = ((some[:, None] == inputs).to(zero) for some in inputs.split(size))
        weight = torch.cat([call(rows, bare) - level for rows in units])
        return {"weight": weight if is_turned else weight.T.contiguous(), "bias": bias}
    finally:
        for module, training in modes.items():
            module.training = training


class WrappedWeights(LiveWeights):
    """Under the names of the plain model, and as a merge would give them."""

    def __init__(self, model: nn.Module, transposed: Iterable[str] = ()) -> None:
        super().__init__(model, transposed=transposed)
        self.adapted: dict[str, nn.Module] = {}  # by weight
        self._last: tuple[nn.Module | None, dict[str, torch.Tensor]] = (None, {})
        for name, module in model.named_modules():
            if wraps(module) and BASE_LAYER not in name.split(".") and _is_probed(module):
                parts = [
                    p for p in ("weight", "bias") if getattr(_inner(module), p, None) is not None
                ]
                self.adapted |= {f"{name}.{part}": module for part in parts}

    def has(self, name: str) -> bool:
        return name in self.adapted or super().has(name)

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        if name not in self.adapted:
            return super().read(name, rows)
        if self._last[0] is not self.adapted[name]:  # a weight is read a tile at a time
            self._last = (self.adapted[name], _effective(self.adapted[name]))
        return self._last[1][name.rpartition(".")[2]][rows]

    def base(self, name: str) -> torch.Tensor | None:
        """An adapted weight without its adapter. None if it is quantised."""
        inner = _inner(self.adapted[name])
        return None if is_quantised(inner) else getattr(inner, name.rpartition(".")[2]).detach()
