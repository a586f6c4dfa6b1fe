"""Scales that no quantiser writes."""

from __future__ import annotations

import torch

from workbench.base.text import count
from workbench.check.report import Problems
from workbench.formats.interface import Tensors

_E8M0_NAN = 255
# A quantiser that chooses signs makes about half of them negative.
_CHOSEN_SIGNS = (0.1, 0.9)


def check_scales(tensors: Tensors, key: str, may_be_signed: bool = False) -> Problems:
    scales = tensors.read(key)
    if scales.dtype == torch.uint8:  # powers of two
        nonfinite, zero, negative = int((scales == _E8M0_NAN).sum()), 0, 0
    else:
        scales = scales.float()
        nonfinite, zero, negative = (
            int(flags.sum()) for flags in (~scales.isfinite(), scales == 0, scales < 0)
        )
    total = scales.numel()
    if nonfinite:
        yield "error", f"{key} holds {count(nonfinite, 'non-finite value')} (NaN or inf)."
    if zero and zero == total:
        yield "error", f"{key} is {'all zeros' if total > 1 else 'zero'}."
    elif zero:
        message = f"{key} holds {count(zero, 'zero')}, so the weights that it scales are lost."
        yield "warning", f"{message} That is right only if they were next to nothing."
    message = f"{key} holds {count(negative, 'negative scale')}"
    if negative and not (may_be_signed and total > 1):
        yield "error", f"{message}, which no quantiser of this format writes."
    elif negative and not _CHOSEN_SIGNS[0] < negative / total < _CHOSEN_SIGNS[1]:
        yield "warning", f"{message} among {total:,}. Unless that was meant, weights change sign."
