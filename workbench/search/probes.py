"""The prompts of a triage or a server: the user's, and our own for each serving condition."""

from __future__ import annotations

import math
from dataclasses import replace

from workbench.base.files import read_json
from workbench.checkpoint.architecture import context_length, dimension
from workbench.checkpoint.locate import weight_files
from workbench.config.conditions import PROMPTS
from workbench.config.prompts import Prompt, Prompts
from workbench.engines.task import Task
from workbench.engines.tokens import hub_tokenizer, load_tokenizer, tokenizer_in
from workbench.recorder.facts import model_config
from workbench.recorder.tokenizers import Tokenizer
from workbench.runner.sides import Side

_LONG = 160  # tokens: more than a block of the KV cache, which has up to 128
_SHORT = (13, 7, 24)  # tokens, where there is no tokenizer
_JUDGED = 128  # tokens that a server is asked for under each condition, over all prompts
_PERIOD = 8  # so that n-gram speculation finds a draft


def tokenizer_of(side: Side) -> Tokenizer | None:
    if side.tokenizer is not None or side.checkpoint is None:
        return load_tokenizer(side.tokenizer) if isinstance(side.tokenizer, str) else side.tokenizer
    if side.checkpoint.is_gguf:  # near enough to llama.cpp's for making up text, and no more
        folder = side.checkpoint.folder
        return load_tokenizer(str(folder), gguf_file=weight_files(folder)[0].name)
    found, revision = tokenizer_in(side.checkpoint.folder), side.checkpoint.revision
    return hub_tokenizer(side.checkpoint.name, revision) if found is None and revision else found


def probe_prompts(side: Side, given: list[Prompt], new_tokens: int) -> list[Prompt]:
    if side.module is not None:
        model = model_config(side.module)
    else:
        assert side.checkpoint is not None
        model = read_json(side.checkpoint.folder / "config.json")
    tokenizer = tokenizer_of(side)
    limits = (context_length(model), side.config.engine_arguments().get("max_model_len"))
    room = [limit - new_tokens for limit in limits if type(limit) is int and limit > 0]
    most, vocabulary = max(1, min([_LONG, *room])), dimension(model, "vocabulary") or 100

    def own(number: int, length: int) -> Prompt:
        if tokenizer is None:
            ids = [(37 * (n % _PERIOD) + 11 * number) % (vocabulary - 3) + 3 for n in range(length)]
            return ids[:most]
        ids = list(tokenizer(PROMPTS[number])["input_ids"])
        return PROMPTS[number] if len(ids) <= most else ids[:most]

    def length(prompt: Prompt) -> int:
        if isinstance(prompt, str):
            return 0 if tokenizer is None else len(tokenizer(prompt)["input_ids"])
        return len(prompt)

    *short, long = (own(number, size) for number, size in enumerate((*_SHORT, _LONG)))
    added = [long] * all(length(prompt) < most for prompt in given)
    return [*given, *short[: max(0, len(PROMPTS) - len(given) - len(added))], *added]


def for_a_server(
    task: Task, sides: list[Side], prompts: Prompts | None, new_tokens: int | None
) -> Task:
    """Fill in the `prompts` and `new_tokens` that the user left out, if a side is a server.

    One short prompt would neither fill a block of its prefix cache nor make a mixed batch. And only
    its generated tokens have logprobs, so it takes more of them to see as much.
    """
    side = next((side for side in sides if side.is_server), None)
    if side is None:
        return task
    assert side.checkpoint is not None
    context = context_length(read_json(side.checkpoint.folder / "config.json")) or math.inf
    if new_tokens is None:
        more = _JUDGED // max(len(PROMPTS), len(task.prompts))
        # At a token a letter. Our own prompts are cut to fit.
        longest = _LONG if prompts is None else max(map(_most_tokens, task.prompts))
        if more > task.new_tokens and longest + more < context:
            task = replace(task, new_tokens=more)
    if prompts is not None:
        return task
    fitted = probe_prompts(side, [], task.new_tokens)
    is_whole = max(map(len, PROMPTS)) + task.new_tokens < context and isinstance(fitted[0], str)
    return replace(task, prompts=list(PROMPTS) if is_whole else fitted)


def _most_tokens(prompt: Prompt) -> int:
    if isinstance(prompt, str) or isinstance(prompt[0], int):
        return len(prompt)
    return len(str(prompt)) + _LONG  # a chat's template may add a system message
