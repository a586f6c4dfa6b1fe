"""How requests are arranged to bring each serving condition about, whichever engine serves them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench.config.conditions import BATCHING
from workbench.config.prompts import Prompt
from workbench.recorder.logprobs import Best

CANDIDATES = 8  # the likeliest tokens whose logprobs are kept
_CHUNK = 48  # tokens. No block size divides it, so that chunks end inside blocks.


class Asked(NamedTuple):
    prompt: int  # its number
    ids: list[int]  # with a placeholder for each image
    chat: Prompt | None = None  # the messages, if they hold images
    cached: int | None = None  # tokens to put in the prefix cache first; by default, all that fit


class Answer(NamedTuple):
    prompt_ids: list[int]  # as the engine expanded them
    ids: list[int]
    best: list[Best]
    cached: int  # tokens that came from the prefix cache
    conditions: Sequence[str]  # that it really met


def groups(prompts: list[Asked], conditions: Sequence[str]) -> list[list[Asked]]:
    """Those that run together. An image's tower runs before its step, so that prompt is alone."""
    together = [asked for asked in prompts if BATCHING in conditions and not asked.chat]
    return [together] * bool(together) + [[asked] for asked in prompts if asked not in together]


def prefixes(group: list[Asked], block: int) -> list[Asked]:
    """The requests to send first, so that the group hits a prefix cache with blocks this long."""
    found = []
    for asked in (asked for asked in group if not asked.chat):
        size = (len(asked.ids) - 1) // block * block if asked.cached is None else asked.cached
        found += [asked._replace(ids=asked.ids[:size])] if size else []
    return found


def chunk_size(group: list[Asked], drafts: int) -> int:
    """A budget of tokens for one step that cuts the longest prompt, and lets all decode."""
    longest = max(len(asked.ids) for asked in group)
    return max(min(_CHUNK, (longest + 1) // 2), len(group) * (1 + drafts))


def serve_in_groups(
    prompts: list[Asked], conditions: Sequence[str], serve: Callable[[list[Asked]], list[Answer]]
) -> list[Answer]:
    """The answers, in the order of the prompts. `serve` runs one group."""
    answers: dict[int, Answer] = {}
    for group in groups(prompts, conditions):
        answers |= {asked.prompt: answer for asked, answer in zip(group, serve(group))}
    return [answers[asked.prompt] for asked in prompts]
