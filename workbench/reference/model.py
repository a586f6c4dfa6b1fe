"""The reference that a side is judged against: A's architecture, and A's weights."""

from __future__ import annotations

import copy
from functools import partial
from pathlib import Path

import torch
from torch import nn

from workbench.base.errors import UsageError
from workbench.checkpoint.adapted import updates_for
from workbench.checkpoint.adapter import Update
from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.weights import (
    CheckpointWeights,
    Weights,
    stored_tensors,
    transposed_weights,
)
from workbench.checkpoint.wrapped import WrappedWeights
from workbench.formats.kv_cache import BlockCache, KvCache, stored_scales
from workbench.formats.on_loading import OnLoading
from workbench.formats.registry import layout_of
from workbench.metrics.dtypes import compute_dtype, roundoff
from workbench.metrics.findings import SideName, other_side
from workbench.metrics.question import declared_kv_dtype, may_be_a_merge, quantisation
from workbench.recorder.facts import loaded_from
from workbench.reference.adapters import adapter_of
from workbench.reference.code import code_for
from workbench.reference.errors import NoReferenceError
from workbench.reference.readings import Choice, Fit, declared_readings, fit_readings, fused_parts
from workbench.reference.rounded import Factors, misfit
from workbench.reference.shared_read import SharedRead
from workbench.reference.sources import Chosen, Sources
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.trace.schema import BASE_LAYER, PRIMARY, Sketch


def checkpoint_of(side: Side, trace: Trace) -> Path | None:
    """The side's checkpoint, unless it has changed since this trace was made."""
    digest = side.checkpoint and side.checkpoint.digest()
    fits = digest and trace.manifest.model.checkpoint_digest in (None, digest)
    return side.checkpoint.folder if side.checkpoint and fits else None


class Reference:
    def __init__(
        self,
        sides: dict[SideName, Side],
        traces: dict[SideName, Trace],
        device: torch.device,
        shared: SharedRead | None = None,
    ) -> None:
        self.sides, self.traces, self.device, self.shared = sides, traces, device, shared
        self.folders = {name: checkpoint_of(side, traces[name]) for name, side in sides.items()}
        self.adapters = {name: adapter_of(traces[name], sides.values()) for name in sides}
        self._updates: dict[SideName, dict[str, Update]] = {}
        self._staged: dict[tuple[object, torch.device], Weights] = {}
        self.factors: dict[SideName, dict[str, Factors]] = {}  # `dense_counterpart` keeps them here
        self.sketches: dict[tuple[object, str, str, str], Sketch] = {}  # and `wrong_weights` these
        self._misfits: dict[tuple[SideName, str], str | None] = {}
        self._fits: dict[SideName, dict[str, Fit]] = {}
        self.code = code_for(sides, traces, self.folders)
        self.skeleton = skeleton = self.code.build("eager")
        self._kept_wide = [
            *(getattr(skeleton, "_keep_in_fp32_modules", None) or ()),
            *(getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ()),
        ]
        opened = {f: CheckpointWeights(f, skeleton) for f in set(self.folders.values()) if f}
        self.sources = Sources(
            files={
                name: _as_loaded(opened[f], skeleton, traces[name])
                for name, f in self.folders.items()
                if f
            },
            live={
                name: WrappedWeights(side.module, transposed_weights(skeleton))
                for name, side in sides.items()
                if side.module is not None and not side.is_reference
            },
            shapes={name: tuple(t.shape) for name, t in stored_tensors(skeleton).items()},
            dtypes={getattr(torch, compute_dtype(trace)) for trace in traces.values()},
            buffers={name for name, _ in skeleton.named_buffers()},
            loaded={n for n, s in sides.items() if s.module is not None and loaded_from(s.module)},
        )
        self.sources.apart = self._adapted()
        self.weights = {name: Chosen(partial(self.sources.choose, name)) for name in sides}

    def _adapted(self) -> set[str]:
        """The weights that each side has in a form of its own: see `merges`."""
        names = {n for n in self.sources.shapes for s in self.sides if self.hides_adapter(s, n)}
        for live in self.sources.live.values():
            names |= live.adapted.keys() & self.sources.shapes
        if may_be_a_merge(self.traces["a"], self.traces["b"], bool(self.sources.live)):
            names |= {name for side in self.sides for name in self.updates(side)}
        return names

    def hides_adapter(self, side: SideName, weight: str) -> bool:
        """A saved trace of a live PEFT model shows where its adapter was, and not what it held."""
        trace, inner = self.traces[side], f"{weight.rpartition('.')[0]}.{BASE_LAYER}"
        is_known = side in self.sources.live or trace.manifest.model.adapter_digest
        return inner in trace.modules and not is_known

    def lent_roundoff(self, side: SideName) -> float:
        """A saved trace with no checkpoint is judged on the other side's live weights. It can then
        be held to no finer a precision than those have.
        """
        other = other_side(side)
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
        weights: Weights | None = None,
        exact: bool = False,
        variant: nn.Module | None = None,
        choice: Choice | None = None,
    ) -> LazyModel:
        """A fresh reference model. One that lacks the attention backend uses its own eager code.

        Some models ask for certain weights to stay in float32. They do if the side kept them so,
        or with `as_loaded`. It rounds its inputs where the side's kernels do, unless `exact`.
        A `variant` is an empty model to fill in place of the usual one, and `choice` has readings
        in place of the fitted ones.
        """
        try:
            skeleton = self.code.build(attention)
        except ValueError:
            skeleton = self.code.build("eager")
        recorded = self.traces[side].manifest.weights

        def stays_wide(name: str) -> bool:
            declared = any(f".{part}." in f".{name}" for part in self._kept_wide)
            kept = name in recorded and recorded[name].dtype == "float32"
            return declared and (kept or (as_loaded and dtype == torch.float16))

        device = device or self.device
        weights = weights or self.weights_on(side, device)
        fits = () if exact else self.fits(side).values()
        readings = {name: reading for fit in fits for name, reading in fit.readings.items()}
        if self.traces[side].is_logprobs and not exact:
            packed = partial(self.sources.packed, side)
            readings = declared_readings(self.traces[side], packed, self.skeleton)
        readings |= choice or {}
        updates = self.updates(side)
        model = _fresh(skeleton) if variant is None else variant
        return LazyModel(model, weights, dtype, device, stays_wide, readings, updates)

    def updates(self, side: SideName) -> dict[str, Update]:
        """What the side's adapter adds, by weight."""
        adapter, model = self.adapters[side], self.traces[side].manifest.model
        if adapter is None and model.adapter_digest:
            raise NoReferenceError(
                f"the adapter {model.adapter} is not on this machine, or has changed",
                "Put it there, or name a copy with lora= in the other side.",
            )
        if adapter and side not in self._updates:
            try:
                self._updates[side] = updates_for(adapter, self.skeleton, shortened=True)
            except UsageError as error:  # the reference has the other side's architecture
                raise NoReferenceError(str(error).rstrip("."), "Audit this side.") from None
        return self._updates.get(side, {})

    def fits(self, side: SideName) -> dict[str, Fit]:
        """For each module whose kernel may round its inputs, the way that its trace shows."""
        if side not in self._fits:
            exact = partial(self.model, side, torch.float32, exact=True)
            packed = partial(self.sources.packed, side)
            found = not self.sides[side].is_reference and fit_readings(
                self.traces[side], packed, self.skeleton, exact, self.weights[side]
            )
            self._fits[side] = found or {}
        return self._fits[side]

    def misfit(self, side: SideName, name: str) -> str | None:
        """Why a weight is no plain rounding of the other side's, if it is not."""
        if (side, name) not in self._misfits:
            self._misfits[side, name] = misfit(self.sources, side, name)
        return self._misfits[side, name]

    def kv_cache(self, side: SideName) -> KvCache | None:
        dtype, files = declared_kv_dtype(self.traces[side]), self.sources.files.get(side)
        blocks = BlockCache.recorded(self.traces[side].manifest.effective)
        return KvCache(dtype, stored_scales(files.files) if files else {}) if dtype else blocks

    def weights_on(self, side: SideName, device: torch.device) -> Weights:
        """To a device, a checkpoint's layers go as they are stored, and are dequantised there."""
        if device.type == "cpu":
            return self.weights[side]
        source, files = self.weights[side].source, set(self.sources.files.values())
        for one in files:
            if (one, device) not in self._staged:
                self._staged[one, device] = one.on(device)
        staged = self._staged
        return Chosen(lambda name: staged.get((source(name), device), source(name)))

    def require_readable(self) -> None:
        for side, trace in self.traces.items():
            self.updates(side)
            settings = quantisation(trace)
            if not settings:
                continue
            scheme = layout_of(settings)
            if scheme is None or not scheme.readable:
                layout = scheme.format if scheme else settings.get("quant_method")
                raise NoReferenceError(
                    f"the workbench cannot dequantise {layout} weights",
                    "Only output quality, divergence, inf and NaN were measured. For more, "
                    "compare a dequantised copy of the checkpoint.",
                )
            in_memory = (self.sources.packed(side, name) for name in self.sources.shapes)
            if side not in self.sources.files and not any(in_memory):
                raise NoReferenceError(f"{side.upper()}'s quantised checkpoint is not at hand")


def _as_loaded(files: CheckpointWeights, skeleton: nn.Module, trace: Trace) -> CheckpointWeights:
    """With the weights that the engine quantised as it loaded them."""
    layout = layout_of(quantisation(trace))
    if not (isinstance(layout, OnLoading) and layout.readable):
        return files

    def prefix(module: str) -> str:
        return files.keys[f"{module}.weight"].removesuffix(".weight")

    def pieces(module: str, io: str) -> int:
        record = trace.on_rank((0, module, 0, io, PRIMARY), 0)
        return record.shard.count if record and record.shard else 1

    rounded = [n for n, m in trace.modules.items() if m.kernel and f"{n}.weight" in files.keys]
    parts = fused_parts(trace)
    fused = {prefix(name): [prefix(part) for part in parts[name]] for name in rounded}
    shards = {prefix(name): (pieces(name, "out"), pieces(name, "in")) for name in rounded}
    layout = OnLoading(layout.kind, fused, getattr(torch, compute_dtype(trace)), shards)
    return CheckpointWeights(files.folder, skeleton, layout)


def _fresh(skeleton: nn.Module) -> nn.Module:
    """A copy to fill in. Empty parameters are replaced, never written to, so can be shared."""
    return copy.deepcopy(skeleton, {id(weight): weight for weight in skeleton.parameters()})
