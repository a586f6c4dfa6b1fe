"""Which probes to ask, in which order, and how far they got."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from workbench.base.text import count
from workbench.checkpoint.architecture import context_length, dimension
from workbench.config.conditions import BATCHING, SLEEP, STATES, in_order
from workbench.engines.memory import host_bytes
from workbench.engines.sizing import item_bytes, room_for_a_trace, trace_bytes
from workbench.engines.spec import spec_of
from workbench.float32 import reference_for
from workbench.runner.progress import time_left
from workbench.search.changes import allowed_conditions
from workbench.search.inputs.corpus import Corpus, Ids, boundaries
from workbench.search.inputs.screen import Probe, Screen
from workbench.trace.reader import Trace
from workbench.verdict.tested import Tested

_NEW, _BEFORE = 16, 4  # tokens generated at a boundary, and how far before it they begin
_EXACT_UP_TO = 1024  # a prefill of exactly such a boundary is asked too, and one of a token more
_GENERATED = 512
_ROW, _ROWS = 128, 16  # of the vocabulary, in one probe
_REPEATS = 8  # of a token with large values
_FRUITLESS_PROBES = 3
_UNDECLARED_CONTEXT = 8192
_AUDIT_COST = 6  # times the screen's, for the same probe
_MOST_AUDITED = 2**31  # bytes of trace
_SCORES_SHARE = 16  # of the memory: a side's attention may hold all its scores several times


@dataclass
class Kind:
    """Probes of one sort. The kind that has had the least time goes next."""

    name: str
    probes: Iterator[Probe]
    waiting: Probe | None = None
    seconds: float = 0.0
    latest: tuple[int, float] = (1, 0.0)  # its last probe's context, and the seconds that it took
    stopped: str | None = None  # why, if a probe could not run

    def peek(self) -> Probe | None:
        self.waiting = self.waiting or next(self.probes, None)
        return None if self.stopped else self.waiting

    def has_time(self) -> bool:
        """Attention makes a probe's time grow faster than its length."""
        probe, (context, seconds) = self.peek(), self.latest
        growth = max(probe.context / context, 1) if probe else 1
        return probe is not None and seconds * growth**1.5 < time_left()


@dataclass
class Plan:
    screen: Screen
    corpus: Corpus
    control: Probe  # the usual prompts, on which the side was right
    first: Trace  # of those
    right: list[tuple[Probe, float]] = field(default_factory=list)  # with the seconds that it took
    swept: set[int] = field(default_factory=set)
    met: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        manifest = self.first.manifest
        self._model: Mapping[str, object] = manifest.model.config
        self._limits = dict(manifest.detail.limits)
        served = (self._limits.pop("context", None), context_length(self._model))
        self.longest = min(filter(None, served), default=_UNDECLARED_CONTEXT)
        self._batches = (BATCHING,) * self._takes_batches()
        self.screens = [
            Kind("length", self._lengths()),
            Kind("generation", self._generation()),
            Kind("state", self._states()),
            Kind("vocabulary", self._vocabulary()),
            Kind("experts", self._experts()),
        ]
        self.audits = [] if self.screen.side.is_server else [Kind("modules", self._modules())]

    def _takes_batches(self) -> bool:
        config = self.screen.side.config
        if spec_of(config).serving:
            return BATCHING in allowed_conditions(config)
        return config.batch != 1

    def _lengths(self) -> Iterator[Probe]:
        """Each boundary is crossed in decode, and by the next one's prefill."""
        for length in boundaries(self._model, self._limits, self.longest - _NEW):
            sizes = [length - _BEFORE, *[length, length + 1] * (length <= _EXACT_UP_TO)]
            yield Probe(tuple(map(self.corpus.text, sizes)), _NEW)
        if self.longest > _NEW:
            yield Probe((self.corpus.text(self.longest - _NEW),), _NEW)

    def why_not(self, probe: Probe) -> str | None:
        """A live module runs in the user's own process, which running out of memory would end."""
        effective, heads = self.first.manifest.effective, dimension(self._model, "heads") or 1
        scores = probe.context**2 * 4 * (heads if effective.get("attention") == "eager" else 1)
        is_here = self.screen.side.module is not None and "cuda" not in effective.get("device", "")
        if is_here and scores * _SCORES_SHARE > host_bytes():
            return "its attention might not fit in memory"
        return None

    def _generation(self) -> Iterator[Probe]:
        prompt = self.control.prompts[0]
        if self.longest > len(prompt):
            yield Probe((prompt,), min(_GENERATED, self.longest - len(prompt)))

    def _states(self) -> Iterator[Probe]:
        config = self.screen.side.config
        serving = spec_of(config).serving
        for state in STATES if serving else ():
            if state != SLEEP or (serving and serving.can_sleep(config)):
                yield replace(self.control, conditions=(state,))

    def _vocabulary(self) -> Iterator[Probe]:
        """After 1, 2, 4 and so on batches, and the last, the tokens with the largest values so far
        are asked again: repeated, and at the start of a text.
        """
        order = self.corpus.oddest_first(reference_for(self.screen.side, self.first))
        # An ordinary token comes first. Alone, an embedding of zeros would stay zero throughout.
        start, lead = self.corpus.start, self.corpus.text(len(self.corpus.start) + 1)
        size = max(min(_ROW, self.longest - 1) - len(lead), 1)
        rows = [(*lead, *order[at : at + size]) for at in range(0, len(order), size)]
        for number, at in enumerate(range(0, len(rows), _ROWS), 1):
            yield self._batch(rows[at : at + _ROWS])
            self.swept |= {*order[: (at + _ROWS) * size]}
            if number.bit_count() == 1 or at + _ROWS >= len(rows):
                loud = [ids[-1] for _, ids in self.screen.coverage.peaks]
                text = self.corpus.text(len(start) + _REPEATS)[len(start) :]
                texts = [(*start, *[token] * _REPEATS) for token in loud]
                texts += [(*start, token, *text[1:]) for token in loud]
                yield from [self._batch([ids[: size + 1] for ids in texts])] if loud else []

    def _experts(self) -> Iterator[Probe]:
        """Tokens that nearly went to an unused expert are asked after many others, for as long as
        that reaches new ones.
        """
        coverage, draw, fruitless = self.screen.coverage, random.Random(0).choices, 0
        size = min(_ROW, self.longest - 1) // 2
        while (tokens := coverage.near_misses()) and fruitless < _FRUITLESS_PROBES and size > 1:
            reached = len(coverage.experts)
            pairs = (
                zip(draw(self.corpus.vocabulary, k=size), draw(tokens, k=size))
                for _ in range(_ROWS)
            )
            yield self._batch((*self.corpus.start, *chain(*row))[: 2 * size] for row in pairs)
            fruitless = fruitless + 1 if len(coverage.experts) == reached else 0

    def _batch(self, rows: Iterable[Ids]) -> Probe:
        return Probe((*rows,), 1, _ROW, self._batches)

    def fits_an_audit(self, probe: Probe) -> bool:
        config = self.screen.side.config.replace(dtype=self.first.manifest.effective["dtype"])
        item = item_bytes(config, self._model)
        size = trace_bytes(self._model, probe.task(), probe.tokens, item, "full", config.tp)
        return size <= min(_MOST_AUDITED, room_for_a_trace())

    def _modules(self) -> Iterator[Probe]:
        """A small fault hides in logprobs. So the most telling of the probes that were right are
        audited, as far as the time and the disk allow.
        """

        def largest(some: Iterable[tuple[Probe, float]]) -> list[Probe]:
            able = (
                replace(probe, prompts=probe.prompts[-1:], scored=0, by_modules=True)
                for probe, seconds in some
                if seconds / len(probe.prompts) * _AUDIT_COST < time_left() / 2
            )
            return sorted(filter(self.fits_an_audit, able), key=lambda p: p.context)[-1:]

        yield from largest(one for one in self.right if one[0].new_tokens == _NEW)
        coverage = self.screen.coverage
        texts = coverage.texts_for_experts() + [ids for _, ids in coverage.peaks]
        texts = sorted({ids for ids in texts if len(ids) <= _ROW}, key=len)
        for at in range(0, len(texts), _ROWS):
            probe = Probe((*texts[at : at + _ROWS],), 1, 0, self._batches, by_modules=True)
            yield from filter(self.fits_an_audit, [probe])
        yield from largest(one for one in self.right if one[0].new_tokens > _NEW)
        swept = [replace(p, scored=0, by_modules=True) for p, _ in self.right if p.scored]
        yield from filter(self.fits_an_audit, swept[:1])

    def passed(self, kind: Kind, probe: Probe, began: float) -> None:
        seconds, trace = time.monotonic() - began, self.screen.latest
        kind.seconds, kind.waiting = kind.seconds + seconds, None
        kind.latest = (probe.context, seconds * (not probe.by_modules))
        self.right.append((probe, seconds))
        sequences = trace.manifest.sequences if trace else ()
        self.met |= {name for sequence in sequences for name in sequence.conditions}

    def tested(self, before: Tested, why: str) -> Tested:
        """`why` is the reason for whatever was left."""
        probes, coverage = [probe for probe, _ in self.right], self.screen.coverage
        left = [
            f"{_left(kind.name, kind.waiting)} ({kind.stopped or why})"
            for kind in (*self.screens, *self.audits)
            if kind.waiting or (kind.name == "modules" and not kind.seconds)
        ]
        return replace(
            before,
            prompts=before.prompts + len({ids for probe in probes for ids in probe.prompts}),
            context_length=max([before.context_length, *(p.context for p in probes)]),
            generated_length=max([before.generated_length, *(p.new_tokens for p in probes)]),
            conditions=in_order([*before.conditions, *self.met]),
            audited_length=max(
                [before.context_length * bool(self.audits)]
                + [p.context for p in probes if p.by_modules]
            ),
            vocabulary=(len(self.swept), len(self.corpus.vocabulary)),
            experts=max(before.experts, (len(coverage.experts), coverage.all_experts)),
            cut_off=(*left,),
        )


def _left(kind: str, probe: Probe | None) -> str:
    if kind == "length" and probe:
        return f"prompts of {count(min(map(len, probe.prompts)), 'token')} and more"
    return {
        "generation": "a long generation",
        "state": "the state of the cache",
        "vocabulary": "the rest of the vocabulary",
        "experts": "the other experts",
        "modules": "further audits of the modules",
    }[kind]
