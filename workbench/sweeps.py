"""Many configurations, or prompt lengths, against one reference: a grid of verdicts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from workbench import api
from workbench.base.errors import UsageError
from workbench.base.files import PathLike
from workbench.base.privacy import Scrubber
from workbench.base.text import printable
from workbench.engines.task import Task
from workbench.engines.tokens import load_tokenizer, prepare
from workbench.result import Result
from workbench.runner.pair import first_task, whole_number
from workbench.runner.sides import Side, read_sides
from workbench.views import report, wording

Cell = tuple[str, int | None]  # a configuration's label, and a prompt length
NOT_RUN = "not run"
_VERDICT_FIELDS = ("status", "kind", "side", "module", "layer", "summary")


class Sweep:
    """What `sweep` returns. `found["dtype=fp16"]`, or `found["dtype=fp16", 64]`, is a `Result`."""

    def __init__(self, reference: str, cells: dict[Cell, Result | UsageError]) -> None:
        self.reference, self._cells = reference, cells

    @property
    def results(self) -> dict[Cell, Result]:
        return {cell: found for cell, found in self._cells.items() if isinstance(found, Result)}

    def __getitem__(self, cell: str | Cell) -> Result:
        found = self._cells.get((cell, None) if isinstance(cell, str) else cell)
        if found is None:
            known = [label if n is None else (label, n) for label, n in self._cells]
            raise UsageError(f"The sweep has no cell {cell!r}. It has {known}.")
        if isinstance(found, UsageError):
            raise found
        return found

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for (label, length), found in self._cells.items():
            row = {"config": label, "length": length, **dict.fromkeys([*_VERDICT_FIELDS, "kl"])}
            if isinstance(found, UsageError):
                row |= {"status": NOT_RUN, "summary": str(found)}
            else:
                row |= {name: getattr(found.verdict, name) for name in _VERDICT_FIELDS}
                row |= {"kl": found.harm.kl} if found.harm else {}
            rows.append(row)
        return rows

    @property
    def table(self) -> pd.DataFrame:
        """A row for each cell, with its verdict's fields and its mean KL."""
        kinds = {"length": "Int64", "layer": "Int64", "kl": "float64"}
        return pd.DataFrame(self._rows()).astype(kinds)

    def _by_label(self) -> dict[str, dict[int | None, dict[str, Any]]]:
        grid: dict[str, dict[int | None, dict[str, Any]]] = {}
        for row in self._rows():
            grid.setdefault(row["config"], {})[row["length"]] = row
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
            ran = isinstance(found, Result)
            said = wording.headline(found._comparison) if ran else f"{NOT_RUN}: {found}"  # type: ignore[union-attr]
            lines.append(f"  {label}{at}: {said}")
        return printable("\n".join(lines))


def sweep(
    reference: Any,
    configs: Sequence[Any] | Mapping[str, Any],
    *,
    model: PathLike | None = None,
    prompts: Sequence[Any] | None = None,
    lengths: Sequence[int] | None = None,
    new_tokens: int = 8,
    tokenizer: Any = None,
    **options: Any,
) -> Sweep:
    """Compare each of `configs`, as B, with `reference`; with None, audit each.

    `configs` is a list of sides, or a dict from labels to sides. With `lengths`, each prompt is cut
    or repeated to each of those numbers of tokens. Other options go to `compare`.
    """
    named = _named(configs)
    task = first_task(prompts, new_tokens, options.get("repeats", 1))
    leaders = [] if reference is None else [reference]
    # A slip in the last configuration should not wait for all the others to run.
    sides = [read_sides([*leaders, side], model, tokenizer) for side in named.values()]
    columns: dict[int | None, Any] = {None: prompts}
    if lengths is not None:
        columns = dict(_resized(task, lengths, [side for pair in sides for side in pair]))
    shared = {"model": model, "new_tokens": new_tokens, "tokenizer": tokenizer, **options}
    cells: dict[Cell, Result | UsageError] = {}
    for (label, side), (length, asked) in itertools.product(named.items(), columns.items()):
        try:
            if reference is None:
                cells[label, length] = api.audit(side, prompts=asked, **shared)
            else:
                cells[label, length] = api.compare(reference, side, prompts=asked, **shared)
        except UsageError as error:  # too long for the model, say: the other cells still count
            cells[label, length] = error
    errors = [found for found in cells.values() if isinstance(found, UsageError)]
    if len(errors) == len(cells):
        raise errors[0]
    return Sweep("its checkpoint in float32" if reference is None else _label(reference), cells)


def _label(side: Any) -> str:
    if hasattr(side, "named_modules"):
        return f"a live {type(side).__name__}"
    return Scrubber().text(side.path.name if hasattr(side, "manifest") else str(side))


def _named(configs: Any) -> dict[str, Any]:
    if not isinstance(configs, (list, tuple, Mapping)) or not configs:
        raise UsageError("configs must be a list of sides, such as ['dtype=fp16', 'dtype=bf16'].")
    if isinstance(configs, Mapping):
        return {str(label): side for label, side in configs.items()}
    labels = [_label(side) for side in configs]
    return {
        label if labels.count(label) == 1 else f"{label} ({n})": side
        for n, (label, side) in enumerate(zip(labels, configs))
    }


def _resized(task: Task, lengths: Any, sides: list[Side]) -> list[tuple[int, list[list[int]]]]:
    if not hasattr(lengths, "__len__") or isinstance(lengths, str) or not len(lengths):
        raise UsageError("lengths must be a list of token counts, such as [16, 64, 256].")
    if any(side.trace is not None for side in sides):
        raise UsageError("A trace supplies its own prompts. Leave lengths out.")
    tokenizer = sides[0].tokenizer
    if tokenizer is None or isinstance(tokenizer, str):
        tokenizer = load_tokenizer(tokenizer or sides[0].model_name)
    ids = [sequence.own_ids for sequence in prepare(task, tokenizer, {})]
    sizes = [whole_number("a length", length, 1) for length in lengths]
    return [(n, [list(itertools.islice(itertools.cycle(one), n)) for one in ids]) for n in sizes]
