"""Ask a model's own code what its tensors mean, by running it on made-up values, and with
no weight of a block's linears read.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import torch
from torch import nn

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import LazyModel, is_linear, output_width
from workbench.engines.stepping import Stepper, prefill_rows
from workbench.metrics.align import row_width
from workbench.metrics.findings import SideName
from workbench.metrics.heads import Probe
from workbench.recorder.slots import map_tensors
from workbench.reference.model import Reference
from workbench.trace.schema import PRIMARY, Step, block_of

_CPU = torch.device("cpu")
_TOKENS = 2  # with one, its query and key would change nothing
_MOST_BLOCKS = 1024


class _SeenEnoughError(Exception):
    """Ends a run once the value of interest has passed."""


def _zeros(width: int, x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros((*x.shape[:-1], width))


def _weightless(reference: Reference, side: SideName) -> LazyModel:
    lazy = reference.model(side, torch.float32, device=_CPU)
    for name, module in lazy.model.named_modules():
        if is_linear(module) and block_of(name)[1] is not None:
            module.forward = partial(_zeros, output_width(module) or 0)
    return lazy


def _run(lazy: LazyModel, rows: int, tokens: int) -> torch.Tensor:
    grid = prefill_rows(range(rows), [[0] * tokens] * rows, 0, True)
    encodes = getattr(getattr(lazy.model, "config", None), "is_encoder_decoder", False)
    streams = dict.fromkeys(["decoder", "encoder"] if encodes else ["decoder"], grid)
    with plain_arithmetic(_CPU):
        return Stepper(lazy.model, _CPU)(Step(0, 0, streams))


def head_probe(reference: Reference | None, side: SideName) -> Probe | None:
    """Families order a fused projection's channels in several ways, and no name tells which. So
    each block of its output is changed in turn, to see which heads of the attention move.
    """
    if reference is None:
        return None
    trace = reference.traces[side]

    @cache
    def blocks(fused: str, last: str, size: int) -> tuple[tuple[int, ...], ...] | None:
        with suppress(Exception):  # a module that the reference lacks has no known order
            count = row_width(trace.sites[fused][0]) // size
            moved = _moved(_weightless(reference, side), fused, last, count, size)
            if bool(moved.any(1).all()) and bool(moved.any(0).all()):
                return tuple(tuple(own.nonzero()[:, 0].tolist()) for own in moved.T)
        return None

    def probe(fused: str, last: str, size: int) -> tuple[tuple[int, ...], ...] | None:
        """The first layer with such a module answers for all."""
        stack, layer = block_of(fused)
        for earlier in range(layer or 0):
            siblings = [
                n.replace(f"{stack}.{layer}.", f"{stack}.{earlier}.", 1) for n in (fused, last)
            ]
            if all(sibling in trace.sites for sibling in siblings):
                return blocks(siblings[0], siblings[1], size)
        return blocks(fused, last, size)

    return probe


def _moved(lazy: LazyModel, fused: str, last: str, count: int, size: int) -> torch.Tensor:
    """`[blocks, heads]`."""
    projection, seen = lazy.model.get_submodule(fused), []
    assert 0 < count <= _MOST_BLOCKS
    noise = torch.Generator().manual_seed(0)
    usual, other = (torch.randn(_TOKENS, count, size, generator=noise) / size for _ in range(2))
    values = usual.repeat(count + 1, 1, 1, 1)
    for block in range(count):
        values[block + 1, :, block] = other[:, block]

    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.reshape(count + 1, _TOKENS, -1, size))
        raise _SeenEnoughError

    projection.forward = lambda x: values.reshape(*x.shape[:-1], -1)
    lazy.model.get_submodule(last).forward = note
    with suppress(_SeenEnoughError):
        _run(lazy, count + 1, _TOKENS)
    gaps = (seen[0][1:] - seen[0][:1]).abs().amax((1, 3))
    return gaps > gaps.amax(1, keepdim=True) / 2**10


def unembedding(
    reference: Reference, side: SideName, stack: str
) -> Callable[[torch.Tensor], torch.Tensor]:
    """All that follows the last block of `stack`, from `[rows, width]` to logits: the final norm,
    the head, and any scale or cap.
    """
    lazy, given = _weightless(reference, side), list[torch.Tensor]()
    blocks = lazy.model.get_submodule(stack)
    blocks._modules = dict([next(iter(blocks._modules.items()))])

    def swap(slot: str, tensor: torch.Tensor) -> torch.Tensor:
        return given.pop().reshape(tensor.shape) if slot == PRIMARY else tensor

    def after(module: nn.Module, args: object, output: object) -> object:
        return map_tensors(output, swap)

    next(blocks.children()).register_forward_hook(after)

    def logits(rows: torch.Tensor) -> torch.Tensor:
        given[:] = [rows.float()]
        return _run(lazy, len(rows), 1)[:, 0]

    return logits
