"""The explorer as a widget. It reads a module's tensors when the browser opens that module."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any, Protocol

import anywidget
import pandas as pd
import traitlets
from ipywidgets import Widget

from workbench.base.errors import UsageError, one_line
from workbench.base.privacy import Scrubber
from workbench.base.text import module_name
from workbench.explain.investigation import Investigation
from workbench.explain.lens import logit_lens
from workbench.runner import progress
from workbench.trace.schema import Operation
from workbench.views.comparison import Comparison
from workbench.views.explorer import Data, Explorer, explorer_styles, script
from workbench.views.layers import not_comparable
from workbench.widgets.controls import column, pane
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import html

_RUNS = count()
# Off the kernel's own thread, so that cells still run while a large module is read.
_READER = ThreadPoolExecutor(1, initializer=lambda: progress.listener.set(lambda *stage: None))


class Explorable(Protocol):
    """What the explorer needs of a `Result`, which imports this module to show itself."""

    _case: Investigation
    _comparison: Comparison

    def inside(self, module: str, side: str) -> pd.DataFrame: ...


class Explored:
    """A result, with the data that the explorer opens on."""

    def __init__(self, result: Explorable) -> None:
        self.result, self.overview = result, Data()
        self.explorer = explorer = Explorer(result._comparison)
        if not not_comparable(result._comparison):
            details = {explorer.first_module: explorer.module(explorer.first_module)}
            self.overview = {**explorer.overview(), "details": details, "run": next(_RUNS)}

    def lens(self, token: int) -> list[object]:
        readings = logit_lens(self.result._case, [int(self.explorer.shown[token])])
        return self.explorer.lens(readings).get(token, [])

    def operations(self, index: int, side: str) -> Data:
        table = self.result.inside(self.explorer.sites[index].module.name, side)
        every = [Operation(*row) for row in table.itertuples(index=False)]
        source = self.result._case.sides["a" if side == "a" else "b"]
        return self.explorer.operations(every, side, source.can_be_watched)


class ExplorerWidget(anywidget.AnyWidget):  # type: ignore[misc]
    _esm = script("widget.js")
    _css = explorer_styles()
    overview = traitlets.Dict().tag(sync=True)

    def __init__(self, jobs: Jobs) -> None:
        super().__init__()
        self._jobs = jobs
        self._explored: Explored | None = None
        self.on_msg(self._asked)

    def show(self, explored: Explored) -> None:
        self._explored, self.overview = explored, explored.overview

    def _asked(self, widget: object, request: dict[str, Any], buffers: object) -> None:
        explored, given = self._explored, request["given"]

        def reply(**answer: object) -> None:
            self.send({"id": request["id"], **answer})

        def refuse(why: str) -> None:
            reply(error=Scrubber().text(why))

        def read(what: Callable[..., object]) -> None:
            try:
                reply(value=what(*given))
            except Exception as error:
                refuse(str(error) if isinstance(error, UsageError) else one_line(error))

        if explored is None or request["run"] != explored.overview.get("run"):
            refuse("This result has been replaced.")
        elif request["kind"] == "operations":  # it loads a model, so it takes its turn with runs
            name = module_name(explored.explorer.sites[given[0]].module.name)
            title = f"Looking inside {name}"
            self._jobs.start(
                title, lambda: partial(reply, value=explored.operations(*given)), refuse
            )
        else:
            _READER.submit(
                read, explored.lens if request["kind"] == "lens" else explored.explorer.module
            )


def standalone(result: Explorable) -> Widget:
    if why := not_comparable(result._comparison):
        raise UsageError(why)
    jobs = Jobs()
    widget = ExplorerWidget(jobs)
    widget.show(Explored(result))
    labels = pane(value=html("labels.html", labels=result._comparison.verdict.labels))
    return column(pane("style", html("style.html")), labels, jobs.box, widget, name="bench")
