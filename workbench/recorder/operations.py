"""Follow the torch operations inside modules. Slow: it waits for the device at each one."""

from __future__ import annotations

import linecache
import math
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.hooks import RemovableHandle

from workbench.base.text import dtype_name
from workbench.recorder.modules import hookable
from workbench.trace.schema import Operation

_PLUMBING = tuple(str(Path(p).parent) + "/" for p in (torch.__file__, Path(__file__).parent))
_MOST_OPERATIONS = 20_000


def _floats(value: object) -> list[torch.Tensor]:
    leaves = tree_flatten(value)[0]
    return [t for t in leaves if torch.is_tensor(t) and t.is_floating_point() and t.numel()]


def _source_line() -> tuple[str, str]:
    """The innermost frame that is neither torch's nor ours, as a path inside its package."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    file = frame.f_code.co_filename
    short = file.rpartition("-packages/")[2] if "-packages/" in file else Path(file).name
    return f"{short}:{frame.f_lineno}", linecache.getline(file, frame.f_lineno).strip()


def _widened(value: object) -> Any:
    if torch.is_tensor(value) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _is_masking(name: str, args: Any, inputs: list[torch.Tensor], result: torch.Tensor) -> bool:
    """Adding a mask of the dtype's lowest value, or filling with -inf, is meant to give -inf."""
    if any(isinstance(arg, float) and math.isinf(arg) for arg in args):
        return True
    only_minus_inf = not bool((result.isnan() | result.isposinf()).any())
    has_mask = any(bool((t == torch.finfo(t.dtype).min).any()) for t in inputs)
    return only_minus_inf and has_mask and name.startswith(("add", "_to_copy"))


class OperationWatcher(TorchDispatchMode):
    """Lists the operations that run while one of `names`, or a module inside it, is running."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.step = 0
        self.paused = False
        self._model, self._names = model, set(names)
        self._stack: list[str] = []
        self._handles: list[RemovableHandle] = []

    def __enter__(self) -> OperationWatcher:
        for name, module in hookable(self._model).items():
            self._handles += [
                module.register_forward_pre_hook(partial(self._enter, name), prepend=True),
                module.register_forward_hook(self._leave),
            ]
        return self

    def __exit__(self, *exception: object) -> None:
        while self._stack:  # an exception left these modules unfinished
            self._leave()
        for handle in self._handles:
            handle.remove()

    # Every operation is slower under a dispatch mode, so it is on only inside the watched modules.
    def _enter(self, name: str, *_: object) -> None:
        if name in self._names and self._names.isdisjoint(self._stack):
            super().__enter__()
        self._stack.append(name)

    def _leave(self, *_: object) -> None:
        if self._stack.pop() in self._names and self._names.isdisjoint(self._stack):
            super().__exit__(None, None, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        is_ignored = self.paused or func.is_view or "empty" in name or name == "_unsafe_view"
        if is_ignored:
            return func(*args, **kwargs)
        before = (args, kwargs)
        if func._schema.is_mutable:
            before = tree_map(lambda v: v.clone() if torch.is_tensor(v) else v, before)
        result = func(*args, **kwargs)
        outputs = _floats(result)
        if outputs:
            self._note(func, name, before, outputs[0])
        return result

    def _note(self, func: Any, name: str, before: Any, output: torch.Tensor) -> None:
        wide = output if output.element_size() > 1 else output.float()
        nonfinite = int((~wide.isfinite()).sum())
        inputs = _floats(before)
        born = (
            nonfinite > 0
            and bool(inputs)
            and all(bool(t.float().isfinite().all()) for t in inputs)
            and not _is_masking(name, before[0], inputs, wide)
        )
        if not born and len(self.operations) >= _MOST_OPERATIONS:
            return
        source, code = _source_line()
        self.operations.append(
            Operation(
                module=self._stack[-1],
                step=self.step,
                name=name,
                dtype=dtype_name(output.dtype),
                shape=tuple(output.shape),
                max_abs=float(wide.nan_to_num(0.0, 0.0, 0.0).abs().max()),
                nonfinite=nonfinite,
                source=source,
                code=code,
                born=born,
                true_max_abs=_true_magnitude(func, before) if born else None,
            )
        )


def _true_magnitude(func: Any, before: Any) -> float | None:
    args, kwargs = tree_map(_widened, before)
    try:
        value = float(_floats(func(*args, **kwargs))[0].abs().max())
    except RuntimeError:  # a custom kernel with no float64 form
        return None
    return value if math.isfinite(value) else None
