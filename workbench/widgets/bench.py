"""Put the panels together, and turn a change of any control into a run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import ipywidgets

from workbench.base.errors import UsageError
from workbench.config.prompts import Prompts
from workbench.result import Result
from workbench.runner.sides import SideLike
from workbench.search.trials import Trial
from workbench.views.report import overview
from workbench.views.wording import headline
from workbench.widgets.actions import CurePanel, ExportPanel
from workbench.widgets.controls import button, column, field, mark, pane, row, styled
from workbench.widgets.explorer import ExplorerWidget
from workbench.widgets.history import History, Shown
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import html, note
from workbench.widgets.presets import PRESETS, Preset
from workbench.widgets.question import Question, QuestionState
from workbench.widgets.request import Request, side_label
from workbench.widgets.side import SidePanel, SideState
from workbench.widgets.sweeps import SweepPanel

State = tuple[SideState, SideState, QuestionState]


class Bench:
    def __init__(
        self,
        model: object,
        a: SideLike | None,
        b: SideLike,
        prompts: Prompts | None,
        new_tokens: int,
    ) -> None:
        self.result: Result | None = None
        self._shown_for: State | None = None
        self._restoring = self._shows_triage = False
        self.jobs = Jobs()
        self.question = Question(model, prompts, new_tokens, self._changed)
        self.a = SidePanel(a, self._changed)
        self.b = SidePanel(b, self._changed, self.a)
        self.automatic = ipywidgets.Checkbox(True, description="Run on each change", indent=False)
        self.history, self.explorer = History(self.restore), ExplorerWidget(self.jobs)
        self.cure, self.export = CurePanel(self.jobs, self._apply_cure, self._tell), ExportPanel()
        self.sweeps = SweepPanel(self.jobs, self.request, lambda: self.state)
        self._headline = pane("headline", note("Press Run, or flip a toggle."))
        self._overview = pane("verdict", note("Nothing has run yet."))
        self._stale, self._python = pane("stale"), pane("python")
        self._findings = column(self._overview, self.cure.box, self.explorer)
        self.box = self._layout()
        self._refresh()

    def _layout(self) -> ipywidgets.Widget:
        tabs = {
            "Verdict": self._findings,
            "Export": self.export.box,
            "Python": self._python,
            "Sweep": self.sweeps.box,
            "History": self.history.box,
        }
        return column(
            pane("style", html("style.html")),
            row(
                button("Run", self.run, button_style="primary"),
                button(
                    "Triage B",
                    self.triage,
                    tooltip="Finds what B's fault needs, or searches for a failing input",
                ),
                column(self._headline, self._stale, self.jobs.box),
                self.automatic,
                name="bar",
            ),
            self.question.box,
            field("Presets", row(*map(self._preset_button, PRESETS), name="chips"), "presets"),
            row(self.a.box, self.b.box, name="sides"),
            styled(ipywidgets.Tab(list(tabs.values()), titles=list(tabs)), "tabs"),
            name="bench",
        )

    def _preset_button(self, preset: Preset) -> ipywidgets.Widget:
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

    def _apply_cure(self, trial: Trial) -> None:
        """To the settings that it was found for, whatever has been changed since."""
        assert self._shown_for is not None
        self._set(self._shown_for)
        if trial.side == "a":
            self.b.hold(trial.settings)
        (self.a if trial.side == "a" else self.b).apply(trial.settings)
        self._refresh()
        self.run()

    def restore(self, state: State, is_triage: bool = False) -> None:
        self._set(state)
        self._refresh()
        self.run(is_triage)

    def _set(self, state: State) -> None:
        self._restoring = True
        self.a.restore(state[0])
        self.b.restore(state[1])
        self.question.restore(state[2])
        self._restoring = False

    def _side_b(self) -> SideLike:
        side = self.b.side()
        assert side is not None  # B's panel does not offer the checkpoint in float32
        return side

    def request(self, is_triage: bool = False) -> Request:
        a = None if is_triage else self.a.side()
        return Request(a, self._side_b(), *self.question.read(), is_triage)

    def _refresh(self) -> bool:
        """Redraw what follows from the controls. Gives whether they make a whole request."""
        for panel in (self.a, self.b):
            panel.refresh(self.question.read()[0])
        self.question.refresh(self.a.is_trace or self.b.is_trace)
        self.sweeps.refresh()
        self.jobs.message.value = ""  # it was about other settings
        self._mark_stale()
        return self._write_python()

    def _write_python(self) -> bool:
        try:
            request = self.request(self._shows_triage and self._shown_for == self.state)
            self._python.value = html("text.html", text=request.python())
        except UsageError as error:
            self._python.value = note(str(error))
            return False
        return True

    def _mark_stale(self) -> None:
        stale = self._shown_for not in (None, self.state)
        for part in (self._headline, self._findings, self.export.box):
            mark(part, "old", stale)
        self._stale.value = note("This result is for earlier settings.") if stale else ""

    def _changed(self) -> None:
        if not self._restoring and self._refresh() and self.automatic.value:
            self.run()

    def run(self, is_triage: bool = False) -> None:
        state = self.state
        if self.result is None:
            self._headline.value = ""
        try:
            request = self.request(is_triage)
        except UsageError as error:
            return self.jobs.start("Starting", partial(_refuse, error))
        title = f"Comparing {side_label(request.b)} with {side_label(request.a)}"
        self.jobs.start(
            "Triage of B" if is_triage else title, partial(self._compare, request, state)
        )

    def triage(self) -> None:
        self.run(is_triage=True)

    def _compare(self, request: Request, state: State) -> Callable[[], None]:
        key = request.key()
        shown = self.history.find(key)
        if shown is None:
            result = request.run()
            shown = Shown.of(result)
            key = key or request.key()  # there is none until the model has been downloaded
        self.history.keep(key, shown)
        self.history.add(request, shown.result, state)
        return partial(self._show, shown, state, request.is_triage)

    def _show(self, shown: Shown, state: State, is_triage: bool) -> None:
        self.result, self._shown_for, self._shows_triage = shown.result, state, is_triage
        self._write_python()
        self._tell(shown.result)
        verdict = shown.result.verdict
        title = headline(verdict, shown.result._comparison.seen.is_audit)
        self._headline.value = html("headline.html", verdict=verdict, headline=title)
        self._mark_stale()
        self.explorer.show(shown.explored)
        self.export.show(shown.result)

    def _tell(self, result: Result) -> None:
        self._overview.value = overview(result._comparison)
        self.cure.show(result)


def _refuse(error: UsageError) -> Callable[[], None]:
    raise error
