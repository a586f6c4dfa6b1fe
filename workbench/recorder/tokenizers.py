"""What a trace keeps of a tokenizer."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from collections.abc import Sequence as Ids
from functools import lru_cache
from typing import Any, Protocol


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that every use of one relies on."""

    def __call__(self, text: str) -> Mapping[str, list[int]]: ...

    def decode(self, token_ids: list[int]) -> str: ...


def tokenizer_digest(tokenizer: object) -> str | None:
    if not (hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "__len__")):
        return None
    template = json.dumps(getattr(tokenizer, "chat_template", None))
    return hashlib.sha256(
        _vocabulary_digest(tokenizer, len(tokenizer)) + template.encode()
    ).hexdigest()[:16]


@lru_cache(maxsize=2)
def _vocabulary_digest(tokenizer: Any, size: int) -> bytes:
    """Kept, since it is slow beside a small model. `size` notices added tokens."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).digest()


def decode(ids: Ids[int], tokenizer: Tokenizer | None) -> str | None:
    """The text up to and including the first end-of-sequence token, special tokens shown."""
    if tokenizer is None:
        return None
    end = getattr(tokenizer, "eos_token_id", None)
    return str(tokenizer.decode(list(ids[: ids.index(end) + 1] if end in ids else ids)))
