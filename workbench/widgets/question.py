"""The controls that both sides share: the model, the prompts and the number of new tokens."""

from __future__ import annotations

import json
import os
from collections.abc import Callable

import ipywidgets

from workbench.base.errors import UsageError
from workbench.config.images import Part, by_name, file_name, image_parts, with_images_as
from workbench.config.prompts import Prompt, Prompts
from workbench.runner.pair import first_task
from workbench.widgets.controls import column, field, pane, row, watch
from workbench.widgets.markup import note

QuestionState = tuple[str, str, int]  # the model, the prompts' lines and the new tokens


def _line(prompt: Prompt) -> str:
    plain = isinstance(prompt, str) and prompt.isprintable() and _prompt(prompt) == prompt
    return str(prompt) if plain else json.dumps(prompt, ensure_ascii=False)


def _prompt(line: str) -> Prompt:
    """A line of JSON gives token ids, a chat, or text with line breaks in it."""
    try:
        return json.loads(line) if line[0] in '["' else line
    except (ValueError, RecursionError):
        return line


class Question:
    def __init__(
        self, model: object, prompts: Prompts | None, new_tokens: int, changed: Callable[[], None]
    ) -> None:
        if model is not None and not isinstance(model, (str, os.PathLike)):
            raise UsageError("model takes a hub name or a folder. Pass a live module as a= or b=.")
        task, text = first_task(prompts, new_tokens, 1), {"continuous_update": False}
        name = "" if model is None else os.fspath(model)
        lines = "\n".join(_line(by_name(prompt)) for prompt in task.prompts)
        # The box names these images. Any other name in it is a path.
        self._images = {file_name(part): part for p in task.prompts for part in image_parts(p)}
        self._controls = [
            ipywidgets.Text(name, placeholder="A hub name, a folder or a GGUF file", **text),
            ipywidgets.Textarea(lines, placeholder="One prompt on each line", rows=2, **text),
            ipywidgets.IntText(task.new_tokens),
        ]
        named, asked, tokens = (watch(control, changed) for control in self._controls)
        self._unused = pane("unused")
        self.box = column(
            row(field("Model", named, "model"), field("New tokens", tokens, "tokens")),
            field("Prompts", asked),
            self._unused,
        )

    def refresh(self, from_trace: bool) -> None:
        for control in self._controls[1:]:
            control.disabled = from_trace
        text = "A saved trace supplies its own prompts and new tokens. Those above are not used."
        self._unused.value = note(text, "label") if from_trace else ""

    @property
    def state(self) -> QuestionState:
        model, lines, new_tokens = (control.value for control in self._controls)
        return model, lines, new_tokens

    def restore(self, state: QuestionState) -> None:
        for control, value in zip(self._controls, state):
            control.value = value

    def read(self) -> tuple[str | None, list[Prompt], int]:
        model, lines, new_tokens = self.state
        prompts = [_prompt(line) for line in lines.split("\n") if line.strip()]
        prompts = [with_images_as(prompt, self._image) for prompt in prompts]
        return model.strip() or None, prompts, new_tokens

    def _image(self, part: Part) -> Part:
        return self._images.get(str(part.get("path")), part)
