"""`Result`: a verdict, its evidence, and the ways to show and to pursue it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from workbench.base.errors import UsageError, suggest
from workbench.base.files import PathLike, write_text
from workbench.base.text import count
from workbench.config.settings import Config
from workbench.explain import inside
from workbench.explain.investigation import Investigation
from workbench.explain.reproducer import write_reproducer
from workbench.metrics.findings import Check, Finding, SideName
from workbench.metrics.harm import Harm
from workbench.runner.pair import whole_number
from workbench.runner.sides import Side
from workbench.search.cure import Cure
from workbench.search.trials import CureSearch
from workbench.trace.reader import Trace
from workbench.trace.schema import Manifest, Operation
from workbench.verdict.rules import Gap
from workbench.verdict.summary import Verdict
from workbench.views import command, plain
from workbench.views.comparison import Comparison
from workbench.views.redaction import redacted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _command(
    case: Investigation,
    verb: str,
    sides: dict[SideName, Side],
    write: Callable[[str, list[Side], Manifest], str] = command.repeat_command,
) -> str:
    named = [sides["b"]] if verb == "audit" else [sides["a"], sides["b"]]
    run = max(case.seen.b.manifest, case.seen.a.manifest, key=lambda m: len(m.sequences))
    return write(verb, named, run)


class Result:
    """What `compare` and `audit` return. A notebook shows it as the report."""

    def __init__(self, case: Investigation, verb: str) -> None:
        self._case, self._verb = case, verb
        self._comparison = Comparison(case.seen, case.evidence, _command(case, verb, case.sides))

    @property
    def verdict(self) -> Verdict:
        return self._comparison.verdict

    @property
    def findings(self) -> list[Finding]:
        """Every fault of either side. The verdict is about the first."""
        return list(self._case.evidence.findings)

    @property
    def gaps(self) -> list[Gap]:
        """What the verdict does not cover. One that `.matters` rules out `agree`."""
        return list(self._case.evidence.gaps)

    @property
    def harm(self) -> Harm | None:
        return self._case.seen.harm

    @property
    def checks(self) -> list[Check]:
        """The steps that support the verdict, and those that could not run, with the reason."""
        return list(self._comparison.evidence.checks)

    @property
    def trace_a(self) -> Trace:
        return self._case.seen.a

    @property
    def trace_b(self) -> Trace:
        return self._case.seen.b

    @property
    def command(self) -> str:
        return self._comparison.command

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each site, in execution order. docs/verdicts.md lists the columns."""
        rows = self._comparison.rows()
        required = [
            "module",
            "layer",
            "error",
            "max_abs_a",
            "max_abs_b",
            "nonfinite_a",
            "nonfinite_b",
            "state_a",
            "state_b",
        ]
        return pd.DataFrame(rows, columns=None if rows else required).astype({"layer": "Int64"})

    def inside(self, module: str | None = None, side: str | None = None) -> pd.DataFrame:
        """The operations of a module, by default the culprit, with their sizes and source lines.

        The side runs once more. For a saved trace, a sound module runs on the recorded inputs.
        """
        module = self.verdict.module if module is None else module
        if module is None:
            raise UsageError("The verdict names no module. Name one: result.inside('model.norm').")
        if side not in (None, "a", "b"):
            raise UsageError(f"side is {side!r}. Give 'a' or 'b'.")
        name: SideName = "a" if (side or self.verdict.side) == "a" else "b"
        trace, source = self._case.seen.traces[name], self._case.sides[name]
        if module not in trace.modules:
            raise UsageError(f"There is no module {module!r}. {suggest(module, trace.modules)}")
        if source.can_be_watched:
            operations = inside.run_and_watch(source, name, trace, module)
        elif name in self._case.replays:
            operations = inside.sound_operations(self._case.replays[name], module)
        else:
            raise UsageError("Looking inside a saved trace needs its weights. Pass model=.")
        columns = [field.name for field in dataclasses.fields(Operation)]
        return pd.DataFrame([dataclasses.asdict(op) for op in operations], columns=columns)

    @cached_property
    def _cure(self) -> Cure:
        case, verb = self._case, self._verb  # a cycle through `self` would keep the traces on disk

        def changed(name: SideName, config: Config) -> str:
            return _command(case, verb, {**case.sides, name: Side(config)})

        return Cure(case, changed)

    @property
    def cure_loads(self) -> int | None:
        """The most model loads that `find_cure` needs; None if there is nothing to search for."""
        return None if self._cure.obstacle() else self._cure.loads()

    def find_cure(self, budget: int | None = None) -> CureSearch:
        """Try cures, within `budget` model loads. The report then shows what was tried."""
        if budget is not None:
            whole_number("budget", budget, 0)
        evidence, obstacle = self._case.evidence, self._cure.obstacle()
        search = (
            CureSearch(self.harm, (), 0, obstacle=obstacle)
            if obstacle
            else self._cure.search(budget)
        )
        detail = obstacle or f"{count(len(search.cures), 'cure')} in {count(search.loads, 'load')}"
        checks = [check for check in evidence.checks if check.name != "Intervention"]
        checks.append(Check("Intervention", bool(search.trials), detail))
        self._comparison = dataclasses.replace(
            self._comparison, evidence=dataclasses.replace(evidence, checks=checks), cure=search
        )
        return search

    def plot(self) -> Figure:
        from workbench.views.figure import draw

        return draw(self._comparison)

    def _shown(self, redact: bool) -> Comparison:
        return redacted(self._comparison) if redact else self._comparison

    def to_html(self, path: PathLike, redact: bool = False) -> Path:
        """Write the report: one file that opens offline.

        `redact` leaves out prompts, token ids and generated text. A full trace still reveals them.
        """
        from workbench.views.report import page

        return write_text(path, page(self._shown(redact)))

    def to_json(self, path: PathLike, redact: bool = False) -> Path:
        return write_text(path, plain.as_json(self._shown(redact)))

    def to_markdown(self, path: PathLike | None = None, redact: bool = False) -> str:
        """The text for a ticket. With a `path`, it is written there too."""
        from workbench.views.report import ticket

        script = _command(self._case, self._verb, self._case.sides, command.python_call)
        if redact:
            script = command.without_prompts(script, [self.trace_a.manifest, self.trace_b.manifest])
        text = ticket(self._shown(redact), script)
        if path is not None:
            write_text(path, text)
        return text

    def to_reproducer(self, folder: PathLike) -> Path:
        """Write the culprit's input, weights and outputs, and a script that shows the mismatch.

        Like a trace, the input reveals the prompt.
        """
        return write_reproducer(self._case, folder)

    def _repr_html_(self) -> str:
        from workbench.views.report import fragment

        return fragment(self._comparison)

    def __repr__(self) -> str:
        return plain.terminal_text(self._comparison)
