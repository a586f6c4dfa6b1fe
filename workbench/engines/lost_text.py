"""Whether a prompt survives its tokenizer. Letter case, accents and the kind of space may go.

A tokenizer's decoder can be missing or wrong by itself, so only the encoder is asked: a character
is lost if the text gives the same ids without it.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from workbench.base.text import listing
from workbench.recorder.tokenizers import Tokenizer

_AROUND = 12  # characters on each side of the one that is taken out
_MOST_TRIED = 256  # distinct characters
_SPACES_TRIED = 16
_BETWEEN_WORDS = re.compile(r"(?<=[0-9A-Za-z]) (?=[0-9A-Za-z])")


def lost_from_text(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> str | None:
    def is_idle(at: int) -> bool:
        before, after = text[max(at - _AROUND, 0) : at], text[at + 1 : at + 1 + _AROUND]
        without, whole = (tokenizer(before + own + after)["input_ids"] for own in ("", text[at]))
        return list(without) == list(whole)

    unknown = getattr(tokenizer, "unk_token", None)
    if unknown and unknown not in text and getattr(tokenizer, "unk_token_id", None) in ids:
        return f"Part of the text becomes the unknown token {unknown}"
    spaces = itertools.islice(_BETWEEN_WORDS.finditer(text), _SPACES_TRIED)
    if any(is_idle(space.start()) for space in spaces):
        return "The tokenizer drops the spaces between words"
    visible = [c for c in dict.fromkeys(text) if unicodedata.category(c)[0] in "LNPS"]
    dropped = [c for c in visible[:_MOST_TRIED] if is_idle(text.index(c))]
    return f"The tokenizer drops {listing(map(repr, dropped))}" if dropped else None


def lost_from_chat(
    chat: Sequence[Mapping[str, object]], rendered: str, ids: Sequence[int], tokenizer: Tokenizer
) -> str | None:
    """Templates are meant to cut down earlier answers, so only what the user wrote counts."""
    squeezed = "".join(rendered.split()).casefold()
    for number, message in enumerate(chat):
        for text in _texts(message["content"]) if message["role"] in ("system", "user") else ():
            if "".join(text.split()).casefold() not in squeezed and not _is_escaped(text, squeezed):
                return f"The chat template leaves out message {number} ({message['role']})"
    return lost_from_text(rendered, ids, tokenizer)


def _is_escaped(text: str, rendered: str) -> bool:
    """Some templates quote a message, or take a switch such as /no_think out of it."""
    words = [word for word in text.casefold().split() if word.isascii() and word.isalnum()]
    return len(words) > 1 and all(word in rendered for word in words)


def _texts(content: object) -> Iterator[str]:
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(text, str):
            yield text
