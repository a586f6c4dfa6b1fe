"""The number types that weights, inputs and caches are quantised to, and how they are packed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
CACHED = 2**18  # elements


@dataclass(frozen=True)
class Number:
    name: str
    low: float
    high: float
    mantissa: int | None = None  # its bits; None for integers
    least_exponent: int = 0

    def step(self, values: torch.Tensor) -> torch.Tensor:
        """The distance to the next number up in size."""
        if self.mantissa is None:
            return torch.ones_like(values)
        exponent = values.abs().log2().floor().clamp(min=self.least_exponent)
        return (exponent - self.mantissa).exp2()

    def round(self, values: torch.Tensor) -> torch.Tensor:
        """To the nearest, ties to even, and saturating."""
        values = values.clamp(self.low, self.high)
        step = self.step(values)
        return (values / step).round() * step


def integers(bits: int) -> Number:
    return Number(f"int{bits}", -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


E4M3 = Number("FP8", -448, 448, 3, -6)
E5M2 = Number("FP8 e5m2", -57344, 57344, 2, -14)
E2M1 = Number("FP4", -6, 6, 1, 0)


def by_rows(
    like: torch.Tensor, values: Callable[[slice], torch.Tensor], unit: int = 1
) -> torch.Tensor:
    """A float32 matrix of that shape, from its rows in multiples of `unit`. A CPU takes a few at a
    time, so that nothing but the result leaves its cache, or needs new pages.
    """
    size = max(1, CACHED // like.shape[1] // unit) * unit
    if not like.is_cpu or size >= len(like):
        return values(slice(0, len(like)))
    result = like.new_empty(like.shape, dtype=torch.float32)
    for start in range(0, len(like), size):
        result[start : start + size] = values(slice(start, start + size))
    return result


def as_floats(codes: torch.Tensor) -> torch.Tensor:
    """A CPU looks an 8-bit float up five times as fast as it converts one."""
    if codes.is_cpu and codes.is_floating_point() and codes.element_size() == 1:
        return looked_up(codes.view(torch.uint8), _every_value(codes.dtype))
    return codes.float()


@cache
def _every_value(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """`[..., words]` to `[..., values]`, unsigned, the lowest bits first."""
    shifts = range(0, 8 * words.element_size(), bits)
    values = [((words >> shift) & (2**bits - 1)).to(torch.uint8) for shift in shifts]
    return torch.stack(values, -1).flatten(-2)


def looked_up(codes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.to(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def from_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Two to a byte, the first in the low half; the highest bit of each is its sign."""
    return looked_up(fields(packed, 4), torch.tensor([*_E2M1, *(-value for value in _E2M1)]))


def as_scales(stored: torch.Tensor) -> torch.Tensor:
    """In float32. A plain byte is a power of two."""
    return (stored.float() - _E8M0_BIAS).exp2() if stored.dtype == torch.uint8 else stored.float()
