"""Run an engine's own Triton kernels on a CPU, under Triton's interpreter.

The interpreter holds bfloat16 and FP8 as integers. It multiplies those integers in a dot, and it
truncates in a cast. Here each such operation is done in float32 and rounded once, as on a GPU.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW = {  # by Triton's name: the dtype, and the integers that hold it
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_LIBDEVICE = ("exp", "exp2", "expm1", "log", "log1p", "log2", "rint", "sqrt", "tanh")


def _is_narrow(kind: Any) -> bool:
    return kind.scalar.name in _NARROW


@cache
def _values(name: str) -> np.ndarray[Any, Any]:
    """The float32 that each bit pattern stands for."""
    dtype, bits = _NARROW[name]
    return torch.arange(2 ** (8 * dtype.itemsize)).to(bits).view(dtype).float().numpy()


def _widened(x: Any) -> Any:
    if not _is_narrow(x.dtype):
        return x
    return TensorHandle(_values(x.dtype.scalar.name)[x.data], tl.float32)


def _rounded(values: np.ndarray[Any, Any], kind: Any) -> Any:
    """To the nearest. A cast to FP8 saturates."""
    if not _is_narrow(kind):
        return TensorHandle(values.astype(interpreter._get_np_dtype(kind)), kind.scalar)
    dtype, bits = _NARROW[kind.scalar.name]
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.itemsize == 1:
        wide = wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return TensorHandle(wide.to(dtype).view(bits).numpy(), kind.scalar)


class _Builder(InterpreterBuilder):  # type: ignore[misc]
    def cast_impl(self, x: Any, kind: Any) -> Any:
        return _rounded(_widened(x).data, kind)

    def create_fp_to_fp(self, x: Any, kind: Any, rounding: object) -> Any:
        return self.cast_impl(x, kind)

    def binary_op(self, x: Any, y: Any, operation: Callable[..., Any]) -> Any:
        result = super().binary_op(_widened(x), _widened(y), operation)
        if result.data.dtype == bool:  # it would keep the type of what was compared
            return TensorHandle(result.data, tl.int1)
        return _rounded(result.data, x.dtype) if _is_narrow(x.dtype) else result

    def unary_op(self, x: Any, operation: Callable[..., Any]) -> Any:
        return _rounded(operation(_widened(x).data), x.dtype)

    def create_dot(self, x: Any, y: Any, *more: Any) -> Any:
        return super().create_dot(_widened(x), _widened(y), *more)


class _Index(int):
    """In a compiled kernel a loop's variable is a tensor, and can be cast."""

    def to(self, kind: Any) -> Any:
        return interpreter.interpreter_semantic.to_tensor(int(self)).to(kind)


class _Loops(interpreter.ASTTransformer):  # type: ignore[misc]
    def visit_For(self, loop: ast.For) -> ast.AST:
        self.generic_visit(loop)
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range":
            names = [ast.Name(name, ast.Load()) for name in ("map", _Index.__name__)]
            loop.iter = ast.Call(names[0], [names[1], loop.iter], [])
        return loop


def _launch(
    kernel: Any,
    *args: Any,
    grid: Any,
    run: Any = interpreter.InterpretedFunction.run,
    **kwargs: Any,
) -> Any:
    """A function for the grid gets the caller's own values, as on a GPU."""
    if callable(grid):
        declared = inspect.signature(kernel.fn).parameters
        defaults = {name: parameter.default for name, parameter in declared.items()}
        grid = grid({**defaults, **dict(zip(declared, args)), **kwargs})
    return run(kernel, *args, grid=grid, **kwargs)


def _elementwise(function: Callable[..., Any], x: Any) -> Any:
    return tl.tensor(interpreter.interpreter_builder.unary_op(x.handle, function), x.type)


@cache
def install() -> None:
    """Call it before any kernel is imported, since some keep `tl.exp` under a name of their own."""
    builder = interpreter.interpreter_builder
    builder.__class__ = _Builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It patches the language for each launch and each inner call, which is most of a kernel's time.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda kernel: interpreter._LangPatchScope()
    interpreter.FunctionRewriter.ast_transformer = _Loops()
    interpreter.InterpretedFunction.run = _launch
    interpreter._Index = _Index  # a kernel sees the interpreter's own names
    for name in _LIBDEVICE:  # CUDA's own, which the interpreter leaves empty
        setattr(libdevice, name, partial(_elementwise, getattr(np, name)))
    np.seterr(all="ignore")  # a GPU computes masked lanes too, and says nothing
