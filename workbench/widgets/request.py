"""What the controls ask for: how to run it, how to know it again, and how to write it in Python."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import api
from workbench.base.files import stamp
from workbench.base.privacy import Scrubber
from workbench.config.images import by_name
from workbench.config.pairs import join_pairs
from workbench.config.prompts import Prompts
from workbench.config.rollouts import is_rollouts
from workbench.config.settings import Config
from workbench.result import Result
from workbench.runner import cache
from workbench.runner.pair import first_task
from workbench.runner.sides import Side, SideLike, read_sides
from workbench.trace.reader import Trace


@dataclass(frozen=True)
class Request:
    a: SideLike | None  # None: B's own checkpoint in float32
    b: SideLike
    model: str | None
    prompts: Prompts | None
    new_tokens: int
    is_triage: bool = False

    @property
    def function(self) -> str:
        return "triage" if self.is_triage else "audit" if len(self.sides) == 1 else "compare"

    @property
    def sides(self) -> list[SideLike]:
        """Rollouts are held against their checkpoint, whatever A is."""
        return [self.b] if self.a is None or is_rollouts(self.b) else [self.a, self.b]

    @property
    def options(self) -> dict[str, Any]:
        """A trace supplies its own prompts."""
        options: dict[str, Any] = {"model": self.model}
        if not any(isinstance(side, (Path, Trace)) for side in self.sides):
            options |= {"prompts": self.prompts, "new_tokens": self.new_tokens}
        return {name: value for name, value in options.items() if value is not None}

    def run(self) -> Result:
        result: Result = getattr(api, self.function)(*self.sides, **self.options)
        return result

    def key(self) -> tuple[object, ...] | None:
        """Equal for two requests that must give the same result; None if that can't be known."""
        task = first_task(self.options.get("prompts"), self.options.get("new_tokens", 0), 1)
        keys: list[object] = [self.function, self.model]
        if is_rollouts(self.b):
            return None
        for side in read_sides(self.sides, self.model):
            if side.trace is None:
                keys.append(cache.key(side, task))
                continue
            # Its replay depends on the weights that are here.
            adapter = Config(lora=side.trace.manifest.model.adapter)
            weights = Side(adapter, checkpoint=side.checkpoint)
            keys.append((side.trace.path, stamp(side.trace.path), cache.key(weights, task)))
        return None if None in keys else tuple(keys)

    def _as_run(self, side: SideLike) -> SideLike:
        return (
            side.replace(model=None)
            if isinstance(side, Config) and side.pasted and self.model
            else side
        )

    def python(self) -> str:
        names = ["model_a", "model_b"][-len(self.sides) :]
        arguments = [_literal(self._as_run(side), name) for side, name in zip(self.sides, names)]
        options = self.options
        if options.get("prompts"):
            options["prompts"] = [by_name(prompt) for prompt in options["prompts"]]
        arguments += [f"{name}={value!r}" for name, value in options.items()]
        lines = ["import workbench as wb", ""]
        lines.append(f"result = wb.{self.function}(")
        return "\n".join([*lines, *(f"    {argument}," for argument in arguments), ")", "result"])

    def change_from(self, earlier: Request | None) -> str:
        """'B: attention=sdpa', for the history."""
        if self.is_triage:
            return "a triage of B"
        if earlier is None:
            return "the first run"
        changes = []
        for name, ours, theirs in (("A", self.a, earlier.a), ("B", self.b, earlier.b)):
            if isinstance(ours, Config) and isinstance(theirs, Config):
                now, before = (Scrubber(s.pairs()).data(s.pairs()) for s in (ours, theirs))
                pairs = {
                    k: now.get(k, "default") for k in before | now if now.get(k) != before.get(k)
                }
                changes += [f"{name}: {join_pairs(pairs)}"] * bool(pairs)
            elif side_label(ours) != side_label(theirs):
                changes.append(f"{name}: {side_label(ours)}")
        shared = {
            "model": "another model",
            "prompts": "other prompts",
            "new_tokens": "another length",
        }
        changes += [words for k, words in shared.items() if getattr(self, k) != getattr(earlier, k)]
        return "; ".join(changes) or "the same settings again"


def _literal(side: object, name: str) -> str:
    if isinstance(side, Path) or (isinstance(side, Trace) and not side.temporary):
        return repr(str(side.path if isinstance(side, Trace) else side))
    if isinstance(side, Config):
        return repr(side_label(side))
    return name.replace("model", "trace") if isinstance(side, Trace) else name


def side_label(side: object) -> str:
    if side is None:
        return "the checkpoint in float32"
    if isinstance(side, Config):
        pairs = side.pairs()
        return str(Config.from_pairs(list(Scrubber(pairs).data(pairs).items())))
    if isinstance(side, (Path, Trace)):
        return f"trace {(side.path if isinstance(side, Trace) else side).name}"
    return f"a live {type(side).__name__}"
