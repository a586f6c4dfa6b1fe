"""What the readers of commands, calls and log lines hand on: settings, with their places."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from workbench.config.engines import PASTED

Span = tuple[int, int]


@dataclass(frozen=True)
class Item:
    """One flag, keyword or variable."""

    name: str  # as typed; empty for a model given by position
    value: str | None  # None: it would take running something to know it
    span: Span
    value_span: Span | None = None  # None: a flag that stands alone
    variable: bool = False


@dataclass
class Scan:
    form: Literal["command", "call", "log"]
    items: list[Item] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what is not a setting at all
    unread: list[str] = field(default_factory=list)  # what may hold settings, and cannot be read
    unset: list[str] = field(default_factory=list)  # variables that were taken back
    start: int = 0  # where a variable can be added
    end: int = 0  # where an argument can be added
    container: bool = False  # variables reach it only through -e
    image: str | None = None  # of that container
    model_args: Span | None = None  # of lm_eval: the one value that holds vLLM's arguments
    engine: str = PASTED
