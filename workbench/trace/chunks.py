"""Append safetensors chunks to a zip file, straight from the tensors' memory.

The safetensors library would first copy each chunk into one string of bytes, and a full capture is
bound by such copies. Reading goes through the library, which also checks this writer.
"""

from __future__ import annotations

import ctypes
import json
import struct
import zipfile
from pathlib import Path

import torch

from workbench.trace.schema import ITEM_BYTES

_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bfloat16": "BF16",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class ChunkFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._archive = zipfile.ZipFile(self._file, "w")

    def append(self, name: str, tensors: dict[str, torch.Tensor]) -> tuple[int, int]:
        """Write flat, contiguous host tensors. Returns where the chunk's bytes lie in the file."""
        entries, end = {}, 0
        widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())
        for key, tensor in widest_first:
            dtype = dtype_name(tensor.dtype)
            start, end = end, end + len(tensor) * ITEM_BYTES[dtype]
            entries[key] = {
                "dtype": _CODES[dtype],
                "shape": [len(tensor)],
                "data_offsets": [start, end],
            }
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with self._archive.open(name, "w") as member:
            offset = self._file.tell()
            member.write(struct.pack("<Q", len(header)) + header)
            for _, tensor in widest_first:
                size = len(tensor) * tensor.element_size()
                member.write(memoryview((ctypes.c_ubyte * size).from_address(tensor.data_ptr())))
        self._file.flush()
        return offset, 8 + len(header) + end

    def close(self) -> None:
        with self._file:
            self._archive.close()
