"""Pinned replay: judge every module of a side on exactly the input that it had.

One pass in float32 clears the modules that are within rounding outright. The rest may only be
ill-conditioned, so each is then held against a yardstick: the error of a sound model in the side's
own dtype, pinned the same way.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.checkpoint.lazy import LazyModel
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, blocks, row_width
from workbench.metrics.divergence import widen
from workbench.metrics.findings import SideName
from workbench.metrics.harm import kl_divergence
from workbench.metrics.nonfinite import NonFinite
from workbench.replay.idle import idle_attention
from workbench.replay.measure import Measured, Measurer
from workbench.replay.pinning import Pair, PinnedRun, declared_kv_dtype
from workbench.replay.reference import Reference
from workbench.replay.states import Added
from workbench.trace.reader import Key, Trace

_KEPT_BYTES = 2**28  # of expected values held at once, for the yardstick and the explanations
_JITTER_RUNS = 3
_JITTER_REACH = 32  # times its allowance: further off than this, no sensitivity would excuse a site
_GROSS = 0.02  # relative
_LONGEST_EAGER = 256  # tokens


@dataclass
class Judgement:
    """All that is known of one module's own work."""

    module: str
    floor: float  # relative
    measured: list[Measured] = field(default_factory=list)
    yardstick: float = 0.0
    local_kl: list[torch.Tensor] = field(default_factory=list)

    @property
    def error(self) -> float:
        return max((float(m.errors.max()) for m in self.measured), default=0.0)

    @property
    def allowed(self) -> float:
        return t.MARGIN * max(self.yardstick, self.floor)

    @property
    def faulty(self) -> bool:
        return self.error > self.allowed

    def first_fault(self) -> tuple[Measured, int]:
        first = next(m for m in self.measured if float(m.errors.max()) > self.allowed)
        return first, int((first.errors > self.allowed).nonzero()[0])

    def added(self) -> Added:
        rows: dict[tuple[str, str, str], list[torch.Tensor]] = {}
        for m in self.measured:
            if len(m.raw):
                rows.setdefault((m.record.module, m.record.io, m.record.slot), []).append(m.raw)
        typical = max((float(torch.cat(raw).median()) for raw in rows.values()), default=0.0)
        kl = torch.cat(self.local_kl) if self.local_kl else torch.empty(0)
        return Added(self.error, self.allowed, typical, float(kl.mean()) if len(kl) else None)


class Replay:
    """The replay of one side, as one rank saw it."""

    def __init__(
        self, reference: Reference, side: SideName, nonfinite: NonFinite, rank: int | None = None
    ) -> None:
        """With a `rank`, only its own shards are judged, on its own copy of replicated values."""
        self.reference, self.side, self.rank = reference, side, rank
        self.trace: Trace = reference.traces[side]
        self.measure = Measurer(
            self.trace, nonfinite, rank is not None, reference.lent_roundoff(side)
        )
        self.dtype: torch.dtype = getattr(torch, t.compute_dtype(self.trace))
        self.precise = torch.float64 if t.is_fine(self.measure.u) else torch.float32
        declared = self.trace.manifest.effective.get("attention")
        self.attention = "eager" if declared in (None, "eager") else "sdpa"
        self.judgements: dict[str, Judgement] = {}
        sketches = self.trace.manifest.weights.items()
        self.with_tables = {name.rpartition(".")[0] for name, s in sketches if s.buffer}
        self._finite = not (nonfinite.findings or nonfinite.tainted)
        self._models: dict[tuple[torch.dtype, str], LazyModel] = {}

    def model(self, dtype: torch.dtype, attention: str = "eager") -> LazyModel:
        if (dtype, attention) not in self._models:
            self._models[dtype, attention] = self.reference.model(self.side, dtype, attention)
        return self._models[dtype, attention]

    def run(self, lazy: LazyModel, visit: Any, judged: Any, **options: Any) -> Any:
        title = self.side.upper()
        run = PinnedRun(self.trace, lazy, visit, judged, self.rank or 0, title=title, **options)
        # In place of an inf or NaN, the run goes on with what it computed itself.
        if not judged or run.watch or not self._finite:
            return run.run()
        with idle_attention(lazy.model, self.trace, judged):
            return run.run()

    def judge(self) -> dict[str, Judgement]:
        longest = max(len(s.prompt_ids) for s in self.trace.manifest.sequences)
        fused = longest > _LONGEST_EAGER and _fusable(self.reference.skeleton)
        screen = self.model(torch.float32, self.attention if fused else "eager")
        known = {name for name, _ in screen.model.named_modules()} - screen.unknown
        # A parent can't be judged either, if a child without weights was not recorded.
        known -= {_recorded_ancestor(self.trace, name) for name in screen.unknown}
        self.judgements = {
            name: Judgement(name, self._floor(name))
            for name in self.trace.sites
            if name in known and self.trace.modules[name].replayable
        }
        self.run(screen, self._note, None)
        suspects = [name for name, judgement in self.judgements.items() if judgement.faulty]
        for group in self.groups(suspects):
            self._second_look(group)
        return self.judgements

    def _floor(self, name: str) -> float:
        u, module = self.measure.u, self.trace.modules[name]
        if not module.leaf and declared_kv_dtype(self.trace) and module.kernel:
            return max(t.FLOOR_FP8_CACHE, t.FLOOR_PARENT * u)
        if t.is_fine(u):
            return t.FLOOR_FP32 * u
        # Experts are a whole MLP, and `model.half()` rounds a RoPE table before it is used.
        if not module.leaf or name in self.with_tables or name.endswith("experts"):
            return t.FLOOR_PARENT * u
        return (t.FLOOR_PACKED if module.kernel else t.FLOOR_LEAF) * u

    def _note(self, pairs: list[Pair]) -> None:
        judgement = self.judgements.get(str(pairs[0].record.owner))
        measured = self.measure(pairs)
        if judgement is None:
            return
        judgement.measured += measured
        record, logits = pairs[0].record, self.trace.logits
        is_head = record.io == "out" and record.stream == "decoder" and record.is_float
        is_head = is_head and self.trace.modules[record.module].layer is None
        if is_head and logits and row_width(record) == row_width(logits[0]):
            judgement.local_kl.append(self._local_kl(pairs[0]))

    def _local_kl(self, pair: Pair) -> torch.Tensor:
        """At the head, an error that is small beside the logits can do all the harm."""
        actual, expected = (as_rows(x, pair.record) for x in (pair.recorded, pair.computed))
        parts = [
            kl_divergence(*(widen(x[start:stop]).log_softmax(-1) for x in (expected, actual)))
            for start, stop in blocks(*actual.shape)
        ]
        kl = torch.cat(parts)
        return kl[self.measure.counted(pair.record) & kl.isfinite()]

    def groups(self, names: list[str]) -> Iterator[list[str]]:
        group: list[str] = []
        size = 0
        for name in names:
            shapes = (m.record.shape for m in self.judgements[name].measured)
            needed = 2 * self.precise.itemsize * sum(map(math.prod, shapes))
            if group and size + needed > _KEPT_BYTES:
                yield group
                group, size = [], 0
            group.append(name)
            size += needed
        if group:
            yield group

    def expected(self, names: Collection[str], lazy: LazyModel | None = None) -> list[list[Pair]]:
        """What the reference, or another sound model, computes wherever these modules act."""
        calls: list[list[Pair]] = []

        def keep(pairs: list[Pair]) -> None:
            calls.append([Pair(p.record, p.recorded.clone(), p.computed.clone()) for p in pairs])

        try:
            self.run(lazy or self.model(self.precise), keep, names)
        except (RuntimeError, TypeError, NotImplementedError):
            if lazy is not None or self.precise == torch.float32:
                raise
            self.precise = torch.float32  # some models' code, and some devices, have no float64
            return self.expected(names)
        return calls

    def _second_look(self, names: list[str]) -> None:
        calls = self.expected(names)
        for name in names:
            judgement = self.judgements[name]
            # Routing was settled in the first pass, which alone sees the scores of other modules.
            judgement.measured = [m for m in judgement.measured if not m.record.is_float]
        for pairs in calls:
            floats = [m for m in self.measure(pairs) if m.record.is_float]
            self.judgements[str(pairs[0].record.owner)].measured += floats
        for name in names:
            self.judgements[name].measured.sort(key=lambda m: m.record.order)
        truth = {pair.record.key: pair.computed for pairs in calls for pair in pairs}
        suspects = [self.judgements[name] for name in names]
        for name, error in self._sound(suspects, truth, self.dtype, self.attention).items():
            self.judgements[name].yardstick = error
        # A fused backend may itself depart from the model's definition, and so excuse too much.
        excused = [j for j in suspects if not j.faulty and j.error > _GROSS]
        if self.attention != "eager":
            for name, error in self._sound(excused, truth, self.dtype, "eager").items():
                judgement = self.judgements[name]
                judgement.yardstick = min(judgement.yardstick, t.MARGIN * error or math.inf)
        # One sound run is one draw. On another kernel or machine, an ill-conditioned site
        # draws differently, so measure how far rounding its inputs can move it.
        for seed in range(_JITTER_RUNS):
            close = [j for j in suspects if j.allowed < j.error < _JITTER_REACH * j.allowed]
            noisy = {"jitter": self.measure.u / 2, "seed": seed}
            for name, error in self._sound(close, truth, self.precise, "eager", **noisy).items():
                self.judgements[name].yardstick = max(self.judgements[name].yardstick, error)

    def _sound(
        self,
        judgements: list[Judgement],
        truth: dict[Key, torch.Tensor],
        dtype: torch.dtype,
        attention: str,
        **options: Any,
    ) -> dict[str, float]:
        """The worst error of a sound model in `dtype`, for each of these modules."""
        worst = {judgement.module: 0.0 for judgement in judgements}

        def note(pairs: list[Pair]) -> None:
            known = [p for p in pairs if p.record.key in truth]
            against = [Pair(p.record, p.computed, truth[p.record.key]) for p in known]
            for m in self.measure(against) if against else []:
                if m.record.is_float:
                    owner = str(m.record.owner)
                    worst[owner] = max(worst[owner], float(m.errors.max()))

        if worst:
            self.run(self.model(dtype, attention), note, set(worst), **options)
        return worst


def _recorded_ancestor(trace: Trace, name: str) -> str:
    while name and name not in trace.sites:
        name = name.rpartition(".")[0]
    return name


def _fusable(model: torch.nn.Module) -> bool:
    """Whether fused attention computes what this model's eager code does.

    Fused attention needs no memory for the scores, so it screens long prompts far faster. It has no
    form for a cap on the scores or for sinks, and some versions drop those without a word.
    """
    extras = ("attn_logit_softcapping", "sinks")
    return not any(getattr(m, n, None) is not None for m in model.modules() for n in extras)
