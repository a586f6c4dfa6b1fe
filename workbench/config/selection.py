"""Filters: which layers, modules and token positions a capture keeps."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypedDict, Union

from workbench.base.errors import UsageError, suggest

Spans = Union[str, int, Collection[int], None]  # as in "4-6,9"
LEVELS = ("auto", "full", "fingerprint")


class Filters(TypedDict, total=False):
    """The form in which filters reach a worker and stand in a trace. Spans are inclusive."""

    layers: list[list[int]]
    modules: list[str]
    tokens: list[int]


def check_level(level: object) -> str:
    if level not in LEVELS:
        raise UsageError(f"Unknown level {level!r}. {suggest(str(level), LEVELS)}")
    return str(level)


def _spans(name: str, given: Any) -> list[list[int]]:
    """'4-6,9', 4, or [4, 5, 6] as inclusive spans."""
    listed = isinstance(given, (list, tuple, range, set))
    text = ",".join(map(str, sorted(given))) if listed else str(given)
    spans: list[list[int]] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        span = [int(match[1]), int(match[2] or match[1])] if match else [1, 0]
        if span[0] > span[1]:
            raise UsageError(
                f"Cannot read {name}={text[:40]!r}. Write numbers from 0, as in 4-6,9."
            )
        if spans and spans[-1][1] + 1 == span[0]:
            spans[-1][1] = span[1]
        else:
            spans.append(span)
    return spans


def read_filters(
    layers: Spans = None, modules: str | Collection[str] | None = None, tokens: Spans = None
) -> Filters:
    filters: Filters = {}
    if layers is not None:
        filters["layers"] = _spans("only_layers", layers)
    if modules is not None:
        filters["modules"] = modules.split(",") if isinstance(modules, str) else list(modules)
    if tokens is not None:
        filters["tokens"], *more = _spans("only_tokens", tokens)
        if more:
            raise UsageError("only_tokens takes one run of positions. Write it as in 100-163.")
    return filters


@dataclass(frozen=True)
class Selection:
    layers: list[list[int]] | None = None
    modules: list[str] | None = None
    tokens: list[int] | None = None

    def selects(self, name: str, layer: int | None) -> bool:
        """A pattern selects a module with all that is inside it. `layers` leaves the embedding
        and the head selected, since they belong to no layer.
        """
        in_layers = layer is None or any(low <= layer <= high for low, high in self.layers or ())
        patterns = [p for pattern in self.modules or ["*"] for p in (pattern, f"{pattern}.*")]
        return (in_layers or not self.layers) and any(fnmatchcase(name, p) for p in patterns)
