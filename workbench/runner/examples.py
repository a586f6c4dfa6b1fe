"""Two modules and their example tensors, as two models that take one pass."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from workbench.base.errors import UsageError, one_line
from workbench.base.text import dtype_name, listing
from workbench.config.prompts import MOST_PROMPTS
from workbench.engines.stepping import input_device
from workbench.engines.torch_model import borrowed
from workbench.recorder.facts import main_dtype
from workbench.recorder.layout import token_axes
from workbench.recorder.modules import hookable
from workbench.recorder.slots import map_tensors, tensors_of
from workbench.trace.rows import token_rows
from workbench.trace.schema import EXAMPLE

Inputs = torch.Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]
_MASK = 8192  # masks are -10,000 or lower, less rounding


class Function(nn.Module):
    """A kernel that is no module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _unmasked(tensor: torch.Tensor) -> torch.Tensor:
    """A finite mask would be all of each row's size, and hide every error beside it."""
    masked = (tensor < -_MASK) & tensor.isfinite()
    is_apart = not bool(((tensor.abs() > _MASK / 8) & ~masked).any())
    return (
        tensor.masked_fill(masked, 0) if is_apart and 10 * masked.sum() > masked.numel() else tensor
    )


def _results(output: object) -> dict[str, torch.Tensor]:
    """All that a call returned, by its place in the result, and in a form that is recorded."""
    found = {}
    for path, leaf in tree_flatten_with_path(output)[0]:
        if leaf is None:
            continue
        if not isinstance(leaf, (torch.Tensor, np.ndarray, np.number, Number)):
            raise UsageError(f"returns a {type(leaf).__name__}, which cannot be compared")
        tensor = torch.as_tensor(leaf)
        tensor = (
            torch.view_as_real(tensor.resolve_conj()).flatten(max(tensor.ndim - 1, 0))
            if tensor.is_complex()
            else tensor
        )
        if tensor.is_floating_point() and tensor.itemsize == 1:
            raise UsageError(f"returns {dtype_name(tensor.dtype)}, which has to be dequantised")
        found[keystr(path)] = _unmasked(tensor) if tensor.is_floating_point() else tensor
    return found


class Example(nn.Module):
    """Whatever the token ids, it calls `module` on a copy of the example, and gives the first
    output as `[batch, tokens, features]`.
    """

    def __init__(self, module: nn.Module, call: Call, like: torch.Tensor) -> None:
        super().__init__()
        self.module, self.call, self.workbench_output = module, call, "example"
        self.like = nn.Parameter(like, False)  # a reference casts and moves it with the weights
        self.order: list[str] = []  # of A's results
        self.workbench_labels = getattr(module, "workbench_labels", ())

    def _call(self) -> Any:
        lead, like = _lead_dtype(self.call), self.like

        def placed(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(like.device, like.dtype if tensor.dtype == lead else None, copy=True)

        args, kwargs = map_tensors(self.call, placed)
        return self.module(*args, **kwargs)

    def results(self) -> dict[str, torch.Tensor]:
        return _results(self._call())

    def _in_order(
        self, module: nn.Module, args: object, output: object
    ) -> tuple[torch.Tensor, ...]:
        """The recorder would take a later output with four axes for attention weights."""
        found = _results(output)
        first, *rest = [found[key] for key in self.order] if self.order else found.values()
        return (first, *(tensor.flatten(2) if tensor.ndim > 3 else tensor for tensor in rest))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        with hookable(self)[EXAMPLE].register_forward_hook(self._in_order, prepend=True):
            first = self._call()[0]
        first = first if first.is_floating_point() else first.float()
        rows = token_rows(first, token_axes(first, tuple(ids.shape)) or ())
        return rows.reshape(*ids.shape, -1)


def _lead_dtype(call: Call) -> torch.dtype | None:
    return next((t.dtype for _, t in tensors_of(call) if t.is_floating_point()), None)


def _call(inputs: Inputs) -> Call:
    call: Call = ((inputs,), {})
    if isinstance(inputs, (tuple, list, Mapping)):
        call = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    if not tensors_of(call):
        raise UsageError(
            "inputs= holds no torch tensor. Give one, a tuple of arguments or a dict of keywords."
        )
    return map_tensors(call, lambda slot, tensor: tensor.detach())


def _module(side: object) -> nn.Module:
    if not callable(side):
        raise UsageError(
            f"With inputs=, a side is a torch module or a function, not a {type(side).__name__}."
        )
    return side if isinstance(side, nn.Module) else Function(side)


def _weights_dtype(module: nn.Module) -> torch.dtype | None:
    return main_dtype(module) if any(p.is_floating_point() for p in module.parameters()) else None


def _first_results(example: Example, title: str) -> dict[str, torch.Tensor]:
    try:
        with borrowed(example), torch.no_grad():
            found = example.results()
    except UsageError as error:
        raise UsageError(f"{title} {error}. Wrap it in a function that returns tensors.") from None
    except Exception as error:
        raise UsageError(f"{title} does not run on these inputs ({one_line(error)}).") from error
    if not (found and all(tensor.numel() for tensor in found.values())):
        raise UsageError(f"{title} returns no tensor. If it works in place, return what it wrote.")
    sizes = {tensor.itemsize for tensor in found.values() if tensor.is_floating_point()}
    if len(sizes) > 1 and min(sizes) < min(example.like.itemsize, 4):
        raise UsageError(
            f"{title} returns one tensor in 16 bits and another in more, and one allowance would "
            "not suit both. Compare them one at a time."
        )
    return found


def _output_shape(a: Example, b: Example) -> torch.Size:
    """Of the first. Results go by their keys, or where they have none by their order."""
    ours, theirs = _first_results(a, "A"), _first_results(b, "B")
    b.order = list(ours) if ours.keys() == theirs.keys() else []
    has_keys = any(re.search("[a-zA-Z]", key) for key in (*ours, *theirs))
    shapes = [
        [(x.shape, x.is_floating_point()) for x in own]
        for own in (ours.values(), [theirs[key] for key in b.order or theirs])
    ]
    if shapes[0] != shapes[1] or (has_keys and not b.order and len(ours) > 1):
        a_gives, b_gives = (
            listing(
                f"{key * has_keys}{list(x.shape)} {dtype_name(x.dtype)}" for key, x in own.items()
            )
            for own in (ours, theirs)
        )
        raise UsageError(f"A returns {a_gives}, and B {b_gives}. Wrap one, so that they match.")
    return shapes[0][0][0]


def on_example(a: object, b: object, inputs: Inputs) -> tuple[Example, Example, list[list[int]]]:
    """The two as models, and token ids that stand for the rows of their output."""
    call, modules = _call(inputs), [_module(a), _module(b)]
    lead, dtypes = _lead_dtype(call), [_weights_dtype(module) for module in modules]
    examples = []
    for module, own in zip(modules, dtypes):
        # Weights in float32 on both sides may be meant for 16-bit inputs, as a norm's often are.
        is_cast = own and (not lead or own.itemsize <= lead.itemsize or len({*dtypes} - {None}) > 1)
        has_tensors = module.state_dict() or list(module.buffers())
        device = input_device(module) if has_tensors else tensors_of(call)[0][1].device
        like = torch.ones(1, dtype=own if is_cast else lead, device=device)
        examples.append(Example(module, call, like))
    batch, tokens = _grid(_output_shape(*examples), call)
    return examples[0], examples[1], [[0] * tokens] * batch


def _grid(shape: torch.Size, call: Call) -> tuple[int, int]:
    """The batch size and the number of tokens that an output of this shape stands for."""
    inputs = [tensor for _, tensor in tensors_of(call)]
    if len(shape) in (1, 2) and _has_a_value_for_each_token(shape, inputs):
        return (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])
    if len(shape) > 2 and shape[0] <= MOST_PROMPTS:
        return shape[0], shape[2 if len(shape) == 4 else 1]
    return 1, shape[0] if len(shape) > 1 else 1


def _has_a_value_for_each_token(shape: torch.Size, inputs: list[torch.Tensor]) -> bool:
    """Whether the last axis holds tokens, as that of logprobs or of losses does, and not features.

    The inputs tell: token ids have the output's shape, and hidden states have one more axis. With
    shifted labels, they have one more token.
    """
    *batch, tokens = shape
    if batch and batch[0] > MOST_PROMPTS:
        return False
    is_alone = batch in ([], [1])
    # A matrix beside a single token's features is a weight, and its rows are no tokens.
    if is_alone and all(
        x.numel() == max(x.shape, default=1) and x.is_floating_point() for x in inputs[:1]
    ):
        return False
    for tensor in inputs:
        is_float = tensor.is_floating_point()
        grid = list(tensor.shape[:-1] if is_float else tensor.shape)
        fits = grid[:-1] == batch or (is_alone and grid[:-1] in ([], [1]))
        # An output as wide as a float input holds features, and integers may be `[tokens, k]`.
        tells = tensor.shape[-1:] != (tokens,) if is_float else is_alone
        if grid and fits and tells and grid[-1] - tokens in (0, 1):
            return True
    return False
