"""Read a completion, in either of the two layouts of logprobs. Nothing in it is trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from workbench.engines.endpoint.client import ServerError
from workbench.engines.endpoint.vocabulary import AmbiguousError, Vocabulary
from workbench.recorder.logprobs import Best

_MOST_PROBABILITY = 1.05  # in all; logprobs may be rounded to 16 bits
NO_LOGPROBS = (
    "The server's reply has no logprobs of its best tokens, so there is nothing to judge. "
    "vLLM, SGLang and llama-server give them for /v1/completions. Ollama and TGI do not, whatever "
    "their settings: serve the same weights with one of the others."
)


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    best: list[Best]  # the candidates for each of `ids`
    cached: int | None  # prompt tokens that came from the prefix cache; None: it does not say
    other_text: str | None = None  # the text that it sent, where that does not spell `ids`
    ends: tuple[int, ...] = ()  # the numbers of tokens at which it stopped unasked
    decoded: bool = False  # some token came from a decode step, and not from a prefill
    withheld: bool = False  # the last token's logprobs were NaN, and the server sent none of it


def field(reply: object, *path: str | int) -> Any:
    """None where the path leads nowhere."""
    for step in path:
        if isinstance(reply, list) and isinstance(step, int) and step < len(reply):
            reply = reply[step]
        else:
            reply = reply.get(step) if isinstance(reply, dict) else None
    return reply


def counted(reply: object, *path: str) -> int | None:
    value = field(reply, *path)
    return value if type(value) is int and value >= 0 else None


def cached_tokens(reply: object) -> int | None:
    usual = counted(reply, "usage", "prompt_tokens_details", "cached_tokens")
    return counted(reply, "timings", "cache_n") if usual is None else usual


def _objects(items: object, what: str) -> list[dict[str, Any]]:
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ServerError(f"The server's {what} are not a list of objects, as OpenAI's API has it.")
    return items


def entries(reply: object) -> list[dict[str, Any]]:
    """One for each token, in the layout that chats have."""
    logprobs = field(reply, "choices", 0, "logprobs")
    if not logprobs:
        return []
    if not isinstance(logprobs, dict):
        raise ServerError("The server's logprobs are not an object, as OpenAI's API has it.")
    if logprobs.get("content"):
        return _objects(logprobs["content"], "logprobs")
    tokens, tops = logprobs.get("tokens") or [], logprobs.get("top_logprobs")
    if not tops:
        return []
    tops = _objects(tops, "top_logprobs")
    if not isinstance(tokens, list) or len(tokens) != len(tops):
        raise ServerError("The server's tokens and their logprobs differ in number.")
    return [
        {"token": token, "top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()]}
        for token, top in zip(tokens, tops)
    ]


def _logprob(entry: dict[str, Any]) -> float:
    """JSON has no NaN, so a server writes null."""
    value = entry.get("logprob", "")
    if value is None or type(value) is float or (type(value) is int and abs(value) < 1e300):
        return math.nan if value is None else float(value)
    raise ServerError("The server gives a logprob that is not a number.")


def candidates(entry: dict[str, Any], vocabulary: Vocabulary) -> Best:
    """The likeliest first, up to the first whose text is ambiguous."""
    listed = _objects(entry.get("top_logprobs") or [], "top_logprobs")
    if not listed:
        raise ServerError(NO_LOGPROBS)
    best: Best = []
    for candidate in sorted(listed, key=_logprob, reverse=True):
        try:
            best.append((vocabulary.id_of(candidate), _logprob(candidate)))
        except AmbiguousError:
            if not best:
                raise
            break
    if len(dict(best)) < len(best):
        raise ServerError("The server lists the same token twice among one position's logprobs.")
    if sum(math.exp(min(v, 1)) for _, v in best if math.isfinite(v)) > _MOST_PROBABILITY:
        raise ServerError(
            "The server's logprobs add up to a probability above 1, so they may be logits. "
            "In vLLM, leave --logprobs-mode at raw_logprobs."
        )
    return best


def read_reply(reply: object, vocabulary: Vocabulary) -> Reply:
    own = entries(reply)
    text = field(reply, "choices", 0, "text")
    vocabulary.notice([entry.get("token") for entry in own], text)
    best = [candidates(entry, vocabulary) for entry in own]
    ids = [vocabulary.id_of(entry) for entry in own]
    other_text = text if isinstance(text, str) and not vocabulary.spells(ids, text) else None
    return Reply(ids, best, cached_tokens(reply), other_text, (len(ids),), len(ids) > 1)
