"""What releases of transformers before version 5 need in order to be a side."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from torch import nn

from workbench.base.errors import UsageError
from workbench.engines.generation import Batch, Generator, Ids
from workbench.engines.stepping import decode_rows, text_config
from workbench.recorder.tap import KEEP_NAMES
from workbench.trace.schema import Step


def is_older() -> bool:
    return int(metadata.version("transformers").partition(".")[0]) < 5


class ThroughGenerate(Generator):
    """There a family's cache, and its positions in it, are made by `generate` and not by `forward`.
    So `generate` drives the steps, and is handed each token to go on with.
    """

    def cached(
        self,
        batch: Batch,
        new_tokens: int,
        forced: Ids | None = None,
        before: Callable[[Step], Step] = lambda step: step,
    ) -> list[list[int]]:
        model: Any = self._model
        is_plain = self._generates and self._start is None and self._kv_cache is None
        if not is_plain or self.images(batch.prompts[0]):
            return super().cached(batch, new_tokens, forced, before)
        step = Step(0, batch.number, self._prefill(batch, [[] for _ in batch.ids]))
        rows = step.streams["decoder"]
        chosen: list[list[int]] = [[] for _ in batch.ids]

        def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if tuple(kwargs["input_ids"].shape) != step.streams["decoder"].shape:
                raise UsageError("This release keeps no cache for this model. Add cache=off.")
            before(step)
            return args, kwargs | {name: 0 for name in KEEP_NAMES if name in kwargs}

        def leave(module: nn.Module, args: object, output: Any) -> None:
            if self.on_logits is not None:
                self.on_logits(step, output.logits)
            for tokens, token in zip(chosen, output.logits[:, -1].argmax(-1).tolist()):
                tokens.append(token)

        def go_on(history: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal step
            at = len(chosen[0]) - 1
            fed = [tokens[at] for tokens in (forced if forced and new_tokens else chosen)]
            following = decode_rows(step.streams["decoder"], fed)
            step = dataclasses.replace(step, streams={"decoder": following})
            only = torch.tensor(fed, device=scores.device)[:, None]
            return torch.full_like(scores, -math.inf).scatter(1, only, 0.0)

        own = model.generation_config
        kinds = (getattr(config, "cache_implementation", None) for config in (own, model.config))
        model.generation_config = type(own)(
            max_new_tokens=max(new_tokens, 1),
            pad_token_id=self._pad,
            eos_token_id=text_config(model).vocab_size,  # type: ignore[attr-defined]
            cache_implementation=next(filter(None, kinds), None),
        )
        ids, padding = (torch.tensor(x).view(rows.shape) for x in (rows.token, rows.padding))
        try:
            with (
                model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
                model.register_forward_hook(leave),
            ):
                mask = (~padding).long().to(self._device)
                model.generate(ids.to(self._device), attention_mask=mask, logits_processor=[go_on])
        finally:
            model.generation_config = own
        return [tokens[:new_tokens] for tokens in chosen]
