"""From prompts to token ids and back, with the checks that need a tokenizer."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from workbench.base.errors import UsageError, one_line
from workbench.base.files import stamp
from workbench.checkpoint.architecture import context_length, dimension, image_token
from workbench.config.prompts import Prompt, is_pair
from workbench.engines import images
from workbench.engines.lost_text import lost_from_chat, lost_from_text
from workbench.engines.task import Task
from workbench.recorder.tokenizers import Tokenizer
from workbench.trace.schema import Output, Sequence

FETCHED: list[str] = []  # the folders that hold all files of their tokenizer


def load_tokenizer(name: str | None, **options: object) -> Tokenizer | None:
    """The tokenizer saved under `name`, or None: token ids need none."""
    if not name:
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False, **options})
    except Exception:
        return None
    # For a folder with no tokenizer files, transformers builds one with an empty vocabulary.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 2 else None


def tokenizer_in(folder: Path) -> Tokenizer | None:
    """A checkpoint's tokenizer. It is kept until a file changes, since loading one takes as long as
    a small model's forward pass.
    """
    paths = sorted([*folder.glob("*"), *folder.glob("*/*.jinja")])
    return _kept_tokenizer(folder.absolute(), tuple((path.name, stamp(path)) for path in paths))


@lru_cache(maxsize=2)
def _kept_tokenizer(folder: Path, stamps: object) -> Tokenizer | None:
    return load_tokenizer(str(folder))


def warm_tokenizer(name: str, folder: Path, options: Mapping[str, object]) -> Tokenizer | None:
    """A worker's own. Once a worker has fetched all its files, the server loads it for the next."""
    if options.get("trust_remote_code"):
        return load_tokenizer(name, **options)
    if str(folder.absolute()) in FETCHED:
        return tokenizer_in(folder)
    tokenizer = load_tokenizer(name, **options)
    FETCHED.extend([] if tokenizer is None else [str(folder.absolute())])
    return tokenizer


@lru_cache(maxsize=8)
def hub_tokenizer(name: str, revision: str) -> Tokenizer | None:
    """Asked for once in a process, so that a machine with no connection waits only once."""
    return load_tokenizer(name, revision=revision)


def _encode(prompt: Prompt, tokenizer: Any, index: int) -> list[int]:
    if isinstance(prompt, list) and isinstance(prompt[0], int):
        return prompt
    if tokenizer is None:
        raise UsageError(
            f"Prompt {index} is text, and the model has no tokenizer. "
            "Pass tokenizer=, or give the prompt as token ids."
        )
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    if is_pair(prompt):
        return list(tokenizer(*prompt)["input_ids"])
    try:
        options = {"add_generation_prompt": True, "return_dict": True}
        return list(tokenizer.apply_chat_template(prompt, **options)["input_ids"])
    except Exception as error:
        raise UsageError(
            f"Prompt {index} is a chat, and the model's chat template cannot render it "
            f"({one_line(error, 90)}). Give it as text."
        ) from None


def _encode_with_images(prompt: Prompt, processor: Any, index: int) -> tuple[list[int], str | None]:
    """The ids, and what of the text is lost."""
    if processor is None:
        raise UsageError(f"Prompt {index} has an image, and this side has no processor for it.")
    try:
        ids = (
            None if images.is_dropped(prompt, processor) else images.expanded_ids(prompt, processor)
        )
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"Prompt {index} has an image, and the model's processor cannot take it "
            f"({one_line(error, 160)}). Check its chat template, or leave the image out."
        ) from None
    if ids is None:
        raise UsageError(
            f"Prompt {index} has an image that the chat template leaves out, so it would not reach "
            "the model. Put it in a message of the user's, or use a template that takes images."
        )
    chat, template = images.as_template_takes(prompt), images.Template(processor)
    return ids, lost_from_chat(chat, ids, processor.tokenizer, template)


def prepare(
    task: Task,
    tokenizer: Tokenizer | None,
    config: Mapping[str, object],
    processor: Any = None,
    output: Output = "tokens",
) -> list[Sequence]:
    """Tokenise a task's prompts, and refuse those that the model cannot take.

    Those with images go through `processor`, which expands each placeholder.
    """
    sequences = []
    tokenizer = images.tokenizer_of(tokenizer) if callable(tokenizer) else None  # some only decode
    for index, prompt in enumerate(task.prompts):
        led, continuation = ([], []) if task.follow is None else task.follow[index]
        if is_pair(prompt) and output == "tokens":
            raise UsageError(
                f"Prompt {index} is a pair of texts, and this model generates from one. Give each "
                "as a prompt of its own."
            )
        if images.has(prompt):  # another side's ids need not fit this side's pixels
            own, lost = _encode_with_images(prompt, processor, index)
            fed = own
        else:
            own = led if task.follow and tokenizer is None else _encode(prompt, tokenizer, index)
            fed = led if task.follow else own
            lost = None if tokenizer is None else _lost(prompt, own, tokenizer)
        for ids in (own, fed):
            _check(ids, index, task.new_tokens, config)
        types = tokenizer(*prompt).get("token_type_ids") if tokenizer and is_pair(prompt) else None
        ids_of = (tuple(own), tuple(fed), tuple(continuation))
        segments = tuple(types) if types and len(types) == len(fed) else ()
        sequences.append(Sequence(prompt, *ids_of, text_lost=lost, segments=segments))
    return sequences


def _lost(prompt: Prompt, ids: list[int], tokenizer: Any) -> str | None:
    if isinstance(prompt, str):
        return lost_from_text(prompt, ids, tokenizer)
    if isinstance(prompt[0], int):
        return None
    if is_pair(prompt):
        return lost_from_text(" ".join(map(str, prompt)), ids, tokenizer)
    return lost_from_chat(cast("list[dict[str, object]]", prompt), ids, tokenizer, tokenizer)


def _check(ids: list[int], index: int, new_tokens: int, config: Mapping[str, object]) -> None:
    context, vocabulary = context_length(config), dimension(config, "vocabulary")
    if not ids:
        raise UsageError(f"Prompt {index} is empty once tokenised. Give it some text.")
    if vocabulary and max(ids) >= vocabulary and max(ids) != image_token(config):
        raise UsageError(
            f"Prompt {index} has token id {max(ids)}, past the vocabulary of {vocabulary}. "
            "Use this model's tokenizer."
        )
    fed_later = 0 if config.get("is_encoder_decoder") else max(new_tokens - 1, 0)
    if context and len(ids) + fed_later > context:
        raise UsageError(
            f"Prompt {index} has {len(ids)} tokens, which with {new_tokens} new ones is past the "
            f"model's context of {context}. Shorten it, or ask for fewer new tokens."
        )
