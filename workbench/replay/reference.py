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

from workbench.base.text import strict_json
from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.skeleton import empty_copy, empty_model, load_config
from workbench.checkpoint.weights import (
    CheckpointWeights,
    LiveWeights,
    stored_tensors,
)
from workbench.formats.registry import layout_of
from workbench.metrics.findings import SideName
from workbench.metrics.question import quantisation
from workbench.metrics.tolerances import compute_dtype, roundoff
from workbench.replay.sources import Chosen, Sources
from workbench.runner.sides import Side
from workbench.trace.reader import Trace


class NoReferenceError(Exception):
    """There is nothing to replay on. The message says why."""


def checkpoint_of(side: Side, trace: Trace) -> Path | None:
    """The side's checkpoint, unless it has changed since this trace was made."""
    digest = side.checkpoint and side.checkpoint.digest()
    fits = digest and trace.manifest.model.checkpoint_digest in (None, digest)
    return side.checkpoint.folder if side.checkpoint and fits else None


class Reference:
    def __init__(
        self, sides: dict[SideName, Side], traces: dict[SideName, Trace], device: torch.device
    ) -> None:
        self.sides, self.traces, self.device = sides, traces, device
        self.folders = {name: checkpoint_of(side, traces[name]) for name, side in sides.items()}
        self._pristine = cache(self._builder())
        self.skeleton = skeleton = self._pristine("eager")
        self._kept_wide = [
            *(getattr(skeleton, "_keep_in_fp32_modules", None) or ()),
            *(getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ()),
        ]
        opened = {f: CheckpointWeights(f, skeleton) for f in set(self.folders.values()) if f}
        self.sources = Sources(
            files={name: opened[f] for name, f in self.folders.items() if f},
            live={
                name: LiveWeights(side.module)
                for name, side in sides.items()
                if side.module is not None and not side.is_reference
            },
            shapes={name: tuple(t.shape) for name, t in stored_tensors(skeleton).items()},
            dtypes={getattr(torch, compute_dtype(trace)) for trace in traces.values()},
        )
        self.weights = {name: Chosen(partial(self.sources.choose, name)) for name in sides}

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

    def lent_roundoff(self, side: SideName) -> float:
        """A saved trace with no checkpoint is judged on the other side's live weights. It can then
        be held to no finer a precision than those have.
        """
        other: SideName = "a" if side == "b" else "b"
        live, files = self.sources.live, self.sources.files
        borrows = side not in live and side not in files and other not in files
        return roundoff(self.traces[other]) if borrows and other in live else 0.0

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
            scheme = layout_of(settings)
            if scheme is None or not scheme.readable:
                layout = scheme.format if scheme else settings.get("quant_method")
                raise NoReferenceError(f"the workbench cannot dequantise {layout} weights")
            if side not in self.sources.files:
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
