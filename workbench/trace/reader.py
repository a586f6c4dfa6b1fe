"""`Trace`: a recorded run. Its tensors are read as they are asked for."""

from __future__ import annotations

import hashlib
import math
import shutil
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

import torch
from msgspec import MsgspecError

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, replacing
from workbench.base.heap import young_collections_only
from workbench.config import images
from workbench.trace import shards
from workbench.trace.chunks import HEADER_LENGTH
from workbench.trace.fingerprint import combine
from workbench.trace.pieces import PieceReader
from workbench.trace.rows import token_rows
from workbench.trace.schema import (
    CHUNK_BYTES,
    DUMP,
    EXAMPLE,
    ITEM_BYTES,
    LOGPROBS,
    PORT,
    PRIMARY,
    ROLLOUTS,
    ROOT,
    TOP,
    Manifest,
    Module,
    Record,
    Rows,
    enclosing,
)
from workbench.trace.tables import DamagedError
from workbench.trace.validate import OversizedError, read_manifest

Key = tuple[int, str, int, str, str]
_OF_ONE_RUN = ("_lowest", "_ranks", "sites", "spans", "judged")


class Trace:
    """A recorded run of one side. A run that failed is a valid trace too: see `failed`."""

    def __init__(self, path: PathLike, *, temporary: bool = False, verify: bool = True) -> None:
        """Open a trace file. A `temporary` one is deleted with this object. Without `verify`, the
        checksums of its tensors are not tested and its manifest is read at first use, which suits a
        file that has not left this machine.
        """
        self.path = Path(path).expanduser()
        self.temporary, self.verified = temporary, verify
        with self._reading():
            # The file stays open, so replacing the path later cannot mix two traces.
            self._file = self.path.open("rb")
            weakref.finalize(self, self._file.close)
            if temporary:
                weakref.finalize(self, self.path.unlink, missing_ok=True)
            self._require_zip()
            self._archive = zipfile.ZipFile(self._file)
        self._pieces = PieceReader(self._file, self._archive, verify)
        self._lock = threading.Lock()
        if verify:
            _ = self.manifest

    @cached_property
    def manifest(self) -> Manifest:
        with self._reading():
            return read_manifest(self._archive, str(self.path))

    def _require_zip(self) -> None:
        """A file that never was a trace is not a damaged one."""
        start = self._file.read(HEADER_LENGTH.size + 1)
        if start.endswith(b"{") and not start.startswith(b"PK") and b"\0" in start:
            raise UsageError(
                f"{self.path} is a safetensors file, not a workbench trace. For weights, name "
                "their folder as the model; for a trace, run `workbench capture`."
            )
        if not (b"PK".startswith(start[:2]) or zipfile.is_zipfile(self._file)):
            raise UsageError(
                f"{self.path} is not a workbench trace. Make one with `workbench capture`."
            )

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
            *(DamagedError, MsgspecError, zipfile.BadZipFile, zlib.error),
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

    @property
    def failed_to_load(self) -> bool:
        return self.manifest.outcome.stage == "load"

    @property
    def is_logprobs(self) -> bool:
        return self.manifest.detail.level == LOGPROBS

    @property
    def is_translated(self) -> bool:
        """Whether it is a port's run or a dump, put into the model's names."""
        return self.manifest.effective.get("engine") in (PORT, DUMP)

    def is_result(self, record: Record) -> bool:
        """Whether a module that ran on example tensors returned this."""
        return self.manifest.model.output == "example" and record.place[::2] == (EXAMPLE, "out")

    @property
    def generates(self) -> bool:
        """Whether its output is the logits of the next token."""
        return self.manifest.model.output == "tokens"

    @cached_property
    def digest(self) -> str:
        """Of the file's contents, by way of each member's checksum."""
        members = [(m.filename, m.file_size, m.CRC) for m in self._archive.infolist()]
        return hashlib.sha256(repr(members).encode()).hexdigest()

    def fileno(self) -> int:
        return self._file.fileno()

    def save(self, path: PathLike) -> Path:
        """Copy the trace to `path`."""
        with self._lock, replacing(path) as file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)
        return Path(path).expanduser()

    def save_images(self, folder: PathLike = ".") -> list[Path]:
        """Write the prompts' images into a folder, under the names that reports give them."""
        paths = []
        for name, data in images.files(s.prompt for s in self.manifest.sequences).items():
            paths.append(Path(folder).expanduser() / name)
            with replacing(paths[-1]) as file:
                file.write(data)
        return paths

    @cached_property
    def modules(self) -> dict[str, Module]:
        return {module.name: module for module in self.manifest.modules}

    @cached_property
    @young_collections_only()
    def _lowest(self) -> dict[tuple[int, Key], Record]:
        """By run and key, in execution order: the record of the lowest rank that has one."""
        if self._ranks:
            records = [ranks[0] for ranks in self._ranks.values()]
        else:
            records = list(self._with_recorded_owners())
        index: dict[tuple[int, Key], Record] = {}
        for record in sorted(records, key=attrgetter("order")):
            index.setdefault((record.run, record.key), record)
        return index

    @cached_property
    @young_collections_only()
    def _ranks(self) -> dict[tuple[int, Key], list[Record]]:
        """The same with every rank's record. Empty for a trace of one rank."""
        index: dict[tuple[int, Key], list[Record]] = {}
        records = self._with_recorded_owners() if self.manifest.ranks > 1 else ()
        for record in sorted(records, key=attrgetter("rank", "order")):
            index.setdefault((record.run, record.key), []).append(record)
        return index

    def _with_recorded_owners(self) -> Iterable[Record]:
        """A module whose output was never recorded is judged with the one around it, which thus
        answers for what it hands its children.
        """
        tensors = self.manifest.tensors
        recorded = {record.module for record in tensors if record.io == "out"}
        silent = self.modules.keys() - recorded
        if not silent or self.failed or self.manifest.detail.filters:
            return tensors
        around = {
            name: outer for name in silent if (outer := enclosing(name, recorded)) is not None
        }
        keeps = "in" if self.manifest.detail.compiled else None  # see `spans`
        return (
            replace(r, parent=around[r.parent]) if r.parent in around and r.io != keeps else r
            for r in tensors
        )

    def records(self, run: int = 0) -> list[Record]:
        """One record for each tensor of a run, in execution order: that of its lowest rank."""
        return [record for record in self._lowest.values() if record.run == run]

    def of_run(self, run: int) -> Trace:
        """One of the repeats, as a trace of its own."""
        view = Trace.__new__(Trace)
        tensors = tuple(replace(r, run=0) for r in self.manifest.tensors if r.run == run)
        detail = replace(self.manifest.detail, repeats=1)
        self.share_file(view, replace(self.manifest, tensors=tensors, detail=detail))
        vars(view)["digest"] = f"{self.digest}/{run}"
        return view

    def share_file(self, view: Trace, manifest: Manifest) -> None:
        """Make `view` a trace of this one's file, with other records."""
        vars(view).update({k: v for k, v in vars(self).items() if k not in _OF_ONE_RUN})
        vars(view).update(manifest=manifest, _owner=self)  # the file closes with its owner

    def find(self, key: Key, run: int = 0) -> list[Record]:
        """Every rank's record of one tensor; none if it was not recorded."""
        lowest = self._lowest.get((run, key))
        return self._ranks.get((run, key)) or [lowest] if lowest else []

    def on_rank(self, key: Key, rank: int) -> Record | None:
        """That rank's record of a tensor, or else the lowest rank's."""
        lowest = self._lowest.get((0, key))
        if lowest is None or lowest.rank == rank:
            return lowest
        return next((record for record in self.find(key) if record.rank == rank), lowest)

    @cached_property
    def sites(self) -> dict[str, list[Record]]:
        """Each module's outputs over all steps, in the order in which the modules finish."""
        outputs = [record for record in self.records() if record.io == "out"]
        # A vision tower runs first, even if the first prompt has no image.
        pictured = next((record.step for record in outputs if record.on_patches), None)
        sites: dict[str, list[Record]] = {r.module: [] for r in outputs if r.step == pictured}
        for record in outputs:
            sites.setdefault(record.module, []).append(record)
        return sites

    @cached_property
    def spans(self) -> dict[str, list[Record]]:
        """The compiled modules, which have no outputs here, with the inputs that they hand on."""
        spans: dict[str, list[Record]] = {}
        for record in self.records() if self.manifest.detail.compiled else ():
            if record.io == "in" and record.parent is not None and record.parent not in self.sites:
                spans.setdefault(record.parent, []).append(record)
        return spans

    @property
    def is_rollouts(self) -> bool:
        return self.manifest.effective.get("engine") == ROLLOUTS

    def output_before(self, end: Record) -> Record | None:
        """The last output that was recorded before this record, in its step."""
        earlier = takewhile(lambda record: record.key != end.key, self.records())
        outputs = [r for r in earlier if (r.step, r.io) == (end.step, "out")]
        return outputs[-1] if outputs else None

    @cached_property
    def judged(self) -> dict[str, list[Record]]:
        """The `sites` and the `spans`: each module that answers for some record, with those."""
        if not self.spans:
            return self.sites
        return dict(sorted({**self.sites, **self.spans}.items(), key=lambda one: one[1][0].order))

    @property
    def logits(self) -> list[Record]:
        """For each step, the record of the logits, or at the fingerprint level of the best."""
        slot = TOP if self.manifest.detail.level in ("fingerprint", LOGPROBS) else PRIMARY
        found = [r for r in self.sites.get(ROOT, []) if r.slot == slot and r.stream is not None]
        return [r for r in found if r.axes == found[0].axes]  # a failed step's can be misshapen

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
        """One rank's tensor, as recorded. It may be a map of the file: clone one to keep it."""
        return self.read_flat(record, 0, math.prod(record.shape)).view(record.shape)

    def read_flat(self, record: Record, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor, from only the chunks needed."""
        size, total = CHUNK_BYTES // ITEM_BYTES[record.dtype], math.prod(record.shape)
        stop = min(stop, total)
        if record.pack is not None:
            (key, count), skipped = record.pack, (record.data - record.pack[0]) * total
            return self._piece(record, 0, key, count * total, skipped + start, skipped + stop)

        def piece(first: int) -> torch.Tensor:
            length = min(size, total - first)
            part = (max(start - first, 0), min(stop - first, length))
            return self._piece(record, first // size, record.data, length, *part)

        firsts = range(start - start % size, stop, size)
        if len(firsts) == 1:
            return piece(firsts[0])
        values = torch.empty(stop - start, dtype=getattr(torch, record.dtype), device="cpu")
        for first in firsts:
            values[max(first - start, 0) : first + size - start] = piece(first)
        return values

    def read_pack(self, record: Record) -> torch.Tensor:
        """`[tensors, *shape]`: all that were stored together with this one."""
        key, count = record.pack or (record.data, 1)
        length = count * math.prod(record.shape)
        return self._piece(record, 0, key, length, 0, length).view(count, *record.shape)

    def _piece(
        self, record: Record, index: int, key: int, length: int, start: int, stop: int
    ) -> torch.Tensor:
        try:
            place = (record.rank, record.chunks[index], key, record.dtype, length)
            with self._lock:
                return self._pieces.read(place, start, stop)
        except Exception:
            with self._reading():  # entered only now, as it costs more than a small read
                raise

    def _holders(self, record: Record) -> list[Record]:
        """One record for each shard, in order. This one stands for its own."""
        holders = {r.shard.index: r for r in self.find(record.key, record.run)[::-1] if r.shard}
        holders |= {record.shard.index: record} if record.shard else {}
        return [holders[index] for index in sorted(holders)]

    def whole(self, record: Record) -> torch.Tensor:
        """The tensor with its shards joined. Of a replicated tensor, this rank's copy."""
        if record.shard is None:
            return self.read(record)
        pieces = [self.read(holder) for holder in self._holders(record)]
        with self._reading():
            return shards.join(pieces, record.shard) if record.form == "values" else combine(pieces)

    def read_rows(self, record: Record, start: int, stop: int, joined: bool = True) -> torch.Tensor:
        """`[tokens, features]`. Where the tokens lead, no other rows are read."""
        lead, shard = len(record.axes), record.shard if joined else None
        plain = shard is None or (record.form == "values" and shard.axis >= lead)
        if record.axes != tuple(range(lead)) or not plain:
            tensor = self.whole(record) if shard else self.read(record)
            return token_rows(tensor, record.axes)[start:stop]

        def span(of: Record) -> torch.Tensor:
            width = math.prod(of.shape[lead:])
            return self.read_flat(of, start * width, stop * width).view(-1, *of.shape[lead:])

        if shard is None:
            width = math.prod(record.shape[lead:])
            return self.read_flat(record, start * width, stop * width).view(-1, width)
        with self._reading():
            pieces = [span(holder) for holder in self._holders(record)]
            return shards.join(pieces, replace(shard, axis=shard.axis - lead + 1)).flatten(1)

    def output(self, module: str, step: int = 0) -> torch.Tensor:
        """A copy of a module's first output in one step."""
        found = self.find((step, module, 0, "out", PRIMARY))
        if not found or found[0].form != "values":
            raise UsageError(f"The trace has no values of {module!r} in step {step}. See .sites.")
        return self.whole(found[0]).clone()
