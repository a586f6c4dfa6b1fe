"""A sound model to borrow modules from, built inside a worker from a checkpoint."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.task import Task


def from_checkpoint(
    task: Task, dtype: torch.dtype, attention: str, device: torch.device
) -> nn.Module:
    folder = Path(str(task.reference))
    model = empty_model(load_config(folder), attention)
    return LazyModel(model, CheckpointWeights(folder, model), dtype, device).model
