"""A token's values should not depend on what else is in its step. In some models' code they do."""

from __future__ import annotations

from functools import partial

import torch

from workbench.base.text import percent
from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import LazyModel, is_lookup, is_tokenwise, output_width
from workbench.crosschecks.end_to_end import few_logits, some_features, watching
from workbench.engines.stepping import Stepper
from workbench.metrics import tolerances as t
from workbench.metrics.align import row_count
from workbench.metrics.divergence import relative_error
from workbench.metrics.findings import Finding, SideName, at_module
from workbench.metrics.observation import Observation
from workbench.replay.recurrence import carrying_state
from workbench.replay.replay import Replay
from workbench.trace.images import recorded_images
from workbench.trace.schema import PRIMARY, ROOT

_FEATURES_KEPT = 32
_PRIME = 7919  # so that a mock layer's outputs draw on all its inputs


def batch_dependence(seen: Observation, replay: Replay) -> list[Finding]:
    """The reference runs over A's steps and over B's. That takes a read of the weights for each
    step, so a mock of it with no weights is asked first.
    """
    if seen.a.manifest.steps == seen.b.manifest.steps:
        return []
    if float(_errors(seen, replay, mock=True)[ROOT].max()) <= t.PAST_FP32 / t.CANCELS:
        return []
    errors = _errors(seen, replay, mock=False)
    if float(errors[ROOT].max()) <= t.PAST_FP32:
        return []
    name = next(name for name, error in errors.items() if float(error.max()) > t.PAST_FP32)
    token = seen.alignment.tokens[int((errors[name] > t.PAST_FP32).nonzero()[0])]
    worst = float(errors[name].max())
    widths = {
        s: max(step.streams["decoder"].shape[0] for step in x.manifest.steps)
        for s, x in seen.traces.items()
    }
    side: SideName = "a" if widths["a"] > widths["b"] else "b"
    what = (
        f"gives the same token values {percent(worst)} apart, depending on what else is in its step"
    )
    why = (
        "The reference does so too, so it is the model's own code that depends on the batch or "
        "on the length of a pass"
    )
    finding = at_module(seen.traces[side], side, name, "arithmetic", what, why)
    place = {"prompt": token.prompt, "position": token.position, "phase": token.phase}
    return [finding.replace(**place, error=worst, pattern=("batch",))]


def _errors(seen: Observation, replay: Replay, mock: bool) -> dict[str, torch.Tensor]:
    """For each module, `[aligned tokens]`. A dynamic RoPE keeps state, so each model is new."""
    values = []
    for side in seen.traces:
        lazy = replay.exact_model(torch.float32, replay.quick_attention)
        for module in lazy.model.modules() if mock else ():
            if is_tokenwise(module) or is_lookup(module):
                module.forward = partial(_mock, output_width(module), is_lookup(module))
        values.append(_values(seen, side, replay, lazy))
    a, b = values
    return {n: relative_error(b[n], a[n]) for n in b if n in a and a[n].shape == b[n].shape}


def _mock(width: int | None, is_lookup: bool, x: torch.Tensor, *routes: object) -> torch.Tensor:
    """Like a layer with weights, it works on each token alone and keeps sizes much as they are."""
    channels = torch.arange(1, (width or x.shape[-1]) + 1, device=x.device)
    if is_lookup:
        return (x[..., None] * channels % _PRIME + channels).float().sin()
    return x[..., channels * _PRIME % x.shape[-1]] * channels.square().remainder(_PRIME).sin()


def _values(
    seen: Observation, side: SideName, replay: Replay, lazy: LazyModel
) -> dict[str, torch.Tensor]:
    trace, model, kept = seen.traces[side], lazy.model, dict[str, torch.Tensor]()
    names = {n for n, m in replay.trace.modules.items() if m.layer is None or not m.leaf}

    def keep(step: int, name: str, tensor: torch.Tensor) -> None:
        record = trace.on_rank((step, name, 0, "out", PRIMARY), 0)
        if not (record and record.stream and record.is_float and _leads(tensor, row_count(record))):
            return
        numbers = torch.from_numpy(seen.alignment.numbers(trace, record))
        rows = some_features(tensor.reshape(len(numbers), -1), _FEATURES_KEPT).cpu()
        own = kept.setdefault(name, rows.new_zeros(len(seen.alignment.tokens), rows.shape[1]))
        if own.shape[1] == rows.shape[1]:
            own[numbers[numbers >= 0]] = rows[numbers >= 0]

    # The sides may have resized their images differently.
    stepper = Stepper(model, lazy.device, images=recorded_images(replay.trace))
    progress = replay.showing("comparing batches")
    with plain_arithmetic(lazy.device), carrying_state(model, trace), few_logits(model), progress:
        for step in trace.manifest.steps:
            replay.tick(step.index)
            with watching(model, names, partial(keep, step.index)):
                stepper(step)
    return kept


def _leads(tensor: torch.Tensor, tokens: int) -> bool:
    return tokens in (tensor.shape[:1].numel(), tensor.shape[:2].numel())
