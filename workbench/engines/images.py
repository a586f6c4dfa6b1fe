"""Put a chat with images through the model's processor. Any engine's environment can import this.

The processor is handed text and decoded images, never a part: it would fetch what a part names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from workbench.base.errors import UsageError, one_line
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.config.images import image_parts, is_image, pixels, with_images_as
from workbench.config.prompts import Prompt

ALONE = {"batching": "each prompt with an image runs alone"}  # an override


def is_processor(candidate: object) -> bool:
    return hasattr(candidate, "image_processor") and hasattr(candidate, "tokenizer")


def tokenizer_of(given: Any) -> Any:
    """`tokenizer=` takes a processor too."""
    return given.tokenizer if is_processor(given) else given


def load_processor(name: str | None, **hub: object) -> Any:
    """The processor saved under `name`. It is an error if there is none that takes images."""
    from transformers import AutoProcessor

    try:
        with quiet_transformers():
            options = {"trust_remote_code": False, **hub}
            processor = AutoProcessor.from_pretrained(name, **options) if name else None
    except ImportError as error:
        raise UsageError(
            f"A prompt has an image, and the processor of {name} needs a package that this "
            f"environment lacks ({one_line(error, 160)}). Install it, or name another with python=."
        ) from None
    except Exception as error:
        raise UsageError(
            f"A prompt has an image, and {name} has no processor that loads "
            f"({one_line(error, 160)}). Save one beside the weights, or leave the image out."
        ) from None
    if not is_processor(processor):
        raise UsageError(
            f"A prompt has an image, and {name or 'the model'} has no processor for images, so it "
            "would not reach the model. Leave it out, or pass the processor as tokenizer=."
        )
    return processor


def has(prompt: object) -> bool:
    return bool(image_parts(prompt))


def of(prompt: object) -> list[Any]:
    """Its images in order, as RGB images of PIL's."""
    return [pixels(part) for part in image_parts(prompt)]


def as_template_takes(prompt: Prompt) -> list[dict[str, Any]]:
    """With a bare placeholder for each image, and all text as parts."""

    def parts(content: Any) -> Any:
        listed = [content] if isinstance(content, str) else content
        return listed and [{"type": "text", "text": p} if isinstance(p, str) else p for p in listed]

    chat = with_images_as(prompt, lambda part: {"type": "image"})
    return [{**message, "content": parts(message["content"])} for message in chat]


def _render(chat: list[dict[str, Any]], processor: Any) -> str:
    own = processor.chat_template or processor.tokenizer.chat_template
    options = {"add_generation_prompt": True, "tokenize": False}
    return str(processor.apply_chat_template([dict(m) for m in chat], own, **options))


class Template:
    """A processor's chat template, under the name that a tokenizer has for it."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def apply_chat_template(self, chat: Any, **_: object) -> str:
        return _render(chat, self._processor)


def is_dropped(prompt: Prompt, processor: Any) -> bool:
    """Whether the chat renders the same without one of its images."""
    chat = as_template_takes(prompt)
    whole = _render(chat, processor)
    for number, message in enumerate(chat):
        content = message["content"] or []
        for place in (n for n, part in enumerate(content) if is_image(part)):
            rest = [*content[:place], *content[place + 1 :]] or [{"type": "text", "text": ""}]
            without = [*chat[:number], {**message, "content": rest}, *chat[number + 1 :]]
            if _render(without, processor) == whole:
                return True
    return False


def _text(prompt: Prompt, processor: Any) -> tuple[str, dict[str, bool]]:
    """And the tokenizer's options: as in transformers, a template's own BOS is not doubled."""
    text, start = _render(as_template_takes(prompt), processor), processor.tokenizer.bos_token
    return text, {"add_special_tokens": False} if start and text.startswith(start) else {}


def unexpanded_ids(prompt: Prompt, processor: Any) -> list[int]:
    """The chat template's ids, with one placeholder for each image."""
    text, options = _text(prompt, processor)
    return list(processor.tokenizer(text, **options)["input_ids"])


def _processed(prompt: Prompt, processor: Any) -> Mapping[str, Any]:
    text, options = _text(prompt, processor)
    with quiet_transformers():
        return processor(text=text, images=[of(prompt)], return_tensors="pt", **options)


def expanded_ids(prompt: Prompt, processor: Any) -> list[int]:
    """As the model takes them, with a token for each of an image's features."""
    return list(_processed(prompt, processor)["input_ids"][0].tolist())


def inputs(prompt: Prompt, processor: Any) -> dict[str, torch.Tensor]:
    """What the model takes beside the ids and their mask, by keyword; nothing without an image."""
    made = _processed(prompt, processor) if has(prompt) else {}
    wanted = {k: v for k, v in made.items() if k not in ("input_ids", "attention_mask")}
    try:
        return {name: torch.as_tensor(v) for name, v in wanted.items() if v is not None}
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"{type(processor).__name__} gives the model something other than tensors, which a "
            "trace cannot hold. Leave the image out."
        ) from None
