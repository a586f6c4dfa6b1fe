"""The known ways to misread a GPTQ linear. One is named only if it reproduces the output."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from workbench.checkpoint.gptq import Packed
from workbench.diagnosis.explain import Case, Explanation

_SHARD_COUNTS = (2, 4, 8, 3)
_SUM_WIDTHS = (128, 64, 32, 16, 256, 512, 8)


def misreadings(p: Packed) -> Iterator[tuple[str, Packed]]:
    groups, inputs = len(p.scales), len(p.codes)
    in_order = p.groups_in_order.clamp(max=groups - 1)
    act_order = not torch.equal(in_order, p.groups)
    if act_order:
        yield "act-order ignored (g_idx is not applied)", replace(p, groups=in_order)
        order = p.groups.argsort(stable=True)
        yield (
            "act-order ignored on the inputs (weights are sorted by g_idx, and inputs are not)",
            replace(p, codes=p.codes[order], groups=p.groups[order]),
        )
    yield (
        "g_idx left at zero, so that one group's scales serve for all",
        replace(p, groups=0 * p.groups),
    )
    for step in (-1, 1):
        yield (
            f"zero points off by one ({step:+d}), as between GPTQ v1 and v2",
            replace(p, zeros=p.zeros + step),
        )
    yield "zero points dropped", replace(p, zeros=0 * p.zeros)
    middle = torch.full_like(p.zeros, 2 ** (p.scheme.bits - 1))
    yield "zero points dropped, as if the weights were symmetric", replace(p, zeros=middle)
    for step in (-1, 1):
        words = f"scales from the wrong group ({step:+d})"
        yield words, replace(p, scales=p.scales.roll(-step, 0))
        yield words, replace(p, groups=(p.groups + step) % groups)
    yield (
        "scales from the wrong group (the first serves for all)",
        replace(p, scales=p.scales[:1].expand_as(p.scales)),
    )
    for count in _SHARD_COUNTS:
        words = f"scales from the wrong shard (each of {count} ranks reads the first rank's)"
        if groups % count == 0:
            yield words, replace(p, scales=p.scales[: groups // count].repeat(count, 1))
            yield words, replace(p, groups=p.groups % (groups // count))
        if p.scales.shape[1] % count == 0:
            yield words, replace(p, scales=p.scales.chunk(count, 1)[0].repeat(1, count))
        if act_order and inputs % count == 0:
            words = f"act-order groups taken to be whole within each of {count} shards (is_k_full)"
            yield words, replace(p, groups=_as_if_whole(p, count))


def _as_if_whole(p: Packed, shards: int) -> torch.Tensor:
    """Each shard sorts its inputs by group, and each run of `group_size` gets one's scales."""
    size = max(p.scheme.group_size, 1)
    ordered, order = p.groups.view(shards, -1).sort(dim=1, stable=True)
    first = ordered[:, torch.arange(ordered.shape[1]) // size * size]
    return torch.empty_like(first).scatter_(1, order, first).flatten()


def _summed_in(
    dtype: torch.dtype, x: torch.Tensor, weight: torch.Tensor, width: int
) -> torch.Tensor:
    total = torch.zeros(len(x), len(weight), dtype=dtype)
    for part, columns in zip(x.float().split(width, 1), weight.split(width, 1)):
        total += (part @ columns.to(dtype).float().T).to(dtype)
    return total.double()


def misread(case: Case, packed: Packed, outputs: slice) -> Explanation | None:
    """`packed` holds the channels of the linear that `outputs` picks out of the case's."""
    if case.inputs is None or case.inputs.shape[1] != len(packed.codes):
        return None
    x, bias = case.inputs, 0 if case.bias is None else case.bias[outputs]
    case = replace(case, actual=case.actual[:, outputs], expected=case.expected[:, outputs])
    for words, variant in misreadings(packed):
        if case.fits((x.float() @ variant.weight().T).double() + bias):
            return Explanation("quantization", f"Recomputing it with {words} reproduces its output")
    weight = packed.weight()
    for dtype in (torch.float16, torch.bfloat16):
        for width in _SUM_WIDTHS:
            if case.fits(_summed_in(dtype, x, weight, width) + bias):
                return Explanation(
                    "precision", "Recomputing it with sums in 16 bits reproduces its output"
                )
    return None
