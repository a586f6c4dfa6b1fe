"""From the way that a server names a token to its id in the checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

from workbench.engines.endpoint.client import ServerError

_ASK_FOR_IDS = (
    "Use other prompts, or a server that gives token ids, as vLLM, SGLang and llama.cpp do."
)
_NOT_PLAIN = re.compile("[^0-9A-Za-z]")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level BPE writes each of the other bytes as a letter from U+0100 on.
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class AmbiguousError(ServerError):
    """A token's text fits several ids."""


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer, self.size = tokenizer, size
        # The server decodes each token alone, as SGLang does. A SentencePiece token then loses its
        # leading space, and a part of a character is written as Latin-1.
        self.decodes_alone = False

    def notice(self, tokens: list[object], text: object) -> None:
        """A reply shows that its tokens were decoded alone if only its text has spaces."""
        joined = "".join(map(str, tokens))
        if isinstance(text, str) and " " in text and joined == text.replace(" ", ""):
            self.decodes_alone = True

    def checked(self, token: object) -> int:
        if type(token) is not int:
            raise ServerError("The server gives a token id that is not a whole number.")
        if not 0 <= token < self.size:
            raise ServerError(
                f"The server gives the token id {token}, outside the checkpoint's vocabulary of "
                f"{self.size:,}. It serves another model: name that one with model=."
            )
        return token

    def id_of(self, entry: dict[str, Any]) -> int:
        """`entry` has an `id`, or a `token` such as `token_id:17`, or `bytes`, or only text."""
        text, raw = entry.get("token"), entry.get("bytes")
        if entry.get("id") is not None:
            return self.checked(entry["id"])
        if isinstance(text, str) and (named := re.fullmatch(r"token_id:(-?[0-9]{1,18})", text)):
            return self.checked(int(named[1]))
        if isinstance(raw, list) and raw and all(type(b) is int and 0 <= b < 256 for b in raw):
            return self._spelled(bytes(raw))
        if not isinstance(text, str):
            raise ServerError("The server gives a token with no id, bytes or text.")
        if text.startswith("bytes:\\x"):  # OpenAI's spelling of a part of a character
            return self._spelled(bytes.fromhex("".join(re.findall(r"\\x([0-9a-f]{2})", text))))
        raw = text.encode(errors="replace")
        if self._tokenizer is None or (raw in self._by_bytes and not self.decodes_alone):
            return self._spelled(raw)
        return self._spelled(raw, *self._lossy_spellings(text))

    def _lossy_spellings(self, text: str) -> Iterator[bytes]:
        """The other tokens that would have this text when decoded alone."""
        spaced = f" {text}".encode(errors="replace")
        if any(self._tokenizer.decode([n]) == text for n in self._by_bytes.get(spaced, [])):
            yield spaced
        if all(ord(letter) < 256 for letter in text):
            raw = text.encode("latin-1")
            if "\ufffd" in raw.decode(errors="replace"):
                yield raw

    def spells(self, ids: list[int], text: str) -> bool:
        """Only plain letters and digits count: servers differ on spaces, on broken characters, and
        on whether special tokens and the last one are shown.
        """
        if self._tokenizer is None:
            return True
        ways = product((ids, ids[:-1]), (True, False))
        own = (self._tokenizer.decode(part, skip_special_tokens=skip) for part, skip in ways)
        return _NOT_PLAIN.sub("", text) in (_NOT_PLAIN.sub("", way) for way in own)

    def _spelled(self, raw: bytes, *others: bytes) -> int:
        if self._tokenizer is None:
            raise ServerError("The server gives tokens as text. Pass tokenizer= to read them.")
        ids = [token for own in (raw, *others) for token in self._by_bytes.get(own, [])]
        if len(ids) > 1 or not raw or "\ufffd".encode() in raw:
            raise AmbiguousError(
                f"The server names a token only by its text, {raw.decode(errors='replace')!r}, "
                f"which is ambiguous. {_ASK_FOR_IDS}"
            )
        if not ids:
            raise ServerError(
                "The server gives a token whose text is not in the checkpoint's vocabulary. "
                "If it serves another model, name that one with model=."
            )
        return self.checked(ids[0])

    @cached_property
    def _by_bytes(self) -> dict[bytes, list[int]]:
        pieces: dict[str, int] = self._tokenizer.get_vocab()
        added: dict[str, int] = getattr(self._tokenizer, "get_added_vocab", dict)()
        is_byte_level = all(letter in pieces for letter in "ĠĊ") and "<0x0A>" not in pieces
        found: dict[bytes, list[int]] = {}
        fallbacks = {}
        for piece, token in pieces.items():
            if piece in added:
                raw = piece.encode()
            elif is_byte_level and all(letter in _BYTES for letter in piece):
                raw = bytes(_BYTES[letter] for letter in piece)
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", piece):  # used only where no other piece fits
                fallbacks[bytes.fromhex(piece[3:5])] = [token]
                continue
            else:
                raw = piece.replace("▁", " ").encode()
            found.setdefault(raw, []).append(token)
        return fallbacks | found

    @cached_property
    def plain_token(self) -> int | None:
        """One that is a whole character."""
        return next(iter(self._by_bytes.get(b"a", [])), None) if self._tokenizer else None
