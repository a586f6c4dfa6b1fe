"""The tensors in a checkpoint's safetensors or GGUF files, read one slice at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from workbench.base.errors import one_line
from workbench.base.files import stamp
from workbench.base.text import dtype_name
from workbench.checkpoint.gguf.view import is_view, tensors_in
from workbench.checkpoint.locate import weight_files
from workbench.formats.interface import Entry, Tensors
from workbench.trace.schema import SAFETENSORS_DTYPES

# To open a file takes longer than to read a small weight. But the pages of a mapping that stays
# open count as our memory, so it is opened anew after this much.
_MAPPED_BYTES = 2**26
# A norm or a scale that is kept would keep its mapping open, so such tensors are copied.
_COPIED = 2**18  # elements


@dataclass
class _Handle:
    key: object
    file: Any
    read: int = 0  # bytes


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._gguf = tensors_in(folder) if is_view(folder) else None
        self.entries: dict[str, Entry] = self._gguf.entries if self._gguf else {}
        self.unreadable: dict[str, str] = {}
        self._open: _Handle | None = None
        for path in weight_files(folder):
            if path.suffix != ".safetensors":
                continue
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        part = file.get_slice(name)
                        self.entries[name] = Entry(tuple(part.get_shape()), part.get_dtype(), path)
            except (OSError, SafetensorError) as error:
                self.unreadable[path.name] = one_line(error)

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor:
        if self._gguf:
            return self._gguf.read(name, index)
        path, handle = self.entries[name].file, self._open
        assert path is not None
        key = (path, stamp(path))
        if handle is None or handle.key != key or handle.read > _MAPPED_BYTES:
            handle = self._open = _Handle(key, safe_open(path, "pt"))
        file = handle.file
        tensor = file.get_tensor(name) if index is None else file.get_slice(name)[index]
        handle.read += tensor.nbytes
        return tensor.clone() if tensor.ndim < 3 and tensor.numel() <= _COPIED else tensor


class HeldTensors:
    """The parts of one quantised linear, mapped once for all its tiles."""

    def __init__(self, files: Tensors) -> None:
        self.entries, self._whole = files.entries, cache(files.read)

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor:
        return self._whole(name) if index is None else self._whole(name)[index]


class TensorsInMemory:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self.entries = {
            name: Entry(tuple(t.shape), SAFETENSORS_DTYPES.get(dtype_name(t.dtype), ""))
            for name, t in tensors.items()
        }

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor:
        tensor = self._tensors[name].detach()
        return tensor if index is None else tensor[index]
