"""Pinned replay: judge every module of a side on exactly the input that it had.

One pass in float32 clears the modules that are within rounding outright. The rest may only be
ill-conditioned, so each is then held against a yardstick: the error of a sound model in the side's
own dtype, pinned the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from workbench.checkpoint.lazy import LazyModel
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows, blocks, row_width
from workbench.metrics.divergence import widen
from workbench.metrics.dtypes import compute_dtype, is_fine
from workbench.metrics.findings import SideName
from workbench.metrics.harm import kl_divergence
from workbench.metrics.nonfinite import NonFinite
from workbench.replay.idle import idle_attention
from workbench.replay.judgement import Judgement
from workbench.replay.measure import Measure, Measurer
from workbench.replay.pinning import Pair, PinnedRun, declared_kv_dtype
from workbench.replay.reference import Reference
from workbench.replay.routing import Selections
from workbench.trace.reader import Key, Trace
from workbench.trace.schema import block_of

_KEPT_BYTES = 2**28  # of expected values held at once, for the yardstick and the explanations
_JITTER_RUNS = 3
_LONGEST_EAGER = 256  # tokens

Calls = list[list[Pair]]


class Replay:
    """The replay of one run of one side, as one rank saw it."""

    def __init__(
        self,
        reference: Reference,
        side: SideName,
        trace: Trace,
        nonfinite: NonFinite,
        rank: int | None = None,
    ) -> None:
        """With a `rank`, only its own shards are judged, on its own copy of replicated values."""
        self.reference, self.side, self.trace, self.rank = reference, side, trace, rank
        self.measure = Measurer(trace, nonfinite, rank is not None, reference.lent_roundoff(side))
        self.dtype: torch.dtype = getattr(torch, compute_dtype(trace))
        self.precise = torch.float64 if is_fine(self.measure.u) else torch.float32
        declared = trace.manifest.effective.get("attention")
        self.attention = "eager" if declared in (None, "eager") else "sdpa"
        self.judgements: dict[str, Judgement] = {}
        self.pinned: set[Key] = set()  # the records that the reference reached
        self.weightless: set[str] = set()  # the modules that it ran with no weights to hand
        self.routes = any("expert" in name for name, _ in reference.skeleton.named_modules())
        self.routes |= any(record.is_choice for record in trace.records())
        sketches = trace.manifest.weights.items()
        self.with_tables = {name.rpartition(".")[0] for name, s in sketches if s.buffer}
        self.finite = not (nonfinite.findings or nonfinite.tainted)
        self._models: dict[tuple[torch.dtype, str], LazyModel] = {}

    def model(self, dtype: torch.dtype, attention: str = "eager") -> LazyModel:
        if (dtype, attention) not in self._models:
            self._models[dtype, attention] = self.reference.model(self.side, dtype, attention)
        return self._models[dtype, attention]

    @property
    def quick_attention(self) -> str:
        """The fastest backend that computes what the model's eager code does."""
        longest = max(len(s.prompt_ids) for s in self.trace.manifest.sequences)
        fused = longest > _LONGEST_EAGER and _fusable(self.reference.skeleton)
        return self.attention if fused else "eager"

    def selections(self, forced: Selections | None = None) -> Selections | None:
        return Selections(forced) if self.routes else None

    def run(
        self,
        lazy: LazyModel,
        visit: Callable[[list[Pair]], None],
        judged: Collection[str] | None,
        **options: Any,
    ) -> PinnedRun:
        """`options` are those of `PinnedRun`."""
        title = self.side.upper()
        run = PinnedRun(self.trace, lazy, visit, judged, self.rank or 0, title=title, **options)
        whole = any(block_of(span)[1] is None for span in run.spans)
        # In place of an inf or NaN, the run goes on with what it computed itself.
        if not judged or run.watch or whole or not self.finite:
            return run.run()
        with idle_attention(lazy.model, self.trace, judged):
            return run.run()

    def judge(self) -> None:
        screen, selections = self.model(torch.float32, self.quick_attention), self.selections()
        known = {name for name, _ in screen.model.named_modules()} - screen.unknown
        filtered = bool(self.trace.manifest.detail.filters)
        self.judgements = {
            name: self.blank(name)
            for name in self.trace.sites
            if name in known and (self.trace.modules[name].replayable or not filtered)
        }

        def note(pairs: list[Pair]) -> None:
            integers = self.measure.integers(pairs, selections.latest if selections else [])
            judgement = self.judgements.get(str(pairs[0].record.owner))
            if judgement is not None:
                judgement.measured += integers + self.measure.floats(pairs)
                judgement.local_kl += self._local_kl(pairs[0])

        run = self.run(screen, note, None, selections=selections)
        self.pinned, self.weightless = run.pinned, run.called & screen.unknown
        # A parent can't be judged either, if a child without weights was not recorded.
        for name in self.weightless:
            self.judgements.pop(self.recorded_ancestor(name), None)
        for group in self.groups([name for name, j in self.judgements.items() if j.faulty]):
            self.second_look([self.judgements[name] for name in group])

    def recorded_ancestor(self, name: str) -> str:
        while name and name not in self.trace.sites:
            name = name.rpartition(".")[0]
        return name

    def blank(self, name: str) -> Judgement:
        u, module = self.measure.u, self.trace.modules[name]
        if not module.leaf and declared_kv_dtype(self.trace) and module.kernel:
            return Judgement(name, max(t.FLOOR_FP8_CACHE, t.FLOOR_CHAIN * u))
        if is_fine(u):
            return Judgement(name, t.FLOOR_FP32 * u)
        if name in self.with_tables or name.endswith("experts"):
            return Judgement(name, t.FLOOR_CHAIN * u)
        if not module.leaf:
            return Judgement(name, t.FLOOR_PARENT * u)
        return Judgement(name, (t.FLOOR_PACKED if module.kernel else t.FLOOR_LEAF) * u)

    def _local_kl(self, pair: Pair) -> list[torch.Tensor]:
        """At the head, an error that is small beside the logits can do all the harm."""
        record, logits = pair.record, self.trace.logits
        is_head = record.io == "out" and record.stream == "decoder" and record.is_float
        is_head = is_head and self.trace.modules[record.module].layer is None
        if not (is_head and logits and row_width(record) == row_width(logits[0])):
            return []
        actual, expected = (as_rows(x, record) for x in (pair.recorded, pair.computed))
        parts = [
            kl_divergence(*(widen(x[start:stop]).log_softmax(-1) for x in (expected, actual)))
            for start, stop in blocks(*actual.shape)
        ]
        kl = torch.cat(parts)
        return [kl[self.measure.counted(record) & kl.isfinite()]]

    def groups(self, names: list[str]) -> Iterator[list[str]]:
        group: list[str] = []
        size = 0
        for name in names:
            shapes = {m.record.key: m.record.shape for m in self.judgements[name].measured}
            needed = 3 * self.precise.itemsize * sum(map(math.prod, shapes.values()))
            if group and size + needed > _KEPT_BYTES:
                yield group
                group, size = [], 0
            group.append(name)
            size += needed
        if group:
            yield group

    def expected(
        self, names: Collection[str], lazy: LazyModel | None = None, **options: Any
    ) -> Calls:
        """What the reference, or another sound model, computes wherever these modules act.

        Of a span, only what leaves it.
        """
        calls: Calls = []

        def keep(pairs: list[Pair]) -> None:
            if pairs[0].record.io == "out" or not options.get("spans"):
                calls.append([_copy(pair) for pair in pairs])

        try:
            self.run(lazy or self.model(self.precise), keep, names, **options)
        except (RuntimeError, TypeError, NotImplementedError):
            if lazy is not None or self.precise == torch.float32:
                raise
            self.precise = torch.float32  # some models' code, and some devices, have no float64
            if options.get("selections"):
                options["selections"].choices.clear()
            return self.expected(names, **options)
        return calls

    def second_look(self, suspects: list[Judgement], **where: Any) -> None:
        """Measure these anew in the precise dtype, and find their yardsticks. To judge them as
        spans, give `spans` and `held` as for `PinnedRun`.
        """
        by_name, routes = {j.module: j for j in suspects}, self.selections()
        calls = self.expected(by_name, **where, selections=routes)
        self._measure_anew(by_name, calls)
        if routes and routes.choices and any(j.faulty for j in suspects):
            tipped = Selections(tip=self.measure.u)
            self._measure_anew(
                by_name, _nearer(calls, self.expected(by_name, **where, selections=tipped))
            )
        truth = {pair.record.key: pair for pairs in calls for pair in pairs}

        def sound(
            among: list[Judgement], dtype: torch.dtype, attention: str, **options: Any
        ) -> Iterator[tuple[Judgement, Measure, float]]:
            """The worst errors of a sound model in `dtype`, on the routes that the truth took."""
            worst: dict[tuple[str, Measure], float] = {}

            def note(pairs: list[Pair]) -> None:
                known = [p for p in pairs if p.record.key in truth]
                against = [replace(truth[p.record.key], recorded=p.computed) for p in known]
                for m in self.measure.floats(against):
                    key = (str(m.record.owner), m.measure)
                    worst[key] = max(
                        worst.get(key, 0.0), float(m.errors.nan_to_num(posinf=0).max())
                    )

            if among:
                names, forced = {j.module for j in among}, self.selections(routes)
                self.run(
                    self.model(dtype, attention),
                    note,
                    names,
                    **where,
                    selections=forced,
                    **options,
                )
            return ((by_name[name], measure, error) for (name, measure), error in worst.items())

        for j, measure, error in sound(
            [j for j in suspects if j.faulty], self.dtype, self.attention
        ):
            j.yardsticks[measure] = error
        # A fused backend may itself depart from the model's definition, and so excuse too much.
        excused = [j for j in suspects if j.yardsticks and not j.faulty and j.error() > t.GROSS]
        if self.attention != "eager":
            for j, measure, error in sound(excused, self.dtype, "eager"):
                j.yardsticks[measure] = min(
                    j.yardsticks.get(measure, 0), t.MARGIN * error or math.inf
                )
        # That run is of the model's own code, which may be what is wrong in 16 bits.
        usual, claimed = max(t.FLOOR_CHAIN * self.measure.u, t.GROSS / t.MARGIN), {}
        for j in suspects:
            claimed[j.module] = dict(j.yardsticks)
            j.yardsticks = {measure: min(error, usual) for measure, error in j.yardsticks.items()}
        # It is also one draw. On another kernel or machine, an ill-conditioned site draws
        # differently. So measure how far rounding its inputs can move it.
        for seed in range(_JITTER_RUNS):
            close = [
                j
                for j in suspects
                if 1 < j.excess < t.JITTER_REACH or (j.faulty and claimed[j.module] != j.yardsticks)
            ]
            noisy = {"jitter": t.JITTER * self.measure.u, "seed": seed}
            for j, measure, error in sound(close, self.precise, "eager", **noisy):
                confirmed = min(claimed[j.module].get(measure, 0.0), t.UNCONFIRMED * error)
                j.yardsticks[measure] = max(j.yardsticks.get(measure, 0.0), error, confirmed)

    def _measure_anew(self, judgements: dict[str, Judgement], calls: Calls) -> None:
        # Routing was settled in the first pass, which alone sees the scores of other modules.
        for judgement in judgements.values():
            judgement.measured = [m for m in judgement.measured if m.measure == "integer"]
        for pairs in calls:
            judgements[str(pairs[0].record.owner)].measured += self.measure.floats(pairs)
        for judgement in judgements.values():
            judgement.measured.sort(key=lambda m: m.record.order)


def _copy(pair: Pair) -> Pair:
    given = None if pair.given is None else pair.given.clone()
    return Pair(pair.record, pair.recorded.clone(), pair.computed.clone(), given)


def _nearer(calls: Calls, tipped: Calls) -> Calls:
    """Where the routes were not recorded, a token with a tie is held against the nearer of the two
    outcomes. The runs are the same for every other token.
    """
    others = {pair.record.key: pair.computed for pairs in tipped for pair in pairs}

    def nearer(pair: Pair) -> Pair:
        other, axes = others.get(pair.record.key, pair.computed), pair.record.axes
        features = [axis for axis in range(other.ndim) if axis not in axes]
        if not (axes and features):
            return pair
        one, two = (
            (x.double() - pair.recorded).square().sum(features, keepdim=True)
            for x in (pair.computed, other)
        )
        return replace(pair, computed=torch.where(two < one, other, pair.computed))

    return [
        [nearer(pair) for pair in pairs] if all(p.record.is_float for p in pairs) else pairs
        for pairs in calls
    ]


def _fusable(model: torch.nn.Module) -> bool:
    """Whether fused attention computes what this model's eager code does.

    Fused attention needs no memory for the scores, so it screens long prompts far faster. It has no
    form for a cap on the scores or for sinks, and some versions drop those without a word.
    """
    extras = ("attn_logit_softcapping", "sinks")
    return not any(getattr(m, n, None) is not None for m in model.modules() for n in extras)
