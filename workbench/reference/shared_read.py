"""In an audit, the float32 run and the replay of the audited side need the same weights.

So the float32 run does the replay's share as well, with each weight while it has it: it multiplies
the side's recorded rows, and takes the sketch that the side's own is held against.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.lazy import is_lookup, is_tokenwise, output_width, tiles
from workbench.checkpoint.weights import Weights
from workbench.formats.interface import ALL
from workbench.reference.ahead import Ahead, Forward
from workbench.trace.reader import Trace
from workbench.trace.schema import Sketch
from workbench.trace.sketch import Sketcher


class SharedRead:
    """Stands in for the float32 run's weights. `attach` it to the model that reads them."""

    def __init__(self, trace: Trace, weights: Weights) -> None:
        self.ahead, self._weights, self._recorded = Ahead(trace), weights, trace.manifest.weights
        self.has = weights.has
        self._sketchers: dict[str, tuple[Sketcher, torch.Tensor]] = {}  # and the rows that it lacks
        self._served: set[str] = set()
        self._tables: set[str] = set()  # embeddings, of which a run touches only a few rows

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        part, recorded = self._weights.read(name, rows), self._recorded.get(name)
        dtype = getattr(torch, recorded.dtype, None) if recorded else None
        if recorded and isinstance(dtype, torch.dtype) and part.ndim and name not in self._tables:
            if name not in self._sketchers:
                lacking = torch.ones(recorded.shape[:1] or 0, dtype=torch.bool, device="cpu")
                self._sketchers[name] = (Sketcher(recorded.shape), lacking)
            sketcher, lacking = self._sketchers[name]
            if part.shape == (len(lacking[rows]), *recorded.shape[1:]) and lacking[rows].all():
                sketcher.add(part.to(dtype), rows.start or 0)
                lacking[rows] = False
        return part

    def sketch(self, name: str) -> Sketch | None:
        """What the run did not use, such as an expert that got no token, is read now."""
        if name not in self._sketchers:
            return None
        sketcher, lacking = self._sketchers[name]
        shape = self._recorded[name].shape
        for rows in tiles(shape, 1) if shape[2:] else tiles(shape):
            if bool(lacking[rows].all()):
                self.read(name, rows)
        return None if not shape or bool(lacking.any()) else sketcher.sketch()

    def attach(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if is_lookup(module):
                self._tables.add(f"{name}.weight")
            elif is_tokenwise(module):
                width = output_width(module)
                module.forward = partial(self._with_their_rows, name, width, module.forward)

    def _with_their_rows(
        self, name: str, width: int | None, forward: Forward, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if kwargs or name in self._served:
            return forward(*args, **kwargs)
        self._served.add(name)
        steps = range(len(self.ahead.trace.manifest.steps))
        return self.ahead.multiply(name, forward, width or args[0].shape[-1], args, steps)
