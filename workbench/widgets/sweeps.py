"""The Sweep tab: variations on B, or prompt lengths, against the A of the toggles."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets

from workbench.api import sweep
from workbench.base.errors import UsageError
from workbench.config.pairs import split_pairs
from workbench.config.settings import Config
from workbench.result import Result
from workbench.runner.sides import SideLike
from workbench.views.sweep import Sweep
from workbench.widgets.controls import button, column, field, mark, pane, row, watch
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import note
from workbench.widgets.request import Request, side_label


def _variants(b: SideLike, text: str) -> dict[str, SideLike]:
    lines = [line for line in text.splitlines() if line.strip()]
    if lines and not isinstance(b, Config):
        raise UsageError(
            f"B is {side_label(b)}, which has no settings to change. "
            "Set B with the toggles, or empty the Changes box."
        )
    base = b.pairs() if isinstance(b, Config) else {}
    configs = [Config.from_pairs([*{**base, **dict(split_pairs(x))}.items()]) for x in lines]
    return {side_label(side): side for side in configs} or {side_label(b): b}


def _lengths(text: str) -> list[int] | None:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise UsageError(f"Cannot read the lengths {text!r}. Write token counts: 16, 64, 256.")
    return [int(word) for word in words] or None


class SweepPanel:
    def __init__(
        self, jobs: Jobs, request: Callable[[], Request], settings: Callable[[], object]
    ) -> None:
        self._jobs, self._request, self._settings = jobs, request, settings
        self._ran_for: object = None
        self.found: Sweep[Result] | None = None
        self.configs = ipywidgets.Textarea("dtype=fp32\ndtype=bf16\ndtype=fp16", rows=4)
        self.lengths = ipywidgets.Text(placeholder="16, 64, 256 (empty: the prompts as they are)")
        self._grid, self._stale = pane("sweep"), pane("stale-sweep")
        for control in (self.configs, self.lengths):
            watch(control, self.refresh)
        self.box = column(
            pane(value=note("Each line is a change to B, and is compared with A.")),
            field("Changes", self.configs),
            field("Lengths", self.lengths),
            row(button("Run sweep", self.run)),
            self._stale,
            self._grid,
        )

    def refresh(self) -> None:
        """Mark a grid that the controls would no longer give."""
        stale = self._ran_for not in (None, self._state())
        mark(self._grid, "old", stale)
        self._stale.value = note("This grid is for earlier settings.", "label") if stale else ""

    def _state(self) -> object:
        return self._settings(), self.configs.value, self.lengths.value

    def run(self) -> None:
        state = self._state()

        def job() -> Callable[[], None]:
            request, lengths = self._request(), _lengths(self.lengths.value)
            sides = _variants(request.b, self.configs.value)
            found = sweep(request.a, sides, lengths=lengths, **request.options)

            def finish() -> None:
                self.found, self._grid.value = found, found._repr_html_()
                self._ran_for = state
                self.refresh()

            return finish

        self._jobs.start("Sweeping", job)
