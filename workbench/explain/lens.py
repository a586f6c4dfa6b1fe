"""The logit lens: what each side would predict if the model ended after each layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from workbench.base.errors import UsageError, one_line
from workbench.crosschecks.end_to_end import blocks_of
from workbench.engines.tokens import load_tokenizer, tokenizer_in
from workbench.explain.investigation import Investigation
from workbench.explain.probes import unembedding
from workbench.metrics import tolerances as t
from workbench.metrics.align import row_width
from workbench.metrics.findings import SIDES, SideName
from workbench.metrics.harm import kl_divergence
from workbench.metrics.heads import first_tensors
from workbench.metrics.observation import Observation
from workbench.runner.progress import progress_bar
from workbench.trace.schema import ROOT

_LOGITS = 2**25  # elements held at once
_AFFORDABLE = 2**33  # multiplications
_MOST_AFFORDED = 64  # tokens


@dataclass(frozen=True)
class Reading:
    """One token after one layer. A side whose values are not finite has no top token."""

    layer: int
    token: int  # its row in `result.tokens`
    top_a: str | None
    top_b: str | None
    probability_a: float
    probability_b: float
    kl: float  # of B's prediction from A's, both at this layer
    kl_a: float  # of A's prediction here from A's final one
    kl_b: float


def _refusal(reason: str) -> UsageError:
    return UsageError(f"There is no logit lens: {reason}.")


def _layers(seen: Observation) -> list[str]:
    """The decoder's blocks, where both sides kept their values."""
    names = []
    for name in blocks_of(seen.b):
        records = [r for trace in (seen.a, seen.b) for r in first_tensors(trace, name)[:1]]
        if name != ROOT and [(r.form, r.stream) for r in records] == [("values", "decoder")] * 2:
            names.append(name)
    return sorted(names, key=lambda name: seen.b.sites[name][0].order)


def _rows(seen: Observation, side: SideName, module: str, tokens: Sequence[int]) -> torch.Tensor:
    trace = seen.traces[side]
    records = first_tensors(trace, module)
    rows = torch.full((len(tokens), row_width(records[0])), math.nan)
    for record in records:
        numbers = seen.alignment.numbers(trace, record)
        for at, row in zip(*np.nonzero(np.array(tokens)[:, None] == numbers)):
            rows[at] = trace.read_rows(record, int(row), int(row) + 1)[0]
    return rows


def _speller(case: Investigation) -> Callable[[int], str]:
    for side in case.sides.values():
        own = load_tokenizer(side.tokenizer) if isinstance(side.tokenizer, str) else side.tokenizer
        tokenizer = own or (side.checkpoint and tokenizer_in(side.checkpoint.folder))
        if tokenizer:
            return lambda token: str(tokenizer.decode([token]))
    return "<{}>".format


def affordable(seen: Observation, first: int) -> list[int]:
    """This token, and as many of those with the highest KL as take about a second."""
    layers = _layers(seen)
    if not (layers and seen.harm):
        return [first]
    width = row_width(first_tensors(seen.b, layers[0])[0])
    room = _AFFORDABLE // (2 * len(layers) * width * row_width(seen.b.logits[0]))
    worst = [int(n) for n in np.argsort(-seen.kl, kind="stable") if not np.isnan(seen.kl[n])]
    return list(dict.fromkeys([first, *worst[: min(room, _MOST_AFFORDED)]]))


def logit_lens(case: Investigation, tokens: Sequence[int]) -> list[Reading]:
    """Both sides go through A's final norm and head, in float32."""
    seen, layers = case.seen, _layers(case.seen)
    if not seen.b.generates:
        raise _refusal("the model predicts no next token")
    if case.reference is None:
        raise _refusal("it needs a replay, and `result.checks` says why there was none")
    if not (layers and seen.harm):
        raise _refusal("the sides have no blocks and logits in common")
    tokens = [n for n in tokens if seen.alignment.tokens[n].stream == "decoder"]
    size = max(1, _LOGITS // (2 * len(layers) * row_width(seen.b.logits[0])))
    found, spell = [], _speller(case)
    with progress_bar("Logit lens") as progress:
        for start in range(0, len(tokens), size):
            progress("reading the layers", start, len(tokens))
            found += _read(case, layers, tokens[start : start + size], spell)
    return found


def _read(
    case: Investigation, layers: list[str], tokens: Sequence[int], spell: Callable[[int], str]
) -> list[Reading]:
    seen, reference = case.seen, case.reference
    assert reference is not None
    hidden = torch.stack([_rows(seen, side, name, tokens) for side in SIDES for name in layers])
    finite = hidden.isfinite().all(-1).view(2, len(layers), -1)
    try:
        head = unembedding(reference, "a", str(seen.b.modules[layers[-1]].stack))
        logits = head(hidden.nan_to_num(0.0, 0.0, 0.0).flatten(0, 1))
    except Exception as error:
        raise _refusal(f"this model's head does not run alone ({one_line(error)})") from None
    log = logits.log_softmax(-1).view(*finite.shape, -1)
    final = torch.stack([_rows(seen, side, ROOT, tokens) for side in SIDES]).log_softmax(-1)
    misfit = kl_divergence(final.flatten(0, 1), log[:, -1].flatten(0, 1)).view(2, -1).nanmean(1)
    if bool((misfit > t.COLLAPSE_KL).all()):
        raise _refusal("the last layer, through the head, gives neither side's logits")

    def kl(p: torch.Tensor, q: torch.Tensor, usable: torch.Tensor) -> list[float]:
        return kl_divergence(p, q).nan_to_num(math.inf, math.inf).where(usable, math.inf).tolist()

    found = []
    for n, name in enumerate(layers):
        best, ids = log[:, n].max(-1)
        tops = [
            [spell(token) if usable else None for token, usable in zip(row.tolist(), own)]
            for row, own in zip(ids, finite[:, n])
        ]
        columns = (
            *tops,
            *best.exp().where(finite[:, n], math.nan).tolist(),
            kl(log[0, n], log[1, n], finite[:, n].all(0)),
            *(kl(final[side], log[side, n], finite[side, n]) for side in range(2)),
        )
        found += [Reading(seen.b.modules[name].layer or 0, *row) for row in zip(tokens, *columns)]
    return sorted(found, key=lambda reading: reading.token)
