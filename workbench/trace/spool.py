"""One rank's recording, streamed to a folder so that it outlives a crash of its process.

The folder holds chunks and a journal. A journal line is written only after the chunks that it
refers to, so whatever the journal lists is whole. `archive.seal` turns spools into a trace.
"""

from __future__ import annotations

import dataclasses
import json
import queue
import threading
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from workbench.trace.schema import CHUNK_BYTES, Record, chunk_name

JOURNAL = "journal.jsonl"
_CHUNKS_IN_FLIGHT = 4  # bounds the memory that waits for the disk


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _plain(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


class Spool:
    """Copies tensors to the host without waiting for the device, and writes in the background."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.rank = rank
        self._folder = folder
        (folder / f"rank{rank}").mkdir(parents=True, exist_ok=True)
        self._journal = (folder / f"rank{rank}" / JOURNAL).open("a", encoding="utf-8")
        self._pieces: dict[str, torch.Tensor] = {}
        self._records: list[Record] = []
        self._busy_devices: set[torch.device] = set()
        self._bytes = self._chunk = self._next_key = 0
        self._error: Exception | None = None
        self._queue: queue.Queue[Any] = queue.Queue(_CHUNKS_IN_FLIGHT)
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def store(self, tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
        """Copy a tensor now, before a kernel can overwrite it. Returns its key and its chunks."""
        key, chunks = self._next_key, []
        self._next_key += 1
        flat = tensor.detach().reshape(-1)
        size = CHUNK_BYTES // tensor.element_size()
        for start in range(0, max(flat.numel(), 1), size):
            piece = flat if flat.numel() <= size else flat[start : start + size]
            piece_bytes = piece.numel() * piece.element_size()
            if self._bytes + piece_bytes > CHUNK_BYTES:
                self.flush()
            self._pieces[str(key)] = self._to_host(piece)
            self._bytes += piece_bytes
            chunks.append(self._chunk)
        return key, tuple(chunks)

    def _to_host(self, piece: torch.Tensor) -> torch.Tensor:
        if not piece.is_cuda:
            return piece.to("cpu", copy=True).contiguous()
        self._busy_devices.add(piece.device)
        host = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)
        return host.copy_(piece, non_blocking=True)

    def add(self, record: Record) -> None:
        self._records.append(record)

    def note(self, **fields: Any) -> None:
        """Set manifest fields, or with `step=` append a step. On disk when this returns."""
        self._queue.put((None, {}, [], fields))
        self.wait()

    def flush(self) -> None:
        """Hand the open chunk to the writer."""
        pieces, records, devices = self._pieces, self._records, self._busy_devices
        self._pieces, self._records, self._busy_devices, self._bytes = {}, [], set(), 0
        name = chunk_name(self.rank, self._chunk) if pieces else None
        self._chunk += bool(pieces)
        copied = [torch.cuda.current_stream(device).record_event() for device in devices]
        if pieces or records:
            self._queue.put((name, pieces, copied, {"tensors": records}))

    def wait(self) -> None:
        """Block until all that was flushed is on disk, and raise what the writer met."""
        self._queue.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._queue.put(None)
            self._writer.join()
            self._journal.close()
        if self._error is not None:
            raise self._error

    def _write_all(self) -> None:
        while (item := self._queue.get()) is not None:
            try:
                if self._error is None:
                    self._write(*item)
            except Exception as error:
                self._error = error
            finally:
                self._queue.task_done()

    def _write(
        self, name: str | None, pieces: dict[str, torch.Tensor], copied: list[Any], entry: Any
    ) -> None:
        for event in copied:
            event.synchronize()
        if name is not None:
            (self._folder / name).write_bytes(save(pieces))
        self._journal.write(json.dumps(entry, default=_plain) + "\n")
        self._journal.flush()
