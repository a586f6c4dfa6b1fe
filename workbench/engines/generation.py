"""Greedy or forced generation on a torch model, as a series of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from workbench.checkpoint.outputs import output_of
from workbench.engines.stepping import Stepper, decode_rows, input_device, prefill_rows, text_config
from workbench.formats.kv_cache import KvCache
from workbench.trace.images import Images, no_images
from workbench.trace.schema import Rows, Step

Ids = Sequence[Sequence[int]]
Call = Callable[..., object]


@dataclass(frozen=True)
class Batch:
    number: int
    prompts: Sequence[int]
    ids: Ids
    segments: Ids = ()  # token types, for the prompts that have them


class Generator:
    def __init__(
        self,
        model: nn.Module,
        kv_cache: KvCache | None = None,
        through: Call | None = None,
        images: Images = no_images,
    ) -> None:
        self._through, self.images = through, images
        self.last = 0  # with this, only so many positions of a pass get logits
        self.on_logits: Callable[[Step, torch.Tensor], None] | None = None
        self._model, self._kv_cache, self._device = model, kv_cache, input_device(model)
        config = getattr(model, "config", None)
        self._start: int | None = None
        self._generates = output_of(model) == "tokens"
        if self._generates and getattr(config, "is_encoder_decoder", False):
            starts = (getattr(config, f"{n}_token_id", None) for n in ("decoder_start", "bos"))
            self._start = next((token for token in starts if token is not None), 0)
        text = text_config(model)
        pad, size = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", 0)
        self._pad = pad if isinstance(pad, int) and 0 <= pad < size else 0

    def wrapped(self, around: Callable[[Call], Call]) -> Generator:
        call = around(self._model if self._through is None else self._through)
        return type(self)(self._model, self._kv_cache, call, self.images)

    def _stepper(self) -> Callable[[Step], torch.Tensor]:
        stepper = Stepper(
            self._model, self._device, self._kv_cache, self._through, self.images, self.last
        )

        def run(step: Step) -> torch.Tensor:
            logits = stepper(step)
            if self.on_logits is not None:
                self.on_logits(step, logits)
            return logits

        return run

    def _prefill(self, batch: Batch, continuation: Ids) -> dict[str, Rows]:
        if not self._generates:  # these count positions, and pool, from the left
            rows = prefill_rows(batch.prompts, batch.ids, self._pad, left=False)
            types = [(*own, *[0] * (rows.shape[1] - len(own))) for own in batch.segments]
            segment = sum(types, ()) if any(batch.segments) else ()
            return {"decoder": dataclasses.replace(rows, segment=segment)}
        if self._start is None:
            ids = [[*prompt, *more] for prompt, more in zip(batch.ids, continuation)]
            return {"decoder": prefill_rows(batch.prompts, ids, self._pad, left=True)}
        ids = [[self._start, *more] for more in continuation]
        return {
            "encoder": prefill_rows(batch.prompts, batch.ids, self._pad, left=False),
            "decoder": prefill_rows(batch.prompts, ids, self._pad, left=True),
        }

    def cached(
        self,
        batch: Batch,
        new_tokens: int,
        forced: Ids | None = None,
        before: Callable[[Step], Step] = lambda step: step,
    ) -> list[list[int]]:
        """Prefill, then decode. Returns what the model chose at each step, fed or not."""
        stepper = self._stepper()
        step = Step(0, batch.number, self._prefill(batch, [[] for _ in batch.ids]))
        chosen: list[list[int]] = [[] for _ in batch.ids]
        for count in range(max(new_tokens, 1)):
            if count:
                fed = [tokens[count - 1] for tokens in forced or chosen]
                step = dataclasses.replace(
                    step, streams={"decoder": decode_rows(step.streams["decoder"], fed)}
                )
            best = stepper(before(step))[:, -1].argmax(-1).cpu().tolist()
            for tokens, token in zip(chosen, best):
                tokens.append(token)
        return [tokens[:new_tokens] for tokens in chosen]

    def uncached(
        self,
        batch: Batch,
        new_tokens: int,
        forced: Ids | None = None,
        before: Callable[[Step], Step] = lambda step: step,
    ) -> list[list[int]]:
        """The same with no cache: forced tokens take one pass, and free ones a pass each."""
        if forced is None:
            chosen: list[list[int]] = [[] for _ in batch.ids]
            for count in range(new_tokens):
                chosen = self.uncached(batch, count + 1, [[*tokens, 0] for tokens in chosen])
            return chosen
        step = Step(0, batch.number, self._prefill(batch, [tokens[:-1] for tokens in forced]))
        logits = self._stepper()(before(step))
        return logits[:, logits.shape[1] - new_tokens :].argmax(-1).cpu().tolist()
