"""llama.cpp's own tokenizer and chat template, with the methods of transformers' that we use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.checkpoint.gguf.view import Spelling
from workbench.engines.llama_cpp.server import Server


class ServerTokenizer:
    def __init__(self, server: Server, spelling: Spelling) -> None:
        self._server, self.eos_token_id = server, spelling.eos_token_id
        self.decode = spelling.decode  # it is asked twice for each token

    def __call__(self, text: str) -> Mapping[str, list[int]]:
        body = {"content": text, "add_special": True}
        return {"input_ids": self._server.call("/tokenize", body)["tokens"]}

    def apply_chat_template(self, chat: object, tokenize: bool = True, **options: object) -> Any:
        text = self._server.call("/apply-template", {"messages": chat})["prompt"]
        return self(text) if tokenize else text
