"""A sweep's cells as a grid of verdicts."""

from __future__ import annotations

from typing import Generic, Protocol, TypeVar

import pandas as pd

from workbench.base.errors import UsageError
from workbench.base.text import printable
from workbench.metrics.harm import Harm
from workbench.search.sweeps import Cell
from workbench.verdict.summary import Verdict
from workbench.views import report, wording
from workbench.views.comparison import Row


class Judged(Protocol):
    @property
    def verdict(self) -> Verdict: ...

    @property
    def harm(self) -> Harm | None: ...


R = TypeVar("R", bound=Judged)
NOT_RUN = "not run"


_VERDICT_FIELDS = ("status", "kind", "side", "module", "layer", "summary")


class Sweep(Generic[R]):
    """What `sweep` returns. `found["dtype=fp16"]`, or `found["dtype=fp16", 64]`, is a `Result`."""

    def __init__(self, reference: str, cells: dict[Cell, R | UsageError]) -> None:
        self.reference, self._cells = reference, cells

    @property
    def results(self) -> dict[Cell, R]:
        return {
            cell: found for cell, found in self._cells.items() if not isinstance(found, UsageError)
        }

    def __getitem__(self, cell: str | Cell) -> R:
        found = self._cells.get((cell, None) if isinstance(cell, str) else cell)
        if found is None:
            known = [label if n is None else (label, n) for label, n in self._cells]
            raise UsageError(f"The sweep has no cell {cell!r}. It has {known}.")
        if isinstance(found, UsageError):
            raise found
        return found

    def _rows(self) -> list[Row]:
        rows = []
        for (label, length), found in self._cells.items():
            row: Row = {
                "config": label,
                "length": length,
                **dict.fromkeys([*_VERDICT_FIELDS, "kl"]),
            }
            if isinstance(found, UsageError):
                row |= {"status": NOT_RUN, "summary": str(found)}
            else:
                row |= {name: getattr(found.verdict, name) for name in _VERDICT_FIELDS}
                row |= {"kl": found.harm.kl} if found.harm and found.harm.has_kl else {}
            rows.append(row)
        return rows

    @property
    def table(self) -> pd.DataFrame:
        """A row for each cell, with its verdict's fields and its mean KL."""
        kinds = {"length": "Int64", "layer": "Int64", "kl": "float64"}
        return pd.DataFrame(self._rows()).astype(kinds)

    def _by_label(self) -> dict[str, dict[int | None, Row]]:
        grid: dict[str, dict[int | None, Row]] = {}
        for (label, length), row in zip(self._cells, self._rows()):
            grid.setdefault(label, {})[length] = row
        return grid

    @property
    def grid(self) -> pd.DataFrame:
        """The statuses: a row for each configuration, and a column for each length."""
        statuses = {
            label: {length or "status": row["status"] for length, row in rows.items()}
            for label, rows in self._by_label().items()
        }
        return pd.DataFrame.from_dict(statuses, orient="index")

    def _repr_html_(self) -> str:
        labels = dict.fromkeys(x for found in self.results.values() for x in found.verdict.labels)
        return report.render(
            "sweep.html", reference=self.reference, grid=self._by_label(), labels=labels
        )

    def __repr__(self) -> str:
        lines = [f"Against {self.reference}:"]
        for (label, length), found in self._cells.items():
            at = "" if length is None else f" at {length} tokens"
            said = (
                f"{NOT_RUN}: {found}"
                if isinstance(found, UsageError)
                else wording.headline(found.verdict)
            )
            lines.append(f"  {label}{at}: {said}")
        return printable("\n".join(lines))
