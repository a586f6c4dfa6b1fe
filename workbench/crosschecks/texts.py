"""The reference's logits on texts that are known in full, with memory that does not grow with their
number, nor with their length times the vocabulary.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.engines.stepping import (
    Stepper,
    depends_on_pass_length,
    has_capacity,
    prefill_rows,
    text_config,
)
from workbench.formats.kv_cache import KvCache
from workbench.replay.moe import Selections
from workbench.runner.progress import check_time
from workbench.trace.reader import Trace
from workbench.trace.schema import Step

_FREE_PADDING = 256  # tokens in a pass that is too small for its padding to matter
_PASS_TOKENS = 4096
_PADDING_SHARE = 8  # one token in this many may be padding
_MOST_LOGITS = 2**25  # at once


class Text(NamedTuple):
    ids: tuple[int, ...]  # the tokens fed
    last: int  # how many at the end have logits


class Logits(NamedTuple):
    """Some rows of one text's logits, `[rows, vocabulary]`, on the model's device."""

    text: int
    rows: slice  # among those that it asked for
    values: torch.Tensor


def texts_of(trace: Trace) -> list[Text]:
    """Of a trace of logprobs."""
    pairs = zip(trace.manifest.sequences, trace.logits)
    return [Text((*s.prompt_ids, *s.fed_ids[:-1]), record.shape[0]) for s, record in pairs]


def _passes(texts: Iterable[Text], pads: bool) -> list[list[Text]]:
    """Each pass reads all weights. So texts of about one length share one."""
    passes: list[list[Text]] = []
    for text in sorted(texts, key=lambda text: len(text.ids)):
        latest = passes[-1] if passes else []
        size = (len(latest) + 1) * len(text.ids)
        padding = sum(len(text.ids) - len(other.ids) for other in latest)
        is_cheap = pads and (size <= _FREE_PADDING or padding * _PADDING_SHARE <= size)
        if latest and size <= _PASS_TOKENS and (is_cheap or not padding):
            latest.append(text)
        else:
            passes.append([text])
    return passes


def _as_step(texts: Sequence[Sequence[int]]) -> Step:
    return Step(0, 0, {"decoder": prefill_rows(range(len(texts)), texts, 0, left=False)})


def _by_rows(
    model: Any, device: torch.device, stepper: Stepper, texts: list[Text], most: int
) -> Iterator[Logits]:
    """The blocks run once. The model's own code after them, such as a soft cap, then runs on
    `most` rows at a time.
    """
    decoder, outputs = model.get_decoder(), []
    with decoder.register_forward_hook(lambda module, given, output: outputs.append(output)):
        stepper(_as_step([text.ids for text in texts]))
    wanted = [
        hidden[len(ids) - last : len(ids)] for hidden, (ids, last) in zip(outputs[0][0], texts)
    ]
    owners = torch.arange(len(texts)).repeat_interleave(torch.tensor([t.last for t in texts]))
    done = [0] * len(texts)
    for rows, own in zip(torch.cat(wanted).split(most), owners.split(most)):
        output = type(outputs[0])(last_hidden_state=rows[None])
        with patch.object(decoder, "forward", return_value=output):
            logits = Stepper(model, device)(_as_step([[0] * len(rows)]))[0].float()
        numbers, counts = (each.tolist() for each in own.unique_consecutive(return_counts=True))
        for number, part in zip(numbers, logits.split(counts)):
            yield Logits(number, slice(done[number], done[number] + len(part)), part)
            done[number] += len(part)


def _of_one_pass(
    model: nn.Module, device: torch.device, texts: list[Text], kv_cache: KvCache | None
) -> Iterator[Logits]:
    skipped = min(len(ids) - last for ids, last in texts)
    kept = max(len(text.ids) for text in texts) - skipped
    most = _MOST_LOGITS // getattr(text_config(model), "vocab_size", 1)
    if len(texts) * kept > most and hasattr(model, "get_decoder"):
        yield from _by_rows(model, device, Stepper(model, device, kv_cache, last=1), texts, most)
        return
    logits = Stepper(model, device, kv_cache, last=kept)(_as_step([text.ids for text in texts]))
    for number, (own, (ids, last)) in enumerate(zip(logits, texts)):
        end = len(ids) - skipped
        yield Logits(number, slice(0, last), own[end - last : end].float())


def logits_of(
    model: nn.Module,
    device: torch.device,
    texts: Sequence[Text],
    kv_cache: KvCache | None = None,
    tip: float = 0.0,
    mixes_rows: bool = False,
) -> Iterator[Logits]:
    """Each text's rows come in order. With `tip`, a unit roundoff, an MoE's near ties go the other
    way. With `mixes_rows`, padding would change how inputs are rounded.
    """
    owners: dict[Text, list[int]] = {}
    for index, text in enumerate(texts):
        owners.setdefault(text, []).append(index)
    pads = not (mixes_rows or has_capacity(model) or depends_on_pass_length(model))
    for some in _passes(owners, pads):
        parts = _of_one_pass(model, device, some, kv_cache)
        while True:
            check_time()
            with plain_arithmetic(device), Selections(tip=tip) if tip else nullcontext():
                part = next(parts, None)
            if part is None:
                break
            yield from (part._replace(text=index) for index in owners[some[part.text]])
