"""Readings of quantised weights that a module may take in some steps, beside the fitted ones.

A kernel can choose by the size of its batch. And a quantised weight whose inputs were not recorded
cannot be fitted at all: experts that route by themselves, or MLA's up-projection, which attention
absorbs and then applies with no rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from workbench.checkpoint.experts import is_experts
from workbench.formats.interface import AS_STORED, Reading
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import SideName
from workbench.reference.model import Reference
from workbench.reference.readings import Choice, Fit
from workbench.trace.schema import is_within


@dataclass(frozen=True)
class Others:
    choices: Sequence[Choice]
    hidden: frozenset[str] = frozenset()  # the modules inside that some step does not show


def other_readings(reference: Reference, side: SideName, module: str) -> Others:
    fit = reference.fits(side).get(module)
    return (
        Others(fit.others or _by_batch(fit)) if fit else _of_hidden_weights(reference, side, module)
    )


def _by_batch(fit: Fit) -> list[Choice]:
    """Block FP8 has scales that are powers of two from 32 rows on, and any float below that."""
    way = fit.reading.inputs
    if way is None or way.group <= 0 or way.scale is not None or way.global_scale is not None:
        return []
    inverses = (False, True) if way.power_of_two else (False,)
    plain = replace(way, power_of_two=not way.power_of_two, emulated_in=None, wide_quotient=False)
    ways = (replace(plain, by_inverse=inverse) for inverse in inverses)
    return [{key: replace(r, inputs=one) for key, r in fit.readings.items()} for one in ways]


def _of_hidden_weights(reference: Reference, side: SideName, module: str) -> Others:
    """The first choice is as stored, and the second the declared one."""
    trace, each = reference.traces[side], dict[str, list[Reading]]()
    dtype, steps = getattr(torch, compute_dtype(trace)), len(trace.manifest.steps)
    for key, _ in reference.skeleton.get_submodule(module).named_parameters(module):
        holder, source = key.rpartition(".")[0], reference.sources.packed(side, key)
        is_own = not any(
            is_within(holder, name) and name not in (holder, module) and is_within(name, module)
            for name in trace.judged
        )
        is_unseen = len({record.step for record in trace.sites.get(holder, ())}) < steps
        if source and is_own and (is_unseen or is_experts(module)):  # whose fit has failed
            each[key] = [AS_STORED, *(_as_a_kernel(r, dtype) for r in source.readings(key, [key]))]
    choices = [dict(zip(each, readings)) for readings in zip(*each.values())]
    hidden = frozenset(key.rpartition(".")[0] for key in each) - {module}
    return Others(choices, hidden) if len(choices) > 1 else Others([])


def _as_a_kernel(reading: Reading, dtype: torch.dtype) -> Reading:
    return replace(reading, inputs=reading.inputs and next(reading.inputs.variants(1, dtype)))
