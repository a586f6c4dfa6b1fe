"""Which of a port's tensors is which of the model's.

Linears and embeddings are found by their weights. Blocks and norms are then found by what they
hold and what flows into them, and values have the last word. What stays unmatched is judged within
a wider span.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import nn

from workbench.base.errors import UsageError
from workbench.base.text import listing
from workbench.checkpoint.weights import Weights, stored_tensors
from workbench.engines.common.names import parent_name, same_holders
from workbench.metrics import tolerances as t
from workbench.metrics.align import Alignment, row_count, row_width
from workbench.metrics.divergence import relative_error
from workbench.metrics.dtypes import roundoff
from workbench.metrics.jumps import plain_bounds
from workbench.ports.names import Names, expand
from workbench.ports.template import Spot, Template, identity
from workbench.ports.weights import Located, Piece, by_layer, search
from workbench.recorder.modules import uncompiled
from workbench.replay.pinning import Place
from workbench.trace.reader import Trace
from workbench.trace.schema import (
    ROOT,
    Record,
    block_of,
    enclosing,
    in_any_layer,
    is_block,
    is_within,
)

_GIVEN = "names="


@dataclass(frozen=True)
class Source:
    """One of the model's tensors, from the port's: end to end, or summed like a residual stream
    that is kept in two parts.
    """

    places: tuple[Place, ...]
    channels: tuple[int, ...] | None = None
    summed: bool = False


@dataclass(frozen=True)
class Match:
    modules: tuple[str, ...]  # the port's
    by: str


class Matcher:
    def __init__(
        self,
        template: Template,
        shapes: Mapping[str, tuple[int, ...]],
        trace: Trace,
        port: nn.Module,
    ) -> None:
        self.template, self.shapes, self.trace = template, shapes, trace
        self._records: dict[Spot, list[Record]] = {}
        for r in trace.records():
            if (r.step, r.call) == (0, 0) and r.is_float and r.stream:
                self._records.setdefault((r.module, r.io), []).append(r)
        ends = {name: n for n, name in enumerate(trace.sites)}
        held = {uncompiled(name): weight for name, weight in stored_tensors(port).items()}
        self.weights = dict(sorted(held.items(), key=lambda w: ends.get(self._site(w[0]), 0)))
        self._matrices = [n for n, w in self.weights.items() if w.squeeze().ndim in (2, 3)]
        self.found: dict[Spot, Source] = {}
        self.matches: dict[str, Match] = {}
        self.located: dict[str, Located] = {}  # by the model's module
        self._alignment = Alignment(template.trace, trace)
        self._u = max(roundoff(template.trace), roundoff(trace))
        self._error = cache(self._measured)

    def read(self, source: Source, step: int = 0, run: int = 0) -> torch.Tensor:
        records = [self.trace.find((step, *place), run) for place in source.places]
        if not all(record and record[0].stream for record in records):
            module = source.places[0][0]
            raise UsageError(
                f"The port calls {module} in another way in each pass. Leave it out with "
                f"names={{{module!r}: None}}."
            )
        parts = [self.trace.read_rows(r[0], 0, row_count(r[0])) for r in records]
        rows = parts[0] + parts[1] if source.summed else torch.cat(parts, 1)
        return rows if source.channels is None else rows[:, list(source.channels)]

    def _site(self, weight: str) -> str:
        return enclosing(weight, self.trace.sites) or ROOT

    def _measured(self, spot: Spot, source: Source) -> float:
        """The median token's distance from the model's own run."""
        ours = self.trace.find((0, *source.places[0]))[0]
        numbers, rows = self._alignment.rows_of(self.template.trace, [self.template.records[spot]])
        own = self._alignment.numbers(self.trace, ours)
        _, of_model, of_port = np.intersect1d(numbers, own, return_indices=True)
        errors = (
            relative_error(self.read(source)[of_port], rows[of_model]) if len(of_port) else None
        )
        return math.inf if errors is None else float(errors.median())

    def _is_confirmed(self, spot: Spot, source: Source) -> bool:
        return self._error(spot, source) <= plain_bounds(self._u)[1]

    def _source(self, spot: Spot, module: str) -> Source | None:
        """Of a module's tensors of the right width, the likeliest."""
        width = self.template.width(*spot)
        places = [
            r.place for r in self._records.get((module, spot[1]), []) if row_width(r) == width
        ]
        ways = [Source((place,)) for place in places]
        ways += [Source(tuple(places), summed=True)] * (len(places) == 2)
        if len(ways) < 2:
            return next(iter(ways), None)
        return min(ways, key=lambda way: self._error(spot, way))

    def _take(self, name: str, module: str, by: str) -> None:
        self.matches[name] = Match((module,), by)
        for spot in ((name, "in"), (name, "out")):
            if source := self._source(spot, module):
                self.found[spot] = source

    def _output(self, module: str) -> Record | None:
        return next(iter(self._records.get((module, "out"), [])), None)

    def _computes(self, name: str, piece: Piece) -> bool:
        """Whether the piece's module does just what the model's does. Weights can be tied."""
        module, output = parent_name(piece.weight), self._output(parent_name(piece.weight))
        outputs, inputs = piece.matrix(self.weights).shape
        given = [row_width(record) for record in self._records.get((module, "in"), [])]
        is_alone = sum(is_within(n, module) for n in self._matrices) == 1
        if output is None or not is_alone:
            return False
        if (name, "in") not in self.template.records:  # an embedding
            return not given and row_width(output) == self.template.width(name, "out")
        return given[:1] == [inputs] and row_width(output) == outputs

    def _anchor(self, name: str, located: Located) -> None:
        self.located[name] = located
        if not all(self._computes(name, piece) for piece in located.pieces):
            return
        modules = tuple(parent_name(piece.weight) for piece in located.pieces)
        if (name, "in") not in self.template.records:
            return self._take(name, modules[0], located.by)
        if len(located.channels) == self.template.width(name, "out"):
            self._take(name, modules[0], located.by)
            self.matches[name] = Match(modules, located.by)
            # After the logits, nothing can undo another order.
            if (ROOT, "out") in self.template.aliases[name, "out"]:
                self.located[name] = located = replace(located, channels=located.channels.sort()[0])
            self.found[name, "out"] = self._joined(modules, located.channels.tolist())

    def _joined(self, modules: tuple[str, ...], channels: list[int]) -> Source:
        records = [self._records[module, "out"][0] for module in modules]
        is_whole = channels == list(range(sum(map(row_width, records))))
        return Source(tuple(r.place for r in records), None if is_whole else tuple(channels))

    def match(self, weights: Weights, turned: set[str], names: Names) -> dict[Spot, Source]:
        """`turned` are the model's weights that are `[inputs, outputs]`."""
        stock = self.template.trace
        given = expand(names, self.trace.sites, stock.sites)
        free = {n: w for n, w in self.weights.items() if given.get(parent_name(n)) != []}
        linears = [n for n in stock.sites if len(self.shapes.get(f"{n}.weight", ())) == 2]
        linears = [name for name in linears if weights.has(f"{name}.weight")]

        def read(name: str) -> torch.Tensor:
            weight = weights.read(f"{name}.weight")
            return weight.T if f"{name}.weight" in turned else weight

        found = {
            name: max(ways, key=lambda way: all(self._computes(name, p) for p in way.pieces))
            for name, ways in search(linears, read, free).items()
        }
        for name, located in by_layer(linears, found, free).items():
            self._anchor(name, located)
        self._by_order([name for name in linears if name not in self.located], free, turned)
        if not (found or given or (linears and len(self.located) == len(linears))):
            raise UsageError(
                "A and B have different architectures: they share no weight, and their shapes do "
                "not line up. Load one's weights into the other, or pair modules with names=."
            )
        self._as_named(given)
        self._parents(given)
        self._norms(given)
        self._root()
        kept = {spot for spot in self.found if self.matches[spot[0]].by == _GIVEN}
        refuted = self._refuted(self.template.filled(self.found)) - kept
        self.found = {spot: source for spot, source in self.found.items() if spot not in refuted}
        whole = self.template.filled(self.found)
        refuted = self._refuted(whole) - kept
        whole = {spot: source for spot, source in whole.items() if spot not in refuted}
        return self.template.answerable(whole, self.found)

    def _by_order(
        self, left: list[str], weights: Mapping[str, torch.Tensor], turned: set[str]
    ) -> None:
        """Weights that were never loaded: as many of one shape on each side, in the same order."""
        used = {piece.weight for located in self.located.values() for piece in located.pieces}
        groups: dict[tuple[bool, tuple[int, ...]], list[str]] = {}
        for name in left:
            shape = self.shapes[f"{name}.weight"][:: -1 if f"{name}.weight" in turned else 1]
            groups.setdefault(((name, "in") in self.template.records, shape), []).append(name)
        for (_, shape), own in groups.items():
            pieces = {
                piece.weight: piece
                for weight in self._matrices
                for piece in (Piece(weight, True), Piece(weight, False))
                if weight in weights and weight not in used
                if piece.matrix(weights).shape == shape and self._computes(own[0], piece)
            }
            for name, piece in zip(own, pieces.values()) if len(own) == len(pieces) else ():
                self._anchor(name, Located((piece,), torch.arange(shape[0]), "shape and order"))

    def _as_named(self, given: Mapping[str, list[str]]) -> None:
        parts: dict[str, tuple[str, ...]] = {}
        for module, targets in given.items():
            parts |= {name: (*parts.get(name, ()), module) for name in targets}
        for name, match in list(self.matches.items()):
            is_all_of_it = (own := self.found.get((name, "out"))) and own.channels is None
            if name not in parts and is_all_of_it and given.keys() & match.modules:
                self._forget(name)
        for name, modules in parts.items():
            if name in self.matches and {*self.matches[name].modules} == {*modules}:
                self.matches[name] = Match(self.matches[name].modules, _GIVEN)
                continue
            self._forget(name)
            self._take(name, modules[0], _GIVEN)
            self.matches[name], fused = Match(modules, _GIVEN), given[modules[0]]
            widths = [self.template.width(other, "out") or 0 for other in fused]
            size = sum(row_width(record) for record in map(self._output, modules) if record)
            if (len(modules) > 1 or len(fused) > 1) and size == sum(widths) > 0:
                start = sum(widths[: fused.index(name)])
                channels = list(range(start, start + widths[fused.index(name)]))
                self.found[name, "out"] = self._joined(modules, channels)
            elif (name, "out") not in self.found or len(modules) > 1 or len(fused) > 1:
                raise UsageError(
                    f"In names=, {listing(modules)} gives {size} values a token, and "
                    f"{listing(fused)} {sum(widths)}. Pair modules with the same output."
                )

    def _forget(self, name: str) -> None:
        self.matches.pop(name, None)
        self.located.pop(name, None)
        self.found = {spot: source for spot, source in self.found.items() if spot[0] != name}

    def _parents(self, given: Mapping[str, list[str]]) -> None:
        """Those that hold the same matrices. Inside a block, a port may draw the line elsewhere, so
        its module's own tensors are taken only where no linear has them, and its input agrees.
        """
        stock = self.template.trace
        linears = [module for match in self.matches.values() for module in match.modules]
        holders = same_holders(
            ((name, name) for name in self.located),
            ((name, self._site(own.pieces[0].weight)) for name, own in self.located.items()),
        )
        whole, confirmed = self.template.filled(self.found), set()
        for name in (
            n for n in stock.sites if n in holders and n not in (*self.located, *self.matches)
        ):
            modules = [
                m for m in holders[name] if m in self.trace.sites and m not in (*given, *linears)
            ]
            if modules and is_block(name):
                numbered = [module for module in modules if module[-1].isdigit()]
                self._take(name, (numbered or modules)[0], "the weights inside")
            elif modules:
                self.matches[name] = Match((modules[-1],), "the weights inside")
                source = self._source((name, "in"), modules[-1])
                if source and self._is_confirmed((name, "in"), source):
                    confirmed.add(in_any_layer(name))
                if in_any_layer(name) in confirmed and (name, "out") not in whole:
                    self._take(name, modules[-1], "the weights inside")

    def _norms(self, given: Mapping[str, list[str]]) -> None:
        """Their weights can all be ones. But each gives or takes a tensor that is known by now."""
        stock, whole = self.template.trace, self.template.filled(self.found)
        leaves: dict[tuple[str, bytes], list[str]] = {}
        for (module, io), records in self._records.items():
            held = [w for name, w in self.weights.items() if parent_name(name) == module]
            is_norm = self.trace.modules[module].leaf and held and all(w.ndim == 1 for w in held)
            if is_norm and module not in given:
                row = self.read(Source((records[0].place,)))[-1]
                leaves.setdefault((io, identity(row)), []).append(module)
        for name in (n for n in stock.sites if len(self.shapes.get(f"{n}.weight", ())) == 1):
            known = [io for io in ("out", "in") if (name, io) in whole and name not in self.matches]
            modules = [
                module
                for io in known
                for module in leaves.get((io, identity(self.read(whole[name, io])[-1])), [])
            ]
            block = self.matches.get("{}.{}".format(*block_of(name)))
            modules = [m for m in modules if block is None or is_within(m, block.modules[0])]
            has_run = block_of(name) in {block_of(module) for module, _ in self.found}
            if modules and stock.modules[name].leaf and (has_run or block_of(name)[1] is None):
                self._take(name, modules[0], "values")

    def _root(self) -> None:
        """A vocabulary may be padded. Its order is never the port's to choose."""
        output, width = self._output(ROOT), self.template.width(ROOT, "out") or 0
        if output is None or row_width(output) < width:
            size = row_width(output) if output else "no"
            raise UsageError(f"The port gives {size} values for each token, and the model {width}.")
        self.found[ROOT, "out"] = self._joined((ROOT,), list(range(width)))
        self.matches[ROOT] = Match((ROOT,), "the output")

    def _refuted(self, whole: Mapping[Spot, Source]) -> set[Spot]:
        """Tensors that are far from the model's, agree in no layer, and leave no mark on the next
        block: the port holds something else there. To leave one out excuses nothing, since whatever
        it does is measured at the next.
        """
        spots, confirmed, unused = list(whole), set(), set()
        for n, spot in enumerate(spots[:-1]):
            kind = (in_any_layer(spot[0]), spot[1])
            if kind in confirmed:
                continue
            error = self._error(spot, whole[spot])
            if self._is_confirmed(spot, whole[spot]):
                confirmed.add(kind)
            elif error > t.GROSS:
                later = next(self._beyond(spot, spots[n + 1 :]), spots[-1])
                left = self._error(later, whole[later])
                if self._is_confirmed(later, whole[later]) and error > t.CANCELS * left:
                    unused.add(kind)
        return {spot for spot in spots if (in_any_layer(spot[0]), spot[1]) in unused - confirmed}

    def _beyond(self, spot: Spot, later: list[Spot]) -> Iterator[Spot]:
        """The outputs of linears in later blocks, which everything before them has fed."""
        own = block_of(spot[0])
        return (
            s for s in later if s[1] == "out" and s[0] in self.located and block_of(s[0]) != own
        )
