"""Write one rank's chunks and its journal, in the order in which they are handed over.

A journal line is written only after the chunks that it refers to, and says where they lie, so
whatever it lists can be recovered even if the zip file was never closed.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from workbench.trace.chunks import ChunkFile, checksum
from workbench.trace.schema import Record, chunk_name

JOURNAL = "journal.jsonl"
CHUNKS = "chunks.zip"


class Stored:
    """A tensor on its way to the disk. Its `key` is known once the writer has had it."""

    key = -1
    checksum: int | None = None


@dataclass
class Parcel:
    """One piece of a tensor, or a stack of small tensors, on the host or on its way there.

    `likes` has, for each, an earlier tensor that it may equal. For a device's stack, `same` says
    which do.
    """

    values: torch.Tensor
    handles: Sequence[Stored]
    likes: Sequence[Stored | None] = ()
    same: torch.Tensor | None = None


Entry = tuple[int, int, int, int, Stored]  # a record's template, step, run, order and data


def _plain(value: object) -> object:
    return vars(value) if hasattr(value, "__dataclass_fields__") else str(value)


def _encode(value: object) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()


@cache
def table_encoder() -> Callable[[object], bytes]:
    """msgspec writes a table's integers ten times as fast, but an engine's environment may not
    have it. It is only for tables, which hold no floats: it would write inf and NaN as null.
    """
    try:
        return importlib.import_module("msgspec.json").Encoder(enc_hook=_plain).encode
    except ImportError:
        return _encode


class Writer:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder / f"rank{rank}", rank
        self._folder.mkdir(parents=True, exist_ok=True)
        self._journal = (self._folder / JOURNAL).open("ab")
        self._file: ChunkFile | None = None
        self._keys = self._chunks = 0
        # Written, and not yet in the journal.
        self._places: dict[str, tuple[int, int]] = {}
        self._pieces: list[tuple[int, int, int]] = []

    def chunk(self, parcels: list[Parcel], copied: Sequence[torch.cuda.Event] = ()) -> None:
        """`copied` are the CUDA events after which the parcels are on the host."""
        for event in copied:
            event.synchronize()
        tensors = {}
        for parcel in parcels:
            values, new = (
                self._unstacked(parcel) if parcel.same is not None else self._whole(parcel)
            )
            if new:
                tensors[str(new[0].key)] = values
                self._pieces.append((new[0].key, len(new), self._chunks))
        if tensors:
            self._file = self._file or ChunkFile(self._folder / CHUNKS)
            name, self._chunks = chunk_name(self._rank, self._chunks), self._chunks + 1
            self._places[name] = self._file.append(name, tensors)

    def _whole(self, parcel: Parcel) -> tuple[torch.Tensor, list[Stored]]:
        """A device's tensor is compared here, on the host's copy, so that no hook waits for it."""
        handle = parcel.handles[0]
        for like in parcel.likes:
            handle.checksum = checksum(parcel.values)
            if like is not None and like.checksum == handle.checksum:
                handle.key = like.key
                return parcel.values, []
        if handle.key < 0:  # else it is a later piece
            for handle in parcel.handles:
                handle.key, self._keys = self._keys, self._keys + 1
        return parcel.values, list(parcel.handles)

    def _unstacked(self, parcel: Parcel) -> tuple[torch.Tensor, list[Stored]]:
        assert parcel.same is not None
        rows: list[int] = []
        for row, (handle, like, same) in enumerate(
            zip(parcel.handles, parcel.likes, parcel.same.tolist())
        ):
            if same and like is not None:
                handle.key = like.key
            else:
                handle.key = self._keys + len(rows)
                rows.append(row)
        self._keys += len(rows)
        values = parcel.values
        if len(rows) < len(values):
            values = values.index_select(0, torch.tensor(rows, dtype=torch.int64, device="cpu"))
        return values, [parcel.handles[row] for row in rows]

    def records(self, templates: list[Record], entries: list[Entry]) -> None:
        template, step, run, order, stored = zip(*entries)
        pieces, self._pieces = self._pieces, []
        table = {"templates": templates, "pieces": pieces, "template": template, "step": step}
        table |= {"run": run, "order": order, "data": [s.key for s in stored]}
        self.line({"table": table}, table_encoder())

    def line(self, entry: dict[str, object], encode: Callable[[object], bytes] = _encode) -> None:
        places, self._places = self._places, {}
        self._journal.write(encode({**entry, "chunks": places}) + b"\n")
        self._journal.flush()

    def finish(self) -> None:
        if self._file is not None:
            self._file.close()
            self.line({"closed": True})

    def close(self) -> None:
        self._journal.close()
