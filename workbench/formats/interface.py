"""What the rest of the workbench asks of a weight format. Torch alone: the recorder imports it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from workbench.formats.inputs import InputRounding

ALL = slice(None)
FLOATS = ("F16", "BF16", "F32")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    shape: Shape
    dtype: str  # as safetensors spells it: F16, I32
    file: Path | None = None


class Tensors(Protocol):
    """A checkpoint's stored tensors, or a live module's."""

    @property
    def entries(self) -> Mapping[str, Entry]: ...

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class Stored:
    """One quantised weight among the tensors."""

    prefix: str  # of its tensors' names
    outputs: int
    inputs: int
    experts: int = 0  # this many at once, as one dense `[experts, inputs, outputs]`

    @property
    def key(self) -> str:
        """The name that it would have if it were dense."""
        return self.prefix if self.experts else f"{self.prefix}.weight"

    @property
    def shape(self) -> Shape:
        if self.experts:
            return (self.experts, self.inputs, self.outputs)
        return (self.outputs, self.inputs)


@dataclass(frozen=True)
class Part:
    """What one tensor of a quantised weight may look like. No shapes: any."""

    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    optional: bool = False
    is_scale: bool = False

    def fits(self, entry: Entry | None) -> bool:
        if entry is None:
            return self.optional
        return entry.dtype in self.dtypes and (entry.shape in self.shapes or not self.shapes)


def one_scale(optional: bool = False) -> Part:
    return Part(((), (1,), (1, 1)), FLOATS, optional, is_scale=True)


@dataclass(frozen=True)
class Reading:
    """One valid way for a kernel to compute with a weight. Which it takes depends on the GPU."""

    inputs: InputRounding | None = None
    weights: Callable[[torch.Tensor], torch.Tensor] | None = None  # a second rounding, on loading
    by_batch: bool = False  # a batch of another size may take any other reading

    def __str__(self) -> str:
        again = f", and {self.weights}" if self.weights else ""
        return f"{self.inputs or 'inputs not rounded'}{again}"


AS_STORED = Reading()


class Tile(Protocol):
    """Some output channels of one quantised linear."""

    def weight(self) -> torch.Tensor:
        """`[outputs, inputs]` in float32."""
        ...

    def steps(self) -> torch.Tensor:
        """In the same shape: the distance between the values that each element could take."""
        ...

    def misreadings(self, neighbours: Mapping[str, Tile]) -> Iterator[Misreading]:
        """The known ways to misread it. `neighbours` has a tile of each linear beside it."""
        ...


Misreading = tuple[str, str, Tile]  # its name, its words, and the tile that results


class Layout(Protocol):
    """A checkpoint's quantisation settings."""

    @property
    def format(self) -> str:
        """Its name, for people."""
        ...

    @property
    def readable(self) -> bool: ...

    @property
    def rounds_inputs(self) -> bool:
        """Whether a kernel may quantise its inputs too."""
        ...

    @property
    def package(self) -> str | None:
        """What must be installed for transformers to load it; None if transformers cannot."""
        ...

    def grid(self, module: str) -> object:
        """Equal for two checkpoints that round this module to the same set of values."""
        ...

    def find(self, tensors: Tensors) -> Iterator[Stored]:
        """The weights that are stored quantised, whatever the settings say of them."""
        ...

    def parts(self, tensors: Tensors, stored: Stored) -> dict[str, Part] | None:
        """By what each adds to the prefix. None: the settings leave this weight dense."""
        ...

    def read(self, tensors: Tensors, stored: Stored, outputs: slice = ALL) -> Tile:
        """Stacked experts' outputs are counted through, one expert after the other."""
        ...

    def readings(self, tensors: Tensors, stored: Stored, fused: Sequence[Stored]) -> list[Reading]:
        """Those beside `AS_STORED`, the declared one first. `fused` has all the weights that the
        engine runs as one with this.
        """
        ...


class Format(Protocol):
    """The names that a format's file defines."""

    PARTS: tuple[str, ...]  # what the names of a quantised weight's tensors add to its prefix

    def scheme_of(self, settings: Mapping[str, object]) -> Layout | None:
        """None unless the settings declare this format."""
        ...

    def kernel(self, module: nn.Module) -> str | None:
        """None unless this live module keeps its weight in the format. A kernel that computes in
        a dtype of its own ends in `(in DTYPE)`.
        """
        ...

    # A format may also define:
    # - `own_settings(folder)`, those that its tools keep outside config.json, in `SETTINGS_FILES`;
    # - `live(module)`, a layout with the module's tensors by part, where it is quantised in memory.


def suffixed(tensors: Tensors, suffix: str, axes: int = 2) -> Iterator[tuple[str, Entry]]:
    """The prefixes of the tensors whose names end so."""
    for key, entry in tensors.entries.items():
        if key.endswith(suffix) and len(entry.shape) == axes:
            yield key.removesuffix(suffix), entry
