"""Rollouts: sampled tokens and their logprobs, in JSON Lines, as RL code and engines save them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError
from workbench.base.files import PathLike
from workbench.base.text import printable
from workbench.config.prompts import text_of

MOST_BYTES, MOST_TOKENS = 2**28, 2**21
# Each in the order: ours, vLLM's, SGLang's, verl's and TRL's.
_PROMPT = ("prompt_token_ids", "prompt_ids", "prompts", "input_ids")
_RESPONSE = (
    *("response_token_ids", "token_ids", "output_token_ids", "output_ids"),
    *("response_ids", "responses", "completion_ids", "completion_token_ids"),
)
_LOGPROBS = (
    *("output_token_logprobs", "rollout_log_probs", "rollout_logprobs", "response_logprobs"),
    *("sampling_per_token_logps", "logprobs", "log_probs"),
)
_MASKS = (("response_mask", "completion_mask", "loss_mask"), ("tool_mask", "env_mask"))
_ANSWERS, _NESTED = ("outputs", "choices"), ("meta_info", "sampling_params")
_ROUNDED_UP = 0.01  # a logprob that was computed in 16 bits may be this far above zero


@dataclass(frozen=True)
class Rollout:
    line: int
    prompt_ids: tuple[int, ...]
    response_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    unscored: tuple[int, ...]  # the response's tokens that were not sampled, such as a tool's
    temperature: float | None


def is_rollouts(side: object) -> bool:
    """A trace is a zip archive, a model may be a GGUF file, and rollouts are any other file."""
    path = Path(side).expanduser() if isinstance(side, (str, Path)) else None
    try:
        if path is None or path.suffix.lower() == ".zip" or not path.is_file():
            return path is not None and bool(re.fullmatch(r"[^\s=]+\.jsonl", str(side), re.I))
        with path.open("rb") as file:
            return path.suffix.lower() != ".gguf" and file.read(2) != b"PK"
    except OSError:  # such as a paste that is too long to be a file's name
        return False


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """In one flat level, under names in snake case."""
    fields = {
        re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", key.strip()).lower(): value
        for key, value in record.items()
        if value is not None
    }
    inner = (_fields(fields[name]) for name in _NESTED if isinstance(fields.get(name), dict))
    return {name: value for own in inner for name, value in own.items()} | fields


def _named(fields: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    return next(((name, fields[name]) for name in names if name in fields), (names[0], None))


def _ids(name: str, value: Any) -> list[int]:
    if value is None:
        raise ValueError(
            f"has no {name}. Each line needs token ids, since text may be split otherwise"
        )
    items: list[Any] = value if isinstance(value, list) else [None]
    if not all(type(n) in (int, float) and n >= 0 and float(n).is_integer() for n in items):
        raise ValueError(f"has something else than a list of token ids in {name}")
    return [*map(int, value)]


def _logprob(entry: Any, token: int) -> float:
    """A number, SGLang's triple, TRL's list of one, vLLM's table by id, or OpenAI's object."""
    if isinstance(entry, dict):
        entry = entry if "logprob" in entry else entry.get(str(token), "absent")
        entry = entry.get("logprob") if isinstance(entry, dict) else entry
    elif isinstance(entry, list) and (len(entry) == 1 or entry[1:2] == [token]):
        entry = entry[0]
    if entry is None:  # as TRL and many writers of JSON have a NaN
        return math.nan
    if type(entry) not in (int, float):
        raise ValueError(f"has no logprob for its token {token}")
    if entry > _ROUNDED_UP and math.isfinite(entry):
        raise ValueError(f"has the logprob {entry:.3g}. Give logarithms, which are at most 0")
    return float(entry)


def _flags(name: str, value: Any, length: int) -> list[bool]:
    if value is None:
        return [True] * length
    if not isinstance(value, list) or len(value) != length or any(x not in (0, 1) for x in value):
        raise ValueError(f"needs a 0 or a 1 in {name} for each of its {length:,} tokens")
    return [*map(bool, value)]


def _tokens(fields: Mapping[str, Any], entries: list[Any]) -> tuple[list[int], list[int]]:
    """SGLang's triples hold the ids too."""

    def in_triples(triples: Any) -> list[Any] | None:
        if not triples or any(not isinstance(one, list) or len(one) != 3 for one in triples):
            return None
        return [triple[1] for triple in triples]

    name, response = _named(fields, _RESPONSE)
    response = _ids(name, in_triples(entries) if response is None else response)
    name, prompt = _named(fields, _PROMPT)
    prompt = _ids(
        name, in_triples(fields.get("input_token_logprobs")) if prompt is None else prompt
    )
    # A trainer's input has the response too, and a request to SGLang does not.
    is_whole = name == "input_ids" and _LOGPROBS[0] not in fields
    if is_whole and response and prompt[-len(response) :] == response:
        prompt = prompt[: -len(response)]
    return prompt, response


def _rollout(line: int, fields: Mapping[str, Any]) -> Rollout:
    name, entries = _named(fields, _LOGPROBS)
    if isinstance(entries, dict):  # OpenAI's two forms
        entries = entries.get("token_logprobs") or entries.get("content")
    if not isinstance(entries, list):
        raise ValueError(f"has no list of the sampled tokens' {name}")
    prompt, response = _tokens(fields, entries)
    if len(entries) != len(response):
        raise ValueError(f"has {len(response):,} response tokens, and {len(entries):,} in {name}")
    real = _flags("attention_mask", fields.get("attention_mask"), len(prompt) + len(response))
    in_prompt = _flags("prompt_mask", fields.get("prompt_mask"), len(prompt))
    masks = (_flags(*_named(fields, names), len(response)) for names in _MASKS)
    sampled = map(all, zip(*masks))
    rows = [
        (token, _logprob(entry, token) if is_sampled else None)
        for token, entry, is_sampled, is_real in zip(
            response, entries, sampled, real[len(prompt) :]
        )
        if is_real
    ]
    while rows and rows[-1][1] is None:
        rows.pop()
    prompt = [token for token, *flags in zip(prompt, real, in_prompt) if all(flags)]
    temperature = fields.get("temperature")
    if temperature is not None and not (type(temperature) in (int, float) and temperature >= 0):
        raise ValueError("has a temperature that is no number from 0 up")
    if not prompt:
        raise ValueError("has an empty prompt")
    return Rollout(
        line,
        tuple(prompt),
        tuple(token for token, _ in rows),
        tuple(0.0 if logprob is None else logprob for _, logprob in rows),
        tuple(n for n, (_, logprob) in enumerate(rows) if logprob is None),
        float(temperature) if temperature not in (None, 0, 1) else None,
    )


def _of_line(number: int, line: str) -> Iterator[Rollout]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError("is not one JSON object. Put each rollout on a line of its own")
    fields = _fields(record)
    answers = _named(fields, _ANSWERS)[1]
    has_answers = isinstance(answers, list) and answers and isinstance(answers[0], dict)
    for answer in answers if has_answers else [{}]:
        yield _rollout(number, fields | _fields(answer))


def read_rollouts(path: PathLike) -> list[Rollout]:
    """A response with no sampled token has nothing to judge, and is left out."""
    file, rollouts, tokens = Path(path).expanduser(), [], 0
    text = text_of(file, MOST_BYTES, f"{MOST_BYTES // 2**20} MiB of rollouts. Keep fewer lines.")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            found = [r for r in _of_line(number, line) if r.response_ids] if line.strip() else []
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            why = error if type(error) is ValueError else "has a field of an unexpected shape"
            raise UsageError(printable(f"{file}, line {number}, {why}.")) from None
        rollouts += found
        tokens += sum(len(r.prompt_ids) + len(r.response_ids) for r in found)
        if tokens > MOST_TOKENS:
            raise UsageError(
                f"{file} is past the limit of {MOST_TOKENS:,} tokens at line {number}. Keep the "
                "lines before that."
            )
    if not rollouts:
        raise UsageError(f"{file} holds no sampled tokens. Put a rollout on each line.")
    return rollouts
