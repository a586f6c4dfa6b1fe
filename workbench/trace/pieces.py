"""Read part of a tensor from a trace's chunks, and keep none of it.

The safetensors library reads only whole files or strings, and a chunk is a member of a zip file.
"""

from __future__ import annotations

import mmap
import os
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import BinaryIO

import msgspec
import torch

from workbench.trace.chunks import HEADER_LENGTH, fastest_crc32, memory_of
from workbench.trace.schema import ITEM_BYTES, SAFETENSORS_DTYPES, chunk_name
from workbench.trace.tables import DamagedError
from workbench.trace.validate import read_member

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature; lengths of the name and the extra field
_CHECKED_AT_ONCE = 2**18  # bytes, few enough to stay in the processor's cache
_INFLATED_CHUNKS = 4
_MAPPED_BYTES = 2**18  # from this size, mapping the file beats copying from it

Place = tuple[int, int, int, str, int]  # a piece's rank, chunk and key, and its dtype and length
Fill = Callable[[int, bytearray | memoryview], None]  # a buffer, from an offset in the chunk on


class _Entry(msgspec.Struct, gc=False):
    """All optional, since a header may also hold `__metadata__`."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class _Chunk:
    fill: Fill
    place: int | None  # in the file, unless it is deflated
    entries: dict[str, _Entry]
    start: int  # of its data
    size: int


class PieceReader:
    """Not safe across threads. A chunk's checksum is tested the first time that it is read."""

    def __init__(self, file: BinaryIO, archive: zipfile.ZipFile, verify: bool) -> None:
        self._file, self._archive, self._verify = file, archive, verify
        self._chunks: dict[str, _Chunk] = {}
        self._found: dict[Place, tuple[_Chunk, int]] = {}
        # Only a trace that was zipped again by another program has deflated chunks.
        self._inflated = lru_cache(_INFLATED_CHUNKS)(partial(read_member, archive))

    def read(self, place: Place, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of a piece."""
        if place not in self._found:
            self._found[place] = self._find(*place)
        (chunk, offset), dtype = self._found[place], getattr(torch, place[3])
        item = dtype.itemsize
        offset, size = offset + start * item, (stop - start) * item
        if not 0 <= start <= stop <= place[4]:
            raise DamagedError("a tensor lies outside its piece")
        if size < _MAPPED_BYTES and size:
            chunk.fill(offset, data := bytearray(size))
            return torch.frombuffer(data, dtype=dtype)
        if chunk.place is not None and size and (chunk.place + offset) % item == 0:
            with suppress(OSError):  # not every file system maps, and each map takes a descriptor
                return _mapped(self._file, chunk.place + offset, size, dtype)
        values = torch.empty(stop - start, dtype=dtype, device="cpu")
        chunk.fill(offset, memory_of(values))
        return values

    def _find(self, rank: int, index: int, key: int, dtype: str, length: int) -> tuple[_Chunk, int]:
        name = chunk_name(rank, index)
        if name not in self._chunks:
            self._chunks[name] = self._open(name)
        chunk = self._chunks[name]
        entry = chunk.entries[str(key)]
        begin, end = entry.data_offsets
        as_declared = (entry.dtype, entry.shape) == (SAFETENSORS_DTYPES[dtype], (length,))
        fits = 0 <= begin == end - length * ITEM_BYTES[dtype] and end <= chunk.size
        if not (as_declared and fits):
            raise DamagedError(f"the data in {name} contradicts the manifest")
        return chunk, chunk.start + begin

    def _open(self, name: str) -> _Chunk:
        member = self._archive.getinfo(name)
        stored = member.compress_type == zipfile.ZIP_STORED
        place = _start_of(self._file, member) if stored else None
        if place is not None:
            fill = partial(_from_file, self._file, place)
            if self._verify and _checksum(fill, member.file_size) != member.CRC:
                raise DamagedError(f"{name} fails its checksum")
        else:
            fill = partial(_from_bytes, partial(self._inflated, name))
        (length,) = HEADER_LENGTH.unpack(_take(fill, 0, HEADER_LENGTH.size))
        start = HEADER_LENGTH.size + length
        if start > member.file_size:
            raise DamagedError(f"the header of {name} is longer than the chunk")
        header = _take(fill, HEADER_LENGTH.size, length)
        entries = msgspec.json.decode(header, type=dict[str, _Entry])
        return _Chunk(fill, place, entries, start, member.file_size - start)


def _start_of(file: BinaryIO, member: zipfile.ZipInfo) -> int:
    header = _take(partial(_from_file, file, member.header_offset), 0, _LOCAL_HEADER.size)
    signature, *lengths = _LOCAL_HEADER.unpack(header)
    if signature != b"PK\x03\x04":
        raise DamagedError(f"{member.filename} is not where the index says")
    return member.header_offset + _LOCAL_HEADER.size + sum(lengths)


def _checksum(fill: Fill, size: int) -> int:
    buffer, crc32, crc = memoryview(bytearray(min(_CHECKED_AT_ONCE, size))), fastest_crc32(), 0
    for done in range(0, size, _CHECKED_AT_ONCE):
        part = buffer[: size - done]
        fill(done, part)
        crc = crc32(part, crc)
    return crc


def _mapped(file: BinaryIO, offset: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Writing to it changes no file and no other tensor. The map ends with the tensor."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(file.fileno(), lead + size, offset=offset - lead, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype, offset=lead)


def _take(fill: Fill, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    fill(offset, memoryview(data))
    return data


def _from_file(file: BinaryIO, start: int, offset: int, out: bytearray | memoryview) -> None:
    if os.preadv(file.fileno(), [out], start + offset) != len(out):
        raise DamagedError("it ends early")


def _from_bytes(data: Callable[[], bytes], offset: int, out: bytearray | memoryview) -> None:
    out[:] = memoryview(data())[offset : offset + len(out)]
