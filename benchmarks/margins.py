"""How near a pair comes to an accusation, with nothing left unmeasured."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from workbench.metrics.tolerances import MARGIN
from workbench.replay import judge
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.replay import Replay
from workbench.replay.tolerance import with_tolerances
from workbench.result import Result

Ratios = dict[tuple[str, str], float]  # by side and module: error over expected rounding error


@contextmanager
def measured_in_full() -> Iterator[Ratios]:
    """The replay measures a module's rounding error only until that clears it. Beside it, this
    takes every measurement of each module whose ratio is past 1. It changes no verdict.
    """
    ratios, first_run, allowed = Ratios(), judge._measured, ModuleErrors.allowed

    def also_in_full(replay: Replay, *rest: Any) -> list[ModuleErrors]:
        found = first_run(replay, *rest)
        with patch.object(ModuleErrors, "allowed", lambda *args: allowed(*args) / MARGIN):
            for one in with_tolerances(replay, [one for one in found if one.faulty]):
                key = (replay.side, one.module)
                ratios[key] = max(ratios.get(key, 0.0), one.excess)
        return found

    with patch.object(judge, "_measured", also_in_full):
        yield ratios


def ratios_of(result: Result, in_full: Ratios) -> Ratios:
    """Of each module that was judged. One that a convention cleared keeps its later ratio."""
    table = result.table.set_index("module")
    own = {
        (side, str(module)): MARGIN * float(ratio)
        for side in "ab"
        for module, ratio in (table[f"added_{side}"] / table[f"allowed_{side}"]).dropna().items()
    }
    return {key: min(ratio, in_full.get(key, ratio)) for key, ratio in own.items()}
