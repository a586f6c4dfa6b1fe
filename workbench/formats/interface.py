"""What the rest of the workbench asks of a weight format. Torch alone: the recorder imports it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

ALL = slice(None)


class Tensors(Protocol):
    """A checkpoint's stored tensors."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor: ...


class Tile(Protocol):
    """Some output channels of one quantised linear."""

    def weight(self) -> torch.Tensor:
        """`[outputs, inputs]` in float32."""
        ...

    def steps(self) -> torch.Tensor:
        """In the same shape: the distance between the values that each element could take."""
        ...

    def misreadings(self) -> Iterator[tuple[str, Tile]]:
        """The known ways to misread it, each in words and as the tile that results."""
        ...


class Layout(Protocol):
    """A checkpoint's quantisation settings."""

    @property
    def readable(self) -> bool: ...

    @property
    def format(self) -> str: ...

    def grid(self, module: str) -> object:
        """Equal for two checkpoints that round this module to the same set of values."""
        ...

    def read(self, tensors: Tensors, prefix: str, outputs: slice = ALL) -> Tile: ...


class Format(Protocol):
    """The names that a format's file defines."""

    PARTS: tuple[str, ...]  # a quantised linear's tensors; the first stands in for `weight`

    def holds(self, module: nn.Module) -> bool:
        """Whether this live module keeps its weight in the format."""
        ...

    def stored_settings(self, folder: Path) -> dict[str, object]:
        """A checkpoint's quantisation settings, from wherever the format's tools put them."""
        ...

    def scheme_of(self, settings: Mapping[str, object] | None) -> Layout | None:
        """None unless the settings declare this format."""
        ...
