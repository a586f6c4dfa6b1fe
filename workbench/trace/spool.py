"""One rank's recording, streamed to a folder so that it outlives a crash of its process.

The folder holds a zip file of chunks and a journal. A journal line is written only after the chunks
that it refers to, and says where they lie, so whatever it lists can be recovered even if the zip
file was never closed. `archive.seal` turns spools into a trace.
"""

from __future__ import annotations

import dataclasses
import json
import queue
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.trace.chunks import ChunkFile, checksum, on_host
from workbench.trace.schema import CHUNK_BYTES, Record, chunk_name

JOURNAL = "journal.jsonl"
CHUNKS = "chunks.zip"
_CHUNKS_IN_FLIGHT = 4  # bounds the memory that waits for the disk
_DIRECT_BYTES = 2**18  # a host tensor this large is written at once, which saves copying it
Place = tuple[int, tuple[int, ...]]  # a tensor's key, and its chunks


def _plain(value: object) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


class Spool:
    """Copies tensors to the host without waiting for the device, and writes in the background.

    A model that runs on the host has every core already, and a writing thread would only hold up
    its kernels. So that thread starts with the first tensor from another device.
    """

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.folder, self.rank = folder, rank
        (folder / f"rank{rank}").mkdir(parents=True, exist_ok=True)
        self._journal = (folder / f"rank{rank}" / JOURNAL).open("a", encoding="utf-8")
        self._file: ChunkFile | None = None
        self._written: dict[str, tuple[int, int]] = {}  # and not yet in the journal
        self._pieces: dict[str, torch.Tensor] = {}
        self._records: list[Record] = []
        self._like: dict[int, int | None] = {}
        self._contents: dict[int, tuple[int, Place]] = {}  # a checksum, and where the bytes lie
        self._busy_devices: set[torch.device] = set()
        self._bytes = self._open_chunk = self._chunks = self._keys = 0
        self._error: Exception | None = None
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(_CHUNKS_IN_FLIGHT)
        self._writer: threading.Thread | None = None

    def store(self, tensor: torch.Tensor, fresh: bool = False, like: int | None = None) -> Place:
        """Take a tensor now, before a kernel can overwrite it. Returns its key and its chunks.

        A `fresh` tensor is one that nothing else holds, and so needs no copy. If a device's tensor
        turns out to hold the same bytes as the one under the key `like`, it is not written again.
        """
        key, self._keys = self._keys, self._keys + 1
        size = CHUNK_BYTES // tensor.element_size()
        tensor = tensor.detach() if tensor.requires_grad else tensor
        pieces = [tensor] if tensor.numel() <= size else tensor.reshape(-1).split(size)
        if len(pieces) == 1 and not on_host(tensor):
            self._like[key] = like
        return key, tuple([self._store_piece(str(key), piece, fresh) for piece in pieces])

    def _store_piece(self, key: str, piece: torch.Tensor, fresh: bool) -> int:
        size = piece.numel() * piece.element_size()
        if size >= _DIRECT_BYTES and on_host(piece):
            self.wait()
            self._chunks += 1
            self._write_chunk(self._chunks - 1, {key: piece.contiguous()}, [])
            return self._chunks - 1
        if self._bytes + size > CHUNK_BYTES:
            self.flush()
        if not self._pieces:
            self._open_chunk, self._chunks = self._chunks, self._chunks + 1
        self._pieces[key] = piece.contiguous() if fresh and piece.is_cpu else self._copy(piece)
        self._bytes += size
        return self._open_chunk

    def _copy(self, piece: torch.Tensor) -> torch.Tensor:
        if self._writer is None and not piece.is_cpu:
            self._writer = threading.Thread(target=self._work, daemon=True)
            self._writer.start()
        if not piece.is_cuda:
            return piece.to("cpu", copy=True).contiguous()
        self._busy_devices.add(piece.device)
        host = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True)
        return host.copy_(piece, non_blocking=True)

    def add(self, record: Record) -> None:
        self._records.append(record)

    def note(self, **fields: Any) -> None:
        """Set manifest fields, or with `step=` append a step. On disk when this returns."""
        self._submit(partial(self._write_line, fields))
        self.wait()

    def flush(self) -> None:
        """Hand the open chunk, and the records so far, to the writer."""
        pieces, records, devices = self._pieces, self._records, self._busy_devices
        self._pieces, self._records, self._busy_devices, self._bytes = {}, [], set(), 0
        copied = [torch.cuda.current_stream(device).record_event() for device in devices]
        if pieces:
            self._submit(partial(self._write_chunk, self._open_chunk, pieces, copied))
        if records:
            self._submit(partial(self._write_records, records))

    def wait(self) -> None:
        """Block until all that was flushed is on disk, and raise what the writer met."""
        self._queue.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        try:
            self.flush()
            self.wait()
            if self._file is not None:
                self._file.close()
                self.note(closed=True)
        finally:
            if self._writer is not None:
                self._queue.put(None)
                self._writer.join()
            self._journal.close()

    def _submit(self, job: Callable[[], None]) -> None:
        if self._writer is None:
            self._do(job)
        else:
            self._queue.put(job)

    def _work(self) -> None:
        while (job := self._queue.get()) is not None:
            self._do(job)
            del job  # it holds pinned buffers
            self._queue.task_done()

    def _do(self, job: Callable[[], None]) -> None:
        try:
            if self._error is None:
                job()
        except Exception as error:
            self._error = error

    def _write_chunk(self, index: int, pieces: dict[str, torch.Tensor], copied: list[Any]) -> None:
        for event in copied:
            event.synchronize()
        pieces = {key: t for key, t in pieces.items() if self._is_new(int(key), index, t)}
        if not pieces:
            return
        if self._file is None:
            self._file = ChunkFile(self.folder / f"rank{self.rank}" / CHUNKS)
        name = chunk_name(self.rank, index)
        self._written[name] = self._file.append(name, pieces)

    def _is_new(self, key: int, chunk: int, piece: torch.Tensor) -> bool:
        """Asked here, on the host's copy, so that no hook waits for the device."""
        if key not in self._like:
            return True
        like, own = self._like.pop(key), (checksum(piece), (key, (chunk,)))
        earlier = own if like is None else self._contents.get(like, own)
        self._contents[key] = earlier if earlier[0] == own[0] else own
        return self._contents[key] is own

    def _write_records(self, records: list[Record]) -> None:
        def placed(record: Record) -> Record:
            if record.data not in self._contents:
                return record
            data, chunks = self._contents[record.data][1]
            return dataclasses.replace(record, data=data, chunks=chunks)

        self._write_line({"tensors": [placed(record) for record in records]})

    def _write_line(self, entry: dict[str, Any]) -> None:
        written, self._written = self._written, {}
        self._journal.write(json.dumps({**entry, "chunks": written}, default=_plain) + "\n")
        self._journal.flush()
