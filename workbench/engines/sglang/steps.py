"""Follow SGLang's forward passes on one rank: force the tokens, and take the logits."""

from __future__ import annotations

from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor
from torch import nn

from workbench.engines.common.batches import Part, Request, Scheduled, all_logits, split_batch
from workbench.engines.common.capture import RankCapture
from workbench.engines.sglang.serving import prompt_of


class Steps:
    def __init__(self, model: nn.Module, capture: RankCapture, undo: ExitStack) -> None:
        self.capture, self.step = capture, 0  # the step is the last one begun
        self.requests: dict[int, Request] = {}
        self._parts: list[Part] = []
        self._forward = model.forward  # its runner calls this, and so passes the root's hooks by

        @wraps(self._forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run_pass(*args, **kwargs)

        undo.enter_context(patch.object(model, "forward", forward))
        for processor in (m for m in model.modules() if isinstance(m, LogitsProcessor)):
            undo.enter_context(processor.register_forward_pre_hook(self._score, with_kwargs=True))

    def start(self, requests: list[Request], first_step: int, run: int | None) -> None:
        """With no `run`, tokens are forced and scored and nothing is kept."""
        self.requests = {request.prompt: request for request in requests}
        self.step, self._run = first_step - 1, run
        self.capture.expect_images(None)

    def _run_pass(self, ids: torch.Tensor, positions: torch.Tensor, batch: Any, **more: Any) -> Any:
        self._parts = self._split(positions, batch) if self.requests else []
        if not self._parts:
            return self._forward(ids, positions, batch, **more)
        steps = {part.offset: part.step(n) for n, part in enumerate(self._parts, self.step + 1)}
        self.step += len(steps)
        if self._run is not None:
            self.capture.begin(steps, self._run, len(ids))
        forced = ids.clone()
        for part in self._parts:
            rows, tokens = slice(part.offset, part.offset + part.count), ids.new_tensor(part.tokens)
            if not (part.is_decode or torch.equal(ids[rows], tokens)):
                raise RuntimeError("SGLang fed other tokens than the prompt's.")
            forced[rows] = tokens
        with patch.object(batch, "input_ids", forced):
            result = self._forward(forced, positions, batch, **more)
        self.capture.end()
        return result

    def _split(self, positions: torch.Tensor, batch: Any) -> list[Part]:
        counts = batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else None
        rows = zip(batch.rids, counts or [1] * len(batch.rids))
        scheduled = [Scheduled(self.requests[prompt_of(name)], count, ()) for name, count in rows]
        return split_batch(scheduled, positions.reshape(-1, positions.shape[-1])[0].tolist())[0]

    def _score(self, processor: Any, args: Any, kwargs: Any) -> None:
        if not self._parts:
            return
        self.capture.pause()
        _, hidden, head, batch = [*args, *kwargs.values()][:4]
        hidden = hidden[: max(part.offset + part.count for part in self._parts)]
        about = LogitsMetadata.from_forward_batch(batch)
        about.next_token_logits_buffer = None  # it has room for the sampled rows alone
        logits = all_logits(hidden, lambda rows: processor._get_logits(rows, head, about))
        assert logits is not None
        for part in self._parts:
            part.score(logits)
        if self._run is not None:
            self.capture.keep_logits(hidden, logits)
