"""Planted faults that suit any model in vLLM.

Each gives the signature of the weight that it concerns. The transformers module that holds those
values is the culprit, whatever vLLM calls it and whatever the workbench matches it with.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from workbench.trace.schema import block_of

_LAYER, EXPERT, _FACTOR = 1, 1, 1.5


def signature(weight: torch.Tensor) -> list[float]:
    """Its largest values, which no change of layout or of dtype alters."""
    return weight.detach().float().flatten().sort().values[-16:].tolist()


def _from_layer_on(model: Any, wanted: Callable[[Any], bool]) -> Any:
    """The last such module of the first layer that has one, from `_LAYER` on."""
    found = {block_of(name)[1]: module for name, module in model.named_modules() if wanted(module)}
    later = [layer for layer in found if layer is not None and layer >= _LAYER]
    return found[min(later)] if later else None


def scaled_linear(model: Any, undo: ExitStack) -> list[float] | None:
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    def scale(module: Any, args: Any, y: Any) -> None:
        # Only every other feature: a norm that follows would undo a scale on all of them.
        (y[0] if isinstance(y, tuple) else y)[..., ::2] *= _FACTOR

    linear = _from_layer_on(model, lambda m: isinstance(m, RowParallelLinear))
    # vLLM's transformers backend shards only the models that have a plan for it.
    # A router's linears may be fused into one kernel, which calls no hook.
    linear = linear or _from_layer_on(
        model, lambda m: isinstance(m, LinearBase) and "router" not in m.prefix
    )
    undo.callback(linear.register_forward_hook(scale, prepend=True).remove)
    return signature(linear.weight)


def scaled_expert(model: Any, undo: ExitStack) -> list[float] | None:
    """None for a model that has no routed experts."""
    experts = _from_layer_on(model, lambda m: "w2_weight" in m._parameters)
    if experts is None:
        return None
    weight = experts.w2_weight.data
    before = signature(weight)
    undo.callback(weight.copy_, weight.clone())
    weight[EXPERT] *= _FACTOR
    return before


FAULTS = {"faulty": scaled_linear, "expert": scaled_expert}  # by the name of the trace
