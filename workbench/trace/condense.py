"""Keep each of a fingerprint trace's tensors once, so that its size does not grow with the ranks.

Shards are added up and equal copies are dropped. Wherever the ranks tell different stories, by
copies that differ or by an inf or NaN that only some hold, every rank's record stays.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from workbench.base.files import PathLike
from workbench.trace.archive import seal
from workbench.trace.fingerprint import BOUNDS
from workbench.trace.reader import Trace
from workbench.trace.schema import CHUNK_BYTES, Record, Shard
from workbench.trace.spool import DIRECT_BYTES, Spool
from workbench.trace.writer import Stored


def _ranks_agree(trace: Trace, records: list[Record]) -> bool:
    holders: dict[Shard | None, torch.Tensor] = {}
    for record in records:
        values = trace.read(record)
        first = holders.setdefault(record.shard, values)
        if values.shape != first.shape or not bool(((values == first) | _nan(values, first)).all()):
            return False
    shard = records[0].shard
    if shard is None or records[0].form != "fingerprint":
        return list(holders) == [None]
    bad = [~values[:, BOUNDS].isfinite().all(1) for values in holders.values()]
    complete = None not in holders and len(holders) == shard.count
    return complete and all(torch.equal(rows, bad[0]) for rows in bad)


def _nan(one: torch.Tensor, two: torch.Tensor) -> torch.Tensor:
    return one.isnan() & two.isnan()


def condense(trace: Trace, folder: Path, out: PathLike) -> None:
    """Write `trace` again as `out`, by way of spools in `folder`."""
    manifest = trace.manifest
    runs = range(manifest.detail.repeats)
    # A tensor is treated alike in all runs, since they are compared rank by rank.
    apart = {
        record.key
        for run in runs
        for record in trace.records(run)
        if not _ranks_agree(trace, trace.find(record.key, run))
    }
    with ExitStack() as stack:
        spools = [stack.enter_context(closing(Spool(folder, r))) for r in range(manifest.ranks)]
        stored: dict[object, Stored] = {}
        templates: dict[Record, int] = {}

        packs: dict[tuple[int, object], dict[Stored, torch.Tensor]] = {}

        def store(record: Record, values: torch.Tensor) -> Stored:
            """Small tensors are packed, as the recorder does it."""
            if values.nbytes >= DIRECT_BYTES:
                return spools[record.rank].store(values)
            like = (record.rank, (record.run, record.step, record.form, values.shape, values.dtype))
            packs.setdefault(like, {})[handle := Stored()] = values
            if (len(packs[like]) + 1) * values.nbytes > CHUNK_BYTES:
                write_pack(like)
            return handle

        def write_pack(like: tuple[int, object]) -> None:
            pack = packs.pop(like)
            spools[like[0]].store_stack(torch.stack(list(pack.values())), list(pack), (), None)

        def keep(
            new: Record, sources: list[Record], read: Callable[[Record], torch.Tensor]
        ) -> None:
            identity = tuple((r.rank, r.data, r.shard) for r in sources)  # aliases stay aliases
            if identity not in stored:
                stored[identity] = store(new, read(sources[0]))
            spool = spools[new.rank]
            template = dataclasses.replace(
                new, step=0, run=0, order=0, data=0, chunks=(), pack=None
            )
            if template not in templates:
                templates[template] = spool.template(template)
            spool.add((templates[template], new.step, new.run, new.order, stored[identity]))

        fields = {
            k: v for k, v in vars(manifest).items() if k not in ("version", "steps", "tensors")
        }
        spools[0].note(**fields)
        for step in manifest.steps:
            spools[0].begin(step)
        for run in runs:
            for first in trace.records(run):
                ranks = trace.find(first.key, run)
                if first.key in apart:
                    for record in ranks:
                        keep(record, [record], trace.read)
                else:
                    keep(_joined(first), ranks, trace.whole)
        for like in list(packs):
            write_pack(like)
    seal(folder, out, manifest.requested, manifest.outcome, manifest.ranks)


def _joined(record: Record) -> Record:
    if record.shard is None or record.features is None:
        return record
    return dataclasses.replace(record, shard=None, features=record.features * record.shard.count)
