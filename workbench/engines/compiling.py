"""A torch model under torch.compile: whether it is, whether it can be recorded so, and how to take
parts of it out.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.base.errors import UsageError, suggest
from workbench.checkpoint.experts import is_moe
from workbench.checkpoint.outputs import output_of
from workbench.checkpoint.wrapped import wraps
from workbench.config.settings import COMPILED
from workbench.engines.interventions import find_modules
from workbench.formats.registry import is_quantised
from workbench.recorder.compiled import Watched
from workbench.recorder.modules import beside_the_text, is_library_code

_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit")


def is_compiled(model: nn.Module) -> bool:
    """As a whole, by region, or in one `forward`."""
    return any(
        "_orig_mod" in module._modules
        or vars(module).get("_compiled_call_impl") is not None
        or _is_compiled_function(module.forward)
        for module in model.modules()
    )


def _is_compiled_function(function: object) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not is_disabled


def compiled_by(backend: str, model: nn.Module) -> Any:
    known = torch.compiler.list_backends(exclude_tags=())
    if backend not in (*known, COMPILED):
        raise UsageError(f"torch.compile has no back end {backend!r}. {suggest(backend, known)}")
    return torch.compile(model) if backend == COMPILED else torch.compile(model, backend=backend)


def _stance(name: str) -> AbstractContextManager[object]:
    able = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance(name) if able else nullcontext()


def without_a_limit() -> AbstractContextManager[object]:
    """torch keeps a few graphs for one function, and from then on runs it as plain Python. A fault
    of the compiler would then seem to be gone.
    """
    from torch._dynamo import config

    names = (name for name in _LIMITS if hasattr(config, name))
    return config.patch(dict.fromkeys(names, sys.maxsize))


def eager() -> AbstractContextManager[object]:
    """Compiled parts run as plain Python inside this, so that their hooks fire."""
    return _stance("force_eager")


def as_already_compiled() -> AbstractContextManager[object]:
    """Graphs that exist are used, and none is made: hooks would be traced into it."""
    return _stance("eager_on_recompile")


def why_not_recorded_compiled(model: nn.Module) -> str | None:
    """Between two matmuls there must be nothing that the reference could not redo by itself."""
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if output_of(model) != "tokens" or has_encoder or beside_the_text(model):
        return "only a text decoder is recorded compiled"
    if is_moe(model):
        return "the experts' routes cannot be seen in compiled code"
    if any(is_quantised(module) or wraps(module) for module in model.modules()):
        return "quantised and adapted linears cannot be seen in compiled code"
    return None


def plain_linears(model: nn.Module) -> dict[nn.Module, Watched]:
    """Those that are one matmul and no more."""
    found = {}
    for module in model.modules():
        is_stock = is_library_code(module) and "forward" not in vars(module)
        if not is_stock or module._forward_hooks or module._forward_pre_hooks:
            continue
        linear: Any = module
        if type(module).forward is nn.Linear.forward:
            found[module] = Watched(linear.in_features, linear.out_features, linear.bias)
        elif type(module).__name__ == "Conv1D":
            found[module] = Watched(len(linear.weight), linear.nf, linear.bias)
    return found


@contextmanager
def uncompiled(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """For now, the graph breaks at these modules, and they run as plain Python.

    torch would go on using the graphs that it has, so they are dropped before and after.
    """
    with ExitStack() as undo:
        if modules := find_modules(model, names).values():
            torch.compiler.reset()
            undo.callback(torch.compiler.reset)
        for module in modules:
            forward = getattr(module.forward, "_torchdynamo_orig_callable", module.forward)
            is_unbound = forward is not module.forward and hasattr(module.forward, "__self__")
            forward = forward.__get__(module) if is_unbound else forward
            undo.enter_context(patch.object(module, "forward", torch.compiler.disable(forward)))
        yield
