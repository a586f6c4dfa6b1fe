"""Read a step out of the arguments that somebody else's code passes to a model."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from workbench.recorder.ledger import Ledger
from workbench.trace.schema import Rows

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_DEEPEST_CACHE = 4  # levels of containers above a cache's first tensor


class UnreadableCallError(Exception):
    """This call cannot be put in a trace. The message says what it was."""


def token_ids(arguments: dict[str, Any], name: str = "input_ids") -> torch.Tensor:
    """The argument of this name, or else the first one."""
    ids = arguments.get(name, next(iter(arguments.values()), None) if name == "input_ids" else None)
    if not (
        isinstance(ids, torch.Tensor)
        and ids.dtype in (torch.int32, torch.int64)
        and ids.ndim in (1, 2)
        and ids.numel()
    ):
        raise UnreadableCallError("calls without token ids")
    return ids


def _cache_in(values: Any) -> Any:
    return next((values[n] for n in CACHE_NAMES if n in values and values[n] is not None), None)


def _first_tensor(value: Any, depth: int = _DEEPEST_CACHE) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value if value.ndim > 2 and value.numel() else None
    value = getattr(value, "__dict__", value)
    children = value.values() if isinstance(value, dict) else value
    if not (depth and isinstance(value, (dict, list, tuple))):
        return None
    found = (_first_tensor(child, depth - 1) for child in children)
    return next((tensor for tensor in found if tensor is not None), None)


def _is_empty(cache: Any) -> bool:
    try:
        return int(cache.get_seq_length()) == 0
    except (AttributeError, ValueError, TypeError):  # it has no length, as a recurrent state
        first = _first_tensor(cache)
        return first is None or not bool(first.any())


def _real(ids: torch.Tensor, mask: object, positions: object = None) -> list[list[bool]]:
    """Which tokens are not padding."""
    width = ids.shape[1]
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[1] >= width:
        return mask[:, -width:].bool().expand_as(ids).tolist()
    if isinstance(positions, torch.Tensor) and positions.shape == ids.shape:
        # The mask is already prepared for a kernel; left padding still shows in the positions.
        return (
            torch.arange(width, device=positions.device) >= width - 1 - positions[:, -1:]
        ).tolist()
    return torch.ones_like(ids, dtype=torch.bool).tolist()


class Calls:
    """Follows batches from call to call. A batch goes on while its cache is passed back as is."""

    def __init__(self, seq2seq: bool) -> None:
        self.ledger, self.batch, self._seq2seq = Ledger(), -1, seq2seq
        self._prompts: list[int] = []
        self._cache_mark: weakref.ref[torch.Tensor] | None = None

    def streams(self, arguments: dict[str, Any]) -> dict[str, Rows]:
        ids = token_ids(arguments, "decoder_input_ids" if self._seq2seq else "input_ids")
        if ids.ndim == 1 or "positions" in arguments:
            return {"decoder": self._flat(ids.flatten(), arguments)}
        mask = arguments.get("decoder_attention_mask" if self._seq2seq else "attention_mask")
        real = _real(ids, mask, arguments.get("position_ids"))
        streams = {}
        if not self.continues(arguments):
            if not self.starts(arguments):
                self._cache_mark = None
                raise UnreadableCallError(
                    "calls on a KV cache that was filled or changed elsewhere, as in beam search"
                )
            source = token_ids(arguments) if self._seq2seq else None
            self._prompts, self.batch = self.ledger.open(len(ids)), self.batch + 1
            if source is not None:
                flags = _real(source, arguments.get("attention_mask"))
                streams["encoder"] = self.ledger.encoder(self._prompts, source.tolist(), flags)
        return {**streams, "decoder": self.ledger.grid(self._prompts, ids.tolist(), real)}

    def _flat(self, ids: torch.Tensor, arguments: dict[str, Any]) -> Rows:
        positions = arguments.get("positions", arguments.get("position_ids"))
        positions = torch.arange(len(ids)) if positions is None else torch.as_tensor(positions)
        if positions.numel() != len(ids):
            raise UnreadableCallError("calls with several positions for a token")
        rows = self.ledger.flat(ids.tolist(), positions.flatten().tolist())
        if rows is None:
            raise UnreadableCallError("calls that hold no token of a recorded prompt")
        self.batch = max(self.batch, 0)
        return rows

    def starts(self, arguments: dict[str, Any]) -> bool:
        cache, places = _cache_in(arguments), arguments.get("cache_position")
        if cache is not None and isinstance(places, torch.Tensor):  # older releases say where
            return int(places[0]) == 0
        return cache is None or _is_empty(cache)

    def continues(self, arguments: dict[str, Any]) -> bool:
        mark = self._cache_mark() if self._cache_mark else None
        unchanged = mark is not None and _first_tensor(_cache_in(arguments)) is mark
        return unchanged and not self.starts(arguments)

    def returned(self, arguments: dict[str, Any], output: object) -> None:
        cache = _cache_in(output) if isinstance(output, dict) else None
        if isinstance(output, tuple):
            cache = next((x for x in output if not isinstance(x, torch.Tensor)), None)
        first = _first_tensor(_cache_in(arguments) if cache is None else cache)
        self._cache_mark = None if first is None else weakref.ref(first)
