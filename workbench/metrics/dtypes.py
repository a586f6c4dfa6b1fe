"""What a dtype can hold, and which one a trace really computed in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

from workbench.metrics import tolerances as t
from workbench.trace.reader import Trace
from workbench.trace.schema import OPERANDS, SUMS, Record, without_adapters

_TF32 = 2**-11  # its unit roundoff
_COMPUTE_DTYPES: WeakKeyDictionary[Trace, str] = WeakKeyDictionary()


def limits(dtype: str) -> torch.finfo:
    value = getattr(torch, dtype, None)
    is_float = isinstance(value, torch.dtype) and value.is_floating_point
    return torch.finfo(value if is_float else torch.float32)  # type: ignore[arg-type]


def unit_roundoff(dtype: str) -> float:
    return float(limits(dtype).eps) / 2


def narrowest_dtype(tensors: Iterable[torch.Tensor]) -> str:
    """The dtype that these values have passed through, whatever they are kept in now."""
    fitting = ["bfloat16", "float16"]
    for tensor in (tensor.float() for tensor in tensors):
        rounded = {name: tensor.to(getattr(torch, name)).float() for name in fitting}
        # A bfloat16 value that was then loaded in float16 has lost its smallest digits.
        fitting = [
            n
            for n in fitting
            if torch.allclose(rounded[n], tensor, 0, 2**-24 * (n == "bfloat16"), True)
        ]
    return next(iter(fitting), "float32")


def _commonest(records: Iterable[Record]) -> str | None:
    return next((dtype for dtype, _ in Counter(r.ran_in for r in records).most_common(1)), None)


def compute_dtype(trace: Trace) -> str:
    """What most leaves really returned, which need not be what the weights are. Under autocast the
    norms and routers may be the majority, and the linears are what counts.
    """
    if trace not in _COMPUTE_DTYPES:  # it is asked for once a weight
        effective, weights = trace.manifest.effective, trace.manifest.weights
        leaves = (name for name in without_adapters(trace.sites) if trace.modules[name].leaf)
        firsts = [record for name in leaves if (record := trace.sites[name][0]).is_float]
        own = ((record, weights.get(f"{record.module}.weight")) for record in firsts)
        linears = [record for record, weight in own if weight and len(weight.shape) == 2]
        declared, autocast = effective.get("dtype", "float32"), effective.get("autocast")
        if autocast and _commonest(linears) == autocast:
            _COMPUTE_DTYPES[trace] = max(autocast, declared, key=unit_roundoff)
        else:
            _COMPUTE_DTYPES[trace] = _commonest(firsts) or declared
    return _COMPUTE_DTYPES[trace]


def operand_roundoff(trace: Trace) -> float:
    """Of a float32 run whose products take narrower operands. Zero for any other."""
    effective = trace.manifest.effective
    if OPERANDS in effective:
        return unit_roundoff(effective[OPERANDS])
    return _TF32 if effective.get("tf32") == "on" else 0.0


def sum_error(trace: Trace, terms: int) -> float:
    """The relative error of a product's sum over so many terms, where that is kept in 16 bits."""
    dtype = trace.manifest.effective.get(SUMS)
    return t.NARROW_SUM * unit_roundoff(dtype) * math.sqrt(terms) if dtype else 0.0


def roundoff(trace: Trace) -> float:
    kernels = trace.manifest.effective.get("kernel", "")
    own = (dtype for dtype in ("float16", "bfloat16") if f"(in {dtype})" in kernels)
    return max(
        operand_roundoff(trace), *map(unit_roundoff, (compute_dtype(trace), "float32", *own))
    )


def is_fine(u: float) -> bool:
    """Whether this is float32's roundoff, as opposed to a 16-bit one."""
    return u < _TF32
