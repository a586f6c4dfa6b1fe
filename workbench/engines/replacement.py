"""A reference model to borrow modules from, built inside a worker from a checkpoint."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.task import Task


def from_checkpoint(
    task: Task,
    dtype: torch.dtype,
    attention: str,
    device: torch.device,
    trusted: Path | None = None,
) -> nn.Module:
    """`trusted` is the one folder whose own code may run."""
    folder = Path(str(task.reference))
    trust = folder == trusted
    model = empty_model(load_config(folder, trust), attention, trust_remote_code=trust)
    return LazyModel(model, CheckpointWeights(folder, model), dtype, device).model
