"""Prompts: text, chat messages or token ids, given directly or read from a file."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Union

from workbench.base.errors import UsageError
from workbench.base.files import PathLike
from workbench.base.text import printable
from workbench.config.images import Inliner, is_image, with_images_as

Prompt = Union[str, list[int], list[str], list[dict[str, Any]]]
# As users give them.
Prompts = Sequence[Union[str, Sequence[int], Sequence[str], Sequence[Mapping[str, object]]]]

DEFAULT_PROMPT = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote the "
    "weather in his log. On the night of the great storm he saw a"
)
MOST_PROMPTS = 4096
MOST_BYTES = 8 * 2**20  # of a file; and of characters or ids, in all the prompts together
_SIZE_LIMIT = f"{MOST_BYTES // 2**20} MiB"
_KEEP_FEW = "Keep the few that show the fault."
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")
_TEXT_PARTS = ("text", "input_text", "output_text", "thinking")
_MEDIA = [kind + end for kind in ("image", "video", "audio") for end in ("", "s", "_url")]
_FIELDS = ("prompt", "messages", "input_ids", "prompt_token_ids", "text")
# Where a record keeps what a model answered: vLLM's RequestOutput, SGLang's replies, the rollouts
# of verl and TRL, and OpenAI's completions and batch results.
_ANSWER = re.compile(
    r"(.*_)?(log_?probs?|logps)(_.*)?|choices|meta_info|generated_(text|tokens|token_ids|ids)"
    r"|(response|completion|output|generation)s?(_(text|str|ids|tokens|token_ids|mask))?"
)
_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def check_prompts(prompts: object, from_trace: bool = False) -> list[Prompt]:
    """Images come back inline. No file is read for prompts that come `from_trace`."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    _require_no_answers(prompts, "prompts=")
    if not isinstance(prompts, (list, tuple)):
        raise UsageError('prompts must be a list. For one prompt, write prompts=["..."].')
    if not prompts:
        raise UsageError("There are no prompts. Give at least one.")
    _require_few(len(prompts))
    if sum(len(p) if isinstance(p, (str, list, tuple)) else 0 for p in prompts) > MOST_BYTES:
        raise UsageError(f"The prompts are past the limit of {_SIZE_LIMIT}. {_KEEP_FEW}")
    inline = Inliner(None if from_trace else Path())
    return [_checked(prompt, f"Prompt {index}", inline) for index, prompt in enumerate(prompts)]


def is_pair(prompt: object) -> bool:
    """Two texts that a model reads together, such as a reranker's query and document."""
    return isinstance(prompt, (list, tuple)) and list(map(type, prompt)) == [str, str]


def _require_few(number: int) -> None:
    if number > MOST_PROMPTS:
        raise UsageError(
            f"There are {number:,} prompts, past the limit of {MOST_PROMPTS:,}. {_KEEP_FEW}"
        )


def _require_known_parts(message: Mapping[str, Any], where: str) -> None:
    """A chat template would drop any other part, or leave a placeholder with nothing behind it."""
    content = message["content"]
    parts = content if isinstance(content, (list, tuple)) else [content]
    kinds = [key for key in message if key in _MEDIA and message[key]]
    for part in (part for part in parts if not isinstance(part, (str, type(None)))):
        if is_image(part) and part is not content:
            kinds += [f"image with {key}" for key in ("text", "video", "audio") if part.get(key)]
            continue
        names = (
            [part.get("type", "text"), *part]
            if isinstance(part, Mapping)
            else [type(part).__name__]
        )
        media = [name for name in names[1:] if name in _MEDIA and part[name] is not None]
        kinds += media or [name for name in names[:1] if name not in _TEXT_PARTS]
    if kinds:
        raise UsageError(
            f"{where} holds a part that is not text ({kinds[0]}), and it would not reach the "
            "model. Leave out video and audio, and give an image in a message's list of content, "
            'as {"type": "image", "path": ...}.'
        )


def _answers(record: Mapping[Any, Any]) -> Iterator[str]:
    """The fields that hold an answer. A request's options, such as `logprobs: 5`, hold none."""
    for key, value in record.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", str(key).strip()).lower()
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or isinstance(value, int) or value in ("", [], {}, ()):
            continue
        is_quiz = name == "choices" and isinstance(value, list) and isinstance(value[0], str)
        if _ANSWER.fullmatch(name) and not is_quiz:
            yield str(key)
        elif isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _answers(value) if "log" in inner.lower())


def _require_no_answers(record: object, where: str) -> None:
    """A verdict on the bare prompts would be taken for a verdict on those answers."""
    if isinstance(record, Mapping) and (fields := list(_answers(record))):
        raise UsageError(
            f"{where} holds a model's answer ({printable(', '.join(fields[:6]))[:200]}). Recorded "
            "responses are not checked as prompts. To judge their logprobs, audit the file as the "
            "side. To run the prompts alone, remove those fields."
        )


def _checked(prompt: object, where: str, inline: Inliner) -> Prompt:
    _require_no_answers(prompt, where)
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, (str, list, tuple)) and not (
        prompt.strip() if isinstance(prompt, str) else prompt
    ):
        raise UsageError(f"{where} is empty. Give it some text or token ids.")
    if isinstance(prompt, str):
        if re.search("[\ud800-\udfff]", prompt):
            raise UsageError(f"{where} is not valid Unicode. Save or type it as UTF-8.")
        return prompt
    if isinstance(prompt, (list, tuple)):
        if all(type(token) is int and token >= 0 for token in prompt):
            return list(prompt)
        if is_pair(prompt):
            return [str(_checked(text, where, inline)) for text in prompt]
        if all(isinstance(m, Mapping) and "role" in m and "content" in m for m in prompt):
            if not any(str(message["content"] or "").strip() for message in prompt):
                raise UsageError(f"{where} is empty. Give a message some content.")
            for role in (message["role"] for message in prompt):
                # Chat templates drop a message with such a role, or print the role as it is.
                if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
                    raise UsageError(
                        f"{where} has a message with the role {role!r}. "
                        "Write it as one lower-case word, such as 'user'."
                    )
            for message in prompt:
                _require_known_parts(message, where)
                _require_no_answers(message, where)
            return with_images_as([dict(m) for m in prompt], lambda part: inline(part, where))
    raise UsageError(
        f"{where} is not text, a list of token ids from 0 up, or a list of chat messages with "
        "'role' and 'content'. Give a list of prompts, each in one of those forms."
    )


def read_prompts(path: PathLike) -> list[Prompt]:
    """Read a text file (a prompt to a line), a JSON list, or JSON Lines."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix in _TABLES:
        raise UsageError(
            f"{file} is a table ({suffix[1:].upper()}), and tables are not read. Save the "
            "column of "
            "prompts as .txt, one to a line with no header, or as .jsonl."
        )
    text = text_of(file, MOST_BYTES, f"{_SIZE_LIMIT} of prompts. {_KEEP_FEW}")
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    if not lines:
        raise UsageError(f"{file} holds no prompts. Put one on each line.")
    declared = suffix in (".json", ".jsonl", ".ndjson")
    if declared or (suffix != ".txt" and text.lstrip()[0] in "[{"):
        try:
            items = _json_items(text, lines, per_line=suffix in (".jsonl", ".ndjson"))
        except UsageError as error:
            if declared:
                raise UsageError(f"{file}, {error}") from None
        else:
            if not items:
                raise UsageError(f"{file} holds no prompts. Add at least one.")
            _require_few(len(items))
            inline = Inliner(file.parent)
            named = ((item, f"{file}: prompt {n}") for n, item in enumerate(items))
            return [_checked(_unwrapped(item, where), where, inline) for item, where in named]
    _require_few(len(lines))
    # Records in a file that is misnamed, or cut short, must not pass for lines of text.
    for number, line in [(1, text), *lines]:
        with suppress(json.JSONDecodeError, RecursionError):
            parsed = json.loads(line) if line.lstrip()[0] in "[{" else None
            for record in parsed if isinstance(parsed, list) else [parsed]:
                _require_no_answers(record, f"{file}, line {number},")
    return [line for _, line in lines]


def text_of(file: Path, most_bytes: int, limit: str) -> str:
    """`limit` says in words what `most_bytes` is, and what to do about it."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    if len(raw) > most_bytes:
        raise UsageError(f"{file} is past the limit of {limit}")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and raw.count(0) > len(raw) / 4:  # unmarked UTF-16, not a stray NUL
        encoding = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    return re.sub("(?m)^\ufeff+", "", text)  # joined files carry a mark on each part


def _json_items(text: str, lines: list[tuple[int, str]], per_line: bool) -> list[Any]:
    problem = None
    if not per_line or lines[0][1].strip() in ("[", "{"):  # an indented document, misnamed
        try:
            whole = json.loads(text)
        except json.JSONDecodeError as error:
            problem = error if error.msg != "Extra data" else None
        except RecursionError:
            raise UsageError("line 1 is nested too deeply. Give a list of prompts.") from None
        else:
            return _document_items(whole)
    if problem is not None:
        raise UsageError(f"line {problem.lineno} is not JSON ({problem.msg}). Fix that line.")
    items = []
    for number, line in lines:
        try:
            items.append(json.loads(line))
        except (json.JSONDecodeError, RecursionError):
            raise UsageError(f"line {number} is not one JSON value. Fix that line.") from None
    return items


def _document_items(whole: object) -> list[Any]:
    if isinstance(whole, dict) and "prompts" in whole:
        whole = whole if any(_answers(whole)) else whole["prompts"]  # it is refused as a record
    if not isinstance(whole, list):
        return [whole]
    single = all(type(v) is int or (isinstance(v, dict) and "role" in v) for v in whole)
    return [whole] if whole and single else whole


def _unwrapped(item: object, where: str) -> Any:
    if isinstance(item, dict):
        _require_no_answers(item, where)
        _require_known_parts({**item, "content": None}, where)
        name = next((name for name in _FIELDS if name in item), None)
        if name in ("input_ids", "prompt_token_ids") and is_pair(item[name]):
            raise UsageError(f"{where} has text in {name}. Write token ids without quotes.")
        return item[name] if name else item
    return item
