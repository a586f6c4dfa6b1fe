"""How a kernel quantises a linear's inputs before it multiplies them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from workbench.formats.numbers import E4M3, Number

TOKEN, TENSOR = 0, -1


@dataclass(frozen=True)
class InputRounding:
    number: Number
    group: int = TOKEN  # the inputs that share a scale: so many, a token's, or the whole call's
    scale: float | None = None  # a static one, in place of those
    zero: float | None = None  # None: symmetric. A dynamic scale brings its own.
    global_scale: float | None = None  # each group's scale is then an FP8 multiple of this
    wide_scales: bool = False  # that is not rounded to FP8 after all
    power_of_two: bool = False
    outlier: float = 0.0  # a column that reaches this in any row is not rounded
    shards: int = 1  # each rank finds the scales for its own inputs
    by_inverse: bool = False  # it multiplies by the scale's inverse, which settles ties otherwise
    emulated_in: torch.dtype | None = None  # no kernel: torch code that rounds at every step
    wide_quotient: bool = False  # or only as it finds the scale
    scale_dtype: torch.dtype = torch.float32  # that the scale is kept in, once the codes are found

    def __str__(self) -> str:
        each = {TOKEN: "token", TENSOR: "call"}.get(self.group, f"{self.group} inputs")
        how = f"for each {each}" if self.scale is None else "with a static scale"
        return f"inputs rounded to {self.number.name} {how}"

    @property
    def mixes_rows(self) -> bool:
        return self.scale is None and (self.group == TENSOR or bool(self.outlier))

    @property
    def limit(self) -> float | None:
        """The largest input that does not saturate; None if the scales follow any."""
        if self.scale is not None:
            return self.scale * (self.number.high - (self.zero or 0))
        return self.global_scale and self.global_scale * E4M3.high * self.number.high

    def variants(self, shards: int, dtype: torch.dtype) -> Iterator[InputRounding]:
        """As a kernel on that many ranks would do it, and as torch code in the side's dtype."""
        split = self.scale is None and self.group in (TOKEN, TENSOR)
        for by_inverse in (False, True):
            yield replace(self, shards=shards if split else 1, by_inverse=by_inverse)
        for by_inverse in (False, True):
            yield replace(self, emulated_in=dtype, by_inverse=by_inverse)
        yield replace(self, emulated_in=dtype, by_inverse=True, wide_quotient=True)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """`[..., inputs]`, as the kernel has them."""
        rows = x.reshape(-1, x.shape[-1]).float()
        width = self.group if self.group > 0 else rows.shape[1] // self.shards
        padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % width))
        groups = padded.unflatten(1, (-1, width))
        scale, zero = self._scale_and_zero(groups)
        wide = self.wide_quotient or self.global_scale is not None
        narrow = torch.Tensor.float if wide else self._narrow
        quotient = groups * narrow(scale.reciprocal()) if self.by_inverse else groups / scale
        codes = self.number.round(narrow(narrow(quotient) + zero))
        rounded = ((codes - zero) * scale.to(self.scale_dtype)).flatten(1)[:, : rows.shape[1]]
        if self.outlier:
            rounded = torch.where((rows.abs() >= self.outlier).any(0), rows, rounded)
        return rounded.reshape(x.shape).to(x.dtype)

    def _narrow(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.emulated_in or values.dtype).float()

    def _scale_and_zero(self, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Of `[rows, groups, width]`."""
        number = self.number
        if self.scale is not None:
            return groups.new_full((1, 1, 1), self.scale), self.zero or 0.0
        axes = (0, 2) if self.group == TENSOR else (2,)
        counted = groups * (groups.abs() < self.outlier) if self.outlier else groups
        low, high = counted.amin(axes, True).clamp(max=0), counted.amax(axes, True).clamp(min=0)
        if self.zero is not None:
            scale = self._narrow(high - low) / (number.high - number.low)
        else:  # kernels leave the lowest integer unused
            reach = (number.high - number.low) / 2 if self.emulated_in else number.high
            scale = torch.maximum(high, -low) / reach
        scale = self._narrow(scale)
        if self.global_scale is not None and not self.wide_scales:
            scale = E4M3.round(scale / self.global_scale) * self.global_scale
        if self.power_of_two:
            scale = scale.log2().ceil().exp2()
        scale = scale.clamp(min=2**-100)
        if self.zero is None:
            return scale, 0.0
        return scale, number.round(self._narrow(number.low - self._narrow(low / scale)))
