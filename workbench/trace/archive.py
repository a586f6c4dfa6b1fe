"""Seal the spools of a run, finished or not, into one trace file."""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workbench import __version__
from workbench.base.files import PathLike, replacing
from workbench.base.privacy import Scrubber
from workbench.base.text import strict_json
from workbench.trace.schema import FORMAT, MANIFEST, VERSION, Outcome, chunk_name
from workbench.trace.spool import JOURNAL

_SCRUBBED = ("model", "requested", "effective", "environment", "outcome", "labels", "operations")


def read_journal(folder: Path, rank: int) -> dict[str, Any]:
    """The manifest fields that one rank has written so far."""
    fields: dict[str, Any] = {"tensors": [], "steps": []}
    journal = folder / f"rank{rank}" / JOURNAL
    for line in journal.read_bytes().splitlines() if journal.exists() else []:
        try:
            entry = json.loads(line)
        except ValueError:  # the process died in the middle of this line
            break
        fields["tensors"] += entry.pop("tensors", [])
        fields["steps"] += [entry.pop("step")] if "step" in entry else []
        fields.update(entry)
    return fields


def seal(
    folder: Path, out: PathLike, requested: dict[str, str], outcome: Outcome, ranks: int = 1
) -> None:
    """Move the spools under `folder` into the trace `out`."""
    journals = [read_journal(folder, rank) for rank in range(ranks)]
    steps = max((journal["steps"] for journal in journals), key=len)
    tensors = [record for journal in journals for record in journal["tensors"]]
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
    manifest["tensors"] = tensors
    text = json.dumps(manifest, allow_nan=False, separators=(",", ":"))
    chunks = {chunk_name(r["rank"], index) for r in tensors for index in r["chunks"]}
    with replacing(out) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED)
        for name in sorted(chunks):
            archive.writestr(name, (folder / name).read_bytes())
            (folder / name).unlink()  # so that the disk never holds the trace twice
