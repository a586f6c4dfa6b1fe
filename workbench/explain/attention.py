"""The usual slips in a hand-written attention. Each is made in the reference, and tested."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from workbench.explain.cases import computed_rows, expected_calls
from workbench.explain.patterns import Case, Explanation
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.replay import Replay
from workbench.trace.schema import Record

_ROTATE = "apply_rotary_pos_emb"  # in transformers, takes q, k, cos and sin
_INTERLEAVED = (
    "Interleaved RoPE reproduces it: it rotates neighbouring channels together, where these "
    "weights need half-split pairs, i with i + d/2"
)
_HALF_SPLIT = (
    "Half-split RoPE reproduces it: it rotates channel i with i + d/2, where the weights are laid "
    "out for interleaved pairs, of neighbouring channels"
)


def _paired(
    pairs: tuple[int, int], rotate: Any, q: Any, k: Any, cos: Any, *rest: Any, **more: Any
) -> Any:
    """The same order in q and in k changes no score, only which channels are rotated together."""
    width = min(cos.shape[-1], q.shape[-1])
    order = torch.arange(q.shape[-1], device=q.device)
    order[:width] = order[:width].view(pairs).T.flatten()
    return rotate(q[..., order], k[..., order], cos, *rest, **more)


def _rotating(change: Callable[..., Any], module: Any) -> None:
    """Only this module's code sees the change."""
    forward = inspect.unwrap(type(module).forward)
    names = {**forward.__globals__, _ROTATE: partial(change, forward.__globals__[_ROTATE])}
    own = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(own, module)


def _slips(module: Any) -> Iterator[tuple[Callable[[Any], None], str]]:
    if _ROTATE in inspect.unwrap(type(module).forward).__code__.co_names:
        yield partial(_rotating, partial(_paired, (-1, 2))), _INTERLEAVED
        yield partial(_rotating, partial(_paired, (2, -1))), _HALF_SPLIT
        yield (
            partial(_rotating, lambda _, q, k, *__, **___: (q, k)),
            "Leaving RoPE out reproduces it",
        )
    if isinstance(getattr(module, "scaling", None), float):
        yield lambda own: setattr(own, "scaling", 1.0), "Scores that are not scaled reproduce it"


def attention_slip(
    replay: Replay, errors: ModuleErrors, chosen: list[tuple[Record, torch.Tensor]], case: Case
) -> Explanation | None:
    name = errors.module
    for make, sentence in _slips(replay.reference.skeleton.get_submodule(name)):
        lazy = replay.reference.model(replay.side, torch.float32)
        with suppress(RuntimeError, TypeError):  # this family rotates in another way
            make(lazy.model.get_submodule(name))
            if case.fits(computed_rows(chosen, expected_calls(replay, errors, lazy))):
                return Explanation("arithmetic", sentence)
    return None
