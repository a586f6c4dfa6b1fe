"""AWQ and SmoothQuant move a factor for each channel between a linear and what feeds it.

Such a copy is no rounding of the original, weight by weight. It is a rounding of the original's
counterpart: the same dense weights, with those factors. So the factors are fitted, and the
counterpart is run to prove that they cancel.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import LazyModel, is_linear, is_tokenwise
from workbench.checkpoint.weights import Weights
from workbench.crosschecks.end_to_end import blocks_of, sample
from workbench.engines.generation import Generator
from workbench.formats.interface import ALL
from workbench.metrics import tolerances as t
from workbench.metrics.divergence import relative_error
from workbench.metrics.dtypes import unit_roundoff
from workbench.metrics.findings import SideName, at_module, other_side
from workbench.metrics.weights import holder
from workbench.recorder.modules import hookable
from workbench.recorder.slots import map_tensors
from workbench.reference.model import Reference
from workbench.reference.rounded import Factors, fitted_factors
from workbench.reference.sources import Sources
from workbench.trace.images import recorded_images
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, block_of, enclosing, is_within

_ROWS_FOR_AN_EXPERT = 4
_NORM_ROUNDING = t.TWO_ROUNDINGS * unit_roundoff("bfloat16")  # folded norms are stored in 16 bits
Outputs = dict[str, torch.Tensor]  # [groups, tokens, features]: one group, or one for each expert


@dataclass(frozen=True)
class DenseCounterpart:
    """A quantised side's weights before they were rounded."""

    sources: Sources
    side: SideName
    folded: Mapping[str, Factors] = field(default_factory=dict)
    own_dense: bool = True  # False: with the original's norms, so that no factor is undone

    def _source(self, name: str) -> Weights | None:
        original = self.sources.is_requantised(name) or not self.own_dense
        return self.sources.choose(other_side(self.side) if original else self.side, name)

    def has(self, name: str) -> bool:
        return self._source(name) is not None

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        source = self._source(name)
        assert source is not None
        weight = source.read(name, rows)
        return self.folded[name].applied(weight, rows) if name in self.folded else weight


def _parent(weight: str) -> str:
    return weight.rsplit(".", 2)[0]


def dense_counterpart(reference: Reference, side: SideName) -> DenseCounterpart:
    """There are factors only if dense weights differ too, or beside one that is no rounding."""
    sources = reference.sources
    if side not in reference.factors:
        names = [name for name in sources.requantised if block_of(name)[1] is not None]
        if not sources.changed:
            parents = {_parent(name) for name in names if reference.misfit(side, name)}
            names = [name for name in names if _parent(name) in parents]
        reference.factors[side] = {name: fitted_factors(sources, side, name) for name in names}
    return DenseCounterpart(sources, side, reference.factors[side])


@dataclass(frozen=True)
class Uncancelled:
    module: str  # the one to blame, as nearly as can be told
    span: str  # whose output shows it
    error: float  # the median token's there
    dense: str | None = None  # the changed dense weight, if it alone is the cause


def uncancelled(reference: Reference, counterpart: DenseCounterpart) -> list[Uncancelled]:
    """Each block, and each part of one, runs on the original's inputs."""
    side, sources = counterpart.side, reference.sources
    blocks = [name for name in blocks_of(reference.traces[side]) if name != ROOT]
    modules = hookable(reference.skeleton)
    spans = [n for n, m in modules.items() if n.rpartition(".")[0] in blocks and m._modules]
    spans += [n for n, m in modules.items() if is_tokenwise(m) and not is_linear(m)]

    def run(weights: Weights | None, truth: Outputs | None = None) -> Outputs:
        lazy = reference.model(side, torch.float32, weights=weights, exact=True)
        return _outputs(lazy, blocks, spans, reference.traces[side], truth)

    truth = run(reference.weights_on(other_side(side), reference.device))

    def errors(weights: Weights | None) -> Outputs:
        found = run(weights, truth)
        each = (
            (n, relative_error(found[n].flatten(0, 1), x.flatten(0, 1))) for n, x in truth.items()
        )
        return {n: e.view(len(truth[n]), -1).median(1).values for n, e in each}

    # The control has only one half of each fold.
    firsts = {
        _parent(n): n
        for n in reversed(list(counterpart.folded))
        if not sources.changed and reference.misfit(side, n)
    }
    half = (
        counterpart.folded
        if sources.changed
        else {n: counterpart.folded[n] for n in firsts.values()}
    )
    own, rounded = errors(counterpart), errors(None)
    control = errors(replace(counterpart, folded=half, own_dense=False))
    allowed = {n: (t.FOLD_LEFT_OVER * rounded[n]).clamp(min=_NORM_ROUNDING) for n in own}
    halved = {enclosing(name, own) for name in firsts.values()}
    found: list[Uncancelled] = []
    for span in own:
        error, helps = float(own[span].max()), t.FOLD_HELPS * control[span] + t.SAME_SKETCH
        near = [name for name in sources.changed if block_of(name) == block_of(span)]
        rounding = (rounded[span].square() - own[span].square()).clamp(min=0).sqrt()
        is_fair = control[span] <= (t.FOLD_LEFT_OVER * rounding).clamp(min=_NORM_ROUNDING)
        if near and bool(((own[span] > helps) & is_fair).all()):
            dense = _last_before(reference.traces[side], near, span)
            found.append(Uncancelled(dense.rpartition(".")[0], span, error, dense))
        elif span in halved and not bool((control[span] > allowed[span]).any()):
            found.append(Uncancelled(span, span, error))  # nothing cancels: it is merely small
        elif not bool((own[span] <= allowed[span]).all()):
            culprit, is_first = span, bool(sources.changed) and not found
            inside = [name for name in counterpart.folded if is_first and is_within(name, span)]
            for name in inside:  # a common factor in one weight is a wrong scale, and no fold
                centred = replace(
                    counterpart,
                    folded={**counterpart.folded, name: counterpart.folded[name].centred()},
                )
                if bool((errors(centred)[span] <= allowed[span]).all()):
                    culprit = name.rpartition(".")[0]
                    break
            found.append(Uncancelled(culprit, span, error))
    return found


def unfolded_biases(counterpart: DenseCounterpart) -> list[str]:
    """A linear's bias takes the factors of its rows. These biases have not."""
    found, sources = [], counterpart.sources
    for name in (name for name in sources.shapes if sources.changed and name.endswith(".bias")):
        weight = f"{name.removesuffix('bias')}weight"
        factors, packed = counterpart.folded.get(weight), sources.packed(counterpart.side, weight)
        if factors and packed:
            rows = factors.columns if weight in packed.transposed else factors.rows
            own, original = (
                x.read(name).cpu().float()
                for x in (counterpart, replace(counterpart, own_dense=False))
            )
            cosine = torch.cosine_similarity(own, original * rows.flatten(), 0)
            if cosine < t.FOLDED_BIAS and (own.any() or original.any()):
                found.append(name)
    return found


def _last_before(trace: Trace, weights: list[str], span: str) -> str:
    """The weight whose module ran last before the span ended."""

    def order(name: str) -> int:
        return at_module(trace, "b", holder(trace, name) or ROOT, "weights", "").order

    earlier = [name for name in weights if order(name) <= order(f"{span}.weight")]
    return max(earlier or weights, key=order)


def _outputs(
    lazy: LazyModel,
    blocks: list[str],
    spans: list[str],
    trace: Trace,
    truth: Outputs | None,
) -> Outputs:
    """What each adds, in the order of their ends. With `truth`, each then goes on from that."""
    found: Outputs = {}

    def leave(name: str, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        given = next(x for x in (*args, *kwargs.values()) if torch.is_tensor(x))
        if is_tokenwise(module):
            found[name] = _each_expert(module, given).cpu()
            return None

        def swap(slot: str, tensor: torch.Tensor) -> torch.Tensor:
            if slot != PRIMARY:
                return tensor
            added = tensor - given if name in blocks else tensor
            found[name] = added.reshape(1, -1, added.shape[-1]).cpu()
            wanted = added if truth is None else truth[name].to(added).view(added.shape)
            return tensor + (wanted - added)

        return map_tensors(output, swap)

    for name in (*blocks, *spans):
        module = lazy.model.get_submodule(name)
        module.register_forward_hook(partial(leave, name), with_kwargs=True, prepend=True)
    with plain_arithmetic(lazy.device):
        Generator(lazy.model, images=recorded_images(trace)).uncached(sample(trace), 1, [[0]])
    return found


def _each_expert(module: Any, given: torch.Tensor) -> torch.Tensor:
    """A short prompt reaches only some of them, so each is given a few rows."""
    count = next(len(weight) for weight in module.parameters() if weight.ndim == 3)
    rows = given.flatten(0, -2)[-_ROWS_FOR_AN_EXPERT:]
    chosen = torch.arange(count, device=rows.device).repeat_interleave(len(rows))[:, None]
    outputs = module.forward(
        rows.repeat(count, 1), chosen, torch.ones_like(chosen, dtype=rows.dtype)
    )
    return outputs.unflatten(0, (count, -1))
