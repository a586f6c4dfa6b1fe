"""llama.cpp's own tokenizer and chat template, with the methods of transformers' that we use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from workbench.engines.llama_cpp.server import Server


class ServerTokenizer:
    def __init__(self, server: Server, eos_token_id: int | None) -> None:
        self._server, self.eos_token_id = server, eos_token_id
        self._text = lru_cache(maxsize=2**14)(self._detokenised)

    def __call__(self, text: str) -> Mapping[str, list[int]]:
        body = {"content": text, "add_special": True}
        return {"input_ids": self._server.call("/tokenize", body)["tokens"]}

    def _detokenised(self, ids: tuple[int, ...]) -> str:
        return str(self._server.call("/detokenize", {"tokens": ids})["content"]) if ids else ""

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._text((*token_ids,))

    def apply_chat_template(self, chat: object, tokenize: bool = True, **options: object) -> Any:
        text = self._server.call("/apply-template", {"messages": chat})["prompt"]
        return self(text) if tokenize else text
