"""`Trace`: a recorded run. The manifest is read at once, and tensors a chunk at a time."""

from __future__ import annotations

import math
import shutil
import threading
import weakref
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, replacing
from workbench.trace import shards
from workbench.trace.fingerprint import combine
from workbench.trace.schema import (
    CHUNK_BYTES,
    ITEM_BYTES,
    PRIMARY,
    ROOT,
    TOP,
    Module,
    Record,
    Rows,
    chunk_name,
)
from workbench.trace.spool import dtype_name
from workbench.trace.validate import DamagedError, OversizedError, read_manifest, read_member

Key = tuple[int, str, int, str, str]
_CACHE_BYTES = 128 * 2**20


class Trace:
    """A recorded run of one side. A run that failed is a valid trace too: see `failed`."""

    def __init__(self, path: PathLike, *, temporary: bool = False) -> None:
        """Open a trace file. A `temporary` one is deleted with this object."""
        self.path = Path(path).expanduser()
        self.temporary = temporary
        with self._reading():
            # The file stays open, so replacing the path later cannot mix two traces.
            self._file = self.path.open("rb")
            weakref.finalize(self, self._file.close)
            if temporary:
                weakref.finalize(self, self.path.unlink, missing_ok=True)
            self._archive = zipfile.ZipFile(self._file)
            self.manifest = read_manifest(self._archive, str(self.path))
        self._chunks: OrderedDict[str, dict[str, torch.Tensor]] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except OversizedError as error:
            raise UsageError(f"Refusing {self.path}: {error}") from None
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise UsageError(
                f"Cannot open the trace {self.path}: {error.strerror}. Check the path."
            ) from None
        except (
            *(DamagedError, SafetensorError, zipfile.BadZipFile, zlib.error),
            *(EOFError, LookupError, OSError, RuntimeError, ValueError),
        ) as error:
            raise UsageError(
                f"{self.path} is truncated, damaged or not a workbench trace ({error}). "
                "Copy it again, or repeat `workbench capture`."
            ) from None

    def __repr__(self) -> str:
        state = f"failed: {self.manifest.outcome.error}" if self.failed else "ok"
        return f"<Trace of {self.manifest.model.name!r}, {len(self.sites)} sites, {state!r}>"

    @property
    def failed(self) -> bool:
        return self.manifest.outcome.status == "failed"

    def save(self, path: PathLike) -> Path:
        """Copy the trace to `path`."""
        with self._lock, replacing(path) as file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)
        return Path(path).expanduser()

    @cached_property
    def modules(self) -> dict[str, Module]:
        return {module.name: module for module in self.manifest.modules}

    @cached_property
    def _ranks(self) -> dict[tuple[int, Key], list[Record]]:
        index: dict[tuple[int, Key], list[Record]] = {}
        for record in sorted(self.manifest.tensors, key=lambda r: (r.rank, r.order)):
            index.setdefault((record.run, record.key), []).append(record)
        return index

    def records(self, run: int = 0) -> list[Record]:
        """One record for each tensor of a run, in execution order: that of its lowest rank."""
        return [ranks[0] for (its_run, _), ranks in self._ranks.items() if its_run == run]

    def find(self, key: Key, run: int = 0) -> list[Record]:
        """Every rank's record of one tensor; none if it was not recorded."""
        return self._ranks.get((run, key), [])

    @cached_property
    def sites(self) -> dict[str, list[Record]]:
        """Each module's outputs over all steps, in the order in which the modules finish."""
        sites: dict[str, list[Record]] = {}
        for record in self.records():
            if record.io == "out":
                sites.setdefault(record.module, []).append(record)
        return sites

    @property
    def logits(self) -> list[Record]:
        """For each step, the record of the logits, or at the fingerprint level of the best."""
        slot = TOP if self.manifest.detail.level == "fingerprint" else PRIMARY
        return [r for r in self.sites.get(ROOT, []) if r.slot == slot and r.stream is not None]

    def rows(self, record: Record) -> Rows | None:
        """What each token row of a tensor is. An encoder's rows hold for its whole batch."""
        if record.stream is None:
            return None
        step = self.manifest.steps[record.step]
        rows = step.streams.get(record.stream) or next(
            earlier.streams[record.stream]
            for earlier in self.manifest.steps[record.step :: -1]
            if earlier.batch == step.batch and record.stream in earlier.streams
        )
        return rows.columns(*record.window) if record.window else rows

    def read(self, record: Record) -> torch.Tensor:
        """One rank's tensor, as recorded. It may share memory with a cache: don't write to it."""
        return self.read_flat(record, 0, math.prod(record.shape)).reshape(record.shape)

    def read_flat(self, record: Record, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor, from only the chunks needed."""
        size, total = CHUNK_BYTES // ITEM_BYTES[record.dtype], math.prod(record.shape)
        parts = []
        with self._lock, self._reading():
            for index in range(start // size, (stop - 1) // size + 1):
                piece = self._chunk(chunk_name(record.rank, record.chunks[index]))[str(record.data)]
                first = index * size
                expected = (record.dtype, (min(size, total - first),))
                if (dtype_name(piece.dtype), piece.shape) != expected:
                    raise DamagedError(f"the data of {record.module!r} contradicts the manifest")
                parts.append(piece[max(start - first, 0) : stop - first])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def whole(self, record: Record) -> torch.Tensor:
        """The tensor with its shards joined. Of a replicated tensor, this rank's copy."""
        if record.shard is None:
            return self.read(record)
        holders = {r.shard.index: r for r in self.find(record.key, record.run)[::-1] if r.shard}
        holders[record.shard.index] = record
        pieces = [self.read(holders[index]) for index in sorted(holders)]
        with self._reading():
            return shards.join(pieces, record.shard) if record.form == "values" else combine(pieces)

    def output(self, module: str, step: int = 0) -> torch.Tensor:
        """A copy of a module's first output in one step."""
        found = self.find((step, module, 0, "out", PRIMARY))
        if not found or found[0].form != "values":
            raise UsageError(f"The trace has no values of {module!r} in step {step}. See .sites.")
        return self.whole(found[0]).clone()

    def _chunk(self, name: str) -> dict[str, torch.Tensor]:
        if name not in self._chunks:
            self._chunks[name] = load(read_member(self._archive, name))
            self._cached_bytes += self._archive.getinfo(name).file_size
            while self._cached_bytes > _CACHE_BYTES and len(self._chunks) > 1:
                oldest, _ = self._chunks.popitem(last=False)
                self._cached_bytes -= self._archive.getinfo(oldest).file_size
        self._chunks.move_to_end(name)
        return self._chunks[name]
