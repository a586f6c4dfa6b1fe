"""Name the tensors inside a module's arguments or result, and swap them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from workbench.trace.schema import ITEM_BYTES, PRIMARY

Tree = TypeVar("Tree")
Visit = Callable[[str, torch.Tensor], torch.Tensor]
_CONTAINERS = (tuple, list, dict)
_WALKED = (torch.Tensor, *_CONTAINERS)
_STORED = frozenset(getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name))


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
    if not isinstance(item, _CONTAINERS):
        return item
    changed = {}
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        if isinstance(child, _WALKED):
            new = _walk(child, f"{path}.{key}" if path else str(key), visit, seen)
            if new is not child:
                changed[key] = new
    if not changed:
        return item
    if isinstance(item, dict):
        rebuilt = copy.copy(item)
        for key, new in changed.items():
            rebuilt[key] = new
        return rebuilt
    items = [changed.get(index, child) for index, child in enumerate(item)]
    return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)


def map_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], visit: Visit
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):  # most calls
        return (visit(PRIMARY, args[0]),), kwargs
    seen: list[str] = []
    return _walk(args, "", visit, seen), _walk(kwargs, "", visit, seen)


def tensors_of(value: object) -> list[tuple[str, torch.Tensor]]:
    """Each tensor with its slot, as `map_tensors` would visit them."""
    if isinstance(value, torch.Tensor):
        return [(PRIMARY, value)]
    found: list[tuple[str, torch.Tensor]] = []

    def note(slot: str, tensor: torch.Tensor) -> torch.Tensor:
        found.append((slot, tensor))
        return tensor

    map_tensors(value, note)
    return found


def argument_tensors(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str, torch.Tensor]]:
    named: dict[object, object] = {**dict(enumerate(args))}
    named.update(kwargs)
    return tensors_of(named)


def is_activation(slot: str, tensor: torch.Tensor) -> bool:
    """Whether to record a tensor.

    Masks and the `[batch, head, query, key]` tensors passed beside the hidden state are left out:
    they grow with the square of the prompt, and each attention backend has its own.
    """
    return (
        (type(tensor) is torch.Tensor or not isinstance(tensor, torch.nn.Parameter))
        and tensor.dtype in _STORED
        and tensor.numel() > 0
        and (slot == PRIMARY or (tensor.ndim < 4 and "mask" not in slot))
    )
