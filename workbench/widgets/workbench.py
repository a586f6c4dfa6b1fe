"""`Workbench`: the widget's public face. It imports without ipywidgets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.base.errors import require_notebook
from workbench.base.files import PathLike
from workbench.config.prompts import Prompts
from workbench.config.settings import Config
from workbench.result import Result
from workbench.runner.sides import SideLike
from workbench.runner.warm import warm_up
from workbench.views.sweep import Sweep
from workbench.widgets.markup import html

if TYPE_CHECKING:
    from ipywidgets import Widget


class Workbench:
    """Toggles for two sides of `model`, their verdict, and the ways to pursue it.

    `a` and `b` are sides, as for `compare`. Where `b` is typed as pairs, it inherits the rest from
    `a`. With `a=None`, A is B's own checkpoint in float32.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        a: SideLike | None = "dtype=fp32",
        b: SideLike = "dtype=fp16",
        prompts: Prompts | None = None,
        new_tokens: int = 8,
    ) -> None:
        require_notebook()
        from workbench.widgets.bench import Bench

        self._bench = Bench(model, a, b, prompts, new_tokens)
        if any(isinstance(side, (str, Config)) for side in (a, b)):
            warm_up()  # while the toggles are being set

    @property
    def widget(self) -> Widget:
        """The ipywidgets box, to put inside a layout of your own."""
        return self._bench.box

    @property
    def result(self) -> Result | None:
        """The result on show; None before the first."""
        return self._bench.result

    @property
    def sweep(self) -> Sweep[Result] | None:
        """The last sweep that was run from the Sweep tab."""
        return self._bench.sweeps.found

    def run(self, wait: bool = False) -> None:
        """Press Run. With `wait`, return when it has finished, and raise what it raised."""
        self._bench.run()
        if wait:
            self._bench.jobs.wait()

    def cancel(self) -> None:
        self._bench.jobs.cancel()

    def __repr__(self) -> str:
        shown = "Nothing has run yet." if self.result is None else repr(self.result)
        return f"Workbench (run this cell in JupyterLab for its toggles)\n\n{shown}"

    def _repr_mimebundle_(self, **options: object) -> dict[str, object]:
        """A saved notebook has no kernel to draw the widget, so it keeps the result as of now."""
        bundle = {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}
        if self.result is not None:
            bundle["text/html"] = html("saved.html") + self.result._repr_html_()
        return bundle
