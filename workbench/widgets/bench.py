"""Put the panels together, and turn a change of any control into a run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from workbench.base.errors import UsageError
from workbench.result import Result
from workbench.views.report import overview
from workbench.widgets.actions import CurePanel, ExportPanel
from workbench.widgets.controls import button, column, field, mark, pane, row, styled
from workbench.widgets.drill import Drill
from workbench.widgets.history import History, Shown
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import html, note
from workbench.widgets.presets import PRESETS, Preset
from workbench.widgets.question import Question
from workbench.widgets.request import Request
from workbench.widgets.side import SidePanel, SideState
from workbench.widgets.sweeps import SweepPanel

State = tuple[SideState, SideState, tuple[Any, ...]]


class Bench:
    def __init__(
        self, model: object, a: object, b: object, prompts: object, new_tokens: int
    ) -> None:
        self.result: Result | None = None
        self._shown_for: State | None = None
        self._restoring = False
        self.jobs = Jobs()
        self.question = Question(model, prompts, new_tokens, self._changed)
        self.a = SidePanel(a, self._changed)
        self.b = SidePanel(b, self._changed, self.a)
        self.automatic = ipywidgets.Checkbox(True, description="Run on each change", indent=False)
        self.history, self.drill = History(self.restore), Drill(self.jobs)
        self.cure, self.export = CurePanel(self.jobs), ExportPanel()
        self.sweeps = SweepPanel(self.jobs, self.request)
        self._overview = pane("verdict", note("Press Run, or flip a toggle."))
        self._stale, self._python = pane("stale"), pane("python")
        self.box = self._layout()
        self._refresh()

    def _layout(self) -> Any:
        tabs = {
            "Verdict": column(self._overview, self.cure.box),
            "Layers": self.drill.box,
            "Export": self.export.box,
            "Python": self._python,
            "Sweep": self.sweeps.box,
            "History": self.history.box,
        }
        return column(
            pane("style", html("style.html")),
            self.question.box,
            field("Presets", row(*map(self._preset_button, PRESETS), name="chips"), "presets"),
            row(self.a.box, self.b.box, name="sides"),
            row(
                button("Run", self.run, button_style="primary"),
                self.automatic,
                self.jobs.box,
                name="bar",
            ),
            self._stale,
            styled(ipywidgets.Tab(list(tabs.values()), titles=list(tabs)), "tabs"),
            name="bench",
        )

    def _preset_button(self, preset: Preset) -> Any:
        reason = preset.unavailable()
        action = partial(self._apply, preset)
        return button(preset.name, action, disabled=bool(reason), tooltip=reason or preset.about)

    def _apply(self, preset: Preset) -> None:
        for panel, state in zip((self.a, self.b), preset.applied(self.a.state, self.b.state)):
            panel.restore(state)
        self._changed()

    @property
    def state(self) -> State:
        return self.a.state, self.b.state, self.question.state

    def restore(self, state: State) -> None:
        self._restoring = True
        self.a.restore(state[0])
        self.b.restore(state[1])
        self.question.restore(state[2])
        self._restoring = False
        self._refresh()
        self.run()

    def request(self) -> Request:
        return Request(self.a.side(), self.b.side(), *self.question.read())

    def _refresh(self) -> bool:
        """Redraw what follows from the controls. Gives whether they make a whole request."""
        self.a.refresh()
        self.b.refresh()
        self._mark_stale()
        try:
            self._python.value = html("copyable.html", text=self.request().python())
        except UsageError as error:
            self._python.value = note(str(error))
            return False
        return True

    def _mark_stale(self) -> None:
        stale = self._shown_for not in (None, self.state)
        mark(self._overview, "old", stale)
        self._stale.value = note("The result below is for earlier settings.") if stale else ""

    def _changed(self) -> None:
        if not self._restoring and self._refresh() and self.automatic.value:
            self.run()

    def run(self) -> None:
        state = self.state
        try:
            self.jobs.start("Starting", partial(self._compare, self.request(), state))
        except UsageError as error:
            self.jobs.start("Starting", partial(_refuse, error))

    def _compare(self, request: Request, state: State) -> Callable[[], None]:
        key = request.key()
        shown = self.history.find(key)
        if shown is None:
            result = request.run()
            shown = Shown(result, overview(result._comparison))
            key = key or request.key()  # there is none until the model has been downloaded
        self.history.keep(key, shown)
        self.history.add(request, shown.result.verdict, state)
        return partial(self._show, shown, state)

    def _show(self, shown: Shown, state: State) -> None:
        self.result, self._shown_for = shown.result, state
        self._overview.value = shown.overview
        self._mark_stale()
        for panel in (self.cure, self.export, self.drill):
            panel.show(shown.result)


def _refuse(error: UsageError) -> Callable[[], None]:
    raise error
