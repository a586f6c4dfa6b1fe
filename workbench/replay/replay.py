"""`Replay`: the reference, ready to run on the recorded inputs of one side."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from workbench.base.heap import HeapTrimmer
from workbench.checkpoint.attention import LONGEST_WHOLE
from workbench.checkpoint.experts import is_moe
from workbench.checkpoint.lazy import LazyModel
from workbench.formats.kv_cache import KvCache
from workbench.metrics.align import row_width
from workbench.metrics.dtypes import compute_dtype, is_fine, unit_roundoff
from workbench.metrics.findings import SideName
from workbench.metrics.nonfinite import NonFinite
from workbench.recorder.modules import hookable, is_library_code
from workbench.reference.ahead import Ahead
from workbench.reference.model import Reference
from workbench.replay.blocks import Blocks, Tick
from workbench.replay.measure import Measurer
from workbench.replay.moe import Selections
from workbench.replay.pinning import Pair, Pinning, Pins, Place, Source
from workbench.replay.recurrence import carrying_state
from workbench.runner.progress import progress_bar
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, is_within

Calls = list[list[Pair]]


class Replay:
    """Of one run of one side. With a `rank`, only that rank's shards are judged, on its own copy of
    replicated values.
    """

    def __init__(
        self,
        reference: Reference,
        side: SideName,
        trace: Trace,
        nonfinite: NonFinite,
        rank: int | None = None,
    ) -> None:
        self.reference, self.side, self.trace, self.rank = reference, side, trace, rank
        self.nonfinite = nonfinite
        self.measure = Measurer(trace, nonfinite, rank is not None, reference.lent_roundoff(side))
        self.dtype: torch.dtype = getattr(torch, compute_dtype(trace))
        self.precise = torch.float64 if is_fine(self.measure.u) else torch.float32
        declared = trace.manifest.effective.get("attention")
        self.attention = "eager" if declared in (None, "eager") else "sdpa"
        self.is_moe = is_moe(reference.skeleton) or any(r.is_choice for r in trace.records())
        tables = {name: s.dtype for name, s in trace.manifest.weights.items() if s.buffer}
        self.with_tables = {name.rpartition(".")[0] for name in tables}
        rounded = {name: x for name, x in tables.items() if not is_fine(unit_roundoff(x))}
        # Only a side that can run again has its tables judged later, in an eager capture.
        is_left_for_later = trace.manifest.detail.compiled and reference.sides[side].trace is None
        self.unseen_tables = rounded if is_left_for_later else {}
        self.with_rounded_tables = {name.rpartition(".")[0] for name in rounded}
        self.kv_cache = reference.kv_cache(side)
        self.blocks = Blocks(trace, reference.skeleton)
        self.modules = modules = hookable(reference.skeleton)
        self.vocabulary = next(map(row_width, trace.logits), None)
        self.source = Source(
            trace,
            rank or 0,
            frozenset(),
            set(modules) if trace.manifest.detail.filters else set(modules) & {ROOT, *trace.judged},
            all(map(is_library_code, modules.values())),
            not (nonfinite.findings or nonfinite.tainted),
        )
        shared = reference.shared
        is_shared = shared is not None and shared.ahead.trace is trace and rank is None
        self.ahead = shared.ahead if shared and is_shared else None  # of an audit's float32 run
        self.tick: Tick = lambda step: None
        self._models: dict[tuple[torch.dtype, str], LazyModel] = {}
        self._trim = HeapTrimmer()

    def on(self, device: torch.device) -> Replay:
        """One that another thread can run there, at the same time as this."""
        self.reference.fits(self.side)
        reference = copy.copy(self.reference)
        reference.device = device
        other = Replay(reference, self.side, self.trace, self.nonfinite, self.rank)
        other.ahead = self.ahead
        return other

    def of_trace(self, trace: Trace) -> Replay:
        """Of the same run in other steps."""
        other = Replay(self.reference, self.side, trace, self.nonfinite, self.rank)
        other._models, other.tick = self._models, self.tick
        return other

    def loosened(self, places: Iterable[Place]) -> Replay:
        """The same, with values that are in another convention taken as not recorded."""
        other = copy.copy(self)
        other.source = replace(self.source, loose=frozenset(places))
        return other

    def with_cache(self, kv_cache: KvCache | None) -> Replay:
        """The same with another KV cache. None is an exact one."""
        other = copy.copy(self)
        other.kv_cache = kv_cache
        return other

    def model(self, dtype: torch.dtype, attention: str = "eager") -> LazyModel:
        if (dtype, attention) not in self._models:
            lazy = self._models[dtype, attention] = self.reference.model(
                self.side, dtype, attention
            )
            # `model.half()` rounds RoPE's frequencies. Compiled code does not show their module,
            # which alone answers for that, so the attention is judged on the rounded ones.
            for name, table in lazy.model.named_buffers() if self.unseen_tables else ():
                if stored := self.unseen_tables.get(name):
                    table.data = table.to(getattr(torch, stored)).to(table.dtype)
        return self._models[dtype, attention]

    def exact_model(self, dtype: torch.dtype, attention: str = "eager") -> LazyModel:
        """A new one that rounds no inputs, whatever the side's kernels do."""
        return self.reference.model(self.side, dtype, attention, exact=True)

    @property
    def quick_attention(self) -> str:
        """The fastest back end that computes what the model's eager code does. Fused attention has
        no form for a cap on the scores or for sinks, and some versions drop those without a word.
        """
        if max(len(s.prompt_ids) for s in self.trace.manifest.sequences) <= LONGEST_WHOLE:
            return "eager"
        modules, extras = self.reference.skeleton.modules(), ("attn_logit_softcapping", "sinks")
        is_plain = all(getattr(m, name, None) is None for m in modules for name in extras)
        return "sdpa" if is_plain else "eager"

    def selections(self, forced: Selections | None = None) -> Selections | None:
        return Selections(forced) if self.is_moe else None

    @contextmanager
    def showing(self, stage: str) -> Iterator[None]:
        """Show the progress of the runs inside, step by step."""
        steps, before = len(self.trace.manifest.steps), self.tick
        with progress_bar(self.side.upper()) as progress:
            self.tick = lambda step: progress(f"{stage}, step {step}", step, steps)
            try:
                yield
            finally:
                self.tick = before

    def units(self) -> list[str]:
        """What can be run alone: each block, and last the root, which is all the rest."""
        if self.blocks.names:
            try:
                self._prepare(self.model(torch.float32, self.quick_attention))
            except Exception:  # if it is more than shared state, running the model whole raises it
                self.run_whole()
        return [*self.blocks.names, ROOT]

    def run_whole(self) -> None:
        """From now on, treat the model as one unit."""
        self.blocks.names = []

    def unit_of(self, module: str) -> str:
        return self.blocks.block_of(module) or ROOT

    def _prepare(self, lazy: LazyModel) -> object:
        source = replace(self.source, loose=frozenset())
        with carrying_state(lazy.model, self.trace):
            return self.blocks.prepare(
                lambda: Pins(source, lazy, Pinning(())), self.kv_cache, self.tick
            )

    def run(self, lazy: LazyModel, asked: Pinning, ahead: Ahead | None = None) -> Pins:
        """Run as little of the model as the judged modules need."""
        pins, free = Pins(replace(self.source, ahead=ahead), lazy, asked), asked.unpinned
        unpinned = {place[0] for place in (*self.source.loose, *free)}
        crossed = {name for name in unpinned if self.unit_of(name) in (name, ROOT)}
        units = {self.unit_of(name) for name in asked.judged}
        units |= {b for name in asked.watch for b in self.blocks.names if is_within(b, name)}
        with carrying_state(lazy.model, self.trace):
            if ROOT in units or crossed or asked.variant_from is not None:
                if self.blocks.names and asked.variant_from is None:
                    self._prepare(lazy)  # it learns which blocks the model cannot do without
                self.blocks.run_model(pins, self.kv_cache, units | crossed, self.tick)
            else:
                prepared = self._prepare(lazy)
                for name in (name for name in self.blocks.names if name in units):
                    self.blocks.run_block(pins, name, prepared, self.tick)
        self._trim()
        return pins

    def expected(self, asked: Pinning, lazy: LazyModel | None = None) -> Calls:
        """What the reference computes wherever the judged modules act, on the replay's device.

        By default it runs in a dtype that is finer than the side's.
        """
        calls: Calls = []
        asked = replace(asked, visit=lambda pairs: calls.append(list(map(_copy, pairs))))
        try:
            self.run(lazy or self.model(self.precise, self.quick_attention), asked)
        except Exception:
            if lazy is not None or self.precise == torch.float32:
                raise
            self.precise = torch.float32  # some models' code, and some devices, have no float64
            if asked.selections:
                asked.selections.choices.clear()
            return self.expected(asked)
        return calls

    def outputs_of(self, module: str) -> list[Pair]:
        """On the host: what the reference makes of a module's recorded inputs, with nothing pinned
        inside it.
        """
        inside = (r for r in self.trace.records() if r.owner is not None and r.module != module)
        places = {record.place for record in inside if is_within(str(record.owner), module)}
        pairs = (
            pair for call in self.expected(Pinning([module], unpinned=places)) for pair in call
        )
        own = (pair for pair in pairs if (pair.record.module, pair.record.io) == (module, "out"))
        return [on_the_host(pair) for pair in own]


def on_the_host(pair: Pair) -> Pair:
    given = None if pair.given is None else pair.given.cpu()
    return replace(pair, recorded=pair.recorded.cpu(), computed=pair.computed.cpu(), given=given)


def _copy(pair: Pair) -> Pair:
    """The model may go on to write to these tensors."""
    given = None if pair.given is None else pair.given.clone()
    return replace(
        pair, recorded=pair.recorded.clone(), computed=pair.computed.clone(), given=given
    )
