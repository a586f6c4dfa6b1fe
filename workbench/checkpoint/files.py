"""The tensors in a checkpoint's safetensors files, read one slice at a time."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from workbench.base.errors import one_line
from workbench.checkpoint.locate import weight_files


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: F16, I32


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self.unreadable: dict[str, str] = {}
        for path in weight_files(folder):
            if path.suffix != ".safetensors":
                continue
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        part = file.get_slice(name)
                        self.entries[name] = Entry(path, tuple(part.get_shape()), part.get_dtype())
            except (OSError, SafetensorError) as error:
                self.unreadable[path.name] = one_line(error)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor:
        # Opened anew each time: pages of a mapping that stays open count as our memory.
        with safe_open(self.entries[name].file, "pt") as file:
            tensor = file.get_tensor(name) if index is None else file.get_slice(name)[index]
        return tensor
