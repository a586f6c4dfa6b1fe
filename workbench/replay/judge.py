"""The loop of the replay: for each block, judge it in every side before going on to the next.

Whoever needs a block's weights thus needs them at the same time, and they are read once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from threading import Event

import torch

from workbench.base.errors import UsageError
from workbench.engines.task import Progress
from workbench.metrics.align import as_rows, blocks, row_width
from workbench.metrics.divergence import widen
from workbench.metrics.harm import kl_divergence
from workbench.replay.joining import by_step, is_too_close, with_joined_steps
from workbench.replay.measure import Measured
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.pinning import Pair, Pinning, RowBlocks
from workbench.replay.replay import Replay
from workbench.replay.results import Reason
from workbench.replay.systematic import SystematicTest
from workbench.replay.tolerance import floor_of, with_tolerances
from workbench.runner.progress import progress_bar
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, Record, block_of, enclosing

Errors = dict[str, ModuleErrors]
_MOST_HELD = 2**23  # elements of the suspects' expected values
_LOGITS = ("out", "decoder")


def judge_blocks(
    replays: Sequence[Replay], after_block: Callable[[str, bool], None]
) -> list[Errors | Exception]:
    """For each replay, its modules' errors or what stopped it. `after_block` gets the name of each
    block that is done, and whether any module so far is wrong.
    """
    outcomes: list[Errors | Exception] = [{} for _ in replays]
    with progress_bar("Replay") as progress, ExitStack() as undo:
        running = {
            n: undo.enter_context(closing(_block_by_block(replay, progress)))
            for n, replay in enumerate(replays)
        }
        is_faulty = False
        while running:
            unit = ROOT
            for n, units in list(running.items()):
                try:
                    unit, errors = next(units)
                    outcomes[n] |= errors  # type: ignore[operator]
                    is_faulty |= any(one.faulty for one in errors.values())
                except StopIteration:
                    del running[n]
                except UsageError:  # a damaged trace
                    raise
                except Exception as error:
                    outcomes[n] = error
                    del running[n]
            after_block(unit, is_faulty)
    return outcomes


def other_gpus(device: torch.device) -> list[torch.device]:
    """`cuda` with no number stands for all that are visible."""
    is_any = device.type == "cuda" and device.index is None
    return [torch.device("cuda", n) for n in range(1, torch.cuda.device_count() if is_any else 0)]


def _block_by_block(
    stepwise: Replay, progress: Progress
) -> Generator[tuple[str, Errors], None, None]:
    """Each other GPU works through a share of the later blocks in the meantime."""
    stopped, devices, before = Event(), other_gpus(stepwise.reference.device), stepwise.tick

    def on_device(own: Replay, share: list[str]) -> dict[str, Errors | None]:
        return {unit: _judged(own, unit) for unit in share if not stopped.is_set()}

    def show(at: int, units: list[str], step: int) -> None:
        progress(f"replaying, {_name(units[at])}", at, len(units))

    with ThreadPoolExecutor(len(devices) or 1) as pool:
        try:
            stepwise.tick = partial(show, 0, [ROOT])
            replay = with_joined_steps(stepwise)
            units = replay.units()
            size = -(-(len(units) - 1) // (len(devices) + 1))
            shares = [units[:-1][n * size :][:size] for n in range(1, len(devices) + 1)]
            futures = [pool.submit(on_device, replay.on(d), s) for d, s in zip(devices, shares)]
            elsewhere = {unit: future for future, s in zip(futures, shares) for unit in s}
            for at, unit in enumerate(units):
                replay.tick = stepwise.tick = partial(show, at, units)
                errors = (
                    elsewhere[unit].result()[unit] if unit in elsewhere else _judged(replay, unit)
                )
                if errors and is_too_close(replay, errors):
                    errors = _judged(stepwise, unit)
                elif errors:
                    errors = by_step(replay, errors)
                if errors is None:
                    stepwise.run_whole()
                    yield ROOT, judge_modules(stepwise, stepwise.trace.judged)
                    return
                yield unit, errors
        finally:
            stepwise.tick = before
            stopped.set()


def _name(unit: str) -> str:
    return f"layer {block_of(unit)[1]}" if unit else "outside the layers"


def _judged(replay: Replay, unit: str) -> Errors | None:
    """None if this block reads what another keeps, and so cannot run alone."""
    try:
        return judge_modules(replay, replay.blocks.members(unit))
    except AttributeError:
        if not replay.blocks.names:
            raise
        replay.measure.take()
        return None


def judge_modules(
    replay: Replay, names: Collection[str], least: Callable[[str], float] = lambda name: 0.0
) -> Errors:
    """One run in float32 clears those within their floor, or within `least`. The rest are suspects,
    and get a tolerance of their own. All that are cleared are then tested for systematic error.
    """
    finer = SystematicTest(replay, [name for name in names if not least(name)])
    first = _measured(replay, names, finer.add)
    errors = {e.module: replace(e, floor=max(e.floor, least(e.module))) for e in first}
    for group in _groups([one for one in errors.values() if one.faulty]):
        errors |= {one.module: one for one in with_tolerances(replay, group)}
    errors |= {e.module: e for e in finer.applied([e for e in errors.values() if not e.faulty])}
    return {name: one.compact() for name, one in errors.items()}


def _groups(suspects: list[ModuleErrors]) -> Iterator[list[ModuleErrors]]:
    """As many as have room for their expected values at once."""
    group: list[ModuleErrors] = []
    size = 0
    for one in suspects:
        needed = sum(math.prod(m.record.shape) for m in one.measured if m.measure == "token")
        if group and size + needed > _MOST_HELD:
            yield group
            group, size = [], 0
        group, size = [*group, one], size + needed
    yield group


def _measured(
    replay: Replay, names: Collection[str], also: Callable[[list[Pair]], None]
) -> list[ModuleErrors]:
    trace, measure, routes = replay.trace, replay.measure, replay.selections()
    filtered = bool(trace.manifest.detail.filters)
    names = [
        n for n in names if n in replay.modules and (trace.modules[n].replayable or not filtered)
    ]
    kl: dict[str, list[torch.Tensor]] = defaultdict(list)

    def visit(pairs: list[Pair]) -> None:
        measure.add_integers(pairs, routes.latest if routes else [])
        measure.add(pairs)
        also(pairs)
        if _is_head(replay, record := pairs[0].record):
            both = (as_rows(x, record) for x in (pairs[0].recorded, pairs[0].computed))
            kl[record.module].append(_kl(*both)[measure.counted(record)])

    def stream(record: Record, row_blocks: RowBlocks) -> None:
        parts = []

        def with_kl() -> RowBlocks:
            for both in row_blocks:
                parts.append(_kl(*both))
                yield both

        measure.add_streamed(record, with_kl())
        kl[record.module] += [torch.cat(parts)[measure.counted(record)]] * _is_head(replay, record)

    if not names:
        return []
    asked = Pinning(names, visit, stream if replay.rank is None else None, selections=routes)
    pins = replay.run(
        lazy := replay.model(torch.float32, replay.quick_attention), asked, replay.ahead
    )
    by_owner: dict[str | None, list[Measured]] = defaultdict(list)
    for measured in measure.take():
        by_owner[measured.record.owner].append(measured)
    # Nor can a parent be judged, if a child without weights was not recorded.
    unknown = pins.called & lazy.unknown
    weightless = {n if n in trace.judged else enclosing(n, trace.judged) for n in unknown}

    def errors(name: str) -> ModuleErrors:
        outputs = own_records(trace, name)
        complete = bool(outputs) and all(record.key in pins.pinned for record in outputs)
        complete &= name != ROOT or len(outputs) >= len(trace.manifest.steps)
        blank = ModuleErrors(name, floor_of(replay, name), complete=complete)
        if name in weightless:
            return replace(blank, unknown=Reason.NO_WEIGHTS)
        own = torch.cat(kl[name]) if kl[name] else torch.empty(0)
        local_kl = float(own[own.isfinite()].mean()) if bool(own.isfinite().any()) else None
        return replace(blank, local_kl=local_kl).having(by_owner[name])

    return list(map(errors, names))


def own_records(trace: Trace, name: str) -> list[Record]:
    """What the reference must give for a module to count as judged."""
    return trace.spans.get(name) or [r for r in trace.sites[name] if r.slot == PRIMARY]


def _is_head(replay: Replay, record: Record) -> bool:
    """There, an error that is small beside the logits can do all the harm."""
    trace = replay.trace
    if trace.modules[record.module].layer is not None or (record.io, record.stream) != _LOGITS:
        return False
    return record.is_float and trace.generates and row_width(record) == replay.vocabulary


def _kl(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    parts = [
        kl_divergence(*(widen(x[start:stop]).log_softmax(-1) for x in (expected, actual)))
        for start, stop in blocks(*actual.shape)
    ]
    return torch.cat(parts).cpu()
