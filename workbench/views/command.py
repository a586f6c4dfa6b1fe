"""The command that repeats a run."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from workbench.base.privacy import Scrubber
from workbench.base.text import listing, printable
from workbench.config.images import IMAGES_NOTE, by_name, image_parts
from workbench.config.pairs import join_pairs
from workbench.config.prompts import Prompt
from workbench.config.settings import Config
from workbench.runner.sides import Side
from workbench.trace.schema import Manifest

_LONGEST_PROMPTS = 1000  # characters. Past this, a command keeps only the prompts that matter.
_YOURS = "YOUR_PROMPTS"  # neither a file nor a variable, so a redacted command cannot run


@dataclass(frozen=True)
class Variable:
    """An object that only Python can pass, such as a live module."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Repeat:
    """A call of `compare` or `audit`, to be written for a shell or for Python."""

    verb: str
    sides: tuple[Mapping[str, str] | str | Variable, ...]  # its settings, or a trace's path
    model: str | None
    prompts: tuple[Prompt, ...] | None  # None: redacted
    options: Mapping[str, object]
    note: str | None = None  # on the prompts that were left out

    @property
    def _typed(self) -> list[str | Variable]:
        return [
            join_pairs(side) or "dtype=auto" if isinstance(side, Mapping) else side
            for side in self.sides
        ]

    def _prompt_words(self) -> list[str]:
        if self.prompts is None:
            return ["--prompts", _YOURS]
        if all(isinstance(p, str) and printable(p) == p and p[:1] != "-" for p in self.prompts):
            return [word for prompt in self.prompts for word in ("--prompt", str(prompt))]
        return [word for prompt in self.prompts for word in ("--prompt-json", json.dumps(prompt))]

    def _prompt_argument(self) -> str:
        return f"prompts={_YOURS if self.prompts is None else list(self.prompts)}"

    @property
    def python(self) -> str:
        arguments = [*map(repr, self._typed), *[f"model={self.model!r}"] * bool(self.model)]
        arguments += [self._prompt_argument()] * (self.prompts != ())
        arguments += [f"{name}={value!r}" for name, value in self.options.items()]
        return f"wb.{self.verb}({', '.join(arguments)})"

    def __str__(self) -> str:
        """A shell command, or a line of Python where no command line can name an argument."""
        if any(isinstance(value, Variable) for value in (*self.sides, *self.options.values())):
            return self.python
        words = ["workbench", self.verb, *filter(None, [self.model])]
        for flag, side in zip(["--a", "--b"] if len(self.sides) > 1 else ["--config"], self._typed):
            words += [flag, str(side)]
        words += self._prompt_words()
        for name, value in self.options.items():
            flag = name.replace("_", "-")
            words += [f"--no-{flag}"] if value is False else [f"--{flag}", str(value)]
        return shlex.join(words)

    def without_prompts(self) -> Repeat:
        if self.prompts == ():
            return replace(self, note=None)
        return replace(self, prompts=None, note=f"Put your own prompts in place of {_YOURS}.")

    def with_settings(self, side: str | None, settings: Mapping[str, str]) -> Repeat | None:
        """This call with some settings of one side changed. None if it gives that side none."""
        sides = dict(zip(("a", "b")[-len(self.sides) :], self.sides))
        if not isinstance(pairs := sides.get(str(side)), Mapping):
            return None
        sides[str(side)] = {**pairs, **settings}
        return replace(self, sides=tuple(sides.values()))


def _runs_anew(side: Side) -> bool:
    return side.file is None and (side.trace is None or side.trace.temporary)


def _side(side: Side, shared: object, variable: str) -> Mapping[str, str] | str | Variable:
    if side.trace is not None and not _runs_anew(side):
        return Scrubber().text(str(side.file or side.trace.path))
    if side.module is not None or (side.trace is not None and side.trace.manifest.model.live):
        return Variable(variable)
    pairs = side.trace.manifest.requested if side.trace else side.config.pairs()
    safe = Scrubber(pairs).data(pairs)
    if pairs.get("model") == shared:
        safe.pop("model", None)
    return Config.from_pairs(list(safe.items())).pairs()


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


def repeat(
    verb: str, sides: list[Side], run: Manifest, given: Mapping[str, object], telling: list[int]
) -> Repeat:
    """`given` are the options that no trace records. `telling` are the prompts to keep of many."""
    named = (s.model_name for s in sides if s.module is None and _runs_anew(s))
    shared = next(named, given.get("model"))
    names = ["model_a", "model_b"] if len(sides) > 1 else ["model"]
    texts = tuple(_side(side, shared, name) for side, name in zip(sides, names))
    prompts, note, options = tuple(map(by_name, run.prompts)), None, dict[str, object]()
    if "prompts" in given:  # the built-in ones
        prompts = ()
    given_prompts = run.prompts
    telling = sorted({given_prompts.index(run.sequences[index].prompt) for index in telling})
    if not all(map(_runs_anew, sides)):
        prompts = ()
    else:
        options = {"new_tokens": run.detail.new_tokens, **_selection(run)}
    if len(prompts) > len(telling) and len(repr(prompts)) > _LONGEST_PROMPTS:
        note = (
            f"Of {len(prompts):,} prompts, this runs only number {listing(telling)}. A fault that "
            "needs the whole batch needs them all."
        )
        prompts = tuple(prompts[index] for index in telling)
    if any(map(image_parts, prompts)):
        note = " ".join(filter(None, [note, IMAGES_NOTE]))
    options |= {"repeats": run.detail.repeats} if run.detail.repeats > 1 else {}
    options |= {name: value for name, value in given.items() if name not in ("model", "prompts")}
    safe = Scrubber().data
    return Repeat(verb, texts, safe(shared), prompts, safe(options), note)
