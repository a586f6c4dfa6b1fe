"""From a layer to its modules, and from a module to its tokens, values, ranks and operations."""

from __future__ import annotations

import math
from collections.abc import Callable

import ipywidgets

from workbench.base.text import module_name, number, printable
from workbench.result import Result
from workbench.views.detail import detail, ranks
from workbench.views.detail_figure import draw_detail
from workbench.views.layers import Column, columns, marked
from workbench.views.report import image
from workbench.widgets.controls import button, column, pane, row, show, styled, watch
from workbench.widgets.jobs import Jobs
from workbench.widgets.markup import html, note

_MOST_OPERATIONS = 60


def _option(name: str, error: float, faulty: bool) -> str:
    size = "inf or NaN" if math.isinf(error) else "-" if math.isnan(error) else number(error)
    return printable(f"{name}  ·  {size}{'  ·  at fault' * faulty}")


class Drill:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._result: Result | None = None
        self._columns: list[Column] = []
        self._filling = False
        self.layers = styled(watch(ipywidgets.Select(rows=9), self._list_modules), "layer-list")
        self.modules = styled(watch(ipywidgets.Select(rows=9), self._draw), "module-list")
        self._detail, self._operations = pane("detail"), pane("operations")
        self._empty = pane(value=note("There are no layers to show yet."))
        self._body = column(
            pane(
                value=note("Pick a layer, then a module. Each number is the worst token's error.")
            ),
            row(self.layers, self.modules, name="lists"),
            self._detail,
            row(*(self._inside_button(side) for side in "ab")),
            self._operations,
        )
        self.box = column(self._empty, self._body)
        show(self._body, False)

    def _inside_button(self, side: str) -> object:
        tooltip = f"Runs {side.upper()} once more, and lists this module's operations"
        return button(f"Operations in {side.upper()}", lambda: self.inside(side), tooltip=tooltip)

    def show(self, result: Result) -> None:
        self._result, self._columns = result, columns(result._comparison)
        show(self._body, bool(self._columns))
        show(self._empty, not self._columns)
        faulty = {finding.module for finding in result.findings}
        options = [
            (_option(c.title, c.error(), not faulty.isdisjoint(c.names)), index)
            for index, c in enumerate(self._columns)
        ]
        self._fill(self.layers, options, marked(result._comparison, self._columns) or 0)
        self._list_modules()

    def _fill(self, select: ipywidgets.Select, options: list[tuple[str, int]], index: int) -> None:
        self._filling = True
        select.options = options
        select.index = index if options else None
        self._filling = False

    def _list_modules(self) -> None:
        if self._filling or self._result is None or self.layers.value is None:
            return
        layer, culprit = self._columns[self.layers.value], self._result.verdict.module
        faulty = {finding.module for finding in self._result.findings}
        errors = [site.divergence.worst if site.divergence else math.nan for site in layer.sites]
        options = [
            (_option(module_name(name), error, name in faulty), index)
            for index, (name, error) in enumerate(zip(layer.names, errors))
        ]
        first = layer.names.index(culprit) if culprit in layer.names else len(options) - 1
        self._fill(self.modules, options, first)
        self._draw()

    @property
    def module(self) -> str:
        return self._columns[self.layers.value].names[self.modules.value]

    def _draw(self) -> None:
        if self._filling or self._result is None or self.modules.value is None:
            return
        comparison, name = self._result._comparison, self.module
        found = detail(comparison.seen, name)
        self._operations.value = ""
        self._detail.value = html(
            "detail.html",
            row=next(row for row in comparison.rows() if row["module"] == name),
            unit=found.unit,
            figure=image(draw_detail(comparison.seen, name, found)),
            narrow_figure=image(draw_detail(comparison.seen, name, found, wide=False)),
            ranks=ranks(comparison.seen, name),
            overflows=[op for op in comparison.evidence.overflows if op.module == name],
        )

    def inside(self, side: str) -> None:
        result, name = self._result, self.module
        assert result is not None
        source = result._case.sides["a" if side == "a" else "b"]

        def job() -> Callable[[], None]:
            table = result.inside(name, side)
            born = table[table["born"]]
            step = (born if len(born) else table)["step"].min()
            rows = table[table["step"] == step].to_dict("records")
            text = html(
                "operations.html",
                name=name,
                side=side,
                step=step,
                count=len(rows),
                rerun=source.can_be_watched,
                rows=[op for n, op in enumerate(rows) if n < _MOST_OPERATIONS or op["born"]],
            )
            return lambda: setattr(self._operations, "value", text)

        self._jobs.start(f"Looking inside {module_name(name)}", job)
