"""Cut an engine's flat batch into the steps of a trace.

One forward pass holds the rows of several requests end to end: a chunk of one's prompt, another's
next token, a third's draft tokens. Each request's rows become a step of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from workbench.recorder.logprobs import Best
from workbench.trace.schema import UNRELATED, Phase, Rows, Step

_LOGIT_ROWS = 256  # at once: 300 MB in float32, for the largest vocabularies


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
class Scheduled:
    """What the engine's scheduler put into a pass for one request."""

    request: Request
    rows: int
    drafts: Sequence[int]  # the tokens of its last rows, under speculation


@dataclass(frozen=True)
class Part:
    """The rows of one request that are recorded. Those of rejected drafts follow them."""

    request: Request
    offset: int  # of its first row, in the pass
    start: int  # the position of that row
    count: int
    drafts: int  # how many of these rows are accepted drafts

    @property
    def tokens(self) -> list[int]:
        return self.request.fed[self.start : self.start + self.count]

    @property
    def is_decode(self) -> bool:
        return self.start >= len(self.request.prompt_ids)

    def step(self, index: int) -> Step:
        prompt, count = self.request.prompt, self.count
        phase: Phase = "decode" if self.is_decode else "prefill"
        positions = tuple(range(self.start, self.start + count))
        columns = ((prompt,) * count, positions, tuple(self.tokens), (False,) * count)
        return Step(index, prompt, {"decoder": Rows((1, count), *columns, (phase,) * count)})

    def score(self, logits: torch.Tensor) -> None:
        """Note how the pass's logits, `[rows, vocabulary]`, rate each token that is forced."""
        request = self.request
        for row in range(self.count - self.drafts - 1, self.count):
            token = self.start + row + 1 - len(request.prompt_ids)
            own = logits[self.offset + row].float().cpu()
            if 0 <= token < len(request.forced):
                request.gaps.append(float((own.max() - own[request.forced[token]]).nan_to_num()))
            if 0 <= token < len(request.unhooked):
                request.errors.append(unhooked_error(own, request.unhooked[token]))


def split_batch(
    batch: Iterable[Scheduled], positions: list[int] | None
) -> tuple[list[Part], list[int | None]]:
    """Advance each request by one pass. Gives their parts, and the token to force after each row
    that is sampled from. `positions` are those that the engine gave the rows, if they count tokens.
    """
    parts, offset = [], 0
    wanted: list[int | None] = []
    for scheduled in batch:
        request, rows = scheduled.request, scheduled.rows
        start, fed = request.position, request.fed
        expected = [*range(start, start + rows)]
        if positions and start < len(fed) and positions[offset : offset + rows] != expected:
            raise RuntimeError(
                f"The engine ran prompt {request.prompt} from position {positions[offset]}, where "
                f"{start} was next. If it ran out of KV cache, add batch=1."
            )
        end = sure = start + rows - len(scheduled.drafts)
        for position, token in enumerate(scheduled.drafts[: max(len(fed) - sure, 0)], sure):
            end += end == position and token == fed[position]
            request.drafts.append((position, token, end > position))
        whole = [*request.prompt_ids, *request.forced]
        wanted += [whole[n] if n < len(whole) else None for n in range(sure, start + rows + 1)]
        request.position = end = min(end, len(fed))
        if end > start:
            parts.append(Part(request, offset, start, end - start, max(end - sure, 0)))
        offset += rows
    return parts, wanted


def all_logits(
    hidden: torch.Tensor, compute: Callable[[torch.Tensor], torch.Tensor | None]
) -> torch.Tensor | None:
    """A collective. An engine has room for the logits of the sampled rows alone, so a long prompt's
    go to the host in parts.
    """
    each = (logits for logits in map(compute, hidden.split(_LOGIT_ROWS)) if logits is not None)
    parts = [logits if len(hidden) <= _LOGIT_ROWS else logits.cpu() for logits in each]
    return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)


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
