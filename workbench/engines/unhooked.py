"""Hold a captured run against the same tokens run as the user runs them: no hooks, and compiled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from workbench.engines.stepping import image_arguments, input_device
from workbench.recorder.modules import is_library_code
from workbench.trace.fingerprint import PROJECTIONS, estimated_error, fingerprint, top_logits
from workbench.trace.images import Images
from workbench.trace.rows import row_blocks
from workbench.trace.schema import UNRELATED, Sequence, Step

_REDUCED_AT_ONCE = 2**22  # elements
_PRINT = 3 + PROJECTIONS  # columns
_GENERATING = (
    "forward",
    "generate",
    "prepare_inputs_for_generation",
    "_sample",
    "_update_model_kwargs_for_generation",
)
Place = tuple[int, int]  # a prompt, and a position in it


def runs_the_same_under_hooks(model: nn.Module) -> bool:
    """Whether this is transformers' own eager code throughout, which a hook cannot change.

    For such a model the captured run is the user's run, and a second one would prove nothing.
    """
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return (
        attention in ("eager", "sdpa")
        and not has_own_generate(model)
        and all(
            is_library_code(module)
            and not (module._forward_hooks or module._forward_pre_hooks)
            and not (vars(module).get("forward") or vars(module).get("_compiled_call_impl"))
            for module in model.modules()
        )
    )


def has_own_generate(model: nn.Module) -> bool:
    """Whether `generate` takes a path through code that is not transformers'. Stepping does not."""
    methods = [getattr(model, name, None) for name in _GENERATING]
    homes = (getattr(m, "__module__", None) or "" for m in methods if m)
    is_generator = hasattr(model, "generate") and hasattr(model, "generation_config")
    return is_generator and not all(home.startswith("transformers.") for home in homes)


class LogitLog:
    """A few numbers for each token of a run. They stay on the device until the run is over."""

    def __init__(self) -> None:
        self._steps: list[tuple[list[Place | None], torch.Tensor]] = []

    def __call__(self, step: Step, logits: torch.Tensor) -> None:
        rows = step.streams["decoder"]
        cells = zip(rows.prompt, rows.position, rows.padding)
        self.add([None if pad else (prompt, at) for prompt, at, pad in cells], logits.flatten(0, 1))

    def add(self, places: list[Place | None], rows: torch.Tensor) -> None:
        unmasked = (
            b.float().nan_to_num(math.nan, math.inf, 0.0)
            for b in row_blocks(rows, _REDUCED_AT_ONCE)
        )
        prints = torch.cat([fingerprint(block) for block in unmasked])
        self._steps.append((places, torch.cat([prints, top_logits(rows)], 1)))

    def _rows(self) -> dict[Place, torch.Tensor]:
        pairs = (pair for places, rows in self._steps for pair in zip(places, rows.cpu()))
        return {place: row for place, row in pairs if place is not None}

    def held_against(self, unhooked: LogitLog, sequences: list[Sequence]) -> list[Sequence]:
        """The sequences, with how far the two runs are apart on each, unless it was further yet."""
        ours, theirs, held = self._rows(), unhooked._rows(), list(sequences)
        places: dict[int, list[Place]] = {}
        for place in ours.keys() & theirs.keys():
            places.setdefault(place[0], []).append(place)
        for prompt, own in places.items():
            error, deficit = _apart(
                *(torch.stack([rows[p] for p in own]) for rows in (ours, theirs))
            )
            earlier = held[prompt]
            error, deficit = (
                max(error, earlier.unhooked_error or 0),
                max(deficit, earlier.unhooked_deficit or 0),
            )
            held[prompt] = replace(earlier, unhooked_error=error, surprise=deficit)
        return held


def _apart(captured: torch.Tensor, other: torch.Tensor) -> tuple[float, float]:
    """At worst: the relative error, and how far below our best logit the other's choice lies."""
    same = ((captured == other) | (captured.isnan() & other.isnan()))[:, :_PRINT].all(-1)
    error = estimated_error(other[:, :_PRINT], captured[:, :_PRINT]).clamp(max=UNRELATED)
    best, k = captured[:, _PRINT:], (captured.shape[1] - _PRINT) // 2
    chosen = best[:, k:-1] == other[:, _PRINT + k, None]
    deficit = (best[:, 0] - best[:, :k].where(chosen, best[:, k - 1 : k]).amax(-1)).nan_to_num()
    return float(error.masked_fill(same, 0).max()), float(deficit.masked_fill(same, 0).max())


def through_generate(
    model: Any, captured: LogitLog, sequences: list[Sequence], images: Images
) -> list[Sequence]:
    """Feed the same tokens through the model's own `generate`, with its settings set aside."""
    log, config, held = LogitLog(), model.generation_config, list(sequences)
    starts = {n: getattr(config, n, None) for n in ("decoder_start_token_id", "bos_token_id")}
    for index, sequence in enumerate(sequences):
        ids, fed = torch.tensor([sequence.prompt_ids], device=input_device(model)), sequence.fed_ids
        left, pictured = iter(fed), image_arguments(model, images(index), ids.device)

        def force(
            history: torch.Tensor,
            logits: torch.Tensor,
            index: int = index,
            left: Iterator[int] = left,
        ) -> torch.Tensor:
            log.add([(index, history.shape[1] - 1)], logits)
            forced = torch.full_like(logits, -math.inf)
            forced[:, next(left)] = 0
            return forced

        if fed:
            model.generation_config = type(config)(
                max_new_tokens=len(fed), pad_token_id=0, **starts
            )
            try:
                text = model.generate(
                    ids, attention_mask=torch.ones_like(ids), logits_processor=[force], **pictured
                )
            except (
                Exception
            ):  # the user would meet this too, and it is no fault of the captured run
                text = ids[:, :0]
            finally:
                model.generation_config = config
            if tuple(text[0, -len(fed) :].tolist()) != fed:
                held[index] = replace(sequence, unhooked_error=UNRELATED)
    return captured.held_against(log, held)
