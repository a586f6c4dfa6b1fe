"""Each quantised module's own effect: the KL from the dense model with only that module quantised.

To second order, that KL is `d' F d / 2`, with `d` the change in the module's output and `F` the
Fisher information there. A backward pass from random logit directions estimates it for all modules
at once. The leaders are then measured.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from workbench.engines.task import Progress
from workbench.explain.investigation import Investigation
from workbench.metrics import tolerances as t
from workbench.runner.progress import progress_bar
from workbench.search.blend import Batch, Blend
from workbench.search.passages import recorded, within
from workbench.search.quantised import quantised_copy
from workbench.trace.schema import block_of

_MOST_TOKENS = 1024
_DRAWS = 128  # tokens times backward passes
_FEWEST_PASSES, _MOST_PASSES = 2, 6
_LEADERS = 8  # whatever might be among this many is measured,
_MOST_MEASURED = 24  # up to this many modules


@dataclass(frozen=True)
class Effect:
    module: str
    layer: int | None
    kl: float
    basis: str  # "measured", "estimated", or "not called" where the module never ran as itself
    extra_bytes: int


def sensitivity(case: Investigation, measure: int | None = None) -> tuple[list[Effect], int]:
    """The costliest first, and how many tokens they are the mean of."""
    quantised = quantised_copy(case)
    blend = Blend(quantised, case.device)
    batches = blend.batches(within(recorded(case.seen.traces[quantised.side]), _MOST_TOKENS))
    with progress_bar("Sensitivity") as progress:
        estimates, hopes = _estimates(blend, batches, progress)
        measured = _leaders(blend, batches, hopes, measure, progress)
    kl = estimates | measured
    effects = [
        Effect(
            name,
            block_of(name)[1],
            kl.get(name, torch.nan),
            "measured" if name in measured else "estimated" if name in kl else "not called",
            quantised.extra_bytes([name]),
        )
        for name in sorted(quantised.modules, key=lambda name: -kl.get(name, -1))
    ]
    return effects, sum(batch.tokens for batch in batches)


def _estimates(
    blend: Blend, batches: Sequence[Batch], progress: Progress
) -> tuple[dict[str, float], dict[str, float]]:
    """Each module's estimated KL, and the most that it may turn out to be.

    The estimate takes the errors at different positions to be independent, which makes it steady.
    Squaring their sum instead is noisy, but catches errors that all push one way.
    """
    tokens, generator = sum(batch.tokens for batch in batches), torch.Generator().manual_seed(0)
    passes = min(_MOST_PASSES, max(_FEWEST_PASSES, round(_DRAWS / tokens)))

    def directions(truth: torch.Tensor, _: torch.Tensor) -> Iterator[torch.Tensor]:
        for _pass in range(passes):
            signs = 2.0 * torch.randint(2, truth.shape, generator=generator, dtype=torch.int8) - 1
            yield signs.to(truth.device) * (truth / 2).exp()

    sums: dict[str, torch.Tensor] = {}
    for done, batch in enumerate(batches):
        progress("estimating", done, len(batches))
        for slopes in blend.slopes(batch, {}, directions):
            for name, slope in slopes.items():
                both = torch.stack([slope.square().sum(), slope.sum().square()])
                sums[name] = sums.get(name, 0) + both / (2 * passes * tokens)
    sums = {name: both.nan_to_num(torch.inf, torch.inf) for name, both in sums.items()}
    return (
        {name: float(apart) for name, (apart, _) in sums.items()},
        {n: float(max(t.ESTIMATE_MARGIN * apart, joint)) for n, (apart, joint) in sums.items()},
    )


def _leaders(
    blend: Blend,
    batches: Sequence[Batch],
    hopes: dict[str, float],
    measure: int | None,
    progress: Progress,
) -> dict[str, float]:
    waiting = sorted(hopes, key=lambda name: -hopes[name])
    everything = measure is not None or len(waiting) <= _MOST_MEASURED
    waiting = waiting[: _MOST_MEASURED if measure is None else measure]
    measured: dict[str, float] = {}
    for start in range(0, len(waiting), _LEADERS):
        progress("measuring", start, len(waiting))
        bar = sorted(measured.values())[-_LEADERS] if measured and not everything else 0
        names = [name for name in waiting[start : start + _LEADERS] if hopes[name] >= bar]
        measured |= dict(zip(names, blend.kl(batches, [{name} for name in names])))
    return measured
