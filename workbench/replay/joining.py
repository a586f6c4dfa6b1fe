"""Judge a trace's short steps as one, where the reference computes the same either way.

A decode step costs as much Python as a prefill of many tokens does. Nothing is assumed of the
model: one block of each kind, and all that lies outside the blocks, are run both ways first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from workbench.checkpoint.lazy import is_lookup, is_tokenwise
from workbench.engines.stepping import has_capacity, text_config
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.metrics.dtypes import unit_roundoff
from workbench.reference.ahead import JoinedAhead
from workbench.reference.readings import declared_readings
from workbench.replay.measure import Measured
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Pair, Pinning, Pins
from workbench.replay.recurrence import is_recurrent
from workbench.replay.replay import Replay
from workbench.trace.fingerprint import estimated_error, fingerprint
from workbench.trace.joined import JoinedTrace
from workbench.trace.reader import Key
from workbench.trace.schema import block_of, in_any_layer


def with_joined_steps(replay: Replay) -> Replay:
    """The same replay on fewer steps, or else itself."""
    steps = len(replay.trace.manifest.steps)
    if steps < 2 or not _may_join(replay):
        return replay
    trace = JoinedTrace(replay.trace)
    if len(trace.groups) == steps:
        return replay
    joined = replay.of_trace(trace)
    joined.ahead = replay.ahead and JoinedAhead(trace, replay.ahead)
    with suppress(Exception):  # if joining is not the cause, the replay meets it again
        if joined.units()[:-1] != replay.blocks.names:
            replay.units()  # its blocks may share state too
        if joined.blocks.names == replay.blocks.names and _computes_the_same(replay, joined, trace):
            return joined
    return replay


def _may_join(replay: Replay) -> bool:
    """What a few blocks in float32 would not show: a user's own code, a state that is rounded at
    each step, and work that depends on the other tokens of a pass.
    """
    reference, side = replay.reference, replay.side
    if reference.code.lent or not replay.source.is_finite or has_capacity(reference.skeleton):
        return False
    packed = partial(reference.sources.packed, side)
    declared = declared_readings(replay.trace, packed, reference.skeleton).values()
    return not (
        any(map(is_recurrent, replay.modules.values()))
        or any(fit.mixes_rows for fit in reference.fits(side).values())
        or any(reading.inputs and reading.inputs.mixes_rows for reading in declared)
    )


def _one_of_each_kind(replay: Replay) -> list[str]:
    """The modules that may have state, in the first block of each kind and outside the blocks."""
    trace, blocks = replay.trace, defaultdict(list)
    for name in (name for name in trace.judged if name in replay.modules):
        blocks[block_of(name)].append(name)
    types = dict(
        enumerate(getattr(text_config(replay.reference.skeleton), "layer_types", ()) or ())
    )
    kinds: dict[object, list[str]] = {}
    for (_, layer), names in blocks.items():
        parts = tuple((in_any_layer(name), trace.modules[name].replayable) for name in names)
        kinds.setdefault((parts, None if layer is None else types.get(layer)), names)
    modules = {name: replay.modules[name] for names in kinds.values() for name in names}
    return [name for name, m in modules.items() if not (is_tokenwise(m) or is_lookup(m))]


def _fingerprints(
    replay: Replay, names: list[str], steps: Collection[int]
) -> dict[Key, torch.Tensor]:
    """Of what these modules compute in these steps."""
    found = {}

    def note(pairs: list[Pair]) -> None:
        for pair in (p for p in pairs if p.record.is_float and p.record.step in steps):
            found[pair.record.key] = fingerprint(as_rows(pair.computed, pair.record)).cpu()

    others = (step for step in replay.trace.manifest.steps if step.index not in steps)
    focus = {s.index: torch.zeros(s.streams["decoder"].shape[1], dtype=torch.bool) for s in others}
    asked = Pinning(names, note, focus=focus, steps=max(steps) + 1)
    pins = partial(Pins, replay.source, replay.model(torch.float32, replay.quick_attention), asked)
    units = set(map(replay.unit_of, names))
    replay.blocks.run_until_complete(pins, replay.kv_cache, units, replay.tick)
    return found


def _computes_the_same(replay: Replay, joined: Replay, trace: JoinedTrace) -> bool:
    groups = {index: group for index, group in enumerate(trace.groups) if len(group) > 1}
    names = _one_of_each_kind(replay)
    apart = _fingerprints(replay, names, {step.index for own in groups.values() for step in own})
    most = t.MARGIN * t.FLOOR_FP32 * unit_roundoff("float32")
    for key, prints in _fingerprints(joined, names, groups).items():
        record = trace.find(key)[0]
        expected = trace.join_rows(record.step, [apart.pop(p.key) for p in trace.parts(record)])
        if bool((estimated_error(prints, expected)[joined.measure.counted(record)] > most).any()):
            return False
    return not apart


def is_too_close(replay: Replay, errors: Mapping[str, ModuleErrors]) -> bool:
    """An attention rounds otherwise for one query than for several. So where a measured tolerance
    decides narrowly, it has to be that of the real steps.
    """
    measured = (
        e for e in errors.values() if e.rounding and not is_tokenwise(replay.modules[e.module])
    )
    is_joined = isinstance(replay.trace, JoinedTrace)
    return is_joined and any(1 / t.CLEARLY < one.excess < t.CLEARLY for one in measured)


def by_step(replay: Replay, errors: Mapping[str, ModuleErrors]) -> dict[str, ModuleErrors]:
    """The errors that a replay found, at the records of the steps as they really ran."""
    trace = replay.trace
    if not isinstance(trace, JoinedTrace):
        return dict(errors)

    def split(measured: Measured) -> Iterator[Measured]:
        rows, parts = partial(trace.split_rows, measured.record.step), trace.parts(measured.record)
        raws = [None] * len(parts) if measured.raw is None else rows(measured.raw)
        for record, own, raw in zip(parts, rows(measured.errors), raws):
            yield replace(measured, record=record, errors=own, worst=float(own.max()), raw=raw)

    return {
        name: one.having(part for m in one.measured for part in split(m)) if one.measured else one
        for name, one in errors.items()
    }
