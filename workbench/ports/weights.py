"""Find the model's matrices among a port's, channel by channel, however they are fused, split,
transposed or permuted there.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from workbench.metrics import tolerances as t
from workbench.trace.schema import in_any_layer

_COLUMNS = 64  # of a channel's weights, that stand for it
_PROBES = 16  # channels of each matrix, that are looked for everywhere
_AT_ONCE = 4096  # channels


@dataclass(frozen=True)
class Piece:
    weight: str  # the port's
    turned: bool  # it is `[inputs, outputs]`

    def matrix(self, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """`[outputs, inputs]`. Of three axes, two are heads and their channels."""
        weight = weights[self.weight].detach().squeeze()
        return weight.flatten(1).T if self.turned else weight.flatten(0, -2)


@dataclass(frozen=True)
class Located:
    """Where one matrix is: `channels` are its rows among those of the pieces, end to end."""

    pieces: tuple[Piece, ...]
    channels: torch.Tensor
    by: str = "weights"


def _signature(matrix: torch.Tensor) -> torch.Tensor:
    """A unit row for each channel. The root keeps one massive input from making all rows alike."""
    columns = torch.linspace(0, matrix.shape[1] - 1, min(_COLUMNS, matrix.shape[1])).long()
    sample = matrix[:, columns.to(matrix.device)].cpu().float().nan_to_num(0.0, 0.0, 0.0)
    return torch.nn.functional.normalize(sample.sign() * sample.abs().sqrt(), dim=1)


def _channels(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor | None:
    """For each of our rows, theirs. Rows can repeat, so one run of them in order comes first."""
    rows, live = torch.arange(len(ours)), ours.any(1)

    def fits(channels: torch.Tensor) -> bool:
        alike = ((ours * theirs[channels]).sum(1) > t.SAME_CHANNEL)[live]
        return bool(alike.float().mean() >= t.MOST)

    probes = rows[live][:: max(1, len(ours) // _PROBES)]
    start = int(((ours[probes] @ theirs.T).argmax(1) - probes).mode().values)
    if 0 <= start <= len(theirs) - len(ours) and fits(rows + start):
        return rows + start
    nearest = torch.cat([(part @ theirs.T).argmax(1) for part in ours.split(_AT_ONCE)])
    is_one_to_one = len(nearest.unique()) == len(nearest)
    return nearest if is_one_to_one and fits(nearest) else None


def search(
    names: Iterable[str], read: Callable[[str], torch.Tensor], weights: Mapping[str, torch.Tensor]
) -> dict[str, list[Located]]:
    """Every place in the port that holds each of the model's `[outputs, inputs]` matrices."""
    ours, widths = {}, {}
    for name in names:
        matrix = read(name)
        if bool((signature := _signature(matrix)).any()):
            ours[name], widths[name] = signature, matrix.shape[1]
    probes = {n: s[s.any(1)][:: max(1, len(s) // _PROBES)] for n, s in ours.items()}
    hits: dict[str, dict[Piece, torch.Tensor]] = {name: {} for name in ours}
    matrices = (name for name, weight in weights.items() if weight.squeeze().ndim in (2, 3))
    for piece in (Piece(name, turned) for name in matrices for turned in (False, True)):
        matrix = piece.matrix(weights)
        alike = [name for name in ours if widths[name] == matrix.shape[1]]
        if alike:
            sought, theirs = torch.cat([probes[name] for name in alike]), _signature(matrix)
            best = torch.stack([(sought @ part.T).amax(1) for part in theirs.split(_AT_ONCE)])
            each = (best.amax(0) > t.SAME_CHANNEL).split([len(probes[name]) for name in alike])
            for name, is_there in zip(alike, each):
                hits[name] |= {piece: is_there} if bool(is_there.any()) else {}
    found: dict[str, list[Located]] = {}
    for name, own in hits.items():
        whole: list[tuple[Piece, ...]] = [
            (piece,) for piece, hit in own.items() if hit.float().mean() >= t.MOST
        ]
        for pieces in whole or [tuple(own)] * bool(own):
            theirs = torch.cat([_signature(piece.matrix(weights)) for piece in pieces])
            if (channels := _channels(ours[name], theirs)) is not None:
                found.setdefault(name, []).append(Located(pieces, channels))
    return found


def role(name: str) -> str:
    """`layers.3.w1.weight` and `layer3.w1.weight`, in any layer. The 1 is no layer's number."""
    dotted = in_any_layer(f".{name}")[1:]
    return dotted if dotted != name else re.sub(r"\d+(?=\.[^.]+\.)", "*", name, count=1)


def by_layer(
    names: Iterable[str], found: Mapping[str, Located], weights: Mapping[str, torch.Tensor]
) -> dict[str, Located]:
    """What most layers do holds for all, in order: a weight that was not loaded, or was loaded into
    another's place, is a fault and no other name. `weights` are in the order of their use.
    """

    def kind(weight: str) -> tuple[str, torch.Size]:
        return role(weight), weights[weight].shape

    siblings: dict[object, list[str]] = {}
    for weight in weights:
        siblings.setdefault(kind(weight), []).append(weight)
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(in_any_layer(name), []).append(name)
    settled = dict(found)
    for own in layers.values():
        kinds = {n: tuple(kind(p.weight) for p in found[n].pieces) for n in own if n in found}
        votes = Counter(kinds.values()).most_common(2)
        is_tied = len(votes) > 1 and votes[0][1] == votes[1][1]
        if not votes or is_tied or any(len(siblings[k]) != len(own) for k in votes[0][0]):
            continue
        usual = found[next(name for name in kinds if kinds[name] == votes[0][0])]
        for n, name in enumerate(own):
            pieces = tuple(replace(p, weight=siblings[kind(p.weight)][n]) for p in usual.pieces)
            held = [piece.weight for piece in found[name].pieces] if name in found else []
            if held != [piece.weight for piece in pieces]:
                settled[name] = Located(pieces, usual.channels, "the other layers")
    return settled
