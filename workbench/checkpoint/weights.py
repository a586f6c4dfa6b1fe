"""Sources of weights, under the names that the transformers model gives them."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from workbench.checkpoint.assembly import Assembler
from workbench.checkpoint.dequantised import Dequantised
from workbench.checkpoint.files import TensorFiles, TensorsInMemory
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.checkpoint.staging import HeldFiles, StagedFiles
from workbench.formats.interface import ALL, Layout, Reading, Tile
from workbench.formats.registry import is_quantised, live_tensors, stored_layout


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        """Rows of a weight, in the dtype that it is kept in. Never write to the result."""
        ...


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """What a checkpoint of this model would hold: its parameters and persistent buffers."""
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


class QuantisedWeights:
    """What can be asked of those weights of a source that are quantised."""

    transposed: set[str]  # the reference holds them as `[inputs, outputs]`

    def _pieces(self, name: str) -> tuple[Dequantised | None, list[str]]:
        """Where a weight is, and the keys that it is made from."""
        raise NotImplementedError

    def _quantised(self, name: str) -> tuple[Dequantised, list[str]]:
        view, keys = self._pieces(name)
        assert view is not None
        return view, [key for key in keys if key in view.stored]

    def is_packed(self, name: str) -> bool:
        """Whether this weight is stored in a quantised layout that we can read."""
        view, keys = self._pieces(name)
        return view is not None and any(key in view.stored for key in keys)

    def packed(self, name: str, outputs: slice = ALL) -> Tile:
        """Of a weight that is made of several, the first."""
        view, keys = self._quantised(name)
        return view.tile(keys[0], outputs)

    def grid(self, name: str) -> object:
        """What a weight is rounded to."""
        view, keys = self._quantised(name)
        return frozenset(map(view.grid, keys))

    def readings(self, name: str, fused: Sequence[str] = ()) -> list[Reading]:
        """`fused` names the weights that the engine runs as one with this."""
        view, keys = self._quantised(name)
        beside = [key for other in fused for key in self._pieces(other)[1]]
        return view.readings(keys[0], [*keys, *beside])

    def stored_bytes(self, name: str) -> int:
        return sum(map(self._quantised(name)[0].stored_bytes, self._pieces(name)[1]))

    def steps(self, name: str, rows: slice = ALL) -> torch.Tensor:
        """As `read`: each element's distance to the next value that it could take."""
        raise NotImplementedError


class LiveWeights(QuantisedWeights):
    """A quantised module that cannot be read has no weights here: its checkpoint has them."""

    def __init__(
        self,
        model: nn.Module,
        without: frozenset[str] = frozenset(),
        transposed: Iterable[str] = (),
    ) -> None:
        self.transposed, self._views, unread = set(transposed), {}, []
        for name, module in model.named_modules():
            name, found = name.replace("._orig_mod", ""), live_tensors(module)
            if found is not None:
                tensors = TensorsInMemory({name + part: t for part, t in found[1].items()})
                self._views[f"{name}.weight"] = Dequantised(tensors, found[0])
            if is_quantised(module):
                unread.append(f"{name}.weight" if found else f"{name}.")
        # torch.compile's wrapper is no part of a name.
        tensors_by_name = {n.replace("._orig_mod", ""): t for n, t in stored_tensors(model).items()}
        packed = tuple(unread)
        self._tensors = {
            name: tensor
            for name, tensor in tensors_by_name.items()
            if not (tensor.is_meta or name in without or name.startswith(packed))
        }

    def _pieces(self, name: str) -> tuple[Dequantised | None, list[str]]:
        return self._views.get(name), [name]

    def has(self, name: str) -> bool:
        return name in self._tensors or self.is_packed(name)

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        if name in self._views:
            return self._turned(name, rows, False)
        tensor = self._tensors[name].detach()
        return tensor if rows == ALL else tensor[rows]

    def steps(self, name: str, rows: slice = ALL) -> torch.Tensor:
        return self._turned(name, rows, True)

    def _turned(self, name: str, rows: slice, steps: bool) -> torch.Tensor:
        view = self._views[name]
        return (
            view.read(name, ALL, steps).T[rows]
            if name in self.transposed
            else view.read(name, rows, steps)
        )


def conversions(skeleton: nn.Module) -> tuple[list[Any], list[Any]]:
    """transformers' own rules for this model: those that rename, and those that assemble."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(skeleton)
    assembling = [rule for rule in rules if getattr(rule, "operations", None)]
    return [rule for rule in rules if rule not in assembling], assembling


def transposed_weights(skeleton: nn.Module) -> set[str]:
    """Those of GPT-2's Conv1D, which every format stores as it would a linear's."""
    return {f"{n}.weight" for n, m in skeleton.named_modules() if type(m).__name__ == "Conv1D"}


class CheckpointWeights(QuantisedWeights):
    """Reads straight from the files. A checkpoint with no safetensors is loaded whole instead.

    `layout` is in place of the one that the checkpoint declares.
    """

    def __init__(self, folder: Path, skeleton: nn.Module, layout: Layout | None = None) -> None:
        self.folder, self.files = folder, TensorFiles(folder)
        self._config, self.layout = skeleton.config, layout or stored_layout(folder)
        self._class: Any = type(skeleton)
        self.view = Dequantised(HeldFiles(self.files), self.layout)
        self.transposed = transposed_weights(skeleton)
        self.shapes = {name: tuple(t.shape) for name, t in stored_tensors(skeleton).items()}
        renamings, assembling = conversions(skeleton)
        self._assembled = [pattern for rule in assembling for pattern in rule.target_patterns]
        self._assembler = Assembler(self.view.entries, skeleton, assembling)
        prefix = f"{getattr(skeleton, 'base_model_prefix', '')}."
        self.keys: dict[str, str] = {}  # from the model's name to the file's
        for key in {**self.files.entries, **self.view.entries}:
            name = key
            for rule in renamings:
                name = rule.rename_source_key(name)[0]
            if key in self.view.entries and not (self.layout and key.endswith("scale")):
                self._assembler.offer(key, name)
            for spelling in (prefix + name, name.removeprefix(prefix), key):
                self.keys.setdefault(spelling, key)
            self.keys[name] = key
        ties = getattr(skeleton, "all_tied_weights_keys", None) or {}
        for one, other in [*[pair[::-1] for pair in ties.items()], *ties.items()]:
            if other in self.keys:
                self.keys.setdefault(one, self.keys[other])

    def on(self, device: torch.device) -> Weights:
        """The same weights, with those of the layers read onto a device."""
        staged, taken = copy.copy(self), self._assembler.taken
        dense = taken - set(self.view.stored)  # quantised pieces are dequantised there
        staged._assembler = copy.copy(self._assembler)  # each device's thread keeps its own
        staged.view = self.view.through(StagedFiles(self.files, device, dense))
        return staged if self.files.entries else self

    def unread(self) -> list[str]:
        """The stored tensors that make no weight of the model."""
        used = {self.keys[name] for name in self.shapes if name in self.keys}
        used |= self._assembler.taken
        parts = {part for key in used for part in self.view.parts.get(key, ())}
        return sorted(set(self.files.entries) - used - parts)

    def made_from(self, name: str) -> list[str]:
        """The keys of the stored tensors that make a weight."""
        return self._pieces(name)[1]

    def part(self, name: str) -> int:
        """Where several weights are cut from one stored tensor, this one's place in it."""
        return self._assembler.part(name)

    def is_assembled(self, name: str) -> bool:
        return any(re.search(p, name) for p in self._assembled)

    @cached_property
    def _loaded(self) -> LiveWeights:
        with quiet_transformers(), torch.random.fork_rng([]):
            model, report = self._class.from_pretrained(
                self.folder,
                config=type(self._config).from_dict(self._config.to_dict()),  # type: ignore[union-attr, operator]
                dtype=torch.float32,
                output_loading_info=True,
            )
        return LiveWeights(model, frozenset(report["missing_keys"]))

    def _pieces(self, name: str) -> tuple[Dequantised | None, list[str]]:
        own = [self.keys[name]] if name in self.keys else []
        return self.view if self.view.stored else None, self._assembler.pieces(name) or own

    def has(self, name: str) -> bool:
        if not self.files.entries:
            return self.layout is None and self._loaded.has(name)
        shape, key = self._assembler.shape(name), self.keys.get(name)
        if shape is None and key in self.view.entries and key not in self._assembler.taken:
            shape = self.view.entries[str(key)].shape
            shape = shape[::-1] if name in self.transposed and key in self.view.stored else shape
        return shape is not None and shape == self.shapes.get(name)

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        if not self.files.entries:
            return self._loaded.read(name, rows)
        return self._values(name, rows, self.view.read)

    def steps(self, name: str, rows: slice = ALL) -> torch.Tensor:
        return self._values(name, rows, partial(self.view.read, steps=True))

    def _values(self, name: str, rows: slice, read: Callable[..., torch.Tensor]) -> torch.Tensor:
        if self._assembler.shape(name) is not None:
            return self._assembler.read(name, rows, read)
        if name in self.transposed and self.is_packed(name):
            return read(self.keys[name]).T[rows]
        return read(self.keys[name], rows)
