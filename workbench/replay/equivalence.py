"""Find the differences that cancel. Those are conventions, and no faults.

A side may permute its heads, add a bias one module later or rescale the residual stream. Some
recorded values then differ from the reference's, and a later one agrees again. Those values are
left unpinned, and the modules around them are judged anew. To unpin a value excuses nothing:
whatever is wrong with it is measured at the next pinned one.

A fault that merely does little harm also leaves later values nearly right. So a convention needs at
least two differences, and each must be needed to undo the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, product, takewhile

import torch

from workbench.metrics import tolerances as t
from workbench.metrics.divergence import Divergence
from workbench.replay.judge import Errors, judge_modules
from workbench.replay.module_errors import typical_errors
from workbench.replay.pinning import Pinning, Place
from workbench.replay.replay import Replay
from workbench.replay.tolerance import worst_columns
from workbench.trace.schema import (
    PRIMARY,
    ROOT,
    Record,
    block_of,
    in_any_layer,
    is_block,
    is_within,
)

_STEPS = 2  # of the trace, that the search looks at
_COMPANIONS = 3  # a convention is sought among so many of the next differing values, and among all
_MOST_FAILURES = 4  # each costs several runs, and leaves a fault that comes before all later ones
# All that enters, or leaves, one call of a module in whichever layer. It is one difference.
_Kind = tuple[str, str, int, str]


@dataclass(frozen=True)
class Convention:
    span: str  # the module within which it cancels
    modules: tuple[str, ...]  # those whose values differ
    loose: frozenset[Place]  # those values, and the ones that carry the difference on
    left_over: float = 0.0  # relative: what it may leave, as an epsilon that is not rescaled does


@dataclass(frozen=True)
class _Cancelling:
    differing: tuple[Record, ...]
    carriers: tuple[Record, ...]  # right for their inputs, and so still in the other convention
    ends: tuple[Record, ...]  # where the two agree again, and any other values that then do
    left_over: float


def find_conventions(
    replay: Replay, errors: Errors, divergences: Mapping[str, Divergence]
) -> list[Convention]:
    """`divergences`, of B from A, only save runs that could not succeed."""
    if not differing_modules(errors):
        return []
    return list(_Search(replay, errors, divergences).conventions())


def differing_modules(errors: Errors) -> list[str]:
    """Those that a convention could explain: it holds for every token."""
    return [name for name, own in errors.items() if own.faulty and own.typical > own.allowed()]


def judged_anew(replay: Replay, errors: Errors, conventions: list[Convention]) -> Errors:
    """Every module that makes or takes a loose value. `replay` has those loose already."""
    records = {r.place: r for r in replay.trace.records() if r.place in replay.source.loose}
    least: dict[str, float] = {}
    for convention in conventions:
        loose = [records[place] for place in convention.loose]
        names = {name for record in loose for name in (record.module, record.parent)}
        for name in {*names, *convention.modules} & errors.keys():
            least[str(name)] = max(least.get(str(name), 0.0), convention.left_over / t.MARGIN)
    anew = judge_modules(replay, least, least.__getitem__)
    return errors | {
        name: replace(own, complete=errors[name].complete and own.complete)
        for name, own in anew.items()
    }


class _Search:
    def __init__(self, replay: Replay, errors: Errors, apart: Mapping[str, Divergence]) -> None:
        self.replay, self.errors, self.apart = replay, errors, apart
        early = (m for own in errors.values() for m in own.measured if m.record.step < _STEPS)
        self.sizes = typical_errors(early)
        first: dict[Place, Record] = {}
        for record in replay.trace.records():
            if record.owner in errors and record.step < _STEPS:
                first.setdefault(record.place, record)
        self.records = list(first.values())
        self.index = {record.place: n for n, record in enumerate(self.records)}
        self.differing = {r for r in self.records if self.sizes.get(r.place, 0) > self.allowed(r)}
        self.routing = {(r.module, r.io) for r in self.records if r.is_choice}
        self.explained: set[Record] = set()  # the loose values of the conventions found so far

    def allowed(self, record: Record) -> float:
        return self.errors[str(record.owner)].allowed()

    def kind(self, record: Record) -> _Kind:
        module = self.replay.trace.modules[record.module]
        return (in_any_layer(module.name), module.type, record.call, record.io)

    def near(self, first: Record) -> list[Record]:
        """From a value to the end of its block, and to the next value unless that is the same. Of
        one outside the blocks, all later ones that are made outside them.
        """
        later, block = self.records[self.index[first.place] :], block_of(str(first.owner))
        if block[1] is None:
            return [record for record in later if block_of(str(record.owner)) == block]
        window = list(takewhile(lambda record: block_of(str(record.owner)) == block, later))
        return window + [r for r in later[len(window) :][:1] if r.stored != window[-1].stored]

    def conventions(self) -> Iterator[Convention]:
        """Each difference is tried with those near it, where one layer stands for all in which the
        same values differ. The first that is left is then tried with those of the whole model.
        """
        tried: dict[tuple[_Kind, ...], _Cancelling | None] = {}
        left = set(self.differing)
        for first in (record for record in self.records if record in left):
            window = self.near(first)
            others = [record for record in window if record in left]
            kinds = tuple(map(self.kind, others))
            found = self.in_this_layer(tried.get(kinds), window)
            may_try = sum(one is None for one in tried.values()) < _MOST_FAILURES
            if len(set(kinds)) > 1 and kinds not in tried and may_try:
                found = tried[kinds] = self.cancelling(window, others)
            if found:
                left -= {*found.differing, *found.ends}
                self.explained |= {*found.differing, *found.carriers}
                yield self.convention(found)
        others = [record for record in self.records if record in left]
        if len({*map(self.kind, others)}) > 1 and self.is_carried_between_blocks(others[0]):
            found = self.cancelling(self.records[self.index[others[0].place] :], others)
            yield from [self.convention(found)] if found else []

    def is_carried_between_blocks(self, first: Record) -> bool:
        """Then the sides are far closer at the logits than in the residual stream, or both share
        the convention. A fault reaches the logits.
        """
        stream = [apart.median for name, apart in self.apart.items() if is_block(name)]
        if ROOT not in self.apart or not stream:
            return True
        most = max(max(stream) / t.CLEARLY, self.sizes[first.place] / t.CANCELS)
        return self.apart[ROOT].median <= most

    def in_this_layer(self, found: _Cancelling | None, window: list[Record]) -> _Cancelling | None:
        here = {(self.kind(record), record.slot): record for record in reversed(window)}

        def alike(records: Iterable[Record]) -> tuple[Record, ...]:
            return tuple(filter(None, (here.get((self.kind(r), r.slot)) for r in records)))

        if found is None or not alike(found.ends[:1]):
            return None
        differing, carriers, ends = map(alike, (found.differing, found.carriers, found.ends))
        return _Cancelling(differing, carriers, ends, found.left_over)

    def convention(self, found: _Cancelling) -> Convention:
        ends = [record for record in found.ends if record in self.differing]
        names = tuple(dict.fromkeys(str(record.owner) for record in (*found.differing, *ends)))
        span = str(found.ends[0].owner)
        while not all(is_within(name, span) for name in names):
            span = span.rpartition(".")[0]
        loose = frozenset(record.place for record in (*found.differing, *found.carriers))
        return Convention(span, names, loose, found.left_over)

    def cancelling(self, window: list[Record], others: list[Record]) -> _Cancelling | None:
        """`others` are the differing values of the window, which starts at the first of them."""
        first, *rest = dict.fromkeys(map(self.kind, others))
        some = (c for n in range(_COMPANIONS + 1) for c in combinations(rest[:_COMPANIONS], n))
        groups = list(dict.fromkeys(frozenset({first, *c}) for c in (*some, rest[:-1], rest)))

        def members(kinds: Iterable[_Kind]) -> list[Record]:
            return [record for record in others if self.kind(record) in kinds]

        @cache
        def errors(kinds: frozenset[_Kind]) -> Mapping[Place, float]:
            return self.run(window, members(kinds))

        # Where a real fault sits at the end, it is enough that the error there falls.
        for ratio, kinds in product((t.CANCELS, t.CLEARLY), groups):
            group = members(kinds)
            smallest = min(self.sizes[record.place] for record in group)
            for at in range(window.index(group[-1]) + 1, len(window)):
                end = window[at]
                left, allowed = errors(kinds).get(end.place, torch.inf), self.allowed(end)
                is_slight = left * t.ABSORBED < smallest
                # Two swapped values also do more harm alone than together. But leaving both
                # unpinned then spoils a value that was right.
                before = max(errors(frozenset()).get(end.place, 0), allowed)
                if not (is_slight or left < min(1, t.CLEARLY * before)):
                    continue
                # An invariance, as of a layer norm to a mean, undoes each difference alone.
                is_unbroken = self.index[end.place] - self.index[window[0].place] == at
                is_fed = is_unbroken and _is_fed_by_all(end, group, others)
                absorbed = is_fed and is_slight and left <= allowed
                alone = (errors(kinds - {kind}).get(end.place, 0) for kind in kinds)
                if absorbed or all(error > max(ratio * left, allowed) for error in alone):
                    least = min(smallest / t.CANCELS, max(allowed, t.MARGIN * left))
                    free = self.free(window, group)
                    carriers = tuple(
                        r
                        for r in free
                        if self.index[r.place] < self.index[end.place]
                        if errors(kinds).get(r.place, 0) > least or self.is_route(r)
                    )
                    leaves_some = is_slight and t.MARGIN * left > allowed
                    left_over = min(smallest, 1) / t.ABSORBED if leaves_some else 0.0
                    ends = (r for r in others if errors(kinds).get(r.place, torch.inf) <= least)
                    return _Cancelling(tuple(group), carriers, (end, *ends), left_over)
        return None

    def free(self, window: list[Record], group: list[Record]) -> list[Record]:
        """The values that are right, and that a trial leaves unpinned all the same.

        Routes stay pinned, since a tie may go either way, unless the router's scores differ: its
        experts may be in another order. So do the inputs of a block that the trial does not run.
        """
        is_rerouted = any(one.slot == PRIMARY and self.is_route(one) for one in group)
        running = {block_of(str(record.owner)) for record in window}
        return [
            record
            for record in window[:-1]
            if record not in self.differing and block_of(record.module) in running
            if (is_rerouted if self.is_route(record) else record.is_float)
        ]

    def is_route(self, record: Record) -> bool:
        in_call = (record.module, record.io) in self.routing
        return in_call and (record.io, record.slot) != ("in", PRIMARY)

    def run(self, window: list[Record], group: list[Record]) -> Mapping[Place, float]:
        """The typical error of each value, with these and all that are right left unpinned. So
        are those of earlier conventions, which a block may use again, as it does its residual.
        """
        replay, running = self.replay, {block_of(str(record.owner)) for record in window}
        earlier = (r for r in self.explained if block_of(str(r.owner)) in running)
        free = [*group, *self.free(window, group), *earlier]
        asked = Pinning(
            {str(record.owner) for record in window},
            replay.measure.add,
            unpinned={record.place for record in free},
            focus=worst_columns(replay, [self.errors[str(window[0].owner)]]),
            steps=_STEPS,
        )
        replay.run(replay.model(torch.float32, replay.quick_attention), asked)
        return typical_errors(replay.measure.take())


def _is_fed_by_all(end: Record, group: list[Record], others: list[Record]) -> bool:
    """Whether the differences of several modules all reach a value, with none pinned on the way."""
    is_last = end.io == "out" and (end.module == ROOT or is_block(end.module))
    is_around = all(is_within(str(record.owner), end.module) for record in group)
    return is_last and is_around and group == others and len({r.owner for r in group}) > 1
