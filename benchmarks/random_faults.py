"""A random fault at a random module of a random tiny family, from one seed. All are planted."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import workbench as wb
from benchmarks.models import TINY, base, prompts, variant
from benchmarks.parts import change_output
from workbench.metrics.align import Alignment
from workbench.metrics.divergence import diverge
from workbench.metrics.dtypes import unit_roundoff
from workbench.trace.schema import ROOT

# Logits have moved by more than rounding once they are this many times as far from the float32
# model's as a healthy copy's are.
PAST_ROUNDING = 3.0


def _noise(y: Any) -> Any:
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)


def _last(y: Any, axis: int) -> Any:
    return (torch.arange(y.shape[axis]) == y.shape[axis] - 1).view(-1, *[1] * (-1 - axis))


CHANGES: dict[str, Callable[[Any, float], Any]] = {
    "scaled": lambda y, size: y * (1 + size),
    "noise": lambda y, size: y + size * y.abs().mean() * _noise(y),
    "offset": lambda y, size: y + size * y.abs().mean(),
    "leaks into the next channel": lambda y, size: y + size * y.roll(1, -1),
    "one channel": lambda y, size: y * (1 + 8 * size * _last(y, -1)).to(y.dtype),
    "one token": lambda y, size: y * (1 + size * _last(y, -2)).to(y.dtype),
    "decode only": lambda y, size: y * (1 + size) if y.shape[-2] <= 2 else y,
    "in place": lambda y, size: (y.data.mul_(1 + size), y)[1],
}


@dataclass(frozen=True)
class Outcome:
    fault: str
    moved: float  # the logits, in units of a healthy copy's rounding
    verdict: wb.Verdict

    @property
    def wrongly_agrees(self) -> bool:
        return self.verdict.status == "agree" and self.moved > PAST_ROUNDING


def _logit_error(a: wb.Trace, b: wb.Trace) -> float:
    divergence = diverge(Alignment(a, b), a.sites[ROOT], b.sites[ROOT], logits=True)
    assert divergence is not None
    return divergence.worst


def try_seed(seed: int) -> Outcome:
    chance = random.Random(seed)
    family, dtype = chance.choice(list(TINY)), chance.choice(["float32", "float16", "bfloat16"])
    a = wb.capture(base(family), prompts=prompts(family, seed), new_tokens=2)
    broken = variant(family, dtype, "eager")
    healthy = wb.capture(broken, follow=a)
    outputs = {name: records[0] for name, records in a.sites.items()}
    names = [n for n, r in outputs.items() if r.is_float and ("." in n or n == "lm_head")]
    module, how = chance.choice(names), chance.choice(list(CHANGES))
    size = max(unit_roundoff(dtype), 1e-6) ** chance.random()

    def change(y: Any) -> Any:
        return CHANGES[how](y, size) if torch.is_tensor(y) else y

    change_output(broken.get_submodule(module), change)
    fault = f"{family}, {dtype}, {module}: {how}, by {size:.2g}"
    broken.workbench_labels = [f"planted fault: {fault}"]
    result = wb.compare(base(family), broken, prompts=prompts(family, seed), new_tokens=2)
    rounding = max(_logit_error(a, healthy), 4 * unit_roundoff("float32"))
    return Outcome(fault, _logit_error(a, result.trace_b) / rounding, result.verdict)
