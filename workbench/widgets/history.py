"""Each pair that was tried, and its verdict. It is also the cache of results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench.result import Result
from workbench.verdict.summary import Verdict
from workbench.widgets.controls import button, column, pane, row
from workbench.widgets.markup import html, note
from workbench.widgets.request import Request, side_label

_KEPT_RESULTS = 12  # each holds two traces open; an older pair comes back from the trace cache


@dataclass(frozen=True)
class Shown:
    """A result, with the overview that takes a second or two to draw."""

    result: Result
    overview: str


class History:
    def __init__(self, restore: Callable[[Any], None]) -> None:
        self._restore = restore
        self._rows: dict[str, Any] = {}
        self._kept: dict[object, Shown] = {}
        self.box = column(pane(value=note("Nothing has run yet.")), name="history")

    def find(self, key: object) -> Shown | None:
        return self._kept.get(key)

    def keep(self, key: object, shown: Shown) -> None:
        self._kept.pop(key, None)
        if key is not None and shown.result.verdict.status != "failed":
            self._kept[key] = shown
        if len(self._kept) > _KEPT_RESULTS:
            del self._kept[next(iter(self._kept))]

    def add(self, request: Request, verdict: Verdict, state: object) -> None:
        """Newest first. A pair that is tried again with the same verdict keeps its place."""
        names = {"a": side_label(request.a), "b": side_label(request.b)}
        identity = f"{request.python()}{verdict.summary}"
        if identity not in self._rows:
            line = pane("entry", html("entry.html", verdict=verdict, model=request.model, **names))
            self._rows[identity] = row(button("Show", partial(self._restore, state)), line)
            self.box.children = list(self._rows.values())[::-1]
