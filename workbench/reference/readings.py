"""Which valid reading of a quantised weight each kernel takes. The trace shows it.

Whether a kernel quantises its inputs, and how, depends on the GPU. So each way is tried on a few
recorded rows and outputs, and the nearest becomes part of the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import torch
from torch import nn

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.experts import holding, takes_routes, with_readings
from workbench.checkpoint.lazy import LazyModel, is_linear
from workbench.checkpoint.weights import CheckpointWeights, LiveWeights, Weights
from workbench.formats.interface import AS_STORED, Reading
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, row_count
from workbench.metrics.divergence import relative_error
from workbench.metrics.dtypes import compute_dtype
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, Record

_OUTPUTS, _MOST_ROWS, _ENOUGH_ROWS = 128, 64, 16
_MOST_EXPERTS = 32  # each is read once more for this
Source = CheckpointWeights | LiveWeights
Choice = dict[str, Reading]  # for each quantised weight of a module


@dataclass(frozen=True)
class Fit:
    readings: Choice
    noise: tuple[float, float]  # what the declared rounding does to the median and the worst token
    biased: bool  # what is left lies along the output, as when a scale is wrong
    clear: bool = False  # the reading leaves far less than that noise
    clipped: float = 0.0  # the median token's error from the limit of a static scale alone
    reach: float = 0.0  # the largest input
    others: Sequence[Choice] = ()  # that batches of other sizes may take

    @property
    def reading(self) -> Reading:
        return next(iter(self.readings.values()))

    @property
    def mixes_rows(self) -> bool:
        return bool(self.reading.inputs and self.reading.inputs.mixes_rows)


def fused_parts(trace: Trace) -> dict[str, list[str]]:
    """For each module, all those that the engine runs as one with it."""
    by_engine: dict[str, list[str]] = {}
    for name, module in trace.modules.items():
        by_engine.setdefault(module.engine_name, []).append(name)
    return {name: by_engine[module.engine_name] for name, module in trace.modules.items()}


def fit_readings(
    trace: Trace,
    packed: Callable[[str], Source | None],
    skeleton: nn.Module,
    exact_model: Callable[[], LazyModel],
    on_host: Weights,
) -> dict[str, Fit]:
    """A linear's few rows come from `on_host`: to a device, its whole layer would be read."""
    fits, fused, lazy = {}, fused_parts(trace), cache(exact_model)
    settled: dict[object, tuple[int, Fit]] = {}  # to try experts means to read them again
    for name, module in skeleton.named_modules():
        weights = [f"{name}.{own}" for own, _ in module.named_parameters(recurse=False)]
        sources = {
            key: source for key in weights if name in trace.sites and (source := packed(key))
        }
        each = [[AS_STORED, *source.readings(key, [key])] for key, source in sources.items()]
        by_batch = any(reading.by_batch for own in each for reading in own)
        calls = _calls(trace, name, by_batch) if sources else []
        beside = [f"{part}.weight" for part in fused.get(name, ())]
        choices = _choices(trace, sources, beside, calls[0][0]) if calls else []
        if len(choices) < 2:
            continue
        kind = tuple(str(reading) for choice in choices for reading in choice.values())
        if is_linear(module):
            fits[name] = _of_a_linear(trace, lazy(), on_host, name, calls, choices)
        elif kind in settled:
            fits[name] = replace(settled[kind][1], readings=choices[settled[kind][0]])
        elif found := _of_experts(trace, lazy(), name, calls[0], choices):
            fits[name] = found
            if found.clear:
                settled[kind] = (choices.index(fits[name].readings), fits[name])
        if by_batch and name in fits:
            others = (dict(zip(sources, own)) for own in dict.fromkeys(zip(*each)))
            fits[name] = replace(fits[name], others=[c for c in others if c != fits[name].readings])
    return fits


def declared_readings(
    trace: Trace, packed: Callable[[str], Source | None], skeleton: nn.Module
) -> Choice:
    """Where no inputs were recorded to fit them to: the first way that rounds each weight's."""
    found, dtype = {}, getattr(torch, compute_dtype(trace))
    for key, _ in skeleton.named_parameters():
        source = packed(key)
        for reading in source.readings(key, [key]) if source else ():
            if reading.inputs and key not in found:
                found[key] = replace(reading, inputs=next(iter(reading.inputs.variants(1, dtype))))
    return found


def _calls(trace: Trace, name: str, narrowest: bool) -> list[tuple[Record, Record]]:
    """The first input and the output of a module's first calls, until they have enough rows. A
    kernel that chooses by the size of its batch rounds most in the `narrowest` steps.
    """
    calls, rows, steps = [], 0, trace.manifest.steps
    sizes = [len(step.streams["decoder"].token) for step in steps]
    least = min(sizes, default=0)
    for step in (step for step, size in zip(steps, sizes) if size == least or not narrowest):
        given, made = (trace.on_rank((step.index, name, 0, io, PRIMARY), 0) for io in ("in", "out"))
        tokens = made and trace.rows(made)
        if given and made and (tokens or made.on_patches) and given.form == "values":
            calls.append((given, made))
            rows += tokens.padding.count(False) if tokens else row_count(made)
        if rows >= _ENOUGH_ROWS:
            break
    return calls


def _choices(
    trace: Trace, sources: dict[str, Source], fused: list[str], given: Record
) -> list[Choice]:
    shards, dtype = given.shard.count if given.shard else 1, getattr(torch, compute_dtype(trace))

    def variants(readings: list[Reading]) -> Iterator[Reading]:
        yield AS_STORED
        for reading in readings:
            ways = reading.inputs.variants(shards, dtype) if reading.inputs else [None]
            yield from (replace(reading, inputs=way) for way in ways)

    each = (variants(source.readings(key, fused)) for key, source in sources.items())
    return [dict(zip(sources, readings)) for readings in dict.fromkeys(zip(*each))]


def _usable(trace: Trace, record: Record, *values: torch.Tensor) -> torch.Tensor:
    """Evenly spaced rows that are real and finite."""
    tokens = trace.rows(record)
    good = ~torch.tensor(tokens.padding if tokens else [False] * row_count(record))
    for rows in values:
        good &= rows.float().sum(1).isfinite()
    places = good.nonzero()[:, 0]
    return places[:: -(-len(places) // _MOST_ROWS) or 1]


def _nearest(choices: list[Choice], outputs: list[torch.Tensor], actual: torch.Tensor) -> Fit:
    """The second choice is the declared one."""
    if not len(actual):
        return Fit(choices[0], (0.0, 0.0), False)
    errors = [relative_error(actual, output).nan_to_num() for output in outputs]
    best = min(range(len(errors)), key=lambda n: float(errors[n].mean()))
    noise = relative_error(outputs[1], outputs[0]).nan_to_num()
    along = torch.cosine_similarity(actual - outputs[best], outputs[best], dim=1).median().abs()
    clear = bool(errors[best].median() <= noise.median() / t.MARGIN)
    sizes = (float(noise.median()), float(noise.max()))
    return Fit(choices[best], sizes, bool(along > t.BIASED), clear)


def _of_a_linear(
    trace: Trace,
    lazy: LazyModel,
    on_host: Weights,
    name: str,
    calls: list[tuple[Record, Record]],
    choices: list[Choice],
) -> Fit:
    key, some, module = f"{name}.weight", slice(0, _OUTPUTS), lazy.model.get_submodule(name)
    straight = isinstance(module, nn.Linear)
    weight = on_host.read(key, some) if straight else on_host.read(key).T[some]
    weight = weight.cpu().float()
    bias = 0 if module.bias is None else module.bias[some].cpu()  # type: ignore[index]
    inputs, actual = [], []
    for given, made in calls:
        x, y = (as_rows(trace.whole(record), record) for record in (given, made))
        rows = _usable(trace, made, x, y)
        # Two more rows stand for the rest of the call, where its rows share a scale.
        bounds = torch.stack(torch.aminmax(x, dim=0)).nan_to_num(0.0, 0.0, 0.0)
        inputs.append(torch.cat([x[rows], bounds]).float())
        actual.append(y[rows, some].float())

    if update := lazy.updates.get(key):
        bias = bias + update(torch.cat([x[:-2] for x in inputs]))[:, some]

    def output(reading: Reading, limit: float | None = None) -> torch.Tensor:
        x = torch.cat([(reading.inputs(x) if reading.inputs else x)[:-2] for x in inputs])
        x = x if limit is None else x.clamp(-limit, limit)
        return x @ (reading.weights(weight) if reading.weights else weight).T + bias

    with plain_arithmetic(weight.device):
        outputs = [output(choice[key]) for choice in choices]
        fit = _nearest(choices, outputs, torch.cat(actual))
        limit = fit.reading.inputs and fit.reading.inputs.limit
        if not (limit and len(outputs[0])):
            return fit
        clipped = float(relative_error(output(AS_STORED, limit), outputs[0]).median())
    return replace(fit, clipped=clipped, reach=max(float(x.abs().max()) for x in inputs))


def _of_experts(
    trace: Trace, lazy: LazyModel, name: str, call: tuple[Record, Record], choices: list[Choice]
) -> Fit | None:
    module, (given, made) = lazy.model.get_submodule(name), call
    records = (trace.on_rank((given.step, name, 0, "in", str(n)), 0) for n in range(3))
    args = [trace.whole(record).to(lazy.device) for record in records if record]
    args = [x.float().nan_to_num() if x.is_floating_point() else x for x in args]
    actual, forward = as_rows(trace.whole(made), made).float(), module.forward
    rows = _usable(trace, made, actual)
    mixes = any(r.inputs and r.inputs.mixes_rows for choice in choices for r in choice.values())
    if is_routed := takes_routes(module) and len(args) == 3:
        args = [x.flatten(0, -2) for x in args]  # a serving engine's have a batch axis
        if len(args[1].unique()) > _MOST_EXPERTS and not mixes:
            few = rows[: max(_MOST_EXPERTS // args[1].shape[1], 1)]
            args = [x[few] for x in args]
            actual, rows = actual[few], torch.arange(len(few))

    def under_each(*args: torch.Tensor) -> torch.Tensor:
        roundings: dict[object, _Rounding] = {}
        outputs, weights = [], cast(dict[str, torch.Tensor], module._parameters)
        with holding(weights[key.rpartition(".")[2]] for key in choices[0]):
            for choice in choices:
                ways = {key.rpartition(".")[2]: reading for key, reading in choice.items()}
                for own, way in ways.items():
                    if way.weights:
                        again = roundings.setdefault((own, way.weights), _Rounding(way.weights))
                        ways[own] = replace(way, weights=again)
                outputs.append(with_readings(forward, weights, ways, *args))
        return torch.stack(outputs)

    def expert_by_expert(x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        total = x.new_zeros((len(choices), *x.shape))
        for expert in ids.unique().tolist():
            tokens, routes = (ids == expert).nonzero().T
            own = (x[tokens], ids[tokens, routes, None], shares[tokens, routes, None])
            total.index_add_(1, tokens, under_each(*own))
        return total

    module.forward = expert_by_expert if is_routed else under_each
    try:
        with plain_arithmetic(lazy.device):
            outputs = [output.reshape(actual.shape)[rows] for output in module(*args).cpu()]
            return _nearest(choices, outputs, actual[rows])
    except (TypeError, RuntimeError):  # the engine's experts take other arguments than the model's
        return None
    finally:
        module.forward = forward


class _Rounding:
    """Many readings round a weight in the same way, so the latest result is kept."""

    def __init__(self, way: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._way = way
        self._latest: tuple[object, torch.Tensor, torch.Tensor] | None = None

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        whole = weight if weight._base is None else weight._base
        place = (id(whole), weight.storage_offset(), weight.shape, weight.stride())
        if self._latest is None or self._latest[0] != place:
            self._latest = (place, whole, self._way(weight))  # while it is held, its id is its own
        return self._latest[2]
