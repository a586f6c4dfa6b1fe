"""Follow vLLM's forward passes on one rank: force the tokens, and take the logits.

Of a pipeline, the first stage has the tokens and the last the logits.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.engines.common.batches import Part, Request, Scheduled, all_logits, split_batch
from workbench.engines.common.capture import RankCapture, floats
from workbench.engines.common.layers import Layers
from workbench.engines.vllm import internals, lora
from workbench.engines.vllm.serving import TAG


class Steps:
    def __init__(self, layers: Layers, capture: RankCapture, speculates: bool) -> None:
        model: Any = layers.model
        self._place = layers.place
        self.capture, self.step = capture, 0  # the step is the last one begun
        self.requests: dict[int, Request] = {}
        self._owners: dict[str, int] = {}  # the prompt of each of vLLM's request ids
        self._scheduled: Any = None  # an idle replica runs passes too, with nothing scheduled
        self._parts: list[Part] = []
        self._wanted: list[int | None] = []  # the next token, for each row that is sampled from
        self._compute_logits = model.compute_logits
        self._head_kernels = lora.head_kernels(model)
        self._undo = ExitStack()
        self._undo.callback(capture.remove)
        layers.let_hooks_fire(model, self._undo)
        before = model.register_forward_pre_hook(self._begin, with_kwargs=True, prepend=True)
        self._undo.callback(before.remove)
        self._undo.callback(model.register_forward_hook(self._end).remove)
        if speculates:
            self._undo.enter_context(patch.object(model, "compute_logits", self._steered))

    def remove(self) -> None:
        self._undo.close()

    def start(
        self, requests: list[Request], first_step: int, run: int | None, images: str | None
    ) -> None:
        """With no `run`, tokens are forced and scored and nothing is kept. `images` is a
        safetensors file of what the processor made of a lone request's.
        """
        self.requests = {request.prompt: request for request in requests}
        self.step, self._run, self._has_images = first_step - 1, run, images is not None
        self.capture.expect_images(None if run is None else images)

    def expect(self, scheduled: Any) -> None:
        """`scheduled` is the scheduler's output for the next pass."""
        self._scheduled = scheduled
        for new in scheduled.scheduled_new_reqs if scheduled else ():
            self._owners[new.req_id] = new.sampling_params.extra_args[TAG]

    def _split(self, positions: torch.Tensor, ids: torch.Tensor | None) -> None:
        counts, batch, end = self._scheduled.num_scheduled_tokens, [], 0
        for key in internals.row_order(counts):
            drafts = list(self._scheduled.scheduled_spec_decode_tokens.get(key, ()))
            end += counts[key]
            if drafts and ids is not None:  # Model Runner V2 tells the scheduler only how many
                drafts = ids[end - len(drafts) : end].tolist()
            batch.append(Scheduled(self.requests[self._owners[key]], counts[key], drafts))
        # An image's tokens have positions on a grid, and those after it go on from there.
        on_grid = self._has_images and positions.ndim > 1
        ran = None if on_grid else positions.reshape(-1, positions.shape[-1])[0].tolist()
        self._parts, self._wanted = split_batch(batch, ran)

    def _begin(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        self._parts = []
        if not (self.requests and self._scheduled):
            return None
        given = dict(kwargs)  # a model runner passes all by name
        positions = given["positions"]
        self._split(positions, given.get("input_ids"))
        steps = {part.offset: part.step(n) for n, part in enumerate(self._parts, self.step + 1)}
        self.step += len(steps)
        if steps and self._run is not None:
            self.capture.begin(steps, self._run, positions.shape[-1])
        if steps and self._place.stage == 0:
            self._force(model, given, positions)
        return args, given

    def _force(self, model: Any, given: dict[str, Any], positions: torch.Tensor) -> None:
        """Put each forced token in place of the sampled one. This holds for any sampler."""
        ids, embedded = given.get("input_ids"), given.get("inputs_embeds")
        ours = positions.new_zeros(positions.shape[-1]) if ids is None else ids.clone()
        decoding = []
        for part in self._parts:
            rows = slice(part.offset, part.offset + part.count)
            tokens = ours.new_tensor(part.tokens)
            if part.is_decode:
                decoding.append(rows)
            elif ids is not None and not torch.equal(ids[rows], tokens):
                raise RuntimeError("vLLM fed other tokens than the prompt's.")
            ours[rows] = tokens
        if ids is not None:
            given["input_ids"] = ours
        if embedded is not None and (decoding or not self._has_images):
            # A multimodal model is handed embeddings. A prompt's are looked up only to record them.
            looked_up, given["inputs_embeds"] = model.embed_input_ids(ours), embedded.clone()
            for rows in decoding:
                given["inputs_embeds"][rows] = looked_up[rows]

    def _steered(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """Make each forced token the best, so that a draft is accepted just if it is that token."""
        logits = self._compute_logits(*args, **kwargs)
        if logits is not None and self._parts and len(logits) == len(self._wanted):
            for row, token in zip(logits, self._wanted):
                if token is not None:
                    row.zero_()[token] = 1
        return logits

    def _all_logits(self, hidden: torch.Tensor) -> torch.Tensor | None:
        with lora.on_any_rows(self._head_kernels):
            return all_logits(hidden, self._compute_logits)

    def _end(self, model: Any, args: Any, output: Any) -> None:
        if not self._parts:
            return
        if self._place.has_logits:
            self.capture.pause()
            hidden = floats(output)[0][: max(part.offset + part.count for part in self._parts)]
            if (logits := self._all_logits(hidden)) is not None:
                for part in self._parts:
                    part.score(logits)
                if self._run is not None:
                    self.capture.keep_logits(hidden, logits)
        self.capture.end()
