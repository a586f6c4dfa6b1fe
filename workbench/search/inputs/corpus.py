"""What the search asks: text of any length, the lengths worth crossing, and the vocabulary."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.lazy import tiles
from workbench.config.conditions import PROMPTS
from workbench.recorder.tokenizers import Tokenizer
from workbench.reference.model import Reference
from workbench.search.passages import PASSAGES

Ids = tuple[int, ...]
_FIRST_POWER = 64  # below this, the usual prompts have been
_LENGTH_KEYS = re.compile(r"window|chunk|block|position|seq_?len|index_topk|floor_scale")
_PLACEHOLDER_KEYS = re.compile(r"(image|video|audio|vision).*token|[be]o[ia]_token")
_ECHO = 24  # tokens
_PHRASES, _PHRASE_TOKENS = 64, 8  # where there is no tokenizer


def _numbers(config: Mapping[str, object]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and not re.search("vision|audio|quantization", key):
            yield from _numbers(value)
        elif type(value) is int:
            yield key, value


def boundaries(config: Mapping[str, object], engine: Mapping[str, int], most: int) -> list[int]:
    """The lengths at which something may change: the config's, the engine's and powers of two."""
    named = [value for key, value in _numbers(config) if _LENGTH_KEYS.search(key)]
    powers = [_FIRST_POWER << n for n in range(most.bit_length())]
    return sorted({n for n in (*named, *engine.values(), *powers) if _PHRASE_TOKENS <= n < most})


class Corpus:
    def __init__(self, config: Mapping[str, object], tokenizer: Tokenizer | None) -> None:
        self._tokenizer, size = tokenizer, dimension(config, "vocabulary") or 1
        unfit = {value for key, value in _numbers(config) if _PLACEHOLDER_KEYS.search(key)}
        # The rows past a tokenizer's are padding, unless they are most of the table.
        known = len(tokenizer) if isinstance(tokenizer, Sized) else size
        known = known if size / 2 < known < size else size
        self.vocabulary = [token for token in range(known) if token not in unfit]
        self.start: Ids = ()
        if tokenizer is None:
            draw = random.Random(0).choices
            texts = [draw(self.vocabulary, k=_PHRASE_TOKENS * n) for n in (8, *[1] * _PHRASES)]
        else:
            first = list(tokenizer(PROMPTS[0])["input_ids"])[:1]
            self.start = (*first,) if first == [getattr(tokenizer, "bos_token_id", None)] else ()
            texts = [self._ids(f"{text}\n\n") for text in (*reversed(PROMPTS), *PASSAGES)]
        self._opening, *self._phrases = texts

    def _ids(self, text: str) -> list[int]:
        tokenizer: Any = self._tokenizer
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    def text(self, length: int, seed: int = 0) -> Ids:
        """An opening, and then numbered passages in a shuffled order. A long text ends by starting
        its opening again, so a model that follows it has to look all the way back.
        """
        shuffler, number = random.Random(seed), 0
        ids = [*self.start, *self._opening[seed:]]
        again = self._opening[:_ECHO] if length > 2 * len(ids) else []
        while len(ids) < length:
            for phrase in shuffler.sample(self._phrases, len(self._phrases)):
                number += 1
                ids += [*(self._ids(f"{number}. ") if self._tokenizer else ()), *phrase]
        return (*ids[: length - len(again)], *again)

    def oddest_first(self, reference: Reference) -> list[int]:
        """The vocabulary, by how far each embedding is from the usual size and shape."""
        model = reference.skeleton
        table = getattr(model, "get_input_embeddings", lambda: None)()
        names = [f"{name}.weight" for name, module in model.named_modules() if module is table]
        if not names or not reference.weights["b"].has(names[0]):
            return self.vocabulary
        parts = []
        for rows in tiles(reference.sources.shapes[names[0]]):
            weight = reference.weights["b"].read(names[0], rows).float().cpu()
            parts.append(torch.stack([weight.norm(dim=1), weight.abs().amax(1)], 1))
        sizes = torch.cat(parts).log().nan_to_num(torch.inf)
        oddness = (sizes - sizes.median(0).values).abs().amax(1).tolist()
        return sorted(self.vocabulary, key=lambda token: -oddness[token])
