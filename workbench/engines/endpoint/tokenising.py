"""How the server itself turns a text or a chat into tokens. A wrong template looks like wrong
numbers.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.engines.endpoint.client import Client, RefusedError
from workbench.engines.endpoint.replies import counted, field
from workbench.trace.schema import Sequence


def _ids(value: object) -> tuple[int, ...] | None:
    is_ids = isinstance(value, list) and all(type(token) is int for token in value)
    return tuple(value) or None if is_ids and isinstance(value, list) else None


class Tokenising:
    def __init__(self, client: Client, model: str, takes_extensions: bool) -> None:
        self._client, self._model = client, model
        self._extensions = {"return_token_ids": True} if takes_extensions else {}

    def _try(self, route: str, **body: Any) -> dict[str, Any]:
        with suppress(RefusedError):
            return self._client.call(route, {"model": self._model, **body})
        return {}

    def _of_text(self, text: str) -> tuple[int, ...] | None:
        """vLLM reads `prompt`, and llama.cpp the other two."""
        reply = self._try("/tokenize", prompt=text, content=text, add_special=True)
        return _ids(reply.get("tokens"))

    def _of_chat(self, chat: Any) -> tuple[int, ...] | None:
        if ids := _ids(self._try("/tokenize", messages=chat).get("tokens")):
            return ids
        text = self._try("/apply-template", messages=chat).get("prompt")
        return self._of_text(text) if isinstance(text, str) else None

    def as_served(self, sequence: Sequence) -> Sequence:
        """With the server's `own_ids`, or else with `own_count`, which is 0 if it tells nothing."""
        prompt, is_text = sequence.prompt, isinstance(sequence.prompt, str)
        if not is_text and isinstance(prompt[0], int):
            return sequence
        if ids := self._of_text(str(prompt)) if is_text else self._of_chat(prompt):
            return replace(sequence, own_ids=ids)
        route, name = ("completions", "prompt") if is_text else ("chat/completions", "messages")
        reply = self._try(route, **{name: prompt}, max_tokens=1, **self._extensions)
        places = (reply, field(reply, "choices", 0))
        if ids := next(filter(None, (_ids(field(p, "prompt_token_ids")) for p in places)), None):
            return replace(sequence, own_ids=ids)
        return replace(sequence, own_count=counted(reply, "usage", "prompt_tokens") or 0)
