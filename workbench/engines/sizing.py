"""Before a run: how much disk its trace needs, and which level fits."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from collections.abc import Mapping
from collections.abc import Sequence as Many
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.checkpoint.architecture import dimension
from workbench.config.selection import Selection
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.engines.task import Task
from workbench.trace.limit import limit_gib
from workbench.trace.schema import ITEM_BYTES, LOGPROBS, Sequence

_FINGERPRINT_BYTES = 800  # for each layer and token: some 16 tensors of 11 float32
_SIDES = 2  # the other side's trace needs as much room


def size_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def item_bytes(config: Config, model: Mapping[str, object]) -> int:
    return ITEM_BYTES.get(str(model.get("dtype")) if config.dtype == "auto" else config.dtype, 4)


def trace_bytes(
    model: Mapping[str, object], task: Task, tokens: int, item: int, level: str, ranks: int = 1
) -> int:
    """An estimate, from the tensors that a usual block makes for each token. Each of the `ranks`
    keeps its own copy of those that are not split.
    """
    layers, width = dimension(model, "layers") or 1, dimension(model, "width") or 0
    if level == "fingerprint":
        return tokens * (layers + 1) * _FINGERPRINT_BYTES * task.repeats * ranks
    kv = width * (dimension(model, "kv_heads") or 1) // (dimension(model, "heads") or 1)
    block = (2 + 6 * ranks) * width + 2 * kv + 4 * (dimension(model, "mlp") or 4 * width)
    selection = Selection(layers=task.filters.get("layers"))
    chosen = sum(selection.selects("", layer) for layer in range(layers))
    copied = (layers - chosen) * width + (dimension(model, "vocabulary") or 0)
    per_token = chosen * block + ranks * copied
    return tokens * per_token * item * task.repeats


def room_for_a_trace(folder: Path | None = None) -> float:
    free = shutil.disk_usage(folder or tempfile.gettempdir()).free
    return min(free / _SIDES, limit_gib() * 2**30)


def fitted(
    task: Task, config: Config, model: Mapping[str, object], sequences: Many[Sequence], folder: Path
) -> tuple[Task, list[str]]:
    """The task at a level that fits the disk, and a label if that is not the full one."""
    if task.level in ("logits", LOGPROBS):
        return task, []
    longest = max(len(sequence.prompt_ids) for sequence in sequences) + task.new_tokens
    low, high = task.filters.get("tokens", (0, longest))
    if low >= longest:
        raise UsageError(f"only_tokens selects nothing: there are at most {longest} positions.")
    tokens = len(sequences) * min(longest, high - low + 1)
    room = room_for_a_trace(folder)
    item, replicas = item_bytes(config, model), spec_of(config).replicas(config)
    needs = {
        level: trace_bytes(model, task, tokens, item, level, config.tp) * replicas
        for level in ("full", "fingerprint")
    }
    facts = f"A full trace would take about {size_words(needs['full'])}, and {size_words(room)} fit"
    for level in needs if task.level == "auto" else [task.level]:
        if needs[level] <= room:
            reduced = task.level == "auto" and level != "full"
            return dataclasses.replace(task, level=level), [f"fingerprint level: {facts}"] * reduced
    option = "--level fingerprint" if needs["fingerprint"] <= room else "--only-tokens 0-63"
    raise UsageError(f"{facts} here. Add {option} or --only-layers, or point TMPDIR at more space.")
