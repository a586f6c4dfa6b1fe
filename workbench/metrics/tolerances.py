"""Every threshold of the analysis, with what justifies it. docs/accuracy.md has the measurements.

`u` is a dtype's unit roundoff: the largest relative error of one rounding.
"""

from __future__ import annotations

from collections import Counter
from weakref import WeakKeyDictionary

import torch

from workbench.trace.reader import Trace

# A module is at fault when its error is past MARGIN times what a sound one gives, or its floor.
MARGIN = 4.0
FLOOR_LEAF = 1.0  # in u: a 16-bit leaf rounds its result, and a norm rounds twice
FLOOR_PACKED = 2.0  # a quantised kernel also rounds each scale and dequantised weight
FLOOR_PARENT = 4.0  # a parent's own work, such as an attention core, is a chain of roundings
FLOOR_FP32 = 16.0  # in float32, the order of a sum matters more than the rounding of its result
FLOOR_FP8_CACHE = 2**-7  # relative: a key on the edge between two fp8 values may go either way
FEW_FEATURES = 16  # a narrower row can cancel to nothing, so it is measured against its neighbours
NEAR_TIE = 8.0  # in u of the largest score: routing between experts this close may go either way

# Mean KL per token, in nats. Sound 16-bit runs stay well under the first, and sound 4-bit copies
# of even a 135M model under the second.
COLLAPSE_KL = 0.15
COLLAPSE_KL_QUANTISED = 2.0
CURED_SHARE = 0.25  # a cure leaves at most this share of the harm, and no collapse

# In nats. Rounding flips a near tie; a token this far below the best came from another computation.
NOT_REPRODUCED = 0.5

UNDERFLOW_LOSS = 0.25  # the median token loses this much below the dtype's smallest numbers

SAME_SKETCH = 2e-5  # relative: float32 sums of equal weights in another order
SKETCH_ROUNDING = 2.0  # in u: a cast moves a weight by 0.4u, and a sketch is good to a factor of 3

# With no replay, only accumulated divergence is known. In u, for 16 bits and then for float32.
PLAIN_MEDIAN = (4.0, 64.0)
PLAIN_WORST = (12.0, 256.0)
JUMP = 64.0  # a leaf that multiplies all the error before it by this much is not rounding
SMALLEST_JUMP = 1e-3
SUSPECT_JUMP = 4.0  # enough to be the first place to look

_TF32 = 2**-11
_COMPUTE_DTYPES: WeakKeyDictionary[Trace, str] = WeakKeyDictionary()


def limits(dtype: str) -> torch.finfo:
    value = getattr(torch, dtype, None)
    is_float = isinstance(value, torch.dtype) and value.is_floating_point
    return torch.finfo(value if is_float else torch.float32)  # type: ignore[arg-type]


def unit_roundoff(dtype: str) -> float:
    return float(limits(dtype).eps) / 2


def compute_dtype(trace: Trace) -> str:
    """What most leaves really returned, which under autocast is not what the weights are."""
    if trace not in _COMPUTE_DTYPES:  # it is asked for once a weight
        counts = Counter(
            records[0].ran_in
            for name, records in trace.sites.items()
            if records[0].is_float and trace.modules[name].leaf
        )
        declared = trace.manifest.effective.get("dtype", "float32")
        _COMPUTE_DTYPES[trace] = counts.most_common(1)[0][0] if counts else declared
    return _COMPUTE_DTYPES[trace]


def roundoff(trace: Trace) -> float:
    tf32 = _TF32 if trace.manifest.effective.get("tf32") == "on" else 0.0
    return max(unit_roundoff(compute_dtype(trace)), unit_roundoff("float32"), tf32)


def is_fine(u: float) -> bool:
    """Whether this is float32's roundoff, as opposed to a 16-bit one."""
    return u < _TF32
