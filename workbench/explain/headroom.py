"""How far each layer's values are from the limits of float16 and of an FP8 cache.

The reference runs in bfloat16 with eager attention. What it holds in bfloat16 is just what a
float16 run would hold in float16, so a norm's float32 squares do not count.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.crosschecks.texts import Text, logits_of
from workbench.formats.kv_cache import KvCache, stored_scales
from workbench.metrics.findings import SideName
from workbench.recorder.modules import hookable
from workbench.reference.model import Reference
from workbench.trace.schema import ROOT, block_of

_FP16, _FP8 = torch.finfo(torch.float16).max, torch.float8_e4m3fn
_MASK = torch.finfo(torch.bfloat16).max / 2


@dataclass(frozen=True)
class Headroom:
    """Of one layer, or with None of what lies outside the layers. A headroom is the limit over the
    largest magnitude, so below 1 something overflows.
    """

    layer: int | None
    fp16: float  # with eager attention, which holds q.k in float16
    max_abs: float
    module: str
    operation: str
    fp16_fused: float  # without the attention scores, which a fused kernel keeps in float32
    fp8_cache: float | None = None  # in e4m3, with the checkpoint's scales or else 1
    fp8_error: float | None = None  # relative: what that cache does to the keys or the values


class _Peaks(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.stack = [ROOT]
        self.largest: dict[tuple[str, str, bool], torch.Tensor] = {}  # they stay on the device
        self._scores_of: str | None = None  # the attention that is between q.k and its values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        if name == "bmm" and self.stack[-1] in self.attentions:
            self._scores_of = None if self._scores_of else self.stack[-1]
        is_value = torch.is_tensor(result) and result.dtype == torch.bfloat16 and result.numel()
        if is_value and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            size = result.abs()
            peak = size.masked_fill(size > _MASK, 0).max()
            key = (self.stack[-1], name, self._scores_of == self.stack[-1])
            self.largest[key] = self.largest.get(key, peak).maximum(peak)
        return result

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        modules = hookable(model)
        self.attentions = {name for name, m in modules.items() if hasattr(m, "is_causal")}
        with ExitStack() as hooks:
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def _enter(self, name: str, *unused: object) -> None:
        self.stack.append(name)

    def _leave(self, *unused: object) -> None:
        self.stack.pop()
        self._scores_of = None


@dataclass(frozen=True)
class _MeasuredCache(KvCache):
    """It stores its values as they are, and notes what FP8 would have done to them."""

    found: dict[int, list[tuple[float, float]]] = field(default_factory=dict)

    def stored(self, values: torch.Tensor, layer: int, of: str) -> torch.Tensor:
        wide = values.float()
        scale = self.scales.get((layer, of), torch.ones(())).to(wide.device).reshape(-1, 1, 1)
        room = torch.finfo(self.dtype).max / (wide / scale).abs().max()
        error = (super().stored(wide, layer, of) - wide).norm() / wide.norm()
        self.found.setdefault(layer, []).append((float(room), float(error.nan_to_num())))
        return values


def headroom(
    reference: Reference, side: SideName, texts: Sequence[Sequence[int]]
) -> list[Headroom]:
    lazy = reference.model(side, torch.bfloat16, "eager", as_loaded=True, exact=True)
    files, peaks = reference.sources.files.get(side), _Peaks()
    cache = _MeasuredCache(_FP8, stored_scales(files.files) if files else {})
    with peaks.on(lazy.model):
        each = [Text(tuple(ids), len(ids)) for ids in texts]
        used = cache if peaks.attentions else None
        for _ in logits_of(lazy.model, lazy.device, each, used, mixes_rows=True):  # no padding
            pass
    by_layer: dict[int | None, list[tuple[float, str, str, bool]]] = {}
    for (module, operation, is_score), peak in peaks.largest.items():
        own = (float(peak.nan_to_num(torch.inf, torch.inf)), module, operation, is_score)
        by_layer.setdefault(block_of(module)[1], []).append(own)
    return [_row(layer, by_layer[layer], cache) for layer in sorted(by_layer, key=_last_if_none)]


def _last_if_none(layer: int | None) -> tuple[bool, int]:
    return layer is None, layer or 0


def _row(
    layer: int | None, peaks: list[tuple[float, str, str, bool]], cache: _MeasuredCache
) -> Headroom:
    size, module, operation, _ = max(peaks, key=lambda peak: peak[0])  # the first that has it
    fused = max(own for own, _, _, is_score in peaks if not is_score)
    stored = cache.found.get(layer, []) if layer is not None else []
    return Headroom(
        layer,
        _FP16 / size if size else torch.inf,
        size,
        module,
        operation,
        _FP16 / fused if fused else torch.inf,
        min((room for room, _ in stored), default=None),
        max((error for _, error in stored), default=None),
    )
