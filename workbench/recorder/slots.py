"""Name the tensors inside a module's arguments or result, and swap them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from workbench.base.text import dtype_name
from workbench.trace.schema import ITEM_BYTES, PRIMARY

Tree = TypeVar("Tree")
Visit = Callable[[str, torch.Tensor], torch.Tensor]


def map_tensors(value: Tree, visit: Visit) -> Tree:
    """Rebuild `value` with `visit(slot, tensor)` in place of each tensor.

    The first tensor is slot "0", whether it was passed by position or by name. The others go by
    their index or keyword, with dots for nesting. What did not change keeps its identity.
    """
    return _walk(value, "", visit, [])


def _walk(item: object, path: str, visit: Visit, seen: list[str]) -> Any:
    if isinstance(item, torch.Tensor):
        seen.append(path if seen else PRIMARY)
        return visit(seen[-1], item)
    if not isinstance(item, (tuple, list, dict)):
        return item
    pairs = list(item.items() if isinstance(item, dict) else enumerate(item))
    new = [_walk(child, f"{path}.{key}".lstrip("."), visit, seen) for key, child in pairs]
    if all(after is before for after, (_, before) in zip(new, pairs)):
        return item
    if isinstance(item, dict):
        rebuilt = copy.copy(item)
        for (key, _), after in zip(pairs, new):
            rebuilt[key] = after
        return rebuilt
    return type(item)(*new) if hasattr(item, "_fields") else type(item)(new)


def map_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], visit: Visit
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):  # most calls
        return (visit(PRIMARY, args[0]),), kwargs
    merged = map_tensors({**dict(enumerate(args)), **kwargs}, visit)
    return tuple(merged[i] for i in range(len(args))), {name: merged[name] for name in kwargs}


def is_activation(slot: str, tensor: torch.Tensor) -> bool:
    """Whether to record a tensor.

    Masks and the `[batch, head, query, key]` tensors passed beside the hidden state are left out:
    they grow with the square of the prompt, and each attention backend has its own.
    """
    return (
        not isinstance(tensor, torch.nn.Parameter)
        and dtype_name(tensor.dtype) in ITEM_BYTES
        and tensor.numel() > 0
        and (slot == PRIMARY or (tensor.ndim < 4 and "mask" not in slot))
    )
