"""Which side of a comparison is a quantised copy of the other, and in which modules."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from workbench.base.errors import UsageError
from workbench.config.images import image_parts
from workbench.crosschecks.folds import DenseCounterpart, dense_counterpart
from workbench.explain.investigation import Investigation
from workbench.metrics.findings import SIDES, SideName, other_side
from workbench.metrics.question import quantisation
from workbench.reference.model import Reference

_DENSE_BYTES = 2  # quantisers store what they leave alone in 16 bits


@dataclass(frozen=True)
class Quantised:
    reference: Reference
    side: SideName
    modules: Mapping[str, tuple[str, ...]]  # each with its quantised weights, in the model's order

    @cached_property
    def dense(self) -> DenseCounterpart:
        """The original's weights, with any factors that the quantiser folded into them."""
        return dense_counterpart(self.reference, self.side)

    def extra_bytes(self, modules: Iterable[str]) -> int:
        """What the checkpoint grows by, if these are left dense."""
        shapes = self.reference.sources.shapes
        names = [name for module in modules for name in self.modules[module]]
        return sum(_DENSE_BYTES * math.prod(shapes[n]) - self._stored_bytes(n) for n in names)

    @cached_property
    def stored_bytes(self) -> int:
        """Of all the quantised modules."""
        return sum(self._stored_bytes(name) for names in self.modules.values() for name in names)

    def _stored_bytes(self, name: str) -> int:
        source = self.reference.sources.packed(self.side, name)
        assert source is not None
        return source.stored_bytes(name)


def quantised_copy(case: Investigation) -> Quantised:
    """Raises a `UsageError` that says why, if this is no dense model beside its quantised copy."""
    reference, traces = case.reference, case.seen.traces
    if case.seen.a.failed or case.seen.b.failed:
        raise UsageError("A side failed. Get both sides to run first.")
    if not case.seen.b.generates:
        raise UsageError("This measures the KL of next tokens, and the model generates none.")
    if any(image_parts(sequence.prompt) for sequence in case.seen.b.manifest.sequences):
        raise UsageError("This runs on text alone, and a prompt has an image. Leave that one out.")
    if reference is None and any(map(quantisation, traces.values())):
        raise UsageError(
            "This needs the weights of both sides, and there was no replay. "
            "`result.checks` says why."
        )
    sources = reference.sources if reference else None
    packed = {
        side: [name for name in sources.shapes if sources.packed(side, name)] if sources else []
        for side in SIDES
    }
    if reference is None or not any(packed.values()):
        raise UsageError(
            "Neither side has quantised weights. Compare a dense model with its quantised copy."
        )
    copy: SideName = "b" if packed["b"] else "a"
    if packed[other_side(copy)] or not all(map(reference.sources.is_requantised, packed[copy])):
        raise UsageError(
            "Neither side has the dense original of the quantised weights. Compare the quantised "
            "model with the one that it was made from: wb.compare('model=DENSE', 'model=COPY')."
        )
    modules: dict[str, tuple[str, ...]] = {}
    for name in packed[copy]:
        module = name.rpartition(".")[0]
        modules[module] = (*modules.get(module, ()), name)
    return Quantised(reference, copy, modules)
