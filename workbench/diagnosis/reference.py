"""The sound model that a side is judged against: A's architecture, and A's weights."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.analysis.findings import SideName
from workbench.analysis.question import quantisation
from workbench.analysis.tolerances import compute_dtype, roundoff, unit_roundoff
from workbench.base.text import strict_json
from workbench.checkpoint.gptq import scheme_of
from workbench.checkpoint.lazy import LazyModel, tiles
from workbench.checkpoint.locate import checkpoint_digest, folder_at_hand
from workbench.checkpoint.skeleton import empty_copy, empty_model, load_config
from workbench.checkpoint.weights import (
    ALL,
    CheckpointWeights,
    LiveWeights,
    Weights,
    stored_tensors,
)
from workbench.runner.sides import Side
from workbench.trace.reader import Trace


class NoReferenceError(Exception):
    """There is nothing to replay on. The message says why."""


def checkpoint_of(side: Side, trace: Trace) -> Path | None:
    """The checkpoint that this trace came from, if it is on this machine and has not changed."""
    model = trace.manifest.model
    for name in (side.config.model, side.model_name, model.name):
        for revision in (model.revision, None):
            folder = folder_at_hand(name, revision)
            named_for_it = model.checkpoint_digest is None and name == side.config.model
            if folder and (named_for_it or checkpoint_digest(folder) == model.checkpoint_digest):
                return folder
    return None


def same_up_to_storage(
    x: Weights, y: Weights, name: str, shape: tuple[int, ...], via: set[torch.dtype]
) -> bool:
    """Whether one weight is the other, cast to its dtype, or to one of `via` and back."""
    for rows in tiles(shape):
        one, two = x.read(name, rows), y.read(name, rows)
        two = two.to(one.device)
        if one.shape != two.shape:
            return False
        casts = [(p, dtype, q) for p, q in ((one, two), (two, one)) for dtype in (q.dtype, *via)]
        is_cast = any(torch.equal(p.to(dtype).to(q.dtype), q) for p, dtype, q in casts)
        if not (is_cast or _are_siblings(one, two)):
            return False
    return True


def _are_siblings(one: torch.Tensor, two: torch.Tensor) -> bool:
    """Whether a float16 and a bfloat16 weight can be roundings of the same wider one."""
    if {one.dtype, two.dtype} != {torch.float16, torch.bfloat16}:
        return False
    rounding = unit_roundoff("float16") + unit_roundoff("bfloat16")
    return torch.allclose(one.float(), two.float(), rtol=1.01 * rounding, atol=2**-24)


class _Chosen:
    """Weights drawn from several sources, with the choice made once for each name."""

    def __init__(self, choose: Callable[[str], Weights | None]) -> None:
        self.source = cache(choose)

    def has(self, name: str) -> bool:
        return self.source(name) is not None

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        source = self.source(name)
        assert source is not None
        return source.read(name, rows)


class Reference:
    def __init__(
        self, sides: dict[SideName, Side], traces: dict[SideName, Trace], device: torch.device
    ) -> None:
        self.sides, self.traces, self.device = sides, traces, device
        self.folders = {name: checkpoint_of(side, traces[name]) for name, side in sides.items()}
        self._pristine = cache(self._builder())
        self.skeleton = skeleton = self._pristine("eager")
        self.shapes = {name: tuple(t.shape) for name, t in stored_tensors(skeleton).items()}
        self._kept_wide = [
            *(getattr(skeleton, "_keep_in_fp32_modules", None) or ()),
            *(getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ()),
        ]
        opened = {f: CheckpointWeights(f, skeleton) for f in set(self.folders.values()) if f}
        self.files = {name: opened[f] for name, f in self.folders.items() if f}
        self.live = {
            name: LiveWeights(side.module)
            for name, side in sides.items()
            if side.module is not None and not side.is_reference
        }
        self._same: Callable[..., bool] = cache(self._same_weight)
        self.weights = {name: _Chosen(partial(self._choose, name)) for name in sides}

    def _builder(self) -> Callable[[str], nn.Module]:
        from transformers import PreTrainedModel

        first: SideName = next(iter(self.sides))
        for name, side in self.sides.items():
            module, folder = None if side.is_reference else side.module, self.folders[name]
            if module is not None and not isinstance(module, PreTrainedModel):
                return lambda attention: empty_copy(module)
            if module is None and folder is None:
                continue
            config = load_config(folder) if module is None else module.config
            config = _as_recorded(config, self.traces[first])
            model_class = None if module is None else type(module)
            return lambda attention: empty_model(config, attention, model_class)
        names = {str(trace.manifest.model.name) for trace in self.traces.values()} - {"None"}
        if not names:
            raise NoReferenceError("the traces come from a model with no checkpoint")
        raise NoReferenceError(
            f"the weights of {' and '.join(sorted(names))} are not on this machine, or have "
            "changed; name the model to replay on them"
        )

    def own(self, side: SideName, name: str) -> Weights | None:
        """Where this side's own copy of a weight is."""
        sources: list[Any] = [self.live.get(side), self.files.get(side)]
        return next((s for s in sources if s is not None and s.has(name)), None)

    def lent_roundoff(self, side: SideName) -> float:
        """A saved trace with no checkpoint is judged on the other side's live weights. It can then
        be held to no finer a precision than those have.
        """
        other: SideName = "a" if side == "b" else "b"
        borrows = side not in self.live and side not in self.files and other not in self.files
        return roundoff(self.traces[other]) if borrows and other in self.live else 0.0

    def packed(self, side: SideName, name: str) -> CheckpointWeights | None:
        """The checkpoint that holds this side's weight in the GPTQ layout, if one does."""
        files = self.files.get(side)
        return files if files and self.own(side, name) is files and files.is_packed(name) else None

    def is_requantised(self, name: str) -> bool:
        """Whether the sides hold different quantisations of a weight, so that each is its own
        reference. The same codes with other scales or another `g_idx` are a damaged copy.
        """
        a, b = self.packed("a", name), self.packed("b", name)
        if a and b:
            first = slice(0, 32)
            return a is not b and not torch.equal(
                a.packed(name, first).codes, b.packed(name, first).codes
            )
        return bool((a or b) and self.own("a", name) and self.own("b", name))

    def _same_weight(self, x: Weights, y: Weights, name: str) -> bool:
        via = {getattr(torch, compute_dtype(trace)) for trace in self.traces.values()}
        return x is y or same_up_to_storage(x, y, name, self.shapes[name], via)

    def _choose(self, side: SideName, name: str) -> Weights | None:
        """Where the weight that this side is judged on comes from."""
        a, b = self.own("a", name), self.own("b", name)
        if a is None or b is None:
            return a or b
        if self.is_requantised(name) or self._same(a, b, name):
            return self.own(side, name)  # its own rounding of the weight is no fault
        stored = self.files.get("a") or self.files.get("b")
        if a is self.live.get("a") and stored and stored.has(name) and self._same(stored, b, name):
            return b  # the checkpoint sides with B, so it is A that was changed
        return a

    def model(
        self,
        side: SideName,
        dtype: torch.dtype,
        attention: str = "eager",
        device: torch.device | None = None,
        as_loaded: bool = False,
    ) -> LazyModel:
        """A fresh sound model. One that lacks the attention backend uses its own eager code.

        Some models ask for certain weights to stay in float32. They do if the side kept them so,
        or with `as_loaded`.
        """
        try:
            skeleton = self._pristine(attention)
        except ValueError:
            skeleton = self._pristine("eager")
        recorded = self.traces[side].manifest.weights

        def stays_wide(name: str) -> bool:
            declared = any(f".{part}." in f".{name}" for part in self._kept_wide)
            kept = name in recorded and recorded[name].dtype == "float32"
            return declared and (kept or (as_loaded and dtype == torch.float16))

        return LazyModel(
            _fresh(skeleton), self.weights[side], dtype, device or self.device, stays_wide
        )

    def require_readable(self) -> None:
        for side, trace in self.traces.items():
            settings = quantisation(trace)
            if not settings:
                continue
            scheme = scheme_of(settings)
            if scheme is None or not scheme.readable:
                layout = scheme.format if scheme else settings.get("quant_method")
                raise NoReferenceError(f"the workbench cannot dequantise {layout} weights")
            if side not in self.files:
                raise NoReferenceError(f"{side.upper()}'s quantised checkpoint is not at hand")


def _as_recorded(config: Any, trace: Trace) -> Any:
    """The config with the overrides that A ran under, such as `layers=` or a RoPE setting.

    A trace is not trusted, so only plain fields that the config already has are taken from it.
    """
    stored, recorded = config.to_dict(), trace.manifest.model.config
    as_in_a_trace = json.loads(json.dumps(strict_json(stored), default=str))
    changes = {
        key: value
        for key, value in recorded.items()
        if key in stored and as_in_a_trace[key] != value and not key.startswith("_")
        if key not in ("auto_map", "model_type", "quantization_config", "id2label", "label2id")
        if "implementation" not in key and "dtype" not in key and "version" not in key
    }
    return type(config).from_dict({**stored, **changes}) if changes else config


def _fresh(skeleton: nn.Module) -> nn.Module:
    """A copy to fill in. Empty parameters are replaced, never written to, so can be shared."""
    return copy.deepcopy(skeleton, {id(weight): weight for weight in skeleton.parameters()})
