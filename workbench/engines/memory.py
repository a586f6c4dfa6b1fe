"""Before a model is loaded: refuse a run that cannot fit even if all memory were free."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from collections.abc import Sequence as Many
from contextlib import suppress
from pathlib import Path

import torch

from workbench.base.errors import UsageError
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.files import TensorFiles
from workbench.config.settings import Config
from workbench.engines.sizing import item_bytes, size_words
from workbench.trace.schema import ITEM_BYTES, SAFETENSORS_DTYPES, Sequence

_STORED_BYTES = {code: ITEM_BYTES[name] for name, code in SAFETENSORS_DTYPES.items()}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            total = min(total, int(Path(path).read_text()))
    return total


def gpu_bytes(config: Config) -> int:
    cards = range(0 if config.device == "cpu" else torch.cuda.device_count())
    return sum(torch.cuda.get_device_properties(card).total_memory for card in cards)


def weight_bytes(config: Config, folder: Path) -> int:
    total = 0
    for entry in TensorFiles(folder).entries.values():
        is_cast = "F" in entry.dtype and "F8" not in entry.dtype and config.dtype != "auto"
        item = ITEM_BYTES[config.dtype] if is_cast else _STORED_BYTES.get(entry.dtype, 1)
        total += math.prod(entry.shape) * item
    return total


def pass_bytes(config: Config, model: Mapping[str, object], sequences: Many[Sequence]) -> int:
    """A prefill's largest tensor: the logits, or the scores of eager attention in float32."""
    batch = min(config.batch or len(sequences), len(sequences))
    tokens = max(len(sequence.prompt_ids) for sequence in sequences)
    rows = 1 if model.get("is_encoder_decoder") else tokens
    logits = rows * (dimension(model, "vocabulary") or 0) * item_bytes(config, model)
    scores = tokens**2 * (dimension(model, "heads") or 0) * 4 if config.attention == "eager" else 0
    return batch * max(logits, scores)


def require_memory(
    config: Config, folder: Path, layers: int | None, on_gpus: int, work: int = 0
) -> None:
    """`layers` is the checkpoint's depth, and `work` what a pass needs beside the weights."""
    if config.args:  # arguments may offload, quantise, or use other nodes
        return
    each = weight_bytes(config, folder) / (layers or 1)
    weights, total = each * (config.layers or layers or 1), host_bytes() + on_gpus
    here = f"this machine has {size_words(total)} of memory"
    if weights > total:
        raise UsageError(
            f"The weights take about {size_words(weights)}, and {here}. "
            f"Add layers={max(1, int(total / 2 // each))} to both sides."
        )
    if weights + work > total:
        options = [] if config.batch == 1 else ["batch=1"]
        options += ["attention=sdpa"] if config.attention == "eager" else []
        raise UsageError(
            f"The weights take about {size_words(weights)} and a pass {size_words(work)} more, and "
            f"{here}. Use {', '.join([*options, 'a shorter prompt'])} or layers=N."
        )
