"""The command that repeats a run."""

from __future__ import annotations

import json
import shlex

from workbench.base.privacy import Scrubber
from workbench.base.text import printable
from workbench.config.settings import Config
from workbench.runner.sides import Side
from workbench.trace.schema import Manifest


def _side_text(side: Side, shared: str | None) -> str | None:
    """None for a live module, which no command line can name."""
    if side.trace is not None and not side.trace.temporary:
        return Scrubber().text(str(side.trace.path))
    if side.module is not None or (side.trace is not None and side.trace.manifest.model.live):
        return None
    pairs = side.trace.manifest.requested if side.trace else side.config.pairs()
    safe = Scrubber(pairs).data(pairs)
    if pairs.get("model") == shared:
        safe.pop("model", None)
    return str(Config.from_pairs(list(safe.items())))


def _shared_model(sides: list[Side]) -> str | None:
    runs = [s for s in sides if s.module is None and (s.trace is None or s.trace.temporary)]
    return next((side.model_name for side in runs), None)


def _supplies_prompts(sides: list[Side]) -> bool:
    return any(side.trace is not None and not side.trace.temporary for side in sides)


def _prompt_argument(run: Manifest) -> str:
    return f"prompts={[sequence.prompt for sequence in run.sequences]!r}"


def _prompt_words(run: Manifest) -> list[str]:
    prompts = [sequence.prompt for sequence in run.sequences]
    if all(isinstance(p, str) and printable(p) == p and p[:1] != "-" for p in prompts):
        return [word for prompt in prompts for word in ("--prompt", prompt)]
    return [word for prompt in prompts for word in ("--prompt-json", json.dumps(prompt))]


def _selection(run: Manifest) -> dict[str, str]:
    """The options that chose what was recorded."""
    filters = run.detail.filters
    options = {"level": "fingerprint"} if run.detail.level == "fingerprint" else {}
    spans = {
        "layers": filters.get("layers"),
        "tokens": filters.get("tokens") and [filters["tokens"]],
    }
    for name, chosen in spans.items():
        if chosen:
            options[f"only_{name}"] = ",".join(f"{low}-{high}" for low, high in chosen)
    if filters.get("modules"):
        options["only_modules"] = ",".join(filters["modules"])
    return options


def without_prompts(command: str, runs: list[Manifest]) -> str:
    """A command or a call that was written for one of `runs`, with a stand-in for its prompts."""
    for run in sorted(runs, key=lambda run: -len(_prompt_argument(run))):
        if run.sequences:
            command = command.replace(shlex.join(_prompt_words(run)), "--prompt REDACTED")
            command = command.replace(_prompt_argument(run), "prompts=['REDACTED']")
    return command


def python_call(verb: str, sides: list[Side], run: Manifest) -> str:
    shared = _shared_model(sides)
    texts = [_side_text(side, shared) for side in sides]
    names = ["model_a", "model_b"] if len(sides) > 1 else ["model"]
    arguments = [name if text is None else repr(text) for name, text in zip(names, texts)]
    arguments += [f"model={Scrubber().text(shared)!r}"] if shared else []
    if not _supplies_prompts(sides):
        arguments += [_prompt_argument(run)] if run.sequences else []
        arguments += [f"new_tokens={run.detail.new_tokens}"]
        arguments += [f"{name}={value!r}" for name, value in _selection(run).items()]
    arguments += [f"repeats={run.detail.repeats}"] if run.detail.repeats > 1 else []
    return f"wb.{verb}({', '.join(arguments)})"


def repeat_command(verb: str, sides: list[Side], run: Manifest) -> str:
    """A shell command, or a line of Python where a side is a live module."""
    shared = _shared_model(sides)
    texts = [_side_text(side, shared) for side in sides]
    if None in texts:
        return python_call(verb, sides, run)
    words = ["workbench", verb, *([Scrubber().text(shared)] if shared else [])]
    for flag, text in zip(["--a", "--b"] if len(sides) > 1 else ["--config"], texts):
        words += [flag, str(text)]
    if not _supplies_prompts(sides):
        words += [*_prompt_words(run), "--new-tokens", str(run.detail.new_tokens)]
        for name, value in _selection(run).items():
            words += [f"--{name.replace('_', '-')}", value]
    words += ["--repeats", str(run.detail.repeats)] if run.detail.repeats > 1 else []
    return shlex.join(words)
