"""The end-to-end check: with every module right, is rounding enough to give the divergence?

Errors that are each within their tolerance can add up. That shows when the reference runs freely,
once in a fine dtype and once in the side's own. The two differ by the expected rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.lazy import LazyModel, is_linear, weight_shape
from workbench.crosschecks.free_runs import FreeRun, finish
from workbench.engines.generation import Batch, Generator
from workbench.engines.stepping import Stepper, depends_on_pass_length
from workbench.metrics import jumps
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, blocks, row_count, row_width
from workbench.metrics.divergence import logit_error, relative_error
from workbench.metrics.dtypes import roundoff, unit_roundoff
from workbench.metrics.findings import SideName
from workbench.metrics.observation import Observation
from workbench.metrics.question import is_lossy_by_choice
from workbench.recorder.slots import map_arguments, map_tensors, tensors_of
from workbench.reference.operands import narrow_operands
from workbench.replay.moe import Selections
from workbench.replay.pair import Prepared
from workbench.replay.pinning import around_forward
from workbench.replay.replay import Replay
from workbench.replay.tolerance import floor_of
from workbench.trace.images import image_records, recorded_images
from workbench.trace.joined import as_one_step
from workbench.trace.reader import Trace
from workbench.trace.schema import PRIMARY, ROOT, Record, Step, is_block

SAMPLE_TOKENS = 64
_MOST_WITH_AN_IMAGE = 1024  # tokens
_LOGITS_KEPT = 1024  # of each token's, evenly spaced
_LARGEST_LOGITS = 2**24  # elements that a head gives at once
_LANES = 8  # batches that run side by side, and so share one read of the weights
Group = list[Step]  # steps of one batch that are run as one


@dataclass(frozen=True)
class Spread:
    """Relative errors, over tokens."""

    median: float
    worst: float

    @classmethod
    def of(cls, errors: torch.Tensor) -> Spread:
        return cls(float(errors.median()), float(errors.max()))


@dataclass(frozen=True)
class Drift:
    """How far logits lie from those of the reference in a fine dtype."""

    own: Spread  # the side's
    expected: Spread  # the reference's, in the side's dtype
    adds_up: bool


def blocks_of(trace: Trace) -> list[str]:
    return [n for n, m in trace.modules.items() if n in (ROOT, f"{m.stack}.{m.layer}")]


def sample(trace: Trace) -> Batch:
    """The start of the first prompt, or all of the first one that has an image."""
    pictured = min(image_records(trace), default=None)
    ids = trace.manifest.sequences[pictured or 0].prompt_ids
    return Batch(0, [pictured or 0], [ids[:SAMPLE_TOKENS] if pictured is None else ids])


def needs_no_check(seen: Observation) -> bool:
    """Whether the sides stay within a few roundings of each other everywhere."""
    unhooked = [s.unhooked_error or 0 for x in seen.traces.values() for s in x.manifest.sequences]
    is_plain = max(unhooked, default=0) <= jumps.plain_bounds(seen.roundoff)[1]
    return is_plain and jumps.within_rounding(seen) and not seen.harmful


class EndToEnd:
    """The free runs of one comparison. Give the replay `after_block`, and they keep pace with it.

    A short sample gives the expected divergence at each block. Only sides that lie outside that
    need a run on all their tokens, which starts at once where that is likely.
    """

    def __init__(self, seen: Observation, prepared: Prepared) -> None:
        self._sampled: list[FreeRun[dict[str, torch.Tensor]]] = []
        self._whole: dict[SideName, _Drifting] = {}
        self._trace = seen.traces[seen.coarser]
        if seen.has_logprobs or not prepared.replays or needs_no_check(seen):
            return
        for side, (replay, *_) in prepared.replays.items():
            if side == seen.coarser and len(sample(replay.trace).ids[0]) <= _MOST_WITH_AN_IMAGE:
                rounded = partial(
                    replay.reference.model, side, replay.dtype, "sdpa", as_loaded=True
                )
                builds = (partial(replay.exact_model, replay.precise), rounded)
                self._sampled = [FreeRun(b, partial(_on_the_sample, replay.trace)) for b in builds]
            is_likely = replay.is_moe or is_lossy_by_choice(seen.a, seen.b)
            if is_likely and roundoff(replay.trace) == seen.roundoff and _can_join_steps(replay):
                self._whole[side] = _Drifting(replay, joined=True)

    def __enter__(self) -> EndToEnd:
        return self

    def __exit__(self, *exception: object) -> None:
        for run in self._runs():
            run.cancel()

    def _runs(self) -> list[FreeRun[Any]]:
        return [*self._sampled, *(run for own in self._whole.values() for run in own.runs)]

    def after_block(self, block: str, is_faulty: bool) -> None:
        while is_faulty and self._whole:  # a fault explains the divergence
            self._whole.popitem()[1].cancel()
        for run in self._runs() if block != ROOT else ():
            run.through(block)

    def expected_divergence(self) -> dict[str, Spread]:
        """At each block and at the logits. Empty if the reference does not run in these dtypes."""
        finish(self._runs())
        try:
            fine, rounded = (run.result() for run in self._sampled)
        except Exception:  # the check then goes on to all tokens, where a failure is a gap
            return {}
        logits = ROOT if self._trace.generates else None
        errors = {n: (logit_error if n == logits else relative_error) for n in rounded}
        spreads = {n: Spread.of(error(rounded[n], fine[n])) for n, error in errors.items()}
        return {name: spread for name, spread in spreads.items() if math.isfinite(spread.worst)}

    def drift(self, replay: Replay, least: float) -> Drift:
        """The steps of a batch are first run as one. Steps can round otherwise, so if that does not
        add up, they get their turn, at a read of the weights each. `least` is an error to allow.
        """
        early = self._whole.get(replay.side) if not replay.source.loose else None
        if _can_join_steps(replay):
            with suppress(Exception), early or _Drifting(replay, joined=True) as joined:
                if (found := joined.drift(least)).adds_up:
                    return found
        with _Drifting(replay, joined=False) as stepwise:
            return stepwise.drift(least)


def is_expected(expected: dict[str, Spread], seen: Observation) -> bool:
    """Whether the sides are no further apart, at any block, than two that only round."""
    pairs = [(seen.divergences[n], own) for n, own in expected.items() if n in seen.divergences]
    return (ROOT in expected and ROOT in seen.divergences) and all(
        apart.median <= t.BAND * max(own.median, seen.roundoff)
        and apart.worst <= t.BAND * max(own.worst, seen.roundoff)
        for apart, own in pairs
    )


def _can_join_steps(replay: Replay) -> bool:
    return not depends_on_pass_length(replay.reference.skeleton)


@contextmanager
def watching(
    model: nn.Module, names: Collection[str], keep: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """`keep` gets the first output of each of these modules."""

    def hook(name: str, module: nn.Module, args: object, output: object) -> None:
        for _, tensor in tensors_of(output)[:1]:
            keep(name, tensor)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in names:
                hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def few_logits(model: nn.Module) -> Iterator[None]:
    """Of a long step, the head gives only the logits that `some_features` would keep."""

    def in_parts(module: nn.Module, forward: Callable[..., torch.Tensor], x: torch.Tensor) -> Any:
        rows = max(1, _LARGEST_LOGITS // weight_shape(module)[0])
        if math.prod(x.shape[:-1]) <= rows:
            return forward(x)
        parts = [some_features(forward(part)) for part in x.flatten(0, -2).split(rows)]
        return torch.cat(parts).view(*x.shape[:-1], -1)

    head: Any = getattr(model, "get_output_embeddings", lambda: None)()
    is_plain = isinstance(head, nn.Linear) and is_linear(head) and not list(model.buffers(False))
    with around_forward(head, in_parts) if is_plain else nullcontext():
        yield


def some_features(rows: torch.Tensor, most: int = _LOGITS_KEPT) -> torch.Tensor:
    """Evenly spaced ones. Of the result of an earlier call, it keeps what it would have at once."""
    rows = rows[:, :: max(1, rows.shape[1] // _LOGITS_KEPT)]
    return rows[:, :: max(1, rows.shape[1] // most)].clone()


def _on_the_sample(trace: Trace, lazy: LazyModel) -> dict[str, torch.Tensor]:
    outputs: dict[str, torch.Tensor] = {}

    def keep(name: str, tensor: torch.Tensor) -> None:
        outputs[name] = tensor.flatten(0, -2).to("cpu", copy=True)

    with watching(lazy.model, blocks_of(trace), keep):
        Generator(lazy.model, images=recorded_images(trace)).uncached(sample(trace), 1, [[0]])
    return outputs


class _Drifting:
    """Both free runs over all of a side's tokens, on the side's own routes. Those were proved right
    token by token, and a tie that goes the other way moves a healthy token as far as any fault. The
    fine run rounds no inputs: two runs that do soon round them to different values.
    """

    def __init__(self, replay: Replay, joined: bool) -> None:
        self._replay, trace = replay, replay.trace
        batches = [list(own) for _, own in groupby(trace.manifest.steps, lambda step: step.batch)]
        each = [[steps] if joined else [[step] for step in steps] for steps in batches]
        lanes = range(min(len(each), _LANES) if joined else 1)
        self._lanes = [[g for batch in each[n :: len(lanes)] for g in batch] for n in lanes]
        choices = (r for r in trace.records() if r.is_choice and r.place not in replay.source.loose)
        self._routers, self._end = {(r.module, r.io) for r in choices}, _last_wide_module(trace)
        self._routes = [replay.selections() for _ in lanes]
        self._fine = self._start(
            partial(replay.exact_model, replay.precise, replay.quick_attention)
        )
        self._rounded = self._start_rounded(replay.dtype)
        self.runs = [*self._fine, *self._rounded]

    def __enter__(self) -> _Drifting:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        for run in self.runs:
            run.cancel()

    def _start(
        self, build: Callable[[], LazyModel], follows: bool = False
    ) -> list[FreeRun[torch.Tensor]]:
        selections = map(self._replay.selections, self._routes) if follows else self._routes
        run = partial(self._run, follows)
        return [FreeRun(build, partial(run, *both)) for both in zip(self._lanes, selections)]

    def _start_rounded(self, dtype: torch.dtype) -> list[FreeRun[torch.Tensor]]:
        replay = self._replay
        return self._start(
            partial(replay.reference.model, replay.side, dtype, replay.attention), True
        )

    def _rows(self, runs: list[FreeRun[torch.Tensor]]) -> torch.Tensor:
        self.runs += [run for run in runs if run not in self.runs]
        with self._replay.showing("running end to end"):
            finish(self.runs, partial(self._replay.tick, 0))
        return torch.cat([run.result() for run in runs])

    def drift(self, least: float) -> Drift:
        replay, trace = self._replay, self._replay.trace
        try:
            truth = self._rows(self._fine)
        except Exception:  # not all code has float64
            self._routes = [replay.selections() for _ in self._lanes]
            fine = self._start(partial(replay.exact_model, torch.float32, replay.quick_attention))
            truth, self._rounded = self._rows(fine), self._start_rounded(replay.dtype)
        error_of = logit_error if trace.generates else relative_error
        errors = error_of(self._rows(self._rounded), truth)
        if replay.dtype == torch.float16 and not bool(errors.isfinite().all()):
            # The side avoids an overflow that the stock model has, as by keeping a module wide.
            errors = error_of(self._rows(self._start_rounded(torch.bfloat16)), truth)
            errors *= unit_roundoff("float16") / unit_roundoff("bfloat16")
        groups = (group for lane in self._lanes for group in lane)
        recorded = torch.cat([self._recorded(r) for group in groups for r in self._records(group)])
        own, expected = Spread.of(error_of(recorded, truth)), Spread.of(errors)
        cache = t.FLOOR_FP8_CACHE if replay.kv_cache else 0
        least = max(least, floor_of(replay, ROOT), cache)
        # With routes that were not recorded, a single token may have gone either way.
        is_sure = bool(self._routers) or not any(own and own.choices for own in self._routes)
        adds_up = own.median <= t.DRIFT_MEDIAN * max(expected.median, least) < math.inf and (
            own.worst <= t.DRIFT_WORST * max(expected.worst, least) or not is_sure
        )
        return Drift(own, expected, adds_up)

    def _records(self, group: Group, place: tuple[str, str, str] | None = None) -> list[Record]:
        name, io, slot = place or (self._end, "out", PRIMARY)
        found = (self._replay.trace.on_rank((step.index, name, 0, io, slot), 0) for step in group)
        return [record for record in found if record]

    def _recorded(self, record: Record) -> torch.Tensor:
        spans = blocks(row_count(record), row_width(record))
        rows = [some_features(self._replay.trace.read_rows(record, *span)) for span in spans]
        return torch.cat(rows)[self._replay.measure.counted(record)].double()

    def _run(
        self, is_rounded: bool, groups: list[Group], routes: Selections | None, lazy: LazyModel
    ) -> torch.Tensor:
        """`[counted tokens, some features]`, step by step."""
        replay, rows, ends = self._replay, [], list[torch.Tensor]()
        stepper = Stepper(
            lazy.model, lazy.device, replay.kv_cache, images=recorded_images(replay.trace)
        )
        for group in groups:
            with ExitStack() as undo:
                undo.enter_context(watching(lazy.model, [self._end], lambda _, x: ends.append(x)))
                undo.enter_context(few_logits(lazy.model))
                undo.enter_context(routes or nullcontext())
                undo.enter_context(narrow_operands(replay.trace) if is_rounded else nullcontext())
                self._hold_routes(lazy.model, group, undo)
                stepper(as_one_step(group) if len(group) > 1 else group[0])
            widths = [step.streams["decoder"].shape[1] for step in group]
            parts = ends[0].split(widths, 1) if len(group) > 1 else ends[:1]
            for record, part in zip(self._records(group), parts):
                own = some_features(as_rows(part, record)).cpu()
                rows.append(own[replay.measure.counted(record)].double())
            ends.clear()
        return torch.cat(rows)

    def _hold_routes(self, model: nn.Module, group: Group, undo: ExitStack) -> None:
        trace, batch = self._replay.trace, group[0].streams["decoder"].shape[0]

        def held(name: str, io: str, slot: str, tensor: torch.Tensor) -> torch.Tensor:
            records = self._records(group, (name, io, slot))
            if (io, slot) == ("in", PRIMARY) or not records or records[0].stream is None:
                return tensor
            each = (as_rows(trace.whole(r), r).unflatten(0, (batch, -1)) for r in records)
            rows = torch.cat(list(each), 1).nan_to_num()
            return rows.to(tensor).view(tensor.shape) if rows.numel() == tensor.numel() else tensor

        def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
            return map_arguments(args, kwargs, partial(held, name, "in"))

        def after(name: str, module: nn.Module, args: object, output: object) -> Any:
            return map_tensors(output, partial(held, name, "out"))

        for name, module in model.named_modules():
            if (name, "in") in self._routers:
                hook = module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
                undo.enter_context(hook)
            if (name, "out") in self._routers:
                undo.enter_context(module.register_forward_hook(partial(after, name)))


def _last_wide_module(trace: Trace) -> str:
    """A score or two for each prompt are too few to measure drift by: the last block stands in."""
    is_narrow = any(row_width(record) < t.FEW_FEATURES for record in trace.logits[:1])
    names = [name for name in trace.sites if is_block(name) and trace.sites[name][0].stream]
    return names[-1] if is_narrow and names and not trace.generates else ROOT
