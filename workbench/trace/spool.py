"""One rank's recording, streamed to a folder so that it outlives a crash of its process.

The folder holds a zip file of chunks and a journal. `archive.seal` turns spools into a trace.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from workbench.trace.chunks import on_host
from workbench.trace.schema import CHUNK_BYTES, Record, Step
from workbench.trace.writer import Entry, Parcel, Stored, Writer

_JOBS_IN_FLIGHT = 8  # half of them chunks: this bounds the memory that waits for the disk
DIRECT_BYTES = 2**18  # a host tensor this large is written at once, which saves copying it


class Spool:
    """Copies tensors to the host without waiting for the device, and writes in the background.

    A model that runs on the host has every core already, and a writing thread would only hold up
    its kernels. So that thread starts with the first tensor from another device.
    """

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.folder, self.rank, self._writer = folder, rank, Writer(folder, rank)
        self.before_flush: Callable[[], None] | None = None  # hands over what is held back
        self._parcels: list[Parcel] = []
        self._templates: list[Record] = []
        self._entries: list[Entry] = []
        self._busy_devices: set[torch.device] = set()
        self._bytes = self._template_count = 0
        self._error: Exception | None = None
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(_JOBS_IN_FLIGHT)
        self._thread: threading.Thread | None = None

    def store(self, tensor: torch.Tensor, like: Stored | None = None) -> Stored:
        """Take a tensor now, before a kernel can overwrite it.

        If a device's tensor turns out to hold the same bytes as `like`, it is not written again.
        """
        handle, size = Stored(), CHUNK_BYTES // tensor.element_size()
        tensor = tensor.detach() if tensor.requires_grad else tensor
        pieces = [tensor] if tensor.numel() <= size else tensor.reshape(-1).split(size)
        for piece in pieces:
            if on_host(piece) and piece.numel() * piece.element_size() >= DIRECT_BYTES:
                self._end_chunk()
                self.wait()
                self._writer.chunk([Parcel(piece.contiguous(), [handle])])
            else:
                likes = [like] if len(pieces) == 1 and not on_host(piece) else []
                self._make_room(piece)
                self._parcels.append(Parcel(self._copy(piece), [handle], likes))
        return handle

    def store_stack(
        self,
        stack: torch.Tensor,
        handles: Sequence[Stored],
        likes: Sequence[Stored | None],
        same: torch.Tensor | None,
    ) -> None:
        """Small tensors of one shape, in a contiguous stack that nothing else holds.

        A device's has `same`, which says of each whether it equals its like.
        """
        self._make_room(stack)
        if same is None:
            self._parcels.append(Parcel(stack, handles))
        else:
            self._parcels.append(Parcel(self._copy(stack), handles, likes, self._copy(same)))

    def _make_room(self, tensor: torch.Tensor) -> None:
        size = tensor.numel() * tensor.element_size()
        if self._bytes + size > CHUNK_BYTES:
            self._end_chunk()
        self._bytes += size

    def _copy(self, piece: torch.Tensor) -> torch.Tensor:
        if self._thread is None and not piece.is_cpu:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()
        if not piece.is_cuda:
            return piece.to("cpu", copy=True).contiguous()
        self._busy_devices.add(piece.device)
        host = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True)
        return host.copy_(piece, non_blocking=True)

    def template(self, record: Record) -> int:
        """A number for all records that differ from this one only in step, run, order and data."""
        self._templates.append(record)
        self._template_count += 1
        return self._template_count - 1

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def begin(self, step: Step) -> None:
        self._submit(partial(self._writer.line, {"step": step}))

    def note(self, **fields: object) -> None:
        """Set manifest fields. On disk when this returns."""
        self._submit(partial(self._writer.line, fields))
        self.wait()

    def _end_chunk(self) -> None:
        parcels, devices = self._parcels, self._busy_devices
        self._parcels, self._busy_devices, self._bytes = [], set(), 0
        if parcels:
            copied = [torch.cuda.current_stream(device).record_event() for device in devices]
            self._submit(partial(self._writer.chunk, parcels, copied))

    def flush(self) -> None:
        """Hand the open chunk, and the records so far, to the writer."""
        entries, self._entries = self._entries, []  # if their tensors are lost, so are they
        if self.before_flush is not None:
            self.before_flush()
        self._end_chunk()
        if entries:
            templates, self._templates = self._templates, []
            self._submit(partial(self._writer.records, templates, entries))

    def wait(self) -> None:
        """Block until all that was flushed is on disk, and raise what the writer met."""
        self._queue.join()
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        try:
            self.flush()
            self.wait()
            self._writer.finish()
        finally:
            if self._thread is not None:
                self._queue.put(None)
                self._thread.join()
            self.before_flush = None
            self._writer.close()

    def _submit(self, job: Callable[[], None]) -> None:
        if self._thread is None:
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
