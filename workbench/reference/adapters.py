"""The adapter that a trace was made with, if it is here and unchanged."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from workbench.checkpoint.adapter import Adapter, adapter_at_hand
from workbench.runner.sides import Side
from workbench.trace.reader import Trace

_HELD_IN = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def adapter_of(trace: Trace, sides: Iterable[Side]) -> Adapter | None:
    """It is looked for where the trace says, and where any side does. Nothing is fetched."""
    model = trace.manifest.model
    if model.adapter_digest is None:
        return None
    names = [model.adapter]
    for side in sides:
        names += [side.trace.manifest.model.adapter if side.trace else side.config.lora]
    here = (adapter_at_hand(name, model.adapter_revision) for name in dict.fromkeys(names))
    found = next((one for one in here if one and one.digest() == model.adapter_digest), None)
    return found and found.held_in(_HELD_IN.get(trace.manifest.effective.get("lora_dtype", "")))
