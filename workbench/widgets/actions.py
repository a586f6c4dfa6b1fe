"""What to do with a result: try the cure, and export it."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ipywidgets
from markupsafe import Markup

from workbench.base.text import count
from workbench.result import Result
from workbench.search.trials import Trial
from workbench.widgets.controls import button, column, field, pane, row, show, watch
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import html, note

_LARGEST_DOWNLOAD = 8 * 2**20  # a larger one would pass the kernel's limit on its output rate


class CurePanel:
    def __init__(
        self, jobs: Jobs, apply: Callable[[Trial], None], sought: Callable[[Result], None]
    ) -> None:
        self._jobs, self._apply, self._sought = jobs, apply, sought
        self._result: Result | None = None
        self._button = button("Try the cure", self.search, disabled=True)
        self._cost, self._found = pane(), column(name="cures")
        self.box = column(row(self._button, self._cost), self._found, name="cure-panel")
        show(self.box, False)

    def show(self, result: Result) -> None:
        self._result = result
        loads, search = result.cure_loads, result._comparison.cure
        show(self.box, result.verdict.status != "agree" or bool(result._cure.keep_dense))
        self._button.disabled = loads is None
        if loads is None:
            self._cost.value = note(f"No cure can be sought: {result._cure.obstacle()}.")
        else:
            cost = f"It takes at most {count(loads, 'model load')}."
            self._cost.value = note(search.overview if search else cost)
        self._found.children = [self._row(result, t) for t in search.ranked] if search else []

    def _row(self, result: Result, trial: Trial) -> object:
        shown = result._comparison
        text = html(
            "cured.html",
            cure=shown.cure,
            trial=trial,
            guilty_prompt=shown.guilty_prompt,
            is_audit=shown.seen.is_audit,
            in_page=True,
        )
        tooltip = (
            "Sets this, and runs" if trial.settings else "No setting makes this change: copy it"
        )
        action = partial(self._apply, trial)
        apply = button("Apply", action, disabled=not trial.settings, tooltip=tooltip)
        return row(pane(value=text), *[apply] * trial.cured)

    def search(self) -> None:
        result = self._result
        assert result is not None

        def job() -> Callable[[], None]:
            result.find_cure()
            return partial(self._sought, result)

        self._jobs.start("Seeking a cure", job)


class ExportPanel:
    def __init__(self) -> None:
        self.jobs = Jobs()  # its own, so that an export does not cancel a run
        self._result: Result | None = None
        self.path = watch(ipywidgets.Text("report.html"), self._clear)
        self._output = pane("exported")
        self.redact = ipywidgets.Checkbox(description="Leave out prompts and text", indent=False)
        watch(self.redact, self._clear)
        self._buttons = [
            button("Save report", self.report, disabled=True),
            button("Ticket text", self.ticket, disabled=True),
            button("Save reproducer", self.reproducer, disabled=True),
        ]
        controls = row(*self._buttons, self.redact)
        file = field("Report file", self.path, "file")
        self._question = row(name="question")
        self.box = column(file, controls, self._question, self.jobs.box, self._output)

    def _clear(self) -> None:
        self._output.value, self._question.children = "", ()

    def _unless_there(self, path: Path, write: Callable[[], None]) -> None:
        self._clear()
        if not os.path.lexists(path):
            return write()
        warning = pane(value=note(f"{path} is there already.", "label"))
        answers = button("Overwrite", write), button("Keep it", self._clear)
        self._question.children = (*answers, warning)

    def show(self, result: Result) -> None:
        self._result = result
        self._clear()
        for each in self._buttons:
            each.disabled = False

    def _export(self, title: str, make: Callable[[Result], str]) -> None:
        result = self._result
        assert result is not None
        self._clear()

        def job() -> Callable[[], None]:
            text = make(result)
            return lambda: setattr(self._output, "value", text)

        self.jobs.start(title, job)

    @property
    def _target(self) -> Path:
        return Path(os.path.expanduser(self.path.value.strip() or "report.html"))

    def report(self) -> None:
        target = self._target

        def make(result: Result) -> str:
            path = result.to_html(target, redact=self.redact.value)
            small = path.is_file() and path.stat().st_size <= _LARGEST_DOWNLOAD
            data = Markup(base64.b64encode(path.read_bytes()).decode()) if small else None
            return html("written.html", path=str(path), name=path.name, data=data)

        self._unless_there(target, partial(self._export, "Writing the report", make))

    def ticket(self) -> None:
        def make(result: Result) -> str:
            return html("text.html", text=result.to_markdown(redact=self.redact.value))

        self._export("Writing the ticket", make)

    def reproducer(self) -> None:
        target = self._target.parent / f"{self._target.stem}-reproducer"

        def make(result: Result) -> str:
            folder = result.to_reproducer(target)
            return note(f"Wrote {folder}. Run its reproduce.py. Its input reveals the prompt.")

        self._unless_there(target, partial(self._export, "Writing the reproducer", make))
