"""How far healthy rounding takes this model from the truth: measured, by running a sound one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from workbench.checkpoint.lazy import LazyModel, plain_arithmetic
from workbench.engines.generation import Batch, Generator
from workbench.metrics.divergence import relative_error
from workbench.recorder.modules import hookable
from workbench.recorder.slots import map_tensors
from workbench.replay.replay import Replay
from workbench.trace.schema import PRIMARY, ROOT

BAND_TOKENS = 64


def _outputs(lazy: LazyModel, names: list[str], ids: tuple[int, ...]) -> dict[str, torch.Tensor]:
    outputs: dict[str, torch.Tensor] = {}

    def keep(name: str, slot: str, tensor: torch.Tensor) -> torch.Tensor:
        if slot == PRIMARY:
            outputs[name] = tensor.cpu().flatten(0, -2).clone()
        return tensor

    def hook(name: str, module: Any, args: Any, output: Any) -> None:
        map_tensors(output, partial(keep, name))

    modules = hookable(lazy.model)
    handles = [modules[n].register_forward_hook(partial(hook, n)) for n in names if n in modules]
    try:
        with plain_arithmetic(lazy.device):
            Generator(lazy.model).uncached(Batch(0, [0], [ids]), 1, [[0]])
    finally:
        for handle in handles:
            handle.remove()
    return outputs


def healthy_band(replay: Replay) -> dict[str, float]:
    """The worst token's error at each block and at the logits, on the start of the first prompt."""
    trace = replay.trace
    blocks = [n for n, m in trace.modules.items() if n in (ROOT, f"{m.stack}.{m.layer}")]
    ids = trace.manifest.sequences[0].prompt_ids[:BAND_TOKENS]
    try:
        truth = _outputs(replay.model(replay.precise), blocks, ids)
        lazy = replay.reference.model(replay.side, replay.dtype, "sdpa", as_loaded=True)
        sound = _outputs(lazy, blocks, ids)
    except Exception:  # the checkpoint has gone, or this dtype does not run: draw no band
        return {}
    errors = {name: relative_error(sound[name], truth[name]).max() for name in sound}
    return {name: float(error) for name, error in errors.items() if error.isfinite()}
