"""Where the stock model is not the user's model, the user's own module is the reference."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from workbench.checkpoint.skeleton import empty_copy
from workbench.checkpoint.wrapped import wraps
from workbench.formats.registry import is_quantised
from workbench.recorder.modules import hookable
from workbench.trace.schema import ROOT, is_within


def own_modules(
    stock: nn.Module, live: nn.Module, is_stock_elsewhere: Callable[[str, nn.Module], bool]
) -> list[str]:
    """The outermost modules of `live` that are of another class than the stock model's.

    Where the other side has the stock module, that stays the reference, and either may be wrong.
    """
    names: list[str] = []
    ours = hookable(live)
    for name, module in hookable(stock).items():
        own = ours.get(name)
        if name == ROOT or own is None or type(own) is type(module) or wraps(own):
            continue
        taken = any(is_within(name, outer) for outer in names)
        if not (taken or is_stock_elsewhere(name, module) or any(map(is_quantised, own.modules()))):
            names.append(name)
    return names


def graft(stock: nn.Module, live: nn.Module, names: list[str]) -> nn.Module:
    """Put empty copies of these modules in the stock model. They follow its attention backend."""
    ours = hookable(live)
    for name in names:
        parent, _, child = name.rpartition(".")
        copy = empty_copy(ours[name], {id(live.config): stock.config})
        stock.get_submodule(parent).add_module(child, copy)
    return stock
