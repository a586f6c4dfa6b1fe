"""Make the reference's attention take its queries a tile at a time.

Neither the scores nor the mask of a long prompt are then ever whole, so memory is linear in its
tokens. The model's own attention function still does the arithmetic, with its soft cap and sinks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.checkpoint.deferred import Deferred

LONGEST_WHOLE = 256  # queries. Up to this many, attention runs as the model's code has it.
_SCORES = 2**22  # elements in a tile on a CPU, and 16 times as many on a GPU
_FEWEST_QUERIES = 32
Attend = Callable[..., tuple[torch.Tensor, object]]
# Given a call's number of queries, which of them to compute: `[queries]` on the host, or all.
Wanted = Callable[[int], torch.Tensor | None]

_wanted: ContextVar[Wanted | None] = ContextVar("wanted", default=None)


class _Mask(Deferred):
    """`[batch, 1, queries, keys]`."""

    rows: Callable[[int, int], torch.Tensor]


def _mask(make: Callable[..., torch.Tensor | None], **given: Any) -> torch.Tensor | None:
    if _wanted.get() is None or given["q_length"] <= LONGEST_WHOLE:
        return make(**given)

    def rows(start: int, stop: int) -> Any:
        part = {"q_length": stop - start, "q_offset": given["q_offset"] + start}
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return make(**given | part | always)

    first, length = rows(0, 1), given["q_length"]
    mask = _Mask.of((*first.shape[:2], length, first.shape[3]), first, partial(rows, 0, length))
    mask.rows = rows
    return mask


def mask_rows(mask: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return mask.rows(start, stop) if isinstance(mask, _Mask) else mask[..., start:stop, :]


def mask_like(mask: torch.Tensor, rows: Callable[[int, int], torch.Tensor]) -> torch.Tensor:
    """Another mask of that shape. It too is made a tile at a time if that one is."""
    if not isinstance(mask, _Mask):
        return rows(0, mask.shape[-2])
    other = _Mask.of(mask.shape, rows(0, 1), partial(rows, 0, mask.shape[-2]))
    other.rows = rows
    return other


def _attend(
    attend: Attend,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *rest: Any,
    **named: Any,
) -> tuple[torch.Tensor, object]:
    """From `[batch, heads, tokens, size]` to `[batch, queries, heads, size]`."""
    choose, (batch, heads, length) = _wanted.get(), query.shape[:3]
    wanted = choose(length) if choose else None
    mask = rest[0] if rest else named.get("attention_mask")
    is_long = choose is not None and length > LONGEST_WHOLE and len(rest) < 2
    is_skipped = wanted is not None and not bool(wanted.any())
    # With no mask, a function may take the call for causal, and count positions from its start.
    if not (is_skipped or (is_long and _has_row_for_each(mask, length))):
        return attend(module, query, key, value, *rest, **named)
    output = query.new_zeros(batch, length, heads, value.shape[-1])
    named.pop("attention_mask", None)
    biases = {name: x for name, x in named.items() if _has_row_for_each(x, length)}
    budget = _SCORES * (1 if query.device.type == "cpu" else 16)
    # A fused kernel, which takes a boolean mask, keeps no scores. It has no form in float64.
    is_fused = mask is not None and mask.dtype == torch.bool and query.dtype != torch.float64
    size = max(_FEWEST_QUERIES, budget // (batch * (1 if is_fused else heads) * key.shape[2]))
    for start in () if is_skipped else range(0, length, size):
        stop = min(start + size, length)
        some: Any = slice(None) if wanted is None else wanted[start:stop].nonzero()[:, 0]
        if wanted is not None and not len(some):
            continue
        some = some if wanted is None else some.to(query.device)
        assert mask is not None
        tile = mask_rows(mask, start, stop)[..., some, :]
        keys = slice(None) if biases else _visible(tile, key.shape[2])
        tile_of = {name: x[..., start:stop, :][..., some, :] for name, x in biases.items()}
        parts = (query[:, :, start:stop][:, :, some], key[:, :, keys], value[:, :, keys])
        computed = attend(module, *parts, tile[..., keys], **named | tile_of)[0]
        output[:, start:stop][:, some] = computed.to(output.dtype)
    return output, None


def _has_row_for_each(value: object, queries: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 2 and value.shape[-2] == queries


def _visible(mask: torch.Tensor, keys: int) -> slice:
    """The range of keys that some query of a tile may see. The rest would get no weight."""
    most = mask.flatten(0, -2).amax(0)
    seen = (most if most.dtype == torch.bool else most > torch.finfo(most.dtype).min).nonzero()
    return (
        slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) and len(most) == keys else slice(keys)
    )


class _Patch:
    """transformers looks both functions up in tables that the whole process shares. They are
    changed only while a reference runs, and act as before in any other thread.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

        with self._lock:
            self._users += 1
            if self._users == 1:
                find = functions.get_interface

                def tiled(*args: Any, **kwargs: Any) -> Attend:
                    found = find(*args, **kwargs)
                    return found if _wanted.get() is None else partial(_attend, found)

                deferred = {name: partial(_mask, masks[name]) for name in ("eager", "sdpa")}
                self._undo.enter_context(patch.dict(vars(functions), get_interface=tiled))
                self._undo.enter_context(patch.dict(masks._local_mapping, deferred))

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_PATCH = _Patch()


@contextmanager
def tiled_attention(wanted: Wanted = lambda queries: None) -> Iterator[None]:
    """Queries that are not `wanted` get zeros."""
    token = _wanted.set(wanted)
    try:
        with _PATCH:
            yield
    finally:
        _wanted.reset(token)
