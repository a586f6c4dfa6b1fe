"""Seal the spools of a run, finished or not, into one trace file."""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from workbench import __version__
from workbench.base.files import PathLike, move, replacing, reporting_full_disk
from workbench.base.heap import young_collections_only
from workbench.base.privacy import Scrubber
from workbench.base.text import strict_json
from workbench.trace.schema import FORMAT, MANIFEST, VERSION, Outcome
from workbench.trace.writer import CHUNKS, JOURNAL, table_encoder

_SCRUBBED = ("model", "requested", "effective", "environment", "outcome", "labels", "operations")


@young_collections_only()
def read_journal(folder: Path, rank: int) -> dict[str, Any]:
    """The manifest fields that one rank has written so far."""
    fields: dict[str, Any] = {"table": {}, "steps": [], "chunks": {}}
    journal = folder / f"rank{rank}" / JOURNAL
    for line in journal.read_bytes().splitlines() if journal.exists() else []:
        try:
            entry = json.loads(line)
        except ValueError:  # the process died in the middle of this line
            break
        for name, cells in entry.pop("table", {}).items():
            fields["table"].setdefault(name, []).extend(cells)
        fields["steps"] += [entry.pop("step")] if "step" in entry else []
        fields["chunks"].update(entry.pop("chunks", {}))
        fields.update(entry)
    return fields


def seal(
    folder: Path, out: PathLike, requested: dict[str, str], outcome: Outcome, ranks: int = 1
) -> None:
    """Move the spools under `folder` into the trace `out`."""
    journals = [read_journal(folder, rank) for rank in range(ranks)]
    steps = max((journal["steps"] for journal in journals), key=len)
    tables = [journal.pop("table") for journal in journals]
    renumbered = _by_batch(steps, tables)
    outcome = replace(outcome, step=renumbered.get(outcome.step, outcome.step))
    places = [journal.pop("chunks") for journal in journals]
    closed = journals[0].pop("closed", False)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "created_by": f"numerics-workbench {__version__}",
        **journals[0],
        "requested": requested,
        "outcome": asdict(outcome),
        "ranks": ranks,
        "steps": steps,
    }
    scrubber = Scrubber(requested)
    for name in _SCRUBBED:
        if name in manifest:
            manifest[name] = scrubber.data(strict_json(manifest[name]))
    fields = json.dumps(manifest, allow_nan=False, separators=(",", ":")).encode()
    text = b'%s,"tables":%s}' % (fields.removesuffix(b"}"), table_encoder()(tables))
    if closed and ranks == 1:  # the spool is the trace already, but for its manifest
        with reporting_full_disk(out), zipfile.ZipFile(folder / "rank0" / CHUNKS, "a") as archive:
            archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED, 1)
        move(folder / "rank0" / CHUNKS, out)
        return
    with replacing(out) as file, zipfile.ZipFile(file, "w") as archive:
        for rank, chunks in enumerate(places):
            if chunks:
                _copy_chunks(folder / f"rank{rank}" / CHUNKS, chunks, archive)
        archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED, 1)


def _by_batch(steps: list[dict[str, Any]], tables: list[dict[str, Any]]) -> dict[int | None, int]:
    """Requests that shared passes took turns. Put each one's steps together, as a replay runs them,
    and give their new numbers.
    """
    turns = [batch for batch, _ in groupby(step["batch"] for step in steps)]
    if turns == sorted(set(turns)):
        return {}
    steps.sort(key=lambda step: step["batch"])
    numbers: dict[Any, int] = {step["index"]: n for n, step in enumerate(steps)}
    for step in steps:
        step["index"] = numbers[step["index"]]
    tables = [table for table in tables if table]
    for table in tables:
        table["step"] = [numbers.get(step, step) for step in table["step"]]
    keys = [list(zip(table["run"], table["step"], table["order"])) for table in tables]
    orders = {key: n for n, key in enumerate(sorted({key for own in keys for key in own}))}
    for table, own in zip(tables, keys):
        table["order"] = [orders[key] for key in own]
    return numbers


def _copy_chunks(spool: Path, chunks: dict[str, list[int]], archive: zipfile.ZipFile) -> None:
    with spool.open("rb") as source:
        for name, (offset, size) in chunks.items():
            source.seek(offset)
            archive.writestr(name, source.read(size))
    spool.unlink()
