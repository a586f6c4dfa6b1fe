"""Where each side's weights are, and which copy of a weight a side is judged on."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain

import torch

from workbench.base.text import dtype_name
from workbench.checkpoint.lazy import tiles
from workbench.checkpoint.weights import CheckpointWeights, LiveWeights, QuantisedWeights, Weights
from workbench.checkpoint.wrapped import WrappedWeights
from workbench.formats.interface import ALL
from workbench.metrics.changes import Change, TilePair, measure_change
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import SIDES, SideName, other_side
from workbench.metrics.tolerances import SAME_WEIGHT
from workbench.metrics.training import Training, training_of
from workbench.trace.schema import block_of

_GLIMPSE = 2**16  # elements


def _differing_tiles(
    x: Weights, y: Weights, name: str, shape: tuple[int, ...], via: set[torch.dtype]
) -> Iterator[TilePair]:
    """Nothing if one weight is the other up to storage. Otherwise every tile, beginning with the
    first that differs, which is thus read only once.
    """

    def read(rows: slice) -> TilePair:
        one = x.read(name, rows)
        return rows, one, y.read(name, rows).to(one.device)

    every = tiles(shape)
    for n, (rows, one, two) in enumerate(map(read, every)):
        if not _same_up_to_storage(one, two, via):
            yield rows, one, two
            yield from map(read, every[n + 1 :] + every[:n])
            return


def _same_up_to_storage(one: torch.Tensor, two: torch.Tensor, via: set[torch.dtype]) -> bool:
    """Whether one tile is the other, cast to its dtype, or to one of `via` and back."""
    if one.shape != two.shape:
        return False
    casts = [(p, dtype, q) for p, q in ((one, two), (two, one)) for dtype in (q.dtype, *via)]
    is_cast = any(torch.equal(p.to(dtype).to(q.dtype), q) for p, dtype, q in casts)
    return is_cast or _are_siblings(one, two)


def _are_siblings(one: torch.Tensor, two: torch.Tensor) -> bool:
    """Whether a float16 and a bfloat16 weight can be roundings of the same wider one."""
    if {one.dtype, two.dtype} != {torch.float16, torch.bfloat16}:
        return False
    rounding = unit_roundoff("float16") + unit_roundoff("bfloat16")
    return torch.allclose(one.float(), two.float(), rtol=rounding / (1 - rounding), atol=2**-24)


class Chosen:
    """Weights drawn from several sources, with the choice made once for each name."""

    def __init__(self, choose: Callable[[str], Weights | None]) -> None:
        self.source = cache(choose)

    def has(self, name: str) -> bool:
        return self.source(name) is not None

    def is_packed(self, name: str) -> bool:
        source = self.source(name)
        return isinstance(source, QuantisedWeights) and source.is_packed(name)

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        source = self.source(name)
        assert source is not None
        return source.read(name, rows)


@dataclass
class Sources:
    files: dict[SideName, CheckpointWeights]
    live: dict[SideName, WrappedWeights]
    shapes: dict[str, tuple[int, ...]]
    dtypes: set[torch.dtype]  # those that the sides ran in
    buffers: Container[str] = ()
    loaded: Container[SideName] = ()  # the live sides that came from their checkpoints
    apart: Container[str] = ()  # what an adapter adds to, unless both sides name the same one
    _compared: dict[tuple[Weights, Weights, str], bool] = field(default_factory=dict)
    _changes: dict[str, Change | None] = field(default_factory=dict)
    _dequantised: dict[tuple[SideName, str], bool] = field(default_factory=dict)

    def own(self, side: SideName, name: str) -> CheckpointWeights | LiveWeights | None:
        """Where this side's own copy of a weight is."""
        live, files = (
            s if s and s.has(name) else None for s in (self.live.get(side), self.files.get(side))
        )
        if (
            live
            and files
            and files.is_packed(name)
            and name not in self.apart
            and not live.is_packed(name)
        ):
            other = self.files.get(other_side(side))
            if (
                side in self.loaded and other and other.is_packed(name)
            ):  # it has no original to take
                return files
            if (side, name) not in self._dequantised:  # as a loader does that has no kernel for it
                rows = tiles(self.shapes[name], _GLIMPSE)[0]
                ours, stored = live.read(name, rows).cpu().float(), files.read(name, rows)
                alike = (
                    ours.shape == stored.shape
                    and (ours - stored).norm() <= SAME_WEIGHT * stored.norm()
                )
                self._dequantised[side, name] = bool(alike)
            return files if self._dequantised[side, name] else live
        return live or files

    def packed(self, side: SideName, name: str) -> CheckpointWeights | LiveWeights | None:
        """The source that holds this side's weight in a quantised layout, if one does."""
        source = self.own(side, name)
        return source if source and source.is_packed(name) else None

    @cached_property
    def requantised(self) -> list[str]:
        return list(filter(self.is_requantised, self.shapes))

    @cached_property
    def changed(self) -> list[str]:
        return list(filter(self.may_be_folded, self.shapes))

    def may_be_folded(self, name: str) -> bool:
        """Whether this is a dense weight, beside quantised ones, that the sides differ in. A
        calibrated method moves factors into those, so they are checked with their block.
        """
        if not self.requantised or block_of(name)[1] is None or name in self.buffers:
            return False
        a, b = self.own("a", name), self.own("b", name)
        return bool(
            a and b and not (a.is_packed(name) or b.is_packed(name) or self._same(a, b, name))
        )

    def is_requantised(self, name: str) -> bool:
        """Whether the sides round a weight to different grids, so that each is its own reference.
        Two copies in one format must hold the same weights.
        """
        a, b = (files and files.grid(name) for files in map(partial(self.packed, name=name), SIDES))
        return (
            a != b and name not in self.apart and bool(self.own("a", name) and self.own("b", name))
        )

    def is_damaged_copy(self, name: str) -> bool:
        """Whether the sides hold a weight in one quantised format, and with other values."""
        a, b = self.packed("a", name), self.packed("b", name)
        return bool(a and b and not self.is_requantised(name) and not self._same(a, b, name))

    def _same(self, x: Weights, y: Weights, name: str) -> bool:
        if (x, y, name) not in self._compared:
            pairs = _differing_tiles(x, y, name, self.shapes[name], self.dtypes)
            self._compared[x, y, name] = x is y or next(pairs, None) is None
        return self._compared[x, y, name]

    def change(self, name: str) -> Change | None:
        """How B's copy of a dense parameter differs from A's, if it does."""
        if name not in self._changes:
            self._changes[name] = self._measure(name)
        return self._changes[name]

    def _measure(self, name: str) -> Change | None:
        a, b = self.own("a", name), self.own("b", name)
        if a is None or b is None or a is b or name in self.buffers or name in self.apart:
            return None
        if a.is_packed(name) or b.is_packed(name) or self._compared.get((a, b, name)):
            return None
        pairs = _differing_tiles(a, b, name, self.shapes[name], self.dtypes)
        first = next(pairs, None)
        self._compared[a, b, name] = first is None
        roundoff = max(unit_roundoff(dtype_name(dtype)) for dtype in self.dtypes)
        return first and measure_change(chain([first], pairs), self.shapes[name], roundoff)

    @cached_property
    def changes(self) -> dict[str, Change]:
        return {name: change for name in self.shapes if (change := self.change(name))}

    @cached_property
    def training(self) -> Training | None:
        """Set if one side is a fine-tune of the other. Each is then judged on its own weights.
        Beside requantised weights, changed dense ones are factors that a quantiser moved.
        """
        return None if self.requantised else training_of(self.changes)

    def changed_side(self, name: str) -> SideName:
        """Of two copies that differ: B's, unless A is a live module and the checkpoint has B's."""
        a, b = self.own("a", name), self.own("b", name)
        stored = self.files.get("a") or self.files.get("b")
        if b and stored and a is self.live.get("a") and stored.has(name):
            return "a" if self._same(stored, b, name) else "b"
        return "b"

    def choose(self, side: SideName, name: str) -> Weights | None:
        """Where the weight that this side is judged on comes from."""
        a, b = self.own("a", name), self.own("b", name)
        if a is None or b is None:
            return a or b
        if name in self.apart or (self.change(name) and self.training):
            return self.own(side, name)
        if name in self.buffers and self._same(a, b, name):  # loading keeps a buffer's precision
            return max(a, b, key=lambda source: source.read(name).element_size())
        if self.is_requantised(name) or self._same(a, b, name) or self.may_be_folded(name):
            return self.own(side, name)  # its own rounding of the weight is no fault
        return b if self.changed_side(name) == "a" else a
