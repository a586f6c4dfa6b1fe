"""A serving engine carries the residual beside the hidden state. transformers has their sum."""

from __future__ import annotations

from pathlib import Path

import torch

from workbench.base.files import write_text

_PROPORTIONAL = 0.01  # relative: more than a 16-bit rounding, and less than any factor in use


class Stream:
    """Adds the two together, in transformers' scale.

    Some models scale the stream down to keep float16 in range, and their norms undo that. The
    factor is read from the values. Dividing by it hides no fault, since the replay still has to get
    from each recorded value to the next.
    """

    def __init__(self, earlier: Path | None, own: Path | None) -> None:
        """Each stage of a pipeline leaves the scale that it ends with in a file, for the next."""
        self._earlier, self._own, self._first, self._unit = earlier, own, 1.0, 1.0
        self._factors: dict[str, float] = {}  # by norm; measured once, as that waits for the device
        self._latest: torch.Tensor | None = None

    def restart(self) -> None:
        if self._earlier is not None:
            self._first, self._earlier = float(self._earlier.read_text()), None
        self._unit, self._latest = self._first, None

    def hand_on(self) -> None:
        if self._own is not None:
            write_text(self._own, repr(self._unit))
            self._own = None

    def enter(self, norm: str, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        """What a norm on the stream normalises."""
        if norm not in self._factors:
            self._factors[norm] = self._factor(residual)
            self._latest = x.float() + (0 if residual is None else residual.float())
        self._unit *= self._factors.get(norm, 1.0)
        return x if residual is None else self.whole(x, residual)

    def whole(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        total = x.float() + residual.float()
        return total.to(x.dtype) if self._unit == 1 else total / self._unit

    def _factor(self, residual: torch.Tensor | None) -> float:
        before = self._latest
        if residual is None or before is None or before.shape != residual.shape:
            return 1.0
        now, before = residual.double(), before.double()
        factor = float((now * before).sum() / before.square().sum())
        fits = (now - factor * before).norm() < _PROPORTIONAL * now.norm()
        return factor if fits and abs(factor - 1) > _PROPORTIONAL else 1.0
