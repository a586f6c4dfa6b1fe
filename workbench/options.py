"""The options that one public call hands on to another. `capture` and `compare` describe them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from workbench.base.files import PathLike
from workbench.config.prompts import Prompts
from workbench.config.selection import Spans
from workbench.ports.names import Names
from workbench.runner.examples import Inputs
from workbench.runner.sides import TokenizerLike
from workbench.trace.reader import Trace


class Recording(TypedDict, total=False):
    repeats: int
    level: str
    only_layers: Spans
    only_modules: str | Sequence[str] | None
    only_tokens: Spans


class Judging(Recording, total=False):
    replay: bool
    replay_device: str | None


class Asking(TypedDict, total=False):
    model: PathLike | None
    prompts: Prompts | None
    new_tokens: int | None
    tokenizer: TokenizerLike


class CaptureOptions(Asking, Recording, total=False):
    follow: Trace | PathLike | None
    out: PathLike | None


class CompareOptions(Asking, Judging, total=False):
    names: Names | None
    inputs: Inputs | None
