"""What to do with a result: try the cure, and export it."""

from __future__ import annotations

import base64
from collections.abc import Callable
from pathlib import Path

import ipywidgets
from markupsafe import Markup

from workbench.base.text import count
from workbench.result import Result
from workbench.widgets.controls import button, column, field, pane, row, show, watch
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import html, note

_LARGEST_DOWNLOAD = 8 * 2**20  # a larger one would pass the kernel's limit on its output rate


class CurePanel:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._result: Result | None = None
        self._button = button("Try the cure", self.search, disabled=True)
        self._cost, self._found = pane(), pane("cure")
        self.box = column(row(self._button, self._cost), self._found)
        show(self.box, False)

    def show(self, result: Result) -> None:
        self._result = result
        loads, search = result.cure_loads, result._comparison.cure
        show(self.box, result.verdict.status != "agree")
        self._button.disabled = loads is None
        if loads is None:
            self._cost.value = note(f"No cure can be sought: {result._cure.obstacle()}.")
        else:
            self._cost.value = note(f"It takes at most {count(loads, 'model load')}.")
        self._found.value = html("cured.html", cure=search) if search else ""

    def search(self) -> None:
        result = self._result
        assert result is not None

        def job() -> Callable[[], None]:
            result.find_cure()
            return lambda: self.show(result)

        self._jobs.start("Seeking a cure", job)


class ExportPanel:
    def __init__(self) -> None:
        self.jobs = Jobs()  # its own, so that an export does not cancel a run
        self._result: Result | None = None
        self.path = ipywidgets.Text("report.html")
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
        self.box = column(file, controls, self.jobs.box, self._output)

    def _clear(self) -> None:
        self._output.value = ""

    def show(self, result: Result) -> None:
        self._result = result
        self._clear()
        for each in self._buttons:
            each.disabled = False

    def _export(self, title: str, make: Callable[[Result], str]) -> None:
        result = self._result
        assert result is not None

        def job() -> Callable[[], None]:
            text = make(result)
            return lambda: setattr(self._output, "value", text)

        self.jobs.start(title, job)

    def report(self) -> None:
        def make(result: Result) -> str:
            path = result.to_html(self.path.value, redact=self.redact.value)
            small = path.is_file() and path.stat().st_size <= _LARGEST_DOWNLOAD
            data = Markup(base64.b64encode(path.read_bytes()).decode()) if small else None
            return html("written.html", path=str(path), name=path.name, data=data)

        self._export("Writing the report", make)

    def ticket(self) -> None:
        def make(result: Result) -> str:
            return html("copyable.html", text=result.to_markdown(redact=self.redact.value))

        self._export("Writing the ticket", make)

    def reproducer(self) -> None:
        def make(result: Result) -> str:
            report = Path(self.path.value)
            folder = result.to_reproducer(report.parent / f"{report.stem}-reproducer")
            return note(f"Wrote {folder}. Run its reproduce.py. Its input reveals the prompt.")

        self._export("Writing the reproducer", make)
