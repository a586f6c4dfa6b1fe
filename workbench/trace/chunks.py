"""Append safetensors chunks to a zip file, straight from the tensors' memory.

A full capture is bound by passes over its bytes. The safetensors library would add one, to copy
each chunk into a string, and `zipfile` has no way to take a faster checksum or to reserve space.
Writing 1 GiB in chunks of 8 MiB takes 0.31 s here and 0.62 s through `ZipFile.open` (medians of
seven, on an AMD EPYC). `zipfile` still writes the index, and all other members.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from workbench.base.text import dtype_name
from workbench.trace.schema import SAFETENSORS_DTYPES

HEADER_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64  # of a chunk's data in the file, so that a reader can map it
_PADDING = struct.Struct("<HH")  # an extra field of a zip member: its kind and its length
_RESERVED_AHEAD = 2**26  # bytes


@cache
def fastest_crc32() -> Callable[[bytes | memoryview, int], int]:
    """zlib-ng's is four times as fast. An engine's environment may not have it."""
    try:
        return importlib.import_module("zlib_ng.zlib_ng").crc32
    except ImportError:
        return zlib.crc32


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, valid for as long as the tensor lives."""
    size = tensor.numel() * tensor.element_size()
    array = _any_length().from_address(tensor.data_ptr())
    return memoryview(array).cast("B")[:size]


def checksum(tensor: torch.Tensor) -> int:
    """Of a host tensor's values."""
    dense = tensor.contiguous()
    return fastest_crc32()(memory_of(dense), 0)


def on_host(tensor: torch.Tensor) -> bool:
    """A subclass, such as the result of an all-reduce under way, may have no memory of its own."""
    return tensor.is_cpu and type(tensor) is torch.Tensor


@cache
def _any_length() -> Any:
    """One array type for all sizes, since making a type takes longer than writing a small chunk."""
    return ctypes.c_ubyte * 2**40


class ChunkFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._archive = zipfile.ZipFile(self._file, "w")
        self._reserved = _RESERVED_AHEAD // 8  # a small trace is not worth it

    def append(self, name: str, tensors: dict[str, torch.Tensor]) -> tuple[int, int]:
        """Write contiguous host tensors as flat ones. Returns where the chunk lies in the file."""
        entries, parts, end = {}, [], 0
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
            parts.append(memory_of(tensor))
            start, end = end, end + len(parts[-1])
            entries[key] = {
                "dtype": SAFETENSORS_DTYPES[dtype_name(tensor.dtype)],
                "shape": [tensor.numel()],
                "data_offsets": [start, end],
            }
        header = json.dumps(entries).encode()
        header += b" " * (-(HEADER_LENGTH.size + len(header)) % _ALIGNMENT)
        return self._add_member(name, [HEADER_LENGTH.pack(len(header)) + header, *parts])

    def _add_member(self, name: str, parts: list[bytes | memoryview]) -> tuple[int, int]:
        member, crc32 = zipfile.ZipInfo(name), fastest_crc32()
        member.external_attr = 0o600 << 16
        member.header_offset, member.CRC = self._archive.start_dir, 0
        member.file_size = member.compress_size = sum(map(len, parts))
        for part in parts:
            member.CRC = crc32(part, member.CRC)
        self._reserve(member.header_offset + member.file_size)
        self._file.seek(member.header_offset)  # an interrupt may have left half a member
        gap = -(member.header_offset + len(member.FileHeader()) + _PADDING.size) % _ALIGNMENT
        member.extra = _PADDING.pack(0xA11E, gap) + bytes(gap)
        offset = member.header_offset + self._file.write(member.FileHeader())
        member.extra = b""  # the index needs none
        self._file.writelines(parts)
        self._file.flush()
        self._archive.filelist.append(member)
        self._archive.start_dir = offset + member.file_size
        return offset, member.file_size

    def _reserve(self, end: int) -> None:
        """Space that is set aside in large runs takes a third less time to write."""
        if end > self._reserved and hasattr(os, "posix_fallocate"):
            start, self._reserved = self._archive.start_dir, end + _RESERVED_AHEAD
            with suppress(OSError):  # if the disk is really full, the write will say so
                os.posix_fallocate(self._file.fileno(), start, self._reserved - start)

    def close(self) -> None:
        with self._file:
            self._archive.close()
            self._file.truncate()
