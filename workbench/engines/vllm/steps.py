"""Follow vLLM's forward passes on one rank: force the tokens, and take the logits.

A pass holds rows of several requests, and each request's rows become a step of their own. Of a
pipeline, the first stage has the tokens and the last the logits.
"""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.engines.vllm import internals, lora
from workbench.engines.vllm.capture import RankCapture, floats
from workbench.engines.vllm.serving import TAG
from workbench.recorder.logprobs import Best
from workbench.trace.schema import UNRELATED, Phase, Rows, Step


@dataclass
class Request:
    """One prompt, with the tokens to force after it, and what its passes showed."""

    prompt: int
    prompt_ids: list[int]
    forced: list[int]
    unhooked: list[Best] = field(default_factory=list)  # for each forced token
    position: int = 0  # of the next row
    gaps: list[float] = field(default_factory=list)  # how far each one's logit is below the best
    errors: list[float] = field(default_factory=list)  # of the logits, from the unhooked run's
    drafts: list[tuple[int, int, bool]] = field(default_factory=list)  # position, token, accepted

    @property
    def fed(self) -> list[int]:
        return [*self.prompt_ids, *self.forced[:-1]]


@dataclass(frozen=True)
class _Part:
    """One request's rows in a pass. After the first `count` come drafts that will be rejected."""

    request: Request
    offset: int
    start: int
    count: int
    drafts: int


def unhooked_error(logits: torch.Tensor, best: Best) -> float:
    """How far a token's captured logits are from the best logprobs of the run without hooks,
    relative to the size of the logits. Logprobs are logits less a constant, which is left out.
    """
    ours = logits[[token for token, _ in best]].double()
    theirs = torch.tensor([logprob for _, logprob in best], dtype=torch.float64)
    if bool(logits.log_softmax(-1).isnan().any() and not theirs.isfinite().all()):
        return 0.0  # both have collapsed
    unmasked = ~(ours.isneginf() & theirs.isneginf())
    ours, theirs = ours[unmasked], theirs[unmasked]
    # A logprob is a float32 near -log(vocabulary), so it cannot show logits that are all but equal.
    resolution = torch.finfo(torch.float32).eps * theirs.abs().max()
    spread = (ours - theirs).std(correction=0) - resolution
    if spread <= 0:
        return 0.0
    size = max(x.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt() for x in (ours, logits))
    return float((spread / size).nan_to_num(UNRELATED, UNRELATED))


class Steps:
    def __init__(self, model: Any, capture: RankCapture, speculates: bool) -> None:
        self.capture, self.step = capture, 0  # the step is the last one begun
        self.requests: dict[int, Request] = {}
        self._owners: dict[str, int] = {}  # the prompt of each of vLLM's request ids
        self._scheduled: Any = None  # an idle replica runs passes too, with nothing scheduled
        self._parts: list[_Part] = []
        self._wanted: list[int | None] = []  # the next token, for each row that is sampled from
        self._compute_logits = model.compute_logits
        self._head_kernels = lora.head_kernels(model)
        self._undo = ExitStack()
        self._undo.callback(capture.remove)
        internals.let_hooks_fire(model, self._undo)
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

    def _split(self, positions: torch.Tensor) -> list[_Part]:
        counts, parts, offset = self._scheduled.num_scheduled_tokens, [], 0
        drafted = self._scheduled.scheduled_spec_decode_tokens
        ran, self._wanted = positions.reshape(-1, positions.shape[-1])[0].tolist(), []
        for key in internals.row_order(counts):
            request, drafts = self.requests[self._owners[key]], list(drafted.get(key, ()))
            start, fed, rows = request.position, request.fed, counts[key]
            # An image's tokens have positions on a grid, and those after it go on from there.
            on_grid = self._has_images and positions.ndim > 1
            if (
                start < len(fed)
                and not on_grid
                and ran[offset : offset + rows] != [*range(start, start + rows)]
            ):
                raise RuntimeError(
                    f"vLLM ran prompt {request.prompt} from position {ran[offset]}, where {start} "
                    "was next. If it ran out of KV cache, add batch=1."
                )
            end = sure = start + rows - len(drafts)
            for position, token in enumerate(drafts[: max(len(fed) - sure, 0)], sure):
                end += end == position and token == fed[position]
                request.drafts.append((position, token, end > position))
            whole = [*request.prompt_ids, *request.forced]
            self._wanted += [
                whole[n] if n < len(whole) else None for n in range(sure, start + rows + 1)
            ]
            request.position = min(end, len(fed))
            if request.position > start:
                parts.append(
                    _Part(
                        request,
                        offset,
                        start,
                        request.position - start,
                        max(request.position - sure, 0),
                    )
                )
            offset += rows
        return parts

    def _step(self, part: _Part) -> Step:
        request, count, self.step = part.request, part.count, self.step + 1
        phase: Phase = "prefill" if part.start < len(request.prompt_ids) else "decode"
        positions = tuple(range(part.start, part.start + count))
        tokens = tuple(request.fed[part.start : part.start + count])
        columns = ((request.prompt,) * count, positions, tokens, (False,) * count)
        return Step(
            self.step, request.prompt, {"decoder": Rows((1, count), *columns, (phase,) * count)}
        )

    def _begin(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        self._parts = []
        if not (self.requests and self._scheduled):
            return None
        call = inspect.signature(model.forward).bind(*args, **kwargs)
        positions = call.arguments["positions"]
        self._parts = self._split(positions)
        steps = {part.offset: self._step(part) for part in self._parts}
        if steps and self._run is not None:
            self.capture.begin(steps, self._run, positions.shape[-1])
        if steps and internals.place().stage == 0:
            self._force(model, call.arguments, positions)
        return call.args, call.kwargs

    def _force(self, model: Any, given: dict[str, Any], positions: torch.Tensor) -> None:
        """Put each forced token in place of the sampled one. This holds for any sampler."""
        ids, embedded = given.get("input_ids"), given.get("inputs_embeds")
        ours = positions.new_zeros(positions.shape[-1]) if ids is None else ids.clone()
        decoding = []
        for part in self._parts:
            rows = slice(part.offset, part.offset + part.count)
            tokens = ours.new_tensor(part.request.fed[part.start : part.start + part.count])
            if part.start >= len(part.request.prompt_ids):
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

    def _end(self, model: Any, args: Any, output: Any) -> None:
        place = internals.place()
        if not self._parts:
            return
        if place.stage == place.stages - 1:
            self.capture.pause()
            hidden = floats(output)[0][: max(part.offset + part.count for part in self._parts)]
            with lora.on_any_rows(self._head_kernels):
                logits = self._compute_logits(hidden)  # a collective: every rank must take part
            if logits is not None:
                for part in self._parts:
                    _score(part, logits)
                if self._run is not None:
                    self.capture.keep_logits(hidden, logits)
        self.capture.end()


def _score(part: _Part, logits: torch.Tensor) -> None:
    request = part.request
    for row in range(part.count - part.drafts - 1, part.count):
        next_token = part.start + row + 1 - len(request.prompt_ids)
        own = logits[part.offset + row].float().cpu()
        if 0 <= next_token < len(request.forced):
            request.gaps.append(float((own.max() - own[request.forced[next_token]]).nan_to_num()))
        if 0 <= next_token < len(request.unhooked):
            request.errors.append(unhooked_error(own, request.unhooked[next_token]))
