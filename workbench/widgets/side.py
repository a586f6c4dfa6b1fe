"""The controls of one side. B shows A's settings, except for those that were chosen on B."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import ipywidgets

from workbench.base.errors import UsageError
from workbench.config.pairs import join_pairs, split_pairs
from workbench.config.paste import rewrite
from workbench.config.rollouts import is_rollouts
from workbench.config.settings import Config
from workbench.runner.capabilities import capabilities
from workbench.runner.sides import SideLike
from workbench.trace.reader import Trace
from workbench.widgets.controls import button, column, field, mark, pane, row, show, styled, watch
from workbench.widgets.markup import html, note
from workbench.widgets.request import side_label

TOGGLES = {
    "engine": "Engine",
    "dtype": "Dtype",
    "tp": "TP size",
    "kernel": "Kernel",
    "attention": "Attention",
    "kv_cache_dtype": "KV dtype",
    "device": "Device",
    "compile": "Compile",
}
SET, TRACE, PASTE = "Toggles", "Saved trace", "Pasted command"
FLOAT32, GIVEN = "Checkpoint in fp32", "As passed in"
_UNSET = {"engine": "transformers", "tp": "1"}  # the others are "auto"
_SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class SideState:
    source: str = SET
    chosen: tuple[tuple[str, str], ...] = ()
    more: str = ""
    path: str = ""
    pasted: str = ""


def value_of(config: Config, key: str) -> str:
    return config.pairs().get(key, _UNSET.get(key, "auto"))


def _configured(pairs: dict[str, str]) -> Config:
    unset = {(key, "auto") for key in (*TOGGLES, "keep_fp32")}
    return Config.from_pairs([pair for pair in pairs.items() if pair not in unset])


def _initial(side: object) -> SideState:
    if side is None:
        return SideState(FLOAT32)
    if isinstance(side, os.PathLike) or (
        isinstance(side, str) and os.path.isfile(os.path.expanduser(side))
    ):
        return SideState(TRACE, path=os.fspath(side))
    if not isinstance(side, (str, Config)):
        return SideState(GIVEN)
    config, keys = Config.parse(side) if isinstance(side, str) else side, list(TOGGLES)
    if isinstance(side, str):
        try:
            typed = split_pairs(side)
            Config.from_pairs(typed)
        except UsageError:
            return SideState(PASTE, pasted=side)
        keys = [key for key in keys if key in {k.lower().replace("-", "_") for k, _ in typed}]
    more = {key: value for key, value in config.pairs().items() if key not in TOGGLES}
    return SideState(SET, tuple((key, value_of(config, key)) for key in keys), join_pairs(more))


class SidePanel:
    def __init__(
        self, side: SideLike | None, changed: Callable[[], None], parent: SidePanel | None = None
    ) -> None:
        state = _initial(side)
        if parent is not None and side is None:
            raise UsageError("B cannot be None. Only A can be the checkpoint in float32.")
        self._given, self._parent, self._changed = side, parent, changed
        self._chosen: dict[str, str] = {}
        self._restoring = False
        sources = [SET, TRACE, PASTE, *[FLOAT32] * (not parent), *[GIVEN] * (state.source == GIVEN)]
        text = {"continuous_update": False}
        self._source = ipywidgets.Dropdown(options=sources)
        self._more = ipywidgets.Text(placeholder="layers=4,env.NAME=1", **text)
        self._path = ipywidgets.Text(
            placeholder="The path of a trace, or of a file of rollouts", **text
        )
        self._pasted = ipywidgets.Textarea(
            placeholder="vllm serve ..., sglang serve ..., llama-server ... or LLM(...)",
            rows=6,
            **text,
        )
        for control in (self._source, self._more, self._path, self._pasted):
            watch(control, self._edited)
        self._chips: dict[tuple[str, str], ipywidgets.Widget] = {}
        self._groups = {key: row(name="chips") for key in TOGGLES}
        self._rows = {key: field(TOGGLES[key], self._groups[key], key) for key in TOGGLES}
        self._rows["more"] = field("More", self._more)
        self._bodies = {SET: column(*self._rows.values()), TRACE: self._path, PASTE: self._pasted}
        self._notes = pane("notes")
        title = pane(
            "heading", note("B, inherits from A" if parent else "A, the reference", "title")
        )
        parts = [row(title, self._source), *self._bodies.values(), self._notes]
        self.box = styled(column(*parts, name="side"), "side-b" if parent else "side-a")
        self.restore(state)

    @property
    def state(self) -> SideState:
        texts = (self._more.value, self._path.value, self._pasted.value)
        return SideState(self._source.value, tuple(self._chosen.items()), *texts)

    def restore(self, state: SideState) -> None:
        """Set every control, without counting it as a change."""
        self._restoring, self._chosen = True, dict(state.chosen)
        self._source.value, self._more.value = state.source, state.more
        self._path.value, self._pasted.value = state.path, state.pasted
        self._restoring = False

    def _edited(self) -> None:
        if not self._restoring:
            self._changed()

    def choose(self, key: str, value: str) -> None:
        with suppress(UsageError):  # the notes show what is wrong with the box
            typed = split_pairs(self._more.value)
            rest = {name: own for name, own in typed if name.lower().replace("-", "_") != key}
            if len(rest) < len(typed):  # or else More would overrule the toggle
                self.restore(replace(self.state, more=join_pairs(rest)))
        self._chosen[key] = value
        if self._parent and value == value_of(self._inherited(), key):
            del self._chosen[key]
        self._changed()

    def _inherited(self) -> Config:
        """Nothing is taken from a trace: its settings are a stranger's word."""
        try:
            side = self._parent.side() if self._parent else None
        except UsageError:
            side = None
        if not isinstance(side, Config):
            return Config()
        return side.replace(model=None) if side.pasted else side  # the Model box overrules a paste

    def _toggled(self) -> dict[str, str]:
        return {**self._inherited().pairs(), **self._chosen}

    def side(self) -> SideLike | None:
        """What to pass to `compare`; None for the checkpoint in float32."""
        state, name = self.state, "B" if self._parent else "A"
        if state.source == TRACE:
            if not state.path.strip():
                raise UsageError(f"Give the path of {name}'s trace.")
            return Path(state.path.strip()).expanduser()
        if state.source == PASTE:
            if not state.pasted.strip():
                raise UsageError(f"Paste the command that starts {name}.")
            return Config.parse(state.pasted)
        if state.source == SET:
            return _configured({**self._toggled(), **dict(split_pairs(state.more))})
        return self._given if state.source == GIVEN else None

    def _config(self) -> Config:
        """Of a side that was set or pasted."""
        side = self.side()
        if not isinstance(side, Config):
            raise UsageError("Only a side that was set or pasted has settings to change.")
        return side

    @property
    def is_trace(self) -> bool:
        source = self._source.value
        return source == TRACE or (source == GIVEN and isinstance(self._given, Trace))

    def apply(self, settings: Mapping[str, str]) -> None:
        """Set these pairs, without counting it as a change. A paste stays one where it can."""
        state, config = self.state, self._config().replace(**settings)
        pasted = rewrite(config) if state.source == PASTE else None
        if pasted and Config.parse(pasted) == config:
            return self.restore(replace(state, pasted=pasted))
        if state.source == PASTE:
            return self.restore(replace(_initial(config.replace(pasted=None)), pasted=state.pasted))
        chosen = {key: value_of(config, key) for key in settings if key in TOGGLES}
        more = {key: value for key, value in split_pairs(state.more) if key not in settings}
        more |= {key: value for key, value in settings.items() if key not in TOGGLES}
        chosen = {**self._chosen, **chosen}
        return self.restore(replace(state, chosen=tuple(chosen.items()), more=join_pairs(more)))

    def hold(self, keys: Iterable[str]) -> None:
        """Keep these settings as they are, whatever A does next."""
        if self._source.value == SET:
            self._chosen |= {key: value_of(self._config(), key) for key in keys}

    def refresh(self, model: str | None = None) -> None:
        """`model` is what the Model box holds."""
        source, side, problem = self._source.value, None, None
        for name, body in self._bodies.items():
            show(body, name == source)
        try:
            side = self.side()
        except UsageError as error:
            problem = str(error)
        config = side if isinstance(side, Config) else None
        reasons = (
            self._draw_toggles(config or _configured(self._toggled())) if source == SET else {}
        )
        about = {
            FLOAT32: "B's own checkpoint in float32, read a layer at a time.",
            TRACE: is_rollouts(side) and "Rollouts. They are held against the checkpoint, not A.",
            PASTE: side and f"Read as {side_label(side)}",
            GIVEN: "A trace." if isinstance(side, Trace) else side_label(side),
        }
        self._notes.value = html(
            "side.html",
            about=about.get(source),
            model=model,
            overruled=config.model
            if source == PASTE and config and model not in (None, config.model)
            else None,
            problem=problem,
            reasons=reasons,
            ignored=config.ignored if config and source == PASTE else (),
        )

    def _draw_toggles(self, config: Config) -> dict[str, list[str]]:
        """Gives the disabled options, by reason."""
        machine, inherited = capabilities(), self._inherited()
        reasons: dict[str, list[str]] = {}
        for key, group in self._groups.items():
            current, chips = value_of(config, key), []
            for value in dict.fromkeys(
                [value_of(Config(), key), *machine.choices(key, config), current]
            ):
                reason = None if value == "auto" else machine.unavailable(key, value, config)
                chip = self._chip(key, value)
                chip.disabled, chip.tooltip = reason is not None, reason or f"{key}={value}"
                mark(chip, "on", value == current)
                chips.append(chip)
                if reason:
                    reasons.setdefault(reason, []).append(f"{key}={value}")
            group.children = chips
            differs = self._parent is not None and current != value_of(inherited, key)
            mark(self._rows[key], "changed", differs)
        mark(self._rows["more"], "changed", bool(self._parent and self._more.value.strip()))
        return reasons

    def _chip(self, key: str, value: str) -> ipywidgets.Widget:
        if (key, value) not in self._chips:
            label = _SHORT.get(value, value.removeprefix("gptq_"))
            self._chips[key, value] = button(label, partial(self.choose, key, value))
        return self._chips[key, value]
