"""What a difference does to the logits and the text. Harm grades a defect; it never hides one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from workbench.metrics import tolerances as t
from workbench.metrics.align import Alignment, Token, row_width
from workbench.metrics.divergence import norms, relative_error, widen
from workbench.trace.fingerprint import NORM, estimated_error
from workbench.trace.schema import PRIMARY, ROOT, Record


@dataclass(frozen=True)
class Harm:
    tokens: int
    kl: float  # mean KL(A || B) over the tokens where both are finite; inf if there is none
    kl_max: float
    kl_decode: float  # the same mean over decode steps alone; 0 if there is none
    top1: float  # the share of tokens where both pick the same next token
    perplexity_a: float | None
    perplexity_b: float | None
    nonfinite_a: int  # tokens whose logits are not usable
    nonfinite_b: int
    looping_a: bool
    looping_b: bool
    same_text: bool
    kl_worst: float = 0.0  # the highest of the means for each prompt and phase
    worst_prompt: int | None = None
    worst_phase: str | None = None
    kl_same_routes: float = 0.0  # the same, over the tokens that went to the same experts
    estimated: bool = False  # from the best logits alone: each KL is a lower bound
    # Where the output is no distribution, each KL is NaN, and these stand in: its relative error.
    error: float | None = None
    error_worst: float | None = None  # the highest of the means for each prompt

    @property
    def has_kl(self) -> bool:
        return self.error is None

    @property
    def worst(self) -> float:
        """In its own measure."""
        return self.kl_worst if self.error_worst is None else self.error_worst

    @property
    def nonfinite(self) -> bool:
        return self.nonfinite_a + self.nonfinite_b > 0

    @property
    def past_bound(self) -> bool:
        return self.nonfinite or self.worst > (t.COLLAPSE_KL if self.has_kl else t.COLLAPSE_ERROR)


def kl_divergence(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    """Per row, from log-probabilities `[tokens, vocabulary]`."""
    terms = (log_p - log_q).mul_(log_p.exp())
    kl = terms.sum(-1)
    if bool(kl.isnan().any()):  # a token that p rules out adds nothing, whatever q gives it
        kl = terms.masked_fill_(log_p.isneginf(), 0.0).sum(-1)
    return kl.clamp(min=0)


def is_looping(ids: Sequence[int]) -> bool:
    """Whether the text ends in one short phrase, said over and over."""
    for period in range(1, len(ids) // t.LOOP_REPEATS + 1):
        tail = ids[-max(t.LOOP_TOKENS, period * t.LOOP_REPEATS) :]
        if len(tail) >= t.LOOP_TOKENS and tail[period:] == tail[:-period]:
            return True
    return False


def _next_tokens(alignment: Alignment) -> np.ndarray:
    """The token that followed each aligned one, or -1."""
    tokens = alignment.tokens
    follows = [
        after.id if (after.stream, after.prompt) == (token.stream, token.prompt) else -1
        for token, after in zip(tokens, tokens[1:])
    ]
    return np.array([*follows, -1])


def _perplexity(losses: np.ndarray) -> float | None:
    if not len(losses):
        return None
    mean = float(losses.mean())
    return math.exp(mean) if mean < 700 else math.inf  # NaN fails the test too


def _whole(a: torch.Tensor, b: torch.Tensor, next_ids: torch.Tensor) -> list[torch.Tensor]:
    """Per token: KL, the same best token, each side's loss, and whether each side is unusable."""
    log_a, log_b = widen(a).log_softmax(-1), widen(b).log_softmax(-1)
    target = next_ids.clamp(0, log_a.shape[1] - 1)[:, None]
    return [
        kl_divergence(log_a, log_b),
        torch.from_numpy(log_a.numpy().argmax(-1) == log_b.numpy().argmax(-1)),  # far faster
        *(-log.gather(1, target)[:, 0] for log in (log_a, log_b)),
        *(log[:, 0].isnan() for log in (log_a, log_b)),  # a +inf or NaN spoils the whole row
    ]


def _best(a: torch.Tensor, b: torch.Tensor, next_ids: torch.Tensor) -> list[torch.Tensor]:
    """The same from the best logits alone. KL is understated, never overstated: all other tokens
    are pooled, and one that B did not keep is given as much as it could have had.
    """
    k, k_b = a.shape[1] // 2, b.shape[1] // 2
    p, kept = ((x[:, : x.shape[1] // 2].double() - x[:, -1:]).exp() for x in (a, b))
    same = a[:, k:-1, None] == b[:, None, k_b:-1]
    q = torch.where(same.any(-1), (same * kept[:, None]).sum(-1), torch.minimum(p, kept[:, -1:]))
    p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1).clamp(min=1e-7) for x in (p, q))
    unknown = torch.full((len(a),), -1.0)
    bad = [~x[:, -1].isfinite() for x in (a, b)]
    return [kl_divergence(p.log(), q.log()), a[:, k] == b[:, k_b], unknown, unknown, *bad]


def _worst_part(
    tokens: list[Token], kl: np.ndarray, counted: np.ndarray
) -> tuple[float, Token | None]:
    """So that a long prompt cannot average away a short one, or its own decode steps."""
    parts: dict[tuple[int, str], list[int]] = {}
    for row in np.flatnonzero(counted).tolist():
        parts.setdefault((tokens[row].prompt, tokens[row].phase), []).append(row)
    means = [(float(kl[rows].mean()), tokens[rows[0]]) for rows in parts.values()]
    return max(means, key=lambda mean: mean[0]) if means else (0.0, None)


def rerouted(alignment: Alignment) -> np.ndarray:
    """For each token, whether any MoE sent it to other experts in B than in A."""
    changed = np.zeros(len(alignment.tokens), dtype=bool)
    places: dict[object, tuple[list[Record], list[Record]]] = {}
    for side, trace in enumerate((alignment.a, alignment.b)):
        for record in (record for record in trace.records() if record.is_choice):
            places.setdefault((record.key[1:], row_width(record)), ([], []))[side].append(record)
    for in_a, in_b in places.values():
        if in_a and in_b:
            for numbers, a, b in alignment.paired(in_a, in_b):
                changed[numbers] |= (a.long().sort()[0] != b.long().sort()[0]).any(-1).numpy()
    return changed


def _of_values(alignment: Alignment, is_score: bool) -> Harm | None:
    """A score near zero is no smaller a thing than any other, so it counts as one, at least."""
    a, b = (
        [r for r in trace.sites[ROOT] if r.slot == PRIMARY and r.stream]
        for trace in (alignment.a, alignment.b)
    )
    exact, parts = a[0].form == b[0].form == "values", []
    for numbers, x, y in alignment.paired(a, b):
        error = relative_error(y, x) if exact else estimated_error(y, x).double()
        size = norms(widen(x)) if exact else x[:, NORM].double()
        error = error * size.clamp(max=1).where(size > 0, 1) if is_score else error
        masked = x.isneginf() & y.isneginf()
        bad = [~(rows.isfinite() | masked).all(-1) for rows in (x, y)]
        parts.append(np.stack([numbers, *(column.numpy() for column in (error, *bad))]))
    if not parts:
        return None
    numbers, errors, bad_a, bad_b = np.concatenate(parts, axis=1)
    finite = bad_a + bad_b == 0
    worst, where = _worst_part([alignment.tokens[int(n)] for n in numbers], errors, finite)
    return Harm(
        tokens=len(numbers),
        **dict.fromkeys(("kl", "kl_max", "kl_decode", "kl_worst", "kl_same_routes"), math.nan),  # type: ignore[arg-type]
        top1=math.nan,
        perplexity_a=None,
        perplexity_b=None,
        nonfinite_a=int(bad_a.sum()),
        nonfinite_b=int(bad_b.sum()),
        looping_a=False,
        looping_b=False,
        same_text=True,
        worst_prompt=where.prompt if where else None,
        estimated=not exact,
        error=float(errors[finite].mean()) if finite.any() else math.inf,
        error_worst=worst,
    )


def measure_harm(alignment: Alignment) -> tuple[Harm | None, np.ndarray]:
    """None if the two sides have no logits in common. With it, each aligned token's KL: inf where
    logits are not finite, and NaN where there are none.
    """
    a, b, by_token = alignment.a, alignment.b, np.full(len(alignment.tokens), np.nan)
    if not (a.logits and b.logits) or row_width(a.logits[0]) != row_width(b.logits[0]):
        return None, by_token
    if (output := a.manifest.model.output) != b.manifest.model.output:
        return None, by_token
    if output not in ("tokens", "labels"):
        return _of_values(alignment, output == "scores"), by_token
    targets, exact = _next_tokens(alignment), a.logits[0].form == b.logits[0].form == "values"
    targets = targets if a.generates else np.full_like(targets, -1)
    parts = []
    for numbers, rows_a, rows_b in alignment.paired(a.logits, b.logits):
        next_ids = torch.from_numpy(targets[numbers])
        columns = [
            torch.from_numpy(numbers),
            *(_whole if exact else _best)(rows_a, rows_b, next_ids),
        ]
        parts.append(torch.stack([column.double() for column in columns]).numpy())
    if not parts:
        return None, by_token
    numbers, kl, same, loss_a, loss_b, bad_a, bad_b = np.concatenate(parts, axis=1)
    numbers = numbers.astype(int)
    finite, scored = bad_a + bad_b == 0, (targets[numbers] >= 0) & (loss_a != -1)
    decode = finite & np.array([alignment.tokens[n].phase == "decode" for n in numbers])
    texts = [[s.free_ids for s in trace.manifest.sequences] for trace in (a, b)]
    words = [[s.text for s in trace.manifest.sequences] for trace in (a, b)]
    if a.is_logprobs or b.is_logprobs:  # a server may have had the prompts more often
        shared = min(map(len, texts))
        texts, words = [own[:shared] for own in texts], [own[:shared] for own in words]
    tokens = [alignment.tokens[n] for n in numbers]
    worst, where = _worst_part(tokens, kl, finite)
    by_token[numbers] = np.where(finite, kl, math.inf)
    harm = Harm(
        tokens=len(numbers),
        kl=float(kl[finite].mean()) if finite.any() else math.inf,
        kl_max=float(kl.max()) if finite.all() else math.inf,
        kl_decode=float(kl[decode].mean()) if decode.any() else 0.0,
        top1=float((same * finite).mean()),
        perplexity_a=_perplexity(loss_a[scored]),
        perplexity_b=_perplexity(loss_b[scored]),
        nonfinite_a=int(bad_a.sum()),
        nonfinite_b=int(bad_b.sum()),
        looping_a=any(map(is_looping, texts[0])),
        looping_b=any(map(is_looping, texts[1])),
        same_text=texts[0] == texts[1] or (words[0] == words[1] and None not in words[0]),
        kl_worst=worst,
        worst_prompt=where.prompt if where else None,
        worst_phase=where.phase if where else None,
        kl_same_routes=_worst_part(tokens, kl, finite & ~rerouted(alignment)[numbers])[0],
        estimated=not exact,
    )
    return harm, by_token
