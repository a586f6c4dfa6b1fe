"""Repair chosen modules of a loaded model, and put everything back afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from workbench.base.errors import UsageError, suggest
from workbench.recorder.modules import uncompiled
from workbench.recorder.slots import map_arguments, map_tensors


def find_modules(model: nn.Module, names: Iterable[str]) -> dict[str, nn.Module]:
    """The named modules, less those that lie inside another of them."""
    modules, wanted = {uncompiled(n): m for n, m in model.named_modules()}, list(names)
    for name in wanted:
        if name not in modules:
            raise UsageError(f"The model has no module {name!r}. {suggest(name, modules)}")
    return {n: modules[n] for n in wanted if not any(n.startswith(f"{o}.") for o in wanted)}


def keep_in_fp32(model: nn.Module, names: Iterable[str]) -> ExitStack:
    """Make the named modules compute in float32, from now on or inside a `with` block.

    A module's result goes back to the dtype that came in. The output head's stays in float32,
    since rounding the logits is a fault of its own.
    """
    undo = ExitStack()
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    for module in find_modules(model, names).values():
        _cast_around(module, undo, cast_back=module is not head)
        for part in module.modules():
            # New parameters, not new data: a tied embedding must keep its dtype.
            for name, weight in list(part._parameters.items()):
                if weight is not None and weight.is_floating_point():
                    undo.callback(part._parameters.__setitem__, name, weight)
                    part._parameters[name] = nn.Parameter(weight.detach().float(), False)
    return undo


def _cast_around(module: nn.Module, undo: ExitStack, cast_back: bool) -> None:
    own = next((p.dtype for p in module.parameters()), torch.float32)
    outer: list[torch.dtype] = []

    def widen(slot: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        outer.append(tensor.dtype)
        return tensor.float()

    def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
        outer.clear()
        return map_arguments(args, kwargs, widen)

    def after(_: nn.Module, args: object, output: object) -> Any:
        dtype = outer[0] if outer else own
        return map_tensors(output, lambda _, t: t.to(dtype) if t.is_floating_point() else t)

    undo.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
    if cast_back:
        undo.callback(module.register_forward_hook(after).remove)


@contextmanager
def replaced(model: nn.Module, names: Iterable[str], reference: nn.Module) -> Iterator[None]:
    """Run with the reference's modules in place of the named ones."""
    with ExitStack() as undo:
        for name, module in find_modules(model, names).items():
            parent_name, _, child = name.rpartition(".")
            children = model.get_submodule(parent_name)._modules
            undo.callback(children.__setitem__, child, module)
            children[child] = reference.get_submodule(name)
        yield
