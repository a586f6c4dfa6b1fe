"""`PatchTensors`: a site of a vision tower, whose rows are an image's patches."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NoReturn

import pandas as pd
import torch

from workbench.base.errors import UsageError
from workbench.base.text import count, module_name
from workbench.explain.investigation import Investigation
from workbench.metrics.align import as_rows, row_count
from workbench.metrics.breakdown import Errors, squares
from workbench.metrics.divergence import relative_error, widen
from workbench.metrics.findings import SIDES, SideName
from workbench.tensors import SiteTensors
from workbench.trace.images import prompt_of
from workbench.trace.schema import PRIMARY, Record
from workbench.views.comparison import Comparison


def is_on_patches(case: Investigation, module: str) -> bool:
    outputs = (trace.sites.get(module, []) for trace in case.seen.traces.values())
    return any(r.on_patches and r.slot == PRIMARY for records in outputs for r in records)


class PatchTensors(SiteTensors):
    """Each tensor is `[patches, width]`, and `tokens` has the prompt and patch of each row."""

    def __init__(self, case: Investigation, shown: Comparison, module: str, call: int) -> None:
        self.module, self.call = module, call
        self._case, self._shown, self._seen = case, shown, case.seen
        side = next((side for side in SIDES[::-1] if self._records(side, "out")), None)
        if side is None:
            raise UsageError(f"{module_name(module)} has no call {call}. They count from 0.")
        rows = [
            (prompt_of(self._seen.traces[side], record), patch)
            for record in self._records(side, "out")
            for patch in range(row_count(record))
        ]
        self.tokens = pd.DataFrame(rows, columns=["prompt", "patch"])

    def _records(self, side: SideName, io: str, slot: str = PRIMARY) -> list[Record]:
        trace = self._seen.traces[side]
        keys = ((step.index, self.module, self.call, io, slot) for step in trace.manifest.steps)
        return [record for key in keys for record in trace.find(key)[:1] if not record.stream]

    def _joined(self, tensors: Iterable[tuple[torch.Tensor, Record]]) -> torch.Tensor:
        rows = [as_rows(tensor, record) for tensor, record in tensors]
        if len({part.shape[1] for part in rows}) != 1:
            raise UsageError(
                f"{module_name(self.module)} has no such tensor, or one of another width for each "
                "image. Try the module around it, or one prompt."
            )
        return widen(torch.cat(rows)) if rows[0].is_floating_point() else torch.cat(rows)

    def _read(self, side: SideName, io: str, slot: str = PRIMARY) -> torch.Tensor:
        records = self._records(side, io, slot)
        if any(record.form != "values" for record in records):
            raise self._unlike()
        return self._joined((self._seen.traces[side].whole(r), r) for r in records)

    def inputs(self, side: str = "b") -> dict[str, torch.Tensor]:
        if side not in SIDES:
            return super().inputs(side)  # which says what is wrong
        name: SideName = "a" if side == "a" else "b"
        key, records = (self.module, self.call, "in"), self._seen.traces[name].records()
        slots = dict.fromkeys(r.slot for r in records if r.key[1:4] == key and r.on_patches)
        return {slot: self._read(name, "in", slot) for slot in slots}

    def _reference(self, side: SideName) -> torch.Tensor:
        replay = self._case.replays.get(side)
        if replay is None:
            return super()._reference(side)
        wanted = {record.key for record in self._records(side, "out")}
        pairs = (pair for pair in replay.outputs_of(self.module) if pair.record.key in wanted)
        return self._joined((pair.computed, pair.record) for pair in pairs).float()

    @cached_property
    def _both(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.a.shape != self.b.shape:
            raise self._unlike()
        return self.a, self.b

    def by_token(self) -> pd.DataFrame:
        """`tokens`, with B's relative error against A in each patch."""
        return self.tokens.assign(error=relative_error(*self._both[::-1]).numpy())

    def by_channel(self) -> pd.DataFrame:
        errors = Errors(squares(*self._both).sum(1))
        columns = {"finite_error": errors.finite, "nonfinite": errors.nonfinite}
        return pd.DataFrame({"error": errors.error, **columns}).rename_axis("channel")

    def by_head(self, token: int | None = None) -> pd.DataFrame:
        raise UsageError("The heads of a vision tower are not told apart. Use by_channel().")

    def plot(self) -> NoReturn:
        raise UsageError("A vision tower's module has no plot. Use by_token() or by_channel().")

    def __repr__(self) -> str:
        return f"<Site {module_name(self.module)}: {count(len(self.tokens), 'row')} of patches>"
