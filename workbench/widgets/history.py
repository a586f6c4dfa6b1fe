"""Each pair that was tried, and its verdict. It is also the cache of results."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from ipywidgets import Widget

from workbench.config.images import by_name
from workbench.result import Result
from workbench.widgets.controls import button, column, pane, row
from workbench.widgets.explorer import Explored
from workbench.widgets.markup import html, note
from workbench.widgets.request import Request, side_label

S = TypeVar("S")  # the state of the controls
_KEPT_RESULTS = 12  # each holds two traces open; an older pair comes back from the trace cache


@dataclass(frozen=True)
class Shown:
    result: Result
    explored: Explored

    @classmethod
    def of(cls, result: Result) -> Shown:
        return cls(result, Explored(result))


class History(Generic[S]):
    def __init__(self, restore: Callable[[S, bool], None]) -> None:
        self._restore = restore
        self._rows: dict[str, Widget] = {}
        self._last: Request | None = None
        self._kept: dict[object, Shown] = {}
        self.box = column(pane(value=note("Nothing has run yet.")), name="history")

    def find(self, key: object) -> Shown | None:
        return self._kept.get(key)

    def keep(self, key: object, shown: Shown) -> None:
        self._kept.pop(key, None)
        is_cut_short = shown.result.triage and shown.result.triage.stopped
        if key is not None and shown.result.verdict.status != "failed" and not is_cut_short:
            self._kept[key] = shown
        if len(self._kept) > _KEPT_RESULTS:
            del self._kept[next(iter(self._kept))]

    def add(self, request: Request, result: Result, state: S) -> None:
        """Newest first. A pair that is tried again with the same verdict keeps its place."""
        identity = f"{request.python()}{result.verdict.summary}"
        if identity in self._rows:
            return
        sequences = result.trace_b.manifest.sequences
        text = html(
            "entry.html",
            number=len(self._rows) + 1,
            time=time.strftime("%H:%M:%S"),
            change=request.change_from(self._last),
            verdict=result.verdict,
            kl=result.harm.kl
            if result.harm and result.harm.has_kl and not result.harm.nonfinite
            else None,
            model=request.model,
            prompt=by_name(sequences[0].prompt) if sequences else None,
            a=side_label(request.a),
            b=side_label(request.b),
        )
        self._rows[identity] = row(
            button("Show", partial(self._restore, state, request.is_triage)), pane("entry", text)
        )
        self._last = self._last if request.is_triage else request
        self.box.children = list(self._rows.values())[::-1]
