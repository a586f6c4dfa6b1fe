"""Carry a rank's own exception out of an engine, which reports only that it failed to start."""

from __future__ import annotations

import dataclasses
import json
import traceback
from pathlib import Path
from typing import Any

import torch

from workbench.base.errors import root_cause
from workbench.recorder.failure import from_exception
from workbench.trace.schema import Outcome, block_of

_TENSORS = (
    "weight",
    "bias",
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_packed",
    "weight_zero_point",
    "weight_shape",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "k_scale",
    "v_scale",
)


def _loading(error: BaseException) -> tuple[str | None, str]:
    """The module, and words on the tensor being loaded, from the loader's own variables."""
    module = tensor = None
    shapes: dict[str, Any] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        local = frame.f_locals
        names = (local.get(key) for key in ("name", "weight_name", "base_prefix"))
        for name in (n for n in names if isinstance(n, str) and n.rpartition(".")[2] in _TENSORS):
            if not (tensor and f".{tensor}".endswith(f".{name}")):
                tensor, shapes = name, {}  # outer frames may still hold the tensor before
        if isinstance(local.get("self"), torch.nn.Module):
            module = getattr(local["self"], "prefix", None) or module
        for key, words in (("loaded_weight", "in the checkpoint"), ("param", "in the engine")):
            if isinstance(local.get(key), torch.Tensor):
                shapes.setdefault(words, list(local[key].shape))
    if isinstance(error, KeyError):  # it has no such tensor, and `param` is still the one before
        shapes.pop("in the engine", None)
    is_in_layer = module and block_of(module)[1] is not None
    if tensor and tensor.count(".") > (2 if module else 0) and not is_in_layer:
        module = tensor.rpartition(".")[0]  # it failed before it reached any one layer
    elif tensor and module:
        tensor = f"{module}.{tensor.rpartition('.')[2]}"
    sizes = ", ".join(f"{shape} {words}" for words, shape in shapes.items())
    is_known = tensor or module  # else the variables are those of a tensor that loaded well
    return (
        module,
        f" while loading {tensor or 'a tensor'} (shape {sizes})" if sizes and is_known else "",
    )


def save_failure(
    folder: Path,
    error: BaseException,
    rank: int | None,
    loaded: bool,
    module: str | None = None,
    step: int | None = None,
) -> None:
    outcome = dataclasses.replace(from_exception(error, loaded, module, step), rank=rank)
    if outcome.stage == "load":
        module, words = _loading(root_cause(error))
        outcome = dataclasses.replace(outcome, module=module, error=f"{outcome.error}{words}")
    (folder / f"failure{rank or 0}.json").write_text(json.dumps(dataclasses.asdict(outcome)))


def first_failure(folder: Path) -> Outcome | None:
    """The earliest, since the other ranks then fail only for want of it."""
    files = sorted(folder.glob("failure*.json"), key=lambda file: file.stat().st_mtime_ns)
    return Outcome(**json.loads(files[0].read_text())) if files else None
