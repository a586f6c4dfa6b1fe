"""What a loaded model is asked to do. It crosses to the worker as JSON."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from workbench.config.prompts import Prompt
from workbench.config.selection import Filters
from workbench.config.settings import Config
from workbench.trace.fingerprint import SEED
from workbench.trace.schema import Detail, Manifest, Outcome
from workbench.trace.spool import Spool

EVERY_MODULE = "compiled code does not show every module"  # why a task is captured `eagerly`
Progress = Callable[[str, int, int], None]  # stage, done, total
LOADING = "loading"  # an engine that reports any other stage has loaded


@dataclass(frozen=True)
class Task:
    prompts: list[Prompt]
    new_tokens: int
    follow: list[list[list[int]]] | None = None  # per prompt: its ids, and the continuation's
    level: str = "full"
    filters: Filters = field(default_factory=Filters)
    repeats: int = 1
    keep_fp32: list[str] = field(default_factory=list)
    uncompiled: list[str] = field(default_factory=list)
    eagerly: bool = False  # capture a compiled model's Python; the run without hooks stays compiled
    replace: list[str] = field(default_factory=list)  # modules to swap for the reference's
    reference: str | None = None  # the checkpoint that `replace` draws on
    watch: list[str] = field(default_factory=list)  # modules whose operations to list
    one_pass: bool = False  # feed the forced tokens with the prompt, and not step by step
    own_text: bool = True  # False: its text ends at the first token that differs from those fed
    # Sets of serving conditions, in place of the side's own. Capture takes one; logprobs, several.
    conditions: list[list[str]] | None = None
    scored: int = 0  # for logprobs: how many of each prompt's own tokens, at its end, get them too

    @classmethod
    def following(cls, leader: Manifest) -> Task:
        """Ask the same prompts as another run did, and feed the tokens that it was fed."""
        sequences, new_tokens = leader.sequences, leader.detail.new_tokens
        complete = all(len(s.fed_ids) == new_tokens for s in sequences)
        follow = [[list(s.prompt_ids), list(s.fed_ids)] for s in sequences] if complete else None
        return cls([s.prompt for s in sequences], new_tokens, follow)

    def detail(self) -> Detail:
        changes = {"keep_fp32": self.keep_fp32, "replace": self.replace}
        changes["uncompiled"] = self.uncompiled
        return Detail(
            level="full" if self.level == "auto" else self.level,
            filters=dict(self.filters),
            projection_seed=SEED if self.level == "fingerprint" else None,
            new_tokens=self.new_tokens,
            followed=self.follow is not None,
            repeats=self.repeats,
            interventions={kind: tuple(names) for kind, names in changes.items() if names},
        )


class Engine(Protocol):
    """A model under one configuration. It loads at its first task and stays loaded."""

    config: Config
    loaded: bool
    where: tuple[str | None, int | None]  # the module and step that an exception came from

    def run(self, task: Task, spool: Spool, progress: Progress) -> None: ...


class EngineError(Exception):
    """A failure that the engine has already traced to its root, in a process of its own."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome
