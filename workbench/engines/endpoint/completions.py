"""Ask for greedy tokens with their logprobs, in a form that this server takes."""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from workbench.engines.endpoint import replies, sglang
from workbench.engines.endpoint.client import Client, NotFiniteError, RefusedError, ServerError
from workbench.engines.endpoint.replies import Reply
from workbench.engines.endpoint.vocabulary import Vocabulary

# vLLM allows 20 unless --max-logprobs says otherwise, OpenAI's API 5, and llama.cpp any number.
_WIDTHS = (20, 10, 5, 2, 1)
_NOT_UTF8 = "Failed to parse input"  # llama.cpp's error when its own output is no valid text
_GREEDY = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
# Beyond OpenAI's API. vLLM and llama.cpp each pass over those of the other.
_EXTENSIONS = {
    "repetition_penalty": 1.0,
    "return_tokens_as_token_ids": True,
    "repeat_penalty": 1.0,
    "dry_multiplier": 0.0,
    "xtc_probability": 0.0,
    "mirostat": 0,
    "dynatemp_range": 0.0,
    "post_sampling_probs": False,
}


@dataclass(frozen=True)
class Dialect:
    takes_ids: bool  # as a prompt
    takes_extensions: bool
    width: int
    is_sglang: bool = False  # it is asked through its own route


def new_salt() -> str:
    """vLLM's prefix cache is shared only by requests with the same one."""
    return secrets.token_hex(16)


class Completions:
    def __init__(
        self, client: Client, served: dict[str, Any], vocabulary: Vocabulary, tokenizer: Any
    ) -> None:
        """`served` is the model's entry in /v1/models."""
        self._client, self._model = client, served["id"]
        vocabulary.decodes_alone = served.get("owned_by") == "sglang"
        self._has_own_route = vocabulary.decodes_alone and not served.get("parent")
        self._vocabulary, self._tokenizer = vocabulary, tokenizer
        self.dialect: Dialect | None = None  # the first request finds it

    def generate(self, prompt: Sequence[int], tokens: int, salt: str, warm: bool) -> Reply:
        """A `warm` request may use what an earlier one with this salt left in the prefix cache.

        Past an early end of the text, it asks again. llama.cpp's `ignore_eos` would not do: that
        forbids the token, and so the choice would not be the greedy one.
        """
        parts: list[Reply] = []
        ids: list[int] = []
        ends: list[int] = []
        while len(ids) < tokens and not (parts and parts[-1].withheld):
            own = salt if warm or not parts else new_salt()
            try:
                parts.append(self._part([*prompt, *ids], tokens - len(ids), own, warm))
            except NotFiniteError:
                parts.append(self._up_to_nan([*prompt, *ids], tokens - len(ids), own, warm))
            ends += [len(ids) + end for end in parts[-1].ends if len(ids) + end < tokens]
            ids += parts[-1].ids
        best = [each for part in parts for each in part.best]
        text = next((part.other_text for part in parts if part.other_text is not None), None)
        decoded, withheld = any(part.decoded for part in parts), parts[-1].withheld
        cached = parts[0].cached
        return Reply(ids[:tokens], best[:tokens], cached, text, tuple(ends), decoded, withheld)

    def _up_to_nan(self, prompt: list[int], tokens: int, salt: str, warm: bool) -> Reply:
        """The longest reply that the server can send, then a stand-in for the token with NaN."""
        good, low, high = Reply([], [], None), 0, tokens
        while high - low > 1:
            middle = (low + high) // 2
            try:
                good, low = self._part(prompt, middle, salt if warm else new_salt(), warm), middle
            except NotFiniteError:
                high = middle
        nans = [(token, math.nan) for token in range(min(_WIDTHS[0], self._vocabulary.size))]
        return replace(good, ids=[*good.ids, 0], best=[*good.best, nans], ends=(), withheld=True)

    def reads_salt(self, prompt: Sequence[int]) -> bool:
        """A server that knows `cache_salt` refuses one that is no text. Others pass over it."""
        assert self.dialect is not None
        if self.dialect.takes_extensions:
            with suppress(NotFiniteError):
                try:
                    self._ask([*prompt], {"max_tokens": 1}, {}, False)
                except RefusedError:
                    return True
        return False

    def _part(self, prompt: list[int], tokens: int, salt: str, warm: bool) -> Reply:
        try:
            raw = self._ask(prompt, {"max_tokens": tokens}, salt, warm)
        except ServerError as error:
            if _NOT_UTF8 not in str(error):
                raise
            raw = {}
        listed, made = len(replies.entries(raw)), replies.counted(raw, "usage", "completion_tokens")
        ended = replies.field(raw, "choices", 0, "finish_reason") == "stop"
        # llama.cpp gives no logprobs for a token that ends inside a character, and some servers
        # none for the end of the text, which leaves those before it in place.
        if listed and (listed >= (made or 0) or (ended and self._is_unbroken(raw, listed + 1))):
            return replies.read_reply(raw, self._vocabulary)
        # Logprobs are taken before a bias, so forcing a plain token shows them all the same.
        if (plain := self._vocabulary.plain_token) is None:
            raise ServerError(replies.NO_LOGPROBS)
        forced = {"max_tokens": 1, "logit_bias": {str(plain): 100}}
        again = self._ask(prompt, forced, salt if warm else new_salt(), warm)
        if not (own := replies.entries(again)):
            raise ServerError(replies.NO_LOGPROBS)
        best = replies.candidates(own[0], self._vocabulary)
        if best[0] == (plain, 0.0):
            raise ServerError("The server gives no logprobs for a token that it generated.")
        return Reply([best[0][0]], [best], replies.cached_tokens(raw or again))

    @staticmethod
    def _is_unbroken(raw: dict[str, Any], tokens: int) -> bool:
        is_plain = str(replies.field(raw, "choices", 0, "text")).isascii()
        return is_plain and replies.counted(raw, "usage", "completion_tokens") == tokens

    def _ask(
        self, prompt: list[int], options: dict[str, Any], salt: object, warm: bool
    ) -> dict[str, Any]:
        def send(dialect: Dialect) -> dict[str, Any]:
            body = {"model": self._model, **_GREEDY, **options, "logprobs": dialect.width}
            if dialect.takes_extensions:
                body |= {**_EXTENSIONS, "cache_salt": salt, "cache_prompt": warm}
            body["prompt"] = prompt if dialect.takes_ids else self._as_text(prompt)
            try:
                if dialect.is_sglang:
                    reply = sglang.generate(self._client, body)
                else:
                    reply = self._client.call("completions", body)
            except NotFiniteError:  # it took the request
                self.dialect = dialect
                raise
            read = replies.counted(reply, "usage", "prompt_tokens")
            if read and read != len(prompt):
                raise ServerError(
                    f"The server read {read} tokens where the prompt has {len(prompt)}, so its "
                    "logprobs answer another question. Check its tokenizer and its context length."
                )
            self.dialect = dialect
            return reply

        if self.dialect:
            return send(self.dialect)
        if self._has_own_route:
            with suppress(RefusedError):  # a gateway may pass on only OpenAI's routes
                return send(Dialect(True, True, _WIDTHS[0], is_sglang=True))
        refusals = []
        for takes_ids, takes_extensions in product((True, False), repeat=2):
            for width in _WIDTHS if takes_ids or self._tokenizer else ():
                try:
                    return send(Dialect(takes_ids, takes_extensions, width))
                except RefusedError as refusal:
                    refusals.append(refusal)
                    if "logprob" not in str(refusal).lower():
                        break
        raise refusals[0]

    def _as_text(self, ids: list[int]) -> str:
        """Without a BOS that the server's tokenizer will add again."""
        added = list(self._tokenizer("")["input_ids"])
        return self._tokenizer.decode(ids[len(added) :] if ids[: len(added)] == added else ids)
